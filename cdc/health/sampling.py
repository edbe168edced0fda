"""Samples a gauge in the background, and derives rates and delays from a series of samples."""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from copy import copy
from dataclasses import dataclass
from typing import Generic, TypeVar

import structlog

from cdc.errors import CdcError, TransientError
from cdc.runtime.heartbeats import QUIET_SECONDS
from cdc.silence import longest_silence

log = structlog.get_logger()

LEAST_REST_SECONDS = 1  # between two samples, however many ask
REST_FACTOR = 200  # or this many times the processor time that a sample takes, so that measuring stays nearly free
MOST_REST_SECONDS = 10
UNASKED_SECONDS = 20  # then it samples by itself, so that one which takes longer than a scrape may wait is ready for it
ELECTION_SECONDS = 3
FRESH_SECONDS = 40  # a sample is served for this long after it began
RATE_SECONDS = 10  # a rate covers at least this long, once it can
GAP_SECONDS = 180  # samples that are further apart belong to different series

Value = TypeVar("Value")


@dataclass(frozen=True)
class Sample(Generic[Value]):
    """One reading of a gauge, which has either a value or a problem. A problem with no error means "not known"."""

    began: float
    value: Value | None = None
    problem: str | None = None
    error: CdcError | None = None
    is_silence: bool = False  # the read is still waiting for its server


class Sampler(Generic[Value]):
    """Reads one gauge in its own thread from the first request on, so that a silent server delays no other gauge."""

    def __init__(self, what: str, read: Callable[[], Value]) -> None:
        self._what = what
        self._read = read
        self._changed = threading.Condition()
        self._sample: Sample[Value] | None = None
        self._rested_at = 0.0
        self._wanted_since: float | None = None  # set while a new sample is awaited
        self._closed = False
        self._thread = threading.Thread(target=self._run, daemon=True)

    def ask(self, once: bool = False, most_age: float = 0) -> None:
        """A sample that is no older than `most_age` will do."""
        with self._changed:
            self._closed |= once
            if time.monotonic() >= max(self._rested_at, self._sample.began + most_age if self._sample else 0):
                self._want()
            if self._thread.ident is None:
                self._thread.start()

    def answer(self, timeout: float) -> Sample[Value]:
        """Call `ask` first. The time-out runs from the request, so an overdue read is not waited for again."""
        with self._changed:
            if self._wanted_since:
                self._changed.wait_for(lambda: not self._wanted_since, self._wanted_since + timeout - time.monotonic())
            if silence := self._silence():
                return silence
            now = time.monotonic()
            if self._sample and (self._sample.problem or now - self._sample.began <= FRESH_SECONDS):
                return self._sample
            return Sample(now, problem=f"There is no recent answer about {self._what}.")

    def final_answer(self) -> Sample[Value]:
        """Call `ask` with `once` first. It waits however long the read takes, unless a server falls silent."""
        with self._changed:
            while not (sample := self._sample or self._silence()):
                self._changed.wait(1)
            return sample

    def take(self) -> Sample[Value]:
        began = time.monotonic()
        try:
            return Sample(began, self._read_past_election())
        except CdcError as error:
            # A copy, which has no traceback to keep the read's clients alive.
            return Sample(began, problem=str(error), error=copy(error))
        except Exception:  # or the figures would stop for good, while the pipeline runs on
            log.exception(f"Could not measure {self._what}")
            return Sample(began, problem=f"Measuring {self._what} failed unexpectedly. The log has the cause.")

    def close(self) -> None:
        """Waits for a read in progress, unless that is waiting for a server."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        while self._thread.is_alive() and not ((wait := longest_silence(self._thread.ident)) and wait.seconds > 1):
            self._thread.join(0.2)

    def _read_past_election(self) -> Value:
        """A partition has no leader for a moment when its topic is made, or its broker stops."""
        deadline = time.monotonic() + ELECTION_SECONDS
        while True:
            try:
                return self._read()
            except TransientError as error:
                if time.monotonic() > deadline or not error.problem.startswith("Kafka"):
                    raise
            time.sleep(ELECTION_SECONDS / 10)

    def _silence(self) -> Sample[Value] | None:
        silence = longest_silence(self._thread.ident) if self._wanted_since else None
        if silence is None or silence.seconds < QUIET_SECONDS:
            return None
        return Sample(time.monotonic(), problem=str(silence), error=TransientError(str(silence)), is_silence=True)

    def _want(self) -> None:
        self._wanted_since = self._wanted_since or time.monotonic()
        self._changed.notify_all()

    def _run(self) -> None:
        costs = deque([0.0], maxlen=2)  # the lesser counts, since a first sample also imports and connects
        while True:
            spent = time.thread_time()
            sample = self.take()
            costs.append(time.thread_time() - spent)
            with self._changed:
                rest = min(max(LEAST_REST_SECONDS, REST_FACTOR * min(costs)), MOST_REST_SECONDS)
                self._sample, self._wanted_since, self._rested_at = sample, None, time.monotonic() + rest
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._wanted_since or self._closed, UNASKED_SECONDS)
                if self._closed:
                    return
                self._want()


class Rate:
    """The rate of a counter, which starts over when the counter is reset or replaced."""

    def __init__(self) -> None:
        self._points: deque[tuple[float, int]] = deque()
        self._identity: Hashable = None

    def add(self, at: float, count: int, identity: Hashable = None) -> float | None:
        """Returns the rate per second, or None until there are two samples."""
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
    """Times how long something with work to do has stayed at one position."""

    def __init__(self) -> None:
        self._waiting: tuple[Hashable, float] | None = None  # where, and since when

    def add(self, at: float, position: Hashable, has_work: bool) -> float:
        if not has_work:
            self._waiting = None
            return 0
        if self._waiting is None or self._waiting[0] != position:
            self._waiting = position, at
        return at - self._waiting[1]


class BacklogTimer:
    """Times how long a reader has had yet to reach some place at which its source was seen to end.

    No other figure shows the delay of one that is working through WAL which holds nothing for it.
    """

    def __init__(self) -> None:
        self._ends: deque[tuple[float, int]] = deque()

    def add(self, at: float, confirmed: int, behind: int) -> float:
        ends = self._ends
        if ends and confirmed + behind < ends[-1][1]:
            ends.clear()  # it is another database, or one that was restored
        while ends and ends[0][1] <= confirmed:
            ends.popleft()
        if behind > 0 and (not ends or at - ends[-1][0] > (at - ends[0][0]) / 100):  # so that a long wait keeps few
            ends.append((at, confirmed + behind))
        return at - ends[0][0] if ends else 0


def reader_lag(timer: StallTimer, at: float, behind_bytes: int, checkpoint_ms: int | None, delay: float) -> float:
    """Adds the last batch's `delay` to the time for which the source has since been seen to hold more.

    The checkpoint's age alone would not do: it is as old as the last write to a quiet database.
    """
    stalled = timer.add(at, checkpoint_ms, behind_bytes > 0)
    return delay + stalled if behind_bytes > 0 else 0
