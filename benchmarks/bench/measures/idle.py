"""The CPU that `cdc run` takes, with a reader and both sinks, while nothing is written."""

import time

import psutil

from benchmarks.bench import workloads
from benchmarks.bench.bench import WAIT_SECONDS, Bench, cdc_run, configure
from benchmarks.bench.clock import STILL_SECONDS, cpu_seconds, family_of
from benchmarks.bench.delivery import Expected
from benchmarks.bench.indexes import Indexes
from benchmarks.bench.measures.redis_worker import VIEW, RedisStore
from benchmarks.bench.outcomes import Outcome, Outcomes, in_turn

SECONDS = 20


def measure(bench: Bench) -> Outcomes:
    return in_turn({"headrace": lambda: _idle(bench)})


def _idle(bench: Bench) -> Outcome:
    workload = workloads.narrow(0, bench.scaled(1000))
    with bench.rig("elasticsearch", "redis") as rig:
        workload.create(rig)
        workload.write_backlog(rig)
        configure(rig, ["items"], search={"items": {"from": "items"}}, cache={"items": VIEW})
        with cdc_run(rig) as running:
            rig.wait(WAIT_SECONDS)
            time.sleep(STILL_SECONDS)
            family = family_of(psutil.Process(running.supervisor.pid))
            before, began = sum(map(cpu_seconds, family)), time.monotonic()
            time.sleep(max(STILL_SECONDS, SECONDS * min(1, bench.scale)))
            share = (sum(map(cpu_seconds, family)) - before) / (time.monotonic() - began)
        for store in (Indexes(rig), RedisStore(rig)):
            Expected(rig, "items", "id").require_rows(store.rows())
    return Outcome({"idle_percent": share * 100})
