"""Documents in SQL, from Postgres to Kafka: `fields` against `embed`, and one change at ten times the documents."""

import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial

import psutil

from benchmarks.bench import orders
from benchmarks.bench.bench import WAIT_SECONDS, Bench, cdc_run, configure
from benchmarks.bench.clock import watch
from benchmarks.bench.delivery import Expected
from benchmarks.bench.outcomes import ContestantFailed, Outcome, Outcomes, in_turn
from benchmarks.bench.topics import Topics
from benchmarks.fan_out import consumer_at_end
from tests.documents.shop import topic
from tests.support.rig import Rig
from tests.support.topics import compacted

REPEATS = 3
CHANGES = 100
STATISTICS_SECONDS = 2.5  # a session reports its counts when it next works, at most once a second

_CUSTOMER = "jsonb_build_object('name', c.name, 'email', c.email)"
_PRODUCT = "jsonb_build_object('name', p.name, 'price', p.price)"
_LINES = f"jsonb_agg(jsonb_build_object('id', l.id, 'quantity', l.quantity, 'product', {_PRODUCT}) ORDER BY l.id)"
_OF_LINES = "FROM lines l JOIN products p ON p.id = l.product_id"
_BY_FIELDS = {
    "table": "orders",
    "columns": ["id", "status", "note"],
    "fields": {
        "customer": f"SELECT {_CUSTOMER} FROM customers c WHERE c.id = orders.customer_id",
        "lines": f"SELECT {_LINES} {_OF_LINES} WHERE l.order_id = orders.id",
    },
}
# A grouped subquery, which a list of keys does not reach.
_BY_SQL = {
    "key": "id",
    "sql": f"""SELECT o.id, status, note, {_CUSTOMER} AS customer, lines
                 FROM orders o JOIN customers c ON c.id = customer_id
                 LEFT JOIN (SELECT order_id, {_LINES} AS lines {_OF_LINES} GROUP BY 1) g ON order_id = o.id""",
}
_ROWS_READ = "SELECT sum(seq_tup_read + idx_tup_fetch)::int8 FROM pg_stat_user_tables"


def against_embed(bench: Bench) -> Outcomes:
    documents, updates = bench.scaled(30_000), bench.scaled(6_000)

    def contest(rig: Rig, reader: psutil.Process) -> Outcome:
        refresh = partial(rig.pipeline().connectors["store"].request_refresh, topic(rig, "order"))
        loads = [_rate(rig, documents, refresh) for _ in range(REPEATS)]
        backlogs = []
        for _ in range(REPEATS):
            reader.suspend()
            orders.update(rig, updates)
            backlogs.append(_rate(rig, updates, reader.resume))
        return Outcome({"rate": statistics.median(loads), "update_rate": statistics.median(backlogs)})

    forms = {"embed": orders.DOCUMENT, "fields": _BY_FIELDS, "sql": _BY_SQL}
    return in_turn({name: partial(_turn, bench, documents, form, contest) for name, form in forms.items()})


def one_child(bench: Bench) -> Outcomes:
    sizes = {"N": bench.scaled(3_000), "10N": 10 * bench.scaled(3_000)}
    return in_turn(
        {
            f"{name}, {size}": partial(_turn, bench, documents, form, partial(_change_lines, documents))
            for name, form in (("fields", _BY_FIELDS), ("sql", _BY_SQL))
            for size, documents in sizes.items()
        }
    )


def _turn(
    bench: Bench, documents: int, form: Mapping[str, object], contest: Callable[[Rig, psutil.Process], Outcome]
) -> Outcome:
    with bench.rig() as rig:
        orders.create(rig, documents)
        configure(rig, None, documents={"order": form})
        with cdc_run(rig) as running:
            rig.wait(WAIT_SECONDS)
            reader = running.child("store")
            try:
                outcome = contest(rig, reader)
            finally:
                reader.resume()
        Expected(rig, "documents", "id").require_rows(compacted(rig.records(topic(rig, "order"))).values())
        return outcome


def _rate(rig: Rig, documents: int, begin: Callable[[], None]) -> float:
    """From the start until the topic has grown by that many."""
    topics = Topics(rig, [topic(rig, "order")])
    goal, began = sum(topics.ends().values()) + documents, time.monotonic()
    begin()
    samples = watch(lambda: sum(topics.ends().values()), lambda end: end >= goal, still_seconds=0.3)
    rig.wait(WAIT_SECONDS)
    return documents / (next(each.at for each in samples if each.position >= goal) - began)


def _change_lines(documents: int, rig: Rig, _: psutil.Process) -> Outcome:
    """Each change is waited for, so that none shares its queries with another."""
    time.sleep(STATISTICS_SECONDS)
    [(before,)], delays = rig.sql(_ROWS_READ), []
    with closing(consumer_at_end(rig, topic(rig, "order"))) as consumer, rig.connect(autocommit=True) as application:
        for number in range(CHANGES):
            line, began = 1 + number * documents * orders.LINES // CHANGES, time.monotonic()
            application.execute("UPDATE lines SET quantity = quantity + 1 WHERE id = %s", [line])
            if consumer.poll(WAIT_SECONDS) is None:
                raise ContestantFailed("A change did not arrive.")
            delays.append(time.monotonic() - began)
    time.sleep(STATISTICS_SECONDS)
    [(after,)] = rig.sql(_ROWS_READ)
    return Outcome({"p50_ms": statistics.median(delays) * 1000, "reads_a_change": (after - before) / CHANGES})
