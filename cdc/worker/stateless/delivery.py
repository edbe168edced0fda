"""Sends a batch's events to a stateless view, in order, and finds those that it refuses."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cdc.errors import TransientError
from cdc.kafka import topics
from cdc.kafka.checkpoint import StatelessStart, now_ms
from cdc.kafka.dead_letters import DeadLetter
from cdc.kafka.topic_config import MIN_LAG
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.retry import Interval
from cdc.sink import Batch, Change, Generation, Rejection
from cdc.stateless import ChangeEvent, ContentRefused, StatelessView
from cdc.worker.feed import Feed
from cdc.worker.shaping import RowShaper, ShapedView
from cdc.worker.stateless.events import EventSelection, LoggedChange, UnfoldedFeed
from cdc.worker.stateless.previous_events import PreviousEvents
from cdc.worker.stateless.rows import RowPresenter, UnshapedRow
from cdc.worker.stateless_store import OVERTAKEN, UNFILLED_GAP, UNREAD_OLD_ROW, StatelessStore

MAX_BYTES = 512 << 10  # of the rows in one `send`, unless one event alone has more
SAFE_DELAY_MS = 10_000  # whatever a topic's settings, a view that is this close has not been overtaken
_READ_SETTINGS_SECONDS = 5
_REPORT_SECONDS = 60


class PlacedEvent(NamedTuple):
    """An event, the change that it tells of, and its place in that change's partition."""

    event: ChangeEvent
    change: LoggedChange
    place: tuple[int, int]  # the offset, and its number among the change's events


class EventSender:
    """Sends events in parts that the destination takes. It keeps its progress when a batch fails and comes again.

    So a failure repeats only the last part, and a rate limit cannot keep the search for a refused event from ending.
    """

    def __init__(self, destination: StatelessView) -> None:
        self._destination = destination
        self._size = destination.batch_size
        self._reached: dict[int, tuple[int, int]] = {}  # by partition, the last place that was sent or refused
        self._refused: dict[tuple[int, int], Rejection] = {}  # by partition and offset

    def send(self, events: Sequence[PlacedEvent], batch: Batch) -> list[Rejection]:
        unsent = [each for each in events if each.place > self._reached.get(each.change.partition, (-1, 0))]
        while unsent:
            batch.require_fresh()
            part = _within_bytes(unsent[: self._size])
            try:
                self._send(part)
                self._size = min(2 * self._size, self._destination.batch_size)
            except ContentRefused as refusal:
                if len(part) > 1:
                    self._size = len(part) // 2
                    continue
                change = part[0].change
                self._refused[change.partition, change.offset] = Rejection(change, str(refusal))
            self._reached |= {each.change.partition: each.place for each in part}
            del unsent[: len(part)]
        committed = [(p, offset) for p, offset in self._refused if p in batch.spans and offset < batch.spans[p].start]
        for place in committed:
            del self._refused[place]
        return [each for (partition, at), each in self._refused.items() if at in batch.spans.get(partition, ())]

    def _send(self, part: Sequence[PlacedEvent]) -> None:
        try:
            self._destination.send([each.event for each in part])
        except OSError as error:  # its own text may quote an address with a secret
            cause = error.strerror or type(error).__name__
            raise TransientError(f"The view {part[0].event.view} cannot send: {cause}.") from None


