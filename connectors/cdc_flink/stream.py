"""A stream is a connector whose source is other topics."""

import shutil
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from cdc.config.file import validated
from cdc.connector import Connector, Session, SourceStatus, StreamStatus, Survey
from cdc.errors import ConfigError
from cdc.kafka import topics
from cdc.kafka.checkpoint import Checkpoint, TopicCheckpoint
from cdc.kafka.clients import Kafka
from cdc.kafka.dead_letters import DeadLetter
from cdc.pipeline import LoadedPipeline
from cdc.worker.generations import lag
from cdc_flink import context as housekeeping
from cdc_flink.build import CompiledStream, StreamNames, StreamPosition, open_build, open_position
from cdc_flink.check import check_streams, input_schemas
from cdc_flink.cluster import FlinkCluster
from cdc_flink.compiler import compile_stream, query_of
from cdc_flink.context import StreamContext, Upstream, late_letters
from cdc_flink.gate import InputRowKey
from cdc_flink.inputs import StreamConfigError, place_of
from cdc_flink.jvm import running_jvm
from cdc_flink.rebuilds import is_outdated, why_declined
from cdc_flink.requests import RequestWriter, StreamLock, is_locked
from cdc_flink.session import StreamSession
from cdc_flink.settings import FlinkSettings, StreamSettings
from cdc_flink.sql_tables import insert

# JOINED: A stream, as a connector whose source is other topics. So its results are events like any others.

if TYPE_CHECKING:
    from cdc_flink.audit import PostgresAudit


class FlinkStream(Connector):
    def __init__(self, context: StreamContext) -> None:
        self.pipeline, self.name = context.names.pipeline, context.names.stream
        self.context = context
        self.topic = context.names.topic
        self.requester = RequestWriter(context.kafka, context.names)
        self._checkpoint = context.checkpoint(self.name)  # kept, since a monitor asks every second

    def topic_of(self, source: str) -> str | None:
        return self.topic if source == self.name else None

    def check(self, needed: Collection[str], running: Collection[str]) -> Survey:
        return check_streams([self.context], {}, restarting=self.topic in running)

    def open(self) -> Session | None:
        kafka, names = self.context.kafka, self.context.names
        if is_locked(kafka, names):  # joining would disturb its holder
            return None
        with ExitStack() as stack:
            lock = stack.enter_context(closing(StreamLock(kafka, names)))
            if not lock.acquire():
                return None
            stack.pop_all()
        return StreamSession(self.context, lock)

    def send_barrier(self, token: str) -> None:
        self.requester.barrier(token)

    def request_refresh(self, topic: str, keys: Sequence[bytes] | None = None) -> None:
        """The key of an input's row, as a dead letter has it, is passed on to that input's source."""
        of_results, of_inputs = [], defaultdict(list)
        for key in keys or ():
            try:
                row = msgspec.json.decode(key, type=InputRowKey)
                of_inputs[row.input].append(bytes(row.key))
            except msgspec.DecodeError:
                of_results.append(key)
        for name, upstream in self.context.upstreams.items():
            if name in of_inputs:
                upstream.connector.request_refresh(upstream.topic, of_inputs[name])
        if keys is None or of_results:
            self.requester.resend(None if keys is None else of_results)

    def oracle(self, state: bytes, database: sqlite3.Connection, pulse: Callable[[], None]) -> "PostgresAudit":
        """For `verify`, in place of `rows`."""
        from cdc_flink.audit import PostgresAudit  # sqlglot is slow to import

        return PostgresAudit(self.context, open_build(state), database, pulse)

    def late_events(self) -> int:
        head = self._checkpoint.catch_up(stable=True).head()
        return open_position(head.position).counts.late if head else 0

    def status(self) -> SourceStatus:
        context = self.context
        reading, checkpoint = is_locked(context.kafka, context.names), self._checkpoint.catch_up(stable=True)
        head, record = checkpoint.head(), checkpoint.source(self.topic)
        if head is None or record is None:
            inputs = [each.topic for each in context.upstreams.values()]
            return SourceStatus(reading, None, None, stream=StreamStatus(inputs))
        figures = _figures(context.kafka, open_position(head.position))
        return SourceStatus(reading, None, None, stream=figures, problem=self.difference(record))

    def late_letters(self) -> Iterator[DeadLetter]:
        return late_letters(self.context)

    def difference(self, record: TopicCheckpoint) -> str | None:
        build = open_build(record.state)
        if not self.context.difference(build):
            return None
        with self.context.checkpoint(self.name) as checkpoint:
            head = checkpoint.catch_up(stable=True).head()
        declined = why_declined(self.context, open_position(head.position)) if head else None
        return self.context.difference(build, declined)

    def awaits_rebuild(self, checkpoint: Checkpoint) -> bool:
        """Whether a `cdc run` with this file replaces the build that the checkpoint had when it was last read."""
        context, record, head = self.context, checkpoint.source(self.topic), checkpoint.head()
        if not (context.rebuilds_itself and record and head):
            return False
        build, position = open_build(record.state), open_position(head.position)
        if position.inputs.keys() != {each.name for each in build.blueprint.inputs}:
            return True  # it was read while the build was being replaced
        return is_outdated(context, build, position) and not why_declined(context, position)

    def destroy(self) -> list[str]:
        """A cluster's job outlives a `cdc run` that was killed."""
        if not self.context.flink.cluster:
            return []
        cluster = FlinkCluster(self.context.flink.cluster)
        jobs = cluster.live_jobs(self.context.names.builds)
        for job in jobs:
            cluster.cancel(job)
        return [f"Cancelled the Flink job {name}." for name in jobs.values()]

    def remove_builds(self) -> list[str]:
        """With their checkpoints. Returns the topics that were deleted."""
        deleted = housekeeping.remove_builds(self.context)
        deleted += topics.delete(self.context.kafka, [self.context.names.requests])
        with suppress(FileNotFoundError):
            shutil.rmtree(self.context.folder)
        return deleted


