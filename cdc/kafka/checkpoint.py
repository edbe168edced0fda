"""The checkpoint topics of connectors and of sinks, and a connector's schemas topic.

A connector's checkpoint is one head record, written with every batch, and one record for each of its topics.
A topic with queued work also has one for each job, and a large state one for each of its parts.
"""

import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import Self

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from cdc.connector import Progress
from cdc.kafka import topics
from cdc.kafka.clients import Kafka
from cdc.kafka.records import CompactedTopic, Record, read_spans
from cdc.kafka.topics import Topic
from cdc.rows import VERSION_LIMIT
from cdc.schema import Schema
from cdc.sink import Origin
from cdc.stored import StoredStruct, open_stored
from cdc.topic_names import InternalTopics

HEAD_KEY = b"head"
# A worker caches `SchemaTopic.id_epoch` for this long, so a reader waits as long before it assigns the first id.
ID_EPOCH_SECONDS = 0.25

_TOPIC_PREFIX, _RETIRED_PREFIX, _JOB_PREFIX = b"topic:", b"retired:", b"job:"
_PART_PREFIX = b"part:"
_MAX_BARRIERS = 10_000
_LAST_OFFSETS = 10  # a transaction ends with a head and a marker
_MISSED, _HOLD, _FAILED = "missed-deletes", "hold", "failed-edit"
_START = "start"
_FAILURE_MS = 20_000  # a worker repeats such a record for as long as the failure lasts


class ReaderIdentity(Struct, frozen=True):
    """Which reader wrote a checkpoint, and where it was reading."""

    id: str  # random, and new in each process
    server: str | None
    addresses: list[str]
    heartbeat_ms: int = 0
    stopped: bool = False
    definition: str | None = None  # the digest of its connector's settings


class CheckpointHead(Struct, frozen=True):
    """Where a reader resumes: the last version that it gave out, and its position in the source."""

    version: int
    position: Raw  # the connector's own
    ts_ms: int
    barriers: list[str] = []  # the tokens of the barriers that this batch passed
    reader: ReaderIdentity | None = None  # release 0.1.0 wrote none
    format: int = 1

    @property
    def definition(self) -> str | None:
        return self.reader.definition if self.reader else None

    @property
    def reader_id(self) -> str | None:
        return self.reader.id if self.reader else None


class TopicCheckpoint(Struct, frozen=True):
    """What a reader has saved about one of its topics."""

    name: str  # the table's or document's name
    topic: Topic
    state: Raw = Raw(b"null")  # the connector's own
    schema: Schema | None = None
    refresh: Progress | None = None
    problem: str | None = None
    filled_version: int = 0  # the last of its first snapshot under the present key, or VERSION_LIMIT until that ends
    refreshed_version: int = 0  # the last of the latest refresh that has ended
    filled_ms: int = 0  # when that first snapshot ended
    refresh_began_ms: int = 0
    gap_version: int = 0  # the last before the latest gap, which is where changes were left to a refresh
    unfilled_gap_ms: int = 0  # when there last was such a gap during that first snapshot
    format: int = 1

    @property
    def is_refreshing(self) -> bool:
        """A queue of ordinary changes does not count. On a busy topic it may never be empty."""
        return self.refresh is not None and not self.refresh.queued_ms

    @property
    def is_filling(self) -> bool:
        return self.is_refreshing and self.filled_version == VERSION_LIMIT


class RetiredTopic(Struct, frozen=True):
    """A topic that the reader wrote until the settings no longer named it."""

    topic: Topic
    format: int = 1


def topic_key(topic: str) -> bytes:
    return _TOPIC_PREFIX + topic.encode()


def retired_key(topic: str) -> bytes:
    return _RETIRED_PREFIX + topic.encode()


def job_key(topic: str, number: int) -> bytes:
    return _JOB_PREFIX + f"{topic}:{number}".encode()


def part_key(topic: str, name: str) -> bytes:
    return _PART_PREFIX + f"{topic}:{name}".encode()


def with_parts(state: bytes, parts: Mapping[str, bytes] | None) -> bytes:
    return b'%b,"parts":[%b]}' % (state[:-1], b",".join(parts.values())) if parts else state


def schema_key(schema: Schema) -> bytes:
    return msgspec.json.encode({"topic": schema.topic, "id": schema.id})


def problem_token(token: str) -> str:
    """Goes with a barrier that passed while some topic had a problem, and so may have lacked changes."""
    return f"{token}!"


def now_ms() -> int:
    return time.time_ns() // 1_000_000


