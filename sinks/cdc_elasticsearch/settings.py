"""What a pipeline file says under a sink of `type: elasticsearch` or `opensearch`."""

import base64
import re
from collections.abc import Mapping
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

import msgspec
from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, field_validator, model_validator

from cdc import SinkSettings, ViewSettings
from cdc.settings import AwsIam, AwsIamSettings, Name, invalid, is_host
from cdc.tls import TlsSettings
from cdc_elasticsearch import index_settings, overrides

OWN_KEYS = ("mappings", "settings", "routing", "pipeline")  # of an index's definition, beside its shaping
_REGION_IN_HOST = re.compile(r"\.([a-z]{2,4}(?:-[a-z]+)+-\d+)\.(?:es\.amazonaws\.com|on\.aws)")


def _as_json(value: object) -> object:
    """As it will come back from an index's `_meta`: YAML also has dates, and keys that are no strings."""
    try:
        return msgspec.json.decode(msgspec.json.encode(value))
    except TypeError:
        raise invalid("expected only what JSON can hold. Quote any key that is not plain text.") from None


JsonObject = Annotated[dict[str, Any], BeforeValidator(_as_json)]


class IndexSettings(ViewSettings):
    index: str | None = Field(
        None,
        description="The alias to search: up to 200 lower-case letters, digits, `.`, `_` or `-`, starting with a "
        "letter or digit. If left out, the view's name.",
    )
    mappings: Annotated[JsonObject, AfterValidator(overrides.normalized)] = Field(
        default_factory=dict, description="[Merged over the default mappings](../guides/elasticsearch.md#mappings)."
    )
    settings: Annotated[JsonObject, AfterValidator(index_settings.normalized)] = Field(
        default_factory=dict, description="[The index's settings](../guides/elasticsearch.md#settings)."
    )
    routing: str | None = Field(
        None,
        min_length=1,
        description="[The column that chooses a document's shard](../guides/elasticsearch.md#routing). If left out, "
        "the id does.",
    )
    pipeline: str | None = Field(
        None,
        min_length=1,
        description="[The ingest pipeline](../guides/elasticsearch.md#ingest-pipelines) that documents pass through.",
    )

    @property
    def used_fields(self) -> tuple[str, ...]:
        return (self.routing,) if self.routing else ()

    @property
    def definition(self) -> dict[str, Any]:
        """All that an index is made from. Only a rebuild applies a change to it."""
        return self.shaping | {name: value for name in OWN_KEYS if (value := getattr(self, name))}


class ElasticsearchSettings(SinkSettings):
    url: SecretStr = Field(
        description="`http://host:9200` or `https://user:password@host:9200`, with a path prefix if there is one. "
        "With no port, 80 or 443."
    )
    password: SecretStr | None = Field(
        None,
        description="The password, if `url` has none. It takes [any character](../operations/security.md#secrets) as "
        "it is.",
    )
    api_key: SecretStr | None = Field(
        None, description="In place of a user and password: Elasticsearch's `encoded` value, or `ID:KEY`."
    )
    aws_iam: AwsIam = Field(
        False,
        description="Sign requests for [Amazon OpenSearch "
        "Service](../guides/elasticsearch.md#amazon-opensearch-service).",
    )
    tls: TlsSettings | None = Field(None, description="The certificates for [TLS](../operations/security.md#tls).")
    views: Mapping[Name, IndexSettings] = Field(min_length=1, description="The indexes.")

    def alias(self, view: str) -> str:
        return self.views[view].index or view

    @property
    def aws_region(self) -> str | None:
        if isinstance(self.aws_iam, AwsIamSettings):
            return self.aws_iam.region
        named = _REGION_IN_HOST.search(urlsplit(self.url.get_secret_value()).hostname or "")
        return named[1] if named and self.aws_iam else None

    @field_validator("url")
    @classmethod
    def _readable(cls, url: SecretStr) -> SecretStr:
        try:
            parts = urlsplit(url.get_secret_value())
            rest = parts.path + parts.query + parts.fragment
            if (
                parts.scheme in ("http", "https")
                and is_host(parts.hostname or "")
                and parts.port != 0
                and "@" not in rest
            ):
                return url
        except ValueError:
            pass
        raise invalid(
            "expected http://host:9200 or https://user:password@host:9200. "
            "Percent-encode any @ : / or #, or use `password`."
        )

    @field_validator("url")
    @classmethod
    def _no_collection(cls, url: SecretStr) -> SecretStr:
        if re.search(r"\.aoss(-fips)?\.", urlsplit(url.get_secret_value()).hostname or ""):
            raise invalid(
                "this is a collection of Amazon OpenSearch Serverless, which cannot refresh an index on request, "
                "so nothing could tell when a view is current. Use a domain of Amazon OpenSearch Service."
            )
        return url

    @field_validator("api_key")
    @classmethod
    def _encoded(cls, api_key: SecretStr) -> SecretStr:
        text = api_key.get_secret_value().strip()
        if re.fullmatch(r"[\w-]+:[\w-]+", text, re.ASCII):
            return SecretStr(base64.b64encode(text.encode()).decode())
        if not re.fullmatch(r"[\w+/-]+=*", text, re.ASCII):  # it goes into a header
            raise invalid("expected the `encoded` value that Elasticsearch gave with the key, or ID:KEY.")
        return SecretStr(text)

    @model_validator(mode="after")
    def _fits_the_url(self) -> Self:
        parts = urlsplit(self.url.get_secret_value())
        if self.api_key and (self.password or parts.username):
            raise invalid("give either this or a user and password, not both.", "api_key")
        if self.password and parts.password:
            raise invalid("`url` has a password too. Keep one.", "password")
        if self.password and not parts.username:
            raise invalid("name its user in `url`: https://user@host:9200.", "password")
        if self.aws_iam and self.type.lower() != "opensearch":
            raise invalid("this is for Amazon OpenSearch Service, which takes `type: opensearch`.", "aws_iam")
        if self.aws_iam and (self.api_key or parts.username):
            raise invalid("give either this or a user or API key, not both.", "aws_iam")
        if self.aws_iam and not self.aws_region:
            raise invalid("`url` does not tell the region. Name it: {region: eu-west-1}.", "aws_iam")
        if self.tls and parts.scheme != "https":
            raise invalid("this would not be used: start `url` with https://.", "tls")
        return self

    @model_validator(mode="after")
    def _aliases_are_usable(self) -> Self:
        taken: dict[str, str] = {}
        for view in self.views:
            alias = self.alias(view)
            if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,199}", alias):
                message = (
                    f"'{alias}' cannot name an index: use lower-case letters, digits, '.', '_' or '-' in `index:`."
                )
                raise invalid(message, "views", view, "index")
            if taken.setdefault(alias, view) != view:
                raise invalid(f"the view {taken[alias]} has the index '{alias}' too.", "views", view, "index")
        return self
