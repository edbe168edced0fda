"""DDL that alters no value causes no event and reads no row, and every view stays right."""

import json

import pytest

from cdc.operations.rebuild import rebuild
from cdc.verify import verify
from cdc_postgres import selects
from cdc_postgres.reader.catalog_watch import CatalogWatcher
from tests.postgres.streaming import streaming
from tests.support.waiting import eventually

TABLES = """
    CREATE TYPE mood AS ENUM ('calm', 'glad'); CREATE TYPE rank AS ENUM ('low');
    CREATE TABLE users (id varchar(8) PRIMARY KEY, email varchar(9), mood mood, secret int, rank rank);
    CREATE TABLE items (id int PRIMARY KEY, name varchar(9), price numeric(4, 2), mood mood, user_id varchar(8));
    CREATE TABLE notes (id int PRIMARY KEY, body varchar(9), item_id int REFERENCES items, unused int);
    ALTER TABLE notes REPLICA IDENTITY FULL; CREATE INDEX ON notes (item_id);
    INSERT INTO users VALUES ('a', 'a@b', 'calm', 1, 'low'), ('b', NULL, 'glad', 2, 'low');
    INSERT INTO items VALUES (1, 'one', 1, 'calm', 'a'), (2, 'two', 2, 'glad', 'b'), (3, 'three', 3, 'glad', 'b');
    INSERT INTO notes VALUES (1, 'note', 1, 0), (2, 'other', 2, 0);
"""
USERS = {"name": "users", "exclude": ["secret", "rank"], "mask": {"email": {"hash": "0123456789abcdef"}}}
DOCUMENTS = {
    "item": {"table": "items", "embed": {"notes": {"table": "notes", "columns": ["body"]}}},
    "note": {"table": "notes", "columns": ["body"], "embed": {"item": {"table": "items"}}},
}
TOPICS = ["public.users", "public.items", "item", "note"]
HARMLESS = [
    "ALTER TYPE mood ADD VALUE 'sad' BEFORE 'glad'",
    "ALTER TABLE items ALTER name TYPE varchar(20), ALTER price TYPE numeric(8, 2)",
    "ALTER TABLE users ALTER id TYPE varchar(20), ALTER email TYPE text; ALTER TABLE notes ALTER body TYPE text",
    "ALTER TABLE items ADD colour text, ADD tags text[]",
    "ALTER TABLE users ALTER secret TYPE bigint USING secret + 1; ALTER TYPE rank RENAME VALUE 'low' TO 'least'",
    "ALTER TABLE users RENAME secret TO private; ALTER TABLE users ADD held int DEFAULT 1, DROP rank",
    "ALTER TABLE notes ALTER unused TYPE text; ALTER TABLE notes ADD later float8 DEFAULT random()",
    "ALTER TABLE notes RENAME unused TO idle; ALTER TABLE notes DROP later",
]


@pytest.fixture
def rows_read(monkeypatch):
    """Each line that any SELECT of a table gives."""
    lines, read = [], selects._line_batches
    monkeypatch.setattr(selects, "_line_batches", lambda *given: (lines.extend(each) or each for each in read(*given)))
    return lines


def event_counts(rig):
    rig.wait()
    return [len(rig.records(f"{rig.name}.store.{topic}")) for topic in TOPICS]


def reports(rig):
    pipeline = rig.pipeline()
    return {plan.name: verify(pipeline, plan) for plan in pipeline.views}


def test_harmless_ddl_costs_nothing_and_verify_and_rebuild_stay_right(rig, rows_read):
    rig.sql(TABLES)
    search = {"items": {"from": "items", "rename": {"name": "title"}}, "note": {"from": "note"}}
    cache = {"json": {"from": "item", "as": "json", "key": "json:{id}"}, "hash": {"from": "note", "key": "hash:{id}"}}
    rig.configure([USERS, "items"], search, cache, documents=DOCUMENTS)
    rig.start()
    before = event_counts(rig)
    rows_read.clear()
    for ddl in HARMLESS:
        rig.sql(ddl)
        rig.wait()
        assert not rows_read, ddl
    assert event_counts(rig) == before
    assert "colour" not in rig.documents("items")["1"]
    assert [name for name, report in reports(rig).items() if not report.ok] == []

    rig.cache.set(f"{rig.name}:json:1", json.dumps(json.loads(rig.keys("json:")["1"]) | {"colour": "wrong"}))
    pipeline = rig.pipeline()
    assert verify(pipeline, pipeline.view("json")).different == 1
    rebuild(pipeline, pipeline.view("note"), lambda *_: None)
    assert [row["item"]["colour"] for row in rig.documents("note").values()] == [None, None]
    assert verify(pipeline, pipeline.view("note")).ok


