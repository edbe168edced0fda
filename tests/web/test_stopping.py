"""How long the supervisor waits for a child that was told to stop."""

import sys
import time

import pytest

from cdc.health.probes import instance_health
from cdc.runtime.supervisor import ChildProcess
from tests.support.waiting import eventually

SLOW_TO_STOP = """#!{python}
import json, os, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
descriptor = json.loads(input())["heartbeat_descriptor"]
beat = dict(loop="spend", state="working", phase="{phase}", at=time.monotonic(), retries=0, problem=None)
os.write(descriptor, json.dumps(dict(at=time.monotonic(), beats=[beat])).encode() + b"\\n")
time.sleep({seconds})
open("{saved}", "w")
"""


@pytest.mark.parametrize(("phase", "seconds", "finishes"), [("closing", 2, True), ("running", 30, False)])
def test_only_a_child_that_is_closing_its_source_gets_more_time(tmp_path, monkeypatch, phase, seconds, finishes):
    program, saved = tmp_path / "child", tmp_path / "saved"
    program.write_text(SLOW_TO_STOP.format(python=sys.executable, phase=phase, seconds=seconds, saved=saved))
    program.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(program))
    child = ChildProcess("unused", "spend", None, {"spend": ["spend"]})
    eventually(
        lambda: child.keep_running() and instance_health([child], 120, None).processes[0].loops[0].state == "working"
    )
    child.ask_to_stop()
    child.wait_until_stopped(time.monotonic())
    assert saved.exists() == finishes
