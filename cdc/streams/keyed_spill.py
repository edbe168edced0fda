"""Each key's last value, on disk, so that no size of topic fills the memory."""

import sqlite3
from collections.abc import Iterable, Iterator

_PUT = """
    INSERT INTO entries VALUES (?, ?, ?, ?)
    ON CONFLICT (key) DO UPDATE SET value = excluded.value, place = excluded.place, rank = excluded.rank
    WHERE excluded.rank >= rank
"""

Entry = tuple[bytes, bytes | None, int]  # a key, its value, and where that was found


class KeyedSpill:
    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # a temporary file, gone however the process ends
        self._database.execute("PRAGMA journal_mode = OFF")
        self._database.execute("CREATE TABLE entries (key BLOB PRIMARY KEY, value BLOB, place INTEGER, rank INTEGER)")

    def put(self, entries: Iterable[tuple[bytes, bytes | None, int, int]]) -> None:
        """Each has a rank as well. A value gives way only to one of the same rank or a higher."""
        self._database.executemany(_PUT, entries)

    def get(self, key: bytes) -> bytes | None:
        found = self._database.execute("SELECT value FROM entries WHERE key = ?", [key]).fetchone()
        return bytes(found[0]) if found and found[0] is not None else None

    def entries(self, since: int = 0) -> Iterator[Entry]:
        return self._database.execute("SELECT key, value, place FROM entries WHERE place >= ? ORDER BY place", [since])

    def clear(self) -> None:
        self._database.execute("DELETE FROM entries")

    def close(self) -> None:
        self._database.close()
