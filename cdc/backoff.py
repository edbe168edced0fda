"""The one retry policy: wait twice as long after each failure in a row, up to a limit."""

import random
import time

FIRST_SECONDS = 0.1
LONGEST_SECONDS = 5.0
HEALTHY_SECONDS = 10.0


class Backoff:
    def __init__(self, longest: float = LONGEST_SECONDS) -> None:
        self._longest = longest
        self._delay = 0.0
        self._retried_at = 0.0

    def after_failure(self) -> float:
        """Seconds to wait. An attempt that lasted a while before it failed starts the series anew."""
        now = time.monotonic()
        if now - self._retried_at > HEALTHY_SECONDS:
            self._delay = 0.0
        self._delay = min(max(2 * self._delay, FIRST_SECONDS), self._longest)
        delay = self._delay * random.uniform(0.8, 1.0)
        self._retried_at = now + delay
        return delay
