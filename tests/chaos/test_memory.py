"""The loops hand freed memory back. `make soak` shows what that is worth."""

import pytest

from cdc import memory
from cdc.reader import loop as reader_loop
from cdc.worker import loop as worker_loop
from tests.support.waiting import eventually
from tests.worker.items import streaming


@pytest.mark.parametrize("loop", [reader_loop, worker_loop], ids=["reader", "worker"])
def test_running_loop_releases_memory_again_and_again(rig, monkeypatch, loop):
    releases = []
    monkeypatch.setattr(loop, "RELEASE_SECONDS", 0.1)
    monkeypatch.setattr(loop, "release_freed_memory", lambda: releases.append(memory.release_freed_memory()))
    streaming(rig, search=None)
    releases.clear()
    eventually(lambda: len(releases) >= 2)
