"""Random changes over five tables, with kills. Each document, set, ranking and sum must equal one SQL query's."""

import json
import os
import random
import time
from contextlib import closing, suppress

import psycopg
import pytest

from tests.documents import shop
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
