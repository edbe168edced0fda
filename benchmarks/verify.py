"""`cdc verify` at scale: whether it finds exactly what was planted, under live writes, and in what time and memory.

It starts temporary servers, unless CDC_TEST_SERVERS names the folder of a `cdc dev up`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from benchmarks.bench.servers import OwnServers, SharedServers
from cdc.dev.servers import Elasticsearch, KafkaBroker, Postgres, Redis
from cdc.runtime.signals import unwind_on_signals
from tests.support.rig import Rig
from tests.support.waiting import eventually
from tests.verify import shop
from tests.verify.damage import plant

LIMIT_MB = 200
VARIABLES = {server.name: server.variable for server in (Elasticsearch, KafkaBroker, Postgres, Redis)}
# Verify reads only `_source`, so this makes no odds to it, and the load is several times quicker.
UNINDEXED = {
    "settings": {"refresh_interval": -1, "translog.durability": "async"},
    "mappings": {name: {"type": "object", "enabled": False} for name in ("id", "brand", "name", "price", "n")},
}
PATIENCE_SECONDS = 6 * 3600
# The child reports its own high-water mark: the one that wait4 gives starts from its parent's.
MEASURED = """
import atexit, sys
from pathlib import Path
from cdc.cli import main
peak = Path(sys.argv.pop(1))
atexit.register(lambda: peak.write_text(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]))
main()
"""


class Run:
    """The real command, once. Its report is read a line at a time, since it may list every row."""

    def __init__(self, rig: Rig, form: str, *options: str) -> None:
        self._output, peak = rig.file.with_suffix(".json"), rig.file.with_suffix(".peak")
        command = [sys.executable, "-c", MEASURED, peak, "verify", form, "--json", "-c", rig.file, *options]
        started = time.monotonic()
        with self._output.open("w") as output, rig.file.with_suffix(".errors").open("w+") as errors:
            self.status = subprocess.run(command, env=rig.environment, stdout=output, stderr=errors).returncode
            errors.seek(0)
            sys.stderr.writelines(line for line in errors if '"event": "Verifying' not in line)
        self.seconds = round(time.monotonic() - started, 1)
        self.peak_mb = round(int(peak.read_text()) * 1024 / 1e6)
        with self._output.open() as output:
            [last_line] = deque(output, maxlen=1)
        self.counts = json.JSONDecoder().raw_decode("{" + last_line[last_line.rindex('"rows":') :])[0]

    def drift(self) -> Iterator[dict[str, Any]]:
        with self._output.open() as output:
            yield from (json.JSONDecoder().raw_decode(line)[0] for line in output if line.startswith('{"kind"'))

    def tell(self, form: str, case: str, right: bool) -> bool:
        figures = {"seconds": self.seconds, "peak_mb": self.peak_mb, "right": right}
        print(json.dumps({"view": form, "case": case, **figures, **self.counts}), flush=True)
        return right and self.peak_mb < LIMIT_MB


def corruptions(rig: Rig, options: argparse.Namespace) -> Iterator[bool]:
    with shop.live_writes(rig, options.rows, options.writes):
        for form in options.stores:
            planted = plant(rig, form, options.rows, options.corruptions, options.seed)
            for case, status, flags in (("find", 1, ()), ("repair", 0, ("--repair",))):
                run = Run(rig, form, *flags)
                wrong = {(each["kind"], each["id"]) for each in run.drift()} ^ planted
                if wrong:
                    print(f"Missed, or never planted: {sorted(wrong)[:20]}", file=sys.stderr)
                yield run.tell(form, case, run.status == status and not wrong and not run.counts["problem"])
            run = Run(rig, form)
            yield run.tell(form, "after the repair", run.status == 0)


def memory(rig: Rig, options: argparse.Namespace) -> Iterator[bool]:
    for form in options.stores:
        run = Run(rig, form)
        yield run.tell(form, "equal", run.status == 0 and run.counts["rows"] == options.rows)


def all_drifted(rig: Rig, options: argparse.Namespace) -> Iterator[bool]:
    """The table is filled with the slot gone and no reader, so every row is missing and none need be loaded."""
    drop = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = %s AND NOT active"
    eventually(lambda: rig.sql(drop, [rig.slot]))
    rig.sql(shop.ROWS.format(rows=options.rows))
    for form in options.stores:
        run = Run(rig, form)
        items = -(-options.rows // shop.BRAND_SIZE) if form == "aggregate" else options.rows
        yield run.tell(form, "all drifted", run.status == 1 and run.counts["missing"] == items)


@contextmanager
def servers() -> Iterator[tuple[dict[str, str], Path]]:
    with tempfile.TemporaryDirectory(prefix="headrace-verify-") as name:
        Path(name).chmod(0o755)
        given = os.environ.get("CDC_TEST_SERVERS")
        with closing(SharedServers(Path(given)) if given else OwnServers(Path(name))) as started:
            addresses = started.addresses(list(VARIABLES))
            yield {VARIABLES[server]: address for server, address in addresses.items()}, Path(name)


def main() -> bool:
    cases = {"corruptions": corruptions, "memory": memory, "all-drifted": all_drifted}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--mode", choices=cases, default="corruptions", help="the last two have no writer")
    parser.add_argument("--rows", type=int, default=1_000_000, help="a multiple of ten")
    parser.add_argument("--stores", nargs="+", choices=shop.FORMS, default=["document", "hash"], help="forms of view")
    parser.add_argument("--corruptions", type=int, default=1000, help="in each view")
    parser.add_argument("--writes", type=int, default=500, help="a second, at most")
    parser.add_argument("--seed", type=int, default=0, help="of the corruptions")
    options = parser.parse_args()
    if options.mode == "corruptions" and options.corruptions >= len(shop.quiet_brands(options.rows)):
        parser.error("Allow 13 rows for each corruption.")
    with servers() as (addresses, directory), closing(Rig(addresses, directory)) as rig:
        started, empty = time.monotonic(), options.mode == "all-drifted"
        index = UNINDEXED if options.mode == "memory" else None
        shop.prepare(
            rig, 0 if empty else options.rows, options.stores, index, kafka={"partitions": 4, "properties": {}}
        )
        running = rig.run()
        rig.wait(PATIENCE_SECONDS)
        if empty:
            running.stop()
        print(json.dumps({"case": "load", "seconds": round(time.monotonic() - started, 1)}), flush=True)
        passed = list(cases[options.mode](rig, options))
    return all(passed)


if __name__ == "__main__":
    unwind_on_signals()  # or its `cdc run` and servers would outlive it
    sys.exit(not main())
