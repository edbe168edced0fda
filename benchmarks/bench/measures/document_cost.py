"""What bulk updates and unused columns cost where documents embed the table, at one size and at ten times that."""

import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

import psutil

from benchmarks.bench.bench import WAIT_SECONDS, Bench, cdc_run, configure
from benchmarks.bench.clock import cpu_seconds
from benchmarks.bench.outcomes import ContestantFailed, Outcome, Outcomes, in_turn
from benchmarks.fan_out import consumer_at_end
from tests.documents import shop
from tests.support.rig import Rig, in_order
from tests.support.topics import compacted

CUSTOMERS = 1000
TRANSACTION_ROWS = 1000
UNUSED_UPDATES = 20
REPEATS = 3
PROBE_SECONDS = 0.1
STATISTICS_SECONDS = 1.2  # a busy session reports its counts once a second

_TABLES = """
    CREATE TABLE other (id serial PRIMARY KEY);
    CREATE TABLE customers (id int PRIMARY KEY, name text);
    CREATE TABLE orders (id int PRIMARY KEY, customer_id int REFERENCES customers, amount int, note text);
    CREATE TABLE plain (LIKE orders INCLUDING ALL);
    CREATE TABLE shops (id int PRIMARY KEY, name text, visits int);
    CREATE TABLE items (id int PRIMARY KEY, shop_id int REFERENCES shops);
    CREATE TABLE offers (item_id int PRIMARY KEY REFERENCES items, price int, open bool);
    ALTER TABLE orders REPLICA IDENTITY FULL; ALTER TABLE plain REPLICA IDENTITY FULL;
    INSERT INTO customers SELECT n, md5(n::text) FROM generate_series(0, {customers} - 1) n;
    INSERT INTO orders SELECT n, n % {customers}, 0, md5(n::text) FROM generate_series(1, {rows}) n;
    INSERT INTO plain TABLE orders;
    INSERT INTO shops VALUES (1, 'shop', 0);
    INSERT INTO items SELECT n, 1 FROM generate_series(1, {rows} / 2) n;
    INSERT INTO offers SELECT id, 0, id = 1 FROM items;
    CREATE INDEX ON orders (customer_id); CREATE INDEX ON plain (customer_id); CREATE INDEX ON items (shop_id);
    ANALYZE
"""
_ITEM_EMBEDS = {"shop": {"table": "shops", "columns": "name"}, "offer": {"table": "offers", "where": {"open": True}}}
_DOCUMENTS = {
    "customer": {"table": "customers", "embed": {"orders": {"table": "orders"}}},
    "item": {"table": "items", "embed": _ITEM_EMBEDS},
}
_CUSTOMERS = """
    SELECT to_jsonb(c) || jsonb_build_object(
        'orders', ARRAY(SELECT to_jsonb(o) FROM orders o WHERE customer_id = c.id ORDER BY id)) FROM customers c
"""
_ROWS_READ = "SELECT sum(seq_tup_read + idx_tup_fetch)::int8 FROM pg_stat_user_tables WHERE relname = ANY (%s)"


