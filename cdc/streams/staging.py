"""Writes an input's staged topic, in the forms that `tables.py` declares."""

from functools import lru_cache

import msgspec

from cdc.connector import Log, Message
from cdc.errors import TransientError
from cdc.event import Event
from cdc.streams.blueprint import Input
from cdc.streams.calendar import Window
from cdc.streams.input_values import EARLIEST_MS, RowFormat, Unreadable, Values
from cdc.streams.tables import END, MICROS, START, TEXT, TIME_COUNT, VERSION, WATERMARK, WINDOWS

# Flink's JSON format takes an array for its rows, and a record costs far more than a row.
RECORD_BYTES = 16 << 10

_encode = msgspec.json.encode


@lru_cache(maxsize=512)
def _listed(windows: tuple[Window, ...]) -> msgspec.Raw:
    return msgspec.Raw(_encode([{START: start, END: end} for start, end in windows]))


class StagedTopic:
    """Its methods raise `Unreadable` for a row that Kafka would not take. Call `flush` before a commit."""

    def __init__(self, log: Log, topic: str, spec: Input, row_format: RowFormat) -> None:
        self._log = log
        self._topic = topic
        self._spec = spec
        self._format = row_format
        self._with_order = spec.ordered or spec.sorted
        self._counts_time, self._count_us = spec.exact and spec.role != "rows", 1 if spec.fine else 1000
        self._time_column = spec.clock.column if spec.clock and spec.clock.column not in spec.gate_only else None
        self._rows: list[bytes] = []
        self._size = 0

    def event(self, values: Values, time_us: int, version: int, windows: tuple[Window, ...]) -> None:
        row = self._timed(values, time_us, version)
        if not windows:
            self._add(row)
        for start, end in windows:  # to Flink, each is a window of its last millisecond
            self._add(row | {START: start, END: end, TIME_COUNT: end - 1})

    def row(self, key: bytes, event: Event, values: Values, time_us: int | None, windows: tuple[Window, ...]) -> None:
        row = self._timed(values, time_us, event.version)
        if windows:
            row[WINDOWS] = _listed(windows)
        self._add({"id": key.decode("latin-1"), "inserted": event.op == "c", "event": row})

    def events(self, rows: list[Values]) -> None:
        """Rows that are ready as they are, and that fit in one record."""
        self._add_text(_encode(rows)[1:-1])

    def no_row(self, key: bytes) -> None:
        self._add({"id": key.decode("latin-1")})

    def upsert(self, key: Values, values: Values | None) -> None:
        self._send(_encode(key), None if values is None else _encode(values))

    def version(self, values: Values, time_us: int, deleted: bool) -> None:
        row = self._timed(values, time_us, 0)
        self._send(None, _encode({"op": "d", "before": row} if deleted else {"op": "c", "after": row}))

    def tick(self, watermark_ms: int) -> None:
        """In a table of versions it is a delete before all time, which changes nothing."""
        spec, before_all = self._spec, EARLIEST_MS - 1
        if spec.follows:
            self._add({WATERMARK: max(watermark_ms, before_all)})
        elif spec.clock and spec.role != "rows":
            mark_us = max(watermark_ms, before_all) * 1000 - 1  # Flink's watermark is the last time that is over
            mark = mark_us // self._count_us if spec.exact else self._format.time(mark_us)
            tick = self._timed(self._format.any_key(), before_all * 1000, 0) | {WATERMARK: mark}
            if spec.role == "events":
                self._add(tick)
            else:
                self._send(None, _encode({"op": "d", "before": tick}))

    def flush(self) -> None:
        if rows := self._rows:
            self._rows, self._size = [], 0
            if refusal := self._log.send(Message(self._topic, None, b"[%b]" % b",".join(rows), {})):
                raise TransientError(f"Rows cannot be passed to Flink. {refusal}")

    def _timed(self, values: Values, time_us: int | None, version: int) -> Values:
        row = values.copy()
        for name in self._spec.as_text:
            row[TEXT + name] = row.get(name)
        for name in self._spec.gate_only:
            row.pop(name, None)
        if self._time_column:
            row[self._time_column] = None if time_us is None else self._format.time(time_us)
        if self._counts_time and time_us is not None:
            row[TIME_COUNT] = time_us // self._count_us
        if self._with_order:
            row[MICROS], row[VERSION] = time_us, version
        return row

    def _add(self, row: object) -> None:
        self._add_text(_encode(row))

    def _add_text(self, text: bytes) -> None:
        if self._size + len(text) > RECORD_BYTES:
            self.flush()
            if len(text) > RECORD_BYTES:
                self._send(None, b"[%b]" % text)
                return
        self._rows.append(text)
        self._size += len(text)

    def _send(self, key: bytes | None, value: bytes | None) -> None:
        if refusal := self._log.send(Message(self._topic, key, value, {})):
            raise Unreadable(refusal.removesuffix("."))
