"""Log output: readable on a terminal, one JSON object a line elsewhere. Always on standard error.

Logs are kept for long and read by many, so no entry holds a row's key or values.
"""

import logging
import os
import sys
import threading
import traceback

import structlog
from structlog.typing import EventDict, ExcInfo, Processor

# Their messages name code, files and servers. Any other may quote the value that it failed on.
_WITHOUT_VALUES = (AttributeError, ImportError, NameError, OSError)


class _StderrLogger:
    """Writes to standard error, and survives a broken pipe: Ctrl-C ends the `tee` in `cdc run 2>&1 | tee` first."""

    def write(self, line: str) -> None:
        try:
            sys.stderr.write(f"{line}\n")
            sys.stderr.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())

    debug = info = warning = error = critical = write


def configure_logging(**context: object) -> None:
    """A thread may bind another context, and hand it to a thread of its own with `copy_context`."""
    rendering: list[Processor]
    if sys.stderr.isatty():
        rendering = [
            structlog.processors.TimeStamper(fmt="%H:%M:%S", utc=False),
            structlog.dev.ConsoleRenderer(
                colors=not os.environ.get("NO_COLOR"), exception_formatter=structlog.dev.plain_traceback
            ),
        ]
    else:
        rendering = [structlog.processors.TimeStamper(fmt="iso"), structlog.processors.JSONRenderer(ensure_ascii=False)]

    def with_context(_: object, __: str, entry: EventDict) -> EventDict:
        entry = {**context, **structlog.contextvars.get_contextvars(), **entry}
        return {key: value for key, value in entry.items() if key != "remedy" or value}

    with_traceback = structlog.processors.ExceptionRenderer(_traceback)
    structlog.configure(
        processors=[with_context, structlog.processors.add_log_level, with_traceback, *rendering],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=lambda *_: _StderrLogger(),
    )
    # Client libraries repeat, in their own format, the failures that we report.
    logging.getLogger().addHandler(logging.NullHandler())
    logging.captureWarnings(True)
    threading.excepthook = lambda ended: structlog.get_logger().error("A thread crashed", exc_info=ended.exc_value)


def _traceback(exc_info: ExcInfo) -> str:
    """Formats a traceback with its causes, but without the messages that may quote a row."""
    chain: list[BaseException] = []
    error: BaseException | None = exc_info[1]
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return "\n\nThat led to:\n\n".join(map(_one_traceback, reversed(chain)))


def _one_traceback(error: BaseException) -> str:
    frames = "".join(traceback.format_tb(error.__traceback__))
    message = f": {error}" if isinstance(error, _WITHOUT_VALUES) else ""
    return f"Traceback (most recent call last):\n{frames}{type(error).__name__}{message}"
