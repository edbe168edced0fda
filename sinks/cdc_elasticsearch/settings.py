"""What a pipeline file says under a sink of `type: elasticsearch` or `opensearch`."""

import base64
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import SplitResult, unquote, urlsplit

import msgspec
from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, SecretStr, field_validator, model_validator

from cdc import SinkSettings, ViewSettings
from cdc.settings import AwsIam, AwsIamSettings, Name, invalid, is_host
from cdc.tls import TlsSettings
from cdc_elasticsearch.embeddings.settings import VectorSettings
from cdc_elasticsearch.mappings import META_KEY, expand

INDEX_KEYS = ("mappings", "settings", "routing", "pipeline")  # of an index's definition, beside its shaping
GC_DELETES = "index.gc_deletes"
EXCLUDE_VECTORS = "index.mapping.exclude_source_vectors"  # which Elasticsearch does by default, from 9.2
KNN = "index.knn"
DERIVE_VECTORS = "index.knn.derived_source.enabled"  # which has OpenSearch rewrite each _source, by default from 3.0

_REGION_IN_HOST = re.compile(r"\.([a-z]{2,4}(?:-[a-z]+)+-\d+)\.(?:es\.amazonaws\.com|on\.aws)")
_MIN_GC_SECONDS = 300  # a batch lives for a minute, and its last request may then wait in the server's queues
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_USE_PIPELINE = "name the pipeline in the view's `pipeline`, so that `cdc verify` knows of it."
_KEEP_SOURCE = "`cdc verify` needs each _source as it was written."
# Why each index setting is refused, and the values with which it is harmless.
_REFUSED: dict[str, tuple[str, tuple[str, ...]]] = {
    "index.default_pipeline": (_USE_PIPELINE, ("_none",)),
    "index.final_pipeline": (_USE_PIPELINE, ("_none",)),
    "index.routing_partition_size": ("a routing value must lead to one shard.", ("1",)),
    "index.mapping.source.mode": (_KEEP_SOURCE, ("stored",)),
    "index.derived_source.enabled": (_KEEP_SOURCE, ("false",)),
    EXCLUDE_VECTORS: (_KEEP_SOURCE, ("false",)),
    "index.append_only.enabled": ("rows are updated and deleted.", ("false",)),
    "index.mode": ("only a standard index keeps ids and sources as they were written.", ("standard", "lookup")),
}
_ROOT_KEYS = {  # any other key of `mappings` is a field's name
    *("properties", "runtime", "derived", "composite", "subobjects"),
    *("dynamic", "dynamic_templates", "dynamic_date_formats", "date_detection", "numeric_detection"),
}
_HARMLESS_SOURCE = {"enabled": "true", "mode": "stored", "includes": "[]", "excludes": "[]"}


def _normalized_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """One spelling for each setting, dotted and with `index.`, so that a mere respelling needs no rebuild."""
    settings: dict[str, Any] = {}
    for path, value in _flattened(given):
        name = f"index.{path.removeprefix('index.')}"
        if name in settings:
            raise invalid(f"{name} is given twice.")
        if name in _REFUSED and str(value).lower() not in _REFUSED[name][1]:
            raise invalid(f"{name} cannot be set: {_REFUSED[name][0]}")
        settings[name] = value
    if GC_DELETES in settings and _seconds(str(settings[GC_DELETES])) < _MIN_GC_SECONDS:
        raise invalid("gc_deletes must be 5m or more. With less, a late write could bring a deleted row back.")
    return settings


