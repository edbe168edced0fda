"""When to try again: the one retry policy, and the pace of periodic work."""

import random
import re
import time
from collections.abc import Iterator
from contextlib import suppress

FIRST_SECONDS = 0.1
LONGEST_SECONDS = 5.0
HEALTHY_SECONDS = 10.0
LONGEST_PAUSE_SECONDS = 3600  # whatever Retry-After says


class Backoff:
    """Exponential back-off with jitter: it waits twice as long after each failure in a row, up to a limit."""

    def __init__(self, longest: float = LONGEST_SECONDS, first: float = FIRST_SECONDS) -> None:
        self._first = first
        self._longest = longest
        self._delay = 0.0
        self._retried_at = 0.0

    def after_failure(self) -> float:
        """Returns the seconds to wait. An attempt that lasted a while before it failed resets the back-off."""
        now = time.monotonic()
        if now - self._retried_at > HEALTHY_SECONDS:
            self._delay = 0.0
        self._delay = min(max(2 * self._delay, self._first), self._longest)
        delay = self._delay * random.uniform(0.8, 1.0)
        self._retried_at = now + delay
        return delay


def attempts(seconds: float, longest: float = FIRST_SECONDS) -> Iterator[None]:
    """Yields at once, and again after each back-off, until an attempt ends after this many seconds."""
    backoff, deadline = Backoff(longest), time.monotonic() + seconds
    yield
    while time.monotonic() < deadline:
        time.sleep(backoff.after_failure())
        yield


def pause_seconds(retry_after: str, now: float) -> float:
    """Retry-After is a number of seconds or a date. Any other value asks for nothing."""
    from email.utils import parsedate_to_datetime  # here, since every command imports this module

    seconds = 0.0
    with suppress(ValueError, OverflowError):
        is_number = re.fullmatch(r"\d+(\.\d+)?", retry_after.strip())
        seconds = float(retry_after) if is_number else parsedate_to_datetime(retry_after).timestamp() - now
    return min(max(seconds, 0), LONGEST_PAUSE_SECONDS)


class Interval:
    """Paces periodic work inside a loop."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._last = float("-inf")

    def due(self) -> bool:
        """Returns True at first, and then once each time the interval has passed."""
        if time.monotonic() - self._last < self.seconds:
            return False
        self.restart()
        return True

    def restart(self) -> None:
        self._last = time.monotonic()

    def expire(self) -> None:
        self._last = float("-inf")
