"""Applies a topic to one generation of a view."""

import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import structlog
from confluent_kafka import Consumer, TopicPartition
from msgspec.structs import replace

from cdc.errors import TransientError
from cdc.kafka import topics
from cdc.kafka.checkpoint import PartitionProgress, now_ms
from cdc.kafka.records import MAX_RECORDS, Record, poll_records, read_spans, wake_fetchers
from cdc.kafka.topic_config import tombstone_retention_ms
from cdc.kafka.topics import Topic
from cdc.pipeline import ViewPlan
from cdc.retry import Interval
from cdc.sink import Batch, Generation, Rejection
from cdc.worker.context import ViewContext
from cdc.worker.feed import DecodedRecords
from cdc.worker.generations import kept_generation_ids

# JOINED: Notices that Kafka has removed deletes which a generation had yet to read.
# JOINED:
# JOINED: Age alone proves nothing: a quiet topic is old too. So the sign is a gap in the offsets, at a place that the
# JOINED: generation reaches later than tombstones last.

# Tombstones that last less than this cannot cover even a rebuild. Then only a pause is held against a generation.
SHORT_MS = 600_000
PAUSE_MS = 10_000
STAMP_MS = 60_000
CONFIG_SECONDS = 5


def missed_deletes_problem(plan: ViewPlan) -> str:
    return (
        f"The view {plan.label} was away from {plan.source.topic} for longer than that topic keeps its deletes, "
        "so it may hold rows that are gone."
    )


def attended(stamp: PartitionProgress, now: int) -> PartitionProgress:
    return replace(stamp, seen_ms=now, resumed_ms=now if now - stamp.seen_ms > PAUSE_MS else stamp.resumed_ms)


def expired_before(stamp: PartitionProgress, lasts_ms: float) -> float:
    """A delete older than this may have gone unseen."""
    return max(stamp.resumed_ms - lasts_ms, stamp.seen_ms - max(lasts_ms, SHORT_MS))


def crosses_gap(stamp: PartitionProgress, records: Iterable[Record], stop: int, width: int, expired_ms: float) -> bool:
    """Whether `width` offsets in a row are missing before `stop`, at a place that is older than `expired_ms`."""
    offset, level_ms = stamp.offset, stamp.level_ms
    for record in records:
        if level_ms >= expired_ms or record.offset - offset >= width:
            return level_ms < expired_ms
        if record.offset >= offset:
            offset, level_ms = record.offset + 1, max(level_ms, record.ts_ms)
    return level_ms < expired_ms and stop - offset >= width


