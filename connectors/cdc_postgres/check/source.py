"""`cdc check` and `cdc plan` for Postgres: what a reader would stumble over, and what it would do. Changes nothing."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from more_itertools import map_reduce
from msgspec.structs import replace

from cdc import CdcError, FailingWrites, FatalError, Finding, PlannedSnapshot, SourcePlan, SourceStatus, Survey
from cdc.errors import KeyPath
from cdc_postgres.catalog.eligibility import HARM
from cdc_postgres.catalog.hidden_columns import withheld_columns
from cdc_postgres.catalog.inventory import TableInventory, is_as_configured, is_listed, take_inventory
from cdc_postgres.catalog.migrations import reads_differently
from cdc_postgres.catalog.publication import Publication
from cdc_postgres.catalog.tables import SourceTable
from cdc_postgres.catalog.types import TypeCatalog
from cdc_postgres.check.documents import document_findings
from cdc_postgres.connection import PgConnection, connect, connect_for_replication, postgres_errors
from cdc_postgres.identifiers import quote
from cdc_postgres.merged_rows import merged_schemas
from cdc_postgres.reader.state import TableState
from cdc_postgres.replication.slot import blocked_creation, has_reader, patroni_warning, read_slot, unlimited_wal
from cdc_postgres.rows import RowEncoders
from cdc_postgres.scope import MERGE_COLUMNS, Scope, is_member, merged_topic
from cdc_postgres.values import BUILT_IN_OPERATORS

# The functions of Postgres's own that we call. Every role may, unless a DBA or a hosting service has revoked that.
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
_FREE_SLOTS = "SELECT current_setting('max_replication_slots')::int - count(*) FROM pg_replication_slots"
_CLOSED_SCHEMAS = """
    WITH RECURSIVE base (oid) AS (
        SELECT unnest(%s::oid[]) UNION SELECT typbasetype FROM base JOIN pg_type USING (oid))
    SELECT DISTINCT nspname FROM base JOIN pg_type USING (oid) JOIN pg_namespace n ON n.oid = typnamespace
     WHERE typtype <> 'd' AND NOT has_schema_privilege(n.oid, 'USAGE') ORDER BY 1
"""
# A partial index counts too, since a query may well have its condition.
_UNIQUE_INDEXES = """
    SELECT indrelid::int8, json_agg(indkey[0:indnkeyatts - 1]) FROM pg_index
     WHERE indisunique AND indexprs IS NULL AND indrelid = ANY(%s::oid[]) GROUP BY 1
"""
# Takes no lock, unlike pg_table_size. A table that was never analysed has no estimate but its live tuples.
_SIZE = """
    SELECT coalesce(sum(greatest(reltuples, pg_stat_get_live_tuples(oid))), 0)::int8,
           coalesce(sum(relpages), 0)::int8 * current_setting('block_size')::int8
      FROM pg_class WHERE oid = ANY(%s::oid[])