def test_views_in_which_the_new_null_shows_are_brought_up_to_date_from_the_topic(rig, tmp_path):
    (tmp_path / f"{rig.name}_rules.py").write_text("def tidy(row): return {k: v or 'none' for k, v in row.items()}")
    tidy = f"{rig.name}_rules:tidy"
    search = {
        "plain": {"from": "items"},
        "mapped": {"from": "items", "mappings": {"properties": {"colour": {"type": "keyword", "null_value": "none"}}}},
    }
    cache = {
        "coded": {"from": "items", "key": "coded:{id}", "transform": tidy},
        "narrow": {"from": "items", "key": "narrow:{id}", "transform": tidy, "columns": ["name"]},
    }
    streaming(rig, TABLES, search=search, cache=cache)

    def generations():
        pipeline = rig.pipeline()
        return {plan.name: pipeline.sinks[plan.sink].view(plan.name).generations()[0].id for plan in pipeline.views}

    before = generations()
    rig.sql("ALTER TABLE items ADD colour text")
    rig.wait()
    assert [row["colour"] for row in rig.keys("coded:").values()] == ["none"] * 3
    assert rig.search.count(index=f"{rig.name}-mapped", query={"term": {"colour": "none"}})["count"] == 3
    assert {name for name, _ in generations().items() - before.items()} == {"mapped", "coded"}
    assert len(rig.events("items")) == 3


def test_rows_with_a_label_or_column_that_the_reader_does_not_know_yet_reach_their_views_once(rig, monkeypatch):
    cache = {
        "calm": {"from": "items", "key": "calm:{id}", "where": {"mood": "calm"}},
        "low": {"from": "items", "key": "low:{id}", "where": {"mood": {"lt": "glad"}}},
        "item": {"from": "item", "key": "item:{id}", "where": {"mood": {"ne": "calm"}}},
    }
    streaming(rig, TABLES, cache=cache, documents={"item": DOCUMENTS["item"]})
    with monkeypatch.context() as patch:
        patch.setattr(CatalogWatcher, "apply_scan", lambda _: False)
        rig.sql("UPDATE items SET price = 9 WHERE id = 3")  # so that the compiled decoder takes the next
        rig.sql("ALTER TYPE mood ADD VALUE 'sad' BEFORE 'glad'")
        rig.sql("UPDATE items SET mood = 'sad' WHERE id < 3")
        eventually(lambda: [rig.keys(f"{name}:").keys() for name in cache] == [set(), {*"12"}, {*"123"}])
        rig.sql("ALTER TABLE items ADD colour text; UPDATE items SET colour = 'red' WHERE id = 1")
        eventually(lambda: rig.keys("low:")["1"].get("colour") == "red")
    rig.wait()
    assert [event["op"] for event in rig.events("items")] == [*"rrruuuu"]
    assert rig.keys("item:")["1"]["colour"] == "red"


def test_rows_from_before_a_column_came_back_outlast_a_rebuild(rig):
    streaming(rig, TABLES, cache={"items": {"from": "items", "as": "json", "key": "item:{id}"}})
    for ddl in ("DROP name", "ADD name text"):
        rig.sql(f"ALTER TABLE items {ddl}")
        rig.wait()
    rig.cache.delete(*rig.cache.scan_iter(f"*{rig.name}:*", count=5000))
    eventually(lambda: [json.loads(row)["name"] for row in rig.keys("item:").values()] == [None] * 3)
    assert len(rig.events("items")) == 6
