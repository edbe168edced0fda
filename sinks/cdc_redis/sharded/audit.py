"""Finds the hash slots of a sharded Redis that disagree with the view's home slot, because one of them lost writes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from cdc import CdcError
from cdc.retry import Interval
from cdc_redis.meta import LIVE, ViewMeta
from cdc_redis.sharded.bookkeeping import ShardedBookkeeping, epoch_of

STAMPS_PER_TURN = 2**16  # a stamp is the partition's turn, and then the number of a write within its batch
FULL_AUDIT_SECONDS = 300

Place = tuple[int, int]  # a hash slot and a partition


class StampMismatch(NamedTuple):
    """A slot that lacks a write which home has recorded, or has one from a turn that home has lost."""

    slot: int
    partition: int
    stamp: int  # the last that the slot has
    offset: int  # from which the partition must be applied again


class AuditResult(NamedTuple):
    """What an audit has found."""

    home: ViewMeta  # as it was before the slots were read
    mismatches: Sequence[StampMismatch] = ()
    unswitched: Sequence[int] = ()  # slots that lack the end of a rebuild, or that have a later generation than home

    @property
    def slots(self) -> set[int]:
        return {*self.unswitched, *(each.slot for each in self.mismatches)}

    def offsets(self) -> dict[int, int]:
        """Where workers should resume. Any damage lowers an offset, since only a batch leads to its repair."""
        offsets = self.home.offsets()
        lowered = {partition: max(offset - 1, 0) for partition, offset in offsets.items()}
        for each in self.mismatches:
            offsets[each.partition] = lowered[each.partition] = min(lowered.get(each.partition, 0), each.offset)
        return lowered if self.unswitched else offsets


class SlotAuditor:
    """Audits one view. It repairs nothing, and only names a damaged slot at home, for all other auditors to read.

    A node loses its newest writes first, so reading the slots that were written last nearly always tells. All slots
    are read if that finds anything, when a Cluster has another primary, and every few minutes.
    """

    def __init__(self, bookkeeping: ShardedBookkeeping) -> None:
        self.damaged: set[int] = set()  # as last seen
        self._bookkeeping = bookkeeping
        self._history: object = None
        self._has_read_all = False  # at its last look
        self._full_audit = Interval(FULL_AUDIT_SECONDS)

    def sample(self, generation: str) -> AuditResult:
        if self._full_audit.due() or self._bookkeeping.deployment.history() != self._history:
            return self.read_all(generation)
        home, self._has_read_all = self._bookkeeping.meta(), False
        result = self._compare(generation, home, {*home.numbers(b"recent"), *home.numbers(b"suspect"), *self.damaged})
        if not result.slots <= self.damaged:
            return self.read_all(generation)
        self.damaged = result.slots
        return result

    def read_all(self, generation: str) -> AuditResult:
        self._full_audit.expire()  # in case this one fails
        history = self._bookkeeping.deployment.history()
        result = self._compare(generation, self._bookkeeping.meta(), None)
        self.damaged, self._history = result.slots, history
        self._full_audit.restart()
        self._has_read_all = True
        if self.damaged:
            with suppress(CdcError):  # the others find it at their next full audit
                self._bookkeeping.run("suspect", [generation, min(self.damaged)])
        return result

    def damaged_slots(self, generation: str) -> set[int]:
        """Call it just after `sample`, which is proof enough only where a failover would have shown."""
        if not (self._has_read_all or self._bookkeeping.deployment.is_cluster):
            self.read_all(generation)
        return self.damaged

    def _compare(self, generation: str, home: ViewMeta, slots: Collection[int] | None) -> AuditResult:
        """Records are read before the slots, and turns after them, so that a write in progress raises no alarm."""
        bookkeeping = self._bookkeeping
        if home.generation_id != generation.encode():
            return AuditResult(ViewMeta({}))
        partitions = home.by_partition(b"turn:")
        records = bookkeeping.stamps(None if slots is None else [(a, b) for a in slots for b in partitions])
        metas = bookkeeping.slot_metas(slots)
        if (later := bookkeeping.meta()).generation_id != home.generation_id:
            return AuditResult(ViewMeta({}))
        written = {
            (slot, partition): numbers
            for slot, meta in metas.items()
            if meta.generation_id == home.generation_id
            for partition, numbers in meta.by_partition(b"written:").items()
        }
        unswitched = [slot for slot, meta in metas.items() if _is_unswitched(meta, home)]
        return AuditResult(home, list(stamp_mismatches(records, written, turns_of(later))), unswitched)


def turns_of(home: ViewMeta) -> dict[int, int]:
    return {partition: turn for partition, (turn, *_) in home.by_partition(b"turn:").items()}


def stamp_mismatches(
    records: Mapping[Place, Sequence[int]], written: Mapping[Place, Sequence[int]], turns: Mapping[int, int]
) -> Iterator[StampMismatch]:
    """`records` are home's, and `written` has the slots' own last stamps, each with its batch's first offset."""
    for slot, partition in records.keys() | written.keys():
        stamp, offset, *_ = *written.get((slot, partition), ()), 0, 0
        recorded, _, quiet_stamp, quiet_until = records.get((slot, partition), (0, 0, 0, 0))
        if stamp < recorded:
            yield StampMismatch(slot, partition, stamp, quiet_until if stamp == quiet_stamp else offset)
        elif stamp // STAMPS_PER_TURN > turns.get(partition, 0):
            yield StampMismatch(slot, partition, stamp, offset)


def _is_unswitched(slot: ViewMeta, home: ViewMeta) -> bool:
    if slot.generation_id == home.generation_id:
        return home.state == LIVE and slot.state != LIVE
    return home.state == LIVE or epoch_of(slot) >= epoch_of(home)