def _flattened(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from ((f"{name}.{rest}", inner) for rest, inner in _flattened(value))
        else:
            yield name, value


def _seconds(duration: str) -> float:
    match = re.fullmatch(r"(\d+) *(ms|s|m|h|d)", duration.strip())
    return int(match[1]) * _SECONDS[match[2]] if match else 0


def _normalized_mappings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Moves every field under `properties`, and refuses what the sink could not work with."""
    bare = {name: value for name, value in given.items() if name not in _ROOT_KEYS and not name.startswith("_")}
    root = {name: value for name, value in given.items() if name not in bare}
    for name in ("properties", "_source", "_meta", "_routing"):
        if not isinstance(root.get(name, {}), Mapping):
            raise invalid("expected keys and values.", name)
    if any(str(value).lower() != _HARMLESS_SOURCE.get(key) for key, value in root.get("_source", {}).items()):
        raise invalid("`cdc verify` needs the whole _source. Leave columns out with `columns`.", "_source")
    if META_KEY in root.get("_meta", {}):
        raise invalid("Headrace keeps its own records under this key. Choose another.", "_meta", META_KEY)
    if str(root.get("_routing", {}).get("required")).lower() == "true":
        raise invalid("a row with nothing to route by is routed by its id. Use the view's `routing` alone.", "_routing")
    if "_doc" in root:
        raise invalid("mappings have no types. Move what is under this key up a level.", "_doc")
    if not isinstance(root.get("dynamic_templates", []), list):
        raise invalid("expected a list.", "dynamic_templates")
    if fields := {**root.pop("properties", {}), **bare}:
        _require_fields(fields)
        root["properties"] = expand(fields)
    return root


def _require_fields(fields: object) -> None:
    if not isinstance(fields, Mapping):
        raise invalid("expected fields by their names under `properties` and `fields`.")
    for name, field in fields.items():
        if not isinstance(field, Mapping):
            raise invalid(f"expected the mapping of the field {name}, such as {{type: keyword}}.")
        _require_fields(field.get("properties", {}))
        _require_fields(field.get("fields", {}))


def _as_json(value: object) -> object:
    """Converts a value as an index's `_meta` will, since YAML also has dates, and keys that are not strings."""
    try:
        return msgspec.json.decode(msgspec.json.encode(value))
    except TypeError:
        raise invalid("expected only what JSON can hold. Quote any key that is not plain text.") from None


JsonObject = Annotated[dict[str, Any], BeforeValidator(_as_json)]


class IndexSettings(ViewSettings):
    """One view in Elasticsearch or OpenSearch."""

    index: str | None = Field(
        None,
        description="The alias to search: up to 200 lower-case letters, digits, `.`, `_` or `-`, starting with a "
        "letter or digit. If left out, the view's name.",
    )
    mappings: Annotated[JsonObject, AfterValidator(_normalized_mappings)] = Field(
        default_factory=dict, description="[Merged over the default mappings](../guides/elasticsearch.md#mappings)."
    )
    settings: Annotated[JsonObject, AfterValidator(_normalized_settings)] = Field(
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
    vectors: Mapping[Name, VectorSettings] = Field(
        {}, description="[Embeddings](../guides/vectors.md) of each row's text, by the name of their field."
    )

    @property
    def used_fields(self) -> tuple[str, ...]:
        embedded = (path[0] for each in self.vectors.values() for path in each.template.paths)
        return (*([self.routing] if self.routing else []), *embedded)

    @property
    def definition(self) -> dict[str, Any]:
        """All that an index is made from. Only a rebuild applies a change to it."""
        given = {name: getattr(self, name) for name in INDEX_KEYS}
        given["vectors"] = {name: each.definition for name, each in self.vectors.items()}
        return self.shaping | {name: value for name, value in given.items() if value}


class ElasticsearchSettings(SinkSettings):
    """An Elasticsearch or OpenSearch cluster, and the views in it."""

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

    _folder: Path = PrivateAttr()

    def model_post_init(self, context: Any, /) -> None:
        self._folder = (context or {}).get("folder") or Path.cwd()

    @property
    def folder(self) -> Path:
        """The pipeline file's, at which a model's relative path starts."""
        return self._folder

    def alias(self, view: str) -> str:
        return self.views[view].index or view

    @property
    def address(self) -> str:
        host, port = self._parts.hostname or "", self._parts.port or (443 if self._parts.scheme == "https" else 80)
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    @property
    def base_url(self) -> str:
        """`url` without its user and password."""
        return f"{self._parts.scheme}://{self.address}{self._parts.path.rstrip('/')}"

    @property
    def login_headers(self) -> dict[str, str]:
        if self.api_key:
            return {"authorization": f"ApiKey {self.api_key.get_secret_value()}"}
        if not self._parts.username:
            return {}
        password = self.password.get_secret_value() if self.password else unquote(self._parts.password or "")
        # In UTF-8, as the servers read it. The libraries take only ASCII or Latin-1.
        login = f"{unquote(self._parts.username)}:{password}".encode(errors="surrogateescape")
        return {"authorization": f"Basic {base64.b64encode(login).decode()}"}

    @property
    def aws_region(self) -> str | None:
        if isinstance(self.aws_iam, AwsIamSettings):
            return self.aws_iam.region
        named = _REGION_IN_HOST.search(self._parts.hostname or "")
        return named[1] if named and self.aws_iam else None

    @property
    def _parts(self) -> SplitResult:
        return urlsplit(self.url.get_secret_value())

    @field_validator("url")
    @classmethod
    def _usable(cls, url: SecretStr) -> SecretStr:
        readable = False
        with suppress(ValueError):
            parts = urlsplit(url.get_secret_value())
            has_server = parts.scheme in ("http", "https") and is_host(parts.hostname or "") and parts.port != 0
            readable = has_server and "@" not in parts.path + parts.query + parts.fragment
        if not readable:
            raise invalid(
                "expected http://host:9200 or https://user:password@host:9200. "
                "Percent-encode any @ : / or #, or use `password`."
            )
        if re.search(r"\.aoss(-fips)?\.", parts.hostname or ""):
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
        parts = self._parts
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
                remedy = "use lower-case letters, digits, '.', '_' or '-' in `index:`."
                raise invalid(f"'{alias}' cannot name an index: {remedy}", "views", view, "index")
            if taken.setdefault(alias, view) != view:
                raise invalid(f"the view {taken[alias]} has the index '{alias}' too.", "views", view, "index")
        return self
