"""Assembles a pipeline's status from samples of its gauges."""

import time
from collections import defaultdict, deque
from collections.abc import Collection
from contextlib import closing
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict

from cdc.errors import CdcError
from cdc.health.figures import ConnectorStatus, DeadLetterSummary, PipelineStatus
from cdc.health.gauges import SHOWN_LETTERS, ConnectorGauge, SinkGauge, unmeasured
from cdc.health.sampling import GAP_SECONDS, Rate, Sample, Sampler, StallTimer, reader_lag
from cdc.kafka.checkpoint import now_ms
from cdc.pipeline import LoadedPipeline
from cdc.reader.ownership import require_own_source

SAMPLE_TIMEOUT_SECONDS = 4
HISTORY_MS = 15 * 60_000
HISTORY_STEP_MS = 1500
LAGGING_SECONDS = 60  # as on the status page

Part = Literal["source", "log", "views"]  # the metrics' label `part`, in which "log" is a connector's topics


class Freshness(Struct, frozen=True):
    """The age of one part's figures, or why they are missing."""

    component: str
    part: Part
    age_seconds: float
    problem: str | None


class TrendPoint(Struct, frozen=True):
    """The whole pipeline in four figures, each of which is None unless all its parts were measured."""

    ts_ms: int
    lag_seconds: float | None  # the longest delay of any live view
    write_rate: float | None
    apply_rate: float | None
    held_bytes: float | None


class StatusReport(Struct):
    """A status with its rates and history, for the metrics, the status page and `cdc status --watch`."""

    status: PipelineStatus
    freshness: list[Freshness] = []
    write_rates: dict[str, float] = {}  # offsets a second, by topic
    apply_rates: dict[str, float] = {}  # offsets a second, by a view's label
    reader_lags: dict[str, float] = {}  # seconds, by connector
    letters: list[DeadLetterSummary] = []  # the newest few, newest first
    history: list[TrendPoint] = []
    standstills: dict[str, float] = {}  # seconds for which a rebuild has not moved, by label. Its lag says nothing.

    @property
    def healthy(self) -> bool:
        """Seen from outside, a process that has stalled shows only as lag."""
        lags = (view.lag_seconds or 0 for view in self.status.views if view.live)
        worst = max([*self.reader_lags.values(), *lags, *self.standstills.values()], default=0)
        return self.status.healthy and worst <= LAGGING_SECONDS

    def knows(self, component: str, part: Part) -> bool:
        return any((each.component, each.part, each.problem) == (component, part, None) for each in self.freshness)


def status(pipeline: LoadedPipeline) -> PipelineStatus:
    """An unreachable server becomes a problem in the status, and raises no error."""
    with closing(StatusTracker(pipeline)) as tracker:
        return tracker.report_once().status


def unmeasured_report(pipeline: LoadedPipeline, only: Collection[str], problem: str) -> StatusReport:
    parts = _parts(pipeline, only)
    connectors = [ConnectorStatus(name, problem=problem) for name, part in parts if part == "source"]
    views = [unmeasured(plan, problem) for plan in pipeline.views if (plan.sink, "views") in parts]
    freshness = [Freshness(name, part, 0, problem) for name, part in parts]
    history = [TrendPoint(now_ms(), None, None, None, None)]
    return StatusReport(PipelineStatus(pipeline.name, connectors, views), freshness, history=history)


