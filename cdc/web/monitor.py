"""The process that measures the pipeline for the page and the metrics, and the supervisor's client of it."""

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
from msgspec import Struct

from cdc.config.file import PipelineFile
from cdc.errors import CdcError
from cdc.health.status import StatusReport, StatusTracker, unmeasured_report
from cdc.pipeline import LoadedPipeline
from cdc.runtime.logs import configure_logging
from cdc.runtime.memory import release_periodically, use_one_heap

# JOINED: The process that measures for a `cdc run`: `python -m cdc.web.monitor`, with a socket as its standard input.
# JOINED:
# JOINED: It is a process so that no crash, hang or leak in a server's client can reach the supervisor, and so that all
# JOINED: its memory and connections are given back when nobody looks.

NAME = "_monitor"  # no connector or sink can have it

log = structlog.get_logger()


class _MonitorArguments(Struct, frozen=True):
    """The first line. Each later one is a question, which is only a number."""

    filename: str
    content: bytes
    only: list[str]
    linger_seconds: float  # with no question for this long, it ends


class _MonitorAnswer(Struct, frozen=True):
    question: int
    look: StatusReport


def main() -> None:
    configure_logging(component=NAME)
    use_one_heap()
    supervisor = socket.socket(fileno=sys.stdin.fileno())
    with suppress(OSError), supervisor.makefile("rb") as lines:  # a time-out, or the supervisor has gone
        if not (first := lines.readline()).endswith(b"\n"):
            return
        brief = msgspec.json.decode(first, type=_MonitorArguments)
        watch = StatusTracker(LoadedPipeline(PipelineFile(brief.filename, brief.content, os.environ)), brief.only)
        release_periodically()
        supervisor.settimeout(brief.linger_seconds)
        for question in lines:
            supervisor.sendall(msgspec.json.encode(_MonitorAnswer(int(question), watch.look())) + b"\n")


if __name__ == "__main__":
    try:
        main()
    except CdcError as error:
        log.error(error.problem, remedy=error.remedy)
    except Exception:
        log.exception("Crashed")
    os._exit(0)  # without waiting for any client that waits for a silent server


# JOINED: The supervisor's end of the monitor: starts it for the first look, and again whenever it has ended or hangs.

ANSWER_SECONDS = 8  # under the 10 s that Prometheus gives a scrape
HUNG_SECONDS = 60
LINGER_SECONDS = 180


class _MonitorProcess:
    def __init__(self, brief: _MonitorArguments) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "cdc.web.monitor", NAME]
            self._process = subprocess.Popen(command, stdin=theirs.fileno(), process_group=0)
        log.info("Started", component=NAME, pid=self._process.pid)
        threading.Thread(target=self._process.wait, daemon=True).start()  # so that it leaves no zombie
        self._unsent = msgspec.json.encode(brief) + b"\n"
        self._received = b""
        self._question = 0
        self.unanswered_since: float | None = None

    def ask(self, deadline: float) -> StatusReport:
        """Raises `TimeoutError`, or another `OSError` if it has ended."""
        self._question += 1
        self._unsent += b"%d\n" % self._question
        self.unanswered_since = self.unanswered_since or time.monotonic()
        while self._unsent:
            self._unsent = self._unsent[self._until(deadline).send(self._unsent) :]
        while True:
            answer = msgspec.json.decode(self._line(deadline), type=_MonitorAnswer)
            if answer.question == self._question:  # any other came too late for whoever asked, and is old
                self.unanswered_since = None
                return answer.look
            self.unanswered_since = time.monotonic()

    def close(self) -> None:
        self._process.kill()
        self._socket.close()

    def _line(self, deadline: float) -> bytes:
        while b"\n" not in self._received:
            if not (more := self._until(deadline).recv(1 << 16)):
                raise ConnectionResetError
            self._received += more
        line, _, self._received = self._received.partition(b"\n")
        return line

    def _until(self, deadline: float) -> socket.socket:
        self._socket.settimeout(max(0.001, deadline - time.monotonic()))
        return self._socket


class MonitorClient:
    """Any thread may look."""

    def __init__(self, pipeline: LoadedPipeline, only: Collection[str] = ()) -> None:
        self._pipeline = pipeline
        self._brief = _MonitorArguments(pipeline.file.filename, pipeline.file.content, list(only), LINGER_SECONDS)
        self._turn = threading.Lock()
        self._monitor: _MonitorProcess | None = None

    def look(self) -> StatusReport:
        deadline = time.monotonic() + ANSWER_SECONDS
        with self._turn:
            for _ in range(2):  # the first try may find that it has ended since the last look
                try:
                    self._monitor = self._monitor or _MonitorProcess(self._brief)
                    return self._monitor.ask(deadline)
                except TimeoutError:
                    since = self._monitor and self._monitor.unanswered_since
                    if since and time.monotonic() - since > HUNG_SECONDS:
                        log.warning("The monitor hangs. Replacing it", component=NAME)
                        self._drop()
                    break
                except OSError:
                    self._drop()
        return unmeasured_report(
            self._pipeline, self._brief.only, "The process that measures the pipeline does not answer."
        )

    def close(self) -> None:
        with self._turn:
            self._drop()

    def _drop(self) -> None:
        if self._monitor:
            self._monitor.close()
        self._monitor = None
