"""What a measure works with: the run's size, and a database and pipeline on the run's servers."""

from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from io import StringIO
from pathlib import Path

from benchmarks.bench.servers import OwnServers, SharedServers
from tests.support.rig import Rig
from tests.support.running import CDC, Processes

PARTITIONS = 4
WAIT_SECONDS = 300
SIZE_STEP = 100  # every size is a whole number of transactions

# Not the database that tests use, so that its size counts our keys even on a shared server.
_REDIS_DATABASE = 9
_VARIABLES = {
    "postgres": "DATABASE_URL",
    "kafka": "KAFKA_BROKERS",
    "elasticsearch": "ELASTICSEARCH_URL",
    "opensearch": "ELASTICSEARCH_URL",
    "redis": "REDIS_URL",
}


@dataclass(frozen=True)
class Bench:
    scale: float
    servers: OwnServers | SharedServers
    logs: Path

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale / SIZE_STEP)) * SIZE_STEP

    @contextmanager
    def rig(self, *stores: str) -> Iterator[Rig]:
        """Postgres, Kafka and these stores. All that is made in them is removed at the end."""
        found = self.servers.addresses(["kafka", "postgres", *stores])
        if "redis" in found:
            found["redis"] = f"{found['redis'].rpartition('/')[0]}/{_REDIS_DATABASE}"
        addresses = {_VARIABLES[name]: address for name, address in found.items()}
        unused = set(_VARIABLES.values()) - addresses.keys()
        rig = Rig(addresses, self.logs, unused, "opensearch" if "opensearch" in stores else "elasticsearch")
        try:
            yield rig
        finally:
            with redirect_stderr(StringIO()):  # it prints every log, and they are in files already
                rig.close()


def configure(rig: Rig, tables: list[object] | None, partitions: int = PARTITIONS, **rest: object) -> None:
    """With the product's defaults, in place of the short time-outs that tests have."""
    rig.configure(tables, kafka={"partitions": partitions, "properties": {}}, **rest)


@contextmanager
def cdc_run(rig: Rig, only: str | None = None) -> Iterator[Processes]:
    running = rig.run(*(["--only", only] if only else []), program=CDC)  # not forked, so that its memory is its own
    try:
        yield running
    finally:
        running.stop()


def catch_up(rig: Rig) -> None:
    """Runs a pipeline until its slot and topics exist and hold all that is committed."""
    with cdc_run(rig):
        rig.wait(WAIT_SECONDS)
