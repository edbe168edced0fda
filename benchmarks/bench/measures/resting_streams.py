"""What a further stream costs: the memory of the streams' processes at rest, and the CPU that they took to start."""

import time
from functools import partial

from benchmarks.bench import payments
from benchmarks.bench.bench import WAIT_SECONDS, Bench, cdc_run, configure
from benchmarks.bench.clock import cpu_seconds, family_of
from benchmarks.bench.measures.windows import WINDOW
from benchmarks.bench.outcomes import Outcome, Outcomes, in_turn
from cdc.runtime.memory import RELEASE_SECONDS


def measure(bench: Bench) -> Outcomes:
    return in_turn({"one stream": partial(_rest, bench, 1), "four streams": partial(_rest, bench, 4)})


def _rest(bench: Bench, streams: int) -> Outcome:
    names = [f"spend_{number}" for number in range(streams)]
    with bench.rig() as rig:
        payments.create(rig)
        payments.write(rig, 0, 1000, 100)
        configure(rig, ["payments"])
        rig.set_keys(streams=dict.fromkeys(names, WINDOW))
        with cdc_run(rig) as running:
            rig.wait(WAIT_SECONDS)
            family = {process for name in names for process in family_of(running.child(name))}
            spent = sum(map(cpu_seconds, family))
            time.sleep(2 * RELEASE_SECONDS)
            resident = sum(process.memory_info().rss for process in family)
    return Outcome({"resting_mb": resident / 1e6, "start_cpu_seconds": spent})
