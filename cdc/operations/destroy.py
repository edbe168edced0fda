"""Removes what a pipeline made, unless that would lose an outbox's messages. Each step yields a line for the user."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, suppress

from cdc.connector import Connector, Outbox
from cdc.errors import CdcError, FatalError, TransientError
from cdc.health.figures import counted
from cdc.health.observer import read_checkpoint, read_dead_letters
from cdc.kafka.checkpoint import Checkpoint
from cdc.kafka.dead_letters import outbox_topic
from cdc.kafka.definitions import instance_group_prefix
from cdc.kafka.groups import all_groups, delete_groups, groups_with_members
from cdc.operations import orphans
from cdc.pipeline import LoadedPipeline
from cdc.reader.ownership import OtherSourceError, accept_present_sources, require_own_checkpoint, require_own_source
from cdc.topic_names import definitions_topic, failures_topic, verify_journal_topic, verify_topic
from cdc.worker.stateless_store import open_store

_STOP_FIRST = "Stop every `cdc run` of this pipeline first."
_OR_DISCARD = "To lose them instead, add --discard-unsent. Nothing was removed."


def destroy(
    pipeline: LoadedPipeline, topics: bool, views: bool, accept_new_database: bool = False, discard_unsent: bool = False
) -> Iterator[str]:
    """The sources go first: they need no Kafka, and they hold WAL while it is down."""
    try:
        if topics or views or pipeline.streams:
            require_own_source(pipeline, accept_present_sources(pipeline) if accept_new_database else None)
    except CdcError as error:
        if isinstance(error, OtherSourceError) and (topics or views):
            remedy = "Nothing was removed. Without --topics and --views, `cdc destroy` drops this database's own slot."
            if not error.in_use:
                remedy += "\nIf this database has replaced that one, add --accept-new-database."
            raise FatalError(error.problem, remedy) from None
        # A slot lies in this file's own database. Topics, views and streams' jobs may be another deployment's.
        sources = [each for name, each in pipeline.connectors.items() if name not in pipeline.streams]
        yield from _destroy_sources(pipeline, sources, discard_unsent)
        if isinstance(error, OtherSourceError):
            return
        raise
    yield from _destroy_sources(pipeline, pipeline.connectors.values(), discard_unsent, topics, views)
    if views:
        yield from _destroy_views(pipeline, pipeline.sinks)
    if topics:
        yield from _destroy_topics(pipeline)


def destroy_one(pipeline: LoadedPipeline, name: str, views: bool, discard_unsent: bool) -> Iterator[str]:
    """Removes what one connector or sink made in its own server. Its topics become orphans once it leaves the file."""
    require_own_source(pipeline)
    if connector := pipeline.connectors.get(name):
        yield from _destroy_sources(pipeline, [connector], discard_unsent)
    elif views:
        _require_no_worker(pipeline, f"{pipeline.name}.{name}.")
        yield from _destroy_views(pipeline, [name])


def require_no_unsent_rows(pipeline: LoadedPipeline, topics: Iterable[str]) -> None:
    """Looks in these topics, which may belong to an outbox that only an earlier file had."""
    for topic in topics:
        name = topic.removeprefix(f"{pipeline.name}.").partition(".")[0]
        if topic == outbox_topic(pipeline.internal_topics(name)):
            _require_no_letters(_outbox_letters(pipeline, name), name)


def _destroy_sources(
    pipeline: LoadedPipeline,
    sources: Collection[Connector],
    discard_unsent: bool,
    topics: bool = False,
    views: bool = False,
) -> Iterator[str]:
    """First makes sure that nothing is in use or unsent, also in the `topics` and `views` if those are to follow."""
    for connector in sources:
        if connector.status().reading:
            raise FatalError(f"The source of {connector.name} is in use by a reader.", _STOP_FIRST)
    if topics or views:  # a running worker would make its view again at once
        with suppress(TransientError):  # no worker gets far without Kafka
            _require_no_worker(pipeline)
    if not discard_unsent:
        for name, connector in pipeline.connectors.items():
            if outbox := connector.outbox():
                _require_sent(pipeline, name, outbox)
        if topics:
            with suppress(TransientError):  # no topic is deleted while Kafka is down
                require_no_unsent_rows(pipeline, orphans.all_topics(pipeline))
    for connector in sources:
        yield from connector.destroy()


def _destroy_views(pipeline: LoadedPipeline, sinks: Collection[str]) -> Iterator[str]:
    for plan in (each for each in pipeline.views if each.sink in sinks):
        with closing(open_store(pipeline, plan)) as view:
            view.destroy()
        yield f"Removed the view {plan.label}."
    ours, unproven = orphans.orphan_views(pipeline, sinks)
    yield from orphans.remove_views(pipeline, ours)
    yield from (orphans.left_alone(*each) for each in unproven)


def _destroy_topics(pipeline: LoadedPipeline) -> Iterator[str]:
    yield from orphans.remove_orphans(pipeline, orphans.Orphans([], *orphans.orphan_topics(pipeline), []))
    for stream in pipeline.streams.values():
        yield from (f"Deleted the topic {topic}." for topic in stream.remove_builds())
    for name in pipeline.connectors:
        yield from orphans.delete_topics(pipeline, read_checkpoint(pipeline, name).sources())
    # The internal topics go last, since the checkpoint is what lists the others.
    own = [topic for name in [*pipeline.connectors, *pipeline.sinks] for topic in pipeline.internal_topics(name).all]
    if pipeline.verify:  # or else they were orphans
        own += [verify_journal_topic(pipeline.name), verify_topic(pipeline.name)]
    yield from orphans.delete_topics(pipeline, [*own, failures_topic(pipeline.name), definitions_topic(pipeline.name)])
    delete_groups(pipeline.kafka, _own_groups(pipeline, all_groups(pipeline.kafka)))


def _require_no_worker(pipeline: LoadedPipeline, prefix: str = "") -> None:
    if used := [each for each in _own_groups(pipeline, groups_with_members(pipeline.kafka)) if each.startswith(prefix)]:
        remedy = f"{_STOP_FIRST} A worker that was killed counts for a few seconds more."
        raise FatalError(f"The group {used[-1]} is in use by a worker.", remedy)


def _own_groups(pipeline: LoadedPipeline, groups: Iterable[str]) -> list[str]:
    prefixes = (instance_group_prefix(pipeline.name), *(f"{pipeline.name}.{plan.label}." for plan in pipeline.views))
    prefixes += tuple(f"{pipeline.name}.{name}._" for name in pipeline.streams)
    return sorted(group for group in groups if group.startswith(prefixes) or group == verify_topic(pipeline.name))


def _require_sent(pipeline: LoadedPipeline, name: str, outbox: Outbox) -> None:
    head, letters = None, 0
    try:
        # The checkpoint and dead letters of another database say nothing of this slot.
        with Checkpoint(pipeline.kafka, pipeline.internal_topics(name)) as checkpoint, suppress(OtherSourceError):
            require_own_checkpoint(pipeline.connectors[name], checkpoint)
            head, letters = checkpoint.catch_up(stable=True).head(), _outbox_letters(pipeline, name)
        unread = outbox.holds_unsent(bytes(head.position) if head else None)
    except CdcError as error:
        problem = f"Cannot tell whether the outbox of {name} has messages that were not sent. {error.problem}"
        raise FatalError(problem, f"{error.remedy}\n{_OR_DISCARD}".strip()) from None
    if unread:
        remedy = f"Stop their writers, start `cdc run`, and stop it once `cdc wait` has returned.\n{_OR_DISCARD}"
        raise FatalError(f"The slot of {name} holds outbox messages that were not sent.", remedy)
    _require_no_letters(letters, name)


def _outbox_letters(pipeline: LoadedPipeline, name: str) -> int:
    topic = outbox_topic(pipeline.internal_topics(name))
    return sum(letter.topic == topic for letter in read_dead_letters(pipeline, name, stable=True))


def _require_no_letters(count: int, name: str) -> None:
    if count:
        raise FatalError(
            f"The outbox of {name} has {counted(count, 'dead letter')}, of messages that were not sent.",
            f"`cdc dlq list` shows them, `cdc dlq retry` sends them, and `cdc dlq dismiss` drops one.\n{_OR_DISCARD}",
        )
