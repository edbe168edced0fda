"""Reads a pipeline's checkpoints, its dead letters and each view's progress from outside, and changes nothing."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Self

from cdc.errors import FatalError
from cdc.kafka import topics
from cdc.kafka.checkpoint import Checkpoint, TopicCheckpoint
from cdc.kafka.dead_letters import DeadLetter, DeadLetterTopic
from cdc.kafka.definitions import DefinitionTopic
from cdc.kafka.topics import Topic
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.reader.loop import other_reader_problem
from cdc.sink import Generation
from cdc.worker.context import ViewContext
from cdc.worker.deletes import missed_deletes_problem
from cdc.worker.feed import FeedDescription
from cdc.worker.generations import (
    edit_problem,
    fillable,
    is_edited,
    origin_of,
    require_as_configured,
    require_compatible,
    restored_warning,
)


@dataclass(frozen=True)
class ViewProgress:
    """The newest generation that a view's workers are filling, and how far they are."""

    generation: Generation
    topic: Topic
    positions: dict[int, int]
    needs_rebuild: str | None
    note: str | None
    missed_deletes: bool = False  # one reason for a rebuild. Such a generation never goes live.

    def with_missed_deletes(self, context: ViewContext) -> Self:
        problem = _with_remedy(context, missed_deletes_problem(context.plan))
        return replace(self, needs_rebuild=problem, missed_deletes=True)


class Observer(ExitStack):
    """Holds every checkpoint and view of a pipeline open for the length of a `with` block."""

    def __init__(self, pipeline: LoadedPipeline) -> None:
        super().__init__()
        self.pipeline = pipeline
        self.contexts = {plan: self.enter_context(closing(ViewContext(pipeline, plan))) for plan in pipeline.views}
        self.views = {plan: context.view for plan, context in self.contexts.items()}
        kafka, names = pipeline.kafka, pipeline.internal_topics
        self.checkpoints = {name: self.enter_context(Checkpoint(kafka, names(name))) for name in pipeline.connectors}

    def progress(self, plan: ViewPlan) -> ViewProgress | None:
        """Returns `view_progress` for the checkpoint as it was last read, and adds any missed deletes."""
        context = self.contexts[plan]
        topic, record = self.topic(plan), self._record(plan)
        progress = view_progress(context, context.view.generations(), topic, record, context.positions)
        if progress and context.checkpoint.catch_up().missed_deletes(progress.generation.id):
            return progress.with_missed_deletes(context)
        return progress

    def awaits_own_reader(self, name: str) -> FatalError | None:
        """Says that a reader with other settings wrote the topics. Raises that, unless this file is the current one."""
        connector, head = self.pipeline.connectors[name], self.checkpoints[name].catch_up(stable=True).head()
        if problem := head and other_reader_problem(connector, head.definition):
            self._require_current(name, problem)
        return problem or None

    def require_deployed(self, plan: ViewPlan) -> None:
        """Waiting cannot apply an edit of a view if no instance has been started with that edit."""
        if is_edited(self.views[plan].generations(), plan):
            self._require_current(plan.label, FatalError(pending_edit(self.contexts[plan])))

    def topic(self, plan: ViewPlan) -> Topic | None:
        return topics.find(self.pipeline.kafka, plan.source.topic)

    def feed(self, plan: ViewPlan, topic: Topic | None, generations: Sequence[Generation]) -> FeedDescription | None:
        return _describe_feed(self.contexts[plan], topic, self._record(plan), generations)

    def read_checkpoint(self, plan: ViewPlan) -> TopicCheckpoint | None:
        if plan.source.connector:
            self.checkpoints[plan.source.connector].catch_up(stable=True)
        return self._record(plan)

    def source_problem(self, record: TopicCheckpoint, topic: Topic | None) -> str | None:
        stream = next((each for each in self.pipeline.streams.values() if each.topic == record.topic.name), None)
        return topic_problem(record, topic) or (stream.difference(bytes(record.state)) if stream else None)

    def _record(self, plan: ViewPlan) -> TopicCheckpoint | None:
        return self.checkpoints[plan.source.connector].source(plan.source.topic) if plan.source.connector else None

    def _require_current(self, part: str, otherwise: FatalError) -> None:
        current = DefinitionTopic(self.pipeline.kafka, self.pipeline.name).read().current()
        if current is None or current.in_force(part) != self.pipeline.definition.parts[part]:
            raise otherwise


