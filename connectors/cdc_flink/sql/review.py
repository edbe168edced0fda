"""Refuses SQL that Flink would run with other results than Postgres."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import chain
from typing import Any

from cdc import Column
from cdc.settings import did_you_mean
from cdc_flink.build import StreamInput
from cdc_flink.context import StreamContext
from cdc_flink.inputs import SettingError
from cdc_flink.jvm import FlinkError, Jvm, running_jvm
from cdc_flink.planner import SqlNode, parse_expression, plain_planner
from cdc_flink.settings import suggest_zone
from cdc_flink.sql.compute import AGGREGATES, COMPARISONS, VARIANCES
from cdc_flink.sql.keys import missing_key_columns
from cdc_flink.sql.rewrites import sort_keys
from cdc_flink.sql.terms import Digits, typed_term
from cdc_flink.tables import FREE_SCALE, MAX_DIGITS, literal

Pitfall = tuple[SqlNode, str, str]  # where, the problem, and the remedy

PLACES = 16  # the decimals that a quotient must keep: as many as Postgres gives one between 1 and 10,000
_ZONE_ARGUMENTS = {"CONVERT_TZ": slice(1, 3), "TO_TIMESTAMP_LTZ": slice(2, 3)}
_ORDERS = {"LESS_THAN", "LESS_THAN_OR_EQUAL", "GREATER_THAN", "GREATER_THAN_OR_EQUAL", "BETWEEN"}
_EXTREMES = {"MIN", "MAX", "GREATEST", "LEAST"}
_DIRECTIONS = {"ASC", "DESC", "NULLS", "FIRST", "LAST"}
_OFFSET = re.compile(r"(?:UTC|GMT)?\s*([+-])(\d\d?):?(\d\d)?", re.IGNORECASE)
_INTEGERS = {"TINYINT": 3, "SMALLINT": 5, "INTEGER": 10, "BIGINT": 19}
_DECIMAL = re.compile(r"DECIMAL\((\d+), (\d+)\)")
_FREE = Digits(MAX_DIGITS - FREE_SCALE, FREE_SCALE)
_ARITHMETIC = ("+", "-", "*", "/")
_CHOICES = ("CASE", "COALESCE", "IFNULL", "IF", "GREATEST", "LEAST")
_MAY_NOT_FIT = (
    "A cast rounds a value with more places, and makes NULL of one that is too large: fit the digits to your data."
)


def review(context: StreamContext, inputs: Sequence[StreamInput]) -> None:
    """Raises `SettingError`. What Flink itself refuses is left to the compiler."""
    settings = context.settings
    with running_jvm() as jvm, suppress(FlinkError):
        for name, expression in settings.compute.items():
            for _, problem, remedy in _pitfalls(parse_expression(jvm, expression), inputs, jvm):
                raise SettingError(("compute", name), problem, remedy)
        if settings.sql:
            sql, planner = settings.query, plain_planner(jvm, inputs)
            query = planner.syntax_of(sql)
            for node, problem, remedy in chain(_pitfalls(query, inputs, jvm, sql), _roundings(query, inputs)):
                raise SettingError(("sql", node.line), problem, remedy)
            _require_distinct_keys(context, inputs, planner.algebra_of(sql))


def _pitfalls(tree: SqlNode, inputs: Sequence[StreamInput], jvm: Jvm, sql: str = "") -> Iterator[Pitfall]:
    """With no `sql`, the tree is that of a window's `compute`."""
    yield from _uses_of_the_clock(tree, inputs, anywhere=not sql)
    yield from _unknown_zones(tree, jvm)
    yield from _unknown_labels(tree, inputs)
    yield from _orders_of_text(tree, inputs, sql)
    yield from _other_meanings(tree, in_compute=not sql)


