"""What real indexes need, in one pipeline. Each document follows every table in it, and equals Postgres's answer."""

import json

import pytest

from tests.documents import shop
from tests.support.rig import in_order

TABLES = """
    CREATE TABLE shops (id int PRIMARY KEY, listed bool NOT NULL, language text);
    CREATE TABLE categories (id int PRIMARY KEY, parent_id int, name text);
    CREATE TABLE products (
        id int PRIMARY KEY, slug varchar(40) NOT NULL UNIQUE, shop_id int, category_id int, price int, list_price int);
    CREATE TABLE reviews (
        id int PRIMARY KEY, product_id int REFERENCES products ON DELETE CASCADE, stars int, paid bool);
    CREATE TABLE tags (id int PRIMARY KEY, label text);
    CREATE TABLE product_tags (product_id int, tag_id int, PRIMARY KEY (product_id, tag_id));
    CREATE TABLE translations (product_id int, language text, title text, PRIMARY KEY (product_id, language));
    CREATE TABLE users (id bigint PRIMARY KEY, name text, tag_ids int[]);
    CREATE TABLE organisations (id int PRIMARY KEY, name text);
    CREATE TABLE notes (id int PRIMARY KEY, owner_type text, owner_id int, body text);
    CREATE TABLE posts (id int PRIMARY KEY, title text);
    ALTER TABLE reviews REPLICA IDENTITY FULL; ALTER TABLE notes REPLICA IDENTITY FULL;
    ALTER TABLE products REPLICA IDENTITY FULL;
    CREATE SCHEMA reporting;
    CREATE VIEW reporting.scores AS SELECT product_id, sum(stars) AS score FROM reviews GROUP BY 1;
    CREATE VIEW reporting.rated AS SELECT id, slug, price, score FROM products JOIN reporting.scores ON product_id = id;

    INSERT INTO shops VALUES (1, true, 'de'), (2, true, 'fr');
    INSERT INTO categories VALUES (1, NULL, 'all'), (2, 1, 'toys'), (3, 2, 'kites');
    INSERT INTO products SELECT n, 'slug-' || n, n % 2 + 1, n % 3 + 1, n, 4 FROM generate_series(1, 6) n;
    INSERT INTO reviews SELECT n, n % 3 + 1, n % 5 + 1, n % 2 = 0 FROM generate_series(1, 13) n;
    INSERT INTO tags VALUES (1, 'red'), (2, 'new'), (3, 'big');
    INSERT INTO product_tags VALUES (1, 1), (1, 2), (2, 2);
    INSERT INTO translations VALUES (1, 'en', 'kite'), (1, 'fr', 'cerf-volant'), (2, 'en', 'ball');
    INSERT INTO users VALUES (9, 'ann', '{1,3}'), (10, 'bo', NULL);
    INSERT INTO organisations VALUES (9, 'acme');
    INSERT INTO notes VALUES (1, 'User', 9, 'of ann'), (2, 'Organisation', 9, 'of acme');
    INSERT INTO posts VALUES (9, 'hello');
"""
OF_PRODUCT = "FROM reviews WHERE product_id = products.id"
PRODUCT_FIELDS = {
    "reviews": f"SELECT count(*) {OF_PRODUCT}",
    "rating": f"SELECT avg(stars)::float8 {OF_PRODUCT}",
    "paid_stars": f"SELECT sum(stars) FILTER (WHERE paid) {OF_PRODUCT}",
    "newest": f"SELECT jsonb_build_object('id', id, 'stars', stars) {OF_PRODUCT} ORDER BY id DESC LIMIT 1",
    "best": f"ARRAY(SELECT id {OF_PRODUCT} ORDER BY stars DESC, id LIMIT 3)",
    "tags": "ARRAY(SELECT label FROM product_tags JOIN tags ON id = tag_id WHERE product_id = products.id ORDER BY 1)",
    "on_sale": "price < list_price",
}
USER_FIELDS = {
    "tags": "ARRAY(SELECT label FROM tags WHERE id = ANY (users.tag_ids) ORDER BY 1)",
    "notes": "ARRAY(SELECT body FROM notes WHERE owner_type = 'User' AND owner_id = users.id ORDER BY id)",
}
PATH = """
    WITH RECURSIVE up AS (
        SELECT *, 0 AS depth FROM categories WHERE id = products.category_id
        UNION ALL SELECT c.*, depth + 1 FROM categories c JOIN up ON c.id = up.parent_id)
    SELECT string_agg(name, ' > ' ORDER BY depth DESC) FROM up"""
QUERIES = {
    "unreviewed": f"SELECT id, slug FROM products WHERE NOT EXISTS (SELECT {OF_PRODUCT})",
    "note": """
        SELECT n.id, body, coalesce(u.name, o.name) AS owner FROM notes n
          LEFT JOIN users u ON owner_type = 'User' AND u.id = owner_id
          LEFT JOIN organisations o ON owner_type = 'Organisation' AND o.id = owner_id""",
    "listed": """
        SELECT p.id, coalesce(own.title, fallback.title) AS title FROM products p JOIN shops s ON s.id = shop_id
          LEFT JOIN translations own ON (own.product_id, own.language) = (p.id, s.language)
          LEFT JOIN translations fallback ON fallback.product_id = p.id AND fallback.language = 'en'
         WHERE s.listed""",
    "in_toys": f"SELECT id FROM products WHERE ({PATH}) LIKE '%toys%'",
    "cheapest": "SELECT id, price FROM products ORDER BY price, id LIMIT 2",
}
SEARCH = "SELECT 'post' AS kind, id, title FROM posts UNION ALL SELECT 'user', id, name FROM users;\n"
BY_SLUG = "SELECT slug, price FROM products"
SHOP_FIELD = {"reviews": PRODUCT_FIELDS["reviews"]}


