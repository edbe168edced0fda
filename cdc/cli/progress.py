"""A progress bar on a terminal, and a log line now and then elsewhere."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import structlog
from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskProgressColumn, TextColumn

from cdc.interval import Interval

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
