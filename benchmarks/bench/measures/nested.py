"""Nested documents from Postgres into OpenSearch: the first load, and then a backlog of updates."""

import time
from collections.abc import Callable

import psutil

from benchmarks.bench import orders
from benchmarks.bench.bench import WAIT_SECONDS, Bench, cdc_run, configure
from benchmarks.bench.clock import STALL_SECONDS, timed, watch
from benchmarks.bench.delivery import Expected
from benchmarks.bench.indexes import Indexes
from benchmarks.bench.measures.redis_worker import RedisStore
from benchmarks.bench.outcomes import ContestantFailed, Outcome, Outcomes, in_turn, median_of_turns
from benchmarks.bench.pgsync import PGSync, programs
from tests.support.rig import Rig


class Course:
    """The same two legs for every contestant."""

    def __init__(self, bench: Bench, rig: Rig) -> None:
        self.rig, self._indexes = rig, Indexes(rig)
        self._documents, self._updates = bench.scaled(75_000), bench.scaled(12_000)
        orders.create(rig, self._documents)

    def load(self) -> Outcome:
        """From its first read of the rows, since one contestant's reader can run far ahead of its index."""
        _wait_for_session(self.rig, "query ~ '^(COPY|DECLARE|FETCH)' AND query !~ 'LIMIT 0'")
        samples = watch(self._indexes.written, lambda written: written >= self._documents)
        self._require_documents()
        return timed(samples, lambda written: min(written, self._documents), 0)

    def update(self, load: Outcome, reader: psutil.Process) -> Outcome:
        """The reader, warm from the load, is paused while the backlog is written. The clock starts as it goes on."""
        before = self._indexes.written()
        reader.suspend()
        try:
            orders.update(self.rig, self._updates)
        finally:
            reader.resume()
        began = time.monotonic()
        samples = watch(self._indexes.written, lambda written: written - before >= self._updates, reader, 5)
        self._require_documents()
        return Outcome(load.figures | {"update_rate": self._updates / (samples[-1].at - began)}, None, load.too_short)

    def _require_documents(self) -> None:
        Expected(self.rig, "documents", "id").require_rows(orders.with_lines_in_order(self._indexes.rows()))


def measure(bench: Bench) -> Outcomes:
    programs()  # installed before any contestant runs

    def turn(contestant: Callable[[Course], Outcome]) -> Outcome:
        with bench.rig("opensearch", "redis") as rig:
            try:
                return contestant(Course(bench, rig))
            finally:
                RedisStore(rig).clear()  # PGSync's queue

    turn(_headrace)  # untimed: a new OpenSearch spends a core on its JIT for the first 100,000 documents or so
    contestants = {
        "pgsync --wal": lambda: turn(_pgsync_by_wal),
        "headrace": lambda: turn(_headrace),
        "pgsync": lambda: turn(_pgsync_by_triggers),
    }
    return median_of_turns(lambda: in_turn(contestants))


def _headrace(course: Course) -> Outcome:
    configure(course.rig, None, search={"documents": {"from": "order"}}, documents={"order": orders.DOCUMENT})
    with cdc_run(course.rig) as running:
        reader = running.child("store")
        load = course.load()
        course.rig.wait(WAIT_SECONDS)
        return course.update(load, reader)


def _pgsync_by_triggers(course: Course) -> Outcome:
    with PGSync(course.rig, orders.PGSYNC_NODES).running("--bootstrap", "--daemon") as process:
        load = course.load()
        _wait_for_session(course.rig, "query LIKE 'LISTEN%'")
        return course.update(load, process)


def _pgsync_by_wal(course: Course) -> Outcome:
    """This mode makes the slot and streams, but does not load. A plain run in between does."""
    pgsync, streaming = PGSync(course.rig, orders.PGSYNC_NODES), "query LIKE 'START_REPLICATION%'"
    with pgsync.running("--bootstrap", "--wal"):
        _wait_for_session(course.rig, streaming)
    with pgsync.running() as process:
        load = course.load()
        process.wait(STALL_SECONDS)
    with pgsync.running("--wal") as process:
        _wait_for_session(course.rig, streaming)
        return course.update(load, process)


def _wait_for_session(rig: Rig, condition: str) -> None:
    query = f"SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND {condition}"
    deadline = time.monotonic() + STALL_SECONDS
    with rig.connect(autocommit=True) as connection:
        while not connection.execute(query).fetchall():
            if time.monotonic() > deadline:
                raise ContestantFailed(f"It had no session with {condition}.")
            time.sleep(0.005)
