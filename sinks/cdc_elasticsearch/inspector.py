"""Reads and repairs an index for cdc verify."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Raw, Struct, field

from cdc import CdcError, Change, Inspector, Item, TransientError
from cdc_elasticsearch import bulk, tombstones
from cdc_elasticsearch.client import HttpRefusal, SearchClient, describe
from cdc_elasticsearch.documents import DocumentAddress, DocumentBuilder
from cdc_elasticsearch.forms import WouldBeTruncated
from cdc_elasticsearch.index_mapping import IndexMapping
from cdc_elasticsearch.indexes import ViewIndex, refresh
from cdc_elasticsearch.ingest import Document, IngestPipeline, VolatileFields
from cdc_elasticsearch.shards import shards_of
from cdc_elasticsearch.transport import OVERLOADED, TOO_LARGE

# JOINED: Reads documents out of an index, with their sources untouched, in pages that are bounded in bytes.

MAX_PAGE_BYTES = 8 << 20
MAX_PAGE_DOCUMENTS = 4000
_KEEP_ALIVE = "15m"


class Hit(Struct, gc=False, rename={name: f"_{name}" for name in ("id", "routing", "version", "source")}):
    id: str
    routing: str | None = None
    version: int | None = None
    source: Raw = Raw(b"{}")
    sort: Raw = Raw(b"null")
    found: bool = True
    error: dict[str, Any] | None = None

    @property
    def place(self) -> DocumentAddress:
        return DocumentAddress(self.id, self.routing or None)


class _Hits(Struct):
    hits: list[Hit]


class _Shards(Struct):
    total: int
    successful: int
    failures: list[dict[str, Any]] = []


class _Page(Struct):
    hits: _Hits
    timed_out: bool
    shards: _Shards = field(name="_shards")
    pit_id: str | None = None


class _Fetched(Struct):
    docs: list[Hit]


class IndexReader:
    """Uses no `filter_path`, for which the server would parse each source and write it anew."""

    def __init__(self, client: SearchClient, index: str) -> None:
        self._client = client
        self._limited = client.limited(MAX_PAGE_BYTES)
        self._index = index
        self._size = 16
        self._max_size = MAX_PAGE_DOCUMENTS

    def scan(self) -> Iterator[list[Hit]]:
        """By a point in time, since a scroll can neither change its page size nor repeat a page."""
        window = self._client.request("GET", f"/{self._index}/_settings/index.max_result_window", flat_settings="true")
        for settings in window.values():
            self._max_size = min(self._max_size, int(settings["settings"].get("index.max_result_window", 10_000)))
        for shard in sorted(shards_of(self._client, self._index)):
            yield from self._scan_shard(shard)

    def fetch(self, places: Sequence[DocumentAddress]) -> Iterator[tuple[DocumentAddress, Hit]]:
        """In real time: with the writes that no search can see yet. A hit may have another routing to its shard."""
        docs = [{"_id": place.id} | ({"routing": place.routing} if place.routing else {}) for place in places]
        done = 0

        def next_page(size: int) -> dict[str, Any]:
            return {"docs": docs[done : done + size]}

        while done < len(places):
            for hit in self._client.decode(self._read(f"/{self._index}/_mget", next_page), _Fetched).docs:
                if hit.error:
                    raise TransientError(f"Cannot read a document of {self._index}: {describe(hit.error)}")
                if hit.found:
                    yield places[done], hit
                done += 1

    def _scan_shard(self, shard: int) -> Iterator[list[Hit]]:
        dialect = self._client.dialect
        path = f"/{self._index}/{dialect.open_point}"
        opened = self._client.request("POST", path, keep_alive=_KEEP_ALIVE, preference=f"_shards:{shard}")
        point = {"id": opened[dialect.point_id], "keep_alive": _KEEP_ALIVE}
        # `_doc` is unique only within a shard. By `_shard_doc`, every page would visit every document.
        search = {"pit": point, "sort": ["_doc"], "version": True, "track_total_hits": False}
        try:
            while True:
                page = self._client.decode(self._read("/_search", lambda size: search | {"size": size}), _Page)
                point["id"] = page.pit_id or point["id"]
                if page.timed_out or not 0 < page.shards.successful == page.shards.total:
                    reasons = " ".join(describe(failure.get("reason")) for failure in page.shards.failures)
                    raise TransientError(f"Shard {shard} of {self._index} could not be read to its end. {reasons}")
                if not page.hits.hits:
                    return
                search["search_after"] = page.hits.hits[-1].sort.copy()
                yield page.hits.hits
        finally:
            with suppress(CdcError):  # it expires by itself
                self._client.request("DELETE", dialect.close_point, {dialect.point_id: point["id"]})

    def _read(self, path: str, body_for: Callable[[int], Mapping[str, Any]]) -> bytes:
        """Asks for as many documents as are likely to fit, and for fewer if they do not."""
        while True:
            size = min(self._size, self._max_size)
            try:
                if size == 1:
                    answer = self._client.send("POST", path, body_for(1), (), {})
                else:
                    answer = self._limited.send("POST", path, body_for(size), (TOO_LARGE, OVERLOADED), {})
            except HttpRefusal:
                self._size = max(1, size // 8)
                continue
            self._size = size * 2 if len(answer) < MAX_PAGE_BYTES // 4 else size
            return answer


# JOINED: What `cdc verify` sees of an index, and how it is mended.

_FORGET_ATTEMPTS = 5


class IndexInspector(Inspector):
    def __init__(
        self, client: SearchClient, index: ViewIndex, documents: DocumentBuilder, pipeline: str | None
    ) -> None:
        self._client = client
        self._index = index
        self._documents = documents
        self._mapping = IndexMapping(client, index.name)
        self._pager = IndexReader(client, index.name)
        self._pipeline = IngestPipeline(client, pipeline, index.name) if pipeline else None
        self._volatile = VolatileFields()

    def expect(self, changes: Sequence[Change]) -> list[Item | None]:
        documents = [(self._documents.place(change), self._source(change)) for change in changes]
        sources = self._ingested(documents)
        return [
            None if source is None else Item(place.name, self._comparable(source))
            for (place, _), source in zip(documents, sources, strict=True)
        ]

    def scan(self) -> Iterator[Sequence[Item]]:
        refresh(self._client, self._index.name)
        for hits in self._pager.scan():
            yield [self._item(hit) for hit in hits]

    def fetch(self, ids: Sequence[str]) -> Iterator[Item]:
        hits = self._pager.fetch([DocumentAddress.named(name) for name in ids])
        return (self._item(hit) for place, hit in hits if hit.place == place)

    def mend(self, drifted: Sequence[tuple[str, Item | None]], newest_version: int) -> None:
        """Deletes each of them: a stray looks like any other document, and only a delete's version can be lowered."""
        if self._index.gc_deletes == tombstones.FORGET_AT_ONCE:
            tombstones.remember(self._client, self._index)
        # At the version that was fetched, so that a write which has landed since stays.
        deletes = [
            bulk.BulkAction(DocumentAddress.named(name), item.version or 0, None, b"external_gte")
            for name, item in drifted
            if item
        ]
        bulk.delete(self._client, self._index.name, deletes)
        self._lower_deletes([DocumentAddress.named(name) for name, _ in drifted], newest_version)
        refresh(self._client, self._index.name)

    def _lower_deletes(self, places: Sequence[DocumentAddress], newest_version: int) -> None:
        for _ in range(_FORGET_ATTEMPTS):  # a worker may end the forgetting early
            places = tombstones.ahead(self._client, self._index, places, newest_version)
            written_since = {place for place, _ in self._pager.fetch(places)}
            if not (places := [place for place in places if place not in written_since]):
                return
            tombstones.forget(self._client, self._index)
        raise TransientError(
            f"The index {self._index.name} does not forget the delete of {places[0].name}, whose version is too high.",
            "Repair again, or run `cdc rebuild`.",
        )

    def _source(self, change: Change) -> bytes:
        row = change.row or b"{}"
        with suppress(WouldBeTruncated):  # it is then missing, as is any row that the server refuses
            row = self._mapping.form(change.schema)(row)
        return self._documents.source(change.schema, row)

    def _ingested(self, documents: Sequence[Document]) -> Sequence[bytes | None]:
        if not self._pipeline:
            return [source for _, source in documents]
        sources, again = self._pipeline.sources(documents), self._pipeline.sources(documents)
        for one, other in zip(sources, again, strict=True):
            if one and other and one != other:
                self._volatile.learn(one, other)
        return sources

    def _item(self, hit: Hit) -> Item:
        return Item(hit.place.name, self._comparable(bytes(hit.source)), hit.version)

    def _comparable(self, source: bytes) -> bytes:
        return self._volatile.left_out_of(source) if self._pipeline else source
