"""Talks to the search server: plain requests, and the bulk requests whose external versions make writes idempotent."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar
from urllib.parse import quote, urlencode

import msgspec
from msgspec import Struct

from cdc import CdcError, FatalError, ServerWait, TransientError
from cdc.tls import tls_refusal
from cdc_elasticsearch.mappings import Product
from cdc_elasticsearch.settings import ElasticsearchSettings

if TYPE_CHECKING:
    from urllib3 import BaseHTTPResponse, HTTPConnectionPool

REQUEST_SECONDS = 30
TOO_LARGE, OVERLOADED = 413, 429
TRY_SMALLER = (TOO_LARGE, OVERLOADED)

_MIN_SPLIT_BYTES = 1 << 20
_TARGET = b'{"_id":%b%b,"version":%d,"version_type":"%b"}'
_DELETE, _INDEX = b'{"delete":%b}\n' % _TARGET, b'{"index":%b}\n%%b\n' % _TARGET
_NEEDED = "items.*.status,items.*._index,items.*.result,items.*.error"  # of the answer, where no pipeline runs
_ABOUT_THE_SERVER = ("circuit_breaking_exception", "cluster_block_exception", "security_exception")
_encode = msgspec.json.Encoder().encode

T = TypeVar("T")
Body = Mapping[str, Any] | bytes | None


@dataclass
class HttpRefusal(Exception):
    """An error response with a status that the caller asked to handle itself."""

    status: int
    kind: str
    reason: str

    @classmethod
    def of(cls, status: int, error: object) -> Self:
        return cls(status, error.get("type", "") if isinstance(error, dict) else "", describe(error))


class IndexGone(TransientError):
    """The index is deleted or takes no writes. A write may have created an index with its write alias's name."""


class DocumentAddress(Struct, frozen=True, gc=False):
    """A document's id and routing. It takes both to name one, since each shard can hold the same id."""

    id: str
    routing: str | None = None


class BulkAction(Struct, frozen=True, gc=False):
    """An upsert, or with no source a delete. It is idempotent: the server refuses a version that is not newer."""

    address: DocumentAddress
    version: int
    source: bytes | None = None
    version_type: bytes = b"external"

    def lines(self) -> bytes:
        routing = b"" if self.address.routing is None else b',"routing":%b' % _encode(self.address.routing)
        return action_lines(_encode(self.address.id), self.version, self.source, routing, self.version_type)


def action_lines(
    json_id: bytes, version: int, source: bytes | None, routing: bytes = b"", version_type: bytes = b"external"
) -> bytes:
    """One action in the body of a bulk request."""
    if source is None:
        return _DELETE % (json_id, routing, version, version_type)
    return _INDEX % (json_id, routing, version, version_type, source)


class BulkOutcome(Enum):
    """What became of one action."""

    APPLIED = auto()
    OUTDATED = auto()  # the index holds this version or a newer one
    DROPPED = auto()  # by the ingest pipeline
    REJECTED = auto()
    FAILED = auto()  # no fault of the row's, so the whole batch is tried again


class BulkResult(Struct, gc=False, rename={"index": "_index", "id": "_id", "version": "_version"}):
    """The server's answer to one action."""

    status: int
    index: str | None = None
    id: str | None = None
    version: int | None = None
    result: str | None = None
    error: dict[str, Any] | None = None

    @property
    def outcome(self) -> BulkOutcome:
        if self.error is None:
            # A 404 is applied too: the delete of a missing document still leaves its version.
            return BulkOutcome.DROPPED if self.result == "noop" else BulkOutcome.APPLIED
        kind = self.error.get("type")
        if kind == "version_conflict_engine_exception":
            return BulkOutcome.OUTDATED
        # What never reached the index was refused by its alias or its pipeline, and perhaps not for its own sake.
        reached = not (self.index or "").endswith(write_alias(""))
        if self.status == 400 and reached and kind not in ("index_closed_exception", "invalid_index_name_exception"):
            return BulkOutcome.REJECTED
        return BulkOutcome.FAILED

    @property
    def refusal(self) -> HttpRefusal:
        """The error as it may be logged. Most reasons can quote the document, even that of an unavailable shard."""
        full = HttpRefusal.of(self.status, self.error)
        return full if full.kind in _ABOUT_THE_SERVER else HttpRefusal(self.status, full.kind, f"{full.kind}.")


