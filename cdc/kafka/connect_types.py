"""Kafka Connect's schemas as our types, and its encodings of values as those of our own events."""

import base64
from collections.abc import Callable, Mapping
from datetime import date
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from cdc.rows import NULL, decode_row
from cdc.schema import Column, Kind, Type

Convert = Callable[[bytes], bytes]

MAX_SCALE = 16383  # Postgres's own. A larger one could fill the memory with zeros.
_DECIMAL = "org.apache.kafka.connect.data.Decimal"
_DAYS_IN_400_YEARS = 146_097
_EPOCH = date(1970, 1, 1).toordinal()
_INFINITE = {9223372036825200000: b'"infinity"', -9223372036832400000: b'"-infinity"'}  # as Debezium writes them

_encode = msgspec.json.encode
_integer = msgspec.json.Decoder(int).decode
_string = msgspec.json.Decoder(str).decode
_elements = msgspec.json.Decoder(list[Raw]).decode


class ConnectSchema(Struct, frozen=True):
    """A schema as Kafka Connect's JSON converter writes it."""

    type: str
    name: str = ""
    field: str = ""
    fields: "tuple[ConnectSchema, ...]" = ()
    items: "ConnectSchema | None" = None
    parameters: dict[str, Any] = {}


class ConnectType(NamedTuple):
    """Our type for one of Connect's schemas, and how to convert its values."""

    type: Type
    convert: Convert | None  # None where the value stays as it is


def connect_type(schema: ConnectSchema) -> ConnectType:
    name = schema.name or schema.type
    if name == _DECIMAL:
        scale = int(str(schema.parameters.get("scale", 0)))
        return ConnectType(Type("decimal", f"{name}({scale})"), partial(_decimal, scale=scale))
    if logical := _LOGICAL.get(name.removeprefix("io.debezium.").removeprefix("org.apache.kafka.connect.data.")):
        return ConnectType(Type(logical[0], name), logical[1])
    if schema.type == "array" and schema.items:
        element = connect_type(schema.items)
        return ConnectType(Type("array", name, element.type), element.convert and partial(_array, element.convert))
    if schema.type == "struct":
        fields = {each.field: connect_type(each) for each in schema.fields}
        converts = {field: each.convert for field, each in fields.items() if each.convert}
        columns = tuple(Column(field, each.type) for field, each in fields.items())
        return ConnectType(Type("record", name, fields=columns), partial(_struct, converts) if converts else None)
    return ConnectType(Type(_PRIMITIVE.get(schema.type, "json"), name), None)


def converter_of(scalar: Type) -> Convert | None:
    """Returns the converter for a type that `connect_type` made, for values that come without their schema."""
    name, _, scale = scalar.name.removesuffix(")").partition("(")
    parameters = {"scale": scale} if name == _DECIMAL and scale else {}
    return connect_type(ConnectSchema("", name, parameters=parameters)).convert


def _array(convert: Convert, value: bytes) -> bytes:
    return b"[%b]" % b",".join(_unless_null(convert, each) for each in _elements(value))


def _struct(converts: Mapping[str, Convert], value: bytes) -> bytes:
    fields = decode_row(value)
    for name in converts.keys() & fields.keys():
        try:
            fields[name] = Raw(_unless_null(converts[name], fields[name]))
        except (ValueError, msgspec.DecodeError) as error:
            raise ValueError(f"{name} is not what its schema says ({error})") from None
    return _encode(fields)


def _unless_null(convert: Convert, value: Raw) -> bytes:
    return NULL if (data := bytes(value)) == NULL else convert(data)


def _decimal(value: bytes, scale: int) -> bytes:
    if abs(scale) > MAX_SCALE:
        raise ValueError("the scale is out of range")
    if value.startswith(b'"'):
        unscaled = int.from_bytes(base64.b64decode(_string(value), validate=True), signed=True)
        sign, digits, _ = Decimal(unscaled).as_tuple()
        number = Decimal((sign, digits, -scale))  # `scaleb` would round
    else:  # decimal.format=NUMERIC
        number = msgspec.json.decode(value, type=Decimal)
    return _encode(format(number, "f" if abs(int(number.as_tuple().exponent)) <= MAX_SCALE else "e"))


