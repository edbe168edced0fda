"""How commands reach the instance that runs a stream, and the lock that makes it the only one."""

import hashlib
import time

import msgspec
from confluent_kafka import Consumer, TopicPartition
from msgspec import Struct

from cdc import Log, Message, TransientError
from cdc.kafka import topics
from cdc.kafka.clients import REQUEST_SECONDS, Kafka
from cdc.kafka.records import CompactedTopic, poll_records
from cdc.kafka.topic_config import TopicKind
from cdc_flink.build import CompiledStream, StreamNames


class StreamRequest(Struct, frozen=True):
    """Asks a stream to report its token once it has caught up, and perhaps to resend results or to rebuild."""

    token: str
    resend: bool = False
    keys: list[bytes] | None = None  # the keys of the results to resend, or None for all
    rebuild: CompiledStream | None = None
    format: int = 1

    @property
    def record_key(self) -> bytes:
        return hashlib.sha256(self.token.encode()).hexdigest().encode()


class RequestTopic(CompactedTopic):
    """A stream's requests, each of which stays in this topic until it is served."""

    def __init__(self, kafka: Kafka, names: StreamNames) -> None:
        super().__init__(kafka, names.requests)

    def post(self, request: StreamRequest) -> None:
        self.send({request.record_key: msgspec.json.encode(request)})

    def pending(self) -> list[StreamRequest]:
        """Lists the requests, oldest first."""
        return [self.decode(data, StreamRequest) for data in self.latest.values()]

    def remove(self, request: StreamRequest, writer: Log) -> None:
        """Writes the request's tombstone in the batch's transaction."""
        self.latest.pop(request.record_key, None)
        writer.send(Message(self.name, request.record_key, None, {}))


class StreamLock:
    """Lets one instance run a stream, as the only member of a consumer group.

    Kafka's fencing makes a mistake here harmless. The group reads the requests, so its member hears of each at once.
    """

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
            raise TransientError("Another instance may have taken the stream over.")
        return bool(records)

    def close(self) -> None:
        self._consumer.close()

    def _on_assign(self, _: Consumer, partitions: list[TopicPartition]) -> None:
        self._held = self._held is not False and bool(partitions)

    def _on_revoke(self, _: Consumer, _partitions: list[TopicPartition]) -> None:
        self._held = False
