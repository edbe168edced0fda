"""The seam between the two kinds of server: what each one's library and dialect must provide."""

import base64
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self
from urllib.parse import unquote, urlsplit

from cdc.tls import TlsSettings

if TYPE_CHECKING:
    from urllib3 import BaseHTTPResponse, HTTPConnectionPool

    from cdc_elasticsearch.settings import ElasticsearchSettings

REQUEST_SECONDS = 30
TOO_LARGE = 413
OVERLOADED = 429


@dataclass(frozen=True)
class SearchEndpoint:
    scheme: str
    host: str
    port: int
    prefix: str
    headers: Mapping[str, str] = field(repr=False)
    tls: TlsSettings | None
    aws_region: str | None  # if requests are to be signed

    @classmethod
    def of(cls, settings: "ElasticsearchSettings") -> Self:
        parts = urlsplit(settings.url.get_secret_value())
        port = parts.port or (443 if parts.scheme == "https" else 80)
        headers = {}
        if settings.api_key:
            headers["authorization"] = f"ApiKey {settings.api_key.get_secret_value()}"
        elif parts.username:
            password = settings.password.get_secret_value() if settings.password else unquote(parts.password or "")
            # In UTF-8, as the servers read it. The libraries take only ASCII or Latin-1.
            login = f"{unquote(parts.username)}:{password}".encode(errors="surrogateescape")
            headers["authorization"] = f"Basic {base64.b64encode(login).decode()}"
        prefix = parts.path.rstrip("/")
        return cls(parts.scheme, parts.hostname or "", port, prefix, headers, settings.tls, settings.aws_region)

    @property
    def has_api_key(self) -> bool:
        return self.headers.get("authorization", "").startswith("ApiKey")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Unreachable(Exception):
    """No answer came."""


class OtherProduct(Exception):
    """The answer is from another kind of server."""


class Transport(ABC):
    """Imports its library only when it is made, since every command loads the sinks."""

    product: ClassVar[str]
    other_product: ClassVar[str]
    lenient_booleans: ClassVar[bool]  # whether a boolean field takes `ignore_malformed`
    has_built_in_templates: ClassVar[bool]  # for data streams
    flat_field: ClassVar[Mapping[str, Any]]  # the one field that indexes all values of an object

    # A point in time: the paths that open and close one, and the key of its id.
    open_point: ClassVar[str]
    close_point: ClassVar[str]
    point_id: ClassVar[str]

    @abstractmethod
    def __init__(self, address: SearchEndpoint, max_answer_bytes: int | None) -> None:
        """A longer answer is not read, and has the status `TOO_LARGE`."""

    @abstractmethod
    def send(self, method: str, target: str, body: bytes | None, content_type: str) -> tuple[int, bytes]:
        """The status and the untouched body. Never retries: the worker does, with a batch that is still fresh."""


class LimitedPool:
    """Stands in for a library's connection pool. Neither library can stop reading an answer that is too long."""

    def __init__(self, pool: "HTTPConnectionPool", max_bytes: int) -> None:
        self._pool = pool
        self._max_bytes = max_bytes

    def urlopen(self, *arguments: Any, **options: Any) -> "BaseHTTPResponse":
        from urllib3 import HTTPResponse

        options["preload_content"] = False
        response = self._pool.urlopen(*arguments, **options)
        body, status = response.read(self._max_bytes + 1), response.status
        if len(body) > self._max_bytes:
            response.close()
            body, status = b"{}", TOO_LARGE
        response.release_conn()
        return HTTPResponse(body, response.headers, status)
