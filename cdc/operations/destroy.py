"""Removes what a pipeline made, unless that would lose an outbox's messages."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from msgspec.structs import replace

from cdc.connector import Connector, Outbox
from cdc.errors import CdcError, FatalError, Finding, TransientError
from cdc.kafka import topics
from cdc.kafka.checkpoint import Checkpoint
from cdc.kafka.clients import REQUEST_SECONDS
from cdc.kafka.dead_letters import DeadLetterTopic, outbox_topic
from cdc.kafka.definitions import instance_group_prefix
from cdc.kafka.groups import all_groups, delete_groups, groups_with_members
from cdc.operations.orphans import Orphans, left_alone, orphan_topics, orphan_views, remove_orphans, remove_views
from cdc.pipeline import LoadedPipeline
from cdc.reader.ownership import OtherSourceError, accept_present_sources, require_own_checkpoint, require_own_source
from cdc.topic_names import definitions_topic

# JOINED: What an outbox asks of `check` and of `destroy`.

_OR_DISCARD = "To lose them instead, add --discard-unsent. Nothing was removed."


def first_start_findings(
    pipeline: LoadedPipeline, connectors: Iterable[str], capturable: Collection[str]
) -> list[Finding]:
    """Of the outboxes that the checkpoint does not know yet, and whose topics are `capturable`."""
    findings = []
    for name in connectors:
        names = pipeline.internal_topics(name)
        if (outbox := pipeline.connectors[name].outbox()) and outbox_topic(names) in capturable:
            try:
                with Checkpoint(pipeline.kafka, names) as checkpoint:
                    started = checkpoint.catch_up(stable=True).source(outbox_topic(names))
            except CdcError:
                continue  # `refusals` reads it too, and reports why it cannot
            if not started:
                findings += [replace(each, at=("connectors", name, *each.at)) for each in outbox.check_first_start()]
    return findings


def require_all_sent(pipeline: LoadedPipeline, with_topics: bool) -> None:
    """Raises `FatalError` if destroying the pipeline would lose a message."""
    for name, connector in pipeline.connectors.items():
        if outbox := connector.outbox():
            _require_sent(pipeline, name, outbox)
    if with_topics:
        with suppress(TransientError):  # no topic is deleted while Kafka is away
            with pipeline.kafka.admin() as admin:
                existing = list(admin.list_topics(timeout=REQUEST_SECONDS).topics)
            require_none_kept(pipeline, existing)


def require_none_kept(pipeline: LoadedPipeline, topics: Iterable[str]) -> None:
    """In these topics, which may be of an outbox that only an earlier file had."""
    for topic in topics:
        name = topic.removeprefix(f"{pipeline.name}.").partition(".")[0]
        if topic == outbox_topic(pipeline.internal_topics(name)):
            _require_no_letters(_letters(pipeline, name), name)


def _require_sent(pipeline: LoadedPipeline, name: str, outbox: Outbox) -> None:
    try:
        with Checkpoint(pipeline.kafka, pipeline.internal_topics(name)) as checkpoint:
            try:
                require_own_checkpoint(pipeline.connectors[name], checkpoint)
                head, letters = checkpoint.catch_up(stable=True).head(), _letters(pipeline, name)
            except OtherSourceError:  # so its checkpoint and letters say nothing of this slot
                head, letters = None, 0
        unread = outbox.holds_unsent(bytes(head.position) if head else None)
    except CdcError as error:
        problem = f"Cannot tell whether the outbox of {name} has messages that were not sent. {error.problem}"
        raise FatalError(problem, f"{error.remedy}\n{_OR_DISCARD}".strip()) from None
    if unread:
        raise FatalError(
            f"The slot of {name} holds outbox messages that were not sent.",
            f"Stop their writers, start `cdc run`, and stop it once `cdc wait` has returned.\n{_OR_DISCARD}",
        )
    _require_no_letters(letters, name)


def _letters(pipeline: LoadedPipeline, name: str) -> int:
    names = pipeline.internal_topics(name)
    with DeadLetterTopic(pipeline.kafka, names) as topic:
        return sum(letter.topic == outbox_topic(names) for letter in topic.catch_up(stable=True).unresolved())


def _require_no_letters(count: int, name: str) -> None:
    if count:
        raise FatalError(
            f"The outbox of {name} has {count} dead letter(s), of messages that were not sent.",
            f"`cdc dlq list` shows them, `cdc dlq retry` sends them, and `cdc dlq dismiss` ends one.\n{_OR_DISCARD}",
        )


# JOINED: Removes what a pipeline made.

_STOP_FIRST = "Stop every `cdc run` of this pipeline first."


def destroy(
    pipeline: LoadedPipeline,
    with_topics: bool,
    with_views: bool,
    accept_new_database: bool = False,
    discard_unsent: bool = False,
) -> Iterator[str]:
    """Says each thing as it is done. The sources go first: they need no Kafka, and hold WAL while it is away."""
    try:
        if with_topics or with_views or pipeline.streams:
            require_own_source(pipeline, accept_present_sources(pipeline) if accept_new_database else None)
    except CdcError as error:
        yield from _destroy_sources_alone(pipeline, error, with_topics or with_views, discard_unsent)
        return
    _require_stopped(pipeline, workers_too=with_topics or with_views)
    if not discard_unsent:
        require_all_sent(pipeline, with_topics)
    for connector in pipeline.connectors.values():
        yield from connector.destroy()
    if with_views:
        yield from _destroy_views(pipeline, pipeline.sinks)
    if with_topics:
        orphans = Orphans([], *orphan_topics(pipeline), [])
        yield from remove_orphans(pipeline, orphans)
        for stream in pipeline.streams.values():
            yield from (f"Deleted the topic {topic}." for topic in stream.remove_builds())
        for name in pipeline.connectors:
            with Checkpoint(pipeline.kafka, pipeline.internal_topics(name)) as checkpoint:
                written = checkpoint.catch_up(stable=True).sources()
            yield from (f"Deleted the topic {topic}." for topic in topics.delete(pipeline.kafka, written))
        # After the others, since the checkpoint is what lists them.
        own = [
            topic for name in [*pipeline.connectors, *pipeline.sinks] for topic in pipeline.internal_topics(name).all
        ] + [definitions_topic(pipeline.name)]
        yield from (f"Deleted the topic {topic}." for topic in topics.delete(pipeline.kafka, own))
        delete_groups(pipeline.kafka, _own_groups(pipeline, all_groups(pipeline.kafka)))


def destroy_one(pipeline: LoadedPipeline, name: str, with_views: bool, discard_unsent: bool) -> Iterator[str]:
    """What one connector or sink made in its own server. Its topics become orphans once it has left the file."""
    require_own_source(pipeline)
    if connector := pipeline.connectors.get(name):
        _require_no_reader([connector])
        if not discard_unsent:
            require_all_sent(pipeline, with_topics=False)
        yield from connector.destroy()
    elif with_views:
        _require_no_worker(pipeline, f"{pipeline.name}.{name}.")
        yield from _destroy_views(pipeline, [name])


def _destroy_views(pipeline: LoadedPipeline, sinks: Collection[str]) -> Iterator[str]:
    for plan in (each for each in pipeline.views if each.sink in sinks):
        pipeline.sinks[plan.sink].view(plan.name).destroy()
        yield f"Removed the view {plan.label}."
    ours, unproven = orphan_views(pipeline, sinks)
    yield from remove_views(pipeline, ours)
    yield from (left_alone(*each) for each in unproven)


def _destroy_sources_alone(
    pipeline: LoadedPipeline, doubt: CdcError, wants_more: bool, discard_unsent: bool
) -> Iterator[str]:
    """A slot lies in this file's own database. Topics, views and streams' jobs may be another deployment's."""
    if isinstance(doubt, OtherSourceError) and wants_more:
        remedy = "Nothing was removed. Without --topics and --views, `cdc destroy` drops this database's own slot."
        if not doubt.in_use:
            remedy += "\nIf this database has replaced that one, add --accept-new-database."
        raise FatalError(doubt.problem, remedy)
    sources = [each for name, each in pipeline.connectors.items() if name not in pipeline.streams]
    _require_no_reader(sources)
    if not discard_unsent:
        require_all_sent(pipeline, with_topics=False)
    for connector in sources:
        yield from connector.destroy()
    if not isinstance(doubt, OtherSourceError):
        raise doubt


