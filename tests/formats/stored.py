"""What earlier releases stored, and how to put it back into real servers as if they had written it there."""

import hashlib
import json
from contextlib import closing
from pathlib import Path

from confluent_kafka import Consumer, Producer, TopicPartition

from cdc.kafka import topics
from cdc.kafka.topic_config import TopicKind

FIXTURES = Path(__file__).with_name("fixtures")
_INTERNAL = ("._checkpoint", "._schemas", "._dead-letters")
_SET_BY_THE_SERVER = ("uuid", "creation_date", "provided_name", "version", "routing")


def restore(rig, path):
    """Only the pipeline's name changes, and the ids that servers give to topics and indexes."""
    text = path.read_text(encoding="utf-8")
    text = text.replace(json.loads(text)["name"], rig.name)
    stored = json.loads(text)
    rig.file.write_text(json.dumps(stored["pipeline"]))
    for statements in stored["sql"]:
        rig.sql(statements)
    for old, new in (_create_topics(rig, stored["topics"]) | _create_indexes(rig, stored["indexes"])).items():
        text = text.replace(old, new)
    stored = json.loads(text)
    _fill_topics(rig, stored["topics"])
    _commit_offsets(rig, stored["groups"])
    _fill_indexes(rig, stored["indexes"])
    _write_keys(rig, stored["keys"])
    return stored


def _create_topics(rig, stored):
    kafka, internal = rig.pipeline().kafka, [name for name in stored if name.endswith(_INTERNAL)]
    made = topics.ensure(kafka, internal, TopicKind.INTERNAL) | topics.ensure(
        kafka, stored.keys() - internal, TopicKind.EVENTS
    )
    return {topic["id"]: made[name].id for name, topic in stored.items()}


def _create_indexes(rig, stored):
    for name, index in stored.items():
        settings = {key: value for key, value in index["settings"]["index"].items() if key not in _SET_BY_THE_SERVER}
        rig.search.indices.create(index=name, settings=settings, aliases=index["aliases"])
    made = rig.search.indices.get_settings(index=f"{rig.name}*")
    return {each["settings"]["index"]["uuid"]: made[name]["settings"]["index"]["uuid"] for name, each in stored.items()}


def _fill_topics(rig, stored):
    """A record is repeated where transaction markers were, so that each keeps its offset."""
    producer = Producer({"bootstrap.servers": rig.addresses["KAFKA_BROKERS"], "enable.idempotence": True})
    for name, topic in stored.items():
        keys = _letter_keys(topic["records"]) if name.endswith("._dead-letters") else {}
        for partition, end in enumerate(topic["ends"]):
            records = {each["offset"]: each for each in topic["records"] if each["partition"] == partition}
            record = next(iter(records.values()), None)
            for offset in range(end):
                record = records.get(offset, record)
                key = keys.get(record["key"], record["key"])
                producer.produce(name, record["value"], key, partition, headers=record["headers"])
    assert producer.flush(60) == 0


def _letter_keys(records):
    """They are hashes of the names that have changed."""
    letters = {each["key"]: json.loads(each["value"]) for each in records if each["value"]}
    identities = {key: [each[part] for part in ("topic", "key", "view", "generation")] for key, each in letters.items()}
    return {
        key: hashlib.sha256(json.dumps(each, separators=(",", ":")).encode()).hexdigest()
        for key, each in identities.items()
    }


def _commit_offsets(rig, stored):
    for name, group in stored.items():
        offsets = [TopicPartition(group["topic"], int(partition), at) for partition, at in group["offsets"].items()]
        with closing(Consumer({"bootstrap.servers": rig.addresses["KAFKA_BROKERS"], "group.id": name})) as consumer:
            consumer.commit(offsets=offsets, asynchronous=False)


def _fill_indexes(rig, stored):
    for name, index in stored.items():
        rig.search.indices.put_mapping(index=name, body=index["mappings"])
        for each in index["documents"]:
            versioned = {"version": each["_version"], "version_type": "external"}
            rig.search.index(index=name, id=each["_id"], document=each["_source"], **versioned)


def _write_keys(rig, stored):
    write = {
        "string": rig.cache.set,
        "hash": lambda key, fields: rig.cache.hset(key, mapping=fields),
        "set": lambda key, members: rig.cache.sadd(key, *members),
        "zset": rig.cache.zadd,
    }
    for key, each in stored.items():
        write[each["type"]](key, each["value"])
        if each["expires"] > 0:
            rig.cache.pexpireat(key, each["expires"])
