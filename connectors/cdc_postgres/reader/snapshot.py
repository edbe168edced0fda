"""Incremental snapshots, by the DBLog algorithm. The manual calls one a refresh.

A chunk of rows is read while the batch holds no change, and a watermark is written after it. Each change that arrives
before the watermark takes its key out of the chunk. What is left is then still current, and is emitted. DBLog's low
watermark is not needed, since every change emitted so far is visible to the SELECT.

A sweep ends a snapshot, and is all that a TRUNCATE needs: the keys that the topic holds are looked up, and those with
no row are deleted. So a row that is still there never gets a delete.

Live changes queue behind a snapshot's rows in the topic. So each but the first goes only as fast as the views follow.
"""

import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import structlog

from cdc import KeyScan
from cdc.retry import Backoff, Interval
from cdc_postgres.reader.state import SnapshotProgress, WalLocation
from cdc_postgres.reader.tables import CapturedTable, CapturedTables
from cdc_postgres.replication.watermarks import open_writers, unfinished
from cdc_postgres.rows import Chunk
from cdc_postgres.scope import is_member
from cdc_postgres.selects import MAX_KEYS, TableUnreadable

log = structlog.get_logger()

SCAN_SECONDS = 0.1


class _PendingChunk(NamedTuple):
    """A table whose `chunk` waits for its watermark."""

    captured: CapturedTable
    watermark: str
    advance: Callable[[], None]  # moves the table's state past this chunk


@dataclass
class _SnapshotJob:
    """What a snapshot needs beyond its saved progress. It is reset when the table's description changes."""

    captured: CapturedTable
    backoff: Backoff = field(default_factory=lambda: Backoff(1))
    log_pace: Interval = field(default_factory=lambda: Interval(30))
    not_before: float = 0.0
    writers: list[int] | None = None
    scan: KeyScan | None = None
    topic_keys: Iterator[bytes] | None = None
    unchecked: list[bytes] = field(default_factory=list)  # the topic's keys that the sweep looks up next

    def close(self) -> None:
        if self.scan:
            self.scan.close()
        self.scan = self.topic_keys = None


