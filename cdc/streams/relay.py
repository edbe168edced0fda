"""Turns what Flink has committed into the stream's events.

Flink writes an update as a delete and an insert, with other passing states between. All that one input record causes
is in one of its transactions. So the relay takes whole transactions, a lap, and passes on only each key's last state.
"""

import time
from collections.abc import Generator
from operator import attrgetter

import msgspec
from confluent_kafka import TopicPartition

from cdc.connector import Emitter, Log
from cdc.event import NULL, Op
from cdc.log import topics
from cdc.log.clients import Kafka
from cdc.log.records import Record, take
from cdc.streams.blueprint import Blueprint
from cdc.streams.keyed_spill import KeyedSpill
from cdc.streams.open_windows import OpenWindows, end_of
from cdc.streams.position import Position
from cdc.streams.result_values import decode_result, row_converter
from cdc.streams.tables import KEY
from cdc.streams.windows import FINAL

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
        blueprint: Blueprint,
        position: Position,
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
            records, reached = take(self._consumer, 0)
            if (at := reached.get(0, 0)) <= self._lap.start:
                return finalized
            # Where the first open transaction starts, and so never within a checkpoint's results.
            self._lap.end = topics.end_offsets(self._kafka, self._topic, settled=True)[0]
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
            records, reached = take(self._consumer, 0.1)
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
