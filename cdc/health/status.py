"""Takes samples of a pipeline's gauges, and puts them together for the model."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Mapping
from contextlib import closing
from typing import Any

from cdc.connector import SourceStatus
from cdc.errors import TransientError
from cdc.health.figures import (
    ConnectorStatus,
    DeadLetterSummary,
    Freshness,
    Health,
    Part,
    PipelineStatus,
    StatusReport,
    Step,
    TrendPoint,
)
from cdc.health.gauges import SHOWN_LETTERS, ConnectorFigures, ConnectorGauge
from cdc.health.model import DELAYED_SECONDS, FILLING, assess, failure_at, worst
from cdc.health.sampling import GAP_SECONDS, BacklogTimer, Rate, Sample, Sampler, StallTimer, reader_lag
from cdc.health.view_gauges import SinkFigures, SinkGauge, unmeasured
from cdc.kafka.checkpoint import Checkpoint, now_ms
from cdc.kafka.failures import LoopFailure, recent_failures
from cdc.pipeline import LoadedPipeline
from cdc.reader.ownership import OtherSourceError, require_own_source
from cdc.retry import attempts
from cdc.runtime.heartbeats import QUIET_SECONDS

SAMPLE_TIMEOUT_SECONDS = 4
CONFIRM_SECONDS = 5  # a reader confirms within this long even WAL that holds nothing for it
HISTORY_MS = 15 * 60_000
HISTORY_STEP_MS = 1500
ALL_SHOWN_LETTERS = 200  # shared out among the places that have any
LEAST_SHOWN_LETTERS = 3

_Samples = dict[tuple[str, Part], Sample[Any]]


def status(pipeline: LoadedPipeline) -> PipelineStatus:
    """An unreachable server becomes a problem in the status, and raises no error."""
    with closing(StatusTracker(pipeline)) as tracker:
        return assess(tracker.measure_once()).status


def loop_failures(pipeline: LoadedPipeline) -> list[LoopFailure]:
    """Those of an instance with other settings for the part do not count: this file may be what mends them."""
    parts = pipeline.definition.parts
    return [each for each in recent_failures(pipeline.kafka, pipeline.name) if each.definition == parts.get(each.loop)]


def unmeasured_report(pipeline: LoadedPipeline, only: Collection[str], problem: str) -> StatusReport:
    parts, health = _parts(pipeline, only), Health("unknown", problem=problem)
    names = [name for name, part in parts if part == "source"]
    connectors = [ConnectorStatus(x, problem=problem, inputs=_inputs(pipeline, x), health=health) for x in names]
    views = [unmeasured(plan, health) for plan in pipeline.views if (plan.sink, "views") in parts]
    freshness = [Freshness(name, part, 0, problem) for name, part in parts]
    history = [TrendPoint(now_ms(), None, None, None, None)]
    status = PipelineStatus(pipeline.name, connectors, views)
    return StatusReport(status, freshness, history=history, writers=_writers(pipeline))


class StatusTracker:
    """Follows a pipeline over time. It touches no server before the first report, and serves one thread at a time."""

    def __init__(self, pipeline: LoadedPipeline, only: Collection[str] = ()) -> None:
        self._pipeline, self._only = pipeline, only
        self._connectors = {name: ConnectorGauge(pipeline, name) for name in pipeline.connectors}
        self._sinks = {n: SinkGauge(pipeline, n, self._connectors) for n in pipeline.sinks if not only or n in only}
        self._samplers = {key: self._sampler(*key) for key in _parts(pipeline, only)}
        self._failures = Sampler("the workers", lambda: loop_failures(pipeline))
        self._writers = _writers(pipeline)
        self._stalls: dict[str, StallTimer] = defaultdict(StallTimer)  # by connector, or by a view's label
        self._backlogs: dict[str, BacklogTimer] = defaultdict(BacklogTimer)
        self._write_rates: dict[str, Rate] = defaultdict(Rate)
        self._apply_rates: dict[str, Rate] = defaultdict(Rate)
        self._history: deque[TrendPoint] = deque()

    def start_from(self, checkpoints: Mapping[str, Checkpoint]) -> None:
        """Before the first report: spares it a second read of these. It will not know their last delay or barrier."""
        for name, checkpoint in checkpoints.items():
            self._connectors[name].start_from(checkpoint)

    def report(self, timeout: float = SAMPLE_TIMEOUT_SECONDS) -> StatusReport:
        return assess(self.measure(timeout))

    def measure(self, timeout: float = SAMPLE_TIMEOUT_SECONDS, most_age: float = 0) -> StatusReport:
        """What has no answer by the time-out keeps its last recent one, or is unknown."""
        for sampler in (*self._samplers.values(), self._failures):
            sampler.ask(most_age=most_age)
        samples = {key: sampler.answer(timeout) for key, sampler in self._samplers.items()}
        return self._assemble(samples, self._failures.answer(timeout))

    def measure_once(self) -> StatusReport:
        """Waits for every gauge, unless its server has fallen silent."""
        ownership = Sampler("the source's identity", lambda: require_own_source(self._pipeline))
        for sampler in (*self._samplers.values(), self._failures, ownership):
            sampler.ask(once=True)
        samples = {key: sampler.final_answer() for key, sampler in self._samplers.items()}
        refusal = ownership.final_answer()
        if refusal.error and not (refusal.is_silence or refusal.error.problem.startswith("Kafka")):
            # What Kafka holds under this name may be another database's. Held WAL is this one's in any case.
            samples = {key: each if key[1] == "source" else refusal for key, each in samples.items()}
        report = self._assemble(samples, self._failures.final_answer())
        for connector in report.status.connectors:
            if (seconds := self._unconfirmed_seconds(connector)) is not None:
                report.reader_lags[connector.name] = seconds
        return report

    def close(self) -> None:
        self._failures.close()
        for parts in (self._samplers, self._sinks, self._connectors):
            for part in parts.values():
                part.close()

    def _unconfirmed_seconds(self, connector: ConnectorStatus) -> float | None:
        """One sample cannot tell a stuck reader from one whose quiet database was written just now, so this waits."""
        age = (now_ms() - (connector.checkpoint_ms or now_ms())) / 1000
        if not (connector.reading and connector.behind_bytes and age > DELAYED_SECONDS):
            return None
        for _ in attempts(CONFIRM_SECONDS, longest=1):
            source, log = (self._samplers[connector.name, part].take().value for part in ("source", "log"))
            if not (source and source.behind_bytes and log and log.head and log.head.ts_ms == connector.checkpoint_ms):
                return None
        return age

    def _assemble(self, samples: _Samples, failures: Sample[list[LoopFailure]]) -> StatusReport:
        freshness = [Freshness(*key, time.monotonic() - each.began, each.problem) for key, each in samples.items()]
        status = PipelineStatus(self._pipeline.name, [], [])
        report = StatusReport(status, freshness, writers=self._writers, failures=failures.value or [])
        # Each gauge words an outage of Kafka a little differently, and it is one cause.
        found = (_unanswered(each, "topic", name) for (name, _), each in samples.items() if each.problem)
        of_kafka = next((each for each in found if each.at == "Kafka"), None)

        def unanswered(sample: Sample[Any], step: Step, at: str) -> Health | None:
            health = _unanswered(sample, step, at) if sample.problem else None
            return of_kafka if health and health.at == "Kafka" else health

        for (name, part), sample in samples.items():
            if part == "source":
                log, step = samples[name, "log"], self._step(name)
                missing = unanswered(sample, step, name), unanswered(log, "topic", name)
                self._add_connector(report, name, sample, log, *missing)
            elif part == "views":
                self._add_views(report, name, sample, unanswered(sample, "store", name))
        self._forget_uncounted(status)
        report.letters = _newest_of_each_place(report.letters)
        report.history = self._history_up_to(_trend_point(report))
        return report

    def _step(self, connector: str) -> Step:
        return "stream" if connector in self._pipeline.streams else "source"

    def _sampler(self, name: str, part: Part) -> Sampler[Any]:
        if part == "source":
            return Sampler(f"the source of {name}", self._pipeline.connectors[name].status)
        if part == "log":
            return Sampler(f"the topics of {name}", self._connectors[name].read)
        return Sampler(f"the views of {name}", self._sinks[name].read)

    def _add_connector(
        self,
        report: StatusReport,
        name: str,
        source: Sample[SourceStatus],
        log: Sample[ConnectorFigures],
        without_source: Health | None,
        without_log: Health | None,
    ) -> None:
        connector, found = ConnectorStatus(name, inputs=_inputs(self._pipeline, name)), []
        report.status.connectors.append(connector)
        if given := source.value:
            connector.reading, connector.stream, connector.notes = given.reading, given.stream, given.notes
            connector.behind_bytes, connector.held_bytes = given.behind_bytes, given.held_bytes
            connector.failing_writes = given.failing_writes
            if given.problem:  # a stream's is that its settings were edited
                found.append(
                    Health("waiting" if connector.inputs else "stopped", self._step(name), name, given.problem)
                )
            if given.obstacle:
                found.append(Health("failing", self._step(name), name, given.obstacle))
        elif self._only and name not in self._only and log.value and _has_live_reader(log.value):
            connector.reading, without_source = True, None  # an instance need not reach a source that it does not read
        found += filter(None, [without_source, without_log])
        if figures := log.value:
            connector.checkpoint_ms, connector.tables = figures.head.ts_ms if figures.head else None, figures.tables
            connector.notes = connector.notes + figures.notes
            if figures.other_settings:
                found.append(Health("waiting", "reader", name, figures.other_settings))
            report.letters += figures.letters
            report.barriers_ms[name] = figures.barrier_ms
            if (behind := connector.behind_bytes) is not None:
                last_batch = connector.checkpoint_ms, figures.delay_seconds
                report.reader_lags[name] = reader_lag(self._stalls[name], source.began, behind, *last_batch)
                if given and given.confirmed_bytes is not None:
                    waited = self._backlogs[name].add(source.began, given.confirmed_bytes, behind)
                    report.reader_lags[name] = max(report.reader_lags[name], waited)
        connector.health = worst(found)
        connector.problem = connector.health.problem
        for table in connector.tables:
            rate = None if table.written is None else self._write_rates[table.topic].add(log.began, table.written)
            if rate is not None:
                report.write_rates[table.topic] = rate

    def _add_views(self, report: StatusReport, sink: str, sample: Sample[SinkFigures], missing: Health | None) -> None:
        views, letters, without_worker = sample.value or self._sinks[sink].without_store(missing or Health("unknown"))
        report.status.views += views
        report.letters += letters
        report.without_worker += without_worker
        for view in views:
            if view.applied is not None:
                rate = self._apply_rates[view.label].add(sample.began, view.applied, view.generation)
                report.apply_rates |= {} if rate is None else {view.label: rate}
            is_filling, position = view.health.state in FILLING, (view.generation, view.applied)
            seconds = self._stalls[view.label].add(sample.began, position, is_filling and bool(view.lag))
            if is_filling:
                report.standstills[view.label] = seconds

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
    """The components that an instance runs, and every step before them."""
    wanted = set(only or [*pipeline.connectors, *pipeline.sinks])
    wanted |= {plan.source.connector for plan in pipeline.views if plan.sink in wanted and plan.source.connector}
    for stream in reversed(pipeline.streams.values()):
        wanted |= {each.connector.name for each in stream.upstreams.values() if stream.name in wanted}
    parts: list[tuple[str, Part]] = []
    for name in pipeline.connectors:
        parts += [(name, "source"), (name, "log")]
    parts += [(name, "views") for name in pipeline.sinks]
    return [(name, part) for name, part in parts if name in wanted]


def _writers(pipeline: LoadedPipeline) -> dict[str, str]:
    writers = {each.source.topic: each.source.connector for each in pipeline.views if each.source.connector}
    for stream in pipeline.streams.values():
        writers |= {each.topic: each.connector.name for each in stream.upstreams.values()}
    return writers


def _inputs(pipeline: LoadedPipeline, connector: str) -> list[str]:
    stream = pipeline.streams.get(connector)
    return list(dict.fromkeys(each.topic for each in stream.upstreams.values())) if stream else []


def _unanswered(sample: Sample[Any], step: Step, at: str) -> Health:
    if sample.error is None:
        return Health("unknown", step, at, sample.problem)
    step = "source" if isinstance(sample.error, OtherSourceError) else step
    return failure_at(step, at, str(sample.error), "failing" if isinstance(sample.error, TransientError) else "stopped")


def _has_live_reader(figures: ConnectorFigures) -> bool:
    reader = figures.head.reader if figures.head else None
    return reader is not None and not reader.stopped and now_ms() - reader.heartbeat_ms < 2 * QUIET_SECONDS * 1000


def _newest_of_each_place(letters: list[DeadLetterSummary]) -> list[DeadLetterSummary]:
    places = len({each.place for each in letters}) or 1
    most, seen = min(SHOWN_LETTERS, max(LEAST_SHOWN_LETTERS, ALL_SHOWN_LETTERS // places)), Counter[object]()
    shown = []
    for letter in sorted(letters, key=lambda each: -each.ts_ms):
        seen[letter.place, letter.live] += 1
        if seen[letter.place, letter.live] <= most:
            shown.append(letter)
    return shown


def _trend_point(report: StatusReport) -> TrendPoint:
    def total(part: Part, figures: Collection[float]) -> float | None:
        is_complete = not any(each.problem for each in report.freshness if each.part == part)
        return sum(figures) if figures and is_complete else None

    views = (view for view in report.status.views if view.health.state not in FILLING)
    lags = [view.lag_seconds for view in views if view.live or (view.problem and not view.generation)]
    return TrendPoint(
        now_ms(),
        max(lag or 0 for lag in lags) if lags and None not in lags else None,
        total("log", report.write_rates.values()),
        total("views", report.apply_rates.values()),
        total("source", [each.held_bytes for each in report.status.connectors if each.held_bytes is not None]),
    )
