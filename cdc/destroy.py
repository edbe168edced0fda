"""Removes what a pipeline made."""

from collections.abc import Iterator

from confluent_kafka import KafkaError

from cdc.config.pipeline import Pipeline
from cdc.log import topics
from cdc.log.checkpoint import Checkpoint
from cdc.log.clients import REQUEST_SECONDS


def destroy(pipeline: Pipeline, with_topics: bool, with_views: bool) -> Iterator[str]:
    """Says each thing as it is done. The sources go first: they refuse while a reader runs, and need no Kafka."""
    for connector in pipeline.connectors.values():
        yield from connector.destroy()
    if with_views:
        for plan in pipeline.views:
            pipeline.sinks[plan.sink].view(plan.name).destroy()
            yield f"Removed the view {plan.label}."
    if with_topics:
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


def _delete_groups(pipeline: Pipeline) -> None:
    admin = pipeline.kafka.admin
    prefixes = tuple(f"{pipeline.name}.{plan.label}." for plan in pipeline.views)
    with pipeline.kafka.errors():
        listed = admin.list_consumer_groups(request_timeout=REQUEST_SECONDS).result().valid
        if groups := [group.group_id for group in listed if group.group_id.startswith(prefixes)]:
            for answer in admin.delete_consumer_groups(groups, request_timeout=REQUEST_SECONDS).values():
                # One that still has a member has no offsets left, and expires by itself.
                topics.result_unless(answer, KafkaError.NON_EMPTY_GROUP, KafkaError.GROUP_ID_NOT_FOUND)
