"""The options and the output that several commands share."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import msgspec
import structlog
import typer
from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskProgressColumn

from cdc.errors import Finding
from cdc.health.figures import printable
from cdc.pipeline import LoadedPipeline, load
from cdc.reader.ownership import require_own_source
from cdc.retry import Interval

log = structlog.get_logger()

DEFAULT_FILE = Path("cdc.yaml")
LINE_SECONDS = 5  # between two lines of progress in the log
ESTIMATE_SECONDS = 60  # the time left is estimated from this much of the past

File = Annotated[Path, typer.Option("--config", "-c", envvar="CDC_CONFIG", help="The pipeline file.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Timeout = Annotated[float | None, typer.Option(min=0, help="Fail after this many seconds.")]
TableName = Annotated[str, typer.Argument(help="A table, as a view's `from` names it.")]
RowKeys = Annotated[
    list[str] | None,
    typer.Option("--key", metavar="KEY", help="Only this row, by its id or its key's JSON. Repeatable."),
]


def load_own(config: Path) -> LoadedPipeline:
    """Loads a pipeline, and makes sure that what Kafka holds under its name came from its own database."""
    require_own_source(pipeline := load(config))
    return pipeline


def print_json(value: object) -> None:
    print(msgspec.json.encode(value).decode(), flush=True)


def print_lines(lines: Iterable[str], indent: str = "") -> None:
    for line in lines:
        print(indent + printable(line), flush=True)


def describe_findings(pipeline: LoadedPipeline, findings: Iterable[Finding]) -> str:
    label = {"error": "", "warning": "warning: ", "note": "note: "}
    return "\n".join(f"{pipeline.file.locate(each.at)}: {label[each.level]}{each}" for each in findings)


@contextmanager
def progress_bar(title: str, quiet_seconds: float = 0) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call with how much is done, and an estimate of the whole, or 0.

    With no terminal it logs a line now and then instead, but none in the first `quiet_seconds`.
    """
    console, quiet_until = Console(stderr=True), time.monotonic() + quiet_seconds
    line, samples, estimated = Interval(LINE_SECONDS), deque[tuple[float, int]](), False
    columns = "{task.description}", BarColumn(), TaskProgressColumn(), MofNCompleteColumn(), "{task.fields[left]}"
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(escape(title), total=None, left="")

        def show(done: int, total: int) -> None:
            nonlocal estimated
            left = _time_left(samples, total - done) if total >= max(done, 1) else None
            bar.update(task, completed=done, total=max(done, total) or None, left=f"{left} left" if left else "")
            if left is not None and not estimated:  # the first estimate is worth a line of its own
                estimated = True
                line.expire()
            if not console.is_terminal and time.monotonic() >= quiet_until and line.due():
                log.info(title, done=done, total=total, time_left="unknown" if left is None else str(left))

        yield show


def _time_left(samples: deque[tuple[float, int]], rest: int) -> timedelta | None:
    """Goes by how fast the rest has shrunk lately, since the whole may be growing too. None until it shrinks."""
    samples.append((now := time.monotonic(), rest))
    while now - samples[0][0] > ESTIMATE_SECONDS:
        samples.popleft()
    then, was = samples[0]
    if rest and was <= rest:
        return None
    return timedelta(seconds=round(rest * (now - then) / (was - rest)) if rest else 0)
