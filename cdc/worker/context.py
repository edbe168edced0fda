"""What the parts of one view's worker share."""

from collections.abc import Iterable, Mapping
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial

import structlog

from cdc.kafka.checkpoint import Checkpoint, SchemaTopic, SinkCheckpoint, last_head
from cdc.kafka.clients import Kafka
from cdc.kafka.dead_letters import DeadLetter, DeadLetterTopic
from cdc.kafka.definitions import Age, DefinitionTopic
from cdc.kafka.groups import GroupOffsets
from cdc.kafka.maintenance import maintenance_seconds
from cdc.kafka.topics import Topic
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.retry import Interval
from cdc.sink import Change, Generation, Origin, Rejection, View
from cdc.topic_names import InternalTopics, group_name
from cdc.view_settings import ShapeSettings
from cdc.worker.feed import EventFeed, Feed
from cdc.worker.foreign import ForeignFeed
from cdc.worker.generations import TransformGuard, held_back, kept_generation_ids, require_compatible
from cdc.worker.shaping import ShapedView

# JOINED: Posts and clears the dead letters of one generation.

log = structlog.get_logger()

MAX_UNREADABLE_KEY_BYTES = 4096


class DeadLetterQueue:
    def __init__(self, kafka: Kafka, names: InternalTopics, view: str, generation: Generation) -> None:
        self._kafka = kafka
        self._names = names
        self._view = view
        self._generation = generation
        self._writer = DeadLetterTopic(kafka, names)
        self._standing: dict[bytes, int] = {}  # the version that each key's letter is about
        self._review = Interval(maintenance_seconds(kafka.settings.history))

    def load(self, view: View) -> None:
        """Learn which letters stand, and clear those of generations that are gone."""
        letters, ours = self._read(), self._generation.id
        self._standing = {each.key.encode(): each.version or 0 for each in letters if each.generation == ours}
        self._clear_gone(letters, view)

    def review(self, view: View) -> None:
        """Call every few seconds. A generation can go while we run, and its letters quote rows."""
        if self._review.due():
            self._clear_gone(self._read(), view)

    def stands(self, change: Change) -> bool:
        return self._standing.get(change.key) == change.version

    def settle(
        self, changes: Iterable[Change], rejections: Iterable[Rejection], unreadable: Mapping[bytes, str]
    ) -> None:
        """Post a letter for each rejected row and unreadable record, and clear those whose row is now applied."""
        letters = {key: self._letter(key[:MAX_UNREADABLE_KEY_BYTES], reason) for key, reason in unreadable.items()}
        for each in rejections:
            letters[each.change.key] = self._letter(each.change.key, each.reason, each.change)
        standing = self._standing
        if not letters and not standing:
            return
        # A replay of an older change does not make up for the one that was refused.
        applied = {each.key for each in changes if each.key in standing and each.version >= standing[each.key]}
        cleared = applied - letters.keys()
        records: dict[bytes, bytes | None] = {self._letter(key, "").record_key: None for key in cleared}
        self._writer.send(records | {letter.record_key: letter.record_value for letter in letters.values()})
        standing |= {letter.key.encode(): letter.version or 0 for letter in letters.values()}
        for key in cleared:
            del standing[key]
        if letters:  # with no key or reason, which hold rows' values
            remedy = "`cdc dlq list` shows which, and why."
            log.warning("Rows were dead-lettered", view=self._view, rows=len(letters), remedy=remedy)

    def _read(self) -> list[DeadLetter]:
        self._review.restart()
        with DeadLetterTopic(self._kafka, self._names) as topic:
            return [letter for letter in topic.catch_up().unresolved() if letter.view == self._view]

    def _clear_gone(self, letters: list[DeadLetter], view: View) -> None:
        if others := [letter for letter in letters if letter.generation != self._generation.id]:
            # Asked after the letters were read, or one that a rebuild has just made would seem to be gone.
            existing = kept_generation_ids(view)
            self._writer.send({letter.record_key: None for letter in others if letter.generation not in existing})

    def _letter(self, key: bytes, reason: str, change: Change | None = None) -> DeadLetter:
        text = key.decode(errors="backslashreplace")
        place = (change.version, change.partition) if change else (None, None)
        return DeadLetter(self._generation.origin.topic, text, reason, self._view, self._generation.id, *place)


