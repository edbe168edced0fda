"""Finds and removes orphans: what a pipeline made and its file no longer names."""

import re
from collections.abc import Collection, Iterator

from msgspec import Struct

from cdc.errors import FatalError
from cdc.health.observer import read_checkpoint, saved_states
from cdc.kafka import topics
from cdc.kafka.checkpoint import Checkpoint, SchemaTopic, SinkCheckpoint
from cdc.kafka.clients import REQUEST_SECONDS
from cdc.kafka.definitions import DefinitionTopic, running_definitions
from cdc.kafka.groups import all_groups, delete_groups, groups_with_members
from cdc.pipeline import LoadedPipeline
from cdc.sink import Orphan
from cdc.topic_names import InternalTopics, verify_journal_topic, verify_topic

_SinkOrphans = list[tuple[str, Orphan]]  # each with the name of its sink
_POSITION = "its position in its topic"


class Orphans(Struct, frozen=True):
    """All of a pipeline's orphans."""

    views: _SinkOrphans
    topics: list[str]
    components: list[str]  # connectors, streams and sinks, whose servers the file no longer says how to reach
    unproven: _SinkOrphans  # views under the pipeline's name that none of this Kafka's topics filled

    def __bool__(self) -> bool:
        return bool(self.views or self.topics or self.components or self.unproven)


def find_orphans(pipeline: LoadedPipeline) -> Orphans:
    views, unproven = orphan_views(pipeline, pipeline.sinks)
    return Orphans(views, *orphan_topics(pipeline), unproven)


def orphan_views(pipeline: LoadedPipeline, sinks: Collection[str]) -> tuple[_SinkOrphans, _SinkOrphans]:
    """Returns ours, and the unproven. Staging may share production's name and store, and have a Kafka of its own."""
    positions = [(name, orphan) for name in sinks for orphan in _positions(pipeline, name)]
    if not (found := [(name, orphan) for name in sinks for orphan in pipeline.sinks[name].orphans()]):
        return positions, []
    known = set(topics.describe(pipeline.kafka, all_topics(pipeline)).values())  # a view may read anyone's topic
    known = known.union(*(_recorded(read_checkpoint(pipeline, name)) for name in pipeline.connectors))
    ids = {topic.id for topic in known}
    ours = [each for each in found if not ids.isdisjoint(each[1].topic_ids)]
    return ours + positions, [each for each in found if each not in ours]


def orphan_topics(pipeline: LoadedPipeline) -> tuple[list[str], list[str]]:
    """Returns the topics, with those that hold events first, and the components that the file no longer has."""
    internal = rf"{re.escape(pipeline.name)}\.([\w-]+)\._(?:checkpoint|schemas|dead-letters|requests|build-\w+\..+)"
    existing = all_topics(pipeline)
    owners = {name: match[1] for name in existing if (match := re.fullmatch(internal, name))}
    sinks = {label.partition(".")[0] for label in _labels_with_groups(pipeline)}
    gone = {*owners.values(), *sinks} - {*pipeline.connectors, *pipeline.sinks}
    written: set[str] = set()
    named = set(pipeline.needed_topics)
    for component in (*pipeline.connectors, *gone):
        checkpoint = read_checkpoint(pipeline, component)
        written |= _written_by(pipeline, component, _recorded(checkpoint))
        if connector := pipeline.connectors.get(component):
            states = saved_states(checkpoint.sources())
            named |= {topic for topic, state in states.items() if connector.writes(topic, state)}
    internal_topics = [name for name in owners if owners[name] in gone]
    if not pipeline.verify:
        internal_topics += {*existing} & {verify_topic(pipeline.name), verify_journal_topic(pipeline.name)}
    return [*sorted(written - named), *sorted(internal_topics)], sorted(gone)


def require_not_outdated(pipeline: LoadedPipeline) -> None:
    definitions = DefinitionTopic(pipeline.kafka, pipeline.name).read()
    own, current = definitions.get(pipeline.definition.id), definitions.current()
    if own and current and own.id != current.id:
        raise FatalError(
            "This is not the current version of the file, so what the current one adds would be mistaken for orphans.",
            "Nothing was removed. Use the current file, or deploy this one first.",
        )


def remove_orphans(pipeline: LoadedPipeline, orphans: Orphans) -> Iterator[str]:
    """Yields a line for the user after each step."""
    _require_unused(pipeline, orphans)
    yield from remove_views(pipeline, orphans.views)
    # The checkpoints and schemas go last: if this is cut short, they still list the other topics.
    internal = tuple(name.removeprefix(".") for name in InternalTopics("", "").all)
    yield from delete_topics(pipeline, [name for name in orphans.topics if not name.endswith(internal)])
    yield from delete_topics(pipeline, [name for name in orphans.topics if name.endswith(internal)])
    delete_groups(pipeline.kafka, _groups_of(pipeline, orphans, all_groups(pipeline.kafka)))
    yield from (left_alone(*each) for each in orphans.unproven)
    yield from map(out_of_reach, orphans.components)


