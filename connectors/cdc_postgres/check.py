"""`cdc check` and `cdc plan` for Postgres."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

import psycopg
from msgspec.structs import replace

from cdc import CdcError, FailingWrites, Finding, PlannedSnapshot, SourcePlan, Survey
from cdc.errors import KeyPath
from cdc_postgres import connection as server_settings
from cdc_postgres.catalog.eligibility import HARM
from cdc_postgres.catalog.hidden_columns import withheld_columns
from cdc_postgres.catalog.inventory import TableInventory, take_inventory
from cdc_postgres.catalog.publication import failing_writes
from cdc_postgres.catalog.tables import DocumentPart, SourceTable
from cdc_postgres.catalog.types import BUILT_IN_OPERATORS, TypeCatalog
from cdc_postgres.connection import (
    Connection,
    connect,
    connect_for_replication,
    one_row,
    patroni_warning,
    postgres_errors,
)
from cdc_postgres.document_selects import DocumentSelects
from cdc_postgres.identifiers import display, quote
from cdc_postgres.reader.resume import is_as_configured, is_listed
from cdc_postgres.reader.tables import TableState
from cdc_postgres.replication.slot import read_slot
from cdc_postgres.rows import RowEncoders
from cdc_postgres.scope import Scope
from cdc_postgres.selects import TableAltered, TableLocked

# JOINED: The functions of Postgres's own that we call. Every role may, unless a DBA or a hosting service has revoked t

_CALLED = [
    "pg_backend_pid",
    "pg_control_system",
    "pg_current_snapshot",
    "pg_current_wal_flush_lsn",
    "pg_current_wal_lsn",
    "pg_logical_emit_message",
    "pg_postmaster_start_time",
    "pg_stat_get_activity",
    "pg_try_advisory_lock",
]
_REFUSED = """
    SELECT proname, oid::regprocedure::text FROM pg_proc
     WHERE pronamespace = 'pg_catalog'::regnamespace AND proname = ANY(%s)
       AND NOT has_function_privilege(oid, 'EXECUTE')
       AND (proname, proargtypes[2]) IS DISTINCT FROM ('pg_logical_emit_message', 'text'::regtype::oid)
       AND (proname, pronargs) <> ('pg_try_advisory_lock', 2)
     ORDER BY 2
"""


def missing_function_grants(connection: Connection) -> list[Finding]:
    if not (refused := connection.execute(_REFUSED, [_CALLED]).fetchall()):
        return []
    role = connection.info.user
    problem = f"The role {role} may not call {', '.join(name for name, _ in refused)}, which the reader needs."
    grants = (f"GRANT EXECUTE ON FUNCTION pg_catalog.{signature} TO {quote(role)};" for _, signature in refused)
    return [Finding(problem, "Grant it:", ("url",), sql="\n".join(grants))]


# JOINED: To compare an enum, or an extension's type, our SQL names it or its operators. That takes a grant on its sche

_CLOSED_SCHEMAS = """
    WITH RECURSIVE base (oid) AS (
        SELECT unnest(%s::oid[]) UNION SELECT typbasetype FROM base JOIN pg_type USING (oid))
    SELECT DISTINCT nspname FROM base JOIN pg_type USING (oid) JOIN pg_namespace n ON n.oid = typnamespace
     WHERE typtype <> 'd' AND NOT has_schema_privilege(n.oid, 'USAGE') ORDER BY 1