class _VariableScale(Struct):
    """Debezium's form of a decimal whose column has no fixed scale."""

    scale: int
    value: Raw


def _variable_decimal(value: bytes) -> bytes:
    parts = msgspec.json.decode(value, type=_VariableScale)
    return _decimal(bytes(parts.value), parts.scale)


def _json(value: bytes) -> bytes:
    return msgspec.json.format(_string(value).encode(), indent=-1)


def _day(days: int) -> str:
    """The calendar repeats every 400 years, which takes `date` past its years 1 to 9999."""
    cycles, rest = divmod(days + _EPOCH - 1, _DAYS_IN_400_YEARS)
    day = date.fromordinal(rest + 1)
    year = day.year + 400 * cycles
    return f"{year:{'04' if 1 <= year <= 9999 else '+05'}d}-{day.month:02}-{day.day:02}"


def _seconds(ticks: int, digits: int, width: int) -> str:
    whole, fraction = divmod(ticks, 10**digits)
    return f"{whole:0{width}}.{fraction:0{digits}}".rstrip("0").removesuffix(".")


def _clock(ticks: int, digits: int) -> str:
    minutes, rest = divmod(abs(ticks), 60 * 10**digits)  # MySQL's TIME can be negative
    return f"{'-' * (ticks < 0)}{minutes // 60:02}:{minutes % 60:02}:{_seconds(rest, digits, 2)}"


def _date(value: bytes) -> bytes:
    return _encode(_day(_integer(value)))


def _time(digits: int, value: bytes) -> bytes:
    return _encode(_clock(_integer(value), digits))


def _timestamp(digits: int, value: bytes) -> bytes:
    days, rest = divmod(ticks := _integer(value), 86400 * 10**digits)
    return _INFINITE.get(ticks) or _encode(f"{_day(days)}T{_clock(rest, digits)}")


def _duration(digits: int, value: bytes) -> bytes:
    ticks = _integer(value)
    return _encode(f"PT{'-' * (ticks < 0)}{_seconds(abs(ticks), digits, 1)}S")


_PRIMITIVE: dict[str, Kind] = {
    **dict.fromkeys(("int8", "int16", "int32", "int64"), "integer"),
    **dict.fromkeys(("float", "double"), "float"),
    "boolean": "boolean",
    "string": "text",
    "bytes": "binary",
}
_LOGICAL: dict[str, tuple[Kind, Convert | None]] = {
    "Date": ("date", _date),
    "Time": ("time", partial(_time, 3)),
    "Timestamp": ("timestamp", partial(_timestamp, 3)),
    "time.Date": ("date", _date),
    "time.Time": ("time", partial(_time, 3)),
    "time.MicroTime": ("time", partial(_time, 6)),
    "time.NanoTime": ("time", partial(_time, 9)),
    "time.ZonedTime": ("time", None),
    "time.IsoTime": ("time", None),
    "time.Timestamp": ("timestamp", partial(_timestamp, 3)),
    "time.MicroTimestamp": ("timestamp", partial(_timestamp, 6)),
    "time.NanoTimestamp": ("timestamp", partial(_timestamp, 9)),
    "time.ZonedTimestamp": ("timestamptz", None),
    "time.IsoTimestamp": ("timestamptz", None),
    "time.MicroDuration": ("interval", partial(_duration, 6)),
    "time.NanoDuration": ("interval", partial(_duration, 9)),
    "time.Interval": ("interval", None),
    "data.VariableScaleDecimal": ("decimal", _variable_decimal),
    "data.Json": ("json", _json),
    "data.Uuid": ("label", None),
    "data.Enum": ("label", None),
    "data.Ltree": ("label", None),
}
