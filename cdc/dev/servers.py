"""Configures, starts and stops each local server."""

import os
import pwd
import random
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import psutil

from cdc import packages
from cdc.errors import FatalError

LOOPBACK = "127.0.0.1"
_START_SECONDS, _STOP_SECONDS = 180, 60
# Small heaps and the quick compiler: these servers share a laptop, and should start fast.
JVM_OPTIONS = ["-Xms512m", "-Xmx512m", "-XX:TieredStopAtLevel=1", "-Djava.net.preferIPv4Stack=true"]
JVM_OPTIONS += ["-XX:+UseTransparentHugePages"] if sys.platform == "linux" else []
KAFKA_JVM_OPTIONS = [*JVM_OPTIONS, "-XX:+UseSerialGC", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
# The optimising compiler pays for itself within minutes, and sooner if it inlines little.
_OPTIMISING = ["-XX:TieredStopAtLevel=4", "-XX:MaxInlineLevel=3", "-XX:FreqInlineSize=70", "-XX:InlineSmallCode=500"]

Command = Sequence[str | Path]


class Server(ABC):
    """One server's process. All its state is in one folder, so any later process can stop it or start it again."""

    name: ClassVar[str]
    variable: ClassVar[str]  # the environment variable that holds its address
    stop_signal: ClassVar[signal.Signals] = signal.SIGTERM

    def __init__(self, directory: Path, settings: Mapping[str, Any] | None = None) -> None:
        self.directory = directory
        self.settings = dict(settings or {})
        self.log = directory / "server.log"
        self._pid_file = directory / "pid"

    @property
    @abstractmethod
    def address(self) -> str:
        """What a pipeline file needs to reach it."""

    @abstractmethod
    def prepare(self) -> Command:
        """Install and configure what is missing, and return the command that serves."""

    @abstractmethod
    def answers(self) -> bool: ...

    def environment(self) -> Mapping[str, str]:
        return {}

    def launch(self) -> None:
        if self.process():
            return
        self.make_directory(self.directory)
        command = self.prepare()
        with self.log.open("ab") as log:
            child = psutil.Popen(command, stdout=log, stderr=log, start_new_session=True, **self._launch_options())
        self._pid_file.write_text(f"{child.pid} {child.create_time()}")

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not self.answers():
            if not self.process() or time.monotonic() > deadline:
                ending = self.log.read_text(errors="replace").splitlines()[-10:]
                raise FatalError(f"{self.name} did not start. {self.log} ends with:", "\n".join(ending))
            time.sleep(0.1)

    def start(self) -> None:
        self.launch()
        self.wait_until_ready()

    def stop(self, how: signal.Signals | None = None) -> None:
        if not (process := self.process()):
            return
        family = [process, *process.children(recursive=True)]
        process.send_signal(how or self.stop_signal)
        deadline = time.monotonic() + (0 if how == signal.SIGKILL else _STOP_SECONDS)
        while family := [member for member in family if _is_alive(member)]:
            if time.monotonic() >= deadline:
                for member in family:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
            time.sleep(0.05)
        with suppress(psutil.TimeoutExpired):
            process.wait(0)  # Postgres mistakes an unreaped process for a running one
        self._pid_file.unlink()

    def process(self) -> psutil.Process | None:
        with suppress(FileNotFoundError, psutil.NoSuchProcess):
            pid, created = self._pid_file.read_text().split()
            process = psutil.Process(int(pid))
            # The start time tells our server from a later process with its id.
            if abs(process.create_time() - float(created)) < 5 and _is_alive(process):
                return process
        return None

    def port(self, purpose: str = "client") -> int:
        """A port that was free when first asked for, and is the same after a restart."""
        record = self.directory / f"{purpose}.port"
        if not record.exists():
            self.make_directory(self.directory)
            record.write_text(str(_free_port()))
        return int(record.read_text())

    def run(self, command: Command) -> None:
        """Run a set-up tool as the server's user."""
        done = subprocess.run(command, capture_output=True, text=True, **self._launch_options())
        if done.returncode:
            raise FatalError(f"Could not set up {self.name}:", done.stdout + done.stderr)

    def make_directory(self, path: Path) -> Path:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        return _give_to_server_account(path)

    def write(self, name: str, text: str) -> Path:
        path = self.directory / name
        path.write_text(text)
        return _give_to_server_account(path)

    def _launch_options(self) -> dict[str, Any]:
        environment = {"PATH": os.defpath, "HOME": str(self.directory), "LANG": "C.UTF-8", **self.environment()}
        options: dict[str, Any] = {"cwd": self.directory, "env": environment, "stdin": subprocess.DEVNULL}
        if account := server_account():
            options |= {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
        return options


class Postgres(Server):
    """A Postgres that is set up for logical replication."""

    name = "postgres"
    variable = "DATABASE_URL"
    stop_signal = signal.SIGINT  # a fast shutdown; SIGTERM waits for every client to leave

    def __init__(
        self, directory: Path, major: int = packages.POSTGRES_MAJOR, settings: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(directory, settings)
        self.data = directory / "data"
        existing = self.data / "PG_VERSION"
        self.major = int(existing.read_text()) if existing.exists() else major

    @property
    def address(self) -> str:
        password = (self.directory / "password").read_text()
        return f"postgresql://postgres:{password}@{LOOPBACK}:{self.port()}/postgres"

    def program(self, name: str) -> Path:
        return packages.postgres(self.major) / "bin" / name

    def prepare(self) -> Command:
        if not self.data.exists():
            password = self.write("password", secrets.token_hex(12))
            options = ["--username=postgres", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C", "--no-sync"]
            self.run([self.program("initdb"), *options, f"--pwfile={password}", self.data])
        settings = {
            "listen_addresses": LOOPBACK,
            "port": str(self.port()),
            "unix_socket_directories": "",
            "wal_level": "logical",
            "max_slot_wal_keep_size": "20GB",  # more than any benchmark leaves unread
            "max_replication_slots": "50",
            "max_wal_senders": "50",
            **self.settings,
        }
        return [self.program("postgres"), "-D", self.data, *(f"--{key}={value}" for key, value in settings.items())]

    def answers(self) -> bool:
        probe: Command = [self.program("pg_isready"), "-q", "-U", "postgres", "-h", LOOPBACK, "-p", str(self.port())]
        return subprocess.run(probe).returncode == 0


class KafkaBroker(Server):
    """A Kafka cluster of one node. A `lasting` one starts more slowly and then runs faster."""

    name = "kafka"
    variable = "KAFKA_BROKERS"

    def __init__(self, directory: Path, settings: Mapping[str, object] | None = None, lasting: bool = False) -> None:
        super().__init__(directory, settings)
        self._options = [*KAFKA_JVM_OPTIONS, *_OPTIMISING] if lasting else KAFKA_JVM_OPTIONS

    @property
    def address(self) -> str:
        return f"{LOOPBACK}:{self.port()}"

    def prepare(self) -> Command:
        controller = f"{LOOPBACK}:{self.port('controller')}"
        settings = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "listeners": f"PLAINTEXT://{self.address},CONTROLLER://{controller}",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": f"1@{controller}",
            "log.dirs": "data",
            "auto.create.topics.enable": "false",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            "group.initial.rebalance.delay.ms": 0,
            "group.min.session.timeout.ms": 1000,
            "log.cleaner.dedupe.buffer.size": 16 << 20,
            "num.network.threads": 1,
            "num.io.threads": 4,
            **self.settings,
        }
        properties = self.write("server.properties", "".join(f"{key}={value}\n" for key, value in settings.items()))
        java: Command = [packages.java_home() / "bin" / "java", *self._options, "-cp", packages.kafka() / "*"]
        if not (self.directory / "data" / "meta.properties").exists():
            cluster = secrets.token_urlsafe(16)
            self.run([*java, "kafka.tools.StorageTool", "format", f"--cluster-id={cluster}", "-c", properties])
        return [*java, "kafka.Kafka", properties]

    def answers(self) -> bool:
        # The port opens before the broker serves, so ask it something: ApiVersions, version 0.
        request = b"\0\0\0\x0a" + b"\0\x12\0\0" + b"\0\0\0\x01" + b"\xff\xff"
        return bool(_reply(self.port(), request))


class SearchServer(Server):
    """What Elasticsearch and OpenSearch have in common."""

    prefix: ClassVar[str]  # starts the name of each variable that its start script reads

    @property
    def address(self) -> str:
        return f"http://{LOOPBACK}:{self.port()}"

    def environment(self) -> Mapping[str, str]:
        return {
            f"{self.prefix}_JAVA_HOME": str(packages.java_home()),
            f"{self.prefix}_PATH_CONF": str(self.directory / "config"),
            f"{self.prefix}_TMPDIR": str(self.directory / "tmp"),
            "CLI_JAVA_OPTS": "-XX:TieredStopAtLevel=1",  # for Elasticsearch's launcher
        }

    def configure(self, home: Path, jvm_options: Sequence[str], own_settings: Mapping[str, str]) -> Command:
        self.make_directory(self.directory / "tmp")
        config = self.make_directory(self.directory / "config")
        shutil.copy(home / "config" / "log4j2.properties", config)
        options = [*JVM_OPTIONS, "-XX:+UseG1GC", f"-Djava.io.tmpdir=${{{self.prefix}_TMPDIR}}", *jvm_options]
        self.write("config/jvm.options", "\n".join(options))
        settings = {
            "discovery.type": "single-node",
            "network.host": LOOPBACK,
            "http.port": self.port(),
            "transport.port": self.port("transport"),
            "path.data": self.directory / "data",
            "path.logs": self.make_directory(self.directory / "logs"),
            "path.repo": self.make_directory(self.directory / "snapshots"),
            # A laptop's disk is often past the 90% at which these servers stop taking writes.
            "cluster.routing.allocation.disk.threshold_enabled": "false",
            **own_settings,
            **self.settings,
        }
        self.write(f"config/{self.name}.yml", "".join(f"{key}: '{value}'\n" for key, value in settings.items()))
        return [home / "bin" / self.name]

    def answers(self) -> bool:
        request = b"GET /_cluster/health?wait_for_status=yellow&timeout=1s HTTP/1.0\r\n\r\n"
        return _reply(self.port(), request).split()[1:2] == [b"200"]


class Elasticsearch(SearchServer):
    """An Elasticsearch of one node, without security."""

    name = "elasticsearch"
    variable = "ELASTICSEARCH_URL"
    prefix = "ES"
    version = packages.ELASTICSEARCH

    def prepare(self) -> Command:
        return self.configure(packages.elasticsearch(self.version), [], {"xpack.security.enabled": "false"})


class OpenSearch(SearchServer):
    """An OpenSearch of one node."""

    name = "opensearch"
    variable = "OPENSEARCH_URL"
    prefix = "OPENSEARCH"

    def prepare(self) -> Command:
        home = packages.opensearch()
        return self.configure(home, [f"-javaagent:{home / 'agent' / 'opensearch-agent.jar'}"], {})


class Redis(Server):
    """A Redis, or a Valkey."""

    name = "redis"
    variable = "REDIS_URL"
    options: Sequence[str] = ()
    valkey = False

    @property
    def address(self) -> str:
        return f"redis://{LOOPBACK}:{self.port()}/0"

    def prepare(self) -> Command:
        program = packages.valkey() / "bin/valkey-server" if self.valkey else packages.redis() / "bin/redis-server"
        return [program, "--bind", LOOPBACK, "--port", str(self.port()), "--dir", self.directory, *self.options]

    def answers(self) -> bool:
        return _reply(self.port(), b"PING\r\n").startswith(b"+PONG")


def _reply(port: int, request: bytes) -> bytes:
    with suppress(OSError), socket.create_connection((LOOPBACK, port), timeout=5) as connection:
        connection.sendall(request)
        return connection.recv(4096)
    return b""


def server_account() -> pwd.struct_passwd | None:
    """Whom to run servers as, if not ourselves: Postgres and Elasticsearch refuse root."""
    return pwd.getpwnam("nobody") if os.geteuid() == 0 else None


def _give_to_server_account(path: Path) -> Path:
    if account := server_account():
        os.chown(path, account.pw_uid, account.pw_gid)
    return path


def _is_alive(process: psutil.Process) -> bool:
    try:
        # A killed JVM shows as a zombie while its other threads still hold its ports.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False


def _free_port() -> int:
    while True:
        # Below the ephemeral range, where an outgoing connection could take it while the server is down.
        port = random.SystemRandom().randrange(20000, 32000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind((LOOPBACK, port))
            # Leave it in TIME_WAIT, so that it does not look free until its server is up. A server can still bind it.
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.listen()
            with socket.create_connection((LOOPBACK, port)):
                probe.accept()[0].close()
            return port
