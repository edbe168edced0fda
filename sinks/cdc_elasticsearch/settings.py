"""What a pipeline file says under a sink of `type: elasticsearch` or `opensearch`."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

import msgspec
from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, field_validator, model_validator

from cdc import SinkSettings, ViewSettings
from cdc.config.settings import Name, invalid, is_host
from cdc_elasticsearch import index_settings, overrides


def _as_json(value: object) -> object:
    """As it will come back from an index's `_meta`: YAML also has dates, and keys that are no strings."""
    try:
        return msgspec.json.decode(msgspec.json.encode(value))
    except TypeError:
        raise invalid("expected only what JSON can hold. Quote any key that is not plain text.") from None


JsonObject = Annotated[dict[str, Any], BeforeValidator(_as_json)]


class IndexSettings(ViewSettings):
    index: str | None = None
    mappings: Annotated[JsonObject, AfterValidator(overrides.normalized)] = Field(default_factory=dict)
    settings: Annotated[JsonObject, AfterValidator(index_settings.normalized)] = Field(default_factory=dict)
    routing: str | None = Field(None, min_length=1)
    pipeline: str | None = Field(None, min_length=1)

    @property
    def definition(self) -> dict[str, Any]:
        """All that an index is made from. Only a rebuild applies a change to it."""
        own = {
            name: value for name in ("mappings", "settings", "routing", "pipeline") if (value := getattr(self, name))
        }
        return self.shaping | own


class ElasticsearchSettings(SinkSettings):
    url: SecretStr
    views: Mapping[Name, IndexSettings] = Field(min_length=1)

    def alias(self, view: str) -> str:
        return self.views[view].index or view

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
        raise invalid("expected http://host:9200 or https://user:password@host:9200. Percent-encode any @ : / or #.")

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
