"""Reads an index for `cdc verify`, and repairs it."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from cdc import CdcError, Change, Inspector, Item, TransientError
from cdc.rows import decode_row
from cdc_elasticsearch.client import TRY_SMALLER, BulkAction, DocumentAddress, HttpRefusal, SearchClient, describe
from cdc_elasticsearch.documents import DocumentBuilder, WouldBeTruncated
from cdc_elasticsearch.index_mapping import FieldPath
from cdc_elasticsearch.indexes import ViewIndex, drop_tombstones, refresh, require_plain_alias, restore_gc_deletes
from cdc_elasticsearch.ingest import IngestPipeline
from cdc_elasticsearch.settings import IndexSettings

MAX_PAGE_BYTES = 8 << 20
_MAX_PAGE_DOCUMENTS = 4000
_FIRST_PAGE_DOCUMENTS = 128
_KEEP_ALIVE = "15m"
_DROP_ATTEMPTS = 5
_CURRENT_VERSION = re.compile(r".*current version \[(\d+)\]", re.DOTALL)
# The path of a point in time, and the key of its id.
_POINT_IN_TIME = {"Elasticsearch": ("_pit", "id"), "OpenSearch": ("_search/point_in_time", "pit_id")}

_encode_sorted = msgspec.json.Encoder(order="sorted").encode


class IndexInspector(Inspector):
    """The inspector of one index. An item is a document, named by its id, or by `["id","routing"]`."""

    def __init__(self, client: SearchClient, index: ViewIndex, settings: IndexSettings) -> None:
        self._client = client
        self._index = index
        self._documents = DocumentBuilder(client, index.name, settings.routing)
        self._reader = _IndexReader(client, index.name)
        self._pipeline = IngestPipeline(client, settings.pipeline, index.name) if settings.pipeline else None
        self._volatile: set[FieldPath] = set()  # the fields that differ at each run of the pipeline, as a timestamp

    def expect(self, changes: Sequence[Change]) -> list[Item | None]:
        upserts = [BulkAction(self._documents.address(change), 0, self._source(change)) for change in changes]
        return [
            None if source is None else self._item(upsert.address, source)
            for upsert, source in zip(upserts, self._ingested(upserts), strict=True)
        ]

    def require_visible(self) -> None:
        require_plain_alias(self._client, self._index)

    def scan(self) -> Iterator[Sequence[Item]]:
        refresh(self._client, self._index.name)
        for hits in self._reader.scan():
            yield [self._item(hit.address, bytes(hit.source), hit.version) for hit in hits]

    def fetch(self, ids: Sequence[str]) -> Iterator[Item]:
        hits = self._reader.fetch([_address_of(name) for name in ids])
        return (self._item(address, bytes(hit.source), hit.version) for address, hit in hits if hit.address == address)

    def mend(self, drifted: Sequence[tuple[str, Item | None]], newest_version: int) -> None:
        """Deletes each drifted document: an extra one looks like any other, and only a delete's version can go."""
        if self._index.drops_tombstones:
            restore_gc_deletes(self._client, self._index)
        # At the version that was fetched, so that a write which has landed since stays.
        found = [(_address_of(name), item.version or 0) for name, item in drifted if item]
        self._client.bulk_delete(self._index.name, [BulkAction(*each, None, b"external_gte") for each in found])
        self._drop_tombstones_above([_address_of(name) for name, _ in drifted], newest_version)
        refresh(self._client, self._index.name)

    def _drop_tombstones_above(self, addresses: Sequence[DocumentAddress], version: int) -> None:
        """A delete with a version ahead of the topic's would make the index refuse every write of its row."""
        for _ in range(_DROP_ATTEMPTS):  # a worker may restore `gc_deletes` too early
            # Only the refusal of a write tells a tombstone's version, and version 0 replaces nothing.
            results = self._client.bulk_delete(self._index.name, [BulkAction(address, 0) for address in addresses])
            held = (_CURRENT_VERSION.match(result.error["reason"]) if result.error else None for result in results)
            ahead = [address for address, each in zip(addresses, held, strict=True) if each and int(each[1]) > version]
            written_since = {address for address, _ in self._reader.fetch(ahead)}
            if not (addresses := [address for address in ahead if address not in written_since]):
                return
            drop_tombstones(self._client, self._index)
        raise TransientError(
            f"The index {self._index.name} keeps the tombstone of {_name_of(addresses[0])}, whose version is too high.",
            "Repair again, or run `cdc rebuild`.",
        )

    def _source(self, change: Change) -> bytes:
        with suppress(WouldBeTruncated):  # it is then missing, as is any row that the server refuses
            return self._documents.source(change.schema, change.row or b"{}")
        return self._documents.source(change.schema, change.row or b"{}", convert=False)

    def _ingested(self, upserts: Sequence[BulkAction]) -> Sequence[bytes | None]:
        if not self._pipeline:
            return [upsert.source for upsert in upserts]
        sources, again = self._pipeline.sources(upserts), self._pipeline.sources(upserts)
        for one, other in zip(sources, again, strict=True):
            if one and other and one != other:
                self._volatile.update(_differences(one, other))
        return sources

    def _item(self, address: DocumentAddress, source: bytes, version: int | None = None) -> Item:
        return Item(_name_of(address), _without(self._volatile, source) if self._pipeline else source, version)


