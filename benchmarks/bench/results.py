"""The results file. A run replaces the measures that it made, and keeps the others if the machine is the same."""

import os
import platform
import subprocess
from functools import cache
from pathlib import Path

import msgspec
import psutil
from msgspec import Struct

from benchmarks.bench.outcomes import Outcomes

EVERYONE = "all"  # the contestant that is said to fail when a measure could not be set up


class Machine(Struct, frozen=True):
    processor: str
    cores: int
    memory_gb: int
    system: str
    python: str


class Measurement(Struct, frozen=True):
    date: str
    commit: str
    scale: float
    servers: str
    busy_before: float  # the share of all cores that was in use just before, by anything
    seconds: float
    outcomes: Outcomes


class Results(Struct):
    machine: Machine
    measures: dict[str, Measurement] = {}

    def save(self, file: Path) -> None:
        file.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")


def load(file: Path) -> Results:
    machine = _this_machine()
    earlier = msgspec.json.decode(file.read_bytes(), type=Results) if file.exists() else None
    return earlier if earlier and earlier.machine == machine else Results(machine)


@cache  # before the run writes into docs/
def commit() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    return subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True).stdout.strip()


def _this_machine() -> Machine:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return Machine(
        processor=next(models, platform.machine()),
        cores=len(os.sched_getaffinity(0)),
        memory_gb=round(psutil.virtual_memory().total / 2**30),
        system=f"{platform.system()} {platform.machine()}",
        python=platform.python_version(),
    )
