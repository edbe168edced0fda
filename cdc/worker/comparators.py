"""Parses the values of each type into Python values that compare as they do in Postgres."""

import base64
import ipaddress
import math
import re
import string
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from functools import partial
from typing import Any
from uuid import UUID

from cdc.schema import Column, Kind, Lowercasing, ValueComparison

Parse = Callable[[str], Any]  # raises ValueError

_NUMBER = re.compile(r"[+-]?(?:(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d+)?|inf|infinity)|nan", re.ASCII | re.IGNORECASE)
_NAN = (1, 0)  # equal to itself, and above all else
_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), False),
}

# Dates, times and intervals become microseconds, since `datetime` has too few years.
_SECOND = 1_000_000
_DAY = 86_400 * _SECOND
_DAYS_IN_400_YEARS = 146_097
_FLAGS = re.ASCII | re.IGNORECASE
_INFINITIES = {"infinity": math.inf, "+infinity": math.inf, "-infinity": -math.inf}

_CLOCK = r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?P<fraction>\.\d+)?)?"
_ZONE = r"(?: *(?:Z|UTC|GMT|(?P<east>[+-])(?P<hours>\d\d?)(?::?(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-5]\d))?)?))?"
_DATE = r"(?P<year>[+-]?\d{4,7})-(?P<month>\d\d?)-(?P<day>\d\d?)"
_TIMESTAMP = re.compile(rf"{_DATE}(?:(?:T| +){_CLOCK})?{_ZONE}(?P<bc> +BC)?", _FLAGS)
_TIME_OF_DAY = re.compile(_CLOCK + _ZONE, _FLAGS)

# Years, months, weeks, days, hours, minutes and seconds. Postgres compares intervals as if every month had 30 days.
_UNITS = (360 * _DAY, 30 * _DAY, 7 * _DAY, _DAY, 3600 * _SECOND, 60 * _SECOND, _SECOND)
_AMOUNT = r"([+-]?\d+(?:\.\d+)?)"
_YEARS = r"([+-]?\d+)"  # Postgres would round a part of one to months
_ISO_INTERVAL = re.compile(
    rf"P(?=.)(?:{_YEARS}Y)?(?:{_AMOUNT}M)?(?:{_AMOUNT}W)?(?:{_AMOUNT}D)?"
    rf"(?:T(?=.)(?:{_AMOUNT}H)?(?:{_AMOUNT}M)?(?:{_AMOUNT}S)?)?",
    _FLAGS,
)
_VERBOSE_INTERVAL = re.compile(
    rf"(?=.)(?:{_YEARS} *y(?:ears?)? *)?(?:{_AMOUNT} *mon(?:th)?s? *)?"
    rf"(?:{_AMOUNT} *w(?:eeks?)? *)?(?:{_AMOUNT} *d(?:ays?)? *)?"
    rf"(?:{_AMOUNT} *h(?:ours?)? *)?(?:{_AMOUNT} *m(?:in(?:ute)?s?)? *)?(?:{_AMOUNT} *s(?:ec(?:ond)?s?)? *)?"
    r"(?:([+-]?)(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?)?",
    _FLAGS,
)


@dataclass(frozen=True)
class Comparator:
    """How the values of one type are parsed for comparing."""

    stored: Parse  # for a value in a row
    literal: Parse  # for a value in the pipeline file
    expected: str  # what to write, for an error's remedy
    unordered: str = ""  # why `gt` and its kin cannot be answered
    incomparable: str = ""  # why not even equality can be


def comparator_of(column: Column) -> Comparator | None:
    """Returns None for JSON, arrays and records."""
    kind, comparison = column.type.kind, column.comparison or ValueComparison()
    if comparison.masked:
        return _MASKED
    if comparison.labels is not None:
        return Comparator(comparison.labels.index, comparison.labels.index, "one of its labels")
    name = re.sub(r"\(\d+\)", "", column.type.underlying or column.type.name).rpartition(".")[2]  # no size or schema
    comparator = _BY_NAME.get((kind, name)) or _BY_KIND.get(kind)
    return _CASELESS[comparison.lowercasing] if comparison.lowercasing else comparator


def _date(text: str) -> float:
    """Like Postgres's `date`, it ignores a time of day."""
    return _timestamp_parts(text)[0]


def _timestamp(text: str) -> float:
    """Like Postgres's `timestamp`, it ignores an offset."""
    day, clock, _ = _timestamp_parts(text)
    return day + clock


def _timestamptz(text: str) -> float:
    day, clock, offset = _timestamp_parts(text)
    return day + clock - offset


def _timetz(text: str) -> tuple[int, int]:
    """Two times are equal in Postgres only if their offsets are too."""
    parts = _parts(_TIME_OF_DAY, text)
    return _clock(parts) - _offset(parts), -_offset(parts)


def _interval(text: str) -> float:
    if text.lower() in _INFINITIES:
        return _INFINITIES[text.lower()]
    if iso := _ISO_INTERVAL.fullmatch(text):
        return _microseconds(*iso.groups())
    *amounts, sign, hours, minutes, seconds = _parts(_VERBOSE_INTERVAL, text).groups()
    clock = _microseconds(None, None, None, None, hours, minutes, seconds)
    return _microseconds(*amounts) + (-clock if sign == "-" else clock)


def _microseconds(*amounts: str | None) -> int:
    return sum(round(Fraction(amount) * unit) for amount, unit in zip(amounts, _UNITS, strict=True) if amount)


