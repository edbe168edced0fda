"""Renames a category that many products embed, with a kill in the middle, while another table is written.

`make fan-out` runs it. `python -m benchmarks.fan_out 20000` runs it with fewer products.
"""

import json
import statistics
import sys
import threading
import time
from collections import Counter
from contextlib import closing

from confluent_kafka import Consumer, TopicPartition

from benchmarks.limits import HOUR, LIMIT_MB, peak_mb, servers
from cdc.kafka import topics
from tests.documents import shop
from tests.support.rig import Rig

ROWS = """
    CREATE EXTENSION pg_stat_statements;
    CREATE TABLE other (id serial PRIMARY KEY);
    INSERT INTO categories VALUES (1, 'old');
    INSERT INTO tags SELECT n, 'tag ' || n FROM generate_series(0, 49) n;
    INSERT INTO products SELECT n, md5(n::text), n, true, 1 FROM generate_series(1, {0}) n;
    INSERT INTO reviews SELECT n, n % 5, 1, true, n % {0} + 1 FROM generate_series(1, 2 * {0}) n;
    INSERT INTO product_tags SELECT n, n % 50 FROM generate_series(1, {0}) n;
    ANALYZE
"""
READS = "SELECT sum(calls)::int FROM pg_stat_statements WHERE query LIKE 'COPY%'"


def consumer_at_end(rig: Rig, name: str) -> Consumer:
    kafka = rig.pipeline().kafka
    config = {"bootstrap.servers": rig.addresses["KAFKA_BROKERS"], "group.id": "fan-out", "fetch.wait.max.ms": 10}
    consumer = Consumer(config | {"fetch.queue.backoff.ms": 5})
    ends = topics.end_offsets(kafka, topics.describe(kafka, [name])[name])
    consumer.assign([TopicPartition(name, partition, end) for partition, end in ends.items()])
    return consumer


def probe(rig: Rig, delays: list[float], stop: threading.Event) -> None:
    """Seconds from a commit in the other table until a consumer has it."""
    with closing(consumer_at_end(rig, rig.topic("other"))) as consumer, rig.connect(autocommit=True) as application:
        while not stop.wait(0.1):
            started = time.monotonic()
            application.execute("INSERT INTO other DEFAULT VALUES")
            while consumer.poll(1) is None:
                pass
            delays.append(time.monotonic() - started)


def rename(rig: Rig, products: int) -> bool:
    rig.sql(shop.TABLES + ROWS.format(products))
    shop.configure(rig, ["other"], product=shop.PRODUCT)
    running = rig.run()
    rig.wait(HOUR)
    seen: Counter[bytes | None] = Counter()
    delays: list[float] = []
    stop = threading.Event()
    prober = threading.Thread(target=probe, args=(rig, delays, stop))

    with closing(consumer_at_end(rig, shop.topic(rig))) as consumer:

        def read_until(count: float) -> None:
            while len(seen) < count:
                seen.update(each.key() for each in consumer.consume(1000, 0.1) if b'"new"' in (each.value() or b""))

        rig.sql("SELECT pg_stat_statements_reset()")
        started = time.monotonic()
        rig.sql("UPDATE categories SET name = 'new'")
        prober.start()
        read_until(products * 0.6)
        stop.set()
        prober.join()
        peak = peak_mb(running.child("store"))
        running.kill("store")
        read_until(products)
        seconds = time.monotonic() - started
        rig.wait(HOUR)
        seen.update(each.key() for each in consumer.consume(1000, 1))
    peak = max(peak, peak_mb(running.child("store")))
    result = {
        "products": products,
        "seconds": round(seconds, 1),
        "peak_mb": round(peak),
        "row_queries": rig.sql(READS)[0][0],
        "each_once": set(seen.values()) == {1},
        "other_table_median_s": round(statistics.median(delays), 2),
        "other_table_worst_s": round(max(delays), 2),
    }
    print(json.dumps(result), flush=True)
    return bool(result["each_once"]) and peak < LIMIT_MB


def main(sizes: list[int]) -> bool:
    passed = []
    with servers({"shared_preload_libraries": "pg_stat_statements"}) as (addresses, directory):
        for products in sizes:
            with closing(Rig(addresses, directory, private=("ELASTICSEARCH_URL", "REDIS_URL"))) as rig:
                passed.append(rename(rig, products))
    return all(passed)


if __name__ == "__main__":
    sys.exit(not main([int(size) for size in sys.argv[1:]] or [20_000, 200_000]))
