"""Starts the children, restarts those that crash, and stops them all."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress

import msgspec
import structlog

from cdc.health.probes import QUIET_SECONDS, InstanceHealth, LoopHealth, ProbeState, ProcessHealth, health_of_loops
from cdc.operations.child import EXIT_FATAL, ChildArguments, Loops
from cdc.retry import Backoff
from cdc.runtime.heartbeats import HeartbeatReceiver

log = structlog.get_logger()

STOP_SECONDS = 25
CLOSE_SECONDS = 180  # for a reader that has got as far as closing its source, which may be saving its state
LONGEST_RESTART_SECONDS = 10


class ChildProcess:
    def __init__(self, name: str, orders: ChildArguments, components: Loops) -> None:
        self.name = name
        self._components = components
        self._loops = [loop for loops in components.values() for loop in loops]
        self._orders = msgspec.structs.replace(orders, loops=self._loops)
        self._backoff = Backoff(LONGEST_RESTART_SECONDS)
        self._start_at = 0.0
        self._restarts = 0
        self._stopping = False
        self._process: subprocess.Popen[bytes] | None = None
        self._heartbeats: HeartbeatReceiver | None = None

    @property
    def runs(self) -> bool:
        return self._process is not None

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
            for name in self._components:
                log.warning("A process ended. Restarting it", component=name, status=status, delay=round(delay, 2))
            self._start_at = time.monotonic() + delay
            self._restarts += 1
        elif self._heartbeats:
            self._heartbeats.receive()
        return True

    def health(self, stall_seconds: float) -> list[ProcessHealth]:
        """Of each of its components. Any thread may ask."""
        if (heartbeats := self._heartbeats) and not self._stopping:
            loops = health_of_loops(self._loops, heartbeats.newest(), self._start_at, time.monotonic(), stall_seconds)
        else:
            state: ProbeState = "stopping" if self._stopping else "restarting" if self._restarts else "starting"
            loops = [LoopHealth(name, state, 0) for name in self._loops]
        return [
            ProcessHealth(name, self._restarts, [each for each in loops if each.name in own])
            for name, own in self._components.items()
        ]

    def ask_to_stop(self) -> None:
        self._stopping = True
        if self._process:
            self._process.terminate()

    def wait_until_stopped(self, deadline: float) -> None:
        if self._process:
            closing_deadline = deadline + CLOSE_SECONDS - STOP_SECONDS
            while not self._ends_by(max(deadline, time.monotonic() + 0.1)):
                if time.monotonic() > closing_deadline or not self._is_closing():
                    for name in self._components:
                        log.warning("A process did not stop in time. Killing it; nothing is lost", component=name)
                    self._process.kill()
                    break
            self._reap()

    def _ends_by(self, deadline: float) -> bool:
        assert self._process
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, deadline - time.monotonic()))
        return self._process.returncode is not None

    def _is_closing(self) -> bool:
        assert self._heartbeats
        self._heartbeats.receive()
        heartbeat = self._heartbeats.newest()
        if heartbeat is None or time.monotonic() - heartbeat.at > QUIET_SECONDS:
            return False
        return any(beat.phase == "closing" for beat in heartbeat.beats)

    def _start(self) -> None:
        ours, theirs = os.pipe()
        self._start_at = time.monotonic()
        self._heartbeats = HeartbeatReceiver(ours)
        # In a process group of its own, so that Ctrl-C reaches it only through us.
        command = [sys.executable, "-P", "-m", "cdc.operations.child", self.name]
        try:
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0, pass_fds=[theirs])
        finally:
            os.close(theirs)
        for name in self._components:
            log.info("Started", component=name, pid=self._process.pid)  # `cdc.api` waits for this word
        assert self._process.stdin
        orders = msgspec.structs.replace(self._orders, heartbeat_descriptor=theirs)
        with suppress(BrokenPipeError):  # it died already, which the next look finds
            self._process.stdin.write(msgspec.json.encode(orders) + b"\n")
            self._process.stdin.flush()

    def _reap(self) -> int:
        assert self._process and self._heartbeats
        process, self._process = self._process, None
        self._heartbeats.close()
        self._heartbeats = None
        status = process.wait()
        with suppress(BrokenPipeError):
            assert process.stdin
            process.stdin.close()
        return status


class Supervisor:
    def __init__(self, processes: Mapping[str, Loops], orders: ChildArguments, stall_seconds: float) -> None:
        self._children = [ChildProcess(name, orders, components) for name, components in processes.items()]
        self._stall_seconds = stall_seconds

    def health(self, problem: str | None = None) -> InstanceHealth:
        """With a `problem` of the instance as a whole, a loop that stands by is not ready to take over."""
        processes = [each for child in self._children for each in child.health(self._stall_seconds)]
        for loops in (process.loops for process in processes if problem):
            stopped = {"state": "stopped", "problem": problem}
            loops[:] = [msgspec.structs.replace(each, **stopped) if each.state == "standby" else each for each in loops]
        return InstanceHealth(processes)

    def run(self, stop: threading.Event) -> bool:
        """Runs until told to stop, or until a child meets a fatal error. True if it was told to."""
        try:
            while all(child.keep_running() for child in self._children):
                if stop.wait(0.25 if all(child.runs for child in self._children) else 0.05):
                    return True
            return False
        finally:
            log.info("Stopping")
            for child in self._children:
                child.ask_to_stop()
            deadline = time.monotonic() + STOP_SECONDS
            for child in self._children:
                child.wait_until_stopped(deadline)
