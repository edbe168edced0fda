"""Assembles a pipeline's status from its gauges, once or over time."""

import time
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import ExitStack, closing
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from cdc.connector import SourceStatus
from cdc.errors import CdcError
from cdc.health.figures import ConnectorStatus, DeadLetterSummary, PipelineStatus, ViewStatus
from cdc.health.gauges import SHOWN_LETTERS, ConnectorGauge, SinkGauge, unmeasured
from cdc.health.sampling import GAP_SECONDS, Rate, ReaderLag, Sample, Sampler, SamplingPace, StallTimer
from cdc.kafka.checkpoint import now_ms
from cdc.pipeline import LoadedPipeline
from cdc.reader.ownership import require_own_source

# JOINED: A pipeline's state at one moment. A server that is away becomes a problem in the report, not an error.


def status(pipeline: LoadedPipeline) -> PipelineStatus:
    connectors = [_ask_source(pipeline, name) for name in pipeline.connectors]
    with ExitStack() as stack:
        logs = {
            name: stack.enter_context(closing(ConnectorGauge(pipeline.kafka, connector)))
            for name, connector in pipeline.connectors.items()
        }
        sinks = [stack.enter_context(closing(SinkGauge(pipeline, name, logs))) for name in pipeline.sinks]
        try:
            require_own_source(pipeline)
            for connector in connectors:
                figures = logs[connector.name].read()
                connector.checkpoint_ms, connector.tables = figures.checkpoint_ms, figures.tables
                connector.notes = connector.notes + figures.notes
                connector.problem = connector.problem or figures.problem
            views = [view for sink in sinks for view in sink.read().views]
        except CdcError as error:  # held WAL matters most while Kafka is away
            views = [unmeasured(plan, str(error)) for plan in pipeline.views]
            for connector in connectors:
                connector.problem = connector.problem or str(error)
    return PipelineStatus(pipeline.name, connectors, views)


def connector_status(name: str, source: SourceStatus) -> ConnectorStatus:
    sizes = source.behind_bytes, source.held_bytes
    return ConnectorStatus(
        name,
        source.reading,
        *sizes,
        notes=source.notes,
        problem=source.problem,
        stream=source.stream,
        failing_writes=source.failing_writes,
    )


def _ask_source(pipeline: LoadedPipeline, name: str) -> ConnectorStatus:
    try:
        return connector_status(name, pipeline.connectors[name].status())
    except CdcError as error:
        return ConnectorStatus(name, problem=str(error))


# JOINED: A pipeline followed over time, for the metrics, the status page and `cdc status --watch`.

SAMPLE_TIMEOUT_SECONDS = 4
HISTORY_MS = 15 * 60_000
HISTORY_STEP_MS = 1500
LAGGING_SECONDS = 60  # as on the status page

Part = Literal["source", "log", "views"]


class Freshness(Struct, frozen=True):
    """Of one part's figures. If it has a problem, they are missing."""

    component: str
    part: Part
    age_seconds: float
    problem: str | None


class TrendPoint(Struct, frozen=True):
    """The whole pipeline in four figures. One that lacks a part of it is None."""

    ts_ms: int
    lag_seconds: float | None  # of the live view that is furthest behind
    write_rate: float | None
    apply_rate: float | None
    held_bytes: float | None


class StatusReport(Struct):
    """Rates are offsets a second."""

    status: PipelineStatus
    freshness: list[Freshness] = []
    write_rates: dict[str, float] = {}  # by topic
    apply_rates: dict[str, float] = {}  # by a view's label
    reader_lags: dict[str, float] = {}  # seconds, by connector
    letters: list[DeadLetterSummary] = []  # the newest few, newest first
    history: list[TrendPoint] = []
    standstills: dict[str, float] = {}  # seconds that a rebuild has not moved, by label. Its lag says nothing.

    @property
    def healthy(self) -> bool:
        """Seen from outside, a process that has stalled shows only as lag."""
        lags = (view.lag_seconds or 0 for view in self.status.views if view.live)
        worst = max([*self.reader_lags.values(), *lags, *self.standstills.values()], default=0)
        return self.status.healthy and worst <= LAGGING_SECONDS

    def knows(self, component: str, part: Part) -> bool:
        return any((each.component, each.part, each.problem) == (component, part, None) for each in self.freshness)


class _Count(NamedTuple):
    name: str
    at: float
    offsets: int | None
    generation: str | None = None  # a new one counts from 0 again


def unmeasured_report(pipeline: LoadedPipeline, only: Collection[str], problem: str) -> StatusReport:
    """With no figure at all."""
    connectors = [ConnectorStatus(name, problem=problem) for name in pipeline.connectors if not only or name in only]
    views = [unmeasured(plan, problem) for plan in pipeline.views if not only or plan.sink in only]
    freshness = [Freshness(name, part, 0, problem) for name, part in _parts(pipeline, only)]
    return StatusReport(
        PipelineStatus(pipeline.name, connectors, views),
        freshness,
        history=[TrendPoint(now_ms(), None, None, None, None)],
    )


def _parts(pipeline: LoadedPipeline, only: Collection[str]) -> list[tuple[str, Part]]:
    parts: list[tuple[str, Part]] = []
    for name in pipeline.connectors:
        parts += [(name, "source"), (name, "log")]
    parts += [(name, "views") for name in pipeline.sinks]
    return [(name, part) for name, part in parts if not only or name in only]


