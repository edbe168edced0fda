"""Work follows what differs: how many events a change causes, and how many rows the reader takes from Postgres."""

from collections import Counter

import pytest

from cdc_postgres import selects
from cdc_postgres.reader.documents import updater
from cdc_postgres.reader.documents.reads import DocumentReader
from tests.documents import shop
from tests.documents.stepping import SteppedReader

CUSTOMERS, ORDERS = 200, 10_000
TABLES = f"""
    CREATE TABLE regions (id int PRIMARY KEY, name text, visits int DEFAULT 0);
    CREATE TABLE customers (id int PRIMARY KEY, region_id int REFERENCES regions, logins int DEFAULT 0);
    CREATE TABLE orders (id int PRIMARY KEY, customer_id int REFERENCES customers, amount int, paid bool);
    CREATE TABLE lines (order_id int REFERENCES orders, n int, count int, PRIMARY KEY (order_id, n));
    CREATE TABLE other (id serial PRIMARY KEY);
    ALTER TABLE orders REPLICA IDENTITY FULL;
    CREATE INDEX ON orders (customer_id);
    INSERT INTO regions VALUES (1, 'north');
    INSERT INTO customers SELECT n, 1 FROM generate_series(0, {CUSTOMERS - 1}) n;
    INSERT INTO orders SELECT n, n % {CUSTOMERS}, 1, n = 1 OR n > {CUSTOMERS} FROM generate_series(1, {ORDERS}) n;
    INSERT INTO lines SELECT n, 1, 1 FROM generate_series(1, {ORDERS}) n;
    ANALYZE
"""
LINES = {"table": "lines", "columns": "count"}
CUSTOMER = {
    "table": "customers",
    "columns": "id",
    "embed": {
        "region": {"table": "regions", "columns": "name"},
        "orders": {"table": "orders", "columns": "amount", "where": {"paid": True}, "embed": {"lines": LINES}},
    },
}
QUERY = """
    SELECT jsonb_build_object('id', c.id, 'region', jsonb_build_object('name', name), 'orders', ARRAY(
        SELECT jsonb_build_object('amount', amount, 'lines', ARRAY(
            SELECT jsonb_build_object('count', count) FROM lines WHERE order_id = o.id))
          FROM orders o WHERE customer_id = c.id AND paid ORDER BY id))
      FROM customers c JOIN regions r ON r.id = region_id
"""
ONE_PASS = CUSTOMERS + 2 * ORDERS  # rows


class Meter:
    def __init__(self, rig, monkeypatch):
        rig.sql(TABLES)
        shop.configure(rig, ["other"], customer=CUSTOMER)
        self.reader = SteppedReader(rig, monkeypatch, "customer", QUERY)
        self._rig, self._rows, self.traced = rig, 0, 0
        lines, find_keys = selects._line_batches, DocumentReader._find_keys

        def counted_lines(connection):
            for some in lines(connection):
                self._rows += len(some)
                yield some

        def counted_find_keys(*given):
            before = self._rows
            find_keys(*given)
            self.traced += self._rows - before

        monkeypatch.setattr(selects, "_line_batches", counted_lines)
        monkeypatch.setattr(DocumentReader, "_find_keys", counted_find_keys)

    def cost(self, *transactions):
        """The events of each key, and the rows read. `traced` of those are keys that join values led to."""
        version, self._rows, self.traced = self.reader.writer.version, 0, 0
        for each in transactions:
            self._rig.sql(each)
        self.reader.assert_documents_equal()
        return Counter(each.key for each in self.reader.records() if each.version > version), self._rows


@pytest.fixture
def meter(rig, monkeypatch):
    return Meter(rig, monkeypatch)


def test_bulk_update_reads_and_sends_each_document_once(meter):
    messages = iter(range(10**9))
    meter.reader.ends_batch = lambda: next(messages) % 500 == 0  # each batch then touches every document
    by_thousands = [f"UPDATE orders SET amount = 0 WHERE (id - 1) / 1000 = {n}" for n in range(ORDERS // 1000)]
    for transactions in (["UPDATE orders SET amount = amount + 1"], by_thousands, ["UPDATE lines SET count = 2"]):
        events, rows = meter.cost(*transactions)
        assert (len(events), max(events.values())) == (CUSTOMERS, 1)
        # How many keys are found twice depends on where the batches end.
        assert rows - meter.traced < 1.01 * ONE_PASS and meter.traced <= ORDERS


def test_change_that_no_document_shows_costs_one_pass_and_then_nothing(meter, rig):
    for counter in ("UPDATE regions SET visits = visits + 1", "UPDATE customers SET logins = logins + 1"):
        events, rows = meter.cost(counter)
        assert not events and 0 < rows < 1.1 * ONE_PASS
        rig.sql("ANALYZE")  # after which Postgres describes each table again
        assert meter.cost(*[counter] * 19) == ({}, 0)

    events, _ = meter.cost(f"UPDATE orders SET amount = 7 WHERE id <= {CUSTOMERS}")  # of which one is paid
    assert events == {b'{"id":1}': 1}


def test_other_tables_pass_a_backlog_of_documents_until_the_queue_is_full(meter, rig, monkeypatch):
    reader = meter.reader
    reader.may_read = lambda: False
    for limit, passes in [(updater.MAX_QUEUED_BYTES, True), (10_000, False)]:
        monkeypatch.setattr(updater, "MAX_QUEUED_BYTES", limit)
        version, others = reader.writer.version, len(rig.events("other"))
        rig.sql(f"UPDATE orders SET amount = amount + 1 WHERE id > {ORDERS - CUSTOMERS}")
        rig.sql("INSERT INTO other DEFAULT VALUES")
        reader.take_changes()
        assert len(rig.events("other")) == others + 1
        assert all(each.version <= version for each in reader.records()) == passes
        reader.may_read = lambda: True
        reader.assert_documents_equal()
        reader.may_read = lambda: False


def test_changes_during_a_pass_over_all_documents_let_it_finish_and_ask_for_one_more(rig, monkeypatch):
    monkeypatch.setattr(selects, "MAX_ROWS", 2)
    rig.sql(shop.TABLES + shop.ROWS)
    shop.configure(rig, product=shop.PATHLESS)
    reader = SteppedReader(rig, monkeypatch, query=shop.PATHLESS_ROWS)
    cursors, names = [], ["a", "b", "c"]

    def read_before_a_rename(self, job, *given, read=DocumentReader._read_range):
        cursors.append(job.cursor)
        read(self, job, *given)
        if names:
            rig.sql(f"UPDATE categories SET name = '{names.pop()}' WHERE id = 1")

    monkeypatch.setattr(DocumentReader, "_read_range", read_before_a_rename)
    rig.sql("UPDATE categories SET name = 'd' WHERE id = 1")
    reader.until(lambda: not names)
    reader.assert_documents_equal()
    first, second = (at for at, cursor in enumerate(cursors) if cursor is None)
    assert second - first >= 5
