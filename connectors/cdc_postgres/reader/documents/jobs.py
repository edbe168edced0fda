"""The documents of one topic that have yet to be read, as jobs that commit with the checkpoint.

Each job is a record of its own, so a long queue costs a batch no more than a short one. A job that is done within
the batch that made it is never written.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from enum import StrEnum
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cdc import Log
from cdc.rows import VERSION_LIMIT
from cdc.stored import open_stored
from cdc_postgres.reader.state import FanOut
from cdc_postgres.reader.tables import CapturedTable
from cdc_postgres.rows import size_of

MAX_JOB_MARKS = 1000
MAX_JOB_BYTES = 128 << 10  # of its marks, and again of the keys that those lead to
MARK_BYTES = 200  # what Python keeps beside a mark's own bytes
OVERDUE_SECONDS = 3  # a busy topic may always have jobs, and is behind only if one is this old
FIRST_SNAPSHOT = 1

Mark = tuple[bytes, ...]  # the join values of a changed row, or a document's key alone, or nothing for all documents


class JobStage(StrEnum):
    """What a job does once it has no keys left to read."""

    KEYS = "keys"  # nothing
    TRACE = "trace"  # finds the keys that its join values lead to
    FAN_OUT = "fan-out"  # the same, a page at a time, since they are many
    ALL = "all"  # reads every document
    SWEEP = "sweep"  # then reads every key that the topic has, to delete those that are gone


class MarkKind(NamedTuple):
    """Marks of one kind can share a job."""

    stage: JobStage
    path: int = 0
    created: bool = False


ALL_DOCUMENTS = MarkKind(JobStage.ALL)


class ReadJob(Struct, eq=False):
    """Some documents to read again."""

    number: int  # grows with each job of a connector. A barrier waits for the jobs that were made before it.
    stage: JobStage
    path: int = 0  # from the changed table to the key
    created: bool = False  # its keys are those of inserted rows
    values: list[Mark] = []
    cursor: list[bytes] | None = None
    keys: list[bytes] = []
    # A document that this session read at this snapshot or later already holds the job's changes.
    snapshot: int = FIRST_SNAPSHOT
    format: int = 1

    @property
    def marks(self) -> list[Mark]:
        return [()] if self.stage is JobStage.ALL else self.values or [(key,) for key in self.keys]

    @property
    def kind(self) -> MarkKind:
        return MarkKind(JobStage.TRACE if self.stage is JobStage.FAN_OUT else self.stage, self.path, self.created)

    @property
    def lane(self) -> MarkKind | None:
        """Lanes take turns, so that no job waits behind a far longer one. All short jobs are in the lane None."""
        if self.stage in (JobStage.KEYS, JobStage.TRACE):
            return None
        return self.kind if self.stage is JobStage.FAN_OUT else ALL_DOCUMENTS

    def stored(self, hide_values: bool) -> bytes:
        if hide_values and self.values:  # the checkpoint is in Kafka too
            return msgspec.json.encode(ReadJob(self.number, JobStage.ALL))
        keys = [] if self.stage is JobStage.SWEEP else self.keys  # a sweep starts over after a restart
        return msgspec.json.encode(replace(self, keys=keys, snapshot=FIRST_SNAPSHOT))


class DocumentQueue:
    """One topic's jobs. A mark that is waiting in one of them is not queued again."""

    def __init__(self, captured: CapturedTable, writer: Log, numbers: Iterator[int]) -> None:
        self.captured = captured
        self.jobs: dict[int, ReadJob] = {}  # by number, oldest first
        self.rows = 0  # read since it was last empty
        self._writer = writer
        self._numbers = numbers
        self._sizes: dict[int, int] = {}
        self._queued_ms: dict[int, int] = {}
        self._waiting: dict[MarkKind, dict[Mark, ReadJob]] = defaultdict(dict)  # in the jobs that have not begun
        self._growing: dict[MarkKind, ReadJob] = {}  # the job that takes further marks
        self._changed: set[int] = set()
        self._stored: set[int] = set()
        self._restore()

    @property
    def size(self) -> int:
        """About how much memory it takes."""
        return sum(self._sizes.values())

    @property
    def has_short_jobs(self) -> bool:
        return any(job.lane is None for job in self.jobs.values())

    def add(self, kind: MarkKind, marks: Collection[Mark], snapshot: int) -> None:
        """`snapshot` must see the changes that made these marks."""
        waiting = self._waiting[kind]
        for mark in marks:
            if job := waiting.get(mark):
                job.snapshot = snapshot
            elif (size := size_of(mark)) > MAX_JOB_BYTES and kind.stage is JobStage.TRACE:
                self.add(ALL_DOCUMENTS, [()], snapshot)
            else:
                job = waiting[mark] = self._job_with_room(kind, size)
                job.snapshot = snapshot
                if kind.stage is JobStage.KEYS:
                    job.keys += mark
                elif kind.stage is JobStage.TRACE:
                    job.values.append(mark)
                self._sizes[job.number] += size + MARK_BYTES
                self._changed.add(job.number)

    def lane(self, lane: MarkKind | None) -> list[ReadJob]:
        """The jobs that the lane's next step may work on. A long job ends before the next one begins."""
        jobs = [job for job in self.jobs.values() if job.lane == lane]
        if lane is None:
            return jobs
        return [next((job for job in jobs if job.cursor or job.stage is JobStage.SWEEP), jobs[0])]

    def begin(self, job: ReadJob) -> None:
        """Call it before any work on a job. The job may miss later changes, so their marks go into another."""
        kind = job.kind
        waiting = self._waiting[kind]
        for mark in job.marks if waiting else ():
            if waiting.get(mark) is job:  # two jobs can have the same mark
                del waiting[mark]
        if self._growing.get(kind) is job:
            del self._growing[kind]
        self._changed.add(job.number)

    def make_fan_out(self, job: ReadJob) -> None:
        """Moves a job to its path's own lane. It has read nothing, so it still serves for its values."""
        job.stage = JobStage.FAN_OUT
        self._waiting[job.kind] |= dict.fromkeys(job.values, job)

    def remove(self, job: ReadJob) -> None:
        self.begin(job)
        del self.jobs[job.number], self._sizes[job.number], self._queued_ms[job.number]

    def clear(self) -> None:
        for job in list(self.jobs.values()):
            self.remove(job)

    def collapse(self) -> None:
        """Replaces all jobs with one that reads every document, and that holds up the same barriers."""
        job = ReadJob(min(self.jobs), JobStage.ALL, snapshot=max(each.snapshot for each in self.jobs.values()))
        queued_ms = self._queued_ms[job.number]
        self.clear()
        self._append(job)
        self._queued_ms[job.number] = queued_ms
        self._waiting[ALL_DOCUMENTS][()] = job

    def save(self) -> None:
        """Writes what has changed into the open Kafka transaction."""
        if self._changed:
            self._save_jobs()
        state, summary = self.captured.state, []
        if self.jobs:
            summary = [FanOut(0, None, VERSION_LIMIT)]
            if time.time() - (oldest_ms := min(self._queued_ms.values())) / 1000 >= OVERDUE_SECONDS:
                summary = [FanOut(0, None, VERSION_LIMIT, rows=self.rows, queued_ms=oldest_ms)]
        else:
            self.rows = 0
        if state.fan_outs != summary:
            state.fan_outs = summary
            self.captured.save()

    def _save_jobs(self) -> None:
        table = self.captured.table
        hide_values = any(each.name in columns for side, columns in table.join_sides for each in side.hidden)
        for number in self._changed:
            if job := self.jobs.get(number):
                self._writer.save_job(table.topic, number, job.stored(hide_values))
                self._stored.add(number)
            elif number in self._stored:
                self._writer.save_job(table.topic, number, None)
                self._stored.remove(number)
        self._changed.clear()

    def _restore(self) -> None:
        topic, fan_outs = self.captured.table.topic, self.captured.state.fan_outs
        for _, data in sorted(self._writer.saved_jobs(topic).items()):
            job = open_stored(data, ReadJob, f"A queued job of {topic}")
            self._append(job)
            self._stored.add(job.number)
        self._changed.clear()
        self.rows = sum(each.rows for each in fan_outs)
        if fan_outs and fan_outs[0].queued_ms:
            self._queued_ms = dict.fromkeys(self.jobs, fan_outs[0].queued_ms)
        passes = [job for job in self.jobs.values() if job.stage is JobStage.ALL and job.cursor is None]
        if self.jobs and (passes or not fan_outs):  # with no summary, 0.1.0 has read since, maybe with other settings
            self.collapse()
        for each in fan_outs:
            if each.since != VERSION_LIMIT:  # a fan-out of 0.1.0
                stage = JobStage.ALL if each.values is None else JobStage.FAN_OUT
                values = [tuple(texts) for texts in each.values or ()]
                self._append(ReadJob(next(self._numbers), stage, each.path, values=values, cursor=each.cursor))

    def _job_with_room(self, kind: MarkKind, size: int) -> ReadJob:
        if job := self._growing.get(kind):
            count = len(job.keys) + len(job.values)
            if count < MAX_JOB_MARKS and self._sizes[job.number] - count * MARK_BYTES + size <= MAX_JOB_BYTES:
                return job
        job = self._growing[kind] = ReadJob(next(self._numbers), *kind)
        self._append(job)
        return job

    def _append(self, job: ReadJob) -> None:
        self.jobs[job.number] = job
        self._queued_ms[job.number] = time.time_ns() // 1_000_000
        self._sizes[job.number] = sum(size_of(mark) + MARK_BYTES for mark in job.marks)
        self._changed.add(job.number)
