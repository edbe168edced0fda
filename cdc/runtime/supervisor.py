"""Starts child processes, restarts those that crash, and stops them all."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Generic, NoReturn, TypeVar

import msgspec
import structlog

from cdc.errors import CdcError
from cdc.retry import Backoff
from cdc.runtime.heartbeats import QUIET_SECONDS, HeartbeatReceiver

log = structlog.get_logger()

EXIT_FATAL = 3  # a child's exit status after an error that no restart can cure
STOP_SECONDS = 25
CLOSE_SECONDS = 180  # for a loop that has reached its closing phase, in which it may be saving its state
LONGEST_RESTART_SECONDS = 10

Work = TypeVar("Work")


class ChildArguments(msgspec.Struct, Generic[Work], frozen=True):
    """The one line of JSON that a child reads from its standard input."""

    work: Work
    loops: list[str]
    heartbeat_descriptor: int


def supervise(children: Sequence["ChildProcess"], stop: threading.Event) -> bool:
    """Returns True after `stop` is set, and False after a child's fatal error. Every child has ended by then."""
    try:
        while all(child.keep_running() for child in children):
            if stop.wait(0.25 if all(child.process for child in children) else 0.05):
                return True
        return False
    finally:
        log.info("Stopping")
        for child in children:
            child.ask_to_stop()
        deadline = time.monotonic() + STOP_SECONDS
        for child in children:
            child.wait_until_stopped(deadline)


def run_and_exit(main: Callable[[], None]) -> NoReturn:
    """For a child that is started on demand, and whose exit status nobody reads."""
    try:
        main()
    except CdcError as error:
        log.error(error.problem, remedy=error.remedy)
    except Exception:
        log.exception("Crashed")
    os._exit(0)  # without waiting for any client that waits for a silent server


class ChildProcess:
    """One `python -m MODULE NAME`, across its restarts. Any thread may read its public attributes."""

    def __init__(self, module: str, name: str, work: object, components: dict[str, list[str]]) -> None:
        self.components = components  # the loops of each
        self.loops = [loop for loops in components.values() for loop in loops]
        self.process: subprocess.Popen[bytes] | None = None
        self.heartbeats: HeartbeatReceiver | None = None
        self.start_at = 0.0  # its last start, or the next one while there is no process
        self.restarts = 0
        self.stopping = False
        self._command = [sys.executable, "-P", "-m", module, name]
        self._work = work
        self._backoff = Backoff(LONGEST_RESTART_SECONDS)

    def keep_running(self) -> bool:
        """Returns False once the child has ended with a fatal error."""
        if self.process is None:
            if time.monotonic() >= self.start_at:
                self._start()
        elif self.process.poll() is not None:
            if (status := self._reap()) == EXIT_FATAL:
                return False
            delay = self._backoff.after_failure()
            for name in self.components:
                log.warning("A process ended. Restarting it", component=name, status=status, delay=round(delay, 2))
            self.start_at = time.monotonic() + delay
            self.restarts += 1
        elif self.heartbeats:
            self.heartbeats.receive()
        return True

    def ask_to_stop(self) -> None:
        self.stopping = True
        if self.process:
            self.process.terminate()

    def wait_until_stopped(self, deadline: float) -> None:
        while self.process:
            try:
                self.process.wait(max(0.1, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                if time.monotonic() <= deadline + CLOSE_SECONDS - STOP_SECONDS and self._is_closing():
                    continue
                for name in self.components:
                    log.warning("A process did not stop in time. Killing it; nothing is lost", component=name)
                self.process.kill()
            self._reap()

    def _is_closing(self) -> bool:
        assert self.heartbeats
        self.heartbeats.receive()
        heartbeat = self.heartbeats.newest()
        if heartbeat is None or time.monotonic() - heartbeat.at > QUIET_SECONDS:
            return False
        return any(beat.phase == "closing" for beat in heartbeat.beats)

    def _start(self) -> None:
        ours, theirs = os.pipe()
        self.start_at, self.heartbeats = time.monotonic(), HeartbeatReceiver(ours)
        try:
            # In a process group of its own, so that Ctrl-C reaches it only through the supervisor.
            self.process = subprocess.Popen(self._command, stdin=subprocess.PIPE, process_group=0, pass_fds=[theirs])
        finally:
            os.close(theirs)
        for name in self.components:
            log.info("Started", component=name, pid=self.process.pid)
        assert self.process.stdin
        with suppress(BrokenPipeError):  # it died already, which `keep_running` finds
            self.process.stdin.write(msgspec.json.encode(ChildArguments(self._work, self.loops, theirs)) + b"\n")
            self.process.stdin.flush()

    def _reap(self) -> int:
        assert self.process and self.process.stdin and self.heartbeats
        status = self.process.wait()
        self.heartbeats.pipe.close()
        with suppress(BrokenPipeError):
            self.process.stdin.close()
        self.process = self.heartbeats = None
        return status
