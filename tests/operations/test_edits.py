"""An edited view gets to its new definition by itself, while the old one goes on serving."""

import json

import pytest

from cdc.errors import FatalError
from cdc.operations.rebuild import rebuild
from cdc.verify import verify
from tests.operations.editing import indexes, never_fewer_than
from tests.support.waiting import eventually
from tests.worker.items import CACHE, SEARCH, TABLE, cached, searched, streaming, view_status

SHOP = """
    CREATE TABLE brands (id int PRIMARY KEY, name text); INSERT INTO brands VALUES (1, 'Acme');
    CREATE TABLE products (id int PRIMARY KEY, brand_id int REFERENCES brands); CREATE INDEX ON products (brand_id);
    INSERT INTO products SELECT n, 1 FROM generate_series(1, 1000) n"""
BRAND = {"brand": {"table": "brands", "join": {"brand_id": "id"}}}
WRONG_MAPPING = {"items": SEARCH["items"] | {"mappings": {"properties": {"name": {"type": "long"}}}}}


def test_new_embed_is_read_before_the_transform_that_needs_it_takes_over(rig, tmp_path):
    (tmp_path / f"{rig.name}.py").write_text("def brand(row):\n    return {'label': row['brand']['name']}\n")
    rig.sql(SHOP)
    rig.configure(["brands"], {"products": {"from": "product"}}, documents={"product": {"table": "products"}})
    old = rig.start()
    rig.wait()

    view = {"from": "product", "transform": f"{rig.name}:brand"}
    rig.configure(["brands"], {"products": view}, documents={"product": {"table": "products", "embed": BRAND}})
    with never_fewer_than(1000, rig, "products"):
        refused = rig.cdc("rebuild", "products")
        assert (refused.returncode, indexes(rig)) == (1, ["products-cdc-1"])
        assert "Start `cdc run` with this file" in refused.stderr
        plan = json.loads(rig.cdc("plan", "--json").stdout)
        assert [(each["name"], each["reason"]) for each in plan["snapshots"]] == [
            ("the document product", "its settings have changed")
        ]
        assert [(each["name"], bool(each["reason"])) for each in plan["builds"]] == [("search.products", True)]

        rig.start("search")  # the order in which a generation could be filled from the old documents
        rig.start("store")
        rig.wait()
    old.stop()
    assert list(rig.documents("products").values()) == [{"label": "Acme"}] * 1000
    assert indexes(rig) == ["products-cdc-1", "products-cdc-2"]
    assert "would change nothing" in rig.cdc("plan").stdout


def test_wrong_mapping_is_never_switched_to_and_the_live_index_stays_current(rig):
    streaming(rig, cache=None).stop()
    rig.configure(["items"], WRONG_MAPPING)
    with never_fewer_than(20, rig, "items"):
        wrong = rig.start()
        with pytest.raises(FatalError, match="rejects 20 of the 20 rows"):
            rig.wait()
        assert "was not switched" in view_status(rig, "search").problem
        pipeline = rig.pipeline()
        assert "was not switched" in verify(pipeline, pipeline.view("items")).problem
        rig.sql("UPDATE items SET name = 'changed' WHERE id = 1")
        eventually(lambda: searched(rig) == rig.table_rows("items"))
        wrong.stop()
        done = rig.cdc("rebuild", "items")
        assert (done.returncode, "--force" in done.stderr) == (1, True)

        unknown_analyzer = {"properties": {"name": {"type": "text", "analyzer": "englsh"}}}
        rig.configure(["items"], {"items": SEARCH["items"] | {"mappings": unknown_analyzer}})
        wrong = rig.start()
        with pytest.raises(FatalError, match=r"^(?!Gave up).*englsh"):
            rig.wait()
        rig.sql("UPDATE items SET name = 'changed again' WHERE id = 1")
        eventually(lambda: searched(rig) == rig.table_rows("items"))
        wrong.stop()

        rig.configure(["items"], SEARCH)
        right = rig.start()
        rig.wait()
        eventually(lambda: indexes(rig) == ["items-cdc-1"])
    right.stop()

    rig.configure(["items"], WRONG_MAPPING)
    assert rig.cdc("rebuild", "items", "--force").returncode == 0
    assert searched(rig) == []


def test_guard_counts_only_rows_that_readers_see_and_lets_corrected_ones_through(rig):
    rig.sql(f"{TABLE}; INSERT INTO items SELECT n, n FROM generate_series(21, 5000) n")
    rig.configure(["items"], {"items": SEARCH["items"] | {"where": {"id": {"gt": 8, "lte": 30}}}})
    running = rig.start()
    rig.wait()
    running.stop()
    rig.configure(["items"], WRONG_MAPPING)
    rig.start()
    with pytest.raises(FatalError, match="rejects 12 of the 22 rows"):
        rig.wait()
    rig.sql("UPDATE items SET name = id WHERE id IN (9, 10)")
    eventually(lambda: len(searched(rig)) == 4982)


def test_redis_view_keeps_its_rows_through_a_transform_that_rejects_them(rig, tmp_path):
    (tmp_path / f"{rig.name}.py").write_text("def fails(row):\n    return row['absent']\n")
    streaming(rig, search=None).stop()
    rig.configure(["items"], cache={"items": CACHE["items"] | {"transform": f"{rig.name}:fails"}})
    rig.start()
    with pytest.raises(FatalError, match="rejects 20 of the 20 rows"):
        rig.wait()
    assert cached(rig) == rig.table_rows("items")


def test_edited_transform_is_applied_to_every_row_by_a_restart_and_never_by_a_crash(rig, tmp_path):
    code = tmp_path / "versioned.py"
    code.write_text("def stamp(row):\n    return {'version': 1}\n")
    rig.sql(TABLE)
    rig.configure(["items"], {"items": SEARCH["items"] | {"transform": "versioned:stamp"}})
    running = rig.run("--listen", "off")
    rig.wait()

    code.write_text("def stamp(row):\n    return {'version': 22}\n")
    running.kill("search")
    rig.sql("UPDATE items SET name = 'changed' WHERE id = 1")
    eventually(lambda: "Restart `cdc run` to apply the edit" in running.log)
    assert searched(rig) == [{"version": 1}] * 20
    assert rig.cdc("status").returncode == 1
    running.stop()

    rig.run("--listen", "off")
    assert rig.cdc("wait").returncode == 0
    assert searched(rig) == [{"version": 22}] * 20


def test_running_instance_does_not_undo_a_rebuild_with_a_later_file(rig, monkeypatch):
    monkeypatch.setattr("cdc.operations.deployment.RESTART_SECONDS", 0)
    monkeypatch.setattr("cdc.operations.deployment.POLL_SECONDS", 0.1)
    streaming(rig, cache=None)
    rig.configure(["items"], {"items": SEARCH["items"] | {"columns": ["id"]}})
    rebuild(pipeline := rig.pipeline(), pipeline.view("items"), lambda *_: None)
    for number in (21, 22, 23):
        rig.sql("INSERT INTO items VALUES (%s, 'new')", [number])
        rig.wait()
    assert searched(rig) == sorted(({"id": number} for number in range(1, 24)), key=json.dumps)
    assert indexes(rig) == ["items-cdc-1", "items-cdc-2"]


def test_previous_index_goes_once_history_has_passed_since_the_switch(rig):
    streaming(rig, cache=None, kafka={"history": "3s"})
    rebuild(pipeline := rig.pipeline(), pipeline.view("items"), lambda *_: None)
    eventually(lambda: indexes(rig) == ["items-cdc-2"])
    assert searched(rig) == rig.table_rows("items")
