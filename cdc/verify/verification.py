"""Verifies one view from start to end: compare, and if asked, repair and compare again."""

import sqlite3
import time
from collections.abc import Callable, Iterator
from itertools import count, islice

import msgspec
import structlog
from msgspec.structs import replace

from cdc.errors import ConfigError, FatalError, TransientError
from cdc.health.observer import Observer
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.reader.ownership import require_own_source
from cdc.sink import View
from cdc.verify import repair as repairing
from cdc.verify.comparison import ViewComparison, compare
from cdc.verify.report import Drift, Report, StreamReport
from cdc.verify.scan import spill
from cdc.verify.target import ProgressTimeout, TargetChanged, VerifyTarget

# JOINED: All the drift that the comparisons of one view have found, and which of it the last one still saw.

EXAMPLES = 10

_decode = msgspec.json.Decoder(Drift).decode


class DriftHistory:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._comparisons = self._rows = self._too_hot = 0
        self._stream: StreamReport | None = None
        database.execute("CREATE TABLE drift (id BLOB UNIQUE, kind TEXT, entry BLOB, last_seen INTEGER)")

    def enter(self, comparison: ViewComparison) -> bool:
        """Returns whether other items have drifted than in the last one."""
        before = self._totals()
        self._comparisons += 1
        self._rows, self._too_hot = comparison.first_look.rows, comparison.suspects.count_unjudged()
        self._stream = comparison.audit.report if comparison.audit else None
        statement = f"REPLACE INTO drift VALUES (?, ?, ?, {self._comparisons})"
        self._database.executemany(statement, comparison.suspects.drift())
        return self._totals() != before

    def entries(self) -> Iterator[Drift]:
        """Those that still stand come first."""
        for (entry,) in self._database.execute("SELECT entry FROM drift WHERE last_seen = ?", [self._comparisons]):
            yield _decode(entry)
        for (entry,) in self._database.execute("SELECT entry FROM drift WHERE last_seen < ?", [self._comparisons]):
            yield replace(_decode(entry), repaired=True)

    def report(self, view: str, problem: str | None) -> Report:
        return Report(
            view,
            self._rows,
            **dict(self._database.execute("SELECT kind, count(*) FROM drift GROUP BY kind")),
            repaired=self._totals()[1],
            too_hot=self._too_hot,
            examples=tuple(islice(self.entries(), EXAMPLES)),
            problem=problem,
            stream=self._stream,
        )

    def _totals(self) -> tuple[int, int]:
        """How many were found, and how many of those are gone."""
        query = "SELECT count(*), count(*) FILTER (WHERE last_seen < ?) FROM drift"
        found, gone = self._database.execute(query, [self._comparisons]).fetchone()
        return found, gone


# JOINED: Verifies one view from start to end: compare, and if asked, repair and compare again.

log = structlog.get_logger()

RESTARTS = 4
PAUSE_SECONDS = 0.25  # longer each time, so that a brief outage does not use up the restarts
REPAIRS = 3


def why_unverifiable(pipeline: LoadedPipeline, plan: ViewPlan) -> str | None:
    if plan.source.connector is None:
        return "Someone else writes its topic, so there is no source to compare it with."
    if type(pipeline.sinks[plan.sink].view(plan.name)).inspect is View.inspect:
        return "Its type of sink offers no way to look into a view."
    return None


def verify(
    pipeline: LoadedPipeline,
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
    patience = ProgressTimeout(pipeline.connectors[connector], timeout)
    with spill() as database, Observer(pipeline) as observer:
        ledger, problem = DriftHistory(database), None

        def find_subject(is_repeated: bool) -> VerifyTarget:
            require_own_source(pipeline)
            return VerifyTarget(observer, plan, connector, patience, is_repeated)

        try:
            _compare_until_done(find_subject, ledger, repair, show)
        except (FatalError, TransientError) as error:
            problem = str(error)
        if each_drift:
            for drift in ledger.entries():
                each_drift(drift)
        return ledger.report(plan.label, problem)


def _compare_until_done(
    find_subject: Callable[[bool], VerifyTarget], ledger: DriftHistory, repair: bool, show: Callable[[int, int], None]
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
        except (TargetChanged, TransientError) as error:
            if (restarts := restarts + 1) > RESTARTS:
                remedy = error.remedy or "Verify it again when things have settled."
                raise FatalError(f"The comparison was cut short {restarts} times. {error.problem}", remedy) from None
            log.info("Starting the comparison again", because=error.problem)
            time.sleep(restarts * PAUSE_SECONDS)
