"""All of the source and all of the view, kept as digests. What differs is only a suspect."""

import sqlite3
from collections.abc import Callable
from itertools import groupby
from operator import itemgetter

from cdc.connector import Rows
from cdc.verify.expectation import REJECTED, Expectation
from cdc.verify.spill import pack
from cdc.verify.subject import Subject

PAGE_ITEMS = 1000
PAGE_BYTES = 8 << 20

# Appended to and sorted once, since an index would be written at random places of a file far larger than its cache.
# A digest is Python's hash, which has 64 bits and a key of the process's own.
_TABLES = """
    CREATE TABLE expected (id BLOB, key BLOB, digest INTEGER, expired INTEGER);
    CREATE TABLE shares (id BLOB, key BLOB, content BLOB);
    CREATE TABLE found (id BLOB, digest INTEGER, expired INTEGER, version INTEGER);
"""
_SUSPECTS = """
    SELECT id FROM (
        SELECT id, digest, 1 AS expected, expired, 0 AS ahead FROM expected
        UNION ALL SELECT id, digest, 0, expired, version > ? FROM found
    ) GROUP BY id
    HAVING max(ahead) OR NOT (
        max(expired AND NOT expected) OR min(expired)
        OR max(expected) > min(expected) AND max(digest) = min(digest)
    )
"""


class FirstLook:
    def __init__(self, database: sqlite3.Connection, subject: Subject, expectation: Expectation) -> None:
        self.rows = 0
        self._largest = 1
        self._database = database
        self._subject = subject
        self._expectation = expectation
        self._inspector = expectation.inspector
        database.executescript(_TABLES)

    @property
    def page_size(self) -> int:
        """How many items may be held at once."""
        return max(1, min(PAGE_ITEMS, PAGE_BYTES // self._largest))

    def scan(self, rows: Rows, show: Callable[[int, int], None]) -> None:
        """Progress is shown in rows. Each counts half when it is read from the source, and half from the view."""
        estimate, items = rows.estimate(), 0
        for page in rows.scan():
            self._subject.patience.require_time()
            parts = list(self._expectation.of_rows(page))
            self._largest = max(self._largest, max((len(item.content) for _, _, item in parts), default=0))
            if self._inspector.shared:
                shares = [(packed, key, item.content) for packed, key, item in parts]
                self._database.executemany("INSERT INTO shares VALUES (?, ?, ?)", shares)
            else:
                digests = [(packed, key, hash(item.content), +item.expired) for packed, key, item in parts]
                self._database.executemany("INSERT INTO expected VALUES (?, ?, ?, ?)", digests)
            self.rows += len(page)
            show(self.rows // 2, estimate and max(estimate, self.rows))
        self._fold_shares()
        for found in self._inspector.scan():
            self._subject.patience.require_time()
            self._largest = max(self._largest, max((len(item.content) for item in found), default=0))
            seen = [(pack(item.id), hash(item.content), +item.expired, item.version or 0) for item in found]
            self._database.executemany("INSERT INTO found VALUES (?, ?, ?, ?)", seen)
            items += len(found)
            show((self.rows + min(items, self.rows)) // 2, self.rows)

    def name_suspects(self) -> bool:
        """Fill the tables of `Suspects`, and say whether there is any."""
        execute, newest = self._database.execute, self._subject.newest_version(settled=True)
        if not execute(f"INSERT INTO suspects (id) {_SUSPECTS}", [newest]).rowcount:
            return False
        parts = "id, key, content, 0 FROM shares" if self._inspector.shared else "id, key, NULL, 0 FROM expected"
        execute(f"INSERT OR REPLACE INTO links SELECT {parts} WHERE id IN (SELECT id FROM suspects) ORDER BY 1, 2")
        return True

    def _fold_shares(self) -> None:
        groups = groupby(self._database.execute("SELECT id, content FROM shares ORDER BY id"), itemgetter(0))
        digests = (
            (packed, 0 if packed.startswith(REJECTED) else hash(self._inspector.combine(map(itemgetter(1), shares))))
            for packed, shares in groups
        )
        self._database.executemany("INSERT INTO expected VALUES (?, NULL, ?, 0)", digests)
