"""Finds and removes what a pipeline made and its file no longer names."""

import re
from collections.abc import Collection, Iterable, Iterator

from msgspec import Struct

from cdc.errors import FatalError
from cdc.kafka import topics
from cdc.kafka.checkpoint import Checkpoint, SchemaTopic
from cdc.kafka.clients import REQUEST_SECONDS
from cdc.kafka.definitions import DefinitionTopic, running_definitions
from cdc.kafka.groups import all_groups, delete_groups, groups_with_members
from cdc.pipeline import LoadedPipeline
from cdc.sink import Orphan
from cdc.topic_names import InternalTopics


class Orphans(Struct, frozen=True):
    views: list[tuple[str, Orphan]]  # each with its sink
    topics: list[str]
    components: list[str]  # connectors, streams and sinks, whose servers the file no longer says how to reach
    unproven: list[tuple[str, Orphan]]  # views under the pipeline's name that none of this Kafka's topics filled

    def __bool__(self) -> bool:
        return bool(self.views or self.topics or self.components or self.unproven)


def describe_view(sink: str, orphan: Orphan) -> str:
    return f"the view {sink}.{orphan.view} ({orphan.name})"


def out_of_reach(component: str) -> str:
    return (
        f"The file no longer has {component}. Any slot, index or key that it made is out of reach: "
        f"to remove those, put it back, and run `cdc destroy --only {component} --views`."
    )


def left_alone(sink: str, orphan: Orphan) -> str:
    return (
        f"Leaving {describe_view(sink, orphan)} alone: no topic of this Kafka filled it, "
        "so it may be another deployment's."
    )


def find_orphans(pipeline: LoadedPipeline) -> Orphans:
    views, unproven = orphan_views(pipeline, pipeline.sinks)
    return Orphans(views, *orphan_topics(pipeline), unproven)


def orphan_views(
    pipeline: LoadedPipeline, sinks: Iterable[str]
) -> tuple[list[tuple[str, Orphan]], list[tuple[str, Orphan]]]:
    """Ours, and the unproven. Staging may share production's name and store, and have a Kafka of its own."""
    found = [(name, orphan) for name in sinks for orphan in pipeline.sinks[name].orphans()]
    known = _topic_ids(pipeline) if found else set()
    ours = [each for each in found if not known.isdisjoint(each[1].topic_ids)]
    return ours, [each for each in found if each not in ours]


def require_not_outdated(pipeline: LoadedPipeline) -> None:
    definitions = DefinitionTopic(pipeline.kafka, pipeline.name).read()
    own, current = definitions.get(pipeline.definition.id), definitions.current()
    if own and current and own.id != current.id:
        raise FatalError(
            "This is not the current version of the file, so all that the current one adds would pass for orphans.",
            "Nothing was removed. Use the current file, or deploy this one first.",
        )


def orphan_topics(pipeline: LoadedPipeline) -> tuple[list[str], list[str]]:
    """Those that hold events come first, since the others list them. Also gives the components that are gone."""
    with pipeline.kafka.admin() as admin:
        existing = set(admin.list_topics(timeout=REQUEST_SECONDS).topics)
    internal = re.compile(
        rf"{re.escape(pipeline.name)}\.([\w-]+)\._(?:checkpoint|schemas|dead-letters|requests|build-\w+\..+)"
    )
    owners = {name: match[1] for name in existing if (match := internal.fullmatch(name))}
    sinks = {label.partition(".")[0] for label in _labels_with_groups(pipeline)}
    gone = {*owners.values(), *sinks} - {*pipeline.connectors, *pipeline.sinks}
    written: set[str] = set()
    named = {plan.source.topic for plan in pipeline.views}
    named |= {each.topic for stream in pipeline.streams.values() for each in stream.upstreams.values()}
    for component in (*pipeline.connectors, *gone):
        with Checkpoint(pipeline.kafka, pipeline.internal_topics(component)) as checkpoint:
            written |= _written_by(pipeline, component, checkpoint.catch_up(stable=True))
            if connector := pipeline.connectors.get(component):
                states = {topic: bytes(record.state) for topic, record in checkpoint.sources().items()}
                named |= {topic for topic, state in states.items() if connector.writes(topic, state)}
    return [*sorted(written - named), *sorted(name for name in owners if owners[name] in gone)], sorted(gone)


def remove_orphans(pipeline: LoadedPipeline, orphans: Orphans) -> Iterator[str]:
    """Says each thing as it is done."""
    _require_unused(pipeline, orphans)
    yield from remove_views(pipeline, orphans.views)
    yield from _delete_in_order(pipeline, orphans.topics)
    delete_groups(pipeline.kafka, _groups_of(pipeline, orphans, all_groups(pipeline.kafka)))
    yield from (left_alone(*each) for each in orphans.unproven)
    yield from map(out_of_reach, orphans.components)


