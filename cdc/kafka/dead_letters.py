"""Dead letters, and the unsent rows that an outbox keeps beside its own."""

import base64
import hashlib
import re
import tempfile
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple, Self

import msgspec
from msgspec import Struct

from cdc.kafka import topics
from cdc.kafka.clients import Kafka
from cdc.kafka.records import CompactedTopic, CompactedTopicWriter, read_spans
from cdc.rows import decode_event
from cdc.stored import FORMAT, open_stored
from cdc.topic_names import InternalTopics, topic_name

# JOINED: Rows that could not be delivered. A letter stands until its row is, and then gets a tombstone.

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


class DeadLetterTopic(CompactedTopic):
    def __init__(self, kafka: Kafka, names: InternalTopics) -> None:
        super().__init__(kafka, names.dead_letters)

    def standing(self) -> list[DeadLetter]:
        return [open_stored(data, DeadLetter, f"A record in {self.name}") for data in self.latest.values()]


class DeadLetterWriter(CompactedTopicWriter):
    """For a sink's letters. The reader writes its own within its transactions."""

    def __init__(self, kafka: Kafka, names: InternalTopics) -> None:
        super().__init__(kafka, names.dead_letters)


# JOINED: The rows of an outbox whose messages could not be sent, as events on the connector's `_outbox` topic.
# JOINED:
# JOINED: A row is one event under its dead letter's key. One too large for that is cut into parts, each an event of it

PART_BYTES = 512 << 10

_OF_A_LETTER = re.compile(rb',"cdc\.(?:part|reused)":\d+\}\Z')
_REPEAT = re.compile(rb',"cdc\.repeat":\d+\}\Z')
_PARTS = re.compile(rb'\{"cdc\.parts":(\d+)\}')


class _Part(Struct):
    data: bytes = msgspec.field(name="cdc.data")


class UnsentRow(NamedTuple):
    row: bytes
    schema_id: int


class _Spilt(NamedTuple):
    version: int
    schema_id: int
    start: int
    length: int


def outbox_topic(names: InternalTopics) -> str:
    return topic_name(names.pipeline, names.component, "_outbox")


def repeat_key(key: bytes, version: int) -> bytes:
    """For the letter of a row whose key an earlier letter has."""
    return _annotated(key, b"repeat", version)


def reuse_key(key: bytes) -> bytes:
    """Of the event which says that a later row has taken this key, so that the table's row is another message."""
    return _annotated(key, b"reused", 1)


def row_key(letter_key: bytes) -> bytes:
    return _REPEAT.sub(b"}", letter_key)


def as_events(key: bytes, row: bytes, most_bytes: int) -> Iterator[tuple[bytes, bytes]]:
    """The key and the `after` of each event that keeps a row."""
    if len(row) <= most_bytes:
        yield key, row
        return
    size = min(PART_BYTES, most_bytes) * 3 // 4
    starts = range(0, len(row), size)
    for number, start in enumerate(starts):
        yield _annotated(key, b"part", number), b'{"cdc.data":"%b"}' % base64.b64encode(row[start : start + size])
    yield key, b'{"cdc.parts":%d}' % len(starts)


def _annotated(key: bytes, name: bytes, number: int) -> bytes:
    return key[:-1] + b',"cdc.%b":%d}' % (name, number)


class UnsentRowReader:
    """What the topic holds for some letters, by their keys. The rows wait on disk."""

    def __init__(self, kafka: Kafka, topic: str, keys: Collection[bytes]) -> None:
        self._events: dict[bytes, dict[bytes, _Spilt]] = {key: {} for key in keys}
        self._spill = tempfile.TemporaryFile()  # noqa: SIM115
        found = topics.find(kafka, topic) if keys else None
        ends = topics.end_offsets(kafka, found) if found else {}
        for records, _ in read_spans(kafka, topic, {partition: range(end) for partition, end in ends.items()}):
            for record in records:
                self._note(record.key, record.value)

    def get(self, key: bytes) -> UnsentRow | None:
        events = self._events[key]
        if key not in events:
            return None
        row = self._read(events[key])
        if cut := _PARTS.fullmatch(row):
            parts = [_annotated(key, b"part", number) for number in range(int(cut[1]))]
            if not events.keys() >= set(parts):
                return None
            row = b"".join(msgspec.json.decode(self._read(events[part]), type=_Part).data for part in parts)
        return UnsentRow(row, events[key].schema_id)

    def version(self, key: bytes) -> int:
        """0 if no row is kept."""
        return event.version if (event := self._events[key].get(key)) else 0

    def is_reused(self, key: bytes) -> bool:
        reuse = self._events[key].get(reuse_key(key))
        return reuse is not None and reuse.version > self.version(key)

    def record_keys(self, key: bytes) -> list[bytes]:
        return list(self._events[key])

    def _note(self, key: bytes, value: bytes | None) -> None:
        if (events := self._events.get(_OF_A_LETTER.sub(b"}", key))) is None:
            return
        try:
            event = decode_event(value) if value else None
        except (msgspec.DecodeError, UnicodeDecodeError):
            return  # someone else's record must not hide ours
        if event is None or event.op == "d":
            events.pop(key, None)
        else:
            events[key] = _Spilt(event.version, event.source.schema_id, self._spill.tell(), len(event.after))
            self._spill.write(event.after)

    def _read(self, event: _Spilt) -> bytes:
        self._spill.seek(event.start)
        return self._spill.read(event.length)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._spill.close()
