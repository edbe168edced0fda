"""Reads one input's topic for the gate."""

import sqlite3
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, TypedDict

import msgspec
from confluent_kafka import TopicPartition

from cdc.errors import FatalError, TransientError
from cdc.kafka import topics
from cdc.kafka.checkpoint import SchemaTopic
from cdc.kafka.clients import Kafka
from cdc.kafka.records import MAX_RECORDS, Record, poll_records, read_spans
from cdc.rows import Event, EventSource, decode_event, is_former_key
from cdc.topic_names import InternalTopics
from cdc_flink.build import InputPosition, StreamInput
from cdc_flink.inputs import schema_changes
from cdc_flink.sql_tables import TIME_COUNT
from cdc_flink.staging import EARLIEST_MS, RECORD_BYTES, FlinkRowFormat, UnreadableRow, Values, plain_type
from cdc_flink.watermark import NEVER, Watermark

# JOINED: Each key's last value, on disk, so that no size of topic fills the memory.

_PUT = """
    INSERT INTO entries VALUES (?, ?, ?, ?)
    ON CONFLICT (key) DO UPDATE SET value = excluded.value, place = excluded.place, rank = excluded.rank
    WHERE excluded.rank >= rank
"""

Entry = tuple[bytes, bytes | None, int]  # a key, its value, and where that was found


class KeyedSpill:
    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # a temporary file, gone however the process ends
        self._database.execute("PRAGMA journal_mode = OFF")
        self._database.execute("CREATE TABLE entries (key BLOB PRIMARY KEY, value BLOB, place INTEGER, rank INTEGER)")

    def put(self, entries: Iterable[tuple[bytes, bytes | None, int, int]]) -> None:
        """Each has a rank as well. A value gives way only to one of the same rank or a higher."""
        self._database.executemany(_PUT, entries)

    def get(self, key: bytes) -> bytes | None:
        found = self._database.execute("SELECT value FROM entries WHERE key = ?", [key]).fetchone()
        return bytes(found[0]) if found and found[0] is not None else None

    def entries(self, since: int = 0) -> Iterator[Entry]:
        return self._database.execute("SELECT key, value, place FROM entries WHERE place >= ? ORDER BY place", [since])

    def clear(self) -> None:
        self._database.execute("DELETE FROM entries")

    def close(self) -> None:
        self._database.close()


# JOINED: What the gate must remember of each key. It is on disk, and is read again from the topic when first needed.

RECENT_KEYS = 20_000

RowNovelty = Literal["new", "same", "changed"]  # of a row, in the columns that a stream uses


class SeenRows:
    """A refresh sends rows again, and a row can first appear as an update."""

    def __init__(self, spec: StreamInput) -> None:
        self._spill = KeyedSpill()
        self._format = FlinkRowFormat(spec)
        self._recent: dict[bytes, bytes | None] = {}  # written together, which is several times quicker
        self._inserts_are_new = not spec.from_stream  # a stream may write a result twice

    def note(self, key: bytes, event: Event) -> RowNovelty:
        """Takes each event in its order."""
        if len(self._recent) >= RECENT_KEYS:
            self._spill.put((each, digest, 0, 0) for each, digest in sorted(self._recent.items()))
            self._recent.clear()
        before = None
        if event.op != "c" or not self._inserts_are_new:
            before = self._recent[key] if key in self._recent else self._spill.get(key)
        digest = self._recent[key] = None if event.op == "d" else self._format.digest(event.after)
        return "same" if before == digest else "new" if before is None else "changed"

    def close(self) -> None:
        self._spill.close()


class VersionTimes:
    """A delete has only its commit time, and a row may be dated back. Still, the later change must hold."""

    def __init__(self, spec: StreamInput) -> None:
        self._spill = KeyedSpill()
        self._format = FlinkRowFormat(spec)

    def note(self, key: bytes, event: Event) -> int | None:
        """Takes each event in its order, and returns the latest time that its key has had."""
        before, time_us = self._spill.get(key), event.version
        with suppress(UnreadableRow):
            if event.op != "d":
                time_us = self._format.own_time(self._format.values(event.after), time_us)
            self._spill.put([(key, b"%d" % time_us, 0, time_us)])
        return None if before is None else int(before)

    def close(self) -> None:
        self._spill.close()


KeyHistory = SeenRows | VersionTimes


# JOINED: Stages a run of plain inserts that are surely on time, in under half the time that judging each one takes.
# JOINED:
# JOINED: It stops at any other record, and so decides nothing that `judge.py` would not.


