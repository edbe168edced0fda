"""Rows that SQL cannot give are dead-lettered alone, and no migration leaves a document by SQL stale or leaking."""

import json
from contextlib import closing, contextmanager

import pytest

import cdc
from cdc.errors import FatalError
from cdc.health.observer import Observer
from cdc.operations.wait import Deadline, Pending, _ReaderBarrier
from cdc_postgres.catalog.inventory import take_inventory
from cdc_postgres.catalog.types import TypeCatalog
from cdc_postgres.check.source import check
from cdc_postgres.connection import connect
from cdc_postgres.documents.nested import selects_of
from cdc_postgres.rows import NULL_KEY, RowEncoders
from cdc_postgres.selects import TableAltered, TableLocked
from tests.documents.shop import configure, documents, events, streaming, topic
from tests.support.topics import compacted
from tests.support.waiting import eventually

ITEMS = """
    CREATE TABLE items (id int PRIMARY KEY, slug text, parts int, parent int); ALTER TABLE items REPLICA IDENTITY FULL;
    INSERT INTO items SELECT n, 's' || n, 1, n FROM generate_series(1, 9) n;
"""
SHARE = {"columns": "id", "fields": {"share": "12 / parts"}}


def held(rig, name):
    return list(compacted(rig.records(topic(rig, name))).values())


@contextmanager
def planned_selects(rig):
    scope = rig.pipeline().connectors["store"].scope
    with connect(scope) as connection:
        encoders = RowEncoders(TypeCatalog(connection), {})
        inventory = take_inventory(scope, encoders.types)
        assert [str(each.finding) for each in inventory.refused.values()] == []
        yield [selects_of(inventory.tables[name], encoders) for name in scope.documents.values()]


def dead_letters(rig):
    with pytest.raises(FatalError, match=r"dead letter|could not be"):
        rig.wait()
    return rig.cdc("dlq", "list").stdout


def test_row_that_fails_or_has_a_bad_key_is_dead_lettered_alone_until_it_is_corrected(rig):
    rig.sql(ITEMS + "UPDATE items SET parts = 0 WHERE id = 4")
    configure(
        rig,
        field={"table": "items", **SHARE},
        embed={
            "table": "items",
            "columns": "id",
            "embed": {"x": {"table": "items", "join": {"id": "parent"}, **SHARE}},
        },
        query={"sql": "SELECT slug, 12 / parts AS share FROM items", "key": "slug"},
        joined={"sql": "SELECT a.id FROM items a JOIN items b ON b.id = a.parent WHERE 12 / b.parts > 0", "key": "id"},
    )
    rig.start()
    assert dead_letters(rig).count("DivisionByZero") == 4
    assert [len(held(rig, name)) for name in ("field", "embed", "query", "joined")] == [8] * 4

    rig.sql("""UPDATE items SET parts = CASE id WHEN 7 THEN 0 ELSE 2 END;
               INSERT INTO items VALUES (10, 's1', 2), (11, NULL, 2)""")
    letters = dead_letters(rig)
    assert [letters.count(each) for each in ("DivisionByZero", "several rows with this key", "key is NULL")] == [
        4,
        1,
        1,
    ]
    assert sorted(each["slug"] for each in held(rig, "query") if each["share"] != 6) == ["s1", "s7"]
    assert [each["id"] for each in held(rig, "field") if each["share"] != 6] == [7]

    rig.sql("UPDATE items SET parts = 3, slug = 's' || id")
    assert [each["share"] for each in documents(rig, "query")] == [4] * 11
    assert [each["share"] for each in documents(rig, "field")] == [4] * 11


RANKED = "SELECT id, 12 / parts AS share, rank() OVER (ORDER BY id DESC) AS place FROM items"
TWICE = "WITH c AS {} (SELECT id, parent, {} AS share FROM items) SELECT a.id, b.share FROM c a JOIN c b ON b.id = a.{}"
SHARED = """
    CREATE FUNCTION share_of(n int) RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN 12 / n; END';
    UPDATE items SET parts = 0 WHERE id = 4;
"""


