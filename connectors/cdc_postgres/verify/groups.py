"""Has Postgres compute a stream's windows as a GROUP BY, for `cdc verify` to compare with the stream's results."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import timedelta
from functools import partial
from tempfile import TemporaryFile
from typing import IO, TypeVar

from psycopg import errors, sql

from cdc import Aggregation, Uncomputable
from cdc.rows import NULL
from cdc.spill import SpillError
from cdc_postgres.catalog.tables import SourceTable
from cdc_postgres.catalog.types import TypeCatalog
from cdc_postgres.connection import PgConnection, connect, connected, reason
from cdc_postgres.identifiers import quote
from cdc_postgres.rows import split_line
from cdc_postgres.scope import Scope
from cdc_postgres.selects import TABLE_ERRORS, TableLocked, copy_command, is_locked, locked
from cdc_postgres.values import Decoder, codec
from cdc_postgres.verify.tables import retry_while_locked

T = TypeVar("T")

PART_ROWS = 200_000
STATEMENT_SECONDS = 60  # a longer snapshot would hold up vacuum
WATCH_SECONDS = 0.1

_HOUR_MS = 3_600_000
_LONGEST_MONTH = timedelta(days=31)
_LARGEST_CLOCK_CHANGE = timedelta(days=1)

_IS_INDEXED = """
    SELECT EXISTS (SELECT FROM pg_index JOIN pg_class ON oid = indexrelid
                    WHERE indrelid = %s::oid AND indkey[0] = %s AND indisvalid AND indpred IS NULL
                      AND relam = (SELECT oid FROM pg_am WHERE amname = 'btree'))
"""


def groups(
    scope: Scope, table: SourceTable, aggregation: Aggregation, check_cancelled: Callable[[], None]
) -> Generator[Sequence[bytes], None, None]:
    """Computes an aggregation: read-only, in parts where an index allows, and never in a migration's way."""
    if table.document:
        raise Uncomputable("its input is a document")
    used = [aggregation.time, *(aggregation.correction or ()), *aggregation.by, *aggregation.columns]
    if hidden := [name for name in used if name not in table.shown]:
        raise Uncomputable(f"it uses the column {hidden[0]}, which is masked or excluded")
    since, until = (each.isoformat() if each else None for each in (aggregation.since, aggregation.until))
    try:
        with connected(scope) as connection, connect(scope) as watcher, TemporaryFile() as file:
            reader = _GroupReader(connection, table, aggregation)
            while True:
                part = partial(reader.part, since, until, file)
                attempt = partial(reader.run_cancellable, part, watcher, check_cancelled)
                decoders, since = retry_while_locked(table.label, attempt)
                file.seek(0)
                for line in file:  # only now, so that the snapshot does not last while the caller works
                    pairs = zip(decoders, split_line(memoryview(line)), strict=True)
                    yield [NULL if value is None else decode(value) for decode, value in pairs]
                if since is None:
                    return
    except UnicodeDecodeError:
        raise Uncomputable("a result holds text that is not UTF-8") from None
    except OSError as error:
        raise SpillError.of(error) from None


class _GroupReader:
    """Runs an aggregation's query, in parts where an index allows."""

    def __init__(self, connection: PgConnection, table: SourceTable, aggregation: Aggregation) -> None:
        self._connection = connection
        self._table = table
        self._types = TypeCatalog(connection)
        connection.execute("SET default_transaction_read_only = on")
        connection.execute(f"SET statement_timeout = '{STATEMENT_SECONDS}s'".encode())
        time = table.attribute(aggregation.time)
        assert time
        self._query = _GroupQuery(table, aggregation, self._types.get(time.type_oid).output == "timestamptz_out")
        # With no index, each part would cost a scan of the whole table.
        can_split = not (aggregation.correction or table.children)
        self._in_parts = can_split and connection.one_row(_IS_INDEXED, table.oid, time.number)[0]
        self._advice = f" (an index on {time.name} lets it work in parts)" if can_split and not self._in_parts else ""

    def run_cancellable(self, work: Callable[[], T], watcher: PgConnection, check_cancelled: Callable[[], None]) -> T:
        """Cancels `work` once a migration waits for the table, since the application's queries queue behind that."""
        check_cancelled()
        with ThreadPoolExecutor(1) as thread:
            working = thread.submit(work)
            try:
                while wait([working], WATCH_SECONDS).not_done:
                    check_cancelled()
                    if is_locked(watcher, self._table):
                        raise TableLocked("a migration waits for it")
            finally:
                while not working.done():  # a cancellation between two statements is lost
                    self._connection.cancel_safe()
                    wait([working], WATCH_SECONDS)
                self._connection.rollback()  # and one may have hit the rollback
        return working.result()

    def part(self, since: str | None, until: str | None, file: IO[bytes]) -> tuple[list[Decoder], str | None]:
        """Writes the first groups as lines of COPY. Returns their decoders, and where the rest start, if any do."""
        connection, rest = self._connection, None
        file.seek(0)
        file.truncate()
        with locked(connection, [self._table]), connection.cursor() as cursor:
            try:
                if self._in_parts:
                    boundary = self._query.boundary(since, until, PART_ROWS)
                    (rest,) = cursor.execute(boundary.encode()).fetchone() or [None]
                query = self._query.groups(since, rest or until)
                # `binary` takes the extended protocol, in which Postgres refuses a second statement.
                described = cursor.execute(f"{query} LIMIT 0".encode(), binary=True).description or ()
                with cursor.copy(copy_command(connection, query)) as copy:
                    file.writelines(copy)
            except errors.QueryCanceled:
                raise Uncomputable(f"Postgres did not finish it in {STATEMENT_SECONDS:g} s{self._advice}") from None
            except TABLE_ERRORS as error:
                raise Uncomputable(f"Postgres cannot run it: {reason(error)}") from None
        return [codec(self._types.get(column.type_code))[1] for column in described], rest


