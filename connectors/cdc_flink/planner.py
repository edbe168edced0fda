"""Flink's parser and planner."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from cdc import Column
from cdc_flink.build import StreamInput
from cdc_flink.jvm import Jvm, java_errors
from cdc_flink.tables import ALL_FUNCTIONS, input_columns, literal, our_type, quoted

OPTIONS = {
    "table.local-time-zone": "UTC",
    "table.plan.compile.catalog-objects": "IDENTIFIER",  # a table's options hold secrets
    "table.optimizer.agg-phase-strategy": "ONE_PHASE",
}
_PLACE = re.compile(r"`\$(\d+)`")
_QUOTED_FUNCTION = re.compile(r"^`(\w+)`\(")
_ENCLOSED = re.compile(r"\w+\(.*\)|CASE .* END", re.DOTALL)
_CLOCK_WORDS = {"CURRENT_TIMESTAMP", "CURRENT_DATE", "CURRENT_TIME", "LOCALTIMESTAMP", "LOCALTIME"}
_CLOCK_CALLS = {"NOW", "CURRENT_ROW_TIMESTAMP", "UNIX_TIMESTAMP", "PROCTIME"}  # with no argument


class SqlNode(Struct, frozen=True):
    """A part of a query, as Flink's own parser reads it."""

    kind: str  # Calcite's SqlKind, or STRING or NUMBER for such a literal
    name: str = ""  # a function's or operator's in capitals, an identifier's, or a string's text
    template: str = ""  # its SQL, with `$0`, `$1`... for its operands
    operands: tuple["SqlNode", ...] = ()
    distinct: bool = False
    type: str = ""  # as Calcite spells it. Only the parts of a query have one, and not all of them.
    line: int = 0  # where it starts, from 0
    column: int = 0

    @property
    def sql(self) -> str:
        return self.with_operands(*(each.sql for each in self.operands))

    @property
    def shown(self) -> str:
        """The SQL as a user would write it, for a message."""
        if self.kind == "IDENTIFIER":
            return self.name if re.fullmatch(r"[\w.]+", self.name) else self.sql
        return self.with_operands(*(each.shown for each in self.operands))

    @property
    def calls(self) -> str:
        """The function's or operator's name, if it is a call."""
        return "" if self.kind in ("IDENTIFIER", "STRING") else self.name

    @property
    def reads_clock(self) -> bool:
        if self.kind == "IDENTIFIER":
            return self.template.upper() in _CLOCK_WORDS  # a column of such a name has backticks
        return self.calls in _CLOCK_WORDS or (self.calls in _CLOCK_CALLS and not self.operands)

    def with_operands(self, *operands: str) -> str:
        """Returns its SQL with these operands, bracketed so that it can itself be an operand."""
        if self.kind == "STRING":
            return literal(self.name)
        template = _QUOTED_FUNCTION.sub(r"\1(", self.template)
        if not self.operands:
            return template
        sql = _PLACE.sub(lambda place: operands[int(place[1])], template)
        return sql if _ENCLOSED.fullmatch(template) else f"({sql})"

    def walk(self) -> Iterator["SqlNode"]:
        """Operands come before what is made of them."""
        for each in self.operands:
            yield from each.walk()
        yield self


class FlinkPlanner:
    """Checks SQL, compiles it to a plan, and submits a plan as a job. Use it from one thread."""

    def __init__(self, jvm: Jvm, options: Mapping[str, str]) -> None:
        self._jvm = jvm
        self._api = jvm.flink.table.api
        configuration = jvm.flink.configuration.Configuration.fromMap({**OPTIONS, **options})
        settings = self._api.EnvironmentSettings.newInstance().withConfiguration(configuration).build()
        self._environment = self._api.TableEnvironment.create(settings)

    def declare(self, statements: Iterable[str]) -> None:
        with java_errors():
            for statement in statements:
                self._environment.executeSql(statement)

    def columns_of(self, query: str) -> tuple[Column, ...]:
        with java_errors():
            found = self._environment.sqlQuery(query).getResolvedSchema().getColumns()
            types = [(each.getName(), each.getDataType().getLogicalType()) for each in found]
            return tuple(Column(name, our_type(logical, name)) for name, logical in types)

    def syntax_of(self, query: str) -> SqlNode:
        with java_errors():
            return msgspec.json.decode(self._jvm.own.Syntax.query(self._environment, query), type=SqlNode)

    def algebra_of(self, query: str) -> Any:
        """Calcite's `RelNode`, before it is optimized."""
        with java_errors():
            return self._environment.sqlQuery(query).getQueryOperation().getCalciteTree()

    def compile(self, insert: str) -> str:
        with java_errors():
            return str(self._environment.compilePlanSql(insert).asJsonString())

    def generate_code(self, plan: str) -> None:
        """Generates a plan's code, since some mistakes show only then."""
        with java_errors():
            self._load(plan).explain(self._api.ExplainFormat.TEXT, self._jvm.array(self._api.ExplainDetail, 0))

    def submit(self, plan: str) -> str:
        """Returns the job's id."""
        with java_errors():
            return str(self._load(plan).execute().getJobClient().get().getJobID().toHexString())

    def _load(self, plan: str) -> Any:
        return self._environment.loadPlan(self._api.PlanReference.fromJsonString(plan))


def plain_planner(jvm: Jvm, inputs: Sequence[StreamInput]) -> FlinkPlanner:
    """Makes a planner for questions about a query. It has the inputs as plain tables, with no Kafka behind them."""
    planner = FlinkPlanner(jvm, {})
    planner.declare([*ALL_FUNCTIONS, *map(_plain_table, inputs)])
    return planner


def _plain_table(source: StreamInput) -> str:
    lines = [f"{quoted(name)} {kind}" for name, kind in input_columns(source).items()]
    if source.clock and not source.keeps_micros:
        lines.append(f"WATERMARK FOR {quoted(source.clock.column)} AS {quoted(source.clock.column)}")
    return f"CREATE TEMPORARY TABLE {quoted(source.name)} ({', '.join(lines)}) WITH ('connector' = 'datagen')"


def parse_expression(jvm: Jvm, text: str) -> SqlNode:
    with java_errors():
        return msgspec.json.decode(jvm.own.Syntax.expression(text), type=SqlNode)


def parse_query(jvm: Jvm, text: str) -> SqlNode:
    """Parses a query without working out its types."""
    with java_errors():
        return msgspec.json.decode(jvm.own.Syntax.untypedQuery(text), type=SqlNode)
