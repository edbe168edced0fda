"""Keeps nested documents up to date: traces each change to the documents that it touches, and reads those again.

A document is only ever read whole, and what was read later is sent later. So a read that is ahead of the changes does
no harm, and one that is overtaken is followed by another. Most are read before the batch commits. A change that
touches many becomes a fan-out, which is kept in the checkpoint and worked off between batches.
"""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import structlog

from cdc.retry import Backoff, Interval
from cdc.rows import Op
from cdc_postgres.document_selects import JoinValues
from cdc_postgres.reader.tables import CapturedTable, CapturedTables, FanOut, WalLocation
from cdc_postgres.reader.tracing import ChangeTracer, TableUse, Untraced, find_keys, page_of_keys, table_uses
from cdc_postgres.replication.pgoutput import RelationColumn, RelationMessage, RowChange
from cdc_postgres.rows import Values, size_of
from cdc_postgres.selects import MAX_KEYS, TableUnreadable

log = structlog.get_logger()

MAX_NOTED = 1000
MAX_AT_ONCE = 2000  # documents that one table's changes may touch in a batch. More become a fan-out.
MAX_BATCH_BYTES = 32 << 20  # so that the batch's Kafka transaction stays short
MAX_VALUES_BYTES = 64 << 10  # of one fan-out, which the checkpoint holds
MAX_RUNNING = 2  # for one embed. Later changes gather in a third, so a hot row costs no more than that.
RETRY_SECONDS = 0.2


@dataclass
class _TouchedDocuments:
    """What one batch's changes have touched of one topic's documents."""

    wal: WalLocation
    roots: dict[bytes, Op] = field(default_factory=dict)
    values: dict[int, set[tuple[bytes, ...]]] = field(default_factory=lambda: defaultdict(set))  # by path


