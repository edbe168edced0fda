"""Tests that the brokers answer and that their ACLs allow what a pipeline does. It changes nothing.

A broker checks the ACL before it looks at the request. So each request here is one that it would refuse anyway.
"""

import logging
import time
from collections.abc import Collection
from contextlib import closing

from confluent_kafka import ConsumerGroupState, KafkaError, KafkaException, TopicCollection, TopicPartition
from confluent_kafka.admin import AclOperation, ClusterMetadata

from cdc.errors import FatalError, TransientError
from cdc.kafka.clients import ACL_REMEDY, NO_ANSWER_CODES, REQUEST_SECONDS, Kafka, result_unless
from cdc.retry import attempts
from cdc.topic_names import definitions_topic

_FAILOVER_SECONDS = 30  # a broker's session lasts 9 s, or 18 s with ZooKeeper, and it may have been the controller too
_ROUND_SECONDS = REQUEST_SECONDS / 2
_PRODUCERS_TRIED = 3
_NO_PARTITION = 1 << 30
_TOO_LONG_MS = (1 << 31) - 1
_TOPIC_OPERATIONS = {AclOperation.READ: "Read", AclOperation.WRITE: "Write"}


def await_failover(kafka: Kafka) -> ClusterMetadata:
    """Waits until Kafka lists no failed broker, since requests are sent there until then. Raises if none answers."""
    for _ in attempts(_FAILOVER_SECONDS):
        with kafka.admin() as admin:
            cluster = admin.list_topics(timeout=_ROUND_SECONDS)
            # This request goes to every broker, and needs no ACL.
            asked = admin.list_consumer_groups(states={ConsumerGroupState.DEAD}, request_timeout=_ROUND_SECONDS)
            if not (unanswered := [error for error in asked.result().errors if error.code() in NO_ANSWER_CODES]):
                break
            if len(unanswered) >= len(cluster.brokers):
                raise KafkaException(unanswered[0])
    return cluster


def require_groups(kafka: Kafka) -> None:
    answers: list[KafkaError | None] = []
    topic, deadline = definitions_topic(kafka.pipeline), time.monotonic() + REQUEST_SECONDS
    # It joins no group. The session only says how long a commit, and so closing, waits for a coordinator.
    trial = {"on_commit": lambda error, _: answers.append(error), "retry.backoff.ms": 2, "session.timeout.ms": 100}
    codes = {KafkaError._WAIT_COORD}
    with kafka.errors(), closing(kafka.consumer(f"{kafka.pipeline}._check", trial)) as consumer:
        consumer.list_topics(topic, REQUEST_SECONDS)  # or it would look for the coordinator only a second later
        while codes == {KafkaError._WAIT_COORD}:
            answers.clear()
            consumer.commit(offsets=[TopicPartition(topic, _NO_PARTITION, 0)], asynchronous=True)
            while not answers:
                if time.monotonic() > deadline:
                    raise _no_coordinator("consumer groups", "offsets.topic")
                if (message := consumer.poll(0.01)) is not None:
                    answers.append(message.error())
            codes = {error.code() for error in answers if error}
    if KafkaError.GROUP_AUTHORIZATION_FAILED in codes:
        raise _lacking(f"Read on the groups that start with `{kafka.pipeline}.`")
    if KafkaError.TOPIC_AUTHORIZATION_FAILED in codes:
        raise _lacking(f"Read on the topic {topic}")


def require_transactions(kafka: Kafka) -> None:
    """A new producer now and then never hears from a healthy coordinator, so one producer's silence proves nothing."""
    if not any(_coordinator_answers(kafka) for _ in range(_PRODUCERS_TRIED)):
        raise _no_coordinator("transactions", "transaction.state.log")


def _coordinator_answers(kafka: Kafka) -> bool:
    quiet = logging.Logger("librdkafka", logging.CRITICAL + 1)  # it would print the refusal
    trial = {"transaction.timeout.ms": _TOO_LONG_MS, "logger": quiet}
    with kafka.errors():
        producer = kafka.producer(f"{kafka.pipeline}._check", overrides=trial)
        producer.list_topics(definitions_topic(kafka.pipeline), REQUEST_SECONDS)
    try:
        producer.init_transactions(_ROUND_SECONDS)
    except KafkaException as exception:
        if exception.args[0].code() == KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED:
            raise _lacking(f"Write on the transactional ids that start with `{kafka.pipeline}.`") from None
        return bool(exception.args[0].code() != KafkaError._TIMED_OUT)
    return True


def require_topics(kafka: Kafka, names: Collection[str]) -> None:
    """Kafka tells what we may do with each topic that exists."""
    with kafka.admin() as admin:
        answers = admin.describe_topics(
            TopicCollection(sorted(names)), include_authorized_operations=True, request_timeout=REQUEST_SECONDS
        )
        for name, answer in answers.items():
            try:
                topic = result_unless(answer, KafkaError.UNKNOWN_TOPIC_OR_PART)
            except KafkaException as exception:
                if exception.args[0].code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
                    raise _lacking(f"every right on the topic {name}") from None
                raise
            allowed = (topic and topic.authorized_operations) or ()
            lacking = [word for operation, word in _TOPIC_OPERATIONS.items() if operation not in allowed]
            if lacking and AclOperation.DESCRIBE in allowed:  # or this server does not say
                raise _lacking(f"{' and '.join(lacking)} on the topic {name}")


def _lacking(right: str) -> FatalError:
    return FatalError(f"Kafka refused us: the client lacks {right}.", ACL_REMEDY)


def _no_coordinator(what: str, setting: str) -> TransientError:
    return TransientError(
        f"No broker coordinates {what} now.",
        f"If that lasts, check that the brokers' {setting}.replication.factor is no more than their number.",
    )
