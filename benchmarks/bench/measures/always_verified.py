"""One round of the comparison that `cdc run` keeps up, over a view and over one of ten times its size."""

from functools import partial

from benchmarks.bench import workloads
from benchmarks.bench.bench import Bench, catch_up, cdc_run, configure
from benchmarks.bench.clock import cpu_seconds
from benchmarks.bench.outcomes import ContestantFailed, Outcome, Outcomes, in_turn
from benchmarks.limits import peak_mb
from cdc.kafka.verification import VerificationTopic
from tests.support.waiting import eventually

ROWS = 100_000
RATE = 20_000
LIMIT_SECONDS = 900

_VIEWS = {
    "slices": {"from": "items", "key": "item:{id}"},
    "whole": {"from": "items", "as": "aggregate", "key": "sum:{id}", "count": "n"},
}


def measure(bench: Bench) -> Outcomes:
    sizes = {"N": bench.scaled(ROWS), "10N": 10 * bench.scaled(ROWS)}
    return in_turn({f"{way}, {size}": partial(_round, bench, way, sizes[size]) for way in _VIEWS for size in sizes})


def _round(bench: Bench, way: str, rows: int) -> Outcome:
    """Its rate counts each row twice, as `rate` does: once from Postgres and once from the view."""
    with bench.rig("redis") as rig:
        workload = workloads.narrow(0, rows)
        workload.create(rig)
        workload.write_backlog(rig)
        configure(rig, ["items"], cache={"items": _VIEWS[way]})
        catch_up(rig)
        rig.set_keys(verify={"rate": RATE})
        with cdc_run(rig) as running, VerificationTopic(rig.pipeline().kafka, rig.name) as topic:
            result = eventually(lambda: topic.catch_up(stable=True).of("cache.items").result, LIMIT_SECONDS, 2)
            if not result.proved_ms:
                raise ContestantFailed("It did not prove the view equal.")
            verifier, rate = running.child("_verify"), 2000 * rows / (result.ended_ms - result.began_ms)
            cpu_us = cpu_seconds(verifier) / rows * 1e6
            return Outcome({"rows": rows, "rate": rate, "cpu_us": cpu_us, "peak_mb": peak_mb(verifier)})
