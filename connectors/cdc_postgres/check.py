"""`cdc check` for Postgres: all that a reader would stumble over, found without changing anything."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Literal

from msgspec.structs import replace

from cdc import CdcError, FailingWrites, Finding, Survey
from cdc_postgres import server_settings
from cdc_postgres.catalog.failing_writes import failing_writes
from cdc_postgres.catalog.function_grants import missing_function_grants
from cdc_postgres.catalog.inventory import Inventory, take_inventory
from cdc_postgres.catalog.judge import HARM
from cdc_postgres.catalog.table import Table
from cdc_postgres.catalog.type_grants import missing_type_grants
from cdc_postgres.catalog.withholding import withheld_columns
from cdc_postgres.connection import Connection, connect, connect_for_replication, postgres_errors
from cdc_postgres.documents.advice import document_findings
from cdc_postgres.identifiers import quote
from cdc_postgres.patroni import patroni_warning
from cdc_postgres.reading.formats import Formats
from cdc_postgres.scope import Scope
from cdc_postgres.stream.slot import read_slot
from cdc_postgres.values.types import Types


def check(scope: Scope, needed: Collection[str], running: Collection[str], known: Iterable[Table] = ()) -> Survey:
    """`known` are the tables as the reader last saved them."""
    grants: list[Finding] = []
    try:
        with connect(scope) as connection, postgres_errors():
            grants = missing_function_grants(connection)
            findings = grants + _server_findings(connection, scope)
            findings += _wal_findings(connection, scope, bool(running))
            types = Types(connection)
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
            formats = Formats(types, scope.mask_keys)
            for topic, table in inventory.tables.items():
                for each in _query_findings(connection, scope, table, formats):
                    findings.append(replace(each, level="warning") if topic in running else each)
            schemas = {topic: formats.of(table).schema for topic, table in inventory.tables.items()}
            return Survey(findings, schemas, _unique_columns(connection, inventory.tables))
    except CdcError as error:
        return Survey(grants or [Finding.of(error, ("url",))])  # the checks call some of those functions too


def table_findings(
    inventory: Inventory,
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


def _withheld_findings(inventory: Inventory, scope: Scope) -> list[Finding]:
    findings = []
    for table in inventory.tables.values():
        for member, finding in withheld_columns(table):
            entries = scope.entries(member.schema, member.name)
            findings.append(replace(finding, at=("tables", *entries[:1])))
    return list(dict.fromkeys(findings))


def _unique_columns(connection: Connection, tables: Mapping[str, Table]) -> dict[str, list[list[str]]]:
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


def _query_findings(connection: Connection, scope: Scope, table: Table, formats: Formats) -> Iterable[Finding]:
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


def _publication_findings(inventory: Inventory, scope: Scope) -> list[Finding]:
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
