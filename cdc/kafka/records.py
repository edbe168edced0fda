"""Reads records from topics: in batches, as a dictionary of each key's latest value, or as the set of live keys."""

import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from functools import partial
from typing import Self

import msgspec
from confluent_kafka import OFFSET_END, Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition
from msgspec import Struct

from cdc.errors import TransientError
from cdc.kafka import topics
from cdc.kafka.clients import REQUEST_SECONDS, Kafka
from cdc.kafka.topic_config import TopicKind
from cdc.rows import VERSION_HEADER, VERSION_LIMIT, decode_event
from cdc.spill import open_spill
from cdc.stored import StoredStruct, open_stored

MAX_RECORDS = 10_000
_SCAN_RECORDS = 2000  # where no request is saved by taking more
_MAX_BYTES = 4 << 20
_WAKE_SECONDS = 0.1
_SHORTEST_STEP, _LONGEST_STEP = 50, 1000  # records taken between two looks at the batch's size
# librdkafka asks for an idempotent producer's id only half a second after it is made.
_NOT_IDEMPOTENT = {
    "enable.idempotence": False,
    "max.in.flight.requests.per.connection": 1,
    "reconnect.backoff.ms": 20,  # a new client waits for half of this before its second connection
}
# By version and not by offset, because a key may be in two partitions if their number was changed.
_KEEP_NEWEST = """
    INSERT INTO keys VALUES (?, ?, ?)
    ON CONFLICT (key) DO UPDATE SET version = excluded.version, live = excluded.live WHERE excluded.version >= version
"""

_KEYS_BETWEEN = "SELECT key FROM keys WHERE key >= ? AND key < ? AND live AND version <= ? ORDER BY key LIMIT ?"


class Record(Struct, frozen=True, gc=False):
    """One record of a topic. A tombstone has no value, and so carries its version in a header."""

    key: bytes
    value: bytes | None
    partition: int
    offset: int
    tombstone_version: int | None
    ts_ms: int = 0


def poll_records(
    consumer: Consumer, wait_seconds: float, most: int = MAX_RECORDS
) -> tuple[list[Record], dict[int, int]]:
    """The records that are ready, and the offset that follows in each partition that moved.

    Transaction markers take up offsets, so a partition can move with no record.
    """
    records: list[Record] = []
    reached: dict[int, int] = {}
    ended: set[int] = set()
    size = 0
    first = consumer.poll(wait_seconds)
    messages = [] if first is None else [first]
    while messages:
        for message in messages:
            partition, offset = message.partition() or 0, message.offset() or 0
            if error := message.error():
                if error.code() != KafkaError._PARTITION_EOF:
                    raise KafkaException(error)
                reached[partition] = offset
                ended.add(partition)
                continue
            value = message.value()
            version = _header_version(message) if value is None else None
            records.append(Record(message.key() or b"", value, partition, offset, version, message.timestamp()[1]))
            reached[partition] = offset + 1
            size += len(message)
        room = min(next_step(len(records), size), most - len(records))
        messages = consumer.consume(room, 0) if room > 0 else []
    # Past the marker that follows the records. The partition's end would say so only after a fetch that waits in vain.
    # Not after an end, which some releases of librdkafka count as a record.
    if first is not None and (moved := reached.keys() - ended):
        for place in consumer.position([TopicPartition(first.topic() or "", partition) for partition in moved]):
            reached[place.partition] = max(reached[place.partition], place.offset)
    return records, reached


def next_step(records: int, size: int) -> int:
    """How many records to add to a batch of `size` bytes, judging by those that it has.

    Steps are long, since after each one another thread may keep the interpreter for milliseconds.
    """
    if size >= _MAX_BYTES:
        return 0
    fitting = records * (_MAX_BYTES - size) // max(size, 1)
    return max(_SHORTEST_STEP, min(fitting, 4 * records, _LONGEST_STEP))


def _header_version(message: Message) -> int | None:
    text = dict(message.headers() or ()).get(VERSION_HEADER)
    return int(text) if text and text.isdigit() and len(text) < 20 else None


def wake_fetchers(consumer: Consumer, topic: str, partitions: Iterable[int]) -> None:
    """librdkafka notices a resumed partition only within a second, unless some request goes to its leader."""
    with suppress(KafkaException):  # the answer does not matter
        consumer.offsets_for_times([TopicPartition(topic, number, OFFSET_END) for number in partitions], _WAKE_SECONDS)


