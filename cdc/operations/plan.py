"""Says what starting a file would do. It changes nothing."""

from collections.abc import Collection, Iterator, Mapping
from typing import Literal

from msgspec import Struct

from cdc.connector import PlannedSnapshot, SourcePlan
from cdc.health.observer import Observer, saved_states
from cdc.kafka import topic_config, topics
from cdc.kafka.definitions import DefinitionTopic
from cdc.operations.deployment import needs_rollback, running_later_than
from cdc.operations.orphans import Orphans, find_orphans
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.schema import Schema
from cdc.worker.generations import fillable, is_edited

DeliveryStep = Literal["from_now", "from_beginning", "edited", "interrupted"]

_STEPS: dict[DeliveryStep, str] = {
    "from_now": "send the changes from now on to the new view {}",
    "from_beginning": "send every row, and then each change, to the new view {}",
    "edited": "send later changes to the view {} with its new settings, and nothing again",
    "interrupted": "report that the view {} may have missed changes: its topic or its rows' key is replaced",
}


class PlannedBuild(Struct, frozen=True):
    """A view or a stream that would be filled."""

    name: str
    kind: Literal["view", "stream"]
    reason: str | None  # why what is there would be replaced. None if it is new.


class PlannedDelivery(Struct, frozen=True):
    """What would change for a stateless view."""

    name: str
    step: DeliveryStep

    def __str__(self) -> str:
        return _STEPS[self.step].format(self.name)


class StartPlan(Struct, frozen=True):
    """All that `cdc plan` prints."""

    obstacles: list[str]  # why this file would not take over at once
    published: list[str]
    dropped: list[str]
    shortened: list[str]  # topics whose older events a lower kafka.history would discard
    snapshots: list[PlannedSnapshot]
    builds: list[PlannedBuild]
    rebuild: Literal["automatic", "manual"]
    orphans: Orphans
    deliveries: list[PlannedDelivery]  # to stateless views, which are never built


def plan(pipeline: LoadedPipeline) -> StartPlan:
    with Observer(pipeline) as observer:
        sources = [_source_plan(observer, name) for name in pipeline.connectors if name not in pipeline.streams]
        schemas = {topic: schema for source in sources for topic, schema in source.schemas.items()}
        shortened = _shortened(observer)
        streams = list(_stream_builds(observer))
        replaced = {pipeline.streams[build.name].topic for build in streams}
        views = list(_view_builds(observer, schemas, replaced))
        deliveries = list(_planned_deliveries(observer, schemas, replaced))
    return StartPlan(
        list(_obstacles(pipeline)),
        [table for source in sources for table in source.published],
        [table for source in sources for table in source.dropped],
        shortened,
        [snapshot for source in sources for snapshot in source.snapshots],
        streams + views,
        "automatic" if pipeline.rebuilds_itself else "manual",
        find_orphans(pipeline),
        deliveries,
    )


def _obstacles(pipeline: LoadedPipeline) -> Iterator[str]:
    definitions = DefinitionTopic(pipeline.kafka, pipeline.name).read()
    if refusal := needs_rollback(pipeline, definitions):
        yield str(refusal)
    if (own := definitions.get(pipeline.definition.id)) and running_later_than(pipeline, definitions, own):
        yield "This is an earlier version of the file. It would be on standby until no instance of a later one runs."


def _source_plan(observer: Observer, name: str) -> SourcePlan:
    records = observer.checkpoints[name].catch_up(stable=True).sources()
    found = topics.describe(observer.pipeline.kafka, records)
    kept = {topic for topic, record in records.items() if topic in found and found[topic].id == record.topic.id}
    return observer.pipeline.connectors[name].plan(saved_states(records), records.keys() - kept)


def _shortened(observer: Observer) -> list[str]:
    kafka, shortened = observer.pipeline.kafka, []
    written = {topic for each in observer.checkpoints.values() for topic in each.catch_up(stable=True).sources()}
    for name, config, own in topics.each_config(kafka, topics.describe(kafka, written)):
        kept_ms = int(config[topic_config.MIN_LAG])
        changes = topic_config.retention_changes(topic_config.TopicKind.EVENTS, kafka.settings.history, config, own)
        if changes.get(topic_config.MIN_LAG, kept_ms) < kept_ms:
            shortened.append(name)
    return sorted(shortened)


def _stream_builds(observer: Observer) -> Iterator[PlannedBuild]:
    replaced: dict[str, str] = {}  # streams, by topic
    for name, stream in observer.pipeline.streams.items():
        record = observer.checkpoints[name].catch_up(stable=True).source(stream.topic)
        inputs = [replaced[each.topic] for each in stream.upstreams.values() if each.topic in replaced]
        if record is None:
            yield PlannedBuild(name, "stream", None)
        elif inputs or stream.difference(bytes(record.state)):
            replaced[stream.topic] = name
            yield PlannedBuild(name, "stream", f"it reads {inputs[0]}" if inputs else "its settings have changed")


def _view_builds(observer: Observer, schemas: Mapping[str, Schema], replaced: set[str]) -> Iterator[PlannedBuild]:
    for plan, view in observer.views.items():
        if view.stateless:
            continue
        if not view.generations():
            yield PlannedBuild(plan.label, "view", None)
        elif plan.source.topic in replaced:
            yield PlannedBuild(plan.label, "view", "its stream is rebuilt")
        elif reason := _why_rebuilt(observer, plan, schemas):
            yield PlannedBuild(plan.label, "view", reason)


def _why_rebuilt(observer: Observer, plan: ViewPlan, schemas: Mapping[str, Schema]) -> str | None:
    context, topic = observer.contexts[plan], observer.topic(plan)
    if is_edited(generations := context.view.generations(), plan):
        return "its settings or its transform's code have changed"
    observer.read_checkpoint(plan)
    feed = observer.feed(plan, topic, generations)
    if feed is None or not (candidates := fillable(generations, feed.origin)):
        return "what it was filled from is gone, or it was restored from a backup"
    schema, newest = schemas.get(plan.source.topic, feed.schema), min(candidates, key=lambda each: each.live)
    if schema.key_kinds != feed.schema.key_kinds:
        return "its rows have another key"
    if context.checkpoint.catch_up().missed_deletes(newest.id):
        return "it has missed deletes"
    if context.view.needs_rebuild(newest, schema):
        return "a column's type has changed"
    return None if newest.live else "a rebuild is already in progress"


def _planned_deliveries(
    observer: Observer, schemas: Mapping[str, Schema], replaced: Collection[str]
) -> Iterator[PlannedDelivery]:
    """`schemas` are those that the readers would declare, and `replaced` the topics that would be made again."""
    current = DefinitionTopic(observer.pipeline.kafka, observer.pipeline.name).read().current()
    for plan, view in observer.views.items():
        if not view.stateless:
            continue
        if not (generations := view.generations()):
            yield PlannedDelivery(plan.label, "from_beginning" if view.stateless.starts_at_beginning else "from_now")
            continue
        observer.read_checkpoint(plan)
        feed = observer.feed(plan, observer.topic(plan), generations)
        has_same_key = feed and schemas.get(plan.source.topic, feed.schema).key_kinds == feed.schema.key_kinds
        if not (feed and has_same_key) or feed.origin != generations[0].origin or plan.source.topic in replaced:
            yield PlannedDelivery(plan.label, "interrupted")
        elif current and current.in_force(plan.label) != plan.definition:
            yield PlannedDelivery(plan.label, "edited")
