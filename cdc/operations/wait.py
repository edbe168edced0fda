"""Waits until all that was committed before the call can be read in every view.

A barrier goes through each source to its reader. Once the checkpoint shows it, every view must reach its topic's end.
While that takes long, the model of health says why. A wait for named views asks less, and is in view_wait.py.
"""

import secrets
import time
from collections.abc import Callable, Collection
from contextlib import closing
from typing import NamedTuple, TypeVar

from cdc.connector import Connector
from cdc.errors import FatalError, TransientError
from cdc.health.figures import Health, counted, first_few, progress_text
from cdc.health.model import BROKEN, START_REMEDY
from cdc.health.observer import Observer, no_topic_problem, pending_edit, read_dead_letters
from cdc.health.status import SAMPLE_TIMEOUT_SECONDS, StatusTracker, loop_failures
from cdc.kafka import topics
from cdc.kafka.checkpoint import Checkpoint, now_ms, problem_token
from cdc.kafka.dead_letters import outbox_topic
from cdc.kafka.groups import lag
from cdc.kafka.topics import Topic
from cdc.operations.time_limit import Overdue, run_until
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.reader.loop import other_reader_problem
from cdc.reader.ownership import OtherSourceError, require_own_checkpoint
from cdc.retry import Interval
from cdc.sink import Generation
from cdc.worker.generations import is_edited
from cdc.worker.lifecycle import switch_refusal

T = TypeVar("T")

POLL_SECONDS = 0.05
RESEND_SECONDS = 1
TELL_SECONDS = 5
NAMED_REFRESHES = 3
FAILURE_CHECK_SECONDS = 1
CATALOG_SECONDS = 3  # for a reader to find DDL that has just mended a view
GRACE_SECONDS = SAMPLE_TIMEOUT_SECONDS + 1  # past the time-out, to finish an attempt and find the cause
_SEE_STATUS = "`cdc status` shows the state of each part."


class Pending(Exception):
    """Says what is still being waited for."""


class AbandonedWait(FatalError):
    """A time-out that has left a thread behind, which ends when its request does."""


class Deadline:
    """Polls until a time-out. In a long wait, it gives the obstacle to `tell` every few seconds.

    `diagnose` may know why the obstacle lasts. It is asked only when that would be shown.
    """

    def __init__(
        self,
        timeout: float | None,
        tell: Callable[[str], None] | None = None,
        diagnose: Callable[[], str | None] = lambda: None,
        pause: Callable[[float], object] = time.sleep,
    ) -> None:
        self._pause = pause
        self._timeout = timeout
        self._started = time.monotonic()
        self._tell = tell
        self._diagnose = diagnose
        self._telling = Interval(TELL_SECONDS)
        self._telling.restart()
        self._obstacle = ""
        self._is_abandoned = False

    def enforce(self, work: Callable[[], T]) -> T:
        """Runs work that calls `until`, and keeps to the time-out even while one of its requests gets no answer."""
        if self._timeout is None:
            return work()
        try:
            return run_until(self._started + self._timeout, lambda _: work(), GRACE_SECONDS)
        except Overdue as overdue:
            in_kafka = any(module.startswith("cdc.kafka.") for module in overdue.modules)
            silence = overdue.silence or ("Kafka has not answered." if in_kafka else None)
            parts = f"Gave up after {self._timeout:g} s.", silence, self._obstacle
            raise AbandonedWait(" ".join(map(str, filter(None, parts))), _SEE_STATUS) from None
        finally:
            self._is_abandoned = True  # also by Ctrl-C, after which no more barriers may be written

    def until(self, attempt: Callable[[], None]) -> None:
        """Repeats an attempt until it raises neither `Pending` nor `TransientError`."""
        while True:
            try:
                return attempt()
            except (Pending, TransientError) as raised:
                obstacle, is_pending = str(raised), isinstance(raised, Pending)  # an error names its own cause
            if self._is_abandoned:
                raise AbandonedWait(obstacle)
            self._obstacle, waited = obstacle, time.monotonic() - self._started
            if self._timeout is not None and waited >= self._timeout:
                remedy = _SEE_STATUS
                if is_pending:
                    remedy = self._diagnose() or f"Is `cdc run` running? {remedy}"
                raise FatalError(f"Gave up after {self._timeout:g} s. {obstacle}", remedy)
            if self._tell and self._telling.due():
                self._tell(f"{obstacle} {cause}" if is_pending and (cause := self._diagnose()) else obstacle)
            self._pause(min(0.5, POLL_SECONDS + waited / 10))


