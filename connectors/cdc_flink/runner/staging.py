"""Writes an input's rows to its staged topic, which only Flink reads."""

import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from typing import Annotated, Any, TypedDict

import msgspec
from msgspec import Raw

from cdc import Log, Message, TransientError, Type
from cdc.rows import NULL, Event, decode_row
from cdc_flink import tables
from cdc_flink.build import StreamInput
from cdc_flink.event_time import Window
from cdc_flink.tables import digits_of, element_of, flink_type, time_type

Convert = Callable[[bytes], bytes]
Values = dict[str, Any]  # to be written as JSON

_EPOCH, _MS, _US = datetime(1970, 1, 1, tzinfo=UTC), timedelta(milliseconds=1), timedelta(microseconds=1)
EARLIEST_MS = (datetime(1, 1, 2, tzinfo=UTC) - _EPOCH) // _MS
LATEST_MS = (datetime(9999, 12, 31, tzinfo=UTC) - _EPOCH) // _MS
# Flink's JSON format takes an array for its rows, and a record costs far more than a row.
RECORD_BYTES = 16 << 10
_DATE = r"\d{4}-\d\d-\d\d"
_MOMENT = _DATE + r"T\d\d:\d\d:\d\d(?:\.\d{1,9})?"
_FORMS = {"date": _DATE, "timestamp": _MOMENT, "timestamptz": _MOMENT + "Z"}
_NOT_STRINGS = {"boolean": bool, "integer": Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]}
_is_float = re.compile(rb'-?\d[\d.eE+-]*|"NaN"|"-?Infinity"').fullmatch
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
_encode = msgspec.json.encode


class UnreadableRow(Exception):
    """A row that Flink cannot be given, with the reason."""


class NullTime(UnreadableRow):
    """A row whose time is NULL."""


class FlinkRowFormat:
    """Converts an input's rows for Flink, and finds any value that it would refuse, round or read as NULL."""

    def __init__(self, source: StreamInput) -> None:
        self._source = source
        self._types = types = {each.name: each.type for each in source.schema.columns}
        self.values = _row_reader(types)
        self.key = _row_reader({name: types[name] for name in source.schema.key if name in types})
        self._zone = "Z" if source.clock and "LTZ" in time_type(source) else ""

    def any_key(self) -> Values:
        schema = self._source.schema
        used = (name for name in schema.key if name in self._types)
        return {name: Raw(_ZEROS.get(schema.type_of(name).kind, b'""')) for name in used}

    def digest(self, row: Raw) -> bytes:
        """Hashes the columns that are used. The hash is valid only within this process."""
        given = decode_row(row)
        return b"%x" % hash(b",".join([given.get(name, NULL) for name in self._types]))

    def own_time(self, values: Values, commit_us: int) -> int:
        """Returns the time column in microseconds, corrected for the error of the clock that wrote it."""
        clock = self._source.clock
        assert clock
        time = _moment(values, clock.column)
        if clock.sent:
            time += (_moment(values, clock.received) if clock.received else commit_us) - _moment(values, clock.sent)
        if not EARLIEST_MS <= time // 1000 <= LATEST_MS:
            raise UnreadableRow("its time is outside the years 1 to 9999")
        return time

    def time(self, time_us: int) -> str:
        """Formats a time for the time column."""
        unit = "microseconds" if self._source.keeps_micros else "milliseconds"
        return (_EPOCH + time_us * _US).isoformat(timespec=unit).removesuffix("+00:00") + self._zone


class StagedTopic:
    """Writes an input's staged topic, in the forms that `tables.py` declares.

    Its methods raise `UnreadableRow` for a row that Kafka would not take. Call `flush` before a commit.
    """

    def __init__(self, writer: Log, topic: str, spec: StreamInput, row_format: FlinkRowFormat) -> None:
        self._writer = writer
        self._topic = topic
        self._spec = spec
        self._format = row_format
        self._with_order = spec.shows_order or spec.presorted
        self._counts_time, self._count_us = spec.keeps_micros and spec.role != "rows", 1 if spec.micro_clock else 1000
        self._time_column = spec.clock.column if spec.clock and spec.clock.column not in spec.gate_only else None
        self._rows: list[bytes] = []
        self._size = 0

    def event(self, values: Values, time_us: int, version: int, windows: tuple[Window, ...]) -> None:
        row = self._timed(values, time_us, version)
        if not windows:
            self._add(row)
        for start, end in windows:  # to Flink, each is a window of its last millisecond
            self._add(row | {tables.START: start, tables.END: end, tables.TIME_COUNT: end - 1})

    def row(self, key: bytes, event: Event, values: Values, time_us: int | None, windows: tuple[Window, ...]) -> None:
        row = self._timed(values, time_us, event.version)
        if windows:
            row[tables.WINDOWS] = _listed(windows)
        self._add({"id": key.decode("latin-1"), "inserted": event.op == "c", "event": row})

    def events(self, rows: list[Values]) -> None:
        """Stages rows that need no conversion, and that fit in one record."""
        self._add_text(_encode(rows)[1:-1])

    def no_row(self, key: bytes) -> None:
        self._add({"id": key.decode("latin-1")})

    def upsert(self, key: Values, values: Values | None) -> None:
        self._send(_encode(key), None if values is None else _encode(values))

    def version(self, values: Values, time_us: int, deleted: bool) -> None:
        row = self._timed(values, time_us, 0)
        self._send(None, _encode({"op": "d", "before": row} if deleted else {"op": "c", "after": row}))

    def watermark(self, watermark_ms: int) -> None:
        """Stages it as a row that the query never sees. In a table of versions that is a delete before all time."""
        spec, before_all = self._spec, EARLIEST_MS - 1
        if spec.follows:
            self._add({tables.WATERMARK: max(watermark_ms, before_all)})
        elif spec.clock and spec.role != "rows":
            last_us = max(watermark_ms, before_all) * 1000 - 1  # Flink's watermark is the last time that is over
            last = last_us // self._count_us if spec.keeps_micros else self._format.time(last_us)
            row = self._timed(self._format.any_key(), before_all * 1000, 0) | {tables.WATERMARK: last}
            if spec.role == "events":
                self._add(row)
            else:
                self._send(None, _encode({"op": "d", "before": row}))

    def flush(self) -> None:
        if rows := self._rows:
            self._rows, self._size = [], 0
            if refusal := self._writer.send(Message(self._topic, None, b"[%b]" % b",".join(rows), {})):
                raise TransientError(f"Rows cannot be passed to Flink. {refusal}")

    def _timed(self, values: Values, time_us: int | None, version: int) -> Values:
        row = values.copy()
        for name in self._spec.as_text:
            row[tables.TEXT + name] = row.get(name)
        for name in self._spec.gate_only:
            row.pop(name, None)
        if self._time_column:
            row[self._time_column] = None if time_us is None else self._format.time(time_us)
        if self._counts_time and time_us is not None:
            row[tables.TIME_COUNT] = time_us // self._count_us
        if self._with_order:
            row[tables.MICROS], row[tables.VERSION] = time_us, version
        return row

    def _add(self, row: object) -> None:
        self._add_text(_encode(row))

    def _add_text(self, text: bytes) -> None:
        if self._size + len(text) > RECORD_BYTES:
            self.flush()
            if len(text) > RECORD_BYTES:
                self._send(None, b"[%b]" % text)
                return
        self._rows.append(text)
        self._size += len(text)

    def _send(self, key: bytes | None, value: bytes | None) -> None:
        if refusal := self._writer.send(Message(self._topic, key, value, {})):
            raise UnreadableRow(refusal.removesuffix("."))


