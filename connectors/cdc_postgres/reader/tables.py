"""The tables that a reader is capturing, and how each one's rows reach its topic and its state the checkpoint."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, repeat
from typing import NamedTuple, cast

import msgspec
import structlog
from msgspec.structs import replace

from cdc import Emitter, Log, Progress
from cdc.padding import field_paths, with_null_fields
from cdc.rows import FOUND_BY_REFRESH, NULL, VERSION_LIMIT, Op
from cdc_postgres.catalog.inventory import TableInventory, take_inventory
from cdc_postgres.catalog.migrations import DdlTraces, keeps_columns
from cdc_postgres.catalog.tables import SourceTable
from cdc_postgres.catalog.types import TypeCatalog
from cdc_postgres.connection import PgConnection
from cdc_postgres.documents.nested import selects_of
from cdc_postgres.documents.queries import KeysUnknown
from cdc_postgres.reader.digests import DOCUMENT_CACHE_BYTES, BoundedCache, DocumentDigests
from cdc_postgres.reader.merge import MergingLog
from cdc_postgres.reader.state import PostponedChange, SnapshotProgress, TableState, WalLocation
from cdc_postgres.replication.pgoutput import UNCHANGED_TOAST, RelationColumn, Tuple
from cdc_postgres.replication.watermarks import ControlMessages
from cdc_postgres.rows import UNREADABLE_KEY, Chunk, RowEncoder, RowEncoders, UnsendableRow, Values
from cdc_postgres.scope import Scope
from cdc_postgres.selects import TableSelects

log = structlog.get_logger()

STALL_SHARE = 0.1  # of the reader's time, for a query that keeps failing
_ROWS_AT_ONCE = 300  # of a chunk, so that they stay in the processor's cache on their way to the producer
# Both are part of one record of the checkpoint.
MAX_QUEUED_KEY_BYTES = MAX_POSTPONED_BYTES = 256 << 10


@dataclass(eq=False)
class RowEmitter:
    """Emits rows of one shape as events, and dead-letters those that cannot be encoded."""

    encoder: RowEncoder
    events: Emitter
    unknown_labels: set[tuple[int, str]] = field(default_factory=set)  # which the topic's encoders add to
    on_unknown_labels: Callable[["RowEmitter", int | None], None] = lambda emitter, xid: None
    declared_labels: set[tuple[int, str]] = field(default_factory=set)  # those of them that `events` has a schema for

    def put(self, op: Op, key: bytes, old: Values | None, new: bytes | Values | None, wal: WalLocation) -> None:
        """Emits a delete if there is no `new`, which may be JSON already."""
        before = self.encoder.row_or_none(old) if old else None
        try:
            after = new if new is None or isinstance(new, bytes) else self.encoder.row(new)
        except UnsendableRow as reason:
            self.events.reject(key, str(reason))
            return
        if self.unknown_labels:
            self.on_unknown_labels(self, None if op == b"r" else wal[1])
        if after is None:
            _emit_delete(self.events, key, wal, before)
        else:
            self.events.emit(op, key, before or NULL, after, *wal)


class Stall(NamedTuple):
    """Why a query's keys cannot be listed until some row is corrected, and when that was last tried."""

    problem: str
    tried_at: float
    seconds: float


