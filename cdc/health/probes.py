"""Judges each loop of a `cdc run` by its heartbeats. That alone decides /healthz, and is one input of the model."""

import time
from collections.abc import Iterable
from functools import partial
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from cdc.kafka.checkpoint import now_ms
from cdc.kafka.failures import FailureKind, LoopFailure
from cdc.retry import LONGEST_SECONDS
from cdc.runtime.heartbeats import QUIET_SECONDS, LoopHeartbeat, LoopState, ProcessHeartbeat
from cdc.runtime.supervisor import ChildProcess
from cdc.silence import Silence

ProbeState = LoopState | Literal["stalled", "restarting", "stopping"]

STALL_SECONDS = 120  # a step can meet several time-outs of 30 s, and is then slow but not stuck
SLOW_PHASE_FACTOR = 5  # opening a source may install its software, and closing it may save its state

_FAILURE_KINDS: dict[ProbeState, FailureKind] = {
    "stopped": "stopped",
    "retrying": "retrying",
    "waiting": "hung",
    "stalled": "hung",
    "restarting": "crashed",
}


class LoopHealth(Struct, frozen=True):
    """The state of one reader's or view's loop, as the supervisor sees it."""

    name: str  # of a connector, or a view's label
    state: ProbeState
    silent_seconds: float
    retries: int = 0
    problem: str | None = None
    failed_ms: int = 0
    active: bool = True  # False for a reader that did not hold its source when it failed
    unanswered: bool = False  # its problem names a silent server

    @property
    def failure(self) -> LoopFailure | None:
        if (kind := _FAILURE_KINDS.get(self.state)) is None:
            return None
        problem = self.problem or f"The process that runs {self.name} has ended.\n  The log has the cause."
        kind = "unanswered" if self.unanswered else kind
        return LoopFailure(self.name, kind, problem, self.failed_ms or now_ms(), self.active)


class ProcessHealth(Struct, frozen=True):
    """The loops of one connector, stream or sink, and how often its process was restarted."""

    name: str
    restarts: int
    loops: list[LoopHealth]


class InstanceHealth(Struct, frozen=True):
    """The state of every loop of one `cdc run`."""

    processes: list[ProcessHealth]

    @property
    def loops(self) -> list[LoopHealth]:
        return [loop for each in self.processes for loop in each.loops]

    @property
    def stalled(self) -> list[LoopHealth]:
        return [loop for loop in self.unready if loop.state == "stalled"]

    @property
    def unready(self) -> list[LoopHealth]:
        return [loop for loop in self.loops if loop.state not in ("working", "standby")]


def instance_health(children: Iterable[ChildProcess], stall_seconds: float, problem: str | None) -> InstanceHealth:
    """While the instance as a whole has a `problem`, a standby loop cannot take over, and so counts as stopped."""
    processes = []
    for child in children:
        if (receiver := child.heartbeats) and not child.stopping:
            loops = health_of_loops(child.loops, receiver.newest(), child.start_at, time.monotonic(), stall_seconds)
        else:
            state: ProbeState = "stopping" if child.stopping else "restarting" if child.restarts else "starting"
            loops = [LoopHealth(name, state, 0, active=False) for name in child.loops]
        if problem:
            stopped = partial(replace, state="stopped", problem=problem, active=False)
            loops = [stopped(loop) if loop.state == "standby" else loop for loop in loops]
        for name, own in child.components.items():
            processes.append(ProcessHealth(name, child.restarts, [loop for loop in loops if loop.name in own]))
    return InstanceHealth(processes)


def health_of_loops(
    loops: list[str], heartbeat: ProcessHeartbeat | None, started_at: float, now: float, stall_seconds: float
) -> list[LoopHealth]:
    """Judges the loops of a running process by its newest heartbeat."""
    if heartbeat is None:
        silent = now - started_at
        state: ProbeState = "stalled" if silent > max(stall_seconds, QUIET_SECONDS) else "starting"
        problem = f"The process has sent no heartbeat for {silent:.0f} s." if state == "stalled" else None
        return [LoopHealth(name, state, silent, problem=problem, active=False) for name in loops]
    if (silent := now - heartbeat.at) > min(stall_seconds, QUIET_SECONDS):
        problem = f"The process has sent no heartbeat for {silent:.0f} s."
        return [
            LoopHealth(each.loop, "stalled", now - each.at, each.retries, problem, active=each.state == "working")
            for each in heartbeat.beats
        ]
    silence = heartbeat.silence
    return [_health_of_loop(beat, max(0, heartbeat.at - beat.at), silence, stall_seconds) for beat in heartbeat.beats]


def _health_of_loop(beat: LoopHeartbeat, silent: float, silence: Silence | None, stall_seconds: float) -> LoopHealth:
    backing_off = LONGEST_SECONDS if beat.problem else 0
    is_stalled = silent - backing_off > stall_seconds * (1 if beat.phase == "running" else SLOW_PHASE_FACTOR)
    if not (is_stalled or (silent > QUIET_SECONDS and beat.state in ("working", "standby"))):
        active = beat.failed_in != "opening"
        return LoopHealth(beat.loop, beat.state, silent, beat.retries, beat.problem, beat.failed_ms, active)
    sink, is_view, _ = beat.loop.partition(".")  # only a view's label has a dot
    suspects = f"Its transform, Kafka or the sink {sink}" if is_view else "Kafka or its source"
    problem = f"{beat.loop} has made no progress for {silent:.0f} s. {suspects} may hang."
    if unanswered := silence is not None and silence.seconds > min(silent / 2, QUIET_SECONDS):
        problem = str(silence)
    state: ProbeState = "stalled" if is_stalled else "waiting"
    active = beat.state == "working" or beat.phase != "opening"
    return LoopHealth(beat.loop, state, silent, beat.retries, problem, active=active, unanswered=unanswered)
