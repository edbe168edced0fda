"""Watches a contestant's progress from outside, and turns what it saw into a rate."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import psutil

from benchmarks.bench.outcomes import ContestantFailed, Outcome
from benchmarks.limits import peak_mb

Position = TypeVar("Position")

LOOK_SECONDS = 0.025
OBSERVER_SHARE = 0.05  # of a core, at most: where a look is costly, there are fewer
STILL_SECONDS = 2
STALL_SECONDS = 180
FEWEST_STEPS = 3


@dataclass(frozen=True)
class Sample(Generic[Position]):
    at: float
    position: Position
    cpu_seconds: float | None
    peak_mb: float | None


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def family_of(process: psutil.Process) -> list[psutil.Process]:
    """With its children, such as the streams' JVM."""
    return [process, *process.children(recursive=True)]


def watch(
    look: Callable[[], Position],
    may_be_done: Callable[[Position], bool],
    process: psutil.Process | None = None,
    still_seconds: float = STILL_SECONDS,
) -> list[Sample[Position]]:
    """The first position and each new one, until it may be done and has stood still."""
    samples: list[Sample[Position]] = []
    family: list[psutil.Process] = []
    while True:
        spent = time.thread_time()
        position, now = look(), time.monotonic()
        if process and (not process.is_running() or process.status() == psutil.STATUS_ZOMBIE):
            raise ContestantFailed("Its process ended.")
        if not samples or position != samples[-1].position:
            if process and len(samples) < 2:  # by the first progress, its children have started
                family = family_of(process)
            used = (sum(map(each, family)) if family else None for each in (cpu_seconds, peak_mb))
            samples.append(Sample(now, position, *used))
        elif now - samples[-1].at > still_seconds and may_be_done(position):
            return samples
        elif now - samples[-1].at > STALL_SECONDS:
            raise ContestantFailed(f"It delivered nothing for {STALL_SECONDS} s.")
        time.sleep(max(LOOK_SECONDS, (time.thread_time() - spent) / OBSERVER_SHARE))


def timed(samples: Sequence[Sample[Position]], rows_at: Callable[[Position], float], warm_up: int) -> Outcome:
    """From the moment that the warm-up had arrived. Only `rate` is of all that time; the rest, of its second half."""
    steps: dict[float, Sample[Position]] = {}
    for sample in samples:
        steps.setdefault(rows_at(sample.position), sample)
    counts = [count for count in steps if count >= warm_up]
    if too_short := len(counts) < FEWEST_STEPS:
        counts = list(steps)
    if len(counts) < 2:
        return Outcome(too_short=True)
    first, last = steps[counts[0]], steps[counts[-1]]
    rows, seconds = counts[-1] - counts[0], last.at - first.at
    middle = min(counts[:-1], key=lambda count: abs(count - counts[0] - rows / 2))
    half, late_rows = steps[middle], counts[-1] - middle
    figures = {
        "rows": rows,
        "seconds": seconds,
        "rate": rows / seconds,
        "late_rate": late_rows / (last.at - half.at),  # far above `rate` if it was not yet warm
        "row_us": (last.at - half.at) / late_rows * 1e6,
    }
    if half.cpu_seconds is not None and last.cpu_seconds is not None and last.peak_mb is not None:
        figures |= {"cpu_us": (last.cpu_seconds - half.cpu_seconds) / late_rows * 1e6, "peak_mb": last.peak_mb}
    return Outcome(figures, too_short=too_short)