class _GroupQuery:
    """An aggregation as SQL, whose windows come from Postgres's own functions and so test the stream's.

    It is for a session in UTC, where a `timestamp` is that moment. Bounds are the text of a `timestamptz`.
    """

    def __init__(self, table: SourceTable, aggregation: Aggregation, with_zone: bool) -> None:
        """`with_zone` tells that the time's column is a `timestamptz`."""
        self._table = table
        self._aggregation = aggregation
        self._type = "timestamptz" if with_zone else "timestamp"
        self._zone = sql.quote(aggregation.zone or "UTC")
        self._by_wall_clock = aggregation.in_months or _HOUR_MS % aggregation.step != 0
        unit = _LONGEST_MONTH if aggregation.in_months else timedelta(milliseconds=1)
        # How far before and after a window's start its rows can lie.
        self._before = _LARGEST_CLOCK_CHANGE if aggregation.zone and self._by_wall_clock else timedelta(0)
        self._after = unit * aggregation.step * aggregation.hops + self._before

    def groups(self, since: str | None, until: str | None) -> str:
        """The groups whose window starts between these. The aggregates can reach no column but the listed ones."""
        aggregation, time = self._aggregation, self._time()
        rows, windows = [f"isfinite({time})"], ["true"]
        if since:
            rows.append(f"{time} >= {_moment(since)} - {_interval(self._before)}")
            windows.append(f"w.start >= {_moment(since)}")
        if until:
            rows.append(f"{time} < {_moment(until)} + {_interval(self._after)}")
            windows.append(f"w.start < {_moment(until)}")
        names = dict.fromkeys([*aggregation.by, *aggregation.columns])
        used = [f"t.{quote(name)}" for name in names]
        read = [f"{time if name == aggregation.time else f't.{quote(name)}'} AS {quote(name)}" for name in names]
        key = [*map(quote, aggregation.by), '"$start"', '"$end"']
        bounds = [f'w.start::{self._type} AS "$start"', f'w.finish::{self._type} AS "$end"']
        # OFFSET 0 keeps a row's step from being computed again for each use, and lets its windows be cached.
        stepped = (
            f'SELECT {", ".join([*read, self._step(f"({time})::timestamptz")])} AS "$step" '
            f"FROM {self._table.sql_rows} t WHERE {' AND '.join(rows)} OFFSET 0"
        )
        members = (
            f"SELECT {', '.join([*used, *bounds])} FROM ({stepped}) t, "
            f"LATERAL ({self._windows()}) w (start, finish) WHERE {' AND '.join(windows)}"
        )
        return f"SELECT {', '.join([*key, *aggregation.aggregates])} FROM ({members}) t GROUP BY {', '.join(key)}"

    def boundary(self, since: str | None, until: str | None, rows: int) -> str:
        """The time that lies so many rows on, if any. It is far enough that no row is read more than twice."""
        time = self._time()
        least = f"{_moment(since)} + {_interval(self._before + self._after)}" if since else "'-infinity'"
        return (
            f"SELECT greatest(at, {least})::text FROM (SELECT {time}::timestamptz AS at FROM {self._table.sql_rows} t "
            f"WHERE {time} > {_moment(since or '-infinity')} ORDER BY {time} OFFSET {rows} LIMIT 1) found "
            f"WHERE greatest(at, {least}) < {_moment(until or 'infinity')}"
        )

    def _time(self) -> str:
        time = f"t.{quote(self._aggregation.time)}"
        if not self._aggregation.correction:
            return time
        sent, received = (f"t.{quote(name)}::timestamptz" for name in self._aggregation.correction)
        return f"CASE WHEN isfinite({sent}) AND isfinite({received}) THEN {time} + ({received} - {sent}) END"

    def _step(self, time: str) -> str:
        """Where the last of a moment's windows starts: a wall time, or a moment if the step divides an hour."""
        step, wall = self._aggregation.step, f"({time} AT TIME ZONE {self._zone})"
        if self._aggregation.in_months:
            months = f"(12 * (extract(year FROM {wall})::int - 1970) + extract(month FROM {wall})::int - 1)"
            return f"date_trunc('month', {wall}) - mod(mod({months}, {step}) + {step}, {step}) * interval '1 month'"
        origin = f"timestamp 'epoch' + {_interval(timedelta(milliseconds=self._aggregation.origin_ms))}"
        binned = f"date_bin({self._steps('1')}, {wall}, {origin})"
        return binned if self._by_wall_clock else f"{time} - ({wall} - {binned})"

    def _windows(self) -> str:
        hops, zone = self._aggregation.hops, f" AT TIME ZONE {self._zone}" if self._by_wall_clock else ""

        def bound(steps: str) -> str:
            return f'(t."$step" + {self._steps(steps)}){zone}'

        if hops == 1:
            return f"SELECT {bound('0')}, {bound('1')}"
        # Where a zone skipped a whole step, two windows have one start.
        return f"SELECT {bound('n')}, max({bound(f'(n + {hops})')}) FROM generate_series({1 - hops}, 0) n GROUP BY 1"

    def _steps(self, count: str) -> str:
        step = self._aggregation.step
        one = f"interval '{step} months'" if self._aggregation.in_months else _interval(timedelta(milliseconds=step))
        return f"{count} * {one}"


def _moment(text: str) -> str:
    return f"timestamptz {sql.quote(text)}"


def _interval(length: timedelta) -> str:
    return f"interval '{length.days} days {length.seconds}.{length.microseconds:06} seconds'"
