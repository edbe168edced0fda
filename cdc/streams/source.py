"""Reads one input's topic for the gate."""

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing

import msgspec
from confluent_kafka import TopicPartition

from cdc.errors import FatalError, TransientError
from cdc.event import Event, decode_event
from cdc.log import topics
from cdc.log.clients import Kafka
from cdc.log.names import InternalTopics
from cdc.log.records import MAX_RECORDS, Record, read_spans, take
from cdc.log.schemas import Schemas
from cdc.streams.blueprint import Input
from cdc.streams.fast_path import FastPath, Inserts
from cdc.streams.inputs import differences
from cdc.streams.position import InputPlace
from cdc.streams.recall import Recall, SeenRows, Sighting, VersionTimes
from cdc.streams.watermark import NEVER, Watermark
from cdc.worker.changes import is_former_key

_NO_EVENT = (ValueError, msgspec.DecodeError, RecursionError)
_OBJECT, _READ = ord("{"), b'"op":"r"'


class NeedsRebuild(FatalError):
    """The build cannot go on without a wrong result."""


class Arrival(msgspec.Struct, gc=False):
    record: Record
    event: Event | None  # None if the record is not ours
    sighting: Sighting = "new"  # of its row, in an input of events
    earliest_us: int | None = None  # that it may be dated, in an input of versions


def open_event(record: Record) -> Event | None:
    try:
        event = decode_event(record.value or b"")
    except _NO_EVENT:
        return None
    return event if event.op == "d" or memoryview(event.after)[0] == _OBJECT else None


def _ops_that_need_recall(spec: Input) -> str:
    if spec.role == "events":
        return "crud" if spec.from_stream else "ru"
    return "crud" if spec.role == "versions" and spec.clock and spec.clock.kind == "column" else ""


class Source:
    def __init__(self, kafka: Kafka, pipeline: str, spec: Input, place: InputPlace) -> None:
        self.spec = spec
        self.place = place
        self._kafka = kafka
        self._schemas = Schemas(kafka, InternalTopics(pipeline, spec.connector))
        self._fits: dict[int, bool] = {}
        self._pending: deque[Record] = deque()
        self._reached: dict[int, int] = {}
        self._recall: Recall | None = None
        self._fast_path = FastPath.of(spec)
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
            records, self._reached = take(self._consumer, 0)
            self._pending += records

    def work(self) -> bool:
        """Do a little of any scan that must come first. True while there is more."""
        if self._chore and next(self._chore, True):
            self._chore = None
        return self._chore is not None

    def arrivals(self, watermark: Watermark | None = None) -> Iterator[Arrival | Inserts]:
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
                yield self._recalled(record, event, self._recall) if event and self._recall else Arrival(record, event)
        if not self._pending:
            self.place.offsets |= self._reached
            self._reached = {}

    def close(self) -> None:
        for part in (self._chore, self._recall, self._schemas, self._consumer):
            if part is not None:
                part.close()

    def _recalled(self, record: Record, event: Event, recall: Recall) -> Arrival:
        if isinstance(recall, SeenRows):
            return Arrival(record, event, recall.note(record.key, event))
        return Arrival(record, event, earliest_us=recall.note(record.key, event))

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
        changes = differences(self.spec, schema, exactly=newer)
        if changes and newer:
            raise NeedsRebuild(f"In {ours.topic}, {changes[0]} is gone or has another type.")
        return not changes

    def _remember(self, recall: Recall) -> Generator[None, None, None]:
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
