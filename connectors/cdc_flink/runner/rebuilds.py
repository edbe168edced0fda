"""Decides when a stream is rebuilt, and finds what history a new build would lack."""

import time
from collections.abc import Mapping
from concurrent.futures import Executor, Future
from contextlib import closing
from functools import partial
from secrets import token_hex

import structlog

from cdc import FatalError, Schema
from cdc.kafka import topic_config, topics
from cdc.kafka.checkpoint import SchemaTopic
from cdc.kafka.clients import Kafka
from cdc.kafka.definitions import DefinitionTopic
from cdc.kafka.records import read_spans
from cdc.retry import Interval
from cdc.settings import digest
from cdc.spill import KeyedSpill
from cdc.topic_names import InternalTopics
from cdc_flink.build import CompiledStream, DeclinedRebuild, StreamBuild, StreamPosition, open_build
from cdc_flink.compiler import compile_stream
from cdc_flink.context import StreamContext
from cdc_flink.inputs import UNUSED_TIME, SettingError, is_built_from, schema_changes
from cdc_flink.runner.input_reader import open_event
from cdc_flink.runner.requests import RequestTopic, StreamRequest

log = structlog.get_logger()

POLL_SECONDS = 1


class AutomaticRebuild:
    """Rebuilds a running stream whose settings have changed, unless its new results would be worse than its old."""

    def __init__(self, context: StreamContext, requests: RequestTopic, thread: Executor) -> None:
        self._context = context
        self._requests = requests
        self._thread = thread
        self._definitions = DefinitionTopic(context.kafka, context.names.pipeline)
        self._digest = digest(context.settings.definition)
        self._poll = Interval(POLL_SECONDS)
        self._tried: Mapping[str, Schema] | None = None
        self._compiling: Future[CompiledStream | str] | None = None

    def step(self, build: StreamBuild, position: StreamPosition, stopped: bool) -> None:
        """Asks for the rebuild as `cdc rebuild` does, or notes in the position why not."""
        context = self._context
        if not (context.rebuilds_itself and self._poll.due() and is_outdated(context, build, position, stopped)):
            return
        if self._compiling is None:
            if (schemas := self._current_schemas()) and schemas != self._tried:
                self._tried, self._compiling = schemas, self._thread.submit(self._compile, schemas)
        elif self._compiling.done():
            outcome, self._compiling = self._compiling.result(), None
            if isinstance(outcome, str):
                log.error("The stream is not rebuilt", because=outcome)
                position.declined = DeclinedRebuild(self._digest, outcome)
            else:
                log.info("Rebuilding the stream")
                self._requests.post(StreamRequest(token_hex(12), rebuild=outcome))

    def _current_schemas(self) -> dict[str, Schema] | None:
        """Returns the inputs' schemas, once this definition is the current one and their readers have applied it."""
        context = self._context
        if self._definitions.read().age_of(context.names.stream, self._digest) != "current":
            return None
        for connector in {each.connector for each in context.upstreams.values() if each.connector.definition}:
            with context.checkpoint(connector.name) as checkpoint:
                head = checkpoint.catch_up(stable=True).head()
            if head is None or self._definitions.age_of(connector.name, head.definition or "") != "current":
                return None
        return context.ready_schemas()

    def _compile(self, schemas: Mapping[str, Schema]) -> CompiledStream | str:
        """Compiles the stream, or returns why it should not be rebuilt."""
        try:
            compiled = compile_stream(self._context, schemas)
        except SettingError as error:
            return f"{error.problem} {error.remedy}".strip()
        return next(iter(lost_history(self._context, compiled)), compiled)


class RequestedRebuild:
    """A rebuild that `cdc rebuild` asks for. It implements `cdc.stream.StreamRebuild`."""

    def __init__(self, context: StreamContext, compiled: CompiledStream) -> None:
        self.schema = compiled.schema(context.names.topic)
        self.warnings = lost_history(context, compiled)
        self._context = context
        self._compiled = compiled
        self._token = token_hex(12)

    def request(self) -> None:
        record = self._context.record(self._context.names.stream, self.schema.topic)
        if record and record.refresh and not record.problem:
            build, ours = open_build(record.state), self._compiled
            if (build.compiled.definition, build.compiled.inputs) == (ours.definition, ours.inputs):
                self._token = build.request
                return
        RequestTopic(self._context.kafka, self._context.names).post(StreamRequest(self._token, rebuild=self._compiled))

    def has_begun(self) -> bool:
        with RequestTopic(self._context.kafka, self._context.names) as requests:
            if StreamRequest(self._token).record_key in requests.catch_up().latest:
                return False
        name = self._context.names.stream
        with self._context.checkpoint(name) as checkpoint:
            record = checkpoint.catch_up().source(self.schema.topic)
        if record is None or open_build(record.state).compiled.definition != self._compiled.definition:
            raise FatalError(f"Another rebuild of {name} has taken the place of this one.")
        return True


def is_outdated(context: StreamContext, build: StreamBuild, position: StreamPosition, stopped: bool) -> bool:
    """Whether a build's settings have changed, or a stream that it reads was rebuilt."""
    if not is_built_from(build.compiled, context.settings):
        return True
    inputs = [each for each in build.compiled.inputs if each.from_stream]
    # A stream replaces its topic before it commits the new schema. A build that was compiled in between stops.
    for each in inputs if stopped else ():
        record = context.record(each.connector, each.schema.topic)
        if record and record.schema and record.schema.key_since != each.schema.key_since:
            return True
    read = [position.inputs[each.name].topic for each in inputs]
    return set(read) != set(topics.describe(context.kafka, {each.name for each in read}).values())


def why_declined(context: StreamContext, position: StreamPosition) -> str | None:
    declined = position.declined
    return declined.reason if declined and declined.definition == digest(context.settings.definition) else None


def lost_history(context: StreamContext, compiled: CompiledStream) -> list[str]:
    """Says what a new build cannot have of its inputs' history."""
    found = []
    for each in compiled.inputs:
        by_arrival = each.clock and each.clock.goes_by_arrival and each.clock.column != UNUSED_TIME
        if each.role in ("table", "rows") and not by_arrival:
            continue  # each row's last state is all that it needs
        ours, kafka = each.schema, context.kafka
        if (topic := topics.find(kafka, ours.topic)) and has_lost_records(kafka, topic):
            found.append(
                f"compaction has removed history from {ours.topic}. Beyond kafka.history it has only each row's last "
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
    """Whether compaction has removed any record. Age alone proves nothing: an append-only table loses none.

    A transaction marker leaves a gap of one offset. So does a removed insert, but then its row first appears as an
    update. A partition that was quiet has further markers, which closed its segments.
    """
    config = topics.configs(kafka, [topic.name])[topic.name]
    untouched_ms = time.time() * 1000 - int(config[topic_config.MIN_LAG])
    rolls = partial(topic_config.most_rolls, kafka.settings.history, config)

    def has_gap(partition: int, end: int) -> bool:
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
                seen.set(record.key, b"")
                expected, last_ms = record.offset + 1, record.ts_ms
        return end - expected > 1 + (rolls(time.time() * 1000 - last_ms) if expected else 0)

    return any(has_gap(*each) for each in topics.end_offsets(kafka, topic, stable=True).items())
