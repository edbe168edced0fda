"""Turns pgoutput's row changes into events that carry the whole row.

`ChangeEmitter.emit` finds a change's layouts. `ColumnLayout.emit` picks its columns, key and op. `RowEmitter.put`
encodes it as JSON, and `cdc.Emitter.emit` (the framework's `EventWriter`) writes the Kafka record. After a table's
first ordinary change, `emit_compiled` takes its frames straight to that last step, many at a time.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import structlog

from cdc.rows import EventParts, Op
from cdc_postgres import compiled
from cdc_postgres.catalog.hidden_columns import change_could_leak
from cdc_postgres.catalog.tables import SourceTable, columns_digest
from cdc_postgres.reader.state import WalLocation
from cdc_postgres.reader.tables import CapturedTable, CapturedTables, RowEmitter
from cdc_postgres.reader.toast import HeldChange, ToastResolver
from cdc_postgres.replication.pgoutput import UNCHANGED_TOAST, Begin, RelationColumn, RelationMessage, RowChange, Tuple
from cdc_postgres.replication.slot import PositionTracker
from cdc_postgres.replication.watermarks import wait_until_visible

log = structlog.get_logger()

_TABLE_OID = slice(26, 30)  # of a frame that holds a change

_NAMES = """
    SELECT c.oid, nspname, relname, (extract(epoch FROM statement_timestamp()) * 1e6)::int8
      FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = ANY(%s::oid[])
"""


@dataclass(frozen=True)
class ColumnLayout:
    """How the columns that pgoutput sends for a table become those of one topic."""

    captured: CapturedTable
    emitter: RowEmitter | None  # None if such rows cannot be emitted, and are left to a snapshot
    columns: tuple[RelationColumn, ...] = ()  # those that are emitted
    picks: Sequence[int | None] | None = None  # where each emitted column is in a tuple; None if they are the tuple
    current: bool = False  # the columns are those of the table as we know it, but for DDL that alters no value
    # If a partition logs less than its root, the places in a tuple that such a partition leaves NULL.
    unlogged: Sequence[int] | None = None

    def emit(self, change: RowChange, wal: WalLocation, toast: ToastResolver) -> None:
        """Emits one event for a change, or a delete and an insert if it changed the key."""
        emitter = self.emitter
        if not self.current:
            self.captured.mark_stale()
        if emitter is None:
            return
        old = change.old and self._pick(change.old)
        new = change.new and self._pick(change.new)
        if old is None:
            assert new is not None
            self._put(b"c" if change.is_insert else b"u", emitter.encoder.key(new), None, new, wal, toast)
            return
        if any(old[index] is None for index in emitter.encoder.key_indexes):
            self.captured.mark_stale()  # from a partition whose identity lacked the key at the time
            return
        old_key = emitter.encoder.key(old)
        is_whole = change.old_is_whole and UNCHANGED_TOAST not in old and self._is_whole(change.old or [])
        before = old if is_whole else None
        key = None if new is None else emitter.encoder.key(new)
        if key == old_key:
            self._put(b"u", old_key, before, new, wal, toast)
            return
        if self.captured.table.rows_can_share_keys:  # the old key is read, and deleted only if no other row has it
            self._put(b"u", old_key, before, [UNCHANGED_TOAST for _ in self.columns], wal, toast)
        else:
            self._put(b"d", old_key, before, None, wal, toast)
        if key is not None:
            self._put(b"c", key, None, new, wal, toast)

    def _put(
        self, op: Op, key: bytes, old: Tuple | None, new: Tuple | None, wal: WalLocation, toast: ToastResolver
    ) -> None:
        captured = self.captured
        assert self.emitter
        if captured.chunk:
            captured.chunk.pop(key, None)  # this change is at least as new as what the snapshot read
        if toast.held or captured.state.postponed or captured.needs_lookup(new):
            toast.hold(HeldChange(captured, self.emitter, self.columns, op, key, old, new, wal))
        else:
            self.emitter.put(op, key, old, new, wal)

    def _is_whole(self, old: Tuple) -> bool:
        """Postgres calls an old row whole by the root's identity, whatever its partition has logged."""
        return self.unlogged is None or any(old[at] is not None for at in self.unlogged)

    def _pick(self, values: Tuple) -> Tuple:
        return values if self.picks is None else [UNCHANGED_TOAST if at is None else values[at] for at in self.picks]


# The compiled decoder of a table's frames, and where their events go.
_CompiledTable = tuple[Callable[[deque[bytes], object], list[EventParts]], RowEmitter, CapturedTable]


