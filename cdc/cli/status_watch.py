"""`cdc status --watch`: the status page's figures in a terminal."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import msgspec
from msgspec.structs import replace
from rich import filesize
from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from cdc.cli.options import print_json, printable
from cdc.cli.status_text import connector_text, duration_text, remarks, status_console, views_table
from cdc.monitor.watch import LAGGING_SECONDS, Look, Watch
from cdc.pipeline import Pipeline

REDRAW_SECONDS = 2
CHART_WIDTH = 40
SHOWN_LETTERS = 5
LEAST_ROWS = 3

_BARS = "▁▂▃▄▅▆▇█"


def watch_status(pipeline: Pipeline, as_json: bool) -> NoReturn:
    watch, console = Watch(pipeline), status_console()

    def repeat(show: Callable[[Look], None]) -> NoReturn:
        while True:
            show(watch.look())
            time.sleep(REDRAW_SECONDS)

    if as_json:
        repeat(_print_as_json)
    if not console.is_terminal:
        repeat(lambda look: console.print(frame(look)))
    with Live(console=console, auto_refresh=False) as live:
        repeat(lambda look: live.update(frame(look, console.height), refresh=True))


def frame(look: Look, height: int | None = None) -> RenderableType:
    """In a window of limited `height`, each list keeps what needs attention and what is busiest."""
    status, notes = look.status, [*remarks(look.status), *_delays(look)]
    letters = [printable(f"{each.place} {each.key}: {each.reason}") for each in look.letters[:SHOWN_LETTERS]]
    lists = len(status.connectors) + 1
    fixed = 7 + sum(10 if each.stream else 6 for each in status.connectors) + 5 + len(letters) + 2 * len(notes)
    rows = None if height is None else max(LEAST_ROWS, (height - fixed) // lists)

    verdict = Text("healthy", "green") if look.healthy else Text("needs attention", "bold red")
    parts: list[RenderableType] = [Text.assemble((status.pipeline, "bold"), "  ", verdict, time.strftime("  %H:%M:%S"))]
    parts += [_charts(look), ""]
    for connector in status.connectors:
        tables = sorted(
            connector.tables,
            key=lambda t: (not t.problem, not t.dead_letters, not t.refresh, -look.write_rates.get(t.topic, 0)),
        )
        shown = sorted(tables[:rows], key=lambda table: table.topic)
        parts += [connector_text(replace(connector, tables=shown), look.write_rates), *_rest(tables, rows)]
    views = sorted(status.views, key=lambda v: (not v.problem, not v.dead_letters, v.live, -(v.lag_seconds or 0)))
    if views:
        parts += [views_table(sorted(views[:rows], key=lambda view: view.label), look.apply_rates), *_rest(views, rows)]
    return Group(*parts, *map(Text, notes), *(Text(each, "yellow", no_wrap=height is not None) for each in letters))


def _print_as_json(look: Look) -> None:
    rest = {name: getattr(look, name) for name in ("write_rates", "apply_rates", "reader_lags", "standstills")}
    print_json({"ok": look.healthy, **msgspec.to_builtins(look.status), **rest})


def _delays(look: Look) -> Iterator[str]:
    """Those that no table shows."""
    for name, seconds in look.reader_lags.items():
        if seconds > LAGGING_SECONDS:
            yield f"The reader of {name} is {duration_text(seconds)} behind."
    if stuck := [label for label, seconds in look.standstills.items() if seconds > LAGGING_SECONDS]:
        yield f"The rebuild of {', '.join(stuck)} has not moved for over {LAGGING_SECONDS} s. Check its workers."


def _rest(listed: Sequence[object], rows: int | None) -> Iterator[Text]:
    if rows is not None and len(listed) > rows:
        yield Text(f"  and {len(listed) - rows} more, which `cdc status` lists", "dim")


def _charts(look: Look) -> Table:
    def rate(value: float) -> str:
        return f"{value:,.0f} records/s"

    recent, grid = look.history[-CHART_WIDTH:], Table.grid(padding=(0, 2))
    for title, values, least, text in (
        ("worst lag", [each.lag_seconds for each in recent], 1, duration_text),
        ("into Kafka", [each.write_rate for each in recent], 1, rate),
        ("into views", [each.apply_rate for each in recent], 1, rate),
        ("WAL held", [each.held_bytes for each in recent], 1e6, lambda value: filesize.decimal(int(value))),
    ):
        top = max([least, *filter(None, values)])
        bars = "".join(" " if value is None else _BARS[round(value / top * (len(_BARS) - 1))] for value in values)
        grid.add_row(title, Text(bars.rjust(CHART_WIDTH), "cyan"), "" if values[-1] is None else text(values[-1]))
    return grid
