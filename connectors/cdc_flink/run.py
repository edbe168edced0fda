"""A build at work: its gate, its Flink job and its relay."""

import secrets
import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from contextvars import copy_context
from datetime import timedelta
from functools import partial

import structlog

from cdc.connector import Connector, Emitter, Log, Message
from cdc.errors import CdcError
from cdc.kafka import topics
from cdc.kafka.clients import Kafka
from cdc.kafka.groups import GroupOffsets
from cdc.kafka.maintenance import TopicMaintenance
from cdc.kafka.records import read_spans
from cdc.kafka.topic_config import SHORTEST_EXPIRY, TopicKind
from cdc.kafka.topics import Topic
from cdc.retry import Interval
from cdc_flink.build import BuildNames, CompiledStream, StreamBuild, StreamPosition
from cdc_flink.context import StreamContext
from cdc_flink.event_time import WindowCalendar
from cdc_flink.gate import Gate
from cdc_flink.input_reader import NeedsRebuild
from cdc_flink.job import FlinkJob, RestorePoints
from cdc_flink.relay import Relay, ResultTable, emit
from cdc_flink.settings import StreamSettings
from cdc_flink.sql_windows import milliseconds
from cdc_flink.watermark import NEVER

# JOINED: Follows a barrier through the gate, Flink and the relay.

PATIENT_SECONDS = 30  # an `idle` up to this is waited out
OFFSETS_SECONDS = 0.2


def track_barrier(
    kafka: Kafka, log: Log, gate: Gate, job: FlinkJob, staged: list[Topic], relay: Relay
) -> Iterator[None]:
    """Ends once the results of all that is in the inputs now have been relayed. Commit at each step."""
    ends = gate.ends()
    while not gate.has_read(ends):
        yield
    goal, all_idle_at = gate.watermark.highest, time.monotonic() + gate.idle_seconds
    while (
        gate.holds_results
        and gate.idle_seconds <= PATIENT_SECONDS
        and gate.watermark.value < goal
        and gate.reviewed_at < all_idle_at
    ):
        yield
    yield  # so that what the gate wrote is committed, and counts in the ends below
    written = {topic: topics.end_offsets(kafka, topic)[0] for topic in staged}
    yield  # the gate has written on meanwhile, and a read up to those ends would wait for our own open transaction
    yield from _await_flink(kafka, log, job, {each: _end_of_records(kafka, each, written[each]) for each in staged})
    end = relay.end()
    while not relay.has_passed(end):
        yield


def _await_flink(kafka: Kafka, log: Log, job: FlinkJob, ends: dict[Topic, int]) -> Iterator[None]:
    """Flink commits its offsets after a checkpoint, by when it has written all that those records caused.

    It does so only between two polls, and a poll of a quiet topic lasts 10 s. An empty record ends it, and is no row.
    """
    look, checkpoint = Interval(OFFSETS_SECONDS), job.newest
    waiting = [topic for topic, end in ends.items() if end]
    with closing(GroupOffsets(kafka)) as offsets:
        while True:
            # The offsets of a former job say nothing: this one may have gone back to before them.
            if job.working and look.due():
                waiting = [topic for topic in waiting if offsets.committed(job.name, topic)[0] < ends[topic]]
            if not waiting:
                return
            if checkpoint != job.newest:
                checkpoint = job.newest
                for topic in waiting:
                    log.send(Message(topic.name, None, None, {}))
            yield


def unread_seconds(kafka: Kafka, job: FlinkJob, topic: Topic) -> float:
    """The age of the oldest staged record that no checkpoint of Flink's covers."""
    with closing(GroupOffsets(kafka)) as offsets:
        unread = range(offsets.committed(job.name, topic)[0], topics.end_offsets(kafka, topic, stable=True)[0])
    with closing(read_spans(kafka, topic.name, {0: unread})) as batches:
        times = (each.ts_ms for records, _ in batches for each in records if each.key or each.value)
        return next((time.time() - ms / 1000 for ms in times), 0)


def _end_of_records(kafka: Kafka, topic: Topic, end: int) -> int:
    """Flink's offset stops there, before any markers and aborted records. Empty ones need no waiting for."""
    span = 16
    while end:
        start = max(0, end - span)
        batches = read_spans(kafka, topic.name, {0: range(start, end)})
        offsets = (each.offset for records, _ in batches for each in records if each.key or each.value)
        if found := max(offsets, default=-1) + 1:
            return found
        end, span = start, span * 16
    return 0


# JOINED: Moves time on while no row is written, so that the last window closes, and the last alert is raised.

log = structlog.get_logger()

PAUSE_SECONDS = 5
SKEW_MS = 5000  # by which the source's clock may be behind ours
PATIENCE_SECONDS = 30


