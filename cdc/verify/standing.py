"""The child process of `cdc run` that compares every view with its source, round after round.

Each instance has one, and a consumer group elects the one that works. It runs at a low priority, and whatever befalls
it, the reader and the workers go on.
"""

import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing
from functools import partial

import structlog

from cdc.config.settings import VerifySettings
from cdc.errors import CdcError, TransientError
from cdc.health.figures import StatusReport
from cdc.health.model import BROKEN, assess
from cdc.health.observer import Observer
from cdc.health.proof import why_unverifiable
from cdc.health.status import StatusTracker
from cdc.kafka.checkpoint import now_ms
from cdc.kafka.definitions import DefinitionTopic, GroupMembership
from cdc.kafka.verification import ViewRecords
from cdc.operations.child import helper_child, run_child
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.reader.ownership import require_own_source
from cdc.retry import Backoff, Interval
from cdc.runtime.supervisor import ChildProcess
from cdc.topic_names import verify_topic
from cdc.verify.journal import RoundStore, SaveFailed
from cdc.verify.rounds import SLICE_SECONDS, Steps, ViewRound

log = structlog.get_logger()

NAME = "_verify"  # of its process, which no component can have
NICENESS = 5
POLL_SECONDS = 0.5
DEFINITION_SECONDS = 3
STOP_SECONDS = 2  # after which it is safe to die in mid-step
TURN_SECONDS = 60  # then the other views that are due have their turn
IDLE_SECONDS = 30  # between two looks for a view that was rebuilt
HELD_UP_SECONDS = 3
LONGEST_RETRY_SECONDS = 300
VIEW_DELAY_SECONDS = 5
READER_DELAY_SECONDS = 15  # even an idle reader takes some seconds to confirm
MAX_OBSTACLE_LENGTH = 2000


class _NoLongerElected(Exception):
    """This instance is stopping, or no longer the one that verifies."""


def verifier_children(pipeline: LoadedPipeline, only: Collection[str]) -> list[ChildProcess]:
    """An instance that reads no source need not be able to reach one."""
    sources = pipeline.connectors.keys() - pipeline.streams.keys()
    is_wanted = pipeline.verify and pipeline.views and (sources & set(only) if only else sources)
    return [helper_child(pipeline, __name__, NAME)] if is_wanted else []


def run_verifier(pipeline: LoadedPipeline, stop: threading.Event) -> None:
    """Stands for election while its file is the current one, and verifies in another thread while it is elected."""
    elected, definitions = threading.Event(), DefinitionTopic(pipeline.kafka, pipeline.name)
    worker = threading.Thread(target=_verify_while_elected, args=[pipeline, elected, stop], daemon=True)
    worker.start()
    is_current, checking, complaining = False, Interval(DEFINITION_SECONDS), Interval(3600)
    with closing(GroupMembership(pipeline.kafka, pipeline.name, verify_topic(pipeline.name))) as membership:
        while not stop.is_set():
            try:
                if checking.due():
                    current = definitions.read().current()
                    is_current = current is not None and current.id == pipeline.definition.id
                if is_current:
                    membership.poll()
                else:
                    membership.close()
            except TransientError:
                pass  # the reader and the workers report that Kafka is unreachable
            except CdcError as error:
                if complaining.due():
                    log.warning(error.problem, remedy=error.remedy, action="verifying no view")
            (elected.set if membership.is_elected else elected.clear)()
            stop.wait(POLL_SECONDS)
        worker.join(STOP_SECONDS)


def _verify_while_elected(pipeline: LoadedPipeline, elected: threading.Event, stop: threading.Event) -> None:
    def sleep(seconds: float) -> None:
        ends = time.monotonic() + seconds
        while not stop.is_set() and elected.is_set():
            if (left := ends - time.monotonic()) <= 0:
                return
            stop.wait(min(left, POLL_SECONDS))
        raise _NoLongerElected

    structlog.contextvars.bind_contextvars(component=NAME)
    backoff = Backoff(IDLE_SECONDS, first=1)
    while not stop.is_set():
        if not elected.wait(POLL_SECONDS):
            continue
        try:
            require_own_source(pipeline)  # before it fences anyone
            with closing(StandingVerifier(pipeline, sleep)) as verifier:
                log.info("This instance now verifies the views")
                verifier.run()
        except _NoLongerElected:
            continue
        except (CdcError, SaveFailed) as error:
            log.warning("Cannot verify the views", because=str(error), action="retrying")
        except Exception:  # or this instance would stay elected, and do nothing
            log.exception("Crashed")
        stop.wait(backoff.after_failure())


