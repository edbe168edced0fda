"""What `cdc check` says of a document: how changes reach it, what that needs, and what would be slow or wrong."""

from collections.abc import Iterator, Sequence
from typing import Any

import psycopg
from more_itertools import unique_everseen

from cdc import Finding
from cdc.errors import KeyPath
from cdc_postgres.catalog.documents.analysis import unlisted_table
from cdc_postgres.catalog.documents.routes import Route
from cdc_postgres.catalog.tables import DocumentPart, PgRelation, SourceTable
from cdc_postgres.connection import PgConnection
from cdc_postgres.documents.nested import DocumentSelects, selects_of
from cdc_postgres.documents.queries import NO_KEY, REPEATED_KEY, KeysUnknown, QuerySelects
from cdc_postgres.documents.sql_runner import WRITES
from cdc_postgres.identifiers import display, quote
from cdc_postgres.rows import NULL_KEY, RowEncoders, UnsendableRow
from cdc_postgres.selects import TableAltered, TableLocked
from cdc_postgres.tracer.paths import Term

SAMPLE = 100
LARGE_ROWS = 1000  # below that, reading a whole table is often the best plan

_LEADING_COLUMNS = """
    SELECT indrelid, attname FROM pg_index JOIN pg_attribute ON (attrelid, attnum) = (indrelid, indkey[0])
     WHERE indrelid = ANY(%s::oid[]) AND indisvalid AND indpred IS NULL
"""
_LARGE = """
    SELECT oid, relname FROM pg_class WHERE oid = ANY(%s::oid[])
       AND greatest(reltuples, pg_stat_get_live_tuples(oid)) >= %s
"""

JoinSide = tuple[SourceTable | PgRelation, tuple[str, ...]]  # a table, and the columns by which it is joined


def document_findings(table: SourceTable, document: DocumentPart, encoders: RowEncoders) -> Iterator[Finding]:
    at, selects = ("documents", document.name), selects_of(table, encoders)
    assert isinstance(selects, DocumentSelects | QuerySelects)
    routes = list(selects.routes.values())
    connection = encoders.types.connection
    indexes = [*missing_indexes(connection, _sides(table, routes), at), *_missing_array_indexes(connection, routes, at)]
    try:
        selects.try_queries()
        if any(part.sql for part in document.parts()):
            yield Finding(f"How changes reach {table.title}:", "\n".join(_explained(routes)), at, "note")
            yield from _pathless_findings(document, routes, selects.estimate(None), at)
            yield from _sample_findings(table, selects, at)
            yield from _plan_findings(connection, table, selects, indexes, at)
    except TableLocked:
        yield Finding(f"A table of {table.title} is locked, so its queries were not tried.", "", at, "warning")
    except TableAltered as error:
        # One that points into the query quotes the file, and no row.
        cause = error.__context__.diag if isinstance(error.__context__, psycopg.Error) else None
        reason = cause.message_primary if cause and cause.statement_position else error
        remedy = "Correct its `key`, or its query." if document.query else "Correct its `where`, `join` or `order_by`."
        yield Finding(f"Postgres cannot read {table.title}: {str(reason).rstrip('.')}.", remedy, at)
    yield from indexes


def missing_indexes(
    connection: PgConnection, sides: Sequence[JoinSide], at: KeyPath, method: str = ""
) -> Iterator[Finding]:
    """Inner columns find a parent's children, and outer ones find a changed child's parents."""
    indexed = set(connection.execute(_LEADING_COLUMNS, [[table.oid for table, _ in sides]]))
    for table, columns in unique_everseen(sides, key=lambda side: (side[0].oid, side[1])):
        if not any((table.oid, column) in indexed for column in columns):
            concurrently, name = "" if table.partitioned else "CONCURRENTLY ", quote(table.schema, table.name)
            sql = f"CREATE INDEX {concurrently}ON {name} {method}({', '.join(map(quote, columns))});"
            problem = f"{table.label} is joined by {', '.join(columns)} with no index, so each batch reads all of it."
            yield Finding(problem, "Add one:", at, "warning", sql)


def _missing_array_indexes(connection: PgConnection, routes: Sequence[Route], at: KeyPath) -> Iterator[Finding]:
    joins = (join for route in routes for join in route.joins)
    arrays = [(before, outer.columns) for before, step in joins for outer, _ in step.pairs if outer.elements]
    return missing_indexes(connection, arrays, at, "USING gin ")


def _sides(table: SourceTable, routes: Sequence[Route]) -> list[JoinSide]:
    """The plain columns by which rows are looked up: at each end of each join, and in the roots of a query."""
    terms: list[tuple[SourceTable, Sequence[Term]]] = []
    for route in routes:
        terms += [(route.root, route.key)] if route.root is not table else []
        for before, step in route.joins:
            terms += [(before, [outer for outer, _ in step.pairs]), (step.table, [inner for _, inner in step.pairs])]
    sides = (
        (each, tuple(dict.fromkeys(term.columns[0] for term in listed if term.is_column))) for each, listed in terms
    )
    return [(each, columns) for each, columns in sides if columns]


