"""Writes to one of our small compacted topics, outside any transaction. The topic is made on first use."""

from collections.abc import Mapping

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from cdc.errors import TransientError
from cdc.log import topics
from cdc.log.clients import REQUEST_SECONDS, Kafka

# librdkafka asks for an idempotent producer's id only half a second after it is made.
_NOT_IDEMPOTENT = {"enable.idempotence": False, "max.in.flight.requests.per.connection": 1}


class InternalWriter:
    """One that sends only `once` has no later record that a retry could overtake."""

    def __init__(self, kafka: Kafka, topic: str, once: bool = False) -> None:
        self._overrides = _NOT_IDEMPOTENT if once else None
        self._kafka = kafka
        self._topic = topic
        self._producer: Producer | None = None

    def send(self, records: Mapping[bytes, bytes | None]) -> None:
        """Returns once Kafka has them all."""
        if not records:
            return
        topics.ensure_internal_topics(self._kafka, [self._topic])
        # Kept only after a success, since it may have failed for good.
        producer = self._kafka.producer(overrides=self._overrides) if self._producer is None else self._producer
        self._producer = None
        failures: list[KafkaError] = []

        def note(error: KafkaError | None, _: Message) -> None:
            if error:
                failures.append(error)

        def flush() -> None:
            if producer.flush(REQUEST_SECONDS):
                producer.purge()
                raise TransientError(f"Kafka takes no records for {self._topic}.")
            if failures:
                raise KafkaException(failures[0])

        with self._kafka.errors():
            for key, value in records.items():
                try:
                    producer.produce(self._topic, value, key, on_delivery=note)
                except BufferError:
                    flush()
                    producer.produce(self._topic, value, key, on_delivery=note)
            flush()
        self._producer = producer
