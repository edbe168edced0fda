"""The Prometheus metrics. A figure that is not known now is left out: it is never 0, and never an old one."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric

from cdc.connector import StreamStatus
from cdc.health.figures import ConnectorStatus, StatusReport, TableStatus, Verification, ViewStatus
from cdc.health.probes import InstanceHealth, ProbeState

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_STATES = [state for literal in get_args(ProbeState) for state in get_args(literal)]
_OUTCOMES = ("counted", "corrected", "late", "unreadable", "ignored")


@dataclass(frozen=True)
class _Scrape:
    """Adds samples with these labels to one scrape's metrics. It is a collector that `generate_latest` takes."""

    labels: dict[str, str]
    metrics: dict[str, Metric]

    def of(self, **labels: str) -> "_Scrape":
        return _Scrape(self.labels | labels, self.metrics)

    def __call__(self, name: str, value: float | None, meaning: str, **labels: str) -> None:
        if value is not None:
            if name not in self.metrics:
                kind = "counter" if name.endswith("_total") else "gauge"
                self.metrics[name] = Metric(name.removesuffix("_total"), meaning, kind)
            self.metrics[name].add_sample(name, self.labels | labels, value)

    def collect(self) -> Iterable[Metric]:
        return self.metrics.values()


def render(report: StatusReport, health: InstanceHealth, ready: bool = False) -> bytes:
    """Give it a report that the model has assessed."""
    scrape = _Scrape({"pipeline": report.status.pipeline}, {})
    _add_health(scrape, health, ready)
    scrape("cdc_healthy", report.status.healthy, "1 if all that this instance measures is current.")
    for state, step, at in dict.fromkeys((x.state, x.step or "", x.at or "") for x in report.status.causes):
        scrape(
            "cdc_cause", 1, "1 for each step that keeps something from being current.", state=state, step=step, at=at
        )
    for each in report.freshness:
        add = scrape.of(component=each.component, part=each.part)
        add("cdc_sample_ok", not each.problem, "1 if this part's figures are served, and 0 if they could not be had.")
        add("cdc_sample_age_seconds", None if each.problem else each.age_seconds, "How old this part's figures are.")
    for connector in report.status.connectors:
        _add_connector(scrape.of(connector=connector.name), connector, report)
        if connector.stream:
            _add_stream(scrape.of(stream=connector.name), connector.stream)
    for view in report.status.views:
        _add_view(scrape.of(sink=view.sink, view=view.name, topic=view.topic), view)
    return generate_latest(scrape)


def _add_health(add: _Scrape, health: InstanceHealth, ready: bool) -> None:
    add("cdc_alive", not health.stalled, "1 if /healthz answers 200.")
    add("cdc_ready", ready, "1 if /readyz answers 200.")
    for process in health.processes:
        of_process = add.of(component=process.name)
        of_process("cdc_process_restarts_total", process.restarts, "Times that a component's process was restarted.")
        for loop in process.loops:
            of_loop = of_process.of(loop=loop.name)
            if loop.state not in ("restarting", "stopping"):
                of_loop("cdc_loop_retries_total", loop.retries, "Failures after which the loop tried again.")
            for state in _STATES:
                of_loop("cdc_loop_state", loop.state == state, "1 for the state that the loop is in.", state=state)


def _add_connector(add: _Scrape, connector: ConnectorStatus, report: StatusReport) -> None:
    if report.knows(connector.name, "source"):
        add("cdc_connector_reading", connector.reading, "1 if some reader, anywhere, holds the source.")
        if report.knows(connector.name, "log"):
            add("cdc_connector_problem", bool(connector.problem), "1 if the source reports that it needs attention.")
    lag, committed = report.reader_lags.get(connector.name), _seconds(connector.checkpoint_ms)
    add("cdc_connector_lag_seconds", lag, "How far the reader is behind the source, at the least.")
    add("cdc_connector_checkpoint_timestamp_seconds", committed, "When the reader last committed.")
    add("cdc_connector_behind_bytes", connector.behind_bytes, "WAL that the reader has not confirmed.")
    add("cdc_connector_held_bytes", connector.held_bytes, "WAL that Postgres keeps for the slot.")
    for failing in connector.failing_writes:
        meaning = "1 while the source refuses the application's writes. `statement` ends that."
        add("cdc_table_writes_failing", 1, meaning, table=failing.table, statement=failing.statement)
    for table in connector.tables:
        _add_table(add.of(table=table.name, topic=table.topic), table)


