"""Finds out what a new build cannot have of its inputs' history."""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial

from cdc.log import retention, topics
from cdc.log.clients import Kafka
from cdc.log.names import InternalTopics
from cdc.log.records import read_spans
from cdc.log.schemas import Schemas
from cdc.streams.blueprint import Blueprint
from cdc.streams.context import StreamContext
from cdc.streams.inputs import differences
from cdc.streams.keyed_spill import KeyedSpill
from cdc.streams.roles import UNUSED_TIME
from cdc.streams.source import open_event


def losses(context: StreamContext, blueprint: Blueprint) -> list[str]:
    found = []
    for each in blueprint.inputs:
        by_arrival = each.clock and each.clock.goes_by_arrival and each.clock.column != UNUSED_TIME
        if each.role in ("table", "rows") and not by_arrival:
            continue  # each row's last state is all that it needs
        ours, kafka = each.schema, context.kafka
        if (topic := topics.find(kafka, ours.topic)) and is_thinned(kafka, topic):
            found.append(
                f"compaction has thinned the history in {ours.topic}. Beyond kafka.history it has only each row's last "
                "state, and no deleted row, so results for that time may differ from those of the first run."
            )
        with Schemas(kafka, InternalTopics(context.names.pipeline, each.connector)) as schemas:
            schemas.catch_up()
            earlier = (schemas.get(ours.topic, number) for number in range(1, ours.id))
            changes = [change for schema in earlier if schema for change in differences(each, schema, exactly=False)]
        if changes and not each.from_stream:
            found.append(
                f"the history in {ours.topic} is usable only since {changes[-1]} was added or changed. Of the time "
                "before, the stream gets each row as it was then, dated at that commit, and no deleted row."
            )
    return list(dict.fromkeys(found))


def is_thinned(kafka: Kafka, topic: topics.Topic) -> bool:
    """Age alone proves nothing: a table that is only added to loses none.

    A marker leaves a gap of one offset. So does a removed insert, but then its row first appears as an update. A
    partition that was quiet has further markers, which closed its segments.
    """
    config = topics.configs(kafka, [topic.name])[topic.name]
    untouched_ms = time.time() * 1000 - int(config[retention.MIN_LAG])
    rolls = partial(retention.most_rolls, kafka.settings.history, config)
    ends = topics.end_offsets(kafka, topic, settled=True)
    return any(_is_thinned(kafka, topic, number, end, untouched_ms, rolls) for number, end in ends.items())


def _is_thinned(
    kafka: Kafka, topic: topics.Topic, partition: int, end: int, untouched_ms: float, rolls: Callable[[float], int]
) -> bool:
    expected = last_ms = 0
    with closing(KeyedSpill()) as seen, closing(read_spans(kafka, topic.name, {partition: range(end)})) as batches:
        for record in (each for records, _ in batches for each in records):
            if record.offset - expected > (1 + rolls(record.ts_ms - last_ms) if expected else 0):
                return True
            if record.ts_ms > untouched_ms:
                return False
            event = open_event(record)
            if (event is None or event.op in "ud") and seen.get(record.key) is None:
                return True
            seen.put([(record.key, b"", 0, 0)])
            expected, last_ms = record.offset + 1, record.ts_ms
    return end - expected > 1 + (rolls(time.time() * 1000 - last_ms) if expected else 0)