class Checkpoint(CompactedTopic):
    """Reads a connector's checkpoint topic. Only the reader's transactions write it.

    Several threads may share one for `catch_up`, `head` and `source`.
    """

    def __init__(self, kafka: Kafka, names: InternalTopics) -> None:
        super().__init__(kafka, names.checkpoint)
        self.barriers: dict[str, str | None] = {}  # the definition of the reader that last passed each
        self.parts: dict[str, dict[str, bytes]] = {}  # by topic and name
        self._lock = threading.RLock()

    def catch_up(self, stable: bool = False) -> Self:
        with self._lock:
            return super().catch_up(stable)

    def clear(self) -> None:
        super().clear()
        self.parts = {}

    def apply(self, record: Record) -> None:
        super().apply(record)
        if record.key.startswith(_PART_PREFIX):
            _, topic, name = record.key.decode().split(":", 2)
            if record.value is None:
                self.parts.get(topic, {}).pop(name, None)
            else:
                self.parts.setdefault(topic, {})[name] = record.value
        if record.key == HEAD_KEY and record.value and b'"barriers":["' in record.value:
            head = msgspec.json.decode(record.value, type=CheckpointHead)
            self.barriers |= dict.fromkeys(head.barriers, head.definition)
            while len(self.barriers) > _MAX_BARRIERS:
                del self.barriers[next(iter(self.barriers))]

    def decode(self, value: bytes, shape: type[StoredStruct]) -> StoredStruct:
        return open_stored(value, shape, f"The checkpoint in {self.name}")

    def head(self) -> CheckpointHead | None:
        with self._lock:
            return self.value_of(HEAD_KEY, CheckpointHead)

    def source(self, topic: str, whole: bool = True) -> TopicCheckpoint | None:
        """Unless `whole`, its state is without its parts."""
        with self._lock:
            record = self.value_of(topic_key(topic), TopicCheckpoint)
            if record and whole and (parts := self.parts.get(topic)):
                return replace(record, state=Raw(with_parts(bytes(record.state), parts)))
        return record

    def sources(self, whole: bool = True) -> dict[str, TopicCheckpoint]:
        names = (key.removeprefix(_TOPIC_PREFIX).decode() for key in self.latest if key.startswith(_TOPIC_PREFIX))
        return {name: record for name in sorted(names) if (record := self.source(name, whole))}

    def jobs(self) -> dict[str, dict[int, bytes]]:
        """By topic and number. Their form is the connector's own."""
        found: dict[str, dict[int, bytes]] = {}
        for key, value in self.latest.items():
            if key.startswith(_JOB_PREFIX):
                _, topic, number = key.decode().split(":")
                found.setdefault(topic, {})[int(number)] = value
        return found

    def retired(self) -> set[Topic]:
        values = (value for key, value in self.latest.items() if key.startswith(_RETIRED_PREFIX))
        return {self.decode(value, RetiredTopic).topic for value in values}


def last_head(kafka: Kafka, names: InternalTopics) -> CheckpointHead | None:
    """Reads only the checkpoint topic's tail. So it is None also if the last few transactions were aborted."""
    topic = topics.find(kafka, names.checkpoint)
    end = topics.end_offsets(kafka, topic, stable=True)[0] if topic else 0
    batches = read_spans(kafka, names.checkpoint, {0: range(max(0, end - _LAST_OFFSETS), end)})
    heads = [record.value for records, _ in batches for record in records if record.key == HEAD_KEY and record.value]
    return Checkpoint(kafka, names).decode(heads[-1], CheckpointHead) if heads else None


class SchemaTopic(CompactedTopic):
    """Every schema that a connector's topics have had. Several threads may share one."""

    def __init__(self, kafka: Kafka, names: InternalTopics) -> None:
        super().__init__(kafka, names.schemas)
        self._by_topic: dict[str, dict[int, Schema]] = {}
        self._lock = threading.Lock()
        self._id_epoch: tuple[float, str | None] = (0, None)  # when the cached value expires, and the value

    def catch_up(self, stable: bool = False) -> Self:
        with self._lock:
            return super().catch_up(stable)

    def read(self) -> Self:
        """Catches up with the stable records, and keeps no consumer."""
        with self._lock:
            super().catch_up(stable=True).disconnect()
        return self

    def apply(self, record: Record) -> None:
        if record.value:
            schema = self.decode(record.value, Schema)
            self._by_topic[schema.topic] = {**self._by_topic.get(schema.topic, {}), schema.id: schema}

    def clear(self) -> None:
        self._by_topic = {}

    def id_epoch(self) -> str | None:
        """Returns this topic's id. When that changes, the topic was lost, and schema ids may have been reused."""
        if (now := time.monotonic()) >= self._id_epoch[0]:
            topic = topics.find(self._kafka, self.name)
            if topic != self._topic:
                self.catch_up()
            self._id_epoch = now + ID_EPOCH_SECONDS, topic.id if topic else None
        return self._id_epoch[1]

    def topics(self) -> set[str]:
        return set(self._by_topic)

    def get(self, topic: str, schema_id: int) -> Schema | None:
        return self._by_topic.get(topic, {}).get(schema_id)

    def all(self, topic: str) -> list[Schema]:
        """Returns a topic's schemas, oldest first."""
        return sorted(self._by_topic.get(topic, {}).values(), key=lambda each: each.id)

    def newest(self, topic: str) -> Schema | None:
        known = self._by_topic.get(topic)
        return known[max(known)] if known else None


