"""Decides which rows a view's `where` lets in."""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Raw

from cdc.errors import Finding
from cdc.rows import NULL, text_of
from cdc.schema import Column, Schema, Type, ValueComparison
from cdc.settings import did_you_mean
from cdc.view_settings import Condition
from cdc.worker.comparators import BOOLEAN, NUMBER, TEXT, TIMESTAMP, Comparator, comparator_of

_Predicate = Callable[[Raw], bool]

_ORDERINGS = {"gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}
_NULL = Raw(NULL)
_ANY_JSON = Type("json", "JSON")
_IN_POSTGRES = "Filter in a document's `where`, which Postgres evaluates"


class WhereFilter:
    """Tests the rows of one schema against a view's conditions. A column that they lack is NULL."""

    def __init__(self, conditions: Sequence[Condition], schema: Schema) -> None:
        self._predicates = [(each.column, _predicate(each, _column_in(schema, each.column))) for each in conditions]

    def passes(self, fields: Mapping[str, Raw]) -> bool:
        """Raises ValueError for a value that is not of its column's type."""
        for column, predicate in self._predicates:
            try:
                if not predicate(fields.get(column, _NULL)):
                    return False
            except ValueError:
                raise ValueError(f"`where` cannot read {column} as a value of its type") from None
        return True


def check_condition(condition: Condition, schema: Schema) -> Finding | None:
    column = _column_in(schema, condition.column)
    comparison, at = column.comparison or ValueComparison(), ("where", condition.column)
    subject = f"{column.name} is masked" if comparison.masked else f"{column.name} is of type {column.type.name}"
    values = [value for value in condition.values if value is not None]
    ordering = condition.operator in _ORDERINGS
    comparator = comparator_of(column)
    is_hstore = (column.type.underlying or column.type.name).rpartition(".")[2] == "hstore"  # always an object
    if column.type.kind == "json" and not is_hstore:
        if ordering and not _parsed(values, NUMBER) and not _parsed(values, TIMESTAMP):
            problem = f"{condition.column} may hold any JSON, which is ordered only against a number or a date."
            return Finding(problem, "List the values that you want, or use `transform`.", at)
    elif comparator is None:
        if values:
            return Finding(f"{subject}, which can only be compared with null.", "Filter with `transform`.", at)
    elif (labels := comparison.labels) is not None:
        if unknown := [value for value in values if value not in labels]:
            return Finding(f"{subject}, which has no label '{unknown[0]}'.", did_you_mean(unknown[0], labels), at)
    elif values and comparison.inexact:
        problem = f"{column.name} has the collation {comparison.collation}, under which different texts can be equal."
        return Finding(problem, f"{_IN_POSTGRES}.", at)
    elif values and comparator.incomparable:
        return Finding(f"{subject}, and {comparator.incomparable}.", f"{_IN_POSTGRES}.", at)
    elif ordering and comparison.collation:
        problem = (
            f"{column.name} has the collation {comparison.collation}, so `{condition.operator}` cannot be answered: "
            "only the database knows its order."
        )
        return Finding(problem, f'{_IN_POSTGRES}, or give the column COLLATE "C".', at)
    elif ordering and comparator.unordered:
        problem = f"{subject}, so `{condition.operator}` cannot be answered: {comparator.unordered}."
        remedy = f"List the values that you want, as in {{{condition.column}: [{values[0]}, ...]}}, or use `transform`."
        return Finding(problem, remedy, at)
    else:
        for value in values:
            if not _parsed([value], comparator):
                remedy = f"Write {comparator.expected}."
                return Finding(f"{subject}, and cannot be compared with '{value}'.", remedy, at)
            if column.type.kind == "integer" and not ordering and not _is_whole(value):
                return Finding(f"{subject}, so it never equals '{value}'.", "Write a whole number.", at)
    return None


def _is_whole(text: str) -> bool:
    is_nan, number = NUMBER.literal(text)
    return not is_nan and number.is_finite() and number == number.to_integral_value()


def _column_in(schema: Schema, name: str) -> Column:
    declared = () if schema.open else (*schema.unstored, *schema.columns)
    return next((each for each in declared if each.name == name), Column(name, _ANY_JSON))


def _parsed(values: Sequence[str], comparator: Comparator) -> list[Any]:
    """Parses the values, and leaves out any that is not valid for the type."""
    literals = []
    for value in values:
        with suppress(ValueError):
            literals.append(comparator.literal(value))
    return literals


def _predicate(condition: Condition, column: Column) -> _Predicate:
    values = [value for value in condition.values if value is not None]
    comparator = comparator_of(column)
    if comparator and not (comparator.unordered and condition.operator in _ORDERINGS) and _parsed(values, comparator):
        matches = _comparing(condition, values, comparator)
    else:  # also a type that the column had before the condition was written
        matches = _by_json_type(condition, values)
    null_matches, wanted = None in condition.values, condition.operator != "not_in"
    return lambda value: (null_matches if value == _NULL else matches(value)) == wanted


def _comparing(condition: Condition, values: Sequence[str], comparator: Comparator) -> _Predicate:
    literals, read = _parsed(values, comparator), comparator.stored
    if not literals:
        return lambda value: False
    if compare := _ORDERINGS.get(condition.operator):
        return lambda value: compare(read(text_of(value, "text") or ""), literals[0])
    listed = frozenset(literals)
    return lambda value: read(text_of(value, "text") or "") in listed


def _by_json_type(condition: Condition, values: Sequence[str]) -> _Predicate:
    """A value of a type that the condition's values cannot have does not match."""
    for_strings = TEXT
    if condition.operator in _ORDERINGS:  # exact numbers and dates travel as strings
        for_strings = NUMBER if _parsed(values, NUMBER) else TIMESTAMP
    number, string = _comparing(condition, values, NUMBER), _comparing(condition, values, for_strings)
    spelled = [value for value in values if value.lower() in ("true", "false")]  # JSON's true is not its 1
    boolean = _comparing(condition, spelled, BOOLEAN)
    by_first_byte = {ord('"'): string, **dict.fromkeys(b"tf", boolean), **dict.fromkeys(b"-0123456789", number)}

    def matches(value: Raw) -> bool:
        predicate = by_first_byte.get(memoryview(value)[0])
        try:
            return predicate is not None and predicate(value)
        except ValueError:
            return False

    return matches
