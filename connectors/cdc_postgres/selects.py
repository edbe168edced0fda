"""Reads a table's rows by range and by key: briefly, in bounded memory, and never in a migration's way."""

import re
import selectors
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import accumulate
from typing import Any, TypeVar

import psycopg
from psycopg import errors, sql

from cdc_postgres.catalog.hidden_columns import select_could_leak
from cdc_postgres.catalog.tables import SourceTable
from cdc_postgres.compiled import take_copy_data
from cdc_postgres.connection import PgConnection, reason
from cdc_postgres.identifiers import quote
from cdc_postgres.replication.pgoutput import RelationColumn
from cdc_postgres.rows import AmbiguousRow, Chunk, RowEncoder, Values, split_line
from cdc_postgres.values import BUILT_IN_OPERATORS, PgType

T = TypeVar("T")
Cursor = list[bytes] | None  # Postgres's text for the last key read. None before the first row, and after the last.

MAX_ROWS = 5000
MAX_KEYS = 1000
MAX_BYTES = 4 << 20
_VALUE_OVERHEAD_BYTES = 40  # what Python keeps beside each value's text
_SEND_BYTES = 8192  # what Postgres sends at a time
_LONG_COPY_BYTES = 64 << 10
_GATHER_SECONDS = 0.001

_COLUMNS = """
    SELECT attrelid, attnum, attname, atttypid, atttypmod
      FROM unnest(%s::text[]) WITH ORDINALITY t (name, place) JOIN pg_attribute ON attrelid = name::regclass
     WHERE attnum > 0 AND NOT attisdropped ORDER BY place, attnum
"""
_ESTIMATE = "SELECT coalesce(sum(greatest(reltuples, 0)), 0)::int8 FROM pg_class WHERE oid = ANY(%s::oid[])"

# How an input function says that no value has this text: an enum label since renamed, the regclass of a dropped table.
_NO_SUCH_VALUE = (
    psycopg.DataError,
    errors.SyntaxError,
    errors.InvalidName,
    errors.InvalidSchemaName,
    errors.UndefinedTable,
    errors.UndefinedObject,
    errors.UndefinedFunction,
    errors.ProgramLimitExceeded,
    errors.InternalError_,
)
# These are about one table, and must not stop the reading of the others.
TABLE_ERRORS = (
    *_NO_SUCH_VALUE,
    errors.QueryCanceled,
    psycopg.ProgrammingError,
    psycopg.IntegrityError,
    psycopg.NotSupportedError,
)

_needs_no_escape = re.compile(rb"[\w .:+-]*").fullmatch


class TableUnreadable(Exception):
    """A table cannot be read just now."""


class TableLocked(TableUnreadable):
    """A migration holds the table."""


class TableAltered(TableUnreadable):
    """The table is no longer as we know it, or no longer ours to read."""


class _ByteLimitReached(Exception):
    """Leaves a COPY early, which cancels its query."""