# JOINED: What the parts of one view's worker share.


class ViewContext:
    """`schemas` are those of the view's connector, if several views share them."""

    def __init__(
        self, pipeline: LoadedPipeline, plan: ViewPlan, schemas: SchemaTopic | None = None, store: View | None = None
    ) -> None:
        self.pipeline = pipeline
        self.plan = plan
        self.kafka = pipeline.kafka
        self.view = ShapedView(pipeline, plan, store)
        self.transform_guard = TransformGuard(pipeline, plan)
        self.notes = SinkCheckpoint(self.kafka, pipeline.internal_topics(plan.sink), plan.name)
        self.definitions = DefinitionTopic(self.kafka, pipeline.name)
        self._groups = GroupOffsets(self.kafka)
        self._shared_schemas = schemas
        self._read_with: str | None = None  # the definition that the topic's reader was last seen with
        self._own_schemas: SchemaTopic | None = None
        fit = partial(require_compatible, self.view, plan=plan)
        self.feed: Feed
        if plan.source.foreign:
            self.feed = ForeignFeed(self.kafka, plan.source.foreign, fit)
        else:
            assert plan.source.connector
            names = pipeline.internal_topics(plan.source.connector)
            if schemas is None:
                schemas = self._own_schemas = SchemaTopic(self.kafka, names)
            self.feed = EventFeed(schemas, Checkpoint(self.kafka, names), fit, self.transform_guard)

    def age(self) -> Age:
        """Only a worker whose view is as in the current definition may make or discard a generation."""
        return self.definitions.read().age_of(self.plan.label, self.plan.definition)

    def topic_is_whole(self, origin: Origin) -> bool:
        """Whether it has every row, as the current definition wants them."""
        if (name := self.plan.source.connector) is None:
            return True
        wanted = self.pipeline.connectors[name].definition
        if wanted and (current := self.definitions.read().current()):
            is_new = self.plan.label not in current.carried  # and so may need what a new reader will write
            wanted = (current.parts.get(name) if is_new else current.in_force(name)) or wanted
        if wanted not in (None, self._read_with):
            head = last_head(self.kafka, self.pipeline.internal_topics(name))
            self._read_with = head.definition if head else None
        return wanted in (None, self._read_with) and self.feed.is_whole(origin)

    def as_built(self, generation: Generation) -> "ViewContext | None":
        """For a generation of other settings, if its store still knows them and its transform is unchanged."""
        if (built := self.view.as_built(generation)) is None:
            return None
        store, shaping = built
        shape = ShapeSettings.from_shaping(shaping, self.pipeline.folder)
        if shape.shaping != shaping:
            return None
        return ViewContext(self.pipeline, replace(self.plan, shape=shape), self._shared_schemas, store)

    def group(self, generation: Generation) -> str:
        return group_name(self.pipeline.name, self.plan.label, generation.id)

    def positions(self, topic: Topic, generation: Generation, once: bool = False) -> dict[int, int]:
        """Keeps a client for the next call, unless it is asked just `once`."""
        with closing(GroupOffsets(self.kafka)) if once else nullcontext(self._groups) as groups:
            committed = groups.committed(self.group(generation), topic)
        return held_back(committed, self.view.offsets(generation))

    def postbox(self, generation: Generation) -> DeadLetterQueue:
        return DeadLetterQueue(self.kafka, self.pipeline.internal_topics(self.plan.sink), self.plan.name, generation)

    def close(self) -> None:
        for part in (self.notes, self.feed, self._groups, self._own_schemas):
            if part:
                part.close()