class PartitionProgress(Struct, frozen=True):
    """How far a generation has read one partition, and when. `MissedDeleteDetector` uses it."""

    offset: int  # every record before this offset has been applied
    read_to_ms: int = msgspec.field(name="level_ms")  # no unread tombstone was written, or began to expire, earlier
    seen_ms: int  # when a worker last advanced the offset, or found it at the partition's end
    resumed_ms: int  # when a worker last resumed after a pause


class StatelessStart(Struct, frozen=True):
    """Where a stateless view began in its topic."""

    origin: Origin
    created_ms: int
    number: int = 0  # of the generation, which grows whenever events are sent again on purpose
    offsets: dict[int, int] = {}  # the first to send, where that is not 0
    history_ends: dict[int, int] = {}  # if it began at the beginning, the topic's end at that time
    sends_first_snapshot: bool = False
    server_id: str | None = None


class GenerationRecord(Struct, frozen=True, omit_defaults=True):
    """One fact about a generation. The record's key says which."""

    view: str
    generation: str
    progress: PartitionProgress | None = msgspec.field(default=None, name="stamp")
    ts_ms: int = 0
    definition: str = ""
    problem: str = ""
    start: StatelessStart | None = None
    format: int = msgspec.field(default_factory=lambda: 1)  # a plain default would be omitted


class SinkCheckpoint(CompactedTopic):
    """What a view's workers record about its generations, which must outlast their consumer groups' offsets.

    Each subject has a record of its own, so that no worker overwrites what another found. Writes are rare, so it keeps
    no producer.
    """

    def __init__(self, kafka: Kafka, names: InternalTopics, view: str) -> None:
        super().__init__(kafka, names.checkpoint)
        self._view = view

    def progress(self, generation: str, partition: int) -> PartitionProgress | None:
        record = self._read(generation, partition)
        return record.progress if record else None

    def write_progress(self, generation: str, progress: Mapping[int, PartitionProgress]) -> None:
        self._write({number: GenerationRecord(self._view, generation, each) for number, each in progress.items()})

    def missed_deletes(self, generation: str) -> bool:
        return self._read(generation, _MISSED) is not None

    def all_that_missed_deletes(self) -> set[tuple[str, str]]:
        """Returns each view and generation of the whole sink that missed deletes."""
        subjects = (msgspec.json.decode(key) for key in self.latest)
        return {(view, generation) for view, generation, subject in subjects if subject == _MISSED}

    def write_missed_deletes(self, generation: str) -> None:
        self._write({_MISSED: GenerationRecord(self._view, generation, ts_ms=now_ms())})

    def pause_requested_ms(self, generation: str) -> int:
        """When a worker last asked for the live generation to pause, so that this one can take over."""
        record = self._read(generation, _HOLD)
        return record.ts_ms if record else 0

    def request_pause(self, generation: str) -> None:
        self._write({_HOLD: GenerationRecord(self._view, generation, ts_ms=now_ms())})

    def failed_edit(self, generation: str, definition: str) -> str | None:
        """Returns why no replacement for this generation could be built with that definition."""
        last = self._read(generation, _FAILED)
        return last.problem if last and last.definition == definition and now_ms() - last.ts_ms < _FAILURE_MS else None

    def write_failed_edit(self, generation: str, definition: str, problem: str) -> None:
        self._write({_FAILED: GenerationRecord(self._view, generation, None, now_ms(), definition, problem)})

    def start(self, topic: str, view: str | None = None) -> StatelessStart | None:
        """That of its own view, unless another of the sink is named."""
        record = self.value_of(self._key(topic, _START, view), GenerationRecord)
        return record.start if record else None

    def stateless_views(self) -> set[str]:
        """Returns those of the whole sink that have started."""
        subjects = (msgspec.json.decode(key) for key in self.latest)
        return {view for view, _, subject in subjects if subject == _START}

    def write_start(self, start: StatelessStart) -> None:
        """Its record names the topic in place of a generation, and so is replaced by the next start there."""
        self._write({_START: GenerationRecord(self._view, start.origin.topic, start=start)})

    def clear_view(self) -> None:
        self.send(dict.fromkeys(self._own_records()))

    def clear_all_but(self, kept: Callable[[], Collection[str]]) -> None:
        generations = {key: record.generation for key, record in self._own_records().items() if not record.start}
        existing = kept() if generations else ()
        self.send({key: None for key, generation in generations.items() if generation not in existing}, once=True)

    def _own_records(self) -> dict[bytes, GenerationRecord]:
        records = {key: self.decode(value, GenerationRecord) for key, value in self.latest.items()}
        return {key: record for key, record in records.items() if record.view == self._view}

    def _read(self, generation: str, subject: str | int) -> GenerationRecord | None:
        return self.value_of(self._key(generation, subject), GenerationRecord)

    def _write(self, records: Mapping[str | int, GenerationRecord]) -> None:
        values = {self._key(each.generation, subject): msgspec.json.encode(each) for subject, each in records.items()}
        self.send(values, once=True)
        self.latest |= values

    def _key(self, generation: str, subject: str | int, view: str | None = None) -> bytes:
        return msgspec.json.encode([view or self._view, generation, subject])