class StatusTracker:
    """Touches no server before the first `look`. One thread at a time looks."""

    def __init__(self, pipeline: LoadedPipeline, only: Collection[str] = (), pace: SamplingPace | None = None) -> None:
        pace = pace or SamplingPace()
        self._logs = logs = {name: ConnectorGauge(pipeline.kafka, each) for name, each in pipeline.connectors.items()}
        self._pipeline = pipeline
        self._gauges = {name: SinkGauge(pipeline, name, logs) for name in pipeline.sinks if not only or name in only}
        self._samplers = {(name, part): self._sampler(name, part, pace) for name, part in _parts(pipeline, only)}
        self._reader_lags = {name: ReaderLag() for name in pipeline.connectors if not only or name in only}
        self._standstills = {plan.label: StallTimer() for plan in pipeline.views}
        self._write_rates: dict[str, Rate] = {}
        self._apply_rates: dict[str, Rate] = {}
        self._history: deque[TrendPoint] = deque()

    def look(self, patience: float = SAMPLE_TIMEOUT_SECONDS) -> StatusReport:
        for sampler in self._samplers.values():
            sampler.ask()
        return self._assemble({key: sampler.answer(patience) for key, sampler in self._samplers.items()})

    def close(self) -> None:
        for parts in (self._samplers, self._gauges, self._logs):
            for part in parts.values():
                part.close()

    def _sampler(self, name: str, part: Part, pace: SamplingPace) -> Sampler[Any]:
        if part == "source":
            return Sampler(f"the source of {name}", self._pipeline.connectors[name].status, pace)
        if part == "log":
            return Sampler(f"the topics of {name}", self._logs[name].read, pace)
        return Sampler(f"the views of {name}", self._gauges[name].read, pace)

    def _assemble(self, samples: dict[tuple[str, Part], Sample[Any]]) -> StatusReport:
        look, now = StatusReport(PipelineStatus(self._pipeline.name, [], [])), time.monotonic()
        look.freshness = [Freshness(*key, now - each.began, each.problem) for key, each in samples.items()]
        written: list[_Count] = []
        applied: list[_Count] = []
        for name in self._reader_lags:
            connector = self._add_connector(look, name, samples[name, "source"], samples[name, "log"])
            written += [_Count(table.topic, samples[name, "log"].began, table.written) for table in connector.tables]
        for name in self._gauges:
            views = self._add_views(look, name, samples[name, "views"])
            began = samples[name, "views"].began
            applied += [_Count(view.label, began, view.applied, view.generation) for view in views]
        look.write_rates, look.apply_rates = _rates(self._write_rates, written), _rates(self._apply_rates, applied)
        look.letters = sorted(look.letters, key=lambda letter: -letter.ts_ms)[:SHOWN_LETTERS]
        look.history = self._with_moment(_moment(look))
        return look

    def _add_connector(self, look: StatusReport, name: str, source: Sample[Any], log: Sample[Any]) -> ConnectorStatus:
        connector = connector_status(name, source.value) if source.value else ConnectorStatus(name)
        connector.problem = connector.problem or source.problem or log.problem
        if figures := log.value:
            connector.checkpoint_ms, connector.tables = figures.checkpoint_ms, figures.tables
            connector.notes = connector.notes + figures.notes
            connector.problem = connector.problem or figures.problem
            look.letters += figures.letters
            if connector.behind_bytes is not None:
                look.reader_lags[name] = self._reader_lags[name].note(
                    source.began, connector.behind_bytes, figures.checkpoint_ms, figures.delay_seconds
                )
        look.status.connectors.append(connector)
        return connector

    def _add_views(self, look: StatusReport, sink: str, sample: Sample[Any]) -> list[ViewStatus]:
        plans = (plan for plan in self._pipeline.views if plan.sink == sink)
        views, letters = sample.value or ([unmeasured(plan, sample.problem) for plan in plans], [])
        look.status.views += views
        look.letters += letters
        for view in views:
            if view.lag is not None and not view.live:
                place = view.generation, view.applied
                look.standstills[view.label] = self._standstills[view.label].note(sample.began, place, view.lag > 0)
        return views

    def _with_moment(self, moment: TrendPoint) -> list[TrendPoint]:
        history = self._history
        if history and not 0 <= moment.ts_ms - history[-1].ts_ms <= GAP_SECONDS * 1000:
            history.clear()  # nobody was looking, or the clock was set
        while history and moment.ts_ms - history[0].ts_ms > HISTORY_MS:
            history.popleft()
        past = list(history)
        if not history or moment.ts_ms - history[-1].ts_ms >= HISTORY_STEP_MS:
            history.append(moment)
        return [*past, moment]


def _rates(kept: dict[str, Rate], counts: Iterable[_Count]) -> dict[str, float]:
    """Forgets those that have no count now, as tables come and go."""
    known, rates = dict(kept), {}
    kept.clear()
    for name, at, offsets, generation in counts:
        if offsets is not None:
            kept[name] = known.get(name) or Rate()
            if (rate := kept[name].note(at, offsets, generation)) is not None:
                rates[name] = rate
    return rates


def _moment(look: StatusReport) -> TrendPoint:
    connectors, views = look.status.connectors, look.status.views
    lags = [view.lag_seconds for view in views if view.live or (view.problem and not view.generation)]
    held = [each.held_bytes for each in connectors if each.held_bytes is not None]
    return TrendPoint(
        now_ms(),
        max(lag or 0 for lag in lags) if lags and None not in lags else None,
        sum(look.write_rates.values()) if look.write_rates and _all_known(look, "log") else None,
        sum(look.apply_rates.values()) if look.apply_rates and _all_known(look, "views") else None,
        sum(held) if held and _all_known(look, "source") else None,
    )


def _all_known(look: StatusReport, part: Part) -> bool:
    return not any(each.problem for each in look.freshness if each.part == part)
