"""The two ways in which a deleted row could stay in a view: its tombstone expired unread, or a late write undid it."""

import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import NamedTuple

import structlog
from msgspec.structs import replace

from cdc.kafka import topics
from cdc.kafka.checkpoint import PartitionProgress, now_ms
from cdc.kafka.records import Record, read_spans
from cdc.kafka.topic_config import MIN_LAG, tombstone_retention_ms
from cdc.kafka.topics import Topic
from cdc.pipeline import ViewPlan
from cdc.retry import Interval
from cdc.sink import Generation
from cdc.worker.context import ViewContext
from cdc.worker.generations import kept_generation_ids
from cdc.worker.stateless_store import OVERTAKEN

log = structlog.get_logger()

# Tombstones that last less than this cannot cover even a rebuild. Then only a pause counts against a generation.
_SHORT_RETENTION_MS = 600_000
PAUSE_MS = 10_000
_SAVE_PROGRESS_MS = 60_000
_READ_RETENTION_SECONDS = 5

LATE_WRITE_SECONDS = 20 * 60  # Linux gives up resending a request after about 15 minutes
_SHARED_REPLAY_SECONDS = 5 * 60  # failures this close together share a replay
_REPLAY_RECORDS = 200  # Python keeps much of the memory of its largest batch, and a replay's are always full
_REPLAY_STEP_SECONDS = 0.2  # after which live changes have their turn

BATCH_LIFETIME_SECONDS = 60  # stores forget deletes after some minutes, so an older batch is read again


class MissedDeleteDetector:
    """Detects when compaction removed tombstones that a generation had not read yet.

    Age alone proves nothing, since a quiet topic is old too. So the sign is a gap in the offsets, in a part of the
    topic that is older than its `delete.retention.ms` when the generation reaches it.
    """

    def __init__(self, context: ViewContext, topic: Topic, generation: Generation) -> None:
        self._context = context
        self._topic = topic
        self._generation = generation
        self._progress: dict[int, PartitionProgress] = {}  # of the partitions that this worker has
        self._saved_ms = generation.created_ms
        self._is_unsaved = False  # a stateless view has moved. Its progress stands in for a group's lost offsets.
        self._reported = False
        self._retention_ms = 0.0  # how long tombstones last. It is read again every few seconds.
        self._retention_check = Interval(_READ_RETENTION_SECONDS)

    def resume(self, offsets: Mapping[int, int]) -> None:
        """Call before reading on from these offsets."""
        self._load(offsets)
        if not self._reported and self._context.checkpoint.missed_deletes(self._generation.id):
            self._report()

    def check(self, records: Sequence[Record], spans: Mapping[int, range]) -> None:
        """Marks the generation for a rebuild if deletes may have been removed from this batch."""
        if stateless := self._context.view.stateless:
            if self._has_old_gap(records, spans):
                stateless.report_missed_changes(self._generation.id, OVERTAKEN)
        elif not self._reported and self._has_old_gap(records, spans):
            self._context.checkpoint.write_missed_deletes(self._generation.id)
            self._report()

    def advance(self, records: Sequence[Record], spans: Mapping[int, range]) -> None:
        written, now = {record.partition: record.ts_ms for record in records}, now_ms()
        self._progress = {partition: seen_at(progress, now) for partition, progress in self._progress.items()}
        for partition, span in spans.items():
            progress = self._progress[partition]
            read_to_ms = max(progress.read_to_ms, min(written.get(partition, 0), now))  # a writer's clock may be ahead
            self._progress[partition] = replace(progress, offset=max(progress.offset, span.stop), read_to_ms=read_to_ms)
        self._is_unsaved |= bool(records and self._context.view.stateless)

    def save_if_moved(self) -> None:
        if self._is_unsaved:
            self._context.checkpoint.write_progress(self._generation.id, self._progress)
            self._is_unsaved = False

    @property
    def longest_unsaved_ms(self) -> float:
        """After a restart, the time since the last save counts as time in which the generation was behind."""
        return (self._retention_ms if self._retention_ms >= _SHORT_RETENTION_MS else PAUSE_MS) / 10

    def save_if_due(self) -> None:
        self.save_if_moved()
        if self._retention_check.due():
            self._read_retention()
        every_ms, now = min(_SAVE_PROGRESS_MS, self.longest_unsaved_ms), now_ms()
        if 0 <= now - self._saved_ms < every_ms:
            return
        for partition, end in topics.end_offsets(self._context.kafka, self._topic, stable=True).items():
            if (progress := self._progress.get(partition)) and progress.offset >= end:
                self._progress[partition] = replace(seen_at(progress, now), read_to_ms=now)
        self._context.checkpoint.write_progress(self._generation.id, self._progress)
        self._saved_ms = now

    def would_miss_deletes(self) -> bool:
        """Tests a rollback, by reading from the generation's offsets until the records are safely recent."""
        kafka = self._context.kafka
        self._load(self._context.positions(self._topic, self._generation))
        for partition, end in topics.end_offsets(kafka, self._topic, stable=True).items():
            unread = {partition: range(self._progress[partition].offset, end)}
            for records, spans in read_spans(kafka, self._topic.name, unread):
                if self._has_old_gap(records, spans):
                    return True
                self.advance(records, spans)
                if self._progress[partition].read_to_ms > now_ms() - self._retention_ms:
                    break
        return False

    def _load(self, offsets: Mapping[int, int]) -> None:
        view, checkpoint, generation = self._context.view, self._context.checkpoint.catch_up(), self._generation
        checkpoint.clear_all_but(lambda: kept_generation_ids(view))
        stored, created = view.offsets(generation), generation.created_ms
        self._read_retention()
        earlier, self._progress = self._progress, {}
        for partition, offset in offsets.items():
            known = [each for each in (earlier.get(partition), checkpoint.progress(generation.id, partition)) if each]
            # A group's offsets can expire while the store has it all. A store can lose writes that were recorded.
            held = max([offset, *(each.offset for each in known)]) if stored is None else stored.get(partition, 0)
            valid = [PartitionProgress(0, created, created, created), *(each for each in known if each.offset <= held)]
            self._progress[partition] = replace(max(valid, key=lambda each: each.seen_ms), offset=held)

    def _has_old_gap(self, records: Sequence[Record], spans: Mapping[int, range]) -> bool:
        width, now = self._context.feed.offsets_of_a_delete, now_ms()
        for partition, span in spans.items():
            progress = seen_at(self._progress[partition], now)
            own = (record for record in records if record.partition == partition)
            if crosses_gap(progress, own, span.stop, width, expired_before(progress, self._retention_ms)):
                return True
        return False

    def _read_retention(self) -> None:
        [config] = topics.configs(self._context.kafka, [self._topic.name]).values()
        self._retention_ms = tombstone_retention_ms(config)
        if self._context.view.stateless:  # which needs a delete's own event, and not just its tombstone
            self._retention_ms = min(self._retention_ms, int(config[MIN_LAG]))

    def _report(self) -> None:
        plan = self._context.plan
        remedy = "It is rebuilt now." if self._context.pipeline.rebuilds_itself else f"Run `cdc rebuild {plan.label}`."
        log.error(missed_deletes_problem(plan), remedy=remedy, view=plan.label, action="still applying changes")
        self._reported = True