def _name_of(address: DocumentAddress) -> str:
    if address.routing is None and not address.id.startswith('["'):
        return address.id
    return msgspec.json.encode((address.id, address.routing)).decode()


def _address_of(name: str) -> DocumentAddress:
    return DocumentAddress(*msgspec.json.decode(name)) if name.startswith('["') else DocumentAddress(name)


def _differences(once: bytes, again: bytes) -> Iterator[FieldPath]:
    """The fields in which two objects differ."""
    first, second = decode_row(once), decode_row(again)
    for name in first.keys() | second.keys():
        one, other = bytes(first.get(name, b"")), bytes(second.get(name, b""))
        if one != other and one[:1] == other[:1] == b"{":
            yield from ((name, *path) for path in _differences(one, other))
        elif one != other:
            yield (name,)


def _without(paths: set[FieldPath], source: bytes) -> bytes:
    fields = {name: value for name, value in decode_row(source).items() if (name,) not in paths}
    for name in {path[0] for path in paths} & fields.keys():
        if (value := bytes(fields[name])).startswith(b"{"):
            fields[name] = Raw(_without({path[1:] for path in paths if path[0] == name}, value))
    return _encode_sorted(fields)


class _Hit(Struct, gc=False, rename={name: f"_{name}" for name in ("id", "routing", "version", "source")}):
    """One document in the answer to a search or to `_mget`."""

    id: str
    routing: str | None = None
    version: int | None = None
    source: Raw = Raw(b"{}")
    sort: Raw = Raw(b"null")
    found: bool = True
    error: dict[str, Any] | None = None

    @property
    def address(self) -> DocumentAddress:
        return DocumentAddress(self.id, self.routing or None)


class _Hits(Struct):
    """The documents that a search found."""

    hits: list[_Hit]


class _SearchResponse(Struct):
    """The body of the answer to a search."""

    hits: _Hits
    timed_out: bool
    shards: dict[str, Any] = field(name="_shards")
    pit_id: str | None = None

    @property
    def is_complete(self) -> bool:
        return not self.timed_out and bool(0 < self.shards["successful"] == self.shards["total"])


class _MgetResponse(Struct):
    """The body of the answer to `_mget`."""

    docs: list[_Hit]


@lru_cache(4)
def _limited(client: SearchClient, max_bytes: int) -> SearchClient:
    """A sink's views share it, and so its connection."""
    return client.limited(max_bytes)


