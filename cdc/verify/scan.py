"""Reads all of the source and all of the view once, and keeps the items that differ in a temporary SQLite file."""

import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import compress, groupby
from operator import itemgetter
from typing import NamedTuple, TypeVar, cast

import msgspec
from msgspec.structs import replace

from cdc.connector import Rows
from cdc.schema import Schema
from cdc.sink import Change, Item
from cdc.verify.buckets import BucketSums
from cdc.verify.differences import REJECTED, decode_id, encode_id
from cdc.verify.report import Drift, DriftKind
from cdc.verify.target import VerifyTarget
from cdc.worker.shaping import RowShaper

T = TypeVar("T")

PAGE_ITEMS = 1000
PAGE_BYTES = 8 << 20
LONGEST_PAUSE_SECONDS = 10  # between two pages of the view

RowItem = tuple[bytes, bytes, Item]  # an item's encoded id, the key of a row, and what that row puts into the item

decode_drift = msgspec.json.Decoder(Drift).decode

_INVALID_TEXT = "The row cannot become an event: it holds text that is not valid in its encoding."

# These are appended to and sorted once, since an index would be written all over a file far larger than its cache.
# A digest is Python's hash, which has 64 bits and a key of the process's own. Where several rows make one item, as in
# a sum, each row's part of it is a contribution.
_SCAN_TABLES = """
    CREATE TABLE expected (id BLOB, key BLOB, digest INTEGER, expired INTEGER);
    CREATE TABLE contributions (id BLOB, key BLOB, content BLOB);
    CREATE TABLE found (id BLOB, digest INTEGER, expired INTEGER, version INTEGER);
"""
# A mismatch is an item with a future version, or an unexpired one that a side lacks or has with another digest.
_FIND_MISMATCHES = """
    INSERT INTO mismatches (id) SELECT id FROM (
        SELECT id, digest, 1 AS expected, expired, 0 AS future FROM expected
        UNION ALL SELECT id, digest, 0, expired, version > ? FROM found
    ) GROUP BY id
    HAVING max(future) OR NOT (
        max(expired AND NOT expected) OR min(expired)
        OR max(expected) > min(expected) AND max(digest) = min(digest)
    )
"""
# `links` records which rows have been seen to make each mismatched item, and what each puts into it now, if anything.
# `fetched` has the items that are being judged, and `earlier` what their rows put into them while they were fetched.
_MISMATCH_TABLES = """
    CREATE TABLE mismatches (id BLOB PRIMARY KEY, checked INTEGER DEFAULT 0) WITHOUT ROWID;
    CREATE TABLE links (id BLOB, key BLOB, content BLOB, expired INTEGER, PRIMARY KEY (id, key)) WITHOUT ROWID;
    CREATE TABLE fetched (id BLOB PRIMARY KEY, content BLOB, version INTEGER, expired INTEGER);
    CREATE TABLE earlier (id BLOB, key BLOB, content BLOB, expired INTEGER);
    CREATE INDEX earlier_by_id ON earlier (id);
    CREATE TABLE drift (id BLOB UNIQUE, kind TEXT, entry BLOB);
    CREATE TABLE reasons (key BLOB PRIMARY KEY, reason TEXT);
"""
_LINK = "INTO links SELECT id, ?2, ?3, ?4 FROM mismatches WHERE id = ?1 AND NOT checked"
# Through a table, since a query must not see the rows that are replaced while it runs.
_EXPLAIN = """
    CREATE TABLE explained AS
    SELECT id, entry, min(reason) FROM reasons CROSS JOIN links USING (key) CROSS JOIN drift USING (id) GROUP BY id
"""


class ExpectedPage(NamedTuple):
    """What a page of rows should put into a view."""

    keys: list[bytes]  # of the row that makes each item
    items: list[Item]
    rejected: list[RowItem]

    def row_items(self) -> Iterator[RowItem]:
        yield from ((encode_id(item.id), key, item) for key, item in zip(self.keys, self.items, strict=True))
        yield from self.rejected


