"""Log output: readable on a terminal, one JSON object a line elsewhere. Always on standard error."""

import logging
import os
import sys

import structlog
from structlog.typing import EventDict, Processor


class _Output:
    """Outlives its reader: Ctrl-C ends the `tee` in `cdc run 2>&1 | tee` first, and we must still stop cleanly."""

    def write(self, line: str) -> None:
        try:
            sys.stderr.write(f"{line}\n")
            sys.stderr.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())

    debug = info = warning = error = critical = write


def configure_logging(**context: object) -> None:
    rendering: list[Processor]
    if sys.stderr.isatty():
        # The plain formatter, because the rich one prints local variables, and those can hold secrets.
        rendering = [
            structlog.processors.TimeStamper(fmt="%H:%M:%S", utc=False),
            structlog.dev.ConsoleRenderer(
                colors=not os.environ.get("NO_COLOR"), exception_formatter=structlog.dev.plain_traceback
            ),
        ]
    else:
        rendering = [
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(ensure_ascii=False),
        ]

    def with_context(_: object, __: str, entry: EventDict) -> EventDict:
        return {key: value for key, value in {**context, **entry}.items() if key != "remedy" or value}

    structlog.configure(
        processors=[with_context, structlog.processors.add_log_level, *rendering],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=lambda *_: _Output(),
    )
    # Client libraries repeat, in their own format, the failures that we report.
    logging.getLogger().addHandler(logging.NullHandler())
    logging.captureWarnings(True)
