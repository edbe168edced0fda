"""Each verdict of `cdc why` for the rows of tables, and `--key`, against the real servers."""

import json
import re

import pytest

import cdc
from cdc.errors import ConfigError
from cdc.kafka import search
from cdc.kafka.checkpoint import Checkpoint
from cdc.why import events, inquiry
from cdc_elasticsearch.inspector import IndexInspector
from cdc_postgres.connector import PostgresConnector
from tests.stateless import hooks
from tests.stateless.conftest import receiver  # noqa: F401
from tests.support.background import in_background
from tests.support.waiting import eventually
from tests.why.asking import reach_kafka, wait_for_a_dead_letter, why

ITEMS = """
    CREATE TABLE items (id int PRIMARY KEY, name text, price int, brand int, sku text UNIQUE, n text);
    INSERT INTO items SELECT i, 'item ' || i, i, i % 2, 's' || i, '1' FROM generate_series(1, {}) i;
"""
SHAPED = {
    "from": "items",
    "where": {"price": {"gt": 0}, "brand": [0, 1]},
    "transform": "tests.why.why_transforms:listed",
}
SEARCH = {"items": {**SHAPED, "mappings": {"properties": {"n": {"type": "integer"}}}}}
CACHE = {
    "sku": {"from": "items", "key": "sku:{sku}"},
    "brand": {"from": "items", "as": "set", "key": "brand:{brand}", "member": "{id}"},
    "total": {"from": "items", "as": "aggregate", "key": "total:{brand}", "count": "n", "sum": {"sum": "price"}},
}


def state_of(rig):
    ends = {name: len(rig.records(name)) for name in (rig.topic("items"), f"{rig.name}.search._dead-letters")}
    return ends, rig.documents("items"), rig.table_rows("items")


