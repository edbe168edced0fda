"""Measures a connector's topics and a sink's views."""

import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from typing import Generic, NamedTuple, TypeVar

from confluent_kafka import Consumer, KafkaError, TopicPartition

from cdc.errors import CdcError, TransientError
from cdc.health.figures import DeadLetterSummary, TableStatus, ViewStatus
from cdc.health.observer import ViewProgress, no_topic_problem, pending_edit, saved_states, topic_problem, view_progress
from cdc.kafka import topics
from cdc.kafka.checkpoint import HEAD_KEY, Checkpoint, CheckpointHead, SinkCheckpoint, TopicCheckpoint, now_ms
from cdc.kafka.clients import Kafka
from cdc.kafka.dead_letters import DeadLetterTopic
from cdc.kafka.groups import lag
from cdc.kafka.records import Record
from cdc.kafka.topics import Topic
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.reader.loop import other_reader_problem
from cdc.topic_names import InternalTopics
from cdc.worker.context import ViewContext
from cdc.worker.generations import is_edited, restored_warning
from cdc.worker.lifecycle import switch_refusal

SHOWN_LETTERS = 20
TIMED_OUT_SECONDS = 5  # a failure that took this long would take as long for every other view
CAUGHT_UP_SECONDS = 5
RECORD_TIME_SECONDS = 5  # for finding the timestamps of all of a sink's next records

Value = TypeVar("Value")
_TopicOffset = tuple[Topic, int, int]  # with its partition and offset


class ConnectorFigures(NamedTuple):
    """What a connector's checkpoint, topics and dead letters show."""

    checkpoint_ms: int | None
    delay_seconds: float  # from the commit of the last batch's newest change to its checkpoint. 0 if it had none.
    tables: list[TableStatus]
    letters: list[DeadLetterSummary]
    problem: str | None
    notes: list[str]


class ConnectorGauge:
    """Measures a connector's side of Kafka."""

    def __init__(self, pipeline: LoadedPipeline, name: str) -> None:
        self._kafka, names = pipeline.kafka, pipeline.internal_topics(name)
        self._connector = pipeline.connectors[name]
        self._checkpoint = _TimedCheckpoint(pipeline.kafka, names)
        self._lock = threading.RLock()  # the sinks' gauges call `sources` from their own threads
        self._letters = _CachedTopic(pipeline.kafka, names.dead_letters, lambda: _DeadLetterTally(self._kafka, names))

    def sources(self) -> dict[str, TopicCheckpoint]:
        with self._lock:
            return self._checkpoint.catch_up(stable=True).sources()

    def read(self) -> ConnectorFigures:
        with self._lock:
            records, head, delay = self.sources(), self._checkpoint.head(), self._checkpoint.delay_seconds()
        found = topics.describe(self._kafka, records)
        written, letters = topics.total_ends(self._kafka, found.values()), self._letters.current()
        tables, shown = [], [letter for topic in records for letter in letters.newest[topic]]
        for topic, record in records.items():
            count, problem = letters.counts[topic], topic_problem(record, found.get(topic))
            tables.append(TableStatus(record.name, topic, record.refresh, count, problem, written.get(topic)))
        other = other_reader_problem(self._connector, head.definition) if head else None
        notes = self._connector.notes_on(saved_states(records))
        checkpoint_ms = head.ts_ms if head else None
        return ConnectorFigures(checkpoint_ms, delay, tables, shown, str(other) if other else None, notes)

    def close(self) -> None:
        with self._lock:
            self._checkpoint.close()


class SinkFigures(NamedTuple):
    """A sink's views, and their newest dead letters."""

    views: list[ViewStatus]
    letters: list[DeadLetterSummary]


class _MeasuredView(NamedTuple):
    """A view that has a generation, and the next offset of each partition in which it lags."""

    context: ViewContext
    view: ViewStatus
    progress: ViewProgress
    at_ms: int
    behind: list[_TopicOffset]


