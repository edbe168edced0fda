"""Faults of the link between one instance and one service."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from random import Random

from chaos.cluster import SERVICES
from chaos.faults.scene import Scene
from chaos.network import IsWrite, Link

_PRODUCE, _OFFSET_COMMIT, _END_TRANSACTION = (key.to_bytes(2) for key in (0, 8, 26))
_WRITES: list[tuple[str, IsWrite]] = [
    ("kafka", lambda request: request[4:6] == _PRODUCE),
    ("kafka", lambda request: request[4:6] == _OFFSET_COMMIT),
    ("kafka", lambda request: request[4:6] == _END_TRANSACTION),
    ("search", lambda request: b"/_bulk" in request),
    ("cache", lambda request: b"EVAL" in request),
    ("postgres", lambda request: b'"mark"' in request),
]


def cut(scene: Scene, chance: Random) -> bool:
    with _link(scene, chance.choice(SERVICES), chance) as link, link.cut() as connections:
        time.sleep(chance.choice([0, 0.5, 1, 3]))
    return connections > 0


def stall(scene: Scene, chance: Random) -> bool:
    """The longest outlast the group's session, and the time-out of a request to Kafka."""
    with _link(scene, chance.choice(SERVICES), chance) as link, link.stall() as connections:
        time.sleep(chance.choice([1, 1, 2, 2, 3, 6, 12]))
    return connections > 0


def half_open(scene: Scene, chance: Random) -> bool:
    """One end is gone, and the other learns of it only later."""
    with _link(scene, chance.choice(SERVICES), chance) as link:
        pipes = link.half_open(chance.choice(["client", "server"]))
    time.sleep(chance.choice([1, 2, 4, 8]))
    link.reset(pipes)
    return bool(pipes)


def half_open_for_good(scene: Scene, chance: Random) -> bool:
    """As behind a load balancer that has lost the other side: TCP's own probes are answered, and nothing else."""
    with _link(scene, chance.choice(SERVICES), chance) as link:
        return bool(link.half_open(chance.choice(["client", "client", "server"])))


def lose_reply(scene: Scene, chance: Random) -> bool:
    service, is_write = chance.choice(_WRITES)
    return scene.instance_that_uses(service, chance).links[service].lose_reply(is_write, seconds=6)


@contextmanager
def _link(scene: Scene, service: str, chance: Random) -> Iterator[Link]:
    link = scene.instance_that_uses(service, chance).links[service]
    with scene.turns[link]:
        yield link
