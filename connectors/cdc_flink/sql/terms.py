"""Expressions in Flink SQL that carry their Postgres type, and Postgres's arithmetic, comparisons and casts on them.

Flink's own operators do the work wherever they cannot round. Elsewhere the functions in java/ do.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Literal, NamedTuple

from cdc import Type
from cdc_flink.tables import FREE_DECIMAL, MAX_DIGITS, digits_of

# Postgres's types. Where two meet, the result has the later one.
TermType = Literal["null", "integer", "bigint", "numeric", "real", "double", "other"]
_ORDER: tuple[TermType, ...] = ("null", "integer", "bigint", "numeric", "real", "double", "other")
INTEGERS, FLOATS = ("integer", "bigint"), {"real": "FLOAT", "double": "DOUBLE"}
_NARROW_INTEGERS = ("smallint", "integer", "TINYINT", "SMALLINT", "INT")
_COLUMN = re.compile(r"`[^`]*`")
_TARGET = re.compile(r"(\w+)(?:\((\d+)(?:, (\d+))?\))?")


class Digits(NamedTuple):
    """The most digits that a number has, before and after the point."""

    whole: int
    scale: int = 0

    @property
    def fit(self) -> bool:
        return self.whole + self.scale <= MAX_DIGITS

    @property
    def type(self) -> str:
        return f"DECIMAL({max(self.whole + self.scale, 1)}, {self.scale})"


INTEGER, BIGINT = Digits(10), Digits(19)


@dataclass(frozen=True)
class SqlTerm:
    """An expression in Flink SQL, with the type that it would have in Postgres."""

    sql: str
    type: TermType = "other"
    digits: Digits | None = None  # of an exact number. A numeric without them is carried as text.
    shown: str = ""  # its text, where Postgres's scale may differ from Flink's. A quotient's digits depend on it.

    @property
    def is_text(self) -> bool:
        return self.type == "numeric" and not self.digits

    @property
    def text(self) -> str:
        return self.sql if self.is_text else self.shown or f"CAST({self.sql} AS STRING)"

    @property
    def sort_key(self) -> str:
        return f"exact_sort_key({self.sql if self.is_text else f'CAST({self.sql} AS STRING)'})"

    def map(self, change: Callable[[str], str]) -> "SqlTerm":
        """Applies a change to the SQL that keeps its type."""
        return replace(self, sql=change(self.sql), shown=self.shown and change(self.shown))


NULL = SqlTerm("NULL", "null", Digits(0))


def typed_term(sql: str, kind: Type) -> SqlTerm:
    name = kind.underlying or kind.name
    if kind.kind == "integer":
        return SqlTerm(sql, "integer", INTEGER) if name in _NARROW_INTEGERS else SqlTerm(sql, "bigint", BIGINT)
    if kind.kind == "float":
        return SqlTerm(f"CAST({sql} AS FLOAT)", "real") if name in ("real", "FLOAT") else SqlTerm(sql, "double")
    if kind.kind != "decimal":
        return SqlTerm(sql)
    precision, scale = digits_of(kind)
    return SqlTerm(sql, "numeric", Digits(precision - scale, scale))


def literal_term(text: str) -> SqlTerm:
    number = Decimal(text)
    whole, _, fraction = f"{number.copy_abs():f}".partition(".")
    digits = Digits(len(whole), len(fraction))
    if text.lstrip("-").isdecimal() and abs(number) < 2**63:
        return SqlTerm(f"({text})" if number < 0 else text, "integer" if abs(number) < 2**31 else "bigint", digits)
    plain = f"'{number:f}'"
    return SqlTerm(f"CAST({plain} AS {digits.type})", "numeric", digits) if digits.fit else SqlTerm(plain, "numeric")


def exact(operator: str, left: SqlTerm, right: SqlTerm | int = 0) -> SqlTerm:
    """One of the operators of Exact.java."""
    other = f"'{right}'" if isinstance(right, int) else right.text
    return SqlTerm(f"exact_numeric('{operator}', {left.text}, {other})", "numeric")


def common_type(terms: Sequence[SqlTerm]) -> TermType:
    return max((each.type for each in terms), key=_ORDER.index)


def _common_digits(terms: Sequence[SqlTerm]) -> Digits | None:
    """Returns None unless one of Flink's decimals holds them all."""
    known = [each.digits for each in terms if each.digits]
    if len(known) < len(terms):
        return None
    digits = Digits(max(each.whole for each in known), max(each.scale for each in known))
    return digits if digits.fit else None


def as_float(term: SqlTerm, kind: TermType = "double") -> SqlTerm:
    if term.type == kind:
        return term
    return SqlTerm(f"CAST({term.text if term.type == 'numeric' else term.sql} AS {FLOATS[kind]})", kind)


def as_exact(term: SqlTerm) -> SqlTerm:
    return exact("of_float", term, 6 if term.type == "real" else 15) if term.type in FLOATS else term


def as_bigint(term: SqlTerm) -> str:
    return term.sql if _COLUMN.fullmatch(term.sql) else f"CAST({term.sql} AS BIGINT)"


def as_decimal(term: SqlTerm) -> str:
    assert term.digits
    is_one = term.type == "numeric" and _COLUMN.fullmatch(term.sql)
    return term.sql if is_one else f"CAST({term.sql} AS {term.digits.type})"