def _add_table(add: _Scrape, table: TableStatus) -> None:
    add("cdc_table_records_total", table.written, "Offsets written to the table's topic.")
    add("cdc_table_dead_letters", table.dead_letters, "Rows that could not be written to the topic.")
    add("cdc_table_problem", bool(table.problem), "1 if the table needs attention.")
    add("cdc_table_refreshing", bool(table.refresh), "1 while the table is read again, in an incremental snapshot.")
    if table.refresh:
        add("cdc_table_refresh_rows", table.refresh.rows, "Rows that the refresh has read.")
        add("cdc_table_refresh_estimated_rows", table.refresh.total or None, "Rows that the refresh expects.")


def _add_view(add: _Scrape, view: ViewStatus) -> None:
    state, step = view.health.state, view.health.step or ""
    add("cdc_view_state", 1, "1 for the view's state, and the step that causes it.", state=state, step=step)
    if state != "unknown":
        add("cdc_view_problem", bool(view.problem), "1 if the view or a step before it is broken, or needs a rebuild.")
    if view.generation or view.dead_letters:
        add("cdc_view_dead_letters", view.dead_letters, "Rows that the view refused.")
    if view.progress and view.progress.total:
        add("cdc_view_filled_ratio", view.progress.done / view.progress.total, "How far a fill or a rebuild is.")
    if (proof := view.verification) and proof.state != "unverifiable":
        _add_verification(add, proof)
    add("cdc_view_set_up", view.set_up, "1 if the view has a generation to fill.")
    if view.generation:
        add("cdc_view_rebuilding", not view.live, "1 while the view's figures are of a generation that is not live.")
        add("cdc_view_lag_seconds", view.lag_seconds, "The age of the oldest record that the view has not applied.")
        add("cdc_view_lag_records", view.lag, "Offsets that the view has yet to pass.")
        add("cdc_view_records_total", view.applied, "Offsets that the view has passed.")


def _add_verification(add: _Scrape, proof: Verification) -> None:
    add("cdc_view_verified_timestamp_seconds", _seconds(proof.proved_ms), "When the view was last proved equal.")
    if proof.state != "unknown" or proof.overdue:
        add("cdc_view_verify_overdue", proof.overdue, "1 if it has not been proved equal for three times `every`.")
    if findings := proof.findings:
        add("cdc_view_drift_items", findings.drift, "Items that were found to differ from the source, and still do.")
        unjudged = findings.unwritten + findings.too_hot
        add("cdc_view_unjudged_items", unjudged, "Items that were too hot to judge, or whose rows were rejected.")
        add("cdc_view_repaired_items", proof.repaired, "Items that the last round has repaired.")


def _add_stream(add: _Scrape, stream: StreamStatus) -> None:
    add("cdc_stream_lag_records", stream.lag, "Offsets of its inputs that the stream has yet to read.")
    add("cdc_stream_watermark_timestamp_seconds", _seconds(stream.watermark_ms), "The stream's watermark.")
    add("cdc_stream_newest_event_timestamp_seconds", _seconds(stream.newest_ms), "The time of its newest event.")
    add("cdc_stream_checkpoint_timestamp_seconds", _seconds(stream.checkpoint_ms), "When Flink last checkpointed.")
    if stream.held_by:
        add("cdc_stream_held_back", 1, "1 for the partition that holds the watermark back.", partition=stream.held_by)
    for outcome in _OUTCOMES:
        add("cdc_stream_events_total", getattr(stream, outcome), "Events by what became of them.", outcome=outcome)


def _seconds(ms: int | None) -> float | None:
    return None if ms is None else ms / 1000
