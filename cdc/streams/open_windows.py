"""Sets `final` in the rows of a window that follows its table. Flink cannot: its timers take no retractions."""

import sqlite3
from collections.abc import Generator, Iterator
from contextlib import closing

import msgspec

from cdc.errors import TransientError
from cdc.log import topics
from cdc.log.clients import Kafka
from cdc.log.records import read_spans
from cdc.streams.input_values import microseconds
from cdc.streams.position import Finality
from cdc.streams.source import open_event

PAGE_ROWS = 500
_OPEN, _FINAL = b'"final":false}', b'"final":true}'  # it is the last column
_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE results (key BLOB PRIMARY KEY, row BLOB, end_ms INTEGER, by_this_run INTEGER);
    CREATE INDEX open_results ON results (end_ms) WHERE end_ms IS NOT NULL;
"""
_PUT = """
    INSERT INTO results VALUES (?1, ?2, ?3, ?4)
    ON CONFLICT (key) DO UPDATE SET row = ?2, end_ms = ?3, by_this_run = ?4 WHERE ?4 >= by_this_run
"""


class _Bounds(msgspec.Struct):
    window_end: str


_decode_bounds = msgspec.json.Decoder(_Bounds).decode


def end_of(row: bytes) -> int:
    return microseconds(_decode_bounds(row).window_end) // 1000


class OpenWindows:
    """The results that are not final. Those of an earlier run are read from their topic when the first is due."""

    def __init__(self, kafka: Kafka, topic: str, finality: Finality) -> None:
        self._finality = finality
        self._database = sqlite3.connect("")  # a temporary file, gone however the process ends
        self._database.executescript(_TABLES)
        if (found := topics.find(kafka, topic)) is None:
            raise TransientError(f"The topic {topic} is gone.")
        self._recall = self._read_earlier(kafka, topic, topics.end_offsets(kafka, found))

    @property
    def are_due(self) -> bool:
        first, watermark = self._finality.first_end_ms, self._finality.watermark_ms
        return first is not None and watermark is not None and first <= watermark

    def note(self, key: bytes, row: bytes | None) -> bytes | None:
        """Takes a result as Flink gives it, and returns it as it is to be written."""
        finality, end_ms = self._finality, None if row is None else end_of(row)
        if row and end_ms is not None:
            if finality.watermark_ms is not None and end_ms <= finality.watermark_ms:
                row, end_ms = _as_final(row), None
            elif finality.first_end_ms is None or end_ms < finality.first_end_ms:
                finality.first_end_ms = end_ms
        self._database.execute(_PUT, (key, None if end_ms is None else row, end_ms, True))
        return row

    def take_due(self) -> Iterator[tuple[bytes, bytes]]:
        """Some keys with their final rows. Call it for as long as any `are_due`."""
        if not next(self._recall, True):
            return
        due = "SELECT key, row FROM results WHERE end_ms <= ? LIMIT ?"
        for key, row in self._database.execute(due, (self._finality.watermark_ms, PAGE_ROWS)).fetchall():
            self._database.execute("DELETE FROM results WHERE key = ?", [key])
            yield key, _as_final(row)
        first = "SELECT min(end_ms) FROM results WHERE end_ms IS NOT NULL"
        [self._finality.first_end_ms] = self._database.execute(first).fetchone()

    def close(self) -> None:
        self._recall.close()
        self._database.close()

    def _read_earlier(self, kafka: Kafka, topic: str, ends: dict[int, int]) -> Generator[None, None, None]:
        with closing(read_spans(kafka, topic, {number: range(end) for number, end in ends.items()})) as batches:
            for records, _ in batches:
                rows = {each.key: bytes(event.after) for each in records if (event := open_event(each))}
                entries = (
                    (key, row, end_of(row), False) if row.endswith(_OPEN) else (key, None, None, False)
                    for key, row in rows.items()
                )
                self._database.executemany(_PUT, entries)
                yield


def _as_final(row: bytes) -> bytes:
    return row.removesuffix(_OPEN) + _FINAL
