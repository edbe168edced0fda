"""The form of a document's query that is run once some row has failed, so that the other keys' rows can be had."""

from collections.abc import Collection, Sequence
from functools import cached_property

import psycopg

from cdc_postgres.catalog.documents.analysis import column_facts
from cdc_postgres.catalog.tables import SourceTable, TableColumn
from cdc_postgres.catalog.types import TypeCatalog
from cdc_postgres.documents.joins import literal_or_null
from cdc_postgres.documents.sql_runner import SqlRunner
from cdc_postgres.rows import Values
from cdc_postgres.tracer.paths import RelationFacts
from cdc_postgres.tracer.tokens import without_final_semicolon

_WANTED = '"$wanted"'
_INTEGERS = ("int2out", "int4out", "int8out")
_DEFINITION = """
    SELECT CASE relkind WHEN 'v' THEN pg_get_viewdef(c.oid) END
      FROM unnest(%s::name[]) WITH ORDINALITY path (schema, place) JOIN pg_namespace n ON nspname = schema
      JOIN pg_class c ON (relnamespace, relname) = (n.oid, %s::name) ORDER BY place LIMIT 1
"""


class IsolatedSql:
    """A query as tracer/isolation.py rewrites it. Use it within `SqlRunner.locked`, which keeps its views as they are.

    `key` and `filtered` are columns of its result, each with its place there as its number.
    """

    def __init__(
        self,
        runner: SqlRunner,
        types: TypeCatalog,
        tables: Sequence[SourceTable],
        text: str,
        key: Sequence[TableColumn],
        filtered: Collection[TableColumn] = (),
    ) -> None:
        self._runner = runner
        self._types = types
        self._tables = tables
        self._original = text
        self._key = key
        self._filtered = filtered

    def rows(self, keys: Sequence[Values]) -> str:
        """An item for a FROM. In the rows of other keys than these, only the key and the filtered columns are right."""
        return self._rows(self._text, keys)

    @cached_property
    def _text(self) -> str:
        from cdc_postgres.tracer import isolation  # sqlglot is slow to import

        flat = isolation.with_views_inlined(self._original, self._definition)
        tables = [RelationFacts(t.oid, t.schema, t.name, column_facts(t.attributes, self._types)) for t in self._tables]
        key, filtered = ([each.number - 1 for each in columns] for columns in (self._key, self._filtered))
        guarded = isolation.with_guards(flat, tables, self._runner.search_path, key, filtered, self._is_wanted)
        return next(filter(self._is_valid, map(isolation.with_ctes_inlined, (guarded, flat))), self._original)

    def _definition(self, schema: str | None, name: str) -> str | None:
        schemas = [schema] if schema else list(self._runner.search_path)
        found = self._types.connection.execute(_DEFINITION, [schemas, name]).fetchone()
        return without_final_semicolon(found[0]) if found and found[0] else None

    def _is_wanted(self, expressions: Sequence[str]) -> str:
        """Compares as the result's own column would, whatever type an arm of a union has."""
        conditions = []
        for number, (sql, column) in enumerate(zip(expressions, self._key, strict=True), 1):
            pg_type = self._types.get(column.type_oid)
            value = f"({sql})" if pg_type.output in _INTEGERS else f"({sql})::{pg_type.name}"
            value += f" COLLATE {column.collation}" if column.collation else ""
            conditions.append(f"{value} {pg_type.operators.equal} ANY (SELECT column{number} FROM {_WANTED})")
        return " AND ".join(conditions)

    def _is_valid(self, text: str) -> bool:
        try:
            self._runner.plan(f"SELECT * FROM {self._rows(text, [])} t")
        except (psycopg.ProgrammingError, psycopg.NotSupportedError, psycopg.DataError):
            self._types.connection.execute("ROLLBACK TO locked")
            return False
        return True

    def _rows(self, text: str, keys: Sequence[Values]) -> str:
        # The first row matches nothing, and gives the others their types.
        rows = [", ".join(f"NULL::{self._types.get(each.type_oid).name}" for each in self._key)]
        rows += [", ".join(map(literal_or_null, key)) for key in keys]
        return f"(WITH {_WANTED} AS (VALUES ({'), ('.join(rows)})) SELECT * FROM (\n{text}\n) t)"