def wait(
    pipeline: LoadedPipeline,
    timeout: float | None = None,
    watch: Callable[[], None] = lambda: None,
    tell: Callable[[str], None] | None = None,
) -> None:
    """Raises `FatalError` at the time-out, and where waiting cannot help. `watch` may raise, to end it sooner."""
    diagnosis = _Diagnosis(pipeline)
    deadline = Deadline(timeout, tell, diagnosis.worst_cause)

    def work() -> None:
        with Observer(pipeline) as observer, closing(diagnosis):
            deadline.until(_PipelineWait(observer, watch).attempt)

    deadline.enforce(work)


class _Diagnosis:
    """Asks the model which step holds a wait up. A wait that ends soon measures nothing."""

    def __init__(self, pipeline: LoadedPipeline) -> None:
        self._pipeline = pipeline
        self._tracker: StatusTracker | None = None

    def worst_cause(self) -> str | None:
        self._tracker = self._tracker or StatusTracker(self._pipeline)
        causes = (each for each in self._tracker.report().status.causes if each.state in (*BROKEN, "delayed"))
        return next(map(_cause_text, causes), None)

    def close(self) -> None:
        if self._tracker:
            self._tracker.close()


def _cause_text(cause: Health) -> str:
    """From outside, a part that `cdc run` has yet to start looks like one that nobody starts. Neither has failed."""
    problem = (cause.problem or "").replace("\n  ", "\n")
    if problem.endswith(START_REMEDY):
        return f"{problem.removesuffix(START_REMEDY)}Start `cdc run`, unless it is starting."
    state = f"The {cause.step} {cause.at} is {cause.state}."
    return problem if cause.at == "Kafka" or problem.startswith(state) else f"{state} {problem}"


class StoppedView(NamedTuple):
    """Why a view's worker has stopped, and when it last tried."""

    error: FatalError
    failed_ms: int


def stopped_views(pipeline: LoadedPipeline) -> dict[str, StoppedView]:
    """By label. A stopped worker tries again every few seconds, so count only a new try: the cause may be mended."""
    try:
        failures = loop_failures(pipeline)
    except FatalError:  # they only explain a wait, so one that cannot be read must not end it
        return {}
    found = {}
    for failure in sorted((each for each in failures if each.kind == "stopped"), key=lambda each: each.failed_ms):
        problem, _, remedy = failure.problem.partition("\n  ")
        if not problem.startswith(f"The view {failure.loop} "):
            problem = f"The view {failure.loop} is stopped. {problem}"
        found[failure.loop] = StoppedView(FatalError(problem, remedy.replace("\n  ", "\n")), failure.failed_ms)
    return found


def require_own_source_or_wait(connector: Connector, checkpoint: Checkpoint) -> None:
    """Call it before a barrier, since that is a write, and `url` may lead to another's database."""
    try:
        require_own_checkpoint(connector, checkpoint)
    except OtherSourceError as error:
        if error.in_use:
            raise
        raise Pending(str(error)) from None  # a reader may be about to accept this database


def wait_for_reader(observer: Observer, name: str, deadline: Deadline, watch: Callable[[Checkpoint], None]) -> None:
    """Waits only until the connector's topics hold it all. `watch` sees the checkpoint as it moves."""
    barrier = _ReaderBarrier(observer, name)

    def attempt() -> None:
        try:
            barrier.require_passed()
        finally:
            watch(observer.checkpoints[name])

    deadline.until(attempt)


