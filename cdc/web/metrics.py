"""The Prometheus metrics. A figure that is not known now is left out: it is never 0, and never an old one."""

from collections.abc import Iterable
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric

from cdc.connector import StreamStatus
from cdc.health.figures import ConnectorStatus, TableStatus, ViewStatus
from cdc.health.probes import InstanceHealth, ProbeState
from cdc.health.status import StatusReport

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# Those that end in _total are counters.
METRICS = {
    "cdc_alive": "1 if /healthz answers 200.",
    "cdc_ready": "1 if /readyz answers 200.",
    "cdc_process_restarts_total": "Times that a connector's or sink's process was restarted.",
    "cdc_loop_state": "1 for the state that a reader's or view's loop is in, and 0 for the others.",
    "cdc_loop_retries_total": "Failures after which the loop tried again.",
    "cdc_sample_ok": "1 if this part's figures are served, and 0 if they could not be had.",
    "cdc_sample_age_seconds": "How old this part's figures are.",
    "cdc_connector_reading": "1 if some reader, anywhere, holds the source.",
    "cdc_connector_problem": "1 if the source itself reports a problem that needs attention.",
    "cdc_connector_lag_seconds": "How far the reader is behind the source, at the least.",
    "cdc_connector_behind_bytes": "WAL that the reader has not confirmed.",
    "cdc_connector_held_bytes": "WAL that Postgres keeps for the slot.",
    "cdc_connector_checkpoint_timestamp_seconds": "When the reader last committed.",
    "cdc_table_records_total": "Offsets written to the table's topic.",
    "cdc_table_dead_letters": "Rows that could not be written to the topic.",
    "cdc_table_problem": "1 if the table needs attention.",
    "cdc_table_writes_failing": "1 while the source refuses the application's writes. `statement` ends that.",
    "cdc_table_refreshing": "1 while the table is being read again, in an incremental snapshot.",
    "cdc_table_refresh_rows": "Rows that the refresh has read.",
    "cdc_table_refresh_estimated_rows": "Rows that the refresh expects.",
    "cdc_view_lag_seconds": "The age of the oldest record that the view has not applied.",
    "cdc_view_lag_records": "Offsets that the view has yet to pass.",
    "cdc_view_records_total": "Offsets that the view has passed.",
    "cdc_view_dead_letters": "Rows that the view refused.",
    "cdc_view_set_up": "1 if the view has a generation to fill.",
    "cdc_view_rebuilding": "1 while the view's figures are those of a generation that is not live yet.",
    "cdc_view_problem": "1 if the view is stopped, cannot be reached, or needs a rebuild.",
    "cdc_stream_lag_records": "Offsets of its inputs that the stream has yet to read.",
    "cdc_stream_watermark_timestamp_seconds": "The stream's watermark.",
    "cdc_stream_newest_event_timestamp_seconds": "The time of the stream's newest event.",
    "cdc_stream_held_back": "1 for the partition that holds the watermark back.",
    "cdc_stream_events_total": "Events by what became of them.",
    "cdc_stream_checkpoint_timestamp_seconds": "When Flink last completed a checkpoint.",
}

_STATES = [state for literal in get_args(ProbeState) for state in get_args(literal)]
_OUTCOMES = ("counted", "corrected", "late", "unreadable", "ignored")


class _Scrape:
    """The samples of one scrape, as a collector that `generate_latest` takes."""

    def __init__(self, pipeline: str) -> None:
        self._pipeline = pipeline
        self._metrics = {
            name: Metric(name.removesuffix("_total"), meaning, "counter" if name.endswith("_total") else "gauge")
            for name, meaning in METRICS.items()
        }

    def add(self, name: str, value: float | None, **labels: str) -> None:
        if value is not None:
            self._metrics[name].add_sample(name, {"pipeline": self._pipeline, **labels}, value)

    def collect(self) -> Iterable[Metric]:
        return (metric for metric in self._metrics.values() if metric.samples)


def render(report: StatusReport, health: InstanceHealth) -> bytes:
    scrape = _Scrape(report.status.pipeline)
    _add_health(scrape, health)
    for each in report.freshness:
        age = None if each.problem else each.age_seconds
        scrape.add("cdc_sample_ok", not each.problem, component=each.component, part=each.part)
        scrape.add("cdc_sample_age_seconds", age, component=each.component, part=each.part)
    for connector in report.status.connectors:
        _add_connector(scrape, connector, report)
    for view in report.status.views:
        if report.knows(view.sink, "views"):
            _add_view(scrape, view)
    return generate_latest(scrape)


