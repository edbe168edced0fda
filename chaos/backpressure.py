"""The workers' memory while a backlog piles up behind stores that are absent, stalled or slow."""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from statistics import median

from chaos.copies import READER, SINKS
from chaos.network import Link
from chaos.trial import Trial, say, trial
from chaos.usage import Usage
from chaos.waiting import within

STEPS = 10
STEP_SECONDS = 8  # all of them outlast a store's time-out, and a batch's lifetime
SLOW_SECONDS = 0.5
MOST_GROWTH_MB = 15  # from half of the backlog to all of it
ROWS = 4000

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


def backpressure(troubles: Iterable[str], rows: int) -> list[str]:
    """`rows` change in each table during each trouble. Returns the problems."""
    with trial(seed=0, rate=1, brokers=1, copies=1) as running:
        running.cluster.databases.query(_PREPARE)
        for trouble in troubles:
            if _settle(running):
                _measure(running, trouble, rows)
        _settle(running)
        return running.problems


def _settle(running: Trial) -> bool:
    waited = running.cluster.cdc("wait", "--timeout", "900", timeout=1000)
    running.problems += [waited.stderr] if waited.returncode else running.checker.check_views()
    return not running.problems


def _measure(running: Trial, trouble: str, rows: int) -> None:
    [copy], databases = running.cluster.copies, running.cluster.databases
    processes = {name: process for name in (READER, *SINKS) if (process := copy.child(name))}
    peaks = {name: [0.0] * STEPS for name in processes}
    before = {name: Usage.of(process).memory_mb for name, process in processes.items()}
    with ExitStack() as troubles:
        for sink in SINKS:
            troubles.enter_context(TROUBLES[trouble](copy.links[sink]))
        for step in range(STEPS):
            began = time.monotonic()
            for _ in range(max(1, rows // STEPS // ROWS)):
                databases.query(_WRITE)
            [(lsn,)] = databases.query("SELECT pg_current_wal_lsn()")
            confirmed = f"SELECT 1 FROM pg_replication_slots WHERE failover AND confirmed_flush_lsn >= '{lsn}'"

            def is_read(step: int = step, began: float = began, confirmed: str = confirmed) -> bool:
                for name, process in processes.items():
                    peaks[name][step] = max(peaks[name][step], Usage.of(process).memory_mb)
                return time.monotonic() - began > STEP_SECONDS and bool(databases.query(confirmed))

            if not within(300, is_read):
                running.problems.append(f"The reader was held up by stores that are {trouble}")
    for name, series in peaks.items():
        say(f"{trouble}: {name} had {before[name]:.0f} MB, then {' '.join(f'{peak:.0f}' for peak in series)}")
        # A busy worker swings by tens of megabytes as its views' batches overlap, so one peak alone is no growth.
        if (grown := median(series[STEPS // 2 :]) - max(series[: STEPS // 2])) > MOST_GROWTH_MB:
            running.problems.append(f"{name} grew by {grown:.0f} MB while the stores were {trouble}")
