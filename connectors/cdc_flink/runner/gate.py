"""The gate passes a stream's inputs on to Flink, with the watermark written in among them.

So lateness is decided once, in the transaction that also moves our offsets. Flink never meets a late event, an idle
partition or a value that it cannot read, each of which it would silently lose.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing

import msgspec
from msgspec import Raw

from cdc import Message, TransientError
from cdc.kafka.checkpoint import now_ms
from cdc.kafka.dead_letters import DeadLetter, listed_key
from cdc.retry import Interval
from cdc.rows import Event
from cdc_flink.build import InputPosition, StreamInput
from cdc_flink.context import BuildContext
from cdc_flink.event_time import NEVER, Partition, Watermark, Window, is_late
from cdc_flink.runner.input_reader import InputReader, InputRecord, InsertRun
from cdc_flink.runner.staging import FlinkRowFormat, NullTime, StagedTopic, UnreadableRow, Values, time_text

Ends = Mapping[str, dict[int, int]]  # by input

REVIEW_SECONDS = 0.5
AHEAD_MS = 60_000  # an event dated more than this after its commit does not advance the watermark
_encode = msgspec.json.encode


class Gate:
    """Reads a stream's inputs, keeps its watermark, and stages the events that are on time."""

    def __init__(self, build: BuildContext) -> None:
        self._compiled = compiled = build.compiled
        self._position = position = build.position
        self.idle_seconds = build.stream.settings.idle.total_seconds()
        self.reviewed_at = 0.0
        with ExitStack() as stack:
            self._readers = [stack.enter_context(closing(InputReader(build, each))) for each in compiled.inputs]
            self.close: Callable[[], None] = stack.pop_all().close
        self._events = [each for each in self._readers if each.spec.role == "events" or each.spec.follows]
        self._tables = [each for each in self._readers if each not in self._events]
        self._timed = [each for each in self._events if each.spec in compiled.timed_inputs]
        proposals = {
            (each.spec.name, number): each.position.newest_ms.get(number, NEVER) - each.delay_ms
            for each in self._timed
            for number in each.position.offsets
        }
        self.watermark = Watermark(NEVER if position.watermark_ms is None else position.watermark_ms, proposals)
        if position.last_commit_ms is None and position.watermark_ms is not None:
            position.last_commit_ms = now_ms()  # release 0.1.0 did not store it
        self._filters = {each.name: LatenessFilter(build, each, self.watermark) for each in compiled.inputs}
        self._last_event_at: dict[Partition, float] = dict.fromkeys(proposals, time.monotonic())
        self._review = Interval(REVIEW_SECONDS)
        self._unreviewed: Ends | None = None

    def ends(self) -> Ends:
        return {each.spec.name: each.ends() for each in self._readers}

    def has_read(self, ends: Ends) -> bool:
        return not any(each.in_snapshot or each.behind(ends[each.spec.name]) for each in self._readers)

    def catching_up(self) -> Iterator[None]:
        """Yields until calls of `step` have read all that is in the inputs now."""
        ends = self.ends()
        while not self.has_read(ends):
            yield

    def advance_to(self, time_ms: float) -> None:
        """Advances the watermark. The caller knows that no earlier event is still to come."""
        for partition in self._last_event_at:
            self.watermark.propose(partition, time_ms)

    def step(self) -> bool:
        """Returns True if there was work."""
        if any(each.scan() for each in self._readers):
            return True
        if self._unreviewed is None and not any(each.pending for each in self._events):
            self._fetch_events()
        for each in self._tables:
            each.fetch()
        busy = any(each.pending for each in self._readers)
        for each in self._tables:
            self._filter(each)
        if self._review_watermark():
            for each in self._events:
                self._filter(each)
        self._stage_watermark()
        for input_filter in self._filters.values():
            input_filter.staged.flush()
        return busy

    def _fetch_events(self) -> None:
        if quiet_review := self._review.due():
            for each in self._timed:
                if each.clock_kind == "processing":
                    for number in each.position.offsets:
                        self.watermark.propose((each.spec.name, number), now_ms() - each.delay_ms)
        for each in self._events:
            each.fetch()
        if any(each.pending for each in self._timed) or (quiet_review and self.watermark.held_by):
            # After the fetch, so these ends cover all that was committed before the events in hand.
            self._unreviewed = self.ends()

    def _review_watermark(self) -> bool:
        """Returns False while a table lacks versions that the events in hand may need."""
        if (ends := self._unreviewed) is None:
            return True
        if any(each.behind(ends[each.spec.name]) for each in self._tables if each.spec.role == "versions"):
            return False
        self._unreviewed, self.reviewed_at = None, time.monotonic()
        active = {each for each, at in self._last_event_at.items() if self.reviewed_at - at < self.idle_seconds}
        active |= {(each.spec.name, number) for each in self._timed for number in each.behind(ends[each.spec.name])}
        self.watermark.review(sorted(active), frozen=any(each.in_snapshot for each in self._timed))
        return True

    def _filter(self, reader: InputReader) -> None:
        name, newest, now = reader.spec.name, reader.position.newest_ms, time.monotonic()
        input_filter, timed, delay = self._filters[name], reader in self._timed, reader.delay_ms
        dated = reader.clock_kind == "column"
        time_ms: int | None
        commits: dict[int, int] = {}  # the last in each partition
        counts = self._position.counts
        # An insert may have to clear its key's dead letter.
        for change in reader.take_fetched(None if counts.unreadable else self.watermark):
            if isinstance(change, InsertRun):
                input_filter.staged.events(change.rows)
                counts.counted += len(change.rows)
                time_ms, commit_ms, number = change.newest_ms, change.commit_ms, change.last.partition
            elif (time_ms := input_filter.take(change)) is not None and change.event:
                commit_ms, number = change.event.version // 1000, change.record.partition
            else:
                continue
            if dated and (time_ms := trusted_time(reader.position, time_ms, commit_ms)) is None:
                continue
            commits[number] = commit_ms
            if number not in newest or time_ms > newest[number]:
                newest[number] = time_ms
                if timed:
                    self.watermark.propose((name, number), time_ms - delay)
        if timed and commits:
            self._last_event_at |= {(name, number): now for number in commits}
            self._position.last_commit_ms = max(self._position.last_commit_ms or 0, *commits.values())

    def _stage_watermark(self) -> None:
        position, watermark = self._position, self.watermark
        holder = watermark.held_by
        position.held_by = holder and f"{position.inputs[holder[0]].topic.name}, partition {holder[1]}"
        if watermark.value not in (NEVER, position.watermark_ms):
            position.watermark_ms = int(watermark.value)
            for input_filter in self._filters.values():  # Flink's trails ours by the lateness that is allowed
                input_filter.staged.watermark(position.watermark_ms - self._compiled.lateness_ms)


