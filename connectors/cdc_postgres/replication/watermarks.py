"""Orders SELECTs against the WAL."""

import secrets
import time
from collections.abc import Collection
from typing import Annotated

import msgspec
import structlog
from msgspec import Meta, Struct

from cdc import TransientError
from cdc_postgres.connection import Connection, one_row
from cdc_postgres.replication.pgoutput import LogicalMessage

# JOINED: Our logical messages: how commands reach the reader, and how it marks a place in the stream.
# JOINED:
# JOINED: Any role can write one. So they can only ask for work that is always safe, and marks carry random tokens.

log = structlog.get_logger()

MAX_BYTES = 256 << 10

Token = Annotated[str, Meta(pattern=r"\A[0-9a-f]{1,64}\Z")]


class WatermarkMessage(Struct, frozen=True, tag="mark"):
    token: Token = msgspec.field(default_factory=lambda: secrets.token_hex(16))


class BarrierMessage(Struct, frozen=True, tag="barrier"):
    token: Token


class RefreshRequest(Struct, frozen=True, tag="refresh"):
    topic: str
    keys: list[str] | None = None


ControlMessage = WatermarkMessage | BarrierMessage | RefreshRequest

_decode = msgspec.json.Decoder(ControlMessage).decode


class ControlMessages:
    def __init__(self, connection: Connection, slot: str) -> None:
        self._connection = connection
        self._prefix = f"headrace.{slot}"

    def send(self, message: ControlMessage) -> None:
        """Returns once it is on disk, and with it all that any SELECT has seen so far."""
        content = msgspec.json.encode(message)
        self._connection.execute("SELECT pg_logical_emit_message(true, %s, %s::bytea)", [self._prefix, content])

    def mark(self) -> str:
        mark = WatermarkMessage()
        self.send(mark)
        return mark.token

    def is_ours(self, message: LogicalMessage) -> bool:
        return message.transactional and message.prefix == self._prefix.encode()

    def open(self, message: LogicalMessage) -> ControlMessage | None:
        try:
            if len(message.content) <= MAX_BYTES:
                request: ControlMessage = _decode(message.content)
                return request
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            pass
        log.warning("Ignored a logical message that has our prefix and is no request", size=len(message.content))
        return None


# JOINED: Which transactions a SELECT can see. The stream can be ahead of that, while a commit waits for a standby.

PATIENCE_SECONDS = 20

_WRITERS = """
    SELECT DISTINCT own.transactionid::text::int8
      FROM pg_locks held JOIN pg_locks own USING (virtualtransaction)
     WHERE held.relation = ANY(%s::oid[]) AND held.mode = 'RowExclusiveLock'
       AND held.database = (SELECT oid FROM pg_database WHERE datname = current_database())
       AND own.locktype = 'transactionid' AND own.mode = 'ExclusiveLock'
"""


def current_snapshot(connection: Connection) -> str:
    return str(one_row(connection, "SELECT pg_current_snapshot()::text")[0])


def still_running(snapshot: str, xids: Collection[int]) -> list[int]:
    """Those of the stream's 32-bit ids that a snapshot, `xmin:xmax:running` in 64 bits, does not see as ended."""
    _, next_id, listed = snapshot.split(":")
    running = {int(xid) % 2**32 for xid in listed.split(",") if xid}
    return [xid for xid in xids if xid in running or (xid - int(next_id)) % 2**32 < 2**31]


def unfinished(connection: Connection, xids: Collection[int]) -> list[int]:
    return still_running(current_snapshot(connection), xids) if xids else []


def wait_until_visible(connection: Connection, xids: Collection[int]) -> None:
    started = time.monotonic()
    while xids := unfinished(connection, xids):
        waited = time.monotonic() - started
        if waited > PATIENCE_SECONDS:
            raise TransientError(
                f"Transaction {xids[0]} is in the log, and after {PATIENCE_SECONDS} s SELECT still does not see it.",
                "It probably waits for a synchronous standby. The reader waits with it.",
            )
        time.sleep(min(0.1, 0.001 + waited / 4))


def writers(connection: Connection, oids: list[int]) -> list[int]:
    """The open transactions that have written to these tables."""
    return [xid for (xid,) in connection.execute(_WRITERS, [oids])]
