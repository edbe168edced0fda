"""A Postgres primary and its standby, which change places at each failover."""

import shutil
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from cdc.dev.servers import LOOPBACK, Postgres
from chaos.waiting import within

Connection = psycopg.Connection[tuple[Any, ...]]

_SETTINGS = {
    "fsync": "off",  # the faults kill processes, and never the machine
    "shared_buffers": "32MB",
    "hot_standby_feedback": "on",
    "sync_replication_slots": "on",
    "wal_retrieve_retry_interval": "500ms",
    "wal_keep_size": "256MB",
}


class Databases:
    def __init__(self, directory: Path) -> None:
        self.servers = [Postgres(directory / f"postgres{number}", settings=_SETTINGS) for number in range(2)]
        self.primary, self.standby = self.servers

    def url(self, user: str = "postgres", route: Callable[[int], int] = int) -> str:
        """Names both servers."""
        ports = ",".join(str(route(server.port())) for server in self.servers)
        return make_conninfo(self.primary.address, user=user, host=f"{LOOPBACK},{LOOPBACK}", port=ports)

    @property
    def password(self) -> str:
        return str(conninfo_to_dict(self.primary.address)["password"])

    def connect(self) -> Connection:
        return psycopg.connect(self.primary.address, autocommit=True, connect_timeout=10)

    def query(self, statement: str) -> list[tuple[Any, ...]]:
        with self.connect() as connection:
            cursor = connection.execute(statement.encode())
            return cursor.fetchall() if cursor.description else []

    def make_standby(self) -> None:
        standby = self.standby
        standby.make_directory(standby.directory)
        shutil.rmtree(standby.data, ignore_errors=True)
        standby.write("password", self.password)
        options = ["--write-recovery-conf", "--create-slot", "--slot=standby", "--checkpoint=fast", "--no-sync"]
        standby.run([standby.program("pg_basebackup"), "-D", standby.data, "-d", self.primary.address, *options])
        standby.start()

    def fail_over(self) -> None:
        """Kills the primary, promotes the standby, and makes a new standby in the primary's place."""
        self.primary.stop(signal.SIGKILL)
        self.standby.start()
        self.primary, self.standby = self.standby, self.primary
        # Not pg_promote(), whose wait the last of the recovery can cancel.
        self.primary.run([self.primary.program("pg_ctl"), "promote", "--timeout=300", "-D", self.primary.data])
        self.make_standby()

    def wait_for_standby(self) -> None:
        [(lsn,)] = self.query("SELECT pg_current_wal_flush_lsn()")
        replayed = f"SELECT 1 FROM pg_stat_replication WHERE usename = 'postgres' AND replay_lsn >= '{lsn}'"
        if not within(120, lambda: self.query(replayed)):
            raise TimeoutError("The standby does not follow the primary.")
