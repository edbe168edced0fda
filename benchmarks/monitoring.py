"""What it costs to watch an idle pipeline: the share of a core that its measuring process and its supervisor take.

`python -m benchmarks.monitoring` runs it with 100 views, each on a table of its own. An argument gives another number.
"""

import os
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

import psutil

from benchmarks.bench.bench import WAIT_SECONDS, Bench, cdc_run, configure
from benchmarks.bench.clock import cpu_seconds
from benchmarks.bench.servers import OwnServers, SharedServers
from tests.support.waiting import eventually
from tests.web.serving import Site

SECONDS = 30
SETTLE_SECONDS = 15  # for the views to fall asleep, and for a first sample to be over
WATCHERS: dict[str, Mapping[str, int]] = {  # the seconds between two requests for each route
    "probes and Prometheus": {"/healthz": 10, "/readyz": 10, "/metrics": 15},
    "those and the page": {"/healthz": 10, "/readyz": 10, "/metrics": 15, "/status.json": 2},
}


def measure(bench: Bench, views: int) -> bool:
    """Returns False if the pipeline was ever said to need attention, as at the first visit of its page."""
    tables, verdicts = [f"items_{number}" for number in range(views)], []
    with bench.rig("elasticsearch", "redis") as rig:
        for table in tables:
            rig.sql(f"CREATE TABLE {table} (id int PRIMARY KEY, name text); INSERT INTO {table} VALUES (1, 'first')")
        cache = {table: {"from": table, "key": f"{table}:{{id}}"} for table in tables[::2]}
        configure(rig, tables, search={table: {"from": table} for table in tables[1::2]}, cache=cache)
        with cdc_run(rig) as running:
            site = Site.of(running)
            rig.wait(WAIT_SECONDS)

            def is_healthy() -> bool:
                status = site.report()["status"]
                verdicts.append(status["verdict"])
                if status["verdict"] == "attention":
                    print(status["causes"][0])
                return bool(status["verdict"] == "healthy")

            eventually(is_healthy, 300, longest_pause=2)
            time.sleep(SETTLE_SECONDS)
            supervisor = psutil.Process(running.supervisor.pid)
            groups = {"monitor": [running.child("_monitor")], "supervisor": [supervisor]}
            groups["reader and workers"] = [running.child(name) for name in ("store", "search", "cache")]
            for name, routes in WATCHERS.items():
                print(f"{views} views, {name}:", _shares(site, routes, groups))
            is_healthy()
            print(f"The monitor takes {groups['monitor'][0].memory_info().rss / 1e6:.0f} MB.")
    print("The verdicts were:", ", ".join(dict.fromkeys(verdicts)))
    return "attention" not in verdicts


def _shares(site: Site, routes: Mapping[str, int], groups: Mapping[str, list[psutil.Process]]) -> str:
    site.get("/metrics")  # which imports Prometheus's client
    before, began = {name: sum(map(cpu_seconds, each)) for name, each in groups.items()}, time.monotonic()
    for second in range(SECONDS):
        for route in (route for route, period in routes.items() if second % period == 0):
            site.get(route)
        time.sleep(max(0, began + second + 1 - time.monotonic()))
    took = time.monotonic() - began
    return ", ".join(
        f"{name} {(sum(map(cpu_seconds, each)) - before[name]) / took:.1%}" for name, each in groups.items()
    )


def main(views: int) -> bool:
    with tempfile.TemporaryDirectory(prefix="headrace-bench-") as folder:
        Path(folder).chmod(0o755)  # root's servers run as another user
        shared = os.environ.get("CDC_TEST_SERVERS")
        with closing(SharedServers(Path(shared)) if shared else OwnServers(Path(folder))) as servers:
            return measure(Bench(1, servers, Path(folder)), views)


if __name__ == "__main__":
    sys.exit(not main(int(sys.argv[1]) if sys.argv[1:] else 100))
