"""Watches all the idle views of a sink with a few requests, so that each need not make its own.

An awake view fetches from its topic ten times a second, and reviews its topic, schema and store every two seconds. A
`ViewWatch` stands in for both. It only ever wakes the view, which then finds out for itself what has happened.
"""

import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from cdc.errors import CdcError
from cdc.kafka import topics
from cdc.kafka.checkpoint import SchemaTopic, SinkCheckpoint
from cdc.kafka.definitions import DefinitionTopic
from cdc.kafka.topics import Topic
from cdc.kafka.watcher import TopicWatch, TopicWatcher
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.retry import Interval
from cdc.schema import Schema
from cdc.worker.context import ViewContext

SURVEY_SECONDS = 2
_OVERDUE_SECONDS = 5  # a survey that takes longer is waiting for a server, and the views must show that


class _ReviewInputs(NamedTuple):
    """All that the review of a settled view depends on, apart from its topic and the time."""

    schema: Schema | None
    store: object  # None if the sink has no fingerprint for it
    generation: object  # of a stateless view, which Kafka holds


@dataclass(eq=False)
class ViewWatch(TopicWatch):
    """Also ends when the topic is replaced, or the schema or the store differs from what the first survey found."""

    first_seen: _ReviewInputs | None = None

    @property
    def is_ready(self) -> bool:
        """Once it is, a review of the view stays valid until the watch ends."""
        return self.is_fetching and self.first_seen is not None and not self.ended.is_set()

    @property
    def covers_store(self) -> bool:
        return self.first_seen is not None and self.first_seen.store is not None

    def compare(self, seen: _ReviewInputs) -> None:
        if self.first_seen is None:
            self.first_seen = seen
        elif seen != self.first_seen:
            self.ended.set()


class IdleViewWatcher:
    """Serves the `ViewWatch`es of one sink. `run_surveys` and `topics.run` each need a thread."""

    def __init__(self, pipeline: LoadedPipeline, sink: str, schemas: Mapping[str | None, SchemaTopic]) -> None:
        self.topics = TopicWatcher(pipeline.kafka)
        self._kafka = pipeline.kafka
        self._sink = pipeline.sinks[sink]
        self._schemas = schemas  # by connector
        self._checkpoint = SinkCheckpoint(pipeline.kafka, pipeline.internal_topics(sink), view="")
        self._definitions = DefinitionTopic(pipeline.kafka, pipeline.name)
        self._watches: dict[str, tuple[ViewContext, ViewWatch]] = {}  # each view's newest
        self._describe = Interval(topics.describe_seconds(len(pipeline.views), least=0))
        self._survey_began: float | None = None

    def watch(self, context: ViewContext, topic: Topic, ends: Mapping[int, int]) -> ViewWatch:
        watch = ViewWatch(topic, ends)
        self._watches[context.plan.name] = context, watch
        self.topics.add(watch)
        return watch

    @property
    def is_overdue(self) -> bool:
        return (began := self._survey_began) is not None and time.monotonic() - began > _OVERDUE_SECONDS

    def run_surveys(self, stop: threading.Event) -> None:
        while not stop.wait(SURVEY_SECONDS):
            watches = [(context, watch) for context, watch in self._watches.copy().values() if not watch.ended.is_set()]
            self._survey_began = time.monotonic()
            try:
                if watches:
                    self._survey(watches)
            except CdcError:  # each view meets it too, and reports it
                for _, watch in watches:
                    watch.ended.set()
            self._survey_began = None

    def _survey(self, watches: list[tuple[ViewContext, ViewWatch]]) -> None:
        plans = [context.plan for context, _ in watches]
        if self._describe.due():
            found = topics.describe(self._kafka, {plan.source.topic for plan in plans})
            for _, watch in watches:
                if found.get(watch.topic.name) != watch.topic:
                    watch.ended.set()
        schemas = {name: self._schemas[name].read() for name in {plan.source.connector for plan in plans} if name}
        stores = self._sink.fingerprints([plan.name for plan in plans])
        generations = self._stateless_generations([context.plan for context, _ in watches if context.view.stateless])
        for plan, (_, watch) in zip(plans, watches, strict=True):
            name, connector = plan.source.topic, plan.source.connector
            schema = schemas[connector].newest(name) if connector else None
            watch.compare(_ReviewInputs(schema, stores.get(plan.name), generations.get(plan.name)))

    def _stateless_generations(self, plans: list[ViewPlan]) -> dict[str, object]:
        """What `StatelessStore.generations` reads from Kafka for each."""
        if not plans:
            return {}
        self._checkpoint.catch_up().disconnect()
        current = self._definitions.read().current()
        return {plan.name: (current, self._checkpoint.start(plan.source.topic, plan.name)) for plan in plans}
