"""What a pipeline file says under a sink of `type: redis`."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Self
from urllib.parse import parse_qs, urlsplit

import msgspec
from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, field_validator, model_validator
from redis import ConnectionPool, RedisError

from cdc import Settings, SinkSettings, ViewSettings
from cdc.settings import TEXT, AlsoWritten, AnyCase, Duration, Name, invalid, is_host
from cdc.tls import TlsSettings
from cdc_redis.contributions import BOOKKEEPING_PREFIX, ContributionBuilder, Form, KeyTemplate

_SENTINEL_PORT = 26379
_FORMS_OF: dict[str, tuple[Form, ...]] = {
    "member": ("set", "sorted_set"),
    "score": ("sorted_set",),
    "count": ("aggregate",),
    "sum": ("aggregate",),
    "ttl": ("hash", "json"),
    "expires_at": ("hash", "json"),
}
_EXAMPLES_OF_REQUIRED = {"member": '"{id}"', "score": "COLUMN"}


def _template(text: str) -> str:
    try:
        KeyTemplate(text)
    except ValueError as error:
        raise invalid(str(error)) from None
    return text


TemplateText = Annotated[str, AfterValidator(_template)]


class RedisViewSettings(ViewSettings):
    """One view in Redis."""

    form: Annotated[Form, AnyCase] = Field(
        "hash", alias="as", description="[What a key holds](../guides/redis.md#settings)."
    )
    key: TemplateText = Field(description="A [template](../guides/redis.md#templates) for each row's key.")
    member: TemplateText | None = Field(
        None, description="Required for `set` and `sorted_set`: a template for each row's member."
    )
    score: str | None = Field(None, description="Required for `sorted_set`: a column of numbers, dates or timestamps.")
    count: str | None = Field(None, description="For `aggregate`: the field that holds the number of rows.")
    sum: Mapping[str, str] = Field(
        {}, description="For `aggregate`: `{FIELD: COLUMN}`. An aggregate needs `count`, `sum` or both."
    )
    ttl: Duration | None = Field(
        None, description="For `hash` and `json`: how long a key lives after its row's last change."
    )
    expires_at: str | None = Field(
        None,
        description="For `hash` and `json`: a column of dates or timestamps, at which each row's key "
        "[expires](../guides/redis.md#expiry).",
    )
    adopt: bool = Field(
        False,
        description="Lets the view overwrite and remove [keys under its "
        "template](../guides/redis.md#which-keys-are-a-views) that it did not write.",
    )

    @model_validator(mode="after")
    def _fits_the_form(self) -> Self:
        for name, forms in _FORMS_OF.items():
            given = name in self.model_fields_set
            if given and self.form not in forms:
                raise invalid(f"this is for `as: {'` or `as: '.join(forms)}`, and the view is a {self.form}.", name)
            if not given and self.form in forms and name in _EXAMPLES_OF_REQUIRED:
                raise invalid(f"a {self.form} needs `{name}: {_EXAMPLES_OF_REQUIRED[name]}`.", "as")
        if self.form == "aggregate" and self.count is None and not self.sum:
            raise invalid("an aggregate needs `count: FIELD`, `sum: {FIELD: COLUMN}`, or both.", "as")
        if self.form == "invalidate" and (needless := self.model_fields_set & {"columns", "adopt"}):
            raise invalid("`as: invalidate` writes nothing, so this would have no effect.", min(needless))
        if self.count in self.sum:
            raise invalid("`count` has this field already. Give the sum another name.", "sum", self.count or "")
        if KeyTemplate(self.key).literals[0].startswith(BOOKKEEPING_PREFIX):
            raise invalid(f"keys that start with {BOOKKEEPING_PREFIX} are kept for bookkeeping.", "key")
        return self

    def contribution_builder(self) -> ContributionBuilder:
        counts = self.count is not None
        return ContributionBuilder(self.form, self.key, self.member, self.score, counts, self.sum, self.expires_at)

    @property
    def used_fields(self) -> tuple[str, ...]:
        templated = KeyTemplate(self.key).columns + KeyTemplate(self.member or "").columns
        return (*templated, *filter(None, [self.score, self.expires_at]), *self.sum.values())

    @property
    def unique_fields(self) -> tuple[str, ...]:
        return tuple(KeyTemplate(self.key).columns) if self.form in ("hash", "json") else ()

    @property
    def definition(self) -> bytes:
        """All that decides what the view holds. The scripts read `as`, `count` and `ttl_ms` from it."""
        parts = {
            "as": self.form,
            "key": self.key,
            "member": self.member,
            "score": self.score,
            "count": self.count,
            "sum": dict(self.sum) or None,
            "ttl_ms": self.ttl and round(self.ttl.total_seconds() * 1000),
            "expires_at": self.expires_at,
            "shaping": self.shaping or None,
        }
        return msgspec.json.encode({name: part for name, part in parts.items() if part is not None}, order="sorted")


def _sentinel_address(text: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{text.strip()}")
        if parts.netloc == text.strip() and "@" not in text and is_host(parts.hostname or "") and parts.port != 0:
            return parts.hostname or "", parts.port or _SENTINEL_PORT
    raise invalid("expected host:port for each Sentinel, with no user or password.", "hosts")


class SentinelSettings(Settings):
    """The Sentinels that know the primary."""

    hosts: Annotated[
        tuple[str, ...],
        BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value),
        Field(min_length=1),
        AlsoWritten(TEXT),
    ] = Field(
        description="Joined by commas, if text. The default port is 26379. The first to know the primary is believed."
    )
    user: str | None = Field(None, description="The Sentinels' own user. The login of Redis is never sent to them.")
    password: SecretStr | None = Field(None, description="The Sentinels' own password.")

    @property
    def addresses(self) -> list[tuple[str, int]]:
        return [_sentinel_address(host) for host in self.hosts]

    @model_validator(mode="after")
    def _complete(self) -> Self:
        for host in self.hosts:
            _sentinel_address(host)
        if self.user and not self.password:
            raise invalid("a user needs a `password`.", "user")
        return self


class RedisSettings(SinkSettings):
    """A Redis server, and the views in it."""

    url: SecretStr = Field(
        description="`redis://user:password@host:6379/0`, `rediss://` for TLS, or `unix:///path`, with redis-py's "
        "`?options`. Redis 7 or later, with no `allkeys-*` eviction policy. For a "
        "[Cluster](../guides/redis.md#cluster), any of its nodes."
    )
    password: SecretStr | None = Field(
        None,
        description="The password, if `url` has none. It takes [any character](../operations/security.md#secrets) as "
        "it is.",
    )
    tls: TlsSettings | None = Field(None, description="The certificates for [TLS](../operations/security.md#tls).")
    sentinel: SentinelSettings | None = Field(
        None, description="[The Sentinels](../operations/security.md#redis-sentinel) that know the primary."
    )
    views: Mapping[Name, RedisViewSettings] = Field(min_length=1, description="The families of keys.")

    @property
    def primary_name(self) -> str:
        """With Sentinel, what stands in place of the host. Its letter case counts."""
        return urlsplit(self.url.get_secret_value()).netloc.rpartition("@")[2]

    @property
    def stored_views(self) -> dict[str, RedisViewSettings]:
        return {name: view for name, view in self.views.items() if view.form != "invalidate"}

    @field_validator("url")
    @classmethod
    def _readable(cls, url: SecretStr) -> SecretStr:
        with suppress(ValueError, TypeError, RedisError):
            parts = urlsplit(url.get_secret_value())
            # The client would take any other path for database 0, and no host for localhost.
            complete = (parts.path.strip("/") or "0").isdigit() and is_host(parts.hostname or "")
            if (complete or parts.scheme == "unix") and "@" not in parts.query + parts.fragment:
                # Opens no socket, and refuses an unknown ?option.
                ConnectionPool.from_url(url.get_secret_value()).make_connection()
                return url
        raise invalid(
            "expected redis://host:6379/0, or with user:password@. Percent-encode any @ : / or #, or use `password`."
        )

    @model_validator(mode="after")
    def _fits_the_url(self) -> Self:
        parts = urlsplit(self.url.get_secret_value())
        options = parse_qs(parts.query)
        if self.password and (parts.password or "password" in options):
            raise invalid("`url` has a password too. Keep one.", "password")
        if self.tls and parts.scheme != "rediss":
            raise invalid("this would not be used: start `url` with rediss://.", "tls")
        if self.tls and options.keys() & {"ssl_cert_reqs", "ssl_check_hostname"}:
            raise invalid("this always verifies the server. Remove ssl_cert_reqs and ssl_check_hostname.", "tls")
        if self.sentinel and (parts.scheme == "unix" or ":" in self.primary_name):
            raise invalid("with `sentinel`, write the primary's name for host and port: redis://mymaster/0.", "url")
        return self

    @model_validator(mode="after")
    def _views_keep_apart(self) -> Self:
        taken: dict[tuple[str, ...], str] = {}
        for name, view in self.views.items():
            other = taken.setdefault(tuple(KeyTemplate(view.key).literals), name)
            if other != name and {view.form, self.views[other].form} != {"invalidate"}:
                message = f"the view {other} would write the same keys. Give each its own prefix."
                raise invalid(message, "views", name, "key")
        return self
