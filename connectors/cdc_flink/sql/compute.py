"""Rewrites a window's `compute`, which is Flink SQL, so that it gives what it would give in Postgres.

Flink's own operators do the work wherever they cannot round. Elsewhere the functions in java/ do.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import Literal, NamedTuple

from cdc import ConfigError, Type
from cdc_flink.build import StreamInput
from cdc_flink.jvm import FlinkError, Jvm
from cdc_flink.planner import FlinkPlanner, SqlNode, parse_expression, plain_planner
from cdc_flink.tables import BOUNDS, FREE_DECIMAL, MAX_DIGITS, NUMERIC_TEXT, TEXT, digits_of, input_columns, quoted

# Postgres's types. Where two meet, the result has the later one.
PgType = Literal["null", "integer", "bigint", "numeric", "real", "double", "other"]
_ORDER: tuple[PgType, ...] = ("null", "integer", "bigint", "numeric", "real", "double", "other")
INTEGERS, FLOATS = ("integer", "bigint"), {"real": "FLOAT", "double": "DOUBLE"}
_NARROW_INTEGERS = ("smallint", "integer", "TINYINT", "SMALLINT", "INT")
_COLUMN = re.compile(r"`[^`]*`")
_TARGET = re.compile(r"(\w+)(?:\((\d+)(?:, (\d+))?\))?")
VARIANCES = ("VARIANCE", "VAR_SAMP", "VAR_POP", "STDDEV", "STDDEV_SAMP", "STDDEV_POP")
FOR_FLOATS = {name: f"float_{name.lower()}" for name in ("SUM", "AVG", *VARIANCES)}
FOR_FLOATS |= {"VARIANCE": "float_var_samp", "STDDEV": "float_stddev_samp"}
_SUM_DIGITS = 12  # what a sum may gain: no window has a trillion events
_EVENT_KEY = "event_order(`$micros`, `$version`)"
_KEY_LENGTH = 32
_OPERATORS = {"+": "+", "-": "-", "*": "*", "/": "/", "%": "%", "MOD": "%"}
_UNARY = {"ABS": "abs", "SIGN": "sign", "FLOOR": "floor", "CEIL": "ceil", "CEILING": "ceil"}
COMPARISONS = {
    *("EQUALS", "NOT_EQUALS", "LESS_THAN", "LESS_THAN_OR_EQUAL", "GREATER_THAN", "GREATER_THAN_OR_EQUAL"),
    *("BETWEEN", "IN", "NOT_IN", "IS_DISTINCT_FROM", "IS_NOT_DISTINCT_FROM"),
}
_JSON_ARRAYS = {"JSON_ARRAYAGG_ABSENT_ON_NULL", "JSON_ARRAYAGG_NULL_ON_NULL"}
AGGREGATES = {
    *("COUNT", "SUM", "AVG", "MIN", "MAX", "FIRST_VALUE", "LAST_VALUE", "LISTAGG", "ARRAY_AGG", *VARIANCES),
    *("COLLECT", "PERCENTILE", "APPROX_COUNT_DISTINCT", "SINGLE_VALUE", "LAG", "LEAD", "ROW_NUMBER", "RANK"),
    *("DENSE_RANK", "JSON_OBJECTAGG_ABSENT_ON_NULL", "JSON_OBJECTAGG_NULL_ON_NULL", *_JSON_ARRAYS),
}
_OVER = " OVER `$window`"
_COMMA = "','"
_MODIFIERS = ("FILTER", "IGNORE_NULLS", "RESPECT_NULLS")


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
class Term:
    """An expression in Flink SQL, with the type that it would have in Postgres."""

    sql: str
    type: PgType = "other"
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

    def map(self, change: Callable[[str], str]) -> "Term":
        """Applies a change to the SQL that keeps its type."""
        return replace(self, sql=change(self.sql), shown=self.shown and change(self.shown))


NULL = Term("NULL", "null", Digits(0))


@dataclass(frozen=True)
class _AggregateCall:
    """Writes one call of an aggregate. Each supports retraction and merging, so it suits every window."""

    distinct: bool
    condition: str  # of its FILTER
    over: str  # the OVER clause of a sliding window

    def call(self, function: str, first: str, *rest: str) -> str:
        """Writes a call of a function that skips the rows where its first argument is NULL."""
        tail = f" FILTER (WHERE {self.condition})" if self.condition else ""
        if self.condition and self.over:  # Flink does not take both
            first, tail = f"CASE WHEN {self.condition} THEN {'1' if first == '*' else first} END", ""
        return f"{function}({'DISTINCT ' * self.distinct}{', '.join([first, *rest])}){tail}{self.over}"

    def count(self, value: Term) -> Term:
        counted = value.sort_key if self.distinct and value.is_text else value.sql
        return Term(self.call("COUNT", counted), "bigint", BIGINT)

    def sum(self, value: Term) -> Term:
        text = self._exact_sum("exact_sum", value)
        digits = value.digits and Digits(value.digits.whole + _SUM_DIGITS, value.digits.scale)
        if not (digits and digits.fit):
            return text
        if self.distinct:  # Flink's own fails in a hopping window
            total = Term(f"CAST({text.sql} AS {digits.type})", "numeric", digits, text.sql)
        else:
            total = Term(self.call("SUM", _as_decimal(value)), "numeric", digits, value.shown and text.sql)
        if value.type != "integer":
            return total
        if value.digits and value.digits <= INTEGER and not self.distinct:
            return Term(self.call("SUM", _as_bigint(value)), "bigint", BIGINT)
        return Term(f"CAST({total.text} AS BIGINT)", "bigint", BIGINT)  # from text it cannot wrap around

    def average(self, value: Term) -> Term:
        return _exact("/", self.sum(value), self.count(value))

    def variance(self, function: str, value: Term) -> Term:
        count, total, squares = self.count(value), self.sum(value), self._exact_sum("exact_squares", value)
        return Term(f"exact_variance('{function}', {count.sql}, {total.text}, {squares.sql})", "numeric")

    def of_floats(self, function: str, value: Term) -> Term:
        result = Term(self.call(FOR_FLOATS[function], _as_float(value).sql), "double")
        return _as_float(result, value.type) if function == "SUM" else result

    def extreme(self, function: str, value: Term) -> Term:
        return _extreme([value], lambda values: self.call(function, *values))

    def end_value(self, first: bool, value: Term, flink_type: str) -> Term:
        """The first or the last value that is not NULL."""
        unordered = replace(self, distinct=False)
        if flink_type.startswith(("ARRAY", "MAP", "MULTISET", "ROW", "BYTES", "BINARY", "VARBINARY", "INTERVAL")):
            values = unordered.array(value, with_nulls=False)  # these cannot be cast from text
            return Term(f"({values})[{'1' if first else f'CARDINALITY({values})'}]")
        keyed = unordered.call("MIN" if first else "MAX", f"{_EVENT_KEY} || {value.text}")
        text = f"SUBSTRING({keyed} FROM {_KEY_LENGTH + 1})"
        return replace(value, sql=f"CAST({text} AS {flink_type})", shown=value.shown and text)

    def array(self, value: Term, with_nulls: bool) -> str:
        """Writes an array in event order. Distinct values are in their own order, as in Postgres."""
        key = _EVENT_KEY if with_nulls else f"CASE WHEN {value.sql} IS NOT NULL THEN {_EVENT_KEY} END"
        element = f"CAST({value.sql} AS {NUMERIC_TEXT})" if value.is_text else value.sql
        if self.distinct and value.is_text:
            key = f"COALESCE({value.sort_key}, 'null')" if with_nulls else value.sort_key
            return self.call("values_by_key", key, f"CAST({_exact('trim', value).sql} AS {NUMERIC_TEXT})")
        values = replace(self, distinct=False).call("values_by_key", key, element)
        return f"ARRAY_SORT(ARRAY_DISTINCT({values}), TRUE, FALSE)" if self.distinct else values

    def _exact_sum(self, function: str, value: Term) -> Term:
        one_spelling = self.distinct and (value.is_text or value.shown)
        return Term(self.call(function, (_exact("trim", value) if one_spelling else value).text), "numeric")


class ComputeRewriter:
    """Rewrites the entries of one window's `compute`. What Flink would refuse is left for it to refuse."""

    def __init__(self, jvm: Jvm, source: StreamInput, sliding: bool) -> None:
        self._jvm = jvm
        self._source = source
        self._over = _OVER if sliding else ""
        self._columns = {each.name: each.type for each in source.schema.columns}

    def rewrite(self, expression: str) -> str:
        try:
            node = parse_expression(self._jvm, expression)
        except FlinkError:
            return expression + self._over
        if not any(each.calls in AGGREGATES for each in node.walk()):
            return expression + self._over
        term = self._term(node)
        return f"CAST({term.sql} AS {NUMERIC_TEXT})" if term.is_text else term.sql

    def _term(self, node: SqlNode) -> Term:
        match node.kind:
            case "NUMBER":
                return _literal_term(node.template)
            case "STRING" | "LITERAL":
                return NULL if node.sql == "NULL" else Term(node.sql)
            case "IDENTIFIER":
                return self._column(node)
        if node.name in AGGREGATES or node.kind in _MODIFIERS:
            return self._aggregate(node)
        operands = [self._term(each) for each in node.operands]
        return _choice_term(node, operands) or _arithmetic_term(node, operands) or self._flinks_own(node, operands)

    def _column(self, node: SqlNode) -> Term:
        name = node.name.removeprefix(f"{self._source.name}.")
        if name not in self._columns:
            return self._typed(node.sql) if "." in name else Term(node.sql)  # a record's field, or no column
        term = typed_term(quoted(name), self._columns[name])
        return replace(term, shown=quoted(TEXT + name)) if name in self._source.as_text else term

    def _aggregate(self, node: SqlNode) -> Term:
        modifiers, call = {}, node
        while call.kind in _MODIFIERS:
            modifiers[call.kind], call = call, call.operands[0]
        condition = self._term(modifiers["FILTER"].operands[1]).sql if "FILTER" in modifiers else ""
        how, values = _AggregateCall(call.distinct, condition, self._over), [self._term(each) for each in call.operands]
        number = len(values) == 1 and values[0].type not in ("null", "other")
        match call.name, values:
            case "COUNT", [value]:
                return how.count(value)
            case name, [value] if value.type in FLOATS and name in FOR_FLOATS:
                return how.of_floats(name, value)
            case "SUM", [value] if number:
                return how.sum(value)
            case "AVG", [value] if number:
                return how.average(value)
            case name, [value] if number and name in VARIANCES:
                return how.variance(name, value)
            case "MIN" | "MAX", [value]:
                return how.extreme(call.name, value)
            case "FIRST_VALUE" | "LAST_VALUE", [value] if found := self._type_of(value.sql):
                return how.end_value(call.name == "FIRST_VALUE", value, found.name)
            case "ARRAY_AGG", [value]:
                return Term(how.array(value, with_nulls="IGNORE_NULLS" not in modifiers))
            case "LISTAGG", [value, *separator] if len(separator) < 2:
                array = how.array(Term(value.text) if number else value, with_nulls=False)
                return Term(f"ARRAY_JOIN({array}, {separator[0].sql if separator else _COMMA})")
            case name, [value] if name in _JSON_ARRAYS:
                array = how.array(Term(_as_flink_number(value)), with_nulls="ABSENT" not in name)
                return Term(f"COALESCE(JSON_STRING({array}), '[]')")
        filtered = f" FILTER (WHERE {condition})" if condition else ""
        return self._typed(call.with_operands(*map(_as_flink_number, values)) + filtered + self._over)

    def _flinks_own(self, node: SqlNode, operands: Sequence[Term]) -> Term:
        if node.kind in COMPARISONS:
            return Term(node.with_operands(*_comparable(operands)))
        if node.kind in ("AND", "OR", "NOT", "IS_NULL", "IS_NOT_NULL"):
            return Term(node.with_operands(*(each.sql for each in operands)))
        # Flink's function may take a decimal, or only what it was given before, such as AVG's integer.
        as_decimals = node.with_operands(*map(_as_flink_number, operands))
        if not (found := self._type_of(as_decimals)):
            return self._typed(node.with_operands(*map(self._as_before, node.operands, operands)))
        if found.kind == "float":
            return self._typed(node.with_operands(*(_as_float(e).sql if e.is_text else e.sql for e in operands)))
        term = typed_term(as_decimals, found)
        return replace(term, type="numeric") if node.kind == "EXTRACT" else term

    def _as_before(self, node: SqlNode, term: Term) -> str:
        before = term.type != "other" and term.sql != node.sql and self._type_of(node.sql)
        return f"CAST({_as_flink_number(term)} AS {before.name})" if before else term.sql

    def _typed(self, sql: str) -> Term:
        found = self._type_of(sql)
        return typed_term(sql, found) if found else Term(sql)

    def _type_of(self, sql: str) -> Type | None:
        """Asks Flink for an expression's type. Returns None if it refuses the SQL."""
        source, bounds = self._source, (f"CAST(NULL AS TIMESTAMP(3)) AS {name}" for name in BOUNDS)
        rows = f"(SELECT *, {', '.join(bounds)} FROM {quoted(source.name)}) AS {quoted(source.name)}"
        every_column = ", ".join(map(quoted, [*input_columns(source), *BOUNDS]))
        for group in ("", f"GROUP BY {every_column}"):  # for a column beside an aggregate
            with suppress(FlinkError, ConfigError):
                return self._planner.columns_of(f"SELECT {sql.replace(_OVER, '')} FROM {rows} {group}")[0].type
        return None

    @cached_property
    def _planner(self) -> FlinkPlanner:
        return plain_planner(self._jvm, [self._source])


