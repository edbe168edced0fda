"""Measures a connector's side of Kafka, and holds what the gauge of a sink shares with that."""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Generic, NamedTuple, TypeVar

from cdc.health.figures import DeadLetterSummary, Health, Step, TableStatus
from cdc.health.model import DELAYED_SECONDS
from cdc.health.observer import saved_states, topic_problem
from cdc.kafka import topics
from cdc.kafka.checkpoint import HEAD_KEY, Checkpoint, CheckpointHead, TopicCheckpoint, now_ms
from cdc.kafka.clients import Kafka
from cdc.kafka.dead_letters import DeadLetterTopic, outbox_topic
from cdc.kafka.records import Record
from cdc.kafka.topics import Topic
from cdc.pipeline import LoadedPipeline
from cdc.reader.loop import other_reader_problem
from cdc.topic_names import InternalTopics

SHOWN_LETTERS = 20
BRIEF_REFRESH_SECONDS = 5  # ordinary changes queue some reads too, and those are over before this

Value = TypeVar("Value")


class ConnectorFigures(NamedTuple):
    """What a connector's checkpoint, topics and dead letters show."""

    head: CheckpointHead | None
    delay_seconds: float  # from the commit of the last batch's newest change to its checkpoint. 0 if it had none.
    barrier_ms: int  # when its reader last passed a barrier
    tables: list[TableStatus]
    letters: list[DeadLetterSummary]
    other_settings: str | None  # says so if the reader's settings were not this file's
    notes: list[str]


class ConnectorGauge:
    """Measures a connector's side of Kafka, in the same few requests however many topics it has."""

    def __init__(self, pipeline: LoadedPipeline, name: str) -> None:
        self._kafka, names = pipeline.kafka, pipeline.internal_topics(name)
        self._connector, self._stream = pipeline.connectors[name], pipeline.streams.get(name)
        self._checkpoint, self._outbox = _TimedCheckpoint(pipeline.kafka, names), outbox_topic(names)
        self._lock = threading.RLock()  # the sinks' gauges call `sources` from their own threads
        self._letters = CachedTopic(pipeline.kafka, names.dead_letters, lambda: DeadLetterTally(self._kafka, names))
        self._of_states: dict[str, tuple[bytes, list[str], list[str]]] = {}  # by topic: its state, notes and tables
        self._read_by: dict[str, list[str]] = defaultdict(list)
        for plan in pipeline.views:
            self._read_by[plan.source.topic].append(plan.label)
        for stream in pipeline.streams.values():
            for topic in {each.topic for each in stream.upstreams.values()}:
                self._read_by[topic].append(stream.name)

    def start_from(self, checkpoint: Checkpoint) -> None:
        self._checkpoint.start_from(checkpoint)

    def sources(self) -> Mapping[str, TopicCheckpoint]:
        with self._lock:
            return self._checkpoint.catch_up(stable=True).cached_sources()

    def read(self) -> ConnectorFigures:
        with self._lock:
            records, head, delay = self.sources(), self._checkpoint.head(), self._checkpoint.delay_seconds()
        found = topics.describe(self._kafka, records)
        ends, letters = topics.ends_by_topic(self._kafka, found.values()), self._letters.current()
        self._of_states = {topic: self._of_state(topic, state) for topic, state in saved_states(records).items()}
        tables = []
        for topic, record in records.items():
            health = self._health(record, found.get(topic), head)
            problem = health.problem if health.state == "failing" else topic_problem(record, found.get(topic))
            written = sum(ends[topic].values()) if topic in ends else None
            lineage = self._of_states[topic][2], self._read_by[topic]
            count = letters.counts[topic]
            tables.append(TableStatus(record.name, topic, record.refresh, count, problem, written, *lineage, health))
        if self._outbox not in records and (unsent := letters.counts[self._outbox]):  # they outlast its `outbox`
            tables.append(TableStatus("a former outbox", self._outbox, None, unsent, None))
        shown = [letter for table in tables for letter in letters.newest.get(table.topic, ())]
        other = other_reader_problem(self._connector, head.definition) if head else None
        notes = list(dict.fromkeys(note for _, notes, _ in self._of_states.values() for note in notes))
        barrier_ms = self._checkpoint.barrier_ms
        return ConnectorFigures(head, delay, barrier_ms, tables, shown, str(other) if other else None, notes)

    def close(self) -> None:
        with self._lock:
            self._checkpoint.close()

    def _of_state(self, topic: str, state: bytes) -> tuple[bytes, list[str], list[str]]:
        if (known := self._of_states.get(topic)) and known[0] == state:
            return known
        return state, self._connector.notes_on({topic: state}), self._connector.tables_of(topic, state)

    def _health(self, record: TopicCheckpoint, topic: Topic | None, head: CheckpointHead | None) -> Health:
        step: Step = "stream" if self._stream else "topic"
        name = record.topic.name
        at = self._stream.name if self._stream else name
        if problem := topic_problem(record, topic):
            stream = self._stream
            is_replaced = stream and head and stream.awaits_rebuild(bytes(record.state), bytes(head.position), True)
            return Health("waiting" if is_replaced else "stopped", step, at, problem)
        if topic is None or topic.id != record.topic.id:
            return Health("failing", "topic", name, f"The topic {name} was lost, and has yet to be refilled.")
        if record.is_filling:
            return Health("filling", step, at, f"The topic {name} is being filled.")
        if _is_refreshing(record):
            return Health("refreshing", step, at, f"The topic {name} is being refreshed.")
        return Health()