def _add_health(scrape: _Scrape, health: InstanceHealth) -> None:
    scrape.add("cdc_alive", not health.stalled)
    scrape.add("cdc_ready", not health.unready)
    for process in health.processes:
        scrape.add("cdc_process_restarts_total", process.restarts, component=process.name)
        for loop in process.loops:
            retries = None if loop.state in ("restarting", "stopping") else loop.retries
            scrape.add("cdc_loop_retries_total", retries, component=process.name, loop=loop.name)
            for state in _STATES:
                scrape.add("cdc_loop_state", loop.state == state, component=process.name, loop=loop.name, state=state)


def _add_connector(scrape: _Scrape, connector: ConnectorStatus, report: StatusReport) -> None:
    name = connector.name
    scrape.add("cdc_connector_reading", connector.reading if report.knows(name, "source") else None, connector=name)
    if report.knows(name, "source") and report.knows(name, "log"):
        scrape.add("cdc_connector_problem", bool(connector.problem), connector=name)
    scrape.add("cdc_connector_lag_seconds", report.reader_lags.get(name), connector=name)
    scrape.add("cdc_connector_behind_bytes", connector.behind_bytes, connector=name)
    scrape.add("cdc_connector_held_bytes", connector.held_bytes, connector=name)
    scrape.add("cdc_connector_checkpoint_timestamp_seconds", _seconds(connector.checkpoint_ms), connector=name)
    for failing in connector.failing_writes:
        scrape.add("cdc_table_writes_failing", 1, connector=name, table=failing.table, statement=failing.statement)
    for table in connector.tables:
        _add_table(scrape, table, name)
    if connector.stream:
        _add_stream(scrape, connector.stream, name)


def _add_table(scrape: _Scrape, table: TableStatus, connector: str) -> None:
    labels = {"connector": connector, "table": table.name, "topic": table.topic}
    scrape.add("cdc_table_records_total", table.written, **labels)
    scrape.add("cdc_table_dead_letters", table.dead_letters, **labels)
    scrape.add("cdc_table_problem", bool(table.problem), **labels)
    scrape.add("cdc_table_refreshing", bool(table.refresh), **labels)
    if table.refresh:
        scrape.add("cdc_table_refresh_rows", table.refresh.rows, **labels)
        scrape.add("cdc_table_refresh_estimated_rows", table.refresh.total or None, **labels)


def _add_view(scrape: _Scrape, view: ViewStatus) -> None:
    labels = {"sink": view.sink, "view": view.name, "topic": view.topic}
    scrape.add("cdc_view_problem", bool(view.problem), **labels)
    if view.generation or not view.problem:
        scrape.add("cdc_view_set_up", bool(view.generation), **labels)
    if view.generation:
        scrape.add("cdc_view_rebuilding", not view.live, **labels)
        scrape.add("cdc_view_lag_seconds", view.lag_seconds, **labels)
        scrape.add("cdc_view_lag_records", view.lag, **labels)
        scrape.add("cdc_view_records_total", view.applied, **labels)
        scrape.add("cdc_view_dead_letters", view.dead_letters, **labels)


def _add_stream(scrape: _Scrape, stream: StreamStatus, name: str) -> None:
    scrape.add("cdc_stream_lag_records", stream.lag, stream=name)
    scrape.add("cdc_stream_watermark_timestamp_seconds", _seconds(stream.watermark_ms), stream=name)
    scrape.add("cdc_stream_newest_event_timestamp_seconds", _seconds(stream.newest_ms), stream=name)
    scrape.add("cdc_stream_checkpoint_timestamp_seconds", _seconds(stream.checkpoint_ms), stream=name)
    if stream.held_by:
        scrape.add("cdc_stream_held_back", 1, stream=name, partition=stream.held_by)
    for outcome in _OUTCOMES:
        scrape.add("cdc_stream_events_total", getattr(stream, outcome), stream=name, outcome=outcome)


def _seconds(ms: int | None) -> float | None:
    return None if ms is None else ms / 1000
