"""Rewrites a window's `compute`, which is Flink SQL, so that it gives what it would give in Postgres."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from cdc.config.streams import StreamSettings
from cdc.errors import ConfigError
from cdc.schema import Type
from cdc.streams import terms
from cdc.streams.aggregates import FOR_FLOATS, VARIANCES, Aggregation
from cdc.streams.blueprint import Input
from cdc.streams.flink.jvm import FlinkError, Jvm, running_jvm
from cdc.streams.flink.planner import Planner
from cdc.streams.flink.syntax import Node, parse_expression
from cdc.streams.flink.types import FREE_DECIMAL, NUMERIC_TEXT, quoted
from cdc.streams.plain_tables import plain_planner
from cdc.streams.tables import BOUNDS, TEXT, input_columns, listed
from cdc.streams.terms import FLOATS, INTEGERS, NULL, Term

_OVER = " OVER `$window`"
_OPERATORS = {"+": "+", "-": "-", "*": "*", "/": "/", "%": "%", "MOD": "%"}
COMPARISONS = {
    *("EQUALS", "NOT_EQUALS", "LESS_THAN", "LESS_THAN_OR_EQUAL", "GREATER_THAN", "GREATER_THAN_OR_EQUAL"),
    *("BETWEEN", "IN", "NOT_IN", "IS_DISTINCT_FROM", "IS_NOT_DISTINCT_FROM"),
}
_UNARY = {"ABS": "abs", "SIGN": "sign", "FLOOR": "floor", "CEIL": "ceil", "CEILING": "ceil"}
_JSON_ARRAYS = {"JSON_ARRAYAGG_ABSENT_ON_NULL", "JSON_ARRAYAGG_NULL_ON_NULL"}
AGGREGATES = {
    *("COUNT", "SUM", "AVG", "MIN", "MAX", "FIRST_VALUE", "LAST_VALUE", "LISTAGG", "ARRAY_AGG", *VARIANCES),
    *("COLLECT", "PERCENTILE", "APPROX_COUNT_DISTINCT", "SINGLE_VALUE", "LAG", "LEAD", "ROW_NUMBER", "RANK"),
    *("DENSE_RANK", "JSON_OBJECTAGG_ABSENT_ON_NULL", "JSON_OBJECTAGG_NULL_ON_NULL", *_JSON_ARRAYS),
}
_MODIFIERS = ("FILTER", "IGNORE_NULLS", "RESPECT_NULLS")


def aggregates_of(settings: StreamSettings, source: Input) -> dict[str, str]:
    """By name. What Flink would refuse is left for it to refuse."""
    over = _OVER if settings.window and settings.window.sliding else ""
    with running_jvm() as jvm:
        rewriter = _Rewriter(jvm, source, over)
        return {name: rewriter.result(expression) for name, expression in settings.compute.items()}


class _Rewriter:
    def __init__(self, jvm: Jvm, source: Input, over: str) -> None:
        self._jvm = jvm
        self._source = source
        self._over = over
        self._columns: Mapping[str, Type] = {each.name: each.type for each in source.schema.columns}

    def result(self, expression: str) -> str:
        try:
            node = parse_expression(self._jvm, expression)
        except FlinkError:
            return expression + self._over
        if not any(each.calls in AGGREGATES for each in node.walk()):
            return expression + self._over
        term = self._term(node)
        return f"CAST({term.sql} AS {NUMERIC_TEXT})" if term.is_text else term.sql

    def _term(self, node: Node) -> Term:
        match node.kind:
            case "NUMBER":
                return terms.of_literal(node.template)
            case "STRING" | "LITERAL":
                return NULL if node.sql == "NULL" else Term(node.sql)
            case "IDENTIFIER":
                return self._column(node)
        if node.name in AGGREGATES or node.kind in _MODIFIERS:
            return self._aggregate(node)
        operands = [self._term(each) for each in node.operands]
        return _choice(node, operands) or _arithmetic(node, operands) or self._flinks_own(node, operands)

    def _column(self, node: Node) -> Term:
        name = node.name.removeprefix(f"{self._source.name}.")
        if name not in self._columns:
            return self._typed(node.sql) if "." in name else Term(node.sql)  # a record's field, or no column
        term = terms.of_type(quoted(name), self._columns[name])
        return replace(term, shown=quoted(TEXT + name)) if name in self._source.as_text else term

    def _aggregate(self, node: Node) -> Term:
        modifiers, call = {}, node
        while call.kind in _MODIFIERS:
            modifiers[call.kind], call = call, call.operands[0]
        condition = self._term(modifiers["FILTER"].operands[1]).sql if "FILTER" in modifiers else ""
        how, values = Aggregation(call.distinct, condition, self._over), [self._term(each) for each in call.operands]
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
                text = Term(value.text) if number else value
                return Term(f"ARRAY_JOIN({how.array(text, with_nulls=False)}, {[*separator, _COMMA][0].sql})")
            case name, [value] if name in _JSON_ARRAYS:
                array = how.array(Term(_native(value)), with_nulls="ABSENT" not in name)
                return Term(f"COALESCE(JSON_STRING({array}), '[]')")
        filtered = f" FILTER (WHERE {condition})" if condition else ""
        return self._typed(call.with_operands(*map(_native, values)) + filtered + self._over)

    def _flinks_own(self, node: Node, operands: Sequence[Term]) -> Term:
        if node.kind in COMPARISONS:
            return Term(node.with_operands(*terms.comparable(operands)))
        if node.kind in ("AND", "OR", "NOT", "IS_NULL", "IS_NOT_NULL"):
            return Term(node.with_operands(*(each.sql for each in operands)))
        # Flink's function may take a decimal, or only what it was given before, such as AVG's integer.
        as_decimals = node.with_operands(*map(_native, operands))
        if not (found := self._type_of(as_decimals)):
            return self._typed(node.with_operands(*map(self._as_before, node.operands, operands)))
        if found.kind == "float":
            return self._typed(node.with_operands(*(terms.as_float(e).sql if e.is_text else e.sql for e in operands)))
        term = terms.of_type(as_decimals, found)
        return replace(term, type="numeric") if node.kind == "EXTRACT" else term

    def _as_before(self, node: Node, term: Term) -> str:
        before = term.type != "other" and term.sql != node.sql and self._type_of(node.sql)
        return f"CAST({_native(term)} AS {before.name})" if before else term.sql

    def _typed(self, sql: str) -> Term:
        found = self._type_of(sql)
        return terms.of_type(sql, found) if found else Term(sql)

    def _type_of(self, sql: str) -> Type | None:
        """As Flink has it. None if it refuses the SQL."""
        source, bounds = self._source, (f"CAST(NULL AS TIMESTAMP(3)) AS {name}" for name in BOUNDS)
        rows = f"(SELECT *, {', '.join(bounds)} FROM {quoted(source.name)}) AS {quoted(source.name)}"
        for group in ("", f"GROUP BY {listed([*input_columns(source), *BOUNDS])}"):  # for a column beside an aggregate
            with suppress(FlinkError, ConfigError):
                return self._planner.columns_of(f"SELECT {sql.replace(_OVER, '')} FROM {rows} {group}")[0].type
        return None

    @cached_property
    def _planner(self) -> Planner:
        return plain_planner(self._jvm, [self._source])


_COMMA = Term("','")


def _native(term: Term) -> str:
    """For a function that only Flink has."""
    return f"CAST({terms.exact('within', term, 20).sql} AS {FREE_DECIMAL})" if term.is_text else term.sql


def _choice(node: Node, operands: Sequence[Term]) -> Term | None:
    """The functions whose value is one of their operands."""
    if not operands:
        return None
    match node.name:
        case "CASE" | "IF":
            count = len(operands) // 2
            conditions = [each.sql for each in operands[:count]]

            def case(results: Sequence[str]) -> str:
                arms = "".join(f" WHEN {when} THEN {then}" for when, then in zip(conditions, results, strict=False))
                return f"CASE{arms} ELSE {results[-1]} END"

            return terms.choice(operands[count:], case) if len(operands) % 2 and count else None
        case "COALESCE" | "IFNULL":
            return terms.choice(operands, lambda values: node.with_operands(*values))
        case "NULLIF" if len(operands) == 2:
            equal = " = ".join(terms.comparable(operands))
            return operands[0].map(lambda value: f"CASE WHEN {equal} THEN NULL ELSE {value} END")
        case "GREATEST" | "LEAST":
            return terms.extreme(operands, _skipping_nulls(node.name))
    return None


def _skipping_nulls(function: str) -> Callable[[Sequence[str]], str]:
    """Flink's gives NULL if any of its arguments is."""
    return lambda values: f"{function}({', '.join(f'COALESCE({each}, ' + ', '.join(values) + ')' for each in values)})"