def _arithmetic_term(node: SqlNode, operands: Sequence[Term]) -> Term | None:
    """Rewrites an operator, cast or rounding in which Flink differs from Postgres. Otherwise returns None."""
    if node.name in ("CAST", "TRY_CAST"):
        return _cast(operands[0], node.template.partition(" AS ")[2].removesuffix(")"), node.name)
    if not operands or (kind := _common_type(operands)) in ("null", "other"):
        return None
    match node.name, operands:
        case name, [left, right] if name in _OPERATORS:
            return _calculate(_OPERATORS[name], left, right)
        case "+", [value]:
            return value
        case "-", [value] if kind in FLOATS:
            return value.map(lambda sql: f"(- {sql})")
        case "-", [value]:
            return _calculate("-", _literal_term("0"), value)
        case "ROUND", [value] if kind in FLOATS:
            return _as_float(_exact("round_even", value))
        case "ROUND" | "TRUNCATE", [value, places] if places.type in INTEGERS:
            rounded = _exact(node.name.lower(), _as_exact(value), places)
            return _as_float(rounded) if value.type in FLOATS else rounded
        case "ROUND" | "TRUNCATE", [value] if kind == "numeric":
            return _exact(node.name.lower(), value)
        case name, [value] if name in _UNARY and kind == "numeric":
            return _exact(_UNARY[name], value)
    return None