def read_checkpoint(pipeline: LoadedPipeline, component: str) -> Checkpoint:
    """Reads it once, and keeps no consumer."""
    with Checkpoint(pipeline.kafka, pipeline.internal_topics(component)) as checkpoint:
        return checkpoint.catch_up(stable=True)


def read_dead_letters(pipeline: LoadedPipeline, component: str, stable: bool = False) -> list[DeadLetter]:
    with DeadLetterTopic(pipeline.kafka, pipeline.internal_topics(component)) as topic:
        return topic.catch_up(stable).unresolved()


def saved_states(records: Mapping[str, TopicCheckpoint]) -> dict[str, bytes]:
    return {topic: bytes(record.state) for topic, record in records.items()}


def view_progress(
    context: ViewContext,
    generations: Sequence[Generation],
    topic: Topic | None,
    record: TopicCheckpoint | None,
    positions: Callable[[Topic, Generation], dict[int, int]],
) -> ViewProgress | None:
    """Returns None while no generation has the view's settings and topic. Raises `FatalError` if the view is stopped.

    Missed deletes are recorded before the positions move, so look for them after this call.
    """
    plan, view = context.plan, context.view
    if not context.pipeline.rebuilds_itself:
        require_as_configured(generations, plan)
    elif is_edited(generations, plan):
        failure = context.checkpoint.catch_up().failed_edit(generations[0].id, plan.definition)
        context.checkpoint.disconnect()
        if failure:
            raise FatalError(failure)
        return None
    if topic is None or (feed := _describe_feed(context, topic, record, generations)) is None:
        return None
    require_compatible(view, feed.schema, plan)
    context.transform_guard.require_compatible(generations, feed.schema)
    if not (candidates := fillable(generations, feed.origin)):
        return None
    # During a rebuild, measure the new generation: a change that only the live one has would vanish at the switch.
    generation = min(candidates, key=lambda each: each.live)
    at, reason = positions(topic, generation), view.needs_rebuild(generation, feed.schema)
    needs_rebuild = _with_remedy(context, reason) if reason else None
    return ViewProgress(generation, topic, at, needs_rebuild, restored_warning(generations, plan))


def _describe_feed(
    context: ViewContext, topic: Topic | None, record: TopicCheckpoint | None, generations: Sequence[Generation]
) -> FeedDescription | None:
    """A connector's topic is described by its `record` in the checkpoint, and a foreign topic by its own rows."""
    if topic and context.plan.source.foreign:
        return context.feed.describe(topic, generations)
    if topic and record and record.schema:
        return FeedDescription(origin_of(topic, record.schema), record.schema)
    return None


def topic_problem(record: TopicCheckpoint, topic: Topic | None) -> str | None:
    if topic and topic.id == record.topic.id and topic.partitions != record.topic.partitions:
        return (
            f"The topic {topic.name} went from {record.topic.partitions} partitions to {topic.partitions}, so a "
            "key's events are split between two, and a rebuild could bring deleted rows back.\n"
            "  Set kafka.partitions and delete the topic: it is created again, and its views are refilled."
        )
    return record.problem


def no_topic_problem(plan: ViewPlan) -> str:
    return f"There is no topic {plan.source.topic} for the view {plan.label} to read."


def pending_edit(context: ViewContext) -> str:
    return _with_remedy(context, edit_problem(context.plan))


def _with_remedy(context: ViewContext, reason: str) -> str:
    if context.pipeline.rebuilds_itself:
        return f"{reason}\n  A `cdc run` with this file rebuilds it."
    return f"{reason}\n  Run `cdc rebuild {context.plan.label}`."