def _require_distinct_keys(context: StreamContext, inputs: Sequence[StreamInput], algebra: Any) -> None:
    key = context.settings.key
    if not missing_key_columns(algebra, key, inputs, {}):
        return
    # Only now is it worth asking the sources which other columns are unique.
    sources = {context.upstreams[each.name].connector for each in inputs if not each.from_stream}
    unique = {topic: keys for each in sources for topic, keys in each.check((), ()).unique.items()}
    if not (missing := missing_key_columns(algebra, key, inputs, unique)):
        return
    problem = f"it lacks {' and '.join(missing)}, so different rows would have one key, and replace one another."
    selected = set(missing) <= set(algebra.getRowType().getFieldNames()) - set(key)
    remedy = f"Write `key: [{', '.join([*key, *missing])}]`." if selected else "Select that too, and add it to `key`."
    one = "For one row of each key, GROUP BY the key, or keep the row whose ROW_NUMBER() within it is 1."
    raise SettingError(("key",), problem, f"{remedy}\n{one}")


def _uses_of_the_clock(tree: SqlNode, inputs: Sequence[StreamInput], anywhere: bool) -> Iterator[Pitfall]:
    """Unless `anywhere`, a query may stamp a row with the time, but neither test nor aggregate it."""
    aliases: set[str] = set()

    def clock_reads(node: SqlNode) -> list[SqlNode]:
        return [each for each in node.walk() if each.reads_clock or _column_name(each) in aliases]

    for node in tree.walk():
        if node.kind == "AS" and node.operands[0].kind != "SELECT" and clock_reads(node.operands[0]):
            aliases |= {node.operands[1].name} - {each.name for source in inputs for each in source.schema.columns}
    for node in tree.walk():
        if anywhere or node.kind in COMPARISONS or node.type == "BOOLEAN" or node.calls in AGGREGATES:
            for each in clock_reads(node):
                problem = f"{each.shown} is read once, as a row comes, so no row would leave the result as time passes."
                yield each, problem, "For the last seven days, use a window: `window: {hopping: 7d, every: 1d}`."


def _unknown_zones(tree: SqlNode, jvm: Jvm) -> Iterator[Pitfall]:
    for call in (each for each in tree.walk() if each.calls in _ZONE_ARGUMENTS):
        for zone in (text for each in call.operands[_ZONE_ARGUMENTS[call.name]] for text in _possible_texts(each)):
            if not jvm.own.Syntax.knowsZone(zone.name, call.name == "CONVERT_TZ"):
                yield zone, f"Flink knows no zone '{zone.name}', and gives wrong times.", _flink_zone_advice(zone.name)


def _unknown_labels(tree: SqlNode, inputs: Sequence[StreamInput]) -> Iterator[Pitfall]:
    columns = _resolver(tree, inputs)
    for test in (each for each in tree.walk() if each.kind in COMPARISONS or each.calls == "NULLIF"):
        for column in (each for each in test.operands if each.kind == "IDENTIFIER"):
            found = [each.labels if each else None for each in columns(column.name)]
            labels = [label for each in found for label in each or ()]
            for text in (each for each in test.operands if each.kind == "STRING"):
                if found and all(found) and text.name not in labels:
                    problem = f"{column.name} is an enum with no label '{text.name}'."
                    yield text, problem, did_you_mean(text.name, labels)


def _orders_of_text(tree: SqlNode, inputs: Sequence[StreamInput], sql: str = "") -> Iterator[Pitfall]:
    """Enums and intervals are strings to Flink."""
    columns = _resolver(tree, inputs)
    keys = ("".join(each[0] for each in key if each[0].upper() not in _DIRECTIONS) for key in sort_keys(sql))
    sorted_by = {key.replace("`", "") for key in keys}
    ordered = [
        each for node in tree.walk() if node.kind in _ORDERS or node.calls in _EXTREMES for each in node.operands
    ]
    for node in (*ordered, *(each for each in tree.walk() if each.name in sorted_by)):
        found = list(columns(node.name)) if node.kind == "IDENTIFIER" else []
        if found and all(each and (each.labels or each.type.kind == "interval") for each in found) and found[0]:
            arms = " ".join(f"WHEN {literal(label)} THEN {n}" for n, label in enumerate(found[0].labels or (), 1))
            remedy = f"Use CASE {node.shown} {arms} END." if arms else "Use a column that holds it as a number."
            yield node, f"Flink would order {node.name} as text, and Postgres does not.", remedy