def _choice_term(node: SqlNode, operands: Sequence[Term]) -> Term | None:
    """Rewrites a function whose value is one of its operands, such as CASE. Otherwise returns None."""
    if not operands:
        return None
    match node.name:
        case "CASE" | "IF":
            count = len(operands) // 2
            conditions = [each.sql for each in operands[:count]]

            def case(results: Sequence[str]) -> str:
                arms = "".join(f" WHEN {when} THEN {then}" for when, then in zip(conditions, results, strict=False))
                return f"CASE{arms} ELSE {results[-1]} END"

            return _choice(operands[count:], case) if len(operands) % 2 and count else None
        case "COALESCE" | "IFNULL":
            return _choice(operands, lambda values: node.with_operands(*values))
        case "NULLIF" if len(operands) == 2:
            equal = " = ".join(_comparable(operands))
            return operands[0].map(lambda value: f"CASE WHEN {equal} THEN NULL ELSE {value} END")
        case "GREATEST" | "LEAST":
            return _extreme(operands, _skipping_nulls(node.name))
    return None


def typed_term(sql: str, kind: Type) -> Term:
    name = kind.underlying or kind.name
    if kind.kind == "integer":
        return Term(sql, "integer", INTEGER) if name in _NARROW_INTEGERS else Term(sql, "bigint", BIGINT)
    if kind.kind == "float":
        return Term(f"CAST({sql} AS FLOAT)", "real") if name in ("real", "FLOAT") else Term(sql, "double")
    if kind.kind != "decimal":
        return Term(sql)
    precision, scale = digits_of(kind)
    return Term(sql, "numeric", Digits(precision - scale, scale))


