"""Reads by key the unchanged TOAST values that Postgres leaves out of an update, so that each event has its whole row.

Once a change lacks a value, it and all that follow are held until the batch ends, to keep their order. If its table
is locked then, that row's changes are postponed: they wait in the checkpoint, and other rows continue.
"""

from collections import defaultdict, deque
from typing import NamedTuple, cast

from cdc.retry import Backoff, Interval
from cdc.rows import Op
from cdc_postgres.reader.state import PostponedChange, WalLocation
from cdc_postgres.reader.tables import CapturedTable, CapturedTables, RowEmitter
from cdc_postgres.replication.pgoutput import UNCHANGED_TOAST, RelationColumn, Tuple
from cdc_postgres.rows import AmbiguousRow, Values, size_of
from cdc_postgres.selects import MAX_BYTES, MAX_KEYS, TableAltered, TableLocked, is_locked

MAX_HELD = 2000
MAX_FETCHED_BYTES = 32 << 20  # in one batch, so that its Kafka transaction stays short
LONGEST_LOCK_RETRY_SECONDS = 2


class _FetchedRow(NamedTuple):
    """The values that were read for one key."""

    values: dict[str, bytes | None]  # by column
    ambiguous: bool


_Fetched = dict[bytes, _FetchedRow | None]  # by key. None if it has no row.


class HeldChange(NamedTuple):
    """A change that waits for the end of its batch."""

    captured: CapturedTable
    emitter: RowEmitter
    columns: tuple[RelationColumn, ...]
    op: Op
    key: bytes
    old: Tuple | None
    new: Tuple | None
    wal: WalLocation

    @property
    def incomplete(self) -> bool:
        return self.captured.needs_lookup(self.new)

    def completed(self, found: _FetchedRow | None) -> Values | None:
        assert self.new is not None
        if found is None:  # the row has gone since. If values went with it, all that is left to tell is the delete.
            return None if UNCHANGED_TOAST in self.new else self.new
        pairs = zip(self.columns, self.new, strict=True)
        values = [found.values[each.name] if sent == UNCHANGED_TOAST else sent for each, sent in pairs]
        return AmbiguousRow(values) if found.ambiguous else values


class ToastResolver:
    """Holds a batch's changes, and emits them once their missing values are read."""

    def __init__(self, tables: CapturedTables) -> None:
        self.held: deque[HeldChange] = deque()
        self._tables = tables
        self._held_bytes = 0
        self._incomplete = 0
        self._most_incomplete = 16
        self._lock_retry, self._lock_backoff = Interval(0), Backoff(LONGEST_LOCK_RETRY_SECONDS)

    @property
    def full(self) -> bool:
        return len(self.held) >= MAX_HELD or self._held_bytes >= MAX_BYTES or self._incomplete >= self._most_incomplete

    def hold(self, change: HeldChange) -> None:
        self.held.append(change)
        self._held_bytes += size_of(change.old) + size_of(change.new)
        self._incomplete += change.incomplete

    def release(self) -> bool:
        """Emits what is held, with the missing values read by key. True if anything was read."""
        self._resume_postponed()
        fetched: dict[RowEmitter, _Fetched] = {}
        locked: set[CapturedTable] = set()
        altered: set[RowEmitter] = set()
        postponed: dict[CapturedTable, list[PostponedChange]] = defaultdict(list)
        unreadable: dict[CapturedTable, list[bytes]] = defaultdict(list)
        waiting = {(each, change.key) for each in self._tables.busy.values() for change in each.state.postponed}
        size = 0
        while self.held:
            held = self.held[0]
            captured, emitter = held.captured, held.emitter
            waits = (captured, held.key) in waiting
            lacks_values = held.incomplete and held.key not in fetched.get(emitter, ())
            if lacks_values and not (waits or captured in locked or emitter in altered):
                if sum(map(_size_of_fetched, fetched.values())) > MAX_BYTES:
                    fetched.clear()
                try:
                    fetched[emitter] = self._fetch(held)
                    size += _size_of_fetched(fetched[emitter])
                    lacks_values = False
                except TableLocked:
                    locked.add(captured)
                except TableAltered:
                    altered.add(emitter)
            self.held.popleft()
            if waits or (lacks_values and captured in locked):
                waiting.add((captured, held.key))
                change = PostponedChange(held.columns, held.op, held.key, held.old, held.new, held.wal)
                postponed[captured].append(change)
            elif lacks_values:
                unreadable[captured].append(held.key)
            else:
                new = held.completed(fetched[emitter][held.key]) if held.incomplete else held.new
                emitter.put(held.op, held.key, held.old, new, held.wal)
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

    def _resume_postponed(self) -> None:
        """Holds again, ahead of this batch's own, the changes of each table that is no longer locked."""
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
                    columns, emitter = each.columns, captured.emitter_for(captured.encoder_as_sent(each.columns))
                op = cast(Op, each.op)
                resumed.append(HeldChange(captured, emitter, columns, op, each.key, each.old, each.new, each.wal))
            self.held.extendleft(reversed(resumed))
            self._incomplete += sum(held.incomplete for held in resumed)
            captured.state.postponed = []
            captured.save()

    def _fetch(self, first: HeldChange) -> _Fetched:
        """What the held changes of one layout lack. Only those columns need have outlasted a migration."""
        captured, table = first.captured, first.captured.table
        alike = [each for each in self.held if each.emitter is first.emitter and each.incomplete]
        lacking = {at for each in alike for at, value in enumerate(each.new or ()) if value == UNCHANGED_TOAST}
        columns = tuple(each for at, each in enumerate(first.columns) if at in lacking or each.name in table.key)
        rows = captured.selects_of(columns).by_keys(list(dict.fromkeys(each.key for each in alike)))
        names = [column.name for column in columns]
        return {
            key: None if row is None else _FetchedRow(dict(zip(names, row, strict=True)), isinstance(row, AmbiguousRow))
            for key, row in rows.items()
        }


def _size_of_fetched(rows: _Fetched) -> int:
    return sum(size_of(list(row.values.values())) for row in rows.values() if row)
