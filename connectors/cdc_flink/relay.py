"""Turns what Flink has committed into the stream's events."""

import sqlite3
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from decimal import Decimal
from operator import attrgetter
from typing import Any

import msgspec
from confluent_kafka import TopicPartition
from more_itertools import chunked
from msgspec import Raw

from cdc.connector import Emitter, Log
from cdc.errors import TransientError
from cdc.kafka import topics
from cdc.kafka.clients import Kafka
from cdc.kafka.records import Record, poll_records, read_spans
from cdc.rows import NULL, Op
from cdc.schema import Column, Schema, Type
from cdc_flink.build import CompiledStream, StreamPosition, WindowFinality
from cdc_flink.input_reader import KeyedSpill, open_event
from cdc_flink.sql_tables import FREE_SCALE, KEY, NUMERIC_TEXT, digits_of
from cdc_flink.sql_windows import FINAL
from cdc_flink.staging import microseconds

# JOINED: Sets `final` in the rows of a window that follows its table. Flink cannot: its timers take no retractions.

FINALIZED_AT_ONCE = 500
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


class _WindowEnd(msgspec.Struct):
    window_end: str


_decode_bounds = msgspec.json.Decoder(_WindowEnd).decode


def end_of(row: bytes) -> int:
    return microseconds(_decode_bounds(row).window_end) // 1000


class OpenWindows:
    """The results that are not final. Those of an earlier run are read from their topic when the first is due."""

    def __init__(self, kafka: Kafka, topic: str, finality: WindowFinality) -> None:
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
        for key, row in self._database.execute(due, (self._finality.watermark_ms, FINALIZED_AT_ONCE)).fetchall():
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


# JOINED: Flink's JSON in the value formats of every other event.

Convert = Callable[[Any], Any]

decode_result = msgspec.json.Decoder(dict[str, Any], float_hook=Decimal).decode


def row_converter(columns: Sequence[Column]) -> Convert:
    fields = [(each.name, _converter(each.type)) for each in columns]
    return lambda row: {name: convert(row[name]) for name, convert in fields}


def _converter(kind: Type) -> Convert:
    convert = _of_values(kind)
    return lambda value: None if value is None else convert(value)


def _of_values(kind: Type) -> Convert:
    if kind.element:
        element = _converter(kind.element)
        return lambda values: [element(each) for each in values]
    if kind.fields:
        return row_converter(kind.fields)
    if kind.kind == "decimal" and kind.name != NUMERIC_TEXT:
        scale = digits_of(kind)[1]
        return _free_decimal if scale == FREE_SCALE else lambda value: f"{Decimal(value):.{scale}f}"
    others: dict[str, Convert] = {"float": _float, "json": _json}
    return others.get(kind.kind, lambda value: value)


def _free_decimal(value: Decimal | int) -> str:
    return f"{Decimal(value):.{FREE_SCALE}f}".rstrip("0").removesuffix(".")


def _float(value: Decimal | int | str) -> Raw | str:
    if isinstance(value, str):
        return value  # NaN, or an infinity
    sign, digits, _ = (number := Decimal(repr(float(value))).normalize()).as_tuple()
    if -4 <= number.adjusted() < 15:
        return Raw(f"{number:f}".encode())
    mantissa = Decimal((sign, digits, 1 - len(digits)))
    return Raw(f"{mantissa}e{number.adjusted():+03}".encode())


def _json(text: str) -> Raw | str:
    try:
        return Raw(msgspec.json.format(text.encode(), indent=-1))
    except (msgspec.DecodeError, RecursionError):
        return text


# JOINED: Turns what Flink has committed into the stream's events.
# JOINED:
# JOINED: Flink writes an update as a delete and an insert, with other passing states between. All that one input recor
# JOINED: is in one of its transactions. So the relay takes whole transactions, a lap, and passes on only each key's la

_AMBIGUOUS = 'Its key has the text "null", which a view could not tell from NULL. Let the query give it another.'


def emit(emitter: Emitter, op: Op, key: bytes, row: bytes | None, offset: int = 0) -> None:
    now_us = time.time_ns() // 1000
    if row is None:
        emitter.emit(b"d", key, key, NULL, offset, 0, now_us)
    else:
        emitter.emit(op, key, NULL, row, offset, 0, now_us)


