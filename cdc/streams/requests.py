"""How commands reach whichever copy runs a stream: through a compacted topic, where each stands until it is served."""

import hashlib
import secrets
from collections.abc import Iterator, Sequence

import msgspec
from msgspec import Struct

from cdc.connector import Log, Message
from cdc.log.clients import Kafka
from cdc.log.compacted import CompactedTopic
from cdc.log.internal_writer import InternalWriter
from cdc.stored import FORMAT, open_stored
from cdc.streams.blueprint import Blueprint
from cdc.streams.names import StreamNames


class Request(Struct, frozen=True):
    """A barrier, unless it asks for more."""

    token: str
    resend: bool = False
    keys: list[bytes] | None = None  # of the results to resend, if not all
    rebuild: Blueprint | None = None
    format: int = FORMAT

    @property
    def record_key(self) -> bytes:
        return hashlib.sha256(self.token.encode()).hexdigest().encode()


class Requester:
    def __init__(self, kafka: Kafka, names: StreamNames) -> None:
        self._kafka = kafka
        self._topic = names.requests
        self._writer = InternalWriter(kafka, names.requests)

    def barrier(self, token: str) -> None:
        self._post(Request(token))

    def resend(self, keys: Sequence[bytes] | None) -> None:
        self._post(Request(secrets.token_hex(12), resend=True, keys=None if keys is None else list(keys)))

    def rebuild(self, blueprint: Blueprint) -> str:
        self._post(request := Request(secrets.token_hex(12), rebuild=blueprint))
        return request.token

    def is_standing(self, token: str) -> bool:
        with CompactedTopic(self._kafka, self._topic) as requests:
            return Request(token).record_key in requests.catch_up().latest

    def _post(self, request: Request) -> None:
        self._writer.send({request.record_key: msgspec.json.encode(request)})


class Inbox(CompactedTopic):
    def __init__(self, kafka: Kafka, names: StreamNames, log: Log) -> None:
        super().__init__(kafka, names.requests)
        self._log = log

    def standing(self) -> Iterator[Request]:
        """Oldest first."""
        return (open_stored(data, Request, f"A record in {self.name}") for data in list(self.latest.values()))

    def served(self, request: Request) -> None:
        """Takes effect with the batch."""
        self.latest.pop(request.record_key, None)
        self._log.send(Message(self.name, request.record_key, None, {}))
