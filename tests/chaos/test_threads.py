import subprocess
import sys

FIRST_USES = """
import sys, threading, msgspec
from concurrent.futures import ThreadPoolExecutor
from cdc.stored import open_stored

def first_use(shape):
    together.wait()
    return open_stored(b'{"format": 1, "inner": {"n": 7}}', shape, "A record").inner.n

sys.setswitchinterval(1e-6)
together = threading.Barrier(3)
with ThreadPoolExecutor(3) as threads:
    for _ in range(1500):
        inner = msgspec.defstruct("Inner", [("n", int | None)])
        shape = msgspec.defstruct("Outer", [("inner", inner), ("format", int, 1)])
        assert list(threads.map(first_use, [shape] * 3)) == [7] * 3
"""


def test_views_may_open_a_kind_of_record_for_the_first_time_together():
    assert subprocess.run([sys.executable, "-c", FIRST_USES]).returncode == 0
