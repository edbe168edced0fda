"""Turns the stream's row changes into events that carry the whole row, unchanged TOAST values included."""

from collections import defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple, cast

from cdc.retry import Backoff, Interval
from cdc.rows import Op
from cdc_postgres.reader.changes import ColumnLayout
from cdc_postgres.reader.tables import CapturedTable, CapturedTables, ChangeOrigin, PostponedChange, RowEmitter
from cdc_postgres.replication.pgoutput import UNCHANGED_TOAST, RelationColumn, RowChange, Tuple, filled_from_old
from cdc_postgres.rows import AmbiguousRow, Values, size_of
from cdc_postgres.selects import MAX_BYTES, MAX_KEYS, TableAltered, TableLocked, is_locked

MAX_HELD = 2000
MAX_FETCHED_BYTES = 32 << 20  # in one batch, so that its Kafka transaction stays short
LONGEST_LOCK_RETRY_SECONDS = 2


class _FetchedRow(NamedTuple):
    values: dict[str, bytes | None]  # by column
    ambiguous: bool


_Fetched = dict[bytes, _FetchedRow | None]  # by key. None if it has no row.


@dataclass(frozen=True, slots=True)
class _HeldChange:
    captured: CapturedTable
    outlet: RowEmitter
    columns: tuple[RelationColumn, ...]
    op: Op
    key: bytes
    old: Tuple | None
    new: Tuple | None
    stamp: ChangeOrigin

    @property
    def incomplete(self) -> bool:
        return _needs_lookup(self.captured, self.new)

    @property
    def unsent(self) -> list[RelationColumn]:
        return [column for column, value in zip(self.columns, self.new or (), strict=False) if value == UNCHANGED_TOAST]

    def emit(self, new: Values | None) -> None:
        self.outlet.put(self.op, self.key, self.old, new, self.stamp)


