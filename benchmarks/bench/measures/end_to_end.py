"""From Postgres into a store, against Debezium with a sink. Both stay up, and drain the same backlogs in turn."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import psutil
from confluent_kafka.admin import NewTopic

from benchmarks.bench import debezium, workloads
from benchmarks.bench.bench import PARTITIONS, WAIT_SECONDS, Bench, cdc_run, configure
from benchmarks.bench.clock import cpu_seconds, family_of, watch
from benchmarks.bench.delivery import Expected
from benchmarks.bench.measures.redis_worker import RedisStore
from benchmarks.bench.measures.search_worker import SearchStore
from benchmarks.bench.outcomes import Outcome, Outcomes, in_turn, median_of_turns
from benchmarks.bench.workers import Store
from tests.support.rig import Rig
from tests.support.waiting import eventually


@dataclass
class Contestant:
    """A running pipeline, with a database of its own."""

    rig: Rig
    store: Store
    process: psutil.Process
    rows: int = 0

    def drain(self, rows: int) -> Outcome:
        """Timed whole, since its reader runs ahead: the second half would time the sink alone."""
        with self._stream_paused():
            workloads.narrow(0, rows, after=self.rows).write_backlog(self.rig)
            goal, cpu = self.store.written() + rows, sum(map(cpu_seconds, family_of(self.process)))
        began = time.monotonic()
        last = watch(self.store.written, lambda written: written >= goal, self.process, still_seconds=0)[-1]
        self.rows += rows
        assert last.cpu_seconds and last.peak_mb
        cpu_us = (last.cpu_seconds - cpu) / rows * 1e6
        return Outcome({"rate": rows / (last.at - began), "rows": rows, "cpu_us": cpu_us, "peak_mb": last.peak_mb})

    def require_rows(self) -> None:
        Expected(self.rig, "items", "id").require_rows(self.store.rows())

    @contextmanager
    def _stream_paused(self) -> Iterator[None]:
        query = "SELECT active_pid FROM pg_replication_slots WHERE database = current_database() AND active"
        [(pid,)] = eventually(lambda: self.rig.sql(query))
        (sender := psutil.Process(pid)).suspend()
        try:
            yield
        finally:
            sender.resume()


def to_search(bench: Bench) -> Outcomes:
    return _race(bench, "elasticsearch", SearchStore, _same_index)


def to_redis(bench: Bench) -> Outcomes:
    return _race(bench, "redis", RedisStore, lambda ours, theirs: f"{theirs.name}:item:")


def _race(bench: Bench, server: str, store: Callable[[Rig], Store], target: Callable[[Rig, Rig], str]) -> Outcomes:
    warm_up, rows = bench.scaled(600_000), bench.scaled(400_000)
    with ExitStack() as stack:
        ours, theirs = (stack.enter_context(bench.rig(server)) for _ in range(2))
        for rig in (ours, theirs):
            workloads.narrow(0, 0).create(rig)
        headrace = stack.enter_context(_headrace(ours, store(ours)))
        peer = stack.enter_context(_debezium(theirs, store(theirs), target(ours, theirs)))
        contestants = {"headrace": headrace, "debezium": peer}
        for each in contestants.values():
            each.drain(warm_up)
        outcomes = median_of_turns(lambda: in_turn({name: partial(c.drain, rows) for name, c in contestants.items()}))
        for each in contestants.values():
            each.require_rows()
        return outcomes


@contextmanager
def _headrace(rig: Rig, store: Store) -> Iterator[Contestant]:
    configure(rig, ["items"], **{store.sink: {"items": store.view}})
    with cdc_run(rig) as running:
        rig.wait(WAIT_SECONDS)
        yield Contestant(rig, store, psutil.Process(running.supervisor.pid))


@contextmanager
def _debezium(rig: Rig, store: Store, target: str) -> Iterator[Contestant]:
    topic = debezium.topic(rig, "items")
    rig.kafka.create_topics([NewTopic(topic, PARTITIONS, config={"cleanup.policy": "compact"})])[topic].result()
    debezium.make_slot(rig, debezium.name(rig), ["items"])
    with debezium.running(rig, sink=debezium.plain_sink(topic, rig.addresses[store.variable], target)) as process:
        yield Contestant(rig, store, process)


def _same_index(ours: Rig, theirs: Rig) -> str:
    """With the fields and shards of ours, so that the server does the same work for a row."""
    [made] = ours.search.indices.get(index=f"{ours.name}-items").values()
    shards = {name: made["settings"]["index"][name] for name in ("number_of_shards", "number_of_replicas")}
    index = f"{theirs.name}-items"
    theirs.search.indices.create(index=index, mappings={"properties": made["mappings"]["properties"]}, settings=shards)
    return index
