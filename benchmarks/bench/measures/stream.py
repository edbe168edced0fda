"""From the WAL into Kafka. The slots are made first, then the backlog is written, and then each drains it."""

from benchmarks.bench import debezium, workloads
from benchmarks.bench.bench import Bench, catch_up, configure
from benchmarks.bench.outcomes import Outcomes, in_turn, median_of_turns
from benchmarks.bench.readers import Readers


def narrow(bench: Bench) -> Outcomes:
    return _race(bench, workloads.narrow(bench.scaled(600_000), bench.scaled(1_000_000)), with_limit=True)


def pgbench(bench: Bench) -> Outcomes:
    return _race(bench, workloads.mixed(bench))


def wide(bench: Bench) -> Outcomes:
    return _race(bench, workloads.wide(bench.scaled(100_000), bench.scaled(100_000)), with_limit=True)


def _race(bench: Bench, workload: workloads.Workload, with_limit: bool = False) -> Outcomes:
    return median_of_turns(lambda: _turn(bench, workload, with_limit))


def _turn(bench: Bench, workload: workloads.Workload, with_limit: bool) -> Outcomes:
    with bench.rig() as rig:
        workload.create(rig)
        configure(rig, list(workload.keys))
        readers = Readers(rig, workload)
        contestants = {"headrace": readers.headrace, "debezium": readers.debezium}
        catch_up(rig)
        debezium.make_slot(rig, debezium.name(rig), workload.keys)
        if with_limit:
            debezium.make_slot(rig, readers.recvlogical_slot, workload.keys)
            contestants["pg_recvlogical"] = readers.recvlogical
        workload.write_backlog(rig)
        return in_turn(contestants)
