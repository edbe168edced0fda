"""Views that were away for longer than tombstones last, and views that only seem so."""

import signal
from contextlib import closing

import pytest

from cdc.dev.servers import Redis
from cdc.errors import FatalError
from cdc.kafka import topics
from cdc.kafka.checkpoint import PartitionProgress
from cdc.kafka.records import Record
from cdc.operations.rebuild import rebuild, roll_back
from cdc.worker.context import ViewContext
from cdc.worker.deletes import PAUSE_MS, crosses_gap, expired_before, seen_at
from tests.support.waiting import eventually
from tests.worker.compaction import compact_eagerly, wait_until_compacted
from tests.worker.items import CACHE, SEARCH, cached, logged, searched, view_status

DAY = 86_400_000
MISSED = "by more than that topic's delete.retention.ms"


def delete_groups(rig, view):
    listed = rig.kafka.list_consumer_groups().result().valid
    groups = [each.group_id for each in listed if each.group_id.startswith(f"{rig.name}.{view}.")]
    for answer in rig.kafka.delete_consumer_groups(groups).values():
        answer.result()


def wait_until_progress_is_saved(pipeline, label):
    plan = pipeline.view(label)
    ends = topics.end_offsets(pipeline.kafka, topics.describe(pipeline.kafka, [plan.source.topic])[plan.source.topic])
    with closing(ViewContext(pipeline, plan)) as context:
        [generation] = context.view.generations()

        def has_reached(partition):
            progress = context.checkpoint.catch_up().progress(generation.id, partition)
            return progress and progress.offset >= ends[partition]

        eventually(lambda: all(map(has_reached, ends)))


def test_really_missed_deletes_are_reported_until_a_rebuild_and_nothing_else_is(make_rig, own_server, log):
    """One test for all the cases, since each would wait as long for the broker's cleaner."""
    server = own_server(Redis)
    rig = make_rig(server)
    for table in ("items", "quiet"):
        rig.sql(f"CREATE TABLE {table} (id int PRIMARY KEY, name text)")
        rig.sql(f"INSERT INTO {table} SELECT n, 'first' FROM generate_series(1, 20) n")
    of_quiet = {"quiet": {"from": "quiet"}, "quiet_expired": {"from": "quiet"}}
    of_items = SEARCH | {"expired": {"from": "items"}}
    rig.configure(["items", "quiet"], search=of_items | of_quiet, cache=CACHE)
    rig.set_keys(rebuild="manual")
    rig.start("store", "cache")
    search = rig.start("search")
    rig.wait()
    pipeline = rig.pipeline()
    plan = pipeline.view("search.items")
    for table in ("items", "quiet"):
        compact_eagerly(rig, table, tombstones_ms=PAUSE_MS)  # the topic's own setting, and not the file's
    rig.sql("UPDATE quiet SET name = 'second'; DELETE FROM quiet WHERE id = 1")
    rebuild(pipeline, plan, lambda *_: None)
    rig.wait()
    wait_until_progress_is_saved(pipeline, "search.quiet_expired")  # all that will tell how far it had come
    rig.cache.save()
    search.stop()

    rig.sql("DELETE FROM items WHERE id <= 2")
    eventually(lambda: len(cached(rig)) == 18)
    wait_until_compacted(rig, {"items": [1, 2], "quiet": [1]})
    assert view_status(rig, "cache").problem is None  # it was there all along
    with pytest.raises(FatalError, match=r"is behind \S+ by more than delete.retention.ms"):
        roll_back(pipeline, plan, lambda *_: None)

    server.stop(signal.SIGKILL)
    server.start()  # with the old dump
    delete_groups(rig, "search.expired")
    delete_groups(rig, "search.quiet_expired")
    rig.sql("INSERT INTO items VALUES (21, 'after'); INSERT INTO quiet VALUES (21, 'after')")
    search = rig.start("search")
    away = {"search.items", "search.expired", "cache.items"}
    eventually(lambda: all("21" in rig.documents(view) for view in of_items | of_quiet))
    eventually(lambda: "21" in rig.keys("items:"))
    with pytest.raises(FatalError, match=rf"{MISSED}.*\n.*cdc rebuild search\.items"):
        rig.wait()
    assert {"1", "2"} <= rig.documents("items").keys() & rig.keys("items:").keys()
    assert {entry["view"] for entry in logged(log, MISSED)} == away
    assert {each.label for each in pipeline.views if view_status(rig, each.sink, each.name).problem} == away

    rebuild(pipeline, pipeline.view("cache.items"), lambda *_: None)
    search.stop()
    rig.set_keys(rebuild="automatic")
    rig.start("search")
    rig.wait()
    assert searched(rig) == cached(rig) == rig.table_rows("items")


@pytest.mark.parametrize(
    ("offsets_and_days", "stop", "missed"),
    [
        pytest.param([(10, 1), (11, 1)], 12, False, id="old records with none missing"),
        pytest.param([(10, 1), (12, 1)], 14, False, id="transaction markers"),
        pytest.param([(10, 29), (15, 29)], 16, False, id="a gap after a recent record of a quiet topic"),
        pytest.param([(2, 0), (9, 0), (10, 1)], 11, False, id="gaps that it had passed before"),
        pytest.param([(10, 1), (13, 29)], 14, True, id="so far behind that it meets an old gap"),
        pytest.param([], 13, True, id="a gap at the end"),
    ],
)
def test_only_an_old_gap_is_a_sign_of_missed_deletes(offsets_and_days, stop, missed):
    now = 30 * DAY
    progress = seen_at(PartitionProgress(offset=10, read_to_ms=0, seen_ms=now - 1, resumed_ms=0), now)
    records = [Record(b"", None, 0, offset, None, day * DAY) for offset, day in offsets_and_days]
    assert crosses_gap(progress, records, stop, 2, expired_before(progress, 7 * DAY)) == missed
