"""Compiles a stream against the schemas that its inputs have."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from cdc.log.checkpoint import SourceRecord
from cdc.schema import Schema
from cdc.streams.blueprint import Blueprint, Input, open_build
from cdc.streams.compiler import compile_stream
from cdc.streams.context import StreamContext, Upstream
from cdc.streams.flink.jvm import running_jvm
from cdc.streams.flink.plan import open_plan
from cdc.streams.inputs import Mistake, bind, place_of
from cdc.streams.names import StreamNames
from cdc.streams.review import review
from cdc.streams.roles import is_built_from, readings


def blueprint_of(
    context: StreamContext, schemas: Mapping[str, Schema], earlier: Mapping[str, Blueprint] | None = None
) -> Blueprint:
    """`schemas` are by topic, as are the blueprints of `earlier` streams, where those are not as they were built."""
    with running_jvm():
        blueprint = _compile(context, schemas)
    for each in blueprint.inputs:
        if each.from_stream and each.role == "events":
            upstream = context.upstreams[each.name]
            require_final_events(context, each.name, (earlier or {}).get(upstream.topic) or _built(context, upstream))
    return blueprint


def require_final_events(context: StreamContext, input_name: str, upstream: Blueprint | None) -> None:
    """For an input that is read as events."""
    given = context.settings.all_inputs[input_name]
    if upstream and upstream.updating:
        problem = f"the results of {given.source} can change, and as events only the first of each would count."
        remedy = "Read it with `as: table`, in a query that can take a row back."
        if upstream.follows:
            remedy += f" Or give {given.source} `late: dead_letter`, so that its windows close."
        elif upstream.to_follow:
            remedy += f" Or write `as: events` on the inputs of {given.source}, if their rows never change."
        raise Mistake((*place_of(context.settings, input_name), "from"), problem, remedy)


def reads_as_events(context: StreamContext, input_name: str) -> bool:
    """As far as that can be told with no compiling."""
    record = context.record(context.names.stream, context.names.topic)
    if record and is_built_from(built := open_build(record.state).blueprint, context.settings):
        return any(each.name == input_name and each.role == "events" for each in built.inputs)
    return input_name not in context.settings.to_follow and context.settings.all_inputs[input_name].form != "table"


def input_records(context: StreamContext) -> dict[str, SourceRecord | None]:
    """By topic."""
    return {each.topic: context.record(each.connector.name, each.topic) for each in context.upstreams.values()}


def settled_schemas(records: Mapping[str, SourceRecord | None]) -> dict[str, Schema] | None:
    """None while a topic has yet to be filled. A build that began sooner could not tell where the snapshot ends."""
    schemas = {topic: each.schema for topic, each in records.items() if each and each.schema and not each.refresh}
    return schemas if len(schemas) == len(records) else None


def _compile(context: StreamContext, schemas: Mapping[str, Schema]) -> Blueprint:
    def bound(as_table: bool) -> Iterator[Input]:
        for name, upstream in context.upstreams.items():
            source = upstream.connector.name
            from_stream = upstream.topic == StreamNames(context.names.pipeline, source).topic
            yield bind(context.settings, name, source, schemas[upstream.topic], from_stream, as_table)

    settings, tables = context.settings, context.tables("trial")
    review(context, as_written := list(bound(False)))
    first = compile_stream(settings, as_written, tables)
    if settings.window:
        return first
    *better, plainest = readings(
        settings, first.inputs, {each.name: each for each in bound(True)}, open_plan(first.plan)
    )
    for inputs in better:
        with suppress(Mistake):
            return compile_stream(settings, inputs, tables)
    return first if plainest == first.inputs else compile_stream(settings, plainest, tables)


def _built(context: StreamContext, upstream: Upstream) -> Blueprint | None:
    record = context.record(upstream.connector.name, upstream.topic)
    return open_build(record.state).blueprint if record else None