class SinkGauge:
    """Measures one sink's views. A failure of the store becomes each view's problem, and one of Kafka is raised."""

    def __init__(self, pipeline: LoadedPipeline, sink: str, connectors: Mapping[str, ConnectorGauge]) -> None:
        kafka, names = pipeline.kafka, pipeline.internal_topics(sink)

        def missed_deletes() -> set[tuple[str, str]]:
            with SinkCheckpoint(kafka, names, view="") as checkpoint:
                return checkpoint.catch_up().all_that_missed_deletes()

        self._kafka = kafka
        self._contexts = [ViewContext(pipeline, plan) for plan in pipeline.views if plan.sink == sink]
        self._connectors = {connectors[name] for each in self._contexts if (name := each.plan.source.connector)}
        self._letters = _CachedTopic(kafka, names.dead_letters, lambda: _DeadLetterTally(kafka, names))
        self._missed_deletes = _CachedTopic(kafka, names.checkpoint, missed_deletes)
        self._timestamps: dict[_TopicOffset, int] = {}  # a stalled view is asked about again and again

    def read(self) -> SinkFigures:
        figures = SinkFigures([unmeasured(context.plan) for context in self._contexts], [])
        measured = self._measure_all(figures.views)
        letters, missed = self._letters.current(), self._missed_deletes.current()
        written = self._find_timestamps({offset for each in measured for offset in each.behind})
        for context, view, progress, at_ms, behind in measured:
            owner = (view.name, progress.generation.id)
            if owner in missed:
                progress = progress.with_missed_deletes(context)
            view.problem, view.dead_letters = progress.needs_rebuild, letters.counts[owner]
            if all(offset in written for offset in behind):
                view.lag_seconds = (at_ms - min([at_ms, *(written[offset] or at_ms for offset in behind)])) / 1000
            may_be_refused = view.dead_letters or context.plan.source.foreign
            if may_be_refused and not (view.live or view.problem) and (view.lag_seconds or 0) < CAUGHT_UP_SECONDS:
                view.problem = _switch_problem(context, progress)
            figures.letters.extend(letters.newest[owner])
        return figures

    def close(self) -> None:
        for context in self._contexts:
            context.close()

    def _measure_all(self, views: Sequence[ViewStatus]) -> list[_MeasuredView]:
        found = topics.describe(self._kafka, {view.topic for view in views})
        records = {topic: record for gauge in self._connectors for topic, record in gauge.sources().items()}
        measured, timed_out = [], None
        for context, view in zip(self._contexts, views, strict=True):
            view.problem, began = timed_out, time.monotonic()
            try:
                if not timed_out and (one := _measure(context, view, found.get(view.topic), records.get(view.topic))):
                    measured.append(one)
            except CdcError as error:
                view.problem = str(error)
                if isinstance(error, TransientError) and time.monotonic() - began > TIMED_OUT_SECONDS:
                    timed_out = view.problem
        return measured

    def _find_timestamps(self, offsets: Collection[_TopicOffset]) -> dict[_TopicOffset, int | None]:
        """Finds the time of the first committed record from each offset, or None if there is none. It may miss some."""
        found: dict[_TopicOffset, int | None] = {at: ms for at, ms in self._timestamps.items() if at in offsets}
        if waiting := set(offsets) - found.keys():
            deadline = time.monotonic() + RECORD_TIME_SECONDS
            with self._kafka.errors(), closing(self._kafka.consumer()) as consumer:
                while waiting and time.monotonic() < deadline:
                    # A consumer reads a partition from one offset at a time.
                    by_partition = {(at[0].name, at[1]): at for at in waiting}
                    waiting -= set(by_partition.values())
                    found |= _first_timestamps(consumer, by_partition, deadline)
        self._timestamps = {at: ms for at, ms in found.items() if ms is not None}
        return found


def unmeasured(plan: ViewPlan, problem: str | None = None) -> ViewStatus:
    return ViewStatus(plan.sink, plan.name, plan.source.topic, problem=problem)


