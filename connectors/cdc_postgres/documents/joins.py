"""Writes the SQL of a document's joins, filters and routes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

from cdc.view_settings import Condition
from cdc_postgres.catalog.documents.routes import Route
from cdc_postgres.catalog.tables import DocumentPart, JoinHop, SourceTable, TableColumn
from cdc_postgres.catalog.types import TypeCatalog
from cdc_postgres.identifiers import quote
from cdc_postgres.rows import Values
from cdc_postgres.selects import comparable, literal, typed
from cdc_postgres.tracer.paths import Term
from cdc_postgres.values import BUILT_IN_OPERATORS, PgType, pinned_text

JoinValues = Sequence[bytes]

_KEYS = '"$keys"'  # an alias that no table of the user's SQL has
_IDS = ("int2out", "int4out", "int8out", "uuid_out")  # whose text needs no quotes in an array


@dataclass(frozen=True)
class _Operand:
    """A column in a query, with what decides how it compares."""

    sql: str
    type: PgType
    attribute: TableColumn

    def equals(self, other: "_Operand") -> str:
        """The condition that joins them. `self` is the side to be found by its index."""
        # An extension's `=` is in its own schema, and without it two citext values would be compared as text.
        operator = self.type.operators.equal if self.type.operators == other.type.operators else "="
        return f"{self.sql} {operator} {other.sql}{_collate(self.attribute, other.attribute)}"


class DocumentSql:
    """Writes a document's joins and filters. The root table is `t`, and those along a path are `t1`, `t2` and so on."""

    def __init__(self, types: TypeCatalog) -> None:
        self._types = types

    def filter(self, conditions: Iterable[Condition], tables: dict[str, SourceTable]) -> str:
        """`tables` are by alias. A column is that of the last one that has it."""
        return " AND ".join(["true", *(_test(self._find(each.column, tables), each) for each in conditions)])

    def children(
        self, embed: DocumentPart, outer: SourceTable, columns: Sequence[str], values: Sequence[Values]
    ) -> str:
        """An embed's rows for these values of the outer table, in order. Each starts with their number, from 1."""
        hops = embed.hops
        tables = {f"t{number}": hop.table for number, hop in enumerate(hops, 1)}
        own, table = f"t{len(hops)}", hops[-1].table
        listed, terms = self._numbered(outer, hops[0].outer, values)
        order = [self._find(column, tables).sql + (" DESC" if descends else "") for column, descends in embed.order]
        order += [f"{own}.{quote(column)}" for column in table.key]
        return (
            f"SELECT {', '.join(['k.column1', *(f'{own}.{quote(column)}' for column in columns)])} "
            f"FROM {listed}, {_from(hops)} "
            f"WHERE {_equal(self._terms('t1', hops[0].table, hops[0].inner), terms)} AND {self._chain(hops)} "
            f"AND {self.filter(embed.where, tables)} ORDER BY 1, {', '.join(order)}"
        )

    def fields(self, part: DocumentPart, table: SourceTable, keys: Iterable[Values]) -> str:
        """The fields of the rows with these keys, in order. Each starts with its key's number."""
        listed, terms = self._keys(table, keys)
        return f"SELECT {key_column(0)}, f.* FROM {listed}, {self._lateral_fields(part, table, terms)} ORDER BY 1"

    def with_fields(self, rows: str, columns: Sequence[str | None], part: DocumentPart, table: SourceTable) -> str:
        """Adds the fields to each row of a query over their table, whose order stays. `columns` are the query's."""
        terms = [self._term(key_column(columns.index(name)), table, name) for name in table.key]
        return f"SELECT * FROM ({rows}) {keys_alias(len(columns))}, {self._lateral_fields(part, table, terms)}"

    def all_fields(self, part: DocumentPart, table: SourceTable) -> str:
        """A query for the key and the fields of every row."""
        listed = [*(quote(table.name, name) for name in table.key), *(f"(\n{each.text}\n)" for each in part.fields)]
        return f"SELECT {', '.join(f'{sql} AS c{n}' for n, sql in enumerate(listed))} FROM {table.sql_name}"

    def fields_among(self, rows: str, part: DocumentPart, table: SourceTable, keys: Iterable[Values]) -> str:
        """Like `fields`, from the rows of `all_fields`."""
        listed, terms = self._keys(table, keys)
        own = [self._term(f"t.c{number}", table, name) for number, name in enumerate(table.key)]
        columns = ", ".join(f"t.c{len(own) + number}" for number in range(len(part.fields)))
        row = f"SELECT {columns} FROM {rows} t WHERE {_equal(own, terms)} OFFSET 0"
        return f"SELECT {key_column(0)}, f.* FROM {listed}, LATERAL ({row}) f ORDER BY 1"

    def reaching(self, route: Route, values: Iterable[JoinValues]) -> str:
        """A condition on a route's root: that it leads to a row of its last table with these values.

        That table is not read, since its row may be gone. No filter applies, since a row may just have left it.
        """
        listed, terms = self._values(route.table, route.leads, values)
        between = [(f"t{number}", step.table) for number, step in enumerate(route.steps[:-1], 1)]
        rows: list[Callable[[str], _Operand]] = [
            *(partial(self._find, tables={alias: table}) for alias, table in [("t", route.root), *between]),
            dict(zip(route.leads, terms, strict=True)).__getitem__,
        ]
        conditions = (
            _joins(outer, list(map(before, outer.columns)), inner, list(map(after, inner.columns)))
            for step, before, after in zip(route.steps, rows, rows[1:], strict=False)
            for outer, inner in step.pairs
        )
        sources = ", ".join([*(f"{table.sql_rows} {alias}" for alias, table in between), listed])
        return f"EXISTS (SELECT FROM {sources} WHERE {' AND '.join(conditions)})"

    def along(self, route: Route) -> tuple[str, str]:
        """All of a route's tables for a FROM, and the condition that leads from its root to the last of them."""
        tables = {"t": route.root, **{f"t{number}": step.table for number, step in enumerate(route.steps, 1)}}
        rows = [partial(self._find, tables={alias: table}) for alias, table in tables.items()]
        conditions = (
            _joins(inner, list(map(after, inner.columns)), outer, list(map(before, outer.columns)))
            for step, before, after in zip(route.steps, rows, rows[1:], strict=False)
            for outer, inner in step.pairs
        )
        sources = ", ".join(f"{table.sql_rows} {alias}" for alias, table in tables.items())
        return sources, " AND ".join(["true", *conditions])

    def changed_roots(self, route: Route, values: Iterable[JoinValues]) -> str:
        """These values of a root's own columns, as rows for a FROM."""
        listed, _ = self._values(route.table, route.leads, values)
        columns = {name: f"column{number} AS {quote(name)}" for number, name in enumerate(route.leads, 2)}
        return f"(SELECT {', '.join(columns.values())} FROM {listed} WHERE column1 >= 0)"

    def key_of(self, route: Route, result: SourceTable) -> str:
        """The select list that makes the key of a query's result from a row `t` of a route's root."""
        listed = []
        for term, key in zip(route.key, self._terms("t", result, result.key), strict=True):
            own = self._terms("t", route.root, term.columns)
            sql = term.sql.format(*(each.sql for each in own))
            # Integers compare across their sizes, and a cast would keep their index from being used.
            if not (term.is_column and {own[0].type.output, key.type.output} <= {"int2out", "int4out", "int8out"}):
                sql = f"({sql})::{key.type.name}"
            if own and key.attribute.collation:  # so that all of a union's arms are in one order
                sql += f" COLLATE {key.attribute.collation}"
            listed.append(f"{sql} AS {quote(key.attribute.name)}")
        return ", ".join(listed)

    def _lateral_fields(self, part: DocumentPart, table: SourceTable, key: Sequence[_Operand]) -> str:
        own = self._terms(quote(table.name), table, table.key)
        expressions = ", ".join(f"(\n{field.text}\n)" for field in part.fields)
        return f"LATERAL (SELECT {expressions} FROM {table.sql_name} WHERE {_equal(own, key)} OFFSET 0) f"

    def _chain(self, hops: Sequence[JoinHop]) -> str:
        joins = (
            _equal(self._terms(f"t{n + 1}", hop.table, hop.inner), self._terms(f"t{n}", hops[n - 1].table, hop.outer))
            for n, hop in enumerate(hops[1:], 1)
        )
        return " AND ".join(["true", *joins])

    def _numbered(
        self, table: SourceTable, columns: Sequence[str], values: Sequence[Values]
    ) -> tuple[str, list[_Operand]]:
        """Like `_values`, numbered from 1. An array of ids costs both sides far less than a list of rows."""
        term = self._term("k.column2", table, columns[0])
        if len(columns) > 1 or term.type.output not in _IDS:
            return self._values(table, columns, values, first=1)
        ids = literal(b"{%b}" % b",".join(filter(None, chain.from_iterable(values))))
        return f"unnest({ids}::{term.type.name}[]) WITH ORDINALITY k (column2, column1)", [term]

    def _values(
        self, table: SourceTable, columns: Sequence[str], values: Iterable[Values], first: int = 0
    ) -> tuple[str, list[_Operand]]:
        terms = [self._term(f"k.column{index}", table, column) for index, column in enumerate(columns, 2)]
        return f"{_numbered_rows(table, columns, values, first)} k", terms

    def _keys(self, table: SourceTable, keys: Iterable[Values]) -> tuple[str, list[_Operand]]:
        """Like `_values`, where a field can see them."""
        terms = [self._term(key_column(place), table, column) for place, column in enumerate(table.key, 1)]
        return f"{_numbered_rows(table, table.key, keys, 0)} {keys_alias(1 + len(terms))}", terms

    def _terms(self, alias: str, table: SourceTable, columns: Iterable[str]) -> list[_Operand]:
        return [self._find(column, {alias: table}) for column in columns]

    def _find(self, column: str, tables: dict[str, SourceTable]) -> _Operand:
        alias, table = next(each for each in reversed(tables.items()) if each[1].attribute(column))
        return self._term(f"{alias}.{quote(column)}", table, column)

    def _term(self, sql: str, table: SourceTable, column: str) -> _Operand:
        attribute = next(each for each in table.attributes if each.name == column)
        pg_type = self._types.get(attribute.type_oid)
        return _Operand(comparable(sql, pg_type), pg_type, attribute)


