"""Turns the stream's row changes into events that carry the whole row."""

from collections import defaultdict, deque
from dataclasses import dataclass
from itertools import islice

from cdc.event import Op
from cdc_postgres.reading.captured import Captured, Outlet, Stamp
from cdc_postgres.reading.layouts import Layout
from cdc_postgres.reading.queries import Altered, Locked
from cdc_postgres.reading.selects import MAX_BYTES, MAX_KEYS
from cdc_postgres.stream.pgoutput import UNSENT, RowChange, Tuple, filled_from_old
from cdc_postgres.values.rows import Values, size_of

MAX_HELD = 2000
MAX_FETCHED_BYTES = 32 << 20  # in one batch, so that its Kafka transaction stays short


@dataclass(frozen=True, slots=True)
class _Held:
    captured: Captured
    outlet: Outlet
    op: Op
    key: bytes
    old: Tuple | None
    new: Tuple | None
    stamp: Stamp

    @property
    def incomplete(self) -> bool:
        return self.new is not None and UNSENT in self.new


class Changes:
    """Once a row lacks a value, it and all that follows are held until the batch ends, to keep their order."""

    def __init__(self) -> None:
        self._held: deque[_Held] = deque()
        self._held_bytes = 0
        self._incomplete = 0
        self._most_incomplete = 16

    @property
    def holding(self) -> bool:
        return bool(self._held)

    @property
    def full(self) -> bool:
        return len(self._held) >= MAX_HELD or self._held_bytes >= MAX_BYTES or self._incomplete >= self._most_incomplete

    def apply(self, layout: Layout, change: RowChange, stamp: Stamp) -> None:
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
        before = old if change.old_is_whole and UNSENT not in old and trusts_old_rows(captured) else None
        if new is None:
            self._put(layout, outlet, b"d", old_key, before, None, stamp)
            return
        if UNSENT in new:
            new = filled_from_old(old, new)
        key = outlet.format.key(new)
        if key == old_key:
            self._put(layout, outlet, b"u", key, before, new, stamp)
        else:
            self._put(layout, outlet, b"d", old_key, before, None, stamp)
            self._put(layout, outlet, b"c", key, None, new, stamp)

    def release(self) -> bool:
        """Emit what is held, with the missing values read by key. True if anything was read."""
        fetched: dict[Captured, dict[bytes, Values | None]] = {}
        deferred: dict[Captured, list[bytes]] = defaultdict(list)
        size = 0
        while self._held:
            held = self._held[0]
            captured = held.captured
            if held.incomplete and captured not in deferred and held.key not in fetched.get(captured, ()):
                rows = self._fetch(captured)
                if rows is None:
                    deferred[captured] = []
                else:
                    if sum(map(size_of, (row for each in fetched.values() for row in each.values()))) > MAX_BYTES:
                        fetched.clear()
                    fetched[captured] = rows
                    size += sum(map(size_of, rows.values()))
            self._held.popleft()
            if not held.incomplete:
                held.outlet.put(held.op, held.key, held.old, held.new, held.stamp)
            elif captured in deferred:
                deferred[captured].append(held.key)
            else:
                _put_completed(held, fetched[captured][held.key])
        for captured, keys in deferred.items():
            captured.queue_keys(list(dict.fromkeys(keys)))
        if size:
            self._most_incomplete = max(1, min(MAX_KEYS, self._incomplete * MAX_FETCHED_BYTES // size))
        self._held_bytes = self._incomplete = 0
        return bool(fetched)

    def _put(
        self, layout: Layout, outlet: Outlet, op: Op, key: bytes, old: Tuple | None, new: Tuple | None, stamp: Stamp
    ) -> None:
        captured = layout.captured
        if captured.chunk:
            captured.chunk.pop(key, None)  # this change is at least as new as what the refresh read
        incomplete = new is not None and UNSENT in new
        if not incomplete and not self._held:
            outlet.put(op, key, old, new, stamp)
        elif layout.current or not incomplete:  # else its columns can no longer be read, and the refresh brings it
            self._held.append(_Held(captured, outlet, op, key, old, new, stamp))
            self._held_bytes += size_of(old) + size_of(new)
            self._incomplete += incomplete

    def _fetch(self, captured: Captured) -> dict[bytes, Values | None] | None:
        """Rows for the first held keys of a table. None if it cannot be read now: waiting would stall all tables."""
        keys = (held.key for held in self._held if held.captured is captured and held.incomplete)
        try:
            return captured.selects.by_keys(list(dict.fromkeys(islice(keys, MAX_KEYS))))
        except (Locked, Altered):
            return None


def _put_completed(held: _Held, row: Values | None) -> None:
    assert held.new is not None
    # If the row has gone since, its values went with it, and all that is left to tell is the delete.
    new = row and [read if sent == UNSENT else sent for sent, read in zip(held.new, row, strict=True)]
    held.outlet.put(held.op, held.key, held.old, new, held.stamp)


def trusts_old_rows(captured: Captured) -> bool:
    """A partition with a weaker identity than its root sends NULL for all but its key, and calls that whole."""
    # A stray is a partition whose identity we have not looked at yet.
    return captured.table.leaves is None or (captured.table.logs_old_rows and not captured.state.strays)
