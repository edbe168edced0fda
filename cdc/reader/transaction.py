"""The open batch: one Kafka transaction, of events or an outbox's messages. Its transactional id does the fencing."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from confluent_kafka import KafkaError, KafkaException

from cdc.connector import Message
from cdc.errors import FatalError, TransientError
from cdc.kafka import topics
from cdc.kafka.clients import REQUEST_SECONDS, Kafka
from cdc.kafka.dead_letters import outbox_topic
from cdc.kafka.topic_config import TopicKind
from cdc.retry import Interval
from cdc.topic_names import InternalTopics, is_topic_name

Headers = Sequence[tuple[str, bytes | None]]

MAX_RECORDS = 50_000
MAX_BYTES = 32 << 20
MAX_SECONDS = 0.25
# The broker opens and closes a transaction in each partition. So those limits grow for a batch with more topics.
USUAL_TOPICS = 25
MAX_GROWTH = 16
BUFFER_BYTES = 128 << 10
MAX_QUEUED = 20_000  # records in the producer, whose queue takes 32 MB at most. So a larger batch takes no more memory.
RECORD_OVERHEAD_BYTES = 1024  # of a batch that holds one record, with room to spare
_FRAMING_BYTES = 40  # of one more record in a batch, or of one header
_PROGRESS_SECONDS = 0.5  # between two looks at whether Kafka still takes events
REFUSAL_SECONDS = 1  # how long Kafka's refusal of a topic is cached, however many messages name that topic

_UNNAMED = InternalTopics("", "")
_INTERNAL_ENDINGS = tuple(name.removeprefix(".") for name in (*_UNNAMED.all, outbox_topic(_UNNAMED)))


class KafkaTransaction:
    """A transactional producer. Making one fences every earlier one with its id, and aborts what they left open."""

    def __init__(self, kafka: Kafka, transactional_id: str, any_topic: str) -> None:
        self._kafka = kafka
        self._producer = kafka.producer(transactional_id)
        self.records = 0
        self._bytes = 0
        self._began = 0.0
        # By topic. For each call, the producer goes through all its topics to find the one that is named.
        self._buffered: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self._produce_at = BUFFER_BYTES
        self._topics: set[str] = set()
        self._batch_limits: dict[str, int] = {}  # of the topics that take less than one of the producer's batches
        self._queued: Counter[str] = Counter()  # bytes for those, at most
        self.limits: dict[str, int] = {}  # for each open topic, the most that one record may be with its overhead
        self._compacted: set[str] = set()
        self._refusals: dict[str, str] = {}  # by topic
        self._refusals_expiry = Interval(REFUSAL_SECONDS)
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

    def open(self, topic: str, config: Mapping[str, str]) -> None:
        limit = int(config["max.message.bytes"])
        if limit < self._kafka.max_batch_bytes:
            self._batch_limits[topic] = limit - RECORD_OVERHEAD_BYTES
        self.limits[topic] = min(limit, self._kafka.max_message_bytes)
        if "compact" in config["cleanup.policy"]:
            self._compacted.add(topic)

    def write(self, topic: str, key: bytes | None, value: bytes | None, headers: Headers | None = None) -> None:
        self._count(1, len(value or key or b""))
        if topic in self._batch_limits:
            self._make_room(topic, _record_size(key, value, headers) + _FRAMING_BYTES)
        if headers is None:
            self._buffered[topic].append({"key": key, "value": value})
        else:
            self._produce_with_headers(topic, key, value, headers)
        if self._bytes >= self._produce_at:
            self._produce_buffered()

    def write_many(self, topic: str, records: list[dict[str, Any]], size: int) -> None:
        """Each record has a `key` and a `value`. `size` is that of all the values."""
        if topic in self._batch_limits:
            for record in records:
                self.write(topic, record["key"], record["value"])
            return
        self._count(len(records), size)
        self._buffered[topic] += records
        if self._bytes >= self._produce_at:
            self._produce_buffered()

    def commit(self) -> None:
        self._flush()
        self._producer.commit_transaction(REQUEST_SECONDS)
        self.records, self._bytes, self._produce_at = 0, 0, BUFFER_BYTES
        self._topics.clear()

    def close(self) -> None:
        """Aborts if it can. Otherwise the next writer does, or the broker when the transaction times out."""
        # On a thread that is handling no error. If the library fails while one is handled, it keeps that one for
        # ever, and through its traceback this producer, with its threads and sockets.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self._abort).result()

    def send(self, message: Message) -> str | None:
        """Writes a message, or says why not. What a broker would refuse must be found here, or every batch fails."""
        topic = message.topic
        if not is_topic_name(topic) or topic.endswith(_INTERNAL_ENDINGS):
            return f"{topic[:300]!r} cannot be its topic. Use up to 249 letters, digits, '.', '_' or '-'."
        if topic not in self.limits and (refusal := self._open_for_messages(topic)):
            return refusal
        headers = list(message.headers.items())
        size = _record_size(message.key, message.value, headers) + RECORD_OVERHEAD_BYTES
        if size > self.limits[topic]:
            return (
                f"It is about {size} bytes, and the topic {topic} takes {self.limits[topic]}. "
                "Raise message.max.bytes under kafka.properties, and max.message.bytes on the topic."
            )
        if topic in self._compacted and message.key is None:
            return f"It has no key, and the topic {topic} is compacted."
        self.write(topic, message.key, message.value, headers)
        return None

    def _open_for_messages(self, topic: str) -> str | None:
        """Creates the topic if need be. Returns Kafka's refusal, if there is one."""
        if self._refusals_expiry.due():
            self._refusals.clear()
        if topic not in self._refusals:
            try:
                topics.ensure(self._kafka, [topic], TopicKind.MESSAGES)
                self.open(topic, topics.configs(self._kafka, [topic])[topic])
            except FatalError as error:
                self._refusals[topic] = error.problem
        return self._refusals.get(topic)

    def _abort(self) -> None:
        with suppress(KafkaException):
            self._producer.purge(blocking=False)
            if self.records:
                self._producer.abort_transaction(2)

    def _count(self, records: int, size: int) -> None:
        if not self.records:
            self._producer.begin_transaction()
            self._began = time.monotonic()
        self.records += records
        self._bytes += size

    def _make_room(self, topic: str, size: int) -> None:
        """A broker holds each of the producer's batches to the topic's limit, which the producer does not know."""
        if self._queued[topic] + size > self._batch_limits[topic]:
            self._flush()
        self._queued[topic] += size

    def _produce_with_headers(self, topic: str, key: bytes | None, value: bytes | None, headers: Headers) -> None:
        """`produce_batch` takes no headers."""
        self._produce_all(topic, self._buffered.pop(topic, []))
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

    def _produce_buffered(self) -> None:
        self._producer.poll(0)  # frees what has been delivered
        if len(self._producer) > MAX_QUEUED:
            self._await_delivery()
        self._topics.update(self._buffered)
        while self._buffered:
            self._produce_all(*self._buffered.popitem())
        self._produce_at = self._bytes + BUFFER_BYTES

    def _flush(self) -> None:
        self._produce_buffered()
        self._await_delivery()
        self._queued.clear()

    def _await_delivery(self) -> None:
        """Waits while Kafka takes events, however slowly: another try would send the same batch no faster.

        The transaction's time-out ends that. Meanwhile we hold the source, which cannot shut down.
        """
        fewest, moved_at = len(self._producer), time.monotonic()
        while left := self._producer.flush(_PROGRESS_SECONDS):
            if left < fewest:
                fewest, moved_at = left, time.monotonic()
            elif time.monotonic() - moved_at >= REQUEST_SECONDS:
                raise TransientError(
                    f"Kafka at {self._kafka.settings.brokers} has taken no events for {REQUEST_SECONDS} s.",
                    "The reader resumes from its checkpoint when Kafka is back.",
                )


def _record_size(key: bytes | None, value: bytes | None, headers: Headers | None) -> int:
    framed = (len(name.encode()) + len(text or b"") + _FRAMING_BYTES for name, text in headers or ())
    return len(key or b"") + len(value or b"") + sum(framed)
