import json
import threading
from unittest.mock import Mock

import pytest

from cdc.errors import ConfigError, FatalError
from cdc.operations.wait import Pending
from cdc.sink import View
from cdc.verify import target, verify
from cdc_postgres.selects import TableSelects
from cdc_redis.view import RedisView
from tests.support.waiting import eventually
from tests.worker.items import CACHE, prepare, streaming

STEERING = "\x1b[2J\x9b\u202e"


def test_command_reports_in_text_and_json_and_repairs(rig):
    streaming(rig, cache={"items": CACHE["items"] | {"adopt": True}})
    rig.cache.set(f"{rig.name}:items:1", json.dumps({"id": 1, "name": STEERING}, ensure_ascii=False))
    rig.cache.set(f"{rig.name}:items:0", "{}")
    rig.cache.delete(*(f"{rig.name}:items:{n}" for n in range(5, 20)))

    text = rig.cdc("verify")
    assert text.returncode == 1, text.stderr
    assert "search.items: equal to its 20 rows." in text.stdout
    assert "cache.items: 15 missing, 1 extra, 1 different in 20 rows." in text.stdout
    assert f'  different {rig.name}:items:1 (row {{"id":1}})\n    name: expected "item 1", found "' in text.stdout
    assert "and 7 more" in text.stdout

    repaired = rig.cdc("verify", "--repair", "--json")
    assert repaired.returncode == 0, repaired.stdout + repaired.stderr
    report = json.loads(repaired.stdout)
    search, cache = report["views"]
    assert (report["ok"], search["drift"], cache["repaired"], len(cache["drift"])) == (True, [], 17, 17)
    assert {
        "kind": "different",
        "id": f"{rig.name}:items:1",
        "key": {"id": 1},
        "fields": [{"path": "name", "expected": "item 1", "found": STEERING}],
        "repaired": True,
    } in cache["drift"]
    assert (text.stdout + repaired.stdout).replace("\n", "").isprintable()
    assert rig.cdc("verify", "nonesuch").returncode == 2


def test_progress_counts_up_to_the_number_of_rows(rig):
    streaming(rig, search=None)
    rig.cache.mset({f"{rig.name}:items:{n}": "{}" for n in range(100, 110)})
    pipeline, shown = rig.pipeline(), []
    verify(pipeline, pipeline.views[0], show=lambda done, total: shown.append((done, total)))
    assert (shown[0][0], shown[-1]) == (10, (20, 20))


def test_table_is_read_ahead_and_an_abandoned_page_keeps_its_connection(rig, monkeypatch):
    streaming(rig, search=None)
    monkeypatch.setattr("cdc_postgres.selects.MAX_ROWS", 4)
    monkeypatch.setattr("cdc.read_ahead.CLOSE_SECONDS", 0)
    pipeline, read = rig.pipeline(), TableSelects.chunk_after
    report = verify(pipeline, pipeline.views[0])
    assert (report.ok, report.rows) == (True, 20)

    connections, asked, answered = [], threading.Event(), threading.Event()

    def third_page_hangs(selects, *arguments):
        connections.append(selects._connection)
        if len(connections) == 3:
            asked.set()
            answered.wait(30)
        return read(selects, *arguments)

    def interrupt(done, total):
        if len(connections) > 1 and asked.wait(30):
            raise KeyboardInterrupt

    monkeypatch.setattr(TableSelects, "chunk_after", third_page_hangs)
    with pytest.raises(KeyboardInterrupt):
        verify(pipeline, pipeline.views[0], show=interrupt)
    assert not connections[0].closed
    answered.set()
    eventually(lambda: connections[0].closed)


def test_pipeline_that_stands_still_ends_the_verification(rig, monkeypatch):
    prepare(rig, search=None)
    reader, worker = rig.start("store"), rig.start("cache")
    rig.wait()
    worker.stop()
    pipeline = rig.pipeline()
    [plan] = pipeline.views
    rig.sql("UPDATE items SET name = 'new' WHERE id = 1")
    assert "Gave up at the time-out" in verify(pipeline, plan, timeout=1).problem
    with monkeypatch.context() as patch:
        patch.setattr(target, "STALL_SECONDS", 1)
        report = verify(pipeline, plan)
    assert (report.ok, report.different) == (False, 1)
    assert "no progress" in report.problem

    reader.stop()
    monkeypatch.setattr(target, "GRACE_SECONDS", 0)
    report = verify(pipeline, plan)
    assert (report.ok, report.different) == (False, 1)
    assert "not running" in report.problem
    rig.cache.set(f"{rig.name}:items:99", "{}")
    assert "--repair needs a running pipeline" in verify(pipeline, plan, repair=True).problem
    assert rig.cache.delete(f"{rig.name}:items:99")
    rig.sql("UPDATE items SET name = 'item 1' WHERE id = 1")
    assert verify(pipeline, plan).ok

    monkeypatch.setattr(RedisView, "inspect", View.inspect)
    with pytest.raises(ConfigError, match="cannot be verified"):
        verify(pipeline, plan)
    monkeypatch.undo()

    rig.configure(["items"], cache={"items": {**CACHE["items"], "as": "hash"}})
    pipeline = rig.pipeline()
    assert "built from other settings" in verify(pipeline, pipeline.views[0]).problem


def test_view_of_someone_elses_topic_is_named_as_not_verifiable(offline_rig):
    offline_rig.configure(["items"], search={"theirs": {"from": {"topic": f"{offline_rig.name}-theirs"}}})
    every = offline_rig.cdc("verify", "--json")
    [skipped] = json.loads(every.stdout)["not_verifiable"]
    assert (every.returncode, skipped["view"]) == (0, "search.theirs")
    assert "Someone else writes its topic" in skipped["reason"]
    pipeline = offline_rig.pipeline()
    with pytest.raises(ConfigError, match=r"cannot be verified\. Someone else writes its topic"):
        verify(pipeline, pipeline.view("theirs"))


def test_wait_for_the_pipeline_ends_at_the_time_out_and_names_its_obstacle():
    attempt = Mock(side_effect=[Pending("The view is 3 offsets behind."), None])
    with pytest.raises(FatalError, match=r"Gave up at the time-out\. The view is 3 offsets behind"):
        target.ProgressTimeout(connector=None, expires=0).until(attempt)
