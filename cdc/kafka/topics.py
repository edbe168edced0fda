"""Creates, describes, configures and deletes topics, and finds their end offsets."""

import functools
import time
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, Self

import confluent_kafka
from confluent_kafka import IsolationLevel, KafkaError, KafkaException, TopicCollection, TopicPartition, Uuid
from confluent_kafka.admin import (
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
from cdc.kafka.clients import REQUEST_SECONDS, Kafka, result_unless
from cdc.kafka.topic_config import DEFAULT_REPLICATION, TopicKind, known_brokers, new_topic_config
from cdc.retry import attempts

_CONFIGS_AT_ONCE = 25  # an answer takes tens of kilobytes a topic
_DESCRIBED_A_SECOND = 10
_LONGEST_DESCRIBE_SECONDS = 15
_NO_ID = "A" * 22  # all zeros
_POLL_SECONDS = 0.02
_NEW_LEADER_SECONDS = 1  # a topic that another process has just made is listed before its leader serves it
_EARLIEST, _LATEST = OffsetSpec.earliest(), OffsetSpec.latest()  # type: ignore[no-untyped-call]


class Topic(Struct, frozen=True):
    """A topic that exists. One that is deleted and created again has another id."""

    name: str
    id: str
    partitions: int


class TooFewBrokers(TransientError):
    """Fewer brokers are up than a new topic needs replicas."""


def describe(kafka: Kafka, names: Collection[str]) -> dict[str, Topic]:
    """Returns the topics that exist, by name."""
    return {each.name: Topic(each.name, str(each.topic_id), len(each.partitions)) for each in _describe(kafka, names)}


def describe_seconds(count: int, least: float) -> float:
    """How often to describe so many topics that seldom change. Each partition in the answer costs some CPU."""
    return min(max(least, count / _DESCRIBED_A_SECOND), _LONGEST_DESCRIBE_SECONDS)


def find(kafka: Kafka, name: str) -> Topic | None:
    return describe(kafka, [name]).get(name)


def replication_factors(kafka: Kafka, names: Collection[str]) -> dict[str, int]:
    """Returns the fewest replicas that any partition has, for each topic that exists."""
    return {topic.name: min(len(each.replicas) for each in topic.partitions) for topic in _describe(kafka, names)}


def require_id(kafka: Kafka, topic: Topic) -> None:
    if topic.id == _NO_ID:
        raise FatalError(
            f"Kafka at {kafka.settings.brokers} gives its topics no ids. A recreated topic would be mistaken for "
            "the former one, and views would skip its rows.",
            "Use Kafka 2.8 or later, with an inter.broker.protocol.version of at least 2.8, or a server that has "
            "topic ids as it does.",
        )


def _describe(kafka: Kafka, names: Collection[str]) -> list[TopicDescription]:
    if not names:
        return []
    with kafka.admin() as admin:
        answers = admin.describe_topics(TopicCollection(list(names)), request_timeout=REQUEST_SECONDS).values()
        return [found for each in answers if (found := result_unless(each, KafkaError.UNKNOWN_TOPIC_OR_PART))]


class _InternedUuid(Uuid):
    """One object for each topic id, since confluent-kafka never frees the ids that `describe_topics` makes."""

    @functools.cache  # type: ignore[misc]
    def __new__(cls, *bits: int, **named_bits: int) -> Self:
        Uuid.__init__(uuid := Uuid.__new__(cls), *bits, **named_bits)
        return uuid

    def __init__(self, *bits: int, **named_bits: int) -> None:
        """Initializing it again would leak its C struct."""


confluent_kafka.Uuid = _InternedUuid  # type: ignore[misc]  # the library's C code looks the class up by this name


def ensure(kafka: Kafka, names: Collection[str], kind: TopicKind) -> dict[str, Topic]:
    """Creates those of the topics that are missing, and returns all of them."""
    found = describe(kafka, names)
    if missing := [name for name in names if name not in found]:
        create(kafka, missing, kind)
        found |= _await_leaders(kafka, missing)
    for topic in found.values():
        require_id(kafka, topic)
    return found


def create(kafka: Kafka, names: Collection[str], kind: TopicKind, validate_only: bool = False) -> None:
    """Asks for the most replicas first, since only the controller knows of a broker that is down and holds none."""
    if not names:
        return
    partitions = kafka.settings.partitions if kind in (TopicKind.EVENTS, TopicKind.MESSAGES) else 1
    replicas = kafka.settings.replication or DEFAULT_REPLICATION
    while True:
        config = new_topic_config(kind, kafka.settings.history, replicas, kafka.max_message_bytes)
        wanted = [NewTopic(name, partitions, replicas, config=config) for name in names]
        with kafka.admin() as admin:
            answers = admin.create_topics(wanted, validate_only=validate_only, request_timeout=3 * REQUEST_SECONDS)
            try:
                for answer in answers.values():
                    result_unless(answer, KafkaError.TOPIC_ALREADY_EXISTS)
                return
            except KafkaException as exception:
                if exception.args[0].code() != KafkaError.INVALID_REPLICATION_FACTOR:
                    raise
            known = known_brokers(admin.list_topics(timeout=REQUEST_SECONDS))
        if kafka.settings.replication or replicas <= max(known, 1):
            raise TooFewBrokers(
                f"Kafka has too few brokers up for {replicas} replicas of the new topic {min(names)}.",
                "It is created when they are back. If they were removed, lower kafka.replication.",
            )
        replicas -= 1


def _await_leaders(kafka: Kafka, names: Collection[str]) -> dict[str, Topic]:
    """A new topic is first not listed, and then for a moment has no leader."""
    served: dict[str, Topic] = {}
    waiting = list(names)
    for _ in attempts(REQUEST_SECONDS, _POLL_SECONDS):
        with suppress(TransientError):
            for name, topic in describe(kafka, waiting).items():
                end_offsets(kafka, topic)
                served[name] = topic
        if not (waiting := [name for name in names if name not in served]):
            return served
    raise TransientError(f"Kafka does not serve the new topic {waiting[0]} yet.")


def delete(kafka: Kafka, names: Collection[str]) -> list[str]:
    """Returns those of the topics that existed."""
    if existing := sorted(describe(kafka, names)):
        with kafka.admin() as admin:
            for answer in admin.delete_topics(existing, request_timeout=REQUEST_SECONDS).values():
                answer.result()
    return existing


def delete_and_wait(kafka: Kafka, name: str) -> None:
    """A deleted topic is still listed for a moment."""
    delete(kafka, [name])
    if all(find(kafka, name) for _ in attempts(REQUEST_SECONDS, _POLL_SECONDS)):
        raise TransientError(f"Kafka has yet to delete the topic {name}.")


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
    """Leaves the topic's other settings as they are."""
    entries = [ConfigEntry(*each, incremental_operation=AlterConfigOpType.SET) for each in settings.items()]
    resource = ConfigResource("topic", name, incremental_configs=entries)
    with kafka.admin() as admin:
        admin.incremental_alter_configs([resource], request_timeout=REQUEST_SECONDS)[resource].result()


def end_offsets(kafka: Kafka, topic: Topic, stable: bool = False) -> dict[int, int]:
    """Each partition's high watermark, or with `stable` its last stable offset.

    The last stable offset stops before open transactions, and can lag one whose commit has already returned. So only
    the high watermark is sure to lie past all that was committed.
    """
    deadline = time.monotonic() + _NEW_LEADER_SECONDS
    while True:
        with _list_offsets(kafka, {topic: _LATEST}, stable) as answers:
            try:
                return _offsets(topic, answers[topic])
            except KafkaException as exception:
                if exception.args[0].code() != KafkaError.NOT_LEADER_FOR_PARTITION or time.monotonic() >= deadline:
                    raise
        time.sleep(_POLL_SECONDS)


def offsets_since(kafka: Kafka, topic: Topic, since_ms: int) -> dict[int, int]:
    """Each partition's first offset from that time on, or else its last stable offset."""
    ends = end_offsets(kafka, topic, stable=True)
    with _list_offsets(kafka, {topic: OffsetSpec.for_timestamp(since_ms)}) as answers:
        found = {partition: int(answer.result().offset) for partition, answer in answers[topic].items()}
    return {partition: found[partition] if 0 <= found[partition] < end else end for partition, end in ends.items()}


def ends_by_topic(kafka: Kafka, wanted: Collection[Topic]) -> dict[str, dict[int, int]]:
    """Each topic's end offsets, in one request. Leaves out a topic with a partition that does not answer."""
    ends: dict[str, dict[int, int]] = {}
    with _list_offsets(kafka, dict.fromkeys(wanted, _LATEST)) as answers:
        for topic in wanted:
            with suppress(KafkaException):
                ends[topic.name] = _offsets(topic, answers[topic])
    return ends


def idle_ends(kafka: Kafka, since_ms: Mapping[Topic, int]) -> dict[Topic, dict[int, int]]:
    """The end offsets of the partitions that have had nothing appended since their topic's time, not even a marker."""
    after = {topic: OffsetSpec.for_timestamp(ms) for topic, ms in since_ms.items()}
    with _list_offsets(kafka, dict.fromkeys(after, _LATEST)) as ends, _list_offsets(kafka, after) as later:
        return {
            topic: _offsets(topic, {n: end for n, end in ends[topic].items() if later[topic][n].result().offset < 0})
            for topic in since_ms
        }


def has_expired_records(kafka: Kafka, topic: Topic) -> bool:
    """Whether retention has deleted records by their age or size, and so whether or not later ones replaced them."""
    if "delete" not in configs(kafka, [topic.name])[topic.name]["cleanup.policy"]:
        return False
    with _list_offsets(kafka, {topic: _EARLIEST}) as answers:
        return any(_offsets(topic, answers[topic]).values())


@contextmanager
def _list_offsets(
    kafka: Kafka, wanted: Mapping[Topic, OffsetSpec], stable: bool = False
) -> Iterator[dict[Topic, dict[int, Future[Any]]]]:
    """Asks for all partitions in one request."""
    level = IsolationLevel.READ_COMMITTED if stable else IsolationLevel.READ_UNCOMMITTED
    request = {TopicPartition(topic.name, n): spec for topic, spec in wanted.items() for n in range(topic.partitions)}
    with kafka.admin() as admin:
        answers = admin.list_offsets(request, isolation_level=level, request_timeout=REQUEST_SECONDS) if request else {}
        yield {topic: {n: answers[TopicPartition(topic.name, n)] for n in range(topic.partitions)} for topic in wanted}


def _offsets(topic: Topic, answers: Mapping[int, Future[Any]]) -> dict[int, int]:
    offsets = {partition: int(answer.result().offset) for partition, answer in answers.items()}
    # librdkafka gives a negative offset, and no error, when a leader does not reply. That looks like an empty topic.
    if any(offset < 0 for offset in offsets.values()):
        raise KafkaException(KafkaError(KafkaError._TRANSPORT, f"no end of {topic.name} was given"))
    return offsets
