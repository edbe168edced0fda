"""Rebuilds an edited stream, unless its inputs have lost history that it needs."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future
from contextlib import closing
from functools import partial

import structlog

from cdc.errors import FatalError
from cdc.kafka import topic_config, topics
from cdc.kafka.checkpoint import SchemaTopic
from cdc.kafka.clients import Kafka
from cdc.kafka.definitions import DefinitionTopic
from cdc.kafka.records import read_spans
from cdc.retry import Interval
from cdc.schema import Schema
from cdc.settings import digest
from cdc.topic_names import InternalTopics
from cdc_flink.build import CompiledStream, DeclinedRebuild, StreamBuild, StreamPosition, open_build
from cdc_flink.compiler import compile_stream, input_records, settled_schemas
from cdc_flink.context import StreamContext
from cdc_flink.input_reader import KeyedSpill, open_event
from cdc_flink.inputs import UNUSED_TIME, StreamConfigError, is_built_from, schema_changes
from cdc_flink.requests import RequestWriter

# JOINED: Finds out what a new build cannot have of its inputs' history.


def lost_history(context: StreamContext, blueprint: CompiledStream) -> list[str]:
    found = []
    for each in blueprint.inputs:
        by_arrival = each.clock and each.clock.goes_by_arrival and each.clock.column != UNUSED_TIME
        if each.role in ("table", "rows") and not by_arrival:
            continue  # each row's last state is all that it needs
        ours, kafka = each.schema, context.kafka
        if (topic := topics.find(kafka, ours.topic)) and has_lost_records(kafka, topic):
            found.append(
                f"compaction has thinned the history in {ours.topic}. Beyond kafka.history it has only each row's last "
                "state, and no deleted row, so results for that time may differ from those of the first run."
            )
        with SchemaTopic(kafka, InternalTopics(context.names.pipeline, each.connector)) as schemas:
            schemas.catch_up()
            earlier = (schemas.get(ours.topic, number) for number in range(1, ours.id))
            changes = [change for schema in earlier if schema for change in schema_changes(each, schema, exactly=False)]
        if changes and not each.from_stream:
            found.append(
                f"the history in {ours.topic} is usable only since {changes[-1]} was added or changed. Of the time "
                "before, the stream gets each row as it was then, dated at that commit, and no deleted row."
            )
    return list(dict.fromkeys(found))


def has_lost_records(kafka: Kafka, topic: topics.Topic) -> bool:
    """Age alone proves nothing: a table that is only added to loses none.

    A marker leaves a gap of one offset. So does a removed insert, but then its row first appears as an update. A
    partition that was quiet has further markers, which closed its segments.
    """
    config = topics.configs(kafka, [topic.name])[topic.name]
    untouched_ms = time.time() * 1000 - int(config[topic_config.MIN_LAG])
    rolls = partial(topic_config.most_rolls, kafka.settings.history, config)
    ends = topics.end_offsets(kafka, topic, stable=True)
    return any(_has_lost_records(kafka, topic, number, end, untouched_ms, rolls) for number, end in ends.items())


def _has_lost_records(
    kafka: Kafka, topic: topics.Topic, partition: int, end: int, untouched_ms: float, rolls: Callable[[float], int]
) -> bool:
    expected = last_ms = 0
    with closing(KeyedSpill()) as seen, closing(read_spans(kafka, topic.name, {partition: range(end)})) as batches:
        for record in (each for records, _ in batches for each in records):
            if record.offset - expected > (1 + rolls(record.ts_ms - last_ms) if expected else 0):
                return True
            if record.ts_ms > untouched_ms:
                return False
            event = open_event(record)
            if (event is None or event.op in "ud") and seen.get(record.key) is None:
                return True
            seen.put([(record.key, b"", 0, 0)])
            expected, last_ms = record.offset + 1, record.ts_ms
    return end - expected > 1 + (rolls(time.time() * 1000 - last_ms) if expected else 0)


# JOINED: Rebuilds a stream whose settings have changed, unless its new results would be worse than those it has.

log = structlog.get_logger()

LOOK_SECONDS = 1


def is_outdated(context: StreamContext, build: StreamBuild, position: StreamPosition) -> bool:
    """Its settings have changed, or a stream that it reads was rebuilt."""
    if not is_built_from(build.blueprint, context.settings):
        return True
    read = [position.inputs[each.name].topic for each in build.blueprint.inputs if each.from_stream]
    return set(read) != set(topics.describe(context.kafka, {each.name for each in read}).values())


def why_declined(context: StreamContext, position: StreamPosition) -> str | None:
    declined = position.declined
    return declined.reason if declined and declined.definition == digest(context.settings.definition) else None


class AutomaticRebuild:
    def __init__(self, context: StreamContext, thread: Executor) -> None:
        self._context = context
        self._thread = thread
        self._definitions = DefinitionTopic(context.kafka, context.names.pipeline)
        self._digest = digest(context.settings.definition)
        self._look = Interval(LOOK_SECONDS)
        self._tried: Mapping[str, Schema] | None = None
        self._compiled: Future[CompiledStream | str] | None = None

    def step(self, build: StreamBuild, position: StreamPosition) -> None:
        """Asks for the rebuild as `cdc rebuild` does, or notes in the position why not."""
        if not (self._context.rebuilds_itself and self._look.due() and is_outdated(self._context, build, position)):
            return
        if self._compiled is None:
            if (schemas := self._current_schemas()) and schemas != self._tried:
                self._tried, self._compiled = schemas, self._thread.submit(self._compile, schemas)
        elif self._compiled.done():
            outcome, self._compiled = self._compiled.result(), None
            if isinstance(outcome, str):
                log.error("The stream is not rebuilt", because=outcome)
                position.declined = DeclinedRebuild(self._digest, outcome)
            else:
                log.info("Rebuilding the stream")
                RequestWriter(self._context.kafka, self._context.names).rebuild(outcome)

    def _current_schemas(self) -> dict[str, Schema] | None:
        """Of the inputs, once this definition is the current one and their readers have carried it out."""
        context = self._context
        if self._definitions.read().age_of(context.names.stream, self._digest) != "current":
            return None
        for connector in {each.connector for each in context.upstreams.values() if each.connector.definition}:
            with context.checkpoint(connector.name) as checkpoint:
                head = checkpoint.catch_up(stable=True).head()
            if head is None or self._definitions.age_of(connector.name, head.definition or "") != "current":
                return None
        return settled_schemas(input_records(context))

    def _compile(self, schemas: Mapping[str, Schema]) -> CompiledStream | str:
        """Or why not."""
        try:
            blueprint = compile_stream(self._context, schemas)
        except StreamConfigError as mistake:
            return f"{mistake.problem} {mistake.remedy}".strip()
        return next(iter(lost_history(self._context, blueprint)), blueprint)


class RequestedRebuild:
    """Implements `cdc.stream.StreamRebuild`, for `cdc rebuild`."""

    def __init__(self, context: StreamContext, blueprint: CompiledStream) -> None:
        self.schema = blueprint.schema(context.names.topic)
        self.warnings = lost_history(context, blueprint)
        self._context = context
        self._blueprint = blueprint
        self._requests = RequestWriter(context.kafka, context.names)

    def request(self) -> None:
        record = self._context.record(self._context.names.stream, self.schema.topic)
        if record and record.refresh and not record.problem:
            build, ours = open_build(record.state), self._blueprint
            if (build.blueprint.definition, build.blueprint.inputs) == (ours.definition, ours.inputs):
                self._token = build.request
                return
        self._token = self._requests.rebuild(self._blueprint)

    def has_begun(self) -> bool:
        if self._requests.is_standing(self._token):
            return False
        name = self._context.names.stream
        with self._context.checkpoint(name) as checkpoint:
            record = checkpoint.catch_up().source(self.schema.topic)
        if record is None or open_build(record.state).blueprint.definition != self._blueprint.definition:
            raise FatalError(f"Another rebuild of {name} has taken the place of this one.")
        return True
