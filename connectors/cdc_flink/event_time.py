"""Event time: which windows hold a moment, and the watermark. Times are milliseconds since 1970."""

import math
from collections.abc import Collection, Mapping
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache
from zoneinfo import ZoneInfo

from msgspec import Struct

from cdc_flink.settings import Period, WindowSettings

Window = tuple[int, int]  # its start and its end
Partition = tuple[str, int]  # an input's name, and a number

HOUR_MS = 3_600_000
FIRST_MONDAY_MS = 4 * 24 * HOUR_MS
NEVER = -math.inf
_EPOCH, _MS = datetime(1970, 1, 1, tzinfo=UTC), timedelta(milliseconds=1)
_zone = cache(ZoneInfo)


class WindowCalendar(Struct, frozen=True):
    """Works out which tumbling or hopping windows hold a moment.

    Windows start at whole steps of the zone's wall clock, counted from 1970, and weeks from Monday, 1970-01-05. A wall
    time becomes a moment as by Postgres's AT TIME ZONE: one that the clocks skip or repeat is the later of its two
    readings. A step that divides an hour goes by the zone's offset at the event, as `date_trunc('hour', ...)` does. So
    an hour that is repeated is two windows, and all such windows are of one length.

    Its methods raise `OverflowError` or `ValueError` outside the years 1 to 9999.
    """

    step: int  # from one window's start to the next, in milliseconds or months
    hops: int = 1  # a window's length in steps
    in_months: bool = False
    origin_ms: int = 0
    zone: str | None = None

    @classmethod
    def of(cls, window: WindowSettings) -> "WindowCalendar | None":
        """Returns None for a sliding window or a session."""
        if not (step := window.every or window.tumbling):
            return None
        if isinstance(step, Period) and step.months:
            return cls(step.months, window.hops, in_months=True, zone=window.timezone)
        origin_ms = FIRST_MONDAY_MS if isinstance(step, Period) else 0
        return cls(window.length // _MS // window.hops, window.hops, False, origin_ms, window.timezone)

    @property
    def is_plain(self) -> bool:
        """Whether Flink's own TUMBLE and HOP give the same windows."""
        return not (self.in_months or self.origin_ms or self.zone)

    @property
    def by_wall_clock(self) -> bool:
        return self.zone is not None and (self.in_months or HOUR_MS % self.step != 0)

    def step_of(self, time_ms: int) -> int:
        """Returns a moment's step, which decides its windows: a number of months, a wall time or a moment."""
        wall_ms = time_ms
        if self.zone:
            offset = datetime.fromtimestamp(time_ms // 1000, _zone(self.zone)).utcoffset()
            wall_ms += int(offset.total_seconds()) * 1000 if offset else 0
        if self.in_months:
            day = _EPOCH + wall_ms * _MS
            return ((day.year - 1970) * 12 + day.month - 1) // self.step * self.step
        return (wall_ms if self.by_wall_clock else time_ms) - (wall_ms - self.origin_ms) % self.step

    def windows(self, time_ms: int) -> tuple[Window, ...]:
        """Returns the windows that hold a moment, the earliest first."""
        return _windows(self, self.step_of(time_ms))


@lru_cache(maxsize=512)
def _windows(calendar: WindowCalendar, step: int) -> tuple[Window, ...]:
    hops = calendar.hops
    bounds = [_moment(calendar, step + number * calendar.step) for number in range(1 - hops, hops + 1)]
    # Where a zone skipped a whole step, two windows would have one start.
    return tuple(dict(zip(bounds[:hops], bounds[hops:], strict=True)).items())


def _moment(calendar: WindowCalendar, step: int) -> int:
    wall = _EPOCH.replace(1970 + step // 12, step % 12 + 1) if calendar.in_months else _EPOCH + step * _MS
    zone = _zone(calendar.zone) if calendar.zone and calendar.by_wall_clock else UTC
    return max((wall.replace(tzinfo=zone, fold=fold).astimezone(UTC) - _EPOCH) // _MS for fold in (0, 1))


class Watermark:
    """A stream's one watermark: events from before it are no longer expected.

    Each partition proposes its newest event's time, less the disorder that is allowed. The lowest proposal of an
    active partition holds, or the highest of all if every partition is idle.
    """

    def __init__(self, value: float, proposals: Mapping[Partition, float]) -> None:
        self.value = value
        self._proposals = dict(proposals)
        self._active: Collection[Partition] = list(proposals)
        self._lowest = min(proposals, key=self._proposals.__getitem__, default=None)
        self._frozen = True

    @property
    def highest(self) -> float:
        return max(self._proposals.values(), default=NEVER)

    @property
    def held_by(self) -> Partition | None:
        return self._lowest if self.value < self.highest else None

    def review(self, active: Collection[Partition], frozen: bool) -> None:
        """Any partition that has records still to be filtered must be among the active ones."""
        self._active, self._frozen = active, frozen
        self._advance()

    def propose(self, partition: Partition, time: float) -> None:
        if time > self._proposals[partition]:
            self._proposals[partition] = time
            if self._lowest in (partition, None):
                self._advance()

    def _advance(self) -> None:
        self._lowest = min(self._active, key=self._proposals.__getitem__, default=None)
        if not self._frozen:
            self.value = max(self.value, self._proposals[self._lowest] if self._lowest else self.highest)


def is_late(time_ms: int, watermark: float, hop_ms: int) -> bool:
    """In regular windows, whether the first that holds this time has closed."""
    return time_ms - time_ms % hop_ms + hop_ms <= watermark if hop_ms else time_ms < watermark
