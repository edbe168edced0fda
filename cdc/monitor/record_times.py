"""Finds when the first record at or after an offset was written, which gives a lag in seconds."""

import time
from collections.abc import Collection
from contextlib import closing
from typing import NamedTuple

from confluent_kafka import Consumer, KafkaError, TopicPartition

from cdc.log.clients import Kafka
from cdc.log.topics import Topic

PATIENCE_SECONDS = 5


class Spot(NamedTuple):
    topic: Topic
    partition: int
    offset: int


class RecordTimes:
    def __init__(self, kafka: Kafka) -> None:
        self._kafka = kafka
        self._known: dict[Spot, int] = {}  # a view that stands still is asked about again and again

    def find(self, spots: Collection[Spot]) -> dict[Spot, int | None]:
        """Milliseconds, or None where no committed record follows. A spot that cannot be told is left out."""
        found: dict[Spot, int | None] = {spot: self._known[spot] for spot in spots if spot in self._known}
        if waiting := set(spots) - found.keys():
            deadline = time.monotonic() + PATIENCE_SECONDS
            with self._kafka.errors(), closing(self._kafka.consumer()) as consumer:
                while waiting and time.monotonic() < deadline:
                    # A consumer is at one offset of a partition at a time.
                    turn = {(spot.topic.name, spot.partition): spot for spot in waiting}
                    waiting -= set(turn.values())
                    found |= _first_records(consumer, turn, deadline)
        self._known = {spot: ms for spot, ms in found.items() if ms is not None}
        return found


def _first_records(consumer: Consumer, turn: dict[tuple[str, int], Spot], deadline: float) -> dict[Spot, int | None]:
    found: dict[Spot, int | None] = {}
    consumer.incremental_assign([TopicPartition(each.topic.name, *each[1:]) for each in turn.values()])
    while turn and time.monotonic() < deadline:
        if (message := consumer.poll(0.1)) is None:
            continue
        if spot := turn.pop((message.topic() or "", message.partition() or 0), None):
            consumer.incremental_unassign([TopicPartition(spot.topic.name, spot.partition)])
            if (error := message.error()) and error.code() == KafkaError._PARTITION_EOF:
                found[spot] = None
            elif not error and (ms := message.timestamp()[1]) > 0:
                found[spot] = ms
    return found