class RateLimit:
    """Says how long to rest after some rows. Time that went unused is not saved up, beyond that of one slice."""

    def __init__(self, rate: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._rate = rate
        self._clock = clock
        self._free_at = clock()

    @property
    def owed_seconds(self) -> float:
        return max(0, self._free_at - self._clock())

    def begin_slice(self) -> None:
        self._free_at = max(self._free_at, self._clock())

    def spend(self, rows: int) -> None:
        self._free_at = max(self._free_at, self._clock() - SLICE_SECONDS) + rows / self._rate


def seconds_until_due(records: ViewRecords, live: Collection[str], settings: VerifySettings, at_ms: int) -> float:
    """`live` has the id of the view's live generation, if it has one."""
    result, walk = records.result, records.round.walk if records.round else None
    if result is None or result.generation not in live or records.walk:
        return 0
    if walk and walk.findings.drift and not result.findings.drift:
        return 0  # `cdc verify` may have passed those items before they drifted
    if settings.repair and result.findings.drift and (result.by_command or not result.problem):
        return 0  # no round has tried to repair it, or said why not
    # Never for longer than `every`, in case the result came from a machine whose clock is ahead.
    return max(0, (min(result.began_ms, at_ms) - at_ms) / 1000 + settings.every.total_seconds())


def reason_to_give_way(report: StatusReport) -> str | None:
    """What is broken does not count, since it would be no better off. Give it a report that has been assessed."""
    for view in report.status.views:
        if view.health.state not in BROKEN and (view.lag_seconds or 0) > VIEW_DELAY_SECONDS:
            return f"It gives way to {view.label}, which lags."
    for each in report.status.connectors:
        if each.health.state not in BROKEN and report.reader_lags.get(each.name, 0) > READER_DELAY_SECONDS:
            return f"It gives way to the reader of {each.name}, which lags."
    return None


def is_comparable(report: StatusReport, label: str) -> bool:
    """A view that is not current would be compared in vain, or found to differ for a reason that is known."""
    health = next(view.health for view in report.status.views if view.label == label)
    return health.state in ("current", "incomplete", "drifted")


class StandingVerifier:
    """Gives each view that is due a turn, for as long as this instance is elected. `sleep` raises when it is not."""

    def __init__(self, pipeline: LoadedPipeline, sleep: Callable[[float], None]) -> None:
        assert pipeline.verify
        self.rate, self.repairs = pipeline.verify.rate, pipeline.verify.repair
        self._pipeline, self._settings, self._sleep = pipeline, pipeline.verify, sleep
        self._plans = [plan for plan in pipeline.views if not why_unverifiable(pipeline, plan)]
        self._limit = RateLimit(self.rate)
        self._rounds: dict[ViewPlan, tuple[int, Steps]] = {}  # with the end of the result that each follows
        self._turn: ViewPlan
        self._failing: set[ViewPlan] = set()  # their obstacle stands until a step succeeds
        longest = min(self._settings.every.total_seconds(), LONGEST_RETRY_SECONDS)
        self._backoffs: dict[ViewPlan, Backoff] = defaultdict(partial(Backoff, max(longest, HELD_UP_SECONDS), 1))
        self._not_before: dict[ViewPlan, float] = defaultdict(float)
        self._tracker: StatusTracker | None = None
        self._while_busy = ExitStack()
        self._store = RoundStore(pipeline)
        self._observer = Observer(pipeline)

    def run(self) -> None:
        pruning = Interval(IDLE_SECONDS)
        while True:
            if pruning.due():
                self._store.prune([plan.label for plan in self._plans])
            self._store.records.catch_up()
            for plan in self._plans:
                if time.monotonic() >= self._not_before[plan]:
                    self._not_before[plan] = self._take_turn(plan) + time.monotonic()
            wait = min(self._not_before.values(), default=time.monotonic() + IDLE_SECONDS) - time.monotonic()
            if wait > 2 * HELD_UP_SECONDS and not self._rounds:
                self._release()
            self._sleep(wait)

    def spend(self, rows: int) -> None:
        """A step that is longer than a slice, as a repair can be, rests here."""
        self._limit.spend(rows)
        if self._limit.owed_seconds > 2 * SLICE_SECONDS:
            self._rest()

    def close(self) -> None:
        with ExitStack() as steps:
            steps.callback(self._store.close)
            steps.callback(self._observer.close)
            steps.callback(self._release)
            for _, each in self._rounds.values():
                steps.callback(each.close)

    def _take_turn(self, plan: ViewPlan) -> float:
        """Returns the seconds until the view should have the next."""
        self._turn, ends = plan, time.monotonic() + TURN_SECONDS
        try:
            if plan not in self._rounds and (wait := self._seconds_until_due(plan)):
                return min(wait, IDLE_SECONDS)
            while time.monotonic() < ends:
                if not is_comparable(self._rest(), plan.label):
                    self._note(None)  # its state says why
                    return HELD_UP_SECONDS
                if plan not in self._failing:
                    self._note(None)
                goes_on = self._step(plan)
                self._failing.discard(plan)
                if not goes_on:
                    break
            return 0
        except CdcError as error:
            problem = str(error)
        except (_NoLongerElected, SaveFailed):
            raise
        except Exception:  # a plugin's fault with one view must not leave the others unverified
            log.exception("Crashed", view=plan.label)
            problem = "It has crashed. The log has the traceback."
        finally:
            self._observer.contexts[plan].disconnect()  # or the clients of all views would add up
        self._abandon(plan)
        self._failing.add(plan)
        if self._note(problem[:MAX_OBSTACLE_LENGTH]):
            log.info("A comparison was cut short", view=plan.label, because=problem, action="resuming later")
        return self._backoffs[plan].after_failure()

    def _step(self, plan: ViewPlan) -> bool:
        """Returns whether its round goes on."""
        ended_ms = self._store.records.catch_up().of(plan.label).ended_ms
        if plan not in self._rounds:
            self._rounds[plan] = ended_ms, ViewRound(self._observer, plan, self._store, self).steps()
        follows_ms, steps = self._rounds[plan]
        if follows_ms == ended_ms and next(steps, False) is None:
            return True
        self._abandon(plan)
        return False

    def _abandon(self, plan: ViewPlan) -> None:
        if plan in self._rounds:
            self._rounds.pop(plan)[1].close()

    def _seconds_until_due(self, plan: ViewPlan) -> float:
        try:
            live = [each.id for each in self._observer.views[plan].generations() if each.live]
        except TransientError:  # its workers report that
            return self._backoffs[plan].after_failure()
        if seconds := seconds_until_due(self._store.records.of(plan.label), live, self._settings, now_ms()):
            self._note(None)
        return seconds

    def _rest(self) -> StatusReport:
        """Returns once the rate allows more rows and nothing lags, with the report that shows it."""
        self._sleep(self._limit.owed_seconds)
        if self._tracker is None:
            # With plugins of its own, since it samples in other threads.
            self._tracker = self._while_busy.enter_context(closing(StatusTracker(LoadedPipeline(self._pipeline.file))))
            for connector in self._pipeline.connectors.values():
                self._while_busy.enter_context(connector.reading_rows())
        has_given_way = False
        while reason := reason_to_give_way(report := assess(self._tracker.measure(most_age=SLICE_SECONDS))):
            self._note(reason)
            self._sleep(SLICE_SECONDS)
            has_given_way = True
        if has_given_way:
            self._note(None)
        self._limit.begin_slice()
        return report

    def _note(self, obstacle: str | None) -> bool:
        """Records why the view whose turn it is does not advance. Returns whether that is news."""
        label = self._turn.label
        state = self._store.records.of(label).round
        if is_news := obstacle != (state.obstacle if state else None):
            self._store.save(label, round=self._store.round_with(label, state.walk if state else None, obstacle))
        return is_news

    def _release(self) -> None:
        """Between rounds it keeps no connection to the source, and no consumer that would go on fetching."""
        self._tracker = None
        self._while_busy.close()
        for topic in (self._store.records, *self._observer.checkpoints.values()):
            topic.disconnect()


if __name__ == "__main__":
    os.nice(NICENESS)
    os._exit(run_child(sys.argv[1], run_verifier))  # Python would wait for any thread that a step has started
