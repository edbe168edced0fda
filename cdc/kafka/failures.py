"""The present failures of each instance's loops, which only that instance would otherwise know of.

An instance writes nothing while all is well. While a loop fails, it repeats its record, and ends with a tombstone. So
only the last seconds of the topic count, and the record of an instance that was killed stops counting by itself.
Another instance removes it later, since an error of a transform or a plugin may quote a row.
"""

from typing import Literal

from msgspec import Struct

from cdc.kafka import topics
from cdc.kafka.checkpoint import now_ms
from cdc.kafka.clients import Kafka
from cdc.kafka.records import read_spans, read_topic
from cdc.stored import open_stored
from cdc.topic_names import failures_topic

REPEAT_SECONDS = 5
EXPIRY_SECONDS = 20

FailureKind = Literal["stopped", "retrying", "unanswered", "hung", "crashed"]


class LoopFailure(Struct, frozen=True):
    """Why one reader's or view's loop makes no progress."""

    loop: str  # a connector's name, or a view's label
    kind: FailureKind
    problem: str
    failed_ms: int  # when it last failed
    active: bool = True  # False for a reader that did not hold its source, and so may be only a standby
    definition: str = ""  # the digest of that part's settings


class InstanceFailures(Struct, frozen=True):
    """The value of a record, whose key is an instance's random id."""

    failures: list[LoopFailure]
    format: int = 1


def recent_failures(kafka: Kafka, pipeline: str) -> list[LoopFailure]:
    """It makes no consumer unless some instance has been failing."""
    if (topic := topics.find(kafka, failures_topic(pipeline))) is None:
        return []
    starts = topics.offsets_since(kafka, topic, now_ms() - EXPIRY_SECONDS * 1000)
    spans = {partition: range(starts[partition], end) for partition, end in topics.end_offsets(kafka, topic).items()}
    latest = {record.key: record.value for records, _ in read_spans(kafka, topic.name, spans) for record in records}
    opened = (open_stored(value, InstanceFailures, f"A record in {topic.name}") for value in latest.values() if value)
    return [failure for each in opened for failure in each.failures]


def abandoned_keys(kafka: Kafka, pipeline: str) -> list[bytes]:
    """Those of the instances that ended without a tombstone."""
    latest = {record.key: record for record in read_topic(kafka, failures_topic(pipeline))}
    return [key for key, each in latest.items() if each.value and now_ms() - each.ts_ms > EXPIRY_SECONDS * 1000]