class CapturedTable:
    """One topic's table. It is replaced whenever its description changes, and so is all that derives from that."""

    def __init__(self, state: TableState, tables: "CapturedTables") -> None:
        self.state = state
        self.table = state.table
        self.source = {"db": tables.connection.info.dbname, "schema": self.table.schema, "table": self.table.name}
        self.chunk: Chunk | None = None  # rows that a snapshot has read, which wait for their watermark
        # Changes made after a rename belong on this topic no longer: a migration may be emptying the old table.
        self.renamed_in_wal = self.renamed_in_catalog = False
        self.digests = DocumentDigests(tables.document_cache)
        self.stall: Stall | None = None
        self._tables = tables
        self._narrow_selects: TableSelects | None = None
        self._traced: Sequence[RelationColumn] | None = None

    @cached_property
    def encoder(self) -> RowEncoder:
        return self._tables.encoders.of(self.table)

    @cached_property
    def emitter(self) -> RowEmitter:
        return self.emitter_for(self.encoder)

    @cached_property
    def selects(self) -> TableSelects:
        return selects_of(self.table, self._tables.encoders)

    def selects_of(self, columns: tuple[RelationColumn, ...]) -> TableSelects:
        """Reads just these columns, whatever has become of the others."""
        if self._narrow_selects is None or self._narrow_selects.only != columns:
            encoder = self.encoder_as_sent(columns)
            self._narrow_selects = TableSelects(self._tables.connection, self.table, encoder, columns)
        return self._narrow_selects

    def encoder_as_sent(self, columns: Sequence[RelationColumn]) -> RowEncoder:
        return self._tables.encoders.as_sent(self.table, columns, self.table.key)

    def emitter_for(self, encoder: RowEncoder, sends_all: bool = False) -> RowEmitter:
        unknown = self._tables.encoders.unknown_labels[self.table.topic]
        return RowEmitter(encoder, self._declare(encoder, sends_all), unknown, self._note_labels)

    def declare_schema(self, sends_all: bool = False) -> None:
        """Declares the schema now, so that views exist before the first row does. `sends_all` as a snapshot begins."""
        if self.state.is_live:
            self.emitter = self.emitter_for(self.encoder, sends_all)

    def _declare(self, encoder: RowEncoder, sends_all: bool = False) -> Emitter:
        """A new column is taken for NULL in the earlier rows. If it is not, a snapshot begins, and says so."""
        writer, schema = self._tables.writer, self._tables.encoders.relabelled(encoder)
        if not (sends_all or self.table.outbox) and (last := writer.schema(schema.topic)):
            had, has = field_paths(last.columns), field_paths(schema.columns)
            if had <= has:
                schema = with_null_fields(schema, last, has - had)
            else:
                schema = replace(schema, null_fields=tuple(each for each in last.null_fields if each.path in has))
        return writer.declare(schema, self.source)

    def keeps_columns(self, member: SourceTable, sent: Sequence[RelationColumn], names: Collection[str]) -> bool:
        return keeps_columns(self._tables.connection, member, sent, names)

    def note_columns(self, sent: Sequence[RelationColumn], new: Sequence[RelationColumn], emitted: bool) -> None:
        """Changes come with `new` columns. The next scan must find those as they were sent, or a snapshot follows."""
        if sent is not self._traced:
            self._traced = sent
            self.state.traces = (self.state.traces or DdlTraces()).with_columns(new, emitted)
            self.save()

    def _note_labels(self, emitter: RowEmitter, xid: int | None) -> None:
        """A row has enum labels that are newer than the last scan. `xid` wrote it, unless it was read just now.

        The catalog does not tell whether a new label has been renamed, so the next scan must find it as it is now.
        """
        types, met = self._tables.encoders.types, set(emitter.unknown_labels)
        emitter.unknown_labels.clear()
        for enum, text in met:
            if self.state.stale and not self.state.requested:
                return
            if text not in types.get(enum).labels:
                types.forget_user_types()
            label = next((each for each in types.get(enum).entries if each.text == text), None)
            traces = self.state.traces or DdlTraces()
            if label is None or (xid and self.table.is_plain and not 0 < (xid - label.xmin) % 2**32 < 2**31):
                self.mark_stale()  # it was renamed since, or the text may have meant another label then
            elif label not in traces.labels:
                self.state.traces = traces.with_label(label)
                self.save()
        if not met <= emitter.declared_labels:  # a view's `where` skips a label that the event's schema lacks
            emitter.declared_labels |= met
            emitter.events = self._declare(emitter.encoder)

    @property
    def stall_pause(self) -> float:
        """After a failure: the seconds to wait, so that a slow query that keeps failing delays other tables little."""
        return self.stall.seconds / STALL_SHARE if self.stall else 0

    @contextmanager
    def listing_keys(self) -> Iterator[None]:
        """Surrounds a read of the next rows. The topic has a problem for as long as those fail with `KeysUnknown`."""
        known, started = self.stall, time.monotonic()
        try:
            yield
            self.stall = None
        except KeysUnknown as failure:
            problem = f"Headrace cannot update {self.table.title}.\n  {failure}"
            self.stall = Stall(problem, started, time.monotonic() - started)
            raise
        finally:
            if (known and known.problem) != (self.stall and self.stall.problem):
                self.save()

    def needs_lookup(self, new: Tuple | None) -> bool:
        """Whether a row must be read by key: for unchanged TOAST values, or to see that no child table has its key."""
        return new is not None and (UNCHANGED_TOAST in new or bool(self.table.children))

    def encoded(self, rows: Mapping[bytes, bytes | Values | None]) -> Chunk:
        """Turns each row into JSON, unless it is gone or can have none. A document's digest is of that form."""
        return {
            key: row if row is None or isinstance(row, bytes) else self.encoder.row_or_none(row) or row
            for key, row in rows.items()
        }

    def put_read(self, op: Op, key: bytes, values: bytes | Values | None, wal: WalLocation) -> None:
        """Emits what was read just now, and so is newer than any chunk that waits."""
        if self.chunk:
            self.chunk.pop(key, None)
        self.emitter.put(op, key, None, values, wal)

    def put_chunk(self, rows: Chunk, wal: WalLocation) -> None:
        if self.table.document:
            rows = self.encoded(rows)
            for key, row in rows.items():
                self.digests.record(key, row)
        if self.state.dropped:
            emitter = self._tables.writer.emitter(self.table.topic, self.source)  # its types may have gone with it
            for key in rows:
                _emit_delete(emitter, key, wal)
            return
        if self.emitter.unknown_labels:
            self._note_labels(self.emitter, None)
        (lsn, xid, commit_us), all_keys, all_rows = wal, iter(rows), iter(rows.values())
        deletes = self._tables.writer.emitter(self.table.topic, self.source | FOUND_BY_REFRESH)
        reads: Iterator[Op] = repeat(b"r")
        while some := list(islice(all_rows, _ROWS_AT_ONCE)):
            keys = list(islice(all_keys, _ROWS_AT_ONCE))
            if set(map(type, some)) == {bytes}:
                events = zip(reads, keys, repeat(NULL), cast(list[bytes], some), repeat(lsn))
                self.emitter.events.emit_many(events, xid, commit_us)
                continue
            for key, row in zip(keys, some, strict=True):
                if isinstance(row, bytes):
                    self.emitter.events.emit(b"r", key, NULL, row, *wal)
                elif row is None:
                    _emit_delete(deletes, key, wal)
                else:
                    self.emitter.put(b"r", key, None, row, wal)

    def mark_stale(self, requested: bool = False) -> None:
        """Asks for a whole snapshot. It is `requested` if a command wants it, and no change is left to it."""
        self.chunk = None
        if not self.state.stale or (self.state.requested and not requested):
            self.state.stale, self.state.requested = True, requested
            self.save()

    def note_truncate(self) -> None:
        """The rows that follow a TRUNCATE come as changes, and a sweep deletes the keys that did not come back."""
        if self.table.children:  # a row that is left may have shared its key with one that went
            self.mark_stale()
            return
        if self.chunk:
            self.chunk = {key: None for key, row in self.chunk.items() if row is None}
        version = self._tables.writer.version
        if running := self.state.refresh:
            running.sweep_up_to, running.requested = VERSION_LIMIT, False
            # Starting over could keep a table that is reloaded often from ever being swept.
            if not running.parts and running.again is None:
                running.again = version
        else:
            self.state.refresh = SnapshotProgress.sweep(version)
        self.save()

    def queue_keys(self, keys: list[bytes], requested: bool = False) -> None:
        """Has these rows read again: by key, or with the whole table if there are too many to keep."""
        queued = self.state.keys + [key.decode() for key in keys]
        if sum(map(len, queued)) > MAX_QUEUED_KEY_BYTES:
            self.mark_stale(requested)
        else:
            self.state.keys = queued
            self.save()

    def postpone(self, changes: list[PostponedChange]) -> None:
        """Keeps changes until the table is unlocked. If they are too many, their rows are read by key instead."""
        postponed = list(self.state.postponed)
        last = next((each.columns for each in reversed(postponed) if each.columns), ())
        for change in changes:
            postponed.append(replace(change, columns=()) if change.columns == last else change)
            last = change.columns
        if len(msgspec.json.encode(postponed)) > MAX_POSTPONED_BYTES:
            log.warning("A locked table has too many changes waiting. Their rows will be read", table=self.table.label)
            self.state.postponed = []
            self.queue_keys(list(dict.fromkeys(each.key for each in postponed)))
        else:
            self.state.postponed = postponed
        self.save()

    def save(self) -> None:
        """Writes its state into the open Kafka transaction."""
        state, topic, progress = self.state, self.table.topic, None
        fanned_out = sum(each.rows for each in state.fan_outs)
        if state.has_work(VERSION_LIMIT - 1):
            progress = Progress(state.refresh.rows, state.refresh.total) if state.refresh else Progress(fanned_out, 0)
        elif state.fan_outs and state.fan_outs[0].queued_ms:
            progress = Progress(fanned_out, 0, state.fan_outs[0].queued_ms)
        if state.has_work():
            self._tables.busy[topic] = self
        else:
            self._tables.busy.pop(topic, None)
        self._tables.writer.save(
            topic, state.encode(), progress, state.problem or (self.stall.problem if self.stall else None)
        )


