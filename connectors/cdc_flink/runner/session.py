"""Runs a stream in the instance that holds its lock: starts builds, steps the present one, and serves requests."""

import secrets
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import msgspec
import structlog

from cdc import FatalError, Log, Progress, Session, TransientError
from cdc.kafka import topics
from cdc.kafka.topic_config import TopicKind
from cdc.retry import Interval
from cdc_flink.build import CompiledStream, InputPosition, StreamBuild, StreamPosition, open_build, open_position
from cdc_flink.compiler import compile_stream
from cdc_flink.context import BuildContext, StreamContext
from cdc_flink.runner.input_reader import NeedsRebuild
from cdc_flink.runner.rebuilds import AutomaticRebuild
from cdc_flink.runner.requests import RequestTopic, StreamLock, StreamRequest
from cdc_flink.runner.run import RunningBuild

log = structlog.get_logger()

IDLE_SECONDS = 0.05
PROGRESS_SECONDS = 2
INPUT_CHECK_SECONDS = 0.5


class StreamSession(Session):
    """Runs a stream inside the reader's loop, which commits its position with all that it wrote."""

    def __init__(self, context: StreamContext, lock: StreamLock) -> None:
        self._context = context
        self._name, self._topic = context.names.stream, context.names.topic
        self._lock = lock
        self._requests = RequestTopic(context.kafka, context.names)
        self._thread = ThreadPoolExecutor(1)  # compiles, which takes seconds
        self._automatic = AutomaticRebuild(context, self._requests, self._thread)
        self._build: StreamBuild | None = None
        self._run: RunningBuild | None = None
        self._stopped_by: str | None = None
        self._compiling: Future[CompiledStream] | None = None
        self._serving: Iterator[None] | None = None
        self._resending = self._busy = self._finished = False
        self._input_check, self._progress = Interval(INPUT_CHECK_SECONDS), Interval(PROGRESS_SECONDS)
        self._saved: object = None

    def start(self, writer: Log, position: bytes | None, accept_new_source: bool) -> None:
        self._writer, self._position = writer, open_position(position) if position else StreamPosition()
        if rebuilds := [each for each in self._requests.catch_up().pending() if each.rebuild]:
            for request in rebuilds:
                self._requests.remove(request, writer)
            assert rebuilds[-1].rebuild
            self._begin(rebuilds[-1].rebuild, rebuilds[-1].token)
        elif state := writer.saved().get(self._topic):
            self._build = open_build(state)
            if writer.open_topics({self._topic: self._name}) or self._position.results_lost:
                self._position.results_lost = True
                self._stop(NeedsRebuild(f"The topic {self._topic} was lost."))
        else:
            self._require_no_results()

    def read(self) -> None:
        has_news = self._lock.poll(0 if self._busy else IDLE_SECONDS)
        if has_news and any(each.rebuild for each in self._requests.catch_up().pending()):
            raise TransientError("The stream is to be rebuilt, so its build ends here.")
        if self._build is None:
            self._begin_when_ready()
            return
        try:
            self._work(self._build)
        except NeedsRebuild as error:
            self._stop(error)
        self._automatic.step(self._build, self._position, stopped=bool(self._stopped_by))
        self._save()

    def position(self) -> bytes:
        return msgspec.json.encode(self._position)

    def confirm(self) -> None:
        return

    def finish(self) -> None:
        self._finished = True

    def close(self) -> None:
        try:
            if self._run:
                self._run.close(with_savepoint=self._finished)
        finally:
            self._thread.shutdown(wait=False)
            self._requests.close()
            self._lock.close()

    @property
    def _problem(self) -> str | None:
        return self._stopped_by or (self._run.problem if self._run else None)

    def _require_no_results(self) -> None:
        """Refuses to start over existing results, which a new build would replace from what history is left."""
        kafka, name = self._context.kafka, self._name
        if (topic := topics.find(kafka, self._topic)) and any(topics.end_offsets(kafka, topic).values()):
            problem = f"The stream {name} has results, but its checkpoint was lost."
            raise FatalError(problem, f"Run `cdc rebuild {name}`.")

    def _begin_when_ready(self) -> None:
        if self._compiling is None:
            if self._input_check.due() and (schemas := self._context.ready_schemas()):
                self._compiling = self._thread.submit(compile_stream, self._context, schemas)
        elif self._compiling.done():
            self._begin(self._compiling.result())

    def _begin(self, compiled: CompiledStream, request: str = "") -> None:
        """Views keep what they have until the new build has caught up, as after any loss of their topic."""
        kafka, names = self._context.kafka, self._context.names.of_build(secrets.token_hex(4))
        wanted = {each.schema.topic for each in compiled.inputs}
        if missing := wanted - (found := topics.describe(kafka, wanted)).keys():
            raise TransientError(f"The topic {min(missing)} is gone.", "Its reader recreates it.")
        inputs = {
            each.name: InputPosition(topic := found[each.schema.topic], dict.fromkeys(range(topic.partitions), 0))
            for each in compiled.inputs
        }
        self._writer.replace_topic(compiled.schema(self._topic), self._name)
        own = topics.ensure(kafka, [names.output, names.late, *map(names.staged, inputs)], TopicKind.EXPIRING)
        self._build, self._position = StreamBuild(names.id, compiled, request), StreamPosition([*own.values()], inputs)
        self._save()
        log.info("A new build reads the inputs' history", build=names.id)

    def _work(self, build: StreamBuild) -> None:
        if self._run is None and not self._stopped_by:
            context, writer = self._context, self._writer
            emitter = writer.emitter(self._topic, {"table": self._name})
            context.remove_builds(but=build.id)  # only now that this one is committed
            names = context.names.of_build(build.id)
            self._run = RunningBuild(BuildContext(context, names, build.compiled, writer, emitter, self._position))
        self._busy = self._resending
        while self._run and not self._resending and self._writer.room and self._run.step():
            self._busy = True
            if not self._writer.has_news:
                break  # a scan, which may be long
        # Until it has caught up, a new build follows a barrier of its own.
        if not self._serving and (self._requests.latest or not (self._position.caught_up or self._problem)):
            self._serving = self._serve(self._requests.pending())
        if self._serving and next(self._serving, True):
            self._serving = None

    def _serve(self, requests: list[StreamRequest]) -> Iterator[None]:
        for request in requests:
            if request.resend and self._run:
                self._resending = True
                yield from self._run.resend(request.keys)
                self._resending = False
        for _ in self._run.track_barrier() if self._run else ():
            if self._problem:
                break  # whoever waits is told of it
            yield
        self._position.caught_up |= not self._problem
        for request in requests:
            self._requests.remove(request, self._writer)
            self._writer.pass_barrier(request.token)

    def _stop(self, error: NeedsRebuild) -> None:
        remedy = f"Run `cdc rebuild {self._name}`."
        log.error(error.problem, remedy=remedy, action="this stream is stopped")
        self._stopped_by = f"The stream {self._name} is stopped. {error.problem}\n  {remedy}"
        if self._run:
            self._run.close(with_savepoint=True)
        self._run, self._serving, self._resending = None, None, False

    def _save(self) -> None:
        caught_up = self._position.caught_up
        if self._saved != (caught_up, self._problem) or (not caught_up and self._progress.due()):
            self._saved = caught_up, self._problem
            refresh = None if caught_up else self._run.progress() if self._run else Progress(0, 0)
            self._writer.save(self._topic, msgspec.json.encode(self._build), refresh, self._problem)