"""


def check(scope: Scope, needed: Collection[str], running: Collection[str], known: Iterable[SourceTable] = ()) -> Survey:
    """`known` are the tables as the reader last saved them."""
    grants: list[Finding] = []
    try:
        with connect(scope) as connection, postgres_errors():
            grants = _missing_function_grants(connection)
            findings = grants + _server_findings(connection, scope) + _wal_findings(connection, scope, bool(running))
            encoders = RowEncoders(TypeCatalog(connection), scope.mask_keys)
            # A known outbox would be excused a column that it has lost.
            inventory = take_inventory(scope, encoders.types, (each for each in known if not each.outbox))
            failing = inventory.publication.failing_writes
            # A reader ends this by itself where it may, so it must not keep one from starting.
            is_error = inventory.publication.made_by_us and not running
            findings[:0] = [_warning_if(not is_error, _failing_finding(each)) for each in failing]
            findings += _publication_findings(inventory.publication, scope)
            findings += _table_findings(inventory, scope, needed, running)
            findings += _outbox_findings(scope)
            findings += _withheld_findings(inventory, scope)
            for topic, table in inventory.tables.items():
                findings += (
                    _warning_if(merged_topic(topic) in running, each)
                    for each in _query_findings(scope, table, encoders)
                )
            schemas = {topic: encoders.of(table).schema for topic, table in inventory.tables.items()}
            scripts = map_reduce(inventory.old_rows_sql, merged_topic, inventory.old_rows_sql.__getitem__, "\n".join)
            return Survey(
                findings, merged_schemas(schemas), _unique_columns(connection, inventory.tables), dict(scripts)
            )
    except CdcError as error:
        return Survey(grants or [Finding.of(error, ("url",))])  # the checks call some of those functions too


def source_status(connection: PgConnection, scope: Scope) -> SourceStatus:
    """Collects the figures for `cdc status`. Their `problem` is what needs a person, whatever the reader does."""
    slot = read_slot(connection, scope.slot)
    inventory = take_inventory(scope, TypeCatalog(connection))
    failing = inventory.publication.failing_writes
    notes = [str(finding) for finding in _table_findings(inventory, scope, (), ())]
    if slot and slot.lost:
        notes.append("Postgres has invalidated the slot. The reader makes a new one and refreshes.")
    reading = has_reader(connection, scope.slot)
    behind, held = (slot.behind_bytes, slot.held_bytes) if slot else (None, None)
    findings = [*map(_failing_finding, failing), *_wal_findings(connection, scope, running=False)]
    problem = "\n".join(str(each) for each in findings if each.level == "error") or None
    obstacle = str(blocked) if (blocked := blocked_creation(connection, scope.slot, slot)) else None
    confirmed = slot.confirmed if slot else None
    return SourceStatus(
        reading,
        behind,
        held,
        notes,
        problem=problem,
        failing_writes=failing,
        obstacle=obstacle,
        confirmed_bytes=confirmed,
    )


def plan(connection: PgConnection, scope: Scope, saved: Mapping[str, bytes], lost: Collection[str]) -> SourcePlan:
    """What a reader with these settings would publish and read."""
    states = {topic: TableState.decode(topic, data) for topic, data in saved.items()}
    types = TypeCatalog(connection)
    known = [state.table for state in states.values() if is_listed(state.table, scope)]
    inventory = take_inventory(scope, types, known)
    slot, encoders, snapshots = read_slot(connection, scope.slot), RowEncoders(types, scope.mask_keys), []
    for topic, table in inventory.tables.items():
        if topic not in states:
            reason = "it is new"
        elif slot is None or slot.lost or merged_topic(topic) in lost:
            reason = "its topic is gone" if merged_topic(topic) in lost else "the slot is gone"
        else:
            reason = _why_read_again(states[topic], table, scope)
        if reason and not table.outbox:
            rows, size_bytes = connection.one_row(_SIZE, _row_holders(table))
            snapshots.append(PlannedSnapshot(table.title, topic, rows, size_bytes, reason))
    return SourcePlan(
        sorted({each.label for relations in inventory.unpublished.values() for each in relations}),
        sorted(member.sql_name for member in inventory.surplus),
        [
            _as_one(each)
            for each in map_reduce(snapshots, lambda each: (merged_topic(each.topic), each.reason)).values()
        ],
        merged_schemas({topic: encoders.of(table).schema for topic, table in inventory.tables.items()}),
    )


def _row_holders(table: SourceTable) -> list[int]:
    """The tables whose size tells that of a snapshot. For a query, those are the ones that give its keys."""
    if not (table.document and (query := table.document.query)):
        return list(table.leaves or [table.oid, *table.children])
    roots = {query.uses[number].oid for number in query.key_sources}
    return [oid for each in table.members if each.oid in roots or not roots for oid in _row_holders(each)]


def _as_one(snapshots: Sequence[PlannedSnapshot]) -> PlannedSnapshot:
    """Those of one topic that have one reason, which are many only if its tables are merged."""
    first, others = snapshots[0], len(snapshots) - 1
    name = f"{first.name} and {others} merged with it" if others else first.name
    rows, size_bytes = sum(each.rows for each in snapshots), sum(each.size_bytes for each in snapshots)
    return PlannedSnapshot(name, merged_topic(first.topic), rows, size_bytes, first.reason)


def _why_read_again(state: TableState, table: SourceTable, scope: Scope) -> str:
    if not is_as_configured(state.table, scope):
        return "its settings have changed"
    if not state.is_live or reads_differently(table, state.table):
        return "it has changed in Postgres"
    if table.children.keys() - state.table.children.keys():
        return "it has a new child table"
    return "its refresh is in progress" if state.stale or state.refresh else ""


def _warning_if(condition: bool, finding: Finding) -> Finding:
    return replace(finding, level="warning") if condition and finding.level == "error" else finding


def _failing_finding(failing: FailingWrites) -> Finding:
    return Finding(failing.problem, "This statement ends it:", ("tables",), sql=failing.statement)


def _server_findings(connection: PgConnection, scope: Scope) -> list[Finding]:
    findings = []
    tests: list[Callable[[], None]] = [
        connection.require_logical_wal,
        lambda: connection.require_not_synchronous(scope),
        lambda: _require_slot(connection, scope),
        lambda: connect_for_replication(scope, connection).close(),
    ]
    for test in tests:
        try:
            test()
        except CdcError as error:
            as_sql = Finding(error.problem, "Run:", ("url",), sql=error.remedy)
            findings.append(as_sql if error.remedy.startswith("ALTER ") else Finding.of(error, ("url",)))
    if findings:
        return findings
    if (slot := read_slot(connection, scope.slot)) is None:
        findings += filter(None, [patroni_warning(connection, scope.slot)])
    elif slot.lost:
        problem = f"Postgres has invalidated the slot {scope.slot}."
        findings.append(Finding(problem, "The reader will make a new one and refresh every table.", level="warning"))
    return findings


def _require_slot(connection: PgConnection, scope: Scope) -> None:
    if read_slot(connection, scope.slot) is None and connection.one_row(_FREE_SLOTS)[0] < 1:
        remedy = "Drop one that is no longer used, or raise max_replication_slots and restart Postgres."
        raise FatalError("Postgres has no replication slot free.", remedy)


def _wal_findings(connection: PgConnection, scope: Scope, running: bool) -> list[Finding]:
    """Reports uncapped WAL, as an error only if a slot must be made. A pipeline that has run starts, and waits."""
    if (finding := unlimited_wal(connection, scope)) is None:
        return []
    with suppress(CdcError):  # the slot is another database's, which has its own finding
        if (slot := read_slot(connection, scope.slot)) and not slot.lost:
            return [replace(finding, level="warning")]
    return [replace(finding, problem=f"No slot is made: {finding.problem}", level="warning" if running else "error")]


def _missing_function_grants(connection: PgConnection) -> list[Finding]:
    if not (refused := connection.execute(_REFUSED, [_CALLED]).fetchall()):
        return []
    role = connection.info.user
    problem = f"The role {role} may not call {', '.join(name for name, _ in refused)}, which the reader needs."
    grants = (f"GRANT EXECUTE ON FUNCTION pg_catalog.{signature} TO {quote(role)};" for _, signature in refused)
    return [Finding(problem, "Grant it:", ("url",), sql="\n".join(grants))]


def _publication_findings(publication: Publication, scope: Scope) -> Iterator[Finding]:
    if not (publication.oid or publication.can_create()):
        named = scope.settings.publication
        why = "one that the file names is a DBA's to make" if named else "this role may not create one"
        problem = f"There is no publication {quote(scope.publication)}, and {why}."
        yield Finding(problem, "Have a DBA run:", ("publication",), sql=publication.create_sql())


def _table_findings(
    inventory: TableInventory, scope: Scope, needed: Collection[str], running: Collection[str]
) -> Iterator[Finding]:
    yield from inventory.misspellings  # errors even for tables that have run before
    harmed = tuple(f"{each.table} " for each in inventory.publication.failing_writes)
    for topic, refused in inventory.refused.items():
        if (finding := refused.finding) in inventory.misspellings:
            continue
        # A wildcard may pass over a table, unless that leaves the connector nothing to do.
        matters = refused.named or merged_topic(topic) in needed or not (inventory.tables or running)
        if finding.problem.startswith(harmed):  # another finding says that its writes fail already
            finding = replace(finding, remedy=finding.remedy.replace(HARM, "").strip())
        if not matters or merged_topic(topic) in running:
            finding = replace(finding, problem=f"{finding.problem} It is skipped.", level="warning")
        yield finding
    yield from (
        _warning_if(merged_topic(topic) in running, finding) for topic, finding in inventory.lacking_before.items()
    )
    for index in inventory.unused_entries:
        problem = f"No table matches {scope.settings.tables[index].name} yet."
        yield Finding(problem, "Check the spelling, unless it will be created later.", ("tables", index), "warning")


def _outbox_findings(scope: Scope) -> Iterator[Finding]:
    if (outbox := scope.settings.outbox) and outbox.topic_prefix.startswith(scope.topic_prefix):
        problem = f"Topics that start with {scope.topic_prefix} are kept for events, so no message could be sent."
        yield Finding(problem, "Choose another prefix.", ("outbox", "topic_prefix"))


def _withheld_findings(inventory: TableInventory, scope: Scope) -> Iterable[Finding]:
    return dict.fromkeys(
        replace(finding, at=("tables", *scope.entries(member.schema, member.name)[:1]))
        for table in inventory.tables.values()
        for member, finding in withheld_columns(table)
    )


def _query_findings(scope: Scope, table: SourceTable, encoders: RowEncoders) -> Iterable[Finding]:
    if document := table.document:
        at: KeyPath = ("documents", document.name)
        return list(_missing_type_grants(table, encoders.types, at)) or document_findings(table, document, encoders)
    at = ("outbox", "table") if table.outbox else ("tables", scope.entries(table.schema, table.name)[0])
    return _missing_type_grants(table, encoders.types, at)


def _missing_type_grants(table: SourceTable, types: TypeCatalog, at: KeyPath) -> Iterator[Finding]:
    """To compare an enum or an extension's type, SQL names it or its operators. That takes a grant on its schema."""
    oids = {each.type_oid for member, names in _compared(table) for each in member.attributes if each.name in names}
    typed = ((oid, types.get(oid)) for oid in oids)
    named = [oid for oid, each in typed if each.output == "enum_out" or each.operators != BUILT_IN_OPERATORS]
    role = types.connection.info.user
    for (name,) in types.connection.execute(_CLOSED_SCHEMAS, [named]) if named else ():
        schema = quote(name)
        problem = f"Reading {table.title} compares a type of the schema {schema}, which the role {role} may not use."
        yield Finding(problem, "Grant it:", at, sql=f"GRANT USAGE ON SCHEMA {schema} TO {quote(role)};")


def _compared(table: SourceTable) -> Iterator[tuple[SourceTable, Sequence[str]]]:
    yield table, table.key
    if table.document:
        yield table, [each.column for each in table.document.where]
        yield from table.join_sides
        for hops, embed in table.document.paths():
            yield hops[-1].table, [*(each.column for each in embed.where), *(column for column, _ in embed.order)]


def _unique_columns(connection: PgConnection, tables: Mapping[str, SourceTable]) -> dict[str, list[list[str]]]:
    indexes = dict(connection.execute(_UNIQUE_INDEXES, [[each.oid for each in tables.values()]]).fetchall())
    found: dict[str, list[list[str]]] = {}
    for topic, table in tables.items():
        origin = MERGE_COLUMNS if is_member(topic) else ()
        own = [
            [*origin, *(a.name for a in table.attributes if a.number in each)] for each in indexes.get(table.oid, ())
        ]
        found[merged_topic(topic)] = [each for each in found.get(merged_topic(topic), own) if each in own]  # in all
    return found