class ToastResolver:
    """Once a row lacks a value, it and all that follows are held until the batch ends, to keep their order.

    If its table is locked then, that row's changes are postponed: they wait in the checkpoint, and other rows go on.
    """

    def __init__(self, tables: CapturedTables) -> None:
        self._tables = tables
        self._held: deque[_HeldChange] = deque()
        self._held_bytes = 0
        self._incomplete = 0
        self._most_incomplete = 16
        self._lock_retry, self._lock_backoff = Interval(0), Backoff(LONGEST_LOCK_RETRY_SECONDS)

    @property
    def holding(self) -> bool:
        return bool(self._held)

    @property
    def full(self) -> bool:
        return len(self._held) >= MAX_HELD or self._held_bytes >= MAX_BYTES or self._incomplete >= self._most_incomplete

    def apply(self, layout: ColumnLayout, change: RowChange, stamp: ChangeOrigin) -> None:
        captured, outlet = layout.captured, layout.outlet
        if not layout.current:
            captured.mark_stale()
        if outlet is None:
            return
        old = change.old and layout.pick(change.old)
        new = change.new and layout.pick(change.new)
        if old is None:
            assert new is not None
            self._put(layout, outlet, b"c" if change.is_insert else b"u", outlet.format.key(new), None, new, stamp)
            return
        if any(old[index] is None for index in outlet.format.key_indexes):
            captured.mark_stale()  # from a partition whose identity lacked the key at the time
            return
        old_key = outlet.format.key(old)
        before = (
            old if change.old_is_whole and UNCHANGED_TOAST not in old and layout.is_whole(change.old or []) else None
        )
        if new is None:
            self._vacate(layout, outlet, old_key, before, stamp)
            return
        if UNCHANGED_TOAST in new:
            new = filled_from_old(old, new)
        key = outlet.format.key(new)
        if key == old_key:
            self._put(layout, outlet, b"u", key, before, new, stamp)
        else:
            self._vacate(layout, outlet, old_key, before, stamp)
            self._put(layout, outlet, b"c", key, None, new, stamp)

    def release(self) -> bool:
        """Emit what is held, with the missing values read by key. True if anything was read."""
        self._resume_postponed()
        fetched: dict[RowEmitter, _Fetched] = {}
        locked: set[CapturedTable] = set()
        altered: set[RowEmitter] = set()
        postponed: dict[CapturedTable, list[PostponedChange]] = defaultdict(list)
        unreadable: dict[CapturedTable, list[bytes]] = defaultdict(list)
        waiting = {(each, change.key) for each in self._tables.busy.values() for change in each.state.postponed}
        size = 0
        while self._held:
            held = self._held[0]
            captured, outlet = held.captured, held.outlet
            waits = (captured, held.key) in waiting
            lacks_values = held.incomplete and held.key not in fetched.get(outlet, ())
            if lacks_values and not (waits or captured in locked or outlet in altered):
                if sum(map(_size_of_fetched, fetched.values())) > MAX_BYTES:
                    fetched.clear()
                try:
                    fetched[outlet] = self._fetch(held)
                    size += _size_of_fetched(fetched[outlet])
                    lacks_values = False
                except TableLocked:
                    locked.add(captured)
                except TableAltered:
                    altered.add(outlet)
            self._held.popleft()
            if waits or (lacks_values and captured in locked):
                waiting.add((captured, held.key))
                change = PostponedChange(held.columns, held.op, held.key, held.old, held.new, held.stamp)
                postponed[captured].append(change)
            elif lacks_values:
                unreadable[captured].append(held.key)
            else:
                held.emit(_completed(held, fetched[outlet][held.key]) if held.incomplete else held.new)
        for captured, changes in postponed.items():
            captured.postpone(changes)
        for captured, keys in unreadable.items():
            captured.queue_keys(list(dict.fromkeys(keys)))
        if size:
            self._most_incomplete = max(1, min(MAX_KEYS, self._incomplete * MAX_FETCHED_BYTES // size))
        elif fetched:  # every row had gone, as after a large DELETE
            self._most_incomplete = min(MAX_KEYS, 2 * self._most_incomplete)
        self._held_bytes = self._incomplete = 0
        return size > 0 or bool(fetched)

    def _vacate(
        self, layout: ColumnLayout, outlet: RowEmitter, key: bytes, before: Tuple | None, stamp: ChangeOrigin
    ) -> None:
        """A row has left this key. Where another may have it too, the key is read, and deleted only if none does."""
        if layout.captured.table.rows_can_share_keys:
            self._put(layout, outlet, b"u", key, before, [UNCHANGED_TOAST for _ in layout.columns], stamp)
        else:
            self._put(layout, outlet, b"d", key, before, None, stamp)

    def _put(
        self,
        layout: ColumnLayout,
        outlet: RowEmitter,
        op: Op,
        key: bytes,
        old: Tuple | None,
        new: Tuple | None,
        stamp: ChangeOrigin,
    ) -> None:
        captured = layout.captured
        if captured.chunk:
            captured.chunk.pop(key, None)  # this change is at least as new as what the refresh read
        incomplete = _needs_lookup(captured, new)
        if incomplete or self._held or captured.state.postponed:
            self._held.append(_HeldChange(captured, outlet, layout.columns, op, key, old, new, stamp))
            self._held_bytes += size_of(old) + size_of(new)
            self._incomplete += incomplete
        else:
            outlet.put(op, key, old, new, stamp)

    def _resume_postponed(self) -> None:
        """Hold again, ahead of this batch's own, the changes of each table that is no longer locked."""
        waiting = [each for each in self._tables.busy.values() if each.state.postponed]
        if not (waiting and self._lock_retry.due()):
            return
        self._lock_retry.seconds = self._lock_backoff.after_failure()
        for captured in waiting:
            if is_locked(self._tables.connection, captured.table):
                continue
            resumed = []
            for each in captured.state.postponed:
                if each.columns:
                    columns, outlet = each.columns, captured.outlet_for(captured.format_as_sent(each.columns))
                op = cast(Op, each.op)
                resumed.append(_HeldChange(captured, outlet, columns, op, each.key, each.old, each.new, each.stamp))
            self._held.extendleft(reversed(resumed))
            self._incomplete += sum(held.incomplete for held in resumed)
            captured.state.postponed = []
            captured.save()

    def _fetch(self, first: _HeldChange) -> _Fetched:
        """What the first held changes of one layout lack. Only those columns need have outlasted a migration."""
        alike = [each for each in self._held if each.outlet is first.outlet and each.incomplete]
        wanted = {column for each in alike for column in each.unsent}
        columns = tuple(each for each in first.columns if each in wanted or each.name in first.captured.table.key)
        rows = first.captured.selects_of(columns).by_keys(list(dict.fromkeys(each.key for each in alike)))
        names = [column.name for column in columns]
        return {
            key: None if row is None else _FetchedRow(dict(zip(names, row, strict=True)), isinstance(row, AmbiguousRow))
            for key, row in rows.items()
        }


def _needs_lookup(captured: CapturedTable, new: Tuple | None) -> bool:
    """For its missing values, or to see that no child table has its key too."""
    return new is not None and (UNCHANGED_TOAST in new or bool(captured.table.children))


def _completed(held: _HeldChange, found: _FetchedRow | None) -> Values | None:
    assert held.new is not None
    if found is None:  # the row has gone since. If values went with it, all that is left to tell is the delete.
        return None if UNCHANGED_TOAST in held.new else held.new
    pairs = zip(held.columns, held.new, strict=True)
    values = [found.values[each.name] if sent == UNCHANGED_TOAST else sent for each, sent in pairs]
    return AmbiguousRow(values) if found.ambiguous else values


def _size_of_fetched(rows: _Fetched) -> int:
    return sum(size_of(list(row.values.values())) for row in rows.values() if row)
