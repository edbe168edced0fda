"""Decides from its children's heartbeats whether a `cdc run` is alive (/healthz) and ready (/readyz)."""

import time
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from cdc.retry import LONGEST_SECONDS
from cdc.runtime.heartbeats import QUIET_SECONDS, LoopHeartbeat, LoopState, ProcessHeartbeat
from cdc.runtime.supervisor import ChildProcess

ProbeState = LoopState | Literal["stalled", "restarting", "stopping"]

STALL_SECONDS = 120  # a step can meet several time-outs of 30 s, and is then slow but not stuck
SLOW_PHASE_FACTOR = 5  # opening a source may install its software, and closing it may save its state


class LoopHealth(Struct, frozen=True):
    """The state of one reader's or view's loop, as the supervisor sees it."""

    name: str  # of a connector, or a view's label
    state: ProbeState
    silent_seconds: float
    retries: int = 0
    problem: str | None = None


class ProcessHealth(Struct, frozen=True):
    """The loops of one connector, stream or sink, and how often its process was restarted."""

    name: str
    restarts: int
    loops: list[LoopHealth]


class InstanceHealth(Struct, frozen=True):
    """The state of every loop of one `cdc run`."""

    processes: list[ProcessHealth]

    @property
    def stalled(self) -> list[LoopHealth]:
        return [loop for loop in self.unready if loop.state == "stalled"]

    @property
    def unready(self) -> list[LoopHealth]:
        return [loop for each in self.processes for loop in each.loops if loop.state not in ("working", "standby")]


def instance_health(children: Iterable[ChildProcess], stall_seconds: float, problem: str | None) -> InstanceHealth:
    """While the instance as a whole has a `problem`, a standby loop cannot take over, and so counts as stopped."""
    processes = []
    for child in children:
        if (receiver := child.heartbeats) and not child.stopping:
            loops = health_of_loops(child.loops, receiver.newest(), child.start_at, time.monotonic(), stall_seconds)
        else:
            state: ProbeState = "stopping" if child.stopping else "restarting" if child.restarts else "starting"
            loops = [LoopHealth(name, state, 0) for name in child.loops]
        if problem:
            loops = [replace(x, state="stopped", problem=problem) if x.state == "standby" else x for x in loops]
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
        return [LoopHealth(name, state, silent) for name in loops]
    if (silent := now - heartbeat.at) > min(stall_seconds, QUIET_SECONDS):
        problem = f"The process has sent no heartbeat for {silent:.0f} s."
        return [LoopHealth(each.loop, "stalled", now - each.at, each.retries, problem) for each in heartbeat.beats]
    return [_health_of_loop(beat, max(0, heartbeat.at - beat.at), stall_seconds) for beat in heartbeat.beats]


def _health_of_loop(beat: LoopHeartbeat, silent: float, stall_seconds: float) -> LoopHealth:
    sink, is_view, _ = beat.loop.partition(".")  # only a view's label has a dot
    server = f"the sink {sink}" if is_view else f"the source of {beat.loop}"
    overdue = f"There has been no progress for {silent:.0f} s. Kafka or {server} may not be answering."
    backing_off = LONGEST_SECONDS if beat.problem else 0
    if silent - backing_off > stall_seconds * (1 if beat.phase == "running" else SLOW_PHASE_FACTOR):
        return LoopHealth(beat.loop, "stalled", silent, beat.retries, overdue)
    if silent > QUIET_SECONDS and beat.state in ("working", "standby"):
        return LoopHealth(beat.loop, "waiting", silent, beat.retries, overdue)
    return LoopHealth(beat.loop, beat.state, silent, beat.retries, beat.problem)
