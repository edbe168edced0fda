"""Reads topics as an outside consumer would, with none of the product's code."""

import json
import time
from contextlib import closing
from dataclasses import dataclass

from confluent_kafka import Consumer, IsolationLevel, KafkaError, TopicPartition
from confluent_kafka.admin import OffsetSpec


@dataclass(frozen=True)
class Record:
    key: bytes
    value: bytes | None
    partition: int
    headers: dict

    @property
    def event(self):
        return json.loads(self.value)

    @property
    def version(self):
        return self.event["version"] if self.value else int(self.headers["cdc.version"])


def read_topic(admin, brokers, topic, settled=False):
    """All committed records, in each partition's order. `settled` stops at an open transaction."""
    partitions = [TopicPartition(topic, p, 0) for p in admin.list_topics(topic, timeout=20).topics[topic].partitions]
    if not partitions:
        return []
    level = IsolationLevel.READ_COMMITTED if settled else IsolationLevel.READ_UNCOMMITTED
    answers = admin.list_offsets({each: OffsetSpec.latest() for each in partitions}, isolation_level=level)
    ends = {each.partition: end for each, answer in answers.items() if (end := answer.result().offset)}
    config = {"bootstrap.servers": brokers, "group.id": "tests", "enable.auto.commit": False, "log_level": 0}
    config |= {"isolation.level": "read_committed", "enable.partition.eof": True, "fetch.wait.max.ms": 10}
    records = []
    deadline = time.monotonic() + 120
    with closing(Consumer(config | {"fetch.queue.backoff.ms": 5, "reconnect.backoff.ms": 20})) as consumer:
        consumer.assign(partitions)
        while ends:
            assert time.monotonic() < deadline, f"{topic} was not read to its end"
            for message in consumer.consume(5000, 0.02):
                reached = message.offset()
                if message.error():
                    assert message.error().code() == KafkaError._PARTITION_EOF, message.error()
                else:
                    reached += 1
                    records.append(
                        Record(message.key(), message.value(), message.partition(), dict(message.headers() or ()))
                    )
                if reached >= ends.get(message.partition(), 0):
                    ends.pop(message.partition(), None)
    return records


def compacted(records):
    """The row that each key ends with, as compaction would leave it."""
    last = {record.key: record for record in records}
    return {key: record.event["after"] for key, record in last.items() if record.value}
