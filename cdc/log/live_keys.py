"""Finds the keys that a topic holds a row for, in bounded memory."""

import sqlite3
from collections.abc import Iterable, Iterator

import msgspec

from cdc.event import VERSION_LIMIT, decode_event
from cdc.log import topics
from cdc.log.clients import Kafka
from cdc.log.records import Record, assign_from_start, read_until

# By version and not by offset, because a key may stand in two partitions if their number was changed.
_KEEP_NEWEST = """
    INSERT INTO keys VALUES (?, ?, ?)
    ON CONFLICT (key) DO UPDATE SET version = excluded.version, live = excluded.live WHERE excluded.version >= version
"""


class LiveKeys:
    def __init__(self, kafka: Kafka, topic: topics.Topic, up_to_version: int, also: Iterable[bytes]) -> None:
        self._up_to_version = up_to_version
        self._also = [(key, 0, True) for key in also]
        ends = topics.end_offsets(kafka, topic)
        self._consumer = kafka.consumer()
        at = assign_from_start(self._consumer, topic.name, topic.partitions)
        self._batches = read_until(kafka, self._consumer, at, ends)
        self._spill = sqlite3.connect("")  # a temporary file, gone however the process ends
        self._spill.execute("CREATE TABLE keys (key BLOB PRIMARY KEY, version INTEGER, live INTEGER) WITHOUT ROWID")

    def advance(self) -> bool:
        records = next(self._batches, None)
        if records is None:
            self._spill.executemany("REPLACE INTO keys VALUES (?, ?, ?)", self._also)
            return True
        self._spill.executemany(_KEEP_NEWEST, key_states(records))
        return False

    def keys(self) -> Iterator[bytes]:
        rows = self._spill.execute("SELECT key FROM keys WHERE live AND version <= ?", (self._up_to_version,))
        return (key for (key,) in rows)

    def close(self) -> None:
        self._consumer.close()
        self._spill.close()


def key_states(records: Iterable[Record]) -> Iterator[tuple[bytes, int, bool]]:
    """Each record's key and version, and whether it leaves a row."""
    for record in records:
        try:
            event = None if record.value is None else decode_event(record.value)
        except (ValueError, msgspec.DecodeError, RecursionError):
            continue  # not ours, and so not a row; workers dead-letter it
        version = event.version if event else record.tombstone_version or 0
        if 0 <= version < VERSION_LIMIT:
            yield record.key, version, event is not None and event.op != "d"
