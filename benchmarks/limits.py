"""The reader at its limits: peak memory through huge inputs with a kill in the middle, and WAL held when idle.

`make limits` runs it all. `python -m benchmarks.limits 0.01` runs a hundredth.
"""

import json
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import psutil
from confluent_kafka import Consumer, TopicPartition

from cdc.dev.servers import KafkaBroker, Postgres, Server
from cdc.kafka import topics
from tests.support.rig import Rig
from tests.support.running import Processes

LIMIT_MB = 200
HOUR = 3600
NARROW = "CREATE TABLE items (id int PRIMARY KEY, n int, name text);"
NARROW_ROWS = "INSERT INTO items SELECT i, i, md5(i::text) FROM generate_series(1, {}) i;"
WIDE = "CREATE TABLE items (id int PRIMARY KEY, n int, body text); ALTER TABLE items ALTER body SET STORAGE EXTERNAL;"
WIDE_ROWS = """
    INSERT INTO items SELECT i, 0, i || body
      FROM generate_series(1, {}) i, (SELECT string_agg(md5(n::text), '') body FROM generate_series(1, 32768) n) b;
"""


def peak_mb(process: psutil.Process) -> float:
    """The kernel's own high-water mark, so that no spike falls between two samples."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def written(rig: Rig) -> int:
    kafka, name = rig.pipeline().kafka, rig.topic("items")
    topic = topics.find(kafka, name)
    return sum(topics.end_offsets(kafka, topic, stable=True).values()) if topic else 0


def times_seen(rig: Rig, rows: int) -> bytearray:
    """How many committed records each key has, by a plain consumer."""
    seen = bytearray(rows)
    config = {"bootstrap.servers": rig.addresses["KAFKA_BROKERS"], "group.id": "limits", "enable.partition.eof": True}
    with closing(Consumer(config | {"isolation.level": "read_committed", "fetch.queue.backoff.ms": 5})) as consumer:
        unfinished = set(rig.kafka.list_topics(rig.topic("items")).topics[rig.topic("items")].partitions)
        consumer.assign([TopicPartition(rig.topic("items"), partition, 0) for partition in unfinished])
        while unfinished:
            for message in consumer.consume(200, 0.1):
                if message.error():
                    unfinished.remove(message.partition())
                else:
                    seen[int((message.key() or b"")[6:-1]) - 1] += 1
    return seen


def with_a_kill(
    rig: Rig, running: Processes, title: str, rows: int, records_a_key: int, start: Callable[[], object]
) -> bool:
    before = written(rig)
    start()
    while (at_kill := written(rig) - before) < rows * 0.4:
        time.sleep(0.1)
    peak = peak_mb(running.child("store"))
    running.kill("store")
    rig.wait(HOUR)
    peak = max(peak, peak_mb(running.child("store")))
    exact = times_seen(rig, rows).count(records_a_key) == rows
    result = {"case": title, "rows": rows, "peak_mb": round(peak), "records_before_kill": at_kill, "each_once": exact}
    print(json.dumps(result), flush=True)
    return exact and peak < LIMIT_MB


def transaction(rig: Rig, scale: float) -> bool:
    rows = int(5_000_000 * scale)
    rig.sql(NARROW)
    running = rig.run()
    rig.wait()
    return with_a_kill(rig, running, "one transaction", rows, 1, lambda: rig.sql(NARROW_ROWS.format(rows)))


def snapshot(rig: Rig, scale: float) -> bool:
    rows = int(10_000_000 * scale)
    rig.sql(NARROW + NARROW_ROWS.format(rows))
    return with_a_kill(rig, rig.run(), "snapshot", rows, 1, lambda: None)


def large_rows(rig: Rig, scale: float) -> bool:
    rows = max(100, int(500 * scale))
    rig.sql(WIDE + WIDE_ROWS.format(rows))
    running = rig.run()
    steps: list[tuple[str, Callable[[], object]]] = [
        ("snapshot", lambda: None),
        ("streamed", lambda: rig.sql("UPDATE items SET body = body || '!'")),
        ("left alone by an update", lambda: rig.sql("UPDATE items SET n = 1")),
        ("refreshed and swept", lambda: rig.pipeline().connectors["store"].request_refresh(rig.topic("items"))),
    ]
    passed = [
        with_a_kill(rig, running, f"1 MB rows, {title}", rows, n, step) for n, (title, step) in enumerate(steps, 1)
    ]
    return all(passed)


def quiet_tables(rig: Rig, scale: float) -> bool:
    rig.sql(NARROW + WIDE.replace("items", "elsewhere"))
    rig.run()
    rig.wait()
    [(start,)] = rig.sql("SELECT pg_current_wal_lsn()::text")
    for _ in range(max(1, int(20 * scale))):
        rig.sql("TRUNCATE elsewhere;" + WIDE_ROWS.replace("items", "elsewhere").format(50))
    [(wal,)] = rig.sql("SELECT (pg_current_wal_lsn() - %s::pg_lsn)::int8", [start])
    ended = time.monotonic()

    def held() -> int:
        return rig.pipeline().connectors["store"].status().held_bytes or 0

    while held() >= 1e6 and time.monotonic() - ended < 180:
        time.sleep(1)
    seconds = round(time.monotonic() - ended)
    print(json.dumps({"case": "quiet tables", "wal_mb": round(wal / 1e6), "held_bytes": held(), "after_s": seconds}))
    return held() < 1e6


@contextmanager
def servers(postgres_settings: dict[str, str] | None = None) -> Iterator[tuple[dict[str, str], Path]]:
    with tempfile.TemporaryDirectory(prefix="headrace-limits-") as name, ExitStack() as stack:
        directory = Path(name)
        directory.chmod(0o755)
        started: list[Server] = [
            KafkaBroker(directory / "kafka"),
            Postgres(directory / "postgres", settings=postgres_settings),
        ]
        for server in started:
            stack.callback(server.stop, signal.SIGKILL)
            server.start()
        yield {server.variable: server.address for server in started}, directory


def main(scale: float) -> bool:
    passed = []
    with servers() as (addresses, directory):
        for case in (large_rows, quiet_tables, transaction, snapshot):
            with closing(Rig(addresses, directory, private=("ELASTICSEARCH_URL", "REDIS_URL"))) as rig:
                rig.configure(["items"], kafka={"partitions": 4})
                passed.append(case(rig, scale))
    return all(passed)


if __name__ == "__main__":
    sys.exit(not main(float(sys.argv[1]) if len(sys.argv) > 1 else 1))