def _explained(routes: Sequence[Route]) -> Iterator[str]:
    pathless = {each.table.oid for each in routes if not each.key}
    for route in unique_everseen(routes, key=lambda each: (each.table.oid, each.table.oid in pathless or _way(each))):
        if route.table.oid in pathless:
            yield f"{route.table.label}: by reading all documents again."
            continue
        logged = f" Its replica identity must hold {', '.join(dict.fromkeys(route.leads))}." if route.needs_old else ""
        yield f"{route.table.label}: {_way(route)}.{logged}"


def _way(route: Route) -> str:
    if not route.steps:
        return f"its row gives the key, {', '.join(_spelt(route.root, term) for term in route.key)}"

    def equality(before: SourceTable, outer: Term, table: SourceTable, inner: Term) -> str:
        one, other = _spelt(table, inner), _spelt(before, outer)
        return f"{other} = {one}" if inner.elements else f"{one} = {other}"

    joins = (
        " and ".join(equality(before, outer, step.table, inner) for outer, inner in step.pairs)
        for before, step in reversed(list(route.joins))
    )
    return f"by {', then '.join(joins)}"


def _spelt(table: SourceTable, term: Term) -> str:
    text = term.sql.format(*(display(table.name, column) for column in term.columns))
    return f"ANY ({text})" if term.elements else text


def _pathless_findings(document: DocumentPart, routes: Sequence[Route], count: int, at: KeyPath) -> Iterator[Finding]:
    if not (labels := sorted({route.table.label for route in routes if not route.key})):
        return
    obstacle = next((each.not_understood for part in document.parts() for each in part.sql if each.not_understood), "")
    remedy = (
        f"Headrace cannot trace the SQL, since it has {obstacle}. Reword that."
        if obstacle
        else "That suits a table that seldom changes. For a busy one, join it to the key by equalities."
    )
    amount = f"about {count:,}" if count else "of a number that ANALYZE will tell"
    problem = f"Each change to {' or '.join(labels)} reads all documents again, {amount}."
    yield Finding(problem, remedy, at, "warning")


def _sample_findings(table: SourceTable, selects: DocumentSelects | QuerySelects, at: KeyPath) -> Iterator[Finding]:
    """Reads the first documents. What is wrong with later ones shows as dead letters."""
    try:
        rows = selects.first(SAMPLE)
    except KeysUnknown as failure:  # one bad row must not keep the other tables from starting
        rows = []
        yield Finding(f"Headrace cannot update {table.title} for now.", str(failure), at, "warning")
    if selects.runner.unlisted:
        yield Finding(*unlisted_table(selects.runner.unlisted, f"The SQL of {table.title}"), at)
        return
    failures: dict[str, bytes] = {}
    for row in rows:
        try:
            selects.encoder.row(row)
        except UnsendableRow as reason:
            failures.setdefault(str(reason), selects.encoder.key(row))
    for text, key in failures.items():
        problem, _, remedy = text.partition(". ")
        which = "" if key == NULL_KEY else f"{key.decode()}: "
        yield Finding(
            f"{which}{problem}.", remedy, at, "error" if text in (REPEATED_KEY, NO_KEY, WRITES) else "warning"
        )


def _plan_findings(
    connection: PgConnection,
    table: SourceTable,
    selects: DocumentSelects | QuerySelects,
    indexes: Sequence[Finding],
    at: KeyPath,
) -> Iterator[Finding]:
    with selects.runner.locked():
        plans = [selects.runner.plan(query, by_index=True) for query in selects.lookups()]
    labels = {oid: member.label for member in table.members for oid in (member.oid, *member.parts)}
    large = {name: labels[oid] for oid, name in connection.execute(_LARGE, [list(labels), LARGE_ROWS])}
    scanned = {large[name] for plan in plans for name in _read_whole(plan) if name in large}
    if unexplained := sorted(scanned - {each.problem.partition(" is joined")[0] for each in indexes}):
        yield Finding(
            f"Reading a single document reads all of {' and '.join(unexplained)}.",
            "Index what the SQL looks its rows up by. No key reaches into a CTE that is used twice, "
            "a window over all rows, or a LIMIT.",
            at,
            "warning",
        )


def _read_whole(node: dict[str, Any]) -> Iterator[str]:
    """The tables that a plan reads from end to end."""
    is_full_index_scan = node["Node Type"] in ("Index Scan", "Index Only Scan") and "Index Cond" not in node
    is_full_bitmap = node["Node Type"] == "Bitmap Heap Scan" and "Recheck Cond" not in node
    if node["Node Type"] == "Seq Scan" or is_full_index_scan or is_full_bitmap:
        yield node["Relation Name"]
    for child in node.get("Plans", ()):
        yield from _read_whole(child)