def with_fields(columns, fields, table):
    return f"SELECT {columns}, {', '.join(f'({text}) AS {name}' for name, text in fields.items())} FROM {table}"


# Each document's settings, and the query that says what it should hold.
CASES = {
    "product": (
        {"table": "products", "columns": "price", "fields": PRODUCT_FIELDS},
        with_fields("id, price", PRODUCT_FIELDS, "products"),
    ),
    "user": (
        {"table": "users", "columns": "name", "fields": USER_FIELDS},
        with_fields("id, name", USER_FIELDS, "users"),
    ),
    "placed": (
        {"table": "products", "columns": "id", "fields": {"path": PATH}},
        with_fields("id", {"path": PATH}, "products"),
    ),
    "shop": (
        {
            "table": "shops",
            "columns": "id",
            "embed": {
                "products": {"table": "products", "join": {"id": "shop_id"}, "columns": "id", "fields": SHOP_FIELD}
            },
        },
        f"SELECT id, ARRAY(SELECT to_jsonb(p) FROM ({with_fields('id', SHOP_FIELD, 'products')}"
        " WHERE shop_id = shops.id ORDER BY id) p) AS products FROM shops",
    ),
    **{name: ({"sql": query, "key": "id"}, query) for name, query in QUERIES.items()},
    "site": ({"sql_file": "search.sql", "key": ["kind", "id"]}, SEARCH.rstrip(";\n")),
    "slug_by_sql": ({"sql": BY_SLUG, "key": "slug"}, BY_SLUG),
    "slug_by_table": ({"table": "products", "columns": "price", "key": "slug"}, BY_SLUG),
    "rated": ({"table": "reporting.rated", "key": "id"}, "SELECT * FROM reporting.rated"),
    "dear": (
        {
            "table": "reporting.rated",
            "key": "id",
            "columns": "slug",
            "where": {"price": {"gt": 1}},
            "fields": {"twice": "2 * score"},
        },
        "SELECT id, slug, 2 * score AS twice FROM reporting.rated WHERE price > 1",
    ),
}
# Each step changes tables that reach different documents, so that none is put right by another's change.
STEPS = [
    "INSERT INTO reviews VALUES (20, 5, 5, true); UPDATE users SET tag_ids = '{2}', name = 'anna' WHERE id = 9",
    "UPDATE reviews SET product_id = 6 WHERE id = 20; UPDATE organisations SET name = 'acme ltd'; DELETE FROM posts",
    "DELETE FROM reviews WHERE product_id = 2; UPDATE notes SET owner_type = 'User', owner_id = 10 WHERE id = 2",
    "UPDATE tags SET label = 'old' WHERE id = 2; UPDATE shops SET listed = id = 2; INSERT INTO posts VALUES (10, 'x')",
    "DELETE FROM product_tags WHERE tag_id = 1; DELETE FROM translations WHERE language = 'fr'",
    "UPDATE categories SET name = 'games' WHERE id = 2; UPDATE shops SET listed = true; DELETE FROM users WHERE id = 9",
    "UPDATE products SET slug = 'renamed', price = 9, shop_id = 1 WHERE id = 1; DELETE FROM products WHERE id = 3",
    "CREATE OR REPLACE VIEW reporting.scores AS SELECT product_id, sum(tag_id) AS score FROM product_tags GROUP BY 1",
    "UPDATE product_tags SET product_id = 4 WHERE product_id = 2; UPDATE categories SET name = 'toys' WHERE id = 3",
]


def assert_each_equals_its_query(rig, indexed, step):
    rig.wait()
    for name, (_, query) in CASES.items():
        held = rig.documents(name).values() if name in indexed else map(json.loads, rig.keys(f"{name}:").values())
        assert in_order(held) == shop.selected(rig, f"SELECT to_jsonb(q) FROM ({query}) q"), (name, step)


def cached(name):
    key = {"site": "{kind}:{id}", "slug_by_sql": "{slug}", "slug_by_table": "{slug}"}.get(name, "{id}")
    return {"from": name, "as": "json", "key": f"{name}:{key}"}


@pytest.mark.parametrize("indexed", [["product"], pytest.param(CASES, marks=pytest.mark.extended)], ids=["one", "all"])
def test_each_case_follows_its_tables_is_rebuilt_and_passes_verify(rig, indexed):
    """Those that are not indexed go to Redis, which is quicker, and are not rebuilt."""
    rig.sql(TABLES)
    (rig.file.parent / "search.sql").write_text(SEARCH)
    search, cache = {name: {"from": name} for name in indexed}, {n: cached(n) for n in CASES if n not in indexed}
    shop.configure(rig, None, search, cache, **{name: settings for name, (settings, _) in CASES.items()})
    rig.start()
    assert_each_equals_its_query(rig, indexed, "the snapshot")
    for step in STEPS:
        rig.sql(step)
        assert_each_equals_its_query(rig, indexed, step)
    for name in ("slug_by_sql", "slug_by_table"):
        assert "renamed" in (rig.documents(name) if name in indexed else rig.keys(f"{name}:"))
    [mapping] = rig.search.indices.get_mapping(index=f"{rig.name}-product").values()
    kinds = {name: field["type"] for name, field in mapping["mappings"]["properties"].items()}
    assert kinds.items() >= {"reviews": "long", "rating": "double", "on_sale": "boolean", "tags": "text"}.items()

    for name in indexed:
        done = rig.cdc("rebuild", name)
        assert done.returncode == 0, done.stdout + done.stderr
    assert_each_equals_its_query(rig, indexed, "the rebuild")
    verified = rig.cdc("verify")
    assert (verified.returncode, verified.stdout.count("equal to")) == (0, len(CASES)), (
        verified.stdout + verified.stderr
    )
