"""Any name that Postgres allows for a schema, table or column."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cdc.topic_names import is_topic_name, topic_name
from cdc_postgres import identifiers, selects
from tests.support.topics import compacted

# Each with its part of a topic's name.
NAMES = {
    "Order Lines": "Order-20Lines",
    "a\"b'c\\": "a-22b-27c-5c",
    "100%s %(x)b": "100-25s-20-25-28x-29b",
    "a.b": "a-2eb",
    "line\nbreak\t": "line-0abreak-09",
    "größe": "gr-c3-b6-c3-9fe",
    "select": "select",
    "t": "t",
    "{a:b}!*": "-7ba-3ab-7d-21-2a",
    "$1;--": "-241-3b--",
}

names = st.text(st.characters(codec="utf-8", exclude_characters="\0") | st.sampled_from('".* A'), min_size=1)


def quoted(name):
    return '"' + name.replace('"', '""') + '"'


def test_any_name_serves_for_a_schema_table_type_and_column(rig, monkeypatch):
    monkeypatch.setattr(selects, "MAX_ROWS", 2)
    tables = {name: f"{quoted(name)}.{quoted(name)}" for name in NAMES}
    for name, table in tables.items():
        kind = f"{quoted(name)}.{quoted(name + '?')}"
        rig.sql(
            f"CREATE SCHEMA {quoted(name)}; CREATE TYPE {kind} AS ENUM ('1', '2', '3', '4');"
            f"CREATE TABLE {table} ({quoted(name)} {kind} PRIMARY KEY, column1 int);"
            f"INSERT INTO {table} VALUES ('1', 0), ('2', 0), ('3', 0)"
        )
    rig.configure(
        list(tables.values()),
        cache={f"v{n}": {"from": tables[name], "key": f"{n}:{{{quoted(name)}}}"} for n, name in enumerate(NAMES)},
        kafka={"partitions": 1},
    )
    rig.start()
    rig.wait(30)
    connector = rig.pipeline().connectors["store"]
    topics = {name: rig.topic(f"{escaped}.{escaped}") for name, escaped in NAMES.items()}
    for name, table in tables.items():
        rig.sql(f"UPDATE {table} SET {quoted(name)} = '4' WHERE {quoted(name)} = '1'")
        connector.request_refresh(topics[name], [json.dumps({name: "2"}, ensure_ascii=False, separators=",:").encode()])
    rig.wait(30)

    for number, name in enumerate(NAMES):
        records = rig.records(topics[name])
        assert [record.event["op"] for record in records if record.value] == list("rrrdcr")
        assert list(compacted(records).values()) == [{name: label, "column1": 0} for label in "234"]
        assert (records[0].event["source"]["schema"], records[0].event["source"]["table"]) == (name, name)
        assert rig.keys(f"{number}:") == {label: {name: label, "column1": "0"} for label in "234"}


def test_columns_that_elasticsearch_would_refuse_are_renamed(rig):
    kept = [*NAMES, "id_", "_id_x", "x.y", "x.z", " padded ", "properties", "_doc", "*", "a" * 63]
    renamed = {
        "_id": "_id__",
        "_id_": "_id___",
        "_source": "_source_",
        "_routing.a": "_routing_a_",
        " ": "__",
        ".": "___",
        "a..b": "a__b_",
        "end.": "end__",
        "t.keyword": "t_keyword_",
        "a.b.c": "a_b_c_",
        ".".join("p" * 25): "p_" * 25,
    }
    columns = [*kept, *renamed]
    inner = ["_id", "a.b", "a", " "]
    rig.sql(
        f"CREATE TYPE odd AS ({', '.join(f'{quoted(name)} int' for name in inner)});"
        f"CREATE TABLE items (id int PRIMARY KEY, record odd, {', '.join(f'{quoted(n)} text' for n in columns)})"
    )
    rig.sql(f"INSERT INTO items VALUES (1, '(0,1,2,3)', {', '.join(map(str, range(len(columns))))})")
    rig.configure(["items"], search={"items": {"from": "items"}})
    rig.start()
    rig.wait()
    assert list(rig.topic_rows("items")[0]) == ["id", "record", *columns]
    expected = {renamed.get(name, name): str(number) for number, name in enumerate(columns)}
    record = {"_id": 0, "a_b_": 1, "a": 2, "__": 3}
    assert rig.documents("items") == {"1": {"id": 1, "record": record, **expected}}


@pytest.mark.parametrize("kind", ["text", "pairs"])
def test_table_of_1600_columns_reaches_every_store(rig, kind):
    rig.sql("CREATE TYPE pair AS (a text, b text); CREATE TYPE pairs AS RANGE (subtype = pair)")
    rig.sql(f"CREATE TABLE items (id int PRIMARY KEY, {', '.join(f'c{n} {kind}' for n in range(1, 1600))})")
    insert = "INSERT INTO items (id, c1, c1599) VALUES (%s, 'empty', 'empty')"
    rig.sql(insert, [1])
    rig.configure(["items"], search={"items": {"from": "items"}}, cache={"items": {"from": "items", "key": "{id}"}})
    rig.start()
    rig.wait(30)
    rig.sql(insert, [2])
    rig.pipeline().connectors["store"].request_refresh(rig.topic("items"), [b'{"id":1}'])
    rig.wait(30)
    rows = {str(row["id"]): row for row in rig.topic_rows("items")}
    assert [len(row) for row in rows.values()] == [1600, 1600]
    assert rig.documents("items") == rows
    assert {key: set(fields) for key, fields in rig.keys().items()} == {key: {"id", "c1", "c1599"} for key in "12"}


@pytest.mark.parametrize(("first", "second"), [("a_b.c", "a.b_c"), ('a."b c"', 'a."b-20c"')])
def test_tables_whose_topics_would_collide_are_refused_until_one_is_named(rig, first, second):
    rig.sql("CREATE SCHEMA a; CREATE SCHEMA a_b")
    for number, table in enumerate((first, second)):
        rig.sql(f"CREATE TABLE {table} (id int PRIMARY KEY); INSERT INTO {table} VALUES ({number})")
    rig.configure([first, second])
    checked = rig.cdc("check")
    assert (checked.returncode, "`topic:`" in checked.stdout) == (1, True)

    rig.configure([first, {"name": second, "topic": rig.topic("other")}])
    rig.start()
    rig.wait()
    assert rig.topic_rows("other") == [{"id": 1}]


@given(names, names)
def test_displayed_name_means_that_table_alone_and_has_a_legal_topic(schema, table):
    pattern = identifiers.parse(identifiers.display(schema, table))
    assert pattern.exact == (schema, table)
    assert pattern.matches(schema, table)
    assert not pattern.matches(schema, table + "\n")
    assert is_topic_name(topic_name("shop", "store", schema, table))


def test_names_are_read_as_postgres_reads_them(rig):
    for text in ["Items", "ÄPFEL", 'Sales . "A.b"', '"a""b".SELECT', "a\u00a0b", "\u2003a"]:
        [(parts,)] = rig.sql("SELECT parse_ident(%s)", [text])
        assert identifiers.parse(text).exact == tuple(["public", *parts][-2:])


def test_long_names_that_differ_only_at_the_end_get_different_topics():
    first, second = (topic_name("shop", "store", "ö" * 31, "ö" * 30 + end) for end in "ab")
    assert first != second
    assert len(first) == len(second) == 249
