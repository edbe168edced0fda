"""What Postgres is asked for a stream, and how its groups compare with the stream's results."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from cdc.config.streams import StreamSettings
from cdc.connector import Aggregation, Uncomputable
from cdc.event import NULL
from cdc.rows import decode_row
from cdc.schema import Column
from cdc.streams.blueprint import Blueprint, Input
from cdc.streams.input_values import RowFormat, Unreadable, time_text
from cdc.streams.oracle_sql import Aggregate
from cdc.streams.result_values import decode_result, row_converter
from cdc.streams.tables import BOUNDS
from cdc.streams.windows import FINAL

Group = Sequence[bytes]  # as `Connector.aggregate` gives it. The last value is the number of its rows.

ROUNDINGS = 4  # that a float may be off by, where one side's arithmetic is exact
_NUMBERS = ("integer", "decimal", "float")

_encode = msgspec.json.encode


class Grouping:
    """Making one may raise `Uncomputable`. `settings` must be those that the blueprint was made from."""

    def __init__(self, settings: StreamSettings, blueprint: Blueprint) -> None:
        if why := _why_uncomputable(settings, blueprint):
            raise Uncomputable(why)
        source = blueprint.inputs[0]
        assert source.clock and source.calendar
        clock, self._calendar, self._by = source.clock, source.calendar, tuple(settings.by)
        self._columns = {each.name: each for each in blueprint.columns}
        self._times = RowFormat(_narrowed(source, clock.column, clock.sent, clock.received))
        self._spellings = {name: _spelling(source, self._columns[name]) for name in self._by}
        self._aggregates = {name: Aggregate(name, text, source.schema) for name, text in settings.compute.items()}
        used = [column for each in self._aggregates.values() for column in each.columns]
        used += [each for each in source.schema.columns if each.name in self._by]
        self.inexact = next((each.name for each in used if _is_inexact(each)), None)
        self.aggregation = Aggregation(
            clock.column,
            self._calendar.step,
            self._calendar.hops,
            self._calendar.in_months,
            self._calendar.origin_ms,
            self._calendar.zone,
            (clock.sent, clock.received) if clock.sent and clock.received else None,
            self._by,
            (*(sql for each in self._aggregates.values() for sql in (each.sql, *each.extremes)), "count(*)"),
            tuple(dict.fromkeys(each.name for each in used)),
        )

    def key(self, group: Group) -> bytes:
        by = {name: spell(value) for (name, spell), value in zip(self._spellings.items(), group, strict=False)}
        return _encode(by | {BOUNDS[0]: Raw(group[len(by)])})

    def keys_of(self, row: bytes) -> list[bytes]:
        """Of the results that a row of the table counts in."""
        try:
            windows = self._calendar.windows(self._times.own_time(self._times.values(row), 0) // 1000)
            starts = [time_text(start).rstrip("0").removesuffix(".") for start, _ in windows]
        except (Unreadable, OverflowError, ValueError):
            return []
        given = decode_row(row)
        by = {name: spell(bytes(given.get(name, NULL))) for name, spell in self._spellings.items()}
        zone = "Z" * (self._columns[BOUNDS[0]].type.kind == "timestamptz")
        return [_encode(by | {BOUNDS[0]: start + zone}) for start in starts]

    def expected(self, key: bytes, group: Group, result: bytes | None) -> bytes:
        """The row that the stream should have. Each value that agrees keeps the bytes of its result."""
        found, values = decode_row(result or b"{}"), iter(group[len(self._by) + 1 :])
        row = {**decode_row(key), BOUNDS[1]: Raw(next(values)), FINAL: found.get(FINAL, Raw(b"false"))}
        for name, aggregate in self._aggregates.items():
            value, extremes = next(values), [next(values) for _ in aggregate.extremes]
            agrees = name in found and _agrees(
                self._columns[name], bytes(found[name]), value, extremes, aggregate.epsilon
            )
            row[name] = found[name] if agrees else _in_form(self._columns[name], value)
        return _encode({name: row[name] for name in self._columns})


def _narrowed(source: Input, *names: str | None) -> Input:
    """So that no other column can make a row unreadable."""
    columns = tuple(each for each in source.schema.columns if each.name in names)
    return replace(source, schema=replace(source.schema, columns=columns))


def _spelling(source: Input, column: Column) -> Callable[[bytes], Raw]:
    """A value as it comes out of Flink, which writes 2.50 and 2.5 alike. One that Flink cannot hold stays as it is."""
    row_format = RowFormat(replace(_narrowed(source, column.name), clock=None))
    convert = row_converter([column])

    def spell(value: bytes) -> Raw:
        try:
            given = row_format.values(_encode({column.name: Raw(value)}))
        except Unreadable:
            return Raw(value)
        return Raw(_encode(convert(decode_result(_encode(given)))[column.name]))

    return spell


def _why_uncomputable(settings: StreamSettings, blueprint: Blueprint) -> str | None:
    source, window = blueprint.inputs[0], settings.window
    if window is None:
        return "it is written in SQL"
    if not window.is_regular:
        return f"it has {'session' if window.session else 'sliding'} windows"
    if not blueprint.follows:
        return "its windows close, and do not follow their table"
    assert source.clock
    if source.from_stream:
        return "its input is a stream"
    if source.clock.kind != "column":
        return f"its time is the {source.clock.kind} time, which no table holds"
    if source.clock.sent and not source.clock.received:
        return "its clock is corrected by the commit time, which no table holds"
    return None


def _is_inexact(column: Column) -> bool:
    """Whether Postgres takes values for equal that differ in their bytes."""
    comparison, name = column.comparison, column.type.underlying or column.type.name
    return bool(comparison and (comparison.inexact or comparison.lowercasing)) or name == "bpchar"


def _number(value: bytes) -> Decimal | None:
    with suppress(ArithmeticError):
        if (number := Decimal(value.strip(b'"').decode())).is_finite():
            return number
    return None


def _agrees(column: Column, found: bytes, value: bytes, extremes: Sequence[bytes], epsilon: float) -> bool:
    if found == value or column.type.kind not in _NUMBERS:
        return found == value
    if (ours := _number(found)) is None or (theirs := _number(value)) is None:
        return False
    error = sum(abs(each - theirs) for each in map(_number, extremes) if each is not None)
    if column.type.kind == "float":
        error += abs(theirs) * Decimal(ROUNDINGS * epsilon)
    return abs(ours - theirs) <= error


def _in_form(column: Column, value: bytes) -> Raw:
    """Postgres's number may be of another type: its sum of integers is a decimal."""
    if column.type.kind not in _NUMBERS or (number := _number(value)) is None:
        return Raw(value)
    return Raw(_encode(f"{number:f}") if column.type.kind == "decimal" else value.strip(b'"'))
