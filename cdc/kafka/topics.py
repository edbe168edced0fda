"""Creates, describes, configures and deletes topics, and finds their end offsets."""

import ctypes
import math
import re
import sys
import time
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import confluent_kafka
from confluent_kafka import IsolationLevel, KafkaError, KafkaException, TopicCollection, TopicPartition
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    ConfigSource,
    NewTopic,
    OffsetSpec,
    TopicDescription,
)
from more_itertools import chunked
from msgspec import Struct

from cdc.errors import FatalError, TransientError
from cdc.kafka import topic_config
from cdc.kafka.clients import REQUEST_SECONDS, Kafka
from cdc.kafka.topic_config import TopicKind

# JOINED: Takes a topic's id from its description, and frees what confluent-kafka would leak.
# JOINED:
# JOINED: Its C code keeps one reference too many to each id. That is about 100 bytes a topic each time that we look, w
# JOINED: several times a second.

# In a later release, one more reference could have an owner.
_KNOWN_TO_LEAK = [int(number) for number in re.findall(r"\d+", str(confluent_kafka.__version__))[:2]] <= [2, 16]


def take_id(description: TopicDescription) -> str:
    # The description is the only rightful owner of both.
    if _KNOWN_TO_LEAK and sys.getrefcount(description.topic_id) == sys.getrefcount(description.partitions) + 1:
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(description.topic_id))
    return str(description.topic_id)


# JOINED: Creates, describes, configures and deletes topics, and finds where they end.

_CONFIGS_AT_ONCE = 25  # an answer takes tens of kilobytes a topic
_NO_ID = "A" * 22  # all zeros


class TooFewBrokers(TransientError):
    """For the copies of a new topic."""


class Topic(Struct, frozen=True):
    name: str
    id: str
    partitions: int


def describe(kafka: Kafka, names: Collection[str]) -> dict[str, Topic]:
    """Those of the topics that exist."""
    return {topic.name: topic for topic in _descriptions(kafka, names)}


def find(kafka: Kafka, name: str) -> Topic | None:
    return describe(kafka, [name]).get(name)


def ensure_event_topics(kafka: Kafka, names: Collection[str]) -> dict[str, Topic]:
    return _ensure(kafka, names, kafka.settings.partitions, _retention(kafka, TopicKind.EVENTS))


def ensure_message_topics(kafka: Kafka, names: Collection[str]) -> dict[str, Topic]:
    return _ensure(kafka, names, kafka.settings.partitions, {"cleanup.policy": "delete"})


def ensure_expiring_topics(kafka: Kafka, names: Collection[str]) -> dict[str, Topic]:
    """For records that are read once, and in one order."""
    return _ensure(kafka, names, 1, {"cleanup.policy": "delete", **_retention(kafka, TopicKind.PASSING)})


def ensure_internal_topics(kafka: Kafka, names: Collection[str]) -> dict[str, Topic]:
    return _ensure(kafka, names, 1, _retention(kafka, TopicKind.INTERNAL))


def try_creating(kafka: Kafka, names: Collection[str], kind: TopicKind) -> None:
    """Raises what creating them would, and changes nothing."""
    if names:
        partitions = kafka.settings.partitions if kind is TopicKind.EVENTS else 1
        _create(kafka, names, partitions, _retention(kafka, kind), validate_only=True)


def replication_factors(kafka: Kafka, names: Collection[str]) -> dict[str, int]:
    """Of those that exist, in the partition that has the fewest."""
    found = _descriptions(kafka, names)
    return {topic.name: min(len(each.replicas) for each in found[topic].partitions) for topic in found}


def configs(kafka: Kafka, names: Collection[str]) -> dict[str, dict[str, str]]:
    return {name: config for name, config, _ in each_config(kafka, names)}


def each_config(kafka: Kafka, names: Collection[str]) -> Iterator[tuple[str, dict[str, str], dict[str, str]]]:
    """Each topic's name, all its settings, and those of them that are set on the topic and not on the brokers."""
    for resources in chunked((ConfigResource("topic", name) for name in names), _CONFIGS_AT_ONCE):
        with kafka.admin() as admin:
            answers = admin.describe_configs(resources, request_timeout=REQUEST_SECONDS)
            found = {resource.name: answer.result().values() for resource, answer in answers.items()}
        for name, entries in found.items():
            own = (each for each in entries if ConfigSource(each.source) is ConfigSource.DYNAMIC_TOPIC_CONFIG)
            yield name, {each.name: each.value for each in entries}, {each.name: each.value for each in own}


