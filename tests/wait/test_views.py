"""What a wait for named views waits for, and what it does not."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from unittest.mock import Mock

import pytest

import cdc
from cdc.dev.servers import Postgres, Redis
from cdc.errors import ConfigError, FatalError
from cdc.kafka import topics
from cdc.operations import barriers
from cdc.operations.rebuild import rebuild
from cdc.worker import consumer, lifecycle
from cdc.worker.context import ViewContext
from cdc_postgres.connector import PostgresConnector
from tests.postgres.streaming import drop_slot
from tests.stateless import hooks
from tests.support.background import in_background
from tests.support.receiver import Receiver
from tests.support.waiting import eventually
from tests.web.serving import Site
from tests.worker import items

TABLES = """
    CREATE TABLE brands (id int PRIMARY KEY, name text);
    CREATE TABLE items (id int PRIMARY KEY, brand_id int REFERENCES brands, name text, body text);
    CREATE TABLE tags (id int PRIMARY KEY, n int);
    ALTER TABLE items ALTER body SET STORAGE EXTERNAL;
    CREATE INDEX ON items (brand_id);
    INSERT INTO brands VALUES (1, 'old');
    INSERT INTO items SELECT n, 1, 'old' FROM generate_series(1, 1500) n;
    INSERT INTO tags VALUES (1, 1), (2, 2)
