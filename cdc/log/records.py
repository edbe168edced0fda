"""Takes records from a consumer, and tracks how far they reach."""

import time
from collections.abc import Iterator, Mapping

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition
from msgspec import Struct

from cdc.errors import TransientError
from cdc.event import VERSION_HEADER
from cdc.log.clients import REQUEST_SECONDS, Kafka

MAX_RECORDS = 2000
MAX_BYTES = 8 << 20
_STEP = 50  # records taken between two looks at the batch's size


class Record(Struct, frozen=True, gc=False):
    key: bytes
    value: bytes | None
    partition: int
    offset: int
    tombstone_version: int | None


def take(consumer: Consumer, wait_seconds: float) -> tuple[list[Record], dict[int, int]]:
    """The records that are ready, and the offset that follows in each partition that moved.

    Transaction markers take up offsets, so a partition can move with no record.
    """
    records: list[Record] = []
    reached: dict[int, int] = {}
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
                continue
            value = message.value()
            version = _header_version(message) if value is None else None
            records.append(Record(message.key() or b"", value, partition, offset, version))
            reached[partition] = offset + 1
            size += len(message)
        messages = consumer.consume(_STEP, 0) if len(records) < MAX_RECORDS and size < MAX_BYTES else []
    return records, reached


def read_until(kafka: Kafka, consumer: Consumer, at: dict[int, int], ends: Mapping[int, int]) -> Iterator[list[Record]]:
    """Reads until each partition has reached its end, moving `at` along."""
    moved = time.monotonic()
    while any(at[partition] < end for partition, end in ends.items()):
        with kafka.errors():
            records, reached = take(consumer, 0.2)
        if reached:
            moved = time.monotonic()
            at |= reached
            yield records
        elif time.monotonic() - moved > REQUEST_SECONDS:
            raise TransientError("Kafka does not deliver the end of a topic: it is away, or a transaction is open.")


def assign_from_start(consumer: Consumer, topic: str, partitions: int) -> dict[int, int]:
    consumer.assign([TopicPartition(topic, number, 0) for number in range(partitions)])
    return dict.fromkeys(range(partitions), 0)


def _header_version(message: Message) -> int | None:
    text = dict(message.headers() or ()).get(VERSION_HEADER)
    return int(text) if text and text.isdigit() and len(text) < 20 else None