"""


def missing_type_grants(connection: Connection, table: SourceTable, types: TypeCatalog, at: KeyPath) -> list[Finding]:
    compared = {each.type_oid for member, names in _compared(table) for each in member.attributes if each.name in names}
    named = [
        oid for oid in compared if types.get(oid).output == "enum_out" or types.get(oid).operators != BUILT_IN_OPERATORS
    ]
    role = connection.info.user
    return [
        Finding(
            f"Reading {table.title} compares a type of the schema {quote(schema)}, which the role {role} may not use.",
            "Grant it:",
            at,
            sql=f"GRANT USAGE ON SCHEMA {quote(schema)} TO {quote(role)};",
        )
        for (schema,) in (connection.execute(_CLOSED_SCHEMAS, [named]) if named else ())
    ]


def _compared(table: SourceTable) -> Iterator[tuple[SourceTable, Sequence[str]]]:
    yield table, table.key
    if table.document:
        yield table, [each.column for each in table.document.where]
        yield from table.join_sides
        for hops, embed in table.document.paths():
            yield hops[-1].table, [*(each.column for each in embed.where), *(column for column, _ in embed.order)]


# JOINED: What `check` says of a document beyond its plan: queries that Postgres refuses, and joins that lack an index.

_LEADING_COLUMNS = """
    SELECT indrelid, attname FROM pg_index JOIN pg_attribute ON (attrelid, attnum) = (indrelid, indkey[0])
     WHERE indrelid = ANY(%s::oid[]) AND indisvalid AND indpred IS NULL
