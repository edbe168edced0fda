"""Tells drift from lag."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from confluent_kafka import TopicPartition
from more_itertools import chunked

from cdc.connector import Rows
from cdc.kafka.checkpoint import SchemaTopic
from cdc.kafka.records import Record, read_until
from cdc.schema import Schema
from cdc.sink import Change, Item
from cdc.verify.differences import drift_of, has_future_version
from cdc.verify.scan import REJECTED, ExpectedItems, Mismatches, RowItem, pack, unpack
from cdc.verify.target import VerifyTarget
from cdc.worker.feed import newest_changes

# JOINED: Reads a topic's events, to learn which keys were written and which items they went to.


class EventScanner:
    def __init__(self, subject: VerifyTarget, start: Mapping[int, int]) -> None:
        self._subject = subject
        self._kafka = subject.pipeline.kafka
        self._at = dict(start)
        self._schemas = SchemaTopic(self._kafka, subject.pipeline.internal_topics(subject.connector.name))
        self._known: dict[int | None, Schema] = {None: subject.schema, subject.schema.id: subject.schema}
        self._expectations: dict[int, ExpectedItems] = {}
        self._consumer = self._kafka.consumer()
        self._consumer.assign([TopicPartition(subject.topic.name, *place) for place in start.items()])

    def read(self, ends: Mapping[int, int]) -> Iterator[tuple[list[Record], list[RowItem]]]:
        """On from the last call, up to these ends or a little past them."""
        for records in read_until(self._kafka, self._consumer, self._at, ends):
            self._subject.patience.require_time()
            yield records, self._parts(records)

    def close(self) -> None:
        self._consumer.close()
        self._schemas.close()

    def _parts(self, records: list[Record]) -> list[RowItem]:
        upserts: dict[int, list[Change]] = defaultdict(list)
        for record in records:  # one by one: a worker may have applied an event that a later one here outdates
            for change in newest_changes([record], self._subject.schema.key_since, self._schema)[0]:
                if change.row is not None:
                    upserts[change.schema.id].append(change)
        parts: list[RowItem] = []
        for schema_id, changes in upserts.items():
            if schema_id not in self._expectations:
                self._expectations[schema_id] = ExpectedItems(self._subject, changes[0].schema)
            parts += self._expectations[schema_id].of_upserts(changes)
        return parts

    def _schema(self, schema_id: int | None) -> Schema:
        """As a worker chooses it: the present one stands in for any that is lost."""
        if schema_id is not None and schema_id not in self._known:
            present = self._subject.schema
            schema = self._schemas.catch_up(stable=True).get(present.topic, schema_id)
            self._known[schema_id] = schema if schema and schema.key_since == present.key_since else present
        return self._known[schema_id]


# JOINED: Tells drift from lag.
# JOINED:
# JOINED: A suspect is looked at between two barriers. After the first, the view is waited for, so it holds every chang
# JOINED: there. After the second, the log shows every change that either side could have had since. If none bears on t
# JOINED: suspect, both sides stood still, and a difference is drift. Otherwise it is hot, and is looked at again.

ROUNDS = 5
SLICE_ITEMS = 10_000  # more would save barriers, and make more items hot


class DriftChecker:
    def __init__(
        self, subject: VerifyTarget, expectation: ExpectedItems, rows: Rows, suspects: Mismatches, page_size: int
    ) -> None:
        self._subject = subject
        self._expectation = expectation
        self._inspector = expectation.inspector
        self._rows = rows
        self._suspects = suspects
        self._page_size = page_size
        self._newest_version = 0

    def judge(self, trail: EventScanner) -> None:
        """`trail` starts before the first look. The suspects that are left unjudged are too hot."""
        # A slice's sums are held all at once, and other items a page at a time.
        size = 4 * self._page_size if self._inspector.shared else SLICE_ITEMS
        for _ in range(ROUNDS):
            for ids in self._suspects.unjudged(size):
                self._judge_slice(ids, trail)

    def judge_unguarded(self) -> None:
        """Where no barrier can be had: whatever differs on a second read."""
        self._suspects.drop_accusations()
        for ids in self._suspects.unjudged(self._page_size):
            if self._inspector.shared:
                self._compare_sums(ids, self._fetch(ids))
            else:
                self._compare_rows(ids)
            self._suspects.settle(ids, ())

    def _judge_slice(self, ids: Sequence[bytes], trail: EventScanner) -> None:
        subject, shared = self._subject, self._inspector.shared
        self._follow(trail, subject.ends(settled=True))  # the backlog first, so that the look itself is brief

        subject.pass_barrier()
        start = subject.ends()
        subject.reach(start)
        hot = self._follow(trail, start, (start, set(ids)))
        sums = self._fetch(ids) if shared else {}
        certain = set() if shared else self._compare_rows(ids)
        if len(certain) < len(ids):
            subject.pass_barrier()
            hot |= self._follow(trail, subject.ends(), (start, set(ids)))
            subject.require_unchanged(reached=start)

        if shared:  # only now, since a large sum takes long to fold
            certain = {packed for packed, item in sums.items() if has_future_version(item, self._newest_version)}
            self._compare_sums([packed for packed in ids if packed not in hot or packed in certain], sums)
        self._suspects.settle(ids, hot - certain)

    def _follow(
        self, trail: EventScanner, ends: Mapping[int, int], look: tuple[Mapping[int, int], set[bytes]] | None = None
    ) -> set[bytes]:
        """Take in the events up to `ends`. Given a look's start and its ids, returns those that are hot."""
        hot: set[bytes] = set()
        for records, parts in trail.read(ends):
            self._suspects.link(parts)
            if self._inspector.shared:
                self._suspects.outdate({record.key for record in records})
            if look:
                start, ids = look
                for key in {record.key for record in records if record.offset >= start[record.partition]}:
                    hot |= ids.intersection(self._suspects.ids_of(key))
        for keys in self._suspects.take_outdated(self._page_size):
            for page in self._rows.fetch(keys):
                self._suspects.link(self._expectation.of_rows(page), with_shares=True)
        return hot

    def _compare_rows(self, ids: Sequence[bytes]) -> set[bytes]:
        """Returns those for which writes meanwhile make no odds: they are equal, or their version is ahead."""
        certain = set()
        for batch in chunked(ids, self._page_size):
            keys = {packed: self._suspects.keys_of(packed) for packed in batch}
            expected: dict[bytes, Item] = {}
            for page in self._rows.fetch(list(chain.from_iterable(keys.values()))):
                parts = list(self._expectation.of_rows(page))
                self._suspects.link(part for part in parts if part[1] not in keys.get(part[0], ()))
                for packed, key, item in parts:
                    expected[packed], keys[packed] = item, [key]
            found = self._fetch(batch)
            for packed in batch:
                key, present = keys[packed][0] if keys[packed] else b"", found.get(packed)
                if drift := drift_of(packed, key, expected.get(packed), present, self._newest_version):
                    self._suspects.accuse(packed, drift)
                if not drift or has_future_version(present, self._newest_version):
                    certain.add(packed)
        return certain

    def _compare_sums(self, ids: Sequence[bytes], found: Mapping[bytes, Item]) -> None:
        for packed in ids:
            shares = self._suspects.shares_of(packed)
            content = next(shares, None)
            if content is not None and not packed.startswith(REJECTED):
                content = self._inspector.combine(chain([content], shares))
            expected = None if content is None else Item("", content)
            if drift := drift_of(packed, b"", expected, found.get(packed), self._newest_version):
                self._suspects.accuse(packed, drift)

    def _fetch(self, ids: Sequence[bytes]) -> dict[bytes, Item]:
        found: dict[bytes, Item] = {}
        for batch in chunked((unpack(packed) for packed in ids if not packed.startswith(REJECTED)), self._page_size):
            self._subject.patience.require_time()
            found |= {pack(item.id): item for item in self._inspector.fetch(batch)}
        if any(has_future_version(item, self._newest_version) for item in found.values()):
            self._newest_version = self._subject.newest_version()
        return found
