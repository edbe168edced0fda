"""What `cdc why` reads from Postgres: one row or document, what leaves it out, and the rows that it is made of."""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress

import psycopg

from cdc import Schema, TransientError
from cdc.lookup import ReaderPlace, RowLookup, SourcePart, SourceRow
from cdc_postgres.catalog.documents.routes import Route, routes_of
from cdc_postgres.catalog.inventory import is_as_configured, is_listed
from cdc_postgres.catalog.tables import SourceTable
from cdc_postgres.catalog.types import TypeCatalog
from cdc_postgres.connection import connect, postgres_errors
from cdc_postgres.documents.joins import DocumentSql
from cdc_postgres.documents.nested import selects_of
from cdc_postgres.documents.sql_runner import RowsFailed, SqlRunner
from cdc_postgres.identifiers import display, quote
from cdc_postgres.merged_rows import RowMerger, key_prefix, split_key
from cdc_postgres.replication.slot import has_reader, parse_lsn, read_slot
from cdc_postgres.rows import RowEncoders, UnsendableRow, Values
from cdc_postgres.scope import Scope, hidden_columns, merged_topic
from cdc_postgres.selects import MAX_BYTES, TableUnreadable, comparable, copy_rows, literal, locked, typed
from cdc_postgres.tracer.tokens import SqlToken, conditions, tokenize

ROWS_A_TABLE = 10
PARTS_SECONDS = 0.5  # for all of a document's tables, since a join may lack its index

_LINKED = "its SQL may leave some of them out"
_NO_PATH = "any of its rows may count"
_NO_KEY = "its rows have no key to show"
_TOO_SLOW = "its rows were not found in time"

_Routed = tuple[Route, list[str], str | None]  # with the filters of its embeds, and a note


class PostgresRowLookup(RowLookup):
    """Reads with the reader's own SELECTs. `tables` is the topic's one table, or the members of a `merged` one."""

    def __init__(self, scope: Scope, tables: Sequence[SourceTable], merged: Schema | None, is_live: bool) -> None:
        """Unless `is_live`, the topic's schema may not show yet what the tables hide."""
        self._scope = scope
        self._tables = {(each.schema, each.name): each for each in tables}
        self._merged = merged
        self._connection = connect(scope)
        self._encoders = RowEncoders(TypeCatalog(self._connection), scope.mask_keys)
        self._first_read_lsn: int | None = None
        members = [member for table in tables for member in table.members]
        self.hidden = frozenset(column.name for member in members for column in member.hidden)
        is_current = is_live and all(is_listed(each, scope) and is_as_configured(each, scope) for each in tables)
        self.shows_hidden = not is_current and bool(hidden_columns(scope))

    def spell(self, key: bytes) -> bytes:
        with self._reading(key) as row:
            return row.prefix + row.spelled_key()[1:] if row else key

    def read(self, key: bytes) -> SourceRow:
        with self._reading(key) as row:
            found = row.read(self._merged) if row else SourceRow()
            if self._first_read_lsn is None:  # not the write position, which an asynchronous commit may be past
                self._first_read_lsn = parse_lsn(
                    self._connection.one_row("SELECT pg_current_wal_insert_lsn()::text")[0]
                )
            return found

    def parts(self, key: bytes) -> list[SourcePart]:
        with self._reading(key) as row:
            return row.parts() if row else []

    def reader_place(self, key: bytes) -> ReaderPlace:
        with self._reading(key) as row:
            reading = has_reader(self._connection, self._scope.slot)
            slot = read_slot(self._connection, self._scope.slot)
            if slot is None or slot.lost or self._first_read_lsn is None:
                return ReaderPlace(reading, None)
            behind = max(0, self._first_read_lsn - slot.confirmed)
            return ReaderPlace(reading, 0 if behind and row and row.is_older_than(self._scope.slot) else behind)

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def _reading(self, key: bytes) -> Iterator["_KeyedRow | None"]:
        """Gives None for a key of a table that the merged topic does not have."""
        try:
            with postgres_errors():
                if self._merged is None:
                    yield _KeyedRow(next(iter(self._tables.values())), self._encoders, key)
                elif (split := split_key(key)) and (table := self._tables.get(split[0])):
                    yield _KeyedRow(table, self._encoders, split[1], key_prefix(*split[0]))
                elif split and self._is_new_member(self._merged.topic, *split[0]):
                    raise TableUnreadable(f"the reader has yet to capture {display(*split[0])}")
                else:
                    yield None
        except (TableUnreadable, RowsFailed) as obstacle:
            remedy = "Ask again once any migration has ended, and `cdc run` has followed it. `cdc wait` waits for that."
            raise TransientError(f"The table cannot be read now: {str(obstacle).removesuffix('.')}.", remedy) from None

    def _is_new_member(self, topic: str, schema: str, name: str) -> bool:
        rules, exists = (
            self._scope.rules(schema, name),
            "SELECT FROM pg_tables WHERE (schemaname, tablename) = (%s, %s)",
        )
        is_meant = rules is not None and merged_topic(rules.topic) == topic
        return is_meant and bool(self._connection.execute(exists, [schema, name]).fetchall())


