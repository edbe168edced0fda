"""Servers that die by SIGKILL."""

import signal
import time
from contextlib import suppress
from random import Random

import redis

from cdc.dev.servers import Server
from chaos.faults.scene import Scene


def crash_postgres(scene: Scene, chance: Random) -> bool:
    with scene.turns["postgres"]:
        return _crash(scene.cluster.databases.primary, chance)


def crash_broker(scene: Scene, chance: Random) -> bool:
    with scene.turns["kafka"]:
        return _crash(chance.choice(scene.cluster.brokers), chance)


def crash_elasticsearch(scene: Scene, chance: Random) -> bool:
    with scene.turns["search"], scene.watcher.losing_data("search"):  # a write can be read before it is durable
        return _crash(scene.cluster.search, chance)


def crash_redis(scene: Scene, chance: Random) -> bool:
    """It comes back with its last dump, which may be a second old or many minutes."""
    with scene.turns["cache"]:
        if chance.random() < 0.7:
            with suppress(redis.ResponseError):  # it is writing one by itself
                scene.stores.cache.save()
            time.sleep(1)
        with scene.watcher.losing_data("cache"):
            return _crash(scene.cluster.cache, chance)


def fail_over(scene: Scene, chance: Random) -> bool:
    """The standby is asynchronous, so its copy of the slot may serve or not."""
    with scene.turns["postgres"]:
        scene.had_gap = scene.lost_commits = True
        scene.cluster.databases.fail_over()
    return True


def fail_over_losing_commits(scene: Scene, chance: Random) -> bool:
    """The views have rows that the new primary never got."""
    with scene.turns["postgres"]:
        scene.had_gap = scene.lost_commits = True
        scene.cluster.databases.standby.stop(signal.SIGKILL)
        time.sleep(chance.uniform(1, 4))
        scene.cluster.databases.fail_over()
    return True


def _crash(server: Server, chance: Random) -> bool:
    was_running = server.process() is not None
    server.stop(signal.SIGKILL)
    time.sleep(chance.uniform(0, 2))
    server.start()
    return was_running
