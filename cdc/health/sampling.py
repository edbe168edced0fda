"""Samples a gauge in the background, and derives rates and delays from a series of samples."""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

import structlog

from cdc.errors import CdcError

# JOINED: Reads one gauge in a thread of its own, from the first time that it is asked. A silent server holds up no oth

log = structlog.get_logger()

Value = TypeVar("Value")


@dataclass(frozen=True)
class SamplingPace:
    """In seconds."""

    least_rest: float = 1  # between two samples, however many ask
    rest_factor: float = 4  # or this many times what the last one took, so that a large pipeline is not kept busy
    most_rest: float = 10  # so that a sample which is slower than a scrape's patience is ready for it
    fresh: float = 30  # from its beginning, for how long a sample is served


@dataclass(frozen=True)
class Sample(Generic[Value]):
    """Has a value or a problem."""

    began: float
    value: Value | None = None
    problem: str | None = None


class Sampler(Generic[Value]):
    def __init__(self, what: str, read: Callable[[], Value], pace: SamplingPace) -> None:
        self._what = what
        self._read = read
        self._pace = pace
        self._changed = threading.Condition()
        self._sample: Sample[Value] | None = None
        self._rested_at = 0.0
        self._wanted = False  # a new sample, which someone may be waiting for
        self._wanted_since = 0.0
        self._closed = False
        self._thread = threading.Thread(target=self._run, daemon=True)

    def ask(self) -> None:
        with self._changed:
            if time.monotonic() >= self._rested_at:
                self._want()
            if self._thread.ident is None:
                self._thread.start()

    def answer(self, patience: float) -> Sample[Value]:
        """After `ask`. A read that is already overdue is not waited for again."""
        with self._changed:
            self._changed.wait_for(lambda: not self._wanted, self._wanted_since + patience - time.monotonic())
            now = time.monotonic()
            if self._sample and (self._sample.problem or now - self._sample.began <= self._pace.fresh):
                return self._sample
            return Sample(now, problem=f"There is no recent answer about {self._what}.")

    def close(self) -> None:
        """Waits for a read that is under way."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if self._thread.is_alive():
            self._thread.join()

    def _want(self) -> None:
        if not self._wanted:
            self._wanted, self._wanted_since = True, time.monotonic()
            self._changed.notify_all()

    def _run(self) -> None:
        pace = self._pace
        while not self._closed:
            sample = self._take()
            with self._changed:
                now = time.monotonic()
                rest = min(max(pace.least_rest, pace.rest_factor * (now - sample.began)), pace.most_rest)
                self._sample, self._wanted, self._rested_at = sample, False, now + rest
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._wanted or self._closed, pace.most_rest)
                self._want()

    def _take(self) -> Sample[Value]:
        began = time.monotonic()
        try:
            return Sample(began, self._read())
        except CdcError as error:
            return Sample(began, problem=str(error))
        except Exception:  # or the figures would stop for good, while the pipeline runs on
            log.exception(f"Could not measure {self._what}")
            return Sample(began, problem=f"Measuring {self._what} failed unexpectedly. The log has the cause.")


# JOINED: Figures that only a series of samples can give.

RATE_SECONDS = 10  # a rate covers at least this long, once it can
GAP_SECONDS = 180


class Rate:
    """Of a count that only grows, until it is replaced by another."""

    def __init__(self) -> None:
        self._points: deque[tuple[float, int]] = deque()
        self._identity: Hashable = None

    def note(self, at: float, count: int, identity: Hashable = None) -> float | None:
        """Per second, or None until there are two samples."""
        points = self._points
        if points and (identity != self._identity or count < points[-1][1] or at - points[-1][0] > GAP_SECONDS):
            points.clear()
        if not points or at > points[-1][0]:
            points.append((at, count))
        self._identity = identity
        while len(points) > 2 and at - points[1][0] >= RATE_SECONDS:
            points.popleft()
        (first_at, first), (last_at, last) = points[0], points[-1]
        return (last - first) / (last_at - first_at) if len(points) > 1 else None


class StallTimer:
    """For how long something with work to do has been seen at the same place."""

    def __init__(self) -> None:
        self._waiting: tuple[Hashable, float] | None = None  # where, and since when

    def note(self, at: float, place: Hashable, has_work: bool) -> float:
        if not has_work:
            self._waiting = None
            return 0
        if self._waiting is None or self._waiting[0] != place:
            self._waiting = place, at
        return at - self._waiting[1]


class ReaderLag:
    """How late the last batch was, and for how long since then the source has been seen to hold more.

    The checkpoint's age alone would not do: it is as old as the last write to a quiet database.
    """

    def __init__(self) -> None:
        self._standstill = StallTimer()

    def note(self, at: float, behind_bytes: int, checkpoint_ms: int | None, delay_seconds: float) -> float:
        waited = self._standstill.note(at, checkpoint_ms, behind_bytes > 0)
        return delay_seconds + waited if behind_bytes > 0 else 0
