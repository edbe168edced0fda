"""Proves that a view equals its source, or says where it does not, and repairs it.

An item is one thing in a view, such as a document or a Redis key. Drift is an item that differs for another reason
than lag. Both sides are being written meanwhile, so a comparison (comparison.py) has three steps:

1. target.py waits until the view has a live generation to compare.
2. scan.py reads all rows and all items once, and lists the mismatches. Most of those are only lag.
3. recheck.py reads each mismatch again, follows its rows through the topic, and so tells drift from lag.

With `repair`, the comparison then has the drifted rows sent again, and the view is compared once more.

With `verify:` in the file, `cdc run` makes the same comparisons, a slice of a view at a time: see standing.py.
"""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Self

import structlog

from cdc.errors import CdcError, ConfigError, FatalError, TransientError
from cdc.health.observer import Observer
from cdc.health.proof import why_unverifiable
from cdc.kafka.checkpoint import now_ms
from cdc.operations.time_limit import KeepWaiting, Overdue, run_until
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.reader.ownership import require_own_source
from cdc.retry import Backoff
from cdc.silence import longest_silence
from cdc.spill import spill
from cdc.verify.comparison import REPAIRS, DriftHistory, ViewComparison
from cdc.verify.findings import CommandResults, findings_of
from cdc.verify.report import Difference, Drift, Report, StreamReport
from cdc.verify.small_views import MAX_ROWS, SmallViews
from cdc.verify.target import ProgressTimeout, TargetChanged, VerifyTarget, WouldWait, timed_out

__all__ = ["Difference", "Drift", "Report", "StreamReport", "Verifier", "verify", "why_unverifiable"]

log = structlog.get_logger()

RESTARTS = 4
RESTART_SECONDS = 0.25  # at first, so that a brief outage does not use up the restarts
OVERRUN_SECONDS = 1  # in which work that has not hung notices the time-out, and reports what it has found


def verify(
    pipeline: LoadedPipeline,
    plan: ViewPlan,
    repair: bool = False,
    timeout: float | None = None,
    each_drift: Callable[[Drift], None] | None = None,
    show: Callable[[int, int], None] = lambda done, total: None,
) -> Report:
    """A failure becomes the report's `problem`. `each_drift` is given every drifted item at the end, one at a time."""
    with Verifier(pipeline, timeout) as verifier:
        return verifier.verify(plan, repair, each_drift, show)


