"""What `check` says of a document beyond its plan: queries that Postgres refuses, and joins that lack an index."""

from collections.abc import Iterator

from cdc import Finding
from cdc_postgres.catalog.table import Part, Table
from cdc_postgres.connection import Connection
from cdc_postgres.documents.selects import DocumentSelects
from cdc_postgres.identifiers import quote
from cdc_postgres.reading.formats import Formats
from cdc_postgres.reading.queries import Altered, Locked

_LEADING_COLUMNS = """
    SELECT indrelid, attname FROM pg_index JOIN pg_attribute ON (attrelid, attnum) = (indrelid, indkey[0])
     WHERE indrelid = ANY(%s::oid[]) AND indisvalid AND indpred IS NULL
"""


def document_findings(connection: Connection, root: Table, document: Part, formats: Formats) -> Iterator[Finding]:
    at = ("documents", document.name)
    try:
        DocumentSelects(connection, root, document, formats).try_queries()
    except Locked:
        yield Finding(f"A table of {root.title} is locked, so its queries were not tried.", "", at, "warning")
    except Altered as reason:
        yield Finding(f"Postgres cannot read {root.title}: {reason}.", "Correct its `where`, `join` or `order_by`.", at)

    indexed = set(connection.execute(_LEADING_COLUMNS, [root.oids]))
    # Inner columns find a parent's children, and outer ones find a changed child's parents.
    sides = {(table.oid, columns): table for table, columns in root.join_sides}
    for (oid, columns), table in sides.items():
        if not any((oid, column) in indexed for column in columns):
            concurrently = "CONCURRENTLY " if table.leaves is None else ""
            sql = f"CREATE INDEX {concurrently}ON {quote(table.schema, table.name)} ({', '.join(map(quote, columns))});"
            problem = f"{table.label} is joined by {', '.join(columns)} with no index, so each batch reads all of it."
            yield Finding(problem, "Add one:", at, "warning", sql)
