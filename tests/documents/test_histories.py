"""Random changes over five tables, with kills. Each document, set, ranking and sum must equal one SQL query's.

A later change would hide one that was skipped. So the second kind of history is compared after every few changes.
"""

import json
import os
import random
import time
from contextlib import closing, suppress
from functools import partial
from itertools import product

import psycopg
import pytest

from cdc_postgres.reader.documents import jobs, reads, updater
from tests.documents import shop
from tests.documents.stepping import SteppedReader
from tests.support.forked import ForkedReader
from tests.support.rig import in_order

FIRST_SEED = int(os.environ.get("CDC_TEST_FIRST_SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("CDC_TEST_SEEDS", 1)))
ROUNDS, STEPS = 2, 120

SHELF = {
    "table": "categories",
    "columns": "name",
    "embed": {
        "children": {"table": "categories", "columns": "id", "join": {"id": "parent_id"}},
        "products": {
            "table": "products",
            "columns": "id",
            "order_by": "price",
            "embed": {"tags": {"table": "tags", "columns": "label"}},
        },
    },
}
SHELVES = """
    SELECT jsonb_build_object('id', c.id, 'name', c.name,
        'children', ARRAY(SELECT jsonb_build_object('id', id) FROM categories WHERE parent_id = c.id ORDER BY id),
        'products', ARRAY(
            SELECT jsonb_build_object('id', p.id, 'tags', ARRAY(
                SELECT jsonb_build_object('label', label) FROM product_tags JOIN tags ON id = tag_id
                 WHERE product_id = p.id ORDER BY id))
              FROM products p WHERE category_id = c.id ORDER BY price, id))
      FROM categories c
"""
CACHE = {
    "shelf": {"from": "shelf", "as": "json", "key": "shelf:{id}"},
    "tagged": {"from": "product_tags", "as": "set", "key": "tagged:{tag_id}", "member": "{product_id}"},
    "dearest": {"from": "products", "as": "sorted_set", "key": "dearest:{category_id}", "member": "{id}"}
    | {"score": "price", "where": {"active": True}},
    "spent": {"from": "reviews", "as": "aggregate", "key": "spent:{product_id}", "count": "n"}
    | {"sum": {"total": "amount"}, "where": {"stars": {"gte": 1}}},
}
SETS = "SELECT tag_id::text, array_agg(product_id::text) FROM product_tags GROUP BY 1"
RANKINGS = """
    SELECT category_id::text, jsonb_object_agg(id, price) FROM products
     WHERE active AND category_id IS NOT NULL AND price IS NOT NULL GROUP BY 1
"""
SUMS = """
    SELECT product_id::text, jsonb_build_object('n', count(*)::text, 'total', sum(amount)::text) FROM reviews
     WHERE stars >= 1 AND product_id IS NOT NULL GROUP BY 1
"""

CHANGES = [
    "INSERT INTO categories VALUES ({c}, 'c{n}', {c2})",
    "UPDATE categories SET name = 'c{n}' WHERE id = {c}",
    "UPDATE categories SET parent_id = nullif({c2}, 1) WHERE id = {c}",
    "UPDATE categories SET id = {c2} WHERE id = {c}",
    "DELETE FROM categories WHERE id = {c} AND {n} % 3 = 0",
    "INSERT INTO products VALUES ({p}, 'p{n}', {n}, true, {c})",
    "UPDATE products SET category_id = nullif({c}, 2), price = nullif({n} % 9, 0) WHERE id IN ({p}, {p2})",
    "UPDATE products SET active = {n} % 3 > 0 WHERE id % 7 = {c}",
    "UPDATE products SET id = {p2} WHERE id = {p}",
    "DELETE FROM products WHERE id = {p} AND {n} % 2 = 0",
    "INSERT INTO reviews VALUES ({r}, {n} % 5, {n} * 1234567890123.01, {n} % 4 > 0, {p})",
    "UPDATE reviews SET product_id = nullif({p}, 3) WHERE id % 20 = {r} % 20",
    "UPDATE reviews SET stars = {n} % 5, amount = -amount + 0.1, approved = NOT approved WHERE id = {r}",
    "DELETE FROM reviews WHERE id = {r}",
    "INSERT INTO tags VALUES ({c}, 't{n}')",
    "UPDATE tags SET label = 't{n}' WHERE id = {c}",
    "UPDATE tags SET id = {c2} WHERE id = {c}",
    "DELETE FROM tags WHERE id = {c} AND {n} % 3 = 0",
    "INSERT INTO product_tags VALUES ({p}, {c})",
    "UPDATE product_tags SET product_id = {p2} WHERE product_id = {p}",
    "DELETE FROM product_tags WHERE product_id = {p} AND tag_id <= {c}",
]
RARE = ["TRUNCATE product_tags", "ALTER TABLE tags ALTER label TYPE text USING label || '{n}'"]


def write(application, chance):
    """One transaction. A statement that breaks a constraint is undone alone."""
    with application.transaction(force_rollback=chance.random() < 0.05):
        for _ in range(chance.choice([1, 1, 2, 6])):
            limits = {"c": 8, "c2": 8, "p": 30, "p2": 30, "r": 80, "n": 1000}
            numbers = {name: chance.randint(1, limit) for name, limit in limits.items()}
            with suppress(psycopg.IntegrityError), application.transaction():
                application.execute(chance.choice(RARE if chance.random() < 0.005 else CHANGES).format(**numbers))


def assert_views_equal_queries(rig):
    def each_key(prefix, read):
        start = f"{rig.name}:{prefix}:"
        return {key.removeprefix(start): read(key) for key in rig.cache.scan_iter(f"{start}*", count=5000)}

    assert in_order(rig.documents("product").values()) == shop.selected(rig, shop.PRODUCTS)
    assert in_order(map(json.loads, rig.keys("shelf:").values())) == shop.selected(rig, SHELVES)
    assert each_key("tagged", rig.cache.smembers) == {tag: set(members) for tag, members in rig.sql(SETS)}
    rankings = each_key("dearest", lambda key: dict(rig.cache.zrange(key, 0, -1, withscores=True)))
    assert rankings == dict(rig.sql(RANKINGS))
    assert each_key("spent", rig.cache.hgetall) == dict(rig.sql(SUMS))


@pytest.mark.parametrize("seed", SEEDS)
def test_documents_sets_rankings_and_sums_end_equal_to_sql(rig, seed):
    chance = random.Random(seed)
    rig.sql(shop.TABLES + shop.ROWS)
    rig.sql("ALTER TABLE categories REPLICA IDENTITY FULL; ALTER TABLE products REPLICA IDENTITY FULL")
    tables, search = ["products", "reviews", "product_tags"], {"product": {"from": "product"}}
    shop.configure(rig, tables, search, CACHE, product=shop.PRODUCT, shelf=SHELF)
    workers, reader = rig.run("--only", "search", "--only", "cache"), ForkedReader(rig)
    try:
        with closing(rig.connect(autocommit=True)) as application:
            for _ in range(ROUNDS):
                for step in range(STEPS):
                    write(application, chance)
                    if step % 50 == 49:
                        workers.kill("search" if step < 50 else "cache")
                    elif chance.random() < (0.3 if reader.died() else 0.015):
                        reader.close()
                        reader = ForkedReader(rig, (chance.choice(["before", "after"]), chance.randint(2, 15)))
                    time.sleep(chance.choice([0, 0, 0.02, 0.15]))  # not a wait: it varies how far behind they are
                reader.close()
                reader = ForkedReader(rig)
                rig.wait()
                assert_views_equal_queries(rig)
        verified = rig.cdc("verify")
        assert verified.returncode == 0, verified.stdout + verified.stderr
    finally:
        reader.close()


COUNTERS = "ALTER TABLE categories ADD hits int DEFAULT 0; ALTER TABLE products ADD hits int DEFAULT 0;"
NAME = "UPDATE categories SET name = '{%s}' WHERE id = {c}"
STARS = "UPDATE reviews SET stars = ascii('{%s}') WHERE product_id = {p}"
PRICE = "UPDATE products SET price = ascii('{%s}') WHERE id = {p}"
NAMES = "UPDATE categories SET name = '{%s}'"
REFRESH = "refresh "  # of one key. What follows this word commits between its SELECT and its watermark.
WRITES = ("INSERT", "UPDATE", "DELETE")
# Values come back, since only then does a digest match.
EPISODE_CHANGES = [
    *([change % "a", change % "b", change % "a"] for change in (NAME, STARS, PRICE)),
    [PRICE % "a", STARS % "b", NAME % "a", "UPDATE tags SET label = '{b}' WHERE id = {c}"],
    [NAME % "a", "UPDATE categories SET hits = hits + 1", "UPDATE products SET hits = hits + 1", NAME % "b"],
    [
        PRICE % "a",
        "DELETE FROM products WHERE id = {p}; INSERT INTO products VALUES ({p}, 'p', ascii('{a}'), true, {c})",
        "DELETE FROM products WHERE id = {p}",
        "INSERT INTO products VALUES ({p}, 'p', ascii('{a}'), true, {c})",
    ],
    [
        "UPDATE products SET name = 'p' WHERE id = {p}",
        "UPDATE products SET id = id + 100 WHERE id = {p}",
        "UPDATE products SET id = id - 100 WHERE id = {p} + 100",
    ],
    ["UPDATE products SET active = false WHERE id = {p}", STARS % "a", "UPDATE products SET active = true"],
    ["UPDATE reviews SET product_id = {p} WHERE id % 7 = {c}", "UPDATE reviews SET stars = ascii('{a}')"],
    [PRICE % "a", NAMES % "a", PRICE % "b", NAMES % "b"],
    [STARS % "a", NAMES % "a", STARS % "b", NAMES % "b"],
    *([change % "a", change % "b", REFRESH + change % "a"] for change in (PRICE, STARS)),
    *([change % "a", change % "b", REFRESH, change % "a"] for change in (PRICE, STARS)),
    [NAME % "a", "ALTER TABLE categories ALTER name TYPE text USING translate(name, 'ab', 'ba')", NAME % "a"],
]


class Episode:
    """A few changes, with a reader that is anywhere from level with them to far behind, in the slot or in its queue."""

    def __init__(self, reader, sessions, chance):
        self._reader, (self._first, self._second), self._chance = reader, sessions, chance
        a, b = chance.sample("ab", 2)
        self._values = {"a": a, "b": b, "c": chance.randint(1, 5), "p": chance.randint(1, 15)}

    def level(self, changes):
        self._apply(changes[0])
        for change in changes[1:]:
            self._reader.assert_documents_equal()
            self._apply(change)

    def queued(self, changes):
        """After the first, each change is taken from the slot, and at most its own batch reads anything."""
        reader, restarts = self._reader, self._chance.random() < 0.3
        reads_at_once = not (restarts or any(REFRESH in each for each in changes))
        self._apply(changes[0])
        reader.catch_up()
        reader.may_read = lambda: reads_at_once and reader.is_ending_batch
        for change in changes[1 : 2 if restarts else None]:
            self._apply(change)
            reader.take_changes()
        if restarts:
            reader.restart()

    def at_random(self, changes):
        reader, chance = self._reader, self._chance
        eagerness, shortness = chance.choice([0.1, 0.5, 1]), chance.choice([0, 0, 0.3])
        reader.may_read, reader.ends_batch = lambda: chance.random() < eagerness, lambda: chance.random() < shortness
        for change in changes:
            moment = chance.choice(["between", "within", "open"]) if change.startswith(WRITES) else "between"
            if moment == "within":
                reader.batch(meanwhile=partial(self._apply, change))
            elif moment == "open":  # a snapshot lists it as running, and sees a later transaction
                with self._first.transaction():
                    self._apply(change)
                    self._second.execute("UPDATE tags SET label = translate(label, 'tT', 'Tt') WHERE id = 6")
                    reader.take_changes()
            else:
                self._apply(change)
            for _ in range(chance.choice([0, 1, 1, 3])):
                reader.batch(abort=chance.random() < 0.08)

    def _apply(self, change):
        reader = self._reader
        if change.startswith(REFRESH):
            rest = change.removeprefix(REFRESH)
            reader.refresh(b'{"id":%d}' % self._values["p"], partial(self._apply, rest) if rest else None)
            return
        with suppress(psycopg.IntegrityError), self._first.transaction():  # a subtransaction, if one is open
            self._first.execute(change.format(**self._values))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("has_paths", [True, pytest.param(False, marks=pytest.mark.extended)])
def test_no_shortcut_skips_a_change(rig, monkeypatch, has_paths, seed):
    chance = random.Random(seed)
    for module, name, value in [
        (reads, "MAX_AT_ONCE", 6),
        (reads, "FEWEST_KEYS", 4),
        (reads, "MAX_KEYS", 4),
        (jobs, "MAX_JOB_MARKS", 5),
        (updater, "MAX_QUEUED_BYTES", 8000),
    ]:
        monkeypatch.setattr(module, name, value)
    rig.sql(shop.TABLES + shop.ROWS + COUNTERS)
    shop.configure(rig, product=shop.PRODUCT if has_paths else shop.PATHLESS)
    reader = SteppedReader(rig, monkeypatch, query=shop.PRODUCTS if has_paths else shop.PATHLESS_ROWS)
    relevant = [each for each in EPISODE_CHANGES if has_paths or "categories" in each[-1]]
    with closing(rig.connect(autocommit=True)) as first, closing(rig.connect(autocommit=True)) as second:
        episodes = list(product([Episode.level, Episode.queued, Episode.at_random], relevant))
        for play, changes in chance.sample(episodes, len(episodes)):
            play(Episode(reader, (first, second), chance), changes)
            reader.may_read, reader.ends_batch = lambda: True, lambda: False
            reader.assert_documents_equal()
