"""Finds a topic's newest version without reading all of it."""

from contextlib import closing

from confluent_kafka import TopicPartition

from cdc.log import topics
from cdc.log.clients import Kafka
from cdc.log.live_keys import key_states
from cdc.log.records import read_until


def newest_version(kafka: Kafka, topic: topics.Topic) -> int:
    """0 if it has no event."""
    newest = 0
    for partition, end in topics.end_offsets(kafka, topic).items():
        found, span = 0, 16
        while end and not found:  # it may end in any number of markers and aborted records
            start = max(0, end - span)
            with closing(kafka.consumer()) as consumer:
                consumer.assign([TopicPartition(topic.name, partition, start)])
                for records in read_until(kafka, consumer, {partition: start}, {partition: end}):
                    found = max([found, *(version for _, version, _ in key_states(records))])
            end, span = start, span * 16
        newest = max(newest, found)
    return newest