def test_row_fails_alone_where_postgres_would_compute_all_rows(rig):
    views = f"CREATE VIEW ranked AS {RANKED}; CREATE VIEW best AS SELECT * FROM public.ranked r WHERE place < 99"
    rig.sql(ITEMS + SHARED + views)
    queries = [
        RANKED,
        TWICE.format("", "12 / parts", "parent"),
        TWICE.format("MATERIALIZED", "12 / parts", "id"),
        TWICE.format("", "share_of(parts)", "id"),
        "SELECT id, 12 / parts share FROM items ORDER BY parent LIMIT 50",
        "SELECT id, coalesce(share, 0) AS share, count(*) OVER () FROM (SELECT id, 12 / sum(parts) AS share"
        " FROM items GROUP BY id) g",
        "SELECT i.id::int8, share FROM items i LEFT JOIN best USING (id)",
        # Other keys' values that a window or an order needs must still be computed.
        "SELECT id, 12 / parts * count(n) OVER () / 9 AS share FROM (SELECT id, parts, parent + 0 AS n FROM items) s",
        "SELECT id, 12 / parts AS share, -id AS n FROM (SELECT id, parts FROM items UNION ALL SELECT -id, parts"
        " FROM items) i ORDER BY n LIMIT 9",
        "SELECT concat(id) AS id, 12 / parts AS share FROM items",  # no table gives these keys
        "SELECT concat(id) AS id, share_of(parts) AS share FROM items",
        "SELECT id, share FROM best WHERE id < 6 UNION ALL SELECT abs(id), 12 / parts FROM items WHERE id > 5",
    ]
    forms = [{"sql": text, "key": "id"} for text in queries] + [{"table": "best", "key": "id"}]
    for text in (
        "SELECT share FROM best WHERE id = items.id",
        f"SELECT share FROM ({queries[1]}) q WHERE id = items.id",
    ):
        forms.append({"table": "items", "columns": "id", "fields": {"share": text}})
    configure(rig, **{f"d{number}": form | {"depends_on": []} for number, form in enumerate(forms)})
    with planned_selects(rig) as planned:
        for form, selects in zip(forms, planned, strict=True):
            rows, cursor = selects.after(None, None)
            while cursor:
                more, cursor = selects.after(cursor, None)
                rows += more
            shares = {int(row[0]): json.loads(selects.encoder.row_or_none(row) or "{}").get("share") for row in rows}
            assert shares == {n: None if n == 4 else 12 for n in range(1, 10)}, form


def test_no_name_of_ours_takes_the_place_of_a_whole_row(rig):
    rig.sql(ITEMS + "UPDATE items SET parts = 0 WHERE id = 4")
    forms = []
    for alias in ("c0", "c1", "column1", "column2", "k", "t", "f"):
        row = f"SELECT to_jsonb({alias}) FROM (SELECT items.slug, 12 / items.parts AS share) {alias}"
        forms.append({"table": "items", "columns": "id", "fields": {"x": row}})
        forms.append({"sql": f"SELECT id, ({row}) AS x FROM items", "key": "id"})
    configure(rig, **{f"d{number}": form for number, form in enumerate(forms)})
    with planned_selects(rig) as planned:
        for form, selects in zip(forms, planned, strict=True):
            for keys in ([b'{"id":1}'], [b'{"id":1}', b'{"id":4}']):  # the second takes the way of a failure
                row = selects.encoder.row(selects.by_keys(keys)[keys[0]])
                assert json.loads(row) == {"id": 1, "x": {"slug": "s1", "share": 12}}, form


def test_query_that_cannot_name_its_bad_row_says_so_and_recovers_and_other_tables_go_on(rig):
    rig.sql(ITEMS + SHARED + "CREATE TABLE other (id int PRIMARY KEY)")
    configure(rig, ["other"], product={"sql": "SELECT abs(id) AS id FROM items WHERE 12 / parts > 0", "key": "id"})
    [*_, warning] = check(rig.pipeline().connectors["store"].scope, (), ()).findings
    assert (warning.level, "cannot list its keys" in warning.remedy) == ("warning", True)
    rig.start()
    for row in (1, 2):  # in the first snapshot, and then after a change
        rig.sql(f"INSERT INTO other VALUES ({row}); UPDATE items SET parts = 0 WHERE id = 4")
        with pytest.raises(FatalError, match=r"(?s)cannot update the document product.*list its keys.*DivisionByZero"):
            rig.wait()
        assert len(rig.topic_rows("other")) == row
        if row == 2:
            status = rig.cdc("status")
            assert (status.returncode != 0, "cannot list its keys" in status.stdout) == (True, True)
        rig.sql(f"UPDATE items SET parts = 1; INSERT INTO items VALUES ({9 + row}, 'x', 1)")
        assert len(documents(rig)) == 9 + row


