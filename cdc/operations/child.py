"""A child process of `cdc run`, which runs one connector, one sink, or all streams."""

import os
import sys
import threading
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor

import msgspec
import structlog

from cdc.config.file import PipelineFile
from cdc.errors import CdcError, TransientError
from cdc.pipeline import LoadedPipeline
from cdc.reader.loop import run_reader
from cdc.reader.ownership import AcceptedDatabase
from cdc.retry import Backoff
from cdc.runtime.heartbeats import LoopHeartbeat, send_heartbeats
from cdc.runtime.logs import configure_logging
from cdc.runtime.memory import release_periodically, use_one_heap
from cdc.runtime.signals import stop_on_signals
from cdc.worker.loop import run_sink

# JOINED: A supervised process: `python -m cdc.operations.child NAME`, with its orders on standard input.

EXIT_FATAL = 3
STREAMS = "_streams"  # the name of their process, which no component can have

Loops = dict[str, list[str]]  # of one process, by connector, stream or sink

log = structlog.get_logger()


class ChildArguments(msgspec.Struct, frozen=True):
    """The file as the supervisor read it, so that an edit never takes effect through a crash."""

    filename: str
    content: bytes
    accepted: dict[str, AcceptedDatabase]  # by connector
    loops: list[str] = []
    heartbeat_descriptor: int | None = None


def processes_of(pipeline: LoadedPipeline, only: Collection[str]) -> dict[str, Loops]:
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
    orders = msgspec.json.decode(line, type=ChildArguments)
    threading.Thread(target=_die_with_supervisor, daemon=True).start()
    try:
        pipeline = LoadedPipeline(PipelineFile(orders.filename, orders.content, os.environ))
        release_periodically()
        pulses = {loop: LoopHeartbeat(loop) for loop in orders.loops}
        if orders.heartbeat_descriptor is not None:
            send_heartbeats(orders.heartbeat_descriptor, pulses.values())
        if name == STREAMS:
            # JOINED: an import of this module  # no other process loads anything of Flink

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


# JOINED: The streams' process: one thread a stream, and one JVM for them all.


def run_streams(pipeline: LoadedPipeline, stop: threading.Event, pulses: Mapping[str, LoopHeartbeat]) -> bool:
    """Runs those that `pulses` names. False if one met an error that needs a person, which stops them all."""

    def run_stream(name: str) -> bool:
        structlog.contextvars.bind_contextvars(component=name)
        backoff, pulse = Backoff(), pulses[name]
        while not stop.is_set():
            try:
                run_reader(pipeline.kafka, pipeline.streams[name], stop, heartbeat=pulse)
            except CdcError as error:
                log.error(error.problem, remedy=error.remedy)
                stop.set()
                return False
            except Exception:  # to restart the process would be to restart every other stream's job
                log.exception("Crashed", action="retrying from the checkpoint")
                pulse.failed("retrying", TransientError("The stream crashed.", "The log has the traceback."))
                stop.wait(backoff.after_failure())
        pulse.enter("turning")  # or it would seem to be closing still, and win a stream that hangs more time
        return True

    with pipeline.stream_engine.running(len(pulses)), ThreadPoolExecutor(len(pulses)) as threads:
        return all(threads.map(run_stream, pulses))