"""
CACHE = {name: {"from": name, "as": "json", "key": f"{name}:{{id}}"} for name in ("items", "tags", "product")}
DOCUMENTS = {"product": {"table": "items", "fields": {"brand": "SELECT name FROM brands WHERE id = items.brand_id"}}}
NUMBERS = {"mappings": {"properties": {"name": {"type": "integer"}}}, "settings": {"refresh_interval": -1}}


@pytest.fixture
def shop(make_rig, own_server):
    """With a Postgres of its own, since an open transaction would keep other tests from making slots."""
    rig = make_rig(own_server(Postgres))
    rig.sql(TABLES)
    rig.configure(["items", "tags"], cache=CACHE, documents=DOCUMENTS)
    return rig


def cached(rig, key):
    return json.loads(rig.cache.get(f"{rig.name}:{key}") or "null")


@contextmanager
def refreshes_held(rig, table):
    """A refresh outwaits the transactions that have written to its table."""
    with rig.connect() as writer:
        writer.execute(f"INSERT INTO {table} (id) VALUES (-1)")
        yield
        writer.rollback()


def test_wait_is_held_by_the_work_that_its_writes_depend_on_and_by_no_other(shop, monkeypatch):
    pipeline, connector = cdc.load(shop.file, shop.environment), shop.pipeline().connectors["store"]
    shop.start()
    pipeline.wait(view=["items", "product", "cache.tags"])  # the first fill
    assert (len(shop.keys("items:")), len(shop.keys("product:"))) == (1500, 1500)

    def require_held(view, work, write):
        """Only that view waits, while the reader gets nowhere with this work."""
        with monkeypatch.context() as patch:
            patch.setattr(f"cdc_postgres.reader.{work}", lambda *_: time.sleep(0.01))
            shop.sql(write)
            pipeline.wait(20, view="items")
            with pytest.raises(FatalError, match=r"Gave up after 0.5 s\. The reader of store "):
                pipeline.wait(0.5, view=view)
        pipeline.wait(view=view)

    require_held("product", "documents.updater.DocumentUpdater._work", "UPDATE brands SET name = 'new'")
    assert {json.loads(each)["brand"] for each in shop.keys("product:").values()} == {"new"}

    require_held("tags", "snapshot.IncrementalSnapshots._sweep", "TRUNCATE tags; INSERT INTO tags VALUES (3, 3)")
    assert list(shop.keys("tags:")) == ["3"]

    shop.sql("ALTER TABLE tags RENAME n TO m")  # which sends nothing through the slot
    pipeline.wait(view="tags")
    assert cached(shop, "tags:3") == {"id": 3, "m": 3}

    with refreshes_held(shop, "items"):
        for topic in (shop.topic("items"), connector.topic_of("product")):
            connector.request_refresh(topic)
        shop.sql("UPDATE items SET name = 'new' WHERE id = 1")
        pipeline.wait(20, view=["items", "product"])
        assert (cached(shop, "items:1")["name"], cached(shop, "product:1")["name"]) == ("new", "new")
        with pytest.raises(FatalError, match="Gave up"):
            pipeline.wait(0.3)

        shop.sql("TRUNCATE tags; INSERT INTO tags VALUES (4, 4)")
        pipeline.wait(20, view="tags")
        assert list(shop.keys("tags:")) == ["4"]


@pytest.mark.extended
def test_value_that_must_be_read_from_a_locked_table_holds_only_its_own_views(shop):
    shop.configure(["items", "tags"], cache={name: CACHE[name] for name in ("items", "tags")})
    pipeline = cdc.load(shop.file, shop.environment)
    shop.sql("UPDATE items SET body = repeat('x', 20000) WHERE id = 1")
    running = shop.start()
    pipeline.wait()
    running.stop()
    shop.sql("UPDATE items SET name = 'new' WHERE id = 1; UPDATE tags SET n = 0")
    with shop.connect() as migration:
        migration.execute("LOCK items")
        shop.start()
        pipeline.wait(30, view="tags")
        assert cached(shop, "tags:1")["n"] == 0
        with pytest.raises(FatalError, match=r"Gave up after 1 s\. The reader of store "):
            pipeline.wait(1, view="items")
    pipeline.wait(view="items")
    assert (cached(shop, "items:1")["name"], len(cached(shop, "items:1")["body"])) == ("new", 20000)


def test_another_views_backlog_and_another_rows_dead_letter_do_not_count(rig):
    rig.sql("CREATE TABLE items (id int PRIMARY KEY, name text); INSERT INTO items VALUES (1, '1'), (2, '2')")
    rig.configure(["items"], {"found": {"from": "items", **NUMBERS}}, items.CACHE)
    pipeline = cdc.load(rig.file, rig.environment)
    rig.start("store", "cache")
    pipeline.wait(view="items")
    with pytest.raises(FatalError, match=r"Gave up after 0.3 s\. No worker has set up the view search\.found"):
        pipeline.wait(0.3, view=["items", "found"])

    rig.start("search")
    rig.sql("UPDATE items SET name = CASE id WHEN 1 THEN '10' ELSE 'no number' END")
    pipeline.wait(view="found", key=1)
    assert rig.documents("found")["1"]["name"] == "10"
    for key in (2, "002", '{"id": 2}', '{"id": "2"}'):
        with pytest.raises(FatalError, match=r'The row {"id":2} could not be written to search\.found'):
            pipeline.wait(view="found", key=[1, key])
    pipeline.wait(view="items", key=2)
    pipeline.wait(view="found", key=None)
    with pytest.raises(ConfigError, match="'items:2' is not a key"):
        pipeline.wait(view=["items", "found"], key="items:2")
    done = [rig.cdc("wait", *words) for words in (["found", "items"], ["found", "--key", "2", "--json"], ["fond"])]
    assert [each.returncode for each in done] == [0, 1, 2]
    assert (done[0].stdout, json.loads(done[1].stdout)["ok"]) == ("Up to date: found, items.\n", False)

    def refreshes():
        return rig.search.indices.stats(index=f"{rig.name}-found")["_all"]["primaries"]["refresh"]["external_total"]

    before = refreshes()
    rig.sql("UPDATE items SET name = '20'")
    with ThreadPoolExecutor(50) as threads:
        list(threads.map(lambda _: pipeline.wait(view="found", key=2), range(50)))
    assert ({each["name"] for each in rig.documents("found").values()}, refreshes() - before) == ({"20"}, 1)


@pytest.mark.extended
def test_webhook_and_invalidated_cache_have_the_change_though_they_slept(rig, monkeypatch):
    monkeypatch.setattr(consumer, "IDLE_SECONDS", 0.1)
    asleep, paused = set(), consumer.ViewConsumer.paused
    monkeypatch.setattr(consumer.ViewConsumer, "paused", lambda self: asleep.add(self) or paused(self))
    rig.sql(items.TABLE)
    cache = items.CACHE | {"pages": {"from": "items", "as": "invalidate", "key": "page:{id}"}}
    with closing(Receiver()) as receiver:
        hooks.configure(rig, receiver, ["items"], {"changed": {"from": "items"}}, cache)
        pipeline = cdc.load(rig.file, rig.environment)
        running = rig.start()
        pipeline.wait(view=["changed", "pages", "items"])
        eventually(lambda: len(asleep) == 3)
        for number in range(1, 11):
            rig.cache.set(f"{rig.name}:page:{number}", "stale")
            rig.sql("UPDATE items SET name = 'new' WHERE id = %s", [number])
            pipeline.wait(view="pages")
            assert rig.cache.get(f"{rig.name}:page:{number}") is None
            pipeline.wait(view=["changed", "items"])
            assert (len(receiver.accepted()), cached(rig, f"items:{number}")["name"]) == (number, "new")
        running.stop()


@pytest.mark.extended
def test_wait_outlasts_a_lost_topic_a_flushed_store_and_its_own_idleness(rig, monkeypatch):
    monkeypatch.setattr(barriers, "IDLE_SECONDS", 0.2)
    foreign = {"from": {"topic": rig.topic("items")}, "as": "json", "key": "copy:{id}"}
    items.streaming(rig, search=None, cache=items.CACHE | {"copy": foreign})
    pipeline = cdc.load(rig.file, rig.environment)

    def sessions():
        return rig.sql("SELECT count(*) FROM pg_stat_activity WHERE datname = %s AND query ~ 'emit_mess'", [rig.name])

    def write_and_read(name):
        rig.sql("UPDATE items SET name = %s", [name])
        pipeline.wait(view="items")
        assert items.cached(rig) == rig.table_rows("items")

    write_and_read("first")
    pipeline.wait(view="copy")
    assert items.cached(rig, "copy:") == rig.table_rows("items")
    eventually(lambda: sessions() == [(1,)])  # the one that asks
    rig._delete_keys()
    write_and_read("after a flush")
    topics.delete_and_wait(rig.pipeline().kafka, rig.topic("items"))
    write_and_read("after a loss")


@pytest.mark.extended
def test_stopped_view_and_dropped_table_end_a_wait_with_their_reasons(rig):
    items.prepare(rig, search=None, cache={"items": items.CACHE["items"] | {"where": {"name": "item 1"}}})
    pipeline = cdc.load(rig.file, rig.environment)
    rig.run("--listen", "off")
    pipeline.wait(view="items")
    rig.sql("ALTER TABLE items RENAME name TO title")
    with pytest.raises(FatalError, match=r"^The view cache\.items is stopped\. There is no column 'name'"):
        pipeline.wait(30, view="items")
    rig.sql("DROP TABLE items")
    with pytest.raises(FatalError, match=r"^The table public\.items was dropped"):
        pipeline.wait(view="items")


@pytest.mark.extended
def test_view_that_missed_deletes_does_not_show_all_that_was_committed(rig):
    items.prepare(rig, search=None)
    rig.set_keys(rebuild="manual")
    rig.start()
    rig.wait()
    pipeline = rig.pipeline()
    with closing(ViewContext(pipeline, pipeline.view("items"))) as context:
        context.checkpoint.write_missed_deletes(context.view.generations()[0].id)
    with pytest.raises(FatalError, match=r"Run `cdc rebuild cache\.items`"):
        cdc.load(rig.file, rig.environment).wait(20, view="items")


@pytest.mark.extended
def test_store_that_evicts_keys_does_not_show_all_that_was_committed(make_rig, own_server):
    rig = make_rig(own_server(Redis))
    items.streaming(rig, search=None)
    rig.cache.set("ballast", os.urandom(4 << 20), ex=3600)
    rig.cache.config_set("maxmemory-policy", "volatile-lru", "maxmemory", rig.cache.info()["used_memory"] - (1 << 20))
    eventually(lambda: rig.cache.info()["evicted_keys"])
    rig.cache.config_set("maxmemory-policy", "allkeys-lru", "maxmemory", 0)
    with pytest.raises(FatalError, match="Redis has evicted keys"):
        cdc.load(rig.file, rig.environment).wait(20, view="items")


@pytest.mark.extended
def test_key_must_fit_one_of_the_named_views(rig):
    rig.sql("CREATE TABLE items (id int PRIMARY KEY, name text); CREATE TABLE texts (LIKE items, lang text)")
    rig.sql("ALTER TABLE texts ADD PRIMARY KEY (id, lang); INSERT INTO texts VALUES (1, 'no number', 'en')")
    rig.configure(["items", "texts"], {name: {"from": name, **NUMBERS} for name in ("items", "texts")})
    site = Site.of(rig.run("--listen", "127.0.0.1:0"))
    cases = {
        "view=texts&key=1": 400,
        "view=texts&view=items&key=1": 200,
        "view=texts&view=items&key=en": 400,
        "view=texts&view=items&key=1:de": 200,
        "view=texts&view=items&key=1:en": 504,
        'view=texts&key={"lang":"en","id":1}': 504,
    }
    assert {query: site.get(f"/wait?timeout=50&{query}").status for query in cases} == cases


@pytest.mark.extended
def test_wait_outlasts_a_new_member_a_new_key_a_deleted_index_and_a_dropped_slot(rig):
    table = "CREATE SCHEMA {0}; CREATE TABLE {0}.notes (id int PRIMARY KEY, n int); INSERT INTO {0}.notes VALUES (1, 0)"
    rig.sql(f"{items.TABLE}; {table.format('t1')}")
    search = {name: {"from": name, "settings": {"refresh_interval": -1}} for name in ("items", "notes")}
    rig.configure(["items", {"name": "t*.notes", "merge": "notes"}], search)
    pipeline, running = cdc.load(rig.file, rig.environment), rig.start()

    def write_and_read(write):
        rig.sql(write)
        pipeline.wait(60, view=["items", "notes"])
        assert items.searched(rig) == rig.table_rows("items")
        return sorted((each["_schema"], each["n"]) for each in rig.documents("notes").values())

    assert write_and_read("UPDATE t1.notes SET n = 1; UPDATE items SET id = -id") == [("t1", 1)]
    assert write_and_read(table.format("t2")) == [("t1", 1), ("t2", 0)]
    assert write_and_read("DROP SCHEMA t1 CASCADE; ALTER TABLE items ADD n int DEFAULT 5") == [("t2", 0)]
    write_and_read("ALTER TABLE items DROP CONSTRAINT items_pkey, ADD PRIMARY KEY (name); UPDATE items SET n = 6")
    rig.search.indices.delete(index=list(rig.search.indices.get_alias(name=f"{rig.name}-items")))
    write_and_read("UPDATE items SET n = 7 WHERE id = -1")
    running.stop()
    drop_slot(rig)
    rig.sql("UPDATE items SET n = 8 WHERE id = -2; DELETE FROM items WHERE id = -3; TRUNCATE t2.notes")
    rig.start()
    assert write_and_read("UPDATE items SET n = 9 WHERE id = -4") == []


@pytest.mark.extended
def test_no_barrier_is_written_to_another_database(rig, make_rig, monkeypatch):
    items.streaming(rig, search=None)
    monkeypatch.setattr(PostgresConnector, "sending_barriers", None)
    with pytest.raises(FatalError, match="belongs to another database"):
        cdc.load(rig.file, rig.environment | {"DATABASE_URL": make_rig().url}).wait(view="items")


def test_switch_reads_to_the_topics_end_after_its_pause_however_late(monkeypatch):
    """A wait that saw no pause relies on that."""
    monkeypatch.setattr(topics, "end_offsets", lambda *_: {0: 7})
    switch = lifecycle.GenerationSwitch(Mock(), Mock(), Mock(), force=False)
    switch._paused_at = time.monotonic() - 2 * lifecycle.PAUSE_SECONDS
    assert (switch._has_overtaken({0: 5}), switch._goal, switch._has_overtaken({0: 6})) == (False, {0: 7}, True)


@pytest.mark.extended
def test_write_that_was_shown_does_not_vanish_at_a_switch(rig, monkeypatch):
    """The live generation's worker misses the pause, and the rebuild stops just before its switch."""
    items.streaming(rig, cache=None, search={"items": {"from": "items", "settings": {"refresh_interval": -1}}})
    monkeypatch.setattr("cdc.worker.loop.is_live_paused", lambda *_: False)
    is_due, pipeline = lifecycle.GenerationSwitch.is_due, cdc.load(rig.file, rig.environment)
    step, stage = consumer.ViewConsumer.step, []

    def held_step(self, seconds):
        return step(self, seconds) if self.generation.live or stage[-1:] in (["filling"], ["done"]) else None

    def held_switch(self, *arguments):
        if stage[-1] == "filling" and is_due(self, *arguments):
            stage.append("due")
        return stage[-1] == "done"

    monkeypatch.setattr(consumer.ViewConsumer, "step", held_step)
    monkeypatch.setattr(lifecycle.GenerationSwitch, "is_due", held_switch)
    stage.append("begun")
    loaded = rig.pipeline()
    with in_background(lambda _: rebuild(loaded, loaded.view("items"), lambda *_: None, False)):
        try:
            eventually(lambda: len(rig.search.indices.get_alias(index=f"{rig.name}-items-cdc-*")) == 2)
            rig.sql("UPDATE items SET name = 'during the fill' WHERE id = 1")
            pipeline.wait(20, view="items")
            assert rig.documents("items")["1"]["name"] == "during the fill"
            stage.append("filling")
            eventually(lambda: stage[-1] == "due")
            rig.sql("UPDATE items SET name = 'before the switch' WHERE id = 1")
            with pytest.raises(FatalError, match=r"Gave up after 1 s\. The view search\.items is \d+ offsets behind"):
                pipeline.wait(1, view="items")
        finally:
            stage.append("done")
        pipeline.wait(view="items")
        assert rig.documents("items")["1"]["name"] == "before the switch"
