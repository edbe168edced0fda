"""One whole comparison of a view with its source."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import msgspec
from more_itertools import chunked
from msgspec.structs import replace

from cdc.connector import Rows
from cdc.errors import FatalError
from cdc.kafka.dead_letters import DeadLetter, DeadLetterTopic
from cdc.kafka.records import Record
from cdc.schema import Schema
from cdc.stream import Stream
from cdc.verify.recheck import DriftChecker, EventScanner
from cdc.verify.report import Drift, StreamReport
from cdc.verify.scan import ExpectedItems, FullScan, Mismatches, spill
from cdc.verify.target import PipelineStalled, TargetChanged, VerifyTarget

# JOINED: Gives drifted items the reasons of their rows' dead letters.

# With a table between, since a query must not see the rows that are replaced while it runs.
_EXPLAINED = """
    CREATE TABLE explained AS
    SELECT id, entry, min(reason) FROM reasons CROSS JOIN links USING (key) CROSS JOIN drift USING (id) GROUP BY id
"""


class _SpilledLetters(DeadLetterTopic):
    """Every row of a table may have one."""

    def __init__(
        self, database: sqlite3.Connection, subject: VerifyTarget, table: str, component: str, topic: str
    ) -> None:
        super().__init__(subject.pipeline.kafka, subject.pipeline.internal_topics(component))
        self._database = database
        self._table = table
        self._topic_name = topic
        self._addressees = ((None, None), (subject.plan.name, subject.generation.id))

    def apply(self, record: Record) -> None:
        if record.value is None:
            self._database.execute(f"DELETE FROM {self._table} WHERE name = ?", [record.key])
            return
        letter = self.decode(record.value, DeadLetter)
        if letter.topic == self._topic_name and (letter.view, letter.generation) in self._addressees:
            values = record.key, letter.key.encode(), letter.reason
            self._database.execute(f"REPLACE INTO {self._table} VALUES (?, ?, ?)", values)


def spill_letters(
    database: sqlite3.Connection, subject: VerifyTarget, table: str, origins: Iterable[tuple[str, str]]
) -> None:
    """Makes a table with the key and reason of each letter that these components have about these topics."""
    database.execute(f"CREATE TABLE {table} (name BLOB PRIMARY KEY, key BLOB, reason TEXT)")
    for component, topic in origins:
        with _SpilledLetters(database, subject, table, component, topic) as letters:
            letters.catch_up(stable=True)


def give_reasons(database: sqlite3.Connection, suspects: Mismatches, reasons: Iterable[tuple[bytes, str]]) -> None:
    """To the drifted items of these keys that have none yet."""
    database.execute("CREATE TABLE IF NOT EXISTS reasons (key BLOB PRIMARY KEY, reason TEXT)")
    database.executemany("REPLACE INTO reasons VALUES (?, ?)", reasons)
    database.execute("DROP TABLE IF EXISTS explained")
    database.execute(_EXPLAINED)
    for packed, entry, reason in database.execute("SELECT * FROM explained"):
        drift = msgspec.json.decode(entry, type=Drift)
        suspects.accuse(packed, replace(drift, reason=drift.reason or reason))


def explain(database: sqlite3.Connection, subject: VerifyTarget, suspects: Mismatches) -> None:
    if suspects.has_drift():
        origins = [(component, subject.topic.name) for component in (subject.connector.name, subject.plan.sink)]
        spill_letters(database, subject, "letters", origins)
        letters = database.execute("SELECT key, 'Its row is dead-lettered: ' || reason FROM letters")
        give_reasons(database, suspects, letters)


# JOINED: For a view of a stream: whether the stream's own results are Postgres's, and what follows where they are not.

LETTERS_AT_ONCE = 10_000

_DIFFERS = "The stream's own result differs from Postgres."


class StreamComparison:
    def __init__(self, database: sqlite3.Connection, subject: VerifyTarget, stream: Stream) -> None:
        self._database = database
        self._subject = subject
        self._stream = stream
        self._oracle = stream.audit(subject.state, database, subject.patience.require_time)
        self.rows: Rows = self._oracle
        self.problem: FatalError | None = None

    def settle(self) -> PipelineStalled | None:
        """Before the rows are read."""
        try:
            self._oracle.settle(self._subject.pass_barrier)
        except PipelineStalled as error:
            self._oracle.settle_unguarded()
            return error
        return None

    def conclude(self, expectation: ExpectedItems, suspects: Mismatches) -> None:
        """After the view is judged."""
        oracle = self._oracle
        for page in oracle.too_hot():
            suspects.leave_unjudged(packed for packed, _, _ in expectation.of_rows(page))
        if wrong := sum(1 for _ in oracle.wrong_keys()):
            for page in oracle.wrong_results():  # no row of Postgres's leads to an extra one
                suspects.link_drifted(expectation.of_rows(page))
            own, upstream = (self._stream.name, self._stream.topic), oracle.upstream
            spill_letters(
                self._database, self._subject, "row_letters", [own, (upstream.connector.name, upstream.topic)]
            )
            give_reasons(self._database, suspects, self._causes())
            problem = f"{wrong:,} result(s) of the stream {self._stream.name} itself differ from Postgres."
            self.problem = FatalError(problem, self._remedy())
        self.report = StreamReport(
            self._stream.name,
            "topic" if oracle.uncomputable else "postgres",
            oracle.uncomputable,
            self._stream.late_events(),
            wrong,
        )

    def excuse(self, suspects: Mismatches) -> None:
        """Takes the items of wrong results out of the drift, since sending those again would mend nothing."""
        suspects.drop_drift_of(self._oracle.wrong_keys())

    def _causes(self) -> Iterator[tuple[bytes, str]]:
        """The last reason of a key counts."""
        database, oracle = self._database, self._oracle
        yield from ((key, _DIFFERS) for key in oracle.wrong_keys())
        for reasons in map(dict, chunked(database.execute("SELECT key, reason FROM row_letters"), LETTERS_AT_ONCE)):
            for row, key in oracle.keys_of(list(reasons)):
                yield key, f"The stream lacks the row {row.decode()}, which is dead-lettered: {reasons[row]}"

    def _remedy(self) -> str:
        rebuild = f"`cdc rebuild {self._stream.name}` computes them anew from the table's topic, which --repair cannot."
        if inexact := self._oracle.inexact:
            rebuild += f"\nPostgres takes different texts in {inexact} for equal, and no stream does, even if rebuilt."
        count, key, reason = self._database.execute("SELECT count(*), min(key), reason FROM row_letters").fetchone()
        if not count:
            return rebuild
        return (
            f"It lacks {count:,} row(s) that are dead-lettered. The first is {key.decode()}: {reason}\n"
            f"`cdc dlq list` shows them all. If results still differ once those are corrected, {rebuild}"
        )


# JOINED: One whole comparison of a view with its source.


@dataclass(frozen=True)
class ViewComparison:
    subject: VerifyTarget
    expectation: ExpectedItems
    first_look: FullScan
    suspects: Mismatches
    stalled: PipelineStalled | None  # if so, its drift may be mere lag
    audit: StreamComparison | None  # of the stream that feeds it


@contextmanager
def compare(subject: VerifyTarget, show: Callable[[int, int], None]) -> Iterator[ViewComparison]:
    with spill() as database:
        expectation, suspects = ExpectedItems(subject, subject.schema), Mismatches(database)
        first_look = FullScan(database, subject, expectation)
        # All that lies before these is in what the first look reads, since the log never runs ahead of the source.
        start = subject.ends(settled=True)
        stream = subject.pipeline.streams.get(subject.connector.name)
        audit = StreamComparison(database, subject, stream) if stream else None
        with closing(audit.rows if audit else subject.connector.rows(subject.topic.name, subject.state)) as rows:
            if _layout(rows.schema) != _layout(subject.schema):
                raise TargetChanged(f"The columns that feed {subject.plan.label} have changed.")
            stalled = audit.settle() if audit else None
            first_look.scan(rows, show)
            if first_look.name_suspects():
                suspects.index()
                judge = DriftChecker(subject, expectation, rows, suspects, first_look.page_size)
                try:
                    if stalled:
                        raise stalled
                    with closing(EventScanner(subject, start)) as trail:
                        judge.judge(trail)
                except PipelineStalled as error:
                    judge.judge_unguarded()
                    stalled = error if suspects.has_drift() else stalled
                explain(database, subject, suspects)
            if audit:
                audit.conclude(expectation, suspects)
        subject.require_unchanged()
        yield ViewComparison(subject, expectation, first_look, suspects, stalled, audit)


def _layout(schema: Schema) -> object:
    return [(column.name, column.type) for column in schema.columns], schema.key
