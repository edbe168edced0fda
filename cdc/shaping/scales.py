"""How the values of each type compare. A scale turns text into something that Python compares as Postgres would."""

import base64
import math
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any
from uuid import UUID

from cdc.schema import Kind, Type
from cdc.shaping import moments

Parse = Callable[[str], Any]  # raises ValueError

_NUMBER = re.compile(r"[+-]?(?:(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d+)?|inf|infinity)|nan", re.ASCII | re.IGNORECASE)
_NAN = (1, 0)  # equal to itself, and above all else
_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), False),
}


@dataclass(frozen=True)
class Scale:
    stored: Parse  # for a value in a row
    typed: Parse  # for one in the pipeline file
    expected: str
    unordered: str = ""  # why `gt` and its kin cannot be answered


def _number(text: str) -> tuple[int, Any]:
    if not _NUMBER.fullmatch(text):
        raise ValueError("not a number")
    try:
        value = Decimal(text)
    except InvalidOperation:
        raise ValueError("out of range") from None
    return _NAN if value.is_nan() else (0, value)


def _double(text: str) -> tuple[int, Any]:
    return _rounded(text, float)


def _real(text: str) -> tuple[int, Any]:
    return _rounded(text, lambda exact: struct.unpack("f", struct.pack("f", float(exact)))[0])


def _rounded(text: str, nearest: Callable[[Decimal], float]) -> tuple[int, Any]:
    if (number := _number(text)) is _NAN:
        return number
    exact = number[1]
    try:
        value = nearest(exact)
    except OverflowError:
        value = math.inf
    if math.isinf(value) != exact.is_infinite() or bool(value) != bool(exact):
        raise ValueError("out of range")
    return 0, value


def _boolean(text: str) -> bool:
    if (value := _BOOLEANS.get(text.lower())) is None:
        raise ValueError("not a boolean")
    return value


def _bytes(text: str) -> bytes:
    if text.startswith("\\x"):
        return bytes.fromhex(text[2:])
    if "\\" in text:
        raise ValueError("not hex")
    return text.encode()


def _lower(text: str) -> str:
    """Letter by letter, as the C library does: Python's own has rules for a final sigma and a dotted I."""
    return text.lower() if text.isascii() else "".join(letter.lower()[0] for letter in text)


def _ordered(read: Parse, expected: str) -> Scale:
    return Scale(read, lambda text: read(text.strip()), expected)


def _words(read: Parse) -> Scale:
    """In the order of code points, which is the C collation's."""
    return Scale(read, read, "text")


NUMBER = _ordered(_number, "a number")
BOOLEAN = _ordered(_boolean, "true or false")
TEXT = _words(str)
MOMENT = _ordered(moments.utc_moment, "a moment such as 2024-02-29, 2024-02-29 13:45 or 2024-02-29T13:45:00+01:00")

_TIME = "a time such as 13:45 or 13:45:30.5"
_BY_KIND: dict[Kind, Scale] = {
    "boolean": BOOLEAN,
    "integer": NUMBER,
    "decimal": NUMBER,
    "float": _ordered(_double, "a number within its range"),
    "text": TEXT,
    "label": Scale(str, str, "text", "only the database knows its order"),
    "binary": Scale(base64.b64decode, _bytes, r"bytes such as \x00ff"),
    "date": _ordered(moments.day_of, "a date such as 2024-02-29"),
    "timestamp": _ordered(moments.local_moment, "a moment such as 2024-02-29 or 2024-02-29 13:45:00"),
    "timestamptz": MOMENT,
    "time": _ordered(moments.zoned_time, _TIME),
    "interval": _ordered(moments.interval, "a length such as 90 minutes, 1 day 02:30:00 or P1DT2H"),
}
_BY_NAME: dict[tuple[Kind, str], Scale] = {
    ("float", "real"): _ordered(_real, "a number within its range"),
    ("text", "citext"): _words(_lower),
    ("text", "character"): _words(lambda text: text.rstrip(" ")),
    ("text", "bpchar"): _words(lambda text: text.rstrip(" ")),
    ("label", "uuid"): _ordered(UUID, "a uuid"),
    ("time", "time without time zone"): _ordered(moments.local_time, _TIME),
}


def scale_of(column: Type) -> Scale | None:
    """None for JSON, arrays and records."""
    name = re.sub(r"\(\d+\)", "", column.name).rpartition(".")[2]  # without its length and its schema
    return _BY_NAME.get((column.kind, name)) or _BY_KIND.get(column.kind)
