"""A real Redis Cluster on loopback, whose hash slots can be moved."""

import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import redis

from cdc.dev.servers import LOOPBACK, Command, Redis
from chaos.waiting import within

SLOTS = 16_384
AGREEMENT_SECONDS = 60


class ClusterNode(Redis):
    def prepare(self) -> Command:
        self.options = [
            *("--cluster-enabled", "yes", "--cluster-port", str(self.port("bus")), "--save", ""),
            *("--repl-diskless-sync-delay", "0", "--cluster-allow-replica-migration", "no"),
        ]
        return super().prepare()

    def connect(self) -> redis.Redis:
        return redis.Redis(LOOPBACK, self.port(), socket_timeout=30, protocol=2)

    def command(self, *words: bytes | str | int) -> Any:
        with self.connect() as client:
            return client.execute_command(*words)

    @property
    def id(self) -> bytes:
        return bytes(self.command("CLUSTER", "MYID"))

    def owners(self) -> list[tuple[int, int, int]]:
        """Each range of slots with its primary's port, as this node sees them."""
        return sorted((first, last, owner[1]) for first, last, owner, *_ in self.command("CLUSTER", "SLOTS"))


class RedisCluster:
    """`spares` are members that have no slots."""

    def __init__(self, directory: Path, primaries: int, spares: int = 0) -> None:
        self.nodes = [ClusterNode(directory / f"node{number}") for number in range(primaries + spares)]
        self.primaries, self.spares = self.nodes[:primaries], self.nodes[primaries:]
        self.address = self.nodes[0].address

    def start(self) -> None:
        for node in self.nodes:
            node.launch()
        for number, node in enumerate(self.nodes):
            node.wait_until_ready()
            node.command("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
        for number, node in enumerate(self.primaries):
            first, stop = (SLOTS * each // len(self.primaries) for each in (number, number + 1))
            node.command("CLUSTER", "ADDSLOTSRANGE", first, stop - 1)
        for number, node in enumerate(self.nodes):
            for other in self.nodes[:number]:
                node.command("CLUSTER", "MEET", LOOPBACK, other.port(), other.port("bus"))
        self.wait_until_agreed()

    def stop(self) -> None:
        for node in self.nodes:
            node.stop(signal.SIGKILL)

    def wait_until_agreed(self) -> None:
        def agreed() -> bool:
            running = [node for node in self.nodes if node.process()]
            is_up = all(b"cluster_state:ok" in node.command("CLUSTER", "INFO") for node in running)
            return is_up and len({tuple(node.owners()) for node in running}) == 1

        if not within(AGREEMENT_SECONDS, agreed):
            raise TimeoutError("The nodes of the Redis Cluster do not agree on its slots.")

    def owner_of(self, slot: int) -> ClusterNode:
        port = next(port for first, last, port in self.primaries[0].owners() if first <= slot <= last)
        return next(node for node in self.nodes if node.port() == port)

    def move(self, slot: int, halfway: Callable[[], object] = lambda: None) -> None:
        """To the next primary, in the steps of `redis-cli --cluster reshard`. `halfway`, it has keys on both."""
        source = self.owner_of(slot)
        target = self.primaries[self.primaries.index(source) - 1]
        target.command("CLUSTER", "SETSLOT", slot, "IMPORTING", source.id)
        source.command("CLUSTER", "SETSLOT", slot, "MIGRATING", target.id)
        count = 1
        while keys := source.command("CLUSTER", "GETKEYSINSLOT", slot, count):
            source.command("MIGRATE", LOOPBACK, target.port(), "", 0, 30_000, "KEYS", *keys)
            if count == 1:
                halfway()
            count = 1000
        for node in dict.fromkeys([target, source, *self.primaries]):
            node.command("CLUSTER", "SETSLOT", slot, "NODE", target.id)
