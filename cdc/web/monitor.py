"""The process that measures the pipeline for the page and the metrics, and the supervisor's client of it.

It is a process so that no crash, hang or leak in a server's client can reach the supervisor, and so that its memory and
connections are given back when nobody asks. Its standard input is a socket, which carries lines of JSON: first the
arguments, and then a number for each request. Each answer is that number and a report.
"""

import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Collection
from contextlib import suppress

import msgspec
import structlog

from cdc.config.file import PipelineFile
from cdc.errors import CdcError
from cdc.health.status import StatusReport, StatusTracker, unmeasured_report
from cdc.pipeline import LoadedPipeline
from cdc.runtime.logs import configure_logging
from cdc.runtime.memory import release_periodically, use_one_heap

log = structlog.get_logger()

NAME = "_monitor"  # no connector or sink can have it
ANSWER_SECONDS = 8  # under the 10 s that Prometheus gives a scrape
HUNG_SECONDS = 60
LINGER_SECONDS = 180  # with no request for this long, the process ends


class _MonitorArguments(msgspec.Struct, frozen=True):
    """The file as the supervisor read it, and the components that this instance runs."""

    filename: str
    content: bytes
    only: list[str]
    linger_seconds: float


class MonitorClient:
    """Starts the monitor for the first report, and again whenever it has ended or hangs. Any thread may call it."""

    def __init__(self, pipeline: LoadedPipeline, only: Collection[str] = ()) -> None:
        self._pipeline = pipeline
        self._arguments = _MonitorArguments(pipeline.file.filename, pipeline.file.content, list(only), LINGER_SECONDS)
        self._lock = threading.RLock()
        self._monitor: _MonitorProcess | None = None

    def report(self) -> StatusReport:
        deadline = time.monotonic() + ANSWER_SECONDS
        with self._lock:
            for _ in range(2):  # the first try may find that the process has ended since the last report
                try:
                    self._monitor = self._monitor or _MonitorProcess(self._arguments)
                    return self._monitor.ask(deadline)
                except TimeoutError:
                    since = self._monitor and self._monitor.unanswered_since
                    if since and time.monotonic() - since > HUNG_SECONDS:
                        log.warning("The monitor hangs. Replacing it", component=NAME)
                        self.close()
                    break
                except OSError:
                    self.close()
        problem = "The process that measures the pipeline does not answer."
        return unmeasured_report(self._pipeline, self._arguments.only, problem)

    def close(self) -> None:
        with self._lock:
            if self._monitor:
                self._monitor.process.kill()
                self._monitor.socket.close()
            self._monitor = None


class _MonitorProcess:
    """One run of the monitor, and the supervisor's end of its socket."""

    def __init__(self, arguments: _MonitorArguments) -> None:
        self.socket, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", __name__, NAME]
            self.process = subprocess.Popen(command, stdin=theirs.fileno(), process_group=0)
        log.info("Started", component=NAME, pid=self.process.pid)
        threading.Thread(target=self.process.wait, daemon=True).start()  # so that it leaves no zombie
        self.unanswered_since: float | None = None
        self._unsent = msgspec.json.encode(arguments) + b"\n"
        self._received = b""
        self._request = 0

    def ask(self, deadline: float) -> StatusReport:
        """Raises `TimeoutError`, or another `OSError` if the process has ended."""
        self._request += 1
        self._unsent += b"%d\n" % self._request
        self.unanswered_since = self.unanswered_since or time.monotonic()
        while self._unsent:
            self._time_out_at(deadline)
            self._unsent = self._unsent[self.socket.send(self._unsent) :]
        while True:
            request, report = msgspec.json.decode(self._read_line(deadline), type=tuple[int, StatusReport])
            if request == self._request:  # any other answer came too late for its request, and is out of date
                self.unanswered_since = None
                return report
            self.unanswered_since = time.monotonic()

    def _read_line(self, deadline: float) -> bytes:
        while b"\n" not in self._received:
            self._time_out_at(deadline)
            if not (more := self.socket.recv(1 << 16)):
                raise ConnectionResetError
            self._received += more
        line, _, self._received = self._received.partition(b"\n")
        return line

    def _time_out_at(self, deadline: float) -> None:
        self.socket.settimeout(max(0.001, deadline - time.monotonic()))


def main() -> None:
    configure_logging(component=NAME)
    use_one_heap()
    supervisor = socket.socket(fileno=sys.stdin.fileno())
    with suppress(OSError), supervisor.makefile("rb") as lines:  # a time-out, or the supervisor has gone
        if not (first := lines.readline()).endswith(b"\n"):
            return
        arguments = msgspec.json.decode(first, type=_MonitorArguments)
        pipeline = LoadedPipeline(PipelineFile(arguments.filename, arguments.content, os.environ))
        tracker = StatusTracker(pipeline, arguments.only)
        release_periodically()
        supervisor.settimeout(arguments.linger_seconds)
        for request in lines:
            supervisor.sendall(msgspec.json.encode((int(request), tracker.report())) + b"\n")


if __name__ == "__main__":
    try:
        main()
    except CdcError as error:
        log.error(error.problem, remedy=error.remedy)
    except Exception:
        log.exception("Crashed")
    os._exit(0)  # without waiting for any client that waits for a silent server
