"""What people do to a running system, on purpose or not."""

import subprocess
import time
from random import Random

from chaos.checker.stores import Unreadable
from chaos.faults.scene import Scene
from chaos.instances import command
from chaos.waiting import within

REBUILD_SECONDS = 400

_REBUILT = ["accounts", "invoices", "statements", "order", "spend", "token", "sharded_spend", "sharded_token"]
_DROP_SLOT = """
    SELECT pg_terminate_backend(active_pid, 2000), pg_drop_replication_slot(slot_name)
      FROM pg_replication_slots WHERE failover AND NOT temporary
"""
_HAS_EXTRA = "SELECT 1 FROM pg_attribute WHERE attrelid = '{table}'::regclass AND attname = 'extra'"
_ADD_EXTRA = "ALTER TABLE {table} ADD extra int DEFAULT {number}"
_WITH_EXTRA = [
    "ALTER TABLE {table} DROP extra",
    "ALTER TABLE {table} DROP extra, ADD extra int DEFAULT {number}",
    "ALTER TABLE {table} ALTER extra TYPE bigint USING id + {number}",
    "TRUNCATE lines",
]


def drop_slot(scene: Scene, chance: Random) -> bool:
    def drop() -> bool:
        dropped = scene.try_query(_DROP_SLOT)
        scene.had_gap |= dropped != []  # a statement that failed may have dropped it first
        return bool(dropped)

    with scene.turns["postgres"]:
        return within(10, drop)


def flush_redis(scene: Scene, chance: Random) -> bool:
    with scene.turns["cache"], scene.watcher.losing_data("cache"):
        had_keys = bool(scene.stores.cache.dbsize())
        scene.stores.cache.flushall()
    return had_keys


def delete_index(scene: Scene, chance: Random) -> bool:
    alias = chance.choice(["chaos-accounts", "chaos-invoices"])
    with scene.turns["search"], scene.watcher.losing_data("search"):
        try:
            for index in scene.stores.search("GET", f"/_alias/{alias}"):
                scene.stores.search("DELETE", f"/{index}")
        except Unreadable:  # it has yet to be made again
            return False
    return True


def alter_table(scene: Scene, chance: Random) -> bool:
    """Most of these change every row, and put nothing in the WAL stream."""
    names = {"table": chance.choice(["accounts", "orders", "lines"]), "number": chance.randint(1, 999)}
    with scene.turns["postgres"]:
        statement = chance.choice(_WITH_EXTRA) if scene.try_query(_HAS_EXTRA.format(**names)) else _ADD_EXTRA
        return scene.try_query(statement.format(**names)) is not None


def rebuild(scene: Scene, chance: Random) -> bool:
    """Half of them are killed once they have begun, and left to the running workers."""
    view = chance.choice(_REBUILT)
    log = scene.cluster.directory / f"rebuild-{view}.log"
    with scene.turns["rebuild", view], log.open("w") as output:
        environment = scene.cluster.operator_environment()
        with subprocess.Popen(
            command(scene.cluster.file, "rebuild", view), env=environment, stdout=output, stderr=output
        ) as process:

            def has_begun() -> bool:
                return "Filling a generation" in log.read_text()

            within(REBUILD_SECONDS, lambda: process.poll() is not None or has_begun())
            if chance.random() < 0.5:
                time.sleep(chance.uniform(0, 2))
            elif not within(REBUILD_SECONDS, lambda: process.poll() is not None):
                scene.problems.append(f"The rebuild of {view} does not end: {log.read_text()[-1000:]}")
            process.kill()
        if "Traceback" in (said := log.read_text()):
            scene.problems.append(f"The rebuild of {view} crashed: {said[-2000:]}")
        return has_begun()