def test_each_verdict_follows_a_row_through_every_step(rig, receiver, monkeypatch):  # noqa: F811
    rig.sql(
        ITEMS.format(20) + "UPDATE items SET price = 0 WHERE id = 2; UPDATE items SET name = 'unlisted' WHERE id = 3"
    )
    hooks.configure(rig, receiver, ["items"], {"hook": {"from": "items"}}, CACHE, search=SEARCH)
    reader, workers = rig.start("store"), rig.start("search", "cache", "hooks")
    rig.wait()
    index, prefix = f"{rig.name}-items", f"{rig.name}:"

    right = why(rig, "items", "001").says("right")
    assert (right["key"], right["source"]["row"]["name"], right["event"]["op"]) == ({"id": 1}, "item 1", "read")
    assert (right["items"][0]["version"], right["unsearched"]) == (right["event"]["version"], 0)
    why(rig, "items", 99).says("no_row")
    why(rig, "items", 2).says("left_out", "`where: {price: {gt: 0}}`")
    why(rig, "items", 3).says("left_out", "why_transforms:listed")
    assert why(rig, "sku", f"{prefix}sku:s4").says("right")["key"] == {"id": 4}
    why(rig, "total", 4).says("right", "part")
    why(rig, "hook", 4).says("right", "no item")

    rig.search.index(index=index, id="5", document=rig.documents("items")["5"] | {"name": "mine"})
    rig.search.delete(index=index, id="6")
    rig.search.index(index=index, id="98", document={"id": 98})
    rig.cache.srem(f"{prefix}brand:1", 5)
    rig.cache.hincrby(f"{prefix}total:1", "sum", 1)
    edited = why(rig, "items", 5).says("edited", """`cdc refresh items --key '{"id":5}'`""")
    assert edited.fields == {"name": ("item 5", "mine")}
    why(rig, "items", 6).says("edited", "deleted in the store")
    why(rig, "items", 98).says("edited", "--repair")
    why(rig, "brand", 5).says("edited", "deleted in the store")
    assert why(rig, "total", 5).says("edited", "total").fields == {"sum": ("100", "101")}

    before = len(rig.events("items"))
    assert "Refreshed 2 keys" in rig.cdc("refresh", "items", "--key", "5", "--key", '{"id": "6"}').stdout
    assert [each["after"]["id"] for each in rig.events("items", settled=True)[before:]] == [5, 6]
    tailed = rig.cdc("tail", "items", "--key", "6", "--from-beginning", "-n", "2", "--json")
    found = [json.loads(line) for line in tailed.stdout.splitlines()]
    assert [each["key"] for each in found] == [{"id": 6}] * 2
    assert re.search(r'"partitions": ?(\[.*?\])', tailed.stderr)[1] == f"[{found[0]['partition']}]"

    rig.sql("UPDATE items SET n = 'x' WHERE id = 7; UPDATE items SET name = 'broken', sku = NULL WHERE id = 8")
    wait_for_a_dead_letter(rig)
    assert why(rig, "items", 7).says("rejected", "failed to parse field [n]")["dead_letter"]["place"] == "search.items"
    why(rig, "items", 8).says("rejected", "it is broken")
    why(rig, "sku", 8).says("left_out", "a value in sku")
    why(rig, "items", 6).says("right")

    workers.stop()
    rig.sql("UPDATE items SET name = 'ahead' WHERE id > 10")
    rig.sql("UPDATE items SET price = 90, brand = 0, sku = 'new' WHERE id = 9; DELETE FROM items WHERE id = 10")
    rig.sql("UPDATE items SET n = '2' WHERE id = 7")
    reach_kafka(rig)
    waiting = why(rig, "items", 9).says("waiting")
    assert f"behind {waiting['event']['offset'] - waiting['worker']['offset']} record" in waiting["summary"]
    assert waiting.fields["price"] == (90, 9)
    why(rig, "items", 7).says("waiting", "behind")  # its dead letter is of an earlier change
    assert why(rig, "sku", 10).says("waiting", "behind")["drift"] == [{"kind": "extra", "id": f"{prefix}sku:s10"}]
    assert {each["kind"] for each in why(rig, "brand", 9).says("waiting")["drift"]} == {"missing", "extra"}
    why(rig, "hook", 9).says("waiting", "behind")

    reader.stop()
    rig.sql("UPDATE items SET sku = 's0' WHERE id = 1; UPDATE items SET sku = 's1', price = 40 WHERE id = 4")
    applied, apply = [], Checkpoint.apply
    monkeypatch.setattr(Checkpoint, "apply", lambda own, record: applied.append(record.offset) or apply(own, record))
    why(rig, "sku", 4).says("waiting", "not in Kafka yet", "Start `cdc run`")  # another row still holds its key
    assert applied.count(max(applied)) == 1  # a busy reader's checkpoint is too long to read twice
    before = state_of(rig)
    done = rig.cdc("why", "items", "4")
    assert done.returncode == 1
    assert done.stdout.endswith("The row's change is not in Kafka yet: no reader is running.\n  Start `cdc run`.\n")
    assert state_of(rig) == before
    done = rig.cdc("why", "search.items", '{"id":6}', "--json")
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (0, "right")
    done = rig.cdc("why", "items", "six")
    assert (done.returncode, done.stdout, "The key is id (integer)" in done.stderr) == (2, "", True)


def test_search_that_stops_short_says_so_and_still_finds_the_items_own_event(rig, monkeypatch):
    for module in (search, events):
        monkeypatch.setattr(module, "FIRST_WINDOW", 20)
    monkeypatch.setattr(inquiry, "SEARCH_SECONDS", 0)
    monkeypatch.setattr(inquiry, "READER_SECONDS", 30)  # other tests write WAL, which an idle reader confirms late
    rig.sql(ITEMS.format(600))
    rig.configure(
        ["items"], search={"items": {"from": "items", "routing": "brand", "settings": {"number_of_shards": 2}}}
    )
    rig.start("store")
    workers = rig.start("search")
    rig.wait()

    right = why(rig, "items", 100).says("right")
    assert right["unsearched"] > 100
    assert right["event"]["version"] == right["items"][0]["version"]
    assert "records after it not searched" in right.text
    assert why(rig, "items", 999).says("no_row")["unsearched"] > 200
    rig.search.update(index=f"{rig.name}-items", id="101", routing="1", doc={"price": 0})
    rig.search.delete(index=f"{rig.name}-items", id="102", routing="0")
    why(rig, "items", 101).says("edited", "edited in the store")
    why(rig, "items", 102).says("edited", "deleted in the store")

    workers.stop()
    rig.sql("UPDATE items SET brand = 0 WHERE id = 103")
    rig.sql("UPDATE items SET price = 0 WHERE id > 300")
    reach_kafka(rig)
    why(rig, "items", 103).says("waiting", "not searched")


