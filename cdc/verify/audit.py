"""For a view of a stream: whether the stream's own results are Postgres's, and what follows where they are not."""

import sqlite3
from collections.abc import Iterator
from typing import TYPE_CHECKING

from cdc.batching import batched
from cdc.connector import Rows
from cdc.errors import FatalError
from cdc.verify.expectation import Expectation
from cdc.verify.patience import Stalled
from cdc.verify.reasons import give_reasons, spill_letters
from cdc.verify.report import StreamReport
from cdc.verify.subject import Subject
from cdc.verify.suspects import Suspects

if TYPE_CHECKING:
    from cdc.streams.stream import Stream

LETTERS_AT_ONCE = 10_000

_DIFFERS = "The stream's own result differs from Postgres."


class Audit:
    def __init__(self, database: sqlite3.Connection, subject: Subject, stream: "Stream") -> None:
        self._database = database
        self._subject = subject
        self._stream = stream
        self._oracle = stream.oracle(subject.state, database, subject.patience.require_time)
        self.rows: Rows = self._oracle
        self.problem: FatalError | None = None

    def settle(self) -> Stalled | None:
        """Before the rows are read."""
        try:
            self._oracle.settle(self._subject.pass_barrier)
        except Stalled as error:
            self._oracle.settle_unguarded()
            return error
        return None

    def conclude(self, expectation: Expectation, suspects: Suspects) -> None:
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

    def excuse(self, suspects: Suspects) -> None:
        """Takes the items of wrong results out of the drift, since sending those again would mend nothing."""
        suspects.drop_drift_of(self._oracle.wrong_keys())

    def _causes(self) -> Iterator[tuple[bytes, str]]:
        """The last reason of a key counts."""
        database, oracle = self._database, self._oracle
        yield from ((key, _DIFFERS) for key in oracle.wrong_keys())
        for reasons in map(dict, batched(database.execute("SELECT key, reason FROM row_letters"), LETTERS_AT_ONCE)):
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
