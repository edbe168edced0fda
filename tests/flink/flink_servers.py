"""A Flink cluster as its own scripts would start one. It has neither the Kafka connector nor our functions."""

import os

from cdc.dev.servers import JVM_OPTIONS, LOOPBACK, Server
from cdc.errors import TransientError
from cdc_flink.cluster import FlinkCluster
from cdc_flink.jvm import JAVA_OPTIONS, install

MEMORY = {
    "cpu.cores": 1,
    "memory.task.heap.size": "256m",
    "memory.task.off-heap.size": "0m",
    "memory.framework.heap.size": "128m",
    "memory.framework.off-heap.size": "128m",
    "memory.network.min": "32m",
    "memory.network.max": "32m",
    "memory.managed.size": "128m",
    "memory.jvm-metaspace.size": "256m",
    "memory.jvm-overhead.min": "64m",
    "memory.jvm-overhead.max": "64m",
}


class _Flink(Server):
    def command(self, main, manager, settings):
        hosts = ("jobmanager.rpc.address", "jobmanager.bind-host", "rest.address", "rest.bind-address")
        settings |= dict.fromkeys((*hosts, "taskmanager.host", "taskmanager.bind-host"), LOOPBACK)
        settings |= {"jobmanager.rpc.port": manager.port("rpc"), "io.tmp.dirs": self.directory}
        settings |= {"heartbeat.interval": "1s", "heartbeat.timeout": "2min", "pekko.ask.timeout": "2min"}
        self.write("config.yaml", "".join(f"{key}: {value}\n" for key, value in settings.items()))
        flink = install()
        options = [*JAVA_OPTIONS, *JVM_OPTIONS, "-XX:+UseSerialGC", f"-Djava.io.tmpdir={self.directory}"]
        path = os.pathsep.join(map(str, flink.own_jars))
        return [flink.java, *options, "-cp", path, f"org.apache.flink.runtime.{main}", "--configDir", self.directory]


class JobManager(_Flink):
    name = "jobmanager"

    @property
    def address(self):
        return f"{LOOPBACK}:{self.port()}"

    def prepare(self):
        return self.command("entrypoint.StandaloneSessionClusterEntrypoint", self, {"rest.port": self.port()})

    def ask(self, path):
        return FlinkCluster(self.address)._request("GET", path)

    def answers(self):
        try:
            return bool(self.ask("/overview"))
        except TransientError:
            return False


class TaskManager(_Flink):
    """With one slot."""

    name = "taskmanager"
    address = None

    def __init__(self, directory, manager):
        super().__init__(directory)
        self._manager = manager

    def prepare(self):
        settings = {f"taskmanager.{key}": value for key, value in MEMORY.items()}
        settings["taskmanager.resource-id"] = self.directory.name
        return self.command("taskexecutor.TaskManagerRunner", self._manager, settings)

    def answers(self):
        return any(each["id"] == self.directory.name for each in self._manager.ask("/taskmanagers")["taskmanagers"])