class ExpectedItems:
    """Works out what rows of one schema should put into a view, with the worker's shaping and the sink's own code."""

    def __init__(self, target: VerifyTarget, schema: Schema) -> None:
        self._schema = schema
        self._require_time = target.timeout.require_time
        self._shaper = RowShaper(target.plan.shape, target.pipeline.folder)
        self.inspector = target.view.inspect(target.generation, self._shaper.schema(schema))

    def of_rows(self, page: Mapping[bytes, bytes | None]) -> Iterator[RowItem]:
        return self.of_page(page).row_items()

    def of_upserts(self, changes: Sequence[Change]) -> Iterator[RowItem]:
        return self._of_changes(changes).row_items()

    def of_page(self, page: Mapping[bytes, bytes | None]) -> ExpectedPage:
        schema = self._schema
        changes = [Change(key, 0, row, schema, 0, 0) for key, row in page.items() if row is not None]
        expected = self._of_changes(changes)
        if len(changes) < len(page):
            expected.rejected.extend(_rejected(key, _INVALID_TEXT) for key, row in page.items() if row is None)
        return expected

    def _of_changes(self, changes: Sequence[Change]) -> ExpectedPage:
        shaped, rejections = self._shaper.apply(changes, self._require_time)
        kept = [change for change in shaped if change.row is not None]
        items, rejected = self.inspector.expect(kept), []
        if not rejections and len(items) == len(kept) and all(items):
            return ExpectedPage([change.key for change in kept], cast(list[Item], items), [])
        for change in (change for change, item in zip(kept, items, strict=True) if item is None):
            if reason := self.inspector.why_rejected(change):
                rejected.append(_rejected(change.key, reason))
        rejected += (_rejected(each.change.key, each.reason) for each in rejections)
        return ExpectedPage([change.key for change in compress(kept, items)], list(filter(None, items)), rejected)


def _rejected(key: bytes, reason: str) -> RowItem:
    return REJECTED + key, key, Item("", reason.encode(errors="backslashreplace"))


def _pages(scan: Iterable[T]) -> Generator[T, None, None]:
    """Closing it closes the scan, if that is a generator."""
    yield from scan


