"""Writes through a view's ingest pipeline."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Raw, Struct

from cdc import FatalError
from cdc.rows import decode_row
from cdc_elasticsearch import bulk
from cdc_elasticsearch.bulk import BulkAction, BulkOutcome, BulkResult
from cdc_elasticsearch.client import HttpRefusal, SearchClient, describe
from cdc_elasticsearch.documents import DocumentAddress
from cdc_elasticsearch.indexes import write_alias

# JOINED: A view's ingest pipeline: what it makes of rows, and what it must not do to them.

_MISSING = re.compile(
    r"\w+: (pipeline (with id )?\[.*\] (does not exist|could not be loaded)|Pipeline processor configured for non-)"
)
_SIMULATED_BYTES = 1 << 20
_UNREADABLE = "unreadable_source"

Document = tuple[DocumentAddress, bytes]  # with its source


class _Made(Struct, rename=lambda name: f"_{name}"):
    index: str | None
    id: str | None
    source: Raw
    routing: str | None = None


class _Simulated(Struct):
    doc: _Made | None = None
    error: dict[str, Any] | None = None


class _SimulateResponse(Struct):
    docs: list[_Simulated | None]


class IngestPipeline:
    def __init__(self, client: SearchClient, name: str, index: str) -> None:
        self._client = client
        self._name = name
        self._index = index
        self._alias = write_alias(index)

    def write(self, writes: Sequence[BulkAction], before_request: Callable[[], None]) -> list[BulkResult]:
        """One result for each, in their order. Those that a processor fails on are rejected."""
        upserts = {at: (write.place, write.source) for at, write in enumerate(writes) if write.source is not None}
        # A pipeline that diverts every document is stopped before it has written one.
        self._simulate([document for document in islice(upserts.values(), 1) if len(document[1]) < _SIMULATED_BYTES])
        results = self._in_order(writes, bulk.send(self._client, self._index, writes, before_request, self._name))
        for at in upserts:
            self._require_undiverted(writes[at], results[at])

        # A processor's failure has any status, often 500, and no mark. It is the row's fault if it can be repeated.
        doubtful = [at for at in upserts if results[at].outcome is BulkOutcome.FAILED and not results[at].may_pass]
        innocent = []
        for at, again in zip(doubtful, self._simulate([upserts[at] for at in doubtful]), strict=True):
            if again.error and again.error["type"] in (_UNREADABLE, (results[at].error or {})["type"]):
                results[at] = BulkResult(400, error=results[at].error)
            else:
                innocent.append(at)
        if len(innocent) < len(doubtful):  # OpenSearch can fail all documents for the sake of one
            for at, result in zip(innocent, self.write([writes[at] for at in innocent], before_request), strict=True):
                results[at] = result
        return results

    def sources(self, documents: Sequence[Document]) -> list[bytes | None]:
        """What each would be stored as. None if it is dropped, and its own source if a processor fails on it."""
        return [
            bytes(each.doc.source) if each.doc else source if each.error else None
            for (_, source), each in zip(documents, self._simulate(documents), strict=True)
        ]

    def _in_order(self, writes: Sequence[BulkAction], results: Sequence[BulkResult]) -> list[BulkResult]:
        """OpenSearch mixes up the results of a request in which some documents are dropped and others fail."""
        by_id: defaultdict[str, list[BulkResult]] = defaultdict(list)
        for write, result in zip(writes, results, strict=True):
            by_id[result.id or write.place.id].append(result)
        try:
            return [by_id[write.place.id].pop(0) for write in writes]
        except IndexError:
            raise self._diverts("_id") from None

    def _require_undiverted(self, write: BulkAction, result: BulkResult) -> None:
        if result.error:
            self._require_pipeline(describe(result.error))
        if result.index not in (None, self._index, self._alias):
            raise self._diverts("_index")
        if result.outcome is BulkOutcome.APPLIED and result.version != write.version:
            raise self._diverts("_version")

    def _simulate(self, documents: Sequence[Document]) -> list[_Simulated]:
        if not documents:
            return []
        if len(documents) > 1 and sum(len(source) for _, source in documents) > _SIMULATED_BYTES:
            return self._simulate_halves(documents)
        docs = [
            {"_index": self._alias, "_id": place.id, "_source": Raw(source)}
            | ({"_routing": place.routing} if place.routing else {})
            for place, source in documents
        ]
        path = f"/_ingest/pipeline/{quote(self._name, safe='')}/_simulate"
        try:
            answer = self._client.send("POST", path, {"docs": docs}, (400, 404), {})
        except HttpRefusal as refused:
            self._require_pipeline(refused.reason)
            if refused.status == 404 or "parse" not in refused.reason:
                raise self._client.failure(refused) from None
            # One source that the server cannot parse, such as one nested too deep, fails the whole request.
            if len(documents) > 1:
                return self._simulate_halves(documents)
            return [_Simulated(error={"type": _UNREADABLE, "reason": refused.reason})]
        simulated = [each or _Simulated() for each in self._client.decode(answer, _SimulateResponse).docs]
        for (place, _), each in zip(documents, simulated, strict=True):
            if each.error:
                self._require_pipeline(describe(each.error))
            elif each.doc:
                self._require_in_place(place, each.doc)
        return simulated

    def _simulate_halves(self, documents: Sequence[Document]) -> list[_Simulated]:
        half = len(documents) // 2
        return self._simulate(documents[:half]) + self._simulate(documents[half:])

    def _require_in_place(self, place: DocumentAddress, made: _Made) -> None:
        kept = {
            "_index": made.index == self._alias,
            "_id": made.id == place.id,
            "_routing": made.routing == place.routing,
        }
        for field, same in kept.items():
            if not same:
                raise self._diverts(field)

    def _require_pipeline(self, reason: str) -> None:
        if _MISSING.match(reason):
            raise FatalError(
                f"{self._client.server} cannot run the ingest pipeline {self._name}: {reason}",
                "Create it there, or correct the view's `pipeline`.",
            )

    def _diverts(self, field: str) -> FatalError:
        return FatalError(
            f"The ingest pipeline {self._name} changes {field}, so later changes of a row would miss its document.",
            "Remove that processor. Then `cdc verify --repair` removes what it has misplaced in this view.",
        )


# JOINED: The fields that an ingest pipeline fills differently each time, such as a timestamp. They cannot be compared.

_encode_sorted = msgspec.json.Encoder(order="sorted").encode


class VolatileFields:
    def __init__(self) -> None:
        self._inner: dict[str, VolatileFields] = {}
        self._names: set[str] = set()

    def learn(self, once: bytes, again: bytes) -> None:
        """From two objects that the pipeline made of one row."""
        first, second = decode_row(once), decode_row(again)
        for name in first.keys() | second.keys():
            one, other = bytes(first.get(name, b"")), bytes(second.get(name, b""))
            if one != other and one[:1] == other[:1] == b"{":
                self._inner.setdefault(name, VolatileFields()).learn(one, other)
            elif one != other:
                self._names.add(name)

    def left_out_of(self, source: bytes) -> bytes:
        fields = {name: value for name, value in decode_row(source).items() if name not in self._names}
        for name, inner in self._inner.items():
            if (value := bytes(fields.get(name, b""))).startswith(b"{"):
                fields[name] = Raw(inner.left_out_of(value))
        return _encode_sorted(fields)