def test_barrier_that_passed_a_stalled_topic_does_not_count_once_the_stall_has_ended(rig):
    rig.sql(ITEMS + SHARED)
    configure(rig, product={"sql": "SELECT abs(id) AS id FROM items WHERE 12 / parts > 0", "key": "id"})
    rig.start()
    with Observer(rig.pipeline()) as observer:
        barrier = _ReaderBarrier(observer, "store")
        Deadline(30).until(barrier.require_passed)
        rig.sql("UPDATE items SET parts = 1")
        eventually(lambda: not observer.checkpoints["store"].catch_up(stable=True).source(topic(rig)).problem)
        with pytest.raises(Pending):
            barrier.require_passed()
        Deadline(30).until(barrier.require_passed)
    assert len(held(rig, "product")) == 9


def test_wait_for_one_view_says_that_its_topic_is_stalled(rig):
    rig.sql(ITEMS + SHARED)
    cache = {"products": {"from": "product", "as": "json", "key": "product:{id}"}}
    configure(rig, cache=cache, product={"sql": "SELECT abs(id) AS id FROM items WHERE 12 / parts > 0", "key": "id"})
    rig.start("store")
    with pytest.raises(FatalError, match="cannot list its keys"):
        rig.wait()
    with pytest.raises(FatalError, match="cannot list its keys"):
        cdc.load(rig.file, rig.environment).wait(1, view="products")


def test_dead_letter_that_another_keys_row_caused_clears_once_that_row_is_corrected(rig):
    rig.sql(ITEMS + SHARED)
    text = TWICE.format("", "share_of(parts)", "parent") + " WHERE b.share > 0"  # which has paths, and computes all
    configure(rig, product={"sql": text, "key": "id", "depends_on": []})
    rig.start()
    assert dead_letters(rig).count("DivisionByZero") > 1
    rig.sql("UPDATE items SET parts = 1 WHERE id = 4")
    eventually(lambda: len(held(rig, "product")) == 9)
    rig.wait()


# No text of the document leads to `extras`: only the domain's check does, and only for some values.
CHECKED = """
    CREATE TABLE extras (n int PRIMARY KEY);
    CREATE FUNCTION allowed(n int) RETURNS bool LANGUAGE plpgsql STABLE AS $$
        BEGIN IF n > 50 THEN PERFORM FROM extras; END IF; RETURN true; END $$;
    CREATE DOMAIN checked AS int CHECK (allowed(VALUE));
"""


def test_functions_and_untraceable_sql_are_followed_by_reading_everything(rig):
    ddl = f"""{ITEMS} {CHECKED}
        CREATE TABLE rates (rate int PRIMARY KEY) PARTITION BY LIST (rate);
        CREATE TABLE usual PARTITION OF rates DEFAULT;
        INSERT INTO rates VALUES (2);
        CREATE FUNCTION priced(n int) RETURNS int LANGUAGE plpgsql STABLE AS $$
            BEGIN RETURN n::checked * (SELECT rate FROM usual); END $$;
    """
    priced = {"table": "items", "columns": "id", "fields": {"price": "priced(parts)"}, "depends_on": "rates"}
    streaming(rig, ddl, priced=priced, odd={"sql": "SELECT id FROM items WHERE id IN (TABLE rates)", "key": "id"})
    rig.sql("UPDATE rates SET rate = 3")
    assert ({each["price"] for each in documents(rig, "priced")}, documents(rig, "odd")) == ({3}, [{"id": 3}])
    rig.sql("UPDATE items SET parts = 99 WHERE id = 1")  # a branch that no check has taken
    assert "`depends_on: [public.extras]`" in dead_letters(rig)
    rig.sql("CREATE OR REPLACE FUNCTION priced(n int) RETURNS int LANGUAGE sql AS 'SELECT 7'")
    assert [each["price"] for each in documents(rig, "priced")] == [7] * 9


def test_unlisted_table_is_noticed_in_a_result_that_was_cut_short(rig):
    rig.sql(f"""{ITEMS} {CHECKED}
        CREATE FUNCTION big(n int) RETURNS text LANGUAGE sql AS $$SELECT repeat('x', n::checked)$$""")
    configure(rig, product={"sql": "SELECT id, big(parts * 1000000) FROM items", "key": "id", "depends_on": []})
    with planned_selects(rig) as [selects]:
        assert all("reads public.extras" in row.reason for row in selects.first(9))


