"""The servers of a run: those of `cdc dev`, with the memory and the compiler that they would have in service."""

import signal
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from cdc.dev import servers
from cdc.dev.servers import Command, Server
from cdc.dev.stack import Stack

# They follow the options of `cdc dev`, and the JVM takes the last.
FULL_JVM = ["-Xms2g", "-Xmx2g", "-XX:TieredStopAtLevel=4"]
# No checkpoint should fall on one contestant alone.
POSTGRES = {"shared_buffers": "512MB", "max_wal_size": "16GB", "checkpoint_timeout": "1h"}


class Kafka(servers.KafkaBroker):
    def prepare(self) -> Command:
        command = list(super().prepare())
        at = command.index("-cp")
        return [*command[:at], *FULL_JVM, *command[at:]]


class _FullSearchServer(servers.SearchServer):
    def configure(self, home: Path, jvm_options: Sequence[str], own_settings: Mapping[str, str]) -> Command:
        return super().configure(home, [*jvm_options, *FULL_JVM], own_settings)


class Elasticsearch(_FullSearchServer, servers.Elasticsearch):
    pass


class OpenSearch(_FullSearchServer, servers.OpenSearch):
    pass


class OwnServers:
    """Each starts when a measure first needs it."""

    description = "its own"

    def __init__(self, directory: Path) -> None:
        others = (Kafka, Elasticsearch, OpenSearch, servers.Redis)
        self._servers: dict[str, Server] = {kind.name: kind(directory / kind.name) for kind in others}
        self._servers["postgres"] = servers.Postgres(directory / "postgres", settings=POSTGRES)

    def addresses(self, names: Sequence[str]) -> dict[str, str]:
        for name in names:
            self._servers[name].launch()
        for name in names:
            self._servers[name].wait_until_ready()
        return {name: self._servers[name].address for name in names}

    def process(self, name: str) -> psutil.Process:
        return _process_of(self._servers[name])

    def close(self) -> None:
        for server in self._servers.values():
            server.stop(signal.SIGKILL)


class SharedServers:
    """Those of a `cdc dev up`, which are left as they are."""

    description = "shared and untuned"

    def __init__(self, directory: Path) -> None:
        self._stack = Stack(directory)

    def addresses(self, names: Sequence[str]) -> dict[str, str]:
        running = {server.name: server for server in self._stack.servers if server.process()}
        if missing := set(names) - running.keys():
            raise RuntimeError(f"{min(missing)} is not among the running shared servers.")
        return {name: running[name].address for name in names}

    def process(self, name: str) -> psutil.Process:
        return _process_of(next(server for server in self._stack.servers if server.name == name))

    def close(self) -> None:
        pass


def _process_of(server: Server) -> psutil.Process:
    if (process := server.process()) is None:
        raise RuntimeError(f"{server.name} is not running.")
    return process
