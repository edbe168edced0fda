"""Looks for one key's records in a partition that may be far too long to read."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from confluent_kafka import Consumer, TopicPartition, murmur2

from cdc.kafka.clients import Kafka
from cdc.kafka.records import Record, read_until
from cdc.kafka.topics import Topic

FIRST_WINDOW = 2000  # offsets that are read however long it takes
_FULL_WINDOW_RECORDS = 10_000  # a window with fewer is followed by a wider one
_QUICK = {"fetch.wait.max.ms": 5}  # a move to another offset waits for the fetch that is under way

Matches = Callable[[Record], bool]


def partition_of(key: bytes, topic: Topic) -> int:
    """Where our readers put a key's events."""
    return int(murmur2(key, topic.partitions))


class SearchResult(NamedTuple):
    """The newest matching record, if there is one from `searched_from` on."""

    record: Record | None
    searched_from: int


class PartitionSearch:
    """Reads parts of partitions, one at a time, and joins no group."""

    def __init__(self, kafka: Kafka) -> None:
        self._kafka = kafka
        self._consumers: dict[str, Consumer] = {}  # by topic, since one takes a second to start on another

    def newest(self, topic: Topic, partition: int, span: range, matches: Matches, seconds: float = 0) -> SearchResult:
        """Searches backwards from the end of the span, a window at a time, until the seconds are over."""
        deadline, stop, width = time.monotonic() + seconds, span.stop, FIRST_WINDOW
        while stop > span.start:
            window, found, count = range(max(span.start, stop - width), stop), None, 0
            for records in self._read(topic, partition, window):
                if stop < span.stop and time.monotonic() > deadline:
                    return SearchResult(None, stop)  # the rest of the window may hold a newer one
                found = next(filter(matches, reversed(records)), found)
                count += len(records)
            if found:
                return SearchResult(found, found.offset)
            stop, width = window.start, width * 4 if count < _FULL_WINDOW_RECORDS else width
            if time.monotonic() > deadline:
                break
        return SearchResult(None, stop)

    def offset_past(
        self, topic: Topic, partition: int, end: int, version: int, version_of: Callable[[Record], int | None]
    ) -> int:
        """An offset shortly after the last record of at most this version. Versions grow along a partition."""
        low, high = 0, end
        while high - low > FIRST_WINDOW // 2:
            middle = (low + high) // 2
            records = (each for batch in self._read(topic, partition, range(middle, high), 1) for each in batch)
            versions = ((each.offset, found) for each in records if (found := version_of(each)) is not None)
            if (first := next(versions, None)) and first[1] <= version:
                low = first[0] + 1
            else:
                high = middle
        return high

    def close(self) -> None:
        while self._consumers:
            self._consumers.popitem()[1].close()

    def _read(self, topic: Topic, partition: int, span: range, most: int = FIRST_WINDOW) -> Iterator[list[Record]]:
        if (consumer := self._consumers.get(topic.name)) is None:
            consumer = self._consumers[topic.name] = self._kafka.consumer(overrides=_QUICK)
        with self._kafka.errors():
            consumer.assign([TopicPartition(topic.name, partition, span.start)])
        for records in read_until(self._kafka, consumer, {partition: span.start}, {partition: span.stop}, most):
            yield records if not records or records[-1].offset in span else [x for x in records if x.offset in span]
