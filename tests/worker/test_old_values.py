"""Deleted and hidden values leave every topic, index and key within three times `kafka.history`."""

import time
from contextlib import closing
from datetime import timedelta

import pytest
from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.admin import NewTopic
from elasticsearch import helpers

from cdc.errors import FatalError
from cdc.kafka import topics
from cdc.kafka.maintenance import TopicMaintenance
from cdc.kafka.topic_config import (
    DELETE_RETENTION,
    MAX_LAG,
    MIN_LAG,
    RETENTION,
    SEGMENT,
    TopicKind,
    retention_changes,
    retention_settings,
)
from cdc_flink.runner.rebuilds import has_lost_records
from tests.security import manual
from tests.support.secured import Authority, SecuredKafka
from tests.support.waiting import eventually
from tests.worker.items import logged, prepare

DAY = 86_400_000
HISTORY_SECONDS = 8
CLEANER_SECONDS = 5  # for the broker's own work, and ours of reading everything


def as_released(history_ms):
    """The settings that release 0.1.0 gave a table's topic."""
    return {MIN_LAG: history_ms, DELETE_RETENTION: history_ms}


def create_topic(rig, name, config):
    config = {"cleanup.policy": "compact", **{key: str(value) for key, value in config.items()}}
    rig.kafka.create_topics([NewTopic(name, 2, 1, config=config)])[name].result()


def all_records(rig):
    """Each topic's, as a consumer sees them that reads aborted ones too."""
    listed = [each for name, each in rig.kafka.list_topics(timeout=20).topics.items() if name.startswith(rig.name)]
    unread = {(each.topic, number) for each in listed for number in each.partitions}
    config = {"bootstrap.servers": rig.addresses["KAFKA_BROKERS"], "group.id": "tests", "enable.auto.commit": False}
    config |= {"isolation.level": "read_uncommitted", "enable.partition.eof": True, "fetch.wait.max.ms": 10}
    found = {each.topic: [] for each in listed}
    with closing(Consumer(config)) as consumer:
        consumer.assign([TopicPartition(*each, 0) for each in unread])
        while unread:
            if (message := consumer.poll(30)).error():
                unread.discard((message.topic(), message.partition()))
            else:
                found[message.topic()].append((message.key(), message.value()))
    return found


def places_with(rig, word):
    contents = all_records(rig)
    for index in rig.search.indices.get_alias(index=f"{rig.name}*", expand_wildcards="all"):
        rig.search.indices.refresh(index=index, ignore_unavailable=True)
        contents[index] = list(helpers.scan(rig.search, index=index, ignore_unavailable=True))
    for key in rig.cache.scan_iter(f"*{rig.name}:*", count=5000):
        read = {"hash": ["HGETALL", key], "zset": ["ZRANGE", key, 0, -1], "set": ["SMEMBERS", key]}
        contents[key] = key, rig.cache.execute_command(*read.get(rig.cache.type(key), ["GET", key]))
    return {place for place, content in contents.items() if word in repr(content)}


def test_deleted_row_and_hidden_columns_leave_everything_within_the_bound(make_rig, own_server, tmp_path, log):
    kafka = own_server(SecuredKafka, start=False, authority=Authority(tmp_path))
    kafka.settings["log.cleaner.backoff.ms"] = 100
    kafka.start()
    rig = make_rig(kafka)
    rig.sql("""
        CREATE TABLE users (email text PRIMARY KEY, name text, age text, phone text, card text);
        ALTER TABLE users REPLICA IDENTITY FULL;
        INSERT INTO users SELECT n, 'kept', '1', 'private-phone', 'private-card' FROM generate_series(1, 500) n;
        INSERT INTO users VALUES ('private-email', 'private-name', '2'), ('private-refused', '', 'private-age')
    """)
    create_topic(rig, topic := rig.topic("users"), as_released(HISTORY_SECONDS * 1000))

    def start(table, age):
        search = {"users": {"from": "users", "mappings": {"properties": {"age": {"type": age}}}}}
        cache = {"users": {"from": "users", "key": "user:{email}"}}
        rig.configure([table], search, cache, kafka={"history": f"{HISTORY_SECONDS}s"})
        running = rig.start()
        with pytest.raises(FatalError, match="private-age"):  # a dead letter
            rig.wait()
        return running

    start("users", "integer").stop()
    start({"name": "users", "exclude": ["phone"], "mask": {"card": {"constant": "*"}}}, "long")
    assert logged(log, "Switched to a new generation")  # so there is a previous index
    began = time.monotonic()
    rig.sql("DELETE FROM users WHERE email LIKE 'private%'")
    rig.wait()
    deadline = time.monotonic() + 3 * HISTORY_SECONDS + CLEANER_SECONDS
    for key in rig.cache.scan_iter(f"_cdc:{rig.name}:*:deleted"):  # as if the hour were over for which Redis notes it
        rig.cache.zadd(key, dict.fromkeys(rig.cache.zrange(key, 0, -1), 0))

    eventually(lambda: b'"op":"d"' not in b"".join(each.value or b"" for each in rig.records(topic)))
    assert time.monotonic() - began > HISTORY_SECONDS
    while places := places_with(rig, "private"):
        assert time.monotonic() < deadline, places
    rig.wait()
    assert len(rig.topic_rows("users")) == len(rig.documents("users")) == len(rig.keys("user:")) == 500

    # A principal that may not change a topic is told what to do.
    login = kafka.add_user("headrace", "password")
    for resource, prefix, operations in manual.kafka_grants():
        kafka.grant("headrace", resource, prefix.replace("shop", rig.name), set(operations) - {"AlterConfigs"})
    create_topic(rig, other := rig.topic("other"), as_released(1000))
    rig.configure(["users"], kafka={"history": "1s", "brokers": kafka.sasl_address, "properties": login})
    with closing(TopicMaintenance(limited := rig.pipeline().kafka, other, {other: TopicKind.EVENTS})):
        [warning] = eventually(lambda: logged(log, f"The topic {other} may keep old values"))
        assert (
            warning["remedy"] == f"Grant AlterConfigs on the topic, or set {SEGMENT}=247,{MAX_LAG}=1000 on it yourself."
        )
        kafka.grant("headrace", "Topic", other, ["AlterConfigs"])
        eventually(lambda: topics.configs(limited, [other])[other][MAX_LAG] == "1000")


