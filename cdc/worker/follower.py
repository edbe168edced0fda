"""Applies a topic to one generation of a view, sharing its partitions with any other copies."""

import time

import structlog
from confluent_kafka import OFFSET_END, Consumer, TopicPartition

from cdc.config.pipeline import Pipeline, ViewPlan
from cdc.errors import TransientError
from cdc.log.names import group_name
from cdc.log.records import Record, take
from cdc.log.schemas import Schemas
from cdc.log.topics import Topic
from cdc.schema import Schema
from cdc.sink import Batch, Generation, View
from cdc.worker.changes import newest_changes
from cdc.worker.positions import positions
from cdc.worker.postbox import Postbox

log = structlog.get_logger()

BATCH_LIFETIME_SECONDS = 60


class Follower:
    def __init__(
        self, pipeline: Pipeline, plan: ViewPlan, view: View, generation: Generation, topic: Topic, schemas: Schemas
    ) -> None:
        self.generation = generation
        self._kafka = pipeline.kafka
        self._plan = plan
        self._view = view
        self._topic = topic
        self._schemas = schemas
        self._followed: dict[int | None, Schema] = {}
        self._numbering: str | None = None
        self._postbox = Postbox(self._kafka, pipeline.internal_topics(plan.sink), plan.name, generation)
        self._group = group_name(pipeline.name, plan.label, generation.id)
        self._assigned: list[int] = []
        self._next: dict[int, int] | None = None  # None until we know where to read on
        self._deadline = 0.0  # for what the consumer has fetched
        self._consumer = self._kafka.consumer(self._group)
        self._consumer.subscribe([topic.name], on_assign=self._on_assign, on_revoke=self._on_revoke)

    def step(self, wait_seconds: float) -> bool:
        """Apply one batch, if there is one. After an error, the next step reads from the last commit again."""
        try:
            with self._kafka.errors():
                records, reached = take(self._consumer, 0.02 if self._next is None and self._assigned else wait_seconds)
                now = time.monotonic()
                # After a long pause the records are old, and another copy may have gone far past them.
                if self._next is None or now > self._deadline:
                    self._deadline = now + BATCH_LIFETIME_SECONDS
                    self._find_place()
                    return False
                self._deadline = now + BATCH_LIFETIME_SECONDS
                spans = {p: range(self._next[p], end) for p, end in reached.items() if end > self._next[p]}
                if spans:
                    self._commit(records, spans)
                    self._next |= {partition: span.stop for partition, span in spans.items()}
                return bool(spans)
        except BaseException:
            self._next = None
            raise

    def positions(self) -> dict[int, int]:
        return positions(self._kafka, self._group, self._topic, self._view, self.generation)

    def rewind_if_store_lost_writes(self) -> None:
        stored = self._view.offsets(self.generation)
        if stored is not None and self._next and any(stored.get(p, 0) < at for p, at in self._next.items()):
            log.warning("The store has lost writes. Applying them again", view=self._plan.label)
            self._next = None

    def close(self) -> None:
        self._consumer.close()

    def _commit(self, records: list[Record], spans: dict[int, range]) -> None:
        """Write to the store, then post what it refused, and only then move the offsets."""
        if records and (numbering := self._schemas.numbering()) != self._numbering:
            self._followed, self._numbering = {}, numbering
        changes, foreign = newest_changes(records, self.generation.origin.key_since, self._schema)
        rejections = self._view.apply(self.generation, Batch(changes, spans, self._deadline))
        self._postbox.settle(changes, rejections, foreign)
        offsets = [TopicPartition(self._topic.name, partition, span.stop) for partition, span in spans.items()]
        for answer in self._consumer.commit(offsets=offsets, asynchronous=False):
            if answer.error:
                raise TransientError(f"Kafka did not take our offsets: {answer.error.str()}")

    def _find_place(self) -> None:
        if not self._assigned:
            return
        self._postbox.load(self._view)
        at = self.positions()
        for partition in self._assigned:
            self._consumer.seek(TopicPartition(self._topic.name, partition, at.get(partition, 0)))
        self._next = {partition: at.get(partition, 0) for partition in self._assigned}

    def _schema(self, schema_id: int | None) -> Schema:
        """The schema of an event, or any of this generation's for a tombstone, which only has a key."""
        if schema := self._followed.get(schema_id):
            return schema
        topic = self._topic.name
        if schema_id is not None:
            schema = self._schemas.get(topic, schema_id) or self._schemas.catch_up().get(topic, schema_id)
        if (newest := self._schemas.newest(topic)) is None:
            raise TransientError(f"The schemas of {topic} were lost.", "The reader publishes them again.")
        if newest.key_since != self.generation.origin.key_since:
            raise TransientError(f"The key of {topic} has changed.", "A new generation takes over.")
        if schema is None or schema.key_since != newest.key_since:
            schema = newest  # old ones are gone if their topic was lost
        # The newest first: where a store can take only one type for a column, it should be the one that stays.
        if schema is not newest:
            self._view.follow(self.generation, newest)
        self._view.follow(self.generation, schema)
        self._followed[schema_id] = schema
        return schema

    def _on_assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        # Parked at the end until `_find_place`, which can fail, as a callback must not.
        consumer.assign([TopicPartition(each.topic, each.partition, OFFSET_END) for each in partitions])
        self._assigned, self._next = [each.partition for each in partitions], None
        log.info("Partitions assigned", view=self._plan.label, partitions=self._assigned)

    def _on_revoke(self, _consumer: Consumer, _partitions: list[TopicPartition]) -> None:
        self._assigned, self._next = [], None