class _KeyedRow:
    """One key of one table or document."""

    def __init__(self, table: SourceTable, encoders: RowEncoders, key: bytes, prefix: bytes = b"{") -> None:
        self.prefix = prefix  # how the key starts on its topic
        self._table = table
        self._encoders = encoders
        self._key = key
        self._connection = encoders.types.connection
        self._key_encoder = encoders.of_key(table)
        self._texts = self._key_encoder.parse_key(key)
        self._sql = DocumentSql(encoders.types)
        self._runner = SqlRunner(self._connection, table) if table.document else None
        self._query = table.document and table.document.query
        self._rows = f"(\n{self._query.text}\n) t" if self._query else f"{table.sql_rows} t"

    def spelled_key(self) -> bytes:
        """The key of the row that Postgres takes it for, as under citext, or else Postgres's own text of it."""
        if self._texts is None:
            raise ValueError("it is not of the key's type")
        with self._locked():
            try:
                [values], _ = copy_rows(self._connection, f"SELECT {', '.join(self._sized_literals())}", MAX_BYTES)
            except psycopg.DataError as error:
                raise ValueError(f"Postgres says: {error.diag.message_primary}") from None
            if any(kind in ("text", "decimal") for _, kind in self._key_encoder.schema.key_kinds):
                with suppress(RowsFailed):  # `read` reports it
                    values = self._own([f"t.{quote(name)}" for name in self._table.key]) or values
        return self._key_encoder.key(values)

    def read(self, merged: Schema | None) -> SourceRow:
        selects = selects_of(self._table, self._encoders)
        if (values := selects.by_keys([self._key]).get(self._key)) is None:
            return SourceRow(left_out=self._left_out() if self._texts else None)
        try:
            row = selects.encoder.row(values)
        except UnsendableRow as problem:
            return SourceRow(problem=str(problem))
        return SourceRow(RowMerger(self.prefix, selects.encoder.schema, merged).row(row) if merged else row)

    def is_older_than(self, slot: str) -> bool:
        """Whether the slot is past the row's last write. An idle reader confirms other WAL only every few seconds."""
        if self._table.document or not self._texts:
            return False
        horizon = f"SELECT age(catalog_xmin) FROM pg_replication_slots WHERE slot_name = {literal(slot.encode())}"
        query = f"SELECT age(t.xmin) > ({horizon}) FROM {self._table.sql_name} t WHERE {self._has_key('t')}"
        with suppress(TableUnreadable), self._locked():  # a grant on some columns does not cover xmin
            return [list(row) for row in copy_rows(self._connection, query, MAX_BYTES)[0]] == [[b"t"]]
        return False

    def parts(self) -> list[SourcePart]:
        if not (self._table.document and self._texts):
            return []
        parts: list[SourcePart] = []
        deadline = time.monotonic() + PARTS_SECONDS
        with self._locked():
            for route, filters, note in self._routes():
                part = self._part(route, filters, note, deadline)
                covered = (each for each in parts if each.table == part.table and each.keys == part.keys)
                if (part.keys or part.note) and not any(covered):
                    parts.append(part)
        return parts

    def _left_out(self) -> str | None:
        if (document := self._table.document) is None:
            return None
        with self._locked():
            tests = [self._sql.filter([each], {"t": self._table}) for each in document.where]
            for condition, passes in zip(document.where, self._own(tests) or () if tests else (), strict=False):
                if passes != b"t":
                    return f"the document's `where: {condition}`"
            if not self._query:
                return None
            if failed := self._failed_condition(self._query.text):
                return f"the condition `{failed}` in the document's SQL"
            sources = {(use.oid, use.key) for use in map(self._query.uses.__getitem__, self._query.key_sources)}
            roots = (x for x in routes_of(self._table).values() if not x.steps and (x.root.oid, x.key) in sources)
            for route in roots:
                if (part := self._part(route, [], None, time.monotonic() + PARTS_SECONDS)).keys:
                    return f"the document's SQL, which returns nothing for the row {part.keys[0]} of {part.table}"
        return None

    def _failed_condition(self, text: str) -> str | None:
        """Takes out the query's conditions, and puts one after another back until the key's row goes."""
        assert self._runner
        spans = [(each[0].start, each[-1].end) for each in conditions(tokenize(text)) if not _is_join(each)]
        deadline = time.monotonic() + PARTS_SECONDS
        for kept in range(len(spans)):
            query = text
            for start, end in reversed(spans[kept:]):
                query = f"{query[:start]} true {query[end:]}"
            query = f"SELECT 1 FROM (\n{query}\n) t WHERE {self._has_key('t')} LIMIT 1"
            self._limit_time(deadline)
            try:
                rows, _ = self._runner.rows(query, MAX_BYTES)
            except (RowsFailed, psycopg.errors.QueryCanceled, psycopg.ProgrammingError):
                self._connection.execute("ROLLBACK TO locked")
                return None
            if not rows:
                spans = spans[:kept]
                break
        return " ".join(text[slice(*spans[-1])].split()) if spans else None

    def _limit_time(self, deadline: float) -> None:
        """Until the next `ROLLBACK TO locked`."""
        self._connection.execute(f"SET LOCAL statement_timeout = {max(50, int((deadline - time.monotonic()) * 1000))}")

    def _routes(self) -> Iterator[_Routed]:
        """The root's and the embeds' routes come first, in the order of the document's `paths`."""
        document, routes = self._table.document, iter(routes_of(self._table).values())
        assert document
        if not self._query:
            yield next(routes), [], None
            filters: list[tuple[int, str]] = []  # of the embeds that lead here, each with its depth
            for hops, embed in document.paths():
                filters = [each for each in filters if each[0] < len(hops)]
                if hops[-1] is embed.hops[-1]:
                    tables = {f"t{n}": hop.table for n, hop in enumerate(hops, 1) if n > len(hops) - len(embed.hops)}
                    filters.append((len(hops), self._sql.filter(embed.where, tables)))
                yield next(routes), [test for _, test in filters], None
        yield from ((route, [], _LINKED) for route in routes)

    def _part(self, route: Route, filters: Sequence[str], note: str | None, deadline: float) -> SourcePart:
        table, alias = route.table, f"t{len(route.steps) or ''}"
        if not route.key:
            return SourcePart(table.label, note=_NO_PATH)
        if not (table.key and table.shown.issuperset(table.key)):
            return SourcePart(table.label, note=_NO_KEY)
        sources, joins = self._sql.along(route)
        query = (
            f"SELECT {', '.join(f'{alias}.{quote(name)}' for name in table.key)} "
            f"FROM {sources}, LATERAL (SELECT {self._sql.key_of(route, self._table)}) k "
            f"WHERE {' AND '.join([self._has_key('k'), joins, *filters])} LIMIT {ROWS_A_TABLE + 1}"
        )
        order = ", ".join(str(number) for number, _ in enumerate(table.key, 1))
        self._limit_time(deadline)
        try:
            rows, _ = copy_rows(self._connection, f"SELECT * FROM ({query}) found ORDER BY {order}", MAX_BYTES)
        except psycopg.errors.QueryCanceled:
            return SourcePart(table.label, note=_TOO_SLOW)
        finally:
            self._connection.execute("ROLLBACK TO locked")
        keys = dict.fromkeys(self._encoders.of_key(table).key(row).decode() for row in rows[:ROWS_A_TABLE])
        return SourcePart(table.label, tuple(keys), len(rows) > ROWS_A_TABLE, note if keys else None)

    def _locked(self) -> AbstractContextManager[None]:
        return self._runner.locked() if self._runner else locked(self._connection, [self._table])

    def _own(self, expressions: Sequence[str]) -> Values | None:
        """Within `_locked`: some expressions of the key's row, whether or not it passes the document's `where`."""
        query = f"SELECT {', '.join(expressions)} FROM {self._rows} WHERE {self._has_key('t')} LIMIT 1"
        rows, _ = self._runner.rows(query, MAX_BYTES) if self._runner else copy_rows(self._connection, query, MAX_BYTES)
        return rows[0] if rows else None

    def _has_key(self, alias: str) -> str:
        columns = zip(self._table.key, self._key_encoder.key_types, self._literals(), strict=True)
        return " AND ".join(
            f"{comparable(f'{alias}.{quote(name)}', of)} {of.operators.equal} {value}" for name, of, value in columns
        )

    def _literals(self) -> Iterator[str]:
        for name, of, text in zip(self._table.key, self._key_encoder.key_types, self._texts or (), strict=True):
            yield f"{literal(text)}::{of.name}" if self._query else typed(literal(text), self._table, name)

    def _sized_literals(self) -> Iterator[str]:
        """A column's size pads its values, as 1.5 to 1.50. It must not round or cut one into another row's key."""
        for name, of, value in zip(self._table.key, self._key_encoder.key_types, self._literals(), strict=True):
            column = self._table.attribute(name)
            if column and column.type_modifier != -1 and of.output in ("numeric_out", "bpcharout"):
                sized = f"{value}::{column.declared}"
                yield f"CASE WHEN {sized} = {value} THEN {sized} ELSE {value} END"
            else:
                yield value


def _is_join(condition: Sequence[SqlToken]) -> bool:
    """As `a.x = b.y`. Without it any row would match, which tells nothing."""
    return "".join(each.text if each.kind == "sign" else "x" for each in condition) == "x.x=x.x"
