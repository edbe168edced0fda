"""The supervisor's end of the monitor: starts it for the first look, and again whenever it has ended or hangs."""

import socket
import subprocess
import sys
import threading
import time
from collections.abc import Collection

import msgspec
import structlog

from cdc.monitor.watch import Look, blind_look
from cdc.pipeline import Pipeline
from cdc.web.monitor import NAME, Answer, Brief

log = structlog.get_logger()

ANSWER_SECONDS = 8  # under the 10 s that Prometheus gives a scrape
HUNG_SECONDS = 60
LINGER_SECONDS = 180


class _Monitor:
    def __init__(self, brief: Brief) -> None:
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

    def ask(self, deadline: float) -> Look:
        """Raises `TimeoutError`, or another `OSError` if it has ended."""
        self._question += 1
        self._unsent += b"%d\n" % self._question
        self.unanswered_since = self.unanswered_since or time.monotonic()
        while self._unsent:
            self._unsent = self._unsent[self._until(deadline).send(self._unsent) :]
        while True:
            answer = msgspec.json.decode(self._line(deadline), type=Answer)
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


class MonitorLink:
    """Any thread may look."""

    def __init__(self, pipeline: Pipeline, only: Collection[str] = ()) -> None:
        self._pipeline = pipeline
        self._brief = Brief(pipeline.document.filename, pipeline.document.content, list(only), LINGER_SECONDS)
        self._turn = threading.Lock()
        self._monitor: _Monitor | None = None

    def look(self) -> Look:
        deadline = time.monotonic() + ANSWER_SECONDS
        with self._turn:
            for _ in range(2):  # the first try may find that it has ended since the last look
                try:
                    self._monitor = self._monitor or _Monitor(self._brief)
                    return self._monitor.ask(deadline)
                except TimeoutError:
                    since = self._monitor and self._monitor.unanswered_since
                    if since and time.monotonic() - since > HUNG_SECONDS:
                        log.warning("The monitor hangs. Replacing it", component=NAME)
                        self._drop()
                    break
                except OSError:
                    self._drop()
        return blind_look(self._pipeline, self._brief.only, "The process that measures the pipeline does not answer.")

    def close(self) -> None:
        with self._turn:
            self._drop()

    def _drop(self) -> None:
        if self._monitor:
            self._monitor.close()
        self._monitor = None
