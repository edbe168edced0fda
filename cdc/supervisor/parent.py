"""Starts the children, restarts those that crash, and stops them all."""

import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

import msgspec
import structlog

from cdc.backoff import Backoff
from cdc.supervisor.child import EXIT_FATAL, Orders

log = structlog.get_logger()

STOP_SECONDS = 25
LONGEST_RESTART_SECONDS = 10


class Child:
    def __init__(self, name: str, orders: Orders) -> None:
        self.name = name
        self._orders = orders
        self._backoff = Backoff(LONGEST_RESTART_SECONDS)
        self._start_at = 0.0
        self._process: subprocess.Popen[bytes] | None = None

    def keep_running(self) -> bool:
        """False once it has ended with an error that a restart cannot cure."""
        if self._process is None:
            if time.monotonic() >= self._start_at:
                self._start()
        elif self._process.poll() is not None:
            status = self._reap()
            if status == EXIT_FATAL:
                return False
            delay = self._backoff.after_failure()
            log.warning("A process ended. Restarting it", component=self.name, status=status, delay=round(delay, 2))
            self._start_at = time.monotonic() + delay
        return True

    def ask_to_stop(self) -> None:
        if self._process:
            self._process.terminate()

    def wait_until_stopped(self, deadline: float) -> None:
        if self._process:
            try:
                self._process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                log.warning("A process did not stop in time. Killing it; nothing is lost", component=self.name)
                self._process.kill()
            self._reap()

    def _start(self) -> None:
        # In a process group of its own, so that Ctrl-C reaches it only through us.
        command = [sys.executable, "-P", "-m", "cdc.supervisor.child", self.name]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)
        log.info("Started", component=self.name, pid=self._process.pid)
        assert self._process.stdin
        with suppress(BrokenPipeError):  # it died already, which the next look finds
            self._process.stdin.write(msgspec.json.encode(self._orders) + b"\n")
            self._process.stdin.flush()

    def _reap(self) -> int:
        assert self._process
        process, self._process = self._process, None
        status = process.wait()
        with suppress(BrokenPipeError):
            assert process.stdin
            process.stdin.close()
        return status


def supervise(names: Iterable[str], orders: Orders, stop: threading.Event) -> bool:
    """Runs until told to stop, or until a child meets a fatal error. True if it was told to."""
    children = [Child(name, orders) for name in names]
    try:
        while all(child.keep_running() for child in children):
            if stop.wait(0.1):
                return True
        return False
    finally:
        log.info("Stopping")
        for child in children:
            child.ask_to_stop()
        deadline = time.monotonic() + STOP_SECONDS
        for child in children:
            child.wait_until_stopped(deadline)
