"""The workers' memory while a backlog piles up behind stores that are absent, stalled or slow."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from chaos.databases import Databases
from chaos.definition import BARE
from chaos.instances import READER, SINKS
from chaos.network import Link
from chaos.progress import say
from chaos.trial import Trial, trial
from chaos.usage import PeakMeter, Usage
from chaos.waiting import within

STEPS = 10
STEP_SECONDS = 8  # all of them outlast a store's time-out, and a batch's lifetime
SLOW_SECONDS = 0.5
MOST_GROWTH_MB = 15  # from half of the backlog to all of it
MOST_MB = 200  # or a process that had grown in the first half already would pass
ROWS, CHANGES = 4000, 200_000

# Wide rows in both tables that the views read. The same ones change again and again, so only the topics grow.
_PREPARE = f"""
    ALTER TABLE accounts DISABLE TRIGGER record; ALTER TABLE orders DISABLE TRIGGER record;
    ALTER TABLE orders ADD note text;
    INSERT INTO accounts SELECT n, 'wide', 0 FROM generate_series(1001, 1000 + {ROWS}) n;
    INSERT INTO orders SELECT n, 1, 0 FROM generate_series(1001, 1000 + {ROWS}) n
"""
_TEXT = "(SELECT string_agg(md5(random() || '' || id || n), '') FROM generate_series(1, 16) n)"
_WRITE = f"UPDATE accounts SET name = {_TEXT} WHERE id > 1000; UPDATE orders SET note = {_TEXT} WHERE id > 1000"


@contextmanager
def _slow(link: Link) -> Iterator[None]:
    link.delay = SLOW_SECONDS
    try:
        yield
    finally:
        link.delay = 0


TROUBLES = {"absent": Link.cut, "stalled": Link.stall, "slow": _slow}


def backpressure(troubles: Iterable[str], rows: int = CHANGES, product: Mapping[str, str] | None = None) -> list[str]:
    """`rows` change in each table during each trouble. Returns the problems."""
    with trial(
        seed=0,
        rate=1,
        definition=BARE,
        brokers=1,
        instances=1,
        product=product,
    ) as running:
        running.cluster.databases.query(_PREPARE)
        if _settle(running):
            for trouble in troubles:
                _measure(running, trouble, rows)
        return running.problems


def excesses(peaks: Sequence[float], catching_up: float) -> list[str]:
    """Checks a process by its peak in each step, and its peak as it then works the backlog off. All are in MB."""
    grown, highest = max(peaks) - max(peaks[: len(peaks) // 2]), max(*peaks, catching_up)
    found = [f"grew by {grown:.0f} MB with the second half of the backlog"] if grown > MOST_GROWTH_MB else []
    return found + ([f"reached {highest:.0f} MB"] if highest > MOST_MB else [])


def _settle(running: Trial) -> bool:
    waited = running.cluster.cdc("wait", "--timeout", "900", timeout=1000)
    problems = [waited.stderr] if waited.returncode else running.checker.check_views()
    running.problems += problems
    return not problems


def _measure(running: Trial, trouble: str, rows: int) -> None:
    [instance] = running.cluster.instances
    meters = {name: PeakMeter(process) for name in (READER, *SINKS) if (process := instance.child(name))}
    before = {name: Usage.of(meter.process).memory_mb for name, meter in meters.items()}
    peaks: dict[str, list[float]] = {name: [] for name in meters}
    with ExitStack() as troubles:
        for sink in SINKS:
            troubles.enter_context(TROUBLES[trouble](instance.links[sink]))
        for _ in range(STEPS):
            if not _add_to_backlog(running.cluster.databases, rows // STEPS):
                running.problems.append(f"The reader was held up by stores that are {trouble}")
            for name, meter in meters.items():
                peaks[name].append(meter.take())
    _settle(running)
    for name, series in peaks.items():
        catching_up = meters[name].take()
        steps = " ".join(f"{peak:.0f}" for peak in series)
        say(f"{trouble}: {name} had {before[name]:.0f} MB, then {steps}, and {catching_up:.0f} as it caught up")
        running.problems += [f"memory: {name} {each}, with stores {trouble}" for each in excesses(series, catching_up)]


def _add_to_backlog(databases: Databases, rows: int) -> bool:
    """One step. False if the reader does not confirm it."""
    began = time.monotonic()
    for _ in range(max(1, rows // ROWS)):
        databases.query(_WRITE)
    [(lsn,)] = databases.query("SELECT pg_current_wal_lsn()")
    confirmed = f"SELECT 1 FROM pg_replication_slots WHERE failover AND confirmed_flush_lsn >= '{lsn}'"
    return within(300, lambda: time.monotonic() - began > STEP_SECONDS and bool(databases.query(confirmed)))
