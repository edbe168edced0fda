"""Reads all of the source and all of the view, and lists the items that differ."""

import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import groupby
from operator import itemgetter

import msgspec

from cdc.connector import Rows
from cdc.errors import FatalError
from cdc.schema import Schema
from cdc.sink import Change, Inspector, Item
from cdc.verify.report import Drift, DriftKind
from cdc.verify.target import VerifyTarget
from cdc.worker.shaping import RowShaper

# JOINED: Temporary SQLite files, which hold all that grows with the table.

CACHE_KB = 4 << 10  # which also bounds a sort


@contextmanager
def spill() -> Iterator[sqlite3.Connection]:
    """The file has no name, so it is gone however the process ends."""
    try:
        with closing(sqlite3.connect("")) as database:
            database.executescript(
                f"PRAGMA journal_mode = OFF; PRAGMA temp_store = FILE; PRAGMA cache_size = -{CACHE_KB}"
            )
            yield database
    except sqlite3.OperationalError as error:
        raise FatalError(f"Cannot use a temporary file: {error}.", "Point TMPDIR at a disk with room.") from None


def pack(item_id: str) -> bytes:
    """An id as it is stored. A stray key need not be UTF-8, and SQLite's text must."""
    return item_id.encode(errors="surrogatepass")


def unpack(packed: bytes) -> str:
    return packed.decode(errors="surrogatepass")


# JOINED: What rows should put into a view: by its own shaping, and its own sink's arithmetic.

# A row that makes no item is tracked under an id of its own, with the reason as content. No UTF-8 has this byte.
REJECTED = b"\xff"
_NO_EVENT = "The row can become no event: it holds text that is not valid in its encoding."

RowItem = tuple[bytes, bytes, Item]  # a packed id, and the key of a row with what it puts there


class ExpectedItems:
    """For rows of one schema."""

    def __init__(self, subject: VerifyTarget, schema: Schema) -> None:
        self.schema = schema
        self._shape = RowShaper(subject.plan.shape, subject.pipeline.folder)
        self.inspector: Inspector = subject.view.inspect(subject.generation, self._shape.schema(schema))

    def of_rows(self, page: Mapping[bytes, bytes | None]) -> Iterator[RowItem]:
        schema = self.schema
        changes = [Change(key, 0, row, schema, 0, 0) for key, row in page.items() if row is not None]
        yield from self.of_upserts(changes)
        if len(changes) < len(page):
            yield from (_rejected(key, _NO_EVENT) for key, row in page.items() if row is None)

    def of_upserts(self, changes: Sequence[Change]) -> Iterator[RowItem]:
        shaped, rejections = self._shape.apply(changes)
        kept = [change for change in shaped if change.row is not None]
        for change, item in zip(kept, self.inspector.expect(kept), strict=True):
            if item is not None:
                yield pack(item.id), change.key, item
            elif reason := self.inspector.why_rejected(change):
                yield _rejected(change.key, reason)
        for rejection in rejections:
            yield _rejected(rejection.change.key, rejection.reason)


def _rejected(key: bytes, reason: str) -> RowItem:
    return REJECTED + key, key, Item("", reason.encode(errors="backslashreplace"))


# JOINED: All of the source and all of the view, kept as digests. What differs is only a suspect.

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


class FullScan:
    def __init__(self, database: sqlite3.Connection, subject: VerifyTarget, expectation: ExpectedItems) -> None:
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


# JOINED: The items that a first look found unequal, the rows that bear on each, and what has been made of them.

# A link ties a suspect to a key that was ever seen to map to it. Where items are shared it also holds that row's
# present share, if it has one, which is `stale` from an event of the key until the row is read again.
_MISMATCH_TABLES = """
    CREATE TABLE suspects (id BLOB PRIMARY KEY, judged INTEGER DEFAULT 0) WITHOUT ROWID;
    CREATE TABLE links (id BLOB, key BLOB, share BLOB, stale INTEGER, PRIMARY KEY (id, key)) WITHOUT ROWID;
    CREATE TABLE drift (id BLOB UNIQUE, kind TEXT, entry BLOB);
"""
_INDEXES = """
    CREATE INDEX links_by_key ON links (key);
    CREATE INDEX stale_links ON links (key) WHERE stale;
"""
_LINK = """
    INSERT INTO links SELECT id, ?2, ?3, 0 FROM suspects WHERE id = ?1 AND NOT judged
    ON CONFLICT (id, key) DO UPDATE SET share = excluded.share WHERE excluded.share IS NOT NULL
"""


