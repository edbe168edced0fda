"""A table that is full before the reader first starts, into Kafka."""

from benchmarks.bench import debezium, workloads
from benchmarks.bench.bench import Bench, configure
from benchmarks.bench.outcomes import Outcomes, in_turn, median_of_turns
from benchmarks.bench.readers import Readers


def measure(bench: Bench) -> Outcomes:
    return median_of_turns(lambda: _turn(bench))


def _turn(bench: Bench) -> Outcomes:
    workload = workloads.narrow(bench.scaled(600_000), bench.scaled(1_000_000))
    with bench.rig() as rig:
        workload.create(rig)
        workload.write_backlog(rig)
        configure(rig, list(workload.keys))
        debezium.make_slot(rig, debezium.name(rig), workload.keys)
        readers = Readers(rig, workload)
        return in_turn({"headrace": readers.headrace, "debezium": lambda: readers.debezium(snapshot=True)})
