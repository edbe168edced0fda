"""A stream's SQL as people read it."""

from collections.abc import Iterator

from cdc.pipeline import Pipeline
from cdc.streams.blueprint import Blueprint
from cdc.streams.building import blueprint_of
from cdc.streams.compiler import query_of
from cdc.streams.flink.jvm import running_jvm
from cdc.streams.inputs import Mistake
from cdc.streams.loading import located
from cdc.streams.survey import input_schemas
from cdc.streams.tables import insert


def scripts(pipeline: Pipeline, only: str | None) -> Iterator[str]:
    """By the columns that the sources have now. Secrets are left out."""
    sources = [each for name, each in pipeline.connectors.items() if name not in pipeline.streams]
    schemas = {topic: schema for each in sources for topic, schema in each.check((), ()).schemas.items()}
    blueprints: dict[str, Blueprint] = {}
    with running_jvm():
        for name, stream in pipeline.streams.items():
            context = stream.context
            try:
                blueprint = blueprint_of(context, input_schemas(context, schemas), blueprints)
            except Mistake as mistake:
                raise located(pipeline, name, mistake) from None
            blueprints[stream.topic], schemas[stream.topic] = blueprint, blueprint.schema(stream.topic)
            if only in (None, name):
                query = insert(
                    query_of(context.settings, blueprint.inputs), blueprint.columns, blueprint.key, blueprint.inputs[0]
                )
                statements = [*context.statements(blueprint, "ID", secrets=False), query]
                early = " The windows that are not final run with early firing on." * blueprint.provisional
                yield f"-- {name}. ID stands for its build.{early}\n" + ";\n\n".join(statements) + ";"
            if only == name:
                return
