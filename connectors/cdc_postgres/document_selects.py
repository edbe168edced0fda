"""Reads nested documents: many at a time, in one transaction, with one query for each embed and for its fields."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import accumulate

from msgspec.structs import replace

from cdc.rows import NULL
from cdc_postgres.catalog.routes import routes_of
from cdc_postgres.catalog.tables import DocumentPart, SourceTable
from cdc_postgres.document_sql import DocumentSql, JoinValues
from cdc_postgres.identifiers import quote
from cdc_postgres.isolated_sql import IsolatedSql
from cdc_postgres.query_selects import QuerySelects
from cdc_postgres.replication.pgoutput import RelationColumn
from cdc_postgres.rows import RowEncoders, UnsendableRow, Values, size_of
from cdc_postgres.selects import MAX_BYTES, Cursor, TableSelects, copy_rows
from cdc_postgres.sql_runner import SqlRunner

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
                    return [[*own, *(reason.as_value() for _ in (*self._document.fields, *self._document.embeds))]]
                self._most = len(taken) // 2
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

    def complete(self, rows: Sequence[Values], max_bytes: int) -> list[Values]:
        completed = [list(row[: len(self._part.columns)]) for row in rows]
        if self._part.fields:
            picks = [self.columns.index(column) for column in self._table.key]
            keys = [tuple(row[at] or b"" for at in picks) for row in rows]
            computed = self._fields(list(dict.fromkeys(keys)), max_bytes)
            for row, key in zip(completed, keys, strict=True):
                row += computed[key]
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

    def lookups(self) -> Iterator[str]:
        if self._part.fields:
            yield self._sql.fields(self._part, self._table, [[None] * len(self._table.key)])
        for _, reader, _ in self._inner:
            yield from reader.lookups()

    def _fields(self, keys: Sequence[JoinValues], max_bytes: int) -> dict[JoinValues, Values]:
        fields = self._part.fields
        found: list[Values] = []
        while len(found) < len(keys):
            if sum(map(size_of, found)) > max_bytes // 2:
                raise _EmbedTooLarge(fields[0].columns[0].name)
            for rows in self._runner.rows_of_each(self._fields_query, keys[len(found) :], max_bytes):
                found.append([UnsendableRow(rows).as_value()] * len(fields) if isinstance(rows, str) else rows[0])
        return dict(zip(keys, found, strict=True))

    def _fields_query(self, keys: Sequence[Values], isolated: bool) -> str:
        if isolated:
            return self._sql.fields_among(self._isolated.rows(keys), self._part, self._table, keys)
        return self._sql.fields(self._part, self._table, keys)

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
