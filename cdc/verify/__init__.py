"""Proves that a view equals its source, or says where it does not, and repairs it.

An item is one thing in a view, such as a document or a Redis key. Drift is an item that differs for another reason
than lag. Both sides are being written meanwhile, so a comparison (comparison.py) has three steps:

1. target.py waits until the view has a live generation to compare.
2. scan.py reads all rows and all items once, and lists the mismatches. Most of those are only lag.
3. recheck.py reads each mismatch again between two barriers, and so tells drift from lag.

With `repair`, the comparison then has the drifted rows sent again, and the view is compared once more.
"""

import time
from collections.abc import Callable
from contextlib import closing

import structlog

from cdc.errors import ConfigError, FatalError, TransientError
from cdc.health.observer import Observer
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.reader.ownership import require_own_source
from cdc.retry import Backoff
from cdc.sink import View
from cdc.spill import spill
from cdc.verify.comparison import DriftHistory, ViewComparison
from cdc.verify.report import Difference, Drift, Report, StreamReport
from cdc.verify.target import ProgressTimeout, TargetChanged, VerifyTarget

__all__ = ["Difference", "Drift", "Report", "StreamReport", "verify", "why_unverifiable"]

log = structlog.get_logger()

RESTARTS = 4
RESTART_SECONDS = 0.25  # at first, so that a brief outage does not use up the restarts
REPAIRS = 3


def verify(
    pipeline: LoadedPipeline,
    plan: ViewPlan,
    repair: bool = False,
    timeout: float | None = None,
    each_drift: Callable[[Drift], None] | None = None,
    show: Callable[[int, int], None] = lambda done, total: None,
) -> Report:
    """A failure becomes the report's `problem`. `each_drift` is given every drifted item at the end, one at a time."""
    if (why := why_unverifiable(pipeline, plan)) or plan.source.connector is None:
        raise ConfigError(f"The view {plan.label} cannot be verified. {why}")
    expires = None if timeout is None else time.monotonic() + timeout
    progress_timeout = ProgressTimeout(pipeline.connectors[plan.source.connector], expires)
    with spill() as database, Observer(pipeline) as observer:
        history, problem = DriftHistory(database), None
        try:
            _compare_and_repair(observer, plan, progress_timeout, history, repair, show)
        except (FatalError, TransientError) as error:
            problem = str(error)
        if each_drift:
            for drift in history.entries():
                each_drift(drift)
        return history.report(plan.label, problem)


def why_unverifiable(pipeline: LoadedPipeline, plan: ViewPlan) -> str | None:
    if plan.source.connector is None:
        return "Someone else writes its topic, so there is no source to compare it with."
    with closing(pipeline.sinks[plan.sink].view(plan.name)) as view:
        if not isinstance(view, View):
            return "It is told of changes, and holds no rows to compare."
        if type(view).inspect is View.inspect:
            return "Its type of sink offers no way to look into a view."
    return None


def _compare_and_repair(
    observer: Observer,
    plan: ViewPlan,
    timeout: ProgressTimeout,
    history: DriftHistory,
    repair: bool,
    show: Callable[[int, int], None],
) -> None:
    backoff, restarts, repairs, repaired_thoroughly = Backoff(first=RESTART_SECONDS), 0, 0, False
    while True:
        try:
            require_own_source(observer.pipeline)
            # The first comparison needs no reader. The others follow a change, which it may have yet to notice.
            target = VerifyTarget(observer, plan, timeout, await_reader=bool(restarts or repairs))
            with spill() as database:
                comparison = ViewComparison(database, target)
                comparison.run(show)
                is_futile = not history.add(comparison) and repaired_thoroughly
                if stalled := comparison.stalled:
                    cannot = "--repair needs a running pipeline." if repair else "What differs may be mere lag."
                    raise FatalError(f"{stalled.problem} {cannot}", stalled.remedy)
                if stream := comparison.stream:  # a wrong result would only be sent again as it is
                    comparison.mismatches.drop_drift_of(stream.audit.wrong_keys())
                if not (repair and comparison.mismatches.has_drift()) or is_futile or repairs == REPAIRS:
                    if stream and stream.problem:
                        raise stream.problem
                    return
                repairs, repaired_thoroughly = repairs + 1, False
                comparison.repair(thorough=repairs > 1)
                repaired_thoroughly = repairs > 1
        except (TargetChanged, TransientError) as error:
            if (restarts := restarts + 1) > RESTARTS:
                remedy = error.remedy or "Verify it again when things have settled."
                raise FatalError(f"The comparison was cut short {restarts} times. {error.problem}", remedy) from None
            log.info("Starting the comparison again", because=error.problem)
            time.sleep(backoff.after_failure())