def configure(kafka: Kafka, name: str, settings: Mapping[str, str]) -> None:
    """Leaves its other settings as they are."""
    entries = [ConfigEntry(*each, incremental_operation=AlterConfigOpType.SET) for each in settings.items()]
    resource = ConfigResource("topic", name, incremental_configs=entries)
    with kafka.admin() as admin:
        admin.incremental_alter_configs([resource], request_timeout=REQUEST_SECONDS)[resource].result()


def require_id(kafka: Kafka, topic: Topic) -> None:
    if topic.id == _NO_ID:
        raise FatalError(
            f"Kafka at {kafka.settings.brokers} gives its topics no ids. A topic that was made anew would pass for "
            "the former one, and views would skip its rows.",
            "Use Kafka 2.8 or later, with an inter.broker.protocol.version of at least 2.8, or a server that has "
            "topic ids as it does.",
        )


def require_compacted(name: str, config: Mapping[str, str]) -> None:
    if config["cleanup.policy"] != "compact":
        raise FatalError(
            f"The topic {name} has cleanup.policy={config['cleanup.policy']}, so it would lose rows as they age.",
            "Set cleanup.policy=compact on it, or delete it so that it is made anew.",
        )


def tombstone_retention_ms(config: Mapping[str, str]) -> float:
    """For how long a reader can still find a delete, at the least."""
    lasts = {"compact": int(config["delete.retention.ms"]), "delete": int(config["retention.ms"])}
    return min((ms for policy, ms in lasts.items() if policy in config["cleanup.policy"] and ms >= 0), default=math.inf)


def end_offsets(kafka: Kafka, topic: Topic, settled: bool = False) -> dict[int, int]:
    """Where each partition ends.

    The settled end stops before open transactions, and can lag one whose commit has already returned. So only
    the other one is sure to lie past all that was committed.
    """
    with kafka.admin() as admin:
        ends = _ask_for_ends(admin, [topic], settled)
        return {number: _end(topic, answer) for number, answer in ends[topic].items()}


def has_expired_records(kafka: Kafka, topic: Topic) -> bool:
    """By their age or size, and so whether or not later ones stand in for them."""
    if "delete" not in configs(kafka, [topic.name])[topic.name]["cleanup.policy"]:
        return False
    earliest = OffsetSpec.earliest()  # type: ignore[no-untyped-call]
    with kafka.admin() as admin:
        starts = _ask_for_offsets(admin, {topic: earliest}, settled=False)[topic]
        return any(_end(topic, answer) for answer in starts.values())


def total_ends(kafka: Kafka, wanted: Collection[Topic]) -> dict[str, int]:
    """In one request. A topic with a partition that does not answer is left out, and spoils no other's figure."""
    totals: dict[str, int] = {}
    if wanted:
        with kafka.admin() as admin:
            for topic, answers in _ask_for_ends(admin, wanted, settled=False).items():
                with suppress(KafkaException):
                    totals[topic.name] = sum(_end(topic, answer) for answer in answers.values())
    return totals


def idle_ends(kafka: Kafka, since_ms: Mapping[Topic, int]) -> dict[Topic, dict[int, int]]:
    """Where those partitions end that have had nothing appended since their topic's time, not even a marker."""
    if not since_ms:
        return {}
    after = {topic: OffsetSpec.for_timestamp(ms) for topic, ms in since_ms.items()}
    with kafka.admin() as admin:
        ends, later = _ask_for_ends(admin, since_ms, settled=False), _ask_for_offsets(admin, after, settled=False)
        return {
            topic: {n: _end(topic, end) for n, end in ends[topic].items() if later[topic][n].result().offset < 0}
            for topic in since_ms
        }


def delete(kafka: Kafka, names: Collection[str]) -> list[str]:
    existing = sorted(describe(kafka, names))
    if existing:
        with kafka.admin() as admin:
            for answer in admin.delete_topics(existing, request_timeout=REQUEST_SECONDS).values():
                answer.result()
    return existing


def delete_and_wait(kafka: Kafka, name: str) -> None:
    """A deleted topic is still listed for a moment."""
    deadline = time.monotonic() + REQUEST_SECONDS
    delete(kafka, [name])
    while find(kafka, name):
        if time.monotonic() > deadline:
            raise TransientError(f"Kafka has yet to delete the topic {name}.")
        time.sleep(0.02)