def remove_views(pipeline: LoadedPipeline, views: _SinkOrphans) -> Iterator[str]:
    for sink, orphan in views:
        if orphan.name == _POSITION:
            with SinkCheckpoint(pipeline.kafka, pipeline.internal_topics(sink), orphan.view) as checkpoint:
                checkpoint.catch_up().clear_view()
        else:
            pipeline.sinks[sink].remove(orphan)
        yield f"Removed {describe_view(sink, orphan)}."


def delete_topics(pipeline: LoadedPipeline, names: Collection[str]) -> list[str]:
    return [f"Deleted the topic {topic}." for topic in topics.delete(pipeline.kafka, names)]


def all_topics(pipeline: LoadedPipeline) -> list[str]:
    with pipeline.kafka.admin() as admin:
        return list(admin.list_topics(timeout=REQUEST_SECONDS).topics)


def describe_view(sink: str, orphan: Orphan) -> str:
    return f"the view {sink}.{orphan.view} ({orphan.name})"


def left_alone(sink: str, orphan: Orphan) -> str:
    view = describe_view(sink, orphan)
    return f"Leaving {view} alone: no topic of this Kafka filled it, so it may be another deployment's."


def out_of_reach(component: str) -> str:
    return (
        f"The file no longer has {component}. Any slot, index or key that it made is out of reach: "
        f"to remove those, put it back, and run `cdc destroy --only {component} --views`."
    )


def _positions(pipeline: LoadedPipeline, sink: str) -> list[Orphan]:
    """A stateless view leaves only its position, from which it would resume if it came back."""
    with SinkCheckpoint(pipeline.kafka, pipeline.internal_topics(sink), view="") as checkpoint:
        views = checkpoint.catch_up().stateless_views()
    named = {plan.name for plan in pipeline.views if plan.sink == sink}
    return [Orphan(view, _POSITION, ()) for view in sorted(views - named)]


def _recorded(checkpoint: Checkpoint) -> set[topics.Topic]:
    return {record.topic for record in checkpoint.sources().values()} | checkpoint.retired()


def _written_by(pipeline: LoadedPipeline, component: str, recorded: set[topics.Topic]) -> set[str]:
    """A topic with a name of the user's choosing counts only while it has the id that the reader recorded."""
    with SchemaTopic(pipeline.kafka, pipeline.internal_topics(component)) as schemas:
        declared = schemas.catch_up(stable=True).topics()
    prefix, ids = f"{pipeline.name}.{component}.", {topic.id for topic in recorded}
    found = topics.describe(pipeline.kafka, declared | {topic.name for topic in recorded})
    return {name for name, topic in found.items() if topic.id in ids or name.startswith(prefix)}


def _labels_with_groups(pipeline: LoadedPipeline) -> set[str]:
    """Finds the views of any definition by their consumer groups, since a sink creates its topics only on demand."""
    definitions = DefinitionTopic(pipeline.kafka, pipeline.name).read().all()
    in_use = {group.rpartition(".")[0] for group in all_groups(pipeline.kafka)}
    labels = {part for definition in definitions for part in definition.parts if "." in part}
    return {label for label in labels if f"{pipeline.name}.{label}" in in_use}


def _groups_of(pipeline: LoadedPipeline, orphans: Orphans, groups: Collection[str]) -> list[str]:
    """Finds the orphans' consumer groups. It never matches by a component's name alone: others may use that too."""
    labels = {f"{sink}.{orphan.view}" for sink, orphan in orphans.views} | _labels_with_groups(pipeline)
    of_views = (f"{pipeline.name}.{label}." for label in labels - {plan.label for plan in pipeline.views})
    prefixes = (*of_views, *(f"{pipeline.name}.{name}._" for name in orphans.components))
    prefixes += tuple(name for name in orphans.topics if name == verify_topic(pipeline.name))  # also a group's name
    return sorted(group for group in groups if group.startswith(prefixes))


def _require_unused(pipeline: LoadedPipeline, orphans: Orphans) -> None:
    """With an outdated file, all that was added since would be mistaken for orphans."""
    remedy = "Nothing was removed. Check that this is the right file, and deploy it everywhere first."
    if running_definitions(pipeline.kafka, pipeline.name) - {pipeline.definition.id}:
        raise FatalError(f"An instance of {pipeline.name} is running with another version of the file.", remedy)
    if used := _groups_of(pipeline, orphans, groups_with_members(pipeline.kafka)):
        raise FatalError(f"The group {used[0]} is in use by a worker.", remedy)
    for name, connector in pipeline.connectors.items():
        still_written = read_checkpoint(pipeline, name).sources().keys() & set(orphans.topics)
        if still_written and connector.status().reading:
            raise FatalError(f"A reader still writes {min(still_written)}.", remedy)