class _BulkResponse(Struct):
    """The body of the answer to a bulk request."""

    items: list[dict[str, BulkResult]]


class SearchClient(ABC):
    """Sends requests to one server, and classifies each failure as transient or fatal.

    A subclass imports its product's library only at the first request, since every command loads the sinks.
    """

    product: ClassVar[Product]

    def __init__(self, settings: ElasticsearchSettings, max_answer_bytes: int | None = None) -> None:
        self.server = f"{self.product} at {settings.address}"
        self._settings = settings
        self._max_answer_bytes = max_answer_bytes

    def limited(self, max_answer_bytes: int) -> Self:
        """A client for which a longer answer is not read, and has the status `TOO_LARGE`."""
        return type(self)(self._settings, max_answer_bytes)

    def bulk(
        self, index: str, actions: Sequence[BulkAction], before_request: Callable[[], None], pipeline: str | None = None
    ) -> list[BulkResult]:
        """Writes through the index's write alias, and returns one result for each action."""
        return self.bulk_lines(index, list(map(BulkAction.lines, actions)), before_request, pipeline)

    def bulk_lines(
        self, index: str, actions: Sequence[bytes], before_request: Callable[[], None], pipeline: str | None = None
    ) -> list[BulkResult]:
        """As `bulk`, for actions that are encoded already."""
        if not actions:
            return []
        before_request()
        body = b"".join(actions)
        query = {"require_alias": "true"} | ({"pipeline": pipeline} if pipeline else {"filter_path": _NEEDED})
        try:
            answer = self.send("POST", f"/{write_alias(index)}/_bulk", body, (400, *TRY_SMALLER), **query)
        except HttpRefusal as refused:
            # From Elasticsearch 9.2, one source that cannot be parsed for the pipeline fails the whole request.
            if refused.status == 400 and not (pipeline and refused.kind == "x_content_parse_exception"):
                raise self.failure(refused) from None
            # A 429 can mean that the request alone is more than the server's heap allows, which waiting won't cure.
            if refused.status == OVERLOADED and (len(actions) == 1 or len(body) < _MIN_SPLIT_BYTES):
                raise self.failure(refused) from None
            if len(actions) > 1:
                halves = actions[: len(actions) // 2], actions[len(actions) // 2 :]
                return [result for half in halves for result in self.bulk_lines(index, half, before_request, pipeline)]
            if refused.status == 400:
                return [BulkResult(400, error={"type": refused.kind, "reason": "The server cannot parse the document"})]
            reason = "The document is larger than the server's http.max_content_length"
            return [BulkResult(400, error={"type": "too_large", "reason": reason})]
        return [result for item in self.decode(answer, _BulkResponse).items for result in item.values()]

    def final_outcome(self, index: str, result: BulkResult) -> BulkOutcome:
        """Raises if the action needs another try."""
        outcome = result.outcome
        # Without its alias, an upsert is refused, and a versioned delete makes an index of the alias's name.
        not_found = outcome is BulkOutcome.FAILED and result.status == 404
        if result.index != index and (not_found or outcome in (BulkOutcome.APPLIED, BulkOutcome.OUTDATED)):
            raise IndexGone(f"The index {index} is gone, or is no longer written to.")
        if outcome is BulkOutcome.FAILED:
            raise self.failure(result.refusal)
        return outcome

    def bulk_delete(
        self, index: str, actions: Sequence[BulkAction], before_request: Callable[[], None] = lambda: None
    ) -> list[BulkResult]:
        """Sends deletes that no change asked for. A rejection is then no row's fault, so it raises."""
        results = self.bulk(index, actions, before_request)
        for result in results:
            if self.final_outcome(index, result) is BulkOutcome.REJECTED:
                raise self.failure(result.refusal)
        return results

    def request(self, method: str, path: str, body: Body = None, expect: tuple[int, ...] = (), **query: Any) -> Any:
        return self.decode(self.send(method, path, body, expect, **query), dict[str, Any])

    def send(self, method: str, path: str, body: Body, expect: tuple[int, ...] = (), **query: Any) -> bytes:
        """A body in `bytes` is lines of JSON. A status in `expect` raises `HttpRefusal`."""
        content_type = "application/x-ndjson" if isinstance(body, bytes) else "application/json"
        data = body if body is None or isinstance(body, bytes) else _encode(body)
        target = f"{path}?{urlencode(query, quote_via=quote)}" if query else path
        with ServerWait(self.server):
            status, answer = self._http(method, target, data, content_type)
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
        if refused.status == 401 and self._settings.api_key:
            remedy = "Correct `api_key`, or make a new one if it has expired or was invalidated."
            return FatalError(f"{self.server} refused the API key.", remedy)
        if refused.status == 401:
            remedy = "Correct them in `url` or `password`, or give an `api_key`."
            return FatalError(f"{self.server} refused the user or password.", remedy)
        if refused.status == 403 and not refused.kind and (self._settings.aws_region or "es:ESHttp" in refused.reason):
            remedy = (
                "Check `aws_iam` and its region, and that the domain's access policy allows es:ESHttp* to our role."
            )
            return FatalError(f"AWS refused a request to {self.server}: {refused.reason}", remedy)
        if refused.kind == "security_exception":
            remedy = "Grant what docs/operations/security.md lists."
            return FatalError(f"{self.server} refused us: {refused.reason}", remedy)
        if refused.status in (400, 405) and refused.kind != "index_closed_exception":
            remedy = "Check `url` and the view's settings."
            return FatalError(f"{self.server} refused a request: {refused.reason}", remedy)
        return TransientError(f"{self.server} answered {refused.status}: {refused.reason}")

    def _other_product(self) -> FatalError:
        other = "OpenSearch" if self.product == "Elasticsearch" else "Elasticsearch"
        remedy = f"If it is {other}, give this sink `type: {other.lower()}`. Otherwise, correct `url`."
        return FatalError(f"The server at {self._settings.address} is not {self.product}.", remedy)

    def _unreachable(self, reason: object) -> CdcError:
        return tls_refusal(self.server, str(reason)) or TransientError(
            f"Cannot reach {self.server}: {str(reason).rpartition(': ')[2]}.",
            "Check that it runs, and the host and port in `url`. It may want https:// or a client certificate.",
        )

    @abstractmethod
    def _http(self, method: str, target: str, body: bytes | None, content_type: str) -> tuple[int, bytes]:
        """The status and the untouched body. Never retries: the worker does, with a batch that is still fresh."""


class ElasticsearchClient(SearchClient):
    """The client for Elasticsearch, on the library of version 8.19, which both 8.x and 9.x servers accept."""

    product = "Elasticsearch"

    @cached_property
    def _library(self) -> Any:
        from elasticsearch import Elasticsearch

        untouched: Any = SimpleNamespace(loads=bytes, dumps=bytes)  # the library's serializers would round numbers
        tls: dict[str, Any] = {"ssl_context": self._settings.tls.context()} if self._settings.tls else {}
        library = Elasticsearch(
            self._settings.base_url,
            headers=self._settings.login_headers,
            request_timeout=REQUEST_SECONDS,
            max_retries=0,
            serializers=dict.fromkeys(("application/json", "application/x-ndjson", "text/*"), untouched),
            **tls,
        )
        if self._max_answer_bytes:
            node: Any = library.transport.node_pool.get()
            node.pool = LimitedPool(node.pool, self._max_answer_bytes)
        return library

    def _http(self, method: str, target: str, body: bytes | None, content_type: str) -> tuple[int, bytes]:
        from elasticsearch import ApiError, TransportError, UnsupportedProductError

        headers = {"accept": "application/json", "content-type": content_type}
        try:
            answer = self._library.perform_request(method, target, headers=headers, body=body)
        except ApiError as error:
            # OpenSearch answers 406 to the media types that this library sends.
            if isinstance(error, UnsupportedProductError) or error.meta.status == 406:
                raise self._other_product() from None
            return error.meta.status, error.body or b""
        except TransportError as error:
            raise self._unreachable(error.errors[0] if error.errors else error.message) from None
        return answer.meta.status, answer.body


@dataclass
class LimitedPool:
    """Wraps a library's connection pool, since neither library can stop reading an answer that is too long."""

    pool: "HTTPConnectionPool"
    max_bytes: int

    def urlopen(self, *arguments: Any, **options: Any) -> "BaseHTTPResponse":
        from urllib3 import HTTPResponse

        options["preload_content"] = False
        response = self.pool.urlopen(*arguments, **options)
        body, status = response.read(self.max_bytes + 1), response.status
        if len(body) > self.max_bytes:
            response.close()
            body, status = b"{}", TOO_LARGE
        response.release_conn()
        return HTTPResponse(body, response.headers, status)


def write_alias(index: str) -> str:
    return f"{index}-write"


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
