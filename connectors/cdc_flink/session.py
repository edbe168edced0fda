"""One copy's hold on a stream: it starts builds, steps the one that stands, and serves requests."""

import secrets
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import msgspec
import structlog

from cdc.connector import Log, Progress, Session
from cdc.errors import FatalError, TransientError
from cdc.kafka import topics
from cdc.retry import Interval
from cdc_flink.build import CompiledStream, InputPosition, StreamBuild, StreamPosition, open_build, open_position
from cdc_flink.compiler import compile_stream, input_records, settled_schemas
from cdc_flink.context import StreamContext, make_topics, remove_builds
from cdc_flink.input_reader import NeedsRebuild
from cdc_flink.rebuilds import AutomaticRebuild
from cdc_flink.requests import RequestReader, StreamLock, StreamRequest
from cdc_flink.run import RunningBuild

log = structlog.get_logger()

IDLE_SECONDS = 0.05
PROGRESS_SECONDS = 2
INPUT_CHECK_SECONDS = 0.5


class StreamSession(Session):
    def __init__(self, context: StreamContext, lock: StreamLock) -> None:
        self._context = context
        self._topic = context.names.topic
        self._lock = lock
        self._thread = ThreadPoolExecutor(1)
        self._automatic = AutomaticRebuild(context, self._thread)
        self._inbox: RequestReader | None = None
        self._build: StreamBuild | None = None
        self._run: RunningBuild | None = None
        self._stopped_by: str | None = None
        self._compiled: Future[CompiledStream] | None = None
        self._errand: Iterator[None] | None = None
        self._resending = self._busy = self._finished = False
        self._input_check, self._progress = Interval(INPUT_CHECK_SECONDS), Interval(PROGRESS_SECONDS)
        self._saved: object = None

    def start(self, log: Log, position: bytes | None, accept_new_source: bool) -> None:
        self._log, self._position = log, open_position(position) if position else StreamPosition()
        self._inbox = RequestReader(self._context.kafka, self._context.names, log).catch_up()
        state = log.saved().get(self._topic)
        if rebuilds := [each for each in self._inbox.standing() if each.rebuild]:
            for request in rebuilds:
                self._inbox.served(request)
            assert rebuilds[-1].rebuild
            self._begin(rebuilds[-1].rebuild, rebuilds[-1].token)
        elif state:
            self._build = open_build(state)
            if log.open_topics({self._topic: self._context.names.stream}) or self._position.results_lost:
                self._position.results_lost = True
                self._stop(NeedsRebuild(f"The topic {self._topic} was lost."))
        else:
            self._require_no_results()

    def read(self) -> None:
        assert self._inbox
        heard = self._lock.poll(0 if self._busy else IDLE_SECONDS)
        if heard and any(each.rebuild for each in self._inbox.catch_up().standing()):
            raise TransientError("The stream is to be rebuilt, so its build ends here.")
        if self._build is None:
            self._begin_when_ready()
            return
        try:
            self._work(self._build)
        except NeedsRebuild as error:
            self._stop(error)
        self._automatic.step(self._build, self._position)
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
            for part in (self._inbox, self._lock):
                if part:
                    part.close()

    @property
    def _problem(self) -> str | None:
        return self._stopped_by or (self._run.problem if self._run else None)

    def _require_no_results(self) -> None:
        """A new build would replace them with what is left of their history."""
        kafka, name = self._context.kafka, self._context.names.stream
        if (topic := topics.find(kafka, self._topic)) and any(topics.end_offsets(kafka, topic).values()):
            raise FatalError(
                f"The stream {name} has results, but its checkpoint was lost.", f"Run `cdc rebuild {name}`."
            )

    def _begin_when_ready(self) -> None:
        if self._compiled is None:
            if self._input_check.due() and (schemas := settled_schemas(input_records(self._context))):
                self._compiled = self._thread.submit(compile_stream, self._context, schemas)
        elif self._compiled.done():
            self._begin(self._compiled.result())

    def _begin(self, blueprint: CompiledStream, request: str = "") -> None:
        """Views keep what they have until the new build has caught up, as after any loss of their topic."""
        context, build = self._context, StreamBuild(secrets.token_hex(4), blueprint, request)
        wanted = {each.schema.topic for each in blueprint.inputs}
        if missing := wanted - (found := topics.describe(context.kafka, wanted)).keys():
            raise TransientError(f"The topic {min(missing)} is gone.", "Its reader makes it anew.")
        places = {
            each.name: InputPosition(topic := found[each.schema.topic], dict.fromkeys(range(topic.partitions), 0))
            for each in blueprint.inputs
        }
        self._log.replace_topic(blueprint.schema(self._topic), context.names.stream)
        self._build, self._position = build, StreamPosition(make_topics(context, build), places)
        self._save()
        log.info("A new build reads the inputs' history", build=build.id)

    def _work(self, build: StreamBuild) -> None:
        if self._run is None and not self._stopped_by:
            remove_builds(self._context, but=build.id)  # only now that this one is committed
            emitter = self._log.emitter(self._topic, {"table": self._context.names.stream})
            self._run = RunningBuild(self._context, build, self._log, emitter, self._position)
        self._busy = self._resending
        while self._run and not self._resending and self._log.room and self._run.step():
            self._busy = True
            if not self._log.has_news:
                break  # a scan, which may be long
        self._errand = self._errand or self._next_errand()
        if self._errand and next(self._errand, True):
            self._errand = None

    def _next_errand(self) -> Iterator[None] | None:
        assert self._inbox
        requests = list(self._inbox.standing())
        return self._serve(requests) if requests or not (self._position.caught_up or self._problem) else None

    def _serve(self, requests: list[StreamRequest]) -> Iterator[None]:
        assert self._inbox
        for request in requests:
            if request.resend and self._run:
                self._resending = True
                yield from self._run.resend(request.keys)
                self._resending = False
        for _ in self._run.passage() if self._run else ():
            if self._problem:
                break  # whoever waits is told of it
            yield
        self._position.caught_up |= not self._problem
        for request in requests:
            self._inbox.served(request)
            self._log.pass_barrier(request.token)

    def _stop(self, error: NeedsRebuild) -> None:
        name = self._context.names.stream
        log.error(error.problem, remedy=f"Run `cdc rebuild {name}`.", action="this stream is stopped")
        self._stopped_by = f"The stream {name} is stopped. {error.problem}\n  Run `cdc rebuild {name}`."
        if self._run:
            self._run.close(with_savepoint=True)
        self._run, self._errand, self._resending = None, None, False

    def _save(self) -> None:
        caught_up = self._position.caught_up
        if self._saved != (caught_up, self._problem) or (not caught_up and self._progress.due()):
            self._saved = caught_up, self._problem
            refresh = None if caught_up else Progress(*(self._run.progress() if self._run else (0, 0)))
            self._log.save(self._topic, msgspec.json.encode(self._build), refresh, self._problem)
