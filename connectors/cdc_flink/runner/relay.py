"""The relay turns what Flink has committed into the stream's events, in the value formats of all others.

Flink writes an update as a delete and an insert, with other passing states between. All that one input record causes
is in one of its transactions, so only each key's last state in a range of whole transactions is passed on.
"""

import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from decimal import Decimal
from operator import attrgetter
from typing import Any

import msgspec
from confluent_kafka import TopicPartition
from more_itertools import chunked, consume
from msgspec import Raw

from cdc import Column, Emitter, TransientError, Type
from cdc.kafka import topics
from cdc.kafka.clients import Kafka
from cdc.kafka.records import Record, poll_records, whole_topic
from cdc.rows import NULL, Op, decode_row
from cdc.spill import KeyedSpill, open_spill
from cdc_flink.build import WindowFinality
from cdc_flink.context import BuildContext
from cdc_flink.runner.input_reader import read_events
from cdc_flink.runner.staging import microseconds
from cdc_flink.sql.windows import FINAL
from cdc_flink.tables import BOUNDS, FREE_SCALE, KEY, NUMERIC_TEXT, digits_of

Convert = Callable[[Any], Any]

FINALIZED_AT_ONCE = 500
decode_result = msgspec.json.Decoder(dict[str, Any], float_hook=Decimal).decode
PAGE_ROWS = 500
_OPEN, _FINAL = b'"final":false}', b'"final":true}'  # it is the last column
_TABLES = """
    CREATE TABLE results (key BLOB PRIMARY KEY, row BLOB, end_ms INTEGER, by_this_run INTEGER);
    CREATE INDEX open_results ON results (end_ms) WHERE end_ms IS NOT NULL;
"""
_PUT = """
    INSERT INTO results VALUES (?1, ?2, ?3, ?4)
    ON CONFLICT (key) DO UPDATE SET row = ?2, end_ms = ?3, by_this_run = ?4 WHERE ?4 >= by_this_run
"""
_AMBIGUOUS = 'Its key has the text "null", which a view could not tell from NULL. Let the query use other text.'


class Relay:
    """Reads whole transactions of Flink's output, and emits each key's last state in them."""

    def __init__(self, build: BuildContext) -> None:
        self._kafka = kafka = build.stream.kafka
        self._writer, self._emitter = build.writer, build.emitter
        self._compiled = compiled = build.compiled
        [self._topic] = (each for each in build.position.own_topics if each.name == build.names.output)
        self._range, self._finality = build.position.relayed, build.position.finality
        self._open = OpenWindows(kafka, build.stream.names.topic, self._finality) if compiled.follows else None
        self._watermark_key = msgspec.json.encode(dict.fromkeys(compiled.key)) if compiled.follows else None
        columns = {each.name: each for each in compiled.columns}
        self._row = row_converter(compiled.columns)
        self._key = row_converter([columns[name] for name in compiled.key])
        self._spill = KeyedSpill()
        self._consumer = kafka.consumer()
        self._consumer.assign([TopicPartition(self._topic.name, 0, self._range.start)])
        self._work = self._relay_range([], self._range.start) if self._range.start < self._range.end else None

    def end(self) -> int:
        """Returns the offset after all that Flink has written, committed or not."""
        return topics.end_offsets(self._kafka, self._topic)[0]

    def has_passed(self, offset: int) -> bool:
        return self._range.start >= offset and not (self._open and self._open.are_due)

    def step(self) -> bool:
        """Returns True if there was work."""
        if self._work is None:
            finalized = self._finalize()  # between ranges, or a row would be final without what its range adds
            records, reached = poll_records(self._consumer, 0)
            if (at := reached.get(0, 0)) <= self._range.start:
                return finalized
            # Where the first open transaction starts, and so never within a checkpoint's results.
            self._range.end = topics.end_offsets(self._kafka, self._topic, stable=True)[0]
            self._work = self._relay_range(records, at)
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
            self._pass_on(key, row, self._range.start)
        return True

    def _relay_range(self, records: list[Record], at: int) -> Generator[None, None, None]:
        offsets = self._range
        while True:
            records = [each for each in records if each.offset < offsets.end]
            if self._compiled.updating and not self._compiled.provisional:  # only the last need be converted
                records = sorted({each.key: each for each in records}.values(), key=attrgetter("offset"))
            self._spill.put(map(self._entry, records))
            if at >= offsets.end:
                break
            yield
            records, reached = poll_records(self._consumer, 0.1)
            at = reached.get(0, at)
        if at > offsets.end:
            self._consumer.seek(TopicPartition(self._topic.name, 0, offsets.end))
        if self._watermark_key and (watermark := self._spill.get(self._watermark_key)):
            self._finality.watermark_ms = _end_of(watermark)
        for key, row, offset in self._spill.entries(since=offsets.done):
            if self._open is None:
                self._pass_on(key if self._compiled.updating else key.partition(b" ")[2], row, offset)
            elif key != self._watermark_key:
                self._pass_on(key, self._open.note(key, row), offset)
            offsets.done = offset + 1
            if not self._writer.room:
                yield
        self._spill.clear()
        offsets.start = offsets.done = offsets.end

    def _entry(self, record: Record) -> tuple[bytes, bytes | None, int, int]:
        key = msgspec.json.encode(self._key(decode_result(record.key)[KEY]))
        if record.value is None:
            return key, None, record.offset, 0
        row = self._row(decode_result(record.value))
        # A window's final row outranks the last of its early ones, which may come after it.
        rank = self._compiled.provisional and row[FINAL]
        identity = key if self._compiled.updating else b"%d %b" % (record.offset, key)
        return identity, msgspec.json.encode(row), record.offset, rank

    def _pass_on(self, key: bytes, row: bytes | None, offset: int) -> None:
        if b'"null"' not in key or "null" not in msgspec.json.decode(key).values():
            emit(self._emitter, b"u" if self._compiled.updating else b"c", key, row, offset)
        elif row is None:
            self._emitter.clear(key)
        else:
            self._emitter.reject(key, _AMBIGUOUS)