class Relay:
    def __init__(
        self,
        kafka: Kafka,
        log: Log,
        emitter: Emitter,
        topic: topics.Topic,
        results: str,
        blueprint: CompiledStream,
        position: StreamPosition,
    ) -> None:
        self._kafka = kafka
        self._log = log
        self._emitter = emitter
        self._topic = topic
        self._blueprint = blueprint
        self._lap = lap = position.lap
        self._finality = position.finality
        self._open = OpenWindows(kafka, results, position.finality) if blueprint.follows else None
        self._tick_key = msgspec.json.encode(dict.fromkeys(blueprint.key)) if blueprint.follows else None
        columns = {each.name: each for each in blueprint.columns}
        self._row = row_converter(blueprint.columns)
        self._key = row_converter([columns[name] for name in blueprint.key])
        self._spill = KeyedSpill()
        self._consumer = kafka.consumer()
        self._consumer.assign([TopicPartition(topic.name, 0, lap.start)])
        self._work = self._run_lap([], lap.start) if lap.start < lap.end else None

    def end(self) -> int:
        """Past all that Flink has written, committed or not."""
        return topics.end_offsets(self._kafka, self._topic)[0]

    def has_passed(self, offset: int) -> bool:
        return self._lap.start >= offset and not (self._open and self._open.are_due)

    def step(self) -> bool:
        """True if there was work."""
        if self._work is None:
            finalized = self._finalize()  # between laps, or a row would be final without what its lap adds
            records, reached = poll_records(self._consumer, 0)
            if (at := reached.get(0, 0)) <= self._lap.start:
                return finalized
            # Where the first open transaction starts, and so never within a checkpoint's results.
            self._lap.end = topics.end_offsets(self._kafka, self._topic, stable=True)[0]
            self._work = self._run_lap(records, at)
        if next(self._work, True):
            self._work = None
        return True

    def close(self) -> None:
        self._consumer.close()
        self._spill.close()
        if self._open:
            self._open.close()

    def _finalize(self) -> bool:
        if not (self._open and self._open.are_due):
            return False
        for key, row in self._open.take_due():
            self._pass_on(key, row, self._lap.start)
        return True

    def _run_lap(self, records: list[Record], at: int) -> Generator[None, None, None]:
        lap = self._lap
        while True:
            records = [each for each in records if each.offset < lap.end]
            if self._blueprint.updating and not self._blueprint.provisional:  # only the last need be converted
                records = sorted({each.key: each for each in records}.values(), key=attrgetter("offset"))
            self._spill.put(map(self._entry, records))
            if at >= lap.end:
                break
            yield
            records, reached = poll_records(self._consumer, 0.1)
            at = reached.get(0, at)
        if at > lap.end:
            self._consumer.seek(TopicPartition(self._topic.name, 0, lap.end))
        if self._tick_key and (tick := self._spill.get(self._tick_key)):
            self._finality.watermark_ms = end_of(tick)
        for key, row, offset in self._spill.entries(since=lap.done):
            if self._open is None:
                self._pass_on(key if self._blueprint.updating else key.partition(b" ")[2], row, offset)
            elif key != self._tick_key:
                self._pass_on(key, self._open.note(key, row), offset)
            lap.done = offset + 1
            if not self._log.room:
                yield
        self._spill.clear()
        lap.start = lap.done = lap.end

    def _entry(self, record: Record) -> tuple[bytes, bytes | None, int, int]:
        key = msgspec.json.encode(self._key(decode_result(record.key)[KEY]))
        if record.value is None:
            return key, None, record.offset, 0
        row = self._row(decode_result(record.value))
        # A window's final row outranks the last of its early ones, which may come after it.
        rank = self._blueprint.provisional and row[FINAL]
        identity = key if self._blueprint.updating else b"%d %b" % (record.offset, key)
        return identity, msgspec.json.encode(row), record.offset, rank

    def _pass_on(self, key: bytes, row: bytes | None, offset: int) -> None:
        if b'"null"' not in key or "null" not in msgspec.json.decode(key).values():
            emit(self._emitter, b"u" if self._blueprint.updating else b"c", key, row, offset)
        elif row is None:
            self._emitter.clear(key)
        else:
            self._emitter.reject(key, _AMBIGUOUS)


# JOINED: A stream's results as its topic holds them. They are to its views what a table is to others.

PAGE_ROWS = 500


class ResultTable:
    """Implements `cdc.Rows`."""

    def __init__(self, kafka: Kafka, schema: Schema) -> None:
        self.schema = schema
        self._kafka = kafka
        self._topic = self._describe()
        self._at = dict.fromkeys(range(self._topic.partitions), 0)
        self._spill = KeyedSpill()

    def catching_up(self) -> Iterator[None]:
        if self._describe() != self._topic:
            raise TransientError(f"The topic {self._topic.name} was replaced.")
        ends = topics.end_offsets(self._kafka, self._topic)
        for records, _ in read_spans(
            self._kafka, self._topic.name, {p: range(self._at[p], e) for p, e in ends.items()}
        ):
            events = ((each.key, event) for each in records if (event := open_event(each)))
            self._spill.put((key, None if event.op == "d" else bytes(event.after), 0, 0) for key, event in events)
            yield
        self._at = ends

    def known(self, keys: Sequence[bytes] | None = None) -> Iterator[tuple[bytes, bytes | None]]:
        """All the rows, or these keys with or without theirs."""
        if keys is None:
            return ((key, row) for key, row, _ in self._spill.entries() if row is not None)
        return ((key, self._spill.get(key)) for key in keys)

    def estimate(self) -> int:
        return 0

    def scan(self) -> Iterator[Mapping[bytes, bytes | None]]:
        return self._pages(None)

    def fetch(self, keys: Sequence[bytes]) -> Iterator[Mapping[bytes, bytes | None]]:
        return self._pages(keys)

    def close(self) -> None:
        self._spill.close()

    def _pages(self, keys: Sequence[bytes] | None) -> Iterator[Mapping[bytes, bytes | None]]:
        for _ in self.catching_up():
            pass
        yield from map(dict, chunked((each for each in self.known(keys) if each[1] is not None), PAGE_ROWS))

    def _describe(self) -> topics.Topic:
        if topic := topics.find(self._kafka, self.schema.topic):
            return topic
        raise TransientError(f"The topic {self.schema.topic} is gone.")
