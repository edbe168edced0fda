"""Removes what a pipeline made."""

from collections.abc import Iterator
from contextlib import suppress

from confluent_kafka import ConsumerGroupState, KafkaError

from cdc.errors import FatalError, TransientError
from cdc.log import topics
from cdc.log.checkpoint import Checkpoint
from cdc.log.clients import REQUEST_SECONDS
from cdc.pipeline import Pipeline


def destroy(pipeline: Pipeline, with_topics: bool, with_views: bool) -> Iterator[str]:
    """Says each thing as it is done. The sources go first: they need no Kafka, and hold WAL while it is away."""
    _require_stopped(pipeline, workers_too=with_topics or with_views)
    for connector in pipeline.connectors.values():
        yield from connector.destroy()
    if with_views:
        for plan in pipeline.views:
            pipeline.sinks[plan.sink].view(plan.name).destroy()
            yield f"Removed the view {plan.label}."
    if with_topics:
        for stream in pipeline.streams.values():
            yield from (f"Deleted the topic {topic}." for topic in stream.remove_builds())
        for name in pipeline.connectors:
            with Checkpoint(pipeline.kafka, pipeline.internal_topics(name)) as checkpoint:
                written = checkpoint.catch_up(settled=True).sources()
            yield from (f"Deleted the topic {topic}." for topic in topics.delete(pipeline.kafka, written))
        # After the others, since the checkpoint is what lists them.
        own = [
            topic for name in [*pipeline.connectors, *pipeline.sinks] for topic in pipeline.internal_topics(name).all
        ]
        yield from (f"Deleted the topic {topic}." for topic in topics.delete(pipeline.kafka, own))
        _delete_groups(pipeline)


def _require_stopped(pipeline: Pipeline, workers_too: bool) -> None:
    """Before anything is removed. A running worker would make its view again at once."""
    remedy = "Stop every `cdc run` of this pipeline first."
    for name, connector in pipeline.connectors.items():
        if connector.status().reading:
            raise FatalError(f"The source of {name} is in use by a reader.", remedy)
    if workers_too:
        with suppress(TransientError):  # no worker gets far without Kafka
            for group, state in _groups(pipeline).items():
                if state not in (ConsumerGroupState.EMPTY, ConsumerGroupState.DEAD):
                    remedy += " A worker that was killed counts for a few seconds more."
                    raise FatalError(f"The group {group} is in use by a worker.", remedy)


def _groups(pipeline: Pipeline) -> dict[str, ConsumerGroupState]:
    prefixes = tuple(f"{pipeline.name}.{plan.label}." for plan in pipeline.views)
    prefixes += tuple(f"{pipeline.name}.{name}._" for name in pipeline.streams)
    with pipeline.kafka.admin() as admin:
        listed = admin.list_consumer_groups(request_timeout=REQUEST_SECONDS).result().valid
    return {group.group_id: group.state for group in listed if group.group_id.startswith(prefixes)}


def _delete_groups(pipeline: Pipeline) -> None:
    if groups := list(_groups(pipeline)):
        with pipeline.kafka.admin() as admin:
            for answer in admin.delete_consumer_groups(groups, request_timeout=REQUEST_SECONDS).values():
                # One that still has a member has no offsets left, and expires by itself.
                topics.result_unless(answer, KafkaError.NON_EMPTY_GROUP, KafkaError.GROUP_ID_NOT_FOUND)
