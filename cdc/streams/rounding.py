"""Finds where a query in SQL would round what Postgres keeps, and names the casts that prevent it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal

from cdc.streams import terms
from cdc.streams.aggregates import FOR_FLOATS, VARIANCES
from cdc.streams.blueprint import Input
from cdc.streams.flink.jvm import FlinkError, running_jvm
from cdc.streams.flink.syntax import Node
from cdc.streams.flink.types import FREE_SCALE, MAX_DIGITS
from cdc.streams.plain_tables import plain_planner
from cdc.streams.terms import Digits

PLACES = 16  # that a quotient must keep: as many as Postgres gives one between 1 and 10,000
_INTEGERS = {"TINYINT": 3, "SMALLINT": 5, "INTEGER": 10, "BIGINT": 19}
_DECIMAL = re.compile(r"DECIMAL\((\d+), (\d+)\)")
_FREE = Digits(MAX_DIGITS - FREE_SCALE, FREE_SCALE)
_OPERATORS = ("+", "-", "*", "/")
_CHOICES = ("CASE", "COALESCE", "IFNULL", "IF", "GREATEST", "LEAST")
_MAY_NOT_FIT = (
    "A cast rounds a value with more places, and makes NULL of one that is too large: fit the digits to your data."
)


def with_exact_float_sums(sql: str, inputs: Sequence[Input]) -> str:
    """Only the functions' names change. Flink's own would keep a trace of each row that is taken back."""
    lines = sql.split("\n")
    if re.search("|".join(FOR_FLOATS), sql, re.IGNORECASE):
        with running_jvm() as jvm, suppress(FlinkError):  # its compiler says what is wrong
            calls = [each for each in plain_planner(jvm, inputs).syntax_of(sql).walk() if each.calls in FOR_FLOATS]
            for call in sorted(calls, key=lambda each: -each.column):
                if call.operands[0].type in ("DOUBLE", "FLOAT"):
                    # Java counts an emoji as two characters.
                    before = lines[call.line].encode("utf-16-le")[: 2 * call.column].decode("utf-16-le")
                    rest = lines[call.line].removeprefix(before)
                    lines[call.line] = before + re.sub(r"\w+", FOR_FLOATS[call.name], rest, count=1)
    return "\n".join(lines)


def roundings(query: Node, inputs: Sequence[Input]) -> Iterator[tuple[Node, str, str]]:
    """Each with its problem and its remedy."""
    columns = (each for source in inputs if not source.from_stream for each in source.schema.columns)
    bigints = {each.name for each in columns if terms.of_type("", each.type).type == "bigint"}
    for node in query.walk():
        if found := _statistic(node) or _operation(node, bigints) or _choice(node) or _conversion(node):
            yield node, *found


def _statistic(node: Node) -> tuple[str, str] | None:
    if node.calls not in ("AVG", *VARIANCES) or not (digits := _digits(value := node.operands[0])):
        return None
    if node.name != "AVG":
        return _problem(node, digits), _write(node, _cast(value, "DOUBLE"))
    if digits.scale < PLACES:
        return _problem(node, digits), _write_with(node, _FREE)
    return None


def _operation(node: Node, bigints: set[str]) -> tuple[str, str] | None:
    if node.calls not in _OPERATORS or len(node.operands) != 2:
        return None
    left, right = node.operands
    result, a, b = _digits(node), _digits(left), _digits(right)
    if not (result and a and b):
        return None
    if node.name == "/":
        # Postgres divides integers as Flink does, but its sum of bigints is no integer.
        whole = node.type in _INTEGERS and not any(_sums_bigints(each, bigints) for each in node.operands)
        if whole or result.scale >= min(PLACES, a.scale + _places_of_inverse(right)):
            return None
        # Flink leaves a quotient the digits that the dividend's whole part and the divisor's places do not take.
        divisor = b if b.scale <= 8 else Digits(min(b.whole, 30), 8)
        dividend = Digits(min(_FREE.whole, MAX_DIGITS - PLACES - divisor.scale), FREE_SCALE)
        return _problem(node, result), _write_with(node, dividend, divisor)
    if node.name == "*":
        if result.scale >= a.scale + b.scale:
            return None
        room = MAX_DIGITS - 1  # for the digits of both
        first = _within(a, max(room // 2 + 1, room - sum(b)))
        return _problem(node, result), _write_with(node, first, _within(b, room - sum(first)))
    if result.scale >= min(PLACES, max(a.scale, b.scale)):
        return None
    both = Digits(MAX_DIGITS - 1 - max(a.scale, b.scale), max(a.scale, b.scale))
    return _problem(node, result), _write_with(node, both, both)


def _choice(node: Node) -> tuple[str, str] | None:
    if node.calls not in _CHOICES or not (result := _digits(node)):
        return None
    scale = max((digits.scale for each in node.operands if (digits := _digits(each))), default=0)
    if result.scale >= min(PLACES, scale):
        return None
    return _problem(node, result), _write_with(node, *[Digits(MAX_DIGITS - scale, scale)] * len(node.operands))


def _conversion(node: Node) -> tuple[str, str] | None:
    if node.calls not in ("CAST", "TRY_CAST"):
        return None
    value = node.operands[0]
    digits = _digits(value)
    if not (digits.scale if digits else value.type in ("DOUBLE", "FLOAT")) or value.calls in (
        "FLOOR",
        "CEIL",
        "ROUND",
        "TRUNCATE",
    ):
        return None
    if node.template.endswith("AS DECIMAL)"):
        return f"Flink rounds {node.shown} to an integer, and Postgres does not.", f"Write {_cast(value, _FREE.type)}."
    if node.type in _INTEGERS:
        problem = f"Flink cuts the fraction off in {node.shown}, where Postgres rounds."
        return problem, _write(node, f"ROUND({value.shown}, 0)") + " Or use FLOOR or TRUNCATE there."
    return None


def _digits(node: Node) -> Digits | None:
    """None unless it is an exact number."""
    if found := _DECIMAL.fullmatch(node.type):
        return Digits(int(found[1]) - int(found[2]), int(found[2]))
    return Digits(_INTEGERS[node.type]) if node.type in _INTEGERS else None


def _sums_bigints(node: Node, bigints: set[str]) -> bool:
    sums = (each for each in node.walk() if each.calls == "SUM" and node.calls != "CAST")
    return any(
        part.kind == "IDENTIFIER" and part.name.rpartition(".")[2] in bigints for each in sums for part in each.operands
    )


def _places_of_inverse(divisor: Node) -> int:
    """So that a division by 100 is seen to be exact."""
    if divisor.kind != "NUMBER" or not (number := Decimal(divisor.template)):
        return PLACES
    return max(0, -int((1 / number).normalize().as_tuple().exponent))


def _within(digits: Digits, precision: int) -> Digits:
    if sum(digits) <= precision:
        return digits
    scale = min(digits.scale, max(precision // 2, precision - digits.whole))
    return Digits(precision - scale, scale)


def _problem(node: Node, kept: Digits) -> str:
    shown = _bare(node, node.shown)
    if not kept.scale:
        return f"Flink cuts {shown} to an integer, and Postgres does not."
    return f"Flink rounds {shown} to {max(kept.scale, 6)} places, and Postgres keeps more."


def _cast(node: Node, target: str) -> str:
    return f"CAST({_bare(node, node.shown)} AS {target})"


def _write(node: Node, *operands: str) -> str:
    return f"Write {_bare(node, node.with_operands(*operands))}."


def _bare(node: Node, sql: str) -> str:
    """Without the brackets around an operator and its operands."""
    return sql[1:-1] if node.calls in _OPERATORS else sql


def _write_with(node: Node, *wanted: Digits) -> str:
    changes = [(each, _digits(each), digits) for each, digits in zip(node.operands, wanted, strict=True)]
    operands = (each.shown if had in (None, digits) else _cast(each, digits.type) for each, had, digits in changes)
    narrowed = any(had and (had.whole > new.whole or had.scale > new.scale) for _, had, new in changes)
    return _write(node, *operands) + f"\n{_MAY_NOT_FIT}" * narrowed
