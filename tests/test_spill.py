import threading
from contextlib import closing
from unittest.mock import MagicMock

import pytest

from cdc.operations import child
from cdc.runtime.heartbeats import LoopHeartbeat
from cdc.spill import KeyedSpill, SpillError


def test_buffered_value_is_listed_replaced_and_cleared_like_any_other():
    with closing(KeyedSpill()) as spill:
        spill.set(b"a", b"buffered")
        assert list(spill.entries()) == [(b"a", b"buffered", 0)]
        spill.set(b"a", b"earlier")
        spill.put([(b"a", b"later", 0, 0)])
        assert spill.get(b"a") == b"later"
        spill.set(b"b", b"buffered")
        spill.clear()
        assert (spill.get(b"b"), list(spill.entries())) == (None, [])


def overfill():
    with closing(KeyedSpill()) as spill:
        spill._database.execute("PRAGMA max_page_count = 8")
        spill.put([(b"a", bytes(1 << 20), 0, 0)])


def test_full_disk_is_reported_with_its_remedy():
    with pytest.raises(SpillError, match=r"(?s)disk is full.*TMPDIR"):
        overfill()


def test_stream_with_a_full_disk_says_so_and_tries_again(monkeypatch):
    stop, heartbeat = threading.Event(), LoopHeartbeat("daily")
    monkeypatch.setattr(child, "run_reader", lambda *_: stop.set() if heartbeat.retries else overfill())
    assert child.run_streams(MagicMock(), stop, {"daily": heartbeat})
    assert heartbeat.retries == 1 and "TMPDIR" in heartbeat.problem