def _measure(
    context: ViewContext, view: ViewStatus, topic: Topic | None, record: TopicCheckpoint | None
) -> _MeasuredView | None:
    plan = context.plan
    if (progress := view_progress(context, topic, record)) is None:
        view.note = restored_warning(generations := context.view.generations(), plan)
        view.problem = no_topic_problem(plan) if plan.source.foreign and topic is None else None
        if is_edited(generations, plan):
            view.problem = pending_edit(context)
        return None
    at_ms, at, ends = now_ms(), progress.positions, topics.end_offsets(context.pipeline.kafka, progress.topic)
    view.generation, view.live, view.note = progress.generation.name, progress.generation.live, progress.note
    view.lag, view.applied = lag(at, ends), sum(at.values())
    behind = [(progress.topic, partition, offset) for partition, offset in at.items() if offset < ends[partition]]
    return _MeasuredView(context, view, progress, at_ms, behind)


def _switch_problem(context: ViewContext, progress: ViewProgress) -> str | None:
    try:
        refusal = switch_refusal(context, progress.topic, progress.generation)
    except CdcError as error:
        return str(error)
    return str(refusal) if refusal else None


def _first_timestamps(
    consumer: Consumer, wanted: dict[tuple[str, int], _TopicOffset], deadline: float
) -> dict[_TopicOffset, int | None]:
    found: dict[_TopicOffset, int | None] = {}
    consumer.incremental_assign([TopicPartition(*partition, at[2]) for partition, at in wanted.items()])
    while wanted and time.monotonic() < deadline:
        if (message := consumer.poll(0.1)) is None:
            continue
        partition = message.topic() or "", message.partition() or 0
        if offset := wanted.pop(partition, None):
            consumer.incremental_unassign([TopicPartition(*partition)])
            if (error := message.error()) and error.code() == KafkaError._PARTITION_EOF:
                found[offset] = None
            elif not error and (ms := message.timestamp()[1]) > 0:
                found[offset] = ms
    return found


class _TimedCheckpoint(Checkpoint):
    """A checkpoint that keeps its last two heads, which show how late the last batch was."""

    def __init__(self, kafka: Kafka, names: InternalTopics) -> None:
        super().__init__(kafka, names)
        self._heads: deque[bytes] = deque(maxlen=2)

    def apply(self, record: Record) -> None:
        super().apply(record)
        if record.key == HEAD_KEY and record.value:
            self._heads.append(record.value)

    def clear(self) -> None:
        super().clear()
        self._heads.clear()

    def delay_seconds(self) -> float:
        """A version is its change's commit time, in microseconds."""
        heads = [self.decode(data, CheckpointHead) for data in self._heads]
        if not heads or heads[0].version == heads[-1].version:
            return 0
        return max(0, heads[-1].ts_ms / 1e3 - heads[-1].version / 1e6)


class _CachedTopic(Generic[Value]):
    """A summary of a quiet topic, which is read again only when the topic has changed. It keeps no consumer."""

    def __init__(self, kafka: Kafka, topic: str, read: Callable[[], Value]) -> None:
        self._kafka = kafka
        self._topic = topic
        self._read = read
        self._known: tuple[object, Value] | None = None

    def current(self) -> Value:
        topic = topics.find(self._kafka, self._topic)
        extent = topic and (topic, topics.end_offsets(self._kafka, topic, stable=True))
        if self._known is None or self._known[0] != extent:
            self._known = extent, self._read()
        return self._known[1]


class _DeadLetterTally:
    """The number of unresolved dead letters and the newest few, by topic, or by view and generation."""

    def __init__(self, kafka: Kafka, names: InternalTopics) -> None:
        self.counts: Counter[object] = Counter()
        self.newest: dict[object, deque[DeadLetterSummary]] = defaultdict(lambda: deque(maxlen=SHOWN_LETTERS))
        with DeadLetterTopic(kafka, names) as topic:
            for letter in topic.catch_up(stable=True).unresolved():
                owner = letter.topic if letter.view is None else (letter.view, letter.generation)
                place = letter.topic if letter.view is None else f"{names.component}.{letter.view}"
                self.counts[owner] += 1
                self.newest[owner].append(DeadLetterSummary(place, letter.key, letter.reason, letter.ts_ms))
