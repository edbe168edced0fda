"""Writes the query of a stream that is given as a window."""

from collections.abc import Sequence
from datetime import timedelta

from cdc_flink.build import StreamInput
from cdc_flink.settings import StreamSettings, milliseconds
from cdc_flink.tables import BOUNDS, END, START, TIME, WINDOWS, input_columns, listed, quoted, row_of, time_type

FINAL = "final"


class WindowQuery:
    """Writes the SELECT of a window, around its aggregates."""

    def __init__(self, settings: StreamSettings, source: StreamInput) -> None:
        assert settings.window and source.clock
        self._settings = settings
        self._window = settings.window
        self._events = quoted(source.name)
        self._columns = input_columns(source)
        self._time = quoted(TIME)
        self._time_type = time_type(source)
        self._calendar = source.calendar
        # Where the gate works them out, a row brings its window's bounds.
        self._given = [START, END] if source.calendar else []
        self._given_bounds = [f"TO_TIMESTAMP_LTZ({quoted(name)}, 3)" for name in self._given]
        self._by = [quoted(name) for name in settings.by]
        self._length = _interval(self._window.length)

    @property
    def key(self) -> tuple[str, ...]:
        return (*self._settings.by, BOUNDS[bool(self._window.sliding)])

    def text(self, aggregates: dict[str, str]) -> str:
        """`aggregates` are by name, as `ComputeRewriter` writes them."""
        if self._window.sliding:
            return self._sliding(aggregates)
        if self._settings.follows:
            return self._following(aggregates)
        if not self._settings.provisional:
            return self._closed(aggregates)
        open_windows = self._open_sessions(aggregates) if self._window.session else self._open(aggregates)
        return f"{self._closed(aggregates, 'TRUE')}\nUNION ALL\n{open_windows}"

    def _following(self, aggregates: dict[str, str]) -> str:
        """The relay sets `final`."""
        windows = f"UNNEST({quoted(WINDOWS)}) AS `$window` ({listed(self._given)})"
        select = self._select(self._given_bounds, aggregates, "FALSE")
        return f"{select}\nFROM {self._events} CROSS JOIN {windows}\n{self._group()}"

    def _sliding(self, aggregates: dict[str, str]) -> str:
        partition = f"PARTITION BY {', '.join(self._by)} " if self._by else ""
        return (
            f"{self._select([f'{self._time} - {self._length}', self._time], aggregates)}\nFROM {self._events}\n"
            f"WINDOW `$window` AS ({partition}ORDER BY {self._time} "
            f"RANGE BETWEEN {self._length} PRECEDING AND CURRENT ROW)"
        )

    def _closed(self, aggregates: dict[str, str], final: str | None = None) -> str:
        partition = f" PARTITION BY ({', '.join(self._by)})" if self._by and self._window.session else ""
        function, lengths = self._function()
        windows = f"TABLE({function}(TABLE {self._events}{partition}, DESCRIPTOR({self._time}), {lengths}))"
        select = self._select(self._given_bounds or BOUNDS, aggregates, final)
        return f"{select}\nFROM {windows}\n{self._group(*BOUNDS)}"

    def _open(self, aggregates: dict[str, str]) -> str:
        """Only this older syntax fires early. Its state goes by the watermark too, so none needs to expire."""
        function, lengths = self._function()
        arguments = f"({self._time}, {lengths})"
        bounds = self._given_bounds or [f"{function}_START{arguments}", f"{function}_END{arguments}"]
        select = self._select(bounds, aggregates, "FALSE")
        return f"{select}\nFROM {self._events}\n{self._group(function + arguments)}"

    def _open_sessions(self, aggregates: dict[str, str]) -> str:
        groups = [f"`$by{number}`" for number, _ in enumerate(self._by)]
        wrapped = [f"{name} AS {group}" for name, group in zip(self._by, groups, strict=True)]
        wrapped += [self._time, f"{row_of(self._columns)} AS event"]
        partition = f" PARTITION BY ({', '.join(groups)})" if groups else ""
        unwrapped = ", ".join(f"m.event.{quoted(name)} AS {quoted(name)}" for name in self._columns)
        members = (
            f"  WITH `$wrapped` AS (SELECT {', '.join(wrapped)} FROM {self._events}),\n"
            f"  `$moves` AS (SELECT {', '.join([*groups, 'event, since, joins'])} "
            f"FROM session_moves(input => TABLE `$wrapped`{partition}, "
            f"gap => CAST({milliseconds(self._window.length)} AS BIGINT), on_time => DESCRIPTOR({self._time})))\n"
            f"  SELECT {unwrapped}, m.since AS `$since` FROM session_members(input => TABLE `$moves`{partition}) AS m"
        )
        bounds = "TO_TIMESTAMP_LTZ(`$since`, 3)", f"MAX({self._time}) + {self._length}"
        return f"{self._select(bounds, aggregates, 'FALSE')}\nFROM (\n{members}\n)\n{self._group('`$since`')}"

    def _function(self) -> tuple[str, str]:
        if self._calendar:
            return "TUMBLE", _interval(timedelta(milliseconds=1))
        if self._window.every:
            return "HOP", f"{_interval(self._window.length / self._window.hops)}, {self._length}"
        return "SESSION" if self._window.session else "TUMBLE", self._length

    def _select(self, times: Sequence[str], aggregates: dict[str, str], final: str | None = None) -> str:
        bounds = [f"CAST({at} AS {self._time_type}) AS {name}" for at, name in zip(times, BOUNDS, strict=True)]
        results = aggregates | ({FINAL: final} if final else {})
        return "SELECT\n  " + ",\n  ".join([*self._by, *bounds, *(f"{v} AS {quoted(n)}" for n, v in results.items())])

    def _group(self, *window: str) -> str:
        return f"GROUP BY {', '.join([*self._by, *map(quoted, self._given), *window])}"


def _interval(length: timedelta) -> str:
    hours, rest = divmod(length - timedelta(days=length.days), timedelta(hours=1))
    minutes, rest = divmod(rest, timedelta(minutes=1))
    seconds = f"{milliseconds(rest) / 1000:06.3f}"
    return f"INTERVAL '{length.days} {hours:02}:{minutes:02}:{seconds}' DAY(3) TO SECOND(3)"
