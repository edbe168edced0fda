"""The causes of growth that `make soak` would show."""

import gc
import socket
import subprocess
import sys
import weakref
from contextlib import closing

import pytest

from cdc.config.settings import KafkaSettings
from cdc.errors import TransientError
from cdc.kafka import topics
from cdc.kafka.checkpoint import SinkCheckpoint
from cdc.kafka.clients import Kafka
from cdc.kafka.records import CompactedTopic
from cdc.kafka.topic_config import TopicKind
from cdc.reader.transaction import KafkaTransaction
from tests.manual.pages import ROOT
from tests.support.waiting import eventually
from tests.worker.items import prepare

CYCLE_IN_AN_IDLE_PROCESS = """
import threading, weakref
from cdc.runtime.memory import release_periodically

release_periodically(0.05)
freed, error = threading.Event(), type("Error", (Exception,), {})()
error.itself = error
weakref.finalize(error, freed.set)
del error
print(freed.wait(10))
"""
BURSTS_IN_THREADS = """
import threading, psutil
from cdc.runtime.memory import release_periodically, use_one_heap
from tests.support.waiting import eventually

def burst():
    bytearray(30 << 20)  # once it has freed a large block, glibc keeps twice as much
    [bytearray(20_000) for _ in range(1000)]

use_one_heap()
release_periodically(0.05)
before = psutil.Process().memory_info().rss
for _ in range(3):
    thread = threading.Thread(target=burst)
    thread.start()
    thread.join()
    eventually(lambda: psutil.Process().memory_info().rss < before + 5e6, 10)
"""


def test_cycle_is_freed_though_few_objects_are_made():
    assert subprocess.check_output([sys.executable, "-c", CYCLE_IN_AN_IDLE_PROCESS], text=True) == "True\n"


def test_memory_that_threads_have_freed_is_given_back_again_and_again():
    subprocess.run([sys.executable, "-c", BURSTS_IN_THREADS], cwd=ROOT, check=True)


def test_settled_view_keeps_no_consumer_of_its_notes(rig, monkeypatch):
    readers, catch_up = set(), SinkCheckpoint.catch_up
    monkeypatch.setattr(SinkCheckpoint, "catch_up", lambda notes: readers.add(notes) or catch_up(notes))
    prepare(rig, search=None)
    CompactedTopic(rig.pipeline().kafka, f"{rig.name}.cache._checkpoint").send({b"something to read": None})
    rig.start()
    eventually(lambda: rig.keys() and readers)
    eventually(lambda: all(each.exists and each._consumer is None for each in readers))


def test_client_that_is_only_asked_questions_has_its_errors_taken(rig):
    """A refused connection is one, and with a broker away they come several times a second."""
    with socket.socket() as away:
        away.bind(("127.0.0.1", 0))  # and does not listen
        brokers = f"127.0.0.1:{away.getsockname()[1]},{rig.addresses['KAFKA_BROKERS']}"
        properties = {"enable.sparse.connections": False}
        kafka = Kafka(KafkaSettings(brokers=brokers, properties=properties), rig.name)
        eventually(lambda: topics.find(kafka, rig.name) or kafka._connection_error, 20)


def test_compacted_topic_reads_on_with_a_new_client_after_an_outage(rig):
    prepare(rig)
    kafka, name = rig.pipeline().kafka, f"{rig.name}.notes"
    writer = CompactedTopic(kafka, name)
    writer.send({b"first": b"1"})
    with CompactedTopic(kafka, name) as topic:
        former = topic.catch_up()._consumer
        topic.latest.clear()  # to show what is read again
        kafka.outages += 1
        writer.send({b"second": b"2"})
        assert topic.catch_up().latest == {b"second": b"2"}
        assert topic._consumer is not former


def test_looking_at_topics_leaves_no_objects_behind(rig):
    prepare(rig)
    kafka, names = rig.pipeline().kafka, [f"{rig.name}.{number}" for number in range(10)]
    created = topics.ensure(kafka, names, TopicKind.INTERNAL)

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
    topics.ensure(kafka, [topic], TopicKind.INTERNAL)

    def be_fenced():
        with (
            pytest.raises(TransientError),
            kafka.errors(),
            closing(KafkaTransaction(kafka, rig.name, topic)) as transaction,
        ):
            KafkaTransaction(kafka, rig.name, topic).close()
            transaction.write(topic, b"key", b"value")
            transaction.commit()
        return weakref.ref(transaction)

    fenced = be_fenced()
    gc.collect()
    assert fenced() is None