def time_text(ms: int) -> str:
    return (_EPOCH + ms * _MS).isoformat(timespec="milliseconds").removesuffix("+00:00")


def microseconds(moment: str) -> int:
    """Parses a timestamp. One with no zone is in UTC."""
    return (datetime.fromisoformat(moment if moment.endswith("Z") else moment + "Z") - _EPOCH) // _US


def _moment(values: Values, name: str) -> int:
    if (value := values.get(name)) is None:
        raise NullTime(f"{name} is NULL, so it has no time")
    return microseconds(value)


def _row_reader(types: Mapping[str, Type]) -> Callable[[Raw | bytes], Values]:
    """The decoder checks most kinds of column itself, which is several times quicker than a call for each."""
    plain = {name: plain_type(kind) for name, kind in types.items()}
    fields = {name: Raw if kind is None else kind for name, kind in plain.items()}
    decode = msgspec.json.Decoder(TypedDict("Row", fields, total=False)).decode  # type: ignore[operator]
    converters = {name: _converter(kind) for name, kind in types.items()}
    others = [name for name, kind in plain.items() if kind is None]

    def read(row: Raw | bytes) -> Values:
        try:
            values: Values = decode(row)
            for name in others:
                values[name] = Raw(converters[name](bytes(values.get(name, NULL))))
        except (ValueError, msgspec.DecodeError):
            raise UnreadableRow(_why_unreadable(row, types, converters)) from None
        return values

    return read


def _why_unreadable(row: Raw | bytes, types: Mapping[str, Type], converters: Mapping[str, Convert]) -> str:
    for name, value in decode_row(row).items():
        try:
            converters.get(name, bytes)(bytes(value))
        except (ValueError, msgspec.DecodeError):
            shown = bytes(value)[:100].decode(errors="ignore")
            return f"{name} is {shown}, which Flink's {flink_type(types[name])} cannot hold"
    return "it is not a row of its schema"


def plain_type(kind: Type) -> Any:
    """Returns the Python type to decode a value as, or None where that would alter the value."""
    if kind.element or kind.fields or kind.kind in ("json", "float"):
        return None
    form = _FORMS.get(kind.kind)
    if kind.kind == "decimal":
        precision, scale = digits_of(kind)
        form = rf"-?(?=\d)0?\d{{0,{precision - scale}}}(?:\.(?=\d)\d{{0,{scale}}}0*)?"
    if form:
        return Annotated[str, msgspec.Meta(pattern=rf"(?a)\A{form}\Z")] | None
    checked: Any = _NOT_STRINGS.get(kind.kind, str)
    return checked | None


def _converter(kind: Type) -> Convert:
    convert = _value_converter(kind)
    return lambda value: value if value == NULL else convert(value)


def _value_converter(kind: Type) -> Convert:
    if kind.element:
        element = _converter(element_of(kind))
        return lambda value: b"[%b]" % b",".join(element(bytes(each)) for each in _decode_list(value))
    if kind.fields:
        return partial(_record, {each.name: _converter(each.type) for each in kind.fields})
    if kind.kind == "json":
        return lambda value: _encode(value.decode())
    if kind.kind == "float":
        return _float
    decode = msgspec.json.Decoder(plain_type(kind)).decode
    return lambda value: _encode(decode(value))


def _record(converters: Mapping[str, Convert], value: bytes) -> bytes:
    given = decode_row(value)
    return _encode({name: Raw(each(bytes(given.get(name, NULL)))) for name, each in converters.items()})


def _float(value: bytes) -> bytes:
    if not _is_float(value):
        raise ValueError
    return value


@lru_cache(maxsize=512)
def _listed(windows: tuple[Window, ...]) -> msgspec.Raw:
    return msgspec.Raw(_encode([{tables.START: start, tables.END: end} for start, end in windows]))
