"""Works out what tells a query's rows apart, from its relational algebra. If unsure, it accepts the key."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from cdc_flink.build import StreamInput
from cdc_flink.tables import BOUNDS

_ONE_OF_THE_ROWS = ("MIN", "MAX", "FIRST_VALUE", "LAST_VALUE")
_WINDOWS = ("TUMBLE", "HOP", "CUMULATE", "SESSION")
_QUOTED = re.compile(r"(?s)'[^']*'|\{\n.*\}")  # strings and subqueries
_FIRST_ONLY = re.compile(r"<=\(\$\d+, 1\)|<\(\$\d+, 2\)|>=\(1, \$\d+\)|>\(2, \$\d+\)")


@dataclass(frozen=True, eq=False)
class _ColumnValue:
    """What a column holds, through any renaming."""

    name: str = ""
    aggregated: bool = False


_Rule = tuple[frozenset[_ColumnValue], frozenset[_ColumnValue]]  # rows that agree on the first agree on the second


@dataclass
class _KeyedRows:
    """The rows of one step of a query, and which of their columns determine which."""

    columns: list[_ColumnValue]
    identity: list[_ColumnValue] | None = None  # what tells them apart, if that is known
    facts: list[_Rule] = field(default_factory=list)
    guesses: list[_Rule] = field(default_factory=list)  # that an expression, such as a CONCAT, loses nothing
    expressions: dict[tuple[object, ...], _ColumnValue] = field(default_factory=dict)

    def note(self, given: Iterable[_ColumnValue], known: Iterable[_ColumnValue]) -> None:
        self.facts.append((frozenset(given), frozenset(known)))

    def known_from(self, given: Iterable[_ColumnValue]) -> set[_ColumnValue]:
        known, size = set(given), -1
        while size < len(known):
            size = len(known)
            known.update(*(then for first, then in (*self.facts, *self.guesses) if first <= known))
        return known


def missing_key_columns(
    algebra: Any, key: Sequence[str], inputs: Sequence[StreamInput], unique: Mapping[str, Sequence[Sequence[str]]]
) -> list[str]:
    """The columns without which two different rows can have one key. `unique` has the inputs' other keys, by topic."""
    rows = _KeyAnalysis(inputs, unique).rows(algebra)
    columns = dict(zip(algebra.getRowType().getFieldNames(), rows.columns, strict=True))
    if rows.identity is None or not columns.keys() >= set(key):
        return []
    given = [columns[name] for name in key]
    if rows.known_from(given) >= set(rows.columns):
        return []
    needed = list(dict.fromkeys(rows.identity))
    for value in needed[::-1]:
        if value in rows.known_from([*given, *(each for each in needed if each is not value)]):
            needed.remove(value)
    names = {value: name for name, column in reversed(columns.items()) for value in rows.known_from([column])}
    names |= {column: name for name, column in reversed(columns.items())}
    return [names.get(each, each.name) for each in needed]


