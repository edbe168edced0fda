"""Temporary SQLite files, which hold all that grows with a table."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from cdc.errors import FatalError

CACHE_KB = 4 << 10  # which also bounds a sort


def open_spill() -> sqlite3.Connection:
    """The file has no name, so it is gone however the process ends."""
    database = sqlite3.connect("")
    database.executescript(f"PRAGMA journal_mode = OFF; PRAGMA temp_store = FILE; PRAGMA cache_size = -{CACHE_KB}")
    return database


@contextmanager
def spill() -> Iterator[sqlite3.Connection]:
    """One for the length of a block, in which a full disk becomes an error with its remedy."""
    try:
        with closing(open_spill()) as database:
            yield database
    except sqlite3.OperationalError as error:
        raise FatalError(f"Cannot use a temporary file: {error}.", "Point TMPDIR at a disk with room.") from None
