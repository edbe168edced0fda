"""Applies a topic to one generation of a view: read a batch, write it to the store, and then commit its offsets."""

import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from enum import Enum, auto
from typing import NamedTuple

import structlog
from confluent_kafka import Consumer, TopicPartition

from cdc.errors import CdcError, TransientError
from cdc.kafka.dead_letters import DeadLetter, DeadLetterTopic, listed_key
from cdc.kafka.maintenance import maintenance_seconds
from cdc.kafka.records import MAX_RECORDS, Record, poll_records, wake_fetchers
from cdc.kafka.topics import Topic
from cdc.retry import Interval
from cdc.sink import Batch, Change, Generation, Rejection
from cdc.worker.batch_size import BatchSize
from cdc.worker.context import ViewContext
from cdc.worker.deletes import BATCH_LIFETIME_SECONDS, DeleteReplayer, MissedDeleteDetector
from cdc.worker.feed import DecodedRecords
from cdc.worker.generations import kept_generation_ids
from cdc.worker.superseded import SupersededRecords

log = structlog.get_logger()

READ_AHEAD_RECORDS = 1000  # while the store works on a batch this large, the next one is read
_LEAST_HEAD_START_SECONDS = 0.01
IDLE_SECONDS = 5  # a consumer that has had nothing to do for this long is idle
_PAUSED_POLL_SECONDS = 0.02  # such a poll only keeps the consumer in its group
_JOINING_POLL_SECONDS = 0.05  # a poll does not return early when partitions are assigned


class _ConsumerState(Enum):
    """Where a `ViewConsumer` is in its loop."""

    JOINING = auto()  # it waits for its first assignment
    UNASSIGNED = auto()  # other instances have all the partitions, or a rebalance is in progress
    ASSIGNED = auto()  # it has taken partitions over, and must seek to their committed offsets
    REWINDING = auto()  # something failed, and it must seek back to the committed offsets
    CONSUMING = auto()


class _FetchedBatch(NamedTuple):
    """Records that have been read and decoded, but not yet written."""

    records: list[Record]
    spans: dict[int, range]  # the offsets that it covers in each partition
    decoded: DecodedRecords
    deadline: float


