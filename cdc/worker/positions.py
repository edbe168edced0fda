"""How far a generation has been filled: its group's offsets, held back by the store's own copy."""

from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition

from cdc.config.pipeline import Pipeline, ViewPlan
from cdc.log.clients import REQUEST_SECONDS, Kafka
from cdc.log.names import group_name
from cdc.log.topics import Topic
from cdc.sink import Generation, View


def positions_of(
    pipeline: Pipeline, plan: ViewPlan, topic: Topic, view: View, generation: Generation
) -> dict[int, int]:
    return positions(pipeline.kafka, group_name(pipeline.name, plan.label, generation.id), topic, view, generation)


def positions(kafka: Kafka, group: str, topic: Topic, view: View, generation: Generation) -> dict[int, int]:
    """The next offset to apply in each partition.

    The store is behind the group once it has lost writes. It is ahead after a crash between the write and the
    commit, when the batch's dead letters may be missing. Either way the lower offset is the safe one.
    """
    partitions = [TopicPartition(topic.name, number) for number in range(topic.partitions)]
    with kafka.admin() as admin:
        request = [ConsumerGroupTopicPartitions(group, partitions)]
        answer = admin.list_consumer_group_offsets(request, request_timeout=REQUEST_SECONDS)[group].result()
    committed = {each.partition: max(each.offset, 0) for each in answer.topic_partitions}
    stored = view.offsets(generation)
    if stored is None:
        return committed
    return {partition: min(offset, stored.get(partition, 0)) for partition, offset in committed.items()}


def lag(at: dict[int, int], ends: dict[int, int]) -> int:
    """In offsets, which transaction markers and tombstones take up too."""
    return sum(max(0, end - at.get(partition, 0)) for partition, end in ends.items())
