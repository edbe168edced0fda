"""The tables that a reader is capturing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec
import structlog
from msgspec import Struct
from msgspec.structs import replace

from cdc import Emitter, Log, Progress
from cdc.rows import NULL, VERSION_LIMIT, Op
from cdc.stored import open_stored
from cdc_postgres.catalog.tables import SourceTable
from cdc_postgres.catalog.types import TypeCatalog
from cdc_postgres.connection import Connection
from cdc_postgres.document_selects import DocumentSelects, selects_of
from cdc_postgres.replication.pgoutput import RelationColumn, Tuple
from cdc_postgres.rows import UNREADABLE_KEY, Chunk, RowEncoder, RowEncoders, UnsendableRow, Values
from cdc_postgres.scope import MaskKeys
from cdc_postgres.selects import TableSelects

# JOINED: What the checkpoint holds for each table, and how that changes when the catalog does.

WHOLE_TABLE = 0


class SnapshotProgress(Struct):
    """Reads each of `parts` in key order. Then sweeps: keys no newer than a version go, unless they have a row."""

    parts: list[int]  # WHOLE_TABLE, or partitions or child tables
    sweep_up_to: int | None
    cursor: list[bytes] | None = None
    rows: int = 0
    total: int = 0
    since: int = 0  # the log's version at the TRUNCATE that called for it. It holds up no earlier barrier.
    again: int | None = None  # the same for a TRUNCATE during its sweep, which needs a sweep of its own

    @classmethod
    def sweep(cls, since: int = 0) -> "SnapshotProgress":
        """Of every key, and with nothing to read first."""
        return cls([], VERSION_LIMIT, since=since)


class FanOut(Struct):
    """Reads again, in key order, the documents that these join values of one of their tables lead to."""

    path: int  # which of the document's paths leads to that table
    values: list[list[bytes]] | None  # None if they grew too many, and every document is read
    since: int  # the log's version when it was queued
    cursor: list[bytes] | None = None  # None until it has begun
    rows: int = 0


class OutboxBacklog(Struct, frozen=True):
    """The rows that an outbox held at first were sent from this snapshot. The stream is past it at the mark."""

    snapshot: str
    mark: str


class PostponedChange(Struct, frozen=True, array_like=True):
    """Waits for a lock on its table to end: it lacks a TOAST value, or follows a change of its row that does."""

    columns: tuple[RelationColumn, ...]  # empty if they are those of the change before
    op: bytes
    key: bytes
    old: Tuple | None
    new: Tuple | None
    stamp: tuple[int, int, int]


class TableState(Struct):
    table: SourceTable
    stale: bool = False  # needs a whole refresh, which starts once the stream has passed a new look at the catalog
    suspended: bool = False  # until that look, its changes are left to the refresh
    clearing: bool = False  # 0.1.0 was deleting every live key. It is only ever read.
    dropped: bool = False  # it is gone, and nothing names it, so its rows are deleted
    problem: str | None = None  # why it can no longer be captured
    strays: list[int] = []  # partitions that the stream showed and the catalog had not
    refresh: SnapshotProgress | None = None
    keys: list[str] = []  # to be read again
    postponed: list[PostponedChange] = []
    fan_outs: list[FanOut] = []
    backlog_due: bool = False
    backlog: OutboxBacklog | None = None
    format: int = 1

    @property
    def streams(self) -> bool:
        return not (self.suspended or self.dropped or self.problem)

    @property
    def has_work(self) -> bool:
        return self.has_work_from(VERSION_LIMIT)

    def has_work_from(self, version: int) -> bool:
        """Leaves out the fan-outs and sweeps that were queued later, of which a busy table may never run out."""
        queued: Sequence[FanOut | SnapshotProgress] = [*self.fan_outs, self.refresh] if self.refresh else self.fan_outs
        has_rows_to_read = self.keys or self.postponed or self.backlog_due
        return bool(self.stale or self.strays or has_rows_to_read or any(job.since <= version for job in queued))

    @classmethod
    def decode(cls, topic: str, data: bytes) -> "TableState":
        state = open_stored(data, cls, f"The checkpoint of {topic}")
        return replace(state, clearing=False, stale=True, suspended=True, postponed=[]) if state.clearing else state

    def encode(self) -> bytes:
        """The checkpoint is in Kafka too, so hidden values stay in memory. After a restart, reads take their place."""
        stored = self
        if self.postponed:  # their keys too, for an instance of 0.1.0, which knows only those
            keys = dict.fromkeys([*self.keys, *(each.key.decode() for each in self.postponed)])
            stored = replace(stored, postponed=[] if self.table.masks else self.postponed, keys=list(keys))
        if self.fan_outs and self.table.joins_by_hidden:
            stored = replace(stored, fan_outs=[replace(each, values=None) for each in self.fan_outs])
        return msgspec.json.encode(stored)


def refresh_after_truncate(running: SnapshotProgress | None, version: int) -> SnapshotProgress:
    """The stream brings the rows that follow a TRUNCATE, and a sweep deletes the keys that did not come back."""
    if running is None:
        return SnapshotProgress.sweep(version)
    running.sweep_up_to = VERSION_LIMIT
    if not running.parts and running.again is None:
        running.again = version  # starting over could keep a table that is reloaded often from ever being swept
    return running


def refresh_after(
    state: TableState, new: SourceTable, strays: list[int], version: int | None
) -> SnapshotProgress | None:
    """The refresh that a table needs once it is described by `new`.

    `strays` are those that the stream had shown before the look. `version` is None if the topic is empty.
    """
    old, running = state.table, state.refresh
    changed = new.changed_parts(old)
    if state.stale or not state.streams or new.reads_differently_from(old) or (changed and new.hashed):
        return SnapshotProgress([WHOLE_TABLE], version)
    known = {*(old.leaves or ()), *strays}
    lost_rows = bool(known - (new.leaves or {}).keys() or changed & (old.leaves or {}).keys())
    if not changed and not lost_rows:
        return running
    refresh = running or SnapshotProgress([], None)
    refresh.since = 0
    remaining = [part for part in refresh.parts if part == WHOLE_TABLE or part in new.parts]
    refresh.parts, refresh.cursor = remaining, refresh.cursor if remaining[:1] == refresh.parts[:1] else None
    # A part that is under way is read again from its start, after it ends.
    waiting = refresh.parts[1:] if refresh.cursor else refresh.parts
    if WHOLE_TABLE not in waiting:
        refresh.parts += sorted(changed - set(waiting))
    # A new partition that has streamed rows may have been truncated since, even before the look that found it.
    if lost_rows or changed & set(state.strays):
        refresh.sweep_up_to = version
    return refresh


# JOINED: The tables that a reader is capturing: their saved state, and the way of a row to their topics.

log = structlog.get_logger()

ChangeOrigin = tuple[int, int, int]  # the LSN, the transaction id, and the commit time in microseconds

# Both are part of one record of the checkpoint.
MAX_QUEUED_KEY_BYTES = MAX_POSTPONED_BYTES = 256 << 10


def emit_delete(emitter: Emitter, key: bytes, stamp: ChangeOrigin, before: bytes | None = None) -> None:
    if key.startswith(UNREADABLE_KEY):
        emitter.clear(key)  # it never was more than a dead letter
    else:
        emitter.emit(b"d", key, before or key, NULL, *stamp)


@dataclass(frozen=True, eq=False)
class RowEmitter:
    """Emits rows of one format."""

    format: RowEncoder
    emitter: Emitter

    def put(self, op: Op, key: bytes, old: Values | None, new: Values | None, stamp: ChangeOrigin) -> None:
        """A delete if there is no `new`."""
        try:
            before = self.format.row(old) if old else None
        except UnsendableRow:
            before = None
        if new is None:
            emit_delete(self.emitter, key, stamp, before)
            return
        try:
            after = self.format.row(new)
        except UnsendableRow as reason:
            self.emitter.reject(key, str(reason))
        else:
            self.emitter.emit(op, key, before or NULL, after, *stamp)

    def put_chunk(self, rows: Chunk, stamp: ChangeOrigin) -> None:
        emit, (lsn, xid, commit_us) = self.emitter.emit, stamp
        for key, row in rows.items():
            if isinstance(row, bytes):
                emit(b"r", key, NULL, row, lsn, xid, commit_us)
            else:
                self.put(b"r", key, None, row, stamp)


class CapturedTable:
    """One table. It is replaced whenever its description changes, and with it all that was derived from that."""

    def __init__(self, state: TableState, tables: "CapturedTables") -> None:
        self.state = state
        self.table = state.table
        self.chunk: Chunk | None = None  # rows that were read, and wait for their mark
        self._tables = tables
        self._narrow_selects: TableSelects | None = None

    @cached_property
    def format(self) -> RowEncoder:
        return self._tables.formats.of(self.table)

    @cached_property
    def outlet(self) -> RowEmitter:
        return self.outlet_for(self.format)

    @cached_property
    def selects(self) -> TableSelects:
        return selects_of(self._tables.connection, self.table, self._tables.formats)

    @property
    def document_selects(self) -> DocumentSelects:
        assert isinstance(self.selects, DocumentSelects)
        return self.selects

    def selects_of(self, columns: tuple[RelationColumn, ...]) -> TableSelects:
        """Reads just these columns, whatever has become of the others."""
        if self._narrow_selects is None or self._narrow_selects.only != columns:
            self._narrow_selects = TableSelects(
                self._tables.connection, self.table, self.format_as_sent(columns), columns
            )
        return self._narrow_selects

    def format_as_sent(self, columns: Sequence[RelationColumn]) -> RowEncoder:
        return self._tables.formats.as_sent(self._tables.connection, self.table, columns, self.table.key)

    def put_read(self, op: Op, key: bytes, values: Values | None, stamp: ChangeOrigin) -> None:
        """Emit what was read just now, and so is newer than any chunk that waits."""
        if self.chunk:
            self.chunk.pop(key, None)
        self.outlet.put(op, key, None, values, stamp)

    def put_chunk(self, rows: Chunk, stamp: ChangeOrigin) -> None:
        if not self.state.dropped:
            self.outlet.put_chunk(rows, stamp)
            return
        emitter = self._tables.log.emitter(self.table.topic, self.source)  # its types may have gone with it
        for key in rows:
            emit_delete(emitter, key, stamp)

    def announce(self) -> None:
        """Declare the schema now, so that views exist before the first row does."""
        if self.state.streams:
            self.outlet = self.outlet_for(self.format)

    def outlet_for(self, row_format: RowEncoder) -> RowEmitter:
        return RowEmitter(row_format, self._tables.log.declare(row_format.schema, self.source))

    @property
    def source(self) -> dict[str, str]:
        return {"db": self._tables.connection.info.dbname, "schema": self.table.schema, "table": self.table.name}

    def mark_stale(self) -> None:
        self.chunk = None
        if not self.state.stale:
            self.state.stale = True
            self.save()

    def follow_storage(self, table: SourceTable) -> bool:
        """True if only its file is new, as after a TRUNCATE. It is then not replaced, so that its sweep goes on."""
        state = self.state
        only_storage = msgspec.structs.replace(self.table, storage=table.storage) == table
        if not (only_storage and state.streams) or state.stale or state.strays:
            return False
        self.table = state.table = table
        self.save()
        return True

    def note_truncate(self) -> None:
        if self.table.children:  # a row that is left may have shared its key with one that went
            self.mark_stale()
            return
        if self.chunk:  # any of its rows that comes back is in the stream
            self.chunk = {key: None for key, row in self.chunk.items() if row is None}
        self.state.refresh = refresh_after_truncate(self.state.refresh, self._tables.log.version)
        self.save()

    def queue_keys(self, keys: list[bytes]) -> None:
        """Have these rows read again: by key, or with the whole table if there are too many to keep."""
        queued = self.state.keys + [key.decode() for key in keys]
        if sum(map(len, queued)) > MAX_QUEUED_KEY_BYTES:
            self.mark_stale()
        else:
            self.state.keys = queued
            self.save()

    def postpone(self, changes: list[PostponedChange]) -> None:
        """Keep these until the table is unlocked. If they are too many to keep, their rows are read by key instead."""
        postponed = list(self.state.postponed)
        last = next((each.columns for each in reversed(postponed) if each.columns), ())
        for change in changes:
            postponed.append(msgspec.structs.replace(change, columns=()) if change.columns == last else change)
            last = change.columns
        if len(msgspec.json.encode(postponed)) > MAX_POSTPONED_BYTES:
            log.warning("A locked table has too many changes waiting. Their rows will be read", table=self.table.label)
            self.state.postponed = []
            self.queue_keys(list(dict.fromkeys(each.key for each in postponed)))
        else:
            self.state.postponed = postponed
        self.save()

    def save(self) -> None:
        state = self.state
        progress = Progress(state.refresh.rows, state.refresh.total) if state.refresh else None
        progress = progress or Progress(sum(each.rows for each in state.fan_outs), 0)
        self._tables.log.save(self.table.topic, state.encode(), progress if state.has_work else None, state.problem)
        if state.has_work:
            self._tables.busy[self.table.topic] = self
        else:
            self._tables.busy.pop(self.table.topic, None)


class CapturedTables:
    def __init__(self, log: Log, connection: Connection, mask_keys: MaskKeys) -> None:
        self.log = log
        self.connection = connection
        self.types = TypeCatalog(connection)
        self.formats = RowEncoders(self.types, mask_keys)
        self.by_topic: dict[str, CapturedTable] = {}
        self.busy: dict[str, CapturedTable] = {}  # those with work to do
        self.revision = 0  # grows whenever a table is replaced
        for topic, data in log.saved().items():
            self._add(TableState.decode(topic, data))

    def __iter__(self) -> Iterator[CapturedTable]:
        return iter(list(self.by_topic.values()))

    def replace(self, state: TableState) -> CapturedTable:
        captured = self._add(state)
        captured.save()
        return captured

    def forget(self, topic: str) -> None:
        del self.by_topic[topic]
        self.busy.pop(topic, None)
        self.log.forget(topic)
        self.revision += 1

    def _add(self, state: TableState) -> CapturedTable:
        topic = state.table.topic
        if former := self.by_topic.get(topic):
            former.chunk = None
        captured = self.by_topic[topic] = CapturedTable(state, self)
        if state.has_work:
            self.busy[topic] = captured
        self.revision += 1
        return captured
