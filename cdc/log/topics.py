"""Creates, describes and deletes topics, and finds where they end."""

import math
import time
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from typing import Any

from confluent_kafka import IsolationLevel, KafkaError, KafkaException, TopicCollection, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic, OffsetSpec  # type: ignore[attr-defined]
from msgspec import Struct

from cdc.batching import batched
from cdc.errors import FatalError, TransientError
from cdc.log.clients import REQUEST_SECONDS, Kafka
from cdc.log.topic_ids import take_id

# Only closed segments are compacted, and these topics are read from their start.
_INTERNAL = {"segment.ms": "600000", "delete.retention.ms": "600000", "min.cleanable.dirty.ratio": "0.05"}
PASSING = timedelta(days=7)  # for how long a passing topic keeps its records, at the least
_CONFIGS_AT_ONCE = 25  # an answer takes tens of kilobytes a topic


class Topic(Struct, frozen=True):
    name: str
    id: str
    partitions: int


def describe(kafka: Kafka, names: Collection[str]) -> dict[str, Topic]:
    """Those of the topics that exist."""
    if not names:
        return {}
    with kafka.admin() as admin:
        answers = admin.describe_topics(TopicCollection(list(names)), request_timeout=REQUEST_SECONDS)
        found = {name: result_unless(answer, KafkaError.UNKNOWN_TOPIC_OR_PART) for name, answer in answers.items()}
    return {name: Topic(name, take_id(each), len(each.partitions)) for name, each in found.items() if each}


def find(kafka: Kafka, name: str) -> Topic | None:
    return describe(kafka, [name]).get(name)


def ensure_event_topics(kafka: Kafka, names: Collection[str]) -> dict[str, Topic]:
    history = _milliseconds(kafka.settings.history)
    config = {"min.compaction.lag.ms": history, "delete.retention.ms": history}
    return _ensure(kafka, names, kafka.settings.partitions, config)


def ensure_message_topics(kafka: Kafka, names: Collection[str]) -> dict[str, Topic]:
    return _ensure(kafka, names, kafka.settings.partitions, {"cleanup.policy": "delete"})


def ensure_passing_topics(kafka: Kafka, names: Collection[str]) -> dict[str, Topic]:
    """For records that are read once, and in one order."""
    kept = _milliseconds(max(kafka.settings.history, PASSING))
    return _ensure(kafka, names, 1, {"cleanup.policy": "delete", "retention.ms": kept})


def ensure_internal_topics(kafka: Kafka, names: Collection[str]) -> dict[str, Topic]:
    return _ensure(kafka, names, 1, _INTERNAL)


def configs(kafka: Kafka, names: Collection[str]) -> dict[str, dict[str, str]]:
    found = {}
    for resources in batched((ConfigResource("topic", name) for name in names), _CONFIGS_AT_ONCE):
        with kafka.admin() as admin:
            answers = admin.describe_configs(resources, request_timeout=REQUEST_SECONDS)
            for resource, answer in answers.items():
                found[resource.name] = {key: entry.value for key, entry in answer.result().items()}
    return found


def require_compacted(name: str, config: Mapping[str, str]) -> None:
    if config["cleanup.policy"] != "compact":
        raise FatalError(
            f"The topic {name} has cleanup.policy={config['cleanup.policy']}, so it would lose rows as they age.",
            "Set cleanup.policy=compact on it, or delete it so that it is made anew.",
        )


def deletes_last_ms(config: Mapping[str, str]) -> float:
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


def total_ends(kafka: Kafka, wanted: Collection[Topic]) -> dict[str, int]:
    """In one request. A topic with a partition that does not answer is left out, and spoils no other's figure."""
    totals: dict[str, int] = {}
    if wanted:
        with kafka.admin() as admin:
            for topic, answers in _ask_for_ends(admin, wanted, settled=False).items():
                with suppress(KafkaException):
                    totals[topic.name] = sum(_end(topic, answer) for answer in answers.values())
    return totals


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


def _ask_for_ends(admin: AdminClient, wanted: Collection[Topic], settled: bool) -> dict[Topic, dict[int, Future[Any]]]:
    level = IsolationLevel.READ_COMMITTED if settled else IsolationLevel.READ_UNCOMMITTED
    latest = OffsetSpec.latest()  # type: ignore[no-untyped-call]
    request = {TopicPartition(topic.name, number): latest for topic in wanted for number in range(topic.partitions)}
    answers = admin.list_offsets(request, isolation_level=level, request_timeout=REQUEST_SECONDS)
    return {topic: {n: answers[TopicPartition(topic.name, n)] for n in range(topic.partitions)} for topic in wanted}


def _end(topic: Topic, answer: Future[Any]) -> int:
    # librdkafka gives a negative end, and no error, when a leader does not reply. It would pass for an empty topic.
    if (end := int(answer.result().offset)) < 0:
        raise KafkaException(KafkaError(KafkaError._TRANSPORT, f"no end of {topic.name} was given"))
    return end


def _milliseconds(length: timedelta) -> str:
    return str(int(length.total_seconds() * 1000))


def _ensure(kafka: Kafka, names: Collection[str], partitions: int, config: Mapping[str, str]) -> dict[str, Topic]:
    found = describe(kafka, names)
    if missing := [name for name in names if name not in found]:
        config = {"cleanup.policy": "compact", **config, "max.message.bytes": str(kafka.max_message_bytes)}
        with kafka.admin() as admin:
            brokers = len(admin.describe_cluster(request_timeout=REQUEST_SECONDS).result().nodes)
            copies = kafka.settings.replication or min(3, brokers)
            wanted = [NewTopic(name, partitions, copies, config=dict(config)) for name in missing]
            for answer in admin.create_topics(wanted, request_timeout=3 * REQUEST_SECONDS).values():
                result_unless(answer, KafkaError.TOPIC_ALREADY_EXISTS)
        found |= _once_served(kafka, missing)
    return found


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
