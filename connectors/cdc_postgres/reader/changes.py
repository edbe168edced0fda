"""Turns row changes into events."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import structlog

from cdc import Emitter
from cdc.rows import Op
from cdc_postgres import compiled
from cdc_postgres.catalog.hidden_columns import stream_could_leak
from cdc_postgres.catalog.tables import SourceTable, columns_digest
from cdc_postgres.reader.tables import CapturedTable, CapturedTables, RowEmitter
from cdc_postgres.replication.pgoutput import UNCHANGED_TOAST, RelationColumn, RelationMessage, Tuple
from cdc_postgres.replication.slot import PositionTracker
from cdc_postgres.replication.watermarks import wait_until_visible

# JOINED: Tells when a change was made to a table that had lost its name, and so belongs on that name's topic no longer
# JOINED:
# JOINED: The watch finds a rename within a second or so. By then a migration may have emptied the table that it replac

_NAMES = """
    SELECT c.oid, nspname, relname, (extract(epoch FROM statement_timestamp()) * 1e6)::int8
      FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = ANY(%s::oid[])
"""


class RenameDetector:
    """What it knows of a table lapses when the watch describes that anew."""

    def __init__(self, tables: CapturedTables) -> None:
        self._tables = tables
        self._in_stream: dict[int, CapturedTable] = {}
        self._in_catalog: dict[int, CapturedTable] = {}
        self._partitioned: dict[int, CapturedTable] = {}
        self._revision = -1
        self._looked_us = 0

    def has_left(self, captured: CapturedTable) -> bool:
        oid = captured.table.oid
        return captured is self._in_stream.get(oid) or captured is self._in_catalog.get(oid)

    def describe(self, relation: RelationMessage, captured: CapturedTable | None) -> None:
        self._in_stream.pop(relation.oid, None)
        if captured and (captured.table.schema, captured.table.name) != (relation.schema, relation.name):
            self._in_stream[relation.oid] = captured

    def look(self, commit_us: int) -> list[int]:
        """The changes of partitions and children do not show that their parent was renamed. Returns those that were."""
        if self._revision != self._tables.revision:
            self._revision, self._looked_us = self._tables.revision, 0
            streamed = (each for each in self._tables if each.state.streams and each.table.plain)
            self._partitioned = {
                each.table.oid: each for each in streamed if each.table.leaves is not None or each.table.children
            }
        if not self._partitioned or commit_us < self._looked_us:  # so one look serves a whole backlog
            return []
        names = {}
        for oid, schema, name, now_us in self._tables.connection.execute(_NAMES, [list(self._partitioned)]):
            names[oid], self._looked_us = (schema, name), now_us
        left = [
            oid for oid, each in self._partitioned.items() if names.get(oid) != (each.table.schema, each.table.name)
        ]
        self._in_catalog |= {oid: self._partitioned.pop(oid) for oid in left}
        return left


# JOINED: Matches the columns that the stream sends, as they were at the time, with the table as we know it.

log = structlog.get_logger()


@dataclass(frozen=True)
class ColumnLayout:
    captured: CapturedTable
    outlet: RowEmitter | None  # None if such rows cannot be emitted, and are left to the refresh
    columns: tuple[RelationColumn, ...] = ()  # those that are emitted
    picks: Sequence[int | None] | None = None  # where each emitted column is in a tuple; None if they are the tuple
    current: bool = False  # the columns are those of the table as we know it
    # If a partition logs less than its root, the places in a tuple that such a partition leaves NULL.
    unlogged: Sequence[int] | None = None

    def is_whole(self, old: Tuple) -> bool:
        """Postgres calls an old row whole by the root's identity, whatever its partition has logged."""
        return self.unlogged is None or any(old[at] is not None for at in self.unlogged)

    def pick(self, values: Tuple) -> Tuple:
        return values if self.picks is None else [UNCHANGED_TOAST if at is None else values[at] for at in self.picks]


