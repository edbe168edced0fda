"""A sink for SQLite. Applications read `SELECT key, row FROM live_rows WHERE view = ?`, where `row` is JSON."""

import secrets
import sqlite3
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec
from pydantic import Field

from cdc import (
    Batch,
    Change,
    FatalError,
    Finding,
    Generation,
    Inspector,
    Item,
    Origin,
    Rejection,
    Schema,
    Sink,
    SinkSettings,
    TransientError,
    View,
    ViewSettings,
)
from cdc.rows import KeyText
from cdc_example.paths import FilePath

_TABLES = """
PRAGMA foreign_keys = ON;
CREATE TABLE IF NOT EXISTS generations (
    id TEXT PRIMARY KEY, view TEXT, origin BLOB, shaping BLOB, created_ms INTEGER, live INTEGER);
-- A deleted row stays as NULL, so that its version shuts out a late write.
CREATE TABLE IF NOT EXISTS items (
    generation TEXT REFERENCES generations ON DELETE CASCADE, key TEXT, version INTEGER, row TEXT,
    PRIMARY KEY (generation, key));
CREATE VIEW IF NOT EXISTS live_rows AS
    SELECT view, key, row FROM items JOIN generations ON id = generation WHERE live AND row IS NOT NULL;
"""
_APPLY = """INSERT INTO items VALUES (?, ?, ?, ?)
    ON CONFLICT DO UPDATE SET version = excluded.version, row = excluded.row WHERE excluded.version > version"""
_ITEMS = "SELECT key, CAST(row AS BLOB), version FROM items WHERE generation = ? AND row IS NOT NULL"


class SqliteSettings(SinkSettings):
    path: FilePath = Field(description="The database file, which belongs to this sink alone.")


class SqliteSink(Sink):
    Settings = SqliteSettings

    def __init__(self, pipeline: str, name: str, settings: SqliteSettings) -> None:
        super().__init__(pipeline, name, settings)
        self._settings = settings

    def check(self) -> list[Finding]:
        if (folder := self._settings.path.parent).is_dir():
            return []
        return [Finding(f"There is no folder {folder}.", "Create it.", ("path",))]

    def view(self, name: str) -> View:
        return SqliteView(self._settings.path, name, self._settings.views[name])


class SqliteView(View):
    def __init__(self, path: Path, name: str, settings: ViewSettings) -> None:
        self._path = path
        self._name = name
        self._shaping = msgspec.json.encode(settings.shaping, order="sorted")

    def generations(self) -> list[Generation]:
        if not self._path.exists():  # `cdc check` asks too, and must change nothing
            return []
        with _transaction(self._path) as database:
            return self._generations(database)

    def create(self, origin: Origin, schema: Schema, known: Collection[Generation]) -> None:
        with _transaction(self._path) as database:
            found = self._generations(database)
            if {each.id for each in found} - {each.id for each in known}:
                return  # another worker was first
            database.execute("DELETE FROM generations WHERE view = ? AND NOT live", [self._name])
            made = (secrets.token_hex(8), self._name, msgspec.json.encode(origin), self._shaping)
            database.execute(
                "INSERT INTO generations VALUES (?, ?, ?, ?, ?, ?)", [*made, time.time_ns() // 10**6, not found]
            )

    def apply(self, generation: Generation, batch: Batch) -> list[Rejection]:
        items = [(generation.id, _id(each), each.version, each.row and each.row.decode()) for each in batch.changes]
        with _transaction(self._path) as database:
            self._require(database, generation)
            batch.require_fresh()
            database.executemany(_APPLY, items)
        return []  # SQLite takes every row

    def activate(self, generation: Generation) -> None:
        with _transaction(self._path) as database:
            self._require(database, generation)
            database.execute("DELETE FROM generations WHERE view = ? AND live AND id != ?", [self._name, generation.id])
            database.execute("UPDATE generations SET live = 1 WHERE id = ?", [generation.id])

    def destroy(self) -> None:
        with _transaction(self._path) as database:
            database.execute("DELETE FROM generations WHERE view = ?", [self._name])

    def inspect(self, generation: Generation, schema: Schema) -> Inspector:
        return SqliteInspector(self._path, generation.id)

    def _generations(self, database: sqlite3.Connection) -> list[Generation]:
        query = "SELECT id, origin, created_ms, live, shaping FROM generations WHERE view = ? ORDER BY live DESC"
        return [
            Generation(
                name, name, msgspec.json.decode(origin, type=Origin), created_ms, bool(live), shaping == self._shaping
            )
            for name, origin, created_ms, live, shaping in database.execute(query, [self._name])
        ]

    def _require(self, database: sqlite3.Connection, generation: Generation) -> None:
        if all(each.id != generation.id for each in self._generations(database)):
            raise TransientError(f"This generation of {self._name} was replaced or destroyed.")


class SqliteInspector(Inspector):
    def __init__(self, path: Path, generation: str) -> None:
        self._path = path
        self._generation = generation

    def expect(self, changes: Sequence[Change]) -> list[Item | None]:
        return [Item(_id(each), each.row) if each.row else None for each in changes]

    def scan(self) -> Iterator[Sequence[Item]]:
        page = self._items("ORDER BY key LIMIT 500")
        while page:
            yield page
            page = self._items("AND key > ? ORDER BY key LIMIT 500", page[-1].id)

    def fetch(self, ids: Sequence[str]) -> Iterator[Item]:
        return iter(self._items("AND key IN (SELECT value FROM json_each(?))", msgspec.json.encode(ids).decode()))

    def mend(self, drifted: Sequence[tuple[str, Item | None]], newest_version: int) -> None:
        """The refresh that follows brings back those that should be there."""
        with _transaction(self._path) as database:
            clear = "UPDATE items SET row = NULL, version = min(version, ?) WHERE generation = ? AND key = ?"
            database.executemany(clear, [(newest_version, self._generation, key) for key, _ in drifted])

    def _items(self, clause: str, *values: str) -> list[Item]:
        with _transaction(self._path) as database:
            return [Item(*found) for found in database.execute(f"{_ITEMS} {clause}", [self._generation, *values])]


def _id(change: Change) -> str:
    return KeyText(change.schema)(change.key)


@contextmanager
def _transaction(path: Path) -> Iterator[sqlite3.Connection]:
    """Every failure of SQLite is classed here."""
    try:
        with closing(sqlite3.connect(path, isolation_level=None)) as database, database:
            database.executescript(f"{_TABLES} BEGIN IMMEDIATE;")
            yield database
    except sqlite3.OperationalError as error:  # a lock, a full disk
        raise TransientError(f"SQLite cannot use {path} now: {error}.") from None
    except sqlite3.Error as error:
        raise FatalError(f"SQLite cannot use {path}: {error}.", "Move it away, and it is filled anew.") from None
