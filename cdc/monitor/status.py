"""A pipeline's state at one moment. A server that is away becomes a problem in the report, not an error."""

from collections import Counter

from msgspec import Struct

from cdc.config.pipeline import Pipeline, ViewPlan
from cdc.connector import Progress, StreamStatus
from cdc.errors import CdcError
from cdc.log import topics
from cdc.log.dead_letters import DeadLetter
from cdc.monitor.observer import Observer, no_topic_problem
from cdc.worker.generations import restoration
from cdc.worker.positions import lag


class TableStatus(Struct):
    name: str
    topic: str
    refresh: Progress | None
    dead_letters: int
    problem: str | None


class ConnectorStatus(Struct):
    name: str
    reading: bool = False
    behind_bytes: int | None = None
    held_bytes: int | None = None
    checkpoint_ms: int | None = None
    tables: list[TableStatus] = []
    notes: list[str] = []
    problem: str | None = None
    stream: StreamStatus | None = None


class ViewStatus(Struct):
    sink: str
    name: str
    topic: str
    generation: str | None = None
    live: bool = False
    lag: int | None = None
    dead_letters: int = 0
    problem: str | None = None
    note: str | None = None


class Status(Struct):
    pipeline: str
    connectors: list[ConnectorStatus]
    views: list[ViewStatus]

    @property
    def healthy(self) -> bool:
        parts: list[TableStatus | ViewStatus] = [*self.views, *(t for each in self.connectors for t in each.tables)]
        readers = all(each.reading and not each.problem for each in self.connectors)
        set_up = all(view.generation for view in self.views)
        return readers and set_up and not any(part.problem or part.dead_letters for part in parts)


def status(pipeline: Pipeline) -> Status:
    with Observer(pipeline) as observer:
        connectors = [_connector_status(observer, name) for name in pipeline.connectors]
        views = [ViewStatus(plan.sink, plan.name, plan.source.topic) for plan in pipeline.views]
        try:
            for connector in connectors:
                _add_checkpoint(observer, connector)
            letters = {sink: observer.dead_letters(sink, settled=True) for sink in pipeline.sinks}
        except CdcError as error:  # held WAL matters most while Kafka is away
            parts: list[ConnectorStatus | ViewStatus] = [*connectors, *views]
            for part in parts:
                part.problem = part.problem or str(error)
        else:
            for plan, view in zip(pipeline.views, views, strict=True):
                _add_standing(observer, plan, view, letters[plan.sink])
    return Status(pipeline.name, connectors, views)


def _connector_status(observer: Observer, name: str) -> ConnectorStatus:
    try:
        source = observer.pipeline.connectors[name].status()
    except CdcError as error:
        return ConnectorStatus(name, problem=str(error))
    return ConnectorStatus(
        name, source.reading, source.behind_bytes, source.held_bytes, notes=source.notes, stream=source.stream
    )


def _add_checkpoint(observer: Observer, connector: ConnectorStatus) -> None:
    checkpoint = observer.checkpoints[connector.name].catch_up(settled=True)
    head, records = checkpoint.head(), checkpoint.sources()
    found = topics.describe(observer.pipeline.kafka, records)
    letters = Counter(letter.topic for letter in observer.dead_letters(connector.name, settled=True))
    connector.checkpoint_ms = head.ts_ms if head else None
    connector.tables = [
        TableStatus(
            record.name, topic, record.refresh, letters[topic], observer.source_problem(record, found.get(topic))
        )
        for topic, record in records.items()
    ]


def _add_standing(observer: Observer, plan: ViewPlan, view: ViewStatus, letters: list[DeadLetter]) -> None:
    try:
        if standing := observer.standing(plan):
            generation = standing.generation
            view.generation, view.live, view.problem = generation.name, generation.live, standing.needs_rebuild
            view.note = standing.note
            view.lag = lag(standing.positions, topics.end_offsets(observer.pipeline.kafka, standing.topic))
            view.dead_letters = sum((each.view, each.generation) == (plan.name, generation.id) for each in letters)
        else:
            view.note = restoration(observer.views[plan].generations(), plan)
            if plan.source.foreign and observer.topic(plan) is None:
                view.problem = no_topic_problem(plan)
    except CdcError as error:
        view.problem = str(error)
