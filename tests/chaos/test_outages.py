"""Failures of Kafka that its client library turns into a crash, or into a wrong answer."""

from contextlib import closing, suppress

import pytest
from confluent_kafka import KafkaError, KafkaException

from cdc.config.settings import KafkaSettings
from cdc.errors import TransientError
from cdc.kafka import groups, topics
from cdc.kafka.clients import Kafka
from cdc.kafka.topics import Topic
from cdc.reader import transaction
from cdc.reader.writer import BatchWriter
from cdc.sink import Generation, Origin
from cdc.topic_names import InternalTopics
from cdc.worker.context import ViewContext
from chaos.brokers import Broker
from tests.support.waiting import eventually
from tests.worker.items import prepare

LIST_OFFSETS = (2).to_bytes(2)


def test_process_outlives_a_look_at_positions_that_timed_out(rig, link, monkeypatch):
    port = link.route(int(rig.addresses["KAFKA_BROKERS"].rpartition(":")[2]))
    rig.environment["KAFKA_BROKERS"] = f"127.0.0.1:{port}"
    prepare(rig, cache=None)
    pipeline, topic = rig.pipeline(), Topic(rig.topic("items"), "id", partitions=2)
    generation = Generation("id", "name", Origin(topic.name, topic.id, 0), 0, live=True, as_configured=True)
    with closing(ViewContext(pipeline, pipeline.view("items"))) as context:
        with link.stall(), monkeypatch.context() as impatient, pytest.raises(TransientError, match="does not answer"):
            impatient.setattr(groups, "REQUEST_SECONDS", 0.5)
            context.positions(topic, generation)
        assert context.positions(topic, generation) == {0: 0, 1: 0}


def test_reader_never_takes_a_checkpoint_that_it_could_not_read_for_none(own_server, link, monkeypatch):
    peers = []
    peers.append(own_server(Broker, start=False, peers=peers, cluster="A" * 21 + "Q", links={"proxied": link}))
    peers[0].start()
    kafka, names = Kafka(KafkaSettings(brokers=peers[0].routes["proxied"]), "shop"), InternalTopics("shop", "store")
    with closing(eventually(lambda: opened(kafka, names))) as writer:
        writer.commit(b"7")

    link.doomed_write = lambda request: request[4:6] == LIST_OFFSETS
    with pytest.raises(TransientError, match="does not answer"):
        BatchWriter(kafka, names)
    assert link.reply_lost.is_set()
    link.doomed_write = None

    with monkeypatch.context() as lagging, pytest.raises(TransientError, match="stopped listing"):
        lagging.setattr(topics, "find", lambda *_: None)
        BatchWriter(kafka, names)
    with closing(eventually(lambda: opened(kafka, names))) as writer:
        assert writer.position == b"7"


@pytest.mark.extended
def test_batch_waits_for_a_slow_broker_and_not_for_a_silent_one(own_server, link, monkeypatch):
    """Or a reader behind a slow link, or under a quota, would send the same batch for ever."""
    peers = []
    peers.append(own_server(Broker, start=False, peers=peers, cluster="A" * 21 + "Q", links={"proxied": link}))
    peers[0].start()
    one_by_one = {"batch.num.messages": "1", "max.in.flight.requests.per.connection": "1"}
    kafka = Kafka(KafkaSettings(brokers=peers[0].routes["proxied"], properties=one_by_one), "shop")
    with closing(eventually(lambda: opened(kafka, InternalTopics("shop", "store")))) as writer:
        writer.commit(b"1")
        monkeypatch.setattr(transaction, "REQUEST_SECONDS", 2)
        link.delay = 0.05
        for number in range(80):
            writer.save_part("items", str(number), b"{}")
        writer.commit(b"2")
        with link.stall(), pytest.raises(TransientError, match="has taken no events"):
            writer.commit(b"3")


def opened(kafka, names):
    with suppress(TransientError), kafka.errors():
        return BatchWriter(kafka, names)


def test_fencing_that_the_library_reports_from_inside_a_callback_is_transient(offline_rig):
    """The real sequence needs two errors in one poll. This is the exception that it gave under a campaign."""
    offline_rig.configure(["items"])
    kafka, wrapped = offline_rig.pipeline().kafka, SystemError("returned a result with an exception set")
    with pytest.raises(SystemError), kafka.errors():
        raise wrapped
    with pytest.raises(TransientError, match="fenced"), kafka.errors():
        raise wrapped from KafkaException(KafkaError(KafkaError._FENCED, "fenced by a newer producer", fatal=True))
