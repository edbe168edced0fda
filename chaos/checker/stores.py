"""Reads the views as an application would."""

import json
from typing import Any, cast

import redis
import urllib3

from chaos.checker.history import Row

MOST_ROWS = 10_000


class Unreadable(Exception):
    pass


class NoIndex(Unreadable):
    """The server is well, and a reader finds no row."""


class Stores:
    def __init__(self, search_url: str, cache_url: str) -> None:
        self._search_url = search_url
        self._http = urllib3.PoolManager(timeout=30, retries=False, maxsize=4)
        self.cache = redis.Redis.from_url(cache_url, decode_responses=True, socket_timeout=30)

    def search(self, method: str, path: str) -> Any:
        try:
            answer = self._http.request(method, self._search_url + path)
        except urllib3.exceptions.HTTPError as error:
            raise Unreadable(error) from None
        if answer.status != 200:
            is_unknown = answer.status == 404 and b"index_not_found_exception" in answer.data
            raise (NoIndex if is_unknown else Unreadable)(answer.data[:300])
        return json.loads(answer.data)

    def hits(self, alias: str, source: str = "true") -> list[Row]:
        query = f"size={MOST_ROWS}&_source={source}&allow_partial_search_results=false"
        return list(self.search("GET", f"/{alias}/_search?{query}")["hits"]["hits"])

    def documents(self, alias: str) -> dict[str, Row]:
        found: dict[str, Row] = {}
        page = self.search("GET", f"/{alias}/_search?size={MOST_ROWS}&scroll=1m&allow_partial_search_results=false")
        while hits := page["hits"]["hits"]:
            found |= {hit["_id"]: hit["_source"] for hit in hits}
            page = self.search("GET", f"/_search/scroll?scroll=1m&scroll_id={page['_scroll_id']}")
        return found

    def hashes(self, prefix: str) -> dict[str, Row]:
        """In one script, so as they are at one moment."""
        script = """
            local found = {}
            for _, key in ipairs(redis.call('KEYS', ARGV[1] .. '*')) do found[key] = redis.call('HGETALL', key) end
            return cjson.encode(found)
        """
        try:
            found = json.loads(cast(str, self.cache.eval(script, 0, prefix)))
        except redis.RedisError as error:
            raise Unreadable(error) from None
        return {key.removeprefix(prefix): dict(zip(flat[::2], flat[1::2], strict=True)) for key, flat in found.items()}

    def strings(self, prefix: str) -> dict[str, str]:
        try:
            keys = cast(list[str], self.cache.keys(f"{prefix}*"))
            values = cast(list[str], self.cache.mget(keys)) if keys else []
        except redis.RedisError as error:
            raise Unreadable(error) from None
        return {key.removeprefix(prefix): value for key, value in zip(keys, values, strict=True) if value}

    def close(self) -> None:
        self._http.clear()
        self.cache.close()
