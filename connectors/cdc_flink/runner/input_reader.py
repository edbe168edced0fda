"""Reads one input's topic for the gate."""

from collections import deque
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, suppress
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, TypedDict

import msgspec
from confluent_kafka import TopicPartition

from cdc import FatalError, Schema, TransientError
from cdc.kafka import topics
from cdc.kafka.checkpoint import SchemaTopic
from cdc.kafka.clients import Kafka
from cdc.kafka.records import MAX_RECORDS, Record, poll_records, read_spans, whole_topic
from cdc.padding import PaddedSchema, padded
from cdc.rows import Event, EventSource, decode_event, is_former_key
from cdc.spill import KeyedSpill
from cdc.topic_names import InternalTopics
from cdc_flink.build import StreamInput
from cdc_flink.context import BuildContext
from cdc_flink.event_time import NEVER, Watermark
from cdc_flink.inputs import schema_changes
from cdc_flink.runner.staging import EARLIEST_MS, RECORD_BYTES, FlinkRowFormat, UnreadableRow, Values, plain_type
from cdc_flink.tables import TIME_COUNT

_NO_EVENT = (ValueError, msgspec.DecodeError, RecursionError)
_OBJECT, _READ = ord("{"), b'"op":"r"'


class NeedsRebuild(FatalError):
    """The build cannot continue without giving a wrong result."""


class InputRecord(msgspec.Struct, gc=False):
    """One record of an input, with what the history of its key says of it."""

    record: Record
    event: Event | None  # None if the record is not ours
    novelty: Literal["new", "same", "changed"] = "new"  # compared with the key's last row, in the used columns
    earliest_us: int | None = None  # the earliest time that it may have, in an input of versions


class InsertRun(NamedTuple):
    """Consecutive inserts of one partition, as rows that are ready for Flink."""

    rows: list[Values]
    last: Record
    newest_ms: int
    commit_ms: int


