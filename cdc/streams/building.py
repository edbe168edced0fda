"""Compiles a stream against the schemas that its inputs have."""

from collections.abc import Mapping

from cdc.log.checkpoint import SourceRecord
from cdc.schema import Schema
from cdc.streams.blueprint import Blueprint, Input
from cdc.streams.compiler import compile_stream
from cdc.streams.context import StreamContext
from cdc.streams.inputs import bind


def inputs_of(context: StreamContext, schemas: Mapping[str, Schema]) -> list[Input]:
    """`schemas` are by topic."""
    upstreams = context.upstreams.items()
    return [bind(context.settings, name, each.connector.name, schemas[each.topic]) for name, each in upstreams]


def blueprint_of(context: StreamContext, schemas: Mapping[str, Schema]) -> Blueprint:
    return compile_stream(context.settings, inputs_of(context, schemas), context.tables("trial"))


def input_records(context: StreamContext) -> dict[str, SourceRecord | None]:
    """By topic."""
    return {each.topic: context.record(each.connector.name, each.topic) for each in context.upstreams.values()}


def settled_schemas(records: Mapping[str, SourceRecord | None]) -> dict[str, Schema] | None:
    """None while a topic has yet to be filled. A build that began sooner could not tell where the snapshot ends."""
    schemas = {topic: each.schema for topic, each in records.items() if each and each.schema and not each.refresh}
    return schemas if len(schemas) == len(records) else None
