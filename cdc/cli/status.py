"""Draws `cdc status` and `cdc status --watch`."""

import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from datetime import UTC, datetime
from typing import NoReturn

import msgspec
from msgspec.structs import replace
from rich import box, filesize
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from cdc.cli.terminal import print_json
from cdc.connector import StreamStatus
from cdc.health.figures import (
    ConnectorStatus,
    Health,
    PipelineStatus,
    StatusReport,
    TableStatus,
    Verdict,
    ViewStatus,
    duration_text,
    printable,
    progress_text,
)
from cdc.health.model import FILLING
from cdc.health.status import StatusTracker
from cdc.pipeline import LoadedPipeline

REDRAW_SECONDS = 2
CHART_WIDTH = 40
SHOWN_LETTERS = 5
LEAST_ROWS = 3

_BARS = "▁▂▃▄▅▆▇█"
_VERDICTS: dict[Verdict, tuple[str, str]] = {
    "healthy": ("healthy", "green"),
    "busy": ("not current yet", "cyan"),
    "starting": ("starting", "cyan"),
    "attention": ("needs attention", "bold red"),
}


def print_status(status: PipelineStatus) -> None:
    console = _console()
    for connector in status.connectors:
        console.print(_connector_text(connector))
    if status.views:
        console.print(_views_table(status.views))
    for remark in _remarks(status):
        console.print(remark, soft_wrap=True)


def watch_status(pipeline: LoadedPipeline, as_json: bool) -> NoReturn:
    tracker, console = StatusTracker(pipeline), _console()
    with Live(console=console, auto_refresh=False) if console.is_terminal and not as_json else nullcontext() as live:
        while True:
            report = tracker.report()
            if as_json:
                _print_as_json(report)
            elif live:
                live.update(frame(report, console.height), refresh=True)
            else:
                console.print(frame(report))
            time.sleep(REDRAW_SECONDS)


