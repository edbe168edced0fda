"""Measures a sink's views.

Kafka and the store are asked about all of them at once. A view is looked at by itself if it is busy, in trouble or
changed, and a few idle ones are in turn, since not every change shows. So idle views add little to a sample's cost.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from cdc.errors import CdcError, FatalError, TransientError
from cdc.health.figures import DeadLetterSummary, Health, State, Step, ViewStatus
from cdc.health.gauges import CachedTopic, ConnectorGauge, DeadLetterTally
from cdc.health.model import BROKEN, failure_at
from cdc.health.observer import ViewProgress, no_topic_problem, pending_edit, view_progress
from cdc.health.proof import ProofGauge
from cdc.kafka import topics
from cdc.kafka.checkpoint import SinkCheckpoint, TopicCheckpoint, now_ms
from cdc.kafka.groups import groups_with_members, lag
from cdc.kafka.record_times import RecordTimes, TopicOffset
from cdc.kafka.topics import Topic
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.sink import Generation
from cdc.worker.context import ViewContext
from cdc.worker.generations import is_edited, restored_warning
from cdc.worker.lifecycle import switch_refusal

IDLE_VIEWS_A_SAMPLE = 3
KEPT_CLIENT_SECONDS = 60  # after a view's topic last grew
TIMED_OUT_SECONDS = 5  # a failure that took this long would take as long for every other view
CAUGHT_UP_SECONDS = 5
JOINING_SECONDS = 5  # an older record should have found a worker


class SinkFigures(NamedTuple):
    """A sink's views, and their newest dead letters."""

    views: list[ViewStatus]
    letters: list[DeadLetterSummary]
    without_worker: list[str]


class _InKafka(NamedTuple):
    """What Kafka shows of one view. An idle view is measured again at once when this changes."""

    topic: Topic | None
    ends: dict[int, int] | None
    record: TopicCheckpoint | None
    consumed: Collection[str] | None  # the generations whose consumer groups have members, if that is known


class SinkGauge:
    """Measures one sink's views. A failure of the store becomes each view's problem, and one of Kafka is raised."""

    def __init__(self, pipeline: LoadedPipeline, sink: str, connectors: Mapping[str, ConnectorGauge]) -> None:
        kafka, names = pipeline.kafka, pipeline.internal_topics(sink)

        def missed_deletes() -> set[tuple[str, str]]:
            with SinkCheckpoint(kafka, names, view="") as checkpoint:
                return checkpoint.catch_up().all_that_missed_deletes()

        self._kafka, self._sink = kafka, pipeline.sinks[sink]
        self._views = [_ViewGauge(ViewContext(pipeline, plan)) for plan in pipeline.views if plan.sink == sink]
        self._connectors = {connectors[name] for each in self._views if (name := each.plan.source.connector)}
        self._letters = CachedTopic(kafka, names.dead_letters, lambda: DeadLetterTally(kafka, names))
        self._missed_deletes = CachedTopic(kafka, names.checkpoint, missed_deletes)
        self._tally: DeadLetterTally | None = None
        self._proofs = ProofGauge(pipeline, [each.plan for each in self._views])
        self._times = RecordTimes(kafka, uncommitted=True)  # an open transaction holds up all that follows it

    def read(self) -> SinkFigures:
        try:
            self._ask_kafka()
            self._tally = self._letters.current()  # before the store is asked, since that may hang
            self._proofs.read()
        except CdcError:
            self._tally = None
            raise
        loss = self._ask_store()
        self._tally, missed = self._letters.current(), self._missed_deletes.current()
        written = self._times.first_from({at: end for each in self._views for at, end in each.behind().items()})
        views = [each.status(missed, written, self._tally) for each in self._views]
        if loss:
            views = [each if each.problem else replace(each, health=loss, problem=loss.problem) for each in views]
        return self._figures(views)

    def without_store(self, health: Health) -> SinkFigures:
        """What is known while `read` gives no answer. Any thread may call it."""
        return self._figures([unmeasured(each.plan, health) for each in self._views])

    def close(self) -> None:
        for view in self._views:
            view.context.close()

    def _figures(self, views: list[ViewStatus]) -> SinkFigures:
        figures, tally = SinkFigures(views, [], []), self._tally
        for gauge, view in zip(self._views, views, strict=True):
            view.verification = self._proofs.of(view.label, gauge.generations)
            if tally:
                view.dead_letters, letters = gauge.dead_letters(tally)
                figures.letters.extend(letters)
            if (view.lag_seconds or 0) > JOINING_SECONDS and gauge.lacks_worker():
                figures.without_worker.append(view.label)
        return figures

    def _ask_kafka(self) -> None:
        found = topics.describe(self._kafka, {each.plan.source.topic for each in self._views})
        at_ms, ends = now_ms(), topics.ends_by_topic(self._kafka, found.values())
        records = {topic: record for gauge in self._connectors for topic, record in gauge.sources().items()}
        consumed: dict[str, set[str]] | None = None
        with suppress(CdcError):  # one broker is away, or the groups may not be listed
            groups, consumed = groups_with_members(self._kafka), defaultdict(set)
            for prefix, _, generation in (group.rpartition(".") for group in groups):
                consumed[prefix].add(generation)
        for view in self._views:
            name = view.plan.source.topic
            generations = None if consumed is None else consumed[f"{self._sink.pipeline}.{view.plan.label}"]
            view.see(_InKafka(found.get(name), ends.get(name), records.get(name), generations), at_ms)

    def _ask_store(self) -> Health | None:
        """Returns the store's loss of data, if it reports one."""
        loss, outage, turns, is_suspect, began = None, None, IDLE_VIEWS_A_SAMPLE, False, time.monotonic()
        try:
            if lost := self._sink.data_loss():
                loss = Health("stopped", "store", self._sink.name, str(lost))
        except CdcError as error:
            outage = _health_of(error, "store", self._sink.name)
        try:
            fingerprints = {} if outage else self._sink.fingerprints([each.plan.name for each in self._views])
        except CdcError as error:  # it may be about one view alone, so each is asked
            fingerprints, is_suspect = {}, True
            if time.monotonic() - began > TIMED_OUT_SECONDS:
                outage = _health_of(error, "store", self._sink.name)
        for view in self._views:
            view.see_store(fingerprints.get(view.plan.name))
        for view in sorted(self._views, key=lambda each: each.measured_at):
            if outage:
                view.fail(outage)
            elif is_suspect or not view.is_idle or (turns := turns - 1) >= 0:
                began, was_idle = time.monotonic(), view.is_idle
                view.measure()
                is_suspect |= was_idle and not view.is_idle  # what befell it may have befallen the other idle ones
                if view.health.state == "failing" and time.monotonic() - began > TIMED_OUT_SECONDS:
                    outage = view.health
        return loss