def _is_refreshing(record: TopicCheckpoint) -> bool:
    """A busy topic may never run out of queued changes, so only the age of the oldest counts."""
    if record.refresh and record.refresh.queued_ms:
        return now_ms() - record.refresh.queued_ms > DELAYED_SECONDS * 1000
    return record.refresh is not None and now_ms() - record.refresh_began_ms > BRIEF_REFRESH_SECONDS * 1000


class _TimedCheckpoint(Checkpoint):
    """A checkpoint that keeps its last two heads, which show how late the last batch was."""

    def __init__(self, kafka: Kafka, names: InternalTopics) -> None:
        super().__init__(kafka, names)
        self.barrier_ms = 0
        self._heads: deque[bytes] = deque(maxlen=2)
        self._sources: dict[str, TopicCheckpoint] | None = None

    def apply(self, record: Record) -> None:
        super().apply(record)
        if record.key != HEAD_KEY:
            self._sources = None
        elif record.value:
            self._heads.append(record.value)
            if b'"barriers":["' in record.value:
                self.barrier_ms = record.ts_ms

    def clear(self) -> None:
        super().clear()
        self._heads.clear()
        self._sources = None

    def cached_sources(self) -> Mapping[str, TopicCheckpoint]:
        if self._sources is None:
            self._sources = self.sources()
        return self._sources

    def delay_seconds(self) -> float:
        """A version is its change's commit time, in microseconds."""
        heads = [self.decode(data, CheckpointHead) for data in self._heads]
        if not heads or heads[0].version == heads[-1].version:
            return 0
        return max(0, heads[-1].ts_ms / 1e3 - heads[-1].version / 1e6)


class CachedTopic(Generic[Value]):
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


class DeadLetterTally:
    """The number of unresolved dead letters and the newest few, by topic, or by view and generation."""

    def __init__(self, kafka: Kafka, names: InternalTopics) -> None:
        self.counts: Counter[object] = Counter()
        self.newest: dict[object, deque[DeadLetterSummary]] = {}
        self.generations: dict[str, set[str]] = {}  # those that have any, by view
        with DeadLetterTopic(kafka, names) as topic:
            for letter in topic.catch_up(stable=True).unresolved():
                owner = letter.topic if letter.view is None else (letter.view, letter.generation)
                place = letter.topic if letter.view is None else f"{names.component}.{letter.view}"
                if letter.view and letter.generation:
                    self.generations.setdefault(letter.view, set()).add(letter.generation)
                self.counts[owner] += 1
                summary = DeadLetterSummary(place, letter.key, letter.reason, letter.ts_ms)
                self.newest.setdefault(owner, deque(maxlen=SHOWN_LETTERS)).append(summary)