class InputRowKey(msgspec.Struct, rename={"input": "$input"}):
    """The key of a dead letter about an input, among those about results."""

    input: str
    key: Raw

    @classmethod
    def parse(cls, key: bytes) -> "InputRowKey | None":
        try:
            return msgspec.json.decode(key, type=cls)
        except msgspec.DecodeError:
            return None


class LatenessFilter:
    """Decides what becomes of each change to one input: Flink gets it, or it is counted or dead-lettered."""

    def __init__(self, build: BuildContext, spec: StreamInput, watermark: Watermark) -> None:
        self._spec = spec
        self._compiled, self._writer, self._emitter = build.compiled, build.writer, build.emitter
        self._late = build.names.late
        self._counts = build.position.counts
        self._watermark = watermark
        given = build.stream.settings.all_inputs.get(spec.name)  # the file may have other inputs than the build
        self._ignores_changes = given is not None and given.form == "events"
        self._format = FlinkRowFormat(spec)
        self.staged = StagedTopic(build.writer, build.names.staged(spec.name), spec, self._format)
        self._letter_key = b'{"$input":%b,"key":%%b}' % _encode(spec.name)
        takers = {"rows": self._take_row, "table": self._take_upsert, "versions": self._take_version}
        self._take_change: Callable[[InputRecord, Event], int | None] | None = takers.get(spec.role)

    def take(self, change: InputRecord) -> int | None:
        """Filters one change. Returns its time in milliseconds, if that may move the watermark."""
        record, event = change.record, change.event
        if event is None:  # it belongs to no row, so no correction could clear a dead letter
            place = f"partition {record.partition}, offset {record.offset}"
            self._write_late(record.key, f"The record at {place} is not an event.")
            self._counts.unreadable += 1
            return None
        letter = self._letter_key % record.key
        was_rejected = self._emitter.is_rejected(letter)
        time_ms = None
        try:
            if self._take_change:
                time_ms = self._take_change(change, event)
            elif event.op != "d" and (change.novelty == "new" or was_rejected):
                time_ms = self._take_event(record.key, event)
            elif not was_rejected:
                self._skip_change(change, event)
        except UnreadableRow as why:
            self._counts.unreadable += not was_rejected
            if not self._compiled.drops:
                self._emitter.reject(letter, f"The stream skipped it: {why}. Correct the row.")
            return None
        if was_rejected:
            self._counts.unreadable -= event.op != "d"
            self._emitter.clear(letter)
        return time_ms

    def _take_event(self, key: bytes, event: Event) -> int | None:
        values = self._format.values(event.after)
        time_us, watermark = self._time(values, event), self._watermark.value
        windows = self._windows(time_us) if self._spec.calendar else ()
        due_ms = windows[0][1] - 1 if windows else time_us // 1000  # such a window is due in its last millisecond
        behind = due_ms < watermark and is_late(due_ms, watermark, self._compiled.hop_ms)
        if behind and is_late(due_ms, watermark - self._compiled.lateness_ms, self._compiled.hop_ms):
            self._report_late(key, values, time_us, "It was left out of the results")
            return None
        self.staged.event(values, time_us, event.version, windows)
        self._counts.counted += 1
        self._counts.corrected += behind
        return time_us // 1000

    def _skip_change(self, change: InputRecord, event: Event) -> None:
        """Counts or reports an update or delete of a row that the query cannot retract."""
        if self._ignores_changes or not (event.op == "d" or change.novelty == "changed"):
            self._counts.ignored += event.op != "r"
            return
        what = "was deleted" if event.op == "d" else "has changed in a column that the stream uses"
        outcome = "The results still count its original values, unless those were late too."
        self._write_late(change.record.key, f"Late: the row {what}. {outcome}")
        self._counts.late += 1

    def _take_row(self, change: InputRecord, event: Event) -> int | None:
        key, time_us = change.record.key, None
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

    def _take_upsert(self, change: InputRecord, event: Event) -> None:
        if (key := self._key_of(change, event)) is None:
            return
        try:
            self.staged.upsert(key, None if event.op == "d" else self._format.values(event.after))
        except UnreadableRow:
            self.staged.upsert(key, None)  # or it would count as it was before
            raise
        self._counts.counted += 1

    def _take_version(self, change: InputRecord, event: Event) -> None:
        if (key := self._key_of(change, event)) is None:
            return
        deleted = event.op == "d"
        values = key if deleted else self._format.values(event.after)
        time_us = event.version if deleted else self._time(values, event)
        time_us = time_us if change.earliest_us is None else max(time_us, change.earliest_us)
        self.staged.version(values, time_us, deleted)
        if event.op != "r" and time_us // 1000 < self._watermark.value:
            self._report_late(change.record.key, values, time_us, "Events up to the watermark were joined without it")
        else:
            self._counts.counted += 1

    def _key_of(self, change: InputRecord, event: Event) -> Values | None:
        try:
            return self._format.key(change.record.key)
        except UnreadableRow:
            if event.op == "d":
                return None  # so Flink never had the row
            raise

    def _time(self, values: Values, event: Event) -> int:
        """Returns the event time in microseconds. The version serves as the commit time, since it is monotonic."""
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
        self._write_late(key, f"Late: {times}. {outcome}. {_encode(values).decode()}")
        self._counts.late += 1

    def _write_late(self, key: bytes, reason: str) -> None:
        letter = DeadLetter(self._spec.schema.topic, listed_key(key), reason)
        message = Message(self._late, letter.record_key, letter.record_value, {})
        if not self._compiled.drops and (refusal := self._writer.send(message)):
            raise TransientError(f"A late event cannot be listed. {refusal}")


def trusted_time(position: InputPosition, time_ms: int, commit_ms: int) -> int | None:
    """Returns the time to which an event may advance the watermark, which is never later than its commit.

    A future-dated event is ignored. But a table may have only those, as with local times in a `timestamp`. Once the
    earliest of those times has passed, their commit times are used.
    """
    if time_ms <= commit_ms + AHEAD_MS:
        position.ahead_ms = None
        return time_ms if time_ms < commit_ms else commit_ms
    position.ahead_ms = min(time_ms, position.ahead_ms or time_ms)
    return commit_ms if position.ahead_ms <= commit_ms else None