class InputReader:
    """Consumes one input's topic, and leaves out the rows of shapes that the build cannot use."""

    def __init__(self, build: BuildContext, spec: StreamInput) -> None:
        self.spec = spec
        self.clock_kind = spec.clock.kind if spec.clock else None
        self.delay_ms = spec.clock.delay_ms if spec.clock else 0
        self.position = position = build.position.inputs[spec.name]
        self._kafka = kafka = build.stream.kafka
        self._schemas = SchemaTopic(kafka, InternalTopics(build.stream.names.pipeline, spec.connector))
        self._usable: dict[int, Schema | None] = {}  # by id
        self._pending: deque[Record] = deque()
        self._reached: dict[int, int] = {}
        self._history: _KeyHistory | None = None
        self._fast_path = InsertFastPath.of(spec)
        self._history_ops = _ops_that_need_history(spec)
        self._scan = self._find_snapshot_ends() if position.snapshot_ends is None else None
        self._consumer = kafka.consumer(overrides={"queued.min.messages": 2 * MAX_RECORDS})  # to fetch while we filter
        self._consumer.assign([TopicPartition(position.topic.name, *each) for each in position.offsets.items()])

    @property
    def pending(self) -> bool:
        return bool(self._pending or self._reached or self._scan)

    @property
    def in_snapshot(self) -> bool:
        return self.position.snapshot_ends is None or bool(self.behind(self.position.snapshot_ends))

    def ends(self) -> dict[int, int]:
        return topics.end_offsets(self._kafka, self.position.topic)

    def behind(self, ends: dict[int, int]) -> list[int]:
        return [partition for partition, end in ends.items() if self.position.offsets[partition] < end]

    def fetch(self) -> None:
        if not self.pending:
            records, self._reached = poll_records(self._consumer, 0)
            self._pending += records

    def scan(self) -> bool:
        """Does a little of any scan that must come first. True while there is more."""
        if self._scan and next(self._scan, True):
            self._scan = None
        return self._scan is not None

    def take_fetched(self, watermark: Watermark | None = None) -> Iterator[InputRecord | InsertRun]:
        """Each record counts as read once it is yielded. Given the watermark, inserts may come as runs."""
        fast_path = None if self._history else self._fast_path
        while self._pending and not self._scan:
            if fast_path and watermark:
                newest_ms = self.position.newest_ms.get(self._pending[0].partition, NEVER)
                if run := fast_path.take(self._pending, watermark.value, newest_ms):
                    self.position.offsets[run.last.partition] = run.last.offset + 1
                    yield run
                    continue
            record = self._pending[0]
            event = open_event(record)
            wanted = record.value is not None and (event is None or self._is_usable(record, event))
            if wanted and event and event.op in self._history_ops and not self._history:
                self._history = _KeyHistory(self.spec)
                self._scan = self._load_history(self._history)
                return
            self._pending.popleft()
            self.position.offsets[record.partition] = record.offset + 1
            if wanted:
                yield self._history.note(record, event) if event and self._history else InputRecord(record, event)
        if not self._pending:
            self.position.offsets |= self._reached
            self._reached = {}

    def close(self) -> None:
        for part in (self._scan, self._history, self._schemas, self._consumer):
            if part is not None:
                part.close()

    def _is_usable(self, record: Record, event: Event) -> bool:
        """Pads a row that only lacks a new column. The reader sends other rows again when their columns change."""
        if event.version < self.spec.schema.key_since:
            return False
        if event.op == "d" and self.spec.role != "events" and is_former_key(record.key, self.spec.schema):
            return False
        if (schema_id := event.source.schema_id) not in self._usable:
            self._usable[schema_id] = self._usable_schema(schema_id)
        if type(schema := self._usable[schema_id]) is PaddedSchema and event.op != "d":
            with suppress(*_NO_EVENT):  # the gate then finds it unreadable
                event.after = msgspec.Raw(schema.pad(bytes(event.after)))
        return schema is not None or event.op == "d"

    def _usable_schema(self, schema_id: int) -> Schema | None:
        ours, schemas = self.spec.schema, self._schemas.catch_up()
        if (schema := schemas.get(ours.topic, schema_id) or schemas.newest(ours.topic)) is None:
            raise TransientError(f"The schemas of {ours.topic} were lost.", "The reader publishes them again.")
        newer = schema.id >= ours.id
        changes = schema_changes(self.spec, schema, exactly=newer)
        if changes and newer:
            raise NeedsRebuild(f"In {ours.topic}, {changes[0]} is gone or has another type.")
        return None if changes else padded(schema, ours)

    def _load_history(self, history: "_KeyHistory") -> Generator[None, None, None]:
        for events in self._usable_events(self.position.offsets):
            for record, event in events:
                history.note(record, event)
            yield

    def _find_snapshot_ends(self) -> Generator[None, None, None]:
        """Finds each partition's offset after the last snapshot row whose key was new."""
        # Where no row can be late, it is enough that no window is final before all that is there has been read.
        ends = self.ends() if self.spec.follows else {}
        if self.spec.role == "events" and self.clock_kind == "column":
            last_reads: dict[int, int] = {}
            spans = whole_topic(self._kafka, self.position.topic)
            with closing(read_spans(self._kafka, self.position.topic.name, spans)) as batches:
                for records, _ in batches:  # a quick look, which may find too many
                    last_reads |= {each.partition: each.offset + 1 for each in records if _READ in (each.value or b"")}
                    yield
            with closing(_KeyHistory(self.spec)) as history:
                for events in self._usable_events(last_reads):
                    for record, event in events:
                        if history.note(record, event).novelty == "new" and event.op == "r":
                            ends[record.partition] = record.offset + 1
                    yield
        self.position.snapshot_ends = ends

    def _usable_events(self, ends: dict[int, int]) -> Iterator[list[tuple[Record, Event]]]:
        spans = {partition: range(end) for partition, end in ends.items()}
        with closing(read_events(self._kafka, self.position.topic.name, spans)) as batches:
            for events in batches:
                yield [each for each in events if self._is_usable(*each)]


