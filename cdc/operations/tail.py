"""Follows a topic's events, with no group and no effect on any view."""

from collections.abc import Collection, Iterator
from contextlib import closing
from datetime import UTC, datetime

import msgspec
import structlog
from confluent_kafka import TopicPartition
from msgspec import Raw

from cdc.errors import FatalError
from cdc.kafka import topics
from cdc.kafka.clients import Kafka
from cdc.kafka.records import Record, poll_records
from cdc.kafka.search import partition_of
from cdc.rows import decode_event, decode_row

log = structlog.get_logger()

OP_NAMES = {"c": "insert", "u": "update", "d": "delete", "r": "read"}
_NO_EVENT = (ValueError, msgspec.DecodeError, OverflowError, OSError, RecursionError)  # a version may not be a time


def tail(kafka: Kafka, name: str, from_beginning: bool, keys: Collection[bytes] = ()) -> Iterator[Record]:
    """With `keys`, it reads only their partitions. Tombstones are left out: each follows a delete that says more."""
    if not (topic := topics.find(kafka, name)):
        raise FatalError(f"There is no topic {name} yet.", "`cdc run` makes it.")
    starts = {p: 0 if from_beginning else end for p, end in topics.end_offsets(kafka, topic, stable=True).items()}
    if keys:
        starts = {partition: starts[partition] for partition in (partition_of(key, topic) for key in keys)}
    with closing(kafka.consumer()) as consumer, kafka.errors():
        consumer.assign([TopicPartition(name, partition, offset) for partition, offset in starts.items()])
        log.info("Following", topic=name, partitions=sorted(starts))
        while True:
            events = (record for record in poll_records(consumer, 0.2)[0] if record.value is not None)
            yield from (record for record in events if not keys or record.key in keys)


def as_json(record: Record) -> str:
    """Puts the key, partition and offset in front of the event's own fields."""
    place = {"partition": record.partition, "offset": record.offset}
    try:
        fields = {"key": msgspec.json.decode(record.key, type=Raw), **place, **decode_row(record.value or b"")}
        return msgspec.json.encode(fields).decode(errors="replace")
    except _NO_EVENT:
        return msgspec.json.encode({**place, "problem": "not an event"}).decode()


def as_text(record: Record) -> str:
    try:
        event = decode_event(record.value or b"")
        committed = datetime.fromtimestamp(event.version / 1e6, UTC).isoformat(timespec="milliseconds")
    except _NO_EVENT:
        return f"not an event, at partition {record.partition}, offset {record.offset}"
    row = "" if event.op == "d" else bytes(event.after).decode(errors="replace")
    return f"{committed} {OP_NAMES.get(event.op, event.op):6} {record.key.decode(errors='replace')} {row}".rstrip()
