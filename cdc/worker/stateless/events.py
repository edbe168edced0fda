"""Decides which of a topic's events a stateless view is told of, and in what form.

Every insert, update and delete is told, as far as the view's filter lets it in. A snapshot's read is no change. It is
told only if the user asked for it, or if the row differs from its previous event: a gap has then lost a change.
A document's event is compared likewise, since a document is read whenever it may have changed.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from cdc.errors import TransientError
from cdc.kafka.checkpoint import StatelessStart, TopicCheckpoint
from cdc.kafka.records import Record
from cdc.pipeline import ViewPlan
from cdc.rows import FOUND_BY_REFRESH, NULL, VERSION_LIMIT, decode_row, has_columns, is_former_key
from cdc.schema import NullField, Schema
from cdc.sink import Change, Generation
from cdc.stateless import ChangeEvent
from cdc.worker.feed import Decode, DecodedRecords, EventFeed, InvalidEvent, parse_record
from cdc.worker.shaping import RowShaper, ShapedView
from cdc.worker.stateless.previous_events import PreviousEvents
from cdc.worker.stateless.rows import (
    OUTDATED,
    RowPresenter,
    TopicRow,
    UnshapedRow,
    Unshown,
    has_same_values,
    padded_row,
)
from cdc.worker.stateless_store import event_id_of

_Op = Literal["c", "u", "d", "r"]
_OldRow = TopicRow | Unshown
_FOUND_BY_REFRESH = msgspec.json.encode(FOUND_BY_REFRESH)[1:-1]


class _Envelope(Struct, gc=False):
    """The parts of an event that only a stateless view needs."""

    op: _Op
    source: Raw
    before: Raw = Raw(NULL)
    ts_ms: int = 0


_decode_envelope = msgspec.json.Decoder(_Envelope).decode


class LoggedChange(Change, frozen=True, kw_only=True, gc=False):
    """A change with all that its event says. Its schema is the one that it was written with."""

    record: Record
    op: _Op
    before: bytes | None  # the whole old row, if the source logged it
    ts_ms: int
    source: bytes

    @property
    def is_read(self) -> bool:
        """Whether a refresh found the row, or found that there is none."""
        return self.op == "r" or (self.op == "d" and _FOUND_BY_REFRESH in self.source)


class UnfoldedFeed(EventFeed):
    """A reader's topic as a stateless view takes it: every event, and not just each key's newest."""

    def decoder(self, view: ShapedView, generation: Generation) -> Decode:
        def decode(records: Sequence[Record]) -> DecodedRecords:
            changes, unreadable = [], {}
            self.schemas.id_epoch()  # which notices if the schemas were lost
            for record in (each for each in records if each.value is not None):
                try:
                    changes.append(self.change_of(generation.origin.topic, record))
                except InvalidEvent as why:
                    unreadable[record.key] = why.about(record)
            return DecodedRecords(changes, (), unreadable)

        return decode

    def change_of(self, topic: str, record: Record) -> LoggedChange:
        version, row, schema_id = parse_record(record)
        try:
            event = _decode_envelope(record.value or b"")
        except msgspec.DecodeError as error:
            raise InvalidEvent(error) from None
        key, before, schema = record.key, bytes(event.before), self._schema(topic, schema_id or 0)
        if not (has_columns(key, schema.key) or (row is None and is_former_key(key, schema))):
            raise InvalidEvent(f"its key is not a JSON object of {', '.join(schema.key)}")
        is_whole = before.startswith(b"{") and (before != key or len(schema.key) == len(schema.columns))
        return LoggedChange(
            *(key, version, row, schema, record.partition, record.offset),
            record=record,
            op=event.op,
            before=before if is_whole else None,
            ts_ms=event.ts_ms,
            source=bytes(event.source),
        )

    def newest_schema(self, topic: str) -> Schema:
        if (newest := self.schemas.newest(topic)) is None:
            raise TransientError(f"The schemas of {topic} were lost.", "The reader publishes them again.")
        return newest

    @property
    def _skips_in_doubt(self) -> bool:
        """A skipped change is lost to such a view. But a transform may need the column, which no check can tell."""
        return self.transform_guard.has_transform

    def _schema(self, topic: str, schema_id: int) -> Schema:
        schemas = self.schemas
        return schemas.get(topic, schema_id) or schemas.catch_up().get(topic, schema_id) or self.newest_schema(topic)


@dataclass
class EventSelection:
    """Turns one batch's changes, in their order, into the events to send."""

    plan: ViewPlan
    generation: Generation
    start: StatelessStart
    feed: UnfoldedFeed
    shaper: RowShaper
    presenter: RowPresenter
    previous: PreviousEvents
    needs_before: bool
    is_stream: bool  # whose first results are its snapshot
    is_document: bool
    unresolved: set[bytes]  # the keys with a dead letter. What the destination knows of those is uncertain.
    compacted_before_ms: float  # a record this old may have lost its predecessor
    lacks_old_row: bool = False  # whether a change's old row could not be shown
    has_unfilled_gap: bool = False  # whether the first snapshot, which is not sent, stands for changes that were lost
    repeats: set[int] = field(default_factory=set)  # the versions of the events that tell of no new change

    def events_of(self, change: LoggedChange) -> list[ChangeEvent]:
        """Raises `UnshapedRow`."""
        try:
            return list(self._events_of(change))
        except UnshapedRow as why:
            if why.args == (OUTDATED,) and self._is_history(change):
                return []  # the refresh after the rename is history too
            self.lacks_old_row |= why.args == (OUTDATED,)
            raise
        finally:
            self.previous.advance(change.record)

    def _events_of(self, change: LoggedChange) -> Iterator[ChangeEvent]:
        new = TopicRow(change.row, change.schema) if change.row else None
        if new is None and is_former_key(change.key, change.schema):
            return
        is_retry = change.key in self.unresolved
        if (change.op == "r" or self.is_stream) and self._is_in_first_snapshot(change):
            self.repeats.add(change.version)
            if is_retry or self.start.sends_first_snapshot:
                yield from self._tell(change, change.op, Unshown.UNKNOWN if new is None else Unshown.ABSENT, new)
            else:
                self.has_unfilled_gap |= self._source.unfilled_gap_ms > self.start.created_ms
        elif change.op == "r" and self._is_history(change):
            self.repeats.add(change.version)
            yield from self._tell(change, "r", Unshown.ABSENT, new)
        elif self.is_document or (change.is_read and not self._is_history(change)):
            old = self._previous_row(change)
            if is_repeat := self._is_repeat(change, old, new):
                self.repeats.add(change.version)
            if is_retry or not is_repeat:
                op = "u" if change.op == "c" and isinstance(old, TopicRow) else change.op
                yield from self._tell(change, op, old, new)
        elif change.before or change.op == "c":
            logged = TopicRow(change.before, change.schema) if change.before else None
            yield from self._lost_change(change, logged)
            yield from self._tell(change, change.op, logged or Unshown.ABSENT, new)
        else:
            old = self._previous_row(change) if self.needs_before else Unshown.UNKNOWN
            yield from self._tell(change, change.op, old, new)

    def _is_repeat(self, change: LoggedChange, old: _OldRow, new: TopicRow | None) -> bool:
        """Whether it leaves the row as its previous event did. With that unknown, only a read row is taken to."""
        if old is Unshown.UNKNOWN:
            return change.op == "r"
        if not (isinstance(old, TopicRow) and new):
            return old is Unshown.ABSENT and new is None
        return self._has_same_values(old, new) if change.op == "r" else padded_row(old, new.schema).json == new.json

    def _has_same_values(self, old: TopicRow, new: TopicRow) -> bool:
        """A column that was added as NULL may have been set in a gap, whose refresh no longer lists it as such."""
        if old.version <= self._source.gap_version:
            return has_same_values(old, new, self._former_null_fields)
        return has_same_values(old, new, tuple(each for each in new.schema.null_fields if not each.may_be_refreshed))

    def _lost_change(self, change: LoggedChange, logged: TopicRow | None) -> Iterator[ChangeEvent]:
        """A row that changes just after a gap is not read again, and its `before` is not what the view last knew."""
        if not self.needs_before or self._is_history(change) or not self._is_in_refresh(change):
            return
        known = self._previous_row(change)
        if isinstance(known, TopicRow) and not (logged and self._has_same_values(known, logged)):
            for event in self._tell(change, "r", known, logged):
                yield replace(event, id=f"{event.id}-gap", version=event.version - 1)

    def _tell(self, change: LoggedChange, op: _Op, old: _OldRow, new: TopicRow | None) -> Iterator[ChangeEvent]:
        """A row that leaves the view is told as a delete, and one that enters it as an insert."""
        is_live = not self._is_history(change)
        after = self.presenter.show(change.key, new, is_live) if new else Unshown.ABSENT
        try:
            is_own = isinstance(old, TopicRow) and old.schema is change.schema
            before = self.presenter.show(change.key, old, is_live and is_own) if isinstance(old, TopicRow) else old
        except UnshapedRow:
            before = Unshown.UNKNOWN
            self.lacks_old_row |= is_live
        if before is Unshown.ABSENT and change.key in self.unresolved:
            before = Unshown.UNKNOWN
        old_json = before.json if isinstance(before, TopicRow) else None
        if isinstance(after, TopicRow):
            if op == "r" and old_json == after.json and change.key not in self.unresolved:
                return  # it differs only in what the view leaves out
            op = "c" if op == "u" and before is Unshown.ABSENT else op
            yield self._event(change, op, old_json, after.json, after.schema)
        elif before is not Unshown.ABSENT:
            schema = before.schema if isinstance(before, TopicRow) else self.shaper.schema(change.schema)
            yield self._event(change, "d", old_json or self._shown_key(change), None, schema)

    def _event(
        self, change: LoggedChange, op: _Op, before: bytes | None, after: bytes | None, schema: Schema
    ) -> ChangeEvent:
        key, version = self._renamed_key(change, decode_row(change.key)), change.version
        event_id = event_id_of(self.generation.id, version)
        return ChangeEvent(
            event_id, self.plan.name, op, key, before, after, version, change.ts_ms, change.source, schema
        )

    def _shown_key(self, change: LoggedChange) -> bytes | None:
        """What is known of an old row that was not logged: those of the key's columns that the view shows."""
        shape = self.plan.shape
        if shape.transform:
            return None
        shown = [name for name in change.schema.key if not shape.columns or name in shape.columns]
        return self._renamed_key(change, shown) if shown else None

    def _renamed_key(self, change: LoggedChange, names: Collection[str]) -> bytes:
        rename = self.plan.shape.rename
        if not rename and len(names) == len(change.schema.key):
            return change.key
        return msgspec.json.encode({rename.get(n, n): v for n, v in decode_row(change.key).items() if n in names})

    def _previous_row(self, change: LoggedChange) -> _OldRow:
        if (value := self.previous.value_before(change.record)) is not None:
            try:
                previous = self.feed.change_of(self.plan.source.topic, replace(change.record, value=value))
            except InvalidEvent:
                return Unshown.UNKNOWN
            return TopicRow(previous.row, previous.schema, previous.version) if previous.row else Unshown.ABSENT
        if self._is_history(change):
            return Unshown.ABSENT  # the view starts there, and has been told nothing of the row
        is_lost = change.record.ts_ms < self.compacted_before_ms or self._is_in_first_snapshot(change)
        return Unshown.UNKNOWN if is_lost else Unshown.ABSENT

    def _is_history(self, change: LoggedChange) -> bool:
        return change.offset < self.start.history_ends.get(change.partition, 0)

    def _is_in_first_snapshot(self, change: LoggedChange) -> bool:
        return change.version <= self._source.filled_version

    def _is_in_refresh(self, change: LoggedChange) -> bool:
        """Whether it may be: only the last refresh's end is known."""
        source = self._source
        last = VERSION_LIMIT if source.refresh or source.problem else source.refreshed_version
        return source.filled_version < change.version <= last

    @cached_property
    def _former_null_fields(self) -> tuple[NullField, ...]:
        schemas = self.feed.schemas.all(self.plan.source.topic)
        return tuple({each.path: each for schema in schemas for each in schema.null_fields}.values())

    @cached_property
    def _source(self) -> TopicCheckpoint:
        """It is read after the batch, and so knows of each snapshot that began before one of its events."""
        source = self.feed.checkpoint.catch_up(stable=True).source(self.plan.source.topic)
        if source is None or source.topic.id != self.generation.origin.topic_id:
            raise TransientError(f"The reader's checkpoint has yet to list the topic {self.plan.source.topic}.")
        return source
