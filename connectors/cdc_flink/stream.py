"""The plugin. A stream is a connector whose source is other topics, so its results are events like any others."""

import shutil
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path
from secrets import token_hex

import msgspec

from cdc import ConfigError, FatalError, Schema, Session, SourceStatus, Survey
from cdc.config.file import validated
from cdc.connector import StreamStatus
from cdc.kafka import topics
from cdc.kafka.checkpoint import now_ms
from cdc.kafka.groups import GroupOffsets, groups_with_members
from cdc.kafka.record_times import RecordTimes, TopicOffset
from cdc.kafka.topics import Topic
from cdc.pipeline import LoadedPipeline
from cdc.settings import digest
from cdc.stream import Stream, StreamAudit, StreamEngine, StreamRebuild, Upstream
from cdc_flink.build import CompiledStream, StreamBuild, StreamNames, StreamPosition, open_build, open_position
from cdc_flink.check import check_streams, input_schemas
from cdc_flink.cluster import FlinkCluster
from cdc_flink.compiler import compile_stream, query_of, reads_as_events, require_final_events
from cdc_flink.context import StreamContext
from cdc_flink.inputs import SettingError, place_of
from cdc_flink.jvm import running_jvm, tuned_for_jobs
from cdc_flink.runner.gate import InputRowKey
from cdc_flink.runner.rebuilds import RequestedRebuild, is_outdated, why_declined
from cdc_flink.runner.requests import RequestTopic, StreamLock, StreamRequest
from cdc_flink.runner.session import StreamSession
from cdc_flink.settings import FlinkSettings, StreamSettings, milliseconds
from cdc_flink.tables import insert


class FlinkStreams(StreamEngine):
    """All of a pipeline's streams, in the file's order."""

    Settings = FlinkSettings
    StreamSettings = StreamSettings
    pipeline: LoadedPipeline

    def load(self, streams: Mapping[str, object], settings: object) -> Iterator[Stream]:
        pipeline, file = self.pipeline, self.pipeline.file
        flink = validated(file, FlinkSettings, settings, ("flink",))
        given = {name: validated(file, StreamSettings, streams[name], ("streams", name)) for name in streams}
        shared = pipeline.connectors, pipeline.rebuilds_itself, sum(each.parallelism for each in given.values())
        self._contexts: dict[str, StreamContext] = {}
        for name, own in given.items():
            with self._located(name):
                upstreams = _upstreams(pipeline, own, later=given.keys() - {name, *self._contexts})
            names = StreamNames(pipeline.name, name)
            folder = pipeline.folder / Path(flink.state).expanduser() / names.prefix
            self._contexts[name] = StreamContext(names, own, flink, pipeline.kafka, folder, upstreams, *shared)
            yield FlinkStream(self._contexts[name])

    def check(self, names: Collection[str], schemas: Mapping[str, Schema], restarting: bool) -> Survey:
        return check_streams([self._contexts[name] for name in names], schemas, restarting)

    def scripts(self, only: str | None) -> Iterator[str]:
        sources = [each for name, each in self.pipeline.connectors.items() if name not in self._contexts]
        schemas = {topic: schema for each in sources for topic, schema in each.check((), ()).schemas.items()}
        earlier: dict[str, CompiledStream] = {}
        with running_jvm() as jvm:
            for name, context in self._contexts.items():
                with self._located(name):
                    compiled = compile_stream(context, input_schemas(context, schemas), earlier)
                topic, inputs = context.names.topic, compiled.inputs
                earlier[topic], schemas[topic] = compiled, compiled.schema(topic)
                if only in (None, name):
                    query = insert(query_of(jvm, context.settings, inputs), compiled.columns, compiled.key, inputs[0])
                    statements = [*context.tables("ID", secrets=False).statements(compiled), query]
                    early = " The windows that are not final run with early firing on." * compiled.provisional
                    yield f"-- {name}. ID stands for its build.{early}\n" + ";\n\n".join(statements) + ";"
                if only == name:
                    return

    def running(self, count: int) -> AbstractContextManager[None]:
        return tuned_for_jobs(count)

    @contextmanager
    def prepare_rebuild(self, name: str) -> Iterator[StreamRebuild]:
        context = self._contexts[name]
        if not (schemas := context.ready_schemas()):
            raise FatalError(f"An input of {name} has yet to be filled.", "`cdc run` fills it. Try again after that.")
        with running_jvm():
            with self._located(name):
                compiled = compile_stream(context, schemas)
            for later in self._contexts.values():
                for input_name, upstream in later.upstreams.items():
                    if upstream.topic == context.names.topic and reads_as_events(later, input_name):
                        with self._located(later.names.stream):
                            require_final_events(later, input_name, compiled)
            yield RequestedRebuild(context, compiled)

    @contextmanager
    def _located(self, name: str) -> Iterator[None]:
        """Gives an error in that stream's settings its line in the file."""
        try:
            yield
        except SettingError as error:
            raise self.pipeline.file.error(("streams", name, *error.at), error.problem, error.remedy) from None


