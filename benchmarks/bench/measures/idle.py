"""The CPU that `cdc run` and its servers take while nothing is written, and how soon an idle view shows a change."""

import statistics
import time
from functools import partial

import psutil

from benchmarks.bench.bench import WAIT_SECONDS, Bench, cdc_run, configure
from benchmarks.bench.clock import STALL_SECONDS, STILL_SECONDS, cpu_seconds, family_of
from benchmarks.bench.outcomes import ContestantFailed, Outcome, Outcomes, in_turn
from tests.support.rig import Rig, in_order

SECONDS = 20
SETTLE_SECONDS = 12  # for the views to fall asleep
MOST_CHANGES = 20
_LOOK_SECONDS = 0.001


def measure(bench: Bench) -> Outcomes:
    return in_turn({f"{views} views": partial(_idle, bench, views) for views in (10, 100)})


def _idle(bench: Bench, views: int) -> Outcome:
    """Each view has a table of its own. Half of them are in Redis, and half in Elasticsearch."""
    tables = [f"items_{number}" for number in range(max(2, round(views * min(1, bench.scale))))]
    cached, searched = tables[::2], tables[1::2]
    with bench.rig("elasticsearch", "redis") as rig:
        for table in tables:
            rig.sql(f"CREATE TABLE {table} (id int PRIMARY KEY, name text); INSERT INTO {table} VALUES (1, 'first')")
        cache = {table: {"from": table, "as": "hash", "key": f"{table}:{{id}}"} for table in cached}
        configure(rig, tables, search={table: {"from": table} for table in searched}, cache=cache)
        with cdc_run(rig) as running:
            rig.wait(WAIT_SECONDS)
            time.sleep(max(STILL_SECONDS, SETTLE_SECONDS * min(1, bench.scale)))
            ours = [psutil.Process(running.supervisor.pid), *map(running.child, ("store", "search", "cache"))]
            watched = {
                "idle_percent": ours,
                "kafka_percent": family_of(bench.servers.process("kafka")),
                "search_percent": family_of(bench.servers.process("elasticsearch")),
            }
            figures = _percent_of_a_core(watched, max(STILL_SECONDS, SECONDS * min(1, bench.scale)))
            figures["threads"] = sum(process.num_threads() for process in ours)
            delays = [[_delay_ms(rig, table, name) for name in ("woken", "awake")] for table in cached[:MOST_CHANGES]]
            figures["first_ms"], figures["next_ms"] = map(statistics.median, zip(*delays, strict=True))
        if any(in_order(rig.documents(table).values()) != rig.table_rows(table) for table in searched):
            raise ContestantFailed("An index differs from its table.")
    return Outcome(figures)


def _percent_of_a_core(watched: dict[str, list[psutil.Process]], seconds: float) -> dict[str, float]:
    before, began = {name: sum(map(cpu_seconds, each)) for name, each in watched.items()}, time.monotonic()
    time.sleep(seconds)
    took = time.monotonic() - began
    return {name: (sum(map(cpu_seconds, each)) - before[name]) / took * 100 for name, each in watched.items()}


def _delay_ms(rig: Rig, table: str, name: str) -> float:
    time.sleep(0.1)  # for the reader to rest too
    began = time.monotonic()
    rig.sql(f"UPDATE {table} SET name = %s", [name])
    while rig.cache.hget(f"{rig.name}:{table}:1", "name") != name:
        if time.monotonic() - began > STALL_SECONDS:
            raise ContestantFailed(f"A change of {table} did not arrive.")
        time.sleep(_LOOK_SECONDS)
    return (time.monotonic() - began) * 1000
