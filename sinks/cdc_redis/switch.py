"""The end of a rebuild in place: the deferred changes are applied, and what no row has written over is removed."""

from collections.abc import Sequence

from cdc import FatalError, TransientError
from cdc_redis.bookkeeping import Bookkeeping
from cdc_redis.keyspace import Keyspace
from cdc_redis.meta import FILLING, LIVE, REPLAYING
from cdc_redis.settings import RedisViewSettings

_BLOCKED_NOTE_SECONDS = 600


class InPlaceSwitch:
    """Makes one generation live. Each step can be repeated, and workers may write meanwhile."""

    def __init__(self, bookkeeping: Bookkeeping, settings: RedisViewSettings, generation: str) -> None:
        self._bookkeeping = bookkeeping
        self._settings = settings
        self._generation = generation

    def run(self, adopted: Keyspace | None) -> None:
        """`adopted` has the keys to remove unless a row makes them."""
        bookkeeping, generation = self._bookkeeping, self._generation
        slots = bookkeeping.open_slots(generation)
        if bookkeeping.deployment.is_sharded:  # a row must be in its new slot before it leaves its old one
            self._apply_deferred(slots, moves=False)
        self._apply_deferred(slots)  # so that new totals are whole before any is shown
        if bookkeeping.run("advance", [generation, REPLAYING, FILLING]) == FILLING:
            self.finish(bookkeeping.open_slots(generation), adopted)
            bookkeeping.run("advance", [generation, FILLING, LIVE])

    def finish(self, slots: Sequence[int], adopted: Keyspace | None = None) -> None:
        """Brings hash slots to the state `live`, once the view has left `replaying`."""
        bookkeeping, generation = self._bookkeeping, self._generation
        history = bookkeeping.deployment.history()
        self._advance(slots, REPLAYING, FILLING)
        self._apply_deferred(slots)
        bookkeeping.run_pages("sweep", slots, generation, FILLING)
        if self._settings.form == "aggregate":
            bookkeeping.recount(slots, generation)
            bookkeeping.run_pages("publish_totals", slots, generation)
        else:
            bookkeeping.run_pages("settle_contests", slots, generation)
        bookkeeping.sweep_former(slots, generation, FILLING)
        if adopted:  # every row has been written by now, so whatever the bookkeeping does not list is extra
            adopted.repair(generation, adopted.scan())
        if bookkeeping.deployment.history() != history:
            raise TransientError("A node of Redis was replaced during the switch, which starts again.")
        self._advance(slots, FILLING, LIVE)

    def _advance(self, slots: Sequence[int], state: bytes, to: bytes) -> None:
        self._bookkeeping.run_in("advance", [(slot, [self._generation, state, to]) for slot in slots])

    def _apply_deferred(self, slots: Sequence[int], moves: bool = True) -> None:
        bookkeeping, adopts = self._bookkeeping, int(self._settings.adopt)
        if answer := bookkeeping.run_pages("apply_deferred", slots, self._generation, adopts, int(moves)):
            note = f"{bookkeeping.meta_key}:blocked"  # and not in our logs, since a row's key is data
            command = ("SET", note, answer.partition(b" ")[2], "EX", _BLOCKED_NOTE_SECONDS)
            bookkeeping.deployment.execute([(bookkeeping.deployment.slot_of(note.encode()), command)])
            raise FatalError(
                f"During the rebuild, someone else wrote a key under {self._settings.key} that a row needs.",
                f"`GET {note}` names the row. Delete that key, or set `adopt: true`.",
            )
