"""Spares a new generation the rows that its topic replaces later, for a view in which each write is costly."""

import time
from collections.abc import Generator, Sequence
from contextlib import closing

from cdc.kafka.records import Record, read_spans
from cdc.kafka.topics import Topic
from cdc.sink import Change, Generation
from cdc.spill import KeyedSpill
from cdc.worker.context import ViewContext

STEP_SECONDS = 2  # of reading at a time, so that the live generation is kept up to date meanwhile


class SupersededRecords:
    """Each key's last offset among the records that the live generation has applied.

    Leaving out a key's earlier records is what compaction would do. No reader can see the key missing meanwhile,
    since a generation goes live only once it has passed the live one.
    """

    def __init__(self, context: ViewContext, topic: Topic, new: Generation, live: Generation) -> None:
        self._context = context
        self._topic = topic
        self._generations = new, live
        self._unread: dict[int, range] | None = None
        self._reading: Generator[None, None, None] | None = None
        self._last_offsets: KeyedSpill | None = None

    def read_some(self) -> bool:
        """Returns whether all is read."""
        reading, self._reading = self._reading or self._read(), None  # an error ends it, and the next one resumes
        for _ in reading:
            self._reading = reading
            return False
        return True

    def without(self, changes: Sequence[Change], records: Sequence[Record]) -> Sequence[Change]:
        """The changes that these records made, less the upserts that are superseded."""
        if (last_offsets := self._last_offsets) is None:
            return changes
        replaced = (each for each in records if int(last_offsets.get(_key_of(each)) or 0) > each.offset)
        old = {(each.partition, each.offset) for each in replaced}
        return [each for each in changes if each.row is None or (each.partition, each.offset) not in old]

    def close(self) -> None:
        if self._reading:
            self._reading.close()
        if self._last_offsets:
            self._last_offsets.close()

    def _read(self) -> Generator[None, None, None]:
        if self._unread is None:
            starts, ends = (self._context.positions(self._topic, each, once=True) for each in self._generations)
            self._unread = {partition: range(starts.get(partition, 0), end) for partition, end in ends.items()}
        if not any(self._unread.values()):
            return
        self._last_offsets = self._last_offsets or KeyedSpill()
        pause_at = time.monotonic() + STEP_SECONDS
        with closing(read_spans(self._context.kafka, self._topic.name, dict(self._unread))) as batches:
            for records, spans in batches:
                for record in records:
                    self._last_offsets.set(_key_of(record), b"%d" % record.offset)
                self._unread |= {at: range(span.stop, self._unread[at].stop) for at, span in spans.items()}
                if time.monotonic() > pause_at:
                    yield
                    pause_at = time.monotonic() + STEP_SECONDS
        self._unread = {}


def _key_of(record: Record) -> bytes:
    """With the partition, since the offsets of two partitions say nothing of their order."""
    return b"%d %b" % (record.partition, record.key)
