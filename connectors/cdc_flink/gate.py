"""Passes a stream's inputs on to Flink, with the watermark among them."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial

import msgspec
from msgspec import Raw

from cdc.connector import Emitter, Log, Message
from cdc.errors import TransientError
from cdc.kafka.clients import Kafka
from cdc.kafka.dead_letters import DeadLetter
from cdc.retry import Interval
from cdc.rows import Event
from cdc_flink.build import BuildNames, CompiledStream, EventCounts, StreamInput, StreamPosition
from cdc_flink.event_time import Window
from cdc_flink.input_reader import InputReader, InputRecord, InsertRun
from cdc_flink.settings import StreamSettings
from cdc_flink.staging import FlinkRowFormat, NullTime, StagedTopic, UnreadableRow, Values, time_text
from cdc_flink.watermark import NEVER, Partition, Watermark, is_late, trusted_time

# JOINED: Decides what becomes of each change to an input: Flink gets it, or it is listed or counted.

LISTED_KEY_BYTES = 20_000  # more than Postgres can index

_encode = msgspec.json.encode


class InputRowKey(msgspec.Struct, rename={"input": "$input"}):
    """The key of a dead letter about an input, among those about results."""

    input: str
    key: Raw


class LatenessFilter:
    def __init__(
        self,
        spec: StreamInput,
        blueprint: CompiledStream,
        names: BuildNames,
        log: Log,
        letters: Emitter,
        counts: EventCounts,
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
        self._format = FlinkRowFormat(spec)
        self.staged = StagedTopic(log, names.staged(spec.name), spec, self._format)
        self._letter_key = b'{"$input":%b,"key":%%b}' % _encode(spec.name)
        takers = {"rows": self._take_row, "table": self._take_upsert, "versions": self._take_version}
        self._take_change: Callable[[InputRecord, Event], int | None] | None = takers.get(spec.role)

    def take(self, arrival: InputRecord) -> int | None:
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
        except UnreadableRow as why:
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

    def _pass_over(self, arrival: InputRecord, event: Event) -> None:
        """A row that came before, and that the query cannot take back."""
        if self._ignores_changes or not (event.op == "d" or arrival.sighting == "changed"):
            self._counts.ignored += event.op != "r"
            return
        what = "was deleted" if event.op == "d" else "has changed in a column that the stream uses"
        self._list(
            arrival.record.key, f"Late: the row {what}. The results keep it as it first came, if it was in time."
        )
        self._counts.late += 1

    def _take_row(self, arrival: InputRecord, event: Event) -> int | None:
        key, time_us = arrival.record.key, None
        try:
            if event.op == "d":
                self.staged.no_row(key)
            else:
                values = self._format.values(event.after)
                try:
                    time_us = self._time(values, event)
                except NullTime:
                    time_us = None  # such as an order that is yet to be paid, which is in no window
                self.staged.row(key, event, values, time_us, self._windows(time_us))
        except UnreadableRow:
            self.staged.no_row(key)  # or it would count as it was before
            raise
        self._counts.counted += 1
        return None if time_us is None else time_us // 1000

    def _take_upsert(self, arrival: InputRecord, event: Event) -> None:
        if (key := self._key_of(arrival, event)) is None:
            return
        try:
            self.staged.upsert(key, None if event.op == "d" else self._format.values(event.after))
        except UnreadableRow:
            self.staged.upsert(key, None)  # or it would count as it was before
            raise
        self._counts.counted += 1

    def _take_version(self, arrival: InputRecord, event: Event) -> None:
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

    def _key_of(self, arrival: InputRecord, event: Event) -> Values | None:
        try:
            return self._format.key(arrival.record.key)
        except UnreadableRow:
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
            raise UnreadableRow("its window reaches outside the years 1 to 9999") from None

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


# JOINED: Passes a stream's inputs on to Flink, with the watermark written in among them.
# JOINED:
# JOINED: So lateness is decided once, in the transaction that also moves our offsets. Flink never meets a late event,
# JOINED: partition or a value that it cannot read, each of which it would lose without a word.

REVIEW_SECONDS = 0.5

Ends = Mapping[str, dict[int, int]]  # by input


class Gate:
    def __init__(
        self,
        kafka: Kafka,
        log: Log,
        letters: Emitter,
        names: BuildNames,
        blueprint: CompiledStream,
        position: StreamPosition,
        settings: StreamSettings,
    ) -> None:
        self.idle_seconds = settings.idle.total_seconds()
        self.holds_results = not blueprint.follows  # whether any waits for the watermark
        self._blueprint = blueprint
        self.reviewed_at = 0.0
        self._log = log
        self._position = position
        with ExitStack() as stack:
            open_source = partial(InputReader, kafka, names.stream.pipeline)
            self._sources = [
                stack.enter_context(closing(open_source(each, position.inputs[each.name]))) for each in blueprint.inputs
            ]
            self.close: Callable[[], None] = stack.pop_all().close
        self._events = [each for each in self._sources if each.spec.role == "events" or each.spec.follows]
        self._tables = [each for each in self._sources if each not in self._events]
        self._timed = [each for each in self._events if each.spec in blueprint.timed_inputs]
        marks = {
            (each.spec.name, number): each.place.newest_ms.get(number, NEVER) - _delay(each)
            for each in self._timed
            for number in each.place.offsets
        }
        self.watermark = Watermark(NEVER if position.watermark_ms is None else position.watermark_ms, marks)
        as_events = {name for name, each in settings.all_inputs.items() if each.form == "events"}
        if position.heard_ms is None and position.watermark_ms is not None:
            position.heard_ms = time.time_ns() // 1_000_000  # format 1 lacks it
        self._judges = {
            each.name: LatenessFilter(
                each, blueprint, names, log, letters, position.counts, self.watermark, each.name in as_events
            )
            for each in blueprint.inputs
        }
        self._heard: dict[Partition, float] = dict.fromkeys(marks, time.monotonic())
        self._review = Interval(REVIEW_SECONDS)
        self._unreviewed: Ends | None = None

    def ends(self) -> Ends:
        return {each.spec.name: each.ends() for each in self._sources}

    def has_read(self, ends: Ends) -> bool:
        return not any(each.in_snapshot or each.behind(ends[each.spec.name]) for each in self._sources)

    def mark_all(self, mark: float) -> None:
        """No event is still to come from before this."""
        for partition in self._heard:
            self.watermark.mark(partition, mark)

    def step(self) -> bool:
        """True if there was work."""
        if any(each.work() for each in self._sources):
            return True
        if self._unreviewed is None and not any(each.pending for each in self._events):
            self._fetch_events()
        for each in self._tables:
            each.fetch()
        busy = any(each.pending for each in self._sources)
        for each in self._tables:
            self._judge(each)
        if self._review_watermark():
            for each in self._events:
                self._judge(each)
        self._announce()
        for judge in self._judges.values():
            judge.staged.flush()
        return busy

    def _fetch_events(self) -> None:
        if quiet_review := self._review.due():
            for each in self._timed:
                if _kind(each) == "processing":
                    for number in each.place.offsets:
                        self.watermark.mark((each.spec.name, number), time.time_ns() // 1_000_000 - _delay(each))
        for each in self._events:
            each.fetch()
        if any(each.pending for each in self._timed) or (quiet_review and self.watermark.held_by):
            # After the fetch, so these ends cover all that was committed before the events in hand.
            self._unreviewed = self.ends()

    def _review_watermark(self) -> bool:
        """False while a table lacks versions that the events in hand may need."""
        if (ends := self._unreviewed) is None:
            return True
        if any(each.behind(ends[each.spec.name]) for each in self._tables if each.spec.role == "versions"):
            return False
        self._unreviewed, self.reviewed_at = None, time.monotonic()
        awake = {partition for partition, heard in self._heard.items() if self.reviewed_at - heard < self.idle_seconds}
        awake |= {(each.spec.name, number) for each in self._timed for number in each.behind(ends[each.spec.name])}
        self.watermark.review(sorted(awake), frozen=any(each.in_snapshot for each in self._timed))
        return True

    def _judge(self, source: InputReader) -> None:
        name, newest, now = source.spec.name, source.place.newest_ms, time.monotonic()
        judge, timed, delay = self._judges[name], source in self._timed, _delay(source)
        dated = _kind(source) == "column"
        time_ms: int | None
        commits: dict[int, int] = {}  # the last in each partition
        counts = self._position.counts
        # An insert may have to clear its key's dead letter.
        for arrival in source.arrivals(None if counts.unreadable else self.watermark):
            if isinstance(arrival, InsertRun):
                judge.staged.events(arrival.rows)
                counts.counted += len(arrival.rows)
                time_ms, commit_ms, number = arrival.newest_ms, arrival.commit_ms, arrival.last.partition
            elif (time_ms := judge.take(arrival)) is not None and arrival.event:
                commit_ms, number = arrival.event.version // 1000, arrival.record.partition
            else:
                continue
            if dated and (time_ms := trusted_time(source.place, time_ms, commit_ms)) is None:
                continue
            commits[number] = commit_ms
            if number not in newest or time_ms > newest[number]:
                newest[number] = time_ms
                if timed:
                    self.watermark.mark((name, number), time_ms - delay)
        if timed and commits:
            self._heard |= {(name, number): now for number in commits}
            self._position.heard_ms = max(self._position.heard_ms or 0, *commits.values())

    def _announce(self) -> None:
        position, watermark = self._position, self.watermark
        holder = watermark.held_by
        position.held_by = holder and f"{position.inputs[holder[0]].topic.name}, partition {holder[1]}"
        if watermark.value not in (NEVER, position.watermark_ms):
            position.watermark_ms = int(watermark.value)
            for judge in self._judges.values():  # Flink's trails ours by the lateness that is allowed
                judge.staged.tick(position.watermark_ms - self._blueprint.lateness_ms)


def _kind(source: InputReader) -> str | None:
    return source.spec.clock.kind if source.spec.clock else None


def _delay(source: InputReader) -> int:
    return source.spec.clock.delay_ms if source.spec.clock else 0
