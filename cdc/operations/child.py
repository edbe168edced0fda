"""A child process of `cdc run`, which runs one connector, one sink, or all streams."""

import os
import sys
import threading
from collections.abc import Callable, Collection, Mapping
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
from cdc.runtime.supervisor import EXIT_FATAL, ChildArguments, ChildProcess
from cdc.spill import SpillError
from cdc.worker.loop import run_sink

log = structlog.get_logger()

_STREAMS = "_streams"  # the name of their process, which no component can have


class _ChildWork(msgspec.Struct, frozen=True):
    """The file as the supervisor read it, so that an edit never takes effect through a crash."""

    filename: str
    content: bytes
    accepted: Mapping[str, AcceptedDatabase]  # by connector


def children_of(
    pipeline: LoadedPipeline, only: Collection[str], accepted: Mapping[str, AcceptedDatabase]
) -> list[ChildProcess]:
    """A connector or stream is one loop, and a sink has one loop for each view."""
    processes: dict[str, dict[str, list[str]]] = {}
    for name in (*pipeline.connectors, *pipeline.sinks):
        if not only or name in only:
            views = [plan.label for plan in pipeline.views if plan.sink == name]
            components = processes.setdefault(_STREAMS if name in pipeline.streams else name, {})
            components[name] = [name] if name in pipeline.connectors else views
    work = _ChildWork(pipeline.file.filename, pipeline.file.content, accepted)
    return [ChildProcess(__name__, name, work, components) for name, components in processes.items()]


def helper_child(pipeline: LoadedPipeline, module: str, name: str) -> ChildProcess:
    """A process with no loop that health depends on. Its module calls `run_child` with its work."""
    return ChildProcess(module, name, _ChildWork(pipeline.file.filename, pipeline.file.content, {}), {name: []})


def run_child(name: str, helper: Callable[[LoadedPipeline, threading.Event], None] | None = None) -> int:
    use_one_heap()
    stop = stop_on_signals()
    configure_logging(component=name)
    if not (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        return 1
    arguments = msgspec.json.decode(line, type=ChildArguments[_ChildWork])
    threading.Thread(target=_die_with_supervisor, daemon=True).start()
    try:
        pipeline = LoadedPipeline(PipelineFile(arguments.work.filename, arguments.work.content, os.environ))
        release_periodically()
        heartbeats = {loop: LoopHeartbeat(loop) for loop in arguments.loops}
        send_heartbeats(arguments.heartbeat_descriptor, heartbeats.values())
        if helper:
            helper(pipeline, stop)
        elif name == _STREAMS:
            return 0 if run_streams(pipeline, stop, heartbeats) else EXIT_FATAL
        elif connector := pipeline.connectors.get(name):
            run_reader(pipeline.kafka, connector, stop, arguments.work.accepted.get(name), heartbeats[name])
        else:
            run_sink(pipeline, name, stop, heartbeats)
    except CdcError as error:
        log.error(error.problem, remedy=error.remedy)
        return 1 if helper else EXIT_FATAL
    except Exception:
        log.exception("Crashed")
        return 1
    return 0


def run_streams(pipeline: LoadedPipeline, stop: threading.Event, heartbeats: Mapping[str, LoopHeartbeat]) -> bool:
    """Runs each stream of `heartbeats` in a thread. Returns False if one met a fatal error, which stops them all."""

    def run_stream(name: str) -> bool:
        structlog.contextvars.bind_contextvars(component=name)
        backoff, heartbeat = Backoff(), heartbeats[name]
        while not stop.is_set():
            try:
                run_reader(pipeline.kafka, pipeline.streams[name], stop, None, heartbeat)
            except SpillError as error:  # the disk may have room again, and the other streams may need none
                log.warning(error.problem, remedy=error.remedy, action="retrying from the checkpoint")
                heartbeat.failed("retrying", error)
                stop.wait(backoff.after_failure())
            except CdcError as error:
                log.error(error.problem, remedy=error.remedy)
                stop.set()
                return False
            except Exception:  # restarting the process would restart every other stream's job
                log.exception("Crashed", action="retrying from the checkpoint")
                heartbeat.failed("retrying", TransientError("The stream crashed.", "The log has the traceback."))
                stop.wait(backoff.after_failure())
        heartbeat.enter("running")  # while it seems to be closing, the supervisor waits longer for one that hangs
        return True

    with pipeline.stream_engine.running(len(heartbeats)), ThreadPoolExecutor(len(heartbeats)) as threads:
        return all(threads.map(run_stream, heartbeats))


def _die_with_supervisor() -> None:
    # The pipe closes however the supervisor ends. Dying at once is safe: it is a crash like any other.
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    sys.exit(run_child(sys.argv[1]))
