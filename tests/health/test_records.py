"""What Kafka keeps of a failure once its instance, its cause or its part of the file is gone."""

import json
import os
from unittest.mock import Mock

import pytest

from cdc.dev.servers import Redis
from cdc.errors import FatalError
from cdc.health.probes import InstanceHealth
from cdc.health.recorder import recording_failures
from cdc.health.status import status
from cdc.kafka import topics
from cdc.kafka.checkpoint import now_ms
from cdc.kafka.dead_letters import DeadLetter, DeadLetterTopic, outbox_topic
from cdc.kafka.records import CompactedTopic
from cdc.kafka.topic_config import TopicKind
from cdc.operations import dlq
from cdc.topic_names import failures_topic
from tests.support.waiting import eventually
from tests.worker.items import assert_views_equal_table, prepare, producer, streaming, view_status


@pytest.mark.extended
def test_evicted_keys_are_reported_after_the_policy_is_mended_until_they_are_repaired(make_rig, own_server):
    rig = make_rig(own_server(Redis))
    streaming(rig, search=None)
    rig.cache.set("ballast", os.urandom(4 << 20), ex=3600)
    rig.cache.config_set("maxmemory-policy", "volatile-lru", "maxmemory", rig.cache.info()["used_memory"] - (1 << 20))
    eventually(lambda: rig.cache.info()["evicted_keys"])
    rig.cache.config_set("maxmemory-policy", "allkeys-lru", "maxmemory", 0)
    rig.cache.delete("items:1")  # in place of one that Redis would choose at random
    eventually(lambda: dlq.unresolved(rig.pipeline()), 15)

    rig.cache.config_set("maxmemory-policy", "noeviction")
    assert view_status(rig, "cache").health.state == "incomplete"
    with pytest.raises(FatalError, match=r"evicted keys .* `cdc dlq dismiss --of cache.items '\(lost rows\)'`"):
        rig.wait()
    assert rig.cdc("verify", "--repair").returncode == 0
    assert rig.cdc("dlq", "dismiss", "--of", "cache.items", "(lost rows)").returncode == 0
    assert_views_equal_table(rig)


def test_record_of_an_instance_that_was_killed_is_removed(rig, monkeypatch):
    monkeypatch.setattr("cdc.health.recorder.LOOK_SECONDS", 0.01)
    prepare(rig, search=None)
    pipeline, name, writer = rig.pipeline(), failures_topic(rig.name), producer(rig)
    topics.ensure(pipeline.kafka, [name], TopicKind.INTERNAL)
    for key, age_ms in ("killed", 60_000), ("running", 0):
        writer.produce(name, json.dumps({"failures": []}), key, timestamp=now_ms() - age_ms)
    assert writer.flush(30) == 0
    with recording_failures(pipeline, lambda: InstanceHealth([])), CompactedTopic(pipeline.kafka, name) as topic:
        eventually(lambda: list(topic.catch_up().latest) == [b"running"], 15)


def test_wait_and_status_agree_on_an_unreadable_failure_and_on_the_letters_of_a_former_outbox(rig, monkeypatch):
    maintenance = Mock()
    monkeypatch.setattr("cdc.worker.loop.TopicMaintenance", lambda *_: maintenance)
    streaming(rig, search=None)
    pipeline = rig.pipeline()
    assert failures_topic(rig.name) in maintenance.kinds  # or Kafka would never compact it

    monkeypatch.setattr("cdc.operations.wait.FAILURE_CHECK_SECONDS", 0)
    CompactedTopic(pipeline.kafka, failures_topic(rig.name)).send({b"later": b'{"format":99}'}, once=True)
    rig.wait()
    assert status(pipeline).healthy

    names = pipeline.internal_topics("store")
    letter = DeadLetter(outbox_topic(names), '{"id":1}', "It is too large.")
    DeadLetterTopic(pipeline.kafka, names).send({letter.record_key: letter.record_value}, once=True)
    with pytest.raises(FatalError, match="1 dead letter"):
        rig.wait()
    assert [(each.state, each.at) for each in status(pipeline).causes] == [("incomplete", letter.topic)]
