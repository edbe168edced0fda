"""Reads nested documents: many at a time, in one transaction, with one query for each embed and for its fields.

Rows are put together a column at a time, which leaves the loops to C. A document with fields and no embeds needs only
one query, whose rows are encoded while Postgres computes the next.
"""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import accumulate, repeat, takewhile
from typing import TypeVar

from msgspec.structs import replace
from psycopg import errors

from cdc.rows import NULL
from cdc_postgres.catalog.documents.routes import routes_of
from cdc_postgres.catalog.tables import DocumentPart, SourceTable
from cdc_postgres.documents.isolated_sql import IsolatedSql
from cdc_postgres.documents.joins import DocumentSql, JoinValues
from cdc_postgres.documents.queries import QuerySelects
from cdc_postgres.documents.sql_runner import RowsFailed, SqlRunner
from cdc_postgres.identifiers import quote
from cdc_postgres.replication.pgoutput import RelationColumn
from cdc_postgres.rows import Chunk, RowEncoder, RowEncoders, UnsendableRow, Values, size_of, split_line
from cdc_postgres.selects import MAX_BYTES, Cursor, TableSelects, copy_rows
from cdc_postgres.values import PgType

T = TypeVar("T")
_Columns = list[Values]  # some rows, turned so that each item holds one column's values

MAX_DOCUMENTS = 2000  # read together, while changes wait
MAX_EMBED_BYTES = 16 << 20  # of one embed's rows in memory, for all the documents that are read together
MAX_LONE_EMBED_BYTES = 64 << 20  # the same for one document, past which it is dead-lettered


class _EmbedTooLarge(Exception):
    """An embed's rows, or some fields, do not fit in memory. The message is its name, or the first field's."""


def selects_of(table: SourceTable, encoders: RowEncoders) -> TableSelects:
    if table.document and table.document.query:
        return QuerySelects(table, encoders)
    if table.document:
        return DocumentSelects(table, table.document, encoders)
    return TableSelects(encoders.types.connection, table, encoders.of(table))