@pytest.mark.extended
def test_migration_that_a_snapshot_has_yet_to_follow(rig):
    rig.sql(ITEMS.format(2))
    rig.configure(["items"], search={"items": {"from": "items"}})
    running = rig.start()
    rig.wait()
    running.stop()
    rig.sql("ALTER TABLE items ADD COLUMN size int DEFAULT 5")
    why(rig, "items", 1).says("unknown", "its columns have changed")

    with rig.connect() as writer:  # a snapshot waits for its transaction
        writer.execute("UPDATE items SET price = 0 WHERE id = 2")
        rig.start("store")
        eventually(lambda: "size" in rig.records(f"{rig.name}.store._schemas")[-1].value.decode())
        assert why(rig, "items", 1).says("waiting", "a snapshot of items has not").fields == {"size": (5, None)}


@pytest.mark.extended
def test_plugins_that_offer_only_what_verify_needs(rig, monkeypatch):
    monkeypatch.setattr(IndexInspector, "look_up", cdc.Inspector.look_up)
    monkeypatch.setattr(PostgresConnector, "look_up", cdc.Connector.look_up)
    rig.sql(ITEMS.format(2))
    rig.configure(["items"], search={"items": {"from": "items"}})
    rig.start("store")
    workers = rig.start("search")
    rig.wait()
    workers.stop()
    rig.sql("DELETE FROM items WHERE id = 2")
    reach_kafka(rig)

    why(rig, "items", 1).says("right")
    assert why(rig, "items", 2).says("waiting")["drift"] == [{"kind": "extra", "id": "2"}]


@pytest.mark.extended
def test_row_that_is_being_written_is_never_called_edited(rig):
    rig.sql(ITEMS.format(5))
    rig.configure(["items"], search={"items": {"from": "items"}}, cache={"total": CACHE["total"]})
    rig.start()
    rig.wait()

    def write(stop):
        with rig.connect(autocommit=True) as connection:
            while not stop.wait(0.005):
                connection.execute("UPDATE items SET brand = 1 - brand WHERE id = 1")

    with in_background(write):
        answers = [why(rig, view, 1) for view in ("items", "total") * 3]
    assert [each.text for each in answers if each["verdict"] not in ("right", "waiting")] == []


def test_keys_are_found_as_people_type_them(rig):
    uuid = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
    rig.sql(f"""
        CREATE EXTENSION citext; CREATE SCHEMA t1; CREATE SCHEMA t2;
        CREATE TABLE odd (a uuid, b citext, c numeric(6, 2), d timestamptz, PRIMARY KEY (a, b, c, d));
        INSERT INTO odd VALUES ('{uuid}', 'O''Neil', 1.5, '2026-01-02 03:04:05Z');
        CREATE TABLE t1.pages (slug text PRIMARY KEY); CREATE TABLE t2.pages (slug text PRIMARY KEY, n int);
        INSERT INTO t1.pages VALUES ('a:b')""")
    cache = {"odd": {"from": "odd", "key": "odd:{a}:{b}:{c}:{d}"}}
    rig.configure(["odd", {"name": "t*.pages", "merge": "pages"}], search={"pages": {"from": "pages"}}, cache=cache)
    rig.start()
    rig.wait()

    key = {"a": uuid, "b": "O'Neil", "c": "1.50", "d": "2026-01-02T03:04:05Z"}
    assert why(rig, "odd", f"{uuid.upper()}:o'neil:1.5:2026-01-02 05:04:05+02").says("right")["key"] == key
    assert why(rig, "odd", f"{uuid}:O'Neil:1.501:2026-01-02T03:04:05Z").says("no_row")["key"]["c"] == "1.501"
    with pytest.raises(ConfigError, match="invalid input syntax for type uuid"):
        why(rig, "odd", json.dumps(key | {"a": "x'; --"}))
    assert why(rig, "pages", r"t1:pages:a\:b").says("right")["source"]["row"]["n"] is None
    with pytest.raises(ConfigError, match="no NULL"):
        why(rig, "pages", '{"_schema": "t1", "_table": "pages", "slug": null}')
    why(rig, "pages", "t3:pages:a").says("no_row")
