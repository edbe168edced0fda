"""Reads what `status` and `wait` both need: checkpoints, dead letters, and where each view stands."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

from cdc.config.pipeline import Pipeline, ViewPlan
from cdc.log import topics
from cdc.log.checkpoint import Checkpoint, SourceRecord
from cdc.log.dead_letters import DeadLetter, DeadLetters
from cdc.log.names import group_name
from cdc.log.topics import Topic
from cdc.sink import Generation
from cdc.worker.generations import fillable, origin_of, require_as_configured, require_fit
from cdc.worker.positions import positions
from cdc.worker.shaped_view import ShapedView


@dataclass(frozen=True)
class Standing:
    """The newest generation that a view's workers are filling, and how far they are."""

    generation: Generation
    topic: Topic
    positions: dict[int, int]
    needs_rebuild: str | None


class Observer:
    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.views = {plan: ShapedView(pipeline, plan) for plan in pipeline.views}
        self._open = stack = ExitStack()
        kafka, names = pipeline.kafka, pipeline.internal_topics
        self.checkpoints = {name: stack.enter_context(Checkpoint(kafka, names(name))) for name in pipeline.connectors}

    def standing(self, plan: ViewPlan) -> Standing | None:
        """None while the view has no generation of its topic. Raises `FatalError` if the view is stopped."""
        kafka, view, name = self.pipeline.kafka, self.views[plan], plan.source.topic
        generations = view.generations()
        require_as_configured(generations, plan)
        topic = topics.describe(kafka, [name]).get(name)
        record = self.checkpoints[plan.source.connector].source(name)
        if not (topic and record and record.schema):
            return None
        require_fit(view, record.schema, plan)
        if not (candidates := fillable(generations, origin_of(topic, record.schema))):
            return None
        # During a rebuild the live one is no measure: the switch could take back what it alone had been given.
        generation = min(candidates, key=lambda each: each.live)
        at = positions(kafka, group_name(self.pipeline.name, plan.label, generation.id), topic, view, generation)
        reason = view.needs_rebuild(generation, record.schema)
        return Standing(generation, topic, at, reason and f"{reason}\n  Run `cdc rebuild {plan.label}`.")

    def source_problem(self, record: SourceRecord, topic: Topic | None) -> str | None:
        if topic and topic.id == record.topic.id and topic.partitions != record.topic.partitions:
            return (
                f"The topic {topic.name} went from {record.topic.partitions} partitions to {topic.partitions}, so a "
                "key's events are split between two, and a rebuild could bring deleted rows back.\n"
                "  Set kafka.partitions and delete the topic: it is made anew, and its views are refilled."
            )
        return record.problem

    def dead_letters(self, component: str, settled: bool = False) -> list[DeadLetter]:
        with DeadLetters(self.pipeline.kafka, self.pipeline.internal_topics(component)) as topic:
            return topic.catch_up(settled).standing()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()
