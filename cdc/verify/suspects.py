"""The items that a first look found unequal, the rows that bear on each, and what has been made of them."""

import sqlite3
from collections.abc import Collection, Iterable, Iterator

import msgspec

from cdc.verify.expectation import Part
from cdc.verify.report import Drift, DriftKind
from cdc.verify.spill import unpack

# A link ties a suspect to a key that was ever seen to map to it. Where items are shared it also holds that row's
# present share, if it has one, which is `stale` from an event of the key until the row is read again.
_TABLES = """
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


class Suspects:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.executescript(_TABLES)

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

    def link(self, parts: Iterable[Part], with_shares: bool = False) -> None:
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

    def link_drifted(self, parts: Iterable[Part]) -> None:
        statement = "INSERT OR IGNORE INTO links SELECT id, ?2, NULL, 0 FROM drift WHERE id = ?1"
        self._database.executemany(statement, (part[:2] for part in parts))

    def drifted_keys(self) -> Iterator[bytes]:
        return (key for (key,) in self._database.execute("SELECT DISTINCT key FROM drift CROSS JOIN links USING (id)"))

    def _column(self, query: str, *parameters: object) -> list[bytes]:
        return [value for (value,) in self._database.execute(query, parameters)]
