"""Tells when a view withholds keys because the column that they are made from is not in fact unique."""

import time
from collections.abc import Sequence

from cdc import FatalError, TransientError
from cdc.retry import Interval
from cdc_redis.bookkeeping import ANY_GENERATION, Bookkeeping

LASTING_SECONDS = 10  # a shorter contest is likely two rows that swap keys, of whose changes one has arrived
_ALL_SLOTS_SECONDS = 60


class ContestMonitor:
    """Watches one view's contested keys, which scripts/owners.lua explains. It changes nothing."""

    def __init__(self, bookkeeping: Bookkeeping) -> None:
        self._bookkeeping = bookkeeping
        self._generation = ""
        self._template: str | None = None  # None unless several rows can make one key
        self._slots: Sequence[int] = ()
        self._all_slots = Interval(_ALL_SLOTS_SECONDS)
        self._waiting_since: float | None = None

    def problem(self, generation: str) -> FatalError | None:
        if not (count := self._count(generation, LASTING_SECONDS)):
            return None
        return FatalError(
            f"Several rows make the same key under {self._template}, so {count:,} "
            f"{'key is' if count == 1 else 'keys are'} withheld from Redis.",
            "`cdc verify` names them. Correct the rows and add a unique index, or put the rows' key in the template.",
        )

    def require_settled(self, generation: str) -> None:
        """Raises until the contests that were there at the first call have ended. Later ones hold nobody up."""
        self._waiting_since = self._waiting_since or time.monotonic()
        if self._count(generation, int(time.monotonic() - self._waiting_since)):
            raise TransientError(f"Several rows make the same key under {self._template}, so it is withheld for now.")
        self._waiting_since = None
        self._all_slots.expire()

    def _count(self, generation: str, seconds: int) -> int:
        """How many keys are contested, if some have been for this long. Otherwise 0."""
        bookkeeping = self._bookkeeping
        if generation != self._generation:
            layout = bookkeeping.meta().layout
            self._template = layout.key if layout and layout.relies_on_uniqueness else None
            self._generation = generation
            self._all_slots.expire()
        if self._template is None:
            return 0
        if self._all_slots.due():
            self._all_slots.expire()  # in case this fails
            self._slots = bookkeeping.slots_with("contested")
            self._all_slots.restart()
        return sum(bookkeeping.run_in("count_contested", [(slot, (ANY_GENERATION, seconds)) for slot in self._slots]))
