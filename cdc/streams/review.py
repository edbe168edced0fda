"""Refuses a stream that Flink would run, and whose results would silently differ from Postgres's."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from cdc.streams.blueprint import Input
from cdc.streams.context import StreamContext
from cdc.streams.flink.jvm import FlinkError, Jvm, running_jvm
from cdc.streams.flink.syntax import Node, parse_expression
from cdc.streams.inputs import Mistake
from cdc.streams.keys import lacking
from cdc.streams.pitfalls import (
    Pitfall,
    orders_of_text,
    other_meanings,
    unknown_labels,
    unknown_zones,
    uses_of_the_clock,
)
from cdc.streams.plain_tables import plain_planner
from cdc.streams.rounding import roundings


def review(context: StreamContext, inputs: Sequence[Input]) -> None:
    """Raises `Mistake`. What Flink itself refuses is left to the compiler."""
    settings = context.settings
    with running_jvm() as jvm, suppress(FlinkError):
        for name, expression in settings.compute.items():
            for _, problem, remedy in _pitfalls(parse_expression(jvm, expression), inputs, jvm):
                raise Mistake(("compute", name), problem, remedy)
        if settings.sql:
            sql, planner = settings.query, plain_planner(jvm, inputs)
            query = planner.syntax_of(sql)
            for node, problem, remedy in chain(_pitfalls(query, inputs, jvm, sql), roundings(query, inputs)):
                raise Mistake(("sql", node.line), problem, remedy)
            _require_distinct_keys(context, inputs, planner.algebra_of(sql))


def _pitfalls(tree: Node, inputs: Sequence[Input], jvm: Jvm, sql: str = "") -> Iterator[Pitfall]:
    """With no `sql`, the tree is that of a window's `compute`."""
    yield from uses_of_the_clock(tree, inputs, anywhere=not sql)
    yield from unknown_zones(tree, jvm)
    yield from unknown_labels(tree, inputs)
    yield from orders_of_text(tree, inputs, sql)
    yield from other_meanings(tree, in_compute=not sql)


def _require_distinct_keys(context: StreamContext, inputs: Sequence[Input], algebra: Any) -> None:
    key = context.settings.key
    if not lacking(algebra, key, inputs, {}):
        return
    # Only now is it worth asking the sources which other columns are unique.
    sources = {context.upstreams[each.name].connector for each in inputs if not each.from_stream}
    unique = {topic: keys for each in sources for topic, keys in each.check((), ()).unique.items()}
    if not (missing := lacking(algebra, key, inputs, unique)):
        return
    problem = f"it lacks {' and '.join(missing)}, so different rows would have one key, and replace one another."
    selected = set(missing) <= set(algebra.getRowType().getFieldNames()) - set(key)
    remedy = f"Write `key: [{', '.join([*key, *missing])}]`." if selected else "Select that too, and add it to `key`."
    one = "For one row of each key, GROUP BY the key, or keep the row whose ROW_NUMBER() within it is 1."
    raise Mistake(("key",), problem, f"{remedy}\n{one}")