class DocumentUpdater:
    """Notes which documents a batch's changes touch, and emits those."""

    def __init__(self, tables: CapturedTables) -> None:
        self.touched: dict[CapturedTable, _TouchedDocuments] = {}
        self._tables = tables
        self._noted = 0
        self._most_noted = MAX_NOTED
        self._next_turn: dict[str, float] = defaultdict(float)  # of each topic's fan-outs
        self._backoff, self._log_pace = Backoff(RETRY_SECONDS), Interval(30)
        self.index_tables()

    def index_tables(self) -> None:
        """Rebuilds the lookups from the tables as they are now."""
        self._tracers: dict[int, tuple[list[RelationColumn], list[ChangeTracer]]] = {}
        self._uses: dict[int, list[TableUse]] = {}
        for use in (use for captured in self._tables for use in table_uses(captured)):
            for oid in (use.table.oid, *use.table.children):
                self._uses.setdefault(oid, []).append(use)

    @property
    def full(self) -> bool:
        return self._noted >= self._most_noted

    def note(self, change: RowChange, sent: list[RelationColumn], wal: WalLocation) -> bool:
        """Notes the documents that a change touches. Returns False if its table is in no document."""
        if not (uses := self._uses.get(change.oid)):
            return False
        if change.oid not in self._tracers or self._tracers[change.oid][0] is not sent:
            self._tracers[change.oid] = sent, [ChangeTracer(use, change.oid, sent) for use in uses]
        for use, tracer in zip(uses, self._tracers[change.oid][1], strict=True):
            if isinstance(values := tracer.values(change), Untraced):
                use.captured.mark_stale()
                continue
            if not values:
                continue
            touched = self.touched.setdefault(use.captured, _TouchedDocuments(wal))
            touched.wal = wal
            self._noted += 1
            if not use.holds_key:
                touched.values[use.path] |= values
                continue
            for key in map(use.own_key, sorted(values)):
                touched.roots.setdefault(key, b"c" if change.is_insert else b"u")
        return True

    def note_truncate(self, oids: list[int]) -> None:
        for use in (use for oid in oids for use in self._uses.get(oid, ())):
            use.captured.mark_stale()

    def note_partition(self, root: int, partition: RelationMessage) -> None:
        """A partition that came and went between two scans of the catalog would leave its rows behind."""
        for use in self._uses.get(root, ()):
            leaves = use.table.leaves
            if leaves is not None and not (partition.oid in leaves and use.logs_enough(partition.columns)):
                use.captured.mark_stale()

    def release(self) -> bool:
        """Emits the touched documents, or queues those that would hold up the batch. True if any was read."""
        touched, self.touched, size = self.touched, {}, 0
        for captured, each in touched.items():
            _find_roots(captured, each, self._tables.writer.version)
            size += _emit_documents(captured, each)
        if size:  # where documents are large the reader slows down, and no queue grows
            self._most_noted = max(1, min(MAX_NOTED, self._noted * MAX_BATCH_BYTES // (2 * size)))
        self._noted = 0
        return bool(touched)

    def step(self, wal: WalLocation) -> bool:
        """Between batches: emits one chunk of a fan-out. They take turns, so none waits for a large one."""
        due = [each for each in self._tables.busy.values() if each.state.fan_outs and each.state.is_live]
        captured = min(due, key=lambda each: self._next_turn[each.table.topic], default=None)
        if captured is None or time.monotonic() < self._next_turn[captured.table.topic]:
            return False
        try:
            _advance_fan_out(captured, wal)
        except TableUnreadable as obstacle:
            self._next_turn[captured.table.topic] = time.monotonic() + self._backoff.after_failure()
            if self._log_pace.due():
                log.info("A fan-out is waiting", table=captured.table.title, because=str(obstacle))
            return False
        self._next_turn[captured.table.topic] = time.monotonic()
        return True


def _find_roots(captured: CapturedTable, touched: _TouchedDocuments, version: int) -> None:
    """Adds the keys that the touched join values lead to, or queues a fan-out where they are too many."""
    if not touched.values:
        return
    try:
        found = find_keys(captured, touched.values, MAX_AT_ONCE)
    except TableUnreadable:
        found = dict.fromkeys(touched.values)
    for path, keys in found.items():
        if keys is None:
            _queue_fan_out(captured, path, touched.values[path], version)
        for key in keys or ():
            touched.roots.setdefault(key, b"u")


def _emit_documents(captured: CapturedTable, touched: _TouchedDocuments) -> int:
    """Returns the size of what it emitted."""
    keys, size = list(touched.roots), 0
    while keys and size < MAX_BATCH_BYTES:
        try:
            documents = captured.selects.by_keys(keys[:MAX_KEYS])
        except TableUnreadable:
            break
        for key, document in documents.items():
            captured.put_read(touched.roots[key], key, document, touched.wal)
            size += size_of(document)
        del keys[: len(documents)]
    if keys:
        captured.queue_keys(keys)
    return size


def _queue_fan_out(captured: CapturedTable, path: int, values: Iterable[JoinValues], version: int) -> None:
    queued = captured.state.fan_outs
    waiting = next((each for each in queued if each.path == path and each.cursor is None), None)
    if waiting is None:
        queued.append(waiting := FanOut(path, [], version))
    if waiting.values is not None:
        merged = sorted({tuple(each) for each in (*waiting.values, *values)})
        too_many = sum(size_of(each) + 8 for each in merged) > MAX_VALUES_BYTES
        waiting.values = None if too_many else [list(each) for each in merged]
    captured.save()


def _advance_fan_out(captured: CapturedTable, wal: WalLocation) -> None:
    queued = captured.state.fan_outs
    running = [each.path for each in queued if each.cursor]
    job = next(each for each in queued if each.cursor or running.count(each.path) < MAX_RUNNING)
    documents: dict[bytes, Values | None] = {}
    if job.values is None:
        rows, cursor = captured.selects.after(job.cursor, None)
        documents = {captured.encoder.key(row): row for row in rows}
    else:
        keys, cursor = page_of_keys(captured, job.path, job.values, job.cursor, MAX_KEYS)
        while unread := [key for key in keys if key not in documents]:
            documents |= captured.selects.by_keys(unread)
    for key, document in documents.items():
        captured.put_read(b"u", key, document, wal)
    queued.remove(job)
    if cursor is not None:
        job.cursor, job.rows = cursor, job.rows + len(documents)
        queued.append(job)
    captured.save()
