"""`cdc status` for people."""

import sys
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime

from rich import box, filesize
from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from cdc.cli.options import printable
from cdc.connector import StreamStatus
from cdc.monitor.figures import ConnectorStatus, Status, TableStatus, ViewStatus, progress_text


def status_console() -> Console:
    width = None if sys.stdout.isatty() else 1000  # in a pipe, a folded name would escape grep
    return Console(markup=False, emoji=False, highlight=False, width=width)


def print_status(status: Status) -> None:
    console = status_console()
    for connector in status.connectors:
        console.print(connector_text(connector))
    if status.views:
        console.print(views_table(status.views))
    for remark in remarks(status):
        console.print(remark, soft_wrap=True)


def connector_text(connector: ConnectorStatus, rates: Mapping[str, float] | None = None) -> RenderableType:
    state = "reading" if connector.reading else "see below" if connector.problem else "no reader is running"
    if connector.held_bytes is not None:
        behind, held = filesize.decimal(connector.behind_bytes or 0), filesize.decimal(connector.held_bytes)
        state += f", {behind} behind, {held} of WAL held"
    lines: list[RenderableType] = [Text(f"{connector.name}: {state}", "bold")]
    if connector.stream:
        lines += [Text(f"  {printable(line)}") for line in _stream_lines(connector.stream)]
    tables = _table("table", "topic", "state", *["records/s"] * (rates is not None), "dead letters")
    for table in connector.tables:
        figures = [*_rate(rates, table.topic), str(table.dead_letters)]
        tables.add_row(printable(table.name), table.topic, _table_state(table), *figures)
    return Group(*lines, *[tables] * bool(connector.tables))


def views_table(views: list[ViewStatus], rates: Mapping[str, float] | None = None) -> Table:
    table = _table("view", "generation", "state", "lag", "behind", *["records/s"] * (rates is not None), "dead letters")
    for view in views:
        lag = "" if view.lag is None else f"{view.lag:,}"
        behind = "" if view.lag_seconds is None else duration_text(view.lag_seconds)
        figures = [lag, behind, *_rate(rates, view.label), str(view.dead_letters)]
        table.add_row(view.label, view.generation, _view_state(view), *figures)
    return table


def remarks(status: Status) -> list[str]:
    found = []
    for connector in status.connectors:
        found += [connector.problem, *(table.problem for table in connector.tables), *connector.notes]
    for view in status.views:
        found += [view.problem, view.note]
    return ["\n".join(map(printable, remark.splitlines())) for remark in dict.fromkeys(filter(None, found))]


def duration_text(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.1f} s"


def _stream_lines(stream: StreamStatus) -> Iterator[str]:
    yield f"reads {', '.join(stream.inputs)}" + ("" if stream.lag is None else f", {stream.lag:,} offsets behind")
    held = f", held back by {stream.held_by}" if stream.held_by else ""
    yield f"watermark {_time_text(stream.watermark_ms)}, newest event {_time_text(stream.newest_ms)}{held}"
    yield (
        f"{stream.counted:,} counted, of which {stream.corrected:,} corrected; {stream.late:,} late, "
        f"{stream.unreadable:,} unreadable, {stream.ignored:,} ignored"
    )
    yield f"last checkpoint {_time_text(stream.checkpoint_ms)}"


def _time_text(ms: int | None) -> str:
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
    if table.problem:
        return "stopped"
    return f"refreshing: {progress_text(table.refresh)}" if table.refresh else "streaming"


def _view_state(view: ViewStatus) -> str:
    if view.problem:
        return "see below"
    return "live" if view.live else "rebuilding" if view.generation else "not set up"