def _arithmetic(node: Node, operands: Sequence[Term]) -> Term | None:
    if node.name in ("CAST", "TRY_CAST"):
        return terms.cast(operands[0], node.template.partition(" AS ")[2].removesuffix(")"), node.name)
    if not operands or (kind := terms.common_type(operands)) in ("null", "other"):
        return None
    match node.name, operands:
        case name, [left, right] if name in _OPERATORS:
            return terms.calculate(_OPERATORS[name], left, right)
        case "+", [value]:
            return value
        case "-", [value]:
            return (
                value.map(lambda sql: f"(- {sql})")
                if kind in FLOATS
                else terms.calculate("-", terms.of_literal("0"), value)
            )
        case "ROUND", [value] if kind in FLOATS:
            return terms.as_float(terms.exact("round_even", value))
        case "ROUND" | "TRUNCATE", [value, places] if places.type in INTEGERS:
            rounded = terms.exact(node.name.lower(), terms.as_exact(value), places)
            return terms.as_float(rounded) if value.type in FLOATS else rounded
        case "ROUND" | "TRUNCATE", [value] if kind == "numeric":
            return terms.exact(node.name.lower(), value)
        case name, [value] if name in _UNARY and kind == "numeric":
            return terms.exact(_UNARY[name], value)
    return None