def advance_quiet_time(
    context: StreamContext, blueprint: CompiledStream, position: StreamPosition, gate: Gate
) -> Generator[None, None, None]:
    """The clock alone proves nothing: a reader may be down. A barrier shows that all before it is in the topics."""
    sources = {each.connector for each in blueprint.timed_inputs}
    if not (sources and sources <= context.connectors.keys()):
        return
    mark_at = partial(quiet_mark, blueprint, position, context.settings)
    with ExitStack() as stack:
        thread = stack.enter_context(ThreadPoolExecutor(1))  # a source that is away must not hold the stream up
        checkpoints = [stack.enter_context(context.checkpoint(name)) for name in sources]
        while True:
            while not is_worth_a_barrier(blueprint, gate.watermark.value, mark_at(time.time() * 1000 - SKEW_MS)):
                yield
            token, sent = secrets.token_hex(12), time.time()
            sending = [thread.submit(copy_context().run, _send, context.connectors[name], token) for name in sources]
            while not all(each.done() for each in sending):
                yield
            while not (passed := all(token in each.catch_up(stable=True).barriers for each in checkpoints)):
                if time.time() - sent > PATIENCE_SECONDS:
                    break
                yield
            ends = gate.ends()
            while not gate.has_read(ends):
                yield
            if passed:
                gate.mark_all(mark_at(sent * 1000 - SKEW_MS))
            while 0 <= time.time() - sent < PAUSE_SECONDS:
                yield


def quiet_mark(blueprint: CompiledStream, position: StreamPosition, settings: StreamSettings, now_ms: float) -> float:
    """Where the watermark may go, if all that was committed before now has been judged.

    A column's time is taken to go on at the clock's pace from its newest event, which may be long past.
    """
    inputs = [(each, each.clock, position.inputs[each.name]) for each in blueprint.timed_inputs if each.clock]
    by_clock, heard_ms = int(now_ms) - max(clock.delay_ms for _, clock, _ in inputs), position.heard_ms
    if all(clock.kind == "commit" for _, clock, _ in inputs):
        return by_clock
    # Another stream's results come in bursts, long after their own time.
    if settings.when_quiet == "hold" or any(each.from_stream and clock.kind == "column" for each, clock, _ in inputs):
        return NEVER
    if heard_ms is not None and now_ms - heard_ms < milliseconds(settings.idle):
        return NEVER
    if any(place.ahead_ms is not None and place.ahead_ms <= now_ms for _, _, place in inputs):
        return by_clock
    marks = [newest - clock.delay_ms for _, clock, place in inputs for newest in place.newest_ms.values()]
    return min(by_clock, max(marks) + int(now_ms) - heard_ms) if marks and heard_ms is not None else NEVER


def is_worth_a_barrier(blueprint: CompiledStream, watermark: float, mark: float) -> bool:
    """Each is a write to the source, and regular windows care only for their bounds."""
    calendar = blueprint.calendar or (WindowCalendar(blueprint.hop_ms) if blueprint.hop_ms else None)
    if calendar is None or not NEVER < watermark < mark:
        return watermark < mark
    was, would_be = (calendar.step_of(int(each) - blueprint.lateness_ms) for each in (watermark, mark))
    return was != would_be


def _send(connector: Connector, token: str) -> None:
    try:
        connector.send_barrier(token)
    except CdcError as error:
        log.warning(error.problem, action="time moves only with events for now")


# JOINED: A build at work: its gate, its Flink job and its relay.

TOPIC_CHECK_SECONDS = 2
UNREAD_CHECK_SECONDS = 120
QUIET_TIME_STEP_SECONDS = 0.2
FAILURES_IN_A_ROW = 3
SHORTEST_ABSENCE = timedelta(minutes=10)  # or with a very short history, no restart would be quick enough


class RunningBuild:
    """Making one, or any step, may raise `NeedsRebuild`."""

    def __init__(
        self, context: StreamContext, build: StreamBuild, log: Log, emitter: Emitter, position: StreamPosition
    ) -> None:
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
            kinds = dict.fromkeys(own, TopicKind.EXPIRING) | {context.names.requests: TopicKind.INTERNAL}
            stack.enter_context(closing(TopicMaintenance(kafka, context.names.requests, kinds)))
            self._job = FlinkJob(context, build, position.checkpoint_ms)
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
        return track_barrier(self._context.kafka, self._log, self._gate, self._job, self._staged, self._relay)

    def resend(self, keys: list[bytes] | None) -> Iterator[None]:
        """Commit at each step, and take no other meanwhile: the topic must not move on."""
        yield
        with closing(ResultTable(self._context.kafka, self._blueprint.schema(self._context.names.topic))) as results:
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
        longest = max(kafka.settings.history, SHORTEST_EXPIRY).total_seconds() - 2 * UNREAD_CHECK_SECONDS
        if any(unread_seconds(kafka, self._job, topic) > longest for topic in self._staged):
            raise NeedsRebuild("Flink has been behind for as long as kafka.history, so changes may expire unread.")

    def _require_nothing_expired(self) -> None:
        position, folder = self._position, self._context.folder / self._names.id
        if position.restore_point > max((each.rank for each in RestorePoints(folder).all()), default=(0, 0)):
            remedy = "If it is only mounted elsewhere, set flink.state and start again."
            raise NeedsRebuild(f"Flink's last checkpoint is not in {folder}. {remedy}")
        away = timedelta(seconds=time.time() - position.checkpoint_ms / 1000 if position.checkpoint_ms else 0)
        history = max(self._context.kafka.settings.history, SHORTEST_ABSENCE)
        if away > history and (away > SHORTEST_EXPIRY or not self._gate.has_read(self._gate.ends())):
            raise NeedsRebuild("It stood still for longer than kafka.history, so changes may have expired unread.")
