"""Reads a topic's events, to learn which keys were written and which items they went to."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from confluent_kafka import TopicPartition

from cdc.log.records import Record, read_until
from cdc.log.schemas import Schemas
from cdc.schema import Schema
from cdc.sink import Change
from cdc.verify.expectation import Expectation, Part
from cdc.verify.subject import Subject
from cdc.worker.changes import newest_changes


class Trail:
    def __init__(self, subject: Subject, start: Mapping[int, int]) -> None:
        self._subject = subject
        self._kafka = subject.pipeline.kafka
        self._at = dict(start)
        self._schemas = Schemas(self._kafka, subject.pipeline.internal_topics(subject.connector.name))
        self._known: dict[int | None, Schema] = {None: subject.schema, subject.schema.id: subject.schema}
        self._expectations: dict[int, Expectation] = {}
        self._consumer = self._kafka.consumer()
        self._consumer.assign([TopicPartition(subject.topic.name, *place) for place in start.items()])

    def read(self, ends: Mapping[int, int]) -> Iterator[tuple[list[Record], list[Part]]]:
        """On from the last call, up to these ends or a little past them."""
        for records in read_until(self._kafka, self._consumer, self._at, ends):
            self._subject.patience.require_time()
            yield records, self._parts(records)

    def close(self) -> None:
        self._consumer.close()
        self._schemas.close()

    def _parts(self, records: list[Record]) -> list[Part]:
        upserts: dict[int, list[Change]] = defaultdict(list)
        for record in records:  # one by one: a worker may have applied an event that a later one here outdates
            for change in newest_changes([record], self._subject.schema.key_since, self._schema)[0]:
                if change.row is not None:
                    upserts[change.schema.id].append(change)
        parts: list[Part] = []
        for schema_id, changes in upserts.items():
            if schema_id not in self._expectations:
                self._expectations[schema_id] = Expectation(self._subject, changes[0].schema)
            parts += self._expectations[schema_id].of_upserts(changes)
        return parts

    def _schema(self, schema_id: int | None) -> Schema:
        """As a worker chooses it: the present one stands in for any that is lost."""
        if schema_id is not None and schema_id not in self._known:
            present = self._subject.schema
            schema = self._schemas.catch_up(settled=True).get(present.topic, schema_id)
            self._known[schema_id] = schema if schema and schema.key_since == present.key_since else present
        return self._known[schema_id]
