"""Reads rows beside the stream: briefly, in bounded memory, and never in a migration's way."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import psycopg
from psycopg import errors, sql

from cdc_postgres.catalog.table import Table
from cdc_postgres.connection import Connection, one_row, reason, transfer_encoding
from cdc_postgres.identifiers import quote
from cdc_postgres.values.rows import RowFormat, Values
from cdc_postgres.values.types import BUILT_IN_OPERATORS

MAX_ROWS = 5000
MAX_KEYS = 1000
MAX_BYTES = 4 << 20

_ESCAPE = re.compile(rb"\\(.)", re.DOTALL)
_ESCAPED = {b"b": b"\b", b"f": b"\f", b"n": b"\n", b"r": b"\r", b"t": b"\t", b"v": b"\v"}
_COLUMNS = """
    SELECT attrelid, attnum, attname, atttypid, atttypmod FROM pg_attribute
     WHERE attrelid = %s::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum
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
_TABLE_ERRORS = (
    *_NO_SUCH_VALUE,
    errors.QueryCanceled,
    psycopg.ProgrammingError,
    psycopg.IntegrityError,
    psycopg.NotSupportedError,
)


class Locked(Exception):
    """A migration holds the table."""


class Altered(Exception):
    """The table is no longer as we know it, or no longer ours to read."""


class _Enough(Exception):
    pass