def result_unless(answer: Future[Any], *harmless: int) -> Any:
    try:
        return answer.result()
    except KafkaException as exception:
        if exception.args[0].code() not in harmless:
            raise
        return None


def _descriptions(kafka: Kafka, names: Collection[str]) -> dict[Topic, TopicDescription]:
    if not names:
        return {}
    with kafka.admin() as admin:
        answers = admin.describe_topics(TopicCollection(list(names)), request_timeout=REQUEST_SECONDS)
        found = {name: result_unless(answer, KafkaError.UNKNOWN_TOPIC_OR_PART) for name, answer in answers.items()}
    return {Topic(name, take_id(each), len(each.partitions)): each for name, each in found.items() if each}


def _ask_for_ends(admin: AdminClient, wanted: Collection[Topic], settled: bool) -> dict[Topic, dict[int, Future[Any]]]:
    latest = OffsetSpec.latest()  # type: ignore[no-untyped-call]
    return _ask_for_offsets(admin, dict.fromkeys(wanted, latest), settled)


def _ask_for_offsets(
    admin: AdminClient, wanted: Mapping[Topic, OffsetSpec], settled: bool
) -> dict[Topic, dict[int, Future[Any]]]:
    level = IsolationLevel.READ_COMMITTED if settled else IsolationLevel.READ_UNCOMMITTED
    request = {TopicPartition(topic.name, n): spec for topic, spec in wanted.items() for n in range(topic.partitions)}
    answers = admin.list_offsets(request, isolation_level=level, request_timeout=REQUEST_SECONDS)
    return {topic: {n: answers[TopicPartition(topic.name, n)] for n in range(topic.partitions)} for topic in wanted}


def _end(topic: Topic, answer: Future[Any]) -> int:
    # librdkafka gives a negative end, and no error, when a leader does not reply. It would pass for an empty topic.
    if (end := int(answer.result().offset)) < 0:
        raise KafkaException(KafkaError(KafkaError._TRANSPORT, f"no end of {topic.name} was given"))
    return end


def _retention(kafka: Kafka, kind: TopicKind) -> dict[str, str]:
    return {key: str(value) for key, value in topic_config.retention_settings(kind, kafka.settings.history).items()}


def _ensure(kafka: Kafka, names: Collection[str], partitions: int, config: Mapping[str, str]) -> dict[str, Topic]:
    found = describe(kafka, names)
    if missing := [name for name in names if name not in found]:
        _create(kafka, missing, partitions, config)
        found |= _once_served(kafka, missing)
    for topic in found.values():
        require_id(kafka, topic)
    return found


def _create(
    kafka: Kafka, names: Collection[str], partitions: int, config: Mapping[str, str], validate_only: bool = False
) -> None:
    """Only the controller knows of a broker that is down and holds no replica, so it is asked for the most first."""
    config = {"cleanup.policy": "compact", **config, "max.message.bytes": str(kafka.max_message_bytes)}
    count = kafka.settings.replication or topic_config.DEFAULT_REPLICATION
    with kafka.admin() as admin:
        while True:
            wanted = [
                NewTopic(name, partitions, count, config=config | topic_config.replication_settings(count))
                for name in names
            ]
            answers = admin.create_topics(wanted, validate_only=validate_only, request_timeout=3 * REQUEST_SECONDS)
            try:
                for answer in answers.values():
                    result_unless(answer, KafkaError.TOPIC_ALREADY_EXISTS)
                return
            except KafkaException as exception:
                if exception.args[0].code() != KafkaError.INVALID_REPLICATION_FACTOR:
                    raise
            known = topic_config.known_brokers(admin.list_topics(timeout=REQUEST_SECONDS))
            if kafka.settings.replication or count <= max(known, 1):
                raise TooFewBrokers(
                    f"Kafka has too few brokers up for {count} copies of the new topic {min(names)}.",
                    "It is made when they are back. If they are gone for good, lower kafka.replication.",
                )
            count -= 1


def _once_served(kafka: Kafka, names: Collection[str]) -> dict[str, Topic]:
    """A new topic is first not listed, and then for a moment has no leader."""
    deadline = time.monotonic() + REQUEST_SECONDS
    served: dict[str, Topic] = {}
    while waiting := [name for name in names if name not in served]:
        if time.monotonic() > deadline:
            raise TransientError(f"Kafka does not serve the new topic {waiting[0]} yet.")
        time.sleep(0.02)
        with suppress(TransientError):
            for name, topic in describe(kafka, waiting).items():
                end_offsets(kafka, topic)
                served[name] = topic
    return served