class ChangeEmitter:
    """Emits the changes of the tables whose topics hold plain rows, by the layout that fits each."""

    def __init__(self, tables: CapturedTables) -> None:
        self.toast = ToastResolver(tables)
        self.sent: dict[int, list[RelationColumn]] = {}  # by oid. Each list stays until its table is described again.
        self._tables = tables
        self._identities: dict[int, dict[int, set[str]]] = {}  # by root, of its partitions that log only some columns
        self.index_tables()

    def index_tables(self) -> None:
        """Rebuilds the lookups from the tables as they are now."""
        self._names_read_us = 0
        self._layouts: dict[int, list[ColumnLayout]] = {}
        self._compiled: dict[bytes, _CompiledTable] = {}
        self._by_oid = {each.table.oid: each for each in self._tables if each.state.is_live and each.table.is_plain}
        self._parents = {oid: each for oid, each in self._by_oid.items() if each.table.partitioned or each.table.parts}
        # The tables whose topics hold a table's rows: itself, and those that it inherits from.
        self._holders = {oid: [each] for oid, each in self._by_oid.items()}
        for each in self._by_oid.values():
            for child in each.table.children:
                self._holders.setdefault(child, []).append(each)

    def emit(self, change: RowChange, wal: WalLocation, may_compile: bool) -> None:
        """A table that is not captured yet has no layout. Its first snapshot will cover the change."""
        if (layouts := self._layouts.get(change.oid)) is None:
            holders = self._holders.get(change.oid, [])
            if holders:  # so that the catalog shows any DDL that came before this change
                wait_until_visible(self._tables.connection, [wal[1]])
            layouts = self._layouts[change.oid] = [self._layout(each, change.oid) for each in holders]
        for layout in layouts:
            layout.emit(change, wal, self.toast)
        if may_compile and len(layouts) == 1:
            self._compile(change.oid, layouts[0])

    def emit_compiled(self, frames: deque[bytes], tracker: PositionTracker, transaction: Begin) -> bool:
        """The fast path: emits the changes that `frames` starts with, while they are ordinary. True if any was."""
        tables, xid, time_us, emitted = self._compiled, transaction.xid, transaction.time_us, False
        while frames and (table := tables.get(frames[0][_TABLE_OID])):
            take_changes, emitter, captured = table
            if captured.state.postponed or not (events := take_changes(frames, emitter.unknown_labels)):
                break
            del events[: tracker.advance_by(len(events))]
            if captured.chunk:
                for _, key, _, _, _ in events:
                    captured.chunk.pop(key, None)
            if len(events) == 1:  # which is quicker by itself
                emitter.events.emit(*events[0], xid, time_us)
            else:
                emitter.events.emit_many(events, xid, time_us)
            emitted = emitted or bool(events)
        return emitted

    def describe(self, relation: RelationMessage, root_oid: int | None) -> None:
        """Takes a table's columns. `root_oid` is that of the table described just before, as a partition's root is."""
        self.sent[relation.oid] = relation.columns
        self._layouts.pop(relation.oid, None)
        self._compiled.pop(relation.oid.to_bytes(4), None)
        if captured := self._by_oid.get(relation.oid):
            captured.renamed_in_wal = (captured.table.schema, captured.table.name) != (relation.schema, relation.name)
        if root_oid is None:
            return
        identities = self._identities.setdefault(root_oid, {})
        identities[relation.oid] = {column.name for column in relation.columns if column.in_identity}
        if len(identities[relation.oid]) == len(relation.columns):
            del identities[relation.oid]
        root = self._by_oid.get(root_oid)
        if captured or root is None or root.table.leaves is None:
            return
        if not _is_keyed(root.table, relation.columns):
            root.mark_stale()  # a change of key would be mistaken for an update
        # A partition that came and went between two scans of the catalog would leave its rows behind.
        if relation.oid not in root.table.leaves and relation.oid not in root.state.unknown_partitions:
            root.state.unknown_partitions.append(relation.oid)
            root.save()

    def find_renames(self, commit_us: int) -> None:
        """Looks for renamed parents before a transaction, since their partitions' and children's changes hide that."""
        if not self._parents or commit_us < self._names_read_us:  # so one query serves a whole backlog
            return
        names = {}
        for oid, schema, name, now_us in self._tables.connection.execute(_NAMES, [list(self._parents)]):
            names[oid], self._names_read_us = (schema, name), now_us
        for oid, captured in list(self._parents.items()):
            if names.get(oid) != (captured.table.schema, captured.table.name):
                self._parents.pop(oid).renamed_in_catalog = True
                self._layouts, self._compiled = {}, {}

    def note_truncate(self, oids: list[int]) -> None:
        for captured in {each for oid in oids for each in self._holders.get(oid, ())}:
            captured.note_truncate()

    def _layout(self, captured: CapturedTable, oid: int) -> ColumnLayout:
        table, sent = captured.table, self.sent[oid]
        if captured.renamed_in_wal or captured.renamed_in_catalog:
            return ColumnLayout(captured, None)
        at = {column.name: index for index, column in enumerate(sent)}
        if child := table.children.get(oid):
            if child.columns != columns_digest(sent):
                log.info("A child table's columns changed. A refresh will bring these changes", table=table.label)
                return ColumnLayout(captured, None)
            sent = [sent[at[each.name]] for each in table.attributes if each.name in at]
        unlogged, names = self._unlogged(table, sent), [each.name for each in sent]
        known = {a.name: (a.type_oid, a.type_modifier) for a in table.attributes}
        expected = [(a.name, known[a.name]) for a in table.attributes if a.name in at or not a.generated]
        usable = _is_keyed(table, sent) and not change_could_leak(self._tables.connection, table, names)
        if usable and expected == [(column.name, (column.type_oid, column.type_modifier)) for column in sent]:
            picks = [at.get(name) for name in table.selected]
            selected = tuple(RelationColumn(name, *known[name], name in table.key) for name in table.selected)
            whole = picks == list(range(len(at)))
            return ColumnLayout(captured, captured.emitter, selected, None if whole else picks, True, unlogged)

        if usable and (migrated := self._migrated_columns(captured, sent)):
            emitter, picks = (
                captured.emitter_for(captured.encoder_as_sent(migrated)),
                [at.get(c.name) for c in migrated],
            )
            return ColumnLayout(captured, emitter, migrated, picks, True, unlogged)

        if usable and (columns := _safe_columns(table, sent)):
            encoder = captured.encoder_as_sent(columns)
            if encoder.schema.key_kinds == captured.encoder.schema.key_kinds:
                picks = [at[column.name] for column in columns]
                return ColumnLayout(captured, captured.emitter_for(encoder), tuple(columns), picks, False, unlogged)
        log.info("A table's key or hidden columns changed. A refresh will bring these changes", table=table.label)
        return ColumnLayout(captured, None)

    def _migrated_columns(self, captured: CapturedTable, sent: list[RelationColumn]) -> tuple[RelationColumn, ...]:
        """The columns to emit after DDL that may have altered no captured value. Empty if it surely needs a refresh."""
        table, types = captured.table, self._tables.encoders.types
        if table.children or not captured.keeps_columns(table, sent, table.selected):
            return ()
        new = [each for each in sent if not table.attribute(each.name)]
        shows_new = not (table.hidden or table.has_secrets) and all(table.rules.shows(each.name) for each in new)
        if shows_new and any(types.get(each.type_oid).structure for each in new):
            return ()  # no scan could tell which fields a composite had when these rows were written
        if new:
            captured.note_columns(sent, new, emitted=shows_new)
        columns = {a.name: RelationColumn(a.name, a.type_oid, a.type_modifier, False) for a in table.attributes}
        columns |= {each.name: each for each in sent}
        return (*(columns[name] for name in table.selected), *(new if shows_new else ()))

    def _unlogged(self, table: SourceTable, sent: list[RelationColumn]) -> list[int] | None:
        weak = self._identities.get(table.oid, {}).values()
        if not weak or not table.partitioned or not all(column.in_identity for column in sent):
            return None
        logged = set[str]().union(*weak)
        return [at for at, column in enumerate(sent) if column.name not in logged]

    def _compile(self, oid: int, layout: ColumnLayout) -> None:
        table, emitter, width = oid.to_bytes(4), layout.emitter, len(self.sent[oid])
        if not (compiled.IN_USE and layout.current and emitter) or table in self._compiled:
            return
        if layout.captured.table.rows_can_share_keys or layout.unlogged is not None:
            return
        picks = range(width) if layout.picks is None else [at for at in layout.picks if at is not None]
        if len(picks) == len(emitter.encoder.names):
            decoder = compiled.decoder.ChangeDecoder(*emitter.encoder.writers(picks, width))
            self._compiled[table] = decoder.take_changes, emitter, layout.captured


def _is_keyed(table: SourceTable, sent: list[RelationColumn]) -> bool:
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