def _other_meanings(tree: SqlNode, in_compute: bool) -> Iterator[Pitfall]:
    """Finds functions that have the same name in Postgres, and another result."""
    floored = [each for node in tree.walk() if node.calls == "FLOOR" for each in node.operands]
    for node in tree.walk():
        if node.template.startswith("EXTRACT(DOW "):
            yield node, "DOW counts from 1 in Flink, and from 0 in Postgres.", "Use ISODOW, in which Sunday is 7."
        if node.template.startswith(("EXTRACT(SECOND ", "EXTRACT(EPOCH ")) and node not in floored:
            yield node, f"Flink cuts the fraction off in {node.shown}.", f"Write FLOOR({node.shown}), if that will do."
        if node.calls == "LOG" and len(node.operands) == 1:
            yield node, "LOG is to the base e in Flink, and 10 in Postgres.", "Write LN or LOG10."
        if node.calls in ("GREATEST", "LEAST") and not in_compute and not all(map(_is_never_null, node.operands)):
            problem = f"{node.name} is NULL in Flink if any value is, and Postgres skips those."
            yield node, problem, "Put each in a COALESCE."


def _is_never_null(node: SqlNode) -> bool:
    return node.kind in ("NUMBER", "STRING") or node.calls in ("COALESCE", "IFNULL", "COUNT", "CASE")


def _resolver(tree: SqlNode, inputs: Sequence[StreamInput]) -> Callable[[str], Iterator[Column | None]]:
    renamings = [(each.operands[1].name, each.operands[0]) for each in tree.walk() if each.kind == "AS"]
    tables = {each.name: each for each in inputs}
    tables |= {name: tables[given.name] for name, given in renamings if _column_name(given) in tables}

    def columns(name: str, seen: frozenset[str] = frozenset()) -> Iterator[Column | None]:
        """Yields each column that a name may mean, and None for a computed value."""
        table, _, name = name.rpartition(".")
        for source in [tables[table]] if table in tables else inputs:
            yield from (each for each in source.schema.columns if each.name == name)
        for alias, given in renamings:
            if alias == name and name not in seen and table not in tables:
                yield from columns(given.name, seen | {name}) if given.kind == "IDENTIFIER" else [None]

    return columns


def _column_name(node: SqlNode) -> str | None:
    return node.name.rpartition(".")[2] if node.kind == "IDENTIFIER" else None


