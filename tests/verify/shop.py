"""A table with a view of every form, and an application that writes to the last fifth of it."""

import random
from contextlib import contextmanager

from tests.support.background import in_background

BRAND_SIZE = 10
TABLE = "CREATE TABLE items (id int PRIMARY KEY, brand int, name text, price numeric, n int, meta jsonb);"
ROWS = """
    INSERT INTO items
    SELECT i, i / 10, md5(i::text), i % 1000 * 0.01, i % 7, jsonb_build_object('tags', ARRAY['a', i::text])
      FROM generate_series(0, {rows} - 1) i
"""
CACHE = {
    "hash": {"key": "hash:{id}"},
    "json": {"key": "json:{id}"},
    "set": {"key": "set:{brand}", "member": "{id}"},
    "sorted_set": {"key": "sorted_set:{brand}", "member": "{id}", "score": "n"},
    "aggregate": {"key": "aggregate:{brand}", "count": "n", "sum": {"total": "price"}},
}
FORMS = ("document", *CACHE)


def prepare(rig, rows, forms=FORMS, index=None, **options):
    """Each view is named for its form."""
    rig.sql(TABLE + ROWS.format(rows=rows))
    search = {"document": {"from": "items", **(index or {})}} if "document" in forms else None
    cache = {
        form: {"from": "items", "as": form, "adopt": True, **view} for form, view in CACHE.items() if form in forms
    }
    rig.configure(["items"], search=search, cache=cache, **options)


def quiet_brands(rows):
    return range(rows // BRAND_SIZE * 4 // 5)


@contextmanager
def live_writes(rig, rows, a_second):
    """Inserts, updates, key changes and deletes, and every other write goes to one very hot row."""
    first, chance = len(quiet_brands(rows)) * BRAND_SIZE, random.Random(1)
    statements = [
        "INSERT INTO items VALUES ({id}, {other} / 10, 'new', 1.25, 0, '[]') ON CONFLICT DO NOTHING",
        "UPDATE items SET n = n + 1, price = price + 0.01, name = md5(name) WHERE id = {id}",
        "UPDATE items SET brand = {other} / 10 WHERE id = {id}",
        "UPDATE items SET id = {other} WHERE id = {id} AND NOT EXISTS (SELECT FROM items WHERE id = {other})",
        "DELETE FROM items WHERE id = {id}",
    ]

    def write(stop):
        with rig.connect(autocommit=True) as connection:
            while not stop.wait(2 / a_second):
                one, other = (chance.randrange(first + 1, rows + rows // 20) for _ in range(2))
                connection.execute(chance.choice(statements).format(id=one, other=other))
                connection.execute(f"UPDATE items SET n = n + 1, price = price + 1 WHERE id = {first}")

    with in_background(write):
        yield
