"""Clears most items of a scan by sums of their digests, so that only the rest are compared one by one."""

import marshal
import sqlite3
from collections.abc import Iterator, Sequence
from itertools import compress
from operator import mul
from typing import Any

from cdc.sink import Item
from cdc.verify.differences import encode_id

BUCKETS = 1 << 16
_EXPECTED, _FOUND = 1, -1  # the sign of each side in a sum


class BucketSums:
    """Sums what is expected, less what is found. Unless that is 0, it sums again by buckets of ids to find the cause.

    An item adds the product of two hashes, of its id and of its content, so that swapping contents changes the sum
    too. Each is Python's hash, which has 64 bits and a key of the process's own. It is taken of bytes, since texts
    of different widths, such as "ab" and "扡", have the same hash under any key. The pages wait in `database`.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self.highest_version = 0
        self._database = database
        self._total = 0
        self._is_conclusive = True  # whether a total of 0 would clear every item
        self._suspect: set[int] = set()
        database.execute("CREATE TABLE pages (side INTEGER, columns BLOB)")

    def add_expected(self, keys: list[bytes], items: Sequence[Item]) -> None:
        self._add(_EXPECTED, items, keys)

    def add_found(self, items: Sequence[Item]) -> None:
        versions = [item.version or 0 for item in items]
        self.highest_version = max(self.highest_version, max(versions, default=0))
        self._add(_FOUND, items, versions)

    def find_suspects(self, newest_version: int) -> bool:
        """Suspects each bucket whose sum is not 0, or that has an expired item or a future version. Is there any?"""
        if self._total == 0 and self._is_conclusive and self.highest_version <= newest_version:
            return False
        sums = [0] * BUCKETS
        for side in (_EXPECTED, _FOUND):
            for ids, digests, expired, details in self._pages(side):
                for weight, digest in zip(map(hash, ids), digests, strict=True):
                    sums[weight % BUCKETS] += (weight | 1) * (digest | 1) * side
                future = compress(ids, map(newest_version.__lt__, details)) if side == _FOUND else ()
                self._suspect.update(hash(each) % BUCKETS for each in (*compress(ids, expired), *future))
        self._suspect.update(compress(range(BUCKETS), sums))
        return bool(self._suspect)

    def suspects_expected(self) -> Iterator[tuple[bytes, int, int, bytes]]:
        """Yields the encoded id, the digest, whether it has expired, and the key of its row."""
        return self._suspects(_EXPECTED)

    def suspects_found(self) -> Iterator[tuple[bytes, int, int, int]]:
        """Yields the encoded id, the digest, whether it has expired, and its version."""
        return self._suspects(_FOUND)

    def _add(self, side: int, items: Sequence[Item], details: list[Any]) -> None:
        try:
            ids = list(map(str.encode, [item.id for item in items]))
        except UnicodeEncodeError:
            ids = [encode_id(item.id) for item in items]
        digests, expired = list(map(hash, [item.content for item in items])), [item.expired for item in items]
        self._total += side * sum(map(mul, map(hash, ids), digests))
        self._is_conclusive &= all(ids) and all(digests) and not any(expired)  # the hash of no bytes is 0
        page = marshal.dumps((ids, digests, expired, details), 2)  # a later version looks for shared objects
        self._database.execute("INSERT INTO pages VALUES (?, ?)", (side, page))

    def _pages(self, side: int) -> Iterator[tuple[list[bytes], list[int], list[bool], list[Any]]]:
        pages = self._database.execute("SELECT columns FROM pages WHERE side = ?", [side])
        return (marshal.loads(page) for (page,) in pages)

    def _suspects(self, side: int) -> Iterator[tuple[bytes, int, int, Any]]:
        for columns in self._pages(side):
            chosen = [hash(each) % BUCKETS in self._suspect for each in columns[0]]
            for item_id, digest, expired, detail in compress(zip(*columns, strict=True), chosen):
                yield item_id, digest, +expired, detail