def _literal_term(text: str) -> Term:
    number = Decimal(text)
    whole, _, fraction = f"{number.copy_abs():f}".partition(".")
    digits = Digits(len(whole), len(fraction))
    if text.lstrip("-").isdecimal() and abs(number) < 2**63:
        return Term(f"({text})" if number < 0 else text, "integer" if abs(number) < 2**31 else "bigint", digits)
    plain = f"'{number:f}'"
    return Term(f"CAST({plain} AS {digits.type})", "numeric", digits) if digits.fit else Term(plain, "numeric")


def _exact(operator: str, left: Term, right: Term | int = 0) -> Term:
    """One of the operators of Exact.java."""
    other = f"'{right}'" if isinstance(right, int) else right.text
    return Term(f"exact_numeric('{operator}', {left.text}, {other})", "numeric")


def _common_type(terms: Sequence[Term]) -> PgType:
    return max((each.type for each in terms), key=_ORDER.index)


def _common_digits(terms: Sequence[Term]) -> Digits | None:
    """Returns None unless one of Flink's decimals holds them all."""
    known = [each.digits for each in terms if each.digits]
    if len(known) < len(terms):
        return None
    digits = Digits(max(each.whole for each in known), max(each.scale for each in known))
    return digits if digits.fit else None


def _as_float(term: Term, kind: PgType = "double") -> Term:
    if term.type == kind:
        return term
    return Term(f"CAST({term.text if term.type == 'numeric' else term.sql} AS {FLOATS[kind]})", kind)