class IncrementalSnapshots:
    """Works off the tables' snapshots and queued keys, with one chunk waiting at a time."""

    def __init__(self, tables: CapturedTables) -> None:
        self._tables = tables
        self._jobs: dict[str, _SnapshotJob] = {}
        self._pending: _PendingChunk | None = None
        self._is_first = False  # the last step was part of a first snapshot
        self.awaits_views = False  # the last step left a snapshot waiting for its views

    @property
    def awaits_watermark(self) -> bool:
        return bool(self._pending and self._pending.captured.chunk is not None)

    def step(self, within_batch: bool = False) -> bool:
        """Reads one chunk, unless one is waiting. True if there is more to do at once.

        Call it between batches, or `within_batch` if that holds no change. It then only continues a first snapshot.
        """
        if self.awaits_watermark:
            return False
        self._pending, self.awaits_views = None, False
        for topic in [topic for topic, job in self._jobs.items() if self._tables.busy.get(topic) is not job.captured]:
            self._jobs.pop(topic).close()
        for captured in sorted(self._tables.busy.values(), key=_urgency):
            state = captured.state
            due = (state.keys or state.refresh) if state.is_live else state.dropped and state.refresh
            if not due or state.stale or captured.table.outbox:
                continue
            if state.postponed:  # what we read would be newer than those changes, and come before them
                continue
            job = self._jobs.setdefault(captured.table.topic, _SnapshotJob(captured))
            if time.monotonic() < job.not_before:
                continue
            was_first, self._is_first = self._is_first, _reads_first_rows(captured)
            if within_batch and not (was_first and self._is_first):
                return False
            if not (room := self._room(captured)):
                self.awaits_views = True
                continue
            try:
                self._work_on(job, room)
            except TableUnreadable as obstacle:
                job.not_before = time.monotonic() + max(job.backoff.after_failure(), captured.stall_pause)
                if job.log_pace.due():
                    log.info("A refresh is waiting", table=captured.table.title, because=str(obstacle))
                continue
            return self._pending is None
        return False

    def on_watermark(self, watermark: str, wal: WalLocation) -> bool:
        """Emits the chunk that waits for this watermark. False if none does."""
        pending = self._pending
        if pending is None or pending.watermark != watermark or pending.captured.chunk is None:
            return False
        rows = len(pending.captured.chunk)
        pending.captured.put_chunk(pending.captured.chunk, wal)
        if (refresh := pending.captured.state.refresh) and refresh.paced:
            self._tables.writer.count_refreshed(pending.captured.table.topic, rows)
        pending.captured.chunk = self._pending = None
        pending.advance()
        pending.captured.save()
        return True

    def close(self) -> None:
        for job in self._jobs.values():
            job.close()

    def _room(self, captured: CapturedTable) -> int:
        """Listed keys are never held back, since they stand for live changes."""
        state = captured.state
        is_paced = state.refresh and state.refresh.paced and not (state.keys and state.is_live)
        return self._tables.writer.refresh_room(captured.table.topic) if is_paced else sys.maxsize

    def _work_on(self, job: _SnapshotJob, room: int) -> None:
        state = job.captured.state
        if state.keys and state.is_live:
            self._read_listed_keys(job.captured)
        elif state.refresh and state.refresh.parts:
            self._read_range(job, state.refresh, room)
        elif state.refresh:
            self._sweep(job, state.refresh, room)

    def _read_listed_keys(self, captured: CapturedTable) -> None:
        queued = [key.encode() for key in captured.state.keys[:MAX_KEYS]]
        rows = captured.selects.by_keys(queued)
        covered = next((count for count, key in enumerate(queued) if key not in rows), len(queued))

        def advance() -> None:
            del captured.state.keys[:covered]

        # Anyone can ask for any key, and what is not of this table's form must not reach its topic.
        valid: Chunk = {key: row for key, row in rows.items() if captured.encoder.is_canonical(key)}
        self._await_watermark(captured, valid, advance)

    def _read_range(self, job: _SnapshotJob, progress: SnapshotProgress, room: int) -> None:
        captured = job.captured
        if progress.cursor is None:
            self._outwait_writers(job)
            progress.total = progress.total or captured.selects.estimate([part for part in progress.parts if part])
        with captured.listing_keys():
            rows, cursor = captured.selects.chunk_after(progress.cursor, progress.parts[0], room)
        count = len(rows)

        def advance() -> None:
            progress.rows += count
            progress.cursor = cursor
            if cursor is None:
                del progress.parts[0]

        self._await_watermark(captured, rows, advance)

    def _outwait_writers(self, job: _SnapshotJob) -> None:
        """The slot lacks what a transaction wrote before its table was published, and so does SELECT until it ends."""
        connection = self._tables.connection
        if job.writers is None:
            job.writers = open_writers(connection, job.captured.table.oids)
        if writers := unfinished(connection, job.writers):
            raise TableUnreadable(f"transaction {writers[0]} wrote to it earlier, and is still open")

    def _sweep(self, job: _SnapshotJob, progress: SnapshotProgress, room: int) -> None:
        captured = job.captured
        if progress.sweep_up_to is not None:
            if job.topic_keys is None and not self._scan(job, progress.sweep_up_to):
                return
            job.unchecked += islice(job.topic_keys or (), max(0, min(MAX_KEYS, room) - len(job.unchecked)))
        if not job.unchecked:
            job.close()
            captured.state.refresh = None if progress.again is None else SnapshotProgress.sweep(progress.again)
            captured.save()
            log.info("Refreshed", table=captured.table.title, rows=progress.rows)
            return
        rows = dict.fromkeys(job.unchecked) if captured.state.dropped else captured.selects.by_keys(job.unchecked)
        covered = len(rows)

        def advance() -> None:
            del job.unchecked[:covered]

        # Even with no key to delete, wait for a watermark: it makes the rows that we found durable in Postgres.
        self._await_watermark(captured, {key: None for key, row in rows.items() if row is None}, advance)

    def _scan(self, job: _SnapshotJob, up_to_version: int) -> bool:
        job.scan = job.scan or self._tables.writer.live_keys(job.captured.table.topic, up_to_version)
        deadline = time.monotonic() + SCAN_SECONDS
        while not job.scan.advance():
            if time.monotonic() > deadline:
                return False
        job.topic_keys = job.scan.keys()
        return True

    def _await_watermark(self, captured: CapturedTable, rows: Chunk, advance: Callable[[], None]) -> None:
        captured.chunk = rows
        self._pending = _PendingChunk(captured, self._tables.control.write_watermark(), advance)


def _reads_first_rows(captured: CapturedTable) -> bool:
    """Whether its next step is a plain read by the key's index, which no view paces."""
    refresh = captured.state.refresh
    return bool(refresh and refresh.parts and not (refresh.paced or captured.state.keys or captured.table.document))


def _urgency(captured: CapturedTable) -> tuple[bool, bool]:
    """Listed keys go first: a snapshot must not keep them waiting for hours. Members sweep last, to share one scan."""
    refresh = captured.state.refresh
    return not captured.state.keys, is_member(captured.table.topic) and not (refresh and refresh.parts)
