"""Sends writes as bulk requests with external versions, and classes the answer to each."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any

import msgspec
from msgspec import Struct

from cdc import TransientError
from cdc_elasticsearch.client import HttpRefusal, SearchClient
from cdc_elasticsearch.documents import DocumentAddress
from cdc_elasticsearch.indexes import write_alias
from cdc_elasticsearch.transport import OVERLOADED, TOO_LARGE

_MIN_SPLIT_BYTES = 1 << 20
_TARGET = b'{"_id":%b%b,"version":%d,"version_type":"%b"}'
_DELETE, _INDEX = b'{"delete":%b}\n' % _TARGET, b'{"index":%b}\n%%b\n' % _TARGET
_ABOUT_THE_SERVER = ("circuit_breaking_exception", "cluster_block_exception", "security_exception")
_encode = msgspec.json.Encoder().encode


class BulkOutcome(Enum):
    APPLIED = auto()
    OUTDATED = auto()
    DROPPED = auto()  # by the ingest pipeline
    REJECTED = auto()
    FAILED = auto()  # no fault of the row's, so the whole batch is tried again


class IndexGone(TransientError):
    """The write may have left a stray index under its alias's name."""


class BulkAction(Struct, frozen=True, gc=False):
    """An upsert, or with no source a delete."""

    place: DocumentAddress
    version: int
    source: bytes | None = None
    version_type: bytes = b"external"

    def lines(self) -> bytes:
        routing = b"" if self.place.routing is None else b',"routing":%b' % _encode(self.place.routing)
        target = _encode(self.place.id), routing, self.version, self.version_type
        return _DELETE % target if self.source is None else _INDEX % (*target, self.source)


class BulkResult(Struct, gc=False, rename={"index": "_index", "id": "_id", "version": "_version"}):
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
    def may_pass(self) -> bool:
        """Whether it failed for the server's state, whatever the cause that it gives."""
        return self.status in (401, 403, 408, OVERLOADED, 502, 503, 504)

    @property
    def refusal(self) -> HttpRefusal:
        """For the log. Most reasons can quote the document, even that of a shard which is away."""
        refused = HttpRefusal.of(self.status, self.error)
        return (
            refused if refused.kind in _ABOUT_THE_SERVER else HttpRefusal(self.status, refused.kind, f"{refused.kind}.")
        )


class _BulkResponse(Struct):
    items: list[dict[str, BulkResult]]


def send(
    client: SearchClient,
    index: str,
    writes: Sequence[BulkAction],
    before_request: Callable[[], None] = lambda: None,
    pipeline: str | None = None,
) -> list[BulkResult]:
    """Through the index's write alias. One result for each write."""
    if not writes:
        return []
    before_request()
    body = b"".join(map(BulkAction.lines, writes))
    query = {"require_alias": "true"} | ({"pipeline": pipeline} if pipeline else {})
    try:
        answer = client.send("POST", f"/{write_alias(index)}/_bulk", body, (400, TOO_LARGE, OVERLOADED), query)
    except HttpRefusal as refused:
        # From Elasticsearch 9.2, one source that cannot be parsed for the pipeline fails the whole request.
        if refused.status == 400 and not (pipeline and refused.kind == "x_content_parse_exception"):
            raise client.failure(refused) from None
        # A 429 can mean that the request alone is more than the server's heap allows, which waiting won't cure.
        if refused.status == OVERLOADED and (len(writes) == 1 or len(body) < _MIN_SPLIT_BYTES):
            raise client.failure(refused) from None
        if len(writes) == 1 and refused.status == 400:
            return [BulkResult(400, error={"type": refused.kind, "reason": "The server cannot parse the document"})]
        if len(writes) == 1:
            error = {"type": "too_large", "reason": "The document is larger than the server's http.max_content_length"}
            return [BulkResult(400, error=error)]
        halves = writes[: len(writes) // 2], writes[len(writes) // 2 :]
        return [result for half in halves for result in send(client, index, half, before_request, pipeline)]
    return [result for item in client.decode(answer, _BulkResponse).items for result in item.values()]


def all_applied(index: str, results: Sequence[BulkResult]) -> bool:
    """Whether `settle` would give `APPLIED` for each."""
    return all(each.error is None and each.index == index and each.result != "noop" for each in results)


def settle(client: SearchClient, index: str, result: BulkResult) -> BulkOutcome:
    """Raises unless the write needs no second try."""
    outcome = result.outcome
    # Without its alias, an upsert is refused, and a versioned delete makes an index of the alias's name.
    unaliased = outcome in (BulkOutcome.APPLIED, BulkOutcome.OUTDATED) or (
        outcome is BulkOutcome.FAILED and result.status == 404
    )
    if result.index != index and unaliased:
        raise IndexGone(f"The index {index} is gone, or is no longer written to.")
    if outcome is BulkOutcome.FAILED:
        raise client.failure(result.refusal)
    return outcome


def delete(
    client: SearchClient, index: str, writes: Sequence[BulkAction], before_request: Callable[[], None] = lambda: None
) -> list[BulkResult]:
    """For deletes that are our own doing, and so can be no row's fault."""
    results = send(client, index, writes, before_request)
    for result in results:
        if settle(client, index, result) is BulkOutcome.REJECTED:
            raise client.failure(result.refusal)
    return results