class ColumnLayouts:
    def __init__(self, tables: CapturedTables) -> None:
        self._tables = tables
        self._relations: dict[int, RelationMessage] = {}
        self._layouts: dict[int, list[ColumnLayout]] = {}
        self._by_oid: dict[int, CapturedTable] = {}
        self._parents: dict[int, list[CapturedTable]] = {}  # by child table
        self._identities: dict[int, dict[int, set[str]]] = {}  # by root, of its partitions that log only some columns
        self._renames = RenameDetector(tables)
        self._revision = -1

    def describe(self, relation: RelationMessage) -> None:
        self._relations[relation.oid] = relation
        self._layouts.pop(relation.oid, None)
        self._renames.describe(relation, self.captured(relation.oid))

    def describe_partition(self, root: int, partition: RelationMessage) -> None:
        identities = self._identities.setdefault(root, {})
        identities[partition.oid] = {column.name for column in partition.columns if column.in_identity}
        if len(identities[partition.oid]) == len(partition.columns):
            del identities[partition.oid]

    def begin(self, commit_us: int) -> list[int]:
        """Before a transaction's changes. Returns the tables whose layouts no longer hold."""
        renamed = self._renames.look(commit_us)
        if renamed:
            self._layouts.clear()
        return renamed

    def columns(self, oid: int) -> list[RelationColumn]:
        """The same list, until the table is described again."""
        return self._relations[oid].columns

    def captured(self, oid: int) -> CapturedTable | None:
        if self._revision != self._tables.revision:
            self._revision = self._tables.revision
            self._by_oid = {each.table.oid: each for each in self._tables if each.state.streams and each.table.plain}
            self._parents = {}
            for each in self._by_oid.values():
                for child in each.table.children:
                    self._parents.setdefault(child, []).append(each)
            self._layouts.clear()
        return self._by_oid.get(oid)

    def holders(self, oid: int) -> list[CapturedTable]:
        """Those whose topics hold this table's rows: itself, and the tables that it inherits from."""
        return [*filter(None, [self.captured(oid)]), *self._parents.get(oid, ())]

    def get(self, oid: int, xid: int) -> list[ColumnLayout]:
        """One for each holder. None for a table that we do not capture yet: its first refresh will cover the change."""
        if self._revision != self._tables.revision or oid not in self._layouts:
            holders = self.holders(oid)
            if holders:  # so that the catalog shows any DDL that came before this change
                wait_until_visible(self._tables.connection, [xid])
            self._layouts[oid] = [self._build(each, oid) for each in holders]
        return self._layouts[oid]

    def _build(self, captured: CapturedTable, oid: int) -> ColumnLayout:
        table, sent = captured.table, self._relations[oid].columns
        if self._renames.has_left(captured):
            return ColumnLayout(captured, None)
        at = {column.name: index for index, column in enumerate(sent)}
        if child := table.children.get(oid):
            if child.columns != columns_digest(sent):
                log.info("A child table's columns changed. A refresh will bring these changes", table=table.label)
                return ColumnLayout(captured, None)
            sent = [sent[at[each.name]] for each in table.attributes if each.name in at]
        unlogged = self._unlogged(table, sent)
        known = [(a.name, a.type_oid, a.type_modifier) for a in table.attributes if a.name in at or not a.generated]
        usable = is_keyed(table, sent) and not stream_could_leak(
            self._tables.connection, table, [each.name for each in sent]
        )
        if usable and known == [(column.name, column.type_oid, column.type_modifier) for column in sent]:
            picks = [at.get(name) for name in table.selected]
            types = {each.name: (each.type_oid, each.type_modifier) for each in table.attributes}
            selected = tuple(RelationColumn(name, *types[name], name in table.key) for name in table.selected)
            whole = picks == list(range(len(at)))
            return ColumnLayout(captured, captured.outlet, selected, None if whole else picks, True, unlogged)

        if usable and (columns := _safe_columns(table, sent)):
            row_format = captured.format_as_sent(columns)
            if row_format.schema.key_kinds == captured.format.schema.key_kinds:
                picks = [at[column.name] for column in columns]
                return ColumnLayout(captured, captured.outlet_for(row_format), tuple(columns), picks, False, unlogged)
        log.info("A table's key or hidden columns changed. A refresh will bring these changes", table=table.label)
        return ColumnLayout(captured, None)

    def _unlogged(self, table: SourceTable, sent: list[RelationColumn]) -> list[int] | None:
        weak = self._identities.get(table.oid, {}).values()
        if not weak or table.leaves is None or not all(column.in_identity for column in sent):
            return None
        logged = set[str]().union(*weak)
        return [at for at, column in enumerate(sent) if column.name not in logged]


