"""Kafka goes away in the middle of a request, and comes back."""

from contextlib import closing

import pytest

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
