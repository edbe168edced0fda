"""One whole comparison of a view with its source, its repair, and the drift that a series of them has found."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import islice

from more_itertools import chunked
from msgspec.structs import replace

from cdc.connector import Rows
from cdc.errors import FatalError
from cdc.health.figures import counted
from cdc.kafka import topics
from cdc.kafka.dead_letters import DeadLetter
from cdc.kafka.records import read_spans
from cdc.schema import Schema
from cdc.stored import open_stored
from cdc.stream import Stream
from cdc.verify.differences import has_future_version
from cdc.verify.recheck import DriftChecker, EventScanner
from cdc.verify.report import Drift, Report, StreamReport
from cdc.verify.scan import ExpectedItems, FullScan, Mismatches, decode_drift
from cdc.verify.target import PipelineStalled, TargetChanged, VerifyTarget

EXAMPLES = 10
REPAIRS = 3
KEYS_AT_ONCE = 2000  # they wait in the reader's checkpoint
MANY_KEYS = 10_000  # past both of these, it is quicker to refresh the whole table
MANY_KEYS_SHARE = 0.05
DEAD_LETTERED, STREAM_LACKS_ROW = "Its row is dead-lettered: ", "The stream lacks the row "  # how those reasons start
_LETTERS_AT_ONCE = 10_000


class ViewComparison:
    """Compares a view with its source once. Its findings last as long as `database` is open.

    Comparisons of one generation may share a database for its dead `letters`, and then each reads only the new ones.
    """

    def __init__(
        self,
        database: sqlite3.Connection,
        target: VerifyTarget,
        expected: ExpectedItems | None = None,
        letters: sqlite3.Connection | None = None,
    ) -> None:
        self.target = target
        self.expected = expected or ExpectedItems(target, target.schema)
        self.mismatches = Mismatches(database)
        self.scan = FullScan(database, target, self.expected)
        self.stalled: PipelineStalled | None = None  # if it is set, the drift may be mere lag
        self.stream: _StreamComparison | None = None
        self._database = database
        self._letters = letters or database

    def run(self, show: Callable[[int, int], None]) -> None:
        self.run_on(lambda rows: self.scan.read_both_sides(rows, show))

    def run_on(self, read: Callable[[Rows], None], start: dict[int, int] | None = None) -> None:
        """Compares what `read` adds to the scan. If some was read earlier, `start` is where the topic ended then."""
        target = self.target
        # The scan sees every change before these offsets, since a topic never runs ahead of its source.
        start = start or target.end_offsets(stable=True)
        if isinstance(target.connector, Stream):
            self.stream = _StreamComparison(self._database, target, target.connector)
        with self.open_rows() as rows:
            self.stalled = self.stream.find_wrong_results() if self.stream else None
            read(rows)
            if self.scan.find_mismatches():
                self._recheck(rows, start)
            if self.stream:
                self.stream.explain(self.expected, self.mismatches)
        target.require_same_generation()

    @contextmanager
    def open_rows(self) -> Iterator[Rows]:
        target = self.target
        source = self.stream.audit if self.stream else target.connector.rows(target.topic.name, target.state)
        with closing(source) as rows:
            if _columns_and_key(rows.schema) != _columns_and_key(target.schema):
                raise TargetChanged(f"The columns that feed {target.plan.label} have changed.")
            yield rows

    def problem(self) -> FatalError | None:
        """What is wrong beyond the view's items: with its stream, or with what its readers see."""
        if self.stream and self.stream.problem:
            return self.stream.problem
        try:
            self.expected.inspector.require_visible()
        except FatalError as error:
            return error
        return None

    def count_dead_letters(self, key: bytes | None = None) -> int:
        """Counts the view's dead letters, or those of one row. They are read only once there is drift."""
        where, parameters = ("", []) if key is None else ("WHERE key = ?", [key])
        return int(self._letters.execute(f"SELECT count(*) FROM letters {where}", parameters).fetchone()[0])

    def _recheck(self, rows: Rows, start: dict[int, int]) -> None:
        target, mismatches = self.target, self.mismatches
        target.timeout.require_may_wait()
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
                _load_letters(self._letters, target, "letters", component, target.topic.name)
            if self.count_dead_letters():
                query, keys = "SELECT key, ? || reason FROM letters WHERE key = ?", mismatches.drifted_keys()
                mismatches.add_reasons(x for key in keys for x in self._letters.execute(query, [DEAD_LETTERED, key]))

    def repair(self, thorough: bool, by_keys: bool = False) -> None:
        """The sink repairs what no event can, and the reader sends the rows again. Returns once the view has them.

        A sink may repair an item by deleting it. So unless `thorough`, one that the refresh should overwrite is left.
        Unless `by_keys`, the whole table is refreshed where that is quicker, at whatever rate the reader can.
        """
        target, mismatches, inspector = self.target, self.mismatches, self.expected.inspector
        version_before = target.newest_version(stable=True)

        # 1. Find the keys in the topic behind extra items. Unless those are deleted there, a rebuild brings them back.
        # A refresh of the whole table ends by deleting such keys anyway.
        if (by_keys or not self._has_many_keys()) and (inspector.shared or mismatches.has_drift("extra")):
            ends = target.end_offsets(stable=True)
            with closing(EventScanner(target, dict.fromkeys(ends, 0))) as events:
                for records in events.read(ends):
                    mismatches.link_drifted(events.every_item(records))

        # 2. Have the sink remove extra items and lower future versions.
        target.require_unchanged()
        for kinds in map(dict, chunked(mismatches.drifted_items(), self.scan.page_size)):
            target.timeout.require_time()
            found = {item.id: item for item in inspector.fetch(list(kinds))}
            newest, mend_all = target.newest_version(), thorough or inspector.shared
            chosen = [
                (name, found.get(name))
                for name, kind in kinds.items()
                if mend_all or kind == "extra" or name not in found or has_future_version(found[name], newest)
            ]
            if chosen:
                inspector.mend(chosen, newest)

        # 3. Refresh the rows, and wait until the view has them.
        if not by_keys and self._has_many_keys():
            target.connector.request_refresh(target.topic.name)
        else:
            for keys in chunked(mismatches.drifted_keys(), KEYS_AT_ONCE):
                target.connector.request_refresh(target.topic.name, keys)
                target.pass_barrier()
                target.pace(len(keys))
        target.pass_barrier()
        target.wait_for_view(target.end_offsets())
        if thorough:
            inspector.withdraw((name for name, _ in mismatches.drifted_items()), version_before)

    def _has_many_keys(self) -> bool:
        limit = max(MANY_KEYS, int(self.scan.rows * MANY_KEYS_SHARE))
        return any(islice(self.mismatches.drifted_keys(), limit, None))