class FlinkStream(Stream):
    """One entry under `streams:`."""

    def __init__(self, context: StreamContext) -> None:
        names = context.names
        self.pipeline, self.name, self.topic = names.pipeline, names.stream, names.topic
        self.requests_topic, self.build_prefix = names.requests, names.builds
        self.upstreams, self.digest = context.upstreams, digest(context.settings.definition)
        self.context = context
        self._requests = RequestTopic(context.kafka, names)
        self._checkpoint = context.checkpoint(self.name)  # kept, since a monitor asks every second
        self._gauge = StreamGauge(context)

    def topic_of(self, source: str) -> str | None:
        return self.topic if source == self.name else None

    def check(self, needed: Collection[str], running: Collection[str]) -> Survey:
        return check_streams([self.context], {}, restarting=self.topic in running)

    def is_running(self) -> bool:
        return self.context.names.lock in groups_with_members(self.context.kafka)

    def open(self) -> Session | None:
        if self.is_running():  # joining the lock's group would disturb its holder
            return None
        with ExitStack() as stack:
            lock = stack.enter_context(closing(StreamLock(self.context.kafka, self.context.names)))
            if not lock.acquire():
                return None
            stack.pop_all()
        return StreamSession(self.context, lock)

    def send_barrier(self, token: str) -> None:
        self._requests.post(StreamRequest(token))

    def request_refresh(self, topic: str, keys: Sequence[bytes] | None = None) -> None:
        """The key of an input's row, as a dead letter has it, is passed on to that input's source."""
        of_results, of_inputs = [], defaultdict(list)
        for key in keys or ():
            if row := InputRowKey.parse(key):
                of_inputs[row.input].append(bytes(row.key))
            else:
                of_results.append(key)
        for name, upstream in self.upstreams.items():
            if name in of_inputs:
                upstream.connector.request_refresh(upstream.topic, of_inputs[name])
        if keys is None or of_results:
            self._requests.post(StreamRequest(token_hex(12), resend=True, keys=None if keys is None else of_results))

    def audit(
        self,
        state: bytes,
        database: sqlite3.Connection,
        check_cancelled: Callable[[], None],
        pace: Callable[[int], None],
    ) -> StreamAudit:
        from cdc_flink.audit import PostgresAudit  # sqlglot is slow to import

        return PostgresAudit(self.context, open_build(state), database, check_cancelled, pace)

    def late_events(self) -> int:
        head = self._checkpoint.catch_up(stable=True).head()
        return open_position(head.position).counts.late if head else 0

    def late_topic(self) -> str | None:
        return self.context.names.of_build(build.id).late if (build := self.context.build()) else None

    def status(self) -> SourceStatus:
        running, checkpoint = self.is_running(), self._checkpoint.catch_up(stable=True)
        head, record = checkpoint.head(), checkpoint.source(self.topic)
        if head is None or record is None:
            return SourceStatus(running, None, None, stream=StreamStatus([e.topic for e in self.upstreams.values()]))
        figures = self._gauge.read(open_build(bytes(record.state)), open_position(head.position))
        return SourceStatus(running, None, None, stream=figures, problem=self.difference(bytes(record.state)))

    def difference(self, state: bytes) -> str | None:
        build = open_build(state)
        if not self.context.difference(build):
            return None
        with self.context.checkpoint(self.name) as checkpoint:
            head = checkpoint.catch_up(stable=True).head()
        declined = why_declined(self.context, open_position(head.position)) if head else None
        return self.context.difference(build, declined)

    def awaits_rebuild(self, state: bytes, position: bytes, stopped: bool) -> bool:
        if not self.context.rebuilds_itself:
            return False
        build, at = open_build(state), open_position(position)
        if at.inputs.keys() != {each.name for each in build.compiled.inputs}:
            return True  # the checkpoint was read while the build was being replaced
        return is_outdated(self.context, build, at, stopped) and not why_declined(self.context, at)

    def destroy(self) -> list[str]:
        """A cluster's job outlives a `cdc run` that was killed."""
        if not self.context.flink.cluster:
            return []
        cluster = FlinkCluster(self.context.flink.cluster)
        jobs = cluster.live_jobs(self.build_prefix)
        for job in jobs:
            cluster.cancel(job)
        return [f"Cancelled the Flink job {name}." for name in jobs.values()]

    def remove_builds(self) -> list[str]:
        deleted = self.context.remove_builds() + topics.delete(self.context.kafka, [self.requests_topic])
        for folder in (self.context.folder, self.context.folder.with_name(self.context.names.cluster_folder)):
            with suppress(FileNotFoundError):
                shutil.rmtree(folder)
        return deleted


