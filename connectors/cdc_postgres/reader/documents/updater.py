"""Keeps documents up to date: each change marks those that it touches, and the marked ones are read again.

A document is only ever read whole, and what was read later is sent later. So a read that is ahead of the changes does
no harm, and one that is overtaken is followed by another. A few marks are read before their batch commits. The rest
wait in a queue (jobs.py), where later changes fold into them, and are read between batches.

A read that is ahead also saves work. Each topic keeps a Postgres snapshot that sees every transaction that has marked
it. Whatever is read after that snapshot was taken holds those transactions, so until one comes that the snapshot does
not see, no document is read twice. A transaction of a million rows thus costs one read of each document.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import count
from operator import itemgetter

import structlog

from cdc.retry import Backoff, Interval
from cdc_postgres.reader.digests import ROW_CACHE_BYTES, BoundedCache, RowDigests
from cdc_postgres.reader.documents.jobs import (
    ALL_DOCUMENTS,
    FIRST_SNAPSHOT,
    MARK_BYTES,
    DocumentQueue,
    JobStage,
    Mark,
    MarkKind,
)
from cdc_postgres.reader.documents.reads import DocumentReader
from cdc_postgres.reader.documents.tracing import ChangeTracer, TableUse, Untraced, is_worth_retrying, table_uses
from cdc_postgres.reader.state import WalLocation
from cdc_postgres.reader.tables import CapturedTable, CapturedTables
from cdc_postgres.replication.pgoutput import Begin, RelationColumn, RelationMessage, RowChange
from cdc_postgres.replication.watermarks import TransactionSnapshot
from cdc_postgres.rows import size_of
from cdc_postgres.selects import TableUnreadable

log = structlog.get_logger()

SHARE = 0.1  # of the reader's time, while the slot has a backlog. Otherwise documents get all that they need.
MAX_QUEUED_BYTES = 48 << 20  # of all queues. Past that the slot waits for them.
MAX_REMEMBERED = 50_000  # marks of one topic. One that is forgotten is only traced again.
RETRY_SECONDS = 0.2
DEAD_LETTER_SECONDS = 30  # at most, between two tries of a busy topic's dead letters

_CHANGED_KEYS, _CREATED_KEYS = MarkKind(JobStage.KEYS), MarkKind(JobStage.KEYS, created=True)


class _TopicDocuments:
    """One topic's marks on their way: from the batch's changes into the queue, and from there to its reader."""

    def __init__(self, queue: DocumentQueue, tables: CapturedTables) -> None:
        self.queue = queue
        self.reader = DocumentReader(queue, tables)
        self.snapshot: TransactionSnapshot | None = None  # None until the batch ends, if it missed a transaction
        self.snapshot_number = FIRST_SNAPSHOT
        self.transaction: Begin | None = None  # the last one that marked anything
        self.marked: dict[MarkKind, set[Mark]] = defaultdict(set)  # by the transactions that the snapshot sees
        self.traced: set[object] = set()  # the raw join values behind those, which are quicker to compare
        self.noted: dict[MarkKind, list[Mark]] = defaultdict(list)  # by this batch
        self.turns: dict[MarkKind | None, float] = defaultdict(float)  # when each lane last had one
        self.not_before = 0.0
        self.backoff = Backoff(RETRY_SECONDS)
        self.retries = _DeadLetterRetries(self, tables)

    def enter(self, transaction: Begin) -> None:
        self.transaction = transaction
        if self.snapshot and not self.snapshot.sees(transaction):
            self.forget_snapshot()

    def forget_snapshot(self) -> None:
        self.snapshot = None
        self.forget_marks()

    def forget_marks(self) -> None:
        self.marked.clear()
        self.traced.clear()

    @property
    def is_ready(self) -> bool:
        return bool(self.queue.jobs) and self.queue.captured.state.is_live and time.monotonic() >= self.not_before


class _DeadLetterRetries:
    """Reads a topic's dead-lettered keys again after any change to its tables.

    SQL can fail for one key because of another's row, and the change that corrects that row does not lead to this key.
    """

    def __init__(self, topic: _TopicDocuments, tables: CapturedTables) -> None:
        self.is_needed = True  # a table has changed since the last round began
        self._topic = topic
        self._writer = tables.writer
        self._keys: list[bytes] = []  # left of this round
        self._backoff = Backoff(DEAD_LETTER_SECONDS, first=1)
        self._not_before = 0.0

    def step(self, wal: WalLocation) -> bool:
        """True if it read anything."""
        captured, started = self._topic.queue.captured, time.monotonic()
        if not (self.is_needed or self._keys) or started < self._not_before or not captured.state.is_live:
            return False
        if not self._keys:
            self.is_needed = captured.chunk is not None  # which may hold failures from before the change
            rejected = self._writer.rejected_keys(captured.table.topic)
            self._keys = list(rejected) if rejected and is_worth_retrying(captured) else []
            if not self._keys:
                return False
        with suppress(TableUnreadable):
            del self._keys[: self._topic.reader.retry(self._keys, self._topic.snapshot_number, wal)]
        pause = max((time.monotonic() - started) / SHARE, 0 if self._keys else self._backoff.after_failure())
        self._not_before = started + pause
        return True


class _UseMarker:
    """Turns the changes of one use of a table into marks, by the columns that pgoutput now sends for it."""

    def __init__(
        self, use: TableUse, topic: _TopicDocuments, oid: int, sent: Sequence[RelationColumn], cache: BoundedCache
    ) -> None:
        self._use = use
        self.topic = topic
        self._values = ChangeTracer(use, oid, sent).values
        can_serve = RowDigests.can_serve(use.table, use.watched, sent)
        self._rows = RowDigests(cache, use.watched, sent) if can_serve else None
        self._kind = None if use.holds_key else MarkKind(JobStage.TRACE, use.path)
        leads = [at for at, column in enumerate(sent) if column.name in use.leads]
        self._leads = itemgetter(*leads) if leads else None

    def mark(self, change: RowChange, transaction: Begin) -> int:
        """Returns about how much memory its new marks take."""
        if self._rows and self._rows.is_unchanged(change):
            return 0
        topic, leads, old, new = self.topic, self._leads, change.old, change.new
        raw = leads and (self, change.is_insert, not old, not new, old and leads(old), new and leads(new))
        if transaction is topic.transaction and raw in topic.traced:
            return 0
        kind, marks = self._kind, self._values(change)
        if marks is Untraced.CANNOT_TELL:
            self._use.captured.mark_stale()
            return 0
        if marks is Untraced.ALL_DOCUMENTS:
            kind, marks = ALL_DOCUMENTS, {()}
        elif not marks:
            return 0
        elif kind is None:
            kind = _CREATED_KEYS if change.is_insert else _CHANGED_KEYS
            marks = {(self._use.own_key(values),) for values in marks}
        if transaction is not topic.transaction:
            topic.enter(transaction)
        if raw and len(topic.traced) < MAX_REMEMBERED:
            topic.traced.add(raw)
        if marks <= (marked := topic.marked[kind]):
            return 0
        added = sorted(marks - marked)
        marked.update(added)
        topic.noted[kind] += added
        return sum(map(size_of, added)) + MARK_BYTES * len(added)


class DocumentUpdater:
    """Notes which documents a batch's changes touch, and shares the reader's time between the slot and the queues."""

    def __init__(self, tables: CapturedTables) -> None:
        self.touched: dict[_TopicDocuments, WalLocation] = {}  # by this batch, with the last change that did so
        self._tables = tables
        saved = (number for each in tables for number in tables.writer.saved_jobs(each.table.topic))
        self._numbers = count(max(saved, default=0) + 1)
        self._topics: dict[str, _TopicDocuments] = {}
        self._queued_bytes = self._noted_bytes = 0
        self._next_turn = 0.0  # while the slot has a backlog
        self._log_pace = Interval(30)
        self.index_tables()

    def index_tables(self) -> None:
        """Rebuilds the lookups from the tables as they are now. DDL may have changed rows, so their digests go."""
        self._row_cache = BoundedCache(ROW_CACHE_BYTES)
        self._markers: dict[int, tuple[list[RelationColumn], list[_UseMarker]]] = {}
        self._uses: dict[int, list[TableUse]] = {}
        for name in self._topics.keys() - self._tables.by_topic.keys():
            self._topics.pop(name).reader.close()
        for captured in self._tables:
            if captured.table.document:
                self._follow(captured)
            for use in table_uses(captured):
                for oid in (use.table.oid, *use.table.children):
                    self._uses.setdefault(oid, []).append(use)
        self._save()

    @property
    def full(self) -> bool:
        return self._queued_bytes + self._noted_bytes >= MAX_QUEUED_BYTES

    @property
    def has_work(self) -> bool:
        return self._queued_bytes > 0 and any(topic.is_ready for topic in self._topics.values())

    def next_job_number(self) -> int:
        """A number past those of the jobs that are queued now, and before those of all later ones."""
        return next(self._numbers)

    def has_jobs_before(self, number: int, topic: str | None = None, but: Collection[str] = ()) -> bool:
        queues = (each.queue for name, each in self._topics.items() if topic in (None, name) and name not in but)
        return any(each < number for queue in queues for each in queue.jobs)

    def note(self, change: RowChange, sent: list[RelationColumn], transaction: Begin, wal: WalLocation) -> bool:
        """Notes the documents that a change touches. Returns False if its table is in no document."""
        if change.oid not in self._uses:
            return False
        known = self._markers.get(change.oid)
        if known is None or known[0] is not sent:
            known = self._markers[change.oid] = sent, self._markers_for(change.oid, sent)
        for marker in known[1]:
            marker.topic.retries.is_needed = True
            if size := marker.mark(change, transaction):
                self._noted_bytes += size
                self.touched[marker.topic] = wal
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

    def release(self, has_backlog: bool) -> bool:
        """Ends a batch, once SELECT sees its changes: queues its marks, and reads the first. True if it read any."""
        touched, self.touched, self._noted_bytes = self.touched, {}, 0
        may_read, has_read = self._is_due(has_backlog), False
        for topic, wal in touched.items():
            must_wait = topic.queue.has_short_jobs  # those are for `step`, so that this batch can commit
            self._enqueue(topic)
            if may_read and not must_wait and topic.is_ready and topic.queue.has_short_jobs:
                self._work(topic, None, wal)
                has_read = True
        self._save()
        return has_read

    def step(self, has_backlog: bool, wal: WalLocation) -> bool:
        """Between batches: works on the lane that has waited longest. True if it read anything."""
        if any(topic.retries.step(wal) for topic in self._topics.values()):
            return True
        if not (self.has_work and (self.full or self._is_due(has_backlog))):
            return False
        ready = (topic for topic in self._topics.values() if topic.is_ready)
        lanes = [(topic, job.lane) for topic in ready for job in topic.queue.jobs.values()]
        topic, lane = min(lanes, key=lambda each: each[0].turns[each[1]])
        self._work(topic, lane, wal)
        return True

    def close(self) -> None:
        for topic in self._topics.values():
            topic.reader.close()

    def _follow(self, captured: CapturedTable) -> None:
        if (topic := self._topics.get(captured.table.topic)) is None:
            queue = DocumentQueue(captured, self._tables.writer, self._numbers)
            topic = self._topics[captured.table.topic] = _TopicDocuments(queue, self._tables)
        elif topic.queue.captured is not captured:
            topic.queue.captured = captured
            topic.forget_snapshot()
            topic.transaction = None
            if not captured.state.fan_outs:  # a refresh has taken the queue's place
                topic.queue.clear()
                topic.reader.close()
        if not captured.state.is_live:  # only a refresh makes it live again
            topic.queue.clear()

    def _markers_for(self, oid: int, sent: list[RelationColumn]) -> list[_UseMarker]:
        if (known := self._markers.get(oid)) and known[0] == sent:  # Postgres describes a table again after ANALYZE
            return known[1]
        uses = self._uses[oid]
        return [_UseMarker(use, self._topics[use.captured.table.topic], oid, sent, self._row_cache) for use in uses]

    def _enqueue(self, topic: _TopicDocuments) -> None:
        if topic.snapshot is None:
            topic.snapshot = TransactionSnapshot.take(self._tables.connection)
            topic.snapshot_number += 1
        for kind in sorted(topic.noted, key=lambda each: not each.created):  # so that a new document's op is `c`
            topic.queue.add(kind, topic.noted.pop(kind), topic.snapshot_number)
        if len(topic.traced) + sum(map(len, topic.marked.values())) > MAX_REMEMBERED:
            topic.forget_marks()

    def _is_due(self, has_backlog: bool) -> bool:
        return not has_backlog or time.monotonic() >= self._next_turn

    def _work(self, topic: _TopicDocuments, lane: MarkKind | None, wal: WalLocation) -> None:
        started = time.monotonic()
        try:
            topic.reader.step(lane, topic.snapshot_number, wal)
        except TableUnreadable as obstacle:
            topic.not_before = time.monotonic() + max(topic.backoff.after_failure(), topic.queue.captured.stall_pause)
            if self._log_pace.due():
                log.info("Documents are waiting", table=topic.queue.captured.table.title, because=str(obstacle))
            if self.full and 2 * len(self._topics) * topic.queue.size >= MAX_QUEUED_BYTES:
                topic.queue.collapse()  # the slot must not wait for a migration
        topic.turns[lane] = time.monotonic()
        self._next_turn = started + (time.monotonic() - started) / SHARE

    def _save(self) -> None:
        for name, topic in self._topics.items():
            if topic.queue.captured is self._tables.by_topic.get(name):  # a gap replaces it, and ends the session
                topic.queue.save()
        self._queued_bytes = sum(topic.queue.size for topic in self._topics.values())
