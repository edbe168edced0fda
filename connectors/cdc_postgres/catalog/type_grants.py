"""To compare an enum, or an extension's type, our SQL names it or its operators. That takes a grant on its schema."""

from collections.abc import Iterator, Sequence

from cdc import Finding
from cdc.finding import Place
from cdc_postgres.catalog.table import Table
from cdc_postgres.connection import Connection
from cdc_postgres.identifiers import quote
from cdc_postgres.values.types import BUILT_IN_OPERATORS, Types

_CLOSED_SCHEMAS = """
    WITH RECURSIVE base (oid) AS (
        SELECT unnest(%s::oid[]) UNION SELECT typbasetype FROM base JOIN pg_type USING (oid))
    SELECT DISTINCT nspname FROM base JOIN pg_type USING (oid) JOIN pg_namespace n ON n.oid = typnamespace
     WHERE typtype <> 'd' AND NOT has_schema_privilege(n.oid, 'USAGE') ORDER BY 1
"""


def missing_type_grants(connection: Connection, table: Table, types: Types, at: Place) -> list[Finding]:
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


def _compared(table: Table) -> Iterator[tuple[Table, Sequence[str]]]:
    yield table, table.key
    if table.document:
        yield table, [each.column for each in table.document.where]
        yield from table.join_sides
        for hops, embed in table.document.paths():
            yield hops[-1].table, [*(each.column for each in embed.where), *(column for column, _ in embed.order)]
