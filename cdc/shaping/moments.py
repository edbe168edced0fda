"""Dates, times and intervals as microseconds, from events and as users type them. `datetime` has too few years."""

import math
import re
from datetime import date
from fractions import Fraction

SECOND = 1_000_000
DAY = 86_400 * SECOND

_DAYS_IN_400_YEARS = 146_097
_FLAGS = re.ASCII | re.IGNORECASE
_INFINITIES = {"infinity": math.inf, "+infinity": math.inf, "-infinity": -math.inf}

_CLOCK = r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?P<fraction>\.\d+)?)?"
_ZONE = r"(?: *(?:Z|UTC|GMT|(?P<east>[+-])(?P<hours>\d\d?)(?::?(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-5]\d))?)?))?"
_DATE = r"(?P<year>[+-]?\d{4,7})-(?P<month>\d\d?)-(?P<day>\d\d?)"
_MOMENT = re.compile(rf"{_DATE}(?:(?:T| +){_CLOCK})?{_ZONE}(?P<bc> +BC)?", _FLAGS)
_TIME = re.compile(_CLOCK + _ZONE, _FLAGS)

# Postgres compares intervals as if every month had 30 days.
_UNITS = {
    "year": 360 * DAY,
    "month": 30 * DAY,
    "week": 7 * DAY,
    "day": DAY,
    "hour": 3600 * SECOND,
    "minute": 60 * SECOND,
    "second": SECOND,
}
_AMOUNT = r"([+-]?\d+(?:\.\d+)?)"
_YEARS = r"([+-]?\d+)"  # Postgres would round a part of one to months
_ISO_INTERVAL = re.compile(
    rf"P(?=.)(?:{_YEARS}Y)?(?:{_AMOUNT}M)?(?:{_AMOUNT}W)?(?:{_AMOUNT}D)?"
    rf"(?:T(?=.)(?:{_AMOUNT}H)?(?:{_AMOUNT}M)?(?:{_AMOUNT}S)?)?",
    _FLAGS,
)
_WORDS = ("y(?:ears?)?", "mon(?:th)?s?", "w(?:eeks?)?", "d(?:ays?)?", "h(?:ours?)?", "m(?:in(?:ute)?s?)?")
_SPOKEN_INTERVAL = re.compile(
    "(?=.)"
    + "".join(
        rf"(?:{_AMOUNT if position else _YEARS} *{word} *)?"
        for position, word in enumerate((*_WORDS, "s(?:ec(?:ond)?s?)?"))
    )
    + r"(?:([+-]?)(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?)?",
    _FLAGS,
)


def day_of(text: str) -> float:
    """Like Postgres's `date`, it ignores a time of day."""
    return _moment(text)[0]


def local_moment(text: str) -> float:
    """Like Postgres's `timestamp`, it ignores an offset."""
    day, clock, _ = _moment(text)
    return day + clock


def utc_moment(text: str) -> float:
    day, clock, offset = _moment(text)
    return day + clock - offset


def local_time(text: str) -> int:
    return _clock(_parts(_TIME, text))


def zoned_time(text: str) -> tuple[int, int]:
    """Two times are equal in Postgres only if their offsets are too."""
    parts = _parts(_TIME, text)
    return _clock(parts) - _offset(parts), -_offset(parts)


def interval(text: str) -> float:
    if text.lower() in _INFINITIES:
        return _INFINITIES[text.lower()]
    if iso := _ISO_INTERVAL.fullmatch(text):
        return _length(*iso.groups())
    *amounts, sign, hours, minutes, seconds = _parts(_SPOKEN_INTERVAL, text).groups()
    clock = _length(None, None, None, None, hours, minutes, seconds)
    return _length(*amounts) + (-clock if sign == "-" else clock)


def _length(*amounts: str | None) -> int:
    return sum(round(Fraction(amount) * unit) for amount, unit in zip(amounts, _UNITS.values(), strict=True) if amount)


def _parts(pattern: re.Pattern[str], text: str) -> re.Match[str]:
    if match := pattern.fullmatch(text):
        return match
    raise ValueError("not a date, time or interval")


def _moment(text: str) -> tuple[float, int, int]:
    """The start of its day, its time of day and its offset. Only the infinities are floats."""
    if text.lower() in _INFINITIES:
        return _INFINITIES[text.lower()], 0, 0
    parts = _parts(_MOMENT, text)
    year = int(parts["year"])
    if parts["bc"] and year < 1:
        raise ValueError("no such year")
    cycles, year = divmod(1 - year if parts["bc"] else year, 400)  # the calendar repeats
    days = cycles * _DAYS_IN_400_YEARS + date(400 + year, int(parts["month"]), int(parts["day"])).toordinal()
    return days * DAY, _clock(parts), _offset(parts)


def _clock(parts: re.Match[str]) -> int:
    hour, minute, second = int(parts["hour"] or 0), int(parts["minute"] or 0), int(parts["second"] or 0)
    clock = (hour * 3600 + minute * 60 + second) * SECOND + round(float(parts["fraction"] or 0) * SECOND)
    if minute > 59 or second > 60 or clock > DAY:
        raise ValueError("no such time of day")
    return clock


def _offset(parts: re.Match[str]) -> int:
    if not parts["east"]:
        return 0
    if (hours := int(parts["hours"])) > 15:
        raise ValueError("no such offset")
    offset = (hours * 3600 + int(parts["minutes"] or 0) * 60 + int(parts["seconds"] or 0)) * SECOND
    return offset if parts["east"] == "+" else -offset