class StreamGauge:
    """Measures a stream for `cdc status`, from its checkpoint and its topics.

    A change can wait in an input for the gate, in a staged topic for Flink, or in Flink for a checkpoint.
    """

    def __init__(self, context: StreamContext) -> None:
        self._context, self._kafka = context, context.kafka
        self._times = RecordTimes(context.kafka)
        self._read_by_flink: dict[Topic, int] = {}  # each staged topic's end, when it last had no unread row

    def read(self, build: StreamBuild, position: StreamPosition) -> StreamStatus:
        inputs, names = position.inputs.values(), self._context.names.of_build(build.id)
        staged = {names.staged(name) for name in position.inputs}
        found = topics.describe(self._kafka, staged | {each.topic.name for each in inputs})
        ends = topics.ends_by_topic(self._kafka, found.values())
        unread = [
            ((each.topic, number, each.offsets[number]), end)
            for each in inputs
            if found.get(each.topic.name) == each.topic
            for number, end in ends.get(each.topic.name, {}).items()
            if each.offsets[number] < end
        ]
        of_flink = self._unread_by_flink(names.job, {found[name]: ends[name][0] for name in staged & ends.keys()})
        written = self._times.first_from(dict(unread) | of_flink)
        self._read_by_flink |= {at[0]: end for at, end in of_flink.items() if at in written and not written[at]}
        due_ms = position.checkpoint_ms and position.checkpoint_ms + milliseconds(self._context.flink.checkpoint)
        oldest_ms = min(filter(None, [*written.values(), due_ms]), default=None)
        return StreamStatus(
            list(dict.fromkeys(each.topic.name for each in inputs)),
            sum(end - offset for (_, _, offset), end in unread),
            position.watermark_ms,
            max((ms for each in inputs for ms in each.newest_ms.values()), default=None),
            position.held_by,
            checkpoint_ms=position.checkpoint_ms,
            delay_seconds=max(0, now_ms() - oldest_ms) / 1000 if oldest_ms else None,
            **msgspec.structs.asdict(position.counts),
        )

    def _unread_by_flink(self, job: str, ends: dict[Topic, int]) -> dict[TopicOffset, int]:
        grown = {topic: end for topic, end in ends.items() if self._read_by_flink.get(topic, 0) < end}
        with closing(GroupOffsets(self._kafka)) as offsets:
            return {(topic, 0, offsets.committed(job, topic)[0]): end for topic, end in grown.items()}


def _upstreams(pipeline: LoadedPipeline, settings: StreamSettings, later: Collection[str]) -> dict[str, Upstream]:
    upstreams = {}
    for name, given in settings.all_inputs.items():
        at = (*place_of(settings, name), "from")
        if given.source in later:
            raise SettingError(at, "a stream can read only the streams above it.", "Move that one up.")
        try:
            source = pipeline.source(given.source)
        except ConfigError as error:
            raise SettingError(at, error.problem, error.remedy) from None
        upstreams[name] = Upstream(pipeline.connectors[source.connector], source.topic)
    return upstreams
