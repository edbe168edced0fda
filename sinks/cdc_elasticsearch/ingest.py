"""A view's ingest pipeline: what it makes of rows, and what it must not do to them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from msgspec import Raw, Struct

from cdc import FatalError
from cdc_elasticsearch.client import Client, Refused, describe
from cdc_elasticsearch.documents import Place

_MISSING = re.compile(
    r"\w+: (pipeline (with id )?\[.*\] (does not exist|could not be loaded)|Pipeline processor configured for non-)"
)
_SIMULATED_BYTES = 1 << 20


def is_missing_pipeline(error: Mapping[str, Any]) -> bool:
    return bool(_MISSING.match(describe(error)))


def is_processor_failure(error: Mapping[str, Any]) -> bool:
    """Its status tells nothing: many have 500."""
    return "processor_type" in error.get("header", {})


class _Document(Struct, rename=lambda name: f"_{name}"):
    index: str | None
    id: str | None
    source: Raw
    routing: str | None = None


class _Simulated(Struct):
    doc: _Document | None = None
    error: dict[str, Any] | None = None


class _Answer(Struct):
    docs: list[_Simulated | None]


class Pipeline:
    def __init__(self, client: Client, name: str) -> None:
        self.name = name
        self._client = client

    def try_out(self, alias: str, documents: Iterable[tuple[Place, bytes | None]]) -> None:
        """On the first upsert, so that a pipeline that diverts every document is stopped before it has written one."""
        for place, source in documents:
            if source is not None and len(source) < _SIMULATED_BYTES:
                self.simulate(alias, [(place, source)])
                return

    def simulate(self, alias: str, documents: Sequence[tuple[Place, bytes]]) -> list[bytes | None]:
        """The source that each would get. None if it is dropped, and its own if a processor fails on it."""
        if len(documents) > 1 and sum(len(source) for _, source in documents) > _SIMULATED_BYTES:
            half = len(documents) // 2
            return self.simulate(alias, documents[:half]) + self.simulate(alias, documents[half:])
        docs = [
            {"_index": alias, "_id": place.id, "_source": Raw(source)}
            | ({"_routing": place.routing} if place.routing else {})
            for place, source in documents
        ]
        path = f"/_ingest/pipeline/{quote(self.name, safe='')}/_simulate"
        try:
            answer = self._client.send("POST", path, {"docs": docs}, (400, 404), {})
        except Refused as refused:
            raise (
                self.missing(refused.reason) if _MISSING.match(refused.reason) else self._client.failure(refused)
            ) from None
        simulated = self._client.decode(answer, _Answer).docs
        return [self._source(alias, *document, each) for document, each in zip(documents, simulated, strict=True)]

    def missing(self, reason: str) -> FatalError:
        return FatalError(
            f"{self._client.server} cannot run the ingest pipeline {self.name}: {reason}",
            "Create it there, or correct the view's `pipeline`.",
        )

    def diverts(self, field: str) -> FatalError:
        return FatalError(
            f"The ingest pipeline {self.name} changes {field}, so later changes of a row would miss its document.",
            "Remove that processor. Then `cdc verify --repair` removes what it has misplaced in this view.",
        )

    def _source(self, alias: str, place: Place, source: bytes, simulated: _Simulated | None) -> bytes | None:
        if simulated and simulated.error:
            if is_missing_pipeline(simulated.error):
                raise self.missing(describe(simulated.error))
            return source
        if simulated is None or (doc := simulated.doc) is None:
            return None
        kept = {"_index": doc.index == alias, "_id": doc.id == place.id, "_routing": doc.routing == place.routing}
        for field, same in kept.items():
            if not same:
                raise self.diverts(field)
        return bytes(doc.source)