class Mismatches:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.executescript(_MISMATCH_TABLES)

    def index(self) -> None:
        """Once the first look has filled the tables."""
        self._database.executescript(_INDEXES)

    def unjudged(self, size: int) -> Iterator[list[bytes]]:
        query = "SELECT id FROM suspects WHERE id >= ? AND NOT judged ORDER BY id LIMIT ?"
        start = b""
        while ids := self._column(query, start, size):
            yield ids
            start = ids[-1] + b"\0"

    def count_unjudged(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM suspects WHERE NOT judged").fetchone()[0])

    def link(self, parts: Iterable[RowItem], with_shares: bool = False) -> None:
        self._database.executemany(
            _LINK, ((packed, key, item.content if with_shares else None) for packed, key, item in parts)
        )

    def keys_of(self, packed: bytes) -> list[bytes]:
        return self._column("SELECT key FROM links WHERE id = ?", packed)

    def ids_of(self, key: bytes) -> list[bytes]:
        return self._column("SELECT id FROM links WHERE key = ?", key)

    def shares_of(self, packed: bytes) -> Iterator[bytes]:
        shares = self._database.execute("SELECT share FROM links WHERE id = ? AND share IS NOT NULL", [packed])
        return (share for (share,) in shares)

    def outdate(self, keys: Iterable[bytes]) -> None:
        self._database.executemany("UPDATE links SET share = NULL, stale = 1 WHERE key = ?", zip(keys))

    def take_outdated(self, size: int) -> Iterator[list[bytes]]:
        """Keys whose shares the caller must now read again."""
        while keys := self._column("SELECT DISTINCT key FROM links INDEXED BY stale_links WHERE stale LIMIT ?", size):
            self._database.executemany("UPDATE links SET stale = 0 WHERE key = ?", zip(keys))
            yield keys

    def accuse(self, packed: bytes, drift: Drift) -> None:
        """It counts only once the suspect is judged."""
        self._database.execute("REPLACE INTO drift VALUES (?, ?, ?)", (packed, drift.kind, msgspec.json.encode(drift)))

    def settle(self, looked_at: Iterable[bytes], hot: Collection[bytes]) -> None:
        self._database.executemany("DELETE FROM drift WHERE id = ?", zip(hot))
        judged = (packed for packed in looked_at if packed not in hot)
        self._database.executemany("UPDATE suspects SET judged = 1 WHERE id = ?", zip(judged))

    def leave_unjudged(self, ids: Iterable[bytes]) -> None:
        """Unless they have drifted."""
        statement = "REPLACE INTO suspects SELECT ?1, 0 WHERE NOT EXISTS (SELECT 1 FROM drift WHERE id = ?1)"
        self._database.executemany(statement, zip(ids))

    def drop_drift_of(self, keys: Iterable[bytes]) -> None:
        self._database.executemany("DELETE FROM drift WHERE id IN (SELECT id FROM links WHERE key = ?)", zip(keys))

    def drop_accusations(self) -> None:
        """Those of a look that was cut short."""
        self._database.execute("DELETE FROM drift WHERE id IN (SELECT id FROM suspects WHERE NOT judged)")

    def drift(self) -> Iterator[tuple[bytes, str, bytes]]:
        """Each one's id, kind and JSON."""
        return self._database.execute("SELECT id, kind, entry FROM drift")

    def drifted_items(self) -> Iterator[tuple[str, DriftKind]]:
        """Each one's id in the view, and its kind. A rejected row makes no item."""
        found = self._database.execute("SELECT id, kind FROM drift WHERE kind != 'rejected'")
        return ((unpack(packed), kind) for packed, kind in found)

    def has_drift(self, kind: DriftKind | None = None) -> bool:
        return bool(self._column("SELECT id FROM drift WHERE kind = coalesce(?, kind) LIMIT 1", kind))

    def link_drifted(self, parts: Iterable[RowItem]) -> None:
        statement = "INSERT OR IGNORE INTO links SELECT id, ?2, NULL, 0 FROM drift WHERE id = ?1"
        self._database.executemany(statement, (part[:2] for part in parts))

    def drifted_keys(self) -> Iterator[bytes]:
        return (key for (key,) in self._database.execute("SELECT DISTINCT key FROM drift CROSS JOIN links USING (id)"))

    def _column(self, query: str, *parameters: object) -> list[bytes]:
        return [value for (value,) in self._database.execute(query, parameters)]
