"""Keeps the captured tables in step with the settings and the catalog, since some DDL sends nothing through the slot.

What a scan of the catalog finds takes effect only at a watermark written after it. By then every change from before
the DDL has passed, and none can win over the snapshot that the DDL calls for.
"""

import secrets
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import psycopg
import structlog
from msgspec.structs import replace
from psycopg import errors

from cdc import TransientError
from cdc.retry import Interval
from cdc_postgres.catalog.hidden_columns import withheld_columns
from cdc_postgres.catalog.inventory import TableInventory, is_as_configured, is_listed
from cdc_postgres.catalog.migrations import DdlTraces
from cdc_postgres.catalog.publication import may_create_publications
from cdc_postgres.catalog.tables import SourceTable, list_relations
from cdc_postgres.connection import PgConnection, reason
from cdc_postgres.reader.outbox_catch_up import follow_outbox
from cdc_postgres.reader.state import WHOLE_TABLE, SnapshotProgress, TableState
from cdc_postgres.reader.tables import CapturedTable, CapturedTables
from cdc_postgres.replication.slot import WalGap, WalPosition
from cdc_postgres.scope import Scope, is_member, merged_topic

log = structlog.get_logger()

SCAN_SECONDS = 1.0
SCAN_SHARE = 0.02  # of the reader's time, at most, where the catalog is large
LONG_LOCK_WAIT_SECONDS = 15  # between two long waits for a table's lock
DROPPING_SECONDS = 60  # the time that a restore may take from dropping the publication to dropping a table
FOLLOWS_PARTITIONS = 150000

# Only these columns are visible for another role's session.
_RESTORERS = """
    SELECT pid, application_name FROM pg_stat_activity
     WHERE datname = current_database() AND application_name IN ('psql', 'pg_restore') ORDER BY pid
"""


@dataclass
class _PendingInventory:
    """What a scan found, while it waits for its watermark."""

    watermark: str
    inventory: TableInventory
    unknown_partitions: dict[str, list[int]]
    traces: dict[str, DdlTraces | None]
    reached: bool = False


