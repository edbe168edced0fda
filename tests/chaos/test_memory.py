"""The causes of growth that `make soak` would show."""

import gc
import sys
import weakref
from contextlib import closing

import pytest

from cdc import memory
from cdc.errors import TransientError
from cdc.log import topics
from cdc.reader import loop as reader_loop
from cdc.reader.transaction import Transaction
from cdc.worker import loop as worker_loop
from tests.support.waiting import eventually
from tests.worker.items import prepare, streaming


@pytest.mark.parametrize("loop", [reader_loop, worker_loop], ids=["reader", "worker"])
def test_running_loop_releases_memory_again_and_again(rig, monkeypatch, loop):
    releases = []
    monkeypatch.setattr(loop, "RELEASE_SECONDS", 0.1)
    monkeypatch.setattr(loop, "release_freed_memory", lambda: releases.append(memory.release_freed_memory()))
    streaming(rig, search=None)
    releases.clear()
    eventually(lambda: len(releases) >= 2)


def test_looking_at_topics_leaves_no_objects_behind(rig):
    prepare(rig)
    kafka, names = rig.pipeline().kafka, [f"{rig.name}.{number}" for number in range(10)]
    created = topics.ensure_internal_topics(kafka, names)

    def objects_after(looks):
        assert all(topics.describe(kafka, names) == created for _ in range(looks))
        gc.collect()
        sys._clear_type_cache()  # which keeps some thousand names
        return sys.getallocatedblocks()

    before = objects_after(20)
    assert objects_after(200) - before < 500  # a leak of each id would be 2,000


def test_reader_that_failed_twice_over_leaves_no_producer_behind(rig):
    """Its commit fails, and then, while that is being handled, its abort."""
    prepare(rig)
    kafka, topic = rig.pipeline().kafka, f"{rig.name}.events"
    topics.ensure_internal_topics(kafka, [topic])

    def be_fenced():
        with pytest.raises(TransientError), kafka.errors(), closing(Transaction(kafka, rig.name)) as transaction:
            Transaction(kafka, rig.name).close()
            transaction.write(topic, b"key", b"value")
            transaction.commit()
        return weakref.ref(transaction)

    fenced = be_fenced()
    gc.collect()
    assert fenced() is None