class InsertFastPath:
    """Takes a run of plain inserts that are surely on time, in under half the time of filtering each one.

    It stops at any other record, and so decides nothing that `LatenessFilter` would not.
    """

    @classmethod
    def of(cls, spec: StreamInput) -> "InsertFastPath | None":
        """Returns None unless the rows are staged as they are, with their time as a number."""
        clock, types = spec.clock, {each.name: plain_type(each.type) for each in spec.schema.columns}
        adds_more = spec.calendar or spec.shows_order or spec.micro_clock or spec.as_text or spec.from_stream
        if adds_more or spec.role != "events" or not (spec.keeps_micros and clock and clock.kind == "column"):
            return None
        return None if clock.sent or None in types.values() else cls(spec, clock.column, clock.delay_ms, types)

    def __init__(self, spec: StreamInput, column: str, delay_ms: int, types: dict[str, Any]) -> None:
        zoned = spec.schema.type_of(column).kind == "timestamptz"
        row = TypedDict("Row", types | {column: datetime})  # type: ignore[misc]
        fields = [("after", row), ("op", Literal["c"]), ("version", int), ("source", EventSource)]
        self._decode = msgspec.json.Decoder(msgspec.defstruct("Insert", fields, gc=False)).decode
        self._time_of: Any = dict.pop if column in spec.gate_only else dict.get
        self._column, self._delay_ms, self._schema = column, delay_ms, spec.schema
        self._epoch = datetime(1970, 1, 1, tzinfo=UTC if zoned else None)

    def take(self, pending: deque[Record], watermark: float, newest_ms: float) -> InsertRun | None:
        """Takes a run from the first record's partition, whose newest event was at `newest_ms`."""
        decode, time_of, column = self._decode, self._time_of, self._column
        epoch, delay_ms = self._epoch, self._delay_ms
        partition, schema_id, key_since = pending[0].partition, self._schema.id, self._schema.key_since
        # The partition is active, so the watermark cannot pass its proposal.
        earliest, rows, size, version = int(max(watermark, newest_ms - delay_ms, EARLIEST_MS)), [], 0, 0
        for record in pending:
            if record.partition != partition or (size := size + len(value := record.value or b"")) > RECORD_BYTES:
                break  # events are larger than their rows, so those fit in one record
            try:
                event: Any = decode(value)
                since = time_of(row := event.after, column) - epoch
            except (ValueError, TypeError, msgspec.DecodeError, RecursionError):
                break
            time_ms = since.days * 86_400_000 + since.seconds * 1000 + since.microseconds // 1000  # quicker than //
            if event.source.schema_id != schema_id or event.version < key_since:
                break
            if not earliest <= time_ms <= event.version // 1000:
                break
            if time_ms > newest_ms:
                newest_ms = time_ms
                if time_ms - delay_ms > earliest:
                    earliest = time_ms - delay_ms
            row[TIME_COUNT], version = time_ms, event.version
            rows.append(row)
        taken = [pending.popleft() for _ in rows]
        return InsertRun(rows, taken[-1], int(newest_ms), version // 1000) if rows else None


class _KeyHistory(KeyedSpill):
    """What the gate must remember of each key. It is read again from the topic when it is first needed."""

    def __init__(self, spec: StreamInput) -> None:
        super().__init__()
        self._format = FlinkRowFormat(spec)
        self._inserts_are_new = not spec.from_stream  # a stream may write a result twice
        self.note = self._note_row if spec.role == "events" else self._note_version  # takes each event in its order

    def _note_row(self, record: Record, event: Event) -> InputRecord:
        """A refresh sends rows again, and a row can first appear as an update."""
        before = None if event.op == "c" and self._inserts_are_new else self.get(record.key)
        self.set(record.key, digest := None if event.op == "d" else self._format.digest(event.after))
        return InputRecord(record, event, "same" if before == digest else "new" if before is None else "changed")

    def _note_version(self, record: Record, event: Event) -> InputRecord:
        """A delete has only its commit time, and a row may be backdated. Still, the later change must win."""
        latest_us, time_us = int(text) if (text := self.get(record.key)) else None, event.version
        with suppress(UnreadableRow):
            if event.op != "d":
                time_us = self._format.own_time(self._format.values(event.after), time_us)
            if latest_us is None or time_us > latest_us:
                self.set(record.key, b"%d" % time_us)
        return InputRecord(record, event, earliest_us=latest_us)


def open_event(record: Record) -> Event | None:
    try:
        event = decode_event(record.value or b"")
    except _NO_EVENT:
        return None
    return event if event.op == "d" or memoryview(event.after)[0] == _OBJECT else None


def read_events(
    kafka: Kafka, topic: str, spans: Mapping[int, range]
) -> Generator[list[tuple[Record, Event]], None, None]:
    """Yields events in batches, without tombstones and without records that are not ours."""
    with closing(read_spans(kafka, topic, spans)) as batches:
        for records, _ in batches:
            yield [(record, event) for record in records if (event := open_event(record))]


def _ops_that_need_history(spec: StreamInput) -> str:
    if spec.role == "events":
        return "crud" if spec.from_stream else "ru"
    return "crud" if spec.role == "versions" and spec.clock and spec.clock.kind == "column" else ""