class ViewConsumer:
    """Applies a topic to one generation of a view, in a consumer group that it shares with any other instances.

    No crash loses a row. Offsets are committed last, when each change of the batch is in the store or has a dead
    letter. After a crash, an error or a rebalance, reading resumes at the committed offsets, or at the store's own if
    those are lower. So each change is applied at least once.

    Applying is idempotent. A change carries its whole row and a version, and a store takes it only if that version is
    above the one that it holds for the key. So a change that comes again, late or from two workers alters nothing.
    """

    def __init__(
        self,
        context: ViewContext,
        topic: Topic,
        generation: Generation,
        replayer: DeleteReplayer,
        superseded: SupersededRecords | None = None,
    ) -> None:
        self.generation = generation
        self._superseded = superseded
        self._context = context
        self.topic = topic
        self._decode = context.feed.decoder(context.view, generation)
        self._dead_letters = DeadLetterQueue(context, generation)
        self._missed_deletes = MissedDeleteDetector(context, topic, generation)
        self._replayer = replayer
        self._state = _ConsumerState.JOINING
        self._assigned: list[int] = []
        self._offsets: dict[int, int] = {}  # while consuming, the next one to apply in each partition
        self._fetch_deadline = 0.0  # when the records in the client's buffer become too old to apply
        self._size = BatchSize(MAX_RECORDS)
        self._read_ahead: Future[_FetchedBatch | None] | None = None
        self._write_cpu_seconds = 0.0  # of the last write that was read ahead of
        self._applied: _FetchedBatch | None = None  # the next fetch frees it, while the store has work again
        self._worked_at = time.monotonic()
        self._is_paused = False  # by `paused`, and not for a seek
        heartbeat = context.kafka.heartbeat_among(len(context.pipeline.views))
        self._consumer = context.kafka.consumer(context.group(generation), defaults=heartbeat)
        self._consumer.subscribe([topic.name], on_assign=self._on_assign, on_revoke=self._on_revoke)

    def step(self, wait_seconds: float) -> None:
        """Applies one batch, if there is one. After an error, the next step reads from the last commit again."""
        try:
            with self._context.kafka.errors():
                is_replaying = self._replayer.step()
                batch = self._next_batch(0 if is_replaying else wait_seconds)
                # After a long pause the records are old, and another instance may have gone far past them.
                if batch is None or time.monotonic() > batch.deadline:
                    self._seek_to_committed()
                elif batch.spans:
                    self._apply_and_commit(batch)
        except BaseException:
            self._rewind()
            self._size.failed()
            raise

    def _apply_and_commit(self, batch: _FetchedBatch) -> None:
        records, spans, decoded, deadline = batch
        began = time.monotonic()
        next_offsets = {partition: span.stop for partition, span in spans.items()}

        # 1. Look for deletes that compaction has removed. This is first, since step 2 may move the store's offsets.
        self._missed_deletes.check(records, spans)

        # 2. Filter and transform the changes, and write them to the store. With a backlog, read ahead meanwhile.
        changes = self._superseded.without(decoded.changes, records) if self._superseded else decoded.changes
        with self._reading_ahead(next_offsets) if len(records) >= READ_AHEAD_RECORDS else nullcontext():
            rejections = self._write(Batch(changes, spans, deadline))
        if self._state is not _ConsumerState.CONSUMING:
            return  # the group has rebalanced, and a commit could move the next owner's offsets back

        # 3. Write a dead letter for each row that was rejected.
        self._dead_letters.update(changes, [*rejections, *decoded.rejections], decoded.unreadable)

        # 4. Commit the offsets. A crash at any point before this only repeats the batch.
        for answer in self._consumer.commit(offsets=self._partitions_at(next_offsets), asynchronous=False):
            if answer.error:
                raise TransientError(f"Kafka did not take our offsets: {answer.error.str()}")
        self._missed_deletes.advance(records, spans)
        self._offsets |= next_offsets
        self._applied, self._worked_at = batch, time.monotonic()
        self._size.succeeded(len(records), self._worked_at - began)

    def review(self) -> None:
        """Does the periodic work. Call it every few seconds."""
        if self._state is not _ConsumerState.CONSUMING:
            return
        self._dead_letters.remove_obsolete_if_due()
        stored = self._context.view.offsets(self.generation)
        if stored is not None and any(stored.get(partition, 0) < at for partition, at in self._offsets.items()):
            log.warning("The store has lost writes. Applying them again", view=self._context.plan.label)
            self._rewind()
        else:
            self._missed_deletes.save_if_due()

    @property
    def longest_review_seconds(self) -> float:
        """How long `review` can wait, while neither the topic nor the store changes."""
        seconds = maintenance_seconds(self._context.kafka.settings.history)
        return min(seconds, self._missed_deletes.longest_unsaved_ms / 1000) if self._assigned else seconds

    @property
    def is_idle(self) -> bool:
        is_placed = self._state in (_ConsumerState.CONSUMING, _ConsumerState.UNASSIGNED)
        return is_placed and time.monotonic() - self._worked_at > IDLE_SECONDS and not self._replayer.is_due

    def has_reached(self, ends: Mapping[int, int]) -> bool:
        """Whether it has applied its own partitions up to these offsets."""
        return all(self._offsets.get(partition, 0) >= ends.get(partition, 0) for partition in self._assigned)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """An idle consumer fetches nothing inside this block. It must still `step`, to stay in its group."""
        partitions = self._partitions_at({partition: self._offsets[partition] for partition in self._assigned})
        try:
            with self._context.kafka.errors():
                self._is_paused = bool(partitions)
                self._consumer.pause(partitions)
                for partition in partitions:  # or librdkafka would choose where to resume
                    self._consumer.seek(partition)
            yield
            if self._is_paused:  # a rebalance or a seek may have ended the pause
                with self._context.kafka.errors():
                    self._consumer.resume(partitions)
                wake_fetchers(self._consumer, self.topic.name, self._assigned)
        except BaseException:
            self._rewind()
            raise

    def close(self) -> None:
        self._is_paused = False
        self._consumer.close()
        if self._superseded:
            self._superseded.close()
        with suppress(CdcError):  # the group has the offsets too
            self._missed_deletes.save_if_moved()

    def _next_batch(self, wait_seconds: float) -> _FetchedBatch | None:
        read_ahead, self._read_ahead = self._read_ahead, None
        match self._state:
            case _ConsumerState.CONSUMING if read_ahead:
                return read_ahead.result()
            case _ConsumerState.ASSIGNED | _ConsumerState.REWINDING:
                # The seek needs the store, which may be down. Unpaused, we would fetch the backlog only to drop it.
                self._consumer.pause([TopicPartition(self.topic.name, partition) for partition in self._assigned])
                wait_seconds = _PAUSED_POLL_SECONDS
            case _ConsumerState.JOINING:
                wait_seconds = min(wait_seconds, _JOINING_POLL_SECONDS)
        return self._fetch(wait_seconds, self._offsets)

    @contextmanager
    def _reading_ahead(self, next_offsets: Mapping[int, int]) -> Iterator[None]:
        """Fetches the next batch in another thread, which has ended when this block has."""
        written, cpu_before = threading.Event(), time.thread_time()

        def fetch() -> _FetchedBatch | None:
            # Reading takes the interpreter, and would leave the store waiting for the write's requests.
            written.wait(max(_LEAST_HEAD_START_SECONDS, self._write_cpu_seconds))
            return self._fetch(0, {**self._offsets, **next_offsets})

        with ThreadPoolExecutor(1) as thread:
            self._read_ahead = thread.submit(fetch)
            try:
                yield
            finally:
                written.set()
                self._write_cpu_seconds = time.thread_time() - cpu_before

    def _fetch(self, wait_seconds: float, starts: Mapping[int, int]) -> _FetchedBatch | None:
        """Polls for the records that follow `starts`. Returns None if the consumer must seek first."""
        self._applied = None
        records, reached = poll_records(self._consumer, wait_seconds, self._size.records)
        if self._state is not _ConsumerState.CONSUMING or (now := time.monotonic()) > self._fetch_deadline:
            return None
        self._fetch_deadline = now + BATCH_LIFETIME_SECONDS
        spans = {partition: span for partition, end in reached.items() if (span := range(starts[partition], end))}
        return _FetchedBatch(records, spans, self._decode(records), self._fetch_deadline)

    def _write(self, batch: Batch) -> list[Rejection]:
        starts = {partition: span.start for partition, span in batch.spans.items()}
        try:
            return self._context.view.apply(self.generation, batch)  # `ShapedView.apply` shapes the rows first
        except TransientError:
            self._replayer.replay_later(starts)
            raise
        finally:
            if time.monotonic() > batch.deadline:
                self._replayer.replay_now(starts)

    def _seek_to_committed(self) -> None:
        if not self._assigned or (self._superseded and not self._superseded.read_some()):
            return
        self._fetch_deadline = time.monotonic() + BATCH_LIFETIME_SECONDS
        self._dead_letters.load()
        positions = self._context.positions(self.topic, self.generation, once=True)
        offsets = {partition: positions.get(partition, 0) for partition in self._assigned}
        self._missed_deletes.resume(offsets)
        # The previous owner may have a write in flight. Not at offset 0, or a first fill would read its topic twice.
        if self._state is _ConsumerState.ASSIGNED and any(offsets.values()):
            self._replayer.replay_later(offsets)
        for partition in self._partitions_at(offsets):
            self._consumer.resume([partition])
            self._consumer.seek(partition)
        wake_fetchers(self._consumer, self.topic.name, offsets)
        self._state, self._offsets = _ConsumerState.CONSUMING, offsets
        self._is_paused, self._worked_at = False, time.monotonic()

    def _rewind(self) -> None:
        if self._state is _ConsumerState.CONSUMING:
            self._state = _ConsumerState.REWINDING

    def _on_assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._assigned, self._is_paused = [each.partition for each in partitions], False
        self._state = _ConsumerState.ASSIGNED if partitions else _ConsumerState.UNASSIGNED
        # They stay paused until the seek, which can fail, as a callback must not. Never assign OFFSET_END: if a seek
        # overtakes the lookup of that, librdkafka looks it up again, and jumps there past unread records.
        at_start = self._partitions_at(dict.fromkeys(self._assigned, 0))
        consumer.assign(at_start)
        consumer.pause(at_start)
        log.info("Partitions assigned", view=self._context.plan.label, partitions=self._assigned)

    def _on_revoke(self, _consumer: Consumer, _partitions: list[TopicPartition]) -> None:
        self._state, self._assigned = _ConsumerState.UNASSIGNED, []
        self._is_paused, self._worked_at = False, time.monotonic()

    def _partitions_at(self, offsets: Mapping[int, int]) -> list[TopicPartition]:
        return [TopicPartition(self.topic.name, partition, offset) for partition, offset in offsets.items()]


