"""Applies dead-lettered records again. With no database to ask, the topic's record is the newest that there is."""

import time
from collections import defaultdict
from collections.abc import Sequence

from cdc.log import topics
from cdc.log.dead_letters import DeadLetter
from cdc.log.records import read_spans
from cdc.sink import Batch, Generation
from cdc.worker.context import Context
from cdc.worker.late_writes import BATCH_LIFETIME_SECONDS


def apply_again(context: Context, generation: Generation, letters: Sequence[DeadLetter]) -> list[DeadLetter]:
    """A letter clears if its row is taken. Returns those whose record the topic no longer has."""
    name = generation.origin.topic
    topic = topics.find(context.kafka, name)
    if topic is None or topic.id != generation.origin.topic_id:
        return list(letters)
    context.feed.supply(topic, [generation])
    decoder, postbox = context.feed.decoder(context.view, generation), context.postbox(generation)
    deadline = 0.0
    unmet = {(letter.partition, letter.version): letter for letter in letters}
    for records, _ in read_spans(context.kafka, name, _spans(letters)):
        wanted = [record for record in records if unmet.pop((record.partition, record.offset), None)]
        if time.monotonic() > deadline - BATCH_LIFETIME_SECONDS / 2:
            deadline = time.monotonic() + BATCH_LIFETIME_SECONDS
            postbox.load(context.view)
        decoded = decoder.decode(wanted)
        # A row that has been deleted since has lost its letter, and must not come back.
        changes = [change for change in decoded.changes if postbox.stands(change)]
        rejections = context.view.apply(generation, Batch.out_of_turn(changes, deadline))
        postbox.settle(changes, [*rejections, *decoded.rejections], decoded.unreadable)
    return list(unmet.values())


def _spans(letters: Sequence[DeadLetter]) -> dict[int, range]:
    offsets: dict[int, list[int]] = defaultdict(list)
    for letter in letters:
        offsets[letter.partition or 0].append(letter.version or 0)
    return {partition: range(min(each), max(each) + 1) for partition, each in offsets.items()}