class MissedDeleteDetector:
    """Keeps one generation's stamps, for the partitions that this worker has."""

    def __init__(self, context: ViewContext, topic: Topic, generation: Generation) -> None:
        self._context = context
        self._topic = topic
        self._generation = generation
        self._stamps: dict[int, PartitionProgress] = {}
        self._posted_ms = generation.created_ms
        self._lasts_ms: float | None = None
        self._config = Interval(CONFIG_SECONDS)

    def load(self, positions: Mapping[int, int]) -> None:
        """Before reading on from these positions."""
        view, notes, generation = self._context.view, self._context.notes.catch_up(), self._generation
        notes.clear_all_but(lambda: kept_generation_ids(view))
        stored, created = view.offsets(generation), generation.created_ms
        known, self._stamps, self._lasts_ms = self._stamps, {}, None
        for partition, position in positions.items():
            stamps = [each for each in (known.get(partition), notes.progress(generation.id, partition)) if each]
            # A group's offsets can expire while the store has it all. A store can lose what a stamp vouched for.
            held = max([position, *(each.offset for each in stamps)]) if stored is None else stored.get(partition, 0)
            valid = [PartitionProgress(0, created, created, created), *(each for each in stamps if each.offset <= held)]
            self._stamps[partition] = replace(max(valid, key=lambda each: each.seen_ms), offset=held)

    def misses_deletes(self, records: Sequence[Record], spans: Mapping[int, range]) -> bool:
        """Whether deletes may have been removed from this batch, the next after those that were `passed`."""
        lasts_ms, width, now = self._deletes_last_ms(), self._context.feed.offsets_of_a_delete, now_ms()
        for partition, span in spans.items():
            stamp = attended(self._stamps[partition], now)
            own = (record for record in records if record.partition == partition)
            if crosses_gap(stamp, own, span.stop, width, expired_before(stamp, lasts_ms)):
                return True
        return False

    def would_miss_deletes(self) -> bool:
        """Reads ahead, from where the generation stands to where it is recent enough to be safe."""
        kafka, positions = self._context.kafka, self._context.positions(self._topic, self._generation)
        self.load(positions)
        for partition, end in topics.end_offsets(kafka, self._topic, stable=True).items():
            ahead = {partition: range(self._stamps[partition].offset, end)}
            for records, spans in read_spans(kafka, self._topic.name, ahead):
                if self.misses_deletes(records, spans):
                    return True
                self.passed(records, spans)
                if self._stamps[partition].level_ms > now_ms() - self._deletes_last_ms():
                    break
        return False

    def passed(self, records: Sequence[Record], spans: Mapping[int, range]) -> None:
        written, now = {record.partition: record.ts_ms for record in records}, now_ms()
        self._stamps = {partition: attended(stamp, now) for partition, stamp in self._stamps.items()}
        for partition, span in spans.items():
            stamp = self._stamps[partition]
            level_ms = max(stamp.level_ms, min(written.get(partition, 0), now))  # a writer's clock may err
            self._stamps[partition] = replace(stamp, offset=max(stamp.offset, span.stop), level_ms=level_ms)

    def post_if_due(self) -> None:
        """Call every few seconds, while the worker knows its place."""
        if self._config.due():
            self._lasts_ms = None
        every_ms, now = STAMP_MS if self._deletes_last_ms() >= SHORT_MS else PAUSE_MS // 10, now_ms()
        if 0 <= now - self._posted_ms < every_ms:
            return
        for partition, end in topics.end_offsets(self._context.kafka, self._topic, stable=True).items():
            if (stamp := self._stamps.get(partition)) and stamp.offset >= end:
                self._stamps[partition] = replace(attended(stamp, now), level_ms=now)
        self._context.notes.write_progress(self._generation.id, self._stamps)
        self._posted_ms = now

    def _deletes_last_ms(self) -> float:
        if self._lasts_ms is None:
            name = self._topic.name
            self._lasts_ms = tombstone_retention_ms(topics.configs(self._context.kafka, [name])[name])
            self._config.restart()
        return self._lasts_ms


# JOINED: Undoes a write that landed after the store had forgotten the row's delete, by applying the deletes again.

log = structlog.get_logger()

BATCH_LIFETIME_SECONDS = 60
STRAGGLER_SECONDS = 20 * 60  # Linux gives up resending a request after about 15 minutes
_TOGETHER_SECONDS = 5 * 60  # failures this close share a replay
_REPLAY_RECORDS = 200  # Python keeps much of the memory of its largest batch, and a replay's are always full
_BATCHES_A_STEP = 10


@dataclass
class _ScheduledReplay:
    due: float
    starts: dict[int, int]


class DeleteReplayer:
    """Of one generation. It joins no group: a worker that was frozen has lost its partitions, and still owes this."""

    def __init__(self, context: ViewContext, topic: Topic, generation: Generation) -> None:
        self._context = context
        self._topic = topic
        self._generation = generation
        self._doubts: list[_ScheduledReplay] = []
        self._replay: Generator[None, None, None] | None = None

    def landed(self, starts: Mapping[int, int]) -> None:
        """A write of the records from these offsets on ended past its deadline."""
        log.warning("A write was held up for long. Applying later deletes again", view=self._context.plan.label)
        self.close()
        self._doubts.insert(0, _ScheduledReplay(time.monotonic(), dict(starts)))

    def may_land(self, starts: Mapping[int, int]) -> None:
        """Such a write got no answer, or may have been sent by the worker that had these partitions before."""
        due = time.monotonic() + STRAGGLER_SECONDS
        if not self._doubts or self._doubts[-1].due < due:
            self._doubts.append(_ScheduledReplay(due + _TOGETHER_SECONDS, {}))
        known = self._doubts[-1].starts
        known |= {partition: min(start, known.get(partition, start)) for partition, start in starts.items()}

    def step(self) -> bool:
        """Replay a little, if a replay is due."""
        if not self._doubts or time.monotonic() < self._doubts[0].due:
            return False
        replay, self._replay = self._replay or self._replaying(self._doubts[0].starts), None  # an error ends it
        try:
            next(replay)
            self._replay = replay
        except StopIteration:
            del self._doubts[0]
        return True

    def close(self) -> None:
        """A replay that was under way goes on at the next step."""
        if self._replay:
            self._replay.close()
        self._replay = None

    def _replaying(self, starts: dict[int, int]) -> Generator[None, None, None]:
        """Up to the generation's position. Deletes past that are yet to be applied, and so come after the write."""
        context, generation = self._context, self._generation
        ends = context.positions(self._topic, generation, once=True)
        decoder = context.feed.decoder(context.view, generation)
        wanted = {partition: range(start, ends.get(partition, 0)) for partition, start in starts.items()}
        batches = read_spans(context.kafka, self._topic.name, wanted, _REPLAY_RECORDS)
        for number, (records, spans) in enumerate(batches):
            batch = Batch.out_of_turn(decoder.decode(records).changes, time.monotonic() + BATCH_LIFETIME_SECONDS)
            context.view.apply_deletes(generation, batch)
            starts |= {partition: span.stop for partition, span in spans.items()}
            if number % _BATCHES_A_STEP == 0:
                yield


