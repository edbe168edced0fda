"""What the parts of one stream share."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from cdc.config.streams import FlinkSettings, StreamSettings
from cdc.connector import Connector
from cdc.log.checkpoint import Checkpoint, SourceRecord
from cdc.log.clients import Kafka
from cdc.log.names import InternalTopics
from cdc.streams.blueprint import Blueprint, Build
from cdc.streams.flink.functions import declarations
from cdc.streams.flink.kafka_options import SECRET, java_properties
from cdc.streams.names import BuildNames, StreamNames
from cdc.streams.roles import is_built_from
from cdc.streams.tables import Tables


@dataclass(frozen=True)
class Upstream:
    connector: Connector
    topic: str


@dataclass(frozen=True)
class StreamContext:
    names: StreamNames
    settings: StreamSettings
    flink: FlinkSettings
    kafka: Kafka
    folder: Path  # for its checkpoints
    upstreams: Mapping[str, Upstream]  # by input
    connectors: Mapping[str, Connector]  # all of the pipeline's, since a build may have other inputs than the file
    rebuilds_itself: bool
    slots: int  # that all of the pipeline's streams need together

    def tables(self, build_id: str, secrets: bool = True) -> Tables:
        properties = java_properties(self.kafka.settings)
        shown = {name: value if secrets or name not in SECRET else "..." for name, value in properties.items()}
        return Tables(BuildNames(self.names, build_id), shown, self.kafka.max_message_bytes)

    def statements(self, blueprint: Blueprint, build_id: str, secrets: bool = True) -> list[str]:
        tables = self.tables(build_id, secrets)
        inputs = [statement for each in blueprint.inputs for statement in tables.input(each)]
        return [
            *declarations(blueprint.plan + "".join(inputs)),
            *inputs,
            tables.output(blueprint.columns, blueprint.key),
        ]

    def difference(self, build: Build, declined: str | None = None) -> str | None:
        if is_built_from(build.blueprint, self.settings):
            return None
        remedy = f"Apply them with `cdc rebuild {self.names.stream}`, or put the old ones back."
        if self.rebuilds_itself and not declined:
            remedy = "A `cdc run` with this file rebuilds it."
        return (
            f"The stream {self.names.stream} was built from other settings than the pipeline file now has, "
            f"and runs on with those{f': {declined}' if declined else '.'}\n  {remedy}"
        )

    def checkpoint(self, connector: str) -> Checkpoint:
        return Checkpoint(self.kafka, InternalTopics(self.names.pipeline, connector))

    def record(self, connector: str, topic: str) -> SourceRecord | None:
        with self.checkpoint(connector) as checkpoint:
            return checkpoint.catch_up(settled=True).source(topic)
