"""Writes changes as bulk requests with external versions, and classes the answer to each."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any

import msgspec

from cdc import Batch, Change, Rejection, Schema, TransientError
from cdc.rows import KeyText, decode_row
from cdc_elasticsearch.client import Client, Refused, describe
from cdc_elasticsearch.mappings import renamed_fields

MAX_ID_BYTES = 512
_HASHED = "sha256:"
_ANSWER = "items.*._index,items.*.status,items.*.error"


class Outcome(Enum):
    APPLIED = auto()
    OUTDATED = auto()
    REJECTED = auto()
    FAILED = auto()  # no fault of the row's, so the whole batch is tried again


def classify(status: int, error: Mapping[str, Any] | None) -> Outcome:
    if error is None:
        return Outcome.APPLIED  # a 404 too: the delete of a missing document still leaves its version
    if error.get("type") == "version_conflict_engine_exception":
        return Outcome.OUTDATED
    if status == 400 and error.get("type") not in ("index_closed_exception", "invalid_index_name_exception"):
        return Outcome.REJECTED
    return Outcome.FAILED


def document_id(key_text: str) -> str:
    """Hashed where Elasticsearch would refuse it, and where it could be taken for a hashed one."""
    encoded = key_text.encode()
    if 0 < len(encoded) <= MAX_ID_BYTES and not key_text.startswith(_HASHED):
        return key_text
    return _HASHED + hashlib.sha256(encoded).hexdigest()


class Documents:
    """Turns the changes of one schema into lines of a bulk request."""

    def __init__(self, schema: Schema) -> None:
        self._key_text = KeyText(schema)
        self._renamed = renamed_fields(schema.columns)

    def id(self, key: bytes) -> str:
        return document_id(self._key_text(key))

    def source(self, row: bytes) -> bytes:
        if not self._renamed:
            return row
        return msgspec.json.encode({self._renamed.get(name, name): value for name, value in decode_row(row).items()})

    def lines(self, change: Change) -> bytes:
        target = b'{"_id":%b,"version":%d,"version_type":"external"}' % (
            msgspec.json.encode(self.id(change.key)),
            change.version,
        )
        if change.row is None:
            return b'{"delete":%b}\n' % target
        return b'{"index":%b}\n%b\n' % (target, self.source(change.row))


class IndexGone(TransientError):
    pass


def write(
    client: Client, alias: str, index: str, batch: Batch, documents: Callable[[Schema], Documents]
) -> list[Rejection]:
    """`alias` is the write alias of `index`."""

    def send(changes: Sequence[Change], lines: Sequence[bytes]) -> list[Rejection]:
        batch.require_fresh()
        try:
            body = b"".join(lines)
            answer = client.request(
                "POST", f"/{alias}/_bulk", body, expect=(413, 429), require_alias="true", filter_path=_ANSWER
            )
        except Refused as refused:
            # A 429 can mean that the request alone is more than the server's heap allows, which waiting won't cure.
            if refused.status == 429 and (len(changes) == 1 or len(body) < 1 << 20):
                raise client.failure(refused) from None
            if len(changes) == 1:
                return [Rejection(changes[0], "The document is larger than the server's http.max_content_length.")]
            half = len(changes) // 2
            return send(changes[:half], lines[:half]) + send(changes[half:], lines[half:])
        return _rejections(client, index, changes, answer["items"])

    return send(batch.changes, [documents(change.schema).lines(change) for change in batch.changes])


def _rejections(client: Client, index: str, changes: Sequence[Change], items: Sequence[Any]) -> list[Rejection]:
    rejections = []
    for change, item in zip(changes, items, strict=True):
        result = item["index" if change.row else "delete"]
        # Without its alias, an upsert is refused, and a versioned delete makes an index of the alias's name.
        if result["_index"] != index and ("error" not in result or result["status"] in (404, 409)):
            raise IndexGone(f"The index {index} is gone, or is no longer written to.")
        error = result.get("error")
        outcome = classify(result["status"], error)
        # An item that never reached the index was refused for its alias's sake, not for its own.
        if outcome is Outcome.FAILED or result["_index"] != index:
            raise client.failure(Refused(result["status"], error.get("type", ""), describe(error)))
        if outcome is Outcome.REJECTED:
            rejections.append(Rejection(change, describe(error)))
    return rejections
