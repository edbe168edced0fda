"""Passes a stream's inputs on to Flink, with the watermark written in among them.

So lateness is decided once, in the transaction that also moves our offsets. Flink never meets a late event, an idle
partition or a value that it cannot read, each of which it would lose without a word.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial

from cdc.config.streams import StreamSettings
from cdc.connector import Emitter, Log
from cdc.interval import Interval
from cdc.log.clients import Kafka
from cdc.streams.blueprint import Blueprint
from cdc.streams.fast_path import Inserts
from cdc.streams.judge import Judge
from cdc.streams.names import BuildNames
from cdc.streams.position import Position
from cdc.streams.source import Source
from cdc.streams.watermark import NEVER, Partition, Watermark, time_told

REVIEW_SECONDS = 0.5

Ends = Mapping[str, dict[int, int]]  # by input


class Gate:
    def __init__(
        self,
        kafka: Kafka,
        log: Log,
        letters: Emitter,
        names: BuildNames,
        blueprint: Blueprint,
        position: Position,
        settings: StreamSettings,
    ) -> None:
        self.idle_seconds = settings.idle.total_seconds()
        self.holds_results = not blueprint.follows  # whether any waits for the watermark
        self._blueprint = blueprint
        self.reviewed_at = 0.0
        self._log = log
        self._position = position
        with ExitStack() as stack:
            open_source = partial(Source, kafka, names.stream.pipeline)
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
            each.name: Judge(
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

    def _judge(self, source: Source) -> None:
        name, newest, now = source.spec.name, source.place.newest_ms, time.monotonic()
        judge, timed, delay = self._judges[name], source in self._timed, _delay(source)
        dated = _kind(source) == "column"
        time_ms: int | None
        commits: dict[int, int] = {}  # the last in each partition
        counts = self._position.counts
        # An insert may have to clear its key's dead letter.
        for arrival in source.arrivals(None if counts.unreadable else self.watermark):
            if isinstance(arrival, Inserts):
                judge.staged.events(arrival.rows)
                counts.counted += len(arrival.rows)
                time_ms, commit_ms, number = arrival.newest_ms, arrival.commit_ms, arrival.last.partition
            elif (time_ms := judge.take(arrival)) is not None and arrival.event:
                commit_ms, number = arrival.event.version // 1000, arrival.record.partition
            else:
                continue
            if dated and (time_ms := time_told(source.place, time_ms, commit_ms)) is None:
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


def _kind(source: Source) -> str | None:
    return source.spec.clock.kind if source.spec.clock else None


def _delay(source: Source) -> int:
    return source.spec.clock.delay_ms if source.spec.clock else 0