def _possible_texts(node: SqlNode) -> list[SqlNode]:
    if node.calls in ("CASE", "IF", "COALESCE", "IFNULL"):
        results = node.operands[len(node.operands) // 2 :] if node.name in ("CASE", "IF") else node.operands
        return [text for each in results for text in _possible_texts(each)]
    return [node] if node.kind == "STRING" else []


def _flink_zone_advice(name: str) -> str:
    if offset := _OFFSET.fullmatch(name):
        return f"Did you mean 'GMT{offset[1]}{int(offset[2]):02}:{offset[3] or '00'}'?"
    return suggest_zone(name) or "Give a zone's full name, such as 'Europe/Berlin'."


def _roundings(query: SqlNode, inputs: Sequence[StreamInput]) -> Iterator[Pitfall]:
    """Finds where a query would round what Postgres keeps, and names the casts that prevent it."""
    columns = (each for source in inputs if not source.from_stream for each in source.schema.columns)
    bigints = {each.name for each in columns if typed_term("", each.type).type == "bigint"}
    for node in query.walk():
        if found := _statistic(node) or _operation(node, bigints) or _choice(node) or _conversion(node):
            yield node, *found


def _statistic(node: SqlNode) -> tuple[str, str] | None:
    if node.calls not in ("AVG", *VARIANCES) or not (digits := _digits(value := node.operands[0])):
        return None
    if node.name != "AVG":
        return _problem(node, digits), _write(node, _cast(value, "DOUBLE"))
    if digits.scale < PLACES:
        return _problem(node, digits), _write_with(node, _FREE)
    return None


def _operation(node: SqlNode, bigints: set[str]) -> tuple[str, str] | None:
    if node.calls not in _ARITHMETIC or len(node.operands) != 2:
        return None
    left, right = node.operands
    result, a, b = _digits(node), _digits(left), _digits(right)
    if not (result and a and b):
        return None
    if node.name == "/":
        # Postgres divides integers as Flink does, but its sum of bigints is a numeric.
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


def _choice(node: SqlNode) -> tuple[str, str] | None:
    if node.calls not in _CHOICES or not (result := _digits(node)):
        return None
    scale = max((digits.scale for each in node.operands if (digits := _digits(each))), default=0)
    if result.scale >= min(PLACES, scale):
        return None
    return _problem(node, result), _write_with(node, *[Digits(MAX_DIGITS - scale, scale)] * len(node.operands))


def _conversion(node: SqlNode) -> tuple[str, str] | None:
    if node.calls not in ("CAST", "TRY_CAST"):
        return None
    value = node.operands[0]
    digits = _digits(value)
    has_fraction = digits.scale if digits else value.type in ("DOUBLE", "FLOAT")
    if not has_fraction or value.calls in ("FLOOR", "CEIL", "ROUND", "TRUNCATE"):
        return None
    if node.template.endswith("AS DECIMAL)"):
        return f"Flink rounds {node.shown} to an integer, and Postgres does not.", f"Write {_cast(value, _FREE.type)}."
    if node.type in _INTEGERS:
        problem = f"Flink cuts the fraction off in {node.shown}, where Postgres rounds."
        return problem, _write(node, f"ROUND({value.shown}, 0)") + " Or use FLOOR or TRUNCATE there."
    return None


def _digits(node: SqlNode) -> Digits | None:
    """Returns None unless the node is an exact number."""
    if found := _DECIMAL.fullmatch(node.type):
        return Digits(int(found[1]) - int(found[2]), int(found[2]))
    return Digits(_INTEGERS[node.type]) if node.type in _INTEGERS else None


def _sums_bigints(node: SqlNode, bigints: set[str]) -> bool:
    sums = (each for each in node.walk() if each.calls == "SUM" and node.calls != "CAST")
    return any(_column_name(part) in bigints for each in sums for part in each.operands)


def _places_of_inverse(divisor: SqlNode) -> int:
    """Counts the decimals of 1 / divisor, so that a division by 100 is seen to be exact."""
    if divisor.kind != "NUMBER" or not (number := Decimal(divisor.template)):
        return PLACES
    return max(0, -int((1 / number).normalize().as_tuple().exponent))


def _within(digits: Digits, precision: int) -> Digits:
    if sum(digits) <= precision:
        return digits
    scale = min(digits.scale, max(precision // 2, precision - digits.whole))
    return Digits(precision - scale, scale)


def _problem(node: SqlNode, kept: Digits) -> str:
    shown = _bare(node, node.shown)
    if not kept.scale:
        return f"Flink cuts {shown} to an integer, and Postgres does not."
    return f"Flink rounds {shown} to {max(kept.scale, 6)} places, and Postgres keeps more."


def _cast(node: SqlNode, target: str) -> str:
    return f"CAST({_bare(node, node.shown)} AS {target})"


def _write(node: SqlNode, *operands: str) -> str:
    return f"Write {_bare(node, node.with_operands(*operands))}."


def _bare(node: SqlNode, sql: str) -> str:
    """Removes the brackets around an operator and its operands."""
    return sql[1:-1] if node.calls in _ARITHMETIC else sql


def _write_with(node: SqlNode, *wanted: Digits) -> str:
    changes = [(each, _digits(each), digits) for each, digits in zip(node.operands, wanted, strict=True)]
    operands = (each.shown if had in (None, digits) else _cast(each, digits.type) for each, had, digits in changes)
    narrowed = any(had and (had.whole > new.whole or had.scale > new.scale) for _, had, new in changes)
    return _write(node, *operands) + f"\n{_MAY_NOT_FIT}" * narrowed
