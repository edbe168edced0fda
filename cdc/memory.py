"""Gives freed memory back to the system.

Each Kafka client brings threads, and glibc gives threads heaps of their own, which keep what they once held. So a
process that replaces its clients after each outage would grow until every heap had seen the largest batch.
"""

import ctypes

RELEASE_SECONDS = 10

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it


def release_freed_memory() -> None:
    if _trim:
        _trim(0)
