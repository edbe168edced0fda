"""A row that Postgres has before and after a migration never leaves a view, not for a moment."""

import json
from contextlib import contextmanager

import pytest

from cdc.errors import FatalError
from cdc.health.status import status
from cdc.operations.rebuild import rebuild
from cdc.worker import consumer
from tests.support.background import in_background
from tests.support.rig import in_order
from tests.support.topics import compacted
from tests.support.waiting import eventually
from tests.worker.items import CACHE, SEARCH, assert_views_equal_table, cached, logged, prepare, searched

KEPT = [str(id) for id in range(1, 11)]  # of the 20 rows. The others are for deleting.
PARTED = """
    CREATE TABLE parted (id int PRIMARY KEY, name text) PARTITION BY RANGE (id);
    CREATE TABLE part PARTITION OF parted FOR VALUES FROM (0) TO (100);
    CREATE TABLE notes (id int PRIMARY KEY, name text);
    INSERT INTO parted SELECT * FROM items; INSERT INTO notes SELECT * FROM items
"""
NOTED = {"table": "items", "embed": {"note": {"table": "notes", "join": {"id": "id"}}}}


@contextmanager
def always_shown(*readers):
    """Each reader gives the kept rows that its view lacks, and is asked all the time."""

    def read(done):
        missed, rounds = set(), 0
        while not done.wait(0.005) or not rounds:
            missed.update(row for reader in readers for row in reader())
            rounds += 1
        return missed

    with in_background(read) as reading:
        yield
    assert reading.result() == set()


def in_cache(rig, prefix, holding=""):
    keys = [f"{rig.name}:{prefix}:{id}" for id in KEPT]
    return lambda: [key for key, value in zip(keys, rig.cache.mget(keys), strict=True) if holding not in (value or "?")]


def in_search(rig):
    """By what they hold, since a new key gives them new ids."""
    index = f"{rig.name}-items"

    def missing():
        hits = rig.search.search(index=index, size=100)["hits"]["hits"]
        return set(KEPT) - {str(hit["_source"]["id"]) for hit in hits}

    return missing


def prepare_search(**settings):
    return {"items": SEARCH["items"] | {"settings": {"refresh_interval": "50ms"}, **settings}}


def json_view(source, **settings):
    return {"from": source, "as": "json", "key": f"{source}:{{id}}", **settings}


def copy_of(table, without):
    return f"""CREATE TABLE next (LIKE {table} INCLUDING ALL);
               INSERT INTO next SELECT id, name || '+' FROM {table} WHERE id <> {without};"""


def reload_of(table, without):
    return f"""CREATE TEMP TABLE kept ON COMMIT DROP AS SELECT id, name || '+' FROM {table} WHERE id <> {without};
               TRUNCATE {table}; INSERT INTO {table} SELECT * FROM kept"""


def swap_of(table):
    return f"ALTER TABLE {table} RENAME TO former; ALTER TABLE next RENAME TO {table}"


@contextmanager
def shop(rig):
    """A table, a partitioned one, and a document that embeds a third. No kept row may ever get a delete."""
    prepare(rig)
    rig.sql(PARTED)
    cache = {name: json_view(name) for name in ("items", "parted", "noted")}
    rig.configure(["items", "part*"], prepare_search(), cache, documents={"noted": NOTED})
    reader = rig.start("store")
    rig.start("search", "cache")
    rig.wait()
    views = in_cache(rig, "items", "item"), in_cache(rig, "parted", "item"), in_cache(rig, "noted", '"note":{')
    with always_shown(in_search(rig), *views):
        yield reader
    for topic in (rig.topic("items"), rig.topic("parted"), f"{rig.name}.store.noted"):
        assert not {str(json.loads(each.key)["id"]) for each in rig.records(topic) if not each.value} & set(KEPT)


def assert_shop_is_right(rig):
    assert_views_equal_table(rig)
    assert cached(rig, "parted:") == rig.table_rows("parted")
    noted = "SELECT to_jsonb(i) || jsonb_build_object('note', to_jsonb(n)) FROM items i LEFT JOIN notes n USING (id)"
    assert cached(rig, "noted:") == in_order(row for (row,) in rig.sql(noted))


def problems(rig):
    return {table.problem for connector in status(rig.pipeline()).connectors for table in connector.tables} - {None}


def test_tables_are_reloaded_and_swapped_under_their_views(rig):
    with shop(rig) as reader:
        for table, without in [("items", 20), ("parted", 20), ("part", 19), ("notes", 19)]:
            rig.sql(reload_of(table, without))
        assert_shop_is_right(rig)

        rig.sql(copy_of("part", 18))
        rig.sql("""DROP TABLE part; ALTER TABLE next RENAME TO part;
                   ALTER TABLE parted ATTACH PARTITION part FOR VALUES FROM (0) TO (100)""")
        assert_shop_is_right(rig)

        reader.stop()  # so that the former tables are still published when they are emptied
        for table, emptying in [("items", "DELETE FROM former"), ("notes", "TRUNCATE former")]:
            for step in (copy_of(table, 17), swap_of(table), emptying, "DROP TABLE former"):
                rig.sql(step)
        rig.sql("""UPDATE parted SET name = name || '+';
                   CREATE TABLE next (LIKE parted INCLUDING ALL) PARTITION BY RANGE (id);
                   CREATE TABLE whole PARTITION OF next DEFAULT; INSERT INTO next SELECT * FROM parted WHERE id < 17""")
        rig.sql(swap_of("parted"))
        rig.sql("DELETE FROM former")
        rig.sql("DROP TABLE former")
        rig.start("store")
        assert_shop_is_right(rig)


