"""Looks at a contestant's topics as an outside consumer: their ends while it runs, and their records afterwards."""

import time
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from typing import Any

import msgspec
from confluent_kafka import Consumer, IsolationLevel, KafkaError, KafkaException, Message, TopicPartition
from confluent_kafka.admin import OffsetSpec

from benchmarks.bench.clock import STALL_SECONDS
from benchmarks.bench.delivery import Expected
from benchmarks.bench.outcomes import ContestantFailed
from tests.support.rig import Rig

Ends = dict[tuple[str, int], int]


class _Event(msgspec.Struct):
    after: dict[str, Any]


decode_event = msgspec.json.Decoder(_Event).decode


class Topics:
    def __init__(self, rig: Rig, names: Collection[str]) -> None:
        self._rig, self._names = rig, names
        self._partitions: list[tuple[str, int]] = []
        self._offsets: dict[tuple[str, int], array[int]] = defaultdict(lambda: array("q"))

    def ends(self) -> Ends:
        """Read committed. Empty until all the topics are there."""
        if not self._partitions:
            known = self._rig.kafka.list_topics(timeout=30).topics
            if not all(name in known and known[name].partitions for name in self._names):
                return {}
            self._partitions = [(name, number) for name in self._names for number in known[name].partitions]
        request = {TopicPartition(*each): OffsetSpec.latest() for each in self._partitions}
        answers = self._rig.kafka.list_offsets(request, isolation_level=IsolationLevel.READ_COMMITTED)
        try:
            return {(each.topic, each.partition): answer.result().offset for each, answer in answers.items()}
        except KafkaException:  # a new partition has no leader yet
            return {}

    def consumer(self, **settings: object) -> Consumer:
        """From the start of every partition."""
        config = {"bootstrap.servers": self._rig.addresses["KAFKA_BROKERS"], "group.id": "bench", "log_level": 0}
        config |= {"isolation.level": "read_committed", "enable.auto.commit": False, "fetch.queue.backoff.ms": 5}
        consumer = Consumer(config | settings)
        consumer.assign([TopicPartition(*each, 0) for each in self._partitions])
        return consumer

    def batches(self) -> Iterator[list[Message]]:
        """All that is committed."""
        unfinished, deadline = set(self._partitions), time.monotonic() + STALL_SECONDS
        with closing(self.consumer(**{"enable.partition.eof": True, "fetch.wait.max.ms": 10})) as consumer:
            while unfinished and time.monotonic() < deadline:
                batch = []
                for message in consumer.consume(2000, 0.05):
                    if not (error := message.error()):
                        batch.append(message)
                    elif error.code() == KafkaError._PARTITION_EOF:
                        unfinished.discard((message.topic(), message.partition()))
                    else:
                        raise KafkaException(error)
                if batch:
                    yield batch
                    deadline = time.monotonic() + STALL_SECONDS

    def require(self, expected: Mapping[str, Expected], changes: int) -> None:
        """One record for each change, and each key's last one equal to its row."""
        delivered: dict[str, dict[int, int]] = {name: {} for name in self._names}
        for batch in self.batches():
            rows = defaultdict(list)
            for message in batch:
                self._offsets[message.topic(), message.partition()].append(message.offset())
                rows[message.topic()].append(decode_event(message.value()).after)
            for name, some in rows.items():
                delivered[name] |= expected[name].digests(some)
        for name, digests in delivered.items():
            expected[name].require(digests)
        if (records := sum(map(len, self._offsets.values()))) != changes:
            raise ContestantFailed(f"It delivered {records} records for {changes} changes.")

    def records_below(self, ends: Ends) -> int:
        """After `require`. Offsets alone would count transaction markers as rows."""
        return sum(bisect_left(self._offsets[place], end) for place, end in ends.items())
