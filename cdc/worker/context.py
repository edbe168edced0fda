"""One view's store, feed and records in Kafka, as its worker, `cdc status` and the other commands all use them."""

from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial

from cdc.kafka.checkpoint import Checkpoint, SchemaTopic, SinkCheckpoint, last_head
from cdc.kafka.dead_letters import DeadLetter, DeadLetterTopic
from cdc.kafka.definitions import Age, DefinitionTopic
from cdc.kafka.groups import GroupOffsets
from cdc.kafka.topics import Topic
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.sink import Generation, Origin, View
from cdc.topic_names import group_name
from cdc.view_settings import ShapeSettings
from cdc.worker.feed import EventFeed, Feed
from cdc.worker.foreign import ForeignFeed
from cdc.worker.generations import TransformGuard, require_compatible
from cdc.worker.shaping import ShapedView
from cdc.worker.stateless.delivery import StatelessDelivery
from cdc.worker.stateless.events import UnfoldedFeed
from cdc.worker.stateless_store import StatelessStore, open_store


class ViewContext:
    """The clients and settings of one view. Views of one connector can share its `schemas`."""

    def __init__(
        self, pipeline: LoadedPipeline, plan: ViewPlan, schemas: SchemaTopic | None = None, store: View | None = None
    ) -> None:
        self.pipeline = pipeline
        self.plan = plan
        self.kafka = pipeline.kafka
        store = store or open_store(pipeline, plan)
        self.view: ShapedView  # applies `where`, `columns`, `rename` and `transform`
        if isinstance(store, StatelessStore):
            self.view = StatelessDelivery(pipeline, plan, store, lambda: self.feed, self.dead_letters)
        else:
            self.view = ShapedView(pipeline, plan, store)
        self.transform_guard = TransformGuard(pipeline, plan)
        self.sink_topics = pipeline.internal_topics(plan.sink)
        self.checkpoint = SinkCheckpoint(self.kafka, self.sink_topics, plan.name)
        self._definitions = DefinitionTopic(self.kafka, pipeline.name)
        self._groups = GroupOffsets(self.kafka)
        self._shared_schemas = schemas
        self._own_schemas: SchemaTopic | None = None
        self._reader_definition: str | None = None  # the one that the topic's reader was last seen with
        check_schema = partial(require_compatible, self.view, plan=plan)
        self.feed: Feed
        if plan.source.foreign:
            self.feed = ForeignFeed(self.kafka, plan.source.foreign, check_schema)
        else:
            assert plan.source.connector
            names = pipeline.internal_topics(plan.source.connector)
            if schemas is None:
                schemas = self._own_schemas = SchemaTopic(self.kafka, names)
            kind = UnfoldedFeed if self.view.stateless else EventFeed
            self.feed = kind(schemas, Checkpoint(self.kafka, names), check_schema, self.transform_guard)

    def group(self, generation: Generation) -> str:
        return group_name(self.pipeline.name, self.plan.label, generation.id)

    def positions(self, topic: Topic, generation: Generation, once: bool = False) -> dict[int, int]:
        """The next offset to apply in each partition. A client is kept for the next call, unless it is made `once`."""
        with closing(GroupOffsets(self.kafka)) if once else nullcontext(self._groups) as groups:
            committed = groups.committed(self.group(generation), topic)
        if self.view.stateless:
            return self.view.stateless.positions(generation, committed)
        if (stored := self.view.offsets(generation)) is None:
            return committed
        # The store is behind the group once it has lost writes. It is ahead after a crash between the write and the
        # commit, when the batch's dead letters may be missing. Either way the lower offset is the safe one.
        return {partition: min(offset, stored.get(partition, 0)) for partition, offset in committed.items()}

    def dead_letters(self) -> list[DeadLetter]:
        """Returns the unresolved dead letters of all the view's generations."""
        with DeadLetterTopic(self.kafka, self.sink_topics) as topic:
            return [letter for letter in topic.catch_up().unresolved() if letter.view == self.plan.name]

    def definition_age(self) -> Age:
        """How these settings relate to the current definition. Only "current" ones may make or discard a generation."""
        return self._definitions.read().age_of(self.plan.label, self.plan.definition)

    def topic_is_complete(self, origin: Origin) -> bool:
        """Whether the topic has every row, written by a reader with the current definition."""
        if (name := self.plan.source.connector) is None:
            return True
        wanted = self.pipeline.connectors[name].definition
        if wanted and (current := self._definitions.read().current()):
            is_new = self.plan.label not in current.inherited  # and so may need what a new reader will write
            wanted = (current.parts.get(name) if is_new else current.in_force(name)) or wanted
        if wanted not in (None, self._reader_definition):
            head = last_head(self.kafka, self.pipeline.internal_topics(name))
            self._reader_definition = head.definition if head else None
        return wanted in (None, self._reader_definition) and self.feed.is_complete(origin)

    def with_stored_settings(self, generation: Generation) -> "ViewContext | None":
        """A context with the settings of an earlier generation, unless the store lacks them or the code was edited."""
        if (built := self.view.with_stored_settings(generation)) is None:
            return None
        store, shaping = built
        shape = ShapeSettings.from_shaping(shaping, self.pipeline.folder)
        if shape.shaping != shaping:
            return None
        return ViewContext(self.pipeline, replace(self.plan, shape=shape), self._shared_schemas, store)

    def disconnect(self) -> None:
        """Closes the Kafka clients that a look at the view's progress makes. The next look makes them again."""
        self._groups.close()
        self.checkpoint.disconnect()

    def disconnect_for_sleep(self) -> None:
        """Closes the consumers that a stateless view keeps while changes flow, since they would go on fetching."""
        if self.view.stateless and isinstance(self.feed, EventFeed):
            self.view.stateless.disconnect()
            self.feed.checkpoint.disconnect()

    def close(self) -> None:
        for client in (self.checkpoint, self.feed, self._groups, self._own_schemas, self.view):
            if client:
                client.close()
