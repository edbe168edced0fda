"""The conformance suite, on every store and form of view that comes with Headrace."""

import json
import secrets
from collections import defaultdict
from urllib.request import urlopen

import pytest
import redis

from cdc.conformance import Conformance, Store
from cdc_elasticsearch import ElasticsearchSink
from cdc_elasticsearch.opensearch import OpenSearchSink
from cdc_redis import RedisSink
from tests.conformance.lossy import lossy
from tests.conftest import shared_search_server


class OurStore(Store):
    """Its sink goes through a proxy, and its readers do not."""

    def __init__(self, url, proxy):
        self.name = f"t{secrets.token_hex(4)}"
        self.url, self.proxy = url, proxy

    def view_of(self, settings):
        data = {"type": self.type, "url": self.proxy.url, "views": {self.name: {"from": "scores", **settings}}}
        return self.sink(self.name, "store", self.sink.Settings.model_validate(data)).view(self.name)

    @classmethod
    def at(cls, url):
        with lossy(url) as proxy:
            store = cls(url, proxy)
            yield store
            store.close()


class Index(OurStore):
    sink, type = ElasticsearchSink, "elasticsearch"

    def view(self, schema):
        return self.view_of({})

    def read(self):
        with urlopen(f"{self.url}/{self.name}/_search?size=10000&ignore_unavailable=true") as answer:
            return [hit["_source"] for hit in json.load(answer)["hits"]["hits"]]

    def lose_next_answer(self):
        self.proxy.doomed = b"/_bulk"

    def close(self):
        self.view(None).destroy()


class OpenSearchIndex(Index):
    sink, type = OpenSearchSink, "opensearch"


class Keys(OurStore):
    """A form says what its view is given, how one of its keys is read, and what its rows should make."""

    sink, type = RedisSink, "redis"

    def __init__(self, url, proxy):
        super().__init__(url, proxy)
        self.client = redis.Redis.from_url(url, decode_responses=True)

    def view(self, schema):
        self.key = schema.key
        settings = self.settings(":".join(f"{{{name}}}" for name in schema.key))
        return self.view_of({**settings, "key": f"{self.name}:{settings['key']}"})

    def read(self):
        keys = set(self.client.scan_iter(f"{self.name}:*", count=5000))
        with self.client.pipeline(transaction=False) as calls:
            for key in keys:
                self.get(calls, key)
            values = calls.execute()
        return [
            each for key, value in zip(keys, values, strict=True) for each in self.found(key.partition(":")[2], value)
        ]

    def found(self, key, value):
        return [[key, value]]

    def identity(self, row):
        """As docs/reference/events.md describes a template's values."""
        *leading, last = (str(row[name]) for name in self.key)
        return ":".join([*(part.replace("\\", "\\\\").replace(":", "\\:") for part in leading), last])

    def lose_next_answer(self):
        self.proxy.doomed = b"EVALSHA"

    def close(self):
        with self.client:
            if keys := list(self.client.scan_iter(f"*{self.name}*", count=5000)):
                self.client.unlink(*keys)


class Hashes(Keys):
    def settings(self, identity):
        return {"as": "hash", "key": identity}

    def get(self, calls, key):
        calls.hgetall(key)

    def expected(self, rows):
        return [[self.identity(row), {name: str(value) for name, value in row.items()}] for row in rows]


class Strings(Keys):
    def settings(self, identity):
        return {"as": "json", "key": identity}

    def get(self, calls, key):
        calls.get(key)

    def found(self, key, value):
        return [[key, json.loads(value)]]

    def expected(self, rows):
        return [[self.identity(row), row] for row in rows]


class Sets(Keys):
    def settings(self, identity):
        return {"as": "set", "key": "{team}", "member": identity}

    def get(self, calls, key):
        calls.smembers(key)

    def found(self, key, members):
        return [[key, member] for member in members]

    def expected(self, rows):
        return [[row["team"], self.identity(row)] for row in rows]


class SortedSets(Sets):
    def settings(self, identity):
        return {**super().settings(identity), "as": "sorted_set", "score": "points"}

    def get(self, calls, key):
        calls.zrange(key, 0, -1, withscores=True)

    def expected(self, rows):
        return [[row["team"], [self.identity(row), float(row["points"])]] for row in rows]


class Sums(Hashes):
    def settings(self, identity):
        return {"as": "aggregate", "key": "{team}", "count": "n", "sum": {"total": "points"}}

    def expected(self, rows):
        teams = defaultdict(list)
        for row in rows:
            teams[row["team"]].append(row["points"])
        return [[team, {"n": str(len(points)), "total": str(sum(points))}] for team, points in teams.items()]


class TestSearch(Conformance):
    @pytest.fixture(params=[Index, OpenSearchIndex])
    def store(self, stack, request):
        yield from request.param.at(shared_search_server(stack, request.param.type).address)


class TestRedis(Conformance):
    @pytest.fixture(params=[Hashes, Strings, Sets, SortedSets, Sums])
    def store(self, stack, request):
        yield from request.param.at(stack.redis.address)
