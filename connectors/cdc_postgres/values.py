"""Postgres's text for a value, as JSON."""

import base64
import json
import re
from collections.abc import Callable
from decimal import Decimal
from itertools import accumulate

import msgspec

from cdc import Kind

# JOINED: json and jsonb. A value that common parsers would refuse goes whole, as a string of Postgres's text.

MAX_DEPTH = 200
MAX_DIGITS = 1000  # Jackson's limit, and so that of Elasticsearch and Flink
ALWAYS_NESTED_BYTES = 2 * MAX_DEPTH  # no jsonb this short can pass either limit

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"', re.DOTALL)
_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_RUN = b"0" * (MAX_DIGITS // 3)  # a number has up to three runs of digits


def from_jsonb(text: bytes) -> bytes:
    if _is_past_limits(text):
        return _as_string(text)
    text.decode()  # raises where a SQL_ASCII database holds something other than UTF-8
    return msgspec.json.format(text, indent=-1)


def from_jsonb_key(text: bytes) -> bytes:
    """A long string is wrapped too, or it could meet the value whose text it spells."""
    return _as_string(text) if is_wrapped_key(text) else from_jsonb(text)


def is_wrapped_key(value: bytes) -> bool:
    return value.startswith(b'"') and len(value) > ALWAYS_NESTED_BYTES


def from_json(text: bytes) -> bytes:
    """Unlike jsonb, this is stored as it was typed. Of repeated keys the last is kept, as Postgres does."""
    if _is_past_limits(text):
        return _as_string(text)
    try:
        return msgspec.json.encode(json.loads(text.decode(), parse_int=msgspec.Raw, parse_float=msgspec.Raw))
    except UnicodeEncodeError:  # half of a surrogate pair, which strict parsers refuse
        return _as_string(text)


def _as_string(text: bytes) -> bytes:
    return msgspec.json.encode(text.decode())


def _is_past_limits(text: bytes) -> bool:
    return len(text) > ALWAYS_NESTED_BYTES and (_is_too_deep(text) or _has_too_long_a_number(text))


def _is_too_deep(text: bytes) -> bool:
    if text.count(b"[") + text.count(b"{") <= MAX_DEPTH:
        return False
    brackets = re.findall(rb"[][{}]", _STRING.sub(b"", text))
    return max(accumulate(1 if bracket in b"[{" else -1 for bracket in brackets), default=0) > MAX_DEPTH


def _has_too_long_a_number(text: bytes) -> bool:
    if _LONG_RUN not in text.translate(_DIGITS_AS_ZERO):
        return False
    numbers = re.findall(rb"\d+", _STRING.sub(b"", text).translate(None, b".eE+-"))
    return any(len(digits) > MAX_DIGITS for digits in numbers)


# JOINED: Postgres stores money as a count of the currency's smallest unit, and `lc_monetary` says how small that is.
# JOINED:
# JOINED: Our sessions pin it to C, so their text always has two decimals. The point is moved here, in both directions.

PINNED_SCALE = 2

_NUMBER = re.compile(r"\d*\.?\d+")


def money_decoder(scale: int) -> Callable[[bytes], bytes]:
    """For a currency with this many decimals."""

    def decode(text: bytes) -> bytes:
        return b'"%b"' % _shifted(text.translate(None, b"$,.").decode(), -scale).encode()

    return decode


def pinned_text(amounts: str, scale: int) -> str:
    """How our sessions must spell the amounts in this text."""
    if scale == PINNED_SCALE:
        return amounts
    return _NUMBER.sub(lambda number: _shifted(number[0], scale - PINNED_SCALE), amounts)


def _shifted(number: str, places: int) -> str:
    return format(Decimal(f"{number}E{places}"), "f")  # arithmetic would round, by a context that a transform may set


# JOINED: Postgres's text for a single value, as JSON. Nothing passes through a float or a datetime, so nothing is roun

Decoder = Callable[[bytes], bytes]

_to_json = msgspec.json.encode


def string(text: bytes) -> bytes:
    return _to_json(text.decode())


def _quoted(text: bytes) -> bytes:
    return b'"%b"' % text


def _boolean(text: bytes) -> bytes:
    return b"true" if text == b"t" else b"false"


def _float(text: bytes) -> bytes:
    return text if text[-1:].isdigit() else _quoted(text)


def _bytea(text: bytes) -> bytes:
    return _quoted(base64.b64encode(base64.b16decode(text[2:], casefold=True)))


def _moment(text: bytes) -> bytes:
    """A date or a timestamp. ISO 8601 counts 1 BC as year 0."""
    if text.endswith(b" BC"):
        year, _, rest = text[:-3].partition(b"-")
        text = b"%+05d-%b" % (1 - int(year), rest)
    elif text[:5].isdigit():
        text = b"+" + text
    if text.endswith(b"+00"):
        text = text[:-3] + b"Z"
    return _quoted(text.replace(b" ", b"T"))


# By output function. Any other type is a label in Postgres's own text.
SCALARS: dict[str, tuple[Kind, Decoder]] = {
    "boolout": ("boolean", _boolean),
    "int2out": ("integer", bytes),
    "int4out": ("integer", bytes),
    "int8out": ("integer", bytes),
    "oidout": ("integer", bytes),
    "float4out": ("float", _float),
    "float8out": ("float", _float),
    "numeric_out": ("decimal", _quoted),
    "cash_out": ("decimal", money_decoder(PINNED_SCALE)),
    "textout": ("text", string),
    "varcharout": ("text", string),
    "bpcharout": ("text", string),
    "citextout": ("text", string),
    "byteaout": ("binary", _bytea),
    "date_out": ("date", _moment),
    "timestamp_out": ("timestamp", _moment),
    "timestamptz_out": ("timestamptz", _moment),
    "time_out": ("time", _quoted),
    "timetz_out": ("time", _quoted),
    "interval_out": ("interval", _quoted),
    "json_out": ("json", from_json),
    "jsonb_out": ("json", from_jsonb),
}

# What the compiled decoder can do by itself, by the names of its forms.
COMPILED_FORMS: dict[Decoder, str] = {
    bytes: "AS_IS",
    _quoted: "QUOTED",
    _boolean: "BOOLEAN",
    _float: "FLOAT",
    string: "STRING",
    _moment: "MOMENT",
    from_jsonb: "JSONB",
}
