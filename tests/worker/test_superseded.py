"""A rebuild with costly writes skips a record only for a later one in the same partition."""

from types import SimpleNamespace

from confluent_kafka import Producer

from cdc import Change
from cdc.kafka import topics
from cdc.kafka.records import read_topic
from cdc.kafka.topic_config import TopicKind
from cdc.worker.superseded import SupersededRecords
from tests.sinks.direct import ITEMS


def test_key_in_two_partitions_keeps_its_last_record_in_each(rig):
    """After partitions were added, a key's newest record can have a lower offset than its older ones."""
    rig.configure(["items"])
    kafka, name, key = rig.pipeline().kafka, rig.topic("items"), b'{"id":1}'
    topics.ensure(kafka, [name], TopicKind.EVENTS)
    producer = Producer({"bootstrap.servers": rig.addresses["KAFKA_BROKERS"], "log_level": 0})
    for partition, count in enumerate([3, 2]):
        for _ in range(count):
            producer.produce(name, b"{}", key, partition)
    assert producer.flush(30) == 0

    positions = {"new": {}, "live": {0: 3, 1: 2}}
    context = SimpleNamespace(kafka=kafka, positions=lambda _topic, generation, once: positions[generation])
    superseded = SupersededRecords(context, topics.find(kafka, name), "new", "live")
    while not superseded.read_some():
        pass
    records = list(read_topic(kafka, name))
    kept = superseded.without([Change(key, 1, b"{}", ITEMS, each.partition, each.offset) for each in records], records)
    superseded.close()
    assert sorted((each.partition, each.offset) for each in kept) == [(0, 2), (1, 1)]