class CatalogWatcher:
    """Scans the catalog about once a second, alters the publication, and starts the snapshots that DDL calls for."""

    def __init__(self, tables: CapturedTables, needed: Collection[str], position: WalPosition) -> None:
        self._tables = tables
        self._needed = needed  # the topics that views and streams read
        self._publication_oid = position.publication
        self._slot_is_new = position.lsn is None
        self._scan = Interval(SCAN_SECONDS)
        self._long_lock_wait = Interval(LONG_LOCK_WAIT_SECONDS)
        self._pending: _PendingInventory | None = None
        self._reported: set[str] = set()
        self._has_declared = False
        self.settled = False  # all that the last scan found has been applied
        self._unsettled: set[str] | None = None  # the topics for which it has not. None while that could be any.

    def is_settled(self, topic: str) -> bool:
        return self._unsettled is not None and topic not in self._unsettled

    def scan_soon(self) -> None:
        self.settled, self._unsettled = False, None
        self._scan.expire()

    def on_watermark(self, watermark: str) -> bool:
        """Returns True if a scan waited for this watermark. The batch should then end here."""
        if self._pending and self._pending.watermark == watermark:
            self._pending.reached = True
            return True
        return False

    def step(self) -> None:
        """Between batches, after `apply_scan`: scans the catalog, if that is due."""
        tables = self._tables
        urgent = any(each.state.awaits_scan for each in tables.busy.values())
        if not self._scan.due() and not (urgent and self.settled and not self._pending):
            return
        started = time.monotonic()
        tables.connection.require_not_synchronous(tables.scope)
        inventory = self._take_inventory()
        self._scan.seconds = max(SCAN_SECONDS, (time.monotonic() - started) / SCAN_SHARE)
        if self._publish(inventory):
            inventory = self._take_inventory()
        self._report(inventory)
        tables.merges.note_skipped({topic: str(each.finding) for topic, each in inventory.refused.items()})
        if not self._pending and self._differs(inventory):
            _forget_moved_partitions(tables, inventory.tables, self._slot_is_new)
            unknown = {each.table.topic: list(each.state.unknown_partitions) for each in tables}
            traces = {each.table.topic: each.state.traces for each in tables}
            self._pending = _PendingInventory(tables.control.write_watermark(), inventory, unknown, traces)
        postponing = [topic for topic, each in tables.busy.items() if each.state.postponed]
        unsettled = set(map(merged_topic, [*inventory.unpublished, *inventory.locked, *postponing]))
        self.settled, self._unsettled = not (self._pending or unsettled), None if self._pending else unsettled
        if self.settled and not any(map(is_member, inventory.refused)):  # else one may be a renamed table's successor
            for each in tables:
                if each.state.dropped and is_member(each.table.topic) and not each.state.has_work():
                    tables.forget(each.table.topic)
        if self.settled and not self._has_declared:  # a new release may add to a quiet table's schema
            for each in tables:
                each.declare_schema()
            self._has_declared = True

    def _take_inventory(self) -> TableInventory:
        inventory = self._tables.take_inventory()
        if inventory.publication.oid != self._publication_oid:
            raise TransientError("The publication was dropped.", "The reader starts again, and replaces it.")
        return inventory

    def _publish(self, inventory: TableInventory) -> bool:
        """Tables that could now harm the application go first, and at once, however far behind the reader is."""
        publication = inventory.publication
        absent = {each.oid: each for relations in inventory.unpublished.values() for each in relations}
        statements = [*map(publication.drop_sql, inventory.surplus), *map(publication.add_sql, absent.values())]
        for statement in statements:
            self._alter(statement)
        return bool(statements)

    def _alter(self, statement: str) -> None:
        # The lock conflicts with no read or write. Autovacuum gives way after a second, so now and then wait so long.
        timeout = "SET LOCAL lock_timeout = '1500ms';" if self._long_lock_wait.due() else ""
        try:
            self._tables.connection.execute((timeout + statement).encode())
        except (errors.LockNotAvailable, errors.DeadlockDetected, psycopg.ProgrammingError) as error:
            if timeout:
                log.warning("Cannot change the publication yet", statement=statement, because=reason(error))
        else:
            self._long_lock_wait.expire()

    def _report(self, inventory: TableInventory) -> None:
        refused = (each.finding for each in inventory.refused.values())
        withheld = (each for table in inventory.tables.values() for _, each in withheld_columns(table))
        lines = {f"Skipping a table: {each.problem}": (log.warning, each) for each in refused}
        lines |= {each.problem: (log.warning, each) for each in withheld}
        lines |= {each.problem: (log.error, each) for each in inventory.lacking_before.values()}
        for text, (write, finding) in lines.items():
            if text not in self._reported:
                write(text, remedy=f"{finding.remedy} {finding.sql}".strip())
        self._reported = set(lines)

    def _differs(self, inventory: TableInventory) -> bool:
        new = inventory.tables.keys() - inventory.unpublished.keys() - self._tables.by_topic.keys()
        return bool(new) or any(self._outdated(each, inventory) for each in self._tables)

    def _outdated(self, captured: CapturedTable, inventory: TableInventory) -> bool:
        state, topic = captured.state, captured.table.topic
        if topic in inventory.unpublished:
            return False  # until we get to publish it
        if state.postponed:
            return False  # until those are emitted, by the description of their time, which says what to mask
        if table := inventory.tables.get(topic):
            return table != state.table or state.awaits_scan or not state.is_live
        return replace(state, refresh=None) != self._uncaptured(state.table, inventory)

    def _uncaptured(self, table: SourceTable, inventory: TableInventory) -> TableState:
        """A missing table keeps its rows in Kafka, unless only a wildcard matched it and nothing reads it."""
        refused = inventory.refused.get(table.topic)
        if refused and refused.exists:
            return TableState(table, problem=str(refused.finding))
        if refused or table.topic in self._needed:
            return TableState(table, problem=_absence(table))
        return TableState(table, dropped=True)

    def apply_scan(self) -> bool:
        """Between batches: acts on a scan whose watermark has come. If True, tables may have been replaced."""
        if not ((pending := self._pending) and pending.reached):
            return False
        inventory, tables = pending.inventory, self._tables
        ready = {topic: table for topic, table in inventory.tables.items() if topic not in inventory.unpublished}
        new = {topic: table for topic, table in ready.items() if topic not in tables.by_topic}
        outdated = [each for each in tables if self._outdated(each, inventory)]
        tables.writer.open_topics({topic: table.title for topic, table in new.items()})
        for table in new.values():
            log.info("Capturing a table", table=table.title, topic=table.topic)
            self._follow(TableState(table, stale=True), table, [])
        for captured in outdated:
            topic, state = captured.table.topic, captured.state
            if topic in ready and _has_only_a_new_file(state, ready[topic]):
                captured.table = state.table = ready[topic]  # it is not replaced, so that its sweep continues
                captured.save()
            elif topic in ready and state.traces != pending.traces.get(topic) and not state.stale:
                continue  # that DDL may have come after the scan, so only the next one can judge it
            elif topic in ready:
                self._follow(state, ready[topic], pending.unknown_partitions.get(topic, []))
            elif (state := self._uncaptured(captured.table, inventory)).problem:
                log.error("A table is no longer captured, and its views get no updates", problem=state.problem)
                tables.replace(state)
            else:
                log.warning("A wildcard's table is gone, so its rows are deleted", table=captured.table.label)
                tables.replace(replace(state, refresh=SnapshotProgress.sweep()))
        self._pending, self._slot_is_new = None, False
        self.scan_soon()
        return True

    def _follow(self, state: TableState, table: SourceTable, unknown: list[int]) -> None:
        if table.outbox:
            follow_outbox(self._tables, table)
            return
        writer = self._tables.writer
        version = None if writer.is_empty(table.topic) else writer.version
        declared = writer.schema(table.topic)
        # The new key is declared first. Live generations stop there, and never see the sweep delete the old keys.
        state.stale |= bool(declared and declared.key_kinds != self._tables.encoders.of(table).schema.key_kinds)
        state.stale |= bool(state.traces and not state.traces.are_explained_by(table, state.table))
        refresh = state.snapshot_after(table, unknown, version)
        if refresh and refresh is not state.refresh:
            log.info("Refreshing", table=table.title)
        unseen = [oid for oid in state.unknown_partitions if oid not in unknown]
        is_requested = bool(refresh and refresh.requested)  # no barrier waits for that, so the queues must stay
        keys = [] if state.stale and not is_requested else state.keys
        sends_all = bool(refresh and refresh is not state.refresh and WHOLE_TABLE in refresh.parts)
        fan_outs = [] if sends_all and not is_requested else state.fan_outs
        followed = TableState(table, unknown_partitions=unseen, refresh=refresh, keys=keys, fan_outs=fan_outs)
        if refresh and sends_all and is_member(table.topic):  # a new member's rows would delay the others' changes
            refresh.paced = not writer.is_empty(merged_topic(table.topic))
        self._tables.replace(followed).declare_schema(sends_all)


