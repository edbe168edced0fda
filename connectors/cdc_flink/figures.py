"""Measures a stream for `cdc status`, from its checkpoint and its topics."""

from contextlib import closing

import msgspec

from cdc.connector import StreamStatus
from cdc.kafka import topics
from cdc.kafka.checkpoint import now_ms
from cdc.kafka.groups import GroupOffsets
from cdc.kafka.record_times import RecordTimes, TopicOffset
from cdc.kafka.topics import Topic
from cdc_flink.build import StreamBuild, StreamPosition
from cdc_flink.context import StreamContext
from cdc_flink.settings import milliseconds


class StreamGauge:
    """A change can wait in an input for the gate, in a staged topic for Flink, or in Flink for a checkpoint."""

    def __init__(self, context: StreamContext) -> None:
        self._context, self._kafka = context, context.kafka
        self._times = RecordTimes(context.kafka)
        self._read_by_flink: dict[Topic, int] = {}  # each staged topic's end, when it last had no unread row

    def read(self, build: StreamBuild, position: StreamPosition) -> StreamStatus:
        inputs, names = position.inputs.values(), self._context.names.of_build(build.id)
        staged = {names.staged(name) for name in position.inputs}
        found = topics.describe(self._kafka, staged | {each.topic.name for each in inputs})
        ends = topics.ends_by_topic(self._kafka, found.values())
        unread = [
            ((each.topic, number, each.offsets[number]), end)
            for each in inputs
            if found.get(each.topic.name) == each.topic
            for number, end in ends.get(each.topic.name, {}).items()
            if each.offsets[number] < end
        ]
        of_flink = self._unread_by_flink(names.job, {found[name]: ends[name][0] for name in staged & ends.keys()})
        written = self._times.first_from(dict(unread) | of_flink)
        self._read_by_flink |= {at[0]: end for at, end in of_flink.items() if at in written and not written[at]}
        due_ms = position.checkpoint_ms and position.checkpoint_ms + milliseconds(self._context.flink.checkpoint)
        oldest_ms = min(filter(None, [*written.values(), due_ms]), default=None)
        return StreamStatus(
            list(dict.fromkeys(each.topic.name for each in inputs)),
            sum(end - offset for (_, _, offset), end in unread),
            position.watermark_ms,
            max((ms for each in inputs for ms in each.newest_ms.values()), default=None),
            position.held_by,
            checkpoint_ms=position.checkpoint_ms,
            delay_seconds=max(0, now_ms() - oldest_ms) / 1000 if oldest_ms else None,
            **msgspec.structs.asdict(position.counts),
        )

    def _unread_by_flink(self, job: str, ends: dict[Topic, int]) -> dict[TopicOffset, int]:
        grown = {topic: end for topic, end in ends.items() if self._read_by_flink.get(topic, 0) < end}
        with closing(GroupOffsets(self._kafka)) as offsets:
            return {(topic, 0, offsets.committed(job, topic)[0]): end for topic, end in grown.items()}
