"""The open batch: one Kafka transaction, of events or of an outbox's messages."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from confluent_kafka import KafkaError, KafkaException

from cdc.connector import Message
from cdc.errors import FatalError, TransientError
from cdc.kafka import topics
from cdc.kafka.clients import REQUEST_SECONDS, Kafka
from cdc.kafka.dead_letters import outbox_topic
from cdc.retry import Interval
from cdc.topic_names import InternalTopics, is_topic_name

# JOINED: The open batch: one Kafka transaction.

Headers = Sequence[tuple[str, bytes | None]]

MAX_RECORDS = 10_000
MAX_BYTES = 8 << 20
MAX_SECONDS = 0.25
# The broker opens and closes a transaction in each partition. So those limits grow for a batch with more topics.
USUAL_TOPICS = 25
MAX_GROWTH = 16
GATHERED_BYTES = 256 << 10
MAX_QUEUED = 5000  # records in the producer, so that a larger batch takes no more memory
RECORD_OVERHEAD_BYTES = 1024  # of a batch that holds one record, with room to spare
_FRAMING_BYTES = 40  # of one more record in a batch, or of one header


def record_size(key: bytes | None, value: bytes | None, headers: Headers | None) -> int:
    framed = (len(name.encode()) + len(text or b"") + _FRAMING_BYTES for name, text in headers or ())
    return len(key or b"") + len(value or b"") + sum(framed)


class KafkaTransaction:
    """Making one fences every earlier writer with the same id, and aborts what they left open."""

    def __init__(self, kafka: Kafka, transactional_id: str, any_topic: str) -> None:
        self._kafka = kafka
        self._producer = kafka.producer(transactional_id)
        self.records = 0
        self._bytes = 0
        self._began = 0.0
        # By topic. For each call, the producer goes through all its topics to find the one that is named.
        self._gathered: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self._hand_over_at = GATHERED_BYTES
        self._topics: set[str] = set()
        self._narrow: dict[str, int] = {}  # the topics that take less than a batch of the producer's, and how much
        self._queued: Counter[str] = Counter()  # bytes for those, at most
        # Connect first. With no broker up, librdkafka looks for the coordinator only half a second later.
        for _ in range(2):  # the first may go over the bootstrap connection, which is then closed
            self._producer.list_topics(any_topic, REQUEST_SECONDS)
        self._producer.init_transactions(REQUEST_SECONDS)

    @property
    def room(self) -> int:
        growth = min(MAX_GROWTH, 1 + len(self._topics) // USUAL_TOPICS)
        seconds = time.monotonic() - self._began
        if self.records and (self._bytes >= MAX_BYTES * growth or seconds >= MAX_SECONDS * growth):
            return 0
        return max(0, MAX_RECORDS * growth - self.records)

    def open(self, topic: str, config: Mapping[str, str]) -> int:
        """Returns the most that one record may be, with its overhead."""
        limit = int(config["max.message.bytes"])
        if limit < self._kafka.max_batch_bytes:
            self._narrow[topic] = limit - RECORD_OVERHEAD_BYTES
        return min(limit, self._kafka.max_message_bytes)

    def write(self, topic: str, key: bytes | None, value: bytes | None, headers: Headers | None = None) -> None:
        if not self.records:
            self._producer.begin_transaction()
            self._began = time.monotonic()
        self.records += 1
        self._bytes += len(value or key or b"")
        if topic in self._narrow:
            self._make_room(topic, record_size(key, value, headers) + _FRAMING_BYTES)
        if headers is not None:
            self._produce(topic, key, value, headers)
            return
        self._gathered[topic].append({"key": key, "value": value})
        if self._bytes >= self._hand_over_at:
            self._hand_over()

    def commit(self) -> None:
        self._flush()
        self._producer.commit_transaction(REQUEST_SECONDS)
        self.records, self._bytes, self._hand_over_at = 0, 0, GATHERED_BYTES
        self._topics.clear()

    def close(self) -> None:
        """Abort if we can. Otherwise the next writer does, or the broker when the transaction times out."""
        # On a thread that is handling no error. If the library fails while one is handled, it keeps that one for
        # ever, and through its traceback this producer, with its threads and sockets.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self._abort).result()

    def _abort(self) -> None:
        with suppress(KafkaException):
            self._producer.purge(blocking=False)
            if self.records:
                self._producer.abort_transaction(2)

    def _make_room(self, topic: str, size: int) -> None:
        """A broker holds each of the producer's batches to the topic's limit, which the producer does not know."""
        if self._queued[topic] + size > self._narrow[topic]:
            self._flush()
        self._queued[topic] += size

    def _produce(self, topic: str, key: bytes | None, value: bytes | None, headers: Headers) -> None:
        """Only a lone record can have headers."""
        self._produce_all(topic, self._gathered.pop(topic, []))
        try:
            self._producer.produce(topic, value, key, headers=list(headers))
        except BufferError:
            self._await_delivery()
            self._producer.produce(topic, value, key, headers=list(headers))

    def _produce_all(self, topic: str, records: list[dict[str, Any]]) -> None:
        while records and (taken := self._producer.produce_batch(topic, records)) < len(records):
            errors = [record.pop("_error") for record in records if "_error" in record]
            # A full queue refuses all that follow too, so the order holds.
            if error := next((each for each in errors if each.code() != KafkaError._QUEUE_FULL), None):
                raise KafkaException(error)
            if not (taken or len(self._producer)):
                raise KafkaException(errors[0])  # one record is more than the queue holds
            self._await_delivery()
            del records[:taken]

    def _hand_over(self) -> None:
        self._producer.poll(0)  # frees what has been delivered
        if len(self._producer) > MAX_QUEUED:
            self._await_delivery()
        self._topics.update(self._gathered)
        while self._gathered:
            self._produce_all(*self._gathered.popitem())
        self._hand_over_at = self._bytes + GATHERED_BYTES

    def _flush(self) -> None:
        self._hand_over()
        self._await_delivery()
        self._queued.clear()

    def _await_delivery(self) -> None:
        # Not for ever: while we wait we hold the source, which then cannot shut down.
        if self._producer.flush(REQUEST_SECONDS):
            raise TransientError(
                f"Kafka at {self._kafka.settings.brokers} has taken no events for {REQUEST_SECONDS} s.",
                "The reader goes on from its checkpoint when Kafka is back.",
            )


# JOINED: Writes a connector's messages, which are no events, to the topics that they name.

REFUSAL_SECONDS = 1  # for which Kafka is not asked again about a topic, however many rows name it

_UNNAMED = InternalTopics("", "")
_INTERNAL_ENDINGS = tuple(name.removeprefix(".") for name in (*_UNNAMED.all, outbox_topic(_UNNAMED)))


@dataclass(frozen=True)
class _Destination:
    max_bytes: int
    compacted: bool


class MessageWriter:
    def __init__(self, kafka: Kafka, transaction: KafkaTransaction) -> None:
        self._kafka = kafka
        self._transaction = transaction
        self._destinations: dict[str, _Destination] = {}
        self._refusals: dict[str, str] = {}
        self._refusals_lapse = Interval(REFUSAL_SECONDS)

    def send(self, message: Message) -> str | None:
        """Or say why not. What a broker would refuse must be found here: it would fail every batch for good."""
        topic = message.topic
        if not is_topic_name(topic) or topic.endswith(_INTERNAL_ENDINGS):
            return f"{topic[:300]!r} cannot be its topic. Use up to 249 letters, digits, '.', '_' or '-'."
        destination = self._destinations.get(topic) or self._open(topic)
        if isinstance(destination, str):
            return destination
        headers = list(message.headers.items())
        size = record_size(message.key, message.value, headers) + RECORD_OVERHEAD_BYTES
        if size > destination.max_bytes:
            return (
                f"It is about {size} bytes, and the topic {topic} takes {destination.max_bytes}. "
                "Raise message.max.bytes under kafka.properties, and max.message.bytes on the topic."
            )
        if destination.compacted and message.key is None:
            return f"It has no key, and the topic {topic} is compacted."
        self._transaction.write(topic, message.key, message.value, headers)
        return None

    def _open(self, topic: str) -> _Destination | str:
        """Or Kafka's refusal."""
        if self._refusals_lapse.due():
            self._refusals.clear()
        if topic in self._refusals:
            return self._refusals[topic]
        try:
            topics.ensure_message_topics(self._kafka, [topic])
            config = topics.configs(self._kafka, [topic])[topic]
        except FatalError as error:
            return self._refusals.setdefault(topic, error.problem)
        limit = self._transaction.open(topic, config)
        return self._destinations.setdefault(topic, _Destination(limit, "compact" in config["cleanup.policy"]))