class StatelessDelivery(ShapedView):
    """Takes the place of a `ShapedView` for a view that holds no state. Its changes come from an `UnfoldedFeed`."""

    def __init__(
        self,
        pipeline: LoadedPipeline,
        plan: ViewPlan,
        store: StatelessStore,
        feed: Callable[[], Feed],
        dead_letters: Callable[[], list[DeadLetter]],
    ) -> None:
        super().__init__(pipeline, plan, store)
        self._pipeline = pipeline
        self._plan = plan
        self._stateless = store
        self._feed = feed
        self._dead_letters = dead_letters
        self._row_shaper = RowShaper(plan.shape, pipeline.folder)
        connector = pipeline.connectors.get(plan.source.connector or "")
        self._is_document = bool(connector and connector.is_document(plan.source.topic))
        self._presenter: RowPresenter | None = None
        self._compaction_lag_ms = 0
        self._settings_check, self._report = Interval(_READ_SETTINGS_SECONDS), Interval(_REPORT_SECONDS)
        self._begin("")

    def apply(self, generation: Generation, batch: Batch) -> list[Rejection]:
        if (start := self._stateless.start_of(generation)) is None:
            raise TransientError(f"The view {self._plan.label} has started again.")
        if generation.id != self._generation_id:
            self._previous.close()
            self._begin(generation.id)
        changes = [each for each in batch.changes if isinstance(each, LoggedChange)]
        selection = self._selection(generation, start, batch, changes)
        may_close = not (selection.needs_before or selection.is_document)
        self._previous.begin(batch.spans, [each.record for each in changes], may_close)
        events, rejections = self._select(selection, changes, batch)
        if selection.lacks_old_row and self.needs_before(selection.presenter.newest):
            self._stateless.report_missed_changes(generation.id, UNREAD_OLD_ROW)
        if selection.has_unfilled_gap:
            self._report_now_and_then(generation, UNFILLED_GAP)
        rejections += self._sender.send(events, batch)
        rejections = self._settle(selection, changes, events, rejections)
        self._next_offsets |= {partition: span.stop for partition, span in batch.spans.items()}
        return rejections

    def apply_deletes(self, generation: Generation, changes: Sequence[Change], lifetime_seconds: float) -> None:
        """No late write can bring a row back here."""

    def close(self) -> None:
        self._previous.close()
        super().close()

    def _begin(self, generation_id: str) -> None:
        self._generation_id = generation_id
        self._sender = EventSender(self._stateless.destination)
        self._previous = PreviousEvents(self._pipeline.kafka, self._plan.source.topic)
        self._letters: dict[bytes, DeadLetter] = {}  # by key. Some may have been resolved since.
        self._next_offsets: dict[int, int] = {}

    def _select(
        self, selection: EventSelection, changes: Sequence[LoggedChange], batch: Batch
    ) -> tuple[list[PlacedEvent], list[Rejection]]:
        events, rejections, unresolved = [], [], selection.unresolved
        for change in changes:
            batch.require_fresh()  # a transform may have turned slow
            try:
                told = selection.events_of(change)
            except UnshapedRow as why:
                rejections.append(Rejection(change, str(why)))
                unresolved.add(change.key)
                continue
            events += [PlacedEvent(event, change, (change.offset, n)) for n, event in enumerate(told)]
        return events, rejections

    def _settle(
        self,
        selection: EventSelection,
        changes: Sequence[LoggedChange],
        events: Sequence[PlacedEvent],
        rejections: Sequence[Rejection],
    ) -> list[Rejection]:
        """Returns the rejections that a retry can make up for: those that no later event of their key has passed.

        If that event was a new change, the rejected one can never be sent in order, and gets a letter of its own.
        """
        if not (rejections or self._letters):
            return []
        rejected = {each.change.version: each for each in rejections}
        tried = rejected.keys() | {each.change.version for each in events}
        letters, skipped = dict(self._letters), []
        standing: dict[bytes, Rejection] = {}
        for change in (each for each in changes if each.version in tried):
            if (letter := letters.get(change.key)) and (version := letter.version or change.version) <= change.version:
                del letters[change.key]
                if version < change.version and change.version not in selection.repeats:
                    skipped.append(letter)
            standing.pop(change.key, None)
            if rejection := rejected.get(change.version):
                standing[change.key] = rejection
                topic, view, key = self._plan.source.topic, self._plan.name, change.key.decode()
                letters[change.key] = DeadLetter(
                    topic, key, rejection.reason, view, self._generation_id, change.version
                )
        if skipped:
            self._stateless.report_skipped_events(skipped)
        self._letters |= {key: letters[key] for key in standing}
        return list(standing.values())

    def _selection(
        self, generation: Generation, start: StatelessStart, batch: Batch, changes: Sequence[LoggedChange]
    ) -> EventSelection:
        feed = self._feed()
        assert isinstance(feed, UnfoldedFeed)
        newest = feed.newest_schema(self._plan.source.topic)
        if self._presenter is None or self._presenter.newest is not newest:
            feed.require_usable(generation, newest)
            self._presenter = RowPresenter(feed, self._row_shaper, newest)
        if not (self.uses_before(newest) or self._is_document or any(each.is_read for each in changes)):
            feed.checkpoint.disconnect()  # it is a busy topic, which only a refresh makes us read
        follows = all(self._next_offsets.get(partition) == span.start for partition, span in batch.spans.items())
        if not follows or any(each.key in self._letters for each in changes):
            letters = (each for each in self._dead_letters() if each.generation == generation.id)
            self._letters = {each.key.encode(): each for each in letters}
        return EventSelection(
            self._plan,
            generation,
            start,
            feed,
            self._row_shaper,
            self._presenter,
            self._previous,
            needs_before=self.uses_before(newest),
            is_stream=self._plan.source.connector in self._pipeline.streams,
            # A cache may hold a state that came and went, and a destination with a `server_id` takes repeats anyway.
            is_document=self._is_document and start.server_id is None,
            unresolved={each.key for each in changes if each.key in self._letters},
            compacted_before_ms=self._check_compaction(generation, start, changes),
        )

    def _check_compaction(self, generation: Generation, start: StatelessStart, changes: Sequence[LoggedChange]) -> int:
        """Returns the time before which an event may have replaced another, and reports if the batch has one.

        No offset can tell, since a transaction's marker leaves the same gap as a record that was removed.
        """
        now = now_ms()
        times = (each.record.ts_ms for each in changes if each.offset >= start.history_ends.get(each.partition, 0))
        if (oldest := min(times, default=now)) > now - SAFE_DELAY_MS:
            return 0
        if self._settings_check.due() or not self._compaction_lag_ms:
            [config] = topics.configs(self._pipeline.kafka, [self._plan.source.topic]).values()
            self._compaction_lag_ms = max(int(config[MIN_LAG]), SAFE_DELAY_MS)
        if oldest < now - self._compaction_lag_ms:
            self._report_now_and_then(generation, OVERTAKEN)
        return now - self._compaction_lag_ms

    def _report_now_and_then(self, generation: Generation, why: str) -> None:
        if self._report.due():
            try:
                self._stateless.report_missed_changes(generation.id, why)
            except TransientError:
                self._report.expire()
                raise


def _within_bytes(events: Sequence[PlacedEvent]) -> Sequence[PlacedEvent]:
    size = 0
    for count, each in enumerate(events):
        if (size := size + len(each.event.before or b"") + len(each.event.after or b"")) > MAX_BYTES and count:
            return events[:count]
    return events
