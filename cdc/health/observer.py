"""Reads what `status` and `wait` both need: checkpoints, dead letters, and where each view stands."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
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
from cdc.worker.consumer import missed_deletes_problem
from cdc.worker.context import ViewContext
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
    missed_deletes: bool  # one reason for that. Such a generation is never switched to.
    note: str | None


def no_topic_problem(plan: ViewPlan) -> str:
    return f"There is no topic {plan.source.topic} for the view {plan.label} to read."


def view_progress(
    context: ViewContext,
    topic: Topic | None,
    supply_for: Callable[[Topic, Sequence[Generation]], FeedDescription | None],
) -> ViewProgress | None:
    """All but missed deletes. Those are noted before the positions move, so look for them after this."""
    plan, view = context.plan, context.view
    generations = view.generations()
    if not context.pipeline.rebuilds_itself:
        require_as_configured(generations, plan)
    elif is_edited(generations, plan):
        failure = context.checkpoint.catch_up().failed_edit(generations[0].id, plan.definition)
        context.checkpoint.disconnect()
        if failure:
            raise FatalError(failure)
        return None
    if topic is None or (supply := supply_for(topic, generations)) is None:
        return None
    require_compatible(view, supply.schema, plan)
    context.transform_guard.require_compatible(generations, supply.schema)
    if not (candidates := fillable(generations, supply.origin)):
        return None
    # During a rebuild the live one is no measure: the switch could take back what it alone had been given.
    generation = min(candidates, key=lambda each: each.live)
    at = context.positions(topic, generation)
    if reason := view.needs_rebuild(generation, supply.schema):
        reason = with_rebuild_remedy(context, reason)
    return ViewProgress(generation, topic, at, reason, False, restored_warning(generations, plan))


def with_missed_deletes(standing: ViewProgress, context: ViewContext) -> ViewProgress:
    problem = with_rebuild_remedy(context, missed_deletes_problem(context.plan))
    return replace(standing, needs_rebuild=problem, missed_deletes=True)


def supply_of(record: TopicCheckpoint | None, topic: Topic) -> FeedDescription | None:
    return FeedDescription(origin_of(topic, record.schema), record.schema) if record and record.schema else None


def source_problem(record: TopicCheckpoint, topic: Topic | None) -> str | None:
    if topic and topic.id == record.topic.id and topic.partitions != record.topic.partitions:
        return (
            f"The topic {topic.name} went from {record.topic.partitions} partitions to {topic.partitions}, so a "
            "key's events are split between two, and a rebuild could bring deleted rows back.\n"
            "  Set kafka.partitions and delete the topic: it is made anew, and its views are refilled."
        )
    return record.problem


def with_rebuild_remedy(context: ViewContext, reason: str) -> str:
    if context.pipeline.rebuilds_itself:
        return f"{reason}\n  A `cdc run` with this file rebuilds it."
    return f"{reason}\n  Run `cdc rebuild {context.plan.label}`."


class Observer:
    def __init__(self, pipeline: LoadedPipeline) -> None:
        self.pipeline = pipeline
        self._open = stack = ExitStack()
        self.contexts = {plan: stack.enter_context(closing(ViewContext(pipeline, plan))) for plan in pipeline.views}
        self.views = {plan: context.view for plan, context in self.contexts.items()}
        kafka, names = pipeline.kafka, pipeline.internal_topics
        self.checkpoints = {name: stack.enter_context(Checkpoint(kafka, names(name))) for name in pipeline.connectors}

    def standing(self, plan: ViewPlan) -> ViewProgress | None:
        """None while the view has no generation of its settings and topic. Raises `FatalError` if it is stopped."""
        context = self.contexts[plan]
        standing = view_progress(context, self.topic(plan), partial(self.supply, plan))
        if standing and context.checkpoint.catch_up().missed_deletes(standing.generation.id):
            return with_missed_deletes(standing, context)
        return standing

    def awaits_own_reader(self, name: str) -> FatalError | None:
        """Why the topics are not yet as this file wants them. Raises that, unless the file is the current one."""
        connector, head = self.pipeline.connectors[name], self.checkpoints[name].catch_up(stable=True).head()
        if problem := head and other_reader_problem(connector, head.definition):
            self._require_current(name, problem)
        return problem or None

    def require_deployed(self, plan: ViewPlan) -> None:
        """An edit of a view that no instance has been started with will not be applied by waiting."""
        if is_edited(self.views[plan].generations(), plan):
            self._require_current(plan.label, FatalError(with_rebuild_remedy(self.contexts[plan], edit_problem(plan))))

    def topic(self, plan: ViewPlan) -> Topic | None:
        return topics.find(self.pipeline.kafka, plan.source.topic)

    def supply(self, plan: ViewPlan, topic: Topic, generations: Sequence[Generation]) -> FeedDescription | None:
        """For a connector's topic, by its checkpoint as last read."""
        if plan.source.connector is None:
            return self.contexts[plan].feed.describe(topic, generations)
        return supply_of(self.checkpoints[plan.source.connector].source(topic.name), topic)

    def read_checkpoint(self, plan: ViewPlan) -> TopicCheckpoint | None:
        if plan.source.connector is None:
            return None
        return self.checkpoints[plan.source.connector].catch_up(stable=True).source(plan.source.topic)

    def source_problem(self, record: TopicCheckpoint, topic: Topic | None) -> str | None:
        stream = next((each for each in self.pipeline.streams.values() if each.topic == record.topic.name), None)
        return source_problem(record, topic) or (stream.difference(bytes(record.state)) if stream else None)

    def dead_letters(self, component: str, settled: bool = False) -> list[DeadLetter]:
        with DeadLetterTopic(self.pipeline.kafka, self.pipeline.internal_topics(component)) as topic:
            return topic.catch_up(settled).unresolved()

    def _require_current(self, part: str, otherwise: FatalError) -> None:
        current = DefinitionTopic(self.pipeline.kafka, self.pipeline.name).read().current()
        if current is None or current.in_force(part) != self.pipeline.definition.parts[part]:
            raise otherwise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()