def read_until(
    kafka: Kafka, consumer: Consumer, at: dict[int, int], ends: Mapping[int, int], most: int = _SCAN_RECORDS
) -> Iterator[list[Record]]:
    """Reads until each partition has reached its end, moving `at` along."""
    moved = time.monotonic()
    while any(at[partition] < end for partition, end in ends.items()):
        with kafka.errors():
            records, reached = poll_records(consumer, 0.2, most)
        if reached:
            moved = time.monotonic()
            at |= reached
            yield records
        elif time.monotonic() - moved > REQUEST_SECONDS:
            raise TransientError("Kafka does not deliver the end of a topic: it is down, or a transaction is open.")


def read_spans(
    kafka: Kafka, topic: str, spans: Mapping[int, range], most: int = _SCAN_RECORDS
) -> Generator[tuple[list[Record], dict[int, range]], None, None]:
    """The records within these offsets, in batches, each with the offsets that it covers. Joins no group."""
    at = {partition: span.start for partition, span in spans.items() if span}
    if not at:
        return
    ends, done = {partition: spans[partition].stop for partition in at}, dict(at)
    with closing(kafka.consumer()) as consumer:
        consumer.assign([TopicPartition(topic, partition, offset) for partition, offset in at.items()])
        for records in read_until(kafka, consumer, at, ends, most):
            covered = {p: span for p, end in ends.items() if (span := range(done[p], min(at[p], end)))}
            done |= {partition: span.stop for partition, span in covered.items()}
            yield [record for record in records if record.offset < ends[record.partition]], covered


def whole_topic(kafka: Kafka, topic: topics.Topic, stable: bool = False) -> dict[int, range]:
    """The spans of all that it holds now."""
    return {partition: range(end) for partition, end in topics.end_offsets(kafka, topic, stable).items()}


def read_topic(kafka: Kafka, name: str, stable: bool = False) -> Iterator[Record]:
    """Yields all of a topic's records, or none if it does not exist."""
    if topic := topics.find(kafka, name):
        for records, _ in read_spans(kafka, name, whole_topic(kafka, topic, stable)):
            yield from records


class CompactedTopic:
    """One of our small compacted topics as a dictionary. A topic that does not exist is empty."""

    def __init__(self, kafka: Kafka, name: str) -> None:
        self.name = name
        self.latest: dict[bytes, bytes] = {}  # each key's newest value, oldest first
        self._kafka = kafka
        self._topic: topics.Topic | None = None
        self._consumer: Consumer | None = None
        self._producer: Producer | None = None
        self._at: dict[int, int] = {}
        self._outages = kafka.outages

    @property
    def exists(self) -> bool:
        return self._topic is not None

    def catch_up(self, stable: bool = False) -> Self:
        """Reads all that is committed. With `stable` it never waits for an open transaction, and may miss the last."""
        topic = topics.find(self._kafka, self.name)
        ends = topics.end_offsets(self._kafka, topic, stable) if topic else {}
        if topic != self._topic or any(end < self._at[partition] for partition, end in ends.items()):
            self.close()
            self.clear()
        if topic is None:
            return self
        if self._topic is None:
            self._topic, self._at = topic, dict.fromkeys(range(topic.partitions), 0)
        if self._outages != self._kafka.outages:
            self.disconnect()
        if all(self._at[partition] >= end for partition, end in ends.items()):
            return self
        consumer = self._connected()
        try:
            for records in read_until(self._kafka, consumer, self._at, ends):
                for record in records:
                    self.apply(record)
        except BaseException:
            self.close()  # records may have been polled and not applied
            raise
        return self

    def start_from(self, other: "CompactedTopic") -> None:
        """Before the first read: takes the other's latest values, and leaves only what follows them to be read."""
        for key, value in other.latest.items():
            self.apply(Record(key, value, 0, 0, None))
        self._topic, self._at = other._topic, dict(other._at)

    def follow(self, wait_seconds: float) -> None:
        """Returns as soon as more is committed. Only `catch_up` finds the topic, or that it was replaced."""
        try:
            with self._kafka.errors():
                records, reached = poll_records(self._connected(), wait_seconds)
            self._at |= reached
            for record in records:
                self.apply(record)
        except BaseException:
            self.close()
            raise

    def _connected(self) -> Consumer:
        if self._consumer is None:
            self._consumer, self._outages = self._kafka.consumer(), self._kafka.outages
            self._consumer.assign([TopicPartition(self.name, *place) for place in self._at.items()])
        return self._consumer

    def apply(self, record: Record) -> None:
        self.latest.pop(record.key, None)
        if record.value is not None:
            self.latest[record.key] = record.value

    def clear(self) -> None:
        self.latest.clear()

    def decode(self, value: bytes, shape: type[StoredStruct]) -> StoredStruct:
        return open_stored(value, shape, f"A record in {self.name}")

    def value_of(self, key: bytes, shape: type[StoredStruct]) -> StoredStruct | None:
        return self.decode(value, shape) if (value := self.latest.get(key)) else None

    def send(self, records: Mapping[bytes, bytes | None], once: bool = False) -> None:
        """Writes outside any transaction, creating the topic if need be, and returns when Kafka has all the records.

        A caller that sends only `once` needs no idempotence, since it has no later record that a retry could overtake.
        """
        if not records:
            return
        topics.ensure(self._kafka, [self.name], TopicKind.INTERNAL)
        producer, self._producer = self._producer, None  # kept only after a success, since it may have failed fatally
        if producer is None:
            producer = self._kafka.producer(overrides=_NOT_IDEMPOTENT if once else None)
        with self._kafka.errors():
            _deliver(producer, self.name, records)
        self._producer = None if once else producer

    def disconnect(self) -> None:
        """Keeps what it has read. A consumer that nobody polls keeps fetching, and queues records and errors."""
        if self._consumer is not None:
            self._consumer.close()
        self._consumer = None

    def close(self) -> None:
        self.disconnect()
        self._topic = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _deliver(producer: Producer, topic: str, records: Mapping[bytes, bytes | None]) -> None:
    reports: list[KafkaError | None] = []

    def flush() -> None:
        if producer.flush(REQUEST_SECONDS):
            producer.purge()
            raise TransientError(f"Kafka takes no records for {topic}.")
        if failure := next(filter(None, reports), None):
            raise KafkaException(failure)

    produce = partial(producer.produce, topic, on_delivery=lambda error, _: reports.append(error))
    for key, value in records.items():
        try:
            produce(value, key)
        except BufferError:
            flush()
            produce(value, key)
    flush()


