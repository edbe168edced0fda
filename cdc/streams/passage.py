"""Follows a barrier through the gate, Flink and the relay."""

import time
from collections.abc import Iterator
from contextlib import closing

from cdc.log import topics
from cdc.log.clients import Kafka
from cdc.log.group_offsets import GroupOffsets
from cdc.log.records import read_spans
from cdc.log.topics import Topic
from cdc.streams.flink.job import Job
from cdc.streams.gate import Gate
from cdc.streams.relay import Relay

PATIENT_SECONDS = 30  # an `idle` up to this is waited out


def passage(kafka: Kafka, gate: Gate, job: Job, staged: list[Topic], relay: Relay) -> Iterator[None]:
    """Ends once the results of all that is in the inputs now have been relayed. Commit at each step."""
    ends = gate.ends()
    while not gate.has_read(ends):
        yield
    goal, all_idle_at = gate.watermark.highest, time.monotonic() + gate.idle_seconds
    while gate.idle_seconds <= PATIENT_SECONDS and gate.watermark.value < goal and gate.reviewed_at < all_idle_at:
        yield
    yield  # so that what the gate wrote is committed, and counts in the ends below
    # Flink commits its offsets after a checkpoint, by when it has written all that those records caused.
    with closing(GroupOffsets(kafka)) as offsets:
        for topic, end in [(topic, _end_of_records(kafka, topic)) for topic in staged]:
            # The offsets of a former job say nothing: this one may have gone back to before them.
            while end and not (job.working and offsets.committed(job.name, topic)[0] >= end):
                yield
    end = relay.end()
    while not relay.has_passed(end):
        yield


def _end_of_records(kafka: Kafka, topic: Topic) -> int:
    """Flink's offset stops there, before any markers and aborted records."""
    end, span = topics.end_offsets(kafka, topic)[0], 16
    while end:
        start = max(0, end - span)
        batches = read_spans(kafka, topic.name, {0: range(start, end)})
        if found := max((records[-1].offset + 1 for records, _ in batches if records), default=0):
            return found
        end, span = start, span * 16
    return 0