class DocumentSelects(TableSelects):
    """The SELECTs of a document's root table, whose rows come with their fields and embeds."""

    def __init__(self, table: SourceTable, document: DocumentPart, encoders: RowEncoders) -> None:
        super().__init__(encoders.types.connection, table, encoders.of(table))
        self._document = document
        self._sql = DocumentSql(encoders.types)
        self.key_encoder = encoders.of_key(table)
        self.routes = routes_of(table)
        self.runner = SqlRunner(self._connection, table)
        self._embeds = _EmbedReader(table, document, encoders, self.runner)
        self._columns = ", ".join(f"t.{quote(name)}" for name in self._embeds.columns)
        self._filter = self._sql.filter(document.where, {"t": table})
        self._limit = self._max_rows = min(self._max_rows, MAX_DOCUMENTS)
        self._most = MAX_DOCUMENTS
        own_types = (encoders.types.get(each.type_oid) for each in table.attributes if each.name in document.columns)
        is_flat = not (document.embeds or table.children or any(map(_depends_on_search_path, own_types)))
        self._in_one_query = is_flat and bool(document.fields)

    def chunk_after(self, cursor: Cursor, leaf: int | None, most: int = sys.maxsize) -> tuple[Chunk, Cursor]:
        if not self._in_one_query:
            return super().chunk_after(cursor, leaf, most)
        key, encode = self.encoder.key, self.encoder.row_or_none

        def read(query: str) -> tuple[list[tuple[bytes, bytes | Values, Values]], bool]:
            return self._read_as(lambda row: (key(row), encode(row) or row, row), query, 0)

        rows, cursor = self._range(read, lambda each: each[2], cursor, leaf, "true", most)
        return {key: row for key, row, _ in rows}, cursor

    def keys(self, values: Mapping[int, Collection[JoinValues]], limit: int) -> dict[int, list[bytes] | None]:
        """By route, the keys that its values lead to, or None where they are more than `limit`."""
        found: dict[int, list[bytes] | None] = {}
        with self._locked():
            for number, each in values.items():
                among = self._sql.reaching(self.routes[number], each)
                query = f"SELECT {self._order} FROM {self._table.sql_rows} t WHERE {among} AND {self._filter}"
                rows, whole = copy_rows(self._connection, f"{query} LIMIT {limit + 1}", MAX_BYTES)
                found[number] = list(map(self.key_encoder.key, rows)) if whole and len(rows) <= limit else None
        return found

    def keys_after(
        self, route: int, values: Collection[JoinValues], cursor: Cursor, limit: int
    ) -> tuple[list[bytes], Cursor]:
        """The next keys that a route's values lead to, and the cursor past them."""
        among = self._sql.reaching(self.routes[route], values)
        where = f"{self._beyond(cursor) if cursor else 'true'} AND {among} AND {self._filter}"
        query = f"SELECT {self._order} FROM {self._table.sql_rows} t WHERE {where} ORDER BY {self._order} LIMIT {limit}"
        with self._locked():
            rows, whole = copy_rows(self._connection, query, MAX_BYTES)
        last = whole and len(rows) < limit
        return list(map(self.key_encoder.key, rows)), None if last else self.key_encoder.key_values(rows[-1])

    def try_queries(self) -> None:
        """Raises `TableAltered`, with Postgres's reason, for a join, filter or order that it cannot carry out."""
        self.keys({number: [] for number, route in self.routes.items() if route.steps}, 0)
        with self._locked():
            copy_rows(self._connection, f"SELECT FROM {self._table.sql_rows} t WHERE {self._filter} LIMIT 0", 1)
            self._embeds.try_queries()

    def lookups(self) -> Iterator[str]:
        """The statements that run its SQL for some keys, with none to be found."""
        return self._embeds.lookups()

    def _locked(self, only: Sequence[RelationColumn] = ()) -> AbstractContextManager[None]:
        return self.runner.locked()

    def _read(self, query: str, extra: int = 0) -> tuple[list[Values], bool]:
        if self._in_one_query:
            return self._read_as(lambda row: row, query, extra)
        return self._read_in_parts(query, extra)

    def _read_as(self, finish: Callable[[Values], T], query: str, extra: int) -> tuple[list[T], bool]:
        """Tries one query for the rows and their fields. Reading them apart finds a row that fails, or is too slow."""
        whole_query = self._sql.with_fields(
            query, [*[None] * extra, *self._embeds.columns], self._document, self._table
        )
        try:
            with suppress(RowsFailed):
                return self.runner.rows_as(lambda line: finish(split_line(line)), whole_query, MAX_BYTES)
        except errors.QueryCanceled:
            self._in_one_query = False
            self._connection.execute("ROLLBACK TO locked")
        rows, whole = self._read_in_parts(query, extra)
        return list(map(finish, rows)), whole

    def _read_in_parts(self, query: str, extra: int) -> tuple[list[Values], bool]:
        roots, whole = super()._read(query)
        if not roots:
            return [], whole
        columns = _turned(roots)
        documents = self._first_documents(columns[extra:])
        rows = _turned([*columns[:extra], *documents])
        if sum(map(size_of, documents)) >= MAX_BYTES:  # what documents share is copied only as each is encoded
            starts = accumulate(map(size_of, rows), initial=0)
            rows = [row for row, start in zip(rows, starts, strict=False) if start < MAX_BYTES]
        return rows, whole and len(rows) == len(roots)

    def _first_documents(self, roots: _Columns) -> _Columns:
        """The documents of as many roots as fit in memory."""
        while True:
            taken = [column[: self._most] for column in roots]
            count = len(taken[0])
            try:
                documents = self._embeds.complete(taken, MAX_EMBED_BYTES if count > 1 else MAX_LONE_EMBED_BYTES)
            except _EmbedTooLarge as embed:
                if count == 1:
                    reason = UnsendableRow(f"Its `{embed}` is too large to read. Narrow it with `columns` or `where`.")
                    own = taken[: len(self._document.columns)]
                    return [*own, *([reason.as_value()] for _ in (*self._document.fields, *self._document.embeds))]
                self._most = count // 2
            else:
                self._most = min(MAX_DOCUMENTS, self._most + self._most // 2 + 1)
                return documents


class _EmbedReader:
    """Completes rows of one table, which start with its `columns`, with each field and the JSON of each embed."""

    def __init__(self, table: SourceTable, part: DocumentPart, encoders: RowEncoders, runner: SqlRunner) -> None:
        self._connection = encoders.types.connection
        self._runner = runner
        self._table = table
        self._part = part
        self._sql = DocumentSql(encoders.types)
        joined = (column for embed in part.embeds for column in embed.hops[0].outer)
        self.columns = list(dict.fromkeys([*part.columns, *joined, *(table.key if part.fields else ())]))
        by_name = {each.name: each for each in table.attributes}
        key = [replace(by_name[name], number=number) for number, name in enumerate(table.key, 1)]
        text = self._sql.all_fields(part, table)
        self._isolated = IsolatedSql(runner, encoders.types, [table, *part.sql_tables], text, key)
        self._inner = [
            (embed, _EmbedReader(embed.hops[-1].table, embed, encoders, runner), encoders.of_embed(embed))
            for embed in part.embeds
        ]

    def complete(self, rows: _Columns, max_bytes: int) -> _Columns:
        """Of the document's own rows it may complete only the first, where finding those that fail takes long."""
        completed = rows[: len(self._part.columns)]
        if self._part.fields:
            keys = _turned([rows[self.columns.index(column)] for column in self._table.key])
            computed = self._fields(list(dict.fromkeys(keys)), max_bytes)
            completed += _turned(list(takewhile(bool, map(computed.get, keys, repeat(())))))
            rows, completed = ([column[: len(completed[-1])] for column in each] for each in (rows, completed))
        for index, embed in enumerate(self._part.embeds):
            joins = _turned([rows[self.columns.index(column)] for column in embed.hops[0].outer])
            found = self._json(index, [each for each in dict.fromkeys(joins) if None not in each], max_bytes)
            completed.append(list(map(found.get, joins, repeat(b"[]" if embed.many else NULL))))
        return completed

    def try_queries(self) -> None:
        for embed, reader, _ in self._inner:
            copy_rows(self._connection, self._sql.children(embed, self._table, reader.columns, []) + " LIMIT 0", 1)
            reader.try_queries()

    def lookups(self) -> Iterator[str]:
        if self._part.fields:
            yield self._sql.fields(self._part, self._table, [[None] * len(self._table.key)])
        for _, reader, _ in self._inner:
            yield from reader.lookups()

    def _fields(self, keys: Sequence[Values], max_bytes: int) -> dict[Values, Values]:
        fields = self._part.fields
        found: list[Values] = []
        while len(found) < len(keys) and not (found and self._runner.is_searching and not self._part.hops):
            if sum(map(size_of, found)) > max_bytes // 2:
                raise _EmbedTooLarge(fields[0].columns[0].name)
            for rows in self._runner.rows_of_each(self._fields_query, keys[len(found) :], max_bytes):
                found.append([UnsendableRow(rows).as_value()] * len(fields) if isinstance(rows, str) else rows[0])
        return dict(zip(keys, found, strict=False))

    def _fields_query(self, keys: Sequence[Values], isolated: bool) -> str:
        if isolated:
            return self._sql.fields_among(self._isolated.rows(keys), self._part, self._table, keys)
        return self._sql.fields(self._part, self._table, keys)

    def _json(self, index: int, wanted: Sequence[Values], max_bytes: int) -> dict[Values, bytes]:
        """An embed's JSON for each of the wanted join values that has any row."""
        if not wanted:
            return {}
        embed, reader, encoder = self._inner[index]
        query = self._sql.children(embed, self._table, reader.columns, wanted)
        rows, whole = copy_rows(self._connection, query, max_bytes)
        if not whole:
            raise _EmbedTooLarge(embed.name)
        if not rows:
            return {}
        numbers, *columns = _turned(rows)
        children = reader.complete(columns, max_bytes)
        if sum(map(size_of, children)) > max_bytes:  # what many rows share is about to be copied into each
            raise _EmbedTooLarge(embed.name)
        encoded, failures = _encoded(encoder, _turned(children), numbers)
        found, start = {}, 0
        for number, count in Counter(numbers).items():  # which are in order
            if count > 1 and not embed.many and embed.hops[-1].table.children:
                json = UnsendableRow(f"Its `{embed.name}` is one row, and child tables hold several.").as_value()
            elif number in failures:
                json = failures[number]
            else:
                json = b"[%b]" % b",".join(encoded[start : start + count]) if embed.many else encoded[start]
            found[wanted[int(number or 0) - 1]] = json
            start += count
        return found


def _encoded(encoder: RowEncoder, rows: Sequence[Values], groups: Values) -> tuple[list[bytes], dict[object, bytes]]:
    """Each row's JSON, and what stands in for each group that has a row with none."""
    with suppress(UnsendableRow):
        return list(map(encoder.row, rows)), {}
    encoded, failures = [], dict[object, bytes]()
    for row, group in zip(rows, groups, strict=True):
        try:
            encoded.append(encoder.row(row))
        except UnsendableRow as reason:
            encoded.append(NULL)
            failures.setdefault(group, reason.as_value())
    return encoded, failures


def _turned(table: Sequence[Values]) -> list[Values]:
    """Rows as columns, or columns as rows, up to the end of the shortest."""
    return list(zip(*table, strict=False))


def _depends_on_search_path(pg_type: PgType) -> bool:
    """Whether its text does, as that of regclass. Only a document's SQL runs under the role's own."""
    return pg_type.output.startswith("reg") or any(map(_depends_on_search_path, pg_type.parts))