class InsertRun(NamedTuple):
    rows: list[Values]
    last: Record
    newest_ms: int
    commit_ms: int


class InsertFastPath:
    @classmethod
    def of(cls, spec: StreamInput) -> "InsertFastPath | None":
        """None unless the rows are staged as they are, with their time as a number."""
        clock, types = spec.clock, {each.name: plain_type(each.type) for each in spec.schema.columns}
        adds_more = spec.calendar or spec.ordered or spec.fine or spec.as_text or spec.from_stream
        if not (spec.role == "events" and spec.exact and clock and clock.kind == "column") or adds_more or clock.sent:
            return None
        return None if None in types.values() else cls(spec, clock.column, clock.delay_ms, types)

    def __init__(self, spec: StreamInput, column: str, delay_ms: int, types: dict[str, Any]) -> None:
        zoned = spec.schema.type_of(column).kind == "timestamptz"
        row = TypedDict("Row", types | {column: datetime})  # type: ignore[misc]
        fields = [("after", row), ("op", Literal["c"]), ("version", int), ("source", EventSource)]
        self._decode = msgspec.json.Decoder(msgspec.defstruct("Insert", fields, gc=False)).decode
        self._time_of: Any = dict.pop if column in spec.gate_only else dict.get
        self._column, self._delay_ms, self._schema = column, delay_ms, spec.schema
        self._epoch = datetime(1970, 1, 1, tzinfo=UTC if zoned else None)

    def take(self, pending: deque[Record], watermark: float, newest_ms: float) -> InsertRun | None:
        """From the first record's partition, whose newest event was at `newest_ms`."""
        decode, time_of, column, epoch, delay_ms = (
            self._decode,
            self._time_of,
            self._column,
            self._epoch,
            self._delay_ms,
        )
        partition, schema_id, key_since = pending[0].partition, self._schema.id, self._schema.key_since
        # The partition is awake, so the watermark cannot pass its mark.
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


# JOINED: Reads one input's topic for the gate.

_NO_EVENT = (ValueError, msgspec.DecodeError, RecursionError)
_OBJECT, _READ = ord("{"), b'"op":"r"'


class NeedsRebuild(FatalError):
    """The build cannot go on without a wrong result."""


class InputRecord(msgspec.Struct, gc=False):
    record: Record
    event: Event | None  # None if the record is not ours
    sighting: RowNovelty = "new"  # of its row, in an input of events
    earliest_us: int | None = None  # that it may be dated, in an input of versions


def open_event(record: Record) -> Event | None:
    try:
        event = decode_event(record.value or b"")
    except _NO_EVENT:
        return None
    return event if event.op == "d" or memoryview(event.after)[0] == _OBJECT else None


def _ops_that_need_recall(spec: StreamInput) -> str:
    if spec.role == "events":
        return "crud" if spec.from_stream else "ru"
    return "crud" if spec.role == "versions" and spec.clock and spec.clock.kind == "column" else ""