class _ReaderBarrier:
    """A token that is written to a source, and that its reader copies to the checkpoint once it has caught up."""

    def __init__(self, observer: Observer, connector: str) -> None:
        self._connector = observer.pipeline.connectors[connector]
        self._checkpoint = observer.checkpoints[connector]
        self._token = secrets.token_hex(12)
        self._resend = Interval(RESEND_SECONDS)
        self._reader: str | None = None
        self._is_own_source = False

    def require_passed(self) -> None:
        if self._has_passed():
            return
        head = self._checkpoint.catch_up(stable=True).head()
        if self._has_passed():
            return
        if not self._is_own_source:
            require_own_source_or_wait(self._connector, self._checkpoint)
            self._is_own_source = self._checkpoint.head() is not None
        reader = head.reader_id if head else None
        if self._resend.due() or reader != self._reader:  # it is lost if there is no slot, or if the reader restarts
            self._reader = reader
            self._connector.send_barrier(self._token)
            self._resend.restart()
        if head and (other := other_reader_problem(self._connector, head.definition)):
            if self._checkpoint.barriers.get(self._token, "") is None:  # a 0.1.0 reader never goes on standby
                raise other
            raise Pending(f"{other.problem} {other.remedy}")
        raise Pending(f"The reader of {self._connector.name} {_doing(self._checkpoint)}.")

    def _has_passed(self) -> bool:
        """Only a reader with this file's settings counts."""
        checkpoint = self._checkpoint
        passed_a_problem = problem_token(self._token) in checkpoint.barriers
        if passed_a_problem and not any(each.problem for each in checkpoint.sources(whole=False).values()):
            self._token = secrets.token_hex(12)  # the problem has ended unseen, and its topic has yet to catch up
        return (self._token, self._connector.definition) in checkpoint.barriers.items()


def _doing(checkpoint: Checkpoint) -> str:
    """Says what keeps a reader from a barrier, as far as its checkpoint shows."""
    refreshes = [(record.name, record.refresh) for record in checkpoint.sources().values() if record.refresh]
    if not refreshes:
        return "has not caught up" if checkpoint.head() else "has not started"
    refreshes.sort(key=lambda each: -each[1].rows)  # those in progress first
    names = [f"{name} ({progress_text(progress)})" if progress.rows else name for name, progress in refreshes]
    return f"is refreshing {first_few(names, NAMED_REFRESHES)}"


