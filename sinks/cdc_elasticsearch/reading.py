"""Reads documents out of an index, with their sources untouched, in pages that are bounded in bytes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Raw, Struct, field

from cdc import CdcError, TransientError
from cdc_elasticsearch.client import Client, Refused, describe
from cdc_elasticsearch.documents import Place
from cdc_elasticsearch.shards import shards_of
from cdc_elasticsearch.transport import OVERLOADED, TOO_LARGE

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
    def place(self) -> Place:
        return Place(self.id, self.routing or None)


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


class Pager:
    """Uses no `filter_path`, for which the server would parse each source and write it anew."""

    def __init__(self, client: Client, index: str) -> None:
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

    def fetch(self, places: Sequence[Place]) -> Iterator[tuple[Place, Hit]]:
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
            except Refused:
                self._size = max(1, size // 8)
                continue
            self._size = size * 2 if len(answer) < MAX_PAGE_BYTES // 4 else size
            return answer
