"""Decides what becomes of each change to an input: Flink gets it, or it is listed or counted."""

import time
from collections.abc import Callable

import msgspec
from msgspec import Raw

from cdc.connector import Emitter, Log, Message
from cdc.errors import TransientError
from cdc.event import Event
from cdc.log.dead_letters import DeadLetter
from cdc.streams.blueprint import Blueprint, Input
from cdc.streams.calendar import Window
from cdc.streams.input_values import NoTime, RowFormat, Unreadable, Values, time_text
from cdc.streams.names import BuildNames
from cdc.streams.position import Counts
from cdc.streams.source import Arrival
from cdc.streams.staging import StagedTopic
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
        ignores_changes: bool,
    ) -> None:
        self._spec = spec
        self._blueprint = blueprint
        self._late = names.late
        self._log = log
        self._letters = letters
        self._counts = counts
        self._watermark = watermark
        self._ignores_changes = ignores_changes
        self._format = RowFormat(spec)
        self.staged = StagedTopic(log, names.staged(spec.name), spec, self._format)
        self._letter_key = b'{"$input":%b,"key":%%b}' % _encode(spec.name)
        takers = {"rows": self._take_row, "table": self._take_upsert, "versions": self._take_version}
        self._take_change: Callable[[Arrival, Event], int | None] | None = takers.get(spec.role)

    def take(self, arrival: Arrival) -> int | None:
        """Returns its time in milliseconds, if that may move the watermark."""
        record, event = arrival.record, arrival.event
        if event is None:  # no row stands behind it, so no correction could clear a dead letter
            self._list(record.key, f"The record at partition {record.partition}, offset {record.offset} is no event.")
            self._counts.unreadable += 1
            return None
        letter = self._letter_key % record.key
        again = self._letters.is_rejected(letter)
        time_ms = None
        try:
            if self._take_change:
                time_ms = self._take_change(arrival, event)
            elif event.op != "d" and (arrival.sighting == "new" or again):
                time_ms = self._take_event(record.key, event)
            elif not again:
                self._pass_over(arrival, event)
        except Unreadable as why:
            self._counts.unreadable += not again
            if not self._blueprint.drops:
                self._letters.reject(letter, f"The stream did not take it: {why}. Correct the row.")
            return None
        if again:
            self._counts.unreadable -= event.op != "d"
            self._letters.clear(letter)
        return time_ms

    def _take_event(self, key: bytes, event: Event) -> int | None:
        values = self._format.values(event.after)
        time_us, watermark = self._time(values, event), self._watermark.value
        windows = self._windows(time_us) if self._spec.calendar else ()
        due_ms = windows[0][1] - 1 if windows else time_us // 1000  # such a window is due in its last millisecond
        behind = due_ms < watermark and is_late(due_ms, watermark, self._blueprint.hop_ms)
        if behind and is_late(due_ms, watermark - self._blueprint.lateness_ms, self._blueprint.hop_ms):
            self._report_late(key, values, time_us, "It is in no result")
            return None
        self.staged.event(values, time_us, event.version, windows)
        self._counts.counted += 1
        self._counts.corrected += behind
        return time_us // 1000

    def _pass_over(self, arrival: Arrival, event: Event) -> None:
        """A row that came before, and that the query cannot take back."""
        if self._ignores_changes or not (event.op == "d" or arrival.sighting == "changed"):
            self._counts.ignored += event.op != "r"
            return
        what = "was deleted" if event.op == "d" else "has changed in a column that the stream uses"
        self._list(
            arrival.record.key, f"Late: the row {what}. The results keep it as it first came, if it was in time."
        )
        self._counts.late += 1

    def _take_row(self, arrival: Arrival, event: Event) -> int | None:
        key, time_us = arrival.record.key, None
        try:
            if event.op == "d":
                self.staged.no_row(key)
            else:
                values = self._format.values(event.after)
                try:
                    time_us = self._time(values, event)
                except NoTime:
                    time_us = None  # such as an order that is yet to be paid, which is in no window
                self.staged.row(key, event, values, time_us, self._windows(time_us))
        except Unreadable:
            self.staged.no_row(key)  # or it would count as it was before
            raise
        self._counts.counted += 1
        return None if time_us is None else time_us // 1000

    def _take_upsert(self, arrival: Arrival, event: Event) -> None:
        if (key := self._key_of(arrival, event)) is None:
            return
        try:
            self.staged.upsert(key, None if event.op == "d" else self._format.values(event.after))
        except Unreadable:
            self.staged.upsert(key, None)  # or it would count as it was before
            raise
        self._counts.counted += 1

    def _take_version(self, arrival: Arrival, event: Event) -> None:
        if (key := self._key_of(arrival, event)) is None:
            return
        deleted = event.op == "d"
        values = key if deleted else self._format.values(event.after)
        time_us = event.version if deleted else self._time(values, event)
        time_us = time_us if arrival.earliest_us is None else max(time_us, arrival.earliest_us)
        self.staged.version(values, time_us, deleted)
        if event.op != "r" and time_us // 1000 < self._watermark.value:
            self._report_late(arrival.record.key, values, time_us, "Events up to the watermark were joined without it")
        else:
            self._counts.counted += 1

    def _key_of(self, arrival: Arrival, event: Event) -> Values | None:
        try:
            return self._format.key(arrival.record.key)
        except Unreadable:
            if event.op == "d":
                return None  # so Flink never had the row
            raise

    def _time(self, values: Values, event: Event) -> int:
        """In microseconds. The version serves as the commit time, since it never goes back."""
        assert self._spec.clock
        if self._spec.clock.kind == "processing":
            return int(max(time.time() * 1000, self._watermark.value) * 1000)
        return event.version if self._spec.clock.kind == "commit" else self._format.own_time(values, event.version)

    def _windows(self, time_us: int | None) -> tuple[Window, ...]:
        calendar = self._spec.calendar
        try:
            return calendar.windows(time_us // 1000) if calendar and time_us is not None else ()
        except (OverflowError, ValueError):
            raise Unreadable("its window reaches outside the years 1 to 9999") from None

    def _report_late(self, key: bytes, values: Values, time_us: int, outcome: str) -> None:
        time, watermark = time_text(time_us // 1000), time_text(int(self._watermark.value))
        times = f"its time is {time}Z, and the watermark was at {watermark}Z"
        self._list(key, f"Late: {times}. {outcome}. {_encode(values).decode()}")
        self._counts.late += 1

    def _list(self, key: bytes, reason: str) -> None:
        letter = DeadLetter(self._spec.schema.topic, key[:LISTED_KEY_BYTES].decode(errors="replace"), reason)
        message = Message(self._late, letter.record_key, letter.record_value, {})
        if not self._blueprint.drops and (refusal := self._log.send(message)):
            raise TransientError(f"A late event cannot be listed. {refusal}")