class Verifier:
    """Verifies views one after another, within one time-out. They share their clients, and what was asked once.

    Given the `plans` that it will be asked for, in their order, it proves the small and equal ones ahead of their turn.
    """

    def __init__(self, pipeline: LoadedPipeline, timeout: float | None = None, plans: Sequence[ViewPlan] = ()) -> None:
        self.has_abandoned_work = False  # a thread hangs, and holds the clients
        self._pipeline = pipeline
        self._expires = None if timeout is None else time.monotonic() + timeout
        self._clients = ExitStack()
        self._observer = self._clients.enter_context(Observer(pipeline))
        self._source_connections = self._clients.enter_context(ExitStack())
        self._renew_source_connections()
        self._results = CommandResults(pipeline)
        self._clients.callback(self._results.send)
        self._refusals: dict[str, CdcError | None] = {}  # by connector
        self._identifying = threading.Lock()
        # The first view makes the clients. A transform or a stream's audit may take any time, and so waits its turn.
        quick = [each for each in plans[1:] if not (each.shape.transform or each.source.connector in pipeline.streams)]
        self._small_views = SmallViews(quick, self._prove_if_small, self._renew_source_connections)

    def verify(
        self,
        plan: ViewPlan,
        repair: bool = False,
        each_drift: Callable[[Drift], None] | None = None,
        show: Callable[[int, int], None] = lambda done, total: None,
    ) -> Report:
        """Works like the function `verify`."""
        if (why := why_unverifiable(self._pipeline, plan)) or plan.source.connector is None:
            raise ConfigError(f"The view {plan.label} cannot be verified. {why}")
        timeout = ProgressTimeout(self._pipeline.connectors[plan.source.connector], self._expires)

        def work(keep_waiting: KeepWaiting) -> Report:
            if report := self._small_views.take(plan):
                return report
            with spill() as database:
                history, problem = DriftHistory(database), None
                try:
                    self._compare_and_repair(plan, timeout, history, repair, show)
                except (FatalError, TransientError) as error:
                    problem = str(error)
                finally:
                    self._observer.contexts[plan].disconnect()  # or the clients of all views would add up
                if keep_waiting() and each_drift:
                    for drift in history.entries():
                        each_drift(drift)
                return history.report(plan.label, problem)

        if self._expires is None:
            return work(lambda: True)
        if time.monotonic() >= self._expires:
            return Report(plan.label, problem=str(timed_out("The comparison has not begun.")))
        try:
            return run_until(self._expires + OVERRUN_SECONDS, work)
        except Overdue as overdue:
            self.has_abandoned_work = True
            return Report(plan.label, problem=str(timed_out(self._what_hangs(plan, overdue))))
        except KeyboardInterrupt:
            self.has_abandoned_work = True
            timeout.expires = 0
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.has_abandoned_work |= not self._small_views.close()
        if not self.has_abandoned_work:
            self._clients.close()

    def _renew_source_connections(self) -> None:
        """Closes those that small views have left idle, which could leave none for a barrier or for the reader."""
        self._source_connections.close()
        for connector in self._pipeline.connectors.values():
            self._source_connections.enter_context(connector.reading_rows())

    def _prove_if_small(self, plan: ViewPlan) -> Report | None:
        """Gives up on a view that is large, differs or meets any obstacle. It changes nothing in the view."""

        def require_small(done: int, total: int) -> None:
            if max(done, total) > MAX_ROWS:
                raise WouldWait

        assert plan.source.connector
        timeout = ProgressTimeout(self._pipeline.connectors[plan.source.connector], self._expires, may_wait=False)
        with suppress(WouldWait, CdcError), spill() as database:
            history = DriftHistory(database)
            self._compare_and_repair(plan, timeout, history, False, require_small)
            return history.report(plan.label, None)
        return None

    def _what_hangs(self, plan: ViewPlan, overdue: Overdue) -> str:
        if overdue.in_transform:
            return f"The transform {plan.shape.transform} has not returned."
        parts: dict[str, object] = {f"The sink {plan.sink}": self._pipeline.sinks[plan.sink]}
        parts |= {f"The source of {name}": each for name, each in self._pipeline.connectors.items()}
        packages = {type(part).__module__.partition(".")[0]: name for name, part in reversed(parts.items())}
        for module in overdue.modules:
            if server := "Kafka" if module.startswith("cdc.kafka.") else packages.get(module.partition(".")[0]):
                return f"{server} has not answered."
        return str(longest_silence() or "The comparison is unfinished.")

    def _require_source(self, name: str) -> None:
        """Fails at once if the source cannot be reached or is another's, where a barrier would wait for it."""
        stream = self._pipeline.streams.get(name)
        for upstream in stream.upstreams.values() if stream else ():
            self._require_source(upstream.connector.name)
        with self._identifying:
            if name not in self._refusals:
                try:
                    self._pipeline.connectors[name].identify()
                    if not any(refusal is None for refusal in self._refusals.values()):
                        require_own_source(self._pipeline)
                    self._refusals[name] = None
                except CdcError as error:
                    self._refusals[name] = error
        if refusal := self._refusals[name]:
            raise refusal

    def _compare_and_repair(
        self,
        plan: ViewPlan,
        timeout: ProgressTimeout,
        history: DriftHistory,
        repair: bool,
        show: Callable[[int, int], None],
    ) -> None:
        self._require_source(timeout.connector.name)
        backoff, restarts, repairs, repaired_thoroughly = Backoff(first=RESTART_SECONDS), 0, 0, False
        while True:
            try:
                if restarts:
                    require_own_source(self._pipeline)
                # The first comparison needs no reader. The others follow a change, which it may have yet to notice.
                target = VerifyTarget(self._observer, plan, timeout, await_reader=bool(restarts or repairs))
                with spill() as database:
                    comparison = ViewComparison(database, target)
                    began_ms = now_ms()
                    comparison.run(show)
                    is_futile = not history.add(comparison) and repaired_thoroughly
                    if stalled := comparison.stalled:
                        cannot = "--repair needs a running pipeline." if repair else "What differs may be mere lag."
                        raise FatalError(f"{stalled.problem} {cannot}", stalled.remedy)
                    findings = findings_of(comparison) if self._pipeline.verify else None
                    if stream := comparison.stream:  # a wrong result would only be sent again as it is
                        comparison.mismatches.drop_drift_of(stream.audit.wrong_keys())
                    if not (repair and comparison.mismatches.has_drift()) or is_futile or repairs == REPAIRS:
                        flaw = comparison.problem()
                        if findings:
                            self._results.add(comparison, began_ms, findings, flaw)
                        if flaw:
                            raise flaw
                        return
                    require_own_source(self._pipeline)
                    repairs, repaired_thoroughly = repairs + 1, False
                    comparison.repair(thorough=repairs > 1)
                    repaired_thoroughly = repairs > 1
            except (TargetChanged, TransientError) as error:
                timeout.require_may_wait()
                timeout.require_time(error.problem)
                if (restarts := restarts + 1) > RESTARTS:
                    remedy = error.remedy or "Verify it again when things have settled."
                    problem = f"The comparison was cut short {restarts} times. {error.problem}"
                    raise FatalError(problem, remedy) from None
                log.info("Starting the comparison again", because=error.problem)
                time.sleep(backoff.after_failure())
