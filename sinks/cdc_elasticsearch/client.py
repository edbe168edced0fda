"""The one seam to the search server: a request in, JSON out, and failures classed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

from elasticsearch import ApiError, Elasticsearch, TransportError

from cdc import CdcError, FatalError, TransientError

REQUEST_SECONDS = 30


@dataclass
class Refused(Exception):
    """An answer with a status that the caller asked to see."""

    status: int
    kind: str
    reason: str


class Client:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        host = parts.netloc.rpartition("@")[2]
        port = "" if parts.port else ":443" if parts.scheme == "https" else ":80"
        self.server = f"Elasticsearch at {host}{port}"
        self._client = Elasticsearch(
            f"{parts.scheme}://{host}{port}{parts.path}",
            basic_auth=(unquote(parts.username), unquote(parts.password or "")) if parts.username else None,
            request_timeout=REQUEST_SECONDS,
            max_retries=0,  # the worker retries, with a batch that is still fresh
        )

    def request(
        self,
        method: str,
        path: str,
        body: Mapping[str, Any] | bytes | None = None,
        *,
        expect: tuple[int, ...] = (),
        **parameters: str,
    ) -> Any:
        """`bytes` are lines of JSON. A status in `expect` raises `Refused`."""
        content = "application/x-ndjson" if isinstance(body, bytes) else "application/json"
        headers = {"accept": "application/json", "content-type": content}
        try:
            return self._client.perform_request(method, path, params=parameters, headers=headers, body=body).body
        except ApiError as error:
            details = error.body.get("error") if isinstance(error.body, dict) else None
            kind = details.get("type", "") if isinstance(details, dict) else ""
            refused = Refused(error.meta.status, kind, describe(details or error.message))
            raise (refused if refused.status in expect else self.failure(refused)) from None
        except TransportError as error:
            cause = str(error.errors[0] if error.errors else error.message).rpartition(": ")[2]
            raise TransientError(
                f"Cannot reach {self.server}: {cause}.", "Check that it is running, and the host and port in `url`."
            ) from None

    def failure(self, refused: Refused) -> CdcError:
        if refused.status == 401:
            return FatalError(f"{self.server} refused the user or password.", "Correct them in `url`.")
        if refused.kind == "security_exception":
            return FatalError(f"{self.server} refused us: {refused.reason}", "Grant what docs/operations.md lists.")
        if refused.status in (200, 400, 405) and refused.kind != "index_closed_exception":
            return FatalError(
                f"{self.server} refused a request: {refused.reason}", "Check `url` and the view's settings."
            )
        return TransientError(f"{self.server} answered {refused.status}: {refused.reason}")


def describe(error: object) -> str:
    """The server's own reason, with its causes."""
    if not isinstance(error, dict):
        return str(error)
    cause = f" Caused by {describe(error['caused_by'])}" if "caused_by" in error else ""
    return f"{error.get('type')}: {error.get('reason')}.{cause}"
