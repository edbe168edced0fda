"""From a commit to the 200 of `GET /wait`, against the same load's latency to Redis with nobody waiting."""

import asyncio
import random
import statistics
import time
from bisect import bisect_left
from contextlib import ExitStack
from urllib.parse import urlsplit

import psutil
import psycopg
from psycopg.pq.abc import PGconn

from benchmarks.bench import workloads
from benchmarks.bench.bench import WAIT_SECONDS, Bench, configure
from benchmarks.bench.measures import latency
from benchmarks.bench.measures.redis_worker import VIEW
from benchmarks.bench.outcomes import ContestantFailed, Outcome, Outcomes, in_turn, median_of_turns
from tests.support.rig import Rig
from tests.support.running import CDC
from tests.web.serving import Site

CALLERS = 200
CONNECTIONS = 8  # to Postgres, which the callers share
READ_EVERY = 20  # rounds

_INSERT = f"INSERT INTO items SELECT {workloads.NARROW_ROW} FROM nextval('ids') i RETURNING id"
_REQUEST = b"GET /wait?view=items HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n"
_LOGGED = """
    SELECT data FROM pg_logical_slot_get_binary_changes(
        %s, NULL, NULL, 'proto_version', '1', 'publication_names', 'nothing', 'messages', 'true')
"""


def measure(bench: Bench) -> Outcomes:
    pair = {"nobody waits": lambda: latency.to_redis(bench), "headrace": lambda: _turn(bench, instances=1)}
    outcomes = median_of_turns(lambda: in_turn(pair)) | in_turn({"two instances": lambda: _turn(bench, instances=2)})
    if base := outcomes["nobody waits"].figures.get("p99_ms"):
        for figures in (each.figures for each in outcomes.values() if "barrier_rate" in each.figures):
            figures["added_ms"] = max(0.1, figures["p99_ms"] - base)
    else:
        raise ContestantFailed("The pipeline's own latency was not measured.")
    return outcomes


def _turn(bench: Bench, instances: int) -> Outcome:
    """The first half of the rounds warms it up."""
    with bench.rig("redis") as rig, ExitStack() as stack:
        workloads.narrow(0, 0).create(rig)
        rig.sql("CREATE SEQUENCE ids; CREATE PUBLICATION nothing")
        configure(rig, ["items"], cache={"items": VIEW})
        running = [rig.run("--listen", "127.0.0.1:0", program=CDC) for _ in range(instances)]
        for each in running:
            stack.callback(each.stop)
        sites = [Site.of(each) for each in running]
        rig.wait(WAIT_SECONDS)
        if any(site.get("/wait?view=items&timeout=60").status != 200 for site in sites):
            raise ContestantFailed("The first wait failed.")
        servers = [each for run in running for each in (psutil.Process(run.supervisor.pid), run.child("_wait"))]
        witness = stack.enter_context(rig.connect(autocommit=True))
        witness.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput', temporary => true)", [rig.name])

        cpu_before = _cpu_seconds(servers)
        rounds = asyncio.run(_play(rig, sites, 2 * bench.scaled(12_500) / latency.TRANSACTIONS_A_SECOND))
        cpu_us = (_cpu_seconds(servers) - cpu_before) / len(rounds) * 1e6
        barriers = _barrier_times(witness, rig.name)
    timed = sorted(rounds)[len(rounds) // 2 :]
    percentiles = statistics.quantiles([seconds * 1000 for _, seconds in timed], n=100)
    return Outcome(
        {
            "p50_ms": percentiles[49],
            "p99_ms": percentiles[98],
            "transaction_rate": len(timed) / (timed[-1][0] - timed[0][0]),
            "barrier_rate": max(bisect_left(barriers, at + 1) - index for index, at in enumerate(barriers)),
            "wait_cpu_us": cpu_us,
        }
    )


class _Inserter:
    """Inserts through libpq, as pgbench does. The callers share our cores, and psycopg's own layer costs them much."""

    def __init__(self, connection: PGconn) -> None:
        self._connection = connection
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(connection.socket, self._take_answer)
        connection.prepare(b"insert", _INSERT.encode())

    def insert(self) -> asyncio.Future[int]:
        """The row's id, once it is committed."""
        self._inserted: asyncio.Future[int] = self._loop.create_future()
        self._connection.send_query_prepared(b"insert", None)
        return self._inserted

    def _take_answer(self) -> None:
        self._connection.consume_input()
        while not (self._connection.is_busy() or self._inserted.done()):
            if (result := self._connection.get_result()) is None:
                self._inserted.set_result(self._key)
            elif result.ntuples:
                self._key = int(result.get_value(0, 0) or b"")
            else:
                self._inserted.set_exception(ContestantFailed(result.get_error_message()))


async def _play(rig: Rig, sites: list[Site], seconds: float) -> list[tuple[float, float]]:
    """When each round began, and how long it took. Each caller writes at random times, and keeps its connection."""
    rounds: list[tuple[float, float]] = []
    databases: asyncio.Queue[_Inserter] = asyncio.Queue()

    async def call(number: int, due: float, end: float) -> None:
        chance, address = random.Random(number), urlsplit(sites[number % len(sites)].url)
        answers, requests = await asyncio.open_connection(address.hostname, address.port)
        while (due := due + chance.expovariate(latency.TRANSACTIONS_A_SECOND / CALLERS)) < end:
            await asyncio.sleep(due - time.monotonic())
            database = await databases.get()
            began = time.monotonic()
            key = await database.insert()
            databases.put_nowait(database)
            requests.write(_REQUEST)
            answer = await answers.readuntil(b"}\n")
            rounds.append((began, time.monotonic() - began))
            if not answer.startswith(b"HTTP/1.1 200"):
                raise ContestantFailed(f"A wait failed: {answer.splitlines()[-1].decode()}")
            if key % READ_EVERY == 0 and not rig.cache.exists(f"{rig.name}:item:{key}"):
                raise ContestantFailed("A row was missing after its wait.")
        requests.close()

    with ExitStack() as stack:
        for _ in range(CONNECTIONS):
            connection = stack.enter_context(rig.connect(autocommit=True))
            databases.put_nowait(_Inserter(connection.pgconn))
            stack.callback(asyncio.get_running_loop().remove_reader, connection.pgconn.socket)
        start = time.monotonic()
        await asyncio.gather(*(call(number, start, start + seconds) for number in range(CALLERS)))
    return rounds


def _barrier_times(witness: psycopg.Connection, slot: str) -> list[float]:
    """The commit time of each barrier, from the WAL itself."""
    times, committed = [], 0.0
    for (message,) in witness.execute(_LOGGED, [slot]):
        if message.startswith(b"B"):
            committed = int.from_bytes(message[9:17]) / 1e6
        elif message.startswith(b"M") and b'"barrier"' in message:
            times.append(committed)
    return sorted(times)


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(each.cpu_times()[:2]) for each in processes)
