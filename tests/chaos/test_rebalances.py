"""A worker that is dealt its partitions anew reads on from its position, whatever its client was doing."""

import itertools
import time

from cdc.worker.consumer import ViewConsumer
from tests.support.waiting import eventually
from tests.worker.items import assert_views_equal_table, streaming

# A fetch from a quiet topic holds the connection this long, and with it any other request to that broker.
SLOW_FETCHES = {"properties": {"fetch.wait.max.ms": 1500, "heartbeat.interval.ms": 100, "session.timeout.ms": 6000}}


def test_no_record_is_skipped_when_partitions_are_dealt_during_a_long_fetch(rig, monkeypatch):
    placed, seek = [], ViewConsumer._seek_to_committed

    def seek_and_tell(consumer):
        seek(consumer)
        placed.extend([consumer] if consumer._assigned else [])

    monkeypatch.setattr(ViewConsumer, "_seek_to_committed", seek_and_tell)
    streaming(rig, search=None, kafka=SLOW_FETCHES)
    ids = itertools.count(100)

    def write_after(times):
        eventually(lambda: len(placed) >= times)
        with rig.connect(autocommit=True) as connection:
            for _ in range(40):  # each row once, so that no later change can hide a skipped one
                connection.execute("INSERT INTO items VALUES (%s, 'once')", [next(ids)])
                time.sleep(0.05)  # not a wait: it spreads the rows over the moments that matter

    for _ in range(2):
        before = len(placed)
        second = rig.start("cache")
        write_after(before + 2)
        second.stop()
        write_after(before + 3)
    assert_views_equal_table(rig)