class Selects:
    def __init__(self, connection: Connection, table: Table, row_format: RowFormat) -> None:
        self._connection = connection
        self._table = table
        self._format = row_format
        self._columns = ", ".join(f"t.{quote(name)}" for name in row_format.names)
        self._order = ", ".join(f"t.{quote(name)}" for name in row_format.key_names)
        # A domain over an enum has no operators without the cast.
        self._key = [
            f"t.{quote(name)}::{pg_type.name}" if pg_type.output == "enum_out" else f"t.{quote(name)}"
            for name, pg_type in zip(row_format.key_names, row_format.key_types, strict=True)
        ]
        self._operators = [pg_type.operators for pg_type in row_format.key_types]
        self._limit = MAX_ROWS

    def estimate(self, leaves: Sequence[int] | None) -> int:
        return int(one_row(self._connection, _ESTIMATE, list(leaves or self._table.leaves or [self._table.oid]))[0])

    def after(self, cursor: Sequence[bytes] | None, leaf: int | None) -> tuple[list[Values], bool]:
        """The next rows in key order, of one partition if given, and whether they are the last."""
        with self._locked():
            conditions = [self._beyond(cursor) if cursor else "true", self._within(leaf) if leaf else "true"]
            rows, whole = self._copy(
                f"SELECT {self._columns} FROM {self._table.sql_name} t WHERE {' AND '.join(conditions)} "
                f"ORDER BY {self._order} LIMIT {self._limit}"
            )
        last = whole and len(rows) < self._limit
        self._limit = min(MAX_ROWS, self._limit + self._limit // 4 + 1) if whole else max(1, len(rows) // 2)
        return rows, last

    def by_keys(self, keys: Sequence[bytes]) -> dict[bytes, Values | None]:
        """The row of each key, or None where there is none. If they are many or large, only of the first ones."""
        keys = keys[:MAX_KEYS]
        parsed = {number: texts for number, key in enumerate(keys) if (texts := self._format.parse_key(key))}
        try:
            return self._look_up(keys, parsed)
        except Altered:
            readable = self._readable(parsed)
            if len(readable) == len(parsed):
                raise
        return self._look_up(keys, readable)

    def _look_up(self, keys: Sequence[bytes], parsed: Mapping[int, list[bytes]]) -> dict[bytes, Values | None]:
        found: dict[bytes, Values] = {}
        if parsed:
            listed = ", ".join(f"({number}, {', '.join(self._literals(texts))})" for number, texts in parsed.items())
            equal = (f"{column} {self._operators[i].equal} k.column{i + 2}" for i, column in enumerate(self._key))
            with self._locked():
                rows, whole = self._copy(
                    f"SELECT k.column1, {self._columns} FROM (VALUES {listed}) k "
                    f"JOIN {self._table.sql_name} t ON {' AND '.join(equal)} ORDER BY 1"
                )
            # By the row's own bytes: Postgres takes 1.0 for 1.00, but in a topic those are two keys.
            found = {self._format.key(row[1:]): row[1:] for row in rows}
            keys = keys if whole else keys[: int(rows[-1][0] or 0) + 1]
        return {key: found.get(key) for key in keys}

    def _readable(self, parsed: dict[int, list[bytes]]) -> dict[int, list[bytes]]:
        """Without the keys that Postgres cannot read, and that no row can therefore have."""
        for index in range(len(self._key)):
            texts = {key[index] for key in parsed.values()}
            if not texts or not self._refuses(index, map(_literal, texts)):
                continue
            refused = {text for text in texts if self._refuses(index, [_literal(text)])}
            if not self._refuses(index, ["NULL"]):  # else it is the table that has gone, by that name
                parsed = {number: key for number, key in parsed.items() if key[index] not in refused}
        return parsed

    def _refuses(self, index: int, literals: Iterable[str]) -> bool:
        listed = ", ".join(f"({self._typed(index, literal)})" for literal in literals)
        try:
            self._connection.execute(f"SELECT FROM (VALUES {listed}) k LIMIT 0".encode(), prepare=False)
        except _TABLE_ERRORS as error:
            return isinstance(error, _NO_SUCH_VALUE)  # a row can outlast a grant, or a constraint added NOT VALID
        return False

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Lock first and never wait: queued behind a migration, we could cost it a deadlock."""
        table = self._table
        known = [(table.oid, each.number, each.name, each.type_oid, each.type_modifier) for each in table.attributes]
        try:
            self._connection.execute(f"BEGIN; LOCK TABLE {table.sql_name} IN ACCESS SHARE MODE NOWAIT".encode())
            if self._connection.execute(_COLUMNS, [quote(table.schema, table.name)]).fetchall() != known:
                raise Altered("its columns have changed")
            yield
        except errors.LockNotAvailable:
            raise Locked("a migration has it locked") from None
        except _TABLE_ERRORS as error:
            raise Altered(reason(error)) from None
        finally:
            if not self._connection.broken:
                self._connection.rollback()

    def _copy(self, query: str) -> tuple[list[Values], bool]:
        """Rows up to the limit in bytes, and whether those were all."""
        rows: list[Values] = []
        size = 0
        command = f"COPY ({query}) TO STDOUT (ENCODING '{transfer_encoding(self._connection)}')"
        try:
            with self._connection.cursor().copy(command.encode()) as copy:
                for line in copy:
                    if size >= MAX_BYTES:
                        raise _Enough  # which cancels the query
                    size += len(line)
                    rows.append(_fields(bytes(line[:-1])))
        except _Enough:
            return rows, False
        return rows, True

    def _beyond(self, cursor: Sequence[bytes]) -> str:
        values = self._literals(cursor)
        if all(operators == BUILT_IN_OPERATORS for operators in self._operators):
            return f"({', '.join(self._key)}) > ({', '.join(values)})"
        # An extension's order, citext's for one, needs its own operators, and a row comparison names only one.
        columns = list(zip(self._key, self._operators, values, strict=True))
        equal = [f"{column} {operators.equal} {value}" for column, operators, value in columns]
        greater = [f"{column} {operators.greater} {value}" for column, operators, value in columns]
        cases = " OR ".join(" AND ".join([*equal[:index], last]) for index, last in enumerate(greater))
        return f"{self._key[0]} {self._operators[0].at_least} {values[0]} AND ({cases})"

    def _within(self, leaf: int) -> str:
        # Through the root, since a grant on it does not reach its partitions.
        bounds = one_row(self._connection, "SELECT pg_get_partition_constraintdef(%s::oid)", leaf)[0]
        return f"t.tableoid = {leaf} AND ({bounds or 'true'})"

    def _literals(self, texts: Sequence[bytes]) -> list[str]:
        return [self._typed(index, _literal(text)) for index, text in enumerate(texts)]

    def _typed(self, index: int, literal: str) -> str:
        """As a key column's type. A cast would break when that is renamed, and need a grant on its schema."""
        table = quote(self._table.schema, self._table.name)
        return f"coalesce({literal}, (NULL::{table}).{quote(self._format.key_names[index])})"


def _literal(text: bytes) -> str:
    if b"\0" not in text:  # which is for Postgres to refuse
        with suppress(UnicodeDecodeError):  # in a SQL_ASCII database
            return sql.quote(text.decode())
    return "E'" + "".join(f"\\x{byte:02x}" for byte in text) + "'"


def _fields(line: bytes) -> Values:
    if b"\\" not in line:
        return line.split(b"\t")
    return [None if field == b"\\N" else _ESCAPE.sub(_unescape, field) for field in line.split(b"\t")]


def _unescape(match: re.Match[bytes]) -> bytes:
    return _ESCAPED.get(match[1], match[1])
