"""The checkpoint topics of connectors and sinks, and a connector's schemas topic."""

import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import Self

import msgspec
from msgspec import Raw, Struct

from cdc.connector import Progress
from cdc.kafka import topics
from cdc.kafka.clients import Kafka
from cdc.kafka.records import CompactedTopic, CompactedTopicWriter, Record, read_spans
from cdc.kafka.topics import Topic
from cdc.schema import Schema
from cdc.stored import FORMAT, open_stored
from cdc.topic_names import InternalTopics

# JOINED: A connector's checkpoint: one head record, written with every batch, and one record for each topic.

HEAD_KEY = b"head"
_SOURCE_PREFIX = b"topic:"
_RETIRED_PREFIX = b"retired:"
_MAX_BARRIERS = 10_000
_LAST_OFFSETS = 10  # a transaction ends with a head and a marker


class ReaderIdentity(Struct, frozen=True):
    """Who wrote a head, and where it was reading."""

    id: str  # of one process's reader
    server: str | None
    addresses: list[str]
    heartbeat_ms: int = 0
    stopped: bool = False
    definition: str | None = None  # of its connector


class CheckpointHead(Struct, frozen=True):
    version: int
    position: Raw  # the connector's own
    ts_ms: int
    barriers: list[str] = []  # those passed in this batch
    reader: ReaderIdentity | None = None  # release 0.1.0 wrote none
    format: int = FORMAT

    @property
    def definition(self) -> str | None:
        return self.reader.definition if self.reader else None

    @property
    def reader_id(self) -> str | None:
        return self.reader.id if self.reader else None


class TopicCheckpoint(Struct, frozen=True):
    name: str
    topic: Topic
    state: Raw = Raw(b"null")  # the connector's own
    schema: Schema | None = None
    refresh: Progress | None = None
    problem: str | None = None
    format: int = FORMAT


class RetiredTopic(Struct, frozen=True):
    """One that the reader wrote until the settings no longer named it."""

    topic: Topic
    format: int = FORMAT


def retired_key(topic: str) -> bytes:
    return _RETIRED_PREFIX + topic.encode()


def last_head(kafka: Kafka, names: InternalTopics) -> CheckpointHead | None:
    """Without reading the whole topic. None also if the last few transactions were aborted."""
    topic = topics.find(kafka, names.checkpoint)
    end = topics.end_offsets(kafka, topic, settled=True)[0] if topic else 0
    batches = read_spans(kafka, names.checkpoint, {0: range(max(0, end - _LAST_OFFSETS), end)})
    heads = [record.value for records, _ in batches for record in records if record.key == HEAD_KEY and record.value]
    return open_stored(heads[-1], CheckpointHead, f"The checkpoint in {names.checkpoint}") if heads else None


def topic_key(topic: str) -> bytes:
    return _SOURCE_PREFIX + topic.encode()


class Checkpoint(CompactedTopic):
    def __init__(self, kafka: Kafka, names: InternalTopics) -> None:
        super().__init__(kafka, names.checkpoint)
        self.barriers: dict[str, str | None] = {}  # the definition of the reader that last passed each

    def note(self, record: Record) -> None:
        super().note(record)
        if record.key == HEAD_KEY and record.value and b'"barriers":["' in record.value:
            head = msgspec.json.decode(record.value, type=CheckpointHead)
            self.barriers |= dict.fromkeys(head.barriers, head.definition)
            while len(self.barriers) > _MAX_BARRIERS:
                del self.barriers[next(iter(self.barriers))]

    def head(self) -> CheckpointHead | None:
        data = self.latest.get(HEAD_KEY)
        return open_stored(data, CheckpointHead, f"The checkpoint in {self.name}") if data else None

    def source(self, topic: str) -> TopicCheckpoint | None:
        data = self.latest.get(topic_key(topic))
        return open_stored(data, TopicCheckpoint, f"The checkpoint in {self.name}") if data else None

    def retired(self) -> set[Topic]:
        stored = (data for key, data in self.latest.items() if key.startswith(_RETIRED_PREFIX))
        return {open_stored(data, RetiredTopic, f"The checkpoint in {self.name}").topic for data in stored}

    def sources(self) -> dict[str, TopicCheckpoint]:
        names = (key.removeprefix(_SOURCE_PREFIX).decode() for key in self.latest if key.startswith(_SOURCE_PREFIX))
        return {name: record for name in sorted(names) if (record := self.source(name))}


# JOINED: The schemas topic: each shape that each topic's rows have had.

# A worker trusts a look at the topic for this long, so a reader lets that pass before it gives out the first id.
NUMBERING_SECONDS = 0.25


def schema_key(schema: Schema) -> bytes:
    return msgspec.json.encode({"topic": schema.topic, "id": schema.id})


