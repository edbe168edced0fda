"""The top level of a pipeline file, and its `kafka:`."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, SecretStr, ValidationInfo, WithJsonSchema, field_validator, model_validator

from cdc.settings import SCALAR, TEXT, AlsoWritten, AnyCase, AwsIam, AwsIamSettings, Duration, Name, Settings, invalid

_MSK_HOST = re.compile(r"\.kafka(?:-serverless)?\.([a-z0-9-]+)\.amazonaws\.com\b")


def _broker_list(value: object) -> object:
    text = ",".join(map(str, value)) if isinstance(value, list) else value
    if isinstance(text, str) and "@" in text:
        raise invalid("expected host:port, with no user or password. Those go under kafka.properties.")
    return text


def _property(value: object) -> object:
    return str(value).lower() if isinstance(value, bool) else str(value) if isinstance(value, int | float) else value


class KafkaSettings(Settings):
    """The `kafka:` section."""

    brokers: Annotated[
        str, BeforeValidator(_broker_list), Field(min_length=1), AlsoWritten({"type": "array", "items": TEXT})
    ] = Field(description="`host:port`, or several as a list or joined by commas.")
    partitions: int = Field(4, ge=1, le=10_000, description="Per new table topic. That many workers can share a view.")
    replication: int | None = Field(
        None,
        ge=1,
        le=32,
        description="The [replication factor](configuration.md#replication) of each new topic. The default is 3, or "
        "the number of brokers if that is lower. Brokers that are down count too.",
    )
    history: Duration = Field(
        timedelta(days=7),
        description="How long every event is kept. It also [bounds old "
        "values](../operations/security.md#deleted-and-hidden-values).",
    )
    properties: Mapping[str, Annotated[SecretStr, BeforeValidator(_property), WithJsonSchema(SCALAR)]] = Field(
        {}, description="[librdkafka settings](configuration.md#kafka), given to every client. TLS and SASL go here."
    )

    aws_iam: AwsIam = Field(
        False,
        description="Log in to [Amazon MSK](../operations/security.md#amazon-msk) with the process's AWS credentials.",
    )

    @property
    def aws_region(self) -> str | None:
        if isinstance(self.aws_iam, AwsIamSettings):
            return self.aws_iam.region
        named = _MSK_HOST.search(self.brokers.lower())
        return named[1] if named and self.aws_iam else None

    @model_validator(mode="after")
    def _one_login(self) -> Self:
        if self.aws_iam and not self.aws_region:
            raise invalid("`brokers` does not tell the region. Name it: {region: eu-west-1}.", "aws_iam")
        for name in self.properties if self.aws_iam else ():
            if name == "security.protocol" or name.startswith("sasl."):
                raise invalid("`aws_iam` sets the protocol and the login. Remove this.", "properties", name)
        return self

    @field_validator("properties")
    @classmethod
    def _find_files(cls, properties: Mapping[str, SecretStr], info: ValidationInfo) -> Mapping[str, SecretStr]:
        """Looks for certificates beside the pipeline file. Failing that, librdkafka looks in the working directory."""
        folder, found = (info.context or {}).get("folder", Path.cwd()), dict(properties)
        for name, value in properties.items():
            if "-----BEGIN" in value.get_secret_value() and name.endswith(".location"):
                raise invalid("expected the path of a file, not what the file holds.", name)
            with suppress(OSError):
                if re.fullmatch(r"ssl\..*\.location", name) and value and (folder / value.get_secret_value()).exists():
                    found[name] = SecretStr(str(folder / value.get_secret_value()))
        return found


class VerifySettings(Settings):
    """The `verify:` section."""

    every: Duration = Field(timedelta(hours=24), description="The time from the start of a view's round to its next.")
    rate: int = Field(2000, ge=1, le=10_000_000, description="Reads a second, over all views. Each row takes two.")
    repair: bool = Field(False, description="Mend drift, unless it is in over 5% of a view.")


class PipelineSettings(Settings):
    """The top level of the file. Connectors, streams and sinks are checked later, each by its own model."""

    name: Name = Field(description="Scopes the pipeline's topics, consumer groups, slots and publications.")
    kafka: KafkaSettings = Field(description="The cluster that holds the topics.")
    connectors: dict[Name, dict[str, Any]] = Field(
        {},
        description="Sources. Without any, views read only [topics that others write](../guides/foreign-topics.md).",
    )
    streams: dict[Name, dict[str, Any]] = Field({}, description="[Windows, joins and patterns](../guides/streams.md).")
    flink: dict[str, Any] = Field({}, description="The Flink that runs the streams.")
    sinks: dict[Name, dict[str, Any]] = Field({}, description="The stores. Without any, only topics are filled.")
    rebuild: Annotated[Literal["automatic", "manual"], AnyCase] = Field(
        "automatic",
        description="Whether `cdc run` [rebuilds a view](../operations/changes.md) that needs it, or leaves that to "
        "`cdc rebuild`.",
    )

    verify: VerifySettings | None = Field(
        None, description="Has `cdc run` [compare every view](../operations/verify.md#always-verified) with its source."
    )

    @model_validator(mode="before")
    @classmethod
    def _verify_alone_is_on(cls, data: Any) -> Any:
        return data | {"verify": {}} if isinstance(data, dict) and data.get("verify", False) is None else data

    @model_validator(mode="after")
    def _streams_can_log_in(self) -> Self:
        if self.streams and self.kafka.aws_iam:
            problem = "streams cannot log in with IAM, since Flink's Kafka client lacks AWS's module for it."
            raise invalid(f"{problem} Use the cluster's SCRAM or mutual TLS in its place.", "kafka", "aws_iam")
        return self
