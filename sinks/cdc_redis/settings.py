"""What a pipeline file says under a sink of `type: redis`."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator, model_validator
from redis import ConnectionPool, RedisError

from cdc import SinkSettings, ViewSettings
from cdc.config.settings import AnyCase, Name, invalid, is_host
from cdc_redis.template import Template


class RedisViewSettings(ViewSettings):
    form: Annotated[Literal["hash", "json"], AnyCase] = Field("hash", alias="as")
    key: str

    @field_validator("key")
    @classmethod
    def _template(cls, key: str) -> str:
        try:
            Template(key)
        except ValueError as error:
            raise invalid(str(error)) from None
        return key


class RedisSettings(SinkSettings):
    url: SecretStr
    views: Mapping[Name, RedisViewSettings] = Field(min_length=1)

    @field_validator("url")
    @classmethod
    def _readable(cls, url: SecretStr) -> SecretStr:
        try:
            parts = urlsplit(url.get_secret_value())
            # The client would take any other path for database 0, and no host for localhost.
            complete = (parts.path.strip("/") or "0").isdigit() and is_host(parts.hostname or "")
            if (complete or parts.scheme == "unix") and "@" not in parts.query + parts.fragment:
                # Opens no socket, and refuses an unknown ?option.
                ConnectionPool.from_url(url.get_secret_value()).make_connection()
                return url
        except (ValueError, TypeError, RedisError):
            pass
        raise invalid("expected redis://host:6379/0, or with user:password@. Percent-encode any @ : / or #.")

    @model_validator(mode="after")
    def _views_keep_apart(self) -> Self:
        taken: dict[tuple[str, ...], str] = {}
        for name, view in self.views.items():
            if (other := taken.setdefault(Template(view.key).literals, name)) != name:
                raise invalid(
                    f"the view {other} would write the same keys. Give each its own prefix.", "views", name, "key"
                )
        return self
