"""Temporary SQLite files, which hold all that grows with a table."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Self

from cdc.errors import FatalError

CACHE_KB = 4 << 10  # which also bounds a sort
BUFFERED_KEYS = 20_000
_PUT = """
    INSERT INTO entries VALUES (?, ?, ?, ?)
    ON CONFLICT (key) DO UPDATE SET value = excluded.value, place = excluded.place, rank = excluded.rank
    WHERE excluded.rank >= rank
"""


class SpillError(FatalError):
    """A temporary file cannot be used, as when its disk is full."""

    @classmethod
    def of(cls, cause: Exception) -> Self:
        return cls(f"Cannot use a temporary file: {cause}.", "Point TMPDIR at a disk with room.")


def open_spill() -> sqlite3.Connection:
    """The file has no name, so it is gone however the process ends."""
    database = sqlite3.connect("")
    database.executescript(f"PRAGMA journal_mode = OFF; PRAGMA temp_store = FILE; PRAGMA cache_size = -{CACHE_KB}")
    return database


@contextmanager
def spill() -> Iterator[sqlite3.Connection]:
    """Opens a spill for the length of a block."""
    try:
        with closing(open_spill()) as database:
            yield database
    except sqlite3.OperationalError as error:
        raise SpillError.of(error) from None


class KeyedSpill:
    """Each key's last value, on disk. A full disk raises `SpillError`."""

    def __init__(self) -> None:
        self._database = open_spill()
        self._execute("CREATE TABLE entries (key BLOB PRIMARY KEY, value BLOB, place INTEGER, rank INTEGER)")
        self._buffered: dict[bytes, bytes | None] = {}

    def set(self, key: bytes, value: bytes | None) -> None:
        """Buffers a small value, since writing many together is several times quicker."""
        self._buffered[key] = value
        if len(self._buffered) >= BUFFERED_KEYS:
            self._flush()

    def put(self, entries: Iterable[tuple[bytes, bytes | None, int, int]]) -> None:
        """Writes entries of a key, a value, a place to sort by, and a rank. A lower rank never replaces a higher."""
        self._flush()
        self._write(entries)

    def get(self, key: bytes) -> bytes | None:
        if key in self._buffered:
            return self._buffered[key]
        found = self._execute("SELECT value FROM entries WHERE key = ?", [key]).fetchone()
        return bytes(found[0]) if found and found[0] is not None else None

    def entries(self, since: int = 0) -> Iterator[tuple[bytes, bytes | None, int]]:
        self._flush()
        return self._execute("SELECT key, value, place FROM entries WHERE place >= ? ORDER BY place", [since])

    def clear(self) -> None:
        self._buffered.clear()
        self._execute("DELETE FROM entries")

    def close(self) -> None:
        self._database.close()

    def _flush(self) -> None:
        if self._buffered:
            self._write((*entry, 0, 0) for entry in sorted(self._buffered.items()))
            self._buffered.clear()

    def _write(self, entries: Iterable[tuple[bytes, bytes | None, int, int]]) -> None:
        try:
            self._database.executemany(_PUT, entries)
        except sqlite3.OperationalError as error:
            raise SpillError.of(error) from None

    def _execute(self, statement: str, parameters: Sequence[bytes | int] = ()) -> sqlite3.Cursor:
        """Even a read can need room, for a sort or for the pages that it pushes out of the cache."""
        try:
            return self._database.execute(statement, parameters)
        except sqlite3.OperationalError as error:
            raise SpillError.of(error) from None
