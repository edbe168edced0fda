"""Runs one build: its gate, its Flink job and its relay. The package's docstring says what each of those is."""

import secrets
import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from contextvars import copy_context
from datetime import timedelta
from functools import partial

import structlog

from cdc import CdcError, Connector, Message, Progress
from cdc.kafka import topics
from cdc.kafka.groups import GroupOffsets
from cdc.kafka.maintenance import TopicMaintenance
from cdc.kafka.records import Record, read_spans
from cdc.kafka.topic_config import SHORTEST_EXPIRY, TopicKind
from cdc.kafka.topics import Topic
from cdc.retry import Interval
from cdc_flink.build import CompiledStream, StreamPosition
from cdc_flink.context import BuildContext
from cdc_flink.event_time import NEVER, WindowCalendar
from cdc_flink.runner.gate import Gate
from cdc_flink.runner.input_reader import NeedsRebuild
from cdc_flink.runner.job import FlinkJob, RestorePoints
from cdc_flink.runner.relay import Relay, ResultTable, emit
from cdc_flink.settings import StreamSettings, milliseconds

log = structlog.get_logger()

OFFSETS_SECONDS = 0.2
BARRIER_PAUSE_SECONDS = 5
BARRIER_TIMEOUT_SECONDS = 30
LONGEST_IDLE_SECONDS = 30  # a barrier waits out an `idle` of up to this
SKEW_MS = 5000  # the most by which the source's clock may be behind ours
TOPIC_CHECK_SECONDS = 2
UNREAD_CHECK_SECONDS = 120
QUIET_TIME_STEP_SECONDS = 0.2
FAILURES_IN_A_ROW = 3
SHORTEST_DOWNTIME = timedelta(minutes=10)  # or with a very short history, no restart would be quick enough


