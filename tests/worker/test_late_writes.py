"""A write that lands after the store has forgotten the row's delete."""

import threading
import time
from types import SimpleNamespace

from cdc.errors import TransientError
from cdc.worker import consumer, deletes
from cdc_elasticsearch.view import ElasticsearchView
from tests.support.waiting import eventually
from tests.worker.items import assert_views_equal_table, prepare, stepped_worker

FILTERED = {"items": {"from": "items", "where": {"name": {"not_in": ["hidden"]}}}}


class Straggler:
    """Holds back the request of the batch that has both late rows, as a frozen process or a network can."""

    def __init__(self, rig, monkeypatch, meanwhile):
        self.rig, self.held, self.skipped = rig, None, []
        apply = ElasticsearchView.apply

        def hold(view, generation, batch):
            if self.held is None and any(b"late" in (change.row or b"") for change in batch.changes):
                self.held = lambda: apply(view, generation, batch)
                return meanwhile(self)
            return apply(view, generation, batch)

        monkeypatch.setattr(ElasticsearchView, "apply", hold)
        clock = SimpleNamespace(monotonic=lambda: time.monotonic() + sum(self.skipped))
        monkeypatch.setattr(consumer, "time", clock)
        monkeypatch.setattr(deletes, "time", clock)

    def land_after_deletes_are_forgotten(self):
        index = f"{self.rig.name}-items"
        self.rig.search.indices.put_settings(index=index, settings={"gc_deletes": "0s"})

        def resurrected():
            self.held()
            return self.rig.search.exists(index=index, id="1")

        eventually(resurrected)
        self.rig.search.indices.put_settings(index=index, settings={"gc_deletes": "10m"})


def has_row(rig):
    return rig.search.exists(index=f"{rig.name}-items", id="1")


def test_worker_that_was_frozen_in_a_write_undoes_it_though_it_has_lost_its_partitions(rig, monkeypatch):
    # Its group drops it after this long without a poll, as it would after a real freeze.
    properties = {"session.timeout.ms": 2000, "heartbeat.interval.ms": 200, "max.poll.interval.ms": 2000}
    prepare(rig, search=FILTERED, cache=None, kafka={"properties": properties})
    rig.start("store")
    landed = threading.Event()

    def freeze(straggler):
        other = rig.start("search")
        rig.sql("DELETE FROM items WHERE id = 1")
        rig.wait()
        other.stop()
        straggler.land_after_deletes_are_forgotten()
        straggler.skipped.append(120)
        landed.set()
        return []

    Straggler(rig, monkeypatch, freeze)
    with stepped_worker(rig) as work_until:
        work_until(lambda: has_row(rig))
        rig.sql("UPDATE items SET name = 'late' WHERE id = 1")
        work_until(landed.is_set, timeout=90)
        work_until(lambda: not has_row(rig))


def test_request_that_timed_out_and_lands_much_later_is_undone(rig, monkeypatch):
    prepare(rig, search=FILTERED, cache=None)

    def time_out(_):
        raise TransientError("Timed out.")

    straggler = Straggler(rig, monkeypatch, time_out)
    rig.start()
    rig.wait()
    rig.sql("UPDATE items SET name = 'late' WHERE id = 1")
    rig.wait()
    rig.sql("UPDATE items SET name = 'hidden' WHERE id = 1")  # a delete that only the view's filter makes
    rig.wait()
    straggler.land_after_deletes_are_forgotten()
    straggler.skipped.append(3600)
    eventually(lambda: not has_row(rig))
    rig.sql("DELETE FROM items WHERE id = 1")
    assert_views_equal_table(rig)
