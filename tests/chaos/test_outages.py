"""Failures of Kafka that its client library turns into a crash."""

from contextlib import closing

import pytest
from confluent_kafka import KafkaError, KafkaException

from cdc.errors import TransientError
from cdc.log import group_offsets
from cdc.log.topics import Topic
from cdc.sink import Generation, Origin
from cdc.worker.context import Context
from tests.worker.items import prepare


def test_process_outlives_a_look_at_positions_that_timed_out(rig, link, monkeypatch):
    port = link.route(int(rig.addresses["KAFKA_BROKERS"].rpartition(":")[2]))
    rig.environment["KAFKA_BROKERS"] = f"127.0.0.1:{port}"
    prepare(rig, cache=None)
    pipeline, topic = rig.pipeline(), Topic(rig.topic("items"), "id", partitions=2)
    generation = Generation("id", "name", Origin(topic.name, topic.id, 0), 0, live=True, as_configured=True)
    with closing(Context(pipeline, pipeline.view("items"))) as context:
        with link.stall(), monkeypatch.context() as impatient, pytest.raises(TransientError, match="does not answer"):
            impatient.setattr(group_offsets, "REQUEST_SECONDS", 0.5)
            context.positions(topic, generation)
        assert context.positions(topic, generation) == {0: 0, 1: 0}


def test_fencing_that_the_library_reports_from_inside_a_callback_is_transient(rig):
    """The real sequence needs two errors in one poll. This is the exception that it gave under a campaign."""
    prepare(rig)
    kafka, wrapped = rig.pipeline().kafka, SystemError("returned a result with an exception set")
    with pytest.raises(SystemError), kafka.errors():
        raise wrapped
    with pytest.raises(TransientError, match="fenced"), kafka.errors():
        raise wrapped from KafkaException(KafkaError(KafkaError._FENCED, "fenced by a newer producer", fatal=True))
