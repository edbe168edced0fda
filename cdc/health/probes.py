"""Judges from heartbeats whether a `cdc run` is alive, and whether it is ready."""

from typing import Literal

from msgspec import Struct

from cdc.retry import LONGEST_SECONDS
from cdc.runtime.heartbeats import LoopBeat, LoopState, ProcessHeartbeat

ProbeState = LoopState | Literal["stalled", "restarting", "stopping"]

STALL_SECONDS = 120  # a step can meet several time-outs of 30 s, and is then slow but not stuck
QUIET_SECONDS = 15
SLOW_PHASE_FACTOR = 5  # opening a source may install its software, and closing it may save its state


class LoopHealth(Struct, frozen=True):
    name: str  # of a connector, or a view's label
    state: ProbeState
    silent_seconds: float
    retries: int = 0
    problem: str | None = None


class ProcessHealth(Struct, frozen=True):
    name: str
    restarts: int
    loops: list[LoopHealth]


class InstanceHealth(Struct, frozen=True):
    processes: list[ProcessHealth]

    @property
    def loops(self) -> list[LoopHealth]:
        return [loop for process in self.processes for loop in process.loops]

    @property
    def stalled(self) -> list[LoopHealth]:
        return [loop for loop in self.loops if loop.state == "stalled"]

    @property
    def unready(self) -> list[LoopHealth]:
        return [loop for loop in self.loops if loop.state not in ("working", "standby")]


def health_of_loops(
    loops: list[str], heartbeat: ProcessHeartbeat | None, started_at: float, now: float, stall_seconds: float
) -> list[LoopHealth]:
    """Of the loops of a process that has not ended."""
    if heartbeat is None:
        silent = now - started_at
        state: ProbeState = "stalled" if silent > max(stall_seconds, QUIET_SECONDS) else "starting"
        return [LoopHealth(name, state, silent) for name in loops]
    if (silent := now - heartbeat.at) > min(stall_seconds, QUIET_SECONDS):
        problem = f"Its process has given no sign of life for {silent:.0f} s."
        return [LoopHealth(each.loop, "stalled", now - each.at, each.retries, problem) for each in heartbeat.beats]
    return [_judge_loop(beat, max(0, heartbeat.at - beat.at), stall_seconds) for beat in heartbeat.beats]


def _judge_loop(beat: LoopBeat, silent: float, stall_seconds: float) -> LoopHealth:
    state: ProbeState = beat.state
    problem, overdue = beat.problem, f"Its present step has lasted {silent:.0f} s."
    paused = LONGEST_SECONDS if beat.problem else 0  # before it tries again
    if silent - paused > stall_seconds * (1 if beat.phase == "turning" else SLOW_PHASE_FACTOR):
        state, problem = "stalled", overdue
    elif silent > QUIET_SECONDS and state in ("working", "standby"):
        state, problem = "waiting", overdue
    return LoopHealth(beat.loop, state, silent, beat.retries, problem)