def _parts(pattern: re.Pattern[str], text: str) -> re.Match[str]:
    if match := pattern.fullmatch(text):
        return match
    raise ValueError("not a date, time or interval")


def _timestamp_parts(text: str) -> tuple[float, int, int]:
    """The start of its day, its time of day and its offset. Only the infinities are floats."""
    if text.lower() in _INFINITIES:
        return _INFINITIES[text.lower()], 0, 0
    parts = _parts(_TIMESTAMP, text)
    year = int(parts["year"])
    if parts["bc"] and year < 1:
        raise ValueError("no such year")
    cycles, year = divmod(1 - year if parts["bc"] else year, 400)  # the calendar repeats
    days = cycles * _DAYS_IN_400_YEARS + date(400 + year, int(parts["month"]), int(parts["day"])).toordinal()
    return days * _DAY, _clock(parts), _offset(parts)


def _clock(parts: re.Match[str]) -> int:
    hour, minute, second = int(parts["hour"] or 0), int(parts["minute"] or 0), int(parts["second"] or 0)
    clock = (hour * 3600 + minute * 60 + second) * _SECOND + round(float(parts["fraction"] or 0) * _SECOND)
    if minute > 59 or second > 60 or clock > _DAY:
        raise ValueError("no such time of day")
    return clock


def _offset(parts: re.Match[str]) -> int:
    if not parts["east"]:
        return 0
    if (hours := int(parts["hours"])) > 15:
        raise ValueError("no such offset")
    offset = (hours * 3600 + int(parts["minutes"] or 0) * 60 + int(parts["seconds"] or 0)) * _SECOND
    return offset if parts["east"] == "+" else -offset


def _number(text: str) -> tuple[int, Any]:
    if not _NUMBER.fullmatch(text):
        raise ValueError("not a number")
    try:
        value = Decimal(text)
    except InvalidOperation:
        raise ValueError("out of range") from None
    return _NAN if value.is_nan() else (0, value)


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


def _address(text: str) -> object:
    address = ipaddress.ip_interface(text)
    return address.ip, address.network.prefixlen


def _hex_digits(count: int, separators: str, text: str) -> str:
    digits = text.translate(dict.fromkeys(map(ord, separators))).lower()
    if not re.fullmatch(f"[0-9a-f]{{{count}}}", digits):
        raise ValueError("not that many hex digits")
    return digits


def _unordered(read: Parse, expected: str) -> Comparator:
    return Comparator(read, read, expected, "only the database knows its order")


def _ordered(read: Parse, expected: str) -> Comparator:
    return Comparator(read, lambda text: read(text.strip()), expected)


def _text(read: Parse) -> Comparator:
    """In the order of code points, which is the C collation's."""
    return Comparator(read, read, "text")


NUMBER = _ordered(_number, "a number")
BOOLEAN = _ordered(_boolean, "true or false")
TEXT = _text(str)
TIMESTAMP = _ordered(_timestamptz, "a moment such as 2024-02-29, 2024-02-29 13:45 or 2024-02-29T13:45:00+01:00")

_A_TIME = "a time such as 13:45 or 13:45:30.5"
_BY_KIND: dict[Kind, Comparator] = {
    "boolean": BOOLEAN,
    "integer": NUMBER,
    "decimal": NUMBER,
    "float": _ordered(partial(_rounded, nearest=float), "a number within its range"),
    "text": TEXT,
    "label": _unordered(str, "text"),
    "binary": Comparator(base64.b64decode, _bytes, r"bytes such as \x00ff"),
    "date": _ordered(_date, "a date such as 2024-02-29"),
    "timestamp": _ordered(_timestamp, "a moment such as 2024-02-29 or 2024-02-29 13:45:00"),
    "timestamptz": TIMESTAMP,
    "time": _ordered(_timetz, _A_TIME),
    "interval": _ordered(_interval, "a length such as 90 minutes, 1 day 02:30:00 or P1DT2H"),
}
_BY_NAME: dict[tuple[Kind, str], Comparator] = {
    ("float", "real"): _ordered(_real, "a number within its range"),
    ("text", "citext"): _text(_lower),
    ("text", "character"): _text(lambda text: text.rstrip(" ")),
    ("text", "bpchar"): _text(lambda text: text.rstrip(" ")),
    ("label", "uuid"): _ordered(UUID, "a uuid"),
    ("label", "inet"): _unordered(_address, "an address such as 10.0.0.1, 10.0.0.1/8 or ::1"),
    ("label", "cidr"): _unordered(_address, "a network such as 10.0.0.0/8"),
    ("label", "macaddr"): _unordered(partial(_hex_digits, 12, ":-."), "an address such as 08:00:2b:01:02:03"),
    ("label", "macaddr8"): _unordered(partial(_hex_digits, 16, ":-."), "an address such as 08:00:2b:01:02:03:04:05"),
    ("time", "time without time zone"): _ordered(lambda text: _clock(_parts(_TIME_OF_DAY, text)), _A_TIME),
}
_ASCII_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_CASELESS: dict[Lowercasing, Comparator] = {
    "ascii": _text(lambda text: text.translate(_ASCII_LOWER)),
    "simple": _text(_lower),
    "full": _text(str.lower),
    "other": replace(_text(_lower), incomparable="only the database knows how its locale changes case"),
}
_MASKED = Comparator(str, partial(_hex_digits, 64, ""), "null, or a hash as the topic has it", "it is masked")