def _columns_and_key(schema: Schema) -> object:
    return [(column.name, column.type) for column in schema.columns], schema.key


class _StreamComparison:
    """Compares the results of a view's stream with those that Postgres computes."""

    def __init__(self, database: sqlite3.Connection, target: VerifyTarget, stream: Stream) -> None:
        self.audit = stream.audit(target.state, database, target.timeout.require_time, target.pace)
        self.problem: FatalError | None = None
        self._database = database
        self._target = target
        self._stream = stream

    def find_wrong_results(self) -> PipelineStalled | None:
        try:
            self.audit.find_wrong_results(self._target.pass_barrier)
        except PipelineStalled as error:
            self.audit.take_suspects_as_wrong()
            return error
        return None

    def explain(self, expected: ExpectedItems, mismatches: Mismatches) -> None:
        """Marks the drift that is the stream's fault, and makes the `report`. Call it after comparing the view."""
        audit, stream = self.audit, self._stream
        for page in audit.too_hot():
            mismatches.add_too_hot(item_id for item_id, _, _ in expected.of_rows(page))
        if wrong := sum(1 for _ in audit.wrong_keys()):
            for page in audit.wrong_results():  # no row in Postgres leads to an extra result
                mismatches.link_drifted(expected.of_rows(page))
            for name, topic in (stream.name, stream.topic), (audit.upstream.connector.name, audit.upstream.topic):
                _load_letters(self._database, self._target, "input_letters", name, topic)
            mismatches.add_reasons(self._reasons())
            problem = f"The stream {stream.name} itself differs from Postgres in {counted(wrong, 'result')}."
            self.problem = FatalError(problem, self._remedy())
        why_not = audit.uncomputable
        self.report = StreamReport(
            stream.name, "topic" if why_not else "postgres", why_not, stream.late_events(), wrong
        )

    def _reasons(self) -> Iterator[tuple[bytes, str]]:
        """Yields reasons by the keys of wrong results. A later reason replaces an earlier one."""
        yield from ((key, "The stream's own result differs from Postgres.") for key in self.audit.wrong_keys())
        letters = self._database.execute("SELECT key, reason FROM input_letters")
        for reasons in map(dict, chunked(letters, _LETTERS_AT_ONCE)):
            for row, key in self.audit.keys_of(list(reasons)):
                yield key, f"{STREAM_LACKS_ROW}{row.decode()}, which is dead-lettered: {reasons[row]}"

    def _remedy(self) -> str:
        rebuild = f"`cdc rebuild {self._stream.name}` recomputes them from the table's topic, which --repair cannot."
        if inexact := self.audit.inexact:
            rebuild += f"\nPostgres treats some different strings in {inexact} as equal. Streams always compare bytes."
        count, key, reason = self._database.execute("SELECT count(*), min(key), reason FROM input_letters").fetchone()
        if not count:
            return rebuild
        return (
            f"It lacks {counted(count, 'dead-lettered row')}. The first is {key.decode()}: {reason}\n"
            f"`cdc dlq list` shows them all. If results still differ once those are corrected, {rebuild}"
        )


