"""Debezium as a contestant: tuned, on the JVM that Kafka's own `connect-standalone.sh` would give it."""

import hashlib
import signal
import subprocess
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from benchmarks.bench.bench import PARTITIONS
from cdc import packages
from tests.support.debezium import Debezium, class_path, postgres_connector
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
_SINK_SOURCE = Path(__file__).with_name("PlainSink.java")
_JEDIS = "redis.clients:jedis:5.2.0"


def name(rig: Rig) -> str:
    """Of its slot and publication, and the start of its topics'."""
    return f"{rig.name}_debezium"


def topic(rig: Rig, table: str) -> str:
    return f"{name(rig)}.public.{table}"


def make_slot(rig: Rig, slot: str, tables: Collection[str]) -> None:
    """With a publication of the same name."""
    rig.sql(f"CREATE PUBLICATION {slot} FOR TABLE {', '.join(tables)}")
    rig.sql("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [slot])


def plain_sink(topic: str, url: str, target: str) -> dict[str, object]:
    """`target` is an index, or the start of the Redis keys."""
    return {
        "name": "sink",
        "connector.class": "bench.PlainSink",
        "topics": topic,
        "url": url,
        "target": target,
        **{f"{part}.converter": "org.apache.kafka.connect.converters.ByteArrayConverter" for part in ("key", "value")},
        "consumer.override.max.poll.records": 2000,
    }


def _sink_class_path() -> list[Path]:
    def build(target: Path) -> None:
        packages._copy_jars(target, _JEDIS)
        for logger in target.glob("slf4j-*"):  # Connect has its own
            logger.unlink()
        javac = packages.java_home() / "bin" / "javac"
        subprocess.run([javac, "-proc:none", "-cp", f"{libraries}:{target}/*", "-d", target, _SINK_SOURCE], check=True)
        (services := target / "META-INF" / "services").mkdir(parents=True)
        (services / "org.apache.kafka.connect.sink.SinkConnector").write_text("bench.PlainSink\n")

    libraries = class_path()
    folder = packages.installed(f"plain-sink-{hashlib.sha256(_SINK_SOURCE.read_bytes()).hexdigest()[:12]}", build)
    return [folder, folder / "*"]


@contextmanager
def running(
    rig: Rig, snapshot: bool = False, tuning: dict[str, object] = TUNING, sink: dict[str, object] | None = None
) -> Iterator[psutil.Process]:
    settings = tuning | ({"snapshot.mode": "initial"} if snapshot else _STREAM_ONLY)
    if sink:
        settings["decimal.handling.mode"] = "string"  # an index cannot take Connect's base64 for a number
    connectors = [postgres_connector(name(rig), rig.url, schemas=False, **settings), *([sink] if sink else [])]
    folder, brokers = rig.file.with_suffix(".debezium"), rig.addresses["KAFKA_BROKERS"]
    server = Debezium(folder, brokers, connectors, JVM, _sink_class_path() if sink else [])
    try:
        server.start()
        yield server.process()
    finally:
        server.stop(signal.SIGKILL)
