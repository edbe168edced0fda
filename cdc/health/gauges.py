"""Measures a connector's topics and a sink's views."""

import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from typing import Generic, NamedTuple, TypeVar

from confluent_kafka import Consumer, KafkaError, TopicPartition

from cdc.connector import Connector
from cdc.errors import CdcError, TransientError
from cdc.health.figures import DeadLetterSummary, TableStatus, ViewStatus
from cdc.health.observer import (
    ViewProgress,
    no_topic_problem,
    source_problem,
    supply_of,
    view_progress,
    with_missed_deletes,
    with_rebuild_remedy,
)
from cdc.kafka import topics
from cdc.kafka.checkpoint import HEAD_KEY, Checkpoint, CheckpointHead, SinkCheckpoint, TopicCheckpoint, now_ms
from cdc.kafka.clients import Kafka
from cdc.kafka.dead_letters import DeadLetter, DeadLetterTopic
from cdc.kafka.groups import lag
from cdc.kafka.records import Record
from cdc.kafka.topics import Topic
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.reader.loop import other_reader_problem
from cdc.sink import Generation
from cdc.topic_names import InternalTopics
from cdc.worker.context import ViewContext
from cdc.worker.feed import FeedDescription
from cdc.worker.generations import edit_problem, is_edited, restored_warning
from cdc.worker.switch import switch_refusal

# JOINED: What a gauge needs of our quiet topics: dead letters and notes. It keeps a digest, and no consumer.

SHOWN_LETTERS = 20

Value = TypeVar("Value")
Owner = str | tuple[str, str | None]  # a topic, or a view and its generation


class _CachedTopic(Generic[Value]):
    """Reads a topic again only if it has changed."""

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


class _DeadLetterTally(NamedTuple):
    counts: Counter[Owner]
    newest: dict[Owner, deque[DeadLetter]]

    def shown(self, owner: Owner, place: str) -> list[DeadLetterSummary]:
        return [DeadLetterSummary(place, each.key, each.reason, each.ts_ms) for each in self.newest.get(owner, ())]


def letters_digest(kafka: Kafka, names: InternalTopics) -> _CachedTopic[_DeadLetterTally]:
    def read() -> _DeadLetterTally:
        letters = _DeadLetterTally(Counter(), defaultdict(lambda: deque(maxlen=SHOWN_LETTERS)))
        with DeadLetterTopic(kafka, names) as topic:
            for letter in topic.catch_up(stable=True).unresolved():
                owner = letter.topic if letter.view is None else (letter.view, letter.generation)
                letters.counts[owner] += 1
                letters.newest[owner].append(letter)
        return letters

    return _CachedTopic(kafka, names.dead_letters, read)


def missed_deletes_digest(kafka: Kafka, names: InternalTopics) -> _CachedTopic[set[tuple[str, str]]]:
    def read() -> set[tuple[str, str]]:
        with SinkCheckpoint(kafka, names, view="") as notes:
            return notes.catch_up().all_that_missed_deletes()

    return _CachedTopic(kafka, names.checkpoint, read)


# JOINED: Finds when the first record at or after an offset was written, which gives a lag in seconds.

RECORD_TIME_SECONDS = 5


class _TopicOffset(NamedTuple):
    topic: Topic
    partition: int
    offset: int


class _RecordTimes:
    def __init__(self, kafka: Kafka) -> None:
        self._kafka = kafka
        self._known: dict[_TopicOffset, int] = {}  # a view that stands still is asked about again and again

    def find(self, spots: Collection[_TopicOffset]) -> dict[_TopicOffset, int | None]:
        """Milliseconds, or None where no committed record follows. A spot that cannot be told is left out."""
        found: dict[_TopicOffset, int | None] = {spot: self._known[spot] for spot in spots if spot in self._known}
        if waiting := set(spots) - found.keys():
            deadline = time.monotonic() + RECORD_TIME_SECONDS
            with self._kafka.errors(), closing(self._kafka.consumer()) as consumer:
                while waiting and time.monotonic() < deadline:
                    # A consumer is at one offset of a partition at a time.
                    turn = {(spot.topic.name, spot.partition): spot for spot in waiting}
                    waiting -= set(turn.values())
                    found |= _first_records(consumer, turn, deadline)
        self._known = {spot: ms for spot, ms in found.items() if ms is not None}
        return found


