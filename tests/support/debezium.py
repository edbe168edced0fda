"""Real Debezium: one standalone Kafka Connect process, on loopback."""

import json
import shutil
from contextlib import suppress
from urllib.request import ProxyHandler, build_opener

from psycopg.conninfo import conninfo_to_dict

from cdc import packages
from cdc.dev.servers import JVM_OPTIONS, LOOPBACK, Server

DEBEZIUM = "3.7.1.Final"
_ARTIFACTS = {  # resolved apart, or Debezium's versions of Kafka and Jetty would be mixed with Connect's
    "connect": [
        f"org.apache.kafka:connect-runtime:{packages.KAFKA}",
        f"org.apache.kafka:connect-json:{packages.KAFKA}",
        "org.slf4j:slf4j-simple:1.7.36",
    ],
    "plugin": [f"io.debezium:debezium-connector-postgres:{DEBEZIUM}"],
}


def class_path():
    def download(target):
        with packages._maven() as maven:
            taken = set()
            for names in _ARTIFACTS.values():
                direct, transitive = maven.resolver.resolve([maven.create_dependency(name) for name in names])
                for artifact in (dependency.artifact for dependency in direct + transitive):
                    if artifact.artifactId not in taken:
                        taken.add(artifact.artifactId)
                        shutil.copy(artifact.resolve(), target)

    return packages.installed(f"debezium-{DEBEZIUM}", download) / "*"


def postgres_connector(name, url, schemas, **settings):
    """Its topics are `<name>.<schema>.<table>`, compacted. Its slot and its publication are `name`."""
    database = conninfo_to_dict(url)
    return {
        "name": name,
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "database.hostname": database["host"],
        **{f"database.{key}": database[key] for key in ("port", "user", "password", "dbname")},
        "plugin.name": "pgoutput",
        **dict.fromkeys(("topic.prefix", "slot.name", "publication.name"), name),
        **{f"{part}.converter": "org.apache.kafka.connect.json.JsonConverter" for part in ("key", "value")},
        **{f"{part}.converter.schemas.enable": str(schemas).lower() for part in ("key", "value")},
        "topic.creation.default.replication.factor": 1,
        "topic.creation.default.partitions": 2,
        "topic.creation.default.cleanup.policy": "compact",
        **settings,
    }


class Debezium(Server):
    name = "debezium"
    variable = "CONNECT_URL"

    def __init__(self, directory, brokers, connectors, jvm_options=JVM_OPTIONS, plugins=()):
        super().__init__(directory)
        self._brokers, self._connectors, self._jvm_options = brokers, connectors, jvm_options
        self._plugins = plugins

    @property
    def address(self):
        return f"http://{LOOPBACK}:{self.port()}"

    def prepare(self):
        worker = {
            "bootstrap.servers": self._brokers,
            "listeners": self.address,
            "offset.storage.file.filename": "offsets",
            "plugin.discovery": "service_load",  # a scan of every class takes long
            **{f"{part}.converter": "org.apache.kafka.connect.json.JsonConverter" for part in ("key", "value")},
        }
        files = [
            self.write(f"{number}.properties", "".join(f"{key}={value}\n" for key, value in settings.items()))
            for number, settings in enumerate([worker, *self._connectors])
        ]
        classes = ":".join(map(str, [class_path(), *self._plugins]))
        java = [packages.java_home() / "bin" / "java", *self._jvm_options, "-cp", classes]
        return [*java, "org.apache.kafka.connect.cli.ConnectStandalone", *files]

    def answers(self):
        """Once the task of every connector runs."""
        direct = build_opener(ProxyHandler({}))
        with suppress(OSError), direct.open(f"{self.address}/connectors?expand=status", timeout=5) as answer:
            tasks = [task for each in json.load(answer).values() for task in each["status"]["tasks"]]
            assert not (failed := [task["trace"] for task in tasks if task["state"] == "FAILED"]), failed[0]
            return sum(task["state"] == "RUNNING" for task in tasks) == len(self._connectors)
        return False
