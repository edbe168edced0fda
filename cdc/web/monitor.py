"""The process that measures the pipeline for the page, /readyz and the metrics, and the supervisor's client of it.

It is a process so that no crash, hang or leak in a server's client can reach the supervisor, and so that its memory and
connections are given back when nobody asks. Its standard input is a socket, which carries lines of JSON: first the
arguments, and then for each request the age in seconds up to which a sample will do. Each answer is a
report.
"""

import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from queue import Empty, SimpleQueue

import msgspec
import structlog

from cdc.config.file import PipelineFile
from cdc.health.figures import StatusReport
from cdc.health.sampling import LEAST_REST_SECONDS
from cdc.health.status import StatusTracker, unmeasured_report
from cdc.pipeline import LoadedPipeline
from cdc.runtime.logs import configure_logging
from cdc.runtime.memory import release_periodically, use_one_heap
from cdc.runtime.supervisor import run_and_exit

log = structlog.get_logger()

NAME = "_monitor"  # no connector or sink can have it
ANSWER_SECONDS = 8  # under the 10 s that Prometheus gives a scrape
HUNG_SECONDS = 60
LINGER_SECONDS = 180  # with no request for this long, the process ends
PROBED_SECONDS = 10  # between two reports, while only probes ask
PROBED_AGE_SECONDS = 0.2  # for each view. A probe takes samples that old, since their cost grows with the pipeline.
RELEASE_SECONDS = 60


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
        self._lock = threading.Lock()  # held from a request to its answer
        self._monitor: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._recent: StatusReport | None = None
        self._has_recent, self._probed = threading.Event(), threading.Event()
        threading.Thread(target=self._serve_probes, daemon=True).start()

    def recent(self, wait: bool) -> StatusReport | None:
        """A probe has a short time-out, so it gets the last report, and a new one is made in the background.

        There is none at the first probe, nor at one after a long pause. That one may `wait`.
        """
        self._probed.set()
        return self._recent if self._has_recent.wait(ANSWER_SECONDS + 1 if wait else 0) else None

    def report(self, most_age: float = 0) -> StatusReport:
        # The thread outlasts a caller that gives up, so that no later caller is given an out-of-date answer.
        answer: SimpleQueue[StatusReport | None] = SimpleQueue()
        threading.Thread(target=lambda: answer.put(self._ask(most_age)), daemon=True).start()
        with suppress(Empty):
            if report := answer.get(timeout=ANSWER_SECONDS):
                return report
        problem = "The process that measures the pipeline does not answer."
        return unmeasured_report(self._pipeline, self._arguments.only, problem)

    def close(self) -> None:
        if monitor := self._monitor:
            self._monitor, (process, connection) = None, monitor
            process.kill()
            connection.close()

    def _serve_probes(self) -> None:
        while self._probed.wait():
            probed_at = time.monotonic()
            while time.monotonic() - probed_at < self._arguments.linger_seconds:
                self._probed.clear()
                self._recent = self.report(PROBED_AGE_SECONDS * len(self._pipeline.views))
                self._has_recent.set()
                time.sleep(LEAST_REST_SECONDS)
                if self._probed.wait(PROBED_SECONDS):
                    probed_at = time.monotonic()
            self._has_recent.clear()

    def _ask(self, most_age: float) -> StatusReport | None:
        if not self._lock.acquire(timeout=ANSWER_SECONDS):
            return None
        try:
            for _ in range(2):  # the first try may find that the process has ended since the last report
                try:
                    return self._request(most_age)
                except OSError as error:
                    self.close()
                    if isinstance(error, TimeoutError):
                        log.warning("The monitor hangs. Replacing it", component=NAME)
                        break
            return None
        finally:
            self._lock.release()

    def _request(self, most_age: float) -> StatusReport:
        """Raises `TimeoutError`, or another `OSError` if the process has ended."""
        arguments = b"" if self._monitor else msgspec.json.encode(self._arguments) + b"\n"
        self._monitor = _, connection = self._monitor or _start()
        connection.settimeout(HUNG_SECONDS)
        connection.sendall(arguments + b"%f\n" % most_age)
        with connection.makefile("rb") as lines:
            if not (line := lines.readline()).endswith(b"\n"):
                raise ConnectionResetError
        return msgspec.json.decode(line, type=StatusReport)


def _start() -> tuple[subprocess.Popen[bytes], socket.socket]:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen([sys.executable, "-P", "-m", __name__, NAME], stdin=theirs.fileno(), process_group=0)
    log.info("Started", component=NAME, pid=process.pid)
    threading.Thread(target=process.wait, daemon=True).start()  # so that it leaves no zombie
    return process, ours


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
        release_periodically(RELEASE_SECONDS)
        supervisor.settimeout(arguments.linger_seconds)
        for most_age in lines:
            supervisor.sendall(msgspec.json.encode(tracker.measure(most_age=float(most_age))) + b"\n")


if __name__ == "__main__":
    run_and_exit(main)
