"""The last part of `cdc check`: shapes a few real rows for each view, and has its store judge them and its settings."""

import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

from cdc.connector import RowSample
from cdc.errors import CdcError, Finding, TransientError
from cdc.health.figures import counted, printable
from cdc.kafka.checkpoint import SchemaTopic
from cdc.operations.time_limit import Overdue, run_until
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.sink import Change, Rejection, View
from cdc.worker.shaping import RowShaper

SAMPLE_ROWS = 100
SHAPING_SECONDS = 2  # a slow transform is given fewer rows
HUNG_SECONDS = 15
TRIALS_AT_ONCE = 4
_MAX_REASON_LENGTH = 600


def trial_findings(
    pipeline: LoadedPipeline, known: Mapping[ViewPlan, RowSample], saved: Mapping[str, Mapping[str, bytes]]
) -> list[Finding]:
    """A view is tried with its connector's rows, or else with those in `known`. `saved` is each connector's state."""
    plans = [plan for plan in known if plan.shape.transform or _can_judge(pipeline, plan)]
    findings, samples = [], {}
    for name, connector in pipeline.connectors.items():
        try:
            if topics := {plan.source.topic for plan in plans if plan.source.connector == name}:
                if not saved.get(name) and name not in pipeline.streams:
                    _require_first_start(pipeline, name)
                for sample in connector.sample(topics, saved.get(name, {}), SAMPLE_ROWS):
                    samples[sample.schema.topic] = sample
        except CdcError as error:
            problem = f"Some views were tried with no rows. {error.problem}"
            findings.append(Finding(problem, error.remedy, ("connectors", name), "warning"))

    def try_view(plan: ViewPlan) -> list[Finding]:
        return list(_try_view(pipeline, plan, samples.get(plan.source.topic, known[plan])))

    with ThreadPoolExecutor(TRIALS_AT_ONCE) as threads:
        return findings + [finding for found in threads.map(try_view, plans) for finding in found]


def _require_first_start(pipeline: LoadedPipeline, connector: str) -> None:
    """Without its checkpoint, a connector that has run would sample the columns that it was holding back."""
    with SchemaTopic(pipeline.kafka, pipeline.internal_topics(connector)) as schemas:
        if schemas.catch_up().topics():
            raise TransientError(f"Kafka has lost the checkpoint of {connector}.", "`cdc run` writes a new one.")


def _can_judge(pipeline: LoadedPipeline, plan: ViewPlan) -> bool:
    with closing(pipeline.sinks[plan.sink].view(plan.name)) as view:
        return isinstance(view, View) and type(view).try_out is not View.try_out


def _try_view(pipeline: LoadedPipeline, plan: ViewPlan, sample: RowSample) -> Iterator[Finding]:
    shaper = RowShaper(plan.shape, pipeline.folder)
    upserts: list[Change] = []
    unshaped: list[Rejection] = []
    try:
        try:
            upserts, unshaped = run_until(time.monotonic() + HUNG_SECONDS, lambda _: _shape(shaper, sample))
        except Overdue:
            problem = f"{plan.shape.transform} has not returned in {HUNG_SECONDS:g} s, so no row was tried."
            yield Finding(problem, "The view stands still while it runs.", (*plan.place, "transform"), "warning")
        with closing(pipeline.sinks[plan.sink].view(plan.name)) as view:
            refused = view.try_out(shaper.schema(sample.schema), upserts) if isinstance(view, View) else []
    except TransientError as error:
        yield Finding(f"The view was not tried. {error.problem}", error.remedy, plan.place, "warning")
        return
    except CdcError as error:
        yield Finding.of(error, plan.place)
        return
    if rejections := [*unshaped, *refused]:
        yield _rejection_finding(plan, rejections, len(upserts) + len(unshaped))


def _shape(shaper: RowShaper, sample: RowSample) -> tuple[list[Change], list[Rejection]]:
    upserts, rejections, enough = [], [], time.monotonic() + SHAPING_SECONDS
    for key, row in islice(sample.rows.items(), SAMPLE_ROWS):
        shaped, rejected = shaper.apply([Change(key, 1, row, sample.schema, 0, 0)])
        upserts += [change for change in shaped if change.row is not None]
        rejections += rejected
        if time.monotonic() > enough:
            break
    return upserts, rejections


def _rejection_finding(plan: ViewPlan, rejections: Sequence[Rejection], tried: int) -> Finding:
    """A few bad rows are what dead letters are for. If most are bad, the settings are."""
    first = rejections[0]
    reason = first.reason if len(first.reason) <= _MAX_REASON_LENGTH else f"{first.reason[:_MAX_REASON_LENGTH]} [...]"
    return Finding(
        printable(
            f"{len(rejections)} of {counted(tried, 'row')} tried would be dead-lettered. "
            f"The first is {first.change.key.decode(errors='replace')}: {reason}"
        ),
        "Correct the view's settings, its transform or those rows. "
        "A field to which a transform gives another type needs a mapping or a name of its own.",
        plan.place,
        "error" if 2 * len(rejections) > tried else "warning",
    )
