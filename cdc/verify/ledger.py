"""All the drift that the comparisons of one view have found, and which of it the last one still saw."""

import sqlite3
from collections.abc import Iterator
from itertools import islice

import msgspec
from msgspec.structs import replace

from cdc.verify.comparison import Comparison
from cdc.verify.report import Drift, Report, StreamReport

EXAMPLES = 10

_decode = msgspec.json.Decoder(Drift).decode


class Ledger:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._comparisons = self._rows = self._too_hot = 0
        self._stream: StreamReport | None = None
        database.execute("CREATE TABLE drift (id BLOB UNIQUE, kind TEXT, entry BLOB, last_seen INTEGER)")

    def enter(self, comparison: Comparison) -> bool:
        """Returns whether other items have drifted than in the last one."""
        before = self._totals()
        self._comparisons += 1
        self._rows, self._too_hot = comparison.first_look.rows, comparison.suspects.count_unjudged()
        self._stream = comparison.audit.report if comparison.audit else None
        statement = f"REPLACE INTO drift VALUES (?, ?, ?, {self._comparisons})"
        self._database.executemany(statement, comparison.suspects.drift())
        return self._totals() != before

    def entries(self) -> Iterator[Drift]:
        """Those that still stand come first."""
        for (entry,) in self._database.execute("SELECT entry FROM drift WHERE last_seen = ?", [self._comparisons]):
            yield _decode(entry)
        for (entry,) in self._database.execute("SELECT entry FROM drift WHERE last_seen < ?", [self._comparisons]):
            yield replace(_decode(entry), repaired=True)

    def report(self, view: str, problem: str | None) -> Report:
        return Report(
            view,
            self._rows,
            **dict(self._database.execute("SELECT kind, count(*) FROM drift GROUP BY kind")),
            repaired=self._totals()[1],
            too_hot=self._too_hot,
            examples=tuple(islice(self.entries(), EXAMPLES)),
            problem=problem,
            stream=self._stream,
        )

    def _totals(self) -> tuple[int, int]:
        """How many were found, and how many of those are gone."""
        query = "SELECT count(*), count(*) FILTER (WHERE last_seen < ?) FROM drift"
        found, gone = self._database.execute(query, [self._comparisons]).fetchone()
        return found, gone
