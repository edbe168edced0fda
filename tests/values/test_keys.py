"""Any type that Postgres can index can be a key: read in chunks, looked up again, and swept."""

import json
from collections import Counter
from contextlib import contextmanager

import psycopg
import pytest

from cdc_postgres import selects
from cdc_postgres.catalog.inventory import take_inventory
from cdc_postgres.catalog.types import TypeCatalog
from cdc_postgres.connection import connect
from cdc_postgres.rows import RowEncoders
from tests.support.topics import compacted
from tests.support.waiting import eventually
from tests.values.cases import CASES, TYPES, literal

DEEP = "[" * 201 + "]" * 201
NESTED = {
    "int[]": ["{}", "{1}", "{1,NULL}", "{{1},{2}}", "[0:0]={1}", "[2:2]={1}"],
    "text[]": ["{NULL}", '{"NULL"}', '{""}', '{"a,b"}', "{a,b}"],
    "citext[]": ["{a}", "{B}", "{c}"],
    "bytea[]": ['{"\\\\x00"}', '[0:0]={"\\\\x00"}'],
    "date[]": ['{"0044-03-15 BC"}', "[0:0]={2024-01-01}"],
    "jsonb[]": ["{NULL}", '{"null"}', "{{1}}", '{"[1]"}'],
    "numbers[]": ['{"{1}"}', "{{NULL}}", '{"{NULL}"}'],
    "vector[]": ['{"[1]"}', '{{"[1]"}}'],
    "pair[]": ['{"(1,a)"}', '[0:0]={"(1,a)"}', "{NULL}", '{"(,)"}'],
    "int4range[]": ['{"[1,2)"}', '[0:0]={"[1,2)"}'],
    "noted": ["(null)", "()", "(1)"],
    "jsonb": [*(text for text, _ in CASES["jsonb"]), DEEP, json.dumps(DEEP), json.dumps(json.dumps(DEEP))],
    "text COLLATE german": ["a", "B", "b", "A", "10", "9", "é"],
}


def connector(rig):
    return rig.pipeline().connectors["store"]


def delete_unseen(rig, statements):
    publish = f"ALTER PUBLICATION {rig.slot} SET (publish = '%s');"
    rig.sql(f"{publish % 'insert'} {statements}; {publish % 'insert, update, delete, truncate'}")


def refresh(rig, table, keys=None):
    connector(rig).request_refresh(rig.topic(table), keys)


def indexable(connection, name):
    try:
        connection.execute(f"CREATE TEMP TABLE probe (k {name} PRIMARY KEY); DROP TABLE probe")
    except psycopg.errors.UndefinedObject:
        return False
    return True


def test_every_key_type_is_read_in_chunks_looked_up_and_swept(rig, monkeypatch):
    monkeypatch.setattr(selects, "MAX_ROWS", 3)
    order = "provider = icu, locale = 'de'" if rig.major >= 18 else "locale = 'POSIX'"  # older builds may lack ICU
    rig.sql(f"{TYPES} CREATE TYPE noted AS (note jsonb); CREATE COLLATION german ({order})")
    texts = {name: [text for text, _ in cases] for name, cases in CASES.items()} | NESTED
    with rig.connect(autocommit=True) as connection:
        names = [name for name in texts if indexable(connection, name)]
    assert len(names) > 70

    # Fifteen types to a key. Each varies while the others stand still, so each alone must tell some rows apart.
    tables, sizes = [], {}
    for start in range(0, len(names), 15):
        group, table = names[start : start + 15], f"keys{start}"
        tables.append(table)
        key = ", ".join(f"k{i}" for i in range(len(group)))
        columns = ", ".join(f"k{i} {name}" for i, name in enumerate(group))
        first = [literal(texts[name][0], name) for name in group]
        rows = [[*first[:i], literal(text, n), *first[i + 1 :]] for i, n in enumerate(group) for text in texts[n]]
        listed = ", ".join(f"({', '.join(row)})" for row in rows)
        rig.sql(
            f"CREATE TABLE {table} ({columns}, n serial, PRIMARY KEY ({key}));"
            f"INSERT INTO {table} VALUES {listed} ON CONFLICT DO NOTHING"
        )
        [(sizes[table],)] = rig.sql(f"SELECT count(*) FROM {table}")
    rig.configure(tables, search={table: {"from": table} for table in tables}, kafka={"partitions": 1})
    rig.start()
    rig.wait()
    monkeypatch.undo()

    for table in tables:
        records = rig.records(rig.topic(table))
        assert len(records) == len(compacted(records)) == len(rig.documents(table)) == sizes[table], table
        refresh(rig, table, [record.key for record in records])
    rig.wait(30)
    for table in tables:
        records = rig.records(rig.topic(table))
        assert set(Counter((r.key, r.value and r.event["op"]) for r in records).values()) == {2}, table

    delete_unseen(rig, ";".join(f"DELETE FROM {table} WHERE n % 3 = 0" for table in tables))
    rig.sql(";".join(f"DELETE FROM {table} WHERE n % 6 = 1" for table in tables))
    for table in tables:
        refresh(rig, table)
    rig.wait(30)
    for table in tables:
        left = sorted(n for (n,) in rig.sql(f"SELECT n FROM {table}"))
        assert sorted(row["n"] for row in rig.topic_rows(table)) == left, table
        assert sorted(row["n"] for row in rig.documents(table).values()) == left, table