class _IndexReader:
    """Reads documents in pages of bounded size, without `filter_path`, for which the server would rewrite sources."""

    def __init__(self, client: SearchClient, index: str) -> None:
        self._client = client
        self._limited = _limited(client, MAX_PAGE_BYTES)
        self._index = index
        self._size = _FIRST_PAGE_DOCUMENTS
        self._max_size = _MAX_PAGE_DOCUMENTS

    def scan(self) -> Iterator[list[_Hit]]:
        """Scans by a point in time, since a scroll can neither change its page size nor repeat a page."""
        if (hits := self._whole_small_index()) is not None:
            yield hits
            return
        path = f"/{self._index}/_settings/index.max_result_window,index.number_of_shards"
        settings = self._client.request("GET", path, flat_settings="true")[self._index]["settings"]
        self._max_size = min(self._max_size, int(settings.get("index.max_result_window", 10_000)))
        for shard in range(int(settings["index.number_of_shards"])):
            yield from self._scan_shard(shard)

    def fetch(self, addresses: Sequence[DocumentAddress]) -> Iterator[tuple[DocumentAddress, _Hit]]:
        """Gets documents, even those that no search sees yet. A hit may have another routing to its shard."""
        docs = [{"_id": each.id} | ({"routing": each.routing} if each.routing else {}) for each in addresses]
        done = 0

        def next_page(size: int) -> dict[str, Any]:
            return {"docs": docs[done : done + size]}

        while done < len(addresses):
            for hit in self._client.decode(self._read(f"/{self._index}/_mget", next_page), _MgetResponse).docs:
                if hit.error:
                    raise TransientError(f"Cannot read a document of {self._index}: {describe(hit.error)}")
                if hit.found:
                    yield addresses[done], hit
                done += 1

    def _whole_small_index(self) -> list[_Hit] | None:
        """One search saves four requests, if the index fits into it. Any trouble is left to the scan to explain."""
        search = {"size": _FIRST_PAGE_DOCUMENTS, "sort": ["_doc"], "version": True, "track_total_hits": False}
        try:
            answer = self._limited.send("POST", f"/{self._index}/_search", search, (400, *TRY_SMALLER))
        except HttpRefusal:
            return None
        page = self._client.decode(answer, _SearchResponse)
        return page.hits.hits if page.is_complete and len(page.hits.hits) < _FIRST_PAGE_DOCUMENTS else None

    def _scan_shard(self, shard: int) -> Iterator[list[_Hit]]:
        path, id_key = _POINT_IN_TIME[self._client.product]
        target, preference = f"/{self._index}/{path}", f"_shards:{shard}"
        opened = self._client.request("POST", target, keep_alive=_KEEP_ALIVE, preference=preference)
        point = {"id": opened[id_key], "keep_alive": _KEEP_ALIVE}
        # `_doc` is unique only within a shard. By `_shard_doc`, every page would visit every document.
        search: dict[str, Any] = {"pit": point, "sort": ["_doc"], "version": True, "track_total_hits": False}

        def next_page(size: int) -> dict[str, Any]:
            search["size"] = size
            return search

        try:
            while True:
                answer = self._read("/_search", next_page)
                page = self._client.decode(answer, _SearchResponse)
                point["id"] = page.pit_id or point["id"]
                if not page.is_complete:
                    reasons = " ".join(describe(failure.get("reason")) for failure in page.shards.get("failures", []))
                    raise TransientError(f"Shard {shard} of {self._index} could not be read to its end. {reasons}")
                if hits := page.hits.hits:
                    search["search_after"] = hits[-1].sort.copy()
                    yield hits
                if len(hits) < search["size"]:
                    return
        finally:
            with suppress(CdcError):  # it expires by itself
                self._client.request("DELETE", f"/{path}", {id_key: point["id"]})

    def _read(self, path: str, body_for: Callable[[int], Mapping[str, Any]]) -> bytes:
        """Asks for as many documents as are likely to fit, and for fewer if they do not."""
        while True:
            size = min(self._size, self._max_size)
            try:
                if size == 1:
                    answer = self._client.send("POST", path, body_for(1))
                else:
                    answer = self._limited.send("POST", path, body_for(size), TRY_SMALLER)
            except HttpRefusal:
                self._size = max(1, size // 8)
                continue
            self._size = size * max(1, min(8, MAX_PAGE_BYTES // 2 // (len(answer) + 1)))
            return answer
