"""The shop's three stores, as its application writes and reads them."""

from collections.abc import Mapping
from typing import NamedTuple

import psycopg
import redis
from elasticsearch import Elasticsearch

PRODUCT = 999


class Prices(NamedTuple):
    postgres: int
    search: int
    cache: int


class Shop:
    """`copy` names the index and the cache keys."""

    def __init__(self, addresses: Mapping[str, str], copy: str) -> None:
        self._database = addresses["DATABASE_URL"]
        self._search = Elasticsearch(addresses["ELASTICSEARCH_URL"], request_timeout=60)
        self._cache = redis.Redis.from_url(addresses["REDIS_URL"])
        self._index = copy
        self._key = f"{copy}:{PRODUCT}"

    def create_table(self) -> None:
        with psycopg.connect(self._database) as database:
            database.execute("CREATE TABLE products (id int PRIMARY KEY, name text NOT NULL, price int NOT NULL)")
            database.execute("INSERT INTO products VALUES (%s, 'Kettle', 0)", [PRODUCT])

    def write_postgres(self, price: int) -> None:
        with psycopg.connect(self._database) as database:
            database.execute("UPDATE products SET price = %s WHERE id = %s", [price, PRODUCT])

    def write_search(self, price: int) -> None:
        self._search.index(index=self._index, id=str(PRODUCT), document={"price": price})

    def write_cache(self, price: int) -> None:
        self._cache.hset(self._key, "price", str(price))

    def prices(self) -> Prices:
        with psycopg.connect(self._database) as database:
            [(stored,)] = database.execute("SELECT price FROM products WHERE id = %s", [PRODUCT])
        found = self._search.get(index=self._index, id=str(PRODUCT))["_source"]["price"]
        return Prices(stored, found, int(self._cache.hget(self._key, "price")))  # type: ignore[arg-type]

    def delete_copies(self) -> None:
        self._search.indices.delete(index=self._index, ignore_unavailable=True)
        self._cache.delete(self._key)