class _KeyAnalysis:
    """Follows functional dependencies through Calcite's tree, from the inputs up."""

    def __init__(self, inputs: Sequence[StreamInput], unique: Mapping[str, Sequence[Sequence[str]]]) -> None:
        self._inputs = {each.name: each for each in inputs}
        self._unique = unique
        self._outer: dict[str, list[_ColumnValue]] = {}  # the columns of each lateral join's left side

    def rows(self, node: Any) -> _KeyedRows:
        kind, names = node.getRelTypeName().removeprefix("Logical"), list(node.getRowType().getFieldNames())
        match kind:
            case "TableScan":
                return self._scan(self._inputs[node.getTable().getQualifiedName()[-1]], names)
            case "Project":
                rows = self.rows(node.getInput())
                columns = [self._value(rows, each, name) for each, name in zip(node.getProjects(), names, strict=True)]
                return replace(rows, columns=columns)
            case "Filter":
                return self._restricted(self.rows(node.getInput()), node.getCondition())
            case "Aggregate":
                return _grouped(self.rows(node.getInput()), node, names)
            case "Join" | "Correlate":
                return self._joined(node, kind)
            case "TableFunctionScan" if (function := node.getCall().getOperator().getName()) in _WINDOWS:
                return _in_windows(self.rows(node.getInput(0)), function)
            case "Sort" if str(node.toString()).count("fetch=1)"):
                return replace(self.rows(node.getInput()), identity=[])
            case "Sort" | "Snapshot" | "WatermarkAssigner":
                return self.rows(node.getInput())
            case "Match":
                return _several(names, node.getPartitionKeys().cardinality(), "a measure that tells the matches apart")
            case "Uncollect":
                return _several(names, 0, "the array's element")
        return _KeyedRows([_ColumnValue(name) for name in names])

    def _scan(self, source: StreamInput, names: list[str]) -> _KeyedRows:
        keys = [source.schema.key, *self._unique.get(source.schema.topic, ())]
        mentioned = (*names, *BOUNDS, *(name for key in keys for name in key))
        values = {name: _ColumnValue(f"{source.name}.{name}") for name in mentioned}
        rows = _KeyedRows([values[name] for name in names], [values[name] for name in source.schema.key])
        for key in keys:
            rows.note([values[name] for name in key], values.values())
        for name in BOUNDS if source.from_stream else ():
            rows.note([values[name]], [values[each] for each in BOUNDS])
        return rows

    def _joined(self, node: Any, kind: str) -> _KeyedRows:
        left = self.rows(node.getLeft())
        if kind == "Correlate":
            self._outer[node.getCorrelVariable()] = left.columns
        right = self.rows(node.getRight())
        identity = None if left.identity is None or right.identity is None else left.identity + right.identity
        rows = _KeyedRows(
            left.columns + right.columns, identity, left.facts + right.facts, left.guesses + right.guesses
        )
        return self._restricted(rows, node.getCondition(), node.getJoinType().isOuterJoin()) if kind == "Join" else rows

    def _restricted(self, rows: _KeyedRows, condition: Any, outer: bool = False) -> _KeyedRows:
        compared: set[_ColumnValue] = set()
        for test in _conjuncts(condition):
            kind, text = test.getKind().name(), test.toString()
            values = [self._value(rows, _uncast(each)) for each in _operands(test)]
            if kind in ("EQUALS", "IS_NOT_DISTINCT_FROM"):
                rows.note(values[:1], values)
                rows.note(values[1:], values)
            elif kind == "IS_NULL" or (
                _FIRST_ONLY.fullmatch(text) and any(each in (rows.identity or ()) for each in values)
            ):
                rows.note([], values)
            elif kind == "INPUT_REF":
                rows.note([], [self._value(rows, test)])
            elif len(columns := {rows.columns[int(n)] for n in re.findall(r"\$(\d+)", _QUOTED.sub("", text))}) > 1:
                compared |= columns
            # Each of these is a way to pick one row of a group.
            if "{\n" in text or (kind == "EQUALS" and any(each.aggregated for each in values)):
                rows.identity = None
        if len(compared) > (0 if outer else 2):  # so is a look-up in ranges, but not an interval join
            rows.identity = None
        return rows

    def _value(self, rows: _KeyedRows, expression: Any, name: str = "") -> _ColumnValue:
        kind = expression.getKind().name()
        if kind == "INPUT_REF":
            return rows.columns[int(expression.getIndex())]
        if kind == "FIELD_ACCESS" and (outer := self._outer.get(expression.getReferenceExpr().toString())):
            return outer[int(expression.getField().getIndex())]
        if expression.getClass().getSimpleName() == "RexOver":
            return self._over(rows, expression, name)
        operands = [self._value(rows, each) for each in _operands(expression)]
        form = (re.sub(r"\$\d+", "", text := expression.toString()), *operands)
        if form not in rows.expressions:
            made_of = " and ".join(each.name for each in operands if each.name)
            value = rows.expressions[form] = _ColumnValue(made_of and f"the expression of {made_of}")
            rows.note(operands, [value])
            loses_nothing = kind == "CAST" and "VARCHAR" in expression.getType().toString()
            (rows.facts if loses_nothing else rows.guesses).append((frozenset([value]), frozenset(operands)))
            if text.startswith(("UUID(", "RAND(")):
                rows.identity = None
        return rows.expressions[form]

    def _over(self, rows: _KeyedRows, call: Any, name: str) -> _ColumnValue:
        value, window = _ColumnValue(name), call.getWindow()
        field_of = {each: window.getClass().getField(each).get(window) for each in ("partitionKeys", "orderKeys")}
        partition = [self._value(rows, each) for each in field_of["partitionKeys"]]
        if rows.identity is not None:
            rows.note(rows.identity, [value])
        if call.getOperator().getName() == "ROW_NUMBER":
            rows.note([*partition, value], [*rows.columns, *(rows.identity or ())])
            rows.identity = [*partition, value]
        elif not window.isRows():
            rows.note([*partition, *(self._value(rows, each.getKey()) for each in field_of["orderKeys"])], [value])
        return value


def _in_windows(rows: _KeyedRows, function: str) -> _KeyedRows:
    start, end, time = bounds = [_ColumnValue(name) for name in (*BOUNDS, "window_time")]
    for each in (end, time) if function == "CUMULATE" else bounds:
        rows.note([each], bounds)
    if rows.identity is not None and function in ("HOP", "CUMULATE"):
        rows.identity = [*rows.identity, end if function == "CUMULATE" else start]
    elif rows.identity is not None:
        rows.note(rows.identity, bounds)
    return replace(rows, columns=rows.columns + bounds)


def _grouped(rows: _KeyedRows, node: Any, names: list[str]) -> _KeyedRows:
    group = [rows.columns[each] for each in node.getGroupSet().toArray()]
    results = [_ColumnValue(name, aggregated=True) for name in names[len(group) :]]
    grouped = _KeyedRows(group + results, group, rows.facts)
    grouped.note(group, results)
    for result, call in zip(results, node.getAggCallList(), strict=True):
        if call.getAggregation().getName().upper() in _ONE_OF_THE_ROWS:
            grouped.note([result], [rows.columns[call.getArgList()[0]]])
    return grouped


def _several(names: list[str], partitioning: int, description: str) -> _KeyedRows:
    """Rows that any one of their columns may tell apart, beside the first few."""
    columns, which = [_ColumnValue(name) for name in names], _ColumnValue(description)
    rows = _KeyedRows(columns, [*columns[:partitioning], which])
    for each in columns[partitioning:]:
        rows.note([each], [*columns, which])
    return rows


def _conjuncts(condition: Any) -> Iterator[Any]:
    if condition.getKind().name() == "AND":
        for each in condition.getOperands():
            yield from _conjuncts(each)
    else:
        yield condition


def _operands(expression: Any) -> list[Any]:
    if expression.getKind().name() == "FIELD_ACCESS":
        return [expression.getReferenceExpr()]
    is_call = expression.getClass().getSimpleName() in ("RexCall", "RexSubQuery")
    return list(expression.getOperands()) if is_call else []


def _uncast(expression: Any) -> Any:
    return _uncast(expression.getOperands()[0]) if expression.getKind().name() == "CAST" else expression
