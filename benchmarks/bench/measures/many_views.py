"""`cdc verify` of 100 small views, against that of one view of all their rows."""

import json
import statistics
import subprocess
import time
from functools import partial

from benchmarks.bench.bench import WAIT_SECONDS, Bench, cdc_run, configure
from benchmarks.bench.outcomes import ContestantFailed, Outcome, Outcomes, in_turn
from tests.support.rig import Rig
from tests.support.running import CDC

VIEWS = 100
RUNS = 3
SIZES = {"": 10_000, ", ten times the rows": 100_000}

_WHOLE, _PARTS = ["whole"], [f"part{number}" for number in range(VIEWS)]
_COLUMNS = "id int PRIMARY KEY, name text, price numeric(10, 2), added timestamptz"
_ROWS = "SELECT n, md5(n::text), n % 1000, now() FROM generate_series({}, {}, {}) n ON CONFLICT DO NOTHING"


def measure(bench: Bench) -> Outcomes:
    outcomes: Outcomes = {}
    with bench.rig("elasticsearch") as rig:
        rig.sql(";".join(f"CREATE TABLE {table} ({_COLUMNS})" for table in _WHOLE + _PARTS))
        for suffix, size in SIZES.items():
            rows = bench.scaled(size)
            rig.sql(f"INSERT INTO whole {_ROWS.format(0, rows - 1, 1)}")
            for number, table in enumerate(_PARTS):
                rig.sql(f"INSERT INTO {table} {_ROWS.format(number, rows - 1, VIEWS)}")
            _configure(rig, _WHOLE + _PARTS)
            with cdc_run(rig):
                rig.wait(WAIT_SECONDS)
            contestants = {f"one view{suffix}": _WHOLE, f"{VIEWS} views{suffix}": _PARTS}
            outcomes |= in_turn({name: partial(_verify, rig, views, rows) for name, views in contestants.items()})
    return outcomes


def _configure(rig: Rig, views: list[str]) -> None:
    configure(rig, _WHOLE + _PARTS, partitions=1, search={view: {"from": view} for view in views})


def _verify(rig: Rig, views: list[str], rows: int) -> Outcome:
    _configure(rig, views)
    command, seconds = [*CDC, "verify", "--json", "-c", rig.file], []
    for _ in range(RUNS):
        began = time.monotonic()
        done = subprocess.run(command, env=rig.environment, capture_output=True, timeout=WAIT_SECONDS)
        seconds.append(time.monotonic() - began)
        if done.returncode or sum(view["rows"] for view in json.loads(done.stdout)["views"]) != rows:
            raise ContestantFailed("It did not find every row equal.")
    return Outcome({"rows": rows, "command_seconds": statistics.median(seconds)})