class TableSelects:
    """The SELECTs of one table. With `only`, it reads those columns by key even if the others have changed."""

    def __init__(
        self, connection: PgConnection, table: SourceTable, encoder: RowEncoder, only: Sequence[RelationColumn] = ()
    ) -> None:
        self.only = only
        self._connection = connection
        self._table = table
        self.encoder = encoder
        self._columns = ", ".join(f"t.{quote(name)}" for name in encoder.names)
        self._order = ", ".join(f"t.{quote(name)}" for name in encoder.key_names)
        self._filter = "true"
        self._key = [
            comparable(f"t.{quote(name)}", pg_type)
            for name, pg_type in zip(encoder.key_names, encoder.key_types, strict=True)
        ]
        self._operators = [pg_type.operators for pg_type in encoder.key_types]
        self._limit = self._max_rows = MAX_ROWS

    def estimate(self, leaves: Sequence[int] | None) -> int:
        whole = self._table.leaves or [self._table.oid, *self._table.children]
        return estimate_rows(self._connection, list(leaves or whole))

    def after(
        self, cursor: Cursor, leaf: int | None, among: str = "true", most: int = sys.maxsize
    ) -> tuple[list[Values], Cursor]:
        """The next rows in key order, of one partition or child if given, and the cursor past them."""
        return self._range(self._read_marked, lambda row: row, cursor, leaf, among, most)

    def first(self, count: int) -> list[Values]:
        return self.after(None, None, most=count)[0]

    def chunk_after(self, cursor: Cursor, leaf: int | None, most: int = sys.maxsize) -> tuple[Chunk, Cursor]:
        """Like `after`, for a snapshot. The compiled decoder takes most lines straight to JSON."""
        if self._table.children or self._table.document:  # a line is then not all that makes an event
            found, cursor = self.after(cursor, leaf, most=most)
            return {self.encoder.key(row): row for row in found}, cursor
        chunk: Chunk = {}
        size = 0

        def parse(lines: list[bytes]) -> list[bytes]:
            nonlocal size
            self.encoder.add_lines(lines, chunk)
            size += sum(map(len, lines))
            return lines[-1:] * len(lines)  # only their number and the last one matter

        def read(query: str) -> tuple[list[bytes], bool]:
            return _copy_batches(parse, self._connection, query, MAX_BYTES)

        _, cursor = self._range(read, split_line, cursor, leaf, "true", most)
        if chunk:  # stay under the byte limit, since it takes a new connection to cancel a query
            row_bytes = size / len(chunk) + _VALUE_OVERHEAD_BYTES * len(self.encoder.names)
            self._limit = max(1, min(self._limit, int(0.8 * MAX_BYTES / row_bytes)))
        return chunk, cursor

    def by_keys(self, keys: Sequence[bytes]) -> dict[bytes, Values | None]:
        """The row of each key, or None where there is none. If they are many or large, only of the first ones."""
        keys = keys[:MAX_KEYS]
        parsed = {number: texts for number, key in enumerate(keys) if (texts := self.encoder.parse_key(key))}
        try:
            return self._look_up(keys, parsed)
        except TableAltered:
            readable = self._readable(parsed)
            if len(readable) == len(parsed):
                raise
        return self._look_up(keys, readable)

    def _locked(self, only: Sequence[RelationColumn] = ()) -> AbstractContextManager[None]:
        return locked(self._connection, self._table.members, only)

    def _range(
        self,
        read: Callable[[str], tuple[list[T], bool]],
        values_of: Callable[[T], Values],
        cursor: Cursor,
        leaf: int | None,
        among: str,
        most: int = sys.maxsize,
    ) -> tuple[list[T], Cursor]:
        limit = min(self._limit, most)
        child = self._table.children.get(leaf or 0)
        source = f"ONLY {child.sql_name}" if child else self._table.sql_rows
        with self._locked():
            conditions = [self._beyond(cursor) if cursor else "true", self._within(leaf) if leaf else "true", among]
            rows, whole = read(
                f"SELECT {self._columns} FROM {source} t "
                f"WHERE {' AND '.join(conditions)} AND {self._filter} ORDER BY {self._order} LIMIT {limit}"
            )
        last = whole and len(rows) < limit
        self._limit = min(self._max_rows, self._limit + self._limit // 4 + 1) if whole else max(1, len(rows) // 2)
        return rows, None if last else self.encoder.key_values(values_of(rows[-1]))

    def _look_up(self, keys: Sequence[bytes], parsed: Mapping[int, list[bytes]]) -> dict[bytes, Values | None]:
        found: dict[bytes, Values] = {}
        if parsed:
            listed, equal = self._listed(parsed)
            with self._locked(self.only):
                rows, whole = self._read(
                    f"SELECT k.column1, {self._columns} FROM {listed} "
                    f"JOIN {self._table.sql_rows} t ON {equal} WHERE {self._filter} ORDER BY 1",
                    extra=1,
                )
                marked = self._mark_ambiguous([row[1:] for row in rows])
            # By the row's own bytes: to Postgres 1.0 equals 1.00, but in a topic those are two keys.
            found = {self.encoder.key(row): row for row in marked}
            keys = keys if whole else keys[: int(rows[-1][0] or 0) + 1]
        return {key: found.get(key) for key in keys}

    def _listed(self, keys: Mapping[int, list[bytes]]) -> tuple[str, str]:
        """The numbered keys as the table `k`, and the condition that joins it to `t`."""
        listed = ", ".join(f"({number}, {', '.join(self._literals(texts))})" for number, texts in keys.items())
        equal = (f"{column} {self._operators[i].equal} k.column{i + 2}" for i, column in enumerate(self._key))
        return f"(VALUES {listed}) k", " AND ".join(equal)

    def _read_marked(self, query: str) -> tuple[list[Values], bool]:
        rows, whole = self._read(query)
        return self._mark_ambiguous(rows), whole

    def _mark_ambiguous(self, rows: list[Values]) -> list[Values]:
        """Marks the rows whose key a child table has too, in the transaction that read them."""
        if not (rows and self._table.children):
            return rows
        listed, equal = self._listed(dict(enumerate(map(self.encoder.key_values, rows))))
        holders = f"SELECT count(*) FROM {self._table.sql_rows} t WHERE {equal} AND {self._filter}"
        shared, _ = copy_rows(self._connection, f"SELECT k.column1 FROM {listed} WHERE ({holders}) > 1", MAX_BYTES)
        numbers = {int(number or 0) for (number,) in shared}
        return [AmbiguousRow(row) if number in numbers else row for number, row in enumerate(rows)]

    def _readable(self, parsed: dict[int, list[bytes]]) -> dict[int, list[bytes]]:
        """Leaves out the keys that Postgres cannot read, and that no row can therefore have."""
        for index in range(len(self._key)):
            texts = {key[index] for key in parsed.values()}
            if not texts or not self._refuses(index, map(literal, texts)):
                continue
            refused = {text for text in texts if self._refuses(index, [literal(text)])}
            if not self._refuses(index, ["NULL"]):  # else it is the table that has gone, by that name
                parsed = {number: key for number, key in parsed.items() if key[index] not in refused}
        return parsed

    def _refuses(self, index: int, literals: Iterable[str]) -> bool:
        listed = ", ".join(f"({self._typed(index, each)})" for each in literals)
        try:
            self._connection.execute(f"SELECT FROM (VALUES {listed}) k LIMIT 0".encode(), prepare=False)
        except TABLE_ERRORS as error:
            return isinstance(error, _NO_SUCH_VALUE)  # a row can outlast a grant, or a constraint added NOT VALID
        return False

    def _read(self, query: str, extra: int = 0) -> tuple[list[Values], bool]:
        """The first rows, and whether those are all. Each starts with `extra` values that are not the row's."""
        return copy_rows(self._connection, query, MAX_BYTES)

    def _beyond(self, cursor: Sequence[bytes], as_row: bool = True) -> str:
        values = self._literals(cursor)
        if as_row and all(operators == BUILT_IN_OPERATORS for operators in self._operators):
            return f"({', '.join(self._key)}) > ({', '.join(values)})"
        # An extension's order, citext's for one, needs its own operators, and a row comparison names only one.
        columns = list(zip(self._key, self._operators, values, strict=True))
        equal = [f"{column} {operators.equal} {value}" for column, operators, value in columns]
        greater = [f"{column} {operators.greater} {value}" for column, operators, value in columns]
        cases = " OR ".join(" AND ".join([*equal[:index], last]) for index, last in enumerate(greater))
        return f"{self._key[0]} {self._operators[0].at_least} {values[0]} AND ({cases})"

    def _within(self, leaf: int) -> str:
        # A partition is read through its root, since a grant on that does not reach it. A child has no bounds.
        bounds = self._connection.one_row("SELECT pg_get_partition_constraintdef(%s::oid)", leaf)[0]
        return f"t.tableoid = {leaf} AND ({bounds or 'true'})"

    def _literals(self, texts: Sequence[bytes]) -> list[str]:
        return [self._typed(index, literal(text)) for index, text in enumerate(texts)]

    def _typed(self, index: int, value: str) -> str:
        return typed(value, self._table, self.encoder.key_names[index])


@contextmanager
def locked(
    connection: PgConnection,
    tables: Sequence[SourceTable],
    only: Sequence[RelationColumn] = (),
    views: Sequence[str] = (),
) -> Iterator[None]:
    """A transaction that reads these tables. It locks first and never waits, or it could deadlock a migration.

    Their columns must be as we know them: all of them, or `only` these of a single table.
    """
    tables = list({table.oid: table for table in tables}.values())
    known = [(t.oid, a.number, a.name, a.type_oid, a.type_modifier) for t in tables for a in t.attributes]
    lock = f"LOCK TABLE {', '.join([*(table.sql_name for table in tables), *views])} IN ACCESS SHARE MODE NOWAIT"
    try:
        connection.execute(f"BEGIN ISOLATION LEVEL REPEATABLE READ; {lock}; SAVEPOINT locked".encode())
        found = connection.execute(_COLUMNS, [[quote(table.schema, table.name) for table in tables]]).fetchall()
        if not (all(_is_among(found, tables[0], column) for column in only) if only else found == known):
            raise TableAltered("its columns have changed")
        if any(select_could_leak(connection, table) for table in tables):
            raise TableAltered("a generated column may now use a hidden one")
        yield
    except errors.LockNotAvailable:
        raise TableLocked("a migration has it locked") from None
    except TABLE_ERRORS as error:
        raise TableAltered(reason(error)) from None
    finally:
        if not connection.broken:
            connection.rollback()


def estimate_rows(connection: PgConnection, oids: list[int]) -> int:
    return int(connection.one_row(_ESTIMATE, oids)[0])


def is_locked(connection: PgConnection, table: SourceTable) -> bool:
    try:
        with suppress(TableAltered), locked(connection, [table]):
            pass
    except TableLocked:
        return True
    return False


def _is_among(found: list[tuple[Any, ...]], table: SourceTable, column: RelationColumn) -> bool:
    """Goes by the column's number too, if we know that: a hidden column may have taken its name."""
    attribute, wanted = table.attribute(column.name), [column.name, column.type_oid, column.type_modifier]
    return any(
        oid == table.oid and described == wanted and (attribute is None or attribute.number == number)
        for oid, number, *described in found
    )


def copy_rows(connection: PgConnection, query: str, max_bytes: int) -> tuple[list[Values], bool]:
    """Within `locked`: rows up to a limit, one at least, and whether those were all."""
    return copy_as(split_line, connection, query, max_bytes)


def copy_as(parse: Callable[[bytes], T], connection: PgConnection, query: str, max_bytes: int) -> tuple[list[T], bool]:
    return _copy_batches(lambda lines: map(parse, lines), connection, query, max_bytes)


def _copy_batches(
    parse: Callable[[list[bytes]], Iterable[T]], connection: PgConnection, query: str, max_bytes: int
) -> tuple[list[T], bool]:
    """Parses the lines that start within `max_bytes`, as they arrive."""
    rows: list[T] = []
    size = 0
    try:
        with connection.cursor() as cursor, cursor.copy(copy_command(connection, query)):
            overhead = _VALUE_OVERHEAD_BYTES * (cursor.pgresult.nfields if cursor.pgresult else 0)
            for lines in _line_batches(connection):
                first, size = size, size + sum(map(len, lines)) + overhead * len(lines)
                if size - len(lines[-1]) - overhead >= max_bytes:
                    starts = accumulate((len(line) + overhead for line in lines), initial=first)
                    rows += parse(lines[: sum(start < max_bytes for start in starts)])
                    raise _ByteLimitReached
                rows += parse(lines)
    except _ByteLimitReached:
        connection.execute("ROLLBACK TO locked")
        return rows, False
    return rows, True


def copy_command(connection: PgConnection, query: str) -> bytes:
    return f"COPY ({query}) TO STDOUT (ENCODING '{connection.transfer_encoding}')".encode()


def _line_batches(connection: PgConnection) -> Iterator[list[bytes]]:
    """The lines of the running COPY. psycopg's own loop costs as much as decoding a row."""
    with selectors.DefaultSelector() as readable:
        readable.register(connection.pgconn.socket, selectors.EVENT_READ)
        received = 0
        while True:
            lines, has_ended = take_copy_data(connection.pgconn)
            if has_ended:  # first, since the caller may stop at these lines, and psycopg cannot cancel an ended COPY
                connection.await_end(readable)
            if lines:
                yield lines
            if has_ended:
                return
            received += (size := sum(map(len, lines)))
            if received > _LONG_COPY_BYTES and 0 < size < 1.5 * _SEND_BYTES and not readable.select(0):
                time.sleep(_GATHER_SECONDS)  # we have caught up, and a wake-up for each send costs both ends
            connection.await_input(readable)


def comparable(column: str, pg_type: PgType) -> str:
    """A column as SQL can compare it. A domain over an enum has no operators without the cast."""
    return f"{column}::{pg_type.name}" if pg_type.output == "enum_out" else column


def typed(value: str, table: SourceTable, column: str) -> str:
    """Gives a value a column's type. A cast would break when the type is renamed, and need a grant on its schema."""
    return f"coalesce({value}, (NULL::{quote(table.schema, table.name)}).{quote(column)})"


def literal(text: bytes) -> str:
    if _needs_no_escape(text):
        return f"'{text.decode()}'"
    if b"\0" not in text:  # which is for Postgres to refuse
        with suppress(UnicodeDecodeError):  # in a SQL_ASCII database
            return sql.quote(text.decode())
    return "E'" + "".join(f"\\x{byte:02x}" for byte in text) + "'"
