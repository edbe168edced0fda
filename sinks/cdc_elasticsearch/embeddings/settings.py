"""What a pipeline file says under a view's `vectors`."""

import re
from contextlib import suppress
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import ConfigDict, Field, SecretStr, field_validator, model_validator

from cdc import Settings
from cdc.settings import invalid, is_host
from cdc_elasticsearch.embeddings.text import TextTemplate

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


class ModelChoice(NamedTuple):
    """The settings that decide which vectors a text gets."""

    model: str
    revision: str | None
    url: str | None
    dimensions: int | None
    passage_bytes: int

    @property
    def is_folder(self) -> bool:
        return self.url is None and self.model.startswith((".", "/"))


class VectorSettings(Settings):
    """One [embedding](../guides/vectors.md) of each row's text."""

    model_config = ConfigDict(title="Vector")

    text: str = Field(description="What to embed, with columns in braces: `{name}. {category.name}`.")
    model: str = Field(
        min_length=1,
        description="A name on Hugging Face, or a folder that starts with `.` or `/`. With `url`, the service's name "
        "for its model.",
    )
    revision: str | None = Field(
        None,
        min_length=1,
        description="A commit, tag or branch on Hugging Face. For a service it is any label: change it to embed all "
        "rows again.",
    )
    url: str | None = Field(None, description="An OpenAI-compatible service, such as `https://api.openai.com/v1`.")
    api_key: SecretStr | None = Field(None, exclude=True, description="The service's key.")
    dimensions: int | None = Field(None, ge=1, description="The length of vector to ask the service for.")
    passage_bytes: int = Field(1000, ge=100, le=100_000, description="The most text in one of a service's passages.")

    @property
    def choice(self) -> ModelChoice:
        return ModelChoice(self.model, self.revision, self.url, self.dimensions, self.passage_bytes)

    @property
    def template(self) -> TextTemplate:
        return TextTemplate(self.text)

    @property
    def definition(self) -> dict[str, Any]:
        """What an index stores of these settings, which is never the key."""
        return self.model_dump(exclude_defaults=True)

    @field_validator("text")
    @classmethod
    def _usable_template(cls, text: str) -> str:
        try:
            TextTemplate(text)
        except ValueError as error:
            raise invalid(str(error)) from None
        return text

    @field_validator("url")
    @classmethod
    def _usable_url(cls, url: str) -> str:
        with suppress(ValueError):
            parts = urlsplit(url := url.strip())
            has_server = parts.scheme in ("http", "https") and is_host(parts.hostname or "") and parts.port != 0
            if has_server and not re.search(r"[\s#?@\\]", url):  # the index stores it, so it must hold no secret
                return url.rstrip("/").removesuffix("/embeddings")
        raise invalid(
            "expected https://host/v1 or http://host/v1, with no login and no query. A key goes in `api_key`."
        )

    @field_validator("api_key")
    @classmethod
    def _usable_key(cls, api_key: SecretStr) -> SecretStr:
        if not re.fullmatch(r"[!-~]+", text := api_key.get_secret_value().strip()):  # it goes into a header
            raise invalid("expected one word of ASCII.")
        return SecretStr(text)

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.url:
            return self
        for name in ("api_key", "dimensions", "passage_bytes"):
            if name in self.model_fields_set:
                raise invalid("this is for a service. Give its `url`.", name)
        if self.choice.is_folder and self.revision:
            raise invalid("a folder has no revisions. Its files tell when it has changed.", "revision")
        if not (self.choice.is_folder or _HUB_NAME.fullmatch(self.model)):
            raise invalid("expected OWNER/NAME on Hugging Face, or a folder that starts with . or /.", "model")
        return self
