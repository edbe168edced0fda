"""Waits for the next record of many quiet topics with one consumer, so that their own consumers need not fetch."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from queue import SimpleQueue

from confluent_kafka import Consumer, KafkaError, Message, TopicPartition

from cdc.errors import CdcError
from cdc.kafka.clients import Kafka
from cdc.kafka.topics import Topic

_POLL_SECONDS = 0.2
_SETTINGS = {
    "fetch.wait.max.ms": 1000,  # a broker answers at once when any partition has a record
    "max.partition.fetch.bytes": 16 << 10,  # the records are not used
    "queued.min.messages": 1_000_000,  # a full queue would keep partitions out of a fetch, for as long as that waits
}


@dataclass(eq=False)
class TopicWatch:
    """Ends when anything is committed to a topic past these offsets, or when that can no longer be told."""

    topic: Topic
    ends: Mapping[int, int]
    ended: threading.Event = field(default_factory=threading.Event)  # any thread may set it
    is_fetching: bool = False  # until then, a record could go unnoticed for a while


@dataclass
class _WatchedTopic:
    """The watches that wait at the same offsets of one topic."""

    topic: Topic
    ends: Mapping[int, int]
    unconfirmed: set[int]  # the partitions whose end the consumer has yet to report
    watches: list[TopicWatch]

    def confirm(self, partition: int | None = None) -> None:
        self.unconfirmed -= {partition}
        if not self.unconfirmed:
            for watch in self.watches:
                watch.is_fetching = True


class TopicWatcher:
    """Serves `TopicWatch`es from the thread that calls `run`. It drops a topic once that moves."""

    def __init__(self, kafka: Kafka) -> None:
        self._kafka = kafka
        self._added: SimpleQueue[TopicWatch] = SimpleQueue()
        self._topics: dict[str, _WatchedTopic] = {}
        self._consumer: Consumer | None = None
        self._outages = kafka.outages

    def add(self, watch: TopicWatch) -> None:
        """Any thread may call this."""
        self._added.put(watch)

    def run(self, stop: threading.Event) -> None:
        """Every watch has ended when this returns."""
        try:
            while not stop.is_set():
                try:
                    with self._kafka.errors():
                        self._step(stop)
                except CdcError:  # those who waited now read for themselves, and report it
                    self._end_all()
        finally:
            self._end_all()

    def _step(self, stop: threading.Event) -> None:
        if self._outages != self._kafka.outages:
            self._end_all()
        while not self._added.empty():
            self._start(self._added.get())
        if self._consumer is None:
            stop.wait(_POLL_SECONDS)
        elif (message := self._consumer.poll(_POLL_SECONDS)) is not None:
            self._receive(message)

    def _start(self, watch: TopicWatch) -> None:
        name = watch.topic.name
        if (known := self._topics.get(name)) and (known.topic, known.ends) == (watch.topic, watch.ends):
            known.watches = [*(each for each in known.watches if not each.ended.is_set()), watch]
            known.confirm()
            return
        try:
            if known:
                self._end(name)
            if self._consumer is None:
                self._consumer = self._kafka.consumer(defaults=_SETTINGS)
        finally:  # so that a failure ends this watch too
            self._topics[name] = _WatchedTopic(watch.topic, watch.ends, set(watch.ends), [watch])
        self._consumer.incremental_assign([TopicPartition(name, *place) for place in watch.ends.items()])

    def _receive(self, message: Message) -> None:
        name, partition, error = message.topic() or "", message.partition() or 0, message.error()
        is_end = error is not None and error.code() == KafkaError._PARTITION_EOF
        if (watched := self._topics.get(name)) is None:
            if error is not None and not is_end:
                self._end_all()
        elif is_end and message.offset() == watched.ends.get(partition):
            watched.confirm(partition)
        else:
            self._end(name)

    def _end(self, name: str) -> None:
        assert self._consumer is not None
        watched = self._topics.pop(name)
        for watch in watched.watches:
            watch.ended.set()
        self._consumer.incremental_unassign([TopicPartition(name, partition) for partition in watched.ends])

    def _end_all(self) -> None:
        while self._topics:
            for watch in self._topics.popitem()[1].watches:
                watch.ended.set()
        consumer, self._consumer, self._outages = self._consumer, None, self._kafka.outages
        if consumer is not None:
            consumer.close()