def test_view_that_was_replaced_or_is_locked_is_not_read_until_it_has_been_analysed(rig):
    rig.sql(ITEMS + "CREATE VIEW shown AS SELECT id, 'none' AS text FROM items")
    configure(rig, [{"name": "items", "exclude": "slug"}], product={"table": "shown", "key": "id"})
    scope = rig.pipeline().connectors["store"].scope
    with connect(scope) as connection, closing(rig.connect()) as migration:
        types = TypeCatalog(connection)
        table = take_inventory(scope, types).tables[topic(rig)]
        selects = selects_of(table, RowEncoders(types, {}))
        keys = [b'{"id":1}', b'{"id":"no number"}', NULL_KEY]
        assert selects.by_keys(keys) == dict(zip(keys, [[b"1", b"none"], None, None], strict=True))

        migration.execute("CREATE OR REPLACE VIEW shown AS SELECT id, slug AS text FROM items")
        with pytest.raises(TableLocked):
            selects.by_keys(keys)
        migration.commit()
        with pytest.raises(TableAltered):
            selects.by_keys(keys)
        migration.execute("LOCK items")
        waiting = take_inventory(scope, types, [table])
        assert (waiting.tables[topic(rig)], waiting.locked) == (table, {topic(rig)})
        migration.commit()
        assert "hides the column" in take_inventory(scope, types, [table]).refused[topic(rig)].finding.problem


def test_large_slow_and_oddly_typed_results_are_read_whole(rig):
    rig.sql("""
        CREATE EXTENSION citext; CREATE TYPE kind AS ENUM ('b', 'a');
        CREATE TABLE one (name citext PRIMARY KEY, pause int);
        CREATE TABLE two (name citext PRIMARY KEY, tags citext[]);
        ALTER TABLE one REPLICA IDENTITY FULL;
        INSERT INTO one SELECT 'N' || n, 1 FROM generate_series(1, 12) n; INSERT INTO two VALUES ('x', '{n1}');
    """)
    text = """SELECT 'a'::kind AS kind, name, repeat('x', 1000000) AS big,
                     (SELECT count(*) FROM generate_series(1, pause)) AS n
                FROM one UNION ALL
              SELECT 'b', name, '', (SELECT count(*) FROM one WHERE one.name = ANY (tags)) FROM two"""
    configure(rig, product={"sql": text, "key": ["kind", "name"]})
    scope = rig.pipeline().connectors["store"].scope
    with connect(scope) as connection:
        types = TypeCatalog(connection)
        selects = selects_of(take_inventory(scope, types).tables[topic(rig)], RowEncoders(types, {}))
        pages, cursor = [], None
        while not pages or cursor:
            rows, cursor = selects.after(cursor, None)
            pages.append([(row[1], row[3]) for row in rows])
        assert (len(pages) > 2, sum(map(len, pages)), pages[0][0]) == (True, 13, (b"x", b"1"))
        [by_array] = [number for number, route in selects.routes.items() if route.steps]
        assert selects.keys({by_array: [[b"N1"]]}, 9) == {by_array: [b'{"kind":"b","name":"x"}']}

        rig.sql("UPDATE one SET pause = 2000000000 WHERE name = 'n1'")
        connection.execute("SET statement_timeout = '300ms'")
        keys = [b'{"kind":"a","name":"N%d"}' % n for n in (1, 2)]
        with pytest.raises(TableAltered, match="timeout"):
            selects.by_keys(keys)
        [slow] = selects.by_keys(keys).values()
        assert "did not finish" in slow.reason


def test_ddl_refreshes_a_document_only_if_its_sql_reads_what_changed(rig):
    ddl = f"{ITEMS} CREATE TYPE mood AS ENUM ('glad'); ALTER TABLE items ADD mood mood DEFAULT 'glad', ADD spare int"
    whole = {"table": "items", "columns": "id", "fields": {"row": "to_jsonb(items)"}}
    streaming(
        rig, ddl, some={"sql": "SELECT id, parts, upper(mood::text) AS mood FROM items", "key": "id"}, whole=whole
    )
    rig.sql("ALTER TABLE items DROP spare, ADD extra int; UPDATE items SET parts = 5 WHERE id = 1")
    assert [each["op"] for each in events(rig, "some")] == ["r"] * 9 + ["u"]
    assert [each["row"] for each in documents(rig, "whole")] == rig.table_rows("items")
    rig.sql("ALTER TYPE mood RENAME VALUE 'glad' TO 'sad'")
    assert {each["mood"] for each in documents(rig, "some")} == {"SAD"}
    rig.sql("ALTER TABLE items ALTER parts TYPE int USING 3")
    assert {each["parts"] for each in documents(rig, "some")} == {3}
    rig.sql("ALTER TABLE items RENAME parts TO pieces")
    with pytest.raises(FatalError, match='column "parts" does not exist'):
        rig.wait()
    rig.sql("ALTER TABLE items RENAME pieces TO parts; TRUNCATE items")
    assert documents(rig, "some") == documents(rig, "whole") == []
