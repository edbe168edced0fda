"""Dead letters, and the rows that an outbox keeps beside its own.

A dead letter is unresolved until its row is delivered, and then gets a tombstone. An outbox also keeps the row, as one
event under the letter's key on its `_outbox` topic. A row too large for that is cut into parts, each an event too.
"""

import base64
import hashlib
import re
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import msgspec
from msgspec import Struct

from cdc.kafka.checkpoint import now_ms
from cdc.kafka.clients import Kafka
from cdc.kafka.records import CompactedTopic, Record, read_topic
from cdc.rows import decode_event
from cdc.spill import KeyedSpill
from cdc.topic_names import InternalTopics, topic_name

_MAX_REASON_LENGTH = 2000
_LISTED_KEY_BYTES = 20_000  # more than Postgres can index
_PART_BYTES = 512 << 10
_PART_OR_REUSE = re.compile(rb',"cdc\.(?:part|reused)":\d+\}\Z')
_REPEAT = re.compile(rb',"cdc\.repeat":\d+\}\Z')
_PARTS = re.compile(rb'\{"cdc\.parts":(\d+)\}')


class DeadLetter(Struct, frozen=True):
    """Says why a row could not be delivered. It holds only the key, since the row may be too large or out of date."""

    topic: str
    key: str
    reason: str
    view: str | None = None  # None if the row never reached the topic
    generation: str | None = None
    version: int | None = None  # None there too, and for a record that is not an event
    partition: int | None = None  # the change's partition, if there is a version
    ts_ms: int = msgspec.field(default_factory=now_ms)
    format: int = 1

    @property
    def record_key(self) -> bytes:
        identity = msgspec.json.encode([self.topic, self.key, self.view, self.generation])
        return hashlib.sha256(identity).hexdigest().encode()

    @property
    def record_value(self) -> bytes:
        reason = self.reason if len(self.reason) <= _MAX_REASON_LENGTH else self.reason[:_MAX_REASON_LENGTH] + " [...]"
        return msgspec.json.encode(msgspec.structs.replace(self, reason=reason))


class DeadLetterTopic(CompactedTopic):
    """The dead letters of one connector or sink. A reader writes its own within its transactions, not by `send`."""

    def __init__(self, kafka: Kafka, names: InternalTopics) -> None:
        super().__init__(kafka, names.dead_letters)

    def unresolved(self) -> list[DeadLetter]:
        return [self.decode(value, DeadLetter) for value in self.latest.values()]


def listed_key(key: bytes) -> str:
    """Any record's key, as its dead letter has it. One that is cut says so, and still differs from any other."""
    text = key[:_LISTED_KEY_BYTES].decode(errors="backslashreplace")
    if len(key) <= _LISTED_KEY_BYTES:
        return text
    return f"{text} [... {len(key):,} bytes in all, SHA-256 {hashlib.sha256(key).hexdigest()[:16]}]"


def outbox_topic(names: InternalTopics) -> str:
    return topic_name(names.pipeline, names.component, "_outbox")


def repeat_key(key: bytes, version: int) -> bytes:
    """The key for a row's dead letter, where an earlier letter has the row's own."""
    return _annotated(key, b"repeat", version)


def row_key(letter_key: bytes) -> bytes:
    return _REPEAT.sub(b"}", letter_key)


def reuse_key(key: bytes) -> bytes:
    """The key of the event which says that a later row has taken this key, and so is another message."""
    return _annotated(key, b"reused", 1)


def as_events(key: bytes, row: bytes, most_bytes: int) -> Iterator[tuple[bytes, bytes]]:
    """The key and the `after` of each event that keeps an unsent row."""
    if len(row) <= most_bytes:
        yield key, row
        return
    size = min(_PART_BYTES, most_bytes) * 3 // 4
    starts = range(0, len(row), size)
    for number, start in enumerate(starts):
        yield _annotated(key, b"part", number), b'{"cdc.data":"%b"}' % base64.b64encode(row[start : start + size])
    yield key, b'{"cdc.parts":%d}' % len(starts)


def _annotated(key: bytes, name: bytes, number: int) -> bytes:
    return key[:-1] + b',"cdc.%b":%d}' % (name, number)


class UnsentRow(NamedTuple):
    """A row of an outbox, as it was inserted."""

    row: bytes
    schema_id: int


class UnsentRowReader(AbstractContextManager["UnsentRowReader"]):
    """Reads what an `_outbox` topic holds for the dead letters with these keys. The rows wait on disk."""

    def __init__(self, kafka: Kafka, topic: str, keys: Collection[bytes]) -> None:
        self._versions: dict[bytes, dict[bytes, int]] = {key: {} for key in keys}  # of each letter's events, by key
        self._spill = KeyedSpill()
        for record in read_topic(kafka, topic) if keys else ():
            self._apply(record)

    def get(self, key: bytes) -> UnsentRow | None:
        if key not in self._versions[key]:
            return None
        unsent = self._read(key)
        if not (cut := _PARTS.fullmatch(unsent.row)):
            return unsent
        parts = [_annotated(key, b"part", number) for number in range(int(cut[1]))]
        if not self._versions[key].keys() >= set(parts):
            return None
        decoded = (msgspec.json.decode(self._read(part).row, type=dict[str, bytes]) for part in parts)
        return UnsentRow(b"".join(part["cdc.data"] for part in decoded), unsent.schema_id)

    def version(self, key: bytes) -> int:
        """Returns the version of the kept row, or 0 if none is kept."""
        return self._versions[key].get(key, 0)

    def is_reused(self, key: bytes) -> bool:
        return self._versions[key].get(reuse_key(key), 0) > self.version(key)

    def record_keys(self, key: bytes) -> list[bytes]:
        return list(self._versions[key])

    def _apply(self, record: Record) -> None:
        if (versions := self._versions.get(_PART_OR_REUSE.sub(b"}", record.key))) is None:
            return
        try:
            event = decode_event(record.value) if record.value else None
        except (msgspec.DecodeError, UnicodeDecodeError):
            return  # someone else's record must not hide ours
        if event is None or event.op == "d":
            versions.pop(record.key, None)
        else:
            versions[record.key] = event.version
            self._spill.put([(record.key, record.value, 0, 0)])

    def _read(self, key: bytes) -> UnsentRow:
        event = decode_event(self._spill.get(key) or b"")
        return UnsentRow(bytes(event.after), event.source.schema_id)

    def __exit__(self, *_: object) -> None:
        self._spill.close()
