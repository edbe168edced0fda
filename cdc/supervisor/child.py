"""A supervised process: `python -m cdc.supervisor.child NAME`, with its orders on standard input."""

import os
import sys
import threading
from collections.abc import Collection

import msgspec
import structlog

from cdc.config.document import Document
from cdc.diagnostics import configure_logging
from cdc.errors import CdcError
from cdc.memory import release_by_the_clock, use_one_heap
from cdc.ownership import Acceptance
from cdc.pipeline import Pipeline
from cdc.pulse import Pulse
from cdc.reader.loop import run_reader
from cdc.signals import stop_on_signals
from cdc.supervisor.heartbeat import send_heartbeats
from cdc.worker.loop import run_sink

EXIT_FATAL = 3
STREAMS = "_streams"  # the name of their process, which no component can have

Loops = dict[str, list[str]]  # of one process, by connector, stream or sink

log = structlog.get_logger()


class Orders(msgspec.Struct, frozen=True):
    """The file as the supervisor read it, so that an edit never takes effect through a crash."""

    filename: str
    content: bytes
    accepted: dict[str, Acceptance]  # by connector
    loops: list[str] = []
    heartbeat_descriptor: int | None = None


def processes_of(pipeline: Pipeline, only: Collection[str]) -> dict[str, Loops]:
    """A connector or stream is one loop, and a sink has one for each view."""
    processes: dict[str, Loops] = {}
    for name in (*pipeline.connectors, *pipeline.sinks):
        if not only or name in only:
            views = [plan.label for plan in pipeline.views if plan.sink == name]
            process = processes.setdefault(STREAMS if name in pipeline.streams else name, {})
            process[name] = [name] if name in pipeline.connectors else views
    return processes


def _die_with_supervisor() -> None:
    # The pipe closes however the supervisor ends. Dying at once is safe: it is a crash like any other.
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main(name: str) -> int:
    use_one_heap()
    stop = stop_on_signals()
    configure_logging(component=name)
    line = sys.stdin.buffer.readline()
    if not line.endswith(b"\n"):
        return 1
    orders = msgspec.json.decode(line, type=Orders)
    threading.Thread(target=_die_with_supervisor, daemon=True).start()
    try:
        pipeline = Pipeline(Document(orders.filename, orders.content, os.environ))
        release_by_the_clock()
        pulses = {loop: Pulse(loop) for loop in orders.loops}
        if orders.heartbeat_descriptor is not None:
            send_heartbeats(orders.heartbeat_descriptor, pulses.values())
        if name == STREAMS:
            from cdc.supervisor.streams import run_streams  # no other process loads anything of Flink

            return 0 if run_streams(pipeline, stop, pulses) else EXIT_FATAL
        if name in pipeline.connectors:
            run_reader(pipeline.kafka, pipeline.connectors[name], stop, orders.accepted.get(name), pulses[name])
        else:
            run_sink(pipeline, name, stop, pulses)
    except CdcError as error:
        log.error(error.problem, remedy=error.remedy)
        return EXIT_FATAL
    except Exception:
        log.exception("Crashed")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
