"""From a commit to its row being readable, under a steady load of one-row transactions."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from confluent_kafka.admin import NewTopic

from benchmarks.bench import arrivals, debezium, workloads
from benchmarks.bench.arrivals import Poll
from benchmarks.bench.bench import PARTITIONS, WAIT_SECONDS, Bench, cdc_run, configure
from benchmarks.bench.clock import STALL_SECONDS
from benchmarks.bench.measures.redis_worker import VIEW
from benchmarks.bench.outcomes import ContestantFailed, Outcome, Outcomes, in_turn
from tests.support.rig import Rig

TRANSACTIONS_A_SECOND = 500
WRITERS = 4

_INSERT = f"INSERT INTO items SELECT {workloads.NARROW_ROW} FROM nextval('ids') i;"


def measure(bench: Bench) -> Outcomes:
    return in_turn(
        {
            "headrace": lambda: to_redis(bench),
            "debezium to kafka": lambda: _turn(bench, partial(_debezium_to_kafka, debezium.TUNING)),
            "debezium with no waits": lambda: _turn(bench, partial(_debezium_to_kafka, debezium.NO_WAITS)),
            "headrace to searchable": lambda: _turn(bench, _to_searchable, "elasticsearch"),
        }
    )


def to_redis(bench: Bench) -> Outcome:
    return _turn(bench, _to_redis, "redis")


@contextmanager
def _to_redis(rig: Rig) -> Iterator[Poll]:
    configure(rig, ["items"], cache={"items": VIEW})
    with cdc_run(rig), arrivals.in_redis(rig) as poll:
        rig.wait(WAIT_SECONDS)
        yield poll


@contextmanager
def _to_searchable(rig: Rig) -> Iterator[Poll]:
    configure(rig, ["items"], search={"items": {"from": "items"}})
    with cdc_run(rig), arrivals.in_search(rig) as poll:
        rig.wait(WAIT_SECONDS)
        yield poll


@contextmanager
def _debezium_to_kafka(tuning: dict[str, object], rig: Rig) -> Iterator[Poll]:
    topic = debezium.topic(rig, "items")
    rig.kafka.create_topics([NewTopic(topic, PARTITIONS, config={"cleanup.policy": "compact"})])[topic].result()
    debezium.make_slot(rig, debezium.name(rig), ["items"])
    with debezium.running(rig, tuning=tuning), arrivals.in_kafka(rig, topic) as poll:
        yield poll


def _turn(bench: Bench, pipeline: Callable[[Rig], AbstractContextManager[Poll]], *stores: str) -> Outcome:
    """A burst and then the first of the steady transactions warm it up."""
    burst, untimed, timed = workloads.narrow(bench.scaled(100_000), 0), bench.scaled(12_500), bench.scaled(12_500)
    arrived: dict[int, float] = {}
    with bench.rig(*stores) as rig:
        burst.create(rig)
        rig.sql(f"CREATE SEQUENCE ids START {burst.changes + 1}")
        with pipeline(rig) as poll:
            burst.write_backlog(rig)
            _note_arrivals(poll, arrived, burst.changes)
            options = f"--rate={TRANSACTIONS_A_SECOND}", f"--client={WRITERS}", f"-t{(untimed + timed) // WRITERS}"
            with workloads.pgbench(rig, *options, script=_INSERT) as writer:
                _note_arrivals(poll, arrived, burst.changes + untimed + timed)
                writer.communicate()
        written = dict(rig.sql("SELECT id, extract(epoch FROM created_at)::float8 FROM items"))
    if written.keys() != arrived.keys():
        raise ContestantFailed("The rows that arrived are not those that were written.")
    times = {key: at for key, at in written.items() if key > burst.changes + untimed}
    percentiles = statistics.quantiles([(arrived[key] - at) * 1000 for key, at in times.items()], n=100)
    reached = len(times) / (max(times.values()) - min(times.values()))
    return Outcome({"p50_ms": percentiles[49], "p99_ms": percentiles[98], "transaction_rate": reached})


def _note_arrivals(poll: Poll, arrived: dict[int, float], total: int) -> None:
    last = time.time()
    while len(arrived) < total:
        keys, now = poll(), time.time()  # the clock that Postgres reads too
        for key in keys:
            if key not in arrived:
                arrived[key] = last = now
        if now - last > STALL_SECONDS:
            raise ContestantFailed(f"Only {len(arrived)} of {total} rows arrived.")
