"""A stream's late events. They are listed until they expire, and counted for good."""

from collections.abc import Iterator

from cdc.log import topics
from cdc.log.dead_letters import DeadLetter
from cdc.log.records import read_spans
from cdc.stored import open_stored
from cdc.streams.blueprint import open_build
from cdc.streams.context import StreamContext
from cdc.streams.names import BuildNames


def late_letters(context: StreamContext) -> Iterator[DeadLetter]:
    if not (record := context.record(context.names.stream, context.names.topic)):
        return
    name = BuildNames(context.names, open_build(record.state).id).late
    if topic := topics.find(context.kafka, name):
        end = topics.end_offsets(context.kafka, topic, settled=True)[0]
        for records, _ in read_spans(context.kafka, name, {0: range(end)}):
            yield from (open_stored(each.value or b"", DeadLetter, f"A record in {name}") for each in records)