def _as_exact(term: Term) -> Term:
    return _exact("of_float", term, 6 if term.type == "real" else 15) if term.type in FLOATS else term


def _as_bigint(term: Term) -> str:
    return term.sql if _COLUMN.fullmatch(term.sql) else f"CAST({term.sql} AS BIGINT)"


def _as_decimal(term: Term) -> str:
    assert term.digits
    is_one = term.type == "numeric" and _COLUMN.fullmatch(term.sql)
    return term.sql if is_one else f"CAST({term.sql} AS {term.digits.type})"


def _calculate(operator: str, left: Term, right: Term) -> Term:
    """`operator` is one of + - * / %."""
    kind = _common_type([left, right])
    if kind in FLOATS:
        kind = kind if left.type == right.type else "double"
        a, b = _as_float(left, kind).sql, _as_float(right, kind).sql
        return Term(f"({a} {operator} {f'NULLIF({b}, 0)' if operator == '/' else b})", kind)
    digits = left.digits and right.digits and _digits_after(operator, left.digits, right.digits)
    if kind != "numeric":
        assert digits
        return Term(f"exact_bigint('{operator}', {_as_bigint(left)}, {_as_bigint(right)})", kind, min(digits, BIGINT))
    result = _exact(operator, left, right)
    if operator in "/%" or not digits or digits.whole + digits.scale >= MAX_DIGITS:  # Flink keeps one in reserve
        return result
    shown = result.sql if left.shown or right.shown else ""
    return Term(f"({_as_decimal(left)} {operator} {_as_decimal(right)})", kind, digits, shown)


def _digits_after(operator: str, a: Digits, b: Digits) -> Digits:
    if operator == "*":
        return Digits(a.whole + b.whole, a.scale + b.scale)
    return Digits(max(a.whole, b.whole) + (operator in "+-"), max(a.scale, b.scale))


def _comparable(terms: Sequence[Term]) -> list[str]:
    """Rewrites terms so that Flink's comparisons order them as Postgres's do, with NaN above all."""
    if _common_type(terms) in FLOATS:
        return [_as_float(each).sort_key for each in terms]
    if _common_type(terms) == "other" or _common_digits(terms):
        return [each.sql if not each.is_text else _as_float(each).sql for each in terms]
    return [each.sort_key for each in terms]


