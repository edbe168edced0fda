"""Works off one topic's queue in short steps: finds each job's keys, reads their documents, and emits what differs."""

import time
from collections.abc import Iterator, Mapping
from itertools import islice

from cdc import KeyScan
from cdc.rows import VERSION_LIMIT, Op
from cdc_postgres.reader.documents.jobs import MAX_JOB_BYTES, DocumentQueue, JobStage, MarkKind, ReadJob
from cdc_postgres.reader.documents.tracing import find_keys, page_of_keys
from cdc_postgres.reader.state import WalLocation
from cdc_postgres.reader.tables import CapturedTables
from cdc_postgres.replication.watermarks import is_being_verified
from cdc_postgres.rows import Values, size_of
from cdc_postgres.selects import MAX_KEYS, TableAltered, TableUnreadable

MAX_AT_ONCE = 2000  # keys that one query finds. A job that leads to more is a fan-out.
STEP_SECONDS = 0.1  # for which other changes wait
FEWEST_KEYS = 25


class StepSize:
    """Fits the number of documents that are read together to the time of a step."""

    def __init__(self) -> None:
        self.keys = FEWEST_KEYS
        self._least_seconds = 0.0

    def observe(self, keys: int, seconds: float) -> None:
        if keys <= FEWEST_KEYS:
            self._least_seconds = seconds
        # Where even the smallest read is slow, as with a distant server or no index, small steps only cost more.
        target = max(STEP_SECONDS, 2 * self._least_seconds)
        if keys >= self.keys or seconds > target:
            self.keys = max(FEWEST_KEYS, min(MAX_KEYS, int(keys * target / seconds)))


class DocumentReader:
    """Carries out the jobs of one queue."""

    def __init__(self, queue: DocumentQueue, tables: CapturedTables) -> None:
        self._queue = queue
        self._tables = tables
        self._step_size = StepSize()
        self._scan: KeyScan | None = None
        self._topic_keys: Iterator[bytes] | None = None
        self._sweeping: ReadJob | None = None

    def step(self, lane: MarkKind | None, snapshot: int, wal: WalLocation) -> None:
        """`snapshot` is the number of one that was taken earlier. After `TableUnreadable`, nothing is lost."""
        queue, captured = self._queue, self._queue.captured
        jobs = queue.lane(lane)
        if jobs[0].stage is JobStage.ALL:
            self._read_range(jobs[0], snapshot, wal)
            return
        deadline, limit = time.monotonic() + STEP_SECONDS, self._step_size.keys
        wanted: dict[bytes, Op] = {}
        begun = []
        for job in jobs:
            queue.begin(job)
            begun.append(job)
            if not job.keys:
                self._find_keys(job)
            job.keys = [key for key in job.keys if not captured.digests.was_read_at(key, job.snapshot)]
            for key in job.keys[: limit - len(wanted)]:
                wanted.setdefault(key, b"c" if job.created else b"u")
            if len(wanted) >= limit or time.monotonic() > deadline:
                break
        documents = self._read_keys(wanted, snapshot, wal) if wanted else {}
        for job in begun:
            job.keys = [key for key in job.keys if key not in documents]
            if job.stage is JobStage.KEYS and not job.keys:
                queue.remove(job)

    def retry(self, keys: list[bytes], snapshot: int, wal: WalLocation) -> int:
        """Reads the first of some dead-lettered keys, and emits those that no longer fail. Returns how many it read."""
        captured = self._queue.captured
        documents = captured.selects.by_keys(keys)
        for key, document in captured.encoded(documents).items():
            is_mended = document is None or isinstance(document, bytes)
            if is_mended and not captured.digests.record(key, document, snapshot):
                captured.put_read(b"u", key, document, wal)
        return len(documents)

    def close(self) -> None:
        if self._scan:
            self._scan.close()
        self._scan = self._topic_keys = self._sweeping = None

    def _find_keys(self, job: ReadJob) -> None:
        captured = self._queue.captured
        if job.stage is JobStage.TRACE:
            try:
                keys = find_keys(captured, {job.path: job.values}, MAX_AT_ONCE)[job.path]
            except TableAltered:  # if these values are the cause, the other short jobs must not wait for them
                self._queue.make_fan_out(job)
                raise
            if keys is None or size_of(keys) > MAX_JOB_BYTES:
                self._queue.make_fan_out(job)
            else:
                job.stage, job.values, job.keys = JobStage.KEYS, [], keys
        elif job.stage is JobStage.FAN_OUT:
            keys, cursor = page_of_keys(captured, job.path, job.values, job.cursor, MAX_AT_ONCE)
            while len(keys) > 1 and size_of(keys) > MAX_JOB_BYTES:
                keys, cursor = page_of_keys(captured, job.path, job.values, job.cursor, len(keys) // 2)
            job.keys, job.cursor = keys, cursor
            if cursor is None:
                job.stage, job.values = JobStage.KEYS, []
        elif job.stage is JobStage.SWEEP:
            self._find_topic_keys(job)

    def _find_topic_keys(self, job: ReadJob) -> None:
        captured = self._queue.captured
        if self._sweeping is not job or self._scan is None:
            self.close()
            self._scan, self._sweeping = self._tables.writer.live_keys(captured.table.topic, VERSION_LIMIT), job
            job.keys = list(captured.chunk or ())  # a refresh has read those, and the topic has yet to get them
            return
        if self._topic_keys is None:
            deadline = time.monotonic() + STEP_SECONDS
            while not self._scan.advance():
                if time.monotonic() > deadline:
                    return
            self._topic_keys = self._scan.keys()
        job.keys = list(islice(self._topic_keys, MAX_AT_ONCE))
        if not job.keys:
            job.stage = JobStage.KEYS
            self.close()

    def _read_keys(self, ops: Mapping[bytes, Op], snapshot: int, wal: WalLocation) -> Mapping[bytes, Values | None]:
        started = time.monotonic()
        try:
            documents = self._queue.captured.selects.by_keys(list(ops))
        except TableUnreadable:
            self._step_size = StepSize()  # it may have timed out
            raise
        self._emit(documents, ops, snapshot, wal)
        self._step_size.observe(len(documents), time.monotonic() - started)
        return documents

    def _read_range(self, job: ReadJob, snapshot: int, wal: WalLocation) -> None:
        captured = self._queue.captured
        with captured.listing_keys():
            rows, cursor = captured.selects.after(job.cursor, None)
        self._queue.begin(job)
        documents = {captured.encoder.key(row): row for row in rows}
        self._emit(documents, dict.fromkeys(documents, b"r"), snapshot, wal)  # reads, since most have not changed
        job.cursor = cursor
        if cursor is None:
            job.stage = JobStage.SWEEP

    def _emit(
        self, documents: Mapping[bytes, Values | None], ops: Mapping[bytes, Op], snapshot: int, wal: WalLocation
    ) -> None:
        captured = self._queue.captured
        encoded = captured.encoded(documents)
        unchanged = {key for key, document in encoded.items() if captured.digests.record(key, document, snapshot)}
        # Verify may have seen a state that came and went, and only an event tells it so.
        is_verified = bool(unchanged) and is_being_verified(self._tables.connection, captured.table.topic)
        is_rejected = captured.emitter.events.is_rejected
        for key, document in encoded.items():
            if key not in unchanged or is_rejected(key):
                captured.put_read(ops.get(key, b"u"), key, document, wal)
            elif is_verified or key in (captured.chunk or ()):  # it replaces a refresh's read, which is always emitted
                captured.put_read(b"r", key, document, wal)
        self._queue.rows += len(documents)