def is_keyed(table: SourceTable, sent: list[RelationColumn]) -> bool:
    """Whether updates and deletes of this layout say which row they were of."""
    return set(table.key) <= {column.name for column in sent if column.in_identity}


def _safe_columns(table: SourceTable, sent: list[RelationColumn]) -> list[RelationColumn] | None:
    """The columns that may be emitted, or None if a hidden one could be among them under another name."""
    if not (table.rules.hides or table.hidden):
        return sent
    names = [column.name for column in sent]
    known = [each.name for each in table.attributes]
    hidden = {each.name for each in table.hidden if not each.generated}
    same_order = [name for name in names if name in known] == [name for name in known if name in names]
    return [column for column in sent if column.name in table.selected] if hidden <= set(names) and same_order else None


# JOINED: The way of most changes: from a frame straight to its event, by the compiled decoder.
# JOINED:
# JOINED: A table gets a lane once one of its changes has gone the long way, through `changes.py`, and found nothing am

_TABLE = slice(26, 30)  # of a frame that holds a change


class _CompiledTable(NamedTuple):
    decode: Callable[[bytes], tuple[Op, bytes, bytes, bytes, int] | None]
    emitter: Emitter
    captured: CapturedTable


class CompiledFastPath:
    def __init__(self, tables: CapturedTables) -> None:
        self._tables = tables
        self._revision = tables.revision
        self._lanes: dict[bytes, _CompiledTable] = {}

    def open(self, oid: int, layout: ColumnLayout, width: int) -> None:
        table, outlet = oid.to_bytes(4), layout.outlet
        if not (compiled.IN_USE and layout.current and outlet) or table in self._lanes:
            return
        if layout.captured.table.rows_can_share_keys or layout.unlogged is not None:
            return
        picks = range(width) if layout.picks is None else [at for at in layout.picks if at is not None]
        if len(picks) == len(outlet.format.names):
            decoder = compiled.decoder.ChangeDecoder(*outlet.format.writers(picks, width))
            self._lanes[table] = _CompiledTable(decoder.decode, outlet.emitter, layout.captured)

    def close(self, oid: int) -> None:
        self._lanes.pop(oid.to_bytes(4), None)

    def take(self, frames: deque[bytes], history: PositionTracker) -> bool:
        """Emit the changes that `frames` starts with, as far as they are ordinary. True if any was emitted."""
        if self._revision != self._tables.revision:
            self._revision, self._lanes = self._tables.revision, {}
        if (transaction := history.transaction) is None:
            return False
        lanes, xid, time_us, emitted = self._lanes, transaction.xid, transaction.time_us, False
        while frames and (lane := lanes.get(frames[0][_TABLE])):
            decode, emitter, captured = lane
            if captured.state.postponed or (event := decode(frames[0])) is None:
                break
            frames.popleft()
            if history.is_new():
                op, key, before, after, lsn = event
                if captured.chunk:
                    captured.chunk.pop(key, None)
                emitter.emit(op, key, before, after, lsn, xid, time_us)
                emitted = True
        return emitted