class StatusTracker:
    """Follows a pipeline over time. It touches no server before the first report, and serves one thread at a time."""

    def __init__(self, pipeline: LoadedPipeline, only: Collection[str] = ()) -> None:
        self._pipeline = pipeline
        self._connectors = {name: ConnectorGauge(pipeline, name) for name in pipeline.connectors}
        self._sinks = {n: SinkGauge(pipeline, n, self._connectors) for n in pipeline.sinks if not only or n in only}
        self._samplers = {key: self._sampler(*key) for key in _parts(pipeline, only)}
        self._stalls: dict[str, StallTimer] = defaultdict(StallTimer)  # by connector, or by a view's label
        self._write_rates: dict[str, Rate] = defaultdict(Rate)
        self._apply_rates: dict[str, Rate] = defaultdict(Rate)
        self._history: deque[TrendPoint] = deque()

    def report(self, timeout: float = SAMPLE_TIMEOUT_SECONDS) -> StatusReport:
        for sampler in self._samplers.values():
            sampler.ask()
        return self._assemble({key: sampler.answer(timeout) for key, sampler in self._samplers.items()})

    def report_once(self) -> StatusReport:
        """Reads each gauge in this thread, however long it takes."""
        samples: dict[tuple[str, Part], Sample[Any]] = {}
        failure = None
        try:
            require_own_source(self._pipeline)
        except CdcError as error:
            failure = str(error)
        for (name, part), sampler in self._samplers.items():
            if part == "source":  # in any case, since held WAL matters most while Kafka is down
                samples[name, part] = sampler.take()
            else:  # Kafka's time-out is waited for only once
                samples[name, part] = Sample(time.monotonic(), problem=failure) if failure else sampler.take()
                failure = samples[name, part].problem
        return self._assemble(samples)

    def close(self) -> None:
        for parts in (self._samplers, self._sinks, self._connectors):
            for part in parts.values():
                part.close()

    def _assemble(self, samples: dict[tuple[str, Part], Sample[Any]]) -> StatusReport:
        freshness = [Freshness(*key, time.monotonic() - each.began, each.problem) for key, each in samples.items()]
        report = StatusReport(PipelineStatus(self._pipeline.name, [], []), freshness)
        for (name, part), sample in samples.items():
            if part == "source":
                self._add_connector(report, name, sample, samples[name, "log"])
            elif part == "views":
                self._add_views(report, name, sample)
        self._forget_uncounted(report.status)
        report.letters = sorted(report.letters, key=lambda letter: -letter.ts_ms)[:SHOWN_LETTERS]
        report.history = self._history_up_to(_trend_point(report))
        return report

    def _sampler(self, name: str, part: Part) -> Sampler[Any]:
        if part == "source":
            return Sampler(f"the source of {name}", self._pipeline.connectors[name].status)
        if part == "log":
            return Sampler(f"the topics of {name}", self._connectors[name].read)
        return Sampler(f"the views of {name}", self._sinks[name].read)

    def _add_connector(self, report: StatusReport, name: str, source: Sample[Any], topics: Sample[Any]) -> None:
        connector = ConnectorStatus(name, **asdict(source.value)) if source.value else ConnectorStatus(name)
        connector.problem = connector.problem or source.problem or topics.problem
        report.status.connectors.append(connector)
        if figures := topics.value:
            connector.checkpoint_ms, connector.tables = figures.checkpoint_ms, figures.tables
            connector.notes = connector.notes + figures.notes
            connector.problem = connector.problem or figures.problem
            report.letters += figures.letters
            if (behind := connector.behind_bytes) is not None:
                last_batch = figures.checkpoint_ms, figures.delay_seconds
                report.reader_lags[name] = reader_lag(self._stalls[name], source.began, behind, *last_batch)
        for table in connector.tables:
            rate = None if table.written is None else self._write_rates[table.topic].add(topics.began, table.written)
            if rate is not None:
                report.write_rates[table.topic] = rate

    def _add_views(self, report: StatusReport, sink: str, sample: Sample[Any]) -> None:
        plans = (plan for plan in self._pipeline.views if plan.sink == sink)
        views, letters = sample.value or ([unmeasured(plan, sample.problem) for plan in plans], [])
        report.status.views += views
        report.letters += letters
        for view in views:
            if view.applied is None:
                continue
            if (rate := self._apply_rates[view.label].add(sample.began, view.applied, view.generation)) is not None:
                report.apply_rates[view.label] = rate
            if not view.live:
                position = view.generation, view.applied
                report.standstills[view.label] = self._stalls[view.label].add(sample.began, position, bool(view.lag))

    def _forget_uncounted(self, status: PipelineStatus) -> None:
        """Tables come and go, and a rate starts over after an outage."""
        written = {table.topic for each in status.connectors for table in each.tables if table.written is not None}
        for topic in self._write_rates.keys() - written:
            del self._write_rates[topic]
        for label in self._apply_rates.keys() - {view.label for view in status.views if view.applied is not None}:
            del self._apply_rates[label]

    def _history_up_to(self, point: TrendPoint) -> list[TrendPoint]:
        history = self._history
        if history and not 0 <= point.ts_ms - history[-1].ts_ms <= GAP_SECONDS * 1000:
            history.clear()  # nobody was asking, or the clock was set
        while history and point.ts_ms - history[0].ts_ms > HISTORY_MS:
            history.popleft()
        past = list(history)
        if not history or point.ts_ms - history[-1].ts_ms >= HISTORY_STEP_MS:
            history.append(point)
        return [*past, point]


def _parts(pipeline: LoadedPipeline, only: Collection[str]) -> list[tuple[str, Part]]:
    parts: list[tuple[str, Part]] = []
    for name in pipeline.connectors:
        parts += [(name, "source"), (name, "log")]
    parts += [(name, "views") for name in pipeline.sinks]
    return [(name, part) for name, part in parts if not only or name in only]


def _trend_point(report: StatusReport) -> TrendPoint:
    def total(part: Part, figures: Collection[float]) -> float | None:
        is_complete = not any(each.problem for each in report.freshness if each.part == part)
        return sum(figures) if figures and is_complete else None

    lags = [view.lag_seconds for view in report.status.views if view.live or (view.problem and not view.generation)]
    return TrendPoint(
        now_ms(),
        max(lag or 0 for lag in lags) if lags and None not in lags else None,
        total("log", report.write_rates.values()),
        total("views", report.apply_rates.values()),
        total("source", [each.held_bytes for each in report.status.connectors if each.held_bytes is not None]),
    )