def missed_deletes_problem(plan: ViewPlan) -> str:
    return (
        f"The view {plan.label} fell behind {plan.source.topic} by more than that topic's delete.retention.ms, "
        "so it may hold rows that are gone."
    )


def seen_at(progress: PartitionProgress, now: int) -> PartitionProgress:
    return replace(progress, seen_ms=now, resumed_ms=now if now - progress.seen_ms > PAUSE_MS else progress.resumed_ms)


def expired_before(progress: PartitionProgress, retention_ms: float) -> float:
    """The time before which a tombstone may have been removed unread."""
    return max(progress.resumed_ms - retention_ms, progress.seen_ms - max(retention_ms, _SHORT_RETENTION_MS))


def crosses_gap(start: PartitionProgress, records: Iterable[Record], stop: int, width: int, expired_ms: float) -> bool:
    """Whether `width` offsets in a row are missing before `stop`, among records that are older than `expired_ms`."""
    offset, read_to_ms = start.offset, start.read_to_ms
    for record in records:
        if read_to_ms >= expired_ms or record.offset - offset >= width:
            return read_to_ms < expired_ms
        if record.offset >= offset:
            offset, read_to_ms = record.offset + 1, max(read_to_ms, record.ts_ms)
    return read_to_ms < expired_ms and stop - offset >= width


class _ScheduledReplay(NamedTuple):
    """When to apply the deletes again, and from which offsets."""

    due: float
    starts: dict[int, int]


class DeleteReplayer:
    """Applies deletes again after a write that may have reached the store very late.

    A store remembers a delete's version only for some minutes, so a write that arrives later brings the row back. The
    replayer joins no group: a worker that was frozen has lost its partitions, and must still undo its own write.
    """

    def __init__(self, context: ViewContext, topic: Topic, generation: Generation) -> None:
        self._context = context
        self._topic = topic
        self._generation = generation
        self._scheduled: list[_ScheduledReplay] = []
        self._running: Generator[None, None, None] | None = None

    def replay_now(self, starts: Mapping[int, int]) -> None:
        """Replays the deletes from these offsets on, after a write of those records ended past its deadline."""
        log.warning("A write missed its deadline. Applying later deletes again", view=self._context.plan.label)
        self.close()
        self._scheduled.insert(0, _ScheduledReplay(time.monotonic(), dict(starts)))

    def replay_later(self, starts: Mapping[int, int]) -> None:
        """Schedules a replay after a write that may still be in flight, for when that can no longer arrive."""
        due = time.monotonic() + LATE_WRITE_SECONDS
        if not self._scheduled or self._scheduled[-1].due < due:
            self._scheduled.append(_ScheduledReplay(due + _SHARED_REPLAY_SECONDS, {}))
        known = self._scheduled[-1].starts
        known |= {partition: min(start, known.get(partition, start)) for partition, start in starts.items()}

    @property
    def is_due(self) -> bool:
        return bool(self._scheduled) and time.monotonic() >= self._scheduled[0].due

    def step(self) -> bool:
        """Replays a few batches if a replay is due, and returns whether one was."""
        if not self.is_due:
            return False
        replay, self._running = self._running or self._replay(self._scheduled[0].starts), None  # an error ends it
        try:
            next(replay)
            self._running = replay
        except StopIteration:
            del self._scheduled[0]
        return True

    def close(self) -> None:
        """An unfinished replay resumes at the next step."""
        if self._running:
            self._running.close()
        self._running = None

    def _replay(self, starts: dict[int, int]) -> Generator[None, None, None]:
        """Stops at the committed offsets. Deletes past those are yet to be applied, and so come after the write."""
        context, generation = self._context, self._generation
        ends = context.positions(self._topic, generation, once=True)
        decode = context.feed.decoder(context.view, generation)
        wanted = {partition: range(start, ends.get(partition, 0)) for partition, start in starts.items()}
        turn = Interval(_REPLAY_STEP_SECONDS)
        for records, spans in read_spans(context.kafka, self._topic.name, wanted, _REPLAY_RECORDS):
            context.view.apply_deletes(generation, decode(records).changes, BATCH_LIFETIME_SECONDS)
            starts |= {partition: span.stop for partition, span in spans.items()}
            if turn.due():
                yield
                turn.restart()
