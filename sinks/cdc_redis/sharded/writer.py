"""Applies batches to a view on a sharded Redis, where no script can write all that a change touches.

A batch of one partition takes these steps. Each can be repeated, so a crash between two only repeats the batch.

1. `begin`, at home, takes the partition's next turn. Each later step at home runs only if no other came in between.
2. `route`, at home, adds each row's new hash slot to those that may hold it, and returns the others. A view whose
   keys are made from the rows' keys alone has no need of this.
3. `apply_in_slot` writes each change in its slot, and then a delete of the same version in the row's other slots.
   It leaves a stamp there, and refuses if the slot lacks the stamp before.
4. `record`, `forget_slots` and `commit`, at home, store the stamps, shorten the routes, and advance the offset.

A failover can take any one node back in time. Stamps and turns then disagree, which audit.py finds. The rows of those
slots are added to the routes again, and the partition is applied again from before the first write that was lost.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, compress
from operator import attrgetter
from typing import Any, Literal

import structlog
from more_itertools import chunked, map_reduce
from msgspec.structs import replace

from cdc import Batch, Change, Rejection, TransientError
from cdc.retry import Interval, attempts
from cdc_redis.bookkeeping import ANY_GENERATION, ITEMS_PER_CALL, unless_replaced
from cdc_redis.contributions import UNUSABLE, Argument
from cdc_redis.meta import FILLING, LIVE, REPLAYING
from cdc_redis.settings import RedisViewSettings
from cdc_redis.sharded.audit import STAMPS_PER_TURN, SlotAuditor, turns_of
from cdc_redis.sharded.bookkeeping import ShardedBookkeeping
from cdc_redis.switch import InPlaceSwitch
from cdc_redis.writer import CHANGES_PER_CALL, OCCUPIED, lost_writes

log = structlog.get_logger()

_CONTENTION_SECONDS = 10
_AUDIT_IS_FRESH_SECONDS = 5
_TOMBSTONE_PASS_SECONDS = 600
_RECENT_SLOTS = 32  # as in scripts/sharding.lua


class _StartAgain(Exception):
    """The batch was displaced by another worker's, or met a slot that was not ready for it."""


@dataclass(eq=False, slots=True)
class _PlacedChange:
    """A change as the scripts take it, and the slot of the key that it makes."""

    change: Change
    row: str  # its id
    packed: bytes
    slot: int | None
    can_move: bool = True


@dataclass
class _PartitionBatch:
    """One attempt to apply the changes of one partition."""

    batch: Batch
    generation: str
    partition: int
    start: int  # the offset from which a slot that has only a part of this must be replayed
    state: bytes  # of the view
    turn: int
    writes: int = 0
    stamps: dict[int, int] = field(default_factory=dict)  # the last in each slot
    written: list[int] = field(default_factory=list)  # the slots, in the order of their writes


