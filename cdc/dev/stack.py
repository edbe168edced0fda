"""Starts and stops the servers of `cdc dev up` together."""

import shutil
import stat
import tempfile
from pathlib import Path

from filelock import FileLock

from cdc import packages
from cdc.dev.servers import Elasticsearch, KafkaBroker, OpenSearch, Postgres, Redis, Server, server_account
from cdc.errors import FatalError


class Stack:
    """The local servers whose data is under one folder."""

    def __init__(self, directory: Path, postgres_major: int = packages.POSTGRES_MAJOR) -> None:
        self.directory = directory.resolve()
        self.env_file = self.directory / "env"
        self._data = self.directory / "servers"
        self._postgres_major = postgres_major

    @property
    def postgres(self) -> Postgres:
        return Postgres(self._data.resolve() / "postgres", self._postgres_major)

    @property
    def kafka(self) -> KafkaBroker:
        return KafkaBroker(self._data.resolve() / "kafka", lasting=True)

    @property
    def elasticsearch(self) -> Elasticsearch:
        return Elasticsearch(self._data.resolve() / "elasticsearch")

    @property
    def opensearch(self) -> OpenSearch:
        return OpenSearch(self._data.resolve() / "opensearch")

    @property
    def redis(self) -> Redis:
        return Redis(self._data.resolve() / "redis")

    @property
    def servers(self) -> list[Server]:
        """The slowest to start comes first. OpenSearch is among them only while it runs."""
        optional = [self.opensearch] if self.opensearch.process() else []
        return [*optional, self.elasticsearch, self.kafka, self.postgres, self.redis]

    def addresses(self) -> dict[str, str]:
        return {server.variable: server.address for server in self.servers}

    def up(self, opensearch: bool = False) -> None:
        """Start whichever servers are not running. If one fails, stop those that this call started."""
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            with FileLock(self.directory / "up.lock"):  # or two calls would each start every server
                self._start_missing(opensearch)
        except OSError as error:
            remedy = "Name another folder with --dir."
            if account := server_account():
                cache = packages.cache_directory()
                remedy += f" The servers run as {account.pw_name}, who must be able to read {cache}."
            raise FatalError(f"Cannot start servers in {self.directory}: {error}.", remedy) from None

    def _start_missing(self, opensearch: bool) -> None:
        self._make_data_directory()
        wanted = [self.opensearch, *self.servers] if opensearch else self.servers
        missing = [server for server in wanted if not server.process()]
        try:
            for server in missing:
                server.launch()
            for server in reversed(self.servers):
                server.wait_until_ready()
                packages.console.print(f"{server.name} is up on port {server.port()}")
        except BaseException:
            for server in missing:
                server.stop()
            raise
        self._link_clients()
        self.env_file.touch(mode=0o600)
        self.env_file.write_text("".join(f"{name}={value}\n" for name, value in sorted(self.addresses().items())))

    def down(self) -> None:
        for server in self.servers:
            server.stop()
        self.env_file.unlink(missing_ok=True)

    def delete_data(self) -> None:
        if self._data.exists():
            shutil.rmtree(self._data.resolve())
        self._data.unlink(missing_ok=True)

    def _link_clients(self) -> None:
        """Links psql, pgbench and redis-cli into `bin`, for a machine that lacks them."""
        (self.directory / "bin").mkdir(exist_ok=True)
        for program in (*map(self.postgres.program, ("psql", "pgbench")), packages.redis() / "bin" / "redis-cli"):
            link = self.directory / "bin" / program.name
            link.unlink(missing_ok=True)
            link.symlink_to(program)

    def _make_data_directory(self) -> None:
        if self._data.exists():
            return
        self._data.unlink(missing_ok=True)
        ancestors = [self.directory, *self.directory.parents]
        if server_account() and not all(path.stat().st_mode & stat.S_IXOTH for path in ancestors):
            # The servers' user cannot reach this folder, so their data goes where it can.
            self._data.symlink_to(tempfile.mkdtemp(prefix="headrace-", dir="/var/tmp"))
        else:
            self._data.mkdir()
        self._data.chmod(0o755)