def frame(report: StatusReport, height: int | None = None) -> RenderableType:
    """Draws one screen. In a window of limited `height`, each list keeps its troubled and its busiest rows."""
    status, notes = report.status, _remarks(report.status)
    letters = [printable(f"{each.place} {each.key}: {each.reason}") for each in report.letters[:SHOWN_LETTERS]]
    lists = len(status.connectors) + 1
    fixed = 7 + sum(10 if each.stream else 6 for each in status.connectors) + 5 + len(letters) + 2 * len(notes)
    rows = None if height is None else max(LEAST_ROWS, (height - fixed) // lists)

    verdict = Text(*_VERDICTS[status.verdict])
    parts: list[RenderableType] = [Text.assemble((status.pipeline, "bold"), "  ", verdict, time.strftime("  %H:%M:%S"))]
    parts += [_charts(report), ""]
    for connector in status.connectors:
        tables = sorted(
            connector.tables,
            key=lambda t: (not t.problem, not t.dead_letters, not t.refresh, -report.write_rates.get(t.topic, 0)),
        )
        shown = sorted(tables[:rows], key=lambda table: table.topic)
        parts += [_connector_text(replace(connector, tables=shown), report.write_rates), *_rest(tables, rows)]
    views = sorted(
        status.views, key=lambda v: (not v.problem, not v.dead_letters, v.health == Health(), -(v.lag_seconds or 0))
    )
    if views:
        listed = sorted(views[:rows], key=lambda view: view.label)
        parts += [_views_table(listed, report.apply_rates), *_rest(views, rows)]
    return Group(*parts, *map(Text, notes), *(Text(each, "yellow", no_wrap=height is not None) for each in letters))


def _console() -> Console:
    width = None if sys.stdout.isatty() else 1000  # in a pipe, a folded name would escape grep
    return Console(markup=False, emoji=False, highlight=False, width=width)


def _connector_text(connector: ConnectorStatus, rates: Mapping[str, float] | None = None) -> RenderableType:
    state = "reading" if connector.reading else "see below" if connector.problem else "no reader is running"
    if connector.held_bytes is not None:
        unconfirmed, held = filesize.decimal(connector.behind_bytes or 0), filesize.decimal(connector.held_bytes)
        state += f", {unconfirmed} of WAL unconfirmed, {held} of WAL held"
    lines: list[RenderableType] = [Text(f"{connector.name}: {state}", "bold")]
    if connector.stream:
        lines += [Text(f"  {printable(line)}") for line in _stream_lines(connector.stream)]
    tables = _table("table", "topic", "state", *["records/s"] * (rates is not None), "dead letters")
    for table in connector.tables:
        figures = [*_rate(rates, table.topic), str(table.dead_letters)]
        tables.add_row(printable(table.name), table.topic, _table_state(table), *figures)
    return Group(*lines, *[tables] * bool(connector.tables))


def _views_table(views: list[ViewStatus], rates: Mapping[str, float] | None = None) -> Table:
    headings = ["view", "generation", "state", "lag", "delay", *["records/s"] * (rates is not None), "dead letters"]
    table = _table(*headings, *["verified"] * any(view.verification for view in views))
    for view in views:
        lag = "" if view.lag is None else f"{view.lag:,}"
        delay = "" if view.lag_seconds is None else duration_text(view.lag_seconds)
        figures = [lag, delay, *_rate(rates, view.label), str(view.dead_letters)]
        table.add_row(view.label, view.generation, _view_state(view), *figures, *_verified(view))
    return table


def _remarks(status: PipelineStatus) -> list[str]:
    """The tables say enough of a fill."""
    found = [cause.problem for cause in status.causes if cause.state not in FILLING]
    for connector in status.connectors:
        found += [connector.problem, *(table.problem for table in connector.tables), *connector.notes]
    for view in status.views:
        found += [view.problem, view.note, view.verification.problem if view.verification else None]
    return ["\n".join(map(printable, remark.splitlines())) for remark in dict.fromkeys(filter(None, found))]


def _stream_lines(stream: StreamStatus) -> Iterator[str]:
    yield f"reads {', '.join(stream.inputs)}" + ("" if stream.lag is None else f", lag {stream.lag:,} offsets")
    held = f", held back by {stream.held_by}" if stream.held_by else ""
    yield f"watermark {time_text(stream.watermark_ms)}, newest event {time_text(stream.newest_ms)}{held}"
    yield (
        f"{stream.counted:,} counted, of which {stream.corrected:,} corrected; {stream.late:,} late, "
        f"{stream.unreadable:,} unreadable, {stream.ignored:,} ignored"
    )
    yield f"last checkpoint {time_text(stream.checkpoint_ms)}"


def time_text(ms: int | None) -> str:
    if ms is None:
        return "none yet"
    try:
        return f"{datetime.fromtimestamp(ms / 1000, UTC):%Y-%m-%d %H:%M:%S} UTC"
    except (ValueError, OverflowError, OSError):  # an event's time is whatever its row says
        return f"{ms} ms since 1970"


def _table(*headings: str) -> Table:
    return Table(*(Column(heading, overflow="fold") for heading in headings), box=box.SIMPLE_HEAD)


def _rate(rates: Mapping[str, float] | None, name: str) -> list[str]:
    return [] if rates is None else [f"{rates[name]:,.0f}" if name in rates else ""]


def _table_state(table: TableStatus) -> str:
    if table.refresh and table.health.state in ("current", "incomplete", *FILLING):
        return f"refreshing: {progress_text(table.refresh)}"
    return "streaming" if table.health.state in ("current", "incomplete") else _state_text(table.health, "topic")


def _view_state(view: ViewStatus) -> str:
    if (progress := view.progress) and view.health.state in FILLING:
        total = f" of {'about ' * (progress.unit == 'rows')}{progress.total:,}" if progress.total else ""
        return f"{view.health.state}: {progress.done:,}{total} {progress.unit}"
    if view.set_up is False and view.health.state != "waiting":
        return "not set up"
    return "live" if view.health.state == "current" else _state_text(view.health, "view")


def _verified(view: ViewStatus) -> list[str]:
    if (proof := view.verification) is None:
        return []
    if (progress := proof.progress) is None:
        return [proof.summary]
    done = f"{100 * progress.done // progress.total}%" if progress.total else f"{progress.done:,} rows"
    return [f"{proof.summary} (comparing: {done})"]


def _state_text(health: Health, own_step: str) -> str:
    return health.state if health.step in (None, own_step) else f"{health.state} at the {health.step}"


def _print_as_json(report: StatusReport) -> None:
    rest = {name: getattr(report, name) for name in ("write_rates", "apply_rates", "reader_lags", "standstills")}
    print_json({"ok": report.status.healthy, **msgspec.to_builtins(report.status), **rest})


def _rest(listed: Sequence[object], rows: int | None) -> Iterator[Text]:
    if rows is not None and len(listed) > rows:
        yield Text(f"  and {len(listed) - rows} more, which `cdc status` lists", "dim")


def _charts(report: StatusReport) -> Table:
    def rate(value: float) -> str:
        return f"{value:,.0f} records/s"

    recent, grid = report.history[-CHART_WIDTH:], Table.grid(padding=(0, 2))
    for title, values, least, text in (
        ("worst delay", [each.lag_seconds for each in recent], 1, duration_text),
        ("into Kafka", [each.write_rate for each in recent], 1, rate),
        ("into views", [each.apply_rate for each in recent], 1, rate),
        ("WAL held", [each.held_bytes for each in recent], 1e6, lambda value: filesize.decimal(int(value))),
    ):
        top = max([least, *filter(None, values)])
        bars = "".join(" " if value is None else _BARS[round(value / top * (len(_BARS) - 1))] for value in values)
        grid.add_row(title, Text(bars.rjust(CHART_WIDTH), "cyan"), "" if values[-1] is None else text(values[-1]))
    return grid