class CapturedTables:
    """All of a session's tables, with what each part of the reader needs to reach Postgres and Kafka."""

    def __init__(self, scope: Scope, connection: PgConnection, writer: Log) -> None:
        self.scope = scope
        self.connection = connection
        self.merges = MergingLog(writer, scope, lambda member, asked: self.by_topic[member].mark_stale(asked))
        self.writer = cast(Log, self.merges)
        self.control = ControlMessages(connection, scope.slot)
        self.encoders = RowEncoders(TypeCatalog(connection), scope.mask_keys)
        self.document_cache = BoundedCache(DOCUMENT_CACHE_BYTES)
        states = (TableState.decode(*each) for each in self.writer.saved().items())
        self.by_topic = {state.table.topic: CapturedTable(state, self) for state in states}
        self.busy = {topic: each for topic, each in self.by_topic.items() if each.state.has_work()}

    def __iter__(self) -> Iterator[CapturedTable]:
        return iter(list(self.by_topic.values()))

    def take_inventory(self) -> TableInventory:
        return take_inventory(
            self.scope, self.encoders.types, (each.table for each in self), self.writer.unsaved_schemas()
        )

    def replace(self, state: TableState) -> CapturedTable:
        if former := self.by_topic.get(state.table.topic):
            former.chunk = None
        captured = self.by_topic[state.table.topic] = CapturedTable(state, self)
        captured.save()
        return captured

    def suspend(self, captured: CapturedTable) -> None:
        """Leaves a table's changes to a new snapshot."""
        self.replace(replace(captured.state, stale=True, suspended=True, postponed=[]))
        self.writer.note_gap(captured.table.topic)

    def forget(self, topic: str) -> None:
        del self.by_topic[topic]
        self.busy.pop(topic, None)
        self.writer.forget(topic)


def _emit_delete(emitter: Emitter, key: bytes, wal: WalLocation, before: bytes | None = None) -> None:
    if key.startswith(UNREADABLE_KEY):
        emitter.clear(key)  # it never was more than a dead letter
    else:
        emitter.emit(b"d", key, before or key, NULL, *wal)
