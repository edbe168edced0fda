"""A backlog behind a transform, or a store, that takes 7 ms for each row."""

import threading
import time
from collections.abc import Callable
from functools import partial
from http.server import BaseHTTPRequestHandler

from benchmarks.bench import workloads
from benchmarks.bench.bench import Bench, catch_up, cdc_run, configure
from benchmarks.bench.clock import watch
from benchmarks.bench.delivery import Expected
from benchmarks.bench.indexes import Indexes
from benchmarks.bench.measures.redis_worker import VIEW, RedisStore
from benchmarks.bench.outcomes import Outcome, Outcomes, in_turn
from benchmarks.bench.workers import Store
from tests.sinks.proxy import search_proxy
from tests.support.rig import Rig

ROW_SECONDS = 0.007

_TRANSFORM = f"""
import pathlib, time

began = pathlib.Path(__file__).with_suffix(".began")

def slowly(row):
    if not began.exists():
        began.write_text(str(time.monotonic()))
    time.sleep({ROW_SECONDS})
    return row
"""


def measure(bench: Bench) -> Outcomes:
    kinds = {"transform": _transform, "store": _store}
    return in_turn(
        {
            f"{kind}, {rows:,} rows": partial(run, bench, bench.scaled(rows))
            for kind, run in kinds.items()
            for rows in (1000, 10_000)
        }
    )


def _transform(bench: Bench, rows: int) -> Outcome:
    with bench.rig("redis") as rig:
        _write_backlog(rig, rows)
        (module := rig.file.with_suffix(".py")).write_text(_TRANSFORM)
        configure(rig, ["items"], cache={"items": VIEW | {"transform": f"{module.stem}:slowly"}})
        return _drain(rig, RedisStore(rig), rows, lambda: float(module.with_suffix(".began").read_text()))


def _store(bench: Bench, rows: int) -> Outcome:
    """The store serves one request at a time, so that its own rate is that of the transform."""
    serving, requests = threading.Lock(), []

    def delay(handler: BaseHTTPRequestHandler, body: bytes) -> None:
        if "_bulk" in handler.path:
            requests.append(time.monotonic())
            with serving:
                time.sleep(ROW_SECONDS * body.count(b"\n") / 2)

    with bench.rig("elasticsearch") as rig, search_proxy(rig) as proxy:
        _write_backlog(rig, rows)
        proxy.intercept = delay
        configure(rig, ["items"], search={"items": {"from": "items"}})
        return _drain(rig, Indexes(rig), rows, lambda: requests[0])


def _write_backlog(rig: Rig, rows: int) -> None:
    workload = workloads.narrow(0, rows)
    workload.create(rig)
    workload.write(rig)
    configure(rig, ["items"])
    catch_up(rig)


def _drain(rig: Rig, store: Store, rows: int, began: Callable[[], float]) -> Outcome:
    """From the first row's start until the last row is in the store."""
    with cdc_run(rig, store.sink) as running:
        samples = watch(store.written, lambda written: written >= rows, running.child(store.sink), still_seconds=0.5)
    Expected(rig, "items", "id").require_rows(store.rows())
    rate = rows / (samples[-1].at - began())
    return Outcome({"rate": rate, "own_rate_percent": rate * ROW_SECONDS * 100})
