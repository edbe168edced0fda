"""Scores and amounts, from a column's text. Each function raises `ValueError` for text that it cannot use."""

import decimal
import math
import re
from collections.abc import Iterable
from datetime import date
from decimal import Decimal
from functools import reduce

NUMBER = r"-?(?:\d+(?:\.\d+)?(?:[eE][+-]?\d{1,9})?|Infinity)|NaN"

_NUMBER = re.compile(NUMBER, re.ASCII)
_MOMENT = re.compile(
    r"([+-]?\d{4,9})-(\d\d)-(\d\d)(?:[T ](\d\d):(\d\d):(\d\d(?:\.\d+)?)(?:Z|([+-])(\d\d)(?::?(\d\d))?)?)?", re.ASCII
)
_EXACT = decimal.Context(decimal.MAX_PREC, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX, traps=[])
_MOST_DIGITS, _MOST_DECIMALS = 131_072, 16_383  # as in Postgres's numeric
_DAYS_IN_400_YEARS = 146_097


def score_of(text: str) -> float | None:
    """A number as the nearest double, or a moment as seconds since 1970 in UTC. None for NaN, which has no rank."""
    if _NUMBER.fullmatch(text) or text in ("infinity", "-infinity"):
        return None if math.isnan(score := float(text)) else score + 0.0  # which makes -0 into 0
    if not (moment := _MOMENT.fullmatch(text)):
        raise ValueError("is not a number, a date or a timestamp")
    year, month, day, hour, minute, second, sign, zone_hour, zone_minute = moment.groups("0")
    # The calendar repeats every 400 years, and `date` knows only the years 1 to 9999.
    cycles, year_in_cycle = divmod(int(year) - 2000, 400)
    try:
        days = (date(2000 + year_in_cycle, int(month), int(day)) - date(1970, 1, 1)).days + cycles * _DAYS_IN_400_YEARS
    except ValueError:
        raise ValueError("is not a day of the calendar") from None
    zone = (int(zone_hour) * 60 + int(zone_minute)) * (-1 if sign == "-" else 1)
    return float(_EXACT.add(((days * 24 + int(hour)) * 60 + int(minute) - zone) * 60, Decimal(second)))


def amount_of(text: str) -> str:
    """A number with no exponent and with all its decimals, or NaN, Infinity or -Infinity."""
    if not _NUMBER.fullmatch(text):
        raise ValueError("is not a number")
    amount = Decimal(text)
    exponent = amount.as_tuple().exponent
    if isinstance(exponent, int) and (amount.adjusted() >= _MOST_DIGITS or exponent < -_MOST_DECIMALS):
        raise ValueError(f"has more than {_MOST_DIGITS} digits before the point, or {_MOST_DECIMALS} after it")
    return _printed(amount)


def total(amounts: Iterable[str]) -> str:
    """What scripts/totals.lua makes of the same amounts."""
    return _printed(reduce(_EXACT.add, map(Decimal, amounts)))


def _printed(amount: Decimal) -> str:
    return format(amount.copy_abs() if amount.is_zero() else amount, "f")
