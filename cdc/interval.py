"""Paces periodic work inside a loop."""

import time


class Interval:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._last = float("-inf")

    def due(self) -> bool:
        """True at first, and then once each time the interval has passed."""
        if time.monotonic() - self._last < self.seconds:
            return False
        self.restart()
        return True

    def restart(self) -> None:
        self._last = time.monotonic()

    def expire(self) -> None:
        self._last = float("-inf")