class FullScan:
    """Keeps a digest of every item as it should be and as it is, and fills the tables of `Mismatches` from those."""

    def __init__(self, database: sqlite3.Connection, target: VerifyTarget, expected: ExpectedItems) -> None:
        self.rows = 0
        self.page_size = PAGE_ITEMS  # how many items of the largest size seen may be held at once
        self._database = database
        self._target = target
        self._expected = expected
        self._inspector = expected.inspector
        database.executescript(_SCAN_TABLES)

    def read_both_sides(self, rows: Rows, show: Callable[[int, int], None]) -> None:
        """Takes pages of the two in turn, so that a store which reads ahead works while the source is read.

        Once the source is slow, the rest of the view is read at once, before the store's cursor can expire.

        Progress is shown in rows. Each counts half when it is read from the source, and half from the view.
        """
        sums = None if self._inspector.shared else BucketSums(self._database)  # a sum's digest needs all its rows
        estimate, items, last_read = rows.estimate(), 0, time.monotonic()
        with closing(_pages(self._inspector.scan())) as found, closing(_pages(rows.scan())) as pages:
            for page in pages:
                is_slow = time.monotonic() - last_read > LONGEST_PAUSE_SECONDS
                while sums and self.rows and (is_slow or items < self.rows) and (some := next(found, None)) is not None:
                    items += self._take_found(some, sums)
                    last_read = time.monotonic()
                self._take_rows(page, sums)
                show((self.rows + min(items, self.rows)) // 2, estimate and max(estimate, self.rows))
            for some in found:
                items += self._take_found(some, sums)
                show((self.rows + min(items, self.rows)) // 2, self.rows)
        if sums and sums.find_suspects(self._target.version_to_judge(sums.highest_version)):
            insert = self._database.executemany
            insert("INSERT INTO expected (id, digest, expired, key) VALUES (?, ?, ?, ?)", sums.suspects_expected())
            insert("INSERT INTO found (id, digest, expired, version) VALUES (?, ?, ?, ?)", sums.suspects_found())

    def add_expected(self, expected: Sequence[RowItem]) -> None:
        """With `add_found`, this compares part of a view. The two may be called in any order."""
        self._fit_page_size(item for _, _, item in expected)
        if self._inspector.shared:
            contributions = [(item_id, key, item.content) for item_id, key, item in expected]
            self._database.executemany("INSERT INTO contributions VALUES (?, ?, ?)", contributions)
        else:
            digests = [(item_id, key, hash(item.content), +item.expired) for item_id, key, item in expected]
            self._database.executemany("INSERT INTO expected VALUES (?, ?, ?, ?)", digests)

    def add_found(self, found: Sequence[Item]) -> None:
        self._fit_page_size(found)
        seen = [(encode_id(item.id), hash(item.content), +item.expired, item.version or 0) for item in found]
        self._database.executemany("INSERT INTO found VALUES (?, ?, ?, ?)", seen)

    def find_mismatches(self) -> bool:
        """Returns whether there is any."""
        self._combine_contributions()
        execute = self._database.execute
        [highest] = execute("SELECT coalesce(max(version), 0) FROM found").fetchone()
        if not execute(_FIND_MISMATCHES, [self._target.version_to_judge(highest)]).rowcount:
            return False
        links = "id, key, content, 0 FROM contributions" if self._inspector.shared else "id, key, NULL, 0 FROM expected"
        execute(f"INSERT OR REPLACE INTO links SELECT {links} WHERE id IN (SELECT id FROM mismatches) ORDER BY 1, 2")
        execute("CREATE INDEX links_by_key ON links (key)")
        return True

    def count_expected(self) -> int:
        """How many items the rows from `add_expected` make. Call it after `find_mismatches`."""
        return int(self._database.execute("SELECT count(*) FROM expected WHERE id < ?", [REJECTED]).fetchone()[0])

    def _take_rows(self, page: Mapping[bytes, bytes | None], sums: BucketSums | None) -> None:
        self._target.timeout.require_time()
        expected = self._expected.of_page(page)
        if sums:
            self._fit_page_size(expected.items)
            sums.add_expected(expected.keys, expected.items)
        self.add_expected(expected.rejected if sums else list(expected.row_items()))
        self.rows += len(page)

    def _take_found(self, found: Sequence[Item], sums: BucketSums | None) -> int:
        self._target.timeout.require_time()
        if sums:
            self._fit_page_size(found)
            sums.add_found(found)
        else:
            self.add_found(found)
        return len(found)

    def _fit_page_size(self, items: Iterable[Item]) -> None:
        if largest := max(map(len, [item.content for item in items]), default=0):
            self.page_size = max(1, min(self.page_size, PAGE_BYTES // largest))

    def _combine_contributions(self) -> None:
        groups = groupby(self._database.execute("SELECT id, content FROM contributions ORDER BY id"), itemgetter(0))
        digests = (
            (item_id, 0 if item_id.startswith(REJECTED) else hash(self._inspector.combine(map(itemgetter(1), group))))
            for item_id, group in groups
        )
        self._database.executemany("INSERT INTO expected VALUES (?, NULL, ?, 0)", digests)


class Mismatches:
    """The items that differed in the scan, the keys of the rows behind each, and which have turned out to be drift."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.executescript(_MISMATCH_TABLES)

    def unchecked(self, size: int) -> Iterator[list[bytes]]:
        query, start = "SELECT id FROM mismatches WHERE id >= ? AND NOT checked ORDER BY id LIMIT ?", b""
        while ids := list(self._column(query, start, size)):
            yield ids
            start = ids[-1] + b"\0"

    def count_unchecked(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM mismatches WHERE NOT checked").fetchone()[0])

    def mark_checked(self, item_id: bytes, drift: Drift | None) -> None:
        self._database.execute("UPDATE mismatches SET checked = 1 WHERE id = ?", [item_id])
        if drift:
            self._record_drift(item_id, drift)

    def add_too_hot(self, ids: Iterable[bytes]) -> None:
        statement = "REPLACE INTO mismatches SELECT ?1, 0 WHERE NOT EXISTS (SELECT 1 FROM drift WHERE id = ?1)"
        self._database.executemany(statement, zip(ids))

    def set_rows(self, keys: Iterable[bytes], items: Iterable[RowItem]) -> None:
        """Records that the rows with these keys now make these items, and no others."""
        self._database.executemany("UPDATE links SET content = NULL WHERE key = ?", zip(keys))
        links = ((item_id, key, item.content, +item.expired) for item_id, key, item in items)
        self._database.executemany(f"REPLACE {_LINK}", links)

    def supersede_rows(self, keys: Collection[bytes], items: Sequence[RowItem]) -> None:
        """Works like `set_rows`, for changes that the fetched items may or may not have had yet."""
        self._database.executemany(f"INSERT OR IGNORE {_LINK}", ((*each[:2], None, 0) for each in items))
        self._database.executemany("INSERT INTO earlier SELECT * FROM links WHERE key = ?", zip(keys))
        self.set_rows(keys, items)

    def set_fetched(self, items: Iterable[Item]) -> None:
        self._database.executescript("DELETE FROM fetched; DELETE FROM earlier")
        found = ((encode_id(item.id), item.content, item.version, +item.expired) for item in items)
        self._database.executemany("REPLACE INTO fetched VALUES (?, ?, ?, ?)", found)

    def fetched(self, item_id: bytes) -> Item | None:
        query = "SELECT content, version, expired FROM fetched WHERE id = ?"
        found = self._database.execute(query, [item_id]).fetchone()
        return Item(decode_id(item_id), found[0], found[1], bool(found[2])) if found else None

    def row_states(self, item_id: bytes) -> Iterator[tuple[bytes, list[Item | None]]]:
        """Yields the key of each row behind an item, with all that it has put into the item since that was fetched."""
        earlier: dict[bytes, list[Item | None]] = defaultdict(list)
        query = "SELECT key, content, expired FROM {} WHERE id = ?"
        for key, *state in self._database.execute(query.format("earlier") + " ORDER BY rowid", [item_id]):
            earlier[key].append(_state(*state))
        for key, *state in self._database.execute(query.format("links"), [item_id]):
            yield key, [*earlier.get(key, ()), _state(*state)]

    def link_drifted(self, items: Iterable[RowItem]) -> None:
        statement = "INSERT OR IGNORE INTO links SELECT id, ?2, NULL, 0 FROM drift WHERE id = ?1"
        self._database.executemany(statement, (each[:2] for each in items))

    def keys_of(self, item_id: bytes) -> list[bytes]:
        return list(self._column("SELECT key FROM links WHERE id = ?", item_id))

    def drop_drift(self, ids: Iterable[bytes]) -> None:
        """The ids may come from a reading of `drift` that is under way."""
        self._database.executemany("DELETE FROM drift WHERE id = ?", zip(ids))

    def drop_drift_of(self, keys: Iterable[bytes]) -> None:
        self._database.executemany("DELETE FROM drift WHERE id IN (SELECT id FROM links WHERE key = ?)", zip(keys))

    def add_reasons(self, by_key: Iterable[tuple[bytes, str]]) -> None:
        """Attaches each key's reason to its drifted items, unless they have a reason already."""
        self._database.executemany("REPLACE INTO reasons VALUES (?, ?)", by_key)
        self._database.execute("DROP TABLE IF EXISTS explained")
        self._database.execute(_EXPLAIN)
        for item_id, entry, reason in self._database.execute("SELECT * FROM explained"):
            drift = decode_drift(entry)
            self._record_drift(item_id, replace(drift, reason=drift.reason or reason))

    def has_drift(self, kind: DriftKind | None = None) -> bool:
        return bool(list(self._column("SELECT id FROM drift WHERE kind = coalesce(?, kind) LIMIT 1", kind)))

    def drift(self) -> Iterator[tuple[bytes, str, bytes]]:
        return self._database.execute("SELECT id, kind, entry FROM drift")

    def drifted_items(self) -> Iterator[tuple[str, DriftKind]]:
        """Yields each drifted item's id in the view, and its kind. A rejected row makes no item."""
        found = self._database.execute("SELECT id, kind FROM drift WHERE kind != 'rejected'")
        return ((decode_id(item_id), kind) for item_id, kind in found)

    def links_of_drift(self) -> Iterator[tuple[bytes, bytes | None]]:
        """Yields the id of each drifted item with each key of its rows, or with None if no row is known."""
        return self._database.execute("SELECT id, key FROM drift LEFT JOIN links USING (id)")

    def drifted_keys(self) -> Iterator[bytes]:
        return self._column("SELECT DISTINCT key FROM drift CROSS JOIN links USING (id)")

    def _record_drift(self, item_id: bytes, drift: Drift) -> None:
        self._database.execute("REPLACE INTO drift VALUES (?, ?, ?)", (item_id, drift.kind, msgspec.json.encode(drift)))

    def _column(self, query: str, *parameters: object) -> Iterator[bytes]:
        return (value for (value,) in self._database.execute(query, parameters))


def _state(content: bytes | None, expired: int) -> Item | None:
    return None if content is None else Item("", content, expired=bool(expired))
