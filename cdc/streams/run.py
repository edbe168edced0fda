"""A build at work: its gate, its Flink job and its relay."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from datetime import timedelta

from cdc.connector import Emitter, Log
from cdc.interval import Interval
from cdc.log import topics
from cdc.log.retention import SHORTEST_PASSING, TopicKind
from cdc.log.upkeep import TopicUpkeep
from cdc.streams.blueprint import Build
from cdc.streams.context import StreamContext
from cdc.streams.flink.job import Job
from cdc.streams.flink.restore_points import RestorePoints
from cdc.streams.gate import Gate
from cdc.streams.names import BuildNames
from cdc.streams.passage import passage, unread_seconds
from cdc.streams.position import Position
from cdc.streams.quiet_time import advance_quiet_time
from cdc.streams.relay import Relay, emit
from cdc.streams.results import Results
from cdc.streams.source import NeedsRebuild

TOPIC_CHECK_SECONDS = 2
UNREAD_CHECK_SECONDS = 120
QUIET_TIME_STEP_SECONDS = 0.2
FAILURES_IN_A_ROW = 3
SHORTEST_ABSENCE = timedelta(minutes=10)  # or with a very short history, no restart would be quick enough


class Run:
    """Making one, or any step, may raise `NeedsRebuild`."""

    def __init__(self, context: StreamContext, build: Build, log: Log, emitter: Emitter, position: Position) -> None:
        kafka, blueprint, names = context.kafka, build.blueprint, BuildNames(context.names, build.id)
        self._context = context
        self._blueprint = blueprint
        self._names = names
        self._log = log
        self._emitter = emitter
        self._position = position
        self._topic_check = Interval(TOPIC_CHECK_SECONDS)
        self._unread_check = Interval(UNREAD_CHECK_SECONDS)
        self._unread_check.restart()  # Flink has yet to resume
        self._quiet_time_step = Interval(QUIET_TIME_STEP_SECONDS)
        self._require_same_topics()
        own = {each.name: each for each in position.own_topics}
        self._staged = [own[names.staged(each.name)] for each in blueprint.inputs]
        with ExitStack() as stack:
            self._gate = stack.enter_context(
                closing(Gate(kafka, log, emitter, names, blueprint, position, context.settings))
            )
            self._require_nothing_expired()
            relay = Relay(kafka, log, emitter, own[names.output], context.names.topic, blueprint, position)
            self._relay = stack.enter_context(closing(relay))
            self._quiet_time = stack.enter_context(
                closing(advance_quiet_time(context, blueprint, position, self._gate))
            )
            kinds = dict.fromkeys(own, TopicKind.PASSING) | {context.names.requests: TopicKind.INTERNAL}
            stack.enter_context(closing(TopicUpkeep(kafka, context.names.requests, kinds)))
            self._job = Job(context, build, position.checkpoint_ms)
            self._open = stack.pop_all()

    @property
    def problem(self) -> str | None:
        if self._job.failures < FAILURES_IN_A_ROW:
            return None
        name = self._context.names.stream
        return (
            f"Flink keeps failing on the stream {name}: {self._job.failure}\n"
            f"  Nothing is lost. If its SQL is the cause, correct that and run `cdc rebuild {name}`."
        )

    def step(self) -> bool:
        """True if there was work."""
        self._job.require_alive()
        if point := self._job.newest:
            self._position.restore_point, self._position.checkpoint_ms = point.rank, point.written_ms
        if self._topic_check.due():
            self._require_same_topics()
        if self._unread_check.due():
            self._require_flink_keeps_up()
        if self._quiet_time_step.due():
            next(self._quiet_time, None)
        return self._relay.step() or self._gate.step()

    def passage(self) -> Iterator[None]:
        return passage(self._context.kafka, self._log, self._gate, self._job, self._staged, self._relay)

    def resend(self, keys: list[bytes] | None) -> Iterator[None]:
        """Commit at each step, and take no other meanwhile: the topic must not move on."""
        yield
        with closing(Results(self._context.kafka, self._blueprint.schema(self._context.names.topic))) as results:
            yield from results.catching_up()
            for key, row in results.known(keys):
                if not self._emitter.is_rejected(key):  # the topic has only an older row of that
                    emit(self._emitter, b"r", key, row)
                if not self._log.room:
                    yield

    def progress(self) -> tuple[int, int]:
        """The inputs' offsets that are read, and all of them."""
        done = sum(sum(each.offsets.values()) for each in self._position.inputs.values())
        return done, sum(sum(each.values()) for each in self._gate.ends().values())

    def close(self, with_savepoint: bool = False) -> None:
        with self._open:
            self._job.stop(with_savepoint)

    def _require_same_topics(self) -> None:
        known = [*self._position.own_topics, *(each.topic for each in self._position.inputs.values())]
        found = topics.describe(self._context.kafka, {each.name for each in known})
        for each in known:
            if found.get(each.name) != each:
                raise NeedsRebuild(f"The topic {each.name} was deleted, made anew or given more partitions.")

    def _require_flink_keeps_up(self) -> None:
        """Before staged records expire, since Flink would go on without them."""
        kafka = self._context.kafka
        longest = max(kafka.settings.history, SHORTEST_PASSING).total_seconds() - 2 * UNREAD_CHECK_SECONDS
        if any(unread_seconds(kafka, self._job, topic) > longest for topic in self._staged):
            raise NeedsRebuild("Flink has been behind for as long as kafka.history, so changes may expire unread.")

    def _require_nothing_expired(self) -> None:
        position, folder = self._position, self._context.folder / self._names.id
        if position.restore_point > max((each.rank for each in RestorePoints(folder).all()), default=(0, 0)):
            remedy = "If it is only mounted elsewhere, set flink.state and start again."
            raise NeedsRebuild(f"Flink's last checkpoint is not in {folder}. {remedy}")
        away = timedelta(seconds=time.time() - position.checkpoint_ms / 1000 if position.checkpoint_ms else 0)
        history = max(self._context.kafka.settings.history, SHORTEST_ABSENCE)
        if away > history and (away > SHORTEST_PASSING or not self._gate.has_read(self._gate.ends())):
            raise NeedsRebuild("It stood still for longer than kafka.history, so changes may have expired unread.")
