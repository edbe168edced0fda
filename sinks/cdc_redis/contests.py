"""Tells when a view withholds keys because the column that they are made from is not in fact unique."""

from itertools import compress

from cdc import FatalError
from cdc.retry import Interval
from cdc_redis.bookkeeping import ANY_GENERATION, Bookkeeping
from cdc_redis.meta import KeyLayout

LASTING_SECONDS = 10  # a shorter contest is likely two rows that swap keys, of whose changes one has arrived
_ALL_SLOTS_SECONDS = 60


class ContestMonitor:
    """Watches one view's contested keys, which scripts/owners.lua explains. It changes nothing."""

    def __init__(self, bookkeeping: Bookkeeping) -> None:
        self._bookkeeping = bookkeeping
        self._generation = ""
        self._layout: KeyLayout | None = None
        self._slots = [0]
        self._all_slots = Interval(_ALL_SLOTS_SECONDS)

    def problem(self, generation: str) -> FatalError | None:
        bookkeeping = self._bookkeeping
        if generation != self._generation:
            self._layout, self._generation = bookkeeping.meta().layout, generation
        if not (self._layout and self._layout.relies_on_uniqueness):
            return None
        if bookkeeping.deployment.is_sharded and self._all_slots.due():
            slots = bookkeeping.slots()
            commands = [(slot, ("EXISTS", bookkeeping.key_of("contested", slot))) for slot in slots]
            self._slots = list(compress(slots, bookkeeping.deployment.execute(commands)))
        calls = [(slot, (ANY_GENERATION, str(LASTING_SECONDS))) for slot in self._slots]
        if not (count := sum(bookkeeping.run_in("count_contested", calls))):
            return None
        return FatalError(
            f"Several rows make the same key under {self._layout.key}, so {count:,} "
            f"{'key is' if count == 1 else 'keys are'} withheld from Redis.",
            "`cdc verify` names them. Correct the rows and add a unique index, or put the rows' key in the template.",
        )
