"""An event's row as Flink's table takes it. A value that Flink would refuse, round or read as NULL is found here."""

import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta

import msgspec
from msgspec import Raw

from cdc.event import NULL
from cdc.rows import decode_row
from cdc.schema import Column, Type
from cdc.streams.blueprint import Input
from cdc.streams.flink.types import digits_of, element_of, flink_type
from cdc.streams.tables import time_type

Convert = Callable[[bytes], bytes]
Values = dict[str, Raw]

_EPOCH, _MS, _US = datetime(1970, 1, 1, tzinfo=UTC), timedelta(milliseconds=1), timedelta(microseconds=1)
EARLIEST_MS = (datetime(1, 1, 2, tzinfo=UTC) - _EPOCH) // _MS
LATEST_MS = (datetime(9999, 12, 31, tzinfo=UTC) - _EPOCH) // _MS
_DATE = rb"\d{4}-\d\d-\d\d"
_MOMENT = _DATE + rb"T\d\d:\d\d:\d\d(?:\.\d{1,9})?"
_FORMS = {
    "boolean": rb"true|false",
    "integer": rb"-?\d{1,19}",
    "float": rb'-?\d[\d.eE+-]*|"NaN"|"-?Infinity"',
    "date": rb'"%b"' % _DATE,
    "timestamp": rb'"%b"' % _MOMENT,
    "timestamptz": rb'"%bZ"' % _MOMENT,
}
_ZEROS = {
    "boolean": b"false",
    "integer": b"0",
    "float": b"0",
    "decimal": b'"0"',
    "date": b'"1970-01-01"',
    "timestamp": b'"1970-01-01T00:00:00"',
    "timestamptz": b'"1970-01-01T00:00:00Z"',
    "array": b"[]",
    "record": b"{}",
}
_decode_list = msgspec.json.Decoder(list[Raw]).decode


class Unreadable(Exception):
    """Why Flink cannot be given a row."""


class NoTime(Unreadable):
    """Its time is NULL."""


def time_text(ms: int) -> str:
    return (_EPOCH + ms * _MS).isoformat(timespec="milliseconds").removesuffix("+00:00")


def microseconds(moment: str) -> int:
    """One with no zone is taken to be in UTC."""
    return (datetime.fromisoformat(moment if moment.endswith("Z") else moment + "Z") - _EPOCH) // _US


class RowFormat:
    def __init__(self, source: Input) -> None:
        self._source = source
        self._converters = {each.name: _converter(each.type) for each in source.schema.columns}
        self._zone = "Z" if source.clock and "LTZ" in time_type(source) else ""

    def values(self, row: Raw) -> Values:
        return self._converted(row, self._converters)

    def key(self, key: bytes) -> Values:
        return self._converted(key, self._source.schema.key)

    def any_key(self) -> Values:
        schema = self._source.schema
        used = (name for name in schema.key if name in self._converters)
        return {name: Raw(_ZEROS.get(schema.type_of(name).kind, b'""')) for name in used}

    def digest(self, row: Raw) -> bytes:
        """Of the columns that are used. It holds only within this process."""
        given = decode_row(row)
        return b"%x" % hash(b",".join([given.get(name, NULL) for name in self._converters]))

    def own_time(self, values: Values, commit_us: int) -> int:
        """In microseconds, by its time column, corrected for the error of the clock that wrote it."""
        clock = self._source.clock
        assert clock
        time = _moment(values, clock.column)
        if clock.sent:
            time += (_moment(values, clock.received) if clock.received else commit_us) - _moment(values, clock.sent)
        if not EARLIEST_MS <= time // 1000 <= LATEST_MS:
            raise Unreadable("its time is outside the years 1 to 9999")
        return time

    def time(self, time_us: int, with_zone: bool = False) -> str:
        """As the clock's column has it."""
        text = (_EPOCH + time_us * _US).isoformat(timespec="microseconds" if self._source.exact else "milliseconds")
        return text.removesuffix("+00:00") + ("Z" if with_zone else self._zone)

    def _converted(self, row: Raw | bytes, names: Iterable[str]) -> Values:
        given, values = decode_row(row), {}
        for name in names:
            value = bytes(given.get(name, NULL))
            try:
                values[name] = Raw(self._converters[name](value))
            except (ValueError, msgspec.DecodeError):
                shown, kind = value[:100].decode(errors="ignore"), flink_type(self._source.schema.type_of(name))
                raise Unreadable(f"{name} is {shown}, which Flink's {kind} cannot hold") from None
        return values


def _moment(values: Values, name: str) -> int:
    if (value := bytes(values[name])) == NULL:
        raise NoTime(f"{name} is NULL, so it has no time")
    return microseconds(value[1:-1].decode())


def _converter(kind: Type) -> Convert:
    convert = _of_values(kind)
    return lambda value: value if value == NULL else convert(value)


def _of_values(kind: Type) -> Convert:
    if kind.element:
        element = _converter(element_of(kind))
        return lambda value: b"[%b]" % b",".join(element(bytes(each)) for each in _decode_list(value))
    if kind.fields:
        return _of_record(kind.fields)
    if kind.kind == "json":
        return lambda value: msgspec.json.encode(value.decode())
    if kind.kind == "decimal":
        precision, scale = digits_of(kind)
        return _matching(rb'"-?(?=\d)0?\d{0,%d}(?:\.(?=\d)\d{0,%d}0*)?"' % (precision - scale, scale))
    return _matching(_FORMS.get(kind.kind, rb'(?s)".*'))


def _of_record(fields: tuple[Column, ...]) -> Convert:
    converters = {each.name: _converter(each.type) for each in fields}

    def convert(value: bytes) -> bytes:
        given = decode_row(value)
        return msgspec.json.encode({name: Raw(each(bytes(given.get(name, NULL)))) for name, each in converters.items()})

    return convert


def _matching(form: bytes) -> Convert:
    matches = re.compile(form).fullmatch

    def check(value: bytes) -> bytes:
        if not matches(value):
            raise ValueError
        return value

    return check