"""


class JoinSide(NamedTuple):
    oid: int
    schema: str
    name: str
    partitioned: bool
    columns: tuple[str, ...]


def document_findings(
    connection: Connection, root: SourceTable, document: DocumentPart, formats: RowEncoders
) -> Iterator[Finding]:
    at = ("documents", document.name)
    try:
        DocumentSelects(connection, root, document, formats).try_queries()
    except TableLocked:
        yield Finding(f"A table of {root.title} is locked, so its queries were not tried.", "", at, "warning")
    except TableAltered as error:
        # One that points into the query quotes the file, and no row.
        cause = error.__context__.diag if isinstance(error.__context__, psycopg.Error) else None
        reason = cause.message_primary if cause and cause.statement_position else error
        yield Finding(f"Postgres cannot read {root.title}: {reason}.", "Correct its `where`, `join` or `order_by`.", at)

    sides = (JoinSide(each.oid, each.schema, each.name, each.leaves is not None, by) for each, by in root.join_sides)
    yield from missing_indexes(connection, list(sides), at)


def missing_indexes(connection: Connection, sides: Sequence[JoinSide], at: KeyPath) -> Iterator[Finding]:
    """Inner columns find a parent's children, and outer ones find a changed child's parents."""
    indexed = set(connection.execute(_LEADING_COLUMNS, [[side.oid for side in sides]]))
    for oid, schema, name, partitioned, columns in dict.fromkeys(sides):
        if not any((oid, column) in indexed for column in columns):
            concurrently = "" if partitioned else "CONCURRENTLY "
            sql = f"CREATE INDEX {concurrently}ON {quote(schema, name)} ({', '.join(map(quote, columns))});"
            label = display(schema, name)
            problem = f"{label} is joined by {', '.join(columns)} with no index, so each batch reads all of it."
            yield Finding(problem, "Add one:", at, "warning", sql)


# JOINED: `cdc check` for Postgres: all that a reader would stumble over, found without changing anything.


def check(scope: Scope, needed: Collection[str], running: Collection[str], known: Iterable[SourceTable] = ()) -> Survey:
    """`known` are the tables as the reader last saved them."""
    grants: list[Finding] = []
    try:
        with connect(scope) as connection, postgres_errors():
            grants = missing_function_grants(connection)
            findings = grants + _server_findings(connection, scope)
            findings += _wal_findings(connection, scope, bool(running))
            types = TypeCatalog(connection)
            # A known outbox would be excused a column that it has lost.
            inventory = take_inventory(connection, scope, types, (each for each in known if not each.outbox))
            failing = failing_writes(connection, scope, inventory.publication)
            # A reader ends this by itself where it may, so it must not keep one from starting.
            findings[:0] = [
                _failing_finding(each, inventory.publication.made_by_us and not running) for each in failing
            ]
            findings += _publication_findings(inventory, scope)
            findings += table_findings(inventory, scope, failing, needed, running)
            findings += _outbox_findings(scope)
            findings += _withheld_findings(inventory, scope)
            formats = RowEncoders(types, scope.mask_keys)
            for topic, table in inventory.tables.items():
                for each in _query_findings(connection, scope, table, formats):
                    findings.append(replace(each, level="warning") if topic in running else each)
            schemas = {topic: formats.of(table).schema for topic, table in inventory.tables.items()}
            return Survey(findings, schemas, _unique_columns(connection, inventory.tables))
    except CdcError as error:
        return Survey(grants or [Finding.of(error, ("url",))])  # the checks call some of those functions too


def table_findings(
    inventory: TableInventory,
    scope: Scope,
    failing: Iterable[FailingWrites],
    needed: Collection[str] = (),
    running: Collection[str] = (),
) -> list[Finding]:
    findings = list(inventory.misspellings)  # errors even for tables that have run before
    harmed = tuple(f"{each.table} " for each in failing)
    for topic, refused in inventory.refused.items():
        if refused.finding in inventory.misspellings:
            continue
        # A wildcard may pass over a table, unless that leaves the connector nothing to do.
        matters = refused.named or topic in needed or not (inventory.tables or running)
        finding = refused.finding
        if finding.problem.startswith(harmed):  # another finding says that it does
            finding = replace(finding, remedy=finding.remedy.replace(HARM, "").strip())
        if not matters or topic in running:
            finding = replace(finding, problem=f"{finding.problem} It is skipped.", level="warning")
        findings.append(finding)
    findings += [
        replace(finding, level="warning") if topic in running else finding
        for topic, finding in inventory.lacking_before.items()
    ]
    for index in inventory.unused_entries:
        problem = f"No table matches {scope.settings.tables[index].name} yet."
        findings.append(Finding(problem, "Check the spelling, unless one is to come.", ("tables", index), "warning"))
    return findings


def _failing_finding(failing: FailingWrites, is_error: bool = True) -> Finding:
    level: Literal["error", "warning"] = "error" if is_error else "warning"
    return Finding(failing.problem, "This statement ends it:", ("tables",), level, failing.statement)


def source_problem(connection: Connection, scope: Scope, failing: Iterable[FailingWrites]) -> str | None:
    """For `status`: what needs a person, whatever the reader does."""
    findings = [*map(_failing_finding, failing), *_wal_findings(connection, scope, running=False)]
    return "\n".join(str(each) for each in findings if each.level == "error") or None


def _wal_findings(connection: Connection, scope: Scope, running: bool) -> list[Finding]:
    """An error only if a slot must be made. A pipeline that has run starts even then, and its reader waits."""
    if (finding := server_settings.unlimited_wal(connection, scope)) is None:
        return []
    with suppress(CdcError):  # the slot is another database's, which has its own finding
        if (slot := read_slot(connection, scope.slot)) and not slot.lost:
            return [replace(finding, level="warning")]
    return [replace(finding, problem=f"No slot is made: {finding.problem}", level="warning" if running else "error")]


def _withheld_findings(inventory: TableInventory, scope: Scope) -> list[Finding]:
    findings = []
    for table in inventory.tables.values():
        for member, finding in withheld_columns(table):
            entries = scope.entries(member.schema, member.name)
            findings.append(replace(finding, at=("tables", *entries[:1])))
    return list(dict.fromkeys(findings))


def _unique_columns(connection: Connection, tables: Mapping[str, SourceTable]) -> dict[str, list[list[str]]]:
    """A partial index counts too, since a query may well have its condition."""
    query = """SELECT indrelid::int8, json_agg(indkey[0:indnkeyatts - 1]) FROM pg_index
                WHERE indisunique AND indexprs IS NULL AND indrelid = ANY(%s::oid[]) GROUP BY 1"""
    indexes: dict[int, list[list[int]]] = dict(connection.execute(query, [[t.oid for t in tables.values()]]))
    return {
        topic: [
            [each.name for each in table.attributes if each.number in index] for index in indexes.get(table.oid, ())
        ]
        for topic, table in tables.items()
    }


def _server_findings(connection: Connection, scope: Scope) -> list[Finding]:
    def slot_is_usable() -> None:
        if read_slot(connection, scope.slot) is None:
            server_settings.require_free_slot(connection)

    def may_replicate() -> None:
        connect_for_replication(scope, connection).close()

    findings = []
    tests: list[Callable[[], None]] = [
        lambda: server_settings.require_logical_wal(connection),
        lambda: server_settings.require_not_synchronous(connection, scope),
        slot_is_usable,
        may_replicate,
    ]
    for test in tests:
        try:
            test()
        except CdcError as error:
            is_sql = error.remedy.startswith("ALTER ")
            findings.append(
                Finding(error.problem, "Run:", ("url",), sql=error.remedy) if is_sql else Finding.of(error, ("url",))
            )
    if findings:
        return findings
    if (slot := read_slot(connection, scope.slot)) is None:
        findings += filter(None, [patroni_warning(connection, scope.slot)])
    elif slot.lost:
        problem = f"Postgres has invalidated the slot {scope.slot}."
        findings.append(Finding(problem, "The reader will make a new one and refresh every table.", level="warning"))
    return findings


def _query_findings(
    connection: Connection, scope: Scope, table: SourceTable, formats: RowEncoders
) -> Iterable[Finding]:
    if document := table.document:
        grants = missing_type_grants(connection, table, formats.types, ("documents", document.name))
        return grants or document_findings(connection, table, document, formats)
    at = ("outbox", "table") if table.outbox else ("tables", scope.entries(table.schema, table.name)[0])
    return missing_type_grants(connection, table, formats.types, at)


def _outbox_findings(scope: Scope) -> list[Finding]:
    outbox = scope.settings.outbox
    if not (outbox and outbox.topic_prefix.startswith(scope.topic_prefix)):
        return []
    problem = f"Topics that start with {scope.topic_prefix} are kept for events, so no message could be sent."
    return [Finding(problem, "Choose another prefix.", ("outbox", "topic_prefix"))]


def _publication_findings(inventory: TableInventory, scope: Scope) -> list[Finding]:
    publication = inventory.publication
    if publication.oid or publication.can_create():
        return []
    why = (
        "and one that the file names is a DBA's to make"
        if scope.settings.publication
        else "and this role may not create one"
    )
    problem = f"There is no publication {quote(scope.publication)}, {why}."
    return [Finding(problem, "Have a DBA run:", ("publication",), sql=publication.create_sql())]


# JOINED: `cdc plan` for Postgres: what a reader with these settings would publish and read.

# Takes no lock, unlike pg_table_size. A table that was never analysed has no estimate but its live tuples.
_SIZE = """
    SELECT coalesce(sum(greatest(reltuples, pg_stat_get_live_tuples(oid))), 0)::int8,
           coalesce(sum(relpages), 0)::int8 * current_setting('block_size')::int8
      FROM pg_class WHERE oid = ANY(%s::oid[])
