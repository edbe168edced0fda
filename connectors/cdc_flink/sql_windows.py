"""Writes the query of a stream that is given as a window."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import cached_property

from cdc import ConfigError, Type
from cdc_flink.build import StreamInput
from cdc_flink.jvm import FlinkError, Jvm
from cdc_flink.planner import FlinkPlanner, SqlNode, parse_expression, plain_planner
from cdc_flink.settings import StreamSettings, milliseconds
from cdc_flink.sql_arithmetic import (
    FLOATS,
    FOR_FLOATS,
    NULL,
    VARIANCES,
    AggregateCall,
    Term,
    arithmetic_term,
    as_flink_number,
    as_float,
    choice_term,
    comparable,
    literal_term,
    typed_term,
)
from cdc_flink.sql_tables import (
    BOUNDS,
    END,
    NUMERIC_TEXT,
    START,
    TEXT,
    TIME,
    WINDOWS,
    input_columns,
    listed,
    quoted,
    row_of,
    time_type,
)

FINAL = "final"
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
_MODIFIERS = ("FILTER", "IGNORE_NULLS", "RESPECT_NULLS")
_COMMA = Term("','")


class WindowQuery:
    """Writes the SELECT of a window, around its aggregates."""

    def __init__(self, settings: StreamSettings, source: StreamInput) -> None:
        assert settings.window and source.clock
        self._settings = settings
        self._window = settings.window
        self._events = quoted(source.name)
        self._columns = input_columns(source)
        self._time = quoted(TIME)
        self._time_type = time_type(source)
        self._calendar = source.calendar
        # Where the gate works them out, a row brings its window's bounds.
        self._given = [START, END] if source.calendar else []
        self._given_bounds = [f"TO_TIMESTAMP_LTZ({quoted(name)}, 3)" for name in self._given]
        self._by = [quoted(name) for name in settings.by]
        self._length = _interval(self._window.length)

    @property
    def key(self) -> tuple[str, ...]:
        return (*self._settings.by, BOUNDS[bool(self._window.sliding)])

    def text(self, aggregates: dict[str, str]) -> str:
        """`aggregates` are by name, as `aggregates_of` writes them."""
        if self._window.sliding:
            return self._sliding(aggregates)
        if self._settings.follows:
            return self._following(aggregates)
        if not self._settings.provisional:
            return self._closed(aggregates)
        open_windows = self._open_sessions(aggregates) if self._window.session else self._open(aggregates)
        return f"{self._closed(aggregates, 'TRUE')}\nUNION ALL\n{open_windows}"

    def _following(self, aggregates: dict[str, str]) -> str:
        """The relay sets `final`."""
        windows = f"UNNEST({quoted(WINDOWS)}) AS `$window` ({listed(self._given)})"
        select = self._select(self._given_bounds, aggregates, "FALSE")
        return f"{select}\nFROM {self._events} CROSS JOIN {windows}\n{self._group()}"

    def _sliding(self, aggregates: dict[str, str]) -> str:
        partition = f"PARTITION BY {', '.join(self._by)} " if self._by else ""
        return (
            f"{self._select([f'{self._time} - {self._length}', self._time], aggregates)}\nFROM {self._events}\n"
            f"WINDOW `$window` AS ({partition}ORDER BY {self._time} "
            f"RANGE BETWEEN {self._length} PRECEDING AND CURRENT ROW)"
        )

    def _closed(self, aggregates: dict[str, str], final: str | None = None) -> str:
        partition = f" PARTITION BY ({', '.join(self._by)})" if self._by and self._window.session else ""
        function, lengths = self._function()
        windows = f"TABLE({function}(TABLE {self._events}{partition}, DESCRIPTOR({self._time}), {lengths}))"
        select = self._select(self._given_bounds or BOUNDS, aggregates, final)
        return f"{select}\nFROM {windows}\n{self._group(*BOUNDS)}"

    def _open(self, aggregates: dict[str, str]) -> str:
        """Only this older syntax fires early. Its state goes by the watermark too, so none needs to expire."""
        function, lengths = self._function()
        arguments = f"({self._time}, {lengths})"
        bounds = self._given_bounds or [f"{function}_START{arguments}", f"{function}_END{arguments}"]
        select = self._select(bounds, aggregates, "FALSE")
        return f"{select}\nFROM {self._events}\n{self._group(function + arguments)}"

    def _open_sessions(self, aggregates: dict[str, str]) -> str:
        groups = [f"`$by{number}`" for number, _ in enumerate(self._by)]
        wrapped = [f"{name} AS {group}" for name, group in zip(self._by, groups, strict=True)]
        wrapped += [self._time, f"{row_of(self._columns)} AS event"]
        partition = f" PARTITION BY ({', '.join(groups)})" if groups else ""
        unwrapped = ", ".join(f"m.event.{quoted(name)} AS {quoted(name)}" for name in self._columns)
        members = (
            f"  WITH `$wrapped` AS (SELECT {', '.join(wrapped)} FROM {self._events}),\n"
            f"  `$moves` AS (SELECT {', '.join([*groups, 'event, since, joins'])} "
            f"FROM session_moves(input => TABLE `$wrapped`{partition}, "
            f"gap => CAST({milliseconds(self._window.length)} AS BIGINT), on_time => DESCRIPTOR({self._time})))\n"
            f"  SELECT {unwrapped}, m.since AS `$since` FROM session_members(input => TABLE `$moves`{partition}) AS m"
        )
        bounds = "TO_TIMESTAMP_LTZ(`$since`, 3)", f"MAX({self._time}) + {self._length}"
        return f"{self._select(bounds, aggregates, 'FALSE')}\nFROM (\n{members}\n)\n{self._group('`$since`')}"

    def _function(self) -> tuple[str, str]:
        if self._calendar:
            return "TUMBLE", _interval(timedelta(milliseconds=1))
        if self._window.every:
            return "HOP", f"{_interval(self._window.length / self._window.hops)}, {self._length}"
        return "SESSION" if self._window.session else "TUMBLE", self._length

    def _select(self, times: Sequence[str], aggregates: dict[str, str], final: str | None = None) -> str:
        bounds = [f"CAST({at} AS {self._time_type}) AS {name}" for at, name in zip(times, BOUNDS, strict=True)]
        results = aggregates | ({FINAL: final} if final else {})
        return "SELECT\n  " + ",\n  ".join([*self._by, *bounds, *(f"{v} AS {quoted(n)}" for n, v in results.items())])

    def _group(self, *window: str) -> str:
        return f"GROUP BY {', '.join([*self._by, *map(quoted, self._given), *window])}"


def _interval(length: timedelta) -> str:
    hours, rest = divmod(length - timedelta(days=length.days), timedelta(hours=1))
    minutes, rest = divmod(rest, timedelta(minutes=1))
    seconds = f"{milliseconds(rest) / 1000:06.3f}"
    return f"INTERVAL '{length.days} {hours:02}:{minutes:02}:{seconds}' DAY(3) TO SECOND(3)"


def aggregates_of(jvm: Jvm, settings: StreamSettings, source: StreamInput) -> dict[str, str]:
    """`compute` as Flink is to run it. What Flink would refuse is left for it to refuse."""
    rewriter = _ComputeRewriter(jvm, source, _OVER if settings.window and settings.window.sliding else "")
    return {name: rewriter.result(expression) for name, expression in settings.compute.items()}


class _ComputeRewriter:
    """Rewrites an entry of `compute`, which is Flink SQL, so that it gives what it would give in Postgres."""

    def __init__(self, jvm: Jvm, source: StreamInput, over: str) -> None:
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

    def _term(self, node: SqlNode) -> Term:
        match node.kind:
            case "NUMBER":
                return literal_term(node.template)
            case "STRING" | "LITERAL":
                return NULL if node.sql == "NULL" else Term(node.sql)
            case "IDENTIFIER":
                return self._column(node)
        if node.name in AGGREGATES or node.kind in _MODIFIERS:
            return self._aggregate(node)
        operands = [self._term(each) for each in node.operands]
        return choice_term(node, operands) or arithmetic_term(node, operands) or self._flinks_own(node, operands)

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
        how, values = AggregateCall(call.distinct, condition, self._over), [self._term(each) for each in call.operands]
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
                array = how.array(Term(as_flink_number(value)), with_nulls="ABSENT" not in name)
                return Term(f"COALESCE(JSON_STRING({array}), '[]')")
        filtered = f" FILTER (WHERE {condition})" if condition else ""
        return self._typed(call.with_operands(*map(as_flink_number, values)) + filtered + self._over)

    def _flinks_own(self, node: SqlNode, operands: Sequence[Term]) -> Term:
        if node.kind in COMPARISONS:
            return Term(node.with_operands(*comparable(operands)))
        if node.kind in ("AND", "OR", "NOT", "IS_NULL", "IS_NOT_NULL"):
            return Term(node.with_operands(*(each.sql for each in operands)))
        # Flink's function may take a decimal, or only what it was given before, such as AVG's integer.
        as_decimals = node.with_operands(*map(as_flink_number, operands))
        if not (found := self._type_of(as_decimals)):
            return self._typed(node.with_operands(*map(self._as_before, node.operands, operands)))
        if found.kind == "float":
            return self._typed(node.with_operands(*(as_float(e).sql if e.is_text else e.sql for e in operands)))
        term = typed_term(as_decimals, found)
        return replace(term, type="numeric") if node.kind == "EXTRACT" else term

    def _as_before(self, node: SqlNode, term: Term) -> str:
        before = term.type != "other" and term.sql != node.sql and self._type_of(node.sql)
        return f"CAST({as_flink_number(term)} AS {before.name})" if before else term.sql

    def _typed(self, sql: str) -> Term:
        found = self._type_of(sql)
        return typed_term(sql, found) if found else Term(sql)

    def _type_of(self, sql: str) -> Type | None:
        """As Flink has it. None if it refuses the SQL."""
        source, bounds = self._source, (f"CAST(NULL AS TIMESTAMP(3)) AS {name}" for name in BOUNDS)
        rows = f"(SELECT *, {', '.join(bounds)} FROM {quoted(source.name)}) AS {quoted(source.name)}"
        for group in ("", f"GROUP BY {listed([*input_columns(source), *BOUNDS])}"):  # for a column beside an aggregate
            with suppress(FlinkError, ConfigError):
                return self._planner.columns_of(f"SELECT {sql.replace(_OVER, '')} FROM {rows} {group}")[0].type
        return None

    @cached_property
    def _planner(self) -> FlinkPlanner:
        return plain_planner(self._jvm, [self._source])