def keys_alias(width: int) -> str:
    """Names rows that the user's SQL can see. Postgres would take its `to_jsonb(c1)` to mean an outer column `c1`."""
    return f"{_KEYS} ({', '.join(quote(f'${place}') for place in range(width))})"


def key_column(place: int) -> str:
    return f'{_KEYS}."${place}"'


def _numbered_rows(table: SourceTable, columns: Sequence[str], values: Iterable[Values], first: int) -> str:
    # The first row matches nothing, and gives the others their types.
    rows = [f"(-1, {', '.join(typed('NULL', table, column) for column in columns)})"]
    rows += [f"({number}, {', '.join(map(literal_or_null, texts))})" for number, texts in enumerate(values, first)]
    return f"(VALUES {', '.join(rows)})"


def literal_or_null(text: bytes | None) -> str:
    return "NULL" if text is None else literal(text)


def _joins(outer: Term, sought: Sequence[_Operand], inner: Term, given: Sequence[_Operand]) -> str:
    """The condition that two terms are equal, with the columns of each. The outer one is to be found by its index."""
    if outer.is_column and inner.is_column:
        return sought[0].equals(given[0])
    one, other = (term.sql.format(*(each.sql for each in row)) for term, row in ((outer, sought), (inner, given)))
    if not (outer.elements or inner.elements):
        return f"{one} = {other}"
    array, term, row = (sought[0], inner, given) if outer.elements else (given[0], outer, sought)
    value, element = other if outer.elements else one, array.type.element
    assert element
    if not (term.is_column and row[0].type.name == element.name):
        return f"{value} = ANY ({array.sql})"
    if outer.elements and element.operators == BUILT_IN_OPERATORS and not row[0].attribute.collation:
        return f"{array.sql}::{element.name}[] @> ARRAY[{value}]::{element.name}[]"  # which a GIN index serves
    return f"{value} {element.operators.equal} ANY ({array.sql})"


