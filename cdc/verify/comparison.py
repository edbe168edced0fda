"""One whole comparison of a view with its source, and the drift that a series of them has found."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice

from more_itertools import chunked
from msgspec.structs import replace

from cdc.connector import Rows
from cdc.errors import FatalError
from cdc.kafka.dead_letters import DeadLetter, DeadLetterTopic
from cdc.kafka.records import Record
from cdc.schema import Schema
from cdc.stream import Stream
from cdc.verify.recheck import DriftChecker
from cdc.verify.report import Drift, Report, StreamReport
from cdc.verify.scan import ExpectedItems, FullScan, Mismatches, decode_drift
from cdc.verify.target import PipelineStalled, TargetChanged, VerifyTarget

EXAMPLES = 10
_LETTERS_AT_ONCE = 10_000


class ViewComparison:
    """Compares a view with its source once. Its findings last as long as `database` is open."""

    def __init__(self, database: sqlite3.Connection, target: VerifyTarget) -> None:
        self.target = target
        self.expected = ExpectedItems(target, target.schema)
        self.mismatches = Mismatches(database)
        self.scan = FullScan(database, target, self.expected)
        self.stalled: PipelineStalled | None = None  # if it is set, the drift may be mere lag
        self.stream: _StreamComparison | None = None
        self._database = database

    def run(self, show: Callable[[int, int], None]) -> None:
        target = self.target
        # The scan sees every change before these offsets, since a topic never runs ahead of its source.
        start = target.end_offsets(stable=True)
        if isinstance(target.connector, Stream):
            self.stream = _StreamComparison(self._database, target, target.connector)
        source = self.stream.audit if self.stream else target.connector.rows(target.topic.name, target.state)
        with closing(source) as rows:
            if _columns_and_key(rows.schema) != _columns_and_key(target.schema):
                raise TargetChanged(f"The columns that feed {target.plan.label} have changed.")
            self.stalled = self.stream.find_wrong_results() if self.stream else None
            self.scan.read_both_sides(rows, show)
            if self.scan.find_mismatches():
                self._recheck(rows, start)
            if self.stream:
                self.stream.explain(self.expected, self.mismatches)
        target.require_unchanged()

    def _recheck(self, rows: Rows, start: dict[int, int]) -> None:
        target, mismatches = self.target, self.mismatches
        checker = DriftChecker(target, self.expected, rows, mismatches, self.scan.page_size)
        try:
            if self.stalled:
                raise self.stalled
            checker.check(start)
        except PipelineStalled as error:
            checker.check_without_barriers()
            self.stalled = error if mismatches.has_drift() else self.stalled
        if mismatches.has_drift():
            for component in (target.connector.name, target.plan.sink):
                _DeadLetterLoader(self._database, target, "letters", component, target.topic.name).load()
            letters = self._database.execute("SELECT key, 'Its row is dead-lettered: ' || reason FROM letters")
            mismatches.add_reasons(letters)


def _columns_and_key(schema: Schema) -> object:
    return [(column.name, column.type) for column in schema.columns], schema.key


class _StreamComparison:
    """For a view of a stream: compares the stream's own results with those that Postgres computes."""

    def __init__(self, database: sqlite3.Connection, target: VerifyTarget, stream: Stream) -> None:
        self.audit = stream.audit(target.state, database, target.timeout.require_time)
        self.problem: FatalError | None = None
        self._database = database
        self._target = target
        self._stream = stream

    def find_wrong_results(self) -> PipelineStalled | None:
        try:
            self.audit.settle(self._target.pass_barrier)
        except PipelineStalled as error:
            self.audit.settle_unguarded()
            return error
        return None

    def explain(self, expected: ExpectedItems, mismatches: Mismatches) -> None:
        """Once the view has been compared: marks the drift that is the stream's fault, and makes the `report`."""
        audit, stream = self.audit, self._stream
        for page in audit.too_hot():
            mismatches.add_too_hot(item_id for item_id, _, _ in expected.of_rows(page))
        if wrong := sum(1 for _ in audit.wrong_keys()):
            for page in audit.wrong_results():  # no row in Postgres leads to an extra result
                mismatches.link_drifted(expected.of_rows(page))
            for name, topic in (stream.name, stream.topic), (audit.upstream.connector.name, audit.upstream.topic):
                _DeadLetterLoader(self._database, self._target, "input_letters", name, topic).load()
            mismatches.add_reasons(self._reasons())
            problem = f"{wrong:,} result(s) of the stream {stream.name} itself differ from Postgres."
            self.problem = FatalError(problem, self._remedy())
        why_not = audit.uncomputable
        self.report = StreamReport(
            stream.name, "topic" if why_not else "postgres", why_not, stream.late_events(), wrong
        )

    def _reasons(self) -> Iterator[tuple[bytes, str]]:
        """By the keys of wrong results. A later reason replaces an earlier one."""
        yield from ((key, "The stream's own result differs from Postgres.") for key in self.audit.wrong_keys())
        letters = self._database.execute("SELECT key, reason FROM input_letters")
        for reasons in map(dict, chunked(letters, _LETTERS_AT_ONCE)):
            for row, key in self.audit.keys_of(list(reasons)):
                yield key, f"The stream lacks the row {row.decode()}, which is dead-lettered: {reasons[row]}"

    def _remedy(self) -> str:
        rebuild = f"`cdc rebuild {self._stream.name}` computes them anew from the table's topic, which --repair cannot."
        if inexact := self.audit.inexact:
            rebuild += f"\nPostgres takes different texts in {inexact} for equal, and no stream does, even if rebuilt."
        count, key, reason = self._database.execute("SELECT count(*), min(key), reason FROM input_letters").fetchone()
        if not count:
            return rebuild
        return (
            f"It lacks {count:,} row(s) that are dead-lettered. The first is {key.decode()}: {reason}\n"
            f"`cdc dlq list` shows them all. If results still differ once those are corrected, {rebuild}"
        )


