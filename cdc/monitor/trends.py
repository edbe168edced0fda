"""Figures that only a series of samples can give."""

from collections import deque
from collections.abc import Hashable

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


class Standstill:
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
        self._standstill = Standstill()

    def note(self, at: float, behind_bytes: int, checkpoint_ms: int | None, delay_seconds: float) -> float:
        waited = self._standstill.note(at, checkpoint_ms, behind_bytes > 0)
        return delay_seconds + waited if behind_bytes > 0 else 0