def test_views_of_an_absent_table_serve_on_and_are_unhealthy(rig):
    with shop(rig) as reader:
        rig.sql("ALTER TABLE parted RENAME TO aside")  # only a wildcard matches it, but a view reads it
        with pytest.raises(FatalError, match=r"(?s)public\.parted was dropped or renamed.*rename it back"):
            rig.wait()
        rig.sql("DELETE FROM aside WHERE id = 20; ALTER TABLE aside RENAME TO parted")

        rig.sql(copy_of("notes", 20) + "DROP TABLE notes")
        with pytest.raises(FatalError, match=r"no table public\.notes"):
            rig.wait()
        rig.sql("ALTER TABLE next RENAME TO notes")

        rig.sql(copy_of("items", 19) + "DROP TABLE items")
        with pytest.raises(FatalError, match=r"public\.items was dropped or renamed"):
            rig.wait()
        reader.stop()
        rig.start("store")
        with pytest.raises(FatalError, match=r"public\.items was dropped or renamed"):
            rig.wait()
        [problem] = problems(rig)
        assert "its views keep their rows" in problem
        rig.sql("ALTER TABLE next RENAME TO items")
        assert_shop_is_right(rig)
        assert not problems(rig)


def test_new_key_is_taken_over_by_a_new_generation(rig):
    prepare(rig, search=prepare_search(), cache=None)
    rig.sql("ALTER TABLE items ADD created int NOT NULL DEFAULT 7")
    rig.start()
    rig.wait()
    with always_shown(in_search(rig)):
        for change, ids in [
            ("DROP CONSTRAINT items_pkey, ADD PRIMARY KEY (id, created)", "{}:7"),
            ("ALTER id TYPE text", "{}:7"),  # each old key has the id of a new one
        ]:
            rig.sql(
                f"ALTER TABLE items {change}; DELETE FROM items WHERE id = (SELECT max(id) FROM items WHERE "
                "id::int > 10)"
            )
            assert_views_equal_table(rig)
            assert rig.documents("items").keys() == {ids.format(row["id"]) for row in rig.table_rows("items")}
            keys = [json.loads(key) for key in compacted(rig.records(rig.topic("items")))]
            assert in_order(keys) == in_order({"id": id, "created": 7} for (id,) in rig.sql("SELECT id FROM items"))


def test_redis_view_keeps_its_rows_under_a_new_key(rig):
    prepare(rig, search=None)
    rig.sql("ALTER TABLE items ADD created int NOT NULL DEFAULT 7")
    rig.start()
    rig.wait()
    with always_shown(in_cache(rig, "items", "item")):
        rig.sql("""ALTER TABLE items DROP CONSTRAINT items_pkey, ADD PRIMARY KEY (id, created);
                   DELETE FROM items WHERE id = 20; UPDATE items SET name = name || '+'""")
        assert_views_equal_table(rig)  # its template is now one of a unique column
        rig.sql("ALTER TABLE items DROP CONSTRAINT items_pkey, ADD PRIMARY KEY (id), ALTER id TYPE text")
        assert_views_equal_table(rig)


def test_rows_written_while_a_column_had_another_name_are_not_taken_for_null(rig, log, monkeypatch):
    prepare(rig)
    rig.sql("ALTER TABLE items ADD shop text DEFAULT 'a'")
    cache = {
        "items": CACHE["items"] | {"where": {"shop": "a"}},
        "keyed": json_view("items", key="keyed:{shop}:{id}"),
        "narrow": json_view("items", key="narrow:{id}", columns=["shop"]),
    }
    search = prepare_search(where={"shop": "a"})
    rig.configure(["items"], search, cache)
    rig.start("store")
    workers = rig.start("search", "cache")
    rig.wait()

    def rename_and_write(old, new):
        rig.sql(f"ALTER TABLE items RENAME {old} TO {new}; UPDATE items SET name = name || '+'")
        eventually(lambda: rig.topic_rows("items") == rig.table_rows("items"))

    views = in_cache(rig, "items", "item"), in_cache(rig, "keyed:a", "item"), in_cache(rig, "narrow", '"shop":"a"')
    with always_shown(in_search(rig), *views):
        rename_and_write("shop", "store")
        eventually(lambda: len({entry["view"] for entry in logged(log, "no column 'shop'")}) == 4)
        workers.stop()
        rig.sql("DELETE FROM items WHERE id = 20")
        rename_and_write("store", "shop")
        # Or a batch would fold each such row into the one that follows it.
        monkeypatch.setattr(consumer, "MAX_RECORDS", 1)
        workers = rig.start("search", "cache")
        assert_views_equal_table(rig)
        pipeline = rig.pipeline()
        rebuild(pipeline, pipeline.view("cache.items"), lambda *_: None)
        assert searched(rig) == cached(rig) == cached(rig, "keyed:") == rig.table_rows("items")

    # The new name stays, and the view is edited to match. Its rebuild replays the rows of the former name.
    workers.stop()
    with always_shown(in_cache(rig, "items", "item")):
        rename_and_write("shop", "branch")
        rig.configure(["items"], cache={"items": CACHE["items"] | {"where": {"branch": "a"}}})
        rig.start("cache")
        assert_views_equal_table(rig)
