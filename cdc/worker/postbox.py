"""Posts and clears the dead letters of one generation."""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property

import structlog
from confluent_kafka import KafkaError, KafkaException, Message, Producer

from cdc.errors import TransientError
from cdc.log import topics
from cdc.log.clients import REQUEST_SECONDS, Kafka
from cdc.log.dead_letters import DeadLetter, DeadLetters
from cdc.log.names import InternalTopics
from cdc.sink import Change, Generation

log = structlog.get_logger()


class Postbox:
    def __init__(self, kafka: Kafka, names: InternalTopics, view: str, generation: Generation) -> None:
        self._kafka = kafka
        self._names = names
        self._view = view
        self._generation = generation
        self._standing: set[bytes] = set()

    def load(self, existing_generations: Collection[str]) -> None:
        """Learn which letters stand, and clear those of generations that are gone."""
        with DeadLetters(self._kafka, self._names) as topic:
            letters = [letter for letter in topic.catch_up().standing() if letter.view == self._view]
        self._standing = {letter.key.encode() for letter in letters if letter.generation == self._generation.id}
        self._send({letter.record_key: None for letter in letters if letter.generation not in existing_generations})

    def settle(self, changes: Iterable[Change], refused: Mapping[bytes, str]) -> None:
        """Post a letter for each refused key, and clear those whose row has now been applied."""
        if not refused and not self._standing:
            return
        versions = {change.key: change.version for change in changes}
        cleared = (self._standing & versions.keys()) - refused.keys()
        letters = [self._letter(key, reason, versions.get(key)) for key, reason in refused.items()]
        records: dict[bytes, bytes | None] = {self._letter(key, "", None).record_key: None for key in cleared}
        self._standing |= refused.keys()
        self._send(records | {letter.record_key: letter.record_value for letter in letters})
        self._standing -= cleared
        if letters:
            first = letters[0]
            log.warning("Rows were dead-lettered", view=self._view, rows=len(letters), key=first.key, why=first.reason)

    @cached_property
    def _producer(self) -> Producer:
        return self._kafka.producer()

    def _letter(self, key: bytes, reason: str, version: int | None) -> DeadLetter:
        text = key.decode(errors="backslashreplace")
        return DeadLetter(self._generation.origin.topic, text, reason, self._view, self._generation.id, version)

    def _send(self, records: Mapping[bytes, bytes | None]) -> None:
        if not records:
            return
        topics.ensure_internal_topics(self._kafka, [self._names.dead_letters])
        failures: list[KafkaError] = []

        def note(error: KafkaError | None, _: Message) -> None:
            if error:
                failures.append(error)

        with self._kafka.errors():
            for key, value in records.items():
                self._producer.produce(self._names.dead_letters, value, key, on_delivery=note)
            if self._producer.flush(REQUEST_SECONDS):
                self._producer.purge()
                raise TransientError("Kafka takes no dead letters, so the batch is not committed.")
            if failures:
                del self._producer  # it may have failed for good
                raise KafkaException(failures[0])