# JOINED: Applies a topic to one generation of a view, sharing its partitions with any other copies.

READ_AHEAD_RECORDS = 1000  # while the store works on a batch this large, the next one is read
TRIAL_RECORDS = 50  # after an error, until the store has taken a batch
_PLACELESS_SECONDS = 0.02  # for a poll that only keeps us in the group, since our place is not known
_JOINING_SECONDS = 0.05


class _FetchedBatch(NamedTuple):
    records: list[Record]
    spans: dict[int, range]
    decoded: DecodedRecords
    deadline: float


class ViewConsumer:
    def __init__(self, context: ViewContext, topic: Topic, generation: Generation, late_writes: DeleteReplayer) -> None:
        self.generation = generation
        self._context = context
        self._label = context.plan.label
        self._topic = topic
        self._decoder = context.feed.decoder(context.view, generation)
        self._postbox = context.postbox(generation)
        self._attendance = MissedDeleteDetector(context, topic, generation)
        self._late_writes = late_writes
        self._told_of_missed_deletes = False
        self._assigned: list[int] = []
        self._joined = self._taken_over = False
        self._next: dict[int, int] | None = None  # None until we know where to read on
        self._deadline = 0.0  # for what the consumer has fetched
        self._most = MAX_RECORDS
        self._ahead: Future[_FetchedBatch | None] | None = None
        self._consumer = context.kafka.consumer(context.group(generation))
        self._consumer.subscribe([topic.name], on_assign=self._on_assign, on_revoke=self._on_revoke)

    def step(self, wait_seconds: float) -> bool:
        """Apply one batch, if there is one. After an error, the next step reads from the last commit again."""
        try:
            with self._context.kafka.errors():
                if self._late_writes.step():
                    wait_seconds = 0
                ahead, self._ahead = self._ahead, None
                stretch = ahead.result() if ahead and self._next is not None else self._read(wait_seconds, {})
                # After a long pause the records are old, and another copy may have gone far past them.
                if stretch is None or time.monotonic() > stretch.deadline:
                    self._deadline = time.monotonic() + BATCH_LIFETIME_SECONDS
                    self._find_place()
                    return False
                if stretch.spans:
                    self._commit(stretch)
                return bool(stretch.spans)
        except BaseException:
            self._next, self._most = None, TRIAL_RECORDS
            raise

    def review(self) -> None:
        """Call every few seconds."""
        if not self._next:
            return
        self._postbox.review(self._context.view)
        stored = self._context.view.offsets(self.generation)
        if stored is not None and any(stored.get(p, 0) < at for p, at in self._next.items()):
            log.warning("The store has lost writes. Applying them again", view=self._label)
            self._next = None
        else:
            self._attendance.post_if_due()

    def close(self) -> None:
        self._consumer.close()

    def _read(self, wait_seconds: float, taken: dict[int, int]) -> _FetchedBatch | None:
        """What follows the offsets that are `taken` but not yet committed. None if we must find our place first."""
        if self._next is None and self._assigned:
            # Until `_find_place`, which needs the store. Or we would fetch the whole backlog, only to drop it.
            self._consumer.pause([TopicPartition(self._topic.name, partition) for partition in self._assigned])
            wait_seconds = _PLACELESS_SECONDS
        elif not self._joined:  # a poll does not end when partitions are assigned
            wait_seconds = min(wait_seconds, _JOINING_SECONDS)
        records, reached = poll_records(self._consumer, wait_seconds, self._most)
        if self._next is None or (now := time.monotonic()) > self._deadline:
            return None
        self._deadline, starts = now + BATCH_LIFETIME_SECONDS, self._next | taken
        spans = {partition: span for partition, end in reached.items() if (span := range(starts[partition], end))}
        return _FetchedBatch(records, spans, self._decoder.decode(records), self._deadline)

    def _commit(self, stretch: _FetchedBatch) -> None:
        """Write to the store, then post what it refused, and only then move the offsets."""
        records, spans, decoded, deadline = stretch
        stops = {partition: span.stop for partition, span in spans.items()}
        # First, since a store's own offsets pass the gap with the write.
        if not self._told_of_missed_deletes and self._attendance.misses_deletes(records, spans):
            self._context.notes.write_missed_deletes(self.generation.id)
            self._tell_of_missed_deletes()
        with ThreadPoolExecutor(1) as thread:
            self._ahead = thread.submit(self._read, 0, stops) if len(records) >= READ_AHEAD_RECORDS else None
            rejections = self._apply(Batch(decoded.changes, spans, deadline))
        if self._next is None:
            return  # the partitions were dealt anew meanwhile, and we could move their next owner's offsets back
        self._postbox.settle(decoded.changes, [*rejections, *decoded.rejections], decoded.unreadable)
        offsets = [TopicPartition(self._topic.name, partition, stop) for partition, stop in stops.items()]
        for answer in self._consumer.commit(offsets=offsets, asynchronous=False):
            if answer.error:
                raise TransientError(f"Kafka did not take our offsets: {answer.error.str()}")
        self._attendance.passed(records, spans)
        self._next |= stops
        if records:
            self._most = MAX_RECORDS

    def _apply(self, batch: Batch) -> list[Rejection]:
        starts = {partition: span.start for partition, span in batch.spans.items()}
        try:
            return self._context.view.apply(self.generation, batch)
        except TransientError:
            self._late_writes.may_land(starts)
            raise
        finally:
            if time.monotonic() > batch.deadline:
                self._late_writes.landed(starts)

    def _find_place(self) -> None:
        if not self._assigned:
            return
        self._postbox.load(self._context.view)
        positions = self._context.positions(self._topic, self.generation, once=True)
        at = {partition: positions.get(partition, 0) for partition in self._assigned}
        self._attendance.load(at)
        if self._context.notes.missed_deletes(self.generation.id) and not self._told_of_missed_deletes:
            self._tell_of_missed_deletes()
        if self._taken_over and any(at.values()):  # or a first filling would read its whole topic twice
            self._late_writes.may_land(at)
        for partition, offset in at.items():
            place = TopicPartition(self._topic.name, partition, offset)
            self._consumer.resume([place])
            self._consumer.seek(place)
        wake_fetchers(self._consumer, self._topic.name, at)
        self._next, self._taken_over = at, False

    def _tell_of_missed_deletes(self) -> None:
        remedy = "It is rebuilt now." if self._context.pipeline.rebuilds_itself else f"Run `cdc rebuild {self._label}`."
        log.error(missed_deletes_problem(self._context.plan), remedy=remedy, view=self._label, action="applying on")
        self._told_of_missed_deletes = True

    def _on_assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        # Parked until `_find_place`, which can fail, as a callback must not. Never at OFFSET_END: if a seek overtakes
        # the lookup of that, librdkafka looks it up again, and jumps there past unread records.
        parked = [TopicPartition(each.topic, each.partition, 0) for each in partitions]
        consumer.assign(parked)
        consumer.pause(parked)
        self._assigned, self._next, self._taken_over = [each.partition for each in partitions], None, True
        self._joined = True
        log.info("Partitions assigned", view=self._label, partitions=self._assigned)

    def _on_revoke(self, _consumer: Consumer, _partitions: list[TopicPartition]) -> None:
        self._assigned, self._next = [], None