class _PipelineWait:
    """How far one wait has come. It starts over when a topic is lost or a stream is to be rebuilt."""

    def __init__(self, observer: Observer, watch: Callable[[], None]) -> None:
        self._observer = observer
        self._pipeline = observer.pipeline
        self._watch = watch
        self._ends: dict[str, tuple[Topic, dict[int, int]]] | None
        self._began_ms = self._passed_ms = now_ms()
        self._failure_check = Interval(FAILURE_CHECK_SECONDS)
        self._failure_check.restart()
        self._start()

    def attempt(self) -> None:
        self._watch()
        try:
            for barrier in self._barriers:
                barrier.require_passed()
        except Pending:
            # What the reader has yet to send may mend a view that serves, but hardly one that could not be made.
            self._require_no_stopped_worker(self._pipeline.views, self._began_ms + CATALOG_SECONDS * 1000, unmade=True)
            raise
        if self._ends is None:
            self._ends, self._passed_ms = self._take_ends(), now_ms()
        unreached = [plan for plan in self._pipeline.views if plan not in self._reached]
        self._require_no_stopped_worker(unreached, self._passed_ms)
        for plan in unreached:
            self._reached[plan] = self._require_reached(plan, *self._ends[plan.source.topic])
        for sink in self._pipeline.sinks.values():
            if loss := sink.data_loss():
                raise loss
        self._require_no_dead_letters()

    def _require_no_stopped_worker(self, plans: Collection[ViewPlan], since_ms: int, unmade: bool = False) -> None:
        if not (plans and self._failure_check.due()):
            return
        stopped = {label: each for label, each in stopped_views(self._pipeline).items() if each.failed_ms > since_ms}
        for plan in (each for each in plans if each.label in stopped):
            if not (unmade and self._observer.views[plan].generations()):
                raise stopped[plan.label].error

    def _start(self) -> None:
        self._barriers = [_ReaderBarrier(self._observer, name) for name in self._pipeline.connectors]
        self._ends = None
        self._reached: dict[ViewPlan, Generation | None] = {}

    def _take_ends(self) -> dict[str, tuple[Topic, dict[int, int]]]:
        kafka, checkpoints = self._pipeline.kafka, self._observer.checkpoints
        records = {topic: record for each in checkpoints.values() for topic, record in each.sources().items()}
        read = {plan.source.topic for plan in self._pipeline.views}
        found = topics.describe(kafka, read | records.keys())
        for stream in self._pipeline.streams.values():
            built, head = records.get(stream.topic), checkpoints[stream.name].head()
            if built and head and stream.awaits_rebuild(bytes(built.state), bytes(head.position), bool(built.problem)):
                self._start()
                raise Pending(f"The stream {stream.name} is yet to be rebuilt by a `cdc run` with this file.")
        for name, record in records.items():
            self._require_same_topic(record.topic, found.get(name))
            if problem := self._observer.source_problem(record, found[name]):
                raise FatalError(problem)
        for plan in self._pipeline.views:
            if plan.source.connector and plan.source.topic not in records:
                raise FatalError(f"No captured table feeds the view {plan.label}.", "`cdc check` says why.")
            if plan.source.topic not in found:
                raise FatalError(no_topic_problem(plan), "Check the spelling, or start its writer.")
        return {name: (found[name], topics.end_offsets(kafka, found[name])) for name in read}

    def _require_reached(self, plan: ViewPlan, topic: Topic, ends: dict[int, int]) -> Generation | None:
        observer, context = self._observer, self._observer.contexts[plan]
        observer.read_checkpoint(plan)
        if (progress := observer.progress(plan)) is None:
            self._require_same_topic(topic, observer.topic(plan))
            generations = context.view.generations()
            if plan.source.foreign and not (generations or observer.feed(plan, topic, generations)):
                return None  # no worker sets a view up before its topic has a row
            if is_edited(generations, plan):
                raise Pending(pending_edit(context))
            raise Pending(f"No worker has set up the view {plan.label}.")
        self._require_same_topic(topic, progress.topic)
        if behind := lag(progress.positions, ends):
            raise Pending(f"The view {plan.label} is {counted(behind, 'offset')} behind.")
        if not (progress.generation.live or progress.missed_deletes):
            refusal = switch_refusal(context, topic, progress.generation)
            raise refusal or Pending(f"The view {plan.label} is being rebuilt.")
        context.view.make_readable(progress.generation)
        if progress.needs_rebuild:
            raise (Pending if self._pipeline.rebuilds_itself else FatalError)(progress.needs_rebuild)
        if problem := context.view.problem(progress.generation):
            raise problem
        context.view.confirm(progress.generation)
        return progress.generation

    def _require_same_topic(self, known: Topic, found: Topic | None) -> None:
        if found is None or found.id != known.id:
            self._start()
            raise Pending(f"The topic {known.name} was lost, and has yet to be refilled.")

    def _require_no_dead_letters(self) -> None:
        pipeline = self._pipeline
        captured = {topic for checkpoint in self._observer.checkpoints.values() for topic in checkpoint.sources()}
        captured |= {outbox_topic(pipeline.internal_topics(name)) for name in pipeline.connectors}
        letters = []
        for name in pipeline.connectors:
            letters += [(each.topic, each) for each in read_dead_letters(pipeline, name) if each.topic in captured]
        for sink in pipeline.sinks:
            current = {(plan.name, each.id) for plan, each in self._reached.items() if each and plan.sink == sink}
            found = read_dead_letters(pipeline, sink)
            letters += [(f"{sink}.{each.view}", each) for each in found if (each.view, each.generation) in current]
        if letters:
            place, first = letters[0]
            raise FatalError(
                f"{counted(len(letters), 'dead letter')} {'is' if len(letters) == 1 else 'are'} unresolved. "
                f"The first row that could not be written is {first.key} of {place}: {first.reason}",
                "Correct the row or the cause, then run `cdc dlq retry`. `cdc dlq list` shows them all, "
                "and `cdc dlq dismiss` gives one up.",
            )
