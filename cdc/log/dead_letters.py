"""Rows that could not be delivered. A letter stands until its row is, and then gets a tombstone."""

import hashlib
import time

import msgspec
from msgspec import Struct

from cdc.log.clients import Kafka
from cdc.log.compacted import CompactedTopic
from cdc.log.internal_writer import InternalWriter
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
    partition: int | None = None  # of the change, where there is a version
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


class DeadLetterWriter(InternalWriter):
    """For a sink's letters. The reader writes its own within its transactions."""

    def __init__(self, kafka: Kafka, names: InternalTopics) -> None:
        super().__init__(kafka, names.dead_letters)
