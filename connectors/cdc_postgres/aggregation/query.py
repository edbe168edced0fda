"""Writes an aggregation as SQL. Its windows come from Postgres's own functions, so they test the stream's."""

from datetime import timedelta

from psycopg import sql

from cdc import Aggregation
from cdc_postgres.catalog.table import Table
from cdc_postgres.identifiers import quote

_HOUR_MS = 3_600_000
_LONGEST_MONTH = timedelta(days=31)
_LARGEST_CLOCK_CHANGE = timedelta(days=1)


def columns_of(aggregation: Aggregation) -> list[str]:
    return list(
        dict.fromkeys([aggregation.time, *(aggregation.correction or ()), *aggregation.by, *aggregation.columns])
    )


class GroupQuery:
    """For a session in UTC, where a `timestamp` is that moment. Bounds are the text of a `timestamptz`."""

    def __init__(self, table: Table, aggregation: Aggregation, with_zone: bool) -> None:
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
        """Those whose window starts between these. The aggregates can reach no column but the listed ones."""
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