class ShardedWriter:
    """Writes one view."""

    def __init__(self, bookkeeping: ShardedBookkeeping, settings: RedisViewSettings) -> None:
        self._bookkeeping = bookkeeping
        self._settings = settings
        self._contributions = settings.contribution_builder()
        self._auditor = SlotAuditor(bookkeeping)
        self._tombstone_pass = Interval(_TOMBSTONE_PASS_SECONDS)
        self._generation = ""  # which the rest are about
        self._opened: set[int] = set()
        self._own_turns: dict[int, int] = {}  # after our last batch of each partition
        self._audited_turns: dict[int, int] = {}
        self._audit_expires = 0.0

    def apply(self, generation: str, batch: Batch) -> list[Rejection]:
        if generation != self._generation:
            self._generation, self._opened, self._own_turns, self._audit_expires = generation, set(), {}, 0.0
        rejections: list[Rejection] = []
        by_partition: dict[int, list[_PlacedChange]] = defaultdict(list)
        for change in batch.changes:
            try:
                by_partition[change.partition].append(self._place(change))
            except UNUSABLE as reason:
                rejections.append(Rejection(change, str(reason)))
        for partition in batch.spans:
            refused = self._apply_partition(batch, partition, by_partition[partition])
            rejections += [Rejection(each.change, OCCUPIED) for each in refused]
        if not batch.changes and self._tombstone_pass.due():  # or a quiet slot would keep its deleted rows' keys
            self._expire_tombstones()
        return rejections

    def offsets(self, generation: str) -> Mapping[int, int]:
        return self._auditor.sample(generation).offsets()

    def require_no_lost_writes(self, generation: str) -> None:
        if self._auditor.damaged_slots(generation):
            raise lost_writes()

    def _place(self, change: Change) -> _PlacedChange:
        contributions = self._contributions
        packed = contributions.packed(change, self._generation)
        key = fixed = contributions.fixed_key(change)
        if fixed is None and (made := contributions.of(change)):
            key = made.key
        slot = None if key is None else self._bookkeeping.deployment.slot_of(key.encode())
        return _PlacedChange(change, contributions.row_id(change), packed, slot, can_move=fixed is None)

    def _apply_partition(self, batch: Batch, partition: int, changes: Sequence[_PlacedChange]) -> list[_PlacedChange]:
        for _ in attempts(_CONTENTION_SECONDS):
            with suppress(_StartAgain):
                return self._attempt(batch, partition, changes)
        raise TransientError(f"Another worker keeps writing the partition {partition} of this view to Redis.")

    def _attempt(self, batch: Batch, partition: int, changes: Sequence[_PlacedChange]) -> list[_PlacedChange]:
        """Returns the changes whose key or member is someone else's."""
        batch.require_fresh()
        work = self._begin(batch, partition)
        writes, deletes, moves = self._route(work, changes)
        slots = {each.slot for each in (*writes, *deletes, *moves) if each.slot is not None}
        self._open(slots)
        records = self._bookkeeping.stamps([(slot, partition) for slot in slots])
        work.stamps = {slot: record[0] for (slot, _), record in records.items()}

        refused = self._write(work, writes, "writes")
        kept = {(each.row, each.change.version) for each in refused}  # a refused row keeps what it had
        moves = [each for each in moves if (each.row, each.change.version) not in kept]
        stayed = {*self._write(work, deletes, "deletes"), *self._write(work, moves, "moves")}

        stamps = ((slot, work.stamps[slot]) for slot in set(work.written))
        for page in chunked(stamps, ITEMS_PER_CALL):
            self._step(work, "record", work.start, *chain(*page))
        for rows in chunked((each for each in deletes + moves if each not in stayed), ITEMS_PER_CALL):
            self._step(work, "forget_slots", *_with_slots(rows))
        recent = " ".join(map(str, reversed(work.written[-_RECENT_SLOTS:])))
        self._step(work, "commit", work.state, batch.spans[partition].stop, recent)
        self._own_turns[partition] = work.turn
        return refused

    def _begin(self, batch: Batch, partition: int) -> _PartitionBatch:
        """Audits first, unless the partition's last turn is known. New turns would hide that home has lost some."""
        span, known = batch.spans[partition], self._own_turns.pop(partition, None)
        if known is None and time.monotonic() < self._audit_expires:
            known = self._audited_turns.get(partition, 0)

        def begin(turn: int, exact: bool) -> Any:
            arguments: list[Argument] = [self._generation, partition, span.start, turn, int(exact)]
            return unless_replaced(self._bookkeeping.run("begin", arguments))

        if known is None or self._auditor.damaged or (answer := begin(known, exact=True)) == b"unaudited":
            self._audit_and_recover()
            answer = begin(self._audited_turns.get(partition, 0), exact=False)
        if answer == b"unaudited":
            raise _StartAgain
        if answer == b"behind":
            raise lost_writes()
        turn, offset, state = answer
        return _PartitionBatch(batch, self._generation, partition, span.start if span else offset, state, turn)

    def _route(
        self, work: _PartitionBatch, changes: Sequence[_PlacedChange]
    ) -> tuple[list[_PlacedChange], list[_PlacedChange], list[_PlacedChange]]:
        """Returns the changes to write, the deletes of rows that now make no key, and those of rows that have moved."""
        writes, deletes, moves = [each for each in changes if not each.can_move], [], []
        for page in chunked((each for each in changes if each.can_move), ITEMS_PER_CALL):
            for placed, others in zip(page, self._step(work, "route", *_with_slots(page)), strict=True):
                if others == 0:
                    continue
                if placed.slot is None:
                    deletes += [_PlacedChange(placed.change, placed.row, placed.packed, slot) for slot in others]
                    continue
                writes.append(placed)
                if others:
                    delete = self._contributions.packed(replace(placed.change, row=None), work.generation)
                    moves += [_PlacedChange(placed.change, placed.row, delete, slot) for slot in others]
        return writes, deletes, moves

    def _write(
        self, work: _PartitionBatch, changes: Iterable[_PlacedChange], kind: Literal["writes", "deletes", "moves"]
    ) -> list[_PlacedChange]:
        """A slot gets one call at a time, since a call that is redirected would be overtaken by the next."""
        unsent, refused = map_reduce(changes, attrgetter("slot")), []
        while unsent:
            pages = {slot: each[:CHANGES_PER_CALL] for slot, each in unsent.items()}
            unsent = {slot: rest for slot, each in unsent.items() if (rest := each[CHANGES_PER_CALL:])}
            work.writes += 1
            stamp = work.turn * STAMPS_PER_TURN + work.writes
            shared: list[Argument] = [stamp, work.start, work.state, int(self._settings.adopt), kind]
            calls = [
                (slot, [work.generation, work.partition, work.stamps.get(slot, 0), *shared, _packed(page)])
                for slot, page in pages.items()
            ]
            work.batch.require_fresh()
            answers = dict(zip(pages, self._bookkeeping.run_in("apply_in_slot", calls), strict=True))
            if unready := {slot for slot, answer in answers.items() if isinstance(answer, bytes)}:
                self._opened -= unready
                raise _StartAgain
            work.stamps |= dict.fromkeys(pages, stamp)
            work.written += pages
            refused += [pages[slot][number] for slot, numbers in answers.items() for number in numbers]
        return refused

    def _step(self, work: _PartitionBatch, script: str, *arguments: Argument) -> Any:
        answer = self._bookkeeping.run(script, [work.generation, work.partition, work.turn, *arguments])
        if unless_replaced(answer) == b"displaced":
            raise _StartAgain
        work.turn += 1
        return answer

    def _open(self, slots: set[int]) -> None:
        """Looks at home again afterwards. If the generation is still there, its successor will find these slots."""
        if not (new := slots - self._opened):
            return
        states = self._bookkeeping.open(self._generation, new)
        home = self._bookkeeping.require(self._generation)
        overdue = {FILLING: [REPLAYING], LIVE: [REPLAYING, FILLING]}.get(home.state, [])
        if unswitched := [slot for slot, state in states.items() if state in overdue]:
            InPlaceSwitch(self._bookkeeping, self._settings, self._generation).finish(unswitched)
        self._opened |= new

    def _audit_and_recover(self) -> None:
        bookkeeping, generation = self._bookkeeping, self._generation
        result = self._auditor.read_all(generation)
        if result.mismatches:
            slots = {each.slot for each in result.mismatches}
            log.warning("A node of Redis has lost writes", view=bookkeeping.owner, hash_slots=len(slots))
            if (layout := result.home.layout) is None or not set(layout.template.columns) <= set(layout.row_key):
                for rows in chunked(bookkeeping.held_rows(generation, slots), ITEMS_PER_CALL):
                    unless_replaced(bookkeeping.run("add_slots", [generation, *chain(*rows)]))
        for partition, mismatches in map_reduce(result.mismatches, attrgetter("partition")).items():
            offset = min(each.offset for each in mismatches)
            latest_turn = max(each.stamp for each in mismatches) // STAMPS_PER_TURN
            for page in chunked(((each.slot, each.stamp) for each in mismatches), ITEMS_PER_CALL):
                unless_replaced(bookkeeping.run("rewind", [generation, partition, offset, latest_turn, *chain(*page)]))
        self._opened -= result.slots
        self._open(set(result.unswitched))
        self._auditor.damaged = set()
        self._audited_turns, self._audit_expires = turns_of(result.home), time.monotonic() + _AUDIT_IS_FRESH_SECONDS

    def _expire_tombstones(self) -> None:
        slots = self._bookkeeping.slots()
        while slots:
            removed = self._bookkeeping.run_in("expire_tombstones", [(slot, [ANY_GENERATION]) for slot in slots])
            slots = list(compress(slots, removed))
        while self._bookkeeping.run("expire_tombstones", [ANY_GENERATION]):
            pass


def _packed(changes: Iterable[_PlacedChange]) -> bytes:
    return b"".join([each.packed for each in changes])


def _with_slots(changes: Iterable[_PlacedChange]) -> Iterable[Argument]:
    """Each row's id, version and slot."""
    return chain.from_iterable(
        (each.row, each.change.version, "" if each.slot is None else each.slot) for each in changes
    )
