"""How commands reach the instance that runs a stream, and the lock that makes it the only one."""

import hashlib
import secrets
import time
from collections.abc import Iterator, Sequence

import msgspec
from confluent_kafka import Consumer, TopicPartition
from msgspec import Struct

from cdc.connector import Log, Message
from cdc.errors import TransientError
from cdc.kafka import topics
from cdc.kafka.clients import REQUEST_SECONDS, Kafka
from cdc.kafka.groups import groups_with_members
from cdc.kafka.records import CompactedTopic, poll_records
from cdc.kafka.topic_config import TopicKind
from cdc_flink.build import CompiledStream, StreamNames

# JOINED: How commands reach whichever copy runs a stream: through a compacted topic, where each stands until it is ser


class StreamRequest(Struct, frozen=True):
    """A barrier, unless it asks for more."""

    token: str
    resend: bool = False
    keys: list[bytes] | None = None  # of the results to resend, if not all
    rebuild: CompiledStream | None = None
    format: int = 1

    @property
    def record_key(self) -> bytes:
        return hashlib.sha256(self.token.encode()).hexdigest().encode()


class RequestWriter:
    def __init__(self, kafka: Kafka, names: StreamNames) -> None:
        self._kafka = kafka
        self._topic = names.requests
        self._writer = CompactedTopic(kafka, names.requests)

    def barrier(self, token: str) -> None:
        self._post(StreamRequest(token))

    def resend(self, keys: Sequence[bytes] | None) -> None:
        self._post(StreamRequest(secrets.token_hex(12), resend=True, keys=None if keys is None else list(keys)))

    def rebuild(self, blueprint: CompiledStream) -> str:
        self._post(request := StreamRequest(secrets.token_hex(12), rebuild=blueprint))
        return request.token

    def is_standing(self, token: str) -> bool:
        with CompactedTopic(self._kafka, self._topic) as requests:
            return StreamRequest(token).record_key in requests.catch_up().latest

    def _post(self, request: StreamRequest) -> None:
        self._writer.send({request.record_key: msgspec.json.encode(request)})


class RequestReader(CompactedTopic):
    def __init__(self, kafka: Kafka, names: StreamNames, log: Log) -> None:
        super().__init__(kafka, names.requests)
        self._log = log

    def standing(self) -> Iterator[StreamRequest]:
        """Oldest first."""
        return (self.decode(data, StreamRequest) for data in list(self.latest.values()))

    def served(self, request: StreamRequest) -> None:
        """Takes effect with the batch."""
        self.latest.pop(request.record_key, None)
        self._log.send(Message(self.name, request.record_key, None, {}))


# JOINED: Lets one copy run a stream: the only member of a consumer group. Kafka's fencing makes a mistake here harmles


def is_locked(kafka: Kafka, names: StreamNames) -> bool:
    return names.lock in groups_with_members(kafka)


class StreamLock:
    """The group's one partition is that of the requests, so its holder also hears at once of each new one."""

    def __init__(self, kafka: Kafka, names: StreamNames) -> None:
        topics.ensure(kafka, [names.requests], TopicKind.INTERNAL)
        self._kafka = kafka
        self._held: bool | None = None
        self._consumer = kafka.consumer(names.lock)
        self._consumer.subscribe([names.requests], on_assign=self._on_assign, on_revoke=self._on_revoke)

    def acquire(self) -> bool:
        deadline = time.monotonic() + REQUEST_SECONDS
        while self._held is None and time.monotonic() < deadline:
            with self._kafka.errors():
                poll_records(self._consumer, 0.05)
        return bool(self._held)

    def poll(self, wait_seconds: float) -> bool:
        """Whether there may be a new request."""
        records, _ = poll_records(self._consumer, wait_seconds)
        if not self._held:
            raise TransientError("Another copy may have taken the stream over.")
        return bool(records)

    def close(self) -> None:
        self._consumer.close()

    def _on_assign(self, _: Consumer, partitions: list[TopicPartition]) -> None:
        self._held = self._held is not False and bool(partitions)

    def _on_revoke(self, _: Consumer, _partitions: list[TopicPartition]) -> None:
        self._held = False
