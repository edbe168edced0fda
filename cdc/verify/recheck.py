"""Tells drift from lag, by reading each mismatch again and following its rows through the topic.

We read the rows, and pass a barrier: a message that goes through the source's WAL and the reader, as in `cdc wait`.
From there on a row is as its last event has it, or as we read it if it has had none. We wait until the view has come
that far, note its offsets, and fetch the item. It must then hold what its rows were at those offsets, or after one of
the events that the topic has by the end of the fetch. So an item is judged however often it is written.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain

from confluent_kafka import TopicPartition
from more_itertools import chunked

from cdc.connector import Rows
from cdc.kafka.checkpoint import SchemaTopic
from cdc.kafka.records import Record, read_until
from cdc.padding import padded
from cdc.schema import Schema
from cdc.sink import Change, Item
from cdc.verify.differences import REJECTED, decode_id, has_future_version
from cdc.verify.scan import ExpectedItems, Mismatches, RowItem
from cdc.verify.target import VerifyTarget
from cdc.verify.verdicts import TooManyStates, drift_of_item, drift_of_sum
from cdc.worker.feed import newest_changes

ROUNDS = 10  # for a sum, whose rows may have had too many changes during the fetch to try all their combinations
SLICE_ITEMS = 10_000  # more would save barriers, and make the fetch last longer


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
        with closing(EventScanner(self._target, start)) as events:
            for _ in range(ROUNDS):
                for ids in self._mismatches.unchecked(SLICE_ITEMS):
                    self._check_slice(ids, events)

    def check_without_barriers(self) -> None:
        """Counts whatever still differs on a second read as drift. It is for a stalled pipeline."""
        for ids in self._mismatches.unchecked(self._page_size):
            self._read_rows(ids)
            self._mismatches.set_fetched(self._fetch_items(ids))
            self._judge(ids)

    def _check_slice(self, ids: Sequence[bytes], events: "EventScanner") -> None:
        target = self._target
        # First, since a row that is read after an event says more than that event.
        for records in events.read(target.end_offsets(stable=True)):
            self._mismatches.set_rows(*events.newest(records))
        self._read_rows(ids)

        target.pass_barrier()
        passed = target.end_offsets()
        target.wait_for_view(passed)
        applied = target.positions()
        self._mismatches.set_fetched(self._fetch_items(ids))
        ends = target.end_offsets()
        target.require_unchanged(reached={number: max(passed[number], applied[number]) for number in passed})

        for records in events.read(ends):
            before = [each for each in records if each.offset < applied[each.partition]]
            self._mismatches.set_rows(*events.newest(before))
            for layer in _layers(each for each in records if each.offset >= applied[each.partition]):
                self._mismatches.supersede_rows(*events.newest(layer))
        self._judge(ids)

    def _read_rows(self, ids: Sequence[bytes]) -> None:
        """The scan has kept what each row adds to a sum, and of other items only a digest."""
        if self._shared:
            return
        for keys in chunked(chain.from_iterable(map(self._mismatches.keys_of, ids)), self._page_size):
            self._target.timeout.require_time()
            items = [item for page in self._rows.fetch(keys) for item in self._expected.of_rows(page)]
            self._mismatches.set_rows(keys, items)
            self._target.pace(len(keys))

    def _fetch_items(self, ids: Sequence[bytes]) -> Iterator[Item]:
        for batch in chunked((decode_id(each) for each in ids if not each.startswith(REJECTED)), self._page_size):
            self._target.timeout.require_time()
            yield from self._expected.inspector.fetch(batch)

    def _judge(self, ids: Sequence[bytes]) -> None:
        combine, is_version_read = self._expected.inspector.combine, False
        for item_id in ids:
            self._target.timeout.require_time()
            found, rows = self._mismatches.fetched(item_id), self._mismatches.row_states(item_id)
            if not is_version_read and has_future_version(found, self._newest_version):
                self._newest_version, is_version_read = self._target.newest_version(), True
            try:
                if self._shared and not item_id.startswith(REJECTED):
                    drift = drift_of_sum(item_id, (states for _, states in rows), found, self._newest_version, combine)
                else:
                    drift = drift_of_item(item_id, dict(rows), found, self._newest_version)
            except TooManyStates:
                continue
            self._mismatches.mark_checked(item_id, drift)


def _layers(records: Iterable[Record]) -> list[list[Record]]:
    """Each key's first record, then each key's second, and so on."""
    layers: dict[int, list[Record]] = defaultdict(list)
    seen: dict[bytes, int] = defaultdict(int)
    for record in records:
        layers[seen[record.key]].append(record)
        seen[record.key] += 1
    return list(layers.values())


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

    def read(self, ends: Mapping[int, int]) -> Iterator[list[Record]]:
        """Continues from the last call, up to these offsets or a little past them."""
        for records in read_until(self._target.pipeline.kafka, self._consumer, self._offsets, ends):
            self._target.timeout.require_time()
            yield records

    def newest(self, records: Sequence[Record]) -> tuple[list[bytes], list[RowItem]]:
        """The keys that these records change, and the items that each key's newest change makes."""
        changes = self._changes(records)
        return [change.key for change in changes], list(self._items_of(changes))

    def every_item(self, records: Sequence[Record]) -> Iterator[RowItem]:
        """A worker may have applied an event that a later one here outdates."""
        return self._items_of(change for record in records for change in self._changes([record]))

    def close(self) -> None:
        self._consumer.close()
        self._schemas.close()

    def _changes(self, records: Sequence[Record]) -> Sequence[Change]:
        return newest_changes(records, self._target.schema.key_since, self._schema).changes

    def _items_of(self, changes: Iterable[Change]) -> Iterator[RowItem]:
        upserts: dict[int, list[Change]] = defaultdict(list)
        for change in changes:
            if change.row is not None:
                upserts[change.schema.id].append(change)
        for schema_id, alike in upserts.items():
            if schema_id not in self._expected:
                self._expected[schema_id] = ExpectedItems(self._target, alike[0].schema)
            yield from self._expected[schema_id].of_upserts(alike)

    def _schema(self, schema_id: int | None) -> Schema:
        """As in a worker, the present schema stands in for any that is lost."""
        if schema_id is not None and schema_id not in self._by_id:
            present = self._target.schema
            schema = self._schemas.catch_up(stable=True).get(present.topic, schema_id)
            usable = schema if schema and schema.key_since == present.key_since else present
            self._by_id[schema_id] = padded(usable, present)
        return self._by_id[schema_id]
