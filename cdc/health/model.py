"""The one model of health, which `cdc status`, `cdc wait`, /readyz, the metrics and the status page all show.

A change goes from its source through a reader, a topic and any streams to a view in a store. Each step has causes of
its own, and takes over those of the steps before it. A part with no cause is current: `cdc wait` would return soon.
This module touches no server.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import get_args

from msgspec.structs import replace

from cdc.health.figures import (
    Cause,
    Completion,
    ConnectorStatus,
    Health,
    PipelineStatus,
    State,
    StatusReport,
    Step,
    TableStatus,
    Verdict,
    ViewStatus,
    counted,
    duration_text,
    printable,
)
from cdc.health.probes import LoopHealth
from cdc.kafka.failures import LoopFailure
from cdc.kafka.verification import Findings

DELAYED_SECONDS = 60
START_REMEDY = "Start `cdc run`."
SHOWN_EXAMPLES = 5

BROKEN: tuple[State, ...] = ("stopped", "failing")
FILLING: tuple[State, ...] = ("rebuilding", "filling", "refreshing")
_VERDICTS: dict[Verdict, tuple[State, ...]] = {
    "attention": (*BROKEN, "delayed", "drifted", "incomplete"),
    "starting": ("unknown", "starting"),
    "busy": ("waiting", *FILLING),
}
_RANKS = {state: rank for rank, state in enumerate(get_args(State))}
_LETTERS_REMEDY = "`cdc dlq list` shows why. Correct the row or the cause, then run `cdc dlq retry`."


def assess(measured: StatusReport, own_loops: Iterable[LoopHealth] = ()) -> StatusReport:
    """Returns a copy in which every part has its health. `own_loops` are those of the instance that asks, if any."""
    return replace(measured, status=_Assessment(measured, {loop.name: loop for loop in own_loops}).status())


def failure_at(step: Step, at: str, problem: str, state: State = "failing") -> Health:
    """Every step needs Kafka, so an error of Kafka's is put down to the topics, wherever it was met."""
    if problem.startswith(("Kafka", "A broker")):
        return Health(state, "topic", "Kafka", problem)
    return Health(state, step, at, problem)


def worst(causes: Iterable[Health]) -> Health:
    """Of two in one state, the first is the further upstream."""
    return min(causes, key=lambda each: _RANKS[each.state], default=Health())