def _load_letters(database: sqlite3.Connection, target: VerifyTarget, table: str, component: str, topic: str) -> None:
    """Copies a component's new dead letters about one topic into a SQLite table, since every row may have one."""
    database.execute(f"CREATE TABLE IF NOT EXISTS {table}_read (topic, number, next, PRIMARY KEY (topic, number))")
    database.execute(f"CREATE TABLE IF NOT EXISTS {table} (id BLOB PRIMARY KEY, key BLOB, reason TEXT)")
    database.execute(f"CREATE INDEX IF NOT EXISTS {table}_by_key ON {table} (key)")
    kafka, name = target.pipeline.kafka, target.pipeline.internal_topics(component).dead_letters
    wanted = ((topic, None, None), (topic, target.plan.name, target.generation.id))
    if (found := topics.find(kafka, name)) is None:
        return
    read = dict(database.execute(f"SELECT number, next FROM {table}_read WHERE topic = ?", [found.id]))
    ends = topics.end_offsets(kafka, found, stable=True)
    batches = read_spans(kafka, name, {number: range(read.get(number, 0), end) for number, end in ends.items()})
    for record in (each for records, _ in batches for each in records):
        if record.value is None:
            database.execute(f"DELETE FROM {table} WHERE id = ?", [record.key])
            continue
        letter = open_stored(record.value, DeadLetter, f"A record in {name}")
        if (letter.topic, letter.view, letter.generation) in wanted:
            database.execute(f"REPLACE INTO {table} VALUES (?, ?, ?)", [record.key, letter.key.encode(), letter.reason])
    database.executemany(f"REPLACE INTO {table}_read VALUES (?, ?, ?)", ((found.id, *each) for each in ends.items()))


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
        """Yields all drift, with the unrepaired first."""
        for (entry,) in self._database.execute("SELECT entry FROM drift WHERE last_seen = ?", [self._comparisons]):
            yield decode_drift(entry)
        for (entry,) in self._database.execute("SELECT entry FROM drift WHERE last_seen < ?", [self._comparisons]):
            yield replace(decode_drift(entry), repaired=True)

    def report(self, view: str, problem: str | None) -> Report:
        if self._too_hot and not problem:
            hot = f"{counted(self._too_hot, 'item')} changed too often to be judged."
            problem = str(FatalError(hot, "Verify the view again when its rows are written less often."))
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