def _figures(kafka: Kafka, position: StreamPosition) -> StreamStatus:
    places = position.inputs.values()
    found = topics.describe(kafka, {each.topic.name for each in places})
    same = [each for each in places if found.get(each.topic.name) == each.topic]
    return StreamStatus(
        list(dict.fromkeys(each.topic.name for each in places)),
        sum(lag(each.offsets, topics.end_offsets(kafka, each.topic)) for each in same),
        position.watermark_ms,
        max((time for each in places for time in each.newest_ms.values()), default=None),
        position.held_by,
        checkpoint_ms=position.checkpoint_ms,
        **msgspec.structs.asdict(position.counts),
    )


# JOINED: Makes a pipeline's streams from its file, and ties their mistakes back to it.


def add_streams(pipeline: LoadedPipeline, streams: Mapping[str, object], flink: object) -> None:
    """In the file's order, so that each comes after all that it reads."""
    flink_settings = validated(pipeline.file, FlinkSettings, flink, ("flink",))
    given = {name: validated(pipeline.file, StreamSettings, streams[name], ("streams", name)) for name in streams}
    names_in_order, slots = list(streams), sum(each.parallelism for each in given.values())
    for position, (name, settings) in enumerate(given.items()):
        try:
            upstreams = _upstreams(pipeline, settings, later=names_in_order[position + 1 :])
        except StreamConfigError as mistake:
            raise located(pipeline, name, mistake) from None
        names = StreamNames(pipeline.name, name)
        folder = pipeline.folder / Path(flink_settings.state).expanduser() / names.prefix
        shared = pipeline.connectors, pipeline.rebuilds_itself, slots
        context = StreamContext(names, settings, flink_settings, pipeline.kafka, folder, upstreams, *shared)
        pipeline.streams[name] = pipeline.connectors[name] = FlinkStream(context)


def located(pipeline: LoadedPipeline, stream: str, mistake: StreamConfigError) -> ConfigError:
    return pipeline.file.error(("streams", stream, *mistake.at), mistake.problem, mistake.remedy)


def _upstreams(pipeline: LoadedPipeline, settings: StreamSettings, later: list[str]) -> dict[str, Upstream]:
    upstreams = {}
    for name, given in settings.all_inputs.items():
        at = (*place_of(settings, name), "from")
        if given.source in later:
            raise StreamConfigError(at, "a stream can read only the streams above it.", "Move that one up.")
        try:
            source = pipeline.source(given.source)
        except ConfigError as error:
            raise StreamConfigError(at, error.problem, error.remedy) from None
        upstreams[name] = Upstream(pipeline.connectors[source.connector], source.topic)
    return upstreams


# JOINED: A stream's SQL as people read it.


def scripts(pipeline: LoadedPipeline, only: str | None) -> Iterator[str]:
    """By the columns that the sources have now. Secrets are left out."""
    sources = [each for name, each in pipeline.connectors.items() if name not in pipeline.streams]
    schemas = {topic: schema for each in sources for topic, schema in each.check((), ()).schemas.items()}
    blueprints: dict[str, CompiledStream] = {}
    with running_jvm():
        for name, stream in pipeline.streams.items():
            context = stream.context
            try:
                blueprint = compile_stream(context, input_schemas(context, schemas), blueprints)
            except StreamConfigError as mistake:
                raise located(pipeline, name, mistake) from None
            blueprints[stream.topic], schemas[stream.topic] = blueprint, blueprint.schema(stream.topic)
            if only in (None, name):
                query = insert(
                    query_of(context.settings, blueprint.inputs), blueprint.columns, blueprint.key, blueprint.inputs[0]
                )
                statements = [*context.statements(blueprint, "ID", secrets=False), query]
                early = " The windows that are not final run with early firing on." * blueprint.provisional
                yield f"-- {name}. ID stands for its build.{early}\n" + ";\n\n".join(statements) + ";"
            if only == name:
                return
