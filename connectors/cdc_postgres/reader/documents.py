"""Keeps nested documents up to date: traces each change to the documents that it touches, and reads those again.

A document is only ever read whole, and what was read later is sent later. So a read that is ahead of the changes does
no harm, and one that is overtaken is followed by another. Most are read before the batch commits. A change that
touches many becomes a fan-out, which is kept in the checkpoint and worked off between batches.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import structlog

from cdc.retry import Backoff, Interval
from cdc.rows import Op
from cdc_postgres.catalog.tables import DocumentPart, SourceTable, columns_digest
from cdc_postgres.document_selects import DocumentSelects, JoinValues
from cdc_postgres.reader.tables import CapturedTable, CapturedTables, FanOut, WalLocation
from cdc_postgres.replication.pgoutput import UNCHANGED_TOAST, RelationColumn, RelationMessage, RowChange
from cdc_postgres.rows import size_of
from cdc_postgres.selects import MAX_KEYS, TableUnreadable

log = structlog.get_logger()

MAX_NOTED = 1000
MAX_AT_ONCE = 2000  # documents that one table's changes may touch in a batch. More become a fan-out.
MAX_BATCH_BYTES = 32 << 20  # so that the batch's Kafka transaction stays short
MAX_VALUES_BYTES = 64 << 10  # of one fan-out, which the checkpoint holds
MAX_RUNNING = 2  # for one embed. Later changes gather in a third, so a hot row costs no more than that.
RETRY_SECONDS = 0.2

_ROOT = -1


@dataclass(frozen=True, eq=False)
class _TableUse:
    """One use of a table in a document. The root is found by its key, and any other by its join columns."""

    captured: CapturedTable  # the document's
    path: int  # _ROOT, or its number among the document's paths
    table: SourceTable
    leads: tuple[str, ...]  # the columns whose values lead to its documents
    needs_old: bool
    watched: frozenset[str]  # the columns whose change can change a document

    def logs_enough(self, sent: Sequence[RelationColumn]) -> bool:
        return not self.needs_old or set(self.leads) <= {column.name for column in sent if column.in_identity}


class _DocumentTracer:
    """Traces the changes of one use of a table, by the columns that pgoutput now sends for it."""

    def __init__(self, use: _TableUse, oid: int, sent: Sequence[RelationColumn]) -> None:
        at = {column.name: index for index, column in enumerate(sent)}
        known = [(a.name, a.type_oid) for a in use.table.attributes if a.name in at or not a.generated]
        child = use.table.children.get(oid)
        same = child.columns == columns_digest(sent) if child else known == [(c.name, c.type_oid) for c in sent]
        self._as_known = same and set(use.leads) <= at.keys()
        self._logs_enough = use.logs_enough(sent)
        self._leads = [at.get(name, 0) for name in use.leads]
        comparable = use.watched <= at.keys() and (not use.table.partitioned or use.table.logs_old_rows)
        self._watched = [at[name] for name in use.watched] if comparable else None

    def values(self, change: RowChange) -> set[tuple[bytes, ...]] | None:
        """The values that lead to the documents of the old row and of the new. None if the change does not say."""
        old, new = change.old, change.new
        if not self._as_known or not (self._logs_enough or change.is_insert):
            return None
        if old and new and change.old_is_whole and self._watched and all(old[at] == new[at] for at in self._watched):
            return set()  # nothing changed that a document shows
        found = [[row[at] for at in self._leads] for row in (old, new) if row]
        if any(UNCHANGED_TOAST in each for each in found):
            return None
        return {tuple(value or b"" for value in each) for each in found if None not in each}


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
        self._tracers: dict[int, tuple[list[RelationColumn], list[_DocumentTracer]]] = {}
        self._uses: dict[int, list[_TableUse]] = {}
        for use in (use for captured in self._tables for use in _uses(captured)):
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
            self._tracers[change.oid] = sent, [_DocumentTracer(use, change.oid, sent) for use in uses]
        for use, tracer in zip(uses, self._tracers[change.oid][1], strict=True):
            if (values := tracer.values(change)) is None:
                use.captured.mark_stale()
            if not values:
                continue
            touched = self.touched.setdefault(use.captured, _TouchedDocuments(wal))
            touched.wal = wal
            self._noted += 1
            if use.path != _ROOT:
                touched.values[use.path] |= values
                continue
            for key in map(_selects(use.captured).key_encoder.key, sorted(values)):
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


def _uses(captured: CapturedTable) -> Iterator[_TableUse]:
    root, document = captured.table, captured.table.document
    if not (document and captured.state.is_live):
        return
    yield _TableUse(captured, _ROOT, root, root.key, True, _watched(document, root, document.columns, document.embeds))
    for number, (path, embed) in enumerate(document.paths()):
        hop, last = path[-1], embed.hops[-1]
        columns, embeds = (embed.columns, embed.embeds) if hop is last else (last.outer, ())
        watched = _watched(embed, hop.table, (*columns, *hop.inner), embeds)
        yield _TableUse(captured, number, hop.table, hop.inner, not hop.referenced, watched)


def _watched(
    part: DocumentPart, table: SourceTable, columns: Sequence[str], embeds: Sequence[DocumentPart]
) -> frozenset[str]:
    named = [*columns, *table.key, *(each.column for each in part.where), *(column for column, _ in part.order)]
    named += [column for embed in embeds for column in embed.hops[0].outer]
    return frozenset(filter(table.attribute, named))


def _selects(captured: CapturedTable) -> DocumentSelects:
    assert isinstance(captured.selects, DocumentSelects)
    return captured.selects


def _find_roots(captured: CapturedTable, touched: _TouchedDocuments, version: int) -> None:
    """Adds the keys that the touched join values lead to, or queues a fan-out where they are too many."""
    if not touched.values:
        return
    conditions = [_selects(captured).reaching(path, values) for path, values in touched.values.items()]
    try:
        found = _selects(captured).keys(conditions, MAX_AT_ONCE)
    except TableUnreadable:
        found = [None] * len(conditions)
    for (path, values), keys in zip(touched.values.items(), found, strict=True):
        if keys is None:
            _queue_fan_out(captured, path, values, version)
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
    among = "true" if job.values is None else _selects(captured).reaching(job.path, job.values)
    documents, cursor = captured.selects.after(job.cursor, None, among)
    for document in documents:
        captured.put_read(b"u", captured.encoder.key(document), document, wal)
    queued.remove(job)
    if cursor is not None:
        job.cursor, job.rows = cursor, job.rows + len(documents)
        queued.append(job)
    captured.save()