class _ViewGauge:
    """One view, as it was last measured."""

    def __init__(self, context: ViewContext) -> None:
        self.context, self.plan = context, context.plan
        self.health = Health("unknown")  # what that showed, apart from its lag
        self.is_idle = False  # it was up to date, and neither Kafka nor the store has shown a change since
        self.measured_at = 0.0
        self._in_kafka, self._at_ms = _InKafka(None, None, None, None), 0
        self._fingerprint: object = None
        self._grew_at = float("-inf")
        self.generations: Sequence[Generation] | None = None
        self._progress: ViewProgress | None = None
        self._note: str | None = None
        self._problem: FatalError | None = None  # of the live generation, as its store sees it

    def see(self, in_kafka: _InKafka, at_ms: int) -> None:
        if self._in_kafka.ends not in (None, in_kafka.ends):
            self._grew_at = time.monotonic()
        self.is_idle &= in_kafka == self._in_kafka
        self._in_kafka, self._at_ms = in_kafka, at_ms

    def see_store(self, fingerprint: object) -> None:
        self.is_idle &= fingerprint == self._fingerprint
        self._fingerprint = fingerprint

    def fail(self, health: Health) -> None:
        self.health, self.is_idle, self._progress, self._note = health, False, None, None

    def measure(self) -> None:
        self.measured_at = time.monotonic()
        try:
            self.generations = self.context.view.generations()
        except CdcError as error:
            self.fail(_health_of(error, "store", self.plan.sink))
            return
        try:
            self.health = self._measure(self.generations)
        except TransientError as error:
            self.fail(_health_of(error, "store", self.plan.sink))
        except CdcError as error:
            self.fail(_health_of(error, "view", self.plan.label))
        else:
            self.is_idle = self.health.state == "current" and not self.behind()
        if self.is_idle and self.measured_at - self._grew_at > KEPT_CLIENT_SECONDS:
            self.context.disconnect()

    def behind(self) -> dict[TopicOffset, int]:
        """Its next offset in each partition in which it lags, with that partition's end."""
        if not ((progress := self._progress) and (ends := self._in_kafka.ends)):
            return {}
        return {(progress.topic, n, at): ends[n] for n, at in progress.positions.items() if at < ends[n]}

    def lacks_worker(self) -> bool:
        consumed = self._in_kafka.consumed
        return self._progress is not None and consumed is not None and self._progress.generation.id not in consumed

    def dead_letters(self, tally: DeadLetterTally) -> tuple[int, list[DeadLetterSummary]]:
        """If the store has never answered, the consumer groups tell which generations count. Failing that, all do."""
        name, ids = self.plan.name, tally.generations.get(self.plan.name, set())
        if self.generations is None:
            live = {each: True for each in ids if not self._in_kafka.consumed or each in self._in_kafka.consumed}
        else:
            live = {each.id: each.live for each in self.generations if each.id in ids}
        letters = [replace(letter, live=live[each]) for each in live for letter in tally.newest[name, each]]
        return sum(tally.counts[name, each] for each in live), letters

    def status(
        self, missed: Collection[tuple[str, str]], written: Mapping[TopicOffset, int | None], tally: DeadLetterTally
    ) -> ViewStatus:
        view = unmeasured(self.plan, self.health)
        view.note, view.set_up = self._note, None if self.health.state in BROKEN else self._progress is not None
        if not ((progress := self._progress) and (ends := self._in_kafka.ends)):
            return view
        generation, behind = progress.generation, self.behind()
        view.generation, view.live = generation.name, generation.live
        view.lag, view.applied = lag(progress.positions, ends), sum(progress.positions.values())
        oldest_ms = min(filter(None, map(written.get, behind)), default=None)
        if all(offset in written for offset in behind):
            view.lag_seconds = max(0, self._at_ms - (oldest_ms or self._at_ms)) / 1000
        if (self.plan.name, generation.id) in missed:
            progress = progress.with_missed_deletes(self.context)
        may_be_refused = tally.counts[self.plan.name, generation.id] or self.plan.source.foreign
        filled_ms = generation.created_ms
        if record := self._in_kafka.record:  # a first snapshot does not wait for its views, which may fall far behind
            filled_ms = max(filled_ms, self._at_ms if record.is_filling else record.filled_ms)
        if progress.needs_rebuild:
            view.problem = progress.needs_rebuild
            view.health = self._own("waiting" if self.context.pipeline.rebuilds_itself else "stopped", view.problem)
        elif not generation.live:
            view.health = self._own("rebuilding", f"The view {view.label} is being rebuilt.")
            if may_be_refused and (view.lag_seconds or 0) < CAUGHT_UP_SECONDS and (refusal := self._refusal(progress)):
                view.health, view.problem = refusal, refusal.problem
        elif oldest_ms and oldest_ms <= filled_ms:
            view.health = self._own("filling", f"The view {view.label} is being filled.")
        elif view.lag_seconds is None:
            view.health = self._own("unknown", f"The delay of {view.label} could not be measured.")
        elif self._problem and view.lag_seconds < CAUGHT_UP_SECONDS:  # or changes yet to come may end it
            view.health, view.problem = self._own("stopped", str(self._problem)), str(self._problem)
        return view

    def _measure(self, generations: Sequence[Generation]) -> Health:
        context, plan, (topic, ends, record, _) = self.context, self.plan, self._in_kafka
        if topic and ends is None and (record or plan.source.foreign):  # with no record, its reader is just making it
            raise TransientError(f"Kafka does not serve every partition of {topic.name}.")
        self._progress = view_progress(context, generations, topic, record, self._positions)
        self._note = restored_warning(generations, plan)
        if self._progress:
            self._problem = context.view.problem(self._progress.generation)
            return Health() if self._progress.generation.live else Health("rebuilding")
        if is_edited(generations, plan):
            return self._own("waiting", pending_edit(context))
        if plan.source.foreign and topic is None:
            return Health("waiting", "topic", plan.source.topic, no_topic_problem(plan))
        if plan.source.foreign and topic and not (generations or context.feed.describe(topic, generations)):
            return Health()  # no worker sets a view up before its topic has a row
        return self._own("starting", f"No worker has set up the view {plan.label}.")

    def _positions(self, topic: Topic, generation: Generation) -> dict[int, int]:
        """An idle view has committed nothing since, so no client is made to ask. Its store may have lost writes."""
        if not (self.is_idle and (known := self._progress) and known.generation == generation):
            return self.context.positions(topic, generation)
        if (stored := self.context.view.offsets(generation)) is None:
            return known.positions
        return {partition: min(at, stored.get(partition, 0)) for partition, at in known.positions.items()}

    def _refusal(self, progress: ViewProgress) -> Health | None:
        try:
            refusal = switch_refusal(self.context, progress.topic, progress.generation)
        except CdcError as error:
            return _health_of(error, "store", self.plan.sink)
        return self._own("stopped", str(refusal)) if refusal else None

    def _own(self, state: State, problem: str) -> Health:
        return Health(state, "view", self.plan.label, problem)


def unmeasured(plan: ViewPlan, health: Health) -> ViewStatus:
    problem = None if health.state == "starting" else health.problem
    return ViewStatus(plan.sink, plan.name, plan.source.topic, problem=problem, health=health)


def _health_of(error: CdcError, step: Step, at: str) -> Health:
    return failure_at(step, at, str(error), "failing" if isinstance(error, TransientError) else "stopped")
