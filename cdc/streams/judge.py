"""Decides what becomes of each change to an input: Flink gets it, or it is listed or counted."""

import time

import msgspec
from msgspec import Raw

from cdc.connector import Emitter, Log, Message
from cdc.errors import TransientError
from cdc.event import Event
from cdc.log.dead_letters import DeadLetter
from cdc.streams.blueprint import Blueprint, Input
from cdc.streams.input_values import RowFormat, Unreadable, time_text
from cdc.streams.names import BuildNames
from cdc.streams.position import Counts
from cdc.streams.source import Arrival
from cdc.streams.watermark import Watermark, is_late

LISTED_KEY_BYTES = 20_000  # more than Postgres can index

_encode = msgspec.json.encode


class InputRow(msgspec.Struct, rename={"input": "$input"}):
    """The key of a dead letter about an input, among those about results."""

    input: str
    key: Raw


class Judge:
    def __init__(
        self,
        spec: Input,
        blueprint: Blueprint,
        names: BuildNames,
        log: Log,
        letters: Emitter,
        counts: Counts,
        watermark: Watermark,
    ) -> None:
        self._spec = spec
        self._blueprint = blueprint
        self._staged, self._late = names.staged(spec.name), names.late
        self._log = log
        self._letters = letters
        self._counts = counts
        self._watermark = watermark
        self._format = RowFormat(spec)
        self._letter_key = b'{"$input":%b,"key":%%b}' % _encode(spec.name)

    def take(self, arrival: Arrival) -> int | None:
        """Returns its time, if it is an event that Flink was given."""
        record, event, first, earliest_ms = arrival
        if event is None:  # no row stands behind it, so no correction could clear a dead letter
            self._list(record.key, f"The record at partition {record.partition}, offset {record.offset} is no event.")
            self._counts.unreadable += 1
            return None
        letter = self._letter_key % record.key
        again = self._letters.is_rejected(letter)
        time_ms = None
        try:
            if self._spec.role != "events":
                self._take_change(record.key, event, earliest_ms)
            elif event.op != "d" and (first or again):
                time_ms = self._take_event(record.key, event)
            else:
                self._counts.ignored += event.op != "r"
        except Unreadable as why:
            self._counts.unreadable += not again
            if not self._blueprint.drops:
                self._letters.reject(letter, f"The stream did not take it: {why}. Correct the row.")
            return None
        if again:
            self._counts.unreadable -= event.op != "d"
            self._letters.clear(letter)
        return time_ms

    def tick(self, watermark_ms: int) -> None:
        """Flink's watermark is the last time that is over. It trails ours by the lateness that is allowed."""
        row = self._format.tick(watermark_ms - self._blueprint.lateness_ms - 1)
        self._send(None, row if self._spec.role == "events" else {"op": "d", "before": row})

    def _take_event(self, key: bytes, event: Event) -> int | None:
        values = self._format.values(bytes(event.after))
        time_ms, watermark, hop_ms = self._time(values, event), self._watermark.value, self._blueprint.hop_ms
        row = self._format.at(values, time_ms)
        if is_late(time_ms, watermark - self._blueprint.lateness_ms, hop_ms):
            self._report_late(key, row, time_ms, "It is in no result")
            return None
        self._send(None, row)
        self._counts.counted += 1
        self._counts.corrected += is_late(time_ms, watermark, hop_ms)
        return time_ms

    def _take_change(self, key: bytes, event: Event, earliest_ms: int | None) -> None:
        deleted = event.op == "d"
        try:
            key_values = self._format.values(key, self._spec.schema.key)
        except Unreadable:
            if deleted:
                return  # so Flink never had the row
            raise
        values = key_values if deleted else self._format.values(bytes(event.after))
        if self._spec.role == "table":
            self._send(key_values, None if deleted else values)
            return
        time_ms = event.version // 1000 if deleted else self._time(values, event)
        time_ms = time_ms if earliest_ms is None else max(time_ms, earliest_ms)
        row = self._format.at(values, time_ms)
        self._send(None, {"op": "d", "before": row} if deleted else {"op": "c", "after": row})
        if event.op != "r" and time_ms < self._watermark.value:
            self._report_late(key, row, time_ms, "Events up to the watermark were joined without it")

    def _time(self, values: dict[str, Raw], event: Event) -> int:
        assert self._spec.clock
        commit_ms = event.version // 1000  # unlike the commit's own stamp, it never goes back
        if self._spec.clock.kind == "processing":
            return int(max(time.time() * 1000, self._watermark.value))
        return commit_ms if self._spec.clock.kind == "commit" else self._format.own_time(values, commit_ms)

    def _report_late(self, key: bytes, row: dict[str, Raw], time_ms: int, outcome: str) -> None:
        times = f"its time is {time_text(time_ms)}Z, and the watermark was at {time_text(int(self._watermark.value))}Z"
        self._list(key, f"Late: {times}. {outcome}. {_encode(row).decode()}")
        self._counts.late += 1

    def _list(self, key: bytes, reason: str) -> None:
        letter = DeadLetter(self._spec.schema.topic, key[:LISTED_KEY_BYTES].decode(errors="replace"), reason)
        message = Message(self._late, letter.record_key, letter.record_value, {})
        if not self._blueprint.drops and (refusal := self._log.send(message)):
            raise TransientError(f"A late event cannot be listed. {refusal}")

    def _send(self, key: object, value: object) -> None:
        message = Message(
            self._staged, None if key is None else _encode(key), None if value is None else _encode(value), {}
        )
        if refusal := self._log.send(message):
            raise Unreadable(refusal.removesuffix("."))
