"""What `check` and `run` ask of the brokers, and of topics that they did not make."""

import pytest
from confluent_kafka import KafkaError, KafkaException, Producer
from confluent_kafka.admin import BrokerMetadata, ClusterMetadata, NewTopic, PartitionMetadata, TopicMetadata

from cdc.kafka import clients, topic_config
from cdc.operations.check import check
from tests.support.waiting import eventually
from tests.worker.items import delete_topics


def create(rig, name, partitions=1, policy="compact"):
    rig.kafka.create_topics([NewTopic(name, partitions, config={"cleanup.policy": policy})])[name].result()
    eventually(lambda: name in rig.kafka.list_topics(timeout=20).topics)


def test_internal_topic_that_a_user_made_must_be_compacted_and_ordered(shop, refusal):
    def problems(name, *shape):
        create(shop, topic := f"{shop.name}.{name}", *shape)
        found = [each.problem.replace(topic, "T") for each in check(shop.pipeline(), restarting=True)]
        delete_topics(shop, topic)
        return found

    for name in ("_definitions", "store._schemas", "cache._dead-letters", "search._checkpoint"):
        assert problems(name, 1, "delete") == [
            "The topic T has cleanup.policy=delete, so it would lose rows as they age."
        ]
    for name in ("_definitions", "store._checkpoint"):
        assert problems(name, 2) == ["The topic T has several partitions, and its records must stay in one order."]
    assert problems("store._dead-letters", 2) == []
    create(shop, f"{shop.name}.store._checkpoint", 1, "compact,delete")
    assert "Set cleanup.policy=compact" in refusal()


def test_more_copies_than_brokers_are_refused(shop):
    shop.configure(["items"], kafka={"replication": 3})
    [finding] = check(shop.pipeline())
    assert (finding.problem, finding.level) == ("3 replicas need as many brokers, and Kafka has 1.", "error")


def test_trouble_with_a_topic_does_not_hide_that_the_pipeline_is_of_another_database(shop):
    running = shop.start("store")
    eventually(lambda: shop.topic("items") in shop.kafka.list_topics(timeout=20).topics and shop.events("items"))
    running.stop()
    shop.create_database()
    shop.sql("CREATE TABLE items (id int PRIMARY KEY)")
    shop.configure(["items"], cache={"items": {"from": "items", "key": "{id}"}})
    create(shop, f"{shop.name}.cache._dead-letters", 1, "delete")
    about_topic, about_database = check(shop.pipeline())
    assert "cleanup.policy=delete" in about_topic.problem
    assert "belongs to the database that it last read" in about_database.problem


def test_broker_that_is_down_counts_by_its_replicas():
    """With ZooKeeper, the controller does not count it."""
    cluster, topic, partition = ClusterMetadata(), TopicMetadata(), PartitionMetadata()
    partition.replicas, topic.partitions = [1, 3], {0: partition}
    cluster.brokers, cluster.topics = {1: BrokerMetadata(), 2: BrokerMetadata()}, {"t": topic}
    assert topic_config.known_brokers(cluster) == 3


@pytest.mark.parametrize(
    ("copies", "config", "safe"),
    [
        (3, {"min.insync.replicas": "1"}, {"min.insync.replicas": "2"}),
        (2, {"min.insync.replicas": "1"}, {}),
        (2, {"unclean.leader.election.enable": "true"}, {"unclean.leader.election.enable": "false"}),
        (1, {"unclean.leader.election.enable": "true"}, {}),
        (3, {}, {}),
    ],
)
def test_settings_by_which_a_failure_loses_records(copies, config, safe):
    assert topic_config.unsafe_settings(copies, config) == safe


@pytest.mark.parametrize(("silent", "told"), [(1, []), (3, ["No broker coordinates transactions now."])])
def test_one_producer_that_hears_nothing_is_no_finding(shop, monkeypatch, silent, told):
    turns = iter([True] * silent)

    class SometimesSilent(Producer):
        def init_transactions(self, timeout):
            if next(turns, False):
                raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
            super().init_transactions(timeout)

    monkeypatch.setattr(clients, "Producer", SometimesSilent)
    assert [each.problem for each in check(shop.pipeline())] == told
