"""What DDL, a TRUNCATE and a refresh cost, and how long a live change takes to reach Redis meanwhile."""

import random
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

from benchmarks.bench import workloads
from benchmarks.bench.bench import WAIT_SECONDS, Bench, cdc_run, configure
from benchmarks.bench.measures.document_cost import STATISTICS_SECONDS
from benchmarks.bench.outcomes import ContestantFailed, Outcome, Outcomes, in_turn
from benchmarks.bench.topics import Topics
from tests.support.rig import Rig

PROBE_SECONDS = 0.02

_TABLES = f"""
    CREATE TYPE mood AS ENUM ('calm');
    CREATE TABLE items ({workloads.NARROW_COLUMNS}, code varchar(10), mood mood);
    CREATE TABLE other (id bigint PRIMARY KEY, quantity int, secret text);
    INSERT INTO items SELECT {workloads.NARROW_ROW}, 'code', 'calm' FROM generate_series(1, {{rows}}) i
"""
_CACHE = {name: {"from": name, "key": f"{name}:{{id}}"} for name in ("items", "other")}
_HARMLESS = [
    "ALTER TYPE mood ADD VALUE 'glad'",
    "ALTER TABLE items ALTER code TYPE varchar(20)",
    "ALTER TABLE items ADD note text",
    "ALTER TABLE other RENAME secret TO private",
    "ALTER TABLE other DROP private",
]
_ROWS_READ = "SELECT sum(seq_tup_read + idx_tup_fetch)::int8 FROM pg_stat_user_tables"

_marks = count(10**6)


def migrations(bench: Bench) -> Outcomes:
    rows = bench.scaled(30_000)
    return _migrations(bench, rows, "N") | _migrations(bench, 10 * rows, "10N")


def live_refresh(bench: Bench) -> Outcomes:
    rows = bench.scaled(100_000)
    return in_turn({"N": lambda: _refresh(bench, rows), "10N": lambda: _refresh(bench, 10 * rows)})


@contextmanager
def _running(bench: Bench, rows: int) -> Iterator[Rig]:
    with bench.rig("redis") as rig:
        rig.sql(_TABLES.format(rows=rows) + "; INSERT INTO other VALUES (1, 0)")
        workloads.settle(rig)
        configure(rig, ["items", {"name": "other", "exclude": ["secret"]}], cache=_CACHE)
        with cdc_run(rig):
            rig.wait(WAIT_SECONDS)
            yield rig


def _migrations(bench: Bench, rows: int, size: str) -> Outcomes:
    with _running(bench, rows) as rig:

        def behind(statement: str) -> Outcome:
            return Outcome({"other_table_ms": max(_delays(rig, "other", 1, lambda: rig.sql(statement)))})

        return in_turn(
            {
                f"harmless DDL, {size}": lambda: _harmless_ddl(rig),
                f"UPDATE, {size}": lambda: behind("UPDATE items SET quantity = quantity + 1"),
                f"TRUNCATE, {size}": lambda: behind("TRUNCATE items"),
            }
        )


def _harmless_ddl(rig: Rig) -> Outcome:
    def counts() -> tuple[int, int]:
        time.sleep(STATISTICS_SECONDS)
        return sum(Topics(rig, list(map(rig.topic, _CACHE))).ends().values()), rig.sql(_ROWS_READ)[0][0]

    before = counts()
    for statement in _HARMLESS:
        rig.sql(statement)
        rig.wait(WAIT_SECONDS)
    events, rows_read = (later - earlier for later, earlier in zip(counts(), before, strict=True))
    return Outcome({"events": events, "rows_read": rows_read})


def _refresh(bench: Bench, rows: int) -> Outcome:
    with _running(bench, rows) as rig:
        connector, topics = rig.pipeline().connectors["store"], Topics(rig, [rig.topic("items")])
        before, began = sum(topics.ends().values()), time.monotonic()
        delays = _delays(rig, "items", rows, lambda: connector.request_refresh(rig.topic("items")))
        seconds = time.monotonic() - began
        if sum(topics.ends().values()) - before < rows:
            raise ContestantFailed("It did not send every row again.")
    percentiles = statistics.quantiles(delays, n=100, method="inclusive")
    return Outcome({"rate": rows / seconds, "p50_ms": percentiles[49], "p99_ms": percentiles[98]})


def _delays(rig: Rig, table: str, rows: int, begin: Callable[[], object]) -> list[float]:
    """Updates random rows until the pipeline has caught up with `begin`. Returns each one's time to Redis, in ms."""
    chance, delays = random.Random(0), []
    waiting: dict[int, tuple[int, float]] = {}  # each row and its time, by the value that was written
    with ThreadPoolExecutor(1) as thread, rig.connect(autocommit=True) as application:
        work = thread.submit(lambda: (begin(), rig.wait(WAIT_SECONDS)))
        deadline = time.monotonic() + WAIT_SECONDS
        while waiting or not work.done() or len(delays) < 2:
            if time.monotonic() > deadline:
                raise ContestantFailed("A live change did not arrive.")
            if not work.done() or len(delays) + len(waiting) < 2:
                row, mark = chance.randint(1, rows), next(_marks)
                waiting[mark] = row, time.monotonic()
                application.execute(f"UPDATE {table} SET quantity = {mark} WHERE id = {row}")
            time.sleep(PROBE_SECONDS)
            reads = rig.cache.pipeline(transaction=False)
            for row, _ in waiting.values():
                reads.hget(f"{rig.name}:{table}:{row}", "quantity")
            for mark, shown in zip(list(waiting), reads.execute(), strict=True):
                if int(shown) >= mark:
                    delays.append((time.monotonic() - waiting.pop(mark)[1]) * 1000)
        work.result()
    return delays