def _first_records(
    consumer: Consumer, turn: dict[tuple[str, int], _TopicOffset], deadline: float
) -> dict[_TopicOffset, int | None]:
    found: dict[_TopicOffset, int | None] = {}
    consumer.incremental_assign([TopicPartition(each.topic.name, *each[1:]) for each in turn.values()])
    while turn and time.monotonic() < deadline:
        if (message := consumer.poll(0.1)) is None:
            continue
        if spot := turn.pop((message.topic() or "", message.partition() or 0), None):
            consumer.incremental_unassign([TopicPartition(spot.topic.name, spot.partition)])
            if (error := message.error()) and error.code() == KafkaError._PARTITION_EOF:
                found[spot] = None
            elif not error and (ms := message.timestamp()[1]) > 0:
                found[spot] = ms
    return found


# JOINED: Measures a connector's side of Kafka: its checkpoint, its topics and its dead letters.


class ConnectorFigures(NamedTuple):
    checkpoint_ms: int | None
    delay_seconds: float  # from the commit of the last batch's newest change to its checkpoint. 0 if it had none.
    tables: list[TableStatus]
    letters: list[DeadLetterSummary]
    problem: str | None
    notes: list[str]


class _TimedCheckpoint(Checkpoint):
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


class ConnectorGauge:
    def __init__(self, kafka: Kafka, connector: Connector) -> None:
        names = InternalTopics(connector.pipeline, connector.name)
        self._kafka = kafka
        self._connector = connector
        self._checkpoint = _TimedCheckpoint(kafka, names)
        self._turn = threading.RLock()  # the sinks' gauges ask for `sources` from their own threads
        self._letters = letters_digest(kafka, names)

    def sources(self) -> dict[str, TopicCheckpoint]:
        with self._turn:
            return self._checkpoint.catch_up(stable=True).sources()

    def read(self) -> ConnectorFigures:
        with self._turn:
            records, head, delay = self.sources(), self._checkpoint.head(), self._checkpoint.delay_seconds()
        found = topics.describe(self._kafka, records)
        written, letters = topics.total_ends(self._kafka, found.values()), self._letters.current()
        tables = [
            TableStatus(
                record.name,
                topic,
                record.refresh,
                letters.counts[topic],
                source_problem(record, found.get(topic)),
                written.get(topic),
            )
            for topic, record in records.items()
        ]
        shown = [letter for topic in records for letter in letters.shown(topic, topic)]
        problem = other_reader_problem(self._connector, head.definition) if head else None
        notes = self._connector.notes_on({topic: bytes(record.state) for topic, record in records.items()})
        return ConnectorFigures(
            head.ts_ms if head else None, delay, tables, shown, str(problem) if problem else None, notes
        )

    def close(self) -> None:
        with self._turn:
            self._checkpoint.close()


# JOINED: Measures the views of one sink. Trouble with the store is each view's problem, and trouble with Kafka is rais

TIMED_OUT_SECONDS = 5  # a failure that took this long would take as long for every other view
CAUGHT_UP_SECONDS = 5


class SinkFigures(NamedTuple):
    views: list[ViewStatus]
    letters: list[DeadLetterSummary]


class _Measure(NamedTuple):
    context: ViewContext
    view: ViewStatus
    standing: ViewProgress
    at_ms: int
    behind: list[_TopicOffset]


def unmeasured(plan: ViewPlan, problem: str | None = None) -> ViewStatus:
    return ViewStatus(plan.sink, plan.name, plan.source.topic, problem=problem)


