"""Follows the pipeline's topics as an outside consumer would."""

import json
import time
from collections.abc import Collection, Iterator

from confluent_kafka import Consumer, IsolationLevel, KafkaError, KafkaException, Message, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec

from chaos.checker.history import Record

TIMEOUT_SECONDS = 180


class TopicConsumer:
    def __init__(self, brokers: str, topics: Collection[str], partitions: int) -> None:
        self._config: dict[str, str | int | float] = {"bootstrap.servers": brokers, "log_level": 0}
        self._next = {(topic, number): 0 for topic in topics for number in range(partitions)}

    def new_records(self) -> Iterator[tuple[str, Record]]:
        return ((topic, _record(message)) for topic, message in self.new_messages())

    def new_messages(self) -> Iterator[tuple[str, Message]]:
        """The committed ones since the last call, each partition's in order."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            try:
                yield from self._read(self._ends(), deadline)
                return
            except KafkaException:  # leaders move for a while after a broker's return
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.5)

    def _ends(self) -> dict[tuple[str, int], int]:
        admin = AdminClient(dict(self._config))
        request = {TopicPartition(*place): OffsetSpec.latest() for place in self._next}  # type: ignore[no-untyped-call]
        answers = admin.list_offsets(request, isolation_level=IsolationLevel.READ_UNCOMMITTED, request_timeout=20)
        ends = {(place.topic, place.partition): answer.result().offset for place, answer in answers.items()}
        if any(end < 0 for end in ends.values()):  # librdkafka's way to say that a leader did not reply
            raise KafkaException(KafkaError(KafkaError._TRANSPORT))
        return ends

    def _read(self, ends: dict[tuple[str, int], int], deadline: float) -> Iterator[tuple[str, Message]]:
        settings = {"group.id": "checker", "enable.auto.commit": False, "enable.partition.eof": True}
        settings |= {"isolation.level": "read_committed", "auto.offset.reset": "error", "fetch.wait.max.ms": 50}
        consumer = Consumer(self._config | settings)
        try:
            consumer.assign([TopicPartition(*place, offset) for place, offset in self._next.items()])
            while any(self._next[place] < end for place, end in ends.items()):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"The topics end at {ends}, and could be read only up to {self._next}.")
                for message in consumer.consume(5000, 0.1):
                    topic, offset, error = message.topic() or "", message.offset() or 0, message.error()
                    if error and error.code() != KafkaError._PARTITION_EOF:
                        raise KafkaException(error)
                    self._next[topic, message.partition() or 0] = offset if error else offset + 1
                    if not error:
                        yield topic, message
        finally:
            consumer.close()


def _record(message: Message) -> Record:
    partition, key = message.partition() or 0, json.loads(message.key() or b"")
    id, rest = key.pop("id"), json.dumps(key) if key else ""
    if (value := message.value()) is None:
        return Record(partition, id, int(dict(message.headers() or ())["cdc.version"] or 0), None, rest_of_key=rest)
    event = json.loads(value)
    source = event["source"]
    return Record(
        partition, id, event["version"], event["op"], source["txId"], event["after"], rest, "snapshot" in source
    )
