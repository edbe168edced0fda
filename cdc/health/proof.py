"""Says of a view when it was last proved equal to its source, and what has drifted."""

from collections.abc import Sequence
from contextlib import closing
from datetime import timedelta

from msgspec.structs import replace

from cdc.errors import FatalError
from cdc.health.figures import Completion, Verification, counted, duration_text
from cdc.kafka.checkpoint import now_ms
from cdc.kafka.verification import ComparisonResult, Findings, VerificationTopic, ViewRecords, Walk
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.sink import Generation, View

OVERDUE_ROUNDS = 3
LEAST_OVERDUE = timedelta(hours=1)


def why_unverifiable(pipeline: LoadedPipeline, plan: ViewPlan) -> str | None:
    if plan.source.connector is None:
        return "Someone else writes its topic, so there is no source to compare it with."
    with closing(pipeline.sinks[plan.sink].view(plan.name)) as view:
        if not isinstance(view, View):
            return "It is told of changes, and holds no rows to compare."
        if type(view).inspect is View.inspect:
            return "Its type of sink offers no way to look into a view."
    return None


class ProofGauge:
    """Reads the records of some views. One thread reads, and any may ask for what it last found."""

    def __init__(self, pipeline: LoadedPipeline, plans: Sequence[ViewPlan]) -> None:
        self._settings = pipeline.verify
        self._refusals = {plan.label: why_unverifiable(pipeline, plan) for plan in plans if pipeline.verify}
        self._topic = VerificationTopic(pipeline.kafka, pipeline.name)
        self._records: dict[str, ViewRecords] = {}
        self._unreadable: str | None = None

    def read(self) -> None:
        if all(self._refusals.values()):
            return
        try:
            self._topic.catch_up(stable=True).disconnect()
            self._records, self._unreadable = {label: self._topic.of(label) for label in self._refusals}, None
        except FatalError as error:  # the view's other figures are still good
            self._records, self._unreadable = {}, str(error)

    def of(self, label: str, generations: Sequence[Generation] | None) -> Verification | None:
        """`generations` is None if the store has not answered."""
        if self._settings is None:
            return None
        if refusal := self._refusals[label]:
            return Verification("unverifiable", "not verifiable", note=refusal)
        if (records := self._records.get(label)) is None:
            is_overdue = bool(self._unreadable)
            return Verification("unknown", "unknown", problem=self._unreadable, overdue=is_overdue)
        return verification_of(label, records, generations, self._settings.every, now_ms())


def verification_of(
    label: str, records: ViewRecords, generations: Sequence[Generation] | None, every: timedelta, at_ms: int
) -> Verification:
    """What was found in one generation says nothing of the next."""
    result, walk, since_ms = records.result, records.walk, records.round.since_ms if records.round else None
    if generations is not None:
        live = {each.id: each.created_ms for each in generations if each.live}
        result = result if result and result.generation in live else None
        walk = walk if walk and walk.generation in live else None
        since_ms = max([since_ms or 0, *live.values()])  # so it is also overdue if no instance has ever verified
    findings = result.findings if result else Findings()
    is_partial = False
    if walk and walk.findings.drift > findings.drift:
        findings, is_partial = walk.findings, True

    verification = _conclusion(label, result, findings, is_partial, at_ms)
    problems = [verification.problem]
    waited_ms = at_ms - (max(since_ms or 0, result.judged_ms if result else 0) or at_ms)
    if overdue := timedelta(milliseconds=waited_ms) > max(OVERDUE_ROUNDS * every, LEAST_OVERDUE):
        problems.append(f"{label} has not been proved equal for {duration_text(waited_ms / 1000)}.")
    if records.round and records.round.obstacle:
        problems.append(f"The comparison of {label} is held up. {records.round.obstacle}")
    return replace(
        verification,
        problem="\n".join(filter(None, problems)) or None,
        findings=findings if result or is_partial else None,
        proved_ms=result.proved_ms if result else None,
        compared_ms=result.ended_ms if result else None,
        repaired=result.repaired if result else 0,
        progress=_progress(walk) if walk else None,
        overdue=overdue,
    )


def _conclusion(
    label: str, result: ComparisonResult | None, findings: Findings, is_partial: bool, at_ms: int
) -> Verification:
    proved = f"{duration_text(max(0, at_ms - result.proved_ms) / 1000)} ago" if result and result.proved_ms else None
    before = f"; equal {proved}" if proved else ""
    problem = f"{label}: {result.problem}" if result and result.problem else None
    if findings.drift:
        summary = f"{findings.drift:,} drifted{' so far' * is_partial}{before}"
        return Verification("drifted", summary, problem=None if is_partial else problem)
    if result is None:
        return Verification("pending", "not yet")
    if result.proved_ms != result.ended_ms:
        counts = {"unwritten": findings.unwritten, "too hot to judge": findings.too_hot}
        but = " and ".join(f"{count:,} {what}" for what, count in counts.items() if count)
        return Verification("unproved", f"not proved{f': {but}' * bool(but)}{before}", problem=problem)
    if result.only_topic:
        note = "It was compared with its stream's topic, since Postgres cannot compute that stream's results."
        return Verification("equal", f"equal to its topic {proved}", note=note)
    return Verification(
        "equal", f"equal {proved}" + f", after {counted(result.repaired, 'repair')}" * bool(result.repaired)
    )


def _progress(walk: Walk) -> Completion:
    """A row counts half when it is read from the source, and half when it is read from the view."""
    total = max(walk.estimate, walk.rows) if walk.side == "rows" else walk.rows
    return Completion((walk.rows + min(walk.items, walk.rows)) // 2, total if walk.estimate else None, "rows")