def calculate(operator: str, left: SqlTerm, right: SqlTerm) -> SqlTerm:
    """`operator` is one of + - * / %."""
    kind = common_type([left, right])
    if kind in FLOATS:
        kind = kind if left.type == right.type else "double"
        a, b = as_float(left, kind).sql, as_float(right, kind).sql
        return SqlTerm(f"({a} {operator} {f'NULLIF({b}, 0)' if operator == '/' else b})", kind)
    digits = left.digits and right.digits and _digits_after(operator, left.digits, right.digits)
    if kind != "numeric":
        assert digits
        return SqlTerm(f"exact_bigint('{operator}', {as_bigint(left)}, {as_bigint(right)})", kind, min(digits, BIGINT))
    result = exact(operator, left, right)
    if operator in "/%" or not digits or digits.whole + digits.scale >= MAX_DIGITS:  # Flink keeps one in reserve
        return result
    shown = result.sql if left.shown or right.shown else ""
    return SqlTerm(f"({as_decimal(left)} {operator} {as_decimal(right)})", kind, digits, shown)


def _digits_after(operator: str, a: Digits, b: Digits) -> Digits:
    if operator == "*":
        return Digits(a.whole + b.whole, a.scale + b.scale)
    return Digits(max(a.whole, b.whole) + (operator in "+-"), max(a.scale, b.scale))


def comparable(terms: Sequence[SqlTerm]) -> list[str]:
    """Rewrites terms so that Flink's comparisons order them as Postgres's do, with NaN above all."""
    if common_type(terms) in FLOATS:
        return [as_float(each).sort_key for each in terms]
    if common_type(terms) == "other" or _common_digits(terms):
        return [each.sql if not each.is_text else as_float(each).sql for each in terms]
    return [each.sort_key for each in terms]


def one_of(terms: Sequence[SqlTerm], choose: Callable[[Sequence[str]], str]) -> SqlTerm:
    """`choose` writes SQL whose value is that of one of the terms, as a CASE does."""
    kind = common_type(terms)
    if kind in ("null", "other"):
        return SqlTerm(choose([each.sql for each in terms]))
    if kind in FLOATS:
        return SqlTerm(choose([as_float(each, kind).sql for each in terms]), kind)
    digits, text = _common_digits(terms), choose([each.text for each in terms])
    if not digits:
        return SqlTerm(text, kind)
    sql = choose([f"CAST({each.sql} AS {'BIGINT' if kind in INTEGERS else digits.type})" for each in terms])
    one_scale = all(
        each is NULL or (not each.shown and each.digits and each.digits.scale == digits.scale) for each in terms
    )
    return SqlTerm(sql, kind, digits, "" if one_scale else text)


def extreme_of(terms: Sequence[SqlTerm], pick: Callable[[Sequence[str]], str]) -> SqlTerm:
    """`pick` writes SQL for the greatest or the least of its arguments, as MAX and GREATEST do."""
    kind = common_type(terms)
    if kind not in FLOATS and kind != "numeric":
        return one_of(terms, pick)
    terms = [as_float(each, kind) for each in terms] if kind in FLOATS else terms
    keyed = pick([f"({each.sort_key} || ' ' || {each.text})" for each in terms])
    text = SqlTerm(f"SPLIT_INDEX({keyed}, ' ', 1)", "numeric")
    if kind in FLOATS:
        return as_float(text, kind)
    native = one_of(terms, pick)
    return text if native.is_text else replace(native, shown=native.shown and text.sql)


def cast_term(term: SqlTerm, target: str, function: str) -> SqlTerm | None:
    """`function` is CAST or TRY_CAST. None where Flink's own cast is right."""
    if not (found := _TARGET.fullmatch(target)) or term is NULL:
        return None
    name, precision, scale = found[1], int(found[2] or 0), int(found[3] or 0)
    if term.type == "other":
        if name == "DECIMAL" and not precision and function == "CAST":  # to Flink that is DECIMAL(10, 0)
            return exact("+", SqlTerm(f"TRIM({term.text})", "numeric"))
        return None
    if name in ("FLOAT", "DOUBLE"):  # which are the same to Postgres
        return as_float(term)
    if name in ("TINYINT", "SMALLINT", "INTEGER", "BIGINT"):
        # From text, Flink fails on a number that does not fit, where it would otherwise wrap around.
        whole = term if term.type in INTEGERS else exact("round_even" if term.type in FLOATS else "round", term)
        sql = term.sql if term.type in INTEGERS and name == "BIGINT" else whole.text
        return typed_term(f"{function}({sql} AS {name})", Type("integer", "bigint" if name == "BIGINT" else "integer"))
    if name == "DECIMAL":
        if not precision:
            return replace(as_exact(term), type="numeric")
        return _as_numeric(as_exact(term), Digits(precision - scale, scale), function)
    if term.type == "numeric" and name in ("STRING", "VARCHAR"):
        return SqlTerm(f"{function}({term.text} AS {target})")
    return None


def _as_numeric(term: SqlTerm, digits: Digits, function: str) -> SqlTerm:
    # It may gain a digit in rounding. Flink's cast gives NULL for a number that does not fit.
    if term.digits and term.digits.whole + (term.digits.scale > digits.scale) <= digits.whole:
        return SqlTerm(f"CAST({term.sql} AS {digits.type})", "numeric", digits)
    rounded = exact("round", term, digits.scale)
    checked = exact("within", rounded, digits.whole) if function == "CAST" else rounded
    return SqlTerm(f"{function}({checked.sql} AS {digits.type})", "numeric", digits) if digits.fit else checked


def as_flink_number(term: SqlTerm) -> str:
    """Converts a term for a function that only Flink has."""
    return f"CAST({exact('within', term, 20).sql} AS {FREE_DECIMAL})" if term.is_text else term.sql