class RestoreGuard:
    """Waits for `pg_dump --clean`, whose script drops the publication first and makes it again last.

    The restore would fail if the reader had made the publication meanwhile, or had added a table to it. One guard
    outlasts the reader's sessions.
    """

    def __init__(self) -> None:
        self._noticed: dict[int, float] = {}  # when each publication was first missed

    def require_none_running(self, tables: CapturedTables, lost_publication: int) -> None:
        noticed = self._noticed.setdefault(lost_publication, time.monotonic())
        if not (sessions := tables.connection.execute(_RESTORERS).fetchall()):
            return
        inventory = tables.take_inventory()
        if inventory.publication.oid and inventory.tables and not inventory.unpublished:
            return
        existing = {oid for oid, *_ in list_relations(tables.connection)}
        captured = (each.table for each in tables if not (each.state.dropped or each.state.problem))
        lost_a_table = any(member.oid not in existing for table in captured for member in table.members)
        if lost_a_table or time.monotonic() - noticed < DROPPING_SECONDS:
            listed = ", ".join(f"{name} (pid {pid})" for pid, name in sessions)
            raise TransientError(
                f"The publication {tables.scope.publication} was dropped, and {listed} may be restoring a dump.",
                "The reader resumes once the publication is back, or no such session is left in this database.",
            )


