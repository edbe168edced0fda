"""The servers, the instances of the pipeline, and the links between them."""

import os
import signal
import subprocess
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cdc.dev.servers import LOOPBACK, Elasticsearch, Redis, Server
from chaos.brokers import make_brokers
from chaos.checker.receiver import Receiver
from chaos.databases import Databases
from chaos.definition import Definition
from chaos.instances import Instance, command
from chaos.network import Link, Network
from chaos.redis_cluster import RedisCluster

SERVICES = ("postgres", "kafka", "search", "cache")


class Cluster:
    """`product` is the environment that makes `cdc` run other code than the installed one."""

    def __init__(
        self,
        directory: Path,
        definition: Definition,
        brokers: int,
        instances: int,
        product: Mapping[str, str] | None = None,
    ) -> None:
        self.directory = directory
        self.definitions: list[Definition] = []  # in the order of their deployment
        self.file = self.add_definition(definition)  # the newest
        self.instances: list[Instance] = []
        self.receiver = Receiver()
        self.shards = RedisCluster(directory / "shards", primaries=2)  # reached directly: it names its own nodes
        self._product = {**(product or {}), **self.receiver.environment, "REDIS_CLUSTER_URL": self.shards.address}
        self._product["FLINK_STATE"] = str(directory / "flink")
        self._network = Network()
        self._links = {
            f"instance{number}": {service: self._network.link() for service in SERVICES} for number in range(instances)
        }
        self.databases = Databases(directory)
        self.brokers = make_brokers(directory, brokers, {name: each["kafka"] for name, each in self._links.items()})
        self.search = Elasticsearch(directory / "elasticsearch")
        self.cache = Redis(directory / "redis")

    @property
    def bootstrap(self) -> str:
        return ",".join(broker.address for broker in self.brokers)

    @property
    def definition(self) -> Definition:
        return self.definitions[-1]

    def add_definition(self, definition: Definition) -> Path:
        self.file = definition.write(self.directory / "files" / f"version{len(self.definitions)}")
        self.definitions.append(definition)
        return self.file

    def start(self) -> None:
        servers: list[Server] = [self.search, *self.brokers, self.databases.primary, self.cache]
        for broker in self.brokers:
            broker.port("controller")  # each needs the others'
        with ThreadPoolExecutor(len(servers)) as threads:
            list(threads.map(Server.start, servers))
        if self.definition.has_sessions:
            self.shards.start()
        self.databases.query(Path(__file__).with_name("schema.sql").read_text())
        for name, links in self._links.items():
            # A role of its own tells which instance holds the slot.
            self.databases.query(f"CREATE ROLE {name} SUPERUSER LOGIN PASSWORD '{self.databases.password}'")
            self.instances.append(
                Instance(name, self.directory, self.file, self._product | self._addresses(name, links), links)
            )
        self.databases.make_standby()
        for instance in self.instances:
            instance.start()

    def cdc(self, *arguments: str, timeout: float) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            command(self.file, *arguments),
            env=self.operator_environment(),
            capture_output=True,
            text=True,
            timeout=timeout,
        )

    def operator_environment(self) -> dict[str, str]:
        """For commands, which reach the servers directly."""
        addresses = {server.variable: server.address for server in (self.search, self.cache)}
        addresses |= {"DATABASE_URL": self.databases.url(), "KAFKA_BROKERS": self.bootstrap}
        return {**os.environ, **self._product, **addresses}

    def close(self) -> None:
        for instance in self.instances:
            instance.stop()
        for server in (self.search, *self.brokers, *self.databases.servers, self.cache):
            server.stop(signal.SIGKILL)
        self.shards.stop()
        self._network.close()
        self.receiver.close()

    def _addresses(self, name: str, links: Mapping[str, Link]) -> dict[str, str]:
        return {
            "DATABASE_URL": self.databases.url(name, links["postgres"].route),
            "KAFKA_BROKERS": ",".join(broker.routes[name] for broker in self.brokers),
            "ELASTICSEARCH_URL": f"http://{LOOPBACK}:{links['search'].route(self.search.port())}",
            "REDIS_URL": f"redis://{LOOPBACK}:{links['cache'].route(self.cache.port())}/0",
        }
