"""Decides how a session begins."""

import time
from collections.abc import Sequence

import structlog
from msgspec.structs import replace

from cdc import FatalError, TransientError
from cdc_postgres.catalog.documents import definition_of
from cdc_postgres.catalog.inventory import take_inventory
from cdc_postgres.catalog.publication import Publication
from cdc_postgres.catalog.tables import SourceTable, list_names
from cdc_postgres.connection import Connection, one_row, patroni_warning
from cdc_postgres.reader.tables import CapturedTable, CapturedTables, TableState
from cdc_postgres.replication.slot import (
    DatabaseIdentity,
    ReplicationConnection,
    WalGap,
    WalPosition,
    read_slot,
    require_no_gap,
)
from cdc_postgres.scope import Scope

# JOINED: Keeps out of the way of `pg_dump --clean`, whose script drops the publication first and makes it again last.
# JOINED:
# JOINED: The restore would fail if we had made the publication meanwhile, or had added a table to it.

DROPPING_SECONDS = 60  # that a restore may take from dropping the publication to dropping a table

# Of another role's session, no more than this can be seen.
_RESTORERS = """
    SELECT pid, application_name FROM pg_stat_activity
     WHERE datname = current_database() AND application_name IN ('psql', 'pg_restore') ORDER BY pid
"""