class DeadLetterQueue:
    """Writes a dead letter for each row that one generation rejects, and resolves it once the row is applied."""

    def __init__(self, context: ViewContext, generation: Generation) -> None:
        self._context = context
        self._view = context.plan.name
        self._generation = generation
        self._writer = DeadLetterTopic(context.kafka, context.sink_topics)
        self._unresolved: dict[bytes, int] = {}  # the version that was rejected, by key
        self._cleanup = Interval(maintenance_seconds(context.kafka.settings.history))

    def load(self) -> None:
        self._unresolved = {each.key.encode(): each.version or 0 for each in self._read_and_clean()}

    def is_unresolved(self, change: Change) -> bool:
        return self._unresolved.get(change.key) == change.version

    def update(
        self, changes: Iterable[Change], rejections: Iterable[Rejection], unreadable: Mapping[bytes, str]
    ) -> None:
        """Records what became of a batch. Returns once Kafka has acknowledged it."""
        letters = {key: self._letter(listed_key(key).encode(), reason) for key, reason in unreadable.items()}
        letters |= {each.change.key: self._letter(each.change.key, each.reason, each.change) for each in rejections}
        unresolved = self._unresolved
        if not letters and not unresolved:
            return
        # A replay of an older change does not make up for the one that was rejected.
        applied = {each.key for each in changes if each.key in unresolved and each.version >= unresolved[each.key]}
        resolved = applied - letters.keys()
        tombstones: dict[bytes, bytes | None] = {self._letter(key, "").record_key: None for key in resolved}
        self._writer.send(tombstones | {letter.record_key: letter.record_value for letter in letters.values()})
        unresolved |= {letter.key.encode(): letter.version or 0 for letter in letters.values()}
        for key in resolved:
            del unresolved[key]
        if letters:  # keys and reasons hold rows' values, so they are not logged
            remedy = "`cdc dlq list` shows which, and why."
            log.warning("Rows were dead-lettered", view=self._view, rows=len(letters), remedy=remedy)

    def remove_obsolete_if_due(self) -> None:
        """Another generation can be removed at any time, and its dead letters quote rows."""
        if self._cleanup.due():
            self._read_and_clean()

    def _read_and_clean(self) -> list[DeadLetter]:
        """Returns this generation's dead letters, and resolves those of generations that are gone."""
        self._cleanup.restart()
        letters, ours = self._context.dead_letters(), self._generation.id
        if others := [letter for letter in letters if letter.generation != ours]:
            # Listed after the letters were read, or a generation that a rebuild has just made would seem to be gone.
            kept = kept_generation_ids(self._context.view)
            self._writer.send({letter.record_key: None for letter in others if letter.generation not in kept})
        return [letter for letter in letters if letter.generation == ours]

    def _letter(self, key: bytes, reason: str, change: Change | None = None) -> DeadLetter:
        text = key.decode(errors="backslashreplace")
        version, partition = (change.version, change.partition) if change else (None, None)
        generation = self._generation
        return DeadLetter(generation.origin.topic, text, reason, self._view, generation.id, version, partition)