def test_existing_topic_gets_the_bound_and_markers_that_are_no_records_and_no_sign_of_compaction(rig, log):
    prepare(rig, search=None, kafka={"history": "2s"})
    create_topic(rig, name := rig.topic("items"), as_released(2000) | {DELETE_RETENTION: DAY})
    rig.start()
    rig.wait()
    kafka = rig.pipeline().kafka
    topic = topics.find(kafka, name)
    ends = topics.end_offsets(kafka, topic)
    eventually(lambda: all(end >= ends[number] + 3 for number, end in topics.end_offsets(kafka, topic).items()))
    config = topics.configs(kafka, [name])[name]
    assert [int(config[key]) for key in (SEGMENT, MIN_LAG, MAX_LAG, DELETE_RETENTION)] == [497, 2000, 2000, DAY]
    [warning] = logged(log, "may keep old values")
    assert f"set {DELETE_RETENTION}=2000 on it" in warning["remedy"]

    assert not has_lost_records(kafka, topic)
    rig.sql("INSERT INTO items SELECT generate_series(21, 30)")
    rig.wait()
    assert not has_lost_records(kafka, topic)
    assert (len(rig.records(name)), len(rig.keys("items:"))) == (30, 30)


def ours(days, kind=TopicKind.EVENTS):
    return retention_settings(kind, timedelta(days=days))


@pytest.mark.parametrize(
    ("kind", "own", "days", "after"),
    [
        pytest.param("EVENTS", as_released(7 * DAY), 7, ours(7), id="of 0.1.0"),
        pytest.param("EVENTS", {}, 7, ours(7), id="made by hand"),
        pytest.param("EVENTS", ours(7), 30, ours(30), id="a longer history"),
        pytest.param("EVENTS", ours(7), 2, ours(2) | {DELETE_RETENTION: 7 * DAY}, id="a shorter history"),
        pytest.param("EVENTS", {}, 0.5, ours(0.5) | {DELETE_RETENTION: None}, id="the brokers keep deletes longer"),
        pytest.param(
            "EVENTS", as_released(9 * DAY), 7, ours(9) | {SEGMENT: ours(7)[SEGMENT]}, id="the user's own history"
        ),
        pytest.param("EVENTS", own := ours(4) | {SEGMENT: DAY}, 7, own, id="the user's own, in our proportions"),
        pytest.param("EVENTS", {MAX_LAG: DAY}, 7, ours(7) | {MIN_LAG: DAY, MAX_LAG: DAY}, id="the user's own maximum"),
        pytest.param(
            "INTERNAL", {SEGMENT: 600_000, DELETE_RETENTION: 600_000}, 7, ours(7, TopicKind.INTERNAL), id="checkpoint"
        ),
        pytest.param("EXPIRING", {RETENTION: 7 * DAY}, 1, {RETENTION: DAY, SEGMENT: DAY // 4 - 3}, id="a stream's"),
    ],
)
def test_topics_follow_the_history_unless_the_user_chose_otherwise(kind, own, days, after):
    def changed(own):
        brokers = {SEGMENT: 7 * DAY, RETENTION: 7 * DAY, MIN_LAG: 0, MAX_LAG: 2**63 - 1, DELETE_RETENTION: DAY}
        config, texts = ({key: str(value) for key, value in each.items()} for each in (brokers | own, own))
        return own | retention_changes(TopicKind[kind], timedelta(days=days), config, texts)

    assert changed(own) == changed(changed(own)) == {key: value for key, value in after.items() if value}
