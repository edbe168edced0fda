"""Three brokers of which one fails, and a broker from before topic ids."""

import json
import signal
import socket

import pytest
from confluent_kafka.admin import ConfigResource, NewTopic

from cdc import packages
from cdc.dev.servers import KAFKA_JVM_OPTIONS, LOOPBACK, KafkaBroker
from cdc.errors import FatalError
from cdc.kafka import topics
from cdc.kafka.topic_config import TopicKind
from cdc.operations.check import check
from chaos.brokers import Broker
from tests.support.waiting import eventually

ITEMS = "CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (1)"
VIEW = {"items": {"from": "items", "key": "items:{id}"}}
OLD_KAFKA = "2.7.2"


class CarelessBroker(Broker):
    """Kafka's default for min.insync.replicas, and elections that can lose records."""

    def write(self, name, text):
        return super().write(name, f"{text}min.insync.replicas=1\nunclean.leader.election.enable=true\n")


def setting(rig, topic, name):
    resource = ConfigResource("topic", topic)
    return rig.kafka.describe_configs([resource])[resource].result()[name].value


def copies(rig):
    listed = rig.kafka.list_topics(timeout=20).topics
    return {name: len(topic.partitions[0].replicas) for name, topic in listed.items() if rig.name in name}


def test_pipeline_starts_while_one_broker_of_three_is_down_and_keeps_three_copies(make_rig, own_server):
    peers = []
    for _ in range(3):
        peers.append(own_server(CarelessBroker, start=False, peers=peers, cluster="A" * 21 + "Q", links={}))
        peers[-1].port("controller")
    for each in peers:
        each.launch()
    rig = make_rig(peers[0])
    rig.environment["KAFKA_BROKERS"] = ",".join(each.address for each in reversed(peers))
    for each in peers:
        each.wait_until_ready()
    eventually(lambda: len(rig.kafka.list_topics(timeout=20).brokers) == 3)
    rig.sql(ITEMS)
    rig.configure(["items"], cache=VIEW)

    peers[2].stop(signal.SIGKILL)  # Kafka lists it for some seconds more, and it holds no replica yet
    running = rig.run()
    rig.wait()
    running.close()
    assert rig.keys("items:") == {"1": {"id": "1"}}
    assert set(copies(rig).values()) == {3}
    assert {setting(rig, name, "min.insync.replicas") for name in copies(rig)} == {"2"}

    # As a user or an earlier release made them.
    rig.sql("CREATE TABLE single (id int PRIMARY KEY); CREATE TABLE lax (id int PRIMARY KEY)")
    made = [
        NewTopic(rig.topic(table), 1, count, config={"cleanup.policy": "compact"})
        for table, count in {"single": 1, "lax": 3}.items()
    ]
    for answer in rig.kafka.create_topics(made).values():
        answer.result()
    rig.configure(["items", "single", "lax"], cache=VIEW, kafka={"replication": 3, "history": "16s"})
    eventually(lambda: len(check(rig.pipeline())) == 2)
    few, unsafe = json.loads(rig.cdc("check", "--json").stdout)["findings"]
    assert f"fewer than 3 replicas of the topic {rig.topic('single')}," in few["problem"]
    assert "min.insync.replicas=2,unclean.leader.election.enable=false" in unsafe["problem"]
    rig.run()
    rig.sql("INSERT INTO items VALUES (2)")
    rig.wait()
    assert rig.keys("items:").keys() == {"1", "2"}
    eventually(lambda: [each.problem for each in check(rig.pipeline())] == [few["problem"]])
    assert setting(rig, rig.topic("lax"), "min.insync.replicas") == "2"


class OldKafka(KafkaBroker):
    def java(self):
        coordinates = f"org.apache.kafka:kafka_2.13:{OLD_KAFKA}"
        jars = packages.installed(f"kafka-{OLD_KAFKA}", lambda target: packages._copy_jars(target, coordinates))
        return [packages.java_home() / "bin" / "java", *KAFKA_JVM_OPTIONS, "-cp", jars / "*"]

    def prepare(self):
        settings = {
            "listeners": f"PLAINTEXT://{self.address}",
            "log.dirs": "data",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            **self.settings,
        }
        text = "".join(f"{key}={value}\n" for key, value in settings.items())
        return [*self.java(), "kafka.Kafka", self.write("server.properties", text)]


class ZooKeeper(OldKafka):
    def prepare(self):
        text = f"dataDir=data\nclientPortAddress={LOOPBACK}\nclientPort={self.port()}\nadmin.enableServer=false\n"
        return [*self.java(), "org.apache.zookeeper.server.ZooKeeperServerMain", self.write("zoo.cfg", text)]

    def answers(self):
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, self.port())) == 0


def test_broker_without_topic_ids_is_refused(make_rig, own_server):
    rig = make_rig(own_server(OldKafka, settings={"zookeeper.connect": own_server(ZooKeeper).address}))
    rig.sql(ITEMS)
    rig.configure(["items"], cache=VIEW)
    for command in ("check", "run"):
        done = rig.cdc(command)
        assert (done.returncode, "gives its topics no ids" in done.stdout + done.stderr) == (1, True)
    assert not copies(rig)
    assert not rig.sql("SELECT FROM pg_replication_slots WHERE database = current_database()")
    with pytest.raises(FatalError, match="no ids"):  # where the check may see no topic
        topics.ensure(rig.pipeline().kafka, [rig.topic("items")], TopicKind.EVENTS)