class DocumentCost:
    """One running pipeline, and each case's way to change its tables."""

    def __init__(self, rig: Rig, reader: psutil.Process, rows: int) -> None:
        self._rig, self._reader, self._rows = rig, reader, rows

    def plain(self, transaction_rows: int) -> Outcome:
        return Outcome(self._timed_updates("plain", transaction_rows))

    def embedded(self, transaction_rows: int) -> Outcome:
        with self._counted("customer", ["customers", "orders"]) as counts:
            figures = self._timed_updates("orders", transaction_rows)
        found = compacted(self._rig.records(shop.topic(self._rig, "customer")))
        if in_order(found.values()) != shop.selected(self._rig, _CUSTOMERS):
            raise ContestantFailed("Its documents differ from Postgres's.")
        figures["events_a_document"] = counts["events"] / REPEATS / min(CUSTOMERS, self._rows)
        figures["reads_a_row"] = counts["rows_read"] / REPEATS / self._rows - 1  # the UPDATE itself reads each once
        return Outcome(figures)

    def unused_column(self) -> Outcome:
        """Each update is waited for, so that none folds into another."""

        def cost(updates: int) -> tuple[float, float]:
            with self._counted("item", ["offers"]) as counts:  # each document has one, and nothing else reads them
                for _ in range(updates):
                    self._rig.sql("UPDATE shops SET visits = visits + 1")
                    self._rig.wait(WAIT_SECONDS)
            return counts["events"], counts["rows_read"] / (self._rows // 2)

        (events, passes), (later_events, later_passes) = cost(1), cost(UNUSED_UPDATES - 1)
        return Outcome({"events": events + later_events, "first_passes": passes, "later_passes": later_passes})

    def one_of_many(self) -> Outcome:
        touched = self._rows // 10
        with self._counted("item", ["offers"]) as counts:
            self._rig.sql(f"UPDATE offers SET price = price + 1 WHERE item_id <= {touched}")
            self._rig.wait(WAIT_SECONDS)
        return Outcome({"events": counts["events"], "touched": touched})

    def _timed_updates(self, table: str, transaction_rows: int) -> dict[str, float]:
        updates = [
            f"UPDATE {table} SET amount = amount + 1 WHERE id > {start} AND id <= {start + transaction_rows}"
            for start in range(0, self._rows, transaction_rows)
        ]
        cpu, delays = zip(*(self._timed(updates) for _ in range(REPEATS)), strict=True)
        return {"cpu_seconds": statistics.median(cpu), "other_table_ms": statistics.median(delays) * 1000}

    def _timed(self, updates: Sequence[str]) -> tuple[float, float]:
        """The reader's CPU time, and the longest that a change to another table took to reach Kafka meanwhile."""
        stop, began = threading.Event(), cpu_seconds(self._reader)
        with ThreadPoolExecutor(1) as thread, self._rig.connect(autocommit=True) as application:
            delay = thread.submit(self._longest_delay, stop)
            try:
                for update in updates:
                    application.execute(update)
                self._rig.wait(WAIT_SECONDS)
            finally:
                stop.set()
        return cpu_seconds(self._reader) - began, delay.result()

    def _longest_delay(self, stop: threading.Event) -> float:
        rig, longest = self._rig, 0.0
        with closing(consumer_at_end(rig, rig.topic("other"))) as consumer, rig.connect(autocommit=True) as application:
            while not (longest and stop.wait(PROBE_SECONDS)):
                started = time.monotonic()
                application.execute("INSERT INTO other DEFAULT VALUES")
                if consumer.poll(WAIT_SECONDS) is None:
                    raise ContestantFailed("A change to another table did not arrive.")
                longest = max(longest, time.monotonic() - started)
        return longest

    @contextmanager
    def _counted(self, document: str, tables: list[str]) -> Iterator[dict[str, float]]:
        """The events of a document's topic, and the rows of these tables that Postgres reads, within a block."""

        def count() -> tuple[int, int]:
            time.sleep(STATISTICS_SECONDS)
            self._rig.wait(WAIT_SECONDS)  # which has the reader query, and so report
            return len(self._rig.records(shop.topic(self._rig, document))), self._rig.sql(_ROWS_READ, [tables])[0][0]

        counts: dict[str, float] = {}
        events, rows = count()
        yield counts
        later_events, later_rows = count()
        counts |= {"events": later_events - events, "rows_read": later_rows - rows}


def measure(bench: Bench) -> Outcomes:
    rows = bench.scaled(10_000)
    return _at_size(bench, rows, "N") | _at_size(bench, 10 * rows, "10N")


def _at_size(bench: Bench, rows: int, size: str) -> Outcomes:
    with bench.rig() as rig:
        rig.sql(_TABLES.format(rows=rows, customers=CUSTOMERS))
        configure(rig, ["other", "plain"], documents=_DOCUMENTS)
        with cdc_run(rig) as running:
            rig.wait(WAIT_SECONDS)
            cost = DocumentCost(rig, running.child("store"), rows)
            cases: dict[str, Callable[[], Outcome]] = {
                "plain UPDATE": partial(cost.plain, rows),
                "embedded UPDATE": partial(cost.embedded, rows),
                "plain transactions": partial(cost.plain, TRANSACTION_ROWS),
                "embedded transactions": partial(cost.embedded, TRANSACTION_ROWS),
                "unused column": cost.unused_column,
                "one of many changes": cost.one_of_many,
            }
            return in_turn({f"{name}, {size}": case for name, case in cases.items()})
