"""For `cdc verify`: finds the results of a stream that differ from Postgres's GROUP BY, and what they should be.

A result that differs is only a suspect, since the stream lags. It is wrong if it still differs, with the stream
caught up, at a second reading of Postgres, and no row of its group changed between the two. The stream's own events
cannot show that, since a result may change and change back unseen. So the table's events show each row that entered
or changed in the group, and the number of its rows shows any that left.
"""

import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from datetime import UTC, datetime, timedelta
from itertools import chain

import msgspec
from more_itertools import chunked
from msgspec.structs import replace

from cdc import Aggregation, FatalError, TransientError, Uncomputable
from cdc.kafka import topics
from cdc_flink.audit_query import WindowGrouping
from cdc_flink.build import StreamBuild
from cdc_flink.context import StreamContext
from cdc_flink.runner.gate import InputRowKey
from cdc_flink.runner.input_reader import read_events
from cdc_flink.runner.relay import PAGE_ROWS, ResultTable, same_topic_ends
from cdc_flink.tables import BOUNDS

ROUNDS = 5
_MILLISECOND = timedelta(milliseconds=1)

# `answer` is Postgres's group, if it has one. `rows` is its size, and `earlier_rows` that at the reading before.
_TABLES = """
    CREATE TABLE suspects (key BLOB PRIMARY KEY, answer BLOB, rows INTEGER DEFAULT 0, earlier_rows INTEGER);
    CREATE TABLE wrong (key BLOB PRIMARY KEY, answer BLOB);
"""

Page = Mapping[bytes, bytes | None]

_decode_group = msgspec.msgpack.Decoder(list[bytes]).decode