class RestoreGuard:
    """Outlasts the reader's sessions."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._noticed: dict[int, float] = {}  # when each publication was first missed

    def require_none_running(self, tables: CapturedTables, lost_publication: int) -> None:
        noticed = self._noticed.setdefault(lost_publication, time.monotonic())
        sessions: Sequence[tuple[int, str]] = tables.connection.execute(_RESTORERS).fetchall()
        if not sessions or self._is_published_again(tables):
            return
        if time.monotonic() - noticed < DROPPING_SECONDS or _lost_a_table(tables):
            listed = ", ".join(f"{name} (pid {pid})" for pid, name in sessions)
            raise TransientError(
                f"The publication {self._scope.publication} was dropped, and {listed} may be restoring a dump.",
                "The reader goes on once the publication is back, or no such session is left in this database.",
            )

    def _is_published_again(self, tables: CapturedTables) -> bool:
        inventory = take_inventory(tables.connection, self._scope, tables.types, (each.table for each in tables))
        return bool(inventory.publication.oid and inventory.tables and not inventory.unpublished)


def _lost_a_table(tables: CapturedTables) -> bool:
    existing = {oid for oid, *_ in list_names(tables.connection)}
    captured = (each.table for each in tables if not (each.state.dropped or each.state.problem))
    return any(member.oid not in existing for table in captured for member in table.members)


# JOINED: Compares the checkpoint with the server, and decides how a session begins.

log = structlog.get_logger()

_DATABASE = "SELECT oid, datname FROM pg_database WHERE datname = current_database()"


def resume(
    scope: Scope,
    replication: ReplicationConnection,
    tables: CapturedTables,
    saved: WalPosition | None,
    accept: bool,
    restores: RestoreGuard,
) -> WalPosition:
    """The position to stream from. If it has no `lsn`, a new slot is to be made once it is committed."""
    connection = tables.connection
    system_id, timeline, flushed = replication.identify()
    database = DatabaseIdentity(system_id, *one_row(connection, _DATABASE))
    if saved and (saved.database.system_id, saved.database.oid) != (system_id, database.oid):
        _leave_database(saved.database, database, tables, accept)
        saved = None
    if saved and saved.publication != Publication(connection, scope).oid:
        restores.require_none_running(tables, saved.publication)
    # Before the slot, which reads the catalog as it was and would not find a later publication.
    now = WalPosition(database, timeline, _ensure_publication(connection, scope))
    _follow_settings(scope, tables)
    slot = read_slot(connection, scope.slot)
    if saved is None:
        _suspend_all(tables)
        return replace(now, lsn=slot.confirmed) if slot and scope.settings.slot and not slot.lost else now
    if saved.lsn is None:
        return now
    if slot is None and (warning := patroni_warning(connection, scope.slot)):
        log.warning(warning.problem, remedy=warning.remedy)
    try:
        forks = replication.forks(timeline) if timeline != saved.timeline else {}
        slot = require_no_gap(saved, now, slot, flushed, forks)
    except WalGap as gap:
        return after_gap(gap, now, tables)
    return replace(saved, database=database, timeline=timeline, lsn=slot.confirmed)


def after_gap(gap: WalGap, position: WalPosition, tables: CapturedTables) -> WalPosition:
    log.error(f"There is a gap in the stream: {gap}", action="making a new slot and refreshing every table")
    _suspend_all(tables)
    return WalPosition(position.database, position.timeline, position.publication)


def _suspend_all(tables: CapturedTables) -> None:
    for captured in tables:
        _suspend(captured, tables)


def _suspend(captured: CapturedTable, tables: CapturedTables) -> None:
    tables.replace(replace(captured.state, stale=True, suspended=True, postponed=[]))


def _leave_database(old: DatabaseIdentity, new: DatabaseIdentity, tables: CapturedTables, accept: bool) -> None:
    if not accept:
        raise FatalError(
            f"This is not the database that the checkpoint is from: it was {old.name} (oid {old.oid}) on system "
            f"{old.system_id}, and is now {new.name} (oid {new.oid}) on system {new.system_id}.",
            "If `url` is wrong, correct it. To make every view equal to this database instead, "
            "run once with --accept-new-database.",
        )
    log.warning("Switching to another database, as asked", database=new.name, system_id=new.system_id)
    for captured in tables:
        tables.replace(replace(captured.state, table=captured.table.without_oids()))


def _ensure_publication(connection: Connection, scope: Scope) -> int:
    publication = Publication(connection, scope)
    if publication.oid:
        return int(publication.oid)
    if not publication.can_create():
        raise FatalError(f"There is no publication {scope.publication}.", "`cdc check --sql` prints how to make it.")
    publication.create()
    return int(Publication(connection, scope).oid)


def _follow_settings(scope: Scope, tables: CapturedTables) -> None:
    unlisted = [each.table for each in tables if not is_listed(each.table, scope)]
    carried = {topic: table for table in unlisted for topic in _topics_now(table, scope, tables.connection)}
    for table in unlisted:
        if table.topic not in carried:
            log.info("A table is no longer listed. Its topic stays as it is", topic=table.topic)
            tables.forget(table.topic)
    for topic, table in carried.items():
        if topic not in tables.by_topic:
            tables.log.open_topics({topic: table.title})
        elif is_listed(tables.by_topic[topic].table, scope):
            continue
        moved = replace(table, rules=replace(table.rules, topic=topic))
        tables.replace(TableState(moved, stale=True, suspended=True))
    lost = tables.log.open_topics({each.table.topic: each.table.title for each in tables})
    for captured in tables:
        # A newly excluded column must not pass even once.
        if not is_as_configured(captured.table, scope):
            _suspend(captured, tables)
        elif captured.table.topic in lost:
            captured.mark_stale()


def _topics_now(table: SourceTable, scope: Scope, connection: Connection) -> list[str]:
    """Where its state must go: only that says which columns are held back, or hidden under another name."""
    if not (table.plain and table.hidden):
        return []
    former = (table.schema, table.name)
    existing = {(schema, name): oid for oid, schema, name, _ in list_names(connection)}
    names = [name for name, oid in existing.items() if oid == table.oid or name == former]
    return [rules.topic for name in names or [former] if (rules := scope.rules(*name))]


def is_listed(table: SourceTable, scope: Scope) -> bool:
    if table.document:
        return scope.documents.get(table.document.name) == table.topic
    if table.outbox:
        return scope.settings.outbox is not None
    rules = scope.rules(table.schema, table.name)
    return rules is not None and rules.topic == table.topic


def is_as_configured(table: SourceTable, scope: Scope) -> bool:
    if table.document:
        return table.definition == definition_of(scope.settings.documents[table.document.name]) and all(
            each.rules == scope.member_rules(each.schema, each.name, table.topic) for each in table.members
        )
    return table.outbox or scope.rules(table.schema, table.name) == table.rules
