"""Gives drifted items the reasons of their rows' dead letters."""

import sqlite3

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
    SELECT id, entry, min(reason) FROM letters CROSS JOIN links USING (key) CROSS JOIN drift USING (id) GROUP BY id
"""


class _SpilledLetters(DeadLetters):
    """Every row of a table may have one."""

    def __init__(self, database: sqlite3.Connection, subject: Subject, component: str) -> None:
        super().__init__(subject.pipeline.kafka, subject.pipeline.internal_topics(component))
        self._database = database
        self._topic_name = subject.topic.name
        self._addressees = ((None, None), (subject.plan.name, subject.generation.id))

    def note(self, record: Record) -> None:
        if record.value is None:
            self._database.execute("DELETE FROM letters WHERE name = ?", [record.key])
            return
        letter = open_stored(record.value, DeadLetter, f"A record in {self.name}")
        if letter.topic == self._topic_name and (letter.view, letter.generation) in self._addressees:
            values = record.key, letter.key.encode(), letter.reason
            self._database.execute("REPLACE INTO letters VALUES (?, ?, ?)", values)


def explain(database: sqlite3.Connection, subject: Subject, suspects: Suspects) -> None:
    if not suspects.has_drift():
        return
    database.execute("CREATE TABLE letters (name BLOB PRIMARY KEY, key BLOB, reason TEXT)")
    for component in (subject.connector.name, subject.plan.sink):
        with _SpilledLetters(database, subject, component) as letters:
            letters.catch_up(settled=True)
    database.execute(_EXPLAINED)
    for packed, entry, reason in database.execute("SELECT * FROM explained"):
        drift = msgspec.json.decode(entry, type=Drift)
        suspects.accuse(packed, replace(drift, reason=drift.reason or f"Its row is dead-lettered: {reason}"))