class PostgresAudit:
    """Compares a stream's results with Postgres's GROUP BY. It implements `cdc.stream.StreamAudit`."""

    def __init__(
        self,
        context: StreamContext,
        build: StreamBuild,
        database: sqlite3.Connection,
        check_cancelled: Callable[[], None],
        pace: Callable[[int], None],
    ) -> None:
        self.schema = build.compiled.schema(context.names.topic)
        self.upstream = next(iter(context.upstreams.values()))
        self.uncomputable: str | None = None
        self.inexact: str | None = None
        self._context = context
        self._build = build
        self._database = database
        self._check_cancelled = check_cancelled
        self._pace = pace
        self._results = ResultTable(context.kafka, context.names.topic)
        database.executescript(_TABLES)

    def find_wrong_results(self, pass_barrier: Callable[[str], None]) -> None:
        if difference := self._context.difference(self._build):
            raise FatalError(difference)
        try:
            self._grouping = WindowGrouping(self._context.settings, self._build.compiled)
            self.inexact = self._grouping.inexact
            self._compare(pass_barrier)
        except Uncomputable as why:
            self.uncomputable = str(why)
            self._database.executescript("DELETE FROM suspects; DELETE FROM wrong")

    def take_suspects_as_wrong(self) -> None:
        self._mark_wrong("true")

    def wrong_keys(self) -> Iterator[bytes]:
        return (key for (key,) in self._database.execute("SELECT key FROM wrong"))

    def wrong_results(self) -> Iterator[Page]:
        for keys in chunked(self.wrong_keys(), PAGE_ROWS):
            yield {key: row for key, row in self._results.known(keys) if row}

    def too_hot(self) -> Iterator[Page]:
        for page in self._compared("suspects"):
            yield {key: found or expected for key, expected, found in page}

    def keys_of(self, row_keys: Sequence[bytes]) -> Iterator[tuple[bytes, bytes]]:
        # The gate's dead letters wrap the row's key, and the reader's do not.
        letters = {bytes(wrapped.key) if (wrapped := InputRowKey.parse(key)) else key: key for key in row_keys}
        with closing(self.upstream.connector.rows(self.upstream.topic, self._state)) as rows:
            for key, row in chain.from_iterable(page.items() for page in rows.fetch(list(letters))):
                results = self._grouping.keys_of(row) if row and key in letters else ()
                yield from ((letters[key], each) for each in results if self._wrong(each))

    def estimate(self) -> int:
        return 0

    def scan(self) -> Iterator[Page]:
        for page in self._results.pages():
            yield {key: row for key, row in page.items() if not self._wrong(key)}
        for compared in self._compared("wrong"):
            yield {key: expected for key, expected, _ in compared if expected}

    def fetch(self, keys: Sequence[bytes]) -> Iterator[Page]:
        wrong = {key: found[0] for key in keys if (found := self._wrong(key))}
        yield from self._results.pages([key for key in keys if key not in wrong])
        results = self._results.known(list(wrong))
        yield {key: row for key, found in results if (row := self._row(key, wrong[key], found))}

    def close(self) -> None:
        self._results.close()

    def _compare(self, pass_barrier: Callable[[str], None]) -> None:
        context, table = self._context, self.upstream.topic
        record = context.record(self.upstream.connector.name, table)
        if record and record.problem:
            raise FatalError(record.problem)
        if record is None or topics.find(context.kafka, table) != record.topic:
            raise TransientError(f"The topic {table} is gone.")
        self._state, self._topic = bytes(record.state), record.topic

        since = same_topic_ends(context.kafka, self._topic, stable=True)
        self._read_all()
        if self._drop_equal():
            pass_barrier(self.upstream.connector.name)
        for _ in range(ROUNDS):
            if not self._has_suspects():
                return
            pass_barrier(context.names.stream)  # which does not pass through the table's reader
            self._catch_up()
            if not self._drop_equal():  # mere lag costs no second reading
                return
            next_since = same_topic_ends(context.kafka, self._topic, stable=True)
            self._read_suspects()
            if self._drop_equal():
                pass_barrier(self.upstream.connector.name)
                for keys in self._written(since):
                    self._database.executemany("UPDATE suspects SET earlier_rows = NULL WHERE key = ?", zip(keys))
                self._mark_wrong("rows = earlier_rows")
            since = next_since

    def _read_all(self) -> None:
        groups = self._groups(self._grouping.aggregation)
        self._database.executemany("REPLACE INTO suspects (answer, rows, key) VALUES (?, ?, ?)", groups)
        self._catch_up()
        keys = ((key,) for key, _ in self._results.known())
        self._database.executemany("INSERT OR IGNORE INTO suspects (key) VALUES (?)", keys)

    def _read_suspects(self) -> None:
        groups = self._groups(self._narrowed_to_suspects())
        self._database.execute("UPDATE suspects SET earlier_rows = rows, rows = 0, answer = NULL")
        self._database.executemany("UPDATE suspects SET answer = ?, rows = ? WHERE key = ?", groups)

    def _narrowed_to_suspects(self) -> Aggregation:
        def starts() -> Iterator[datetime]:
            for (key,) in self._database.execute("SELECT key FROM suspects"):
                yield datetime.fromisoformat(msgspec.json.decode(key)[BOUNDS[0]]).replace(tzinfo=UTC)

        try:
            return replace(self._grouping.aggregation, since=min(starts()), until=max(starts()) + _MILLISECOND)
        except (ValueError, OverflowError, LookupError, TypeError):  # a year that Python lacks, or a key not of ours
            return self._grouping.aggregation

    def _groups(self, aggregation: Aggregation) -> Iterator[tuple[bytes, int, bytes]]:
        connector, topic = self.upstream
        reading = connector.aggregate(topic, self._state, aggregation, self._check_cancelled)
        with closing(reading) as groups:
            for group in groups:
                self._check_cancelled()
                self._pace(int(group[-1]))
                yield msgspec.msgpack.encode(group), int(group[-1]), self._grouping.key(group)

    def _written(self, since: Mapping[int, int]) -> Iterator[set[bytes]]:
        """Yields the keys of the groups that the table's events have put a row in, from these offsets on."""
        kafka = self._context.kafka
        spans = {number: range(since[number], end) for number, end in same_topic_ends(kafka, self._topic).items()}
        with closing(read_events(kafka, self._topic.name, spans)) as batches:
            for events in batches:
                self._check_cancelled()
                rows = (bytes(event.after) for _, event in events if event.op != "d")
                yield {key for row in rows for key in self._grouping.keys_of(row)}

    def _drop_equal(self) -> bool:
        """Returns whether any suspect is left."""
        for page in self._compared("suspects"):
            equal = (key for key, expected, found in page if expected == found)
            self._database.executemany("DELETE FROM suspects WHERE key = ?", zip(equal))
        return self._has_suspects()

    def _has_suspects(self) -> bool:
        return bool(self._database.execute("SELECT 1 FROM suspects LIMIT 1").fetchall())

    def _mark_wrong(self, condition: str) -> None:
        self._database.execute(f"INSERT INTO wrong SELECT key, answer FROM suspects WHERE {condition}")
        self._database.execute(f"DELETE FROM suspects WHERE {condition}")

    def _compared(self, table: str) -> Iterator[list[tuple[bytes, bytes | None, bytes | None]]]:
        """Yields pages of keys, each with the row that it should have and the one that the topic had when last read."""
        query, start = f"SELECT key, answer FROM {table} WHERE key >= ? ORDER BY key LIMIT {PAGE_ROWS}", b""
        while answers := dict(self._database.execute(query, [start])):
            self._check_cancelled()
            results = self._results.known(list(answers))
            yield [(key, self._row(key, answers[key], found), found) for key, found in results]
            start = max(answers) + b"\0"

    def _row(self, key: bytes, answer: bytes | None, found: bytes | None) -> bytes | None:
        return self._grouping.expected(key, _decode_group(answer), found) if answer else None

    def _wrong(self, key: bytes) -> list[bytes | None]:
        """Returns a list with Postgres's answer if the result is wrong, and an empty one otherwise."""
        return [answer for (answer,) in self._database.execute("SELECT answer FROM wrong WHERE key = ?", [key])]

    def _catch_up(self) -> None:
        for _ in self._results.catching_up():
            self._check_cancelled()
