"""The nested workload: orders, each with its customer, and its lines with their products."""

from collections.abc import Iterable, Iterator

from benchmarks.bench.delivery import Row
from benchmarks.bench.workloads import ROWS_A_TRANSACTION, settle
from tests.support.rig import Rig

LINES = 4  # an order
ORDERS_A_CUSTOMER = 10
PRODUCTS = 1000

_TABLES = """
    CREATE TABLE customers (id int PRIMARY KEY, name text, email text);
    CREATE TABLE products (id int PRIMARY KEY, name text, price int);
    CREATE TABLE orders (id int PRIMARY KEY, status text, note text, customer_id int REFERENCES customers);
    CREATE TABLE lines (
        id int PRIMARY KEY, quantity int, order_id int REFERENCES orders, product_id int REFERENCES products);
    ALTER TABLE lines REPLICA IDENTITY FULL;
    CREATE INDEX ON orders (customer_id); CREATE INDEX ON lines (order_id); CREATE INDEX ON lines (product_id);
    CREATE VIEW documents AS
    SELECT o.id, o.status, o.note, jsonb_build_object('name', c.name, 'email', c.email) customer,
           (SELECT jsonb_agg(jsonb_build_object('id', l.id, 'quantity', l.quantity, 'product',
                                                jsonb_build_object('name', p.name, 'price', p.price)) ORDER BY l.id)
              FROM lines l JOIN products p ON p.id = l.product_id WHERE l.order_id = o.id) lines
      FROM orders o JOIN customers c ON c.id = o.customer_id;
"""
_ORDER = {"table": "orders", "columns": ["id", "status", "note"]}
_CUSTOMER = {"table": "customers", "columns": ["name", "email"]}
_LINE = {"table": "lines", "columns": ["id", "quantity"]}
_PRODUCT = {"table": "products", "columns": ["name", "price"]}
_ONE, _MANY = ({"relationship": {"variant": "object", "type": kind}} for kind in ("one_to_one", "one_to_many"))

DOCUMENT = {**_ORDER, "embed": {"customer": _CUSTOMER, "lines": {**_LINE, "embed": {"product": _PRODUCT}}}}
PGSYNC_NODES = {
    **_ORDER,
    "children": [
        {**_CUSTOMER, **_ONE, "label": "customer"},
        {**_LINE, **_MANY, "label": "lines", "children": [{**_PRODUCT, **_ONE, "label": "product"}]},
    ],
}


def create(rig: Rig, orders: int) -> None:
    rig.sql(f"""{_TABLES}
        INSERT INTO customers SELECT i, md5(i::text), 'user' || i || '@example.com'
          FROM generate_series(1, {orders // ORDERS_A_CUSTOMER}) i;
        INSERT INTO products SELECT i, 'product ' || i, i * 7 FROM generate_series(1, {PRODUCTS}) i;
        INSERT INTO orders SELECT i, 'new', md5(i::text), (i - 1) / {ORDERS_A_CUSTOMER} + 1
          FROM generate_series(1, {orders}) i;
        INSERT INTO lines SELECT i, 1, (i - 1) / {LINES} + 1, i % {PRODUCTS} + 1
          FROM generate_series(1, {orders * LINES}) i;
    """)
    settle(rig)


def update(rig: Rig, documents: int) -> None:
    """Changes each of the first documents once: in turn by their own row, by a line, and by their customer."""
    statements = [
        "UPDATE orders SET status = status || '+' WHERE id BETWEEN %s AND %s",
        f"UPDATE lines SET quantity = quantity + 1 WHERE order_id BETWEEN %s AND %s AND mod(id, {LINES}) = 0",
        "UPDATE customers SET name = 'Dr ' || name"
        " WHERE id IN (SELECT customer_id FROM orders WHERE id BETWEEN %s AND %s)",
    ]
    with rig.connect(autocommit=True) as connection:
        for number, before in enumerate(range(0, documents, ROWS_A_TRANSACTION)):
            connection.execute(statements[number % len(statements)], [before + 1, before + ROWS_A_TRANSACTION])


def with_lines_in_order(documents: Iterable[Row]) -> Iterator[Row]:
    """PGSync promises none."""
    return ({**each, "lines": sorted(each["lines"] or (), key=lambda line: line["id"])} for each in documents)
