"""Five related tables, a document over all of them, and the one query that says what that should hold."""

from tests.support.rig import in_order
from tests.support.topics import compacted

TABLES = """
    CREATE TABLE categories (id int PRIMARY KEY, name text, parent_id int REFERENCES categories ON DELETE SET NULL);
    CREATE TABLE products (
        id int PRIMARY KEY, name text, price int, active bool NOT NULL DEFAULT true,
        category_id int REFERENCES categories ON DELETE SET NULL ON UPDATE CASCADE);
    CREATE TABLE reviews (
        id int PRIMARY KEY, stars int, amount numeric(20, 2), approved bool,
        product_id int REFERENCES products ON DELETE CASCADE ON UPDATE CASCADE);
    CREATE TABLE tags (id int PRIMARY KEY, label text);
    CREATE TABLE product_tags (
        product_id int REFERENCES products ON DELETE CASCADE ON UPDATE CASCADE,
        tag_id int REFERENCES tags ON DELETE CASCADE ON UPDATE CASCADE, PRIMARY KEY (product_id, tag_id));
    ALTER TABLE reviews REPLICA IDENTITY FULL;
    CREATE INDEX ON categories (parent_id); CREATE INDEX ON products (category_id);
    CREATE INDEX ON reviews (product_id); CREATE INDEX ON product_tags (tag_id);
"""
ROWS = """
    INSERT INTO categories SELECT n, 'category ' || n, nullif(n / 2, 0) FROM generate_series(1, 5) n;
    INSERT INTO products SELECT n, 'product ' || n, n, true, nullif(n % 6, 0) FROM generate_series(1, 20) n;
    INSERT INTO reviews SELECT n, n % 5, n / 7.0, n % 4 > 0, n % 15 + 1 FROM generate_series(1, 40) n;
    INSERT INTO tags SELECT n, 'tag ' || 9 - n FROM generate_series(1, 6) n;
    INSERT INTO product_tags SELECT p, t FROM generate_series(1, 20) p, generate_series(1, 6) t WHERE p % t = 1;
"""
PRODUCT = {
    "table": "products",
    "columns": ["name", "price"],
    "where": {"active": True},
    "embed": {
        "category": {
            "table": "categories",
            "columns": ["name"],
            "embed": {"parent": {"table": "categories", "columns": ["name"], "join": {"parent_id": "id"}}},
        },
        "reviews": {
            "table": "reviews",
            "columns": ["id", "stars"],
            "order_by": "stars desc",
            "where": {"approved": True},
        },
        "tags": {"table": "tags", "order_by": "label"},
    },
}
PRODUCTS = """
    SELECT jsonb_build_object('id', p.id, 'name', p.name, 'price', p.price,
        'category', (SELECT jsonb_build_object('name', c.name, 'parent',
                        (SELECT jsonb_build_object('name', up.name) FROM categories up WHERE up.id = c.parent_id))
                       FROM categories c WHERE c.id = p.category_id),
        'reviews', (SELECT coalesce(jsonb_agg(jsonb_build_object('id', id, 'stars', stars)
                                              ORDER BY stars DESC, id), '[]')
                      FROM reviews WHERE product_id = p.id AND approved),
        'tags', (SELECT coalesce(jsonb_agg(to_jsonb(t) ORDER BY label, id), '[]')
                   FROM product_tags JOIN tags t ON t.id = tag_id WHERE product_id = p.id))
      FROM products p WHERE active
"""
# No path leads from a category to a key, and its name decides which keys there are.
PATHLESS = {
    "sql": """SELECT id, price, (SELECT string_agg(name, ' ' ORDER BY id) FROM categories) AS names FROM products
               WHERE id % 2 = (SELECT count(*) % 2 FROM categories WHERE name = 'a')""",
    "key": ["id"],
}
PATHLESS_ROWS = f"SELECT to_jsonb(d) FROM ({PATHLESS['sql']}) d"


def configure(rig, tables=None, search=None, cache=None, **documents):
    rig.configure(tables, search=search, cache=cache, documents=documents)


def streaming(rig, ddl=TABLES + ROWS, tables=None, **documents):
    rig.sql(ddl)
    configure(rig, tables, **(documents or {"product": PRODUCT}))
    running = rig.start()
    rig.wait()
    return running


def selected(rig, query):
    return in_order(row for (row,) in rig.sql(query))


def topic(rig, name="product"):
    return f"{rig.name}.store.{name}"


def events(rig, name="product"):
    rig.wait()
    return sorted((r.event for r in rig.records(topic(rig, name)) if r.value), key=lambda event: event["version"])


def documents(rig, name="product"):
    """As compaction would leave them."""
    rig.wait()
    return in_order(compacted(rig.records(topic(rig, name))).values())


def assert_documents_are_right(rig):
    assert documents(rig) == selected(rig, PRODUCTS)
