"""Reads an index's documents, all of them or by id."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from msgspec import Raw, Struct, field

from cdc import CdcError, TransientError
from cdc_elasticsearch.client import TRY_SMALLER, DocumentAddress, HttpRefusal, SearchClient, describe

MAX_PAGE_BYTES = 8 << 20
_MAX_PAGE_DOCUMENTS = 10_000
_FIRST_PAGE_DOCUMENTS = 128
_KEEP_ALIVE = "15m"
_NEWEST = {"size": 1, "sort": [{"_seq_no": "desc"}], "_source": False, "track_total_hits": False}
# The path of a point in time, and the key of its id.
_POINT_IN_TIME = {"Elasticsearch": ("_pit", "id"), "OpenSearch": ("_search/point_in_time", "pit_id")}

# A shard, the last sequence number read there, the last of this pass, and how many numbers that pass spans.
ScanPlace = tuple[int, int, int, int]
SCAN_START: ScanPlace = 0, -1, -1, 0


class Hit(Struct, gc=False, rename={name: f"_{name}" for name in ("id", "routing", "version", "source")}):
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

    hits: list[Hit]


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

    docs: list[Hit]


def _sequence_number(hit: Hit) -> int:
    return int(bytes(hit.sort).strip(b"[]"))


@lru_cache(4)
def _limited(client: SearchClient, max_bytes: int) -> SearchClient:
    """A sink's views share it, and so its connection."""
    return client.limited(max_bytes)


class IndexReader:
    """Reads documents in pages of bounded size, without `filter_path`, for which the server would rewrite sources."""

    def __init__(self, client: SearchClient, index: str) -> None:
        self._client = client
        self._limited = _limited(client, MAX_PAGE_BYTES)
        self._index = index
        self._size = _FIRST_PAGE_DOCUMENTS
        self._max_size = _MAX_PAGE_DOCUMENTS

    def scan(self) -> Iterator[list[Hit]]:
        """Scans by a point in time, since a scroll can neither change its page size nor repeat a page."""
        if (hits := self._whole_small_index()) is not None:
            yield hits
            return
        for shard in range(self._count_shards()):
            yield from self._scan_shard(shard)

    def scan_after(self, place: ScanPlace, most: int) -> Iterator[tuple[list[Hit], ScanPlace]]:
        """Scans by sequence number, which a document keeps until it is written. So nothing is held between pages.

        What was written during a pass gets another, or a stray document that someone keeps writing would never be met.
        The passes must shrink, or the scan of a busy index would never end.
        """
        shard, after, last, span = place
        search: dict[str, Any] = {"sort": ["_seq_no"], "version": True, "track_total_hits": False}

        def next_page(size: int) -> dict[str, Any]:
            search.update(size=min(size, most), query={"range": {"_seq_no": {"gt": after, "lte": last}}})
            return search

        for number in range(shard, self._count_shards()):
            path = f"/{self._index}/_search?preference=_shards:{number}"
            while True:
                if after == last:
                    found = self._hits(self._client.send("POST", path, _NEWEST), number)
                    written = _sequence_number(found[0]) - last if found else 0
                    if written <= 0 or 0 < span < 2 * written:
                        break
                    last, span = last + written, written
                hits = self._hits(self._read(path, next_page), number)
                after = last if len(hits) < search["size"] else _sequence_number(hits[-1])
                yield hits, (number, after, last, span)
            _, after, last, span = SCAN_START

    def fetch(self, addresses: Sequence[DocumentAddress]) -> Iterator[tuple[DocumentAddress, Hit]]:
        """Gets documents, even those that no search sees yet. A hit may have another routing to its shard."""
        docs = [{"_id": each.id} | ({"routing": each.routing} if each.routing else {}) for each in addresses]
        done = 0

        def next_page(size: int) -> dict[str, Any]:
            return {"docs": docs[done : done + size]}

        while done < len(addresses):
            for hit in self._client.decode(self._read(f"/{self._index}/_mget", next_page), _MgetResponse).docs:
                if hit.error:  # its reason may quote the id
                    raise TransientError(f"Cannot read a document of {self._index}: {hit.error.get('type')}.")
                if hit.found:
                    yield addresses[done], hit
                done += 1

    def _count_shards(self) -> int:
        """Also learns how large a page may be."""
        path = f"/{self._index}/_settings/index.max_result_window,index.number_of_shards"
        settings = self._client.request("GET", path, flat_settings="true")[self._index]["settings"]
        self._max_size = min(self._max_size, int(settings.get("index.max_result_window", 10_000)))
        return int(settings["index.number_of_shards"])

    def _hits(self, answer: bytes, shard: int) -> list[Hit]:
        return self._complete(self._client.decode(answer, _SearchResponse), shard)

    def _complete(self, page: _SearchResponse, shard: int) -> list[Hit]:
        if not page.is_complete:
            reasons = " ".join(describe(failure.get("reason")) for failure in page.shards.get("failures", []))
            raise TransientError(f"Shard {shard} of {self._index} could not be read to its end. {reasons}")
        return page.hits.hits

    def _whole_small_index(self) -> list[Hit] | None:
        """One search saves four requests, if the index fits into it. Any trouble is left to the scan to explain."""
        search = {"size": _FIRST_PAGE_DOCUMENTS, "sort": ["_doc"], "version": True, "track_total_hits": False}
        try:
            answer = self._limited.send("POST", f"/{self._index}/_search", search, (400, *TRY_SMALLER))
        except HttpRefusal:
            return None
        page = self._client.decode(answer, _SearchResponse)
        return page.hits.hits if page.is_complete and len(page.hits.hits) < _FIRST_PAGE_DOCUMENTS else None

    def _scan_shard(self, shard: int) -> Iterator[list[Hit]]:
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
                if hits := self._complete(page, shard):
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
