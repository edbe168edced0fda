"""Reads rows beside the stream: briefly, in bounded memory, and never in a migration's way."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import psycopg
from psycopg import errors, sql

from cdc_postgres.catalog.table import Table
from cdc_postgres.connection import Connection, one_row, reason, transfer_encoding
from cdc_postgres.identifiers import quote
from cdc_postgres.values.rows import RowFormat, Values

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
        self._key = [f"t.{quote(name)}" for name in row_format.key_names]
        self._limit = MAX_ROWS

    def estimate(self, leaves: Sequence[int] | None) -> int:
        return int(one_row(self._connection, _ESTIMATE, list(leaves or self._table.leaves or [self._table.oid]))[0])

    def after(self, cursor: Sequence[bytes] | None, leaf: int | None) -> tuple[list[Values], bool]:
        """The next rows in key order, of one partition if given, and whether they are the last."""
        with self._locked():
            conditions = [self._beyond(cursor) if cursor else "true", self._within(leaf) if leaf else "true"]
            rows, whole = self._copy(
                f"SELECT {self._columns} FROM {self._table.sql_name} t WHERE {' AND '.join(conditions)} "
                f"ORDER BY {', '.join(self._key)} LIMIT {self._limit}"
            )
        last = whole and len(rows) < self._limit
        self._limit = min(MAX_ROWS, self._limit + self._limit // 4 + 1) if whole else max(1, len(rows) // 2)
        return rows, last

    def by_keys(self, keys: Sequence[bytes]) -> dict[bytes, Values | None]:
        """The row of each key, or None where there is none. If they are many or large, only of the first ones."""
        keys = keys[:MAX_KEYS]
        try:
            return self._look_up(keys)
        except psycopg.DataError:
            # Postgres cannot read one of the keys, such as an enum label since renamed. So no row has it.
            return {keys[0]: None} if len(keys) == 1 and self._is_unreadable(keys[0]) else self._halve(keys)

    def _look_up(self, keys: Sequence[bytes]) -> dict[bytes, Values | None]:
        parsed = [(number, texts) for number, key in enumerate(keys) if (texts := self._format.parse_key(key))]
        found: dict[bytes, Values] = {}
        if parsed:
            listed = ", ".join(f"({number}, {', '.join(self._literals(texts))})" for number, texts in parsed)
            equal = (f"{column} {self._operator(i, '=')} k.column{i + 2}" for i, column in enumerate(self._key))
            with self._locked():
                rows, whole = self._copy(
                    f"SELECT k.column1, {self._columns} FROM (VALUES {listed}) k "
                    f"JOIN {self._table.sql_name} t ON {' AND '.join(equal)} ORDER BY 1"
                )
            # By the row's own bytes: Postgres takes 1.0 for 1.00, but in a topic those are two keys.
            found = {self._format.key(row[1:]): row[1:] for row in rows}
            keys = keys if whole else keys[: int(rows[-1][0] or 0) + 1]
        return {key: found.get(key) for key in keys}

    def _halve(self, keys: Sequence[bytes]) -> dict[bytes, Values | None]:
        if len(keys) == 1:
            raise Altered("Postgres cannot compute or send one of its rows")
        return self.by_keys(keys[: len(keys) // 2])

    def _is_unreadable(self, key: bytes) -> bool:
        try:
            self._connection.execute(f"SELECT {', '.join(self._literals(self._format.parse_key(key) or []))}".encode())
        except psycopg.DataError:
            return True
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
        except (psycopg.ProgrammingError, errors.InvalidSchemaName) as error:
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
        if all(pg_type.operator_schema == "pg_catalog" for pg_type in self._format.key_types):
            return f"({', '.join(self._key)}) > ({', '.join(values)})"

        # An extension's order, citext's for one, needs its own operators, and a row comparison names only one.
        def compare(index: int, operator: str) -> str:
            return f"{self._key[index]} {self._operator(index, operator)} {values[index]}"

        cases = (" AND ".join([*(compare(j, "=") for j in range(i)), compare(i, ">")]) for i in range(len(values)))
        return f"{compare(0, '>=')} AND ({' OR '.join(cases)})"

    def _within(self, leaf: int) -> str:
        # Through the root, since a grant on it does not reach its partitions.
        bounds = one_row(self._connection, "SELECT pg_get_partition_constraintdef(%s::oid)", leaf)[0]
        return f"t.tableoid = {leaf} AND ({bounds or 'true'})"

    def _operator(self, index: int, operator: str) -> str:
        return f"OPERATOR({quote(self._format.key_types[index].operator_schema)}.{operator})"

    def _literals(self, texts: Sequence[bytes]) -> list[str]:
        return [f"{_literal(text)}::{each.name}" for text, each in zip(texts, self._format.key_types, strict=True)]


def _literal(text: bytes) -> str:
    try:
        return sql.quote(text.decode())
    except UnicodeDecodeError:  # in a SQL_ASCII database
        return "E'" + "".join(f"\\x{byte:02x}" for byte in text) + "'"


def _fields(line: bytes) -> Values:
    if b"\\" not in line:
        return line.split(b"\t")
    return [None if field == b"\\N" else _ESCAPE.sub(_unescape, field) for field in line.split(b"\t")]


def _unescape(match: re.Match[bytes]) -> bytes:
    return _ESCAPED.get(match[1], match[1])
