"""Gives freed memory back to the system.

Each Kafka client brings threads, and glibc gives threads heaps of their own, which keep what they once held. So a
process that replaces its clients after each outage would grow until every heap had seen the largest batch.
"""

import ctypes
import os

RELEASE_SECONDS = 10
HEAPS = 2  # glibc's own limit is eight a core
_M_ARENA_MAX = -8

_libc = ctypes.CDLL(None)
_is_glibc = hasattr(_libc, "malloc_trim")


def limit_heaps() -> None:
    """Call before the first client is made."""
    if _is_glibc and "MALLOC_ARENA_MAX" not in os.environ:
        _libc.mallopt(_M_ARENA_MAX, HEAPS)


def release_freed_memory() -> None:
    if _is_glibc:
        _libc.malloc_trim(0)