class LiveKeys:
    """Finds the keys that a topic holds a row for, in bounded memory. It implements `cdc.KeyScan`."""

    def __init__(self, kafka: Kafka, topic: topics.Topic, up_to_version: int, also: Iterable[bytes]) -> None:
        self._up_to_version = up_to_version
        self._also = [(key, 0, True) for key in also]
        self._kafka, self._topic = kafka, topic
        self._read_to: dict[int, int] = {}
        self._batches = self._unread()
        self._spill = open_spill()
        self._spill.execute("CREATE TABLE keys (key BLOB PRIMARY KEY, version INTEGER, live INTEGER) WITHOUT ROWID")

    def advance(self) -> bool:
        for records, spans in self._batches:
            self._spill.executemany(_KEEP_NEWEST, _key_states(records))
            self._read_to |= {partition: span.stop for partition, span in spans.items()}
            return False
        self._spill.executemany("REPLACE INTO keys VALUES (?, ?, ?)", self._also)
        return True

    def keys(self) -> Iterator[bytes]:
        rows = self._spill.execute("SELECT key FROM keys WHERE live AND version <= ?", (self._up_to_version,))
        return (key for (key,) in rows)

    def keys_between(self, start: bytes, end: bytes, up_to_version: int) -> Iterator[bytes]:
        """Reads a page at a time, so that `advance` may be called meanwhile."""
        while page := self._spill.execute(_KEYS_BETWEEN, (start, end, up_to_version, _SCAN_RECORDS)).fetchall():
            yield from (key for (key,) in page)
            start = page[-1][0] + b"\0"

    def extend(self) -> None:
        """Has `advance` read on to where the topic ends now."""
        self._batches.close()
        self._batches = self._unread()

    def close(self) -> None:
        self._batches.close()
        self._spill.close()

    def _unread(self) -> Generator[tuple[list[Record], dict[int, range]], None, None]:
        ends = topics.end_offsets(self._kafka, self._topic)
        spans = {partition: range(self._read_to.get(partition, 0), end) for partition, end in ends.items()}
        return read_spans(self._kafka, self._topic.name, spans)


def newest_version(kafka: Kafka, topic: topics.Topic) -> int:
    """Reads only the tail of each partition. It is 0 if the topic has no event."""
    newest = 0
    for partition, end in topics.end_offsets(kafka, topic).items():
        found, reach = 0, 16
        while end and not found:  # it may end in any number of markers and aborted records
            span = range(max(0, end - reach), end)
            for records, _ in read_spans(kafka, topic.name, {partition: span}):
                found = max([found, *(version for _, version, _ in _key_states(records))])
            end, reach = span.start, reach * 16
        newest = max(newest, found)
    return newest


def _key_states(records: Iterable[Record]) -> Iterator[tuple[bytes, int, bool]]:
    """Each record's key and version, and whether it leaves a row."""
    for record in records:
        try:
            event = None if record.value is None else decode_event(record.value)
        except (ValueError, msgspec.DecodeError, RecursionError):
            continue  # not ours, and so not a row; workers dead-letter it
        version = event.version if event else record.tombstone_version or 0
        if 0 <= version < VERSION_LIMIT:
            yield record.key, version, event is not None and event.op != "d"