def _collate(sought: TableColumn, given: TableColumn) -> str:
    """Postgres cannot choose between two collations. Exact ones all mean the same, so the index's own serves."""
    if sought.collation == given.collation:
        return ""
    chosen = min((each.collation for each in (sought, given) if each.inexact), default=sought.collation)
    return f" COLLATE {chosen or quote('default')}"


def _from(hops: Sequence[JoinHop]) -> str:
    return ", ".join(f"{hop.table.sql_rows} t{number}" for number, hop in enumerate(hops, 1))


def _equal(left: Sequence[_Operand], right: Sequence[_Operand]) -> str:
    return " AND ".join(one.equals(other) for one, other in zip(left, right, strict=True))


def _test(column: _Operand, condition: Condition) -> str:
    """Each value goes as an untyped literal, which Postgres reads as the column's type."""
    operators, scale = column.type.operators, column.type.money_scale
    values = [None if value is None else literal(pinned_text(value, scale).encode()) for value in condition.values]
    if condition.operator in ("in", "not_in"):
        cases = (f"{column.sql} {operators.equal} {value}" if value else f"{column.sql} IS NULL" for value in values)
        return f"({' OR '.join(cases)})" + (" IS NOT TRUE" if condition.operator == "not_in" else "")
    operator = operators.greater if condition.operator in ("gt", "lt") else operators.at_least
    left, right = (column.sql, values[0]) if condition.operator in ("gt", "gte") else (values[0], column.sql)
    return f"{left} {operator} {right}"
