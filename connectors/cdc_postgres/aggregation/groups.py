"""Runs an aggregation: read-only, in parts where an index allows, and never in a migration's way."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from tempfile import TemporaryFile
from typing import IO

import psycopg
from psycopg import errors

from cdc import Aggregation, FatalError, Uncomputable
from cdc.event import NULL
from cdc_postgres.aggregation.query import GroupQuery, columns_of
from cdc_postgres.catalog.table import Table
from cdc_postgres.connection import Connection, connect, one_row, postgres_errors, reason, transfer_encoding
from cdc_postgres.reading.queries import TABLE_ERRORS, Locked, is_locked, locked
from cdc_postgres.scope import Scope
from cdc_postgres.table_rows import patiently
from cdc_postgres.values.copy_text import split_line
from cdc_postgres.values.decode import codec
from cdc_postgres.values.scalars import Decoder
from cdc_postgres.values.types import Types

PART_ROWS = 200_000
STATEMENT_SECONDS = 60  # a longer snapshot would hold up vacuum
WATCH_SECONDS = 0.1

_IS_INDEXED = """
    SELECT EXISTS (SELECT FROM pg_index JOIN pg_class ON oid = indexrelid
                    WHERE indrelid = %s::oid AND indkey[0] = %s AND indisvalid AND indpred IS NULL
                      AND relam = (SELECT oid FROM pg_am WHERE amname = 'btree'))
"""


def groups(
    scope: Scope, table: Table, aggregation: Aggregation, pulse: Callable[[], None]
) -> Generator[Sequence[bytes], None, None]:
    if table.document:
        raise Uncomputable("its input is a document")
    if hidden := [name for name in columns_of(aggregation) if name not in table.shown]:
        raise Uncomputable(f"it uses the column {hidden[0]}, which is masked or excluded")
    since, until = (each.isoformat() if each else None for each in (aggregation.since, aggregation.until))
    try:
        with postgres_errors(), connect(scope) as connection, connect(scope) as watcher, TemporaryFile() as file:
            reading = _Reading(connection, watcher, table, aggregation, pulse)
            while True:
                decoders, since = patiently(table.label, partial(reading.part, since, until, file))
                file.seek(0)
                for line in file:  # only now, so that the snapshot does not last while the caller works
                    pairs = zip(decoders, split_line(memoryview(line)), strict=True)
                    yield [NULL if value is None else decode(value) for decode, value in pairs]
                if since is None:
                    return
    except UnicodeDecodeError:
        raise Uncomputable("a result holds text that is not UTF-8") from None
    except OSError as error:
        raise FatalError(f"Cannot use a temporary file: {error}.", "Point TMPDIR at a disk with room.") from None


class _Reading:
    def __init__(
        self,
        connection: Connection,
        watcher: Connection,
        table: Table,
        aggregation: Aggregation,
        pulse: Callable[[], None],
    ) -> None:
        self._connection = connection
        self._watcher = watcher
        self._table = table
        self._pulse = pulse
        self._types = Types(connection)
        connection.execute(
            f"SET default_transaction_read_only = on; SET statement_timeout = '{STATEMENT_SECONDS}s'".encode()
        )
        time = table.attribute(aggregation.time)
        assert time
        self._query = GroupQuery(table, aggregation, self._types.get(time.type_oid).output == "timestamptz_out")
        # With no index, each part would cost a scan of the whole table.
        can_split = not (aggregation.correction or table.children)
        self._in_parts = can_split and one_row(connection, _IS_INDEXED, table.oid, time.number)[0]
        self._advice = f" (an index on {time.name} lets it work in parts)" if can_split and not self._in_parts else ""

    def part(self, since: str | None, until: str | None, file: IO[bytes]) -> tuple[list[Decoder], str | None]:
        """Writes the first groups as lines of COPY. Returns their decoders, and where the rest start, if any do.

        It gives way as soon as a migration waits for the table, since the application's queries queue behind that.
        """
        self._pulse()
        with ThreadPoolExecutor(1) as thread:
            copying = thread.submit(self._copy, since, until, file)
            try:
                while wait([copying], WATCH_SECONDS).not_done:
                    self._pulse()
                    if is_locked(self._watcher, self._table):
                        raise Locked("a migration waits for it")
            finally:
                while not copying.done():  # a cancellation between two statements is lost
                    self._connection.cancel_safe()
                    wait([copying], WATCH_SECONDS)
                self._connection.rollback()  # and one may have hit the rollback
        return copying.result()

    def _copy(self, since: str | None, until: str | None, file: IO[bytes]) -> tuple[list[Decoder], str | None]:
        connection, rest = self._connection, None
        file.seek(0)
        file.truncate()
        with locked(connection, [self._table]), connection.cursor() as cursor:
            try:
                if self._in_parts:
                    (rest,) = cursor.execute(self._query.boundary(since, until, PART_ROWS).encode()).fetchone() or [
                        None
                    ]
                query = self._query.groups(since, rest or until)
                # `binary` takes the extended protocol, in which Postgres refuses a second statement.
                described = cursor.execute(f"{query} LIMIT 0".encode(), binary=True).description or ()
                with cursor.copy(
                    f"COPY ({query}) TO STDOUT (ENCODING '{transfer_encoding(connection)}')".encode()
                ) as copy:
                    file.writelines(copy)
            except TABLE_ERRORS as error:
                raise self._refusal(error) from None
        return [codec(self._types.get(column.type_code))[1] for column in described], rest

    def _refusal(self, error: psycopg.Error) -> Uncomputable:
        if isinstance(error, errors.QueryCanceled):
            return Uncomputable(f"Postgres did not finish it in {STATEMENT_SECONDS:g} s{self._advice}")
        return Uncomputable(f"Postgres cannot run it: {reason(error)}")