def _choice(terms: Sequence[Term], choose: Callable[[Sequence[str]], str]) -> Term:
    """`choose` writes SQL whose value is that of one of the terms, as a CASE does."""
    kind = _common_type(terms)
    if kind in ("null", "other"):
        return Term(choose([each.sql for each in terms]))
    if kind in FLOATS:
        return Term(choose([_as_float(each, kind).sql for each in terms]), kind)
    digits, text = _common_digits(terms), choose([each.text for each in terms])
    if not digits:
        return Term(text, kind)
    sql = choose([f"CAST({each.sql} AS {'BIGINT' if kind in INTEGERS else digits.type})" for each in terms])
    one_scale = all(
        each is NULL or (not each.shown and each.digits and each.digits.scale == digits.scale) for each in terms
    )
    return Term(sql, kind, digits, "" if one_scale else text)


def _extreme(terms: Sequence[Term], pick: Callable[[Sequence[str]], str]) -> Term:
    """`pick` writes SQL for the greatest or the least of its arguments, as MAX and GREATEST do."""
    kind = _common_type(terms)
    if kind not in FLOATS and kind != "numeric":
        return _choice(terms, pick)
    terms = [_as_float(each, kind) for each in terms] if kind in FLOATS else terms
    keyed = pick([f"({each.sort_key} || ' ' || {each.text})" for each in terms])
    text = Term(f"SPLIT_INDEX({keyed}, ' ', 1)", "numeric")
    if kind in FLOATS:
        return _as_float(text, kind)
    native = _choice(terms, pick)
    return text if native.is_text else replace(native, shown=native.shown and text.sql)


def _cast(term: Term, target: str, function: str) -> Term | None:
    """`function` is CAST or TRY_CAST. None where Flink's own cast is right."""
    if not (found := _TARGET.fullmatch(target)) or term is NULL:
        return None
    name, precision, scale = found[1], int(found[2] or 0), int(found[3] or 0)
    if term.type == "other":
        if name == "DECIMAL" and not precision and function == "CAST":  # to Flink that is DECIMAL(10, 0)
            return _exact("+", Term(f"TRIM({term.text})", "numeric"))
        return None
    if name in ("FLOAT", "DOUBLE"):  # which are the same to Postgres
        return _as_float(term)
    if name in ("TINYINT", "SMALLINT", "INTEGER", "BIGINT"):
        # From text, Flink fails on a number that does not fit, where it would otherwise wrap around.
        whole = term if term.type in INTEGERS else _exact("round_even" if term.type in FLOATS else "round", term)
        sql = term.sql if term.type in INTEGERS and name == "BIGINT" else whole.text
        return typed_term(f"{function}({sql} AS {name})", Type("integer", "bigint" if name == "BIGINT" else "integer"))
    if name == "DECIMAL":
        if not precision:
            return replace(_as_exact(term), type="numeric")
        return _as_numeric(_as_exact(term), Digits(precision - scale, scale), function)
    if term.type == "numeric" and name in ("STRING", "VARCHAR"):
        return Term(f"{function}({term.text} AS {target})")
    return None


def _as_numeric(term: Term, digits: Digits, function: str) -> Term:
    # It may gain a digit in rounding. Flink's cast gives NULL for a number that does not fit.
    if term.digits and term.digits.whole + (term.digits.scale > digits.scale) <= digits.whole:
        return Term(f"CAST({term.sql} AS {digits.type})", "numeric", digits)
    rounded = _exact("round", term, digits.scale)
    checked = _exact("within", rounded, digits.whole) if function == "CAST" else rounded
    return Term(f"{function}({checked.sql} AS {digits.type})", "numeric", digits) if digits.fit else checked


def _as_flink_number(term: Term) -> str:
    """Converts a term for a function that only Flink has."""
    return f"CAST({_exact('within', term, 20).sql} AS {FREE_DECIMAL})" if term.is_text else term.sql


def _skipping_nulls(function: str) -> Callable[[Sequence[str]], str]:
    """Makes GREATEST or LEAST skip NULLs. Flink's own gives NULL if any argument is NULL."""
    return lambda values: f"{function}({', '.join(f'COALESCE({each}, ' + ', '.join(values) + ')' for each in values)})"
