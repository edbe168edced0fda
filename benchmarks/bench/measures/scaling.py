"""Our reader against itself: with ten times the rows, and with those over many tables."""

from benchmarks.bench import workloads
from benchmarks.bench.bench import Bench, catch_up, configure
from benchmarks.bench.outcomes import Outcome, Outcomes, in_turn, median_of_turns
from benchmarks.bench.readers import Readers

TABLES = 500
PARTITIONS = 1  # a table, or one small broker's cost for thousands of partitions would be all that is measured


def measure(bench: Bench) -> Outcomes:
    warm_up, rows = bench.scaled(50_000), bench.scaled(200_000)
    tables = min(TABLES, warm_up // workloads.ROWS_A_TRANSACTION)  # the warm-up writes to each

    def drain(workload: workloads.Workload) -> Outcome:
        with bench.rig() as rig:
            workload.create(rig)
            configure(rig, list(workload.keys), PARTITIONS)
            catch_up(rig)
            workload.write_backlog(rig)
            return Readers(rig, workload).headrace()

    contestants = {
        "ten times the rows": lambda: drain(workloads.narrow(warm_up, 10 * rows)),
        "one table": lambda: drain(workloads.narrow(warm_up, rows)),  # not first, when the broker may be cold
        "many tables": lambda: drain(workloads.narrow(warm_up, 10 * rows, tables)),
    }
    return median_of_turns(lambda: in_turn(contestants))
