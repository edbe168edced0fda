"""A stream's inputs as a query sees them, with none of what feeds them. They serve to ask Flink about the query."""

from collections.abc import Sequence

from cdc.streams.blueprint import Input
from cdc.streams.flink import functions
from cdc.streams.flink.jvm import Jvm
from cdc.streams.flink.planner import Planner
from cdc.streams.flink.types import quoted
from cdc.streams.tables import input_columns


def plain_planner(jvm: Jvm, inputs: Sequence[Input]) -> Planner:
    planner = Planner(jvm, {})
    planner.declare([*functions.ALL, *map(_table, inputs)])
    return planner


def _table(source: Input) -> str:
    lines = [f"{quoted(name)} {kind}" for name, kind in input_columns(source).items()]
    if source.clock and not source.exact:
        lines.append(f"WATERMARK FOR {quoted(source.clock.column)} AS {quoted(source.clock.column)}")
    return f"CREATE TEMPORARY TABLE {quoted(source.name)} ({', '.join(lines)}) WITH ('connector' = 'datagen')"
