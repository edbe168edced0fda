"""Log output: readable on a terminal, one JSON object a line elsewhere. Always on standard error."""

import logging
import sys

import structlog
from structlog.typing import Processor


def configure_logging(**context: object) -> None:
    rendering: list[Processor]
    if sys.stderr.isatty():
        # The plain formatter, because the rich one prints local variables, and those can hold secrets.
        rendering = [
            structlog.processors.TimeStamper(fmt="%H:%M:%S", utc=False),
            structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback),
        ]
    else:
        rendering = [
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(ensure_ascii=False),
        ]
    structlog.configure(
        processors=[lambda _, __, entry: {**context, **entry}, structlog.processors.add_log_level, *rendering],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    # Client libraries repeat, in their own format, the failures that we report.
    logging.getLogger().addHandler(logging.NullHandler())
