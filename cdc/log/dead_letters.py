"""Rows that could not be delivered. A letter stands until its row is, and then gets a tombstone."""

import hashlib
import time
from collections.abc import Mapping

import msgspec
from confluent_kafka import KafkaError, KafkaException, Message, Producer
from msgspec import Struct

from cdc.errors import TransientError
from cdc.log import topics
from cdc.log.clients import REQUEST_SECONDS, Kafka
from cdc.log.compacted import CompactedTopic
from cdc.log.names import InternalTopics
from cdc.stored import FORMAT, open_stored

MAX_REASON_LENGTH = 2000


class DeadLetter(Struct, frozen=True):
    """Holds the key and not the row: the row is in the source, and may be too large or out of date."""

    topic: str
    key: str
    reason: str
    view: str | None = None  # None if the row never reached the topic
    generation: str | None = None
    version: int | None = None  # None there too, and for a record that is no event
    ts_ms: int = msgspec.field(default_factory=lambda: time.time_ns() // 1_000_000)
    format: int = FORMAT

    @property
    def record_key(self) -> bytes:
        identity = msgspec.json.encode([self.topic, self.key, self.view, self.generation])
        return hashlib.sha256(identity).hexdigest().encode()

    @property
    def record_value(self) -> bytes:
        reason = self.reason if len(self.reason) <= MAX_REASON_LENGTH else self.reason[:MAX_REASON_LENGTH] + " [...]"
        return msgspec.json.encode(msgspec.structs.replace(self, reason=reason))


class DeadLetters(CompactedTopic):
    def __init__(self, kafka: Kafka, names: InternalTopics) -> None:
        super().__init__(kafka, names.dead_letters)

    def standing(self) -> list[DeadLetter]:
        return [open_stored(data, DeadLetter, f"A record in {self.name}") for data in self.latest.values()]


class DeadLetterWriter:
    """For a sink's letters. The reader writes its own within its transactions."""

    def __init__(self, kafka: Kafka, names: InternalTopics) -> None:
        self._kafka = kafka
        self._topic = names.dead_letters
        self._producer: Producer | None = None

    def send(self, records: Mapping[bytes, bytes | None]) -> None:
        """Returns once Kafka has them all."""
        if not records:
            return
        topics.ensure_internal_topics(self._kafka, [self._topic])
        # Kept only after a success, since it may have failed for good.
        producer, self._producer = self._kafka.producer() if self._producer is None else self._producer, None
        failures: list[KafkaError] = []

        def note(error: KafkaError | None, _: Message) -> None:
            if error:
                failures.append(error)

        def flush() -> None:
            if producer.flush(REQUEST_SECONDS):
                producer.purge()
                raise TransientError(f"Kafka takes no records for {self._topic}.")
            if failures:
                raise KafkaException(failures[0])

        with self._kafka.errors():
            for key, value in records.items():
                try:
                    producer.produce(self._topic, value, key, on_delivery=note)
                except BufferError:
                    flush()
                    producer.produce(self._topic, value, key, on_delivery=note)
            flush()
        self._producer = producer
