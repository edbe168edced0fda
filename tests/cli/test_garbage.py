import subprocess
import sys

CYCLE_IN_AN_IDLE_PROCESS = """
import threading, weakref
from cdc.supervisor.garbage import collect_by_the_clock

collect_by_the_clock(0.05)
freed, error = threading.Event(), type("Error", (Exception,), {})()
error.itself = error
weakref.finalize(error, freed.set)
del error
print(freed.wait(10))
"""


def test_cycle_is_freed_though_few_objects_are_made():
    assert subprocess.check_output([sys.executable, "-c", CYCLE_IN_AN_IDLE_PROCESS], text=True) == "True\n"
