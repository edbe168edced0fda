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
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskProgressColumn, TextColumn

from cdc.errors import Finding
from cdc.pipeline import LoadedPipeline, load
from cdc.reader.ownership import require_own_source
from cdc.retry import Interval

# JOINED: Options and output that several commands share.

DEFAULT_FILE = Path("cdc.yaml")

File = Annotated[Path, typer.Option("--config", "-c", envvar="CDC_CONFIG", help="The pipeline file.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Timeout = Annotated[float | None, typer.Option(min=0, help="Fail after this many seconds.")]


def load_own(config: Path) -> LoadedPipeline:
    """For a command that reads or changes what the pipeline has in Kafka."""
    pipeline = load(config)
    require_own_source(pipeline)
    return pipeline


def print_json(value: object) -> None:
    print(msgspec.json.encode(value).decode(), flush=True)


def printable(line: str) -> str:
    """For a line that quotes data, which must not steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)


def describe_findings(pipeline: LoadedPipeline, findings: Iterable[Finding]) -> str:
    return "\n".join(
        f"{pipeline.file.locate(finding.at)}: {'warning: ' if finding.level == 'warning' else ''}{finding}"
        for finding in findings
    )


# JOINED: A progress bar on a terminal, and a log line now and then elsewhere.

log = structlog.get_logger()

LINE_SECONDS = 5
PACE_SECONDS = 60


class TimeLeft:
    """By how fast the rest has shrunk of late, since the whole may be growing too."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque()

    def after(self, now: float, rest: int) -> timedelta | None:
        """None while it is not shrinking."""
        self._samples.append((now, rest))
        while now - self._samples[0][0] > PACE_SECONDS:
            self._samples.popleft()
        then, was = self._samples[0]
        if rest and was <= rest:
            return None
        return timedelta(seconds=round(rest * (now - then) / (was - rest)) if rest else 0)


@contextmanager
def progress_bar(title: str, quiet_seconds: float = 0) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call with how much is done, and an estimate of the whole, or 0.

    No line is logged in the first `quiet_seconds`.
    """
    console, quiet_until = Console(stderr=True), time.monotonic() + quiet_seconds
    line, time_left, estimated = Interval(LINE_SECONDS), TimeLeft(), False
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), MofNCompleteColumn()
    last = TextColumn("{task.fields[left]}")
    with Progress(*columns, last, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(escape(title), total=None, left="")

        def show(done: int, total: int) -> None:
            nonlocal estimated
            left = time_left.after(time.monotonic(), total - done) if total >= max(done, 1) else None
            bar.update(task, completed=done, total=max(done, total) or None, left=f"{left} left" if left else "")
            if left is not None and not estimated:  # the first estimate is worth a line of its own
                estimated = True
                line.expire()
            if not console.is_terminal and time.monotonic() >= quiet_until and line.due():
                log.info(title, done=done, total=total, time_left="unknown" if left is None else str(left))

        yield show