"""


def plan(connection: Connection, scope: Scope, saved: Mapping[str, bytes], lost: Collection[str]) -> SourcePlan:
    states = {topic: TableState.decode(topic, data) for topic, data in saved.items()}
    types = TypeCatalog(connection)
    known = [state.table for state in states.values() if is_listed(state.table, scope)]
    inventory = take_inventory(connection, scope, types, known)
    slot, formats, snapshots = read_slot(connection, scope.slot), RowEncoders(types, scope.mask_keys), []
    for topic, table in inventory.tables.items():
        if topic not in states:
            reason = "it is new"
        elif slot is None or slot.lost or topic in lost:
            reason = "its topic is gone" if topic in lost else "the slot is gone"
        else:
            reason = _why_read_again(states[topic], table, scope)
        if reason and not table.outbox:
            rows, size_bytes = one_row(connection, _SIZE, list(table.leaves or [table.oid, *table.children]))
            snapshots.append(PlannedSnapshot(table.title, topic, rows, size_bytes, reason))
    return SourcePlan(
        sorted({each.label for relations in inventory.unpublished.values() for each in relations}),
        sorted(member.sql_name for member in inventory.publication.surplus(inventory.published)),
        snapshots,
        {topic: formats.of(table).schema for topic, table in inventory.tables.items()},
    )


def _why_read_again(state: TableState, table: SourceTable, scope: Scope) -> str:
    if not is_as_configured(state.table, scope):
        return "its settings have changed"
    if not state.streams or table.reads_differently_from(state.table):
        return "it has changed in Postgres"
    if table.children.keys() - state.table.children.keys():
        return "it has a new child table"
    return "that is under way" if state.stale or state.refresh else ""
