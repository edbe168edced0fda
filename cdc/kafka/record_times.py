"""Finds when the oldest record that a consumer has yet to read was written, which gives that consumer's delay."""

import time
from collections.abc import Mapping
from contextlib import closing

from confluent_kafka import Consumer, KafkaError, TopicPartition

from cdc.kafka.clients import Kafka
from cdc.kafka.topics import Topic

LOOKUP_SECONDS = 5  # for all the offsets of one call

TopicOffset = tuple[Topic, int, int]  # with its partition and offset


class RecordTimes:
    """Remembers its last answers, since a consumer that stands still is asked about again and again."""

    def __init__(self, kafka: Kafka, uncommitted: bool = False) -> None:
        """With `uncommitted`, the records of open and aborted transactions count too."""
        self._kafka = kafka
        self._overrides = {"isolation.level": "read_uncommitted"} if uncommitted else None
        self._known: dict[TopicOffset, tuple[int | None, int]] = {}  # each answer, and its partition's end then

    def first_from(self, ends: Mapping[TopicOffset, int]) -> dict[TopicOffset, int | None]:
        """Takes offsets, each with its partition's end. Gives the time of the first record from each.

        That is None if only markers and empty records follow. An offset is left out if Kafka is too slow to tell.
        """
        found = {at: ms for at, (ms, end) in self._known.items() if at in ends and (ms or end == ends[at])}
        if waiting := ends.keys() - found.keys():
            deadline = time.monotonic() + LOOKUP_SECONDS
            with self._kafka.errors(), closing(self._kafka.consumer(overrides=self._overrides)) as consumer:
                while waiting and time.monotonic() < deadline:
                    # A consumer reads a partition from one offset at a time.
                    by_partition = {(at[0].name, at[1]): at for at in waiting}
                    waiting -= set(by_partition.values())
                    found |= _first_timestamps(consumer, by_partition, deadline)
        self._known = {at: (ms, ends[at]) for at, ms in found.items()}
        return found


def _first_timestamps(
    consumer: Consumer, wanted: dict[tuple[str, int], TopicOffset], deadline: float
) -> dict[TopicOffset, int | None]:
    found: dict[TopicOffset, int | None] = {}
    consumer.incremental_assign([TopicPartition(*partition, at[2]) for partition, at in wanted.items()])
    while wanted and time.monotonic() < deadline:
        if (message := consumer.poll(0.1)) is None or not (message.error() or message.key() or message.value()):
            continue
        partition = message.topic() or "", message.partition() or 0
        if offset := wanted.pop(partition, None):
            consumer.incremental_unassign([TopicPartition(*partition)])
            if (error := message.error()) and error.code() == KafkaError._PARTITION_EOF:
                found[offset] = None
            elif not error and (ms := message.timestamp()[1]) > 0:
                found[offset] = ms
    return found
