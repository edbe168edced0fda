"""Keeps a long-lived process at the size of what it uses, whatever bursts and outages it has seen."""

import ctypes
import gc
import os
import threading
import time

RELEASE_SECONDS = 10
_M_ARENA_MAX = -8

_libc = ctypes.CDLL(None)
_is_glibc = hasattr(_libc, "malloc_trim")


def use_one_heap() -> None:
    """Call before the first thread starts.

    glibc gives threads heaps of their own, and never trims the top of those. Each Kafka client brings threads, so a
    process would grow until every heap had seen the largest batch.
    """
    if _is_glibc and "MALLOC_ARENA_MAX" not in os.environ:
        _libc.mallopt(_M_ARENA_MAX, 1)


def release_periodically(seconds: float = RELEASE_SECONDS) -> None:
    """From now on, collect cycles and give freed memory back to the system.

    Python collects by the count of objects, which says little here. A batch is thousands of objects with no cycle,
    while one error's traceback can hold a whole batch in a cycle of few.
    """

    def release() -> None:
        while True:
            time.sleep(seconds)
            gc.collect()
            if _is_glibc:
                _libc.malloc_trim(0)

    collect_seldom()
    threading.Thread(target=release, daemon=True).start()


def collect_seldom() -> None:
    """Spares a process that works on large batches most passes of the collector."""
    gc.freeze()  # a pass over all that was imported would hold up a commit
    gc.set_threshold(20_000)
