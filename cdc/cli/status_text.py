"""`cdc status` for people."""

import sys

from rich import box, filesize
from rich.console import Console
from rich.table import Column, Table

from cdc.connector import Progress
from cdc.monitor.status import Status, ViewStatus


def print_status(status: Status) -> None:
    width = None if sys.stdout.isatty() else 1000  # in a pipe, a folded name would escape grep
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    remarks = []
    for connector in status.connectors:
        state = "reading" if connector.reading else "see below" if connector.problem else "no reader is running"
        if connector.held_bytes is not None:
            behind, held = filesize.decimal(connector.behind_bytes or 0), filesize.decimal(connector.held_bytes)
            state += f", {behind} behind, {held} of WAL held"
        console.print(f"{connector.name}: {state}", style="bold")
        tables = _table("table", "topic", "state", "dead letters")
        for table in connector.tables:
            state = "stopped" if table.problem else _refresh_text(table.refresh) if table.refresh else "streaming"
            tables.add_row(table.name, table.topic, state, str(table.dead_letters))
        if connector.tables:
            console.print(tables)
        remarks += [connector.problem, *(table.problem for table in connector.tables), *connector.notes]
    views = _table("view", "generation", "state", "lag", "dead letters")
    for view in status.views:
        lag = "" if view.lag is None else f"{view.lag:,}"
        views.add_row(f"{view.sink}.{view.name}", view.generation, _view_state(view), lag, str(view.dead_letters))
        remarks += [view.problem, view.note]
    if status.views:
        console.print(views)
    for remark in dict.fromkeys(filter(None, remarks)):
        console.print(remark, soft_wrap=True)


def _table(*headings: str) -> Table:
    return Table(*(Column(heading, overflow="fold") for heading in headings), box=box.SIMPLE_HEAD)


def _refresh_text(progress: Progress) -> str:
    total = f" of about {progress.total:,}" if progress.total >= progress.rows > 0 else ""
    return f"refreshing: {progress.rows:,}{total} rows"


def _view_state(view: ViewStatus) -> str:
    if view.problem:
        return "see below"
    return "live" if view.live else "rebuilding" if view.generation else "not set up"