class SchemaTopic(CompactedTopic):
    """Several threads may share one."""

    def __init__(self, kafka: Kafka, names: InternalTopics) -> None:
        super().__init__(kafka, names.schemas)
        self._by_topic: dict[str, dict[int, Schema]] = {}
        self._lock = threading.Lock()
        self._numbering: tuple[float, str | None] = (0, None)  # until when it holds, and what it is

    def catch_up(self, settled: bool = False) -> Self:
        with self._lock:
            return super().catch_up(settled)

    def numbering(self) -> str | None:
        """Changes when ids may have been given out anew, as after the loss of this topic and the checkpoint."""
        if (now := time.monotonic()) >= self._numbering[0]:
            topic = topics.find(self._kafka, self.name)
            if topic != self._topic:
                self.catch_up()
            self._numbering = now + NUMBERING_SECONDS, topic.id if topic else None
        return self._numbering[1]

    def topics(self) -> set[str]:
        return set(self._by_topic)

    def is_empty(self) -> bool:
        return not self._by_topic

    def note(self, record: Record) -> None:
        if record.value:
            schema = open_stored(record.value, Schema, f"A record in {self.name}")
            self._by_topic[schema.topic] = {**self._by_topic.get(schema.topic, {}), schema.id: schema}

    def clear(self) -> None:
        self._by_topic = {}

    def get(self, topic: str, schema_id: int) -> Schema | None:
        return self._by_topic.get(topic, {}).get(schema_id)

    def all(self, topic: str) -> list[Schema]:
        """The oldest first."""
        return sorted(self._by_topic.get(topic, {}).values(), key=lambda each: each.id)

    def newest(self, topic: str) -> Schema | None:
        known = self._by_topic.get(topic)
        return known[max(known)] if known else None


# JOINED: What a view's workers note about its generations, in their sink's checkpoint topic.
# JOINED:
# JOINED: Not in a group's offsets, which Kafka expires just when they would be needed.

_MISSED, _HOLD, _FAILED = "missed-deletes", "hold", "failed-edit"
_FAILURE_MS = 20_000  # a worker repeats such a note for as long as it holds


def now_ms() -> int:
    return time.time_ns() // 1_000_000


class PartitionProgress(Struct, frozen=True):
    """How recent a generation is in one partition."""

    offset: int  # it has been given all before this
    level_ms: int  # and no delete that it still needs was written, or began to expire, before this
    seen_ms: int  # when a worker last moved it on, or found it at the end
    resumed_ms: int  # when one last came back to it after a pause


class GenerationRecord(Struct, frozen=True, omit_defaults=True):
    format: int
    view: str
    generation: str
    stamp: PartitionProgress | None = None
    ts_ms: int = 0
    definition: str = ""
    problem: str = ""


class SinkCheckpoint(CompactedTopic):
    """Of one view. Each subject has a record of its own, so that no worker overwrites what another found."""

    def __init__(self, kafka: Kafka, names: InternalTopics, view: str) -> None:
        super().__init__(kafka, names.checkpoint)
        self._view = view
        self._writer = CompactedTopicWriter(kafka, self.name)

    def stamp(self, generation: str, partition: int) -> PartitionProgress | None:
        note = self._get(generation, partition)
        return note.stamp if note else None

    def post_stamps(self, generation: str, stamps: Mapping[int, PartitionProgress]) -> None:
        self._post(
            {partition: GenerationRecord(FORMAT, self._view, generation, stamp) for partition, stamp in stamps.items()}
        )

    def missed_deletes(self, generation: str) -> bool:
        return self._get(generation, _MISSED) is not None

    def all_that_missed_deletes(self) -> set[tuple[str, str]]:
        """Each such view and generation in the whole sink."""
        subjects = (msgspec.json.decode(key) for key in self.latest)
        return {(view, generation) for view, generation, subject in subjects if subject == _MISSED}

    def post_missed_deletes(self, generation: str) -> None:
        self._post({_MISSED: GenerationRecord(FORMAT, self._view, generation, ts_ms=now_ms())})

    def hold_ms(self, generation: str) -> int:
        """When a worker last asked for the live generation to stand still, so that this one can take over."""
        note = self._get(generation, _HOLD)
        return note.ts_ms if note else 0

    def post_hold(self, generation: str) -> None:
        self._post({_HOLD: GenerationRecord(FORMAT, self._view, generation, ts_ms=now_ms())})

    def failed_edit(self, generation: str, definition: str) -> str | None:
        """Why a view of that definition could not be made to succeed this generation."""
        note = self._get(generation, _FAILED)
        return note.problem if note and note.definition == definition and now_ms() - note.ts_ms < _FAILURE_MS else None

    def post_failed_edit(self, generation: str, definition: str, problem: str) -> None:
        self._post({_FAILED: GenerationRecord(FORMAT, self._view, generation, None, now_ms(), definition, problem)})

    def clear_all_but(self, kept: Callable[[], Collection[str]]) -> None:
        notes = {key: note for key in self.latest if (note := self._open(key)).view == self._view}
        generations = kept() if notes else ()
        self._writer.send({key: None for key, note in notes.items() if note.generation not in generations})

    def _get(self, generation: str, subject: str | int) -> GenerationRecord | None:
        key = self._key(generation, subject)
        return self._open(key) if key in self.latest else None

    def _open(self, key: bytes) -> GenerationRecord:
        return open_stored(self.latest[key], GenerationRecord, f"A record in {self.name}")

    def _post(self, notes: Mapping[str | int, GenerationRecord]) -> None:
        records = {self._key(note.generation, subject): msgspec.json.encode(note) for subject, note in notes.items()}
        self._writer.send(records)
        self.latest |= records

    def _key(self, generation: str, subject: str | int) -> bytes:
        return msgspec.json.encode([self._view, generation, subject])
