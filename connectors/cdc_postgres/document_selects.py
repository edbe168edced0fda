"""Reads nested documents: many at a time, in one transaction, with one query for each embed."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from cdc.rows import NULL
from cdc.view_settings import Condition
from cdc_postgres.catalog.tables import DocumentPart, JoinHop, SourceTable, TableColumn
from cdc_postgres.catalog.types import TypeCatalog
from cdc_postgres.identifiers import quote
from cdc_postgres.rows import RowEncoders, UnsendableRow, Values, size_of
from cdc_postgres.selects import MAX_BYTES, Cursor, TableSelects, comparable, copy_rows, literal, locked, typed
from cdc_postgres.values import PgType, pinned_text

MAX_DOCUMENTS = 2000  # read together, while changes wait
MAX_EMBED_BYTES = 16 << 20  # of one embed's rows in memory, for all the documents that are read together
MAX_LONE_EMBED_BYTES = 64 << 20  # the same for one document, past which it is dead-lettered

JoinValues = Sequence[bytes]


class _EmbedTooLarge(Exception):
    """An embed's rows do not fit in memory. The message is its name."""


def selects_of(table: SourceTable, encoders: RowEncoders) -> TableSelects:
    if table.document:
        return DocumentSelects(table, table.document, encoders)
    return TableSelects(encoders.types.connection, table, encoders.of(table))