class _DeadLetterLoader(DeadLetterTopic):
    """Copies a component's dead letters about one topic into a SQLite table, since every row may have one."""

    def __init__(self, database: sqlite3.Connection, target: VerifyTarget, table: str, component: str, topic: str):
        super().__init__(target.pipeline.kafka, target.pipeline.internal_topics(component))
        self._database = database
        self._table = table
        self._wanted = ((topic, None, None), (topic, target.plan.name, target.generation.id))

    def load(self) -> None:
        self._database.execute(f"CREATE TABLE IF NOT EXISTS {self._table} (id BLOB PRIMARY KEY, key BLOB, reason TEXT)")
        with self:
            self.catch_up(stable=True)

    def apply(self, record: Record) -> None:
        if record.value is None:
            self._database.execute(f"DELETE FROM {self._table} WHERE id = ?", [record.key])
            return
        letter = self.decode(record.value, DeadLetter)
        if (letter.topic, letter.view, letter.generation) in self._wanted:
            values = record.key, letter.key.encode(), letter.reason
            self._database.execute(f"REPLACE INTO {self._table} VALUES (?, ?, ?)", values)


class DriftHistory:
    """All the drift that the comparisons of one view have found. What the last one did not see counts as repaired."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._comparisons = self._rows = self._too_hot = 0
        self._stream: StreamReport | None = None
        database.execute("CREATE TABLE drift (id BLOB UNIQUE, kind TEXT, entry BLOB, last_seen INTEGER)")

    def add(self, comparison: ViewComparison) -> bool:
        """Returns whether it found other items than the comparison before."""
        before = self._found_and_repaired()
        self._comparisons += 1
        self._rows, self._too_hot = comparison.scan.rows, comparison.mismatches.count_unchecked()
        self._stream = comparison.stream.report if comparison.stream else None
        statement = f"REPLACE INTO drift VALUES (?, ?, ?, {self._comparisons})"
        self._database.executemany(statement, comparison.mismatches.drift())
        return self._found_and_repaired() != before

    def entries(self) -> Iterator[Drift]:
        """Those that are not repaired come first."""
        for (entry,) in self._database.execute("SELECT entry FROM drift WHERE last_seen = ?", [self._comparisons]):
            yield decode_drift(entry)
        for (entry,) in self._database.execute("SELECT entry FROM drift WHERE last_seen < ?", [self._comparisons]):
            yield replace(decode_drift(entry), repaired=True)

    def report(self, view: str, problem: str | None) -> Report:
        return Report(
            view,
            self._rows,
            **dict(self._database.execute("SELECT kind, count(*) FROM drift GROUP BY kind")),
            repaired=self._found_and_repaired()[1],
            too_hot=self._too_hot,
            examples=tuple(islice(self.entries(), EXAMPLES)),
            problem=problem,
            stream=self._stream,
        )

    def _found_and_repaired(self) -> tuple[int, ...]:
        query = "SELECT count(*), count(*) FILTER (WHERE last_seen < ?) FROM drift"
        return tuple(self._database.execute(query, [self._comparisons]).fetchone())
