"""Finds a key's previous event in its topic, which tells what a stateless view last knew of the row."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing

from cdc.errors import TransientError
from cdc.kafka.clients import Kafka
from cdc.kafka.records import Record, read_spans
from cdc.spill import KeyedSpill, SpillError

READING_SECONDS = 10  # at a time, so that the worker stays in its group and can be stopped
UNUSED_SECONDS = 600  # after this long without a lookup, the file is given up


class PreviousEvents:
    """Each key's last record before a batch. They are kept on disk, and the topic is read only once one is needed.

    Kafka removes a record only when the key's next one is older than `min.compaction.lag.ms`. So for a view that is
    less far behind, each previous event is still there.
    """

    def __init__(self, kafka: Kafka, topic: str) -> None:
        self._kafka = kafka
        self._topic = topic
        self._spill: KeyedSpill | None = None
        self._read_to: dict[int, int] = {}  # the spill has all before these offsets
        self._spans: Mapping[int, range] = {}  # of the present batch
        self._records: dict[bytes, Record] = {}  # each key's last in the present batch so far
        self._passed: dict[int, tuple[range, list[Record]]] = {}  # each partition's last batch, until it is committed
        self._used_at = 0.0

    def begin(self, spans: Mapping[int, range], records: Sequence[Record], may_close: bool) -> None:
        """Moves on to a batch. The last one may come again, so it is written only once this one follows it."""
        is_ahead = any(self._read_to.get(partition, 0) > span.start for partition, span in spans.items())
        if is_ahead or (may_close and time.monotonic() - self._used_at > UNUSED_SECONDS):
            self.close()
        for partition, span in spans.items():
            last_span, last = self._passed.get(partition, (range(0), []))
            if last_span.stop == span.start and self._read_to.get(partition) == last_span.start:
                self._write(last, {partition: last_span})
            self._passed[partition] = span, [record for record in records if record.partition == partition]
        self._spans, self._records = spans, {}

    def value_before(self, record: Record) -> bytes | None:
        """The value of the key's previous record. Call `advance` with each of the batch's records in turn."""
        if earlier := self._records.get(record.key):
            return earlier.value
        self._used_at = time.monotonic()
        if self._read_to.get(record.partition) != (start := self._spans[record.partition].start):
            self._read(record.partition, start)
        return self._spill.get(record.key) if self._spill else None

    def advance(self, record: Record) -> None:
        self._records[record.key] = record

    def close(self) -> None:
        if self._spill:
            self._spill.close()
        self._spill, self._read_to = None, {}

    def _read(self, partition: int, stop: int) -> None:
        unread = range(self._read_to.setdefault(partition, 0), stop)
        with closing(read_spans(self._kafka, self._topic, {partition: unread})) as batches:
            for records, spans in batches:
                self._write(records, spans)
                if time.monotonic() - self._used_at > READING_SECONDS and (done := self._read_to[partition]) < stop:
                    problem = f"Reading {self._topic} for the rows' previous values: {done / stop:.0%} of a partition."
                    raise TransientError(problem, "Changes are sent once that has ended.")

    def _write(self, records: Iterable[Record], spans: Mapping[int, range]) -> None:
        try:
            self._spill = self._spill or KeyedSpill()
            self._spill.put((record.key, record.value, 0, 0) for record in records)
        except SpillError:
            self.close()
            raise
        self._read_to |= {partition: span.stop for partition, span in spans.items()}