class RunningBuild:
    """Steps a build's gate and relay, and watches its job. The constructor and each step may raise `NeedsRebuild`."""

    def __init__(self, build: BuildContext) -> None:
        self._build = build
        self._context, self._kafka, self._position = build.stream, build.stream.kafka, build.position
        self._topic_check = Interval(TOPIC_CHECK_SECONDS)
        self._unread_check = Interval(UNREAD_CHECK_SECONDS)
        self._unread_check.restart()  # Flink has yet to resume
        self._quiet_time_step = Interval(QUIET_TIME_STEP_SECONDS)
        self._require_same_topics()
        own, requests = {each.name: each for each in build.position.own_topics}, build.stream.names.requests
        self._staged = [own[build.names.staged(each.name)] for each in build.compiled.inputs]
        with ExitStack() as stack:
            self._gate = stack.enter_context(closing(Gate(build)))
            self._require_nothing_expired()
            self._relay = stack.enter_context(closing(Relay(build)))
            self._quiet_time = stack.enter_context(closing(_advance_quiet_time(build, self._gate)))
            kinds = dict.fromkeys(own, TopicKind.EXPIRING) | {requests: TopicKind.INTERNAL}
            stack.enter_context(closing(TopicMaintenance(self._kafka, requests, kinds)))
            self._job = FlinkJob(build)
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
        """Returns True if there was work."""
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

    def track_barrier(self) -> Iterator[None]:
        """Yields until the results of all that is in the inputs now have been relayed. Commit at each step."""
        gate = self._gate
        yield from gate.catching_up()
        goal, all_idle_at = gate.watermark.highest, time.monotonic() + gate.idle_seconds
        if not self._build.compiled.follows and gate.idle_seconds <= LONGEST_IDLE_SECONDS:
            while gate.watermark.value < goal and gate.reviewed_at < all_idle_at:  # results wait for the watermark
                yield
        yield  # so that what the gate wrote is committed, and counts in the ends below
        written = {topic: topics.end_offsets(self._kafka, topic)[0] for topic in self._staged}
        yield  # the gate has written more since, and a read up to those ends would wait for our own open transaction
        yield from self._await_flink({topic: self._end_of_rows(topic, end) for topic, end in written.items()})
        end = self._relay.end()
        while not self._relay.has_passed(end):
            yield

    def resend(self, keys: list[bytes] | None) -> Iterator[None]:
        """Emits results again. Commit at each yield, and do not call `step` meanwhile: the topic must not change."""
        yield
        with closing(ResultTable(self._kafka, self._context.names.topic)) as results:
            yield from results.catching_up()
            for key, row in results.known(keys):
                if not self._build.emitter.is_rejected(key):  # the topic has only an older row of that
                    emit(self._build.emitter, b"r", key, row)
                if not self._build.writer.room:
                    yield

    def progress(self) -> Progress:
        """Measures the progress in the inputs' offsets."""
        done = sum(sum(each.offsets.values()) for each in self._position.inputs.values())
        return Progress(done, sum(sum(each.values()) for each in self._gate.ends().values()))

    def close(self, with_savepoint: bool = False) -> None:
        with self._open:
            self._job.stop(with_savepoint)

    def _await_flink(self, ends: dict[Topic, int]) -> Iterator[None]:
        """Flink commits its offsets after a checkpoint, by when it has written all that those records caused.

        It does so only between two polls, and a poll of a quiet topic lasts 10 s. A record with no row ends it.
        """
        job, poll, checkpoint = self._job, Interval(OFFSETS_SECONDS), self._job.newest
        waiting = [topic for topic, end in ends.items() if end]
        with closing(GroupOffsets(self._kafka)) as offsets:
            while True:
                # The offsets of a former job say nothing: this one may have resumed from before them.
                if job.working and poll.due():
                    waiting = [topic for topic in waiting if offsets.committed(job.name, topic)[0] < ends[topic]]
                if not waiting:
                    return
                if checkpoint != job.newest:
                    checkpoint = job.newest
                    for topic in waiting:
                        self._build.writer.send(Message(topic.name, None, None, {}))
                yield

    def _staged_rows(self, topic: Topic, offsets: range) -> Generator[Record, None, None]:
        with closing(read_spans(self._kafka, topic.name, {0: offsets})) as batches:
            yield from (each for records, _ in batches for each in records if each.key or each.value)

    def _end_of_rows(self, topic: Topic, end: int) -> int:
        """Finds where Flink's offset will stop: after the last row, before transaction markers and aborted records."""
        span, found = 16, 0
        while end and not found:
            start = max(0, end - span)
            found = max((each.offset + 1 for each in self._staged_rows(topic, range(start, end))), default=0)
            end, span = start, span * 16
        return found

    def _require_same_topics(self) -> None:
        known = [*self._position.own_topics, *(each.topic for each in self._position.inputs.values())]
        found = topics.describe(self._kafka, {each.name for each in known})
        for each in known:
            if found.get(each.name) != each:
                raise NeedsRebuild(f"The topic {each.name} was deleted, recreated or given more partitions.")

    def _require_flink_keeps_up(self) -> None:
        """Stops the build before unread staged records expire, since Flink would continue without them."""
        longest = max(self._kafka.settings.history, SHORTEST_EXPIRY).total_seconds() - 2 * UNREAD_CHECK_SECONDS
        for topic in self._staged:
            with closing(GroupOffsets(self._kafka)) as offsets:
                start = offsets.committed(self._job.name, topic)[0]
            end = topics.end_offsets(self._kafka, topic, stable=True)[0]
            with closing(self._staged_rows(topic, range(start, end))) as unread:
                age = next((time.time() - each.ts_ms / 1000 for each in unread), 0)
            if age > longest:
                raise NeedsRebuild("Flink has been behind for as long as kafka.history, so changes may expire unread.")

    def _require_nothing_expired(self) -> None:
        position, folder = self._position, self._context.folder / self._build.names.id
        if position.restore_point > max((each.rank for each in RestorePoints(folder).all()), default=(0, 0)):
            remedy = "If it is only mounted elsewhere, set flink.state and start again."
            raise NeedsRebuild(f"Flink's last checkpoint is not in {folder}. {remedy}")
        downtime = timedelta(seconds=time.time() - position.checkpoint_ms / 1000 if position.checkpoint_ms else 0)
        history = max(self._kafka.settings.history, SHORTEST_DOWNTIME)
        if downtime > history and (downtime > SHORTEST_EXPIRY or not self._gate.has_read(self._gate.ends())):
            raise NeedsRebuild("It was not running for longer than kafka.history, so changes may have expired unread.")


