"""Reads tables again beside the stream, a chunk at a time.

A chunk is read between two batches, and a mark is written after it. Each change that the stream brings until
the mark takes its key out of the chunk. What is left is then still current, and is emitted.

A sweep ends it, and is all that a TRUNCATE needs: the keys that the topic holds are looked up, and those with no row
are deleted. So a row that is still there never gets a delete.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice

import structlog

from cdc import KeyScan
from cdc.retry import Backoff, Interval
from cdc_postgres.reader.tables import CapturedTable, CapturedTables, ChangeOrigin, SnapshotProgress
from cdc_postgres.replication import watermarks
from cdc_postgres.replication.watermarks import ControlMessages
from cdc_postgres.rows import Chunk
from cdc_postgres.selects import MAX_KEYS, TableAltered, TableLocked

log = structlog.get_logger()

SCAN_SECONDS = 0.1


class _OpenWriter(Exception):
    """A transaction that wrote to the table before the refresh has yet to end."""


@dataclass(frozen=True)
class _PendingChunk:
    captured: CapturedTable
    token: str
    advance: Callable[[], None]  # moves the table's state past this chunk


@dataclass
class _SnapshotJob:
    """What a refresh needs beyond its saved state. It starts anew when the table is described anew."""

    captured: CapturedTable
    backoff: Backoff = field(default_factory=lambda: Backoff(1))
    complaint: Interval = field(default_factory=lambda: Interval(30))
    not_before: float = 0.0
    writers: list[int] | None = None
    scan: KeyScan | None = None
    swept: Iterator[bytes] | None = None
    suspects: list[bytes] = field(default_factory=list)

    def close(self) -> None:
        if self.scan:
            self.scan.close()
        self.scan = self.swept = None


class IncrementalSnapshots:
    def __init__(self, tables: CapturedTables, messages: ControlMessages) -> None:
        self._tables = tables
        self._messages = messages
        self._jobs: dict[str, _SnapshotJob] = {}
        self._window: _PendingChunk | None = None

    def step(self) -> bool:
        """Between batches: read one chunk, unless one is waiting. True if there is more to do without the stream."""
        if self._window and self._window.captured.chunk is not None:
            return False
        self._window = None
        for topic in [topic for topic, job in self._jobs.items() if self._tables.busy.get(topic) is not job.captured]:
            self._jobs.pop(topic).close()
        # Listed keys go first: a snapshot must not keep them waiting for hours.
        for captured in sorted(self._tables.busy.values(), key=lambda each: not each.state.keys):
            state = captured.state
            due = (state.keys or state.refresh) if state.streams else state.dropped and state.refresh
            if not due or state.stale or captured.table.outbox:
                continue
            if state.postponed:  # what we read would be newer than those changes, and come before them
                continue
            job = self._jobs.get(captured.table.topic) or self._jobs.setdefault(
                captured.table.topic, _SnapshotJob(captured)
            )
            if time.monotonic() < job.not_before:
                continue
            try:
                self._work_on(job)
            except (TableLocked, TableAltered, _OpenWriter) as obstacle:
                job.not_before = time.monotonic() + job.backoff.after_failure()
                if job.complaint.due():
                    log.info("A refresh is waiting", table=captured.table.title, because=str(obstacle))
                continue
            return self._window is None
        return False

    def reach(self, token: str, stamp: ChangeOrigin) -> bool:
        """The stream has come to a mark. True if it was our chunk's."""
        window = self._window
        if window is None or window.token != token or window.captured.chunk is None:
            return False
        captured = window.captured
        captured.put_chunk(window.captured.chunk, stamp)
        captured.chunk = self._window = None
        window.advance()
        captured.save()
        return True

    def close(self) -> None:
        for job in self._jobs.values():
            job.close()

    def _work_on(self, job: _SnapshotJob) -> None:
        state = job.captured.state
        if state.keys and state.streams:
            self._read_listed_keys(job.captured)
        elif state.refresh and state.refresh.parts:
            self._read_range(job, state.refresh)
        elif state.refresh:
            self._sweep(job, state.refresh)

    def _read_listed_keys(self, captured: CapturedTable) -> None:
        queued = [key.encode() for key in captured.state.keys[:MAX_KEYS]]
        rows = captured.selects.by_keys(queued)
        covered = next((count for count, key in enumerate(queued) if key not in rows), len(queued))

        def advance() -> None:
            del captured.state.keys[:covered]

        # Anyone can ask for any key, and what is not of this table's form must not reach its topic.
        self._open(captured, {key: row for key, row in rows.items() if captured.format.is_well_spelt(key)}, advance)

    def _read_range(self, job: _SnapshotJob, refresh: SnapshotProgress) -> None:
        captured = job.captured
        if refresh.cursor is None:
            self._outwait_writers(job)
            refresh.total = refresh.total or captured.selects.estimate([part for part in refresh.parts if part])
        rows, cursor = captured.selects.chunk_after(refresh.cursor, refresh.parts[0])
        count = len(rows)

        def advance() -> None:
            refresh.rows += count
            refresh.cursor = cursor
            if cursor is None:
                del refresh.parts[0]

        self._open(captured, rows, advance)

    def _outwait_writers(self, job: _SnapshotJob) -> None:
        """What a transaction wrote before its table was published is in no stream, and in no SELECT until it ends."""
        connection = self._tables.connection
        if job.writers is None:
            job.writers = watermarks.writers(connection, job.captured.table.oids)
        if writers := watermarks.unfinished(connection, job.writers):
            raise _OpenWriter(f"transaction {writers[0]} wrote to it earlier, and is still open")

    def _sweep(self, job: _SnapshotJob, refresh: SnapshotProgress) -> None:
        captured = job.captured
        if refresh.sweep_up_to is not None:
            if job.swept is None and not self._scan(job, refresh.sweep_up_to):
                return
            job.suspects += islice(job.swept or (), MAX_KEYS - len(job.suspects))
        if not job.suspects:
            job.close()
            captured.state.refresh = None if refresh.again is None else SnapshotProgress.sweep(refresh.again)
            captured.save()
            log.info("Refreshed", table=captured.table.title, rows=refresh.rows)
            return
        rows = dict.fromkeys(job.suspects) if captured.state.dropped else captured.selects.by_keys(job.suspects)
        covered = len(rows)

        def advance() -> None:
            del job.suspects[:covered]

        # With a mark even if none has gone: a row that saves its key must be on disk before we rely on it.
        self._open(captured, {key: None for key, row in rows.items() if row is None}, advance)

    def _scan(self, job: _SnapshotJob, up_to_version: int) -> bool:
        job.scan = job.scan or self._tables.log.live_keys(job.captured.table.topic, up_to_version)
        deadline = time.monotonic() + SCAN_SECONDS
        while not job.scan.advance():
            if time.monotonic() > deadline:
                return False
        job.swept = job.scan.keys()
        return True

    def _open(self, captured: CapturedTable, rows: Chunk, advance: Callable[[], None]) -> None:
        captured.chunk = rows
        self._window = _PendingChunk(captured, self._messages.mark(), advance)