def follow_settings(tables: CapturedTables) -> None:
    """At the start of a session: forgets, moves or suspends the saved tables whose settings have changed."""
    scope = tables.scope
    unlisted = [each.table for each in tables if not is_listed(each.table, scope)]
    carried = {topic: table for table in unlisted for topic in _topics_now(table, scope, tables.connection)}
    for table in unlisted:
        if table.topic not in carried:
            log.info("A table is no longer listed. Its topic stays as it is", topic=table.topic)
            tables.forget(table.topic)
    for topic, table in carried.items():
        if topic not in tables.by_topic:
            tables.writer.open_topics({topic: table.title})
        elif is_listed(tables.by_topic[topic].table, scope):
            continue
        moved = replace(table, rules=replace(table.rules, topic=topic))
        tables.replace(TableState(moved, stale=True, suspended=True))
    lost = tables.writer.open_topics({each.table.topic: each.table.title for each in tables})
    for captured in tables:
        if not is_as_configured(captured.table, scope):
            tables.suspend(captured)  # a newly excluded column must not pass even once
        elif captured.table.topic in lost:
            captured.mark_stale()


def _topics_now(table: SourceTable, scope: Scope, connection: PgConnection) -> list[str]:
    """The topics that a table's state must move to, since only that says which of its columns are hidden."""
    if not (table.is_plain and table.hidden):
        return []
    former = (table.schema, table.name)
    existing = {(schema, name): oid for oid, schema, name, _ in list_relations(connection)}
    names = [name for name, oid in existing.items() if oid == table.oid or name == former]
    return [rules.topic for name in names or [former] if (rules := scope.rules(*name))]


def _has_only_a_new_file(state: TableState, table: SourceTable) -> bool:
    """Whether only the table's relfilenode changed, as after a TRUNCATE."""
    same = replace(state.table, storage=table.storage, key_index=table.key_index) == table
    return same and table.key_index[0] == state.table.key_index[0] and state.is_live and not state.awaits_scan


def _forget_moved_partitions(tables: CapturedTables, found: Mapping[str, SourceTable], slot_is_new: bool) -> None:
    """Postgres 14 caches whether a table is published, also after it is attached or detached. This empties that cache.

    Otherwise a new partition's changes would never come, and a former one's would keep coming as its root's.
    Call it before the watermark that `found` waits for, so that the snapshot after it covers all that was misrouted.
    """
    connection = tables.connection
    if connection.info.server_version >= FOLLOWS_PARTITIONS:
        return
    moved = False
    for captured in tables:
        old, new = captured.table, found.get(captured.table.topic)
        if new is None or (_leaves(new) == _leaves(old) and not captured.state.unknown_partitions):
            continue
        moved = True
        if {*(old.leaves or ()), *captured.state.unknown_partitions} - (new.leaves or {}).keys():
            captured.mark_stale()  # a former partition's writes may have overwritten any row
    if not moved:
        return
    if may_create_publications(connection):
        # Any change to any publication empties the cache, and does so again whenever the WAL is read again.
        name = f"cdc_{secrets.token_hex(8)}"
        connection.execute(f"CREATE PUBLICATION {name}; DROP PUBLICATION {name}".encode())
    elif not slot_is_new:
        raise WalGap("partitions changed, which Postgres 14 may not follow unless the role has CREATE on the database")


def _leaves(table: SourceTable) -> list[dict[int, str]]:
    return [member.leaves for member in table.members if member.leaves]


def _absence(table: SourceTable) -> str:
    outcome = "no messages are sent" if table.outbox else "its views keep their rows and get no updates"
    return (
        f"The table {table.label} was dropped or renamed, so {outcome}.\n"
        "  Recreate it, or rename it back. If it is gone for good, remove each mention of it from the pipeline file."
    )
