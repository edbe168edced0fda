"""Follows one of our small compacted topics as a dictionary."""

from typing import Self

from confluent_kafka import Consumer

from cdc.log import topics
from cdc.log.clients import Kafka
from cdc.log.records import Record, assign_from_start, read_until


class CompactedTopic:
    """`latest` holds each key's newest value, oldest first. A topic that does not exist is empty."""

    def __init__(self, kafka: Kafka, name: str) -> None:
        self.name = name
        self.latest: dict[bytes, bytes] = {}
        self._kafka = kafka
        self._topic: topics.Topic | None = None
        self._consumer: Consumer | None = None
        self._at: dict[int, int] = {}

    @property
    def exists(self) -> bool:
        return self._topic is not None

    def catch_up(self, settled: bool = False) -> Self:
        """Read all that is committed. If `settled`, never wait for an open transaction, and maybe miss the last."""
        topic = topics.find(self._kafka, self.name)
        if topic != self._topic:
            self.close()
            self.clear()
        if topic is None:
            return self
        if self._consumer is None:
            self._topic, self._consumer = topic, self._kafka.consumer()
            self._at = assign_from_start(self._consumer, topic.name, topic.partitions)
        ends = topics.end_offsets(self._kafka, topic, settled)
        try:
            for records in read_until(self._kafka, self._consumer, self._at, ends):
                for record in records:
                    self.note(record)
        except BaseException:
            self.close()  # records may have been taken and not noted
            raise
        return self

    def note(self, record: Record) -> None:
        self.latest.pop(record.key, None)
        if record.value is not None:
            self.latest[record.key] = record.value

    def clear(self) -> None:
        self.latest.clear()

    def close(self) -> None:
        if self._consumer is not None:
            self._consumer.close()
        self._topic = self._consumer = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
