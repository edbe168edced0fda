"""`cdc verify` of one large view, against that of release 0.1.0 on the same rows."""

import json
import resource
import subprocess
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks.bench import workloads
from benchmarks.bench.bench import Bench, cdc_run, configure
from benchmarks.bench.clock import cpu_seconds, family_of
from benchmarks.bench.outcomes import ContestantFailed, Outcome, Outcomes, in_turn, median_of_turns
from tests.formats.released import released_cdc
from tests.support.rig import Rig
from tests.support.running import CDC

ROWS = {"elasticsearch": 1_000_000, "redis": 400_000}
LIMIT_SECONDS = 1800


def search(bench: Bench) -> Outcomes:
    return _race(bench, "elasticsearch", "documents", search={"items": {"from": "items"}})


def redis(bench: Bench) -> Outcomes:
    outcomes: Outcomes = {}
    for form in ("hash", "json"):  # one at a time, since a scan goes through every key of the database
        outcomes |= _race(bench, "redis", form, cache={"items": {"from": "items", "as": form, "key": "item:{id}"}})
    return outcomes


def _race(bench: Bench, server: str, form: str, **sinks: object) -> Outcomes:
    rows, programs = bench.scaled(ROWS[server]), {"0.1.0": released_cdc(compiled=True), "headrace": CDC}
    with bench.rig(server) as rig:
        workload = workloads.narrow(0, rows)
        workload.create(rig)
        workload.write_backlog(rig)
        configure(rig, ["items"], partitions=4, **sinks)
        with cdc_run(rig):
            rig.wait(LIMIT_SECONDS)
        verify = partial(_verify, bench, rig, server, rows)
        contestants = {f"{name}, {form}": partial(verify, program) for name, program in programs.items()}
        # Untimed: the JVM compiles its hot code, and Python that of the release.
        if server == "elasticsearch":
            verify(CDC)
        subprocess.run([*programs["0.1.0"], "check", "-c", rig.file], env=rig.environment, capture_output=True)
        return median_of_turns(lambda: in_turn(contestants))


def _verify(bench: Bench, rig: Rig, server: str, rows: int, program: Sequence[str | Path]) -> Outcome:
    def spent() -> tuple[float, float, float]:
        ours, store = resource.getrusage(resource.RUSAGE_CHILDREN), family_of(bench.servers.process(server))
        return time.monotonic(), ours.ru_utime + ours.ru_stime, sum(map(cpu_seconds, store))

    before, command = spent(), [*program, "verify", "--json", "-c", rig.file]
    done = subprocess.run(command, env=rig.environment, capture_output=True, timeout=LIMIT_SECONDS)
    seconds, cpu, store_cpu = (now - then for now, then in zip(spent(), before, strict=True))
    if done.returncode or json.loads(done.stdout)["views"][0]["rows"] != rows:
        raise ContestantFailed("It did not find every row equal.")
    per_row = {"cpu_us": cpu / rows * 1e6, "store_cpu_us": store_cpu / rows * 1e6}
    return Outcome({"rows": rows, "rate": rows / seconds, **per_row})