class DocumentSelects(TableSelects):
    """The SELECTs of a document's root table, whose rows come with their embeds."""

    def __init__(self, table: SourceTable, document: DocumentPart, encoders: RowEncoders) -> None:
        super().__init__(encoders.types.connection, table, encoders.of(table))
        self._document = document
        self._sql = _DocumentSql(encoders.types)
        self.key_encoder = encoders.of_key(table)
        self._embeds = _EmbedReader(table, document, encoders)
        self._columns = ", ".join(f"t.{quote(name)}" for name in self._embeds.columns)
        self._filter = self._sql.filter(document.where, {"t": table})
        self._paths = [hops for hops, _ in document.paths()]
        self._limit = self._max_rows = min(self._max_rows, MAX_DOCUMENTS)
        self._most = MAX_DOCUMENTS

    def reaching(self, path: int, values: Iterable[JoinValues]) -> str:
        """The condition on roots that these join values, of the table at the end of a path, lead to."""
        return self._sql.reaching(self._table, self._paths[path], values)

    def keys(self, conditions: Sequence[str], limit: int) -> list[list[bytes] | None]:
        """The keys of the documents that meet each condition, or None where they are more than `limit`."""
        found: list[list[bytes] | None] = []
        with locked(self._connection, self._table.members):
            for among in conditions:
                query = f"SELECT {self._order} FROM {self._table.sql_rows} t WHERE {among} AND {self._filter}"
                rows, whole = copy_rows(self._connection, f"{query} LIMIT {limit + 1}", MAX_BYTES)
                found.append(list(map(self.key_encoder.key, rows)) if whole and len(rows) <= limit else None)
        return found

    def keys_after(self, among: str, cursor: Cursor, limit: int) -> tuple[list[bytes], Cursor]:
        """The next keys of the documents that meet a condition, and the cursor past them."""
        where = f"{self._beyond(cursor) if cursor else 'true'} AND {among} AND {self._filter}"
        query = f"SELECT {self._order} FROM {self._table.sql_rows} t WHERE {where} ORDER BY {self._order} LIMIT {limit}"
        with locked(self._connection, self._table.members):
            rows, whole = copy_rows(self._connection, query, MAX_BYTES)
        last = whole and len(rows) < limit
        return list(map(self.key_encoder.key, rows)), None if last else self.key_encoder.key_values(rows[-1])

    def try_queries(self) -> None:
        """Raises `TableAltered`, with Postgres's reason, for a join, filter or order that it cannot carry out."""
        with locked(self._connection, self._table.members):
            copy_rows(self._connection, f"SELECT FROM {self._table.sql_rows} t WHERE {self._filter} LIMIT 0", 1)
            self._embeds.try_queries()

    def _read(self, query: str, extra: int = 0) -> tuple[list[Values], bool]:
        roots, whole = super()._read(query)
        documents = self._first_documents([root[extra:] for root in roots])
        # What documents share is copied only as each is sent.
        starts = accumulate(map(size_of, documents), initial=0)
        rows: list[Values] = [
            [*root[:extra], *document]
            for root, document, start in zip(roots, documents, starts, strict=False)
            if start < MAX_BYTES
        ]
        return rows, whole and len(rows) == len(roots)

    def _first_documents(self, roots: Sequence[Values]) -> list[Values]:
        """The documents of as many roots as fit in memory."""
        while True:
            taken = roots[: self._most]
            try:
                documents = self._embeds.complete(taken, MAX_EMBED_BYTES if len(taken) > 1 else MAX_LONE_EMBED_BYTES)
            except _EmbedTooLarge as embed:
                if len(taken) == 1:
                    reason = UnsendableRow(f"Its `{embed}` is too large to read. Narrow it with `columns` or `where`.")
                    own = taken[0][: len(self._document.columns)]
                    return [[*own, *(reason.as_value() for _ in self._document.embeds)]]
                self._most = len(taken) // 2
            else:
                self._most = min(MAX_DOCUMENTS, self._most + self._most // 2 + 1)
                return documents


class _EmbedReader:
    """Completes rows of one table, which start with its `columns`, with the JSON of each embed."""

    def __init__(self, table: SourceTable, part: DocumentPart, encoders: RowEncoders) -> None:
        self._connection = encoders.types.connection
        self._table = table
        self._part = part
        self._sql = _DocumentSql(encoders.types)
        joined = (column for embed in part.embeds for column in embed.hops[0].outer)
        self.columns = list(dict.fromkeys([*part.columns, *joined]))
        self._inner = [
            (embed, _EmbedReader(embed.hops[-1].table, embed, encoders), encoders.of_embed(embed))
            for embed in part.embeds
        ]

    def complete(self, rows: Sequence[Values], max_bytes: int) -> list[Values]:
        completed = [list(row[: len(self._part.columns)]) for row in rows]
        for index, embed in enumerate(self._part.embeds):
            picks = [self.columns.index(column) for column in embed.hops[0].outer]
            joins = [tuple(row[at] for at in picks) for row in rows]
            wanted = [[value or b"" for value in each] for each in dict.fromkeys(joins) if None not in each]
            found: dict[Values, bytes] = {tuple(wanted[n]): json for n, json in self._json(index, wanted, max_bytes)}
            nothing = b"[]" if embed.many else NULL
            for row, values in zip(completed, joins, strict=True):
                row.append(found.get(values, nothing))
        return list(completed)

    def try_queries(self) -> None:
        for embed, reader, _ in self._inner:
            copy_rows(self._connection, self._sql.children(embed, self._table, reader.columns, []) + " LIMIT 0", 1)
            reader.try_queries()

    def _json(self, index: int, wanted: list[list[bytes]], max_bytes: int) -> Iterable[tuple[int, bytes]]:
        """An embed's JSON for each of the wanted join values that has any row, by its number."""
        if not wanted:
            return []
        embed, reader, encoder = self._inner[index]
        query = self._sql.children(embed, self._table, reader.columns, wanted)
        rows, whole = copy_rows(self._connection, query, max_bytes)
        if not whole:
            raise _EmbedTooLarge(embed.name)
        children = reader.complete([row[1:] for row in rows], max_bytes)
        if sum(map(size_of, children)) > max_bytes:  # what many rows share is about to be copied into each
            raise _EmbedTooLarge(embed.name)
        groups: dict[int, list[Values]] = defaultdict(list)
        for row, child in zip(rows, children, strict=True):
            groups[int(row[0] or 0)].append(child)

        def encode(group: list[Values]) -> bytes:
            if len(group) > 1 and not embed.many and embed.hops[-1].table.children:
                return UnsendableRow(f"Its `{embed.name}` is one row, and child tables hold several.").as_value()
            try:
                return b"[%b]" % b",".join(map(encoder.row, group)) if embed.many else encoder.row(group[0])
            except UnsendableRow as reason:
                return reason.as_value()

        return [(number, encode(group)) for number, group in groups.items()]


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


class _DocumentSql:
    """Writes a document's joins and filters. The root table is `t`, and those along a path are `t1`, `t2` and so on."""

    def __init__(self, types: TypeCatalog) -> None:
        self._types = types

    def filter(self, conditions: Iterable[Condition], tables: dict[str, SourceTable]) -> str:
        """`tables` are by alias. A column is that of the last one that has it."""
        return " AND ".join(["true", *(_test(self._find(each.column, tables), each) for each in conditions)])

    def children(
        self, embed: DocumentPart, outer: SourceTable, columns: Sequence[str], values: Iterable[JoinValues]
    ) -> str:
        """An embed's rows for these values of the outer table, in order. Each starts with its values' number."""
        hops = embed.hops
        tables = {f"t{number}": hop.table for number, hop in enumerate(hops, 1)}
        own, table = f"t{len(hops)}", hops[-1].table
        listed, terms = self._values(outer, hops[0].outer, values)
        order = [self._find(column, tables).sql + (" DESC" if descends else "") for column, descends in embed.order]
        order += [f"{own}.{quote(column)}" for column in table.key]
        return (
            f"SELECT {', '.join(['k.column1', *(f'{own}.{quote(column)}' for column in columns)])} "
            f"FROM {listed}, {_from(hops)} "
            f"WHERE {_equal(self._terms('t1', hops[0].table, hops[0].inner), terms)} AND {self._chain(hops)} "
            f"AND {self.filter(embed.where, tables)} ORDER BY 1, {', '.join(order)}"
        )

    def reaching(self, root: SourceTable, path: Sequence[JoinHop], values: Iterable[JoinValues]) -> str:
        """A condition on roots: that they lead to a row of the path's last table with these join values.

        That table is not read, since its row may be gone. No filter applies, since a row may just have left it.
        """
        *hops, last = path
        listed, terms = self._values(last.table, last.inner, values)
        if not hops:
            return f"EXISTS (SELECT FROM {listed} WHERE {_equal(self._terms('t', root, last.outer), terms)})"
        start = _equal(self._terms("t", root, hops[0].outer), self._terms("t1", hops[0].table, hops[0].inner))
        end = _equal(self._terms(f"t{len(hops)}", hops[-1].table, last.outer), terms)
        chain = self._chain(hops, inward=False)
        return f"EXISTS (SELECT FROM {_from(hops)}, {listed} WHERE {start} AND {chain} AND {end})"

    def _chain(self, hops: Sequence[JoinHop], inward: bool = True) -> str:
        sides = (
            (self._terms(f"t{n + 1}", hop.table, hop.inner), self._terms(f"t{n}", hops[n - 1].table, hop.outer))
            for n, hop in enumerate(hops[1:], 1)
        )
        joins = (_equal(inner, outer) if inward else _equal(outer, inner) for inner, outer in sides)
        return " AND ".join(["true", *joins])

    def _values(
        self, table: SourceTable, columns: Sequence[str], values: Iterable[JoinValues]
    ) -> tuple[str, list[_Operand]]:
        # The first row matches nothing, and gives the others their types.
        rows = [f"(-1, {', '.join(typed('NULL', table, column) for column in columns)})"]
        rows += [f"({number}, {', '.join(map(literal, texts))})" for number, texts in enumerate(values)]
        terms = [self._term(f"k.column{index}", table, column) for index, column in enumerate(columns, 2)]
        return f"(VALUES {', '.join(rows)}) k", terms

    def _terms(self, alias: str, table: SourceTable, columns: Iterable[str]) -> list[_Operand]:
        return [self._find(column, {alias: table}) for column in columns]

    def _find(self, column: str, tables: dict[str, SourceTable]) -> _Operand:
        alias, table = next(each for each in reversed(tables.items()) if each[1].attribute(column))
        return self._term(f"{alias}.{quote(column)}", table, column)

    def _term(self, sql: str, table: SourceTable, column: str) -> _Operand:
        attribute = next(each for each in table.attributes if each.name == column)
        pg_type = self._types.get(attribute.type_oid)
        return _Operand(comparable(sql, pg_type), pg_type, attribute)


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
