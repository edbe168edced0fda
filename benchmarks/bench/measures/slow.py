"""A backlog behind a transform, or a store, that takes 7 ms for each row."""

import statistics
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler

from benchmarks.bench import workloads
from benchmarks.bench.bench import Bench, catch_up, cdc_run, configure
from benchmarks.bench.clock import watch
from benchmarks.bench.delivery import Expected
from benchmarks.bench.indexes import Indexes
from benchmarks.bench.outcomes import Outcome, Outcomes, in_turn
from tests.sinks.proxy import search_proxy
from tests.support.rig import Rig

ROW_SECONDS = 0.007

_TRANSFORM = f"""
import pathlib, time

calls = pathlib.Path(__file__).with_suffix(".calls").open("a", buffering=1)

def slowly(row):
    began = time.monotonic()
    time.sleep({ROW_SECONDS})
    print(began, time.monotonic() - began, file=calls)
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
    """Its own rate is measured, since a busy machine makes each sleep longer."""
    with bench.rig("elasticsearch") as rig:
        _write_backlog(rig, rows)
        (module := rig.file.with_suffix(".py")).write_text(_TRANSFORM)
        configure(rig, ["items"], search={"items": {"from": "items", "transform": f"{module.stem}:slowly"}})
        ended = _drain(rig, rows)
    calls = [tuple(map(float, line.split())) for line in module.with_suffix(".calls").read_text().splitlines()]
    return _outcome(rows / (ended - calls[0][0]), statistics.mean(seconds for _, seconds in calls))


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
        ended = _drain(rig, rows)
    return _outcome(rows / (ended - requests[0]), ROW_SECONDS)


def _write_backlog(rig: Rig, rows: int) -> None:
    workload = workloads.narrow(0, rows)
    workload.create(rig)
    workload.write(rig)
    configure(rig, ["items"])
    catch_up(rig)


def _drain(rig: Rig, rows: int) -> float:
    """Returns the time at which the last row was in the store."""
    store = Indexes(rig)
    with cdc_run(rig, "search") as running:
        samples = watch(store.written, lambda written: written >= rows, running.child("search"), still_seconds=0.5)
    Expected(rig, "items", "id").require_rows(store.rows())
    return samples[-1].at


def _outcome(rate: float, own_row_seconds: float) -> Outcome:
    return Outcome({"rate": rate, "own_rate_percent": rate * own_row_seconds * 100})
