"""Our logical messages: how commands reach the reader, and how it marks a place in the stream.

Any role can write one. So they can only ask for work that is always safe, and marks carry random tokens.
"""

import secrets
from typing import Annotated

import msgspec
import structlog
from msgspec import Meta, Struct

from cdc_postgres.connection import Connection
from cdc_postgres.stream.pgoutput import LogicalMessage

log = structlog.get_logger()

MAX_BYTES = 256 << 10

Token = Annotated[str, Meta(pattern=r"\A[0-9a-f]{1,64}\Z")]


class Mark(Struct, frozen=True, tag="mark"):
    token: Token = msgspec.field(default_factory=lambda: secrets.token_hex(16))


class Barrier(Struct, frozen=True, tag="barrier"):
    token: Token


class RefreshRequest(Struct, frozen=True, tag="refresh"):
    topic: str
    keys: list[str] | None = None


Request = Mark | Barrier | RefreshRequest

_decode = msgspec.json.Decoder(Request).decode


class Messages:
    def __init__(self, connection: Connection, slot: str) -> None:
        self._connection = connection
        self._prefix = f"headrace.{slot}"

    def send(self, message: Request) -> None:
        """Returns once it is on disk, and with it all that any SELECT has seen so far."""
        content = msgspec.json.encode(message)
        self._connection.execute("SELECT pg_logical_emit_message(true, %s, %s::bytea)", [self._prefix, content])

    def mark(self) -> str:
        mark = Mark()
        self.send(mark)
        return mark.token

    def is_ours(self, message: LogicalMessage) -> bool:
        return message.transactional and message.prefix == self._prefix.encode()

    def open(self, message: LogicalMessage) -> Request | None:
        try:
            if len(message.content) <= MAX_BYTES:
                request: Request = _decode(message.content)
                return request
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            pass
        log.warning("Ignored a logical message that has our prefix and is no request", size=len(message.content))
        return None
