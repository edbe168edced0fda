"""Looks at a contestant's indexes, by requests that Elasticsearch and OpenSearch both take."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import msgspec
import urllib3

from benchmarks.bench.delivery import Row
from tests.support.rig import Rig


class Indexes:
    def __init__(self, rig: Rig, connections: int = 1) -> None:
        server = urlsplit(rig.addresses["ELASTICSEARCH_URL"])
        self._pool = urllib3.HTTPConnectionPool(server.hostname, server.port, timeout=120, maxsize=connections)
        self._pattern = f"{rig.name}-*"

    def send(self, method: str, target: str, body: bytes | None = None) -> urllib3.BaseHTTPResponse:
        return self._pool.request(method, target, body=body, headers={"content-type": "application/json"})

    def written(self) -> int:
        """Writes so far. Unlike a count of documents, it needs no refresh."""
        totals = self._ask("GET", f"/{self._pattern}/_stats/indexing?filter_path=_all.primaries.indexing.index_total")
        return int(totals["_all"]["primaries"]["indexing"]["index_total"]) if totals else 0

    def refresh(self) -> None:
        self._ask("POST", f"/{self._pattern}/_refresh")

    def rows(self) -> Iterator[Row]:
        self.refresh()
        page = self._ask("POST", f"/{self._pattern}/_search?scroll=1m", {"size": 5000, "sort": "_doc"})
        while hits := page["hits"]["hits"]:
            yield from (hit["_source"] for hit in hits)
            page = self._ask("POST", "/_search/scroll", {"scroll": "1m", "scroll_id": page["_scroll_id"]})
        if "_scroll_id" in page:
            self._ask("DELETE", "/_search/scroll", {"scroll_id": page["_scroll_id"]})

    def searchable_ids(self, lowest: int) -> list[int]:
        query = {"query": {"range": {"id": {"gte": lowest}}}, "sort": "id", "size": 10_000, "_source": False}
        answer = self._ask("POST", f"/{self._pattern}/_search?filter_path=hits.hits.sort", query)
        return [hit["sort"][0] for hit in answer["hits"]["hits"]] if answer else []

    def clear(self) -> None:
        for index in self._ask("GET", f"/{self._pattern}/_alias"):
            self._ask("DELETE", f"/{index}")

    def _ask(self, method: str, target: str, body: object = None) -> Any:
        answer = self.send(method, target, None if body is None else msgspec.json.encode(body))
        if answer.status >= 300:
            raise RuntimeError(f"{method} {target}: {answer.data[:500]!r}")
        return msgspec.json.decode(answer.data)
