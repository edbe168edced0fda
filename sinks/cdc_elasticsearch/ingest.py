"""Writes through a view's ingest pipeline, and stops one that would send a document elsewhere."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any
from urllib.parse import quote

from msgspec import Raw, Struct

from cdc import FatalError
from cdc_elasticsearch.client import (
    BulkAction,
    BulkOutcome,
    BulkResult,
    HttpRefusal,
    SearchClient,
    describe,
    write_alias,
)

_MISSING = re.compile(
    r"\w+: (pipeline (with id )?\[.*\] (does not exist|could not be loaded)|Pipeline processor configured for non-)"
)
_SIMULATED_BYTES = 1 << 20
_UNREADABLE = "unreadable_source"
_ABOUT_THE_SERVER = (401, 403, 408, 429, 502, 503, 504)  # whatever cause comes with such a status


class _SimulatedDocument(Struct, rename=lambda name: f"_{name}"):
    """What the pipeline made of a document."""

    index: str | None
    id: str | None
    source: Raw
    routing: str | None = None


class _Simulation(Struct):
    """The outcome for one document, with neither field if the pipeline dropped it."""

    doc: _SimulatedDocument | None = None
    error: dict[str, Any] | None = None


class _SimulateResponse(Struct):
    """The body of the answer to `_simulate`."""

    docs: list[_Simulation | None]


class IngestPipeline:
    """The ingest pipeline that one index's documents pass through."""

    def __init__(self, client: SearchClient, name: str, index: str) -> None:
        self._client = client
        self._name = name
        self._index = index
        self._alias = write_alias(index)

    def write(self, actions: Sequence[BulkAction], before_request: Callable[[], None]) -> list[BulkResult]:
        """Returns one result for each action, in order. Documents that a processor fails on are rejected."""
        upserts = {at: action for at, action in enumerate(actions) if action.source is not None}
        # A pipeline that diverts every document is stopped before it has written one.
        self._simulate([first for first in islice(upserts.values(), 1) if _size(first) < _SIMULATED_BYTES])
        results = self._in_order(actions, self._client.bulk(self._index, actions, before_request, self._name))
        for at, action in upserts.items():
            self._require_undiverted(action, results[at])

        # A processor's failure has any status, often 500, and no marker. It is the row's fault if it can be repeated.
        failed = [at for at in upserts if results[at].outcome is BulkOutcome.FAILED]
        doubtful, blameless = [at for at in failed if results[at].status not in _ABOUT_THE_SERVER], []
        for at, again in zip(doubtful, self._simulate([actions[at] for at in doubtful]), strict=True):
            if again.error and again.error["type"] in (_UNREADABLE, (results[at].error or {})["type"]):
                results[at] = BulkResult(400, error=results[at].error)
            else:
                blameless.append(at)
        if len(blameless) < len(doubtful):  # OpenSearch can fail all documents for the sake of one
            retried = self.write([actions[at] for at in blameless], before_request)
            for at, result in zip(blameless, retried, strict=True):
                results[at] = result
        return results

    def sources(self, upserts: Sequence[BulkAction]) -> list[bytes | None]:
        """Returns what each would be stored as: None if it is dropped, or its own source if a processor fails."""
        return [
            bytes(each.doc.source) if each.doc else upsert.source if each.error else None
            for upsert, each in zip(upserts, self._simulate(upserts), strict=True)
        ]

    def _in_order(self, actions: Sequence[BulkAction], results: Sequence[BulkResult]) -> list[BulkResult]:
        """OpenSearch mixes up the results of a request in which some documents are dropped and others fail."""
        by_id: defaultdict[str, list[BulkResult]] = defaultdict(list)
        for action, result in zip(actions, results, strict=True):
            by_id[result.id or action.address.id].append(result)
        try:
            return [by_id[action.address.id].pop(0) for action in actions]
        except IndexError:
            raise self._diverts("_id") from None

    def _require_undiverted(self, action: BulkAction, result: BulkResult) -> None:
        if result.error:
            self._require_pipeline(describe(result.error))
        if result.index not in (None, self._index, self._alias):
            raise self._diverts("_index")
        if result.outcome is BulkOutcome.APPLIED and result.version != action.version:
            raise self._diverts("_version")

    def _simulate(self, upserts: Sequence[BulkAction]) -> list[_Simulation]:
        if not upserts:
            return []
        if len(upserts) > 1 and sum(map(_size, upserts)) > _SIMULATED_BYTES:
            return self._simulate_halves(upserts)
        docs = [
            {"_index": self._alias, "_id": each.address.id, "_source": Raw(each.source or b"")}
            | ({"_routing": each.address.routing} if each.address.routing else {})
            for each in upserts
        ]
        path = f"/_ingest/pipeline/{quote(self._name, safe='')}/_simulate"
        try:
            answer = self._client.send("POST", path, {"docs": docs}, (400, 404))
        except HttpRefusal as refused:
            self._require_pipeline(refused.reason)
            if refused.status == 404 or "parse" not in refused.reason:
                raise self._client.failure(refused) from None
            # One source that the server cannot parse, such as one nested too deep, fails the whole request.
            if len(upserts) > 1:
                return self._simulate_halves(upserts)
            return [_Simulation(error={"type": _UNREADABLE, "reason": refused.reason})]
        simulated = [each or _Simulation() for each in self._client.decode(answer, _SimulateResponse).docs]
        for upsert, each in zip(upserts, simulated, strict=True):
            if each.error:
                self._require_pipeline(describe(each.error))
            elif each.doc:
                self._require_same_address(upsert, each.doc)
        return simulated

    def _simulate_halves(self, upserts: Sequence[BulkAction]) -> list[_Simulation]:
        half = len(upserts) // 2
        return self._simulate(upserts[:half]) + self._simulate(upserts[half:])

    def _require_same_address(self, upsert: BulkAction, made: _SimulatedDocument) -> None:
        for field, sent in (("index", self._alias), ("id", upsert.address.id), ("routing", upsert.address.routing)):
            if getattr(made, field) != sent:
                raise self._diverts(f"_{field}")

    def _require_pipeline(self, reason: str) -> None:
        if _MISSING.match(reason):
            problem = f"{self._client.server} cannot run the ingest pipeline {self._name}: {reason}"
            raise FatalError(problem, "Create it there, or correct the view's `pipeline`.")

    def _diverts(self, field: str) -> FatalError:
        return FatalError(
            f"The ingest pipeline {self._name} changes {field}, so later changes of a row would miss its document.",
            "Remove that processor. Then `cdc verify --repair` removes what it has misplaced in this view.",
        )


def _size(upsert: BulkAction) -> int:
    return len(upsert.source or b"")
