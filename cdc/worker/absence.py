"""Notices that Kafka has removed deletes which a generation had yet to read.

Age alone proves nothing: a quiet topic is old too. So the sign is a gap in the offsets, at a place that the
generation reaches later than tombstones last.
"""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from cdc.interval import Interval
from cdc.log import topics
from cdc.log.notes import Stamp, now_ms
from cdc.log.records import Record, read_spans
from cdc.log.topics import Topic
from cdc.pipeline import ViewPlan
from cdc.sink import Generation
from cdc.worker.context import Context
from cdc.worker.generations import kept_ids

# Tombstones that last less than this cannot cover even a rebuild. Then only a pause is held against a generation.
SHORT_MS = 600_000
PAUSE_MS = 10_000
STAMP_MS = 60_000
CONFIG_SECONDS = 5


def missed_deletes_problem(plan: ViewPlan) -> str:
    return (
        f"The view {plan.label} was away from {plan.source.topic} for longer than that topic keeps its deletes, "
        "so it may hold rows that are gone."
    )


def attended(stamp: Stamp, now: int) -> Stamp:
    return replace(stamp, seen_ms=now, resumed_ms=now if now - stamp.seen_ms > PAUSE_MS else stamp.resumed_ms)


def expired_before(stamp: Stamp, lasts_ms: float) -> float:
    """A delete older than this may have gone unseen."""
    return max(stamp.resumed_ms - lasts_ms, stamp.seen_ms - max(lasts_ms, SHORT_MS))


def crosses_gap(stamp: Stamp, records: Iterable[Record], stop: int, width: int, expired_ms: float) -> bool:
    """Whether `width` offsets in a row are missing before `stop`, at a place that is older than `expired_ms`."""
    offset, level_ms = stamp.offset, stamp.level_ms
    for record in records:
        if level_ms >= expired_ms or record.offset - offset >= width:
            return level_ms < expired_ms
        if record.offset >= offset:
            offset, level_ms = record.offset + 1, max(level_ms, record.ts_ms)
    return level_ms < expired_ms and stop - offset >= width


class Attendance:
    """Keeps one generation's stamps, for the partitions that this worker has."""

    def __init__(self, context: Context, topic: Topic, generation: Generation) -> None:
        self._context = context
        self._topic = topic
        self._generation = generation
        self._stamps: dict[int, Stamp] = {}
        self._posted_ms = generation.created_ms
        self._lasts_ms: float | None = None
        self._config = Interval(CONFIG_SECONDS)

    def load(self, positions: Mapping[int, int]) -> None:
        """Before reading on from these positions."""
        view, notes, generation = self._context.view, self._context.notes.catch_up(), self._generation
        notes.clear_all_but(lambda: kept_ids(view))
        stored, created = view.offsets(generation), generation.created_ms
        known, self._stamps, self._lasts_ms = self._stamps, {}, None
        for partition, position in positions.items():
            stamps = [each for each in (known.get(partition), notes.stamp(generation.id, partition)) if each]
            # A group's offsets can expire while the store has it all. A store can lose what a stamp vouched for.
            held = max([position, *(each.offset for each in stamps)]) if stored is None else stored.get(partition, 0)
            valid = [Stamp(0, created, created, created), *(each for each in stamps if each.offset <= held)]
            self._stamps[partition] = replace(max(valid, key=lambda each: each.seen_ms), offset=held)

    def misses_deletes(self, records: Sequence[Record], spans: Mapping[int, range]) -> bool:
        """Whether deletes may have been removed from this batch, the next after those that were `passed`."""
        lasts_ms, width, now = self._deletes_last_ms(), self._context.feed.offsets_of_a_delete, now_ms()
        for partition, span in spans.items():
            stamp = attended(self._stamps[partition], now)
            own = (record for record in records if record.partition == partition)
            if crosses_gap(stamp, own, span.stop, width, expired_before(stamp, lasts_ms)):
                return True
        return False

    def would_miss_deletes(self) -> bool:
        """Reads ahead, from where the generation stands to where it is recent enough to be safe."""
        kafka, positions = self._context.kafka, self._context.positions(self._topic, self._generation)
        self.load(positions)
        for partition, end in topics.end_offsets(kafka, self._topic, settled=True).items():
            ahead = {partition: range(self._stamps[partition].offset, end)}
            for records, spans in read_spans(kafka, self._topic.name, ahead):
                if self.misses_deletes(records, spans):
                    return True
                self.passed(records, spans)
                if self._stamps[partition].level_ms > now_ms() - self._deletes_last_ms():
                    break
        return False

    def passed(self, records: Sequence[Record], spans: Mapping[int, range]) -> None:
        written, now = {record.partition: record.ts_ms for record in records}, now_ms()
        self._stamps = {partition: attended(stamp, now) for partition, stamp in self._stamps.items()}
        for partition, span in spans.items():
            stamp = self._stamps[partition]
            level_ms = max(stamp.level_ms, min(written.get(partition, 0), now))  # a writer's clock may err
            self._stamps[partition] = replace(stamp, offset=max(stamp.offset, span.stop), level_ms=level_ms)

    def post_if_due(self) -> None:
        """Call every few seconds, while the worker knows its place."""
        if self._config.due():
            self._lasts_ms = None
        every_ms, now = STAMP_MS if self._deletes_last_ms() >= SHORT_MS else PAUSE_MS // 10, now_ms()
        if 0 <= now - self._posted_ms < every_ms:
            return
        for partition, end in topics.end_offsets(self._context.kafka, self._topic, settled=True).items():
            if (stamp := self._stamps.get(partition)) and stamp.offset >= end:
                self._stamps[partition] = replace(attended(stamp, now), level_ms=now)
        self._context.notes.post_stamps(self._generation.id, self._stamps)
        self._posted_ms = now

    def _deletes_last_ms(self) -> float:
        if self._lasts_ms is None:
            name = self._topic.name
            self._lasts_ms = topics.deletes_last_ms(topics.configs(self._context.kafka, [name])[name])
            self._config.restart()
        return self._lasts_ms
