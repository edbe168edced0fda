"""Debezium as a contestant: tuned, on the JVM that Kafka's own `connect-standalone.sh` would give it."""

import signal
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import psutil

from benchmarks.bench.bench import PARTITIONS
from tests.support.debezium import Debezium, postgres_connector
from tests.support.rig import Rig

JVM = [
    "-Xms256m",
    "-Xmx2g",
    "-XX:+UseG1GC",
    "-XX:MaxGCPauseMillis=20",
    "-XX:InitiatingHeapOccupancyPercent=35",
    "-XX:MaxInlineLevel=15",
    "-Djava.net.preferIPv4Stack=true",
]
TUNING = {
    "max.batch.size": 8192,
    "max.queue.size": 32768,
    "poll.interval.ms": 10,
    "producer.override.compression.type": "lz4",
    "producer.override.linger.ms": 5,
    "producer.override.batch.size": 262144,
    "topic.creation.default.partitions": PARTITIONS,
    "publication.autocreate.mode": "disabled",
}
NO_WAITS = TUNING | {"poll.interval.ms": 1, "producer.override.linger.ms": 0}
_STREAM_ONLY = {"snapshot.mode": "configuration_based", "snapshot.mode.configuration.based.start.stream": "true"}


def name(rig: Rig) -> str:
    """Of its slot and publication, and the start of its topics'."""
    return f"{rig.name}_debezium"


def topic(rig: Rig, table: str) -> str:
    return f"{name(rig)}.public.{table}"


def make_slot(rig: Rig, slot: str, tables: Collection[str]) -> None:
    """With a publication of the same name."""
    rig.sql(f"CREATE PUBLICATION {slot} FOR TABLE {', '.join(tables)}")
    rig.sql("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [slot])


@contextmanager
def running(rig: Rig, snapshot: bool = False, tuning: dict[str, object] = TUNING) -> Iterator[psutil.Process]:
    settings = tuning | ({"snapshot.mode": "initial"} if snapshot else _STREAM_ONLY)
    connector = postgres_connector(name(rig), rig.url, schemas=False, **settings)
    server = Debezium(rig.file.with_suffix(".debezium"), rig.addresses["KAFKA_BROKERS"], [connector], JVM)
    try:
        server.start()
        yield server.process()
    finally:
        server.stop(signal.SIGKILL)