def _advance_quiet_time(build: BuildContext, gate: Gate) -> Generator[None, None, None]:
    """Moves the watermark on while no row is written, so that the last window closes.

    The clock alone proves nothing: a reader may be down. A barrier shows that all before it is in the topics.
    """
    context, compiled = build.stream, build.compiled
    sources = {each.connector for each in compiled.timed_inputs}
    if not (sources and sources <= context.connectors.keys()):
        return
    connectors = [context.connectors[name] for name in sources]
    due_at = partial(quiet_watermark, compiled, build.position, context.settings)
    with ExitStack() as stack:
        thread = stack.enter_context(ThreadPoolExecutor(1))  # an unreachable source must not block the stream
        checkpoints = [stack.enter_context(context.checkpoint(name)) for name in sources]
        while True:
            while not is_worth_a_barrier(compiled, gate.watermark.value, due_at(time.time() * 1000 - SKEW_MS)):
                yield
            token, sent = secrets.token_hex(12), time.time()
            sending = [thread.submit(copy_context().run, _send_barrier, each, token) for each in connectors]
            while not all(each.done() for each in sending):
                yield
            while not (passed := all(token in each.catch_up(stable=True).barriers for each in checkpoints)):
                if time.time() - sent > BARRIER_TIMEOUT_SECONDS:
                    break
                yield
            yield from gate.catching_up()
            if passed:
                gate.advance_to(due_at(sent * 1000 - SKEW_MS))
            while 0 <= time.time() - sent < BARRIER_PAUSE_SECONDS:
                yield


def quiet_watermark(
    compiled: CompiledStream, position: StreamPosition, settings: StreamSettings, now_ms: float
) -> float:
    """Where the watermark may go, if all that was committed before now has passed the gate.

    Event time is assumed to advance with the wall clock from the newest event, which may be long past.
    """
    inputs = [(each, each.clock, position.inputs[each.name]) for each in compiled.timed_inputs if each.clock]
    by_clock, last_commit_ms = int(now_ms) - max(clock.delay_ms for _, clock, _ in inputs), position.last_commit_ms
    if all(clock.kind == "commit" for _, clock, _ in inputs):
        return by_clock
    # Another stream's results come in bursts, long after their own time.
    if settings.when_quiet == "hold" or any(each.from_stream and clock.kind == "column" for each, clock, _ in inputs):
        return NEVER
    if last_commit_ms is not None and now_ms - last_commit_ms < milliseconds(settings.idle):
        return NEVER
    if any(at.ahead_ms is not None and at.ahead_ms <= now_ms for _, _, at in inputs):
        return by_clock
    proposals = [newest - clock.delay_ms for _, clock, at in inputs for newest in at.newest_ms.values()]
    if not proposals or last_commit_ms is None:
        return NEVER
    return min(by_clock, max(proposals) + int(now_ms) - last_commit_ms)


def is_worth_a_barrier(compiled: CompiledStream, watermark: float, wanted: float) -> bool:
    """Whether advancing could close a window. Each barrier is a write to the source, so none is sent in vain."""
    calendar = compiled.inputs[0].calendar or (WindowCalendar(compiled.hop_ms) if compiled.hop_ms else None)
    if calendar is None or not NEVER < watermark < wanted:
        return watermark < wanted
    was, would_be = (calendar.step_of(int(each) - compiled.lateness_ms) for each in (watermark, wanted))
    return was != would_be


def _send_barrier(connector: Connector, token: str) -> None:
    try:
        connector.send_barrier(token)
    except CdcError as error:
        log.warning(error.problem, action="time moves only with events for now")