def _require_stopped(pipeline: LoadedPipeline, workers_too: bool) -> None:
    """Before anything is removed. A running worker would make its view again at once."""
    _require_no_reader(pipeline.connectors.values())
    if workers_too:
        with suppress(TransientError):  # no worker gets far without Kafka
            _require_no_worker(pipeline)


def _require_no_worker(pipeline: LoadedPipeline, prefix: str = "") -> None:
    if used := [each for each in _own_groups(pipeline, groups_with_members(pipeline.kafka)) if each.startswith(prefix)]:
        remedy = f"{_STOP_FIRST} A worker that was killed counts for a few seconds more."
        raise FatalError(f"The group {used[-1]} is in use by a worker.", remedy)


def _require_no_reader(connectors: Iterable[Connector]) -> None:
    for connector in connectors:
        if connector.status().reading:
            raise FatalError(f"The source of {connector.name} is in use by a reader.", _STOP_FIRST)


def _own_groups(pipeline: LoadedPipeline, groups: Iterable[str]) -> list[str]:
    prefixes = (instance_group_prefix(pipeline.name), *(f"{pipeline.name}.{plan.label}." for plan in pipeline.views))
    prefixes += tuple(f"{pipeline.name}.{name}._" for name in pipeline.streams)
    return sorted(group for group in groups if group.startswith(prefixes))