def remove_views(pipeline: LoadedPipeline, views: Iterable[tuple[str, Orphan]]) -> Iterator[str]:
    for sink, orphan in views:
        pipeline.sinks[sink].remove(orphan)
        yield f"Removed {describe_view(sink, orphan)}."


def _delete_in_order(pipeline: LoadedPipeline, names: Collection[str]) -> Iterator[str]:
    """The checkpoints and schemas last: if this is cut short, they still list the others."""
    endings = tuple(name.removeprefix(".") for name in InternalTopics("", "").all)
    for is_internal in (False, True):
        some = [name for name in names if name.endswith(endings) == is_internal]
        yield from (f"Deleted the topic {topic}." for topic in topics.delete(pipeline.kafka, some))


def _topic_ids(pipeline: LoadedPipeline) -> set[str]:
    """Of all that exist, since a view may read anyone's, and of those that the pipeline's readers recorded."""
    with pipeline.kafka.admin() as admin:
        existing = list(admin.list_topics(timeout=REQUEST_SECONDS).topics)
    known = set(topics.describe(pipeline.kafka, existing).values())
    for name in pipeline.connectors:
        with Checkpoint(pipeline.kafka, pipeline.internal_topics(name)) as checkpoint:
            known |= _recorded(checkpoint.catch_up(stable=True))
    return {topic.id for topic in known}


def _recorded(checkpoint: Checkpoint) -> set[topics.Topic]:
    return {record.topic for record in checkpoint.sources().values()} | checkpoint.retired()


def _written_by(pipeline: LoadedPipeline, component: str, checkpoint: Checkpoint) -> set[str]:
    """A topic with a name of the user's choosing counts only while it has the id that the reader recorded."""
    recorded = _recorded(checkpoint)
    with SchemaTopic(pipeline.kafka, pipeline.internal_topics(component)) as schemas:
        declared = schemas.catch_up(stable=True).topics()
    prefix, ids = f"{pipeline.name}.{component}.", {topic.id for topic in recorded}
    found = topics.describe(pipeline.kafka, declared | {topic.name for topic in recorded})
    return {name for name, topic in found.items() if topic.id in ids or name.startswith(prefix)}


def _labels_with_groups(pipeline: LoadedPipeline) -> set[str]:
    """Of the views that any definition had. A sink makes its topics only once it has something to note."""
    definitions = DefinitionTopic(pipeline.kafka, pipeline.name).read().all()
    in_use = {group.rpartition(".")[0] for group in all_groups(pipeline.kafka)}
    labels = {part for definition in definitions for part in definition.parts if "." in part}
    return {label for label in labels if f"{pipeline.name}.{label}" in in_use}


def _group_prefixes(pipeline: LoadedPipeline, orphans: Orphans) -> tuple[str, ...]:
    """Never a whole component's name, with which someone else's group may start too."""
    labels = {f"{sink}.{orphan.view}" for sink, orphan in orphans.views} | _labels_with_groups(pipeline)
    of_views = (f"{pipeline.name}.{label}." for label in labels - {plan.label for plan in pipeline.views})
    return (*of_views, *(f"{pipeline.name}.{name}._" for name in orphans.components))


def _groups_of(pipeline: LoadedPipeline, orphans: Orphans, groups: Collection[str]) -> list[str]:
    prefixes = _group_prefixes(pipeline, orphans)
    return sorted(group for group in groups if group.startswith(prefixes))


def _require_unused(pipeline: LoadedPipeline, orphans: Orphans) -> None:
    """With an outdated file, all that was added since would pass for orphans."""
    remedy = "Nothing was removed. Check that this is the right file, and deploy it everywhere first."
    if running_definitions(pipeline.kafka, pipeline.name) - {pipeline.definition.id}:
        raise FatalError(f"An instance of {pipeline.name} is running with another version of the file.", remedy)
    if used := _groups_of(pipeline, orphans, groups_with_members(pipeline.kafka)):
        raise FatalError(f"The group {used[0]} is in use by a worker.", remedy)
    for name, connector in pipeline.connectors.items():
        with Checkpoint(pipeline.kafka, pipeline.internal_topics(name)) as checkpoint:
            still_read = sorted(checkpoint.catch_up(stable=True).sources().keys() & set(orphans.topics))
        if still_read and connector.status().reading:
            raise FatalError(f"A reader still writes {still_read[0]}.", remedy)