def emit(emitter: Emitter, op: Op, key: bytes, row: bytes | None, offset: int = 0) -> None:
    now_us = time.time_ns() // 1000
    if row is None:
        emitter.emit(b"d", key, key, NULL, offset, 0, now_us)
    else:
        emitter.emit(op, key, NULL, row, offset, 0, now_us)


class OpenWindows:
    """Sets `final` in a window that follows its table. Flink cannot, since its timers take no retractions.

    It keeps the results that are not final. Those of an earlier run are read from their topic when the first is due.
    """

    def __init__(self, kafka: Kafka, topic: str, finality: WindowFinality) -> None:
        self._finality = finality
        self._database = open_spill()
        self._database.executescript(_TABLES)
        self._earlier = self._read_earlier(kafka, topic, whole_topic(kafka, _existing(kafka, topic)))

    @property
    def are_due(self) -> bool:
        first, watermark = self._finality.first_end_ms, self._finality.watermark_ms
        return first is not None and watermark is not None and first <= watermark

    def note(self, key: bytes, row: bytes | None) -> bytes | None:
        """Takes a result as Flink gives it, and returns it as it is to be written."""
        finality, end_ms = self._finality, None if row is None else _end_of(row)
        if row and end_ms is not None:
            if finality.watermark_ms is not None and end_ms <= finality.watermark_ms:
                row, end_ms = _as_final(row), None
            elif finality.first_end_ms is None or end_ms < finality.first_end_ms:
                finality.first_end_ms = end_ms
        self._database.execute(_PUT, (key, None if end_ms is None else row, end_ms, True))
        return row

    def take_due(self) -> Iterator[tuple[bytes, bytes]]:
        """Yields some keys with their final rows. Call it for as long as any `are_due`."""
        if not next(self._earlier, True):
            return
        due = "SELECT key, row FROM results WHERE end_ms <= ? LIMIT ?"
        for key, row in self._database.execute(due, (self._finality.watermark_ms, FINALIZED_AT_ONCE)).fetchall():
            self._database.execute("DELETE FROM results WHERE key = ?", [key])
            yield key, _as_final(row)
        first = "SELECT min(end_ms) FROM results WHERE end_ms IS NOT NULL"
        [self._finality.first_end_ms] = self._database.execute(first).fetchone()

    def close(self) -> None:
        self._earlier.close()
        self._database.close()

    def _read_earlier(self, kafka: Kafka, topic: str, spans: dict[int, range]) -> Generator[None, None, None]:
        with closing(read_events(kafka, topic, spans)) as batches:
            for events in batches:
                rows = {record.key: bytes(event.after) for record, event in events}
                entries = (
                    (key, row, _end_of(row), False) if row.endswith(_OPEN) else (key, None, None, False)
                    for key, row in rows.items()
                )
                self._database.executemany(_PUT, entries)
                yield


def _end_of(row: bytes) -> int:
    return microseconds(msgspec.json.decode(decode_row(row)[BOUNDS[1]])) // 1000


def _as_final(row: bytes) -> bytes:
    return row.removesuffix(_OPEN) + _FINAL


class ResultTable:
    """A stream's results as its topic holds them, collected on disk."""

    def __init__(self, kafka: Kafka, topic: str) -> None:
        self._kafka = kafka
        self._topic = _existing(kafka, topic)
        self._at = dict.fromkeys(range(self._topic.partitions), 0)
        self._spill = KeyedSpill()

    def catching_up(self) -> Iterator[None]:
        ends = same_topic_ends(self._kafka, self._topic)
        spans = {partition: range(self._at[partition], end) for partition, end in ends.items()}
        for events in read_events(self._kafka, self._topic.name, spans):
            self._spill.put((each.key, None if event.op == "d" else bytes(event.after), 0, 0) for each, event in events)
            yield
        self._at = ends

    def known(self, keys: Sequence[bytes] | None = None) -> Iterator[tuple[bytes, bytes | None]]:
        """Yields every key with its row, or only these keys, with None for one that has no row."""
        if keys is None:
            return ((key, row) for key, row, _ in self._spill.entries() if row is not None)
        return ((key, self._spill.get(key)) for key in keys)

    def close(self) -> None:
        self._spill.close()

    def pages(self, keys: Sequence[bytes] | None = None) -> Iterator[Mapping[bytes, bytes | None]]:
        """Catches up, and gives all the rows or those of these keys."""
        consume(self.catching_up())
        yield from map(dict, chunked((each for each in self.known(keys) if each[1] is not None), PAGE_ROWS))


def same_topic_ends(kafka: Kafka, topic: topics.Topic, stable: bool = False) -> dict[int, int]:
    if _existing(kafka, topic.name) != topic:
        raise TransientError(f"The topic {topic.name} was replaced.")
    return topics.end_offsets(kafka, topic, stable)


def _existing(kafka: Kafka, name: str) -> topics.Topic:
    if topic := topics.find(kafka, name):
        return topic
    raise TransientError(f"The topic {name} is gone.")


def row_converter(columns: Sequence[Column]) -> Convert:
    fields = [(each.name, _converter(each.type)) for each in columns]
    return lambda row: {name: convert(row[name]) for name, convert in fields}


def _converter(kind: Type) -> Convert:
    convert = _value_converter(kind)
    return lambda value: None if value is None else convert(value)


def _value_converter(kind: Type) -> Convert:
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