def _refusal(context: ViewContext, standing: ViewProgress) -> str | None:
    try:
        refusal = switch_refusal(context, standing.topic, standing.generation)
    except CdcError as error:
        return str(error)
    return str(refusal) if refusal else None


class SinkGauge:
    def __init__(self, pipeline: LoadedPipeline, sink: str, logs: Mapping[str, ConnectorGauge]) -> None:
        self._kafka = kafka = pipeline.kafka
        self._contexts = [ViewContext(pipeline, plan) for plan in pipeline.views if plan.sink == sink]
        self._logs = [logs[name] for name in {each.plan.source.connector for each in self._contexts} if name]
        self._letters = letters_digest(kafka, pipeline.internal_topics(sink))
        self._missed_deletes = missed_deletes_digest(kafka, pipeline.internal_topics(sink))
        self._times = _RecordTimes(kafka)

    def read(self) -> SinkFigures:
        views = [unmeasured(context.plan) for context in self._contexts]
        measures = self._measure_all(views)
        letters, missed = self._letters.current(), self._missed_deletes.current()
        written = self._times.find([spot for measure in measures for spot in measure.behind])
        shown = []
        for context, view, standing, at_ms, behind in measures:
            owner = (view.name, standing.generation.id)
            if owner in missed:
                standing = with_missed_deletes(standing, context)
            view.problem, view.dead_letters = standing.needs_rebuild, letters.counts[owner]
            if all(spot in written for spot in behind):
                view.lag_seconds = (at_ms - min([at_ms, *(written[spot] or at_ms for spot in behind)])) / 1000
            may_be_refused = view.dead_letters or context.plan.source.foreign
            if may_be_refused and not (view.live or view.problem) and (view.lag_seconds or 0) < CAUGHT_UP_SECONDS:
                view.problem = _refusal(context, standing)
            shown += letters.shown(owner, view.label)
        return SinkFigures(views, shown)

    def close(self) -> None:
        for context in self._contexts:
            context.close()

    def _measure_all(self, views: list[ViewStatus]) -> list[_Measure]:
        found = topics.describe(self._kafka, {view.topic for view in views})
        records = {topic: record for log in self._logs for topic, record in log.sources().items()}
        measures, timed_out = [], None
        for context, view in zip(self._contexts, views, strict=True):
            view.problem, began = timed_out, time.monotonic()
            try:
                if not timed_out and (one := self._measure(context, view, found.get(view.topic), records)):
                    measures.append(one)
            except CdcError as error:
                view.problem = str(error)
                if isinstance(error, TransientError) and time.monotonic() - began > TIMED_OUT_SECONDS:
                    timed_out = view.problem
        return measures

    def _measure(
        self, context: ViewContext, view: ViewStatus, topic: Topic | None, records: Mapping[str, TopicCheckpoint]
    ) -> _Measure | None:
        plan = context.plan

        def supply(topic: Topic, generations: Sequence[Generation]) -> FeedDescription | None:
            if plan.source.foreign:
                return context.feed.describe(topic, generations)
            return supply_of(records.get(topic.name), topic)

        if (standing := view_progress(context, topic, supply)) is None:
            view.note = restored_warning(generations := context.view.generations(), plan)
            view.problem = no_topic_problem(plan) if plan.source.foreign and topic is None else None
            if is_edited(generations, plan):
                view.problem = with_rebuild_remedy(context, edit_problem(plan))
            return None
        at_ms, at, ends = now_ms(), standing.positions, topics.end_offsets(self._kafka, standing.topic)
        view.generation, view.live, view.note = standing.generation.name, standing.generation.live, standing.note
        view.lag, view.applied = lag(at, ends), sum(at.values())
        behind = [
            _TopicOffset(standing.topic, number, offset) for number, offset in at.items() if offset < ends[number]
        ]
        return _Measure(context, view, standing, at_ms, behind)
