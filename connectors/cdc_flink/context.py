"""What the parts of one stream share, and how Flink logs in to Kafka."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cdc import ConfigError, Connector, Emitter, Log, Schema
from cdc.config.settings import KafkaSettings
from cdc.kafka import topics
from cdc.kafka.checkpoint import Checkpoint, TopicCheckpoint
from cdc.kafka.clients import REQUEST_SECONDS, Kafka
from cdc.stream import Upstream
from cdc.topic_names import InternalTopics
from cdc_flink.build import BuildNames, CompiledStream, StreamBuild, StreamNames, StreamPosition, open_build
from cdc_flink.cluster import SCRATCH
from cdc_flink.inputs import is_built_from
from cdc_flink.settings import FlinkSettings, StreamSettings
from cdc_flink.tables import TableDdl

_SECRET = {"sasl.jaas.config", "ssl.keystore.key", "ssl.key.password"}

_SECURITY = "org.apache.flink.kafka.shaded.org.apache.kafka.common.security"
_LOGINS = {
    "PLAIN": f"{_SECURITY}.plain.PlainLoginModule",
    "SCRAM-SHA-256": f"{_SECURITY}.scram.ScramLoginModule",
    "SCRAM-SHA-512": f"{_SECURITY}.scram.ScramLoginModule",
}
# Their text is handed over, since a cluster may not have the files.
_PEMS = {
    "ssl.ca": ("ssl.truststore.type", "ssl.truststore.certificates"),
    "ssl.certificate": ("ssl.keystore.type", "ssl.keystore.certificate.chain"),
    "ssl.key": ("ssl.keystore.type", "ssl.keystore.key"),
}


@dataclass(frozen=True)
class StreamContext:
    """One stream's settings, and its ways into the pipeline and Kafka."""

    names: StreamNames
    settings: StreamSettings
    flink: FlinkSettings
    kafka: Kafka
    folder: Path  # for Flink's checkpoints
    upstreams: Mapping[str, Upstream]  # by input
    connectors: Mapping[str, Connector]  # all of the pipeline's, since a build may have other inputs than the file
    rebuilds_itself: bool
    slots: int  # the total that the pipeline's streams need

    def tables(self, build_id: str, secrets: bool = True) -> TableDdl:
        properties = _java_properties(self.kafka.settings)
        shown = {name: value if secrets or name not in _SECRET else "..." for name, value in properties.items()}
        return TableDdl(self.names.of_build(build_id), shown, self.kafka.max_message_bytes)

    def difference(self, build: StreamBuild, declined: str | None = None) -> str | None:
        if is_built_from(build.compiled, self.settings):
            return None
        remedy = f"Apply them with `cdc rebuild {self.names.stream}`, or put the old ones back."
        if self.rebuilds_itself and not declined:
            remedy = "A `cdc run` with this file rebuilds it."
        return (
            f"The stream {self.names.stream} was built from other settings than the pipeline file now has, "
            f"and still runs with those{f': {declined}' if declined else '.'}\n  {remedy}"
        )

    def checkpoint(self, connector: str) -> Checkpoint:
        return Checkpoint(self.kafka, InternalTopics(self.names.pipeline, connector))

    def record(self, connector: str, topic: str) -> TopicCheckpoint | None:
        with self.checkpoint(connector) as checkpoint:
            return checkpoint.catch_up(stable=True).source(topic)

    def build(self, of: Upstream | None = None) -> StreamBuild | None:
        """The stored build of this stream, or of one that it reads."""
        record = self.record(of.connector.name, of.topic) if of else self.record(self.names.stream, self.names.topic)
        return open_build(record.state) if record else None

    def ready_schemas(self) -> dict[str, Schema] | None:
        """Returns the inputs' schemas by topic, or None during a snapshot: a new build could not find its end."""
        records = {each.topic: self.record(each.connector.name, each.topic) for each in self.upstreams.values()}
        schemas = {topic: each.schema for topic, each in records.items() if each and each.schema and not each.refresh}
        return schemas if len(schemas) == len(records) else None

    def remove_builds(self, but: str | None = None) -> list[str]:
        """Removes the builds' folders and topics, and returns those topics."""
        with self.kafka.admin() as admin:
            existing = admin.list_topics(timeout=REQUEST_SECONDS).topics
        for folder in self.folder.glob("*/"):
            if folder.name not in (but, SCRATCH):
                shutil.rmtree(folder, ignore_errors=True)
        kept = f"{self.names.of_build(but or '').job}."
        ours = [name for name in existing if name.startswith(self.names.builds) and not name.startswith(kept)]
        return topics.delete(self.kafka, ours)


class BuildContext(NamedTuple):
    """What the gate, the job and the relay of a running build share."""

    stream: StreamContext
    names: BuildNames
    compiled: CompiledStream
    writer: Log
    emitter: Emitter  # of its results and dead letters
    position: StreamPosition


def _java_properties(settings: KafkaSettings) -> dict[str, str]:
    """Translates `kafka.properties`, which are librdkafka's, for Java's client."""
    given = {name: value.get_secret_value() for name, value in settings.properties.items()}
    protocol = given.get("security.protocol", "plaintext").upper()
    options = {"bootstrap.servers": settings.brokers}
    if protocol != "PLAINTEXT":
        options["security.protocol"] = protocol
    return options | (_sasl(given) if "SASL" in protocol else {}) | (_tls(given) if "SSL" in protocol else {})


def _sasl(given: dict[str, str]) -> dict[str, str]:
    mechanism = (given.get("sasl.mechanism") or given.get("sasl.mechanisms") or "GSSAPI").upper()
    if mechanism not in _LOGINS:
        raise ConfigError(f"A stream cannot log in to Kafka with {mechanism}.", f"Use one of {', '.join(_LOGINS)}.")
    user, password = (_jaas_text(given.get(f"sasl.{name}", "")) for name in ("username", "password"))
    login = f"{_LOGINS[mechanism]} required username={user} password={password};"
    return {"sasl.mechanism": mechanism, "sasl.jaas.config": login}


def _jaas_text(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("\r", "\\r") + '"'


def _tls(given: dict[str, str]) -> dict[str, str]:
    if "ssl.keystore.location" in given:
        raise ConfigError("A stream cannot use ssl.keystore.location.", "Give the certificate and its key as PEM.")
    options: dict[str, str] = {}
    for ours, (store, content) in _PEMS.items():
        path = given.get(f"{ours}.location")
        try:
            text = given.get(f"{ours}.pem") or (path and path != "probe" and Path(path).read_text("utf-8-sig"))
        except (OSError, UnicodeError):
            raise ConfigError(f"A stream cannot read {ours}.location.", "It must be one PEM file.") from None
        if text:
            options |= {store: "PEM", content: text}
    if "ssl.key.password" in given:
        options["ssl.key.password"] = given["ssl.key.password"]
    if given.get("ssl.endpoint.identification.algorithm", "").lower() == "none":
        options["ssl.endpoint.identification.algorithm"] = ""
    return options
