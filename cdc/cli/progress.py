"""A progress bar on a terminal, and a log line now and then elsewhere."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import structlog
from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress

from cdc.interval import Interval

log = structlog.get_logger()


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call with how much is done, and an estimate of the whole, or 0."""
    console = Console(stderr=True)
    line = Interval(5)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(escape(title), total=None)

        def show(done: int, total: int) -> None:
            bar.update(task, completed=done, total=max(done, total) or None)
            if not console.is_terminal and line.due():
                log.info(title, done=done, total=total)

        yield show
