"""Runs the measures, and writes the results file, the tables and the chart."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from datetime import date
from pathlib import Path

import psutil

from benchmarks.bench import chart, results, tables
from benchmarks.bench.bench import Bench
from benchmarks.bench.measures import (
    always_verified,
    document_cost,
    end_to_end,
    idle,
    latency,
    many_views,
    nested,
    own_writes,
    redis_worker,
    resting_streams,
    scaling,
    search_worker,
    slow,
    snapshot,
    sql_documents,
    stream,
    table_cost,
    top_n,
    vectors,
    verify_rate,
    why,
    windows,
)
from benchmarks.bench.outcomes import Outcomes, failed
from benchmarks.bench.servers import OwnServers, SharedServers
from benchmarks.bench.targets import TARGETS, standing

MEASURES: dict[str, Callable[[Bench], Outcomes]] = {
    "to-search": end_to_end.to_search,
    "to-redis": end_to_end.to_redis,
    "narrow": stream.narrow,
    "pgbench": stream.pgbench,
    "wide": stream.wide,
    "snapshot": snapshot.measure,
    "redis": redis_worker.measure,
    "elasticsearch": search_worker.measure,
    "latency": latency.measure,
    "wait": own_writes.measure,
    "idle": idle.measure,
    "slow": slow.measure,
    "vectors": vectors.measure,
    "nested": nested.measure,
    "document-cost": document_cost.measure,
    "fields": sql_documents.against_embed,
    "one-child": sql_documents.one_child,
    "migrations": table_cost.migrations,
    "live-refresh": table_cost.live_refresh,
    "scaling": scaling.measure,
    "verify-search": verify_rate.search,
    "verify-redis": verify_rate.redis,
    "verify-views": many_views.measure,
    "always-verified": always_verified.measure,
    "why": why.measure,
    "window": windows.following,
    "closed-window": windows.closed,
    "top-n": top_n.measure,
    "resting-streams": resting_streams.measure,
}
RESULTS, CHART, PAGE = "benchmarks.json", "benchmarks.svg", "benchmarks.md"


def take(name: str, bench: Bench) -> results.Measurement:
    print(name, file=sys.stderr)
    commit, busy, began = results.commit(), psutil.cpu_percent(1) / 100, time.monotonic()
    try:
        outcomes = MEASURES[name](bench)
    except Exception as error:  # noqa: BLE001 - it is reported, and the other measures still run
        outcomes = {results.EVERYONE: failed(error)}
    seconds = round(time.monotonic() - began)
    return results.Measurement(
        str(date.today()), commit, bench.scale, bench.servers.description, busy, seconds, outcomes
    )


def publish(found: results.Results, out: Path) -> str:
    standings = [standing(target, found) for target in TARGETS]
    block = tables.markdown(found, standings, CHART)
    found.save(out / RESULTS)
    (out / CHART).write_text(chart.svg(standings))
    tables.write_into(out / PAGE, block)
    return block


def run(names: list[str], scale: float, out: Path) -> bool:
    """Whether every contestant finished and delivered every row."""
    out.mkdir(parents=True, exist_ok=True)
    found = results.load(out / RESULTS)
    logs = Path(tempfile.mkdtemp(prefix="headrace-bench-logs-"))
    with tempfile.TemporaryDirectory(prefix="headrace-bench-") as data:
        for directory in (logs, Path(data)):
            directory.chmod(0o755)  # root's servers run as another user
        shared = os.environ.get("CDC_TEST_SERVERS")
        with closing(SharedServers(Path(shared)) if shared else OwnServers(Path(data))) as servers:
            for name in names:
                found.measures[name] = take(name, Bench(scale, servers, logs))
                block = publish(found, out)
    print(block)
    if any(outcome.failure for name in names for outcome in found.measures[name].outcomes.values()):
        print(f"A contestant failed. The logs are in {logs}", file=sys.stderr)
        return False
    shutil.rmtree(logs)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bench", description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--only", action="append", choices=MEASURES, help="a measure to run; may be repeated")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="the folder to write to")
    options = parser.parse_args()
    if not options.scale > 0:
        parser.error("--scale must be above 0")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    return 0 if run(options.only or list(MEASURES), options.scale, options.out) else 1


if __name__ == "__main__":
    sys.exit(main())
