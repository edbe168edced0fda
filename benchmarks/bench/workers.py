"""A worker against the limit of its store: the worker's own requests, built beforehand and sent at full speed."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import psutil

from benchmarks.bench.bench import WAIT_SECONDS, cdc_run, configure
from benchmarks.bench.clock import Sample, timed, watch
from benchmarks.bench.delivery import Expected, Row
from benchmarks.bench.outcomes import Outcome, Outcomes, in_turn, median_of_turns
from benchmarks.bench.recorder import Recording, recording
from benchmarks.bench.workloads import Workload
from tests.support.rig import Rig

WARM_UP_PASSES = 4


class Store(Protocol):
    sink: str
    variable: str  # that holds its URL
    view: dict[str, str]

    def written(self) -> int:
        """Grows by one with each row, and is cheap to ask for."""

    def rows(self) -> Iterable[Row]: ...

    def clear(self) -> None: ...

    def prebuild(self, recorded: Recording) -> Callable[[], int]:
        """What sends it all again, and returns the number of requests."""


def race(rig: Rig, store: Store, workload: Workload) -> Outcomes:
    workload.create(rig)
    workload.write_backlog(rig)
    configure(rig, ["items"])
    with cdc_run(rig):
        rig.wait(WAIT_SECONDS)
    configure(rig, ["items"], **{store.sink: {"items": store.view}})
    expected = Expected(rig, "items", "id")

    def may_be_done(written: int) -> bool:
        return written >= workload.changes

    def work() -> list[Sample[int]]:
        with cdc_run(rig, store.sink) as running:
            return watch(store.written, may_be_done, psutil.Process(running.supervisor.pid))

    def checked(samples: list[Sample[int]]) -> Outcome:
        expected.require_rows(store.rows())
        return timed(samples, lambda written: min(written, workload.changes), workload.warm_up)

    def record() -> Recording:
        with recording(rig.addresses[store.variable]) as recorded:
            rig.environment[store.variable] = recorded.url
            try:
                work()
            finally:
                rig.environment[store.variable] = rig.addresses[store.variable]
        return recorded

    def prebuilt() -> Outcome:
        store.clear()
        with ThreadPoolExecutor(1) as thread:
            sending = thread.submit(send)
            samples = watch(store.written, lambda _: sending.done())
        requests, outcome = sending.result(), checked(samples)
        outcome.figures["rows_a_request"] = workload.changes / requests
        return outcome

    def headrace() -> Outcome:
        store.clear()
        return checked(work())

    # Untimed passes warm the server. If it is still getting faster, the limit gains by that, and not the worker.
    send = store.prebuild(record())
    for _ in range(WARM_UP_PASSES):
        store.clear()
        send()
    return median_of_turns(lambda: in_turn({"headrace": headrace, "prebuilt": prebuilt}))