class InputReader:
    def __init__(self, kafka: Kafka, pipeline: str, spec: StreamInput, place: InputPosition) -> None:
        self.spec = spec
        self.place = place
        self._kafka = kafka
        self._schemas = SchemaTopic(kafka, InternalTopics(pipeline, spec.connector))
        self._fits: dict[int, bool] = {}
        self._pending: deque[Record] = deque()
        self._reached: dict[int, int] = {}
        self._recall: KeyHistory | None = None
        self._fast_path = InsertFastPath.of(spec)
        self._recall_ops = _ops_that_need_recall(spec)
        self._chore: Generator[None, None, None] | None = None
        if place.snapshot_ends is None:
            self._chore = self._find_snapshot_ends()
        self._consumer = kafka.consumer(overrides={"queued.min.messages": 2 * MAX_RECORDS})  # to fetch while we judge
        self._consumer.assign([TopicPartition(place.topic.name, *each) for each in place.offsets.items()])

    @property
    def pending(self) -> bool:
        return bool(self._pending or self._reached or self._chore)

    @property
    def in_snapshot(self) -> bool:
        return self.place.snapshot_ends is None or bool(self.behind(self.place.snapshot_ends))

    def ends(self) -> dict[int, int]:
        return topics.end_offsets(self._kafka, self.place.topic)

    def behind(self, ends: dict[int, int]) -> list[int]:
        return [partition for partition, end in ends.items() if self.place.offsets[partition] < end]

    def fetch(self) -> None:
        if not self.pending:
            records, self._reached = poll_records(self._consumer, 0)
            self._pending += records

    def work(self) -> bool:
        """Do a little of any scan that must come first. True while there is more."""
        if self._chore and next(self._chore, True):
            self._chore = None
        return self._chore is not None

    def arrivals(self, watermark: Watermark | None = None) -> Iterator[InputRecord | InsertRun]:
        """Of what was fetched. Each counts as done once it is given. Given the watermark, some may come as runs."""
        fast_path = None if self._recall else self._fast_path
        while self._pending and not self._chore:
            if fast_path and watermark:
                newest_ms = self.place.newest_ms.get(self._pending[0].partition, NEVER)
                if run := fast_path.take(self._pending, watermark.value, newest_ms):
                    self.place.offsets[run.last.partition] = run.last.offset + 1
                    yield run
                    continue
            record = self._pending[0]
            event = open_event(record)
            wanted = record.value is not None and (event is None or self._is_usable(record, event))
            if wanted and event and event.op in self._recall_ops and not self._recall:
                recall = SeenRows(self.spec) if self.spec.role == "events" else VersionTimes(self.spec)
                self._recall, self._chore = recall, self._remember(recall)
                return
            self._pending.popleft()
            self.place.offsets[record.partition] = record.offset + 1
            if wanted:
                yield (
                    self._recalled(record, event, self._recall)
                    if event and self._recall
                    else InputRecord(record, event)
                )
        if not self._pending:
            self.place.offsets |= self._reached
            self._reached = {}

    def close(self) -> None:
        for part in (self._chore, self._recall, self._schemas, self._consumer):
            if part is not None:
                part.close()

    def _recalled(self, record: Record, event: Event, recall: KeyHistory) -> InputRecord:
        if isinstance(recall, SeenRows):
            return InputRecord(record, event, recall.note(record.key, event))
        return InputRecord(record, event, earliest_us=recall.note(record.key, event))

    def _is_usable(self, record: Record, event: Event) -> bool:
        """Rows of an older shape are not. The reader sends each of them again when their columns change."""
        if event.version < self.spec.schema.key_since:
            return False
        if event.op == "d" and self.spec.role != "events" and is_former_key(record.key, self.spec.schema):
            return False
        if (fits := self._fits.get(schema_id := event.source.schema_id)) is None:
            fits = self._fits[schema_id] = self._schema_fits(schema_id)
        return fits or event.op == "d"

    def _schema_fits(self, schema_id: int) -> bool:
        ours, schemas = self.spec.schema, self._schemas.catch_up()
        if (schema := schemas.get(ours.topic, schema_id) or schemas.newest(ours.topic)) is None:
            raise TransientError(f"The schemas of {ours.topic} were lost.", "The reader publishes them again.")
        newer = schema.id >= ours.id
        changes = schema_changes(self.spec, schema, exactly=newer)
        if changes and newer:
            raise NeedsRebuild(f"In {ours.topic}, {changes[0]} is gone or has another type.")
        return not changes

    def _remember(self, recall: KeyHistory) -> Generator[None, None, None]:
        for events in self._history(self.place.offsets):
            for record, event in events:
                recall.note(record.key, event)
            yield

    def _find_snapshot_ends(self) -> Generator[None, None, None]:
        """After the last row that was read rather than streamed, unless it had come before."""
        # Where no row can be late, it is enough that no window is final before all that is there has been read.
        ends = self.ends() if self.spec.follows else {}
        timed = self.spec.role == "events" and self.spec.clock and self.spec.clock.kind == "column"
        with closing(SeenRows(self.spec)) as seen:
            last_reads: dict[int, int] = {}
            for records in self._records(self.ends() if timed else {}):  # a quick look, which may find too many
                last_reads |= {each.partition: each.offset + 1 for each in records if _READ in (each.value or b"")}
                yield
            for events in self._history(last_reads):
                new = (record for record, event in events if seen.note(record.key, event) == "new" and event.op == "r")
                ends |= {record.partition: record.offset + 1 for record in new}
                yield
        self.place.snapshot_ends = ends

    def _history(self, ends: dict[int, int]) -> Iterator[list[tuple[Record, Event]]]:
        for records in self._records(ends):
            opened = ((record, open_event(record)) for record in records)
            yield [(record, event) for record, event in opened if event and self._is_usable(record, event)]

    def _records(self, ends: dict[int, int]) -> Iterator[list[Record]]:
        spans = {partition: range(end) for partition, end in ends.items()}
        with closing(read_spans(self._kafka, self.place.topic.name, spans)) as batches:
            yield from (records for records, _ in batches)
