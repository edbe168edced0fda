"""Temporary SQLite files, which hold all that grows with the table."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from cdc.errors import FatalError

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
