"""How far a generation has been filled: its group's offsets, held back by the store's own copy."""

from contextlib import ExitStack, closing

from cdc.config.pipeline import Pipeline, ViewPlan
from cdc.log.clients import Kafka
from cdc.log.group_offsets import GroupOffsets
from cdc.log.names import group_name
from cdc.log.topics import Topic
from cdc.sink import Generation, View


def positions_of(
    pipeline: Pipeline,
    plan: ViewPlan,
    topic: Topic,
    view: View,
    generation: Generation,
    groups: GroupOffsets | None = None,
) -> dict[int, int]:
    return positions(
        pipeline.kafka, group_name(pipeline.name, plan.label, generation.id), topic, view, generation, groups
    )


def positions(
    kafka: Kafka, group: str, topic: Topic, view: View, generation: Generation, groups: GroupOffsets | None = None
) -> dict[int, int]:
    """The next offset to apply in each partition. A caller that asks often brings its own `groups`.

    The store is behind the group once it has lost writes. It is ahead after a crash between the write and the
    commit, when the batch's dead letters may be missing. Either way the lower offset is the safe one.
    """
    with ExitStack() as stack:
        committed = (groups or stack.enter_context(closing(GroupOffsets(kafka)))).committed(group, topic)
    stored = view.offsets(generation)
    if stored is None:
        return committed
    return {partition: min(offset, stored.get(partition, 0)) for partition, offset in committed.items()}


def lag(at: dict[int, int], ends: dict[int, int]) -> int:
    """In offsets, which transaction markers and tombstones take up too."""
    return sum(max(0, end - at.get(partition, 0)) for partition, end in ends.items())
