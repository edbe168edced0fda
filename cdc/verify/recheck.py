"""Tells drift from lag, by reading each mismatch again between two barriers.

A barrier is a message that passes through the source's WAL and the reader, as in `cdc wait`. After the first, we wait
until the view has every change up to there. Then we read the row and the item. After the second, the topic shows every
write that either read could have seen. If none touches the item, neither side changed, and a difference is drift.
Otherwise the item is hot, and is read again in the next round.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain

from confluent_kafka import TopicPartition
from more_itertools import chunked

from cdc.connector import Rows
from cdc.kafka.checkpoint import SchemaTopic
from cdc.kafka.records import Record, read_until
from cdc.schema import Schema
from cdc.sink import Change, Item
from cdc.verify.differences import REJECTED, decode_id, drift_of, encode_id, has_future_version
from cdc.verify.scan import ExpectedItems, Mismatches, RowItem
from cdc.verify.target import VerifyTarget
from cdc.worker.feed import newest_changes

ROUNDS = 5
SLICE_ITEMS = 10_000  # more would save barriers, and make more items hot


class DriftChecker:
    """Finds out for each mismatch whether it is drift. Those that stay unchecked are too hot."""

    def __init__(
        self, target: VerifyTarget, expected: ExpectedItems, rows: Rows, mismatches: Mismatches, page_size: int
    ) -> None:
        self._target = target
        self._expected = expected
        self._shared = expected.inspector.shared  # whether several rows make one item, as in a sum
        self._rows = rows
        self._mismatches = mismatches
        self._page_size = page_size
        self._newest_version = 0

    def check(self, start: Mapping[int, int]) -> None:
        """`start` is where the topic ended before the scan."""
        # A slice's sums are held all at once, and other items a page at a time.
        size = 4 * self._page_size if self._shared else SLICE_ITEMS
        with closing(EventScanner(self._target, start)) as events:
            for _ in range(ROUNDS):
                for ids in self._mismatches.unchecked(size):
                    self._check_slice(ids, events)

    def check_without_barriers(self) -> None:
        """Counts whatever still differs on a second read as drift. It is for a stalled pipeline."""
        self._mismatches.drop_provisional_drift()
        for ids in self._mismatches.unchecked(self._page_size):
            if self._shared:
                self._compare_sums(ids, self._fetch_items(ids))
            else:
                self._compare_rows(ids)
            self._mismatches.mark_checked(ids)

    def _check_slice(self, ids: Sequence[bytes], events: "EventScanner") -> None:
        target, backlog = self._target, self._target.end_offsets(stable=True)
        self._read_events(events, backlog, backlog, ())  # first, so that the time between the barriers is short

        target.pass_barrier()
        start = target.end_offsets()
        target.wait_for_view(start)
        hot = self._read_events(events, start, start, ids)

        sums = self._fetch_items(ids) if self._shared else {}
        certain = set() if self._shared else self._compare_rows(ids)

        if len(certain) < len(ids):
            target.pass_barrier()
            hot |= self._read_events(events, target.end_offsets(), start, ids)
            target.require_unchanged(reached=start)
        if self._shared:  # only now, since a large sum takes long to add up
            certain = {item_id for item_id, item in sums.items() if has_future_version(item, self._newest_version)}
            self._compare_sums([item_id for item_id in ids if item_id not in hot or item_id in certain], sums)
        self._mismatches.mark_checked(ids, hot - certain)

    def _read_events(
        self, events: "EventScanner", ends: Mapping[int, int], since: Mapping[int, int], ids: Collection[bytes]
    ) -> set[bytes]:
        """Updates the links from the events up to `ends`. Returns those of `ids` that were written from `since` on."""
        watched, hot = set(ids), set[bytes]()
        for records, items in events.read(ends):
            self._mismatches.link(items)
            if self._shared:
                self._mismatches.mark_stale({record.key for record in records})
            for key in {record.key for record in records if watched and record.offset >= since[record.partition]}:
                hot |= watched.intersection(self._mismatches.ids_of(key))
        for keys in self._mismatches.take_stale(self._page_size):
            for page in self._rows.fetch(keys):
                self._mismatches.link(self._expected.of_rows(page), contributions=True)
        return hot

    def _compare_rows(self, ids: Sequence[bytes]) -> set[bytes]:
        """Returns those whose result no concurrent write can change: they are equal, or have a future version."""
        certain = set()
        for batch in chunked(ids, self._page_size):
            keys = {item_id: self._mismatches.keys_of(item_id) for item_id in batch}
            expected: dict[bytes, Item] = {}
            for page in self._rows.fetch(list(chain.from_iterable(keys.values()))):
                items = list(self._expected.of_rows(page))
                self._mismatches.link(each for each in items if each[1] not in keys.get(each[0], ()))
                for item_id, key, item in items:
                    expected[item_id], keys[item_id] = item, [key]
            found = self._fetch_items(batch)
            for item_id in batch:
                key, present = keys[item_id][0] if keys[item_id] else b"", found.get(item_id)
                if drift := drift_of(item_id, key, expected.get(item_id), present, self._newest_version):
                    self._mismatches.record_drift(item_id, drift)
                if not drift or has_future_version(present, self._newest_version):
                    certain.add(item_id)
        return certain

    def _compare_sums(self, ids: Sequence[bytes], found: Mapping[bytes, Item]) -> None:
        for item_id in ids:
            contributions = self._mismatches.contributions_to(item_id)
            content = next(contributions, None)
            if content is not None and not item_id.startswith(REJECTED):
                content = self._expected.inspector.combine(chain([content], contributions))
            expected = None if content is None else Item("", content)
            if drift := drift_of(item_id, b"", expected, found.get(item_id), self._newest_version):
                self._mismatches.record_drift(item_id, drift)

    def _fetch_items(self, ids: Sequence[bytes]) -> dict[bytes, Item]:
        found: dict[bytes, Item] = {}
        for batch in chunked((decode_id(each) for each in ids if not each.startswith(REJECTED)), self._page_size):
            self._target.timeout.require_time()
            found |= {encode_id(item.id): item for item in self._expected.inspector.fetch(batch)}
        if any(has_future_version(item, self._newest_version) for item in found.values()):
            self._newest_version = self._target.newest_version()
        return found


class EventScanner:
    """Reads the view's topic, to learn which keys were written and which items they went to."""

    def __init__(self, target: VerifyTarget, start: Mapping[int, int]) -> None:
        self._target = target
        self._offsets = dict(start)
        self._schemas = SchemaTopic(target.pipeline.kafka, target.pipeline.internal_topics(target.connector.name))
        self._by_id: dict[int | None, Schema] = {None: target.schema, target.schema.id: target.schema}
        self._expected: dict[int, ExpectedItems] = {}
        self._consumer = target.pipeline.kafka.consumer()
        self._consumer.assign([TopicPartition(target.topic.name, *each) for each in start.items()])

    def read(self, ends: Mapping[int, int]) -> Iterator[tuple[list[Record], list[RowItem]]]:
        """Continues from the last call, up to these offsets or a little past them."""
        for records in read_until(self._target.pipeline.kafka, self._consumer, self._offsets, ends):
            self._target.timeout.require_time()
            yield records, list(self._items_of(records))

    def close(self) -> None:
        self._consumer.close()
        self._schemas.close()

    def _items_of(self, records: list[Record]) -> Iterator[RowItem]:
        upserts: dict[int, list[Change]] = defaultdict(list)
        for record in records:  # one by one: a worker may have applied an event that a later one here outdates
            for change in newest_changes([record], self._target.schema.key_since, self._schema).changes:
                if change.row is not None:
                    upserts[change.schema.id].append(change)
        for schema_id, changes in upserts.items():
            if schema_id not in self._expected:
                self._expected[schema_id] = ExpectedItems(self._target, changes[0].schema)
            yield from self._expected[schema_id].of_upserts(changes)

    def _schema(self, schema_id: int | None) -> Schema:
        """As in a worker, the present schema stands in for any that is lost."""
        if schema_id is not None and schema_id not in self._by_id:
            present = self._target.schema
            schema = self._schemas.catch_up(stable=True).get(present.topic, schema_id)
            self._by_id[schema_id] = schema if schema and schema.key_since == present.key_since else present
        return self._by_id[schema_id]
