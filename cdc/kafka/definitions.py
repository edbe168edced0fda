"""The definitions that a pipeline has been started with, and which of them have an instance running."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Literal, Self

import msgspec
from confluent_kafka import Consumer, KafkaException, TopicPartition
from msgspec import Struct

from cdc.kafka import topics
from cdc.kafka.clients import Kafka
from cdc.kafka.groups import groups_with_members
from cdc.kafka.records import CompactedTopic, poll_records
from cdc.kafka.topic_config import TopicKind
from cdc.settings import digest
from cdc.topic_names import definitions_topic

_REMEMBERED = 100

Age = Literal["current", "earlier", "unknown"]


class Definition(Struct, frozen=True):
    """One version of the pipeline file, as digests of all that it asks of topics and views."""

    parts: Mapping[str, str]  # by a connector's or stream's name, or a view's label
    hidden: Mapping[str, list[str]] = {}  # what each connector excludes or masks
    number: int = 0  # in the order of their first start
    has_run: bool = True  # False while only a `cdc rebuild` has made it current
    # Parts of the previous definition that stay in force, since no instance of this one runs them yet.
    inherited: Mapping[str, str] = msgspec.field(default_factory=dict, name="carried")
    format: int = 1

    @property
    def id(self) -> str:
        return digest(self.parts)

    def in_force(self, part: str) -> str | None:
        return self.inherited.get(part) or self.parts.get(part)

    def is_later_than(self, other: Self) -> bool:
        """Two definitions that first start at the same moment can get one number."""
        return (self.number, self.id) > (other.number, other.id)


class DefinitionTopic(CompactedTopic):
    """A pipeline's definitions. The one that was written last is the current one."""

    def __init__(self, kafka: Kafka, pipeline: str) -> None:
        super().__init__(kafka, definitions_topic(pipeline))

    def read(self) -> Self:
        """Catches up and keeps no consumer, since the topic seldom changes."""
        self.catch_up().disconnect()
        return self

    def current(self) -> Definition | None:
        return self.decode(next(reversed(self.latest.values())), Definition) if self.latest else None

    def get(self, definition_id: str) -> Definition | None:
        return self.value_of(definition_id.encode(), Definition)

    def all(self) -> list[Definition]:
        return [self.decode(value, Definition) for value in self.latest.values()]

    def age_of(self, part: str, part_digest: str) -> Age:
        """A part that two definitions share is current in both. Until a definition is recorded, any part is."""
        if (current := self.current()) is None or current.in_force(part) == part_digest:
            return "current"
        return "earlier" if self.knows(part, part_digest) else "unknown"

    def knows(self, part: str, part_digest: str) -> bool:
        return any(each.parts.get(part) == part_digest for each in self.all())

    def next_number(self) -> int:
        return max((each.number for each in self.all()), default=0) + 1

    def make_current(self, definition: Definition) -> None:
        tombstones = dict.fromkeys(list(self.latest)[:-_REMEMBERED])
        self.send(tombstones | {definition.id.encode(): msgspec.json.encode(definition)}, once=True)


def instance_group_prefix(pipeline: str) -> str:
    return f"{pipeline}._definition-"


def running_definitions(kafka: Kafka, pipeline: str) -> set[str]:
    """Returns the ids of the definitions that have an instance. A killed one counts until its session times out."""
    prefix = instance_group_prefix(pipeline)
    return {group.removeprefix(prefix) for group in groups_with_members(kafka) if group.startswith(prefix)}


class GroupMembership:
    """Keeps an instance in a consumer group for as long as it is polled. It reads nothing."""

    def __init__(self, kafka: Kafka, pipeline: str, group: str) -> None:
        self.is_elected = False  # the group's one partition was last assigned to it. Another may think so too.
        self._kafka = kafka
        self._topic = definitions_topic(pipeline)
        self._group = group
        self._consumer: Consumer | None = None
        self._outages = kafka.outages

    def poll(self) -> None:
        if self._consumer is None or self._outages != self._kafka.outages:
            topics.ensure(self._kafka, [self._topic], TopicKind.INTERNAL)
            self.close()
            self._consumer, self._outages = self._kafka.consumer(self._group), self._kafka.outages
            self._consumer.subscribe([self._topic], on_assign=self._assigned, on_lost=self._lost)
        with self._kafka.errors():
            poll_records(self._consumer, 0)

    def close(self) -> None:
        if self._consumer is not None:
            with suppress(KafkaException):
                self._consumer.poll(0)  # an assignment that is taken while the group closes can block for ever
            self._consumer.close()
        self._consumer, self.is_elected = None, False

    def _assigned(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self.is_elected = bool(partitions)
        consumer.assign([])

    def _lost(self, *_: object) -> None:
        self.is_elected = False