class _Assessment:
    """Walks one report from the sources to the views. A stream comes after all that it reads."""

    def __init__(self, report: StatusReport, own_loops: Mapping[str, LoopHealth]) -> None:
        self._report = report
        self._own_loops = own_loops
        self._recorded: dict[str, list[LoopFailure]] = defaultdict(list)
        for failure in report.failures:
            self._recorded[failure.loop].append(failure)
        self._of_connector: dict[str, list[Health]] = {}
        self._of_topic: dict[str, tuple[TableStatus, list[Health]]] = {}
        self._affected: dict[Health, dict[str, None]] = defaultdict(dict)

    def status(self) -> PipelineStatus:
        measured = self._report.status
        connectors = [self._connector(each) for each in measured.connectors]
        views = [self._view(each) for each in measured.views]
        ranked = sorted(self._affected, key=lambda each: _RANKS[each.state])
        causes = [Cause(x.state, x.step, x.at, x.problem, list(self._affected[x])) for x in ranked]
        states = {each.state for each in causes}
        verdict = next((name for name, own in _VERDICTS.items() if not states.isdisjoint(own)), None)
        return PipelineStatus(measured.pipeline, connectors, views, verdict or "healthy", causes)

    def _connector(self, connector: ConnectorStatus) -> ConnectorStatus:
        causes = [cause for topic in connector.inputs for cause in self._upstream(topic)]
        causes += self._reader_causes(connector, is_held_up=_holds_up(causes))
        self._of_connector[connector.name] = causes
        tables = [self._table(table, connector) for table in connector.tables]
        return replace(connector, tables=tables, health=self._conclude(connector.name, causes))

    def _reader_causes(self, connector: ConnectorStatus, is_held_up: bool) -> Iterator[Health]:
        name, found, own = connector.name, connector.health, self._own_loops.get(connector.name)
        step: Step = "stream" if connector.inputs else "reader"
        if found.state != "current":
            yield found
        if found.state == "failing":
            return  # a server is away, so the rest is unknown or follows from that
        # A standby's trouble does not matter while another reader works, and a passed barrier shows a recovery.
        failures = _own_failures(own) + self._recorded[name]
        passed_ms = self._report.barriers_ms.get(name, 0)
        failures = [each for each in failures if not connector.reading or (each.active and each.failed_ms > passed_ms)]
        if failures:
            is_silent_source = failures[0].kind == "unanswered"
            yield _of_failure(failures[0], "source" if is_silent_source and not connector.inputs else step, name)
        elif found.state == "unknown":
            return
        elif not connector.reading and own is None:
            yield Health("failing", step, name, f"No reader of {name} is running.\n  {START_REMEDY}")
        elif connector.inputs and not connector.tables:
            if not is_held_up:
                yield Health("filling", step, name, f"The stream {name} is being built.")
        elif not connector.reading or connector.checkpoint_ms is None:
            yield Health("starting", step, name, f"The reader of {name} is starting.")
        elif (delay := self._report.reader_lags.get(name, 0)) > DELAYED_SECONDS:
            yield Health("delayed", step, name, f"The reader of {name} has a delay of {duration_text(delay)}.")
        elif (delay := _stream_delay(connector)) > DELAYED_SECONDS:
            yield Health("delayed", step, name, f"The stream {name} has a delay of {duration_text(delay)}.")

    def _table(self, table: TableStatus, connector: ConnectorStatus) -> TableStatus:
        causes = [*self._of_connector[connector.name], table.health]
        if table.dead_letters:
            causes.append(_letters(table.dead_letters, "stream" if connector.inputs else "topic", table.topic))
        self._of_topic[table.topic] = table, causes
        return replace(table, health=self._conclude(connector.name, causes))

    def _upstream(self, topic: str) -> list[Health]:
        if topic in self._of_topic:
            return list(self._of_topic[topic][1])
        if (writer := self._report.writers.get(topic)) not in self._of_connector:
            return []  # someone else writes it
        if _holds_up(causes := self._of_connector[writer]):
            return list(causes)
        if not any(each.tables for each in self._report.status.connectors if each.name == writer):
            return [*causes, Health("starting", "reader", writer, f"The reader of {writer} is starting.")]
        return [*causes, Health("waiting", "topic", topic, f"No captured table feeds {topic}.\n  Run `cdc check`.")]

    def _view(self, view: ViewStatus) -> ViewStatus:
        causes = self._upstream(view.topic)
        causes += self._view_causes(view, is_held_up=_holds_up(causes))
        if view.dead_letters:
            causes.append(_letters(view.dead_letters, "view", view.label))
        if view.verification and (findings := view.verification.findings) and findings.drift:
            causes.append(Health("drifted", "view", view.label, drift_problem(view.label, findings)))
        health = self._conclude(view.label, causes)
        problem = view.problem or (health.problem if health.state in BROKEN else None)
        return replace(view, health=health, problem=problem, progress=self._progress(view))

    def _view_causes(self, view: ViewStatus, is_held_up: bool) -> Iterator[Health]:
        label, found, own = view.label, view.health, self._own_loops.get(view.label)
        if found.state in BROKEN:
            yield found
            return
        # A record may be seconds old. It no longer counts once the view has been seen to hold everything.
        is_caught_up = view.lag == 0 and view.live and found.state == "current"
        if failures := _own_failures(own) + ([] if is_caught_up else self._recorded[label]):
            yield _of_worker_failure(failures[0], view)
        elif label in self._report.without_worker and own is None:
            yield Health("failing", "view", label, f"No worker of {label} is running.\n  {START_REMEDY}")
        elif found.state == "starting" and is_held_up:
            return  # it cannot be set up before its topic is
        elif self._report.standstills.get(label, 0) > DELAYED_SECONDS:
            problem = f"The filling of {label} has not moved for over {DELAYED_SECONDS} s.\n  Check its workers."
            yield Health("delayed", "view", label, problem)
        elif found.state == "current" and (delay := view.lag_seconds or 0) > DELAYED_SECONDS:
            yield Health("delayed", "view", label, f"The view {label} has a delay of {duration_text(delay)}.")
        else:
            yield found

    def _progress(self, view: ViewStatus) -> Completion | None:
        """While its table is being read, the end of a view's topic is not the end of the work."""
        table = self._of_topic[view.topic][0] if view.topic in self._of_topic else None
        if table and table.refresh and table.health.state in FILLING:
            done, total = table.refresh.rows, table.refresh.total
            estimate = total if total >= max(done, 1) else None
            return Completion(done, estimate, "offsets" if table.health.step == "stream" else "rows")
        if view.health.state in FILLING and view.applied is not None and view.lag is not None:
            return Completion(view.applied, view.applied + view.lag, "offsets")
        return None

    def _conclude(self, name: str, causes: Sequence[Health]) -> Health:
        for cause in causes:
            if cause.state != "current":
                self._affected[cause][name] = None
        return worst(causes)


def _holds_up(causes: Iterable[Health]) -> bool:
    return any(each.state not in ("current", "incomplete") for each in causes)


def _stream_delay(connector: ConnectorStatus) -> float:
    """A new build starts with old records, whose age says nothing."""
    is_filling = any(table.refresh for table in connector.tables)
    return 0 if connector.stream is None or is_filling else connector.stream.delay_seconds or 0


def _own_failures(loop: LoopHealth | None) -> list[LoopFailure]:
    return [failure] if loop and (failure := loop.failure) else []


def _of_failure(failure: LoopFailure, step: Step, at: str) -> Health:
    return failure_at(step, at, failure.problem, "stopped" if failure.kind == "stopped" else "failing")


def _of_worker_failure(failure: LoopFailure, view: ViewStatus) -> Health:
    """What a worker retries or waits for is its store. A stop, a crash and its transform are the view's own."""
    if failure.kind in ("retrying", "unanswered") and not failure.problem.startswith(("The transform ", "Importing ")):
        return _of_failure(failure, "store", view.sink)
    return _of_failure(failure, "view", view.label)


def drift_problem(label: str, findings: Findings) -> str:
    counts = f"{findings.missing:,} missing, {findings.extra:,} extra, {findings.different:,} different"
    problem = f"{counted(findings.drift, 'item')} of {label} drifted from the source: {counts}."
    remedy = f"`cdc verify {label}` shows how they differ, and mends them with --repair."
    return "\n  ".join([problem, *(printable(str(each)) for each in findings.examples[:SHOWN_EXAMPLES]), remedy])


def _letters(count: int, step: Step, place: str) -> Health:
    problem = f"{counted(count, 'row')} could not be written to {place}.\n  {_LETTERS_REMEDY}"
    return Health("incomplete", step, place, problem)
