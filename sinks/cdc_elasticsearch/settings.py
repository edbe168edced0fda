"""What a pipeline file says under a sink of `type: elasticsearch`."""

import re
from collections.abc import Mapping
from typing import Self
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator, model_validator

from cdc import SinkSettings, ViewSettings
from cdc.config.settings import Name, invalid, is_host


class IndexSettings(ViewSettings):
    index: str | None = None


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
