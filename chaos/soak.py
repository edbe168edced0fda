"""The same processes for half an hour: under load, scraped, and made to reconnect and refill now and then."""

import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from random import Random

import urllib3

from chaos.definition import BARE
from chaos.faults import KINDS
from chaos.progress import say
from chaos.trial import Trial, trial
from chaos.usage import Usage, floors, growth, medians

MINUTES, RATE = 30, 50
SAMPLE_SECONDS = 5
FAULT_SECONDS = 10
ROUTES = ("metrics", "healthz", "readyz", "status.json", "")
# Leaks hide in the paths that start over. None of these ends a process.
FAULTS = ("cut", "lose_reply", "half_open", "cut", "lose_reply", "alter_table", "cut", "stall", "lose_reply")


def soak(
    seed: int, minutes: float = MINUTES, rate: float = RATE, product: Mapping[str, str] | None = None
) -> list[str]:
    """Returns the problems."""
    with trial(
        seed,
        rate,
        BARE,
        brokers=1,
        instances=1,
        product=product,
    ) as running:
        if running.quiet_point():
            ended = threading.Event()
            with running.workload.writing(), ThreadPoolExecutor(1) as thread:
                faults = thread.submit(_disturb, running, Random(seed), ended)
                try:
                    samples = _sample(running, time.monotonic() + minutes * 60)
                finally:
                    ended.set()
            say(f"{running.workload.committed} transactions, and {faults.result()} faults")
            running.quiet_point()
            say(f"{running.checker.streamed} streamed changes were checked")
            for name, usages in samples.items():
                print(f"{name}, by the median of each sixth:", *medians(usages), sep="\n  ")
                print("  lower quartiles of memory:", *(f"{floor:.2f}" for floor in floors(usages)))
                running.problems += [f"{name}: {problem}" for problem in growth(usages)]
        return running.problems


def _disturb(running: Trial, chance: Random, ended: threading.Event) -> int:
    met = 0
    for name in itertools.takewhile(lambda _: not ended.wait(FAULT_SECONDS), itertools.cycle(FAULTS)):
        met += KINDS[name].inflict(running.scene, chance)
    return met


def _sample(running: Trial, end: float) -> dict[str, list[Usage]]:
    [instance] = running.cluster.instances
    assert instance.supervisor
    page = instance.status_page()
    _scrape(page)  # the first look starts the process that measures
    # Found once, so that a restart, which would hide a leak, ends the run with psutil's error.
    children = {child.cmdline()[-1].strip("_"): child for child in instance.supervisor.children()}
    processes = {"supervisor": instance.supervisor, **children}
    samples: dict[str, list[Usage]] = defaultdict(list)
    for turn in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count()):
        running.problems += _scrape(page)
        for name, process in processes.items():
            samples[name].append(Usage.of(process))
        if turn % 12 == 0:
            say(" | ".join(f"{name} {usages[-1]}" for name, usages in samples.items()))
        time.sleep(SAMPLE_SECONDS)
    return samples


def _scrape(page: str) -> list[str]:
    """Only readiness may fail, as it should during a fault."""
    statuses = {route: urllib3.request("GET", page + route, timeout=60).status for route in ROUTES}
    return [f"/{route} answered {status}" for route, status in statuses.items() if status != 200 and route != "readyz"]
