"""Rewrites a window's `compute`, which is Flink SQL, so that it gives what it would give in Postgres."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from cdc import ConfigError, Type
from cdc_flink.build import StreamInput
from cdc_flink.jvm import FlinkError, Jvm
from cdc_flink.planner import FlinkPlanner, SqlNode, parse_expression, plain_planner
from cdc_flink.sql.terms import (
    BIGINT,
    FLOATS,
    INTEGER,
    INTEGERS,
    NULL,
    Digits,
    SqlTerm,
    as_bigint,
    as_decimal,
    as_exact,
    as_flink_number,
    as_float,
    calculate,
    cast_term,
    common_type,
    comparable,
    exact,
    extreme_of,
    literal_term,
    one_of,
    typed_term,
)
from cdc_flink.tables import BOUNDS, NUMERIC_TEXT, TEXT, input_columns, quoted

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

    def count(self, value: SqlTerm) -> SqlTerm:
        counted = value.sort_key if self.distinct and value.is_text else value.sql
        return SqlTerm(self.call("COUNT", counted), "bigint", BIGINT)

    def sum(self, value: SqlTerm) -> SqlTerm:
        text = self._exact_sum("exact_sum", value)
        digits = value.digits and Digits(value.digits.whole + _SUM_DIGITS, value.digits.scale)
        if not (digits and digits.fit):
            return text
        if self.distinct:  # Flink's own fails in a hopping window
            total = SqlTerm(f"CAST({text.sql} AS {digits.type})", "numeric", digits, text.sql)
        else:
            total = SqlTerm(self.call("SUM", as_decimal(value)), "numeric", digits, value.shown and text.sql)
        if value.type != "integer":
            return total
        if value.digits and value.digits <= INTEGER and not self.distinct:
            return SqlTerm(self.call("SUM", as_bigint(value)), "bigint", BIGINT)
        return SqlTerm(f"CAST({total.text} AS BIGINT)", "bigint", BIGINT)  # from text it cannot wrap around

    def average(self, value: SqlTerm) -> SqlTerm:
        return exact("/", self.sum(value), self.count(value))

    def variance(self, function: str, value: SqlTerm) -> SqlTerm:
        count, total, squares = self.count(value), self.sum(value), self._exact_sum("exact_squares", value)
        return SqlTerm(f"exact_variance('{function}', {count.sql}, {total.text}, {squares.sql})", "numeric")

    def of_floats(self, function: str, value: SqlTerm) -> SqlTerm:
        result = SqlTerm(self.call(FOR_FLOATS[function], as_float(value).sql), "double")
        return as_float(result, value.type) if function == "SUM" else result

    def extreme(self, function: str, value: SqlTerm) -> SqlTerm:
        return extreme_of([value], lambda values: self.call(function, *values))

    def end_value(self, first: bool, value: SqlTerm, flink_type: str) -> SqlTerm:
        """The first or the last value that is not NULL."""
        unordered = replace(self, distinct=False)
        if flink_type.startswith(("ARRAY", "MAP", "MULTISET", "ROW", "BYTES", "BINARY", "VARBINARY", "INTERVAL")):
            values = unordered.array(value, with_nulls=False)  # these cannot be cast from text
            return SqlTerm(f"({values})[{'1' if first else f'CARDINALITY({values})'}]")
        keyed = unordered.call("MIN" if first else "MAX", f"{_EVENT_KEY} || {value.text}")
        text = f"SUBSTRING({keyed} FROM {_KEY_LENGTH + 1})"
        return replace(value, sql=f"CAST({text} AS {flink_type})", shown=value.shown and text)

    def array(self, value: SqlTerm, with_nulls: bool) -> str:
        """Writes an array in event order. Distinct values are in their own order, as in Postgres."""
        key = _EVENT_KEY if with_nulls else f"CASE WHEN {value.sql} IS NOT NULL THEN {_EVENT_KEY} END"
        element = f"CAST({value.sql} AS {NUMERIC_TEXT})" if value.is_text else value.sql
        if self.distinct and value.is_text:
            key = f"COALESCE({value.sort_key}, 'null')" if with_nulls else value.sort_key
            return self.call("values_by_key", key, f"CAST({exact('trim', value).sql} AS {NUMERIC_TEXT})")
        values = replace(self, distinct=False).call("values_by_key", key, element)
        return f"ARRAY_SORT(ARRAY_DISTINCT({values}), TRUE, FALSE)" if self.distinct else values

    def _exact_sum(self, function: str, value: SqlTerm) -> SqlTerm:
        one_spelling = self.distinct and (value.is_text or value.shown)
        return SqlTerm(self.call(function, (exact("trim", value) if one_spelling else value).text), "numeric")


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

    def _term(self, node: SqlNode) -> SqlTerm:
        match node.kind:
            case "NUMBER":
                return literal_term(node.template)
            case "STRING" | "LITERAL":
                return NULL if node.sql == "NULL" else SqlTerm(node.sql)
            case "IDENTIFIER":
                return self._column(node)
        if node.name in AGGREGATES or node.kind in _MODIFIERS:
            return self._aggregate(node)
        operands = [self._term(each) for each in node.operands]
        return _choice_term(node, operands) or _arithmetic_term(node, operands) or self._flinks_own(node, operands)

    def _column(self, node: SqlNode) -> SqlTerm:
        name = node.name.removeprefix(f"{self._source.name}.")
        if name not in self._columns:
            return self._typed(node.sql) if "." in name else SqlTerm(node.sql)  # a record's field, or no column
        term = typed_term(quoted(name), self._columns[name])
        return replace(term, shown=quoted(TEXT + name)) if name in self._source.as_text else term

    def _aggregate(self, node: SqlNode) -> SqlTerm:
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
                return SqlTerm(how.array(value, with_nulls="IGNORE_NULLS" not in modifiers))
            case "LISTAGG", [value, *separator] if len(separator) < 2:
                array = how.array(SqlTerm(value.text) if number else value, with_nulls=False)
                return SqlTerm(f"ARRAY_JOIN({array}, {separator[0].sql if separator else _COMMA})")
            case name, [value] if name in _JSON_ARRAYS:
                array = how.array(SqlTerm(as_flink_number(value)), with_nulls="ABSENT" not in name)
                return SqlTerm(f"COALESCE(JSON_STRING({array}), '[]')")
        filtered = f" FILTER (WHERE {condition})" if condition else ""
        return self._typed(call.with_operands(*map(as_flink_number, values)) + filtered + self._over)

    def _flinks_own(self, node: SqlNode, operands: Sequence[SqlTerm]) -> SqlTerm:
        if node.kind in COMPARISONS:
            return SqlTerm(node.with_operands(*comparable(operands)))
        if node.kind in ("AND", "OR", "NOT", "IS_NULL", "IS_NOT_NULL"):
            return SqlTerm(node.with_operands(*(each.sql for each in operands)))
        # Flink's function may take a decimal, or only what it was given before, such as AVG's integer.
        as_decimals = node.with_operands(*map(as_flink_number, operands))
        if not (found := self._type_of(as_decimals)):
            return self._typed(node.with_operands(*map(self._as_before, node.operands, operands)))
        if found.kind == "float":
            return self._typed(node.with_operands(*(as_float(e).sql if e.is_text else e.sql for e in operands)))
        term = typed_term(as_decimals, found)
        return replace(term, type="numeric") if node.kind == "EXTRACT" else term

    def _as_before(self, node: SqlNode, term: SqlTerm) -> str:
        before = term.type != "other" and term.sql != node.sql and self._type_of(node.sql)
        return f"CAST({as_flink_number(term)} AS {before.name})" if before else term.sql

    def _typed(self, sql: str) -> SqlTerm:
        found = self._type_of(sql)
        return typed_term(sql, found) if found else SqlTerm(sql)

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


def _arithmetic_term(node: SqlNode, operands: Sequence[SqlTerm]) -> SqlTerm | None:
    """Rewrites an operator, cast or rounding in which Flink differs from Postgres. Otherwise returns None."""
    if node.name in ("CAST", "TRY_CAST"):
        return cast_term(operands[0], node.template.partition(" AS ")[2].removesuffix(")"), node.name)
    if not operands or (kind := common_type(operands)) in ("null", "other"):
        return None
    match node.name, operands:
        case name, [left, right] if name in _OPERATORS:
            return calculate(_OPERATORS[name], left, right)
        case "+", [value]:
            return value
        case "-", [value] if kind in FLOATS:
            return value.map(lambda sql: f"(- {sql})")
        case "-", [value]:
            return calculate("-", literal_term("0"), value)
        case "ROUND", [value] if kind in FLOATS:
            return as_float(exact("round_even", value))
        case "ROUND" | "TRUNCATE", [value, places] if places.type in INTEGERS:
            rounded = exact(node.name.lower(), as_exact(value), places)
            return as_float(rounded) if value.type in FLOATS else rounded
        case "ROUND" | "TRUNCATE", [value] if kind == "numeric":
            return exact(node.name.lower(), value)
        case name, [value] if name in _UNARY and kind == "numeric":
            return exact(_UNARY[name], value)
    return None


def _choice_term(node: SqlNode, operands: Sequence[SqlTerm]) -> SqlTerm | None:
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

            return one_of(operands[count:], case) if len(operands) % 2 and count else None
        case "COALESCE" | "IFNULL":
            return one_of(operands, lambda values: node.with_operands(*values))
        case "NULLIF" if len(operands) == 2:
            equal = " = ".join(comparable(operands))
            return operands[0].map(lambda value: f"CASE WHEN {equal} THEN NULL ELSE {value} END")
        case "GREATEST" | "LEAST":
            return extreme_of(operands, _skipping_nulls(node.name))
    return None


def _skipping_nulls(function: str) -> Callable[[Sequence[str]], str]:
    """Makes GREATEST or LEAST skip NULLs. Flink's own gives NULL if any argument is NULL."""
    return lambda values: f"{function}({', '.join(f'COALESCE({each}, ' + ', '.join(values) + ')' for each in values)})"
