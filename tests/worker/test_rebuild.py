"""`cdc rebuild`, and the changed settings that call for it."""

import pytest

from cdc.errors import FatalError
from cdc.operations.rebuild import rebuild
from cdc_elasticsearch.view import ElasticsearchView
from tests.support.waiting import eventually
from tests.worker.items import CACHE, assert_views_equal_table, cached, prepare, searched, streaming, view_status


class Killed(Exception):
    pass


def kill(*_):
    raise Killed


def test_with_manual_rebuilds_an_edit_stops_that_view_alone_until_the_command(rig):
    other = {"other": {"from": "items", "as": "json", "key": "other:{id}"}}
    streaming(rig, search=None, cache=CACHE | other).stop()
    before = cached(rig)
    rig.configure(["items"], cache={"items": CACHE["items"] | {"key": "moved:{id}"}} | other)
    rig.set_keys(rebuild="manual")
    rig.start()
    rig.sql("UPDATE items SET name = 'changed'; DELETE FROM items WHERE id = 1")
    with pytest.raises(FatalError, match=r"cdc rebuild cache\.items"):
        rig.wait(30)
    eventually(lambda: cached(rig, "other:") == rig.table_rows("items"))
    assert (cached(rig), cached(rig, "moved:")) == (before, [])
    assert "other settings" in view_status(rig, "cache").problem

    done = rig.cdc("rebuild", "items")
    assert done.returncode == 0, done.stderr
    assert (cached(rig), cached(rig, "moved:")) == ([], rig.table_rows("items"))
    rig.sql("UPDATE items SET name = 'with no restart'")
    rig.wait()
    assert cached(rig, "moved:") == rig.table_rows("items")


def test_killed_rebuild_resumes_with_nothing_else_running(rig, monkeypatch):
    streaming(rig, cache=None).stop()
    rig.search.delete(index=f"{rig.name}-items", id="1", refresh=True)
    pipeline = rig.pipeline()
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(ElasticsearchView, "activate", kill)
        rebuild(pipeline, pipeline.view("items"), lambda *_: None)
    assert len(searched(rig)) == 19

    shown = []
    monkeypatch.setattr(ElasticsearchView, "apply", kill)  # all of it was applied before
    generation = rebuild(pipeline, pipeline.view("items"), lambda *progress: shown.append(progress))
    assert generation.name == f"{rig.name}-items-cdc-2"
    assert searched(rig) == rig.table_rows("items")
    assert shown[-1][0] == shown[-1][1] > 20


def test_wait_holds_until_a_rebuild_under_way_has_switched(rig):
    # Or the switch could take back a row that the wait had vouched for.
    running = streaming(rig, cache=None)
    running.stop()
    pipeline = rig.pipeline()
    with pytest.raises(Killed):
        rebuild(pipeline, pipeline.view("items"), kill)
    new = f"{rig.name}-items-cdc-2"
    rig.search.indices.put_settings(index=new, settings={"blocks.write": True})
    rig.sql("INSERT INTO items VALUES (21, 'new')")
    rig.start()
    eventually(lambda: len(searched(rig)) == 21)
    with pytest.raises(FatalError, match=r"offsets? behind"):
        rig.wait(2)
    rig.search.indices.put_settings(index=new, settings={"blocks.write": False})
    assert_views_equal_table(rig)
    assert view_status(rig, "search").generation == new


def test_rebuild_before_the_first_run_says_what_to_do(rig):
    prepare(rig, cache=None)
    done = rig.cdc("rebuild", "items")
    assert (done.returncode, "`cdc run` fills it" in done.stderr) == (1, True)
