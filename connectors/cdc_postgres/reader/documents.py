"""Keeps nested documents up to date."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import structlog

from cdc.retry import Interval
from cdc.rows import Op
from cdc_postgres.catalog.tables import DocumentPart, SourceTable, columns_digest
from cdc_postgres.document_selects import JoinValues
from cdc_postgres.reader.tables import CapturedTable, CapturedTables, ChangeOrigin, FanOut
from cdc_postgres.replication.pgoutput import UNCHANGED_TOAST, RelationColumn, RowChange, filled_from_old
from cdc_postgres.rows import size_of
from cdc_postgres.selects import MAX_KEYS, TableAltered, TableLocked

# JOINED: Reads from a row's change which values lead to the documents that it touches.

ROOT = -1


class Untraceable(Exception):
    """The change does not say which documents it touches."""


@dataclass(frozen=True)
class TableUse:
    """One use of a table in a document. The root is found by its key, and any other by its join columns."""

    path: int  # ROOT, or its number among the document's paths
    table: SourceTable
    leads: tuple[str, ...]  # the columns whose values lead to its documents
    needs_old: bool
    watched: frozenset[str]  # the columns whose change can change a document

    def logs_enough(self, sent: Sequence[RelationColumn]) -> bool:
        return not self.needs_old or set(self.leads) <= {column.name for column in sent if column.in_identity}


def uses(root: SourceTable, document: DocumentPart) -> Iterator[TableUse]:
    yield TableUse(ROOT, root, root.key, True, _watched(document, root, document.columns, document.embeds))
    for number, (path, embed) in enumerate(document.paths()):
        hop, last = path[-1], embed.hops[-1]
        columns, embeds = (embed.columns, embed.embeds) if hop is last else (last.outer, ())
        watched = _watched(embed, hop.table, (*columns, *hop.inner), embeds)
        yield TableUse(number, hop.table, hop.inner, not hop.referenced, watched)


def _watched(
    part: DocumentPart, table: SourceTable, columns: Sequence[str], embeds: Sequence[DocumentPart]
) -> frozenset[str]:
    named = [*columns, *table.key, *(each.column for each in part.where), *(column for column, _ in part.order)]
    named += [column for embed in embeds for column in embed.hops[0].outer]
    return frozenset(filter(table.attribute, named))


class DocumentTracer:
    """Traces the changes of one use of a table, by the columns that the stream now sends for it."""

    def __init__(self, use: TableUse, oid: int, sent: Sequence[RelationColumn]) -> None:
        at = {column.name: index for index, column in enumerate(sent)}
        known = [(a.name, a.type_oid) for a in use.table.attributes if a.name in at or not a.generated]
        child = use.table.children.get(oid)
        same = child.columns == columns_digest(sent) if child else known == [(c.name, c.type_oid) for c in sent]
        self._as_known = same and set(use.leads) <= at.keys()
        self._logs_enough = use.logs_enough(sent)
        self._leads = [at.get(name, 0) for name in use.leads]
        comparable = use.watched <= at.keys() and (use.table.leaves is None or use.table.logs_old_rows)
        self._watched = [at[name] for name in use.watched] if comparable else None

    def values(self, change: RowChange) -> set[tuple[bytes, ...]]:
        """Those of the old row and of the new. None of them, if nothing changed that a document shows."""
        old, new = change.old, change.new
        if not self._as_known or not (self._logs_enough or change.is_insert):
            raise Untraceable
        if old and new and UNCHANGED_TOAST in new:
            new = filled_from_old(old, new)
        if old and new and change.old_is_whole and self._watched and all(old[at] == new[at] for at in self._watched):
            return set()
        found = [[row[at] for at in self._leads] for row in (old, new) if row]
        if any(UNCHANGED_TOAST in each for each in found):
            raise Untraceable
        return {tuple(value or b"" for value in each) for each in found if None not in each}


# JOINED: A change that touches many documents is worked off between batches, a chunk at a time, from the checkpoint.

log = structlog.get_logger()

MAX_VALUES_BYTES = 64 << 10  # of one fan-out, which the checkpoint holds
MAX_RUNNING = 2  # for one embed. Later changes gather in a third, so a hot row costs no more than that.
RETRY_SECONDS = 0.2


def queue(captured: CapturedTable, path: int, values: Iterable[JoinValues], version: int) -> None:
    queued = captured.state.fan_outs
    waiting = next((each for each in queued if each.path == path and each.cursor is None), None)
    if waiting is None:
        queued.append(waiting := FanOut(path, [], version))
    if waiting.values is not None:
        merged = sorted({tuple(each) for each in (*waiting.values, *values)})
        too_many = sum(size_of(each) + 8 for each in merged) > MAX_VALUES_BYTES
        waiting.values = None if too_many else [list(each) for each in merged]
    captured.save()


class FanOuts:
    """They take turns, so a small one never waits for a large one."""

    def __init__(self, tables: CapturedTables) -> None:
        self._tables = tables
        self._next_turn: dict[str, float] = {}
        self._complaint = Interval(30)

    def step(self, stamp: ChangeOrigin) -> bool:
        """Between batches: send one chunk. True if anything was read."""
        due = [each for each in self._tables.busy.values() if each.state.fan_outs and each.state.streams]
        captured = min(due, key=lambda each: self._next_turn.get(each.table.topic, 0), default=None)
        if captured is None or time.monotonic() < self._next_turn.get(captured.table.topic, 0):
            return False
        try:
            _advance(captured, stamp)
        except (TableLocked, TableAltered) as obstacle:
            self._next_turn[captured.table.topic] = time.monotonic() + RETRY_SECONDS
            if self._complaint.due():
                log.info("A fan-out is waiting", table=captured.table.title, because=str(obstacle))
            return False
        self._next_turn[captured.table.topic] = time.monotonic()
        return True


def _advance(captured: CapturedTable, stamp: ChangeOrigin) -> None:
    queued = captured.state.fan_outs
    running = [each.path for each in queued if each.cursor]
    job = next(each for each in queued if each.cursor or running.count(each.path) < MAX_RUNNING)
    among = "true" if job.values is None else captured.document_selects.reaching(job.path, job.values)
    documents, cursor = captured.selects.after(job.cursor, None, among)
    for document in documents:
        captured.put_read(b"u", captured.format.key(document), document, stamp)
    queued.remove(job)
    if cursor is not None:
        job.cursor, job.rows = cursor, job.rows + len(documents)
        queued.append(job)
    captured.save()


# JOINED: Keeps documents up to date: notes which the stream's changes touch, and reads those before the batch commits.
# JOINED:
# JOINED: A document is only ever read whole, and what was read later is sent later. So a read that is already ahead of
# JOINED: stream does no harm, and one that is overtaken is followed by another.

MAX_NOTED = 1000
MAX_AT_ONCE = 2000  # documents that one table's changes may touch in a batch. More become a fan-out.
MAX_BATCH_BYTES = 32 << 20  # so that the batch's Kafka transaction stays short


@dataclass
class _TouchedDocuments:
    stamp: ChangeOrigin
    roots: dict[bytes, Op] = field(default_factory=dict)
    values: dict[int, set[tuple[bytes, ...]]] = field(default_factory=lambda: defaultdict(set))  # by path


class DocumentUpdater:
    def __init__(self, tables: CapturedTables) -> None:
        self._tables = tables
        self._revision = -1
        self._uses: dict[int, list[tuple[CapturedTable, TableUse]]] = {}
        self._tracers: dict[int, tuple[list[RelationColumn], list[DocumentTracer]]] = {}
        self._touched: dict[CapturedTable, _TouchedDocuments] = {}
        self._noted = 0
        self._most_noted = MAX_NOTED

    @property
    def holding(self) -> bool:
        return bool(self._touched)

    @property
    def full(self) -> bool:
        return self._noted >= self._most_noted

    def note(self, change: RowChange, sent: list[RelationColumn], stamp: ChangeOrigin) -> bool:
        """False if the table is in no document."""
        if not (found := self._uses_of(change.oid)):
            return False
        if change.oid not in self._tracers or self._tracers[change.oid][0] is not sent:
            self._tracers[change.oid] = sent, [DocumentTracer(use, change.oid, sent) for _, use in found]
        for (captured, use), tracer in zip(found, self._tracers[change.oid][1], strict=True):
            try:
                values = tracer.values(change)
            except Untraceable:
                captured.mark_stale()
                continue
            if not values:
                continue
            touched = self._touched.setdefault(captured, _TouchedDocuments(stamp))
            touched.stamp = stamp
            self._noted += 1
            if use.path != ROOT:
                touched.values[use.path] |= values
                continue
            for key in map(captured.document_selects.key_format.key, sorted(values)):
                touched.roots.setdefault(key, b"c" if change.is_insert else b"u")
        return True

    def note_truncate(self, oids: list[int]) -> None:
        for oid in oids:
            for captured, _ in self._uses_of(oid):
                captured.mark_stale()

    def note_partition(self, root: int, oid: int, sent: list[RelationColumn]) -> None:
        """One that came and went unseen would leave its rows behind."""
        for captured, use in self._uses_of(root):
            if use.table.leaves is not None and not (oid in use.table.leaves and use.logs_enough(sent)):
                captured.mark_stale()

    def release(self) -> bool:
        """Send the touched documents, or queue those that would hold up the stream. True if any was read."""
        touched, self._touched, size = self._touched, {}, 0
        for captured, each in touched.items():
            self._find_roots(captured, each)
            size += self._send(captured, each)
        if size:  # where documents are large the stream slows down, and no queue grows
            self._most_noted = max(1, min(MAX_NOTED, self._noted * MAX_BATCH_BYTES // (2 * size)))
        self._noted = 0
        return bool(touched)

    def _find_roots(self, captured: CapturedTable, touched: _TouchedDocuments) -> None:
        if not touched.values:
            return
        selects = captured.document_selects
        conditions = [selects.reaching(path, values) for path, values in touched.values.items()]
        try:
            found = selects.keys(conditions, MAX_AT_ONCE)
        except (TableLocked, TableAltered):
            found = [None] * len(conditions)
        for (path, values), keys in zip(touched.values.items(), found, strict=True):
            if keys is None:
                queue(captured, path, values, self._tables.log.version)
            for key in keys or ():
                touched.roots.setdefault(key, b"u")

    def _send(self, captured: CapturedTable, touched: _TouchedDocuments) -> int:
        """Returns the size of what it sent."""
        keys, size = list(touched.roots), 0
        while keys and size < MAX_BATCH_BYTES:
            try:
                documents = captured.selects.by_keys(keys[:MAX_KEYS])
            except (TableLocked, TableAltered):
                break
            for key, document in documents.items():
                captured.put_read(touched.roots[key], key, document, touched.stamp)
                size += size_of(document)
            del keys[: len(documents)]
        if keys:
            captured.queue_keys(keys)
        return size

    def _uses_of(self, oid: int) -> list[tuple[CapturedTable, TableUse]]:
        if self._revision != self._tables.revision:
            self._revision, self._uses, self._tracers = self._tables.revision, {}, {}
            for captured in self._tables:
                if captured.table.document and captured.state.streams:
                    for use in uses(captured.table, captured.table.document):
                        for source in (use.table.oid, *use.table.children):
                            self._uses.setdefault(source, []).append((captured, use))
        return self._uses.get(oid, [])
