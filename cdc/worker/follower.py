"""Applies a topic to one generation of a view, sharing its partitions with any other copies."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import structlog
from confluent_kafka import Consumer, TopicPartition

from cdc.errors import TransientError
from cdc.log.records import MAX_RECORDS, Record, take, wake_fetchers
from cdc.log.topics import Topic
from cdc.sink import Batch, Generation, Rejection
from cdc.worker.absence import Attendance, missed_deletes_problem
from cdc.worker.context import Context
from cdc.worker.feed import Decoded
from cdc.worker.late_writes import BATCH_LIFETIME_SECONDS, LateWrites

log = structlog.get_logger()

READ_AHEAD_RECORDS = 1000  # while the store works on a batch this large, the next one is read
TRIAL_RECORDS = 50  # after an error, until the store has taken a batch
_PLACELESS_SECONDS = 0.02  # for a poll that only keeps us in the group, since our place is not known
_JOINING_SECONDS = 0.05


class _Stretch(NamedTuple):
    records: list[Record]
    spans: dict[int, range]
    decoded: Decoded
    deadline: float


class Follower:
    def __init__(self, context: Context, topic: Topic, generation: Generation, late_writes: LateWrites) -> None:
        self.generation = generation
        self._context = context
        self._label = context.plan.label
        self._topic = topic
        self._decoder = context.feed.decoder(context.view, generation)
        self._postbox = context.postbox(generation)
        self._attendance = Attendance(context, topic, generation)
        self._late_writes = late_writes
        self._told_of_missed_deletes = False
        self._assigned: list[int] = []
        self._joined = self._taken_over = False
        self._next: dict[int, int] | None = None  # None until we know where to read on
        self._deadline = 0.0  # for what the consumer has fetched
        self._most = MAX_RECORDS
        self._ahead: Future[_Stretch | None] | None = None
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

    def _read(self, wait_seconds: float, taken: dict[int, int]) -> _Stretch | None:
        """What follows the offsets that are `taken` but not yet committed. None if we must find our place first."""
        if self._next is None and self._assigned:
            # Until `_find_place`, which needs the store. Or we would fetch the whole backlog, only to drop it.
            self._consumer.pause([TopicPartition(self._topic.name, partition) for partition in self._assigned])
            wait_seconds = _PLACELESS_SECONDS
        elif not self._joined:  # a poll does not end when partitions are assigned
            wait_seconds = min(wait_seconds, _JOINING_SECONDS)
        records, reached = take(self._consumer, wait_seconds, self._most)
        if self._next is None or (now := time.monotonic()) > self._deadline:
            return None
        self._deadline, starts = now + BATCH_LIFETIME_SECONDS, self._next | taken
        spans = {partition: span for partition, end in reached.items() if (span := range(starts[partition], end))}
        return _Stretch(records, spans, self._decoder.decode(records), self._deadline)

    def _commit(self, stretch: _Stretch) -> None:
        """Write to the store, then post what it refused, and only then move the offsets."""
        records, spans, decoded, deadline = stretch
        stops = {partition: span.stop for partition, span in spans.items()}
        # First, since a store's own offsets pass the gap with the write.
        if not self._told_of_missed_deletes and self._attendance.misses_deletes(records, spans):
            self._context.notes.post_missed_deletes(self.generation.id)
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
