"""A stream's one watermark: events from before it are no longer expected."""

import math
from collections.abc import Collection, Mapping

from cdc_flink.build import InputPosition

Partition = tuple[str, int]  # an input's name, and a number

NEVER = -math.inf
AHEAD_MS = 60_000  # an event dated later than this after its commit says nothing of what time it is


class Watermark:
    """Each partition has a mark: its newest event's time, less the disorder that is allowed.

    The watermark follows the lowest mark of the partitions that are awake, or the highest of all if none is.
    """

    def __init__(self, value: float, marks: Mapping[Partition, float]) -> None:
        self.value = value
        self._marks = dict(marks)
        self._awake: Collection[Partition] = list(marks)
        self._lowest = min(marks, key=self._marks.__getitem__, default=None)
        self._frozen = True

    @property
    def highest(self) -> float:
        return max(self._marks.values(), default=NEVER)

    @property
    def held_by(self) -> Partition | None:
        return self._lowest if self.value < self.highest else None

    def review(self, awake: Collection[Partition], frozen: bool) -> None:
        """Any partition that has records still to be judged must be among those that are awake."""
        self._awake, self._frozen = awake, frozen
        self._advance()

    def mark(self, partition: Partition, time: float) -> None:
        if time > self._marks[partition]:
            self._marks[partition] = time
            if self._lowest in (partition, None):
                self._advance()

    def _advance(self) -> None:
        self._lowest = min(self._awake, key=self._marks.__getitem__, default=None)
        if not self._frozen:
            self.value = max(self.value, self._marks[self._lowest] if self._lowest else self.highest)


def trusted_time(place: InputPosition, time_ms: int, commit_ms: int) -> int | None:
    """What time it is by an event, which is never later than its commit.

    One from the future tells nothing. But a table may have only those, as with local times in a `timestamp`. Once the
    first of them has come true, their commits tell the time.
    """
    if time_ms <= commit_ms + AHEAD_MS:
        place.ahead_ms = None
        return time_ms if time_ms < commit_ms else commit_ms
    place.ahead_ms = min(time_ms, place.ahead_ms or time_ms)
    return commit_ms if place.ahead_ms <= commit_ms else None


def is_late(time_ms: int, watermark: float, hop_ms: int) -> bool:
    """In regular windows, whether the first that holds this time has closed."""
    return time_ms - time_ms % hop_ms + hop_ms <= watermark if hop_ms else time_ms < watermark
