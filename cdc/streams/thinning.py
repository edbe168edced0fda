"""Finds out whether compaction has removed changes from a topic."""

import time
from contextlib import closing

from cdc.log import topics
from cdc.log.clients import Kafka
from cdc.log.records import read_spans
from cdc.streams.keyed_spill import KeyedSpill
from cdc.streams.source import open_event


def is_thinned(kafka: Kafka, topic: topics.Topic) -> bool:
    """Age alone proves nothing: a table that is only added to loses none.

    A marker leaves a gap of one offset. So does a removed insert, but then its row first appears as an update.
    """
    lag_ms = int(topics.configs(kafka, [topic.name])[topic.name]["min.compaction.lag.ms"])
    ends = topics.end_offsets(kafka, topic, settled=True)
    return any(_is_thinned(kafka, topic, number, end, time.time() * 1000 - lag_ms) for number, end in ends.items())


def _is_thinned(kafka: Kafka, topic: topics.Topic, partition: int, end: int, untouched_ms: float) -> bool:
    expected = 0
    with closing(KeyedSpill()) as seen, closing(read_spans(kafka, topic.name, {partition: range(end)})) as batches:
        for record in (each for records, _ in batches for each in records):
            if record.offset - expected > (1 if expected else 0):
                return True
            if record.ts_ms > untouched_ms:
                return False
            event = open_event(record)
            if (event is None or event.op in "ud") and seen.get(record.key) is None:
                return True
            seen.put([(record.key, b"", 0, 0)])
            expected = record.offset + 1
    return end - expected > 1
