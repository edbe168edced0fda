"""What a pipeline file says under a sink of `type: webhook`."""

import base64
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Self
from urllib.parse import SplitResult, urlsplit

from pydantic import Field, SecretStr, field_validator, model_validator
from urllib3.util import parse_url

from cdc import SinkSettings, StatelessViewSettings
from cdc.settings import Duration, Name, invalid, is_host
from cdc.tls import TlsSettings

LONGEST_TIMEOUT = timedelta(seconds=30)  # a request and its follow-up must end before the worker counts as hung
_OWN_HEADERS = re.compile(r"webhook-.*|content-(length|type|encoding)|transfer-encoding|connection", re.IGNORECASE)


def _signing_key(secret: SecretStr) -> bytes:
    text = secret.get_secret_value().strip().removeprefix("whsec_").rstrip("=")
    return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)


class WebhookSettings(SinkSettings):
    """An HTTP endpoint, and the changes that are posted to it."""

    url: SecretStr = Field(description="`https://host/path`. Only its host and port are ever shown.")
    secret: SecretStr | None = Field(
        None, description="`whsec_` and a key in base64, to [sign](../guides/webhooks.md#the-receiver) each request."
    )
    headers: Mapping[str, SecretStr] = Field({}, description="More headers, such as `Authorization`.")
    tls: TlsSettings | None = Field(None, description="The certificates for [TLS](../operations/security.md#tls).")
    timeout: Duration = Field(timedelta(seconds=15), description="How long to wait for an answer, up to `30s`.")
    batch_size: int = Field(100, ge=1, le=10_000, description="The most events in one request.")
    views: Mapping[Name, StatelessViewSettings] = Field(min_length=1, description="The changes to post.")

    @property
    def url_parts(self) -> SplitResult:
        return urlsplit(self.url.get_secret_value().strip())

    @property
    def signing_key(self) -> bytes | None:
        return _signing_key(self.secret) if self.secret else None

    @field_validator("url")
    @classmethod
    def _usable_url(cls, url: SecretStr) -> SecretStr:
        with suppress(ValueError):
            parts = urlsplit(text := url.get_secret_value().strip())
            has_server = is_host(parts.hostname or "") and parts.port != 0 and parse_url(text).host
            if parts.scheme in ("http", "https") and has_server and not re.search(r"[\s#\\]", text):
                return url
        raise invalid("expected https://host/path or http://host/path. Percent-encode any space, # or \\ in it.")

    @field_validator("secret")
    @classmethod
    def _usable_secret(cls, secret: SecretStr) -> SecretStr:
        with suppress(ValueError):
            if _signing_key(secret):
                return secret
        raise invalid("expected whsec_ and a key in base64. To make one: echo whsec_$(openssl rand -base64 32)")

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        for name, value in self.headers.items():
            if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
                raise invalid("a header's name is letters, digits and '-'.", "headers", name)
            if _OWN_HEADERS.fullmatch(name):
                raise invalid("Headrace sets this header itself.", "headers", name)
            if not re.fullmatch(r"[ -~]*", value.get_secret_value().strip()):
                raise invalid("a header's value is one line of ASCII.", "headers", name)
            if name.lower() == "authorization" and self.url_parts.username is not None:
                raise invalid("`url` has a login too. Keep one.", "headers", name)
        if self.tls and self.url_parts.scheme != "https":
            raise invalid("this would not be used: start `url` with https://.", "tls")
        if self.timeout > LONGEST_TIMEOUT:
            raise invalid("the most is 30s. Have the receiver queue its work, or lower `batch_size`.", "timeout")
        return self
