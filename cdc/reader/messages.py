"""Writes a connector's messages, which are no events, to the topics that they name."""

from dataclasses import dataclass

from cdc.connector import Message
from cdc.errors import FatalError
from cdc.log import topics
from cdc.log.clients import Kafka
from cdc.log.names import InternalTopics, is_topic_name
from cdc.reader.events import RECORD_OVERHEAD_BYTES
from cdc.reader.transaction import Transaction

_HEADER_OVERHEAD_BYTES = 10
_INTERNAL_ENDINGS = tuple(name.removeprefix(".") for name in InternalTopics("", "").all)


@dataclass(frozen=True)
class _Destination:
    max_bytes: int
    compacted: bool


class MessageWriter:
    def __init__(self, kafka: Kafka, transaction: Transaction) -> None:
        self._kafka = kafka
        self._transaction = transaction
        self._destinations: dict[str, _Destination] = {}

    def send(self, message: Message) -> str | None:
        """Or say why not. What a broker would refuse must be found here: it would fail every batch for good."""
        topic = message.topic
        if not is_topic_name(topic) or topic.endswith(_INTERNAL_ENDINGS):
            return f"{topic[:300]!r} cannot be its topic. Use up to 249 letters, digits, '.', '_' or '-'."
        try:
            destination = self._destinations.get(topic) or self._open(topic)
        except FatalError as error:
            return error.problem
        headers = list(message.headers.items())
        size = len(message.key or b"") + len(message.value or b"") + RECORD_OVERHEAD_BYTES
        size += sum(len(name.encode()) + len(value or b"") + _HEADER_OVERHEAD_BYTES for name, value in headers)
        if size > destination.max_bytes:
            return f"It is about {size} bytes, and the topic {topic} takes {destination.max_bytes}."
        if destination.compacted and message.key is None:
            return f"It has no key, and the topic {topic} is compacted."
        self._transaction.write(topic, message.key, message.value, headers)
        return None

    def _open(self, topic: str) -> _Destination:
        topics.ensure_message_topics(self._kafka, [topic])
        config = topics.configs(self._kafka, [topic])[topic]
        limit = min(int(config["max.message.bytes"]), self._kafka.max_message_bytes)
        return self._destinations.setdefault(topic, _Destination(limit, "compact" in config["cleanup.policy"]))
