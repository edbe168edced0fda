"""Finds a key's last event, the event that its item was written from, and its dead letters, in a bounded time."""

import time
from dataclasses import dataclass

from cdc.kafka import topics
from cdc.kafka.checkpoint import SchemaTopic
from cdc.kafka.dead_letters import DeadLetter
from cdc.kafka.records import Record
from cdc.kafka.search import FIRST_WINDOW, PartitionSearch, SearchResult, partition_of
from cdc.kafka.topics import Topic
from cdc.operations.tail import OP_NAMES
from cdc.padding import padded, stand_in
from cdc.pipeline import LoadedPipeline
from cdc.rows import decode_event
from cdc.schema import Schema
from cdc.sink import Change
from cdc.stored import open_stored
from cdc.worker.feed import FeedDescription, InvalidEvent, newest_changes, parse_record, with_comparisons_of
from cdc.worker.foreign import ForeignDecoder

LETTER_SECONDS = 0.2
MOST_EDITS = 100  # a store may raise an item's version by one at each write by someone else


@dataclass(frozen=True)
class SeenEvent:
    """One record of the key."""

    record: Record
    version: int
    op: str
    change: Change | None  # None if a worker would skip it, or could not read it


class KeyEvents:
    """Searches one topic for one key. Only the partition of a foreign topic's key is not known beforehand."""

    def __init__(
        self, search: PartitionSearch, topic: Topic, feed: FeedDescription, schemas: SchemaTopic | None, key: bytes
    ) -> None:
        self._search = search
        self._topic = topic
        self._newest = feed.schema
        self._schemas = schemas
        self._key = key
        reading = feed.origin.reading
        self._foreign = ForeignDecoder(reading, feed.schema, lambda _: None) if reading else None
        self.partitions = list(range(topic.partitions)) if reading else [partition_of(key, topic)]
        self.ends: dict[int, int] = {}
        self.last: SeenEvent | None = None  # the newest that was seen
        self._searched_from: dict[int, int] = {}
        self._by_version: dict[int, SeenEvent | None] = {}

    def search(self, ends: dict[int, int], seconds: float) -> None:
        """Looks for the last event before these offsets. A second call reads only what has been added."""
        began = time.monotonic()
        for number, partition in enumerate(list(self.partitions)):
            span, left = range(self.ends.get(partition, 0), ends[partition]), began + seconds - time.monotonic()
            if partition not in self.partitions:
                break
            result = SearchResult(None, span.stop)
            if number == 0 or left > -seconds:
                share = left / (len(self.partitions) - number)
                result = self._search.newest(self._topic, partition, span, self._has_key, share)
            if result.record or result.searched_from > span.start or partition not in self._searched_from:
                self._searched_from[partition] = result.searched_from
            if result.record:
                self._seen(result.record)
        self.ends = ends

    def unsearched(self, since: dict[int, int] | None = None) -> int:
        """How many offsets may hold a later event than `last`, in all or from these on."""
        after_last = self.last.record.offset + 1 if self.last else 0
        starts = {each: max(after_last, since[each] if since else 0) for each in self.partitions}
        return sum(max(0, self._searched_from.get(each, 0) - start) for each, start in starts.items())

    def at_version(self, version: int, ends: dict[int, int]) -> SeenEvent | None:
        """The event of this version, or else the last one shortly before it."""
        if self.last and (self.last.version == version or (self.last.version < version and not self.unsearched())):
            return self.last
        if version not in self._by_version:
            found = (self._at_version(version, partition, ends[partition]) for partition in self.partitions)
            self._by_version[version] = self._seen(record) if (record := next(filter(None, found), None)) else None
        return self._by_version[version]

    def last_upsert(self, seconds: float) -> SeenEvent | None:
        """The event before a delete."""

        def is_upsert(record: Record) -> bool:
            return self._has_key(record) and bool((change := self._event(record).change) and change.row)

        if self.last is None:
            return None
        span = range(self.last.record.offset + 1)
        found = self._search.newest(self._topic, self.partitions[0], span, is_upsert, seconds).record
        return self._event(found) if found else None

    def _at_version(self, version: int, partition: int, end: int) -> Record | None:
        def matches(record: Record) -> bool:
            return self._has_key(record) and self._event(record).version <= version

        if self._foreign:
            stop, width = min(end, version + 1), MOST_EDITS
        else:
            stop, width = self._search.offset_past(self._topic, partition, end, version, _version_of), FIRST_WINDOW
        return self._search.newest(self._topic, partition, range(max(0, stop - width), stop), matches).record

    def _has_key(self, record: Record) -> bool:
        return (self._foreign.key_of(record) if self._foreign else record.key) == self._key

    def _seen(self, record: Record) -> SeenEvent:
        event, self.partitions = self._event(record), [record.partition]
        if self.last is None or self.last.record.offset < record.offset:
            self.last = event
        return event

    def _event(self, record: Record) -> SeenEvent:
        if self._foreign:
            change = next(iter(self._foreign.decode([record]).changes), None)
            op = "record" if change is None else "upsert" if change.row else "delete"
            return SeenEvent(record, record.offset, op, change)
        if (version := _version_of(record)) is None:
            return SeenEvent(record, 0, "record", None)
        op = decode_event(record.value).op if record.value else "d"
        changes = newest_changes([record], self._newest.key_since, self._schema).changes
        return SeenEvent(record, version, OP_NAMES.get(op, op), next(iter(changes), None))

    def _schema(self, schema_id: int | None) -> Schema:
        """As in a worker, the newest schema stands in for any that is lost."""
        newest = self._newest
        if schema_id is None or schema_id == newest.id or self._schemas is None:
            return newest
        own = self._schemas.get(newest.topic, schema_id) or self._schemas.read().get(newest.topic, schema_id)
        return padded(with_comparisons_of(newest, own), newest) if own else stand_in(newest)


def _version_of(record: Record) -> int | None:
    try:
        return parse_record(record)[0]
    except InvalidEvent:
        return None


def find_letter(
    pipeline: LoadedPipeline, search: PartitionSearch, component: str, like: DeadLetter
) -> tuple[DeadLetter | None, int]:
    """Returns the unresolved dead letter with this one's identity, or else how many offsets were not searched."""
    name, key = pipeline.internal_topics(component).dead_letters, like.record_key
    if (topic := topics.find(pipeline.kafka, name)) is None:
        return None, 0
    span = range(topics.end_offsets(pipeline.kafka, topic, stable=True)[0])
    record, searched_from = search.newest(topic, 0, span, lambda each: each.key == key, LETTER_SECONDS)
    if record is None:
        return None, searched_from
    return open_stored(record.value, DeadLetter, f"A record in {name}") if record.value else None, 0
