"""Follows a barrier through the gate, Flink and the relay."""

import time
from collections.abc import Iterator
from contextlib import closing

from cdc.connector import Log, Message
from cdc.interval import Interval
from cdc.log import topics
from cdc.log.clients import Kafka
from cdc.log.group_offsets import GroupOffsets
from cdc.log.records import read_spans
from cdc.log.topics import Topic
from cdc.streams.flink.job import Job
from cdc.streams.gate import Gate
from cdc.streams.relay import Relay

PATIENT_SECONDS = 30  # an `idle` up to this is waited out
OFFSETS_SECONDS = 0.2


def passage(kafka: Kafka, log: Log, gate: Gate, job: Job, staged: list[Topic], relay: Relay) -> Iterator[None]:
    """Ends once the results of all that is in the inputs now have been relayed. Commit at each step."""
    ends = gate.ends()
    while not gate.has_read(ends):
        yield
    goal, all_idle_at = gate.watermark.highest, time.monotonic() + gate.idle_seconds
    while (
        gate.holds_results
        and gate.idle_seconds <= PATIENT_SECONDS
        and gate.watermark.value < goal
        and gate.reviewed_at < all_idle_at
    ):
        yield
    yield  # so that what the gate wrote is committed, and counts in the ends below
    written = {topic: topics.end_offsets(kafka, topic)[0] for topic in staged}
    yield  # the gate has written on meanwhile, and a read up to those ends would wait for our own open transaction
    yield from _await_flink(kafka, log, job, {each: _end_of_records(kafka, each, written[each]) for each in staged})
    end = relay.end()
    while not relay.has_passed(end):
        yield


def _await_flink(kafka: Kafka, log: Log, job: Job, ends: dict[Topic, int]) -> Iterator[None]:
    """Flink commits its offsets after a checkpoint, by when it has written all that those records caused.

    It does so only between two polls, and a poll of a quiet topic lasts 10 s. An empty record ends it, and is no row.
    """
    look, checkpoint = Interval(OFFSETS_SECONDS), job.newest
    waiting = [topic for topic, end in ends.items() if end]
    with closing(GroupOffsets(kafka)) as offsets:
        while True:
            # The offsets of a former job say nothing: this one may have gone back to before them.
            if job.working and look.due():
                waiting = [topic for topic in waiting if offsets.committed(job.name, topic)[0] < ends[topic]]
            if not waiting:
                return
            if checkpoint != job.newest:
                checkpoint = job.newest
                for topic in waiting:
                    log.send(Message(topic.name, None, None, {}))
            yield


def unread_seconds(kafka: Kafka, job: Job, topic: Topic) -> float:
    """The age of the oldest staged record that no checkpoint of Flink's covers."""
    with closing(GroupOffsets(kafka)) as offsets:
        unread = range(offsets.committed(job.name, topic)[0], topics.end_offsets(kafka, topic, settled=True)[0])
    with closing(read_spans(kafka, topic.name, {0: unread})) as batches:
        times = (each.ts_ms for records, _ in batches for each in records if each.key or each.value)
        return next((time.time() - ms / 1000 for ms in times), 0)


def _end_of_records(kafka: Kafka, topic: Topic, end: int) -> int:
    """Flink's offset stops there, before any markers and aborted records. Empty ones need no waiting for."""
    span = 16
    while end:
        start = max(0, end - span)
        batches = read_spans(kafka, topic.name, {0: range(start, end)})
        offsets = (each.offset for records, _ in batches for each in records if each.key or each.value)
        if found := max(offsets, default=-1) + 1:
            return found
        end, span = start, span * 16
    return 0
