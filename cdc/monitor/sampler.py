"""Reads one gauge in a thread of its own, from the first time that it is asked. A silent server holds up no other."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import structlog

from cdc.errors import CdcError

log = structlog.get_logger()

Value = TypeVar("Value")


@dataclass(frozen=True)
class Pace:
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
    def __init__(self, what: str, read: Callable[[], Value], pace: Pace) -> None:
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
