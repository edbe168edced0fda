"""Kafka brokers that form one cluster, and that each client reaches through a link of its own."""

import base64
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from cdc.dev.servers import LOOPBACK, Command, KafkaBroker
from cdc.packages import java_home, kafka
from chaos.network import Link

_JVM_OPTIONS = ["-Xmx320m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-Djava.net.preferIPv4Stack=true"]


class Broker(KafkaBroker):
    def __init__(self, directory: Path, peers: Sequence["Broker"], cluster: str, links: Mapping[str, Link]) -> None:
        super().__init__(directory)
        self._peers = peers
        self._cluster = cluster
        # A broker tells each client where to connect next. So each link needs a listener, which advertises it.
        self.routes = {client: f"{LOOPBACK}:{link.route(self.port(client))}" for client, link in links.items()}

    def prepare(self) -> Command:
        replicas = len(self._peers)
        own = {"DIRECT": self.address, "CONTROLLER": f"{LOOPBACK}:{self.port('controller')}"}
        bound = own | {client.upper(): f"{LOOPBACK}:{self.port(client)}" for client in self.routes}
        advertised = own | {client.upper(): address for client, address in self.routes.items()}
        voters = (f"{number}@{LOOPBACK}:{peer.port('controller')}" for number, peer in enumerate(self._peers))
        settings = {
            "process.roles": "broker,controller",
            "node.id": self._peers.index(self),
            "listeners": ",".join(f"{name}://{address}" for name, address in bound.items()),
            "advertised.listeners": ",".join(f"{name}://{address}" for name, address in advertised.items()),
            "listener.security.protocol.map": ",".join(f"{name}:PLAINTEXT" for name in bound),
            "inter.broker.listener.name": "DIRECT",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": ",".join(voters),
            "log.dirs": "data",
            "auto.create.topics.enable": "false",
            "min.insync.replicas": min(2, replicas),
            "offsets.topic.replication.factor": replicas,
            "offsets.topic.num.partitions": replicas,
            "transaction.state.log.replication.factor": replicas,
            "transaction.state.log.min.isr": min(2, replicas),
            "transaction.state.log.num.partitions": 1,
            "group.initial.rebalance.delay.ms": 0,
            "group.min.session.timeout.ms": 1000,
            "broker.session.timeout.ms": 6000,
            "broker.heartbeat.interval.ms": 1000,
            "leader.imbalance.check.interval.seconds": 30,
            "log.cleaner.dedupe.buffer.size": 16 << 20,
            "num.network.threads": 1,
            "num.io.threads": 2,
        }
        properties = self.write("server.properties", "".join(f"{key}={value}\n" for key, value in settings.items()))
        java: Command = [java_home() / "bin" / "java", *_JVM_OPTIONS, "-cp", kafka() / "*"]
        if not (self.directory / "data" / "meta.properties").exists():
            self.run([*java, "kafka.tools.StorageTool", "format", f"--cluster-id={self._cluster}", "-c", properties])
        return [*java, "kafka.Kafka", properties]


def make_brokers(directory: Path, count: int, links: Mapping[str, Link]) -> list[Broker]:
    cluster = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
    brokers: list[Broker] = []
    for number in range(count):
        brokers.append(Broker(directory / f"kafka{number}", brokers, cluster, links))
    return brokers
