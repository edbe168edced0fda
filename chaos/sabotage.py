"""Shows that each check can fail: a copy of the product gets one fault, and the check must find the damage."""

import importlib.util
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from random import Random

from chaos.backpressure import backpressure
from chaos.campaign import campaign
from chaos.faults import KINDS, Kind
from chaos.faults.processes import freeze_worker
from chaos.faults.scene import Scene
from chaos.soak import soak

PACKAGES = ("cdc", "cdc_postgres", "cdc_elasticsearch", "cdc_redis", "cdc_webhook")
MOST_FAULTS, PER_ROUND = 60, 4


@dataclass(frozen=True)
class Sabotage:
    file: str
    guard: str
    replacement: str
    check: Callable[[int, Mapping[str, str]], list[str]]  # from a seed and the product's environment to the problems
    symptoms: tuple[str, ...]  # a copy that merely crashes proves nothing

    def findings(self, seed: int) -> list[str]:
        with sabotaged_product(self) as product:
            return [problem for problem in self.check(seed, product) if problem.startswith(self.symptoms)]


def _campaign(kind: Kind, seed: int, product: Mapping[str, str], per_round: int = PER_ROUND) -> list[str]:
    """Of the one fault that the guard is there for. A copy that is wrong before any fault proves nothing.

    The copy does not verify itself, or its own alarm could end the run before the checker has seen the damage.
    """
    outcome = campaign(seed, [replace(kind, weight=1)], MOST_FAULTS, per_round, product, brokers=1, is_verified=False)
    return outcome.problems if outcome.quiet_points else []


def _zombies_of(sink: str) -> Kind:
    """They take turns, or the worker that should take over would be frozen too."""

    def zombie_worker(scene: Scene, chance: Random) -> bool:
        with scene.turns[sink]:
            return freeze_worker(scene, chance, sink)

    return Kind(zombie_worker, 1)


SABOTAGES = {
    "fencing": Sabotage(
        "cdc/reader/transaction.py",
        "kafka.producer(transactional_id)",
        'kafka.producer(f"{transactional_id}.{time.time_ns()}")',
        partial(_campaign, KINDS["zombie_reader"]),
        ("doubled", "out of order", "version went back"),
    ),
    "changes-after-ddl": Sabotage(
        "cdc_postgres/reader/changes.py",
        "if emitter is None:",
        "if emitter is None or not self.current:",  # the refresh, or the row's next change, then heals each view
        partial(_campaign, KINDS["alter_table"]),
        ("missing",),
    ),
    "search-versions": Sabotage(
        "cdc_elasticsearch/client.py",
        ',"version":%d,"version_type":"%b"',
        "%.0a%.0b",  # takes both values, and prints neither
        partial(_campaign, _zombies_of("search")),
        ("wrong row: chaos-", "version went back: Retreat(view='chaos-"),
    ),
    "cache-versions": Sabotage(
        "cdc_redis/scripts/apply.lua",
        "return tonumber(held) < tonumber(version)",
        "return true",
        partial(_campaign, _zombies_of("cache")),
        (
            *(f"wrong row: {prefix}:" for prefix in ("order", "spend", "product", "reading", "token")),
            *(f"version went back: Retreat(view='{prefix}:" for prefix in ("order", "product")),
        ),
    ),
    "webhook-retries": Sabotage(
        "cdc_webhook/sink.py",
        "        if failure := self._endpoint.failure_of(answer):",
        "        if answer.status < 429 and (failure := self._endpoint.failure_of(answer)):",
        partial(_campaign, KINDS["fail_requests"]),
        ("not posted",),
    ),
    "restored-cache": Sabotage(
        "cdc_redis/invalidate.py",
        'info.get("run_id")',
        "None",
        partial(_campaign, KINDS["crash_redis"]),
        ("stale key",),
    ),
    "early-switch": Sabotage(
        "cdc/worker/loop.py",
        "switch.is_due(live, feed.schema)",
        "switch is not None",  # each view still ends equal to Postgres
        partial(_campaign, KINDS["edit_mapping"], per_round=1),
        ("missed row",),
    ),
    "fetch-limit": Sabotage(
        "cdc/kafka/clients.py",
        '"queued.max.messages.kbytes": 8 << 10',
        '"queued.max.messages.kbytes": 128 << 10',  # the first half of the backlog can reach it
        lambda _, product: backpressure(["stalled"], product=product),
        ("memory: search", "memory: cache"),
    ),
    "sweep-leak": Sabotage(
        "cdc/kafka/records.py",
        "self._spill.close()",
        'globals().setdefault("leaked", []).append(b"x" * 120_000)',
        lambda seed, product: soak(seed, product=product),
        ("store: memory_mb",),
    ),
}


@contextmanager
def sabotaged_product(sabotage: Sabotage) -> Iterator[dict[str, str]]:
    """The environment in which `cdc` is the damaged copy."""
    with tempfile.TemporaryDirectory(prefix="headrace-sabotage-") as directory:
        for package in PACKAGES:
            spec = importlib.util.find_spec(package)
            assert spec and spec.origin
            shutil.copytree(Path(spec.origin).parent, Path(directory, package), ignore=lambda *_: ["__pycache__"])
        file = Path(directory, sabotage.file)
        if (source := file.read_text()).count(sabotage.guard) != 1:
            raise LookupError(f"{sabotage.file} no longer has `{sabotage.guard}` just once. Update chaos/sabotage.py.")
        file.write_text(source.replace(sabotage.guard, sabotage.replacement))
        yield {"PYTHONPATH": os.pathsep.join(filter(None, [directory, os.environ.get("PYTHONPATH")]))}
