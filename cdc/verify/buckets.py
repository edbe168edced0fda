"""Clears most items of a scan by sums of their digests, so that only the rest are compared one by one."""

import marshal
import sqlite3
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any, Literal

from cdc.sink import Item
from cdc.verify.differences import encode_id

BUCKETS = 1 << 16

_Side = Literal[1, -1]
_EXPECTED: _Side = 1
_FOUND: _Side = -1


class BucketSums:
    """Puts each item into a bucket by its id. One whose two sides have the same sum holds no mismatch.

    An item adds the product of two hashes, of its id and of its content, so that swapping contents changes the sum
    too. Each is Python's hash, which has 64 bits and a key of the process's own. The pages wait in `database`.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self.highest_version = 0
        self._database = database
        self._sums = [0] * BUCKETS  # what is expected, less what is found
        self._suspect: set[int] = set()
        database.execute("CREATE TABLE pages (side INTEGER, highest_version INTEGER, columns BLOB)")

    def add_expected(self, keys: Sequence[bytes], items: Sequence[Item]) -> None:
        self._add(_EXPECTED, items, keys, 0)

    def add_found(self, items: Sequence[Item]) -> None:
        versions = [item.version or 0 for item in items]
        highest = max(versions, default=0)
        self.highest_version = max(self.highest_version, highest)
        self._add(_FOUND, items, versions, highest)

    def find_suspects(self, newest_version: int) -> bool:
        """Suspects each bucket whose sums differ, or that has an expired item or a future version. Is there any?"""
        if any(self._sums):
            self._suspect.update(compress(range(BUCKETS), self._sums))
        for (page,) in self._database.execute("SELECT columns FROM pages WHERE highest_version > ?", [newest_version]):
            ids, _, _, versions = marshal.loads(page)
            self._suspect.update(hash(each) % BUCKETS for each in compress(ids, map(newest_version.__lt__, versions)))
        return bool(self._suspect)

    def suspects_expected(self) -> Iterator[tuple[bytes, int, int, bytes]]:
        """Yields the encoded id, the digest, whether it has expired, and the key of its row."""
        return self._suspects(_EXPECTED)

    def suspects_found(self) -> Iterator[tuple[bytes, int, int, int]]:
        """Yields the encoded id, the digest, whether it has expired, and its version."""
        return self._suspects(_FOUND)

    def _add(self, side: _Side, items: Sequence[Item], details: Sequence[object], highest_version: int) -> None:
        ids, digests = [item.id for item in items], [hash(item.content) for item in items]
        sums, expired = self._sums, [item.expired for item in items]
        for weight, digest in zip(map(hash, ids), digests, strict=True):
            sums[weight % BUCKETS] += (weight | 1) * (digest | 1) * side  # never by 0, which is the hash of ""
        self._suspect.update(hash(each) % BUCKETS for each in compress(ids, expired))
        page = marshal.dumps((ids, digests, expired, list(details)), 2)  # a later version looks for shared objects
        self._database.execute("INSERT INTO pages VALUES (?, ?, ?)", (side, highest_version, page))

    def _suspects(self, side: _Side) -> Iterator[tuple[bytes, int, int, Any]]:
        for (page,) in self._database.execute("SELECT columns FROM pages WHERE side = ?", [side]):
            columns = marshal.loads(page)
            chosen = [hash(each) % BUCKETS in self._suspect for each in columns[0]]
            for item_id, digest, expired, detail in compress(zip(*columns, strict=True), chosen):
                yield encode_id(item_id), digest, +expired, detail
