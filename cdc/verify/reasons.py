"""Gives drifted items the reasons of their rows' dead letters."""

import sqlite3
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from cdc.log.dead_letters import DeadLetter, DeadLetters
from cdc.log.records import Record
from cdc.stored import open_stored
from cdc.verify.report import Drift
from cdc.verify.subject import Subject
from cdc.verify.suspects import Suspects

# With a table between, since a query must not see the rows that are replaced while it runs.
_EXPLAINED = """
    CREATE TABLE explained AS
    SELECT id, entry, min(reason) FROM reasons CROSS JOIN links USING (key) CROSS JOIN drift USING (id) GROUP BY id
"""


class _SpilledLetters(DeadLetters):
    """Every row of a table may have one."""

    def __init__(self, database: sqlite3.Connection, subject: Subject, table: str, component: str, topic: str) -> None:
        super().__init__(subject.pipeline.kafka, subject.pipeline.internal_topics(component))
        self._database = database
        self._table = table
        self._topic_name = topic
        self._addressees = ((None, None), (subject.plan.name, subject.generation.id))

    def note(self, record: Record) -> None:
        if record.value is None:
            self._database.execute(f"DELETE FROM {self._table} WHERE name = ?", [record.key])
            return
        letter = open_stored(record.value, DeadLetter, f"A record in {self.name}")
        if letter.topic == self._topic_name and (letter.view, letter.generation) in self._addressees:
            values = record.key, letter.key.encode(), letter.reason
            self._database.execute(f"REPLACE INTO {self._table} VALUES (?, ?, ?)", values)


def spill_letters(
    database: sqlite3.Connection, subject: Subject, table: str, origins: Iterable[tuple[str, str]]
) -> None:
    """Makes a table with the key and reason of each letter that these components have about these topics."""
    database.execute(f"CREATE TABLE {table} (name BLOB PRIMARY KEY, key BLOB, reason TEXT)")
    for component, topic in origins:
        with _SpilledLetters(database, subject, table, component, topic) as letters:
            letters.catch_up(settled=True)


def give_reasons(database: sqlite3.Connection, suspects: Suspects, reasons: Iterable[tuple[bytes, str]]) -> None:
    """To the drifted items of these keys that have none yet."""
    database.execute("CREATE TABLE IF NOT EXISTS reasons (key BLOB PRIMARY KEY, reason TEXT)")
    database.executemany("REPLACE INTO reasons VALUES (?, ?)", reasons)
    database.execute("DROP TABLE IF EXISTS explained")
    database.execute(_EXPLAINED)
    for packed, entry, reason in database.execute("SELECT * FROM explained"):
        drift = msgspec.json.decode(entry, type=Drift)
        suspects.accuse(packed, replace(drift, reason=drift.reason or reason))


def explain(database: sqlite3.Connection, subject: Subject, suspects: Suspects) -> None:
    if suspects.has_drift():
        origins = [(component, subject.topic.name) for component in (subject.connector.name, subject.plan.sink)]
        spill_letters(database, subject, "letters", origins)
        letters = database.execute("SELECT key, 'Its row is dead-lettered: ' || reason FROM letters")
        give_reasons(database, suspects, letters)
