"""Compiles a stream against the schemas that its inputs have."""

from collections.abc import Mapping

from cdc.log.checkpoint import SourceRecord
from cdc.schema import Schema
from cdc.streams.blueprint import Blueprint, open_build
from cdc.streams.compiler import compile_stream
from cdc.streams.context import StreamContext, Upstream
from cdc.streams.inputs import Mistake, bind, place_of
from cdc.streams.names import StreamNames


def blueprint_of(
    context: StreamContext, schemas: Mapping[str, Schema], earlier: Mapping[str, Blueprint] | None = None
) -> Blueprint:
    """`schemas` are by topic, as are the blueprints of `earlier` streams, where those are not as they were built."""
    inputs = []
    for name, upstream in context.upstreams.items():
        source = upstream.connector.name
        if from_stream := upstream.topic == StreamNames(context.names.pipeline, source).topic:
            require_final_events(context, name, (earlier or {}).get(upstream.topic) or _built(context, upstream))
        inputs.append(bind(context.settings, name, source, schemas[upstream.topic], from_stream))
    return compile_stream(context.settings, inputs, context.tables("trial"))


def require_final_events(context: StreamContext, input_name: str, upstream: Blueprint | None) -> None:
    given = context.settings.all_inputs[input_name]
    if given.form == "events" and upstream and upstream.updating:
        problem = f"the results of {given.source} can change, and as events only the first of each would count."
        raise Mistake((*place_of(context.settings, input_name), "from"), problem, "Read it with `as: table`.")


def input_records(context: StreamContext) -> dict[str, SourceRecord | None]:
    """By topic."""
    return {each.topic: context.record(each.connector.name, each.topic) for each in context.upstreams.values()}


def settled_schemas(records: Mapping[str, SourceRecord | None]) -> dict[str, Schema] | None:
    """None while a topic has yet to be filled. A build that began sooner could not tell where the snapshot ends."""
    schemas = {topic: each.schema for topic, each in records.items() if each and each.schema and not each.refresh}
    return schemas if len(schemas) == len(records) else None


def _built(context: StreamContext, upstream: Upstream) -> Blueprint | None:
    record = context.record(upstream.connector.name, upstream.topic)
    return open_build(record.state).blueprint if record else None
