"""Talks to the search server: a request in, JSON out, and failures classed."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import msgspec

from cdc import CdcError, FatalError, TransientError
from cdc.tls import tls_refusal
from cdc_elasticsearch.transport import OtherProduct, SearchEndpoint, Transport, Unreachable

T = TypeVar("T")
Body = Mapping[str, Any] | bytes | None


@dataclass
class HttpRefusal(Exception):
    """An answer with a status that the caller asked to see."""

    status: int
    kind: str
    reason: str

    @classmethod
    def of(cls, status: int, error: object) -> "HttpRefusal":
        return cls(status, error.get("type", "") if isinstance(error, dict) else "", describe(error))


class SearchClient:
    def __init__(self, address: SearchEndpoint, dialect: type[Transport], max_answer_bytes: int | None = None) -> None:
        self.server = f"{dialect.product} at {address}"
        self.dialect = dialect
        self._address = address
        self._max_answer_bytes = max_answer_bytes

    def limited(self, max_answer_bytes: int) -> "SearchClient":
        return SearchClient(self._address, self.dialect, max_answer_bytes)

    def request(self, method: str, path: str, body: Body = None, *, expect: tuple[int, ...] = (), **query: str) -> Any:
        """`bytes` are lines of JSON. A status in `expect` raises `HttpRefusal`."""
        return self.decode(self.send(method, path, body, expect, query), dict[str, Any])

    def send(self, method: str, path: str, body: Body, expect: tuple[int, ...], query: Mapping[str, str]) -> bytes:
        content_type = "application/x-ndjson" if isinstance(body, bytes) else "application/json"
        data = body if body is None or isinstance(body, bytes) else msgspec.json.encode(body)
        target = f"{path}?{urlencode(query, quote_via=quote)}" if query else path
        try:
            status, answer = self._transport.send(method, target, data, content_type)
        except Unreachable as error:
            raise tls_refusal(self.server, str(error)) or TransientError(
                f"Cannot reach {self.server}: {str(error).rpartition(': ')[2]}.",
                "Check that it runs, and the host and port in `url`. It may want https:// or a client certificate.",
            ) from None
        except OtherProduct:
            raise self._other_product() from None
        if status < 300:
            return answer
        refused = HttpRefusal.of(status, _error_in(answer))
        raise refused if status in expect else self.failure(refused)

    def decode(self, answer: bytes, shape: type[T]) -> T:
        try:
            return msgspec.json.decode(answer, type=shape)
        except msgspec.DecodeError:
            raise self._other_product() from None

    def failure(self, refused: HttpRefusal) -> CdcError:
        if refused.status == 401 and self._address.has_api_key:
            remedy = "Correct `api_key`, or make a new one if it has expired or was invalidated."
            return FatalError(f"{self.server} refused the API key.", remedy)
        if refused.status == 403 and not refused.kind and (self._address.aws_region or "es:ESHttp" in refused.reason):
            return FatalError(
                f"AWS refused a request to {self.server}: {refused.reason}",
                "Check `aws_iam` and its region, and that the domain's access policy allows es:ESHttp* to our role.",
            )
        if refused.status == 401:
            return FatalError(
                f"{self.server} refused the user or password.",
                "Correct them in `url` or `password`, or give an `api_key`.",
            )
        if refused.kind == "security_exception":
            return FatalError(
                f"{self.server} refused us: {refused.reason}", "Grant what docs/operations/security.md lists."
            )
        if refused.status in (400, 405) and refused.kind != "index_closed_exception":
            return FatalError(
                f"{self.server} refused a request: {refused.reason}", "Check `url` and the view's settings."
            )
        return TransientError(f"{self.server} answered {refused.status}: {refused.reason}")

    def _other_product(self) -> FatalError:
        other = self.dialect.other_product
        return FatalError(
            f"The server at {self._address} is not {self.dialect.product}.",
            f"If it is {other}, give this sink `type: {other.lower()}`. Otherwise, correct `url`.",
        )

    @cached_property
    def _transport(self) -> Transport:
        return self.dialect(self._address, self._max_answer_bytes)


def describe(error: object) -> str:
    """The server's own reason, with its causes."""
    if not isinstance(error, dict):
        return str(error)
    cause = f" Caused by {describe(error['caused_by'])}" if "caused_by" in error else ""
    return f"{error.get('type')}: {error.get('reason')}.{cause}"


def _error_in(answer: bytes) -> object:
    with suppress(msgspec.DecodeError, KeyError):  # a proxy may answer anything
        return msgspec.json.decode(answer, type=dict[str, Any])["error"]
    # Where AWS refuses a signature, the lines after its first quote our headers, with the session's token.
    return answer[:400].decode(errors="replace").partition("\\n")[0]