@pytest.mark.parametrize(
    ("name", "was", "now"), [("numeric", "1.0", "1.00"), ("citext", "a", "A"), ("interval", "P1D", "PT24H")]
)
def test_key_that_changes_only_its_spelling_leaves_no_twin(rig, name, was, now):
    rig.sql(f"{TYPES} CREATE TABLE items (id {name} PRIMARY KEY); INSERT INTO items VALUES ('{was}')")
    rig.configure(["items"])
    rig.start()
    rig.wait()
    rig.sql(f"UPDATE items SET id = '{now}'")
    rig.wait()
    assert rig.topic_rows("items") == [{"id": now}]
    delete_unseen(rig, f"UPDATE items SET id = '{was}'")
    refresh(rig, "items")
    rig.wait()
    assert rig.topic_rows("items") == [{"id": was}]


@pytest.mark.parametrize(
    ("name", "kept", "gone", "ddl"),
    [
        ("mood", "", "sad", "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'"),
        ("regclass", "pg_class", "lone", "DROP TYPE lone"),
    ],
)
def test_key_that_postgres_can_no_longer_read_is_swept(rig, name, kept, gone, ddl):
    rig.sql(f"{TYPES} CREATE TABLE items (id {name} PRIMARY KEY, n int)")
    rig.sql(f"INSERT INTO items VALUES ('{kept}', 1), ('{gone}', 2)")
    rig.configure(["items"])
    rig.start()
    rig.wait()
    delete_unseen(rig, "DELETE FROM items WHERE n = 2")
    rig.sql(ddl)
    refresh(rig, "items")
    rig.wait(15)
    assert [row["n"] for row in rig.topic_rows("items")] == [1]


@contextmanager
def reading(rig):
    """The reads of `items`, as it is now."""
    rig.configure(["items"])
    scope = connector(rig).scope
    with connect(scope) as connection:
        types = TypeCatalog(connection)
        [table] = take_inventory(scope, types).tables.values()
        yield selects.TableSelects(connection, table, RowEncoders(types, {}).of(table))


@pytest.mark.parametrize(
    "ddl", ["ALTER DOMAIN positive ADD CHECK (VALUE < 5) NOT VALID", "ALTER TABLE items RENAME TO things"]
)
def test_row_that_cannot_be_looked_up_is_not_taken_for_gone(rig, ddl):
    rig.sql(f"{TYPES} CREATE TABLE items (id positive[] PRIMARY KEY); INSERT INTO items VALUES ('{{9}}')")
    with reading(rig) as reads:
        assert reads.by_keys([b'{"id":[9]}']) == {b'{"id":[9]}': [b"{9}"]}
        rig.sql(ddl)
        with pytest.raises(selects.TableAltered):
            reads.by_keys([b'{"id":[9]}'])


def test_key_is_read_though_its_type_was_renamed(rig):
    rig.sql(f"{TYPES} CREATE TABLE items (id pair PRIMARY KEY); INSERT INTO items VALUES ('(1,a)')")
    with reading(rig) as reads:
        rig.sql("ALTER TYPE pair RENAME TO couple")
        assert reads.after([b"(0,a)"], None) == ([[b"(1,a)"]], None)


@pytest.mark.parametrize("name", ["varchar(9)", "positive", "citext", 'text COLLATE "POSIX"'])
def test_chunks_and_lookups_go_by_the_index(rig, name):
    rig.sql(f"{TYPES} CREATE TABLE items (id {name}, n int, mood temper, PRIMARY KEY (id, n, mood))")
    rig.sql("INSERT INTO items SELECT n, n, 'sad' FROM generate_series(10000, 19999) n; ANALYZE items")
    key = b'{"id":%b,"n":19999,"mood":"sad"}' % (b"19999" if name == "positive" else b'"19999"')
    with reading(rig) as reads:
        assert len(reads.after([b"19990", b"19990", b"sad"], None)[0]) == 9
        assert reads.by_keys([key])[key]
    scans = "SELECT seq_tup_read, idx_tup_fetch FROM pg_stat_user_tables WHERE relname = 'items' AND idx_scan >= 2"
    [fetched] = eventually(lambda: rig.sql(scans))
    assert sum(fetched) < 100


def test_field_that_was_replaced_since_a_row_was_written_stops_nothing(rig):
    rig.sql(f"{TYPES} CREATE TABLE items (id int PRIMARY KEY, value lone)")
    rig.configure(["items"])
    running = rig.start()
    rig.wait()
    running.stop()
    rig.sql("""INSERT INTO items VALUES (1, ROW('a"b')); ALTER TYPE lone DROP ATTRIBUTE word, ADD ATTRIBUTE n int[]""")
    rig.start()
    rig.wait(15)
    assert rig.topic_rows("items") == [{"id": 1, "value": {"n": None}}]


def test_request_for_malformed_keys_holds_up_no_others(rig):
    rig.sql(
        f"{TYPES} CREATE TABLE items (a ltree, b int[], PRIMARY KEY (a, b)); INSERT INTO items VALUES ('a', '{{1}}')"
    )
    rig.configure(["items"])
    rig.start()
    rig.wait()
    malformed = [b"7", b'{"a":"a..!","b":[1]}', b'{"a":"a","b":[[[[[[[1]]]]]]]}', b'{"a":"\\u0000","b":["x"]}']
    refresh(rig, "items", [*malformed, b'{"a":"a","b":[1]}'])
    rig.wait(15)
    assert [event["after"] for event in rig.events("items") if event["op"] == "r"] == [{"a": "a", "b": [1]}] * 2
    assert rig.topic_rows("items") == [{"a": "a", "b": [1]}]
