"""Verifies one view from start to end: compare, and if asked, repair and compare again."""

import time
from collections.abc import Callable
from itertools import count

import structlog

from cdc.errors import ConfigError, FatalError, TransientError
from cdc.monitor.observer import Observer
from cdc.ownership import require_own_source
from cdc.pipeline import Pipeline, ViewPlan
from cdc.sink import View
from cdc.verify import repair as repairing
from cdc.verify.comparison import compare
from cdc.verify.ledger import Ledger
from cdc.verify.patience import Patience
from cdc.verify.report import Drift, Report
from cdc.verify.spill import spill
from cdc.verify.subject import Subject, Superseded

log = structlog.get_logger()

RESTARTS = 4
PAUSE_SECONDS = 0.25  # longer each time, so that a brief outage does not use up the restarts
REPAIRS = 3


def why_unverifiable(pipeline: Pipeline, plan: ViewPlan) -> str | None:
    if plan.source.connector is None:
        return "Someone else writes its topic, so there is no source to compare it with."
    if type(pipeline.sinks[plan.sink].view(plan.name)).inspect is View.inspect:
        return "Its type of sink offers no way to look into a view."
    return None


def verify(
    pipeline: Pipeline,
    plan: ViewPlan,
    repair: bool = False,
    timeout: float | None = None,
    each_drift: Callable[[Drift], None] | None = None,
    show: Callable[[int, int], None] = lambda done, total: None,
) -> Report:
    """A failure is the report's `problem`. `each_drift` is given every drifted item at the end, one at a time."""
    if (why := why_unverifiable(pipeline, plan)) or plan.source.connector is None:
        raise ConfigError(f"The view {plan.label} cannot be verified. {why}")
    connector = plan.source.connector
    patience = Patience(pipeline.connectors[connector], timeout)
    with spill() as database, Observer(pipeline) as observer:
        ledger, problem = Ledger(database), None

        def find_subject(is_repeated: bool) -> Subject:
            require_own_source(pipeline)
            return Subject(observer, plan, connector, patience, is_repeated)

        try:
            _compare_until_done(find_subject, ledger, repair, show)
        except (FatalError, TransientError) as error:
            problem = str(error)
        if each_drift:
            for drift in ledger.entries():
                each_drift(drift)
        return ledger.report(plan.label, problem)


def _compare_until_done(
    find_subject: Callable[[bool], Subject], ledger: Ledger, repair: bool, show: Callable[[int, int], None]
) -> None:
    restarts = repairs = 0
    did_all_we_can = False
    for earlier in count():
        try:
            # The first needs no reader. The others follow a change, which the reader may have yet to notice.
            with compare(find_subject(earlier > 0), show) as comparison:
                futile = not ledger.enter(comparison) and did_all_we_can
                if stalled := comparison.stalled:
                    cannot = "--repair needs a running pipeline." if repair else "What differs may be mere lag."
                    raise FatalError(f"{stalled.problem} {cannot}", stalled.remedy)
                if audit := comparison.audit:
                    audit.excuse(comparison.suspects)
                if not (repair and comparison.suspects.has_drift()) or futile or repairs == REPAIRS:
                    if audit and audit.problem:
                        raise audit.problem
                    return
                repairs, did_all_we_can = repairs + 1, False
                repairing.repair(comparison, thorough=repairs > 1)
                did_all_we_can = repairs > 1
        except (Superseded, TransientError) as error:
            if (restarts := restarts + 1) > RESTARTS:
                remedy = error.remedy or "Verify it again when things have settled."
                raise FatalError(f"The comparison was cut short {restarts} times. {error.problem}", remedy) from None
            log.info("Starting the comparison again", because=error.problem)
            time.sleep(restarts * PAUSE_SECONDS)
