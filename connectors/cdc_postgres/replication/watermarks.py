"""Orders the reader's SELECTs against the changes in the WAL: by watermarks, and by which transactions are visible.

A watermark is a logical message with a random token. The reader writes one after a SELECT, and when it comes back
through the slot, every change that the SELECT could have missed or seen has come too. Commands reach the reader by
such messages as well. Any role can write one, so they can only ask for work that is always safe.
"""

import secrets
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated

import msgspec
import psycopg
import structlog
from msgspec import Meta, Struct

from cdc import TransientError
from cdc_postgres.connection import PgConnection
from cdc_postgres.replication.pgoutput import Begin, LogicalMessage
from cdc_postgres.replication.slot import lock_key, parse_lsn

log = structlog.get_logger()

MAX_MESSAGE_BYTES = 256 << 10
VISIBILITY_SECONDS = 20

_WRITERS = """
    SELECT DISTINCT own.transactionid::text::int8
      FROM pg_locks held JOIN pg_locks own USING (virtualtransaction)
     WHERE held.relation = ANY(%s::oid[]) AND held.mode = 'RowExclusiveLock'
       AND held.database = (SELECT oid FROM pg_database WHERE datname = current_database())
       AND own.locktype = 'transactionid' AND own.mode = 'ExclusiveLock'
"""

# DDL writes or removes a row in one of these catalogs. Temporary tables and Postgres's own objects are left out.
_CATALOG_FINGERPRINT = """
    WITH relations AS (SELECT oid, xmin AS written FROM pg_class WHERE oid >= 16384 AND relpersistence <> 't')
    SELECT count(*) || ' ' || sum(written::text::int8) FROM (
        SELECT written FROM relations
        UNION ALL SELECT xmin FROM pg_attribute
                   WHERE attrelid >= 16384 AND attnum > 0 AND attrelid IN (SELECT oid FROM relations)
        UNION ALL SELECT xmin FROM pg_constraint WHERE conrelid >= 16384 AND conrelid IN (SELECT oid FROM relations)
        UNION ALL SELECT xmin FROM pg_proc WHERE oid >= 16384
        UNION ALL SELECT xmin FROM pg_rewrite WHERE oid >= 16384
        UNION ALL SELECT xmin FROM pg_enum
        UNION ALL SELECT xmin FROM pg_inherits
        UNION ALL SELECT xmin FROM pg_namespace
        UNION ALL SELECT xmin FROM pg_publication
        UNION ALL SELECT xmin FROM pg_publication_rel
    ) AS rows
"""

Token = Annotated[str, Meta(pattern=r"\A[0-9a-f]{1,64}\Z")]
TopicName = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9._-]{1,249}\Z")]


class WatermarkMessage(Struct, frozen=True, tag="mark"):
    """Marks a place in the WAL."""

    token: Token


class BarrierMessage(Struct, frozen=True, tag="barrier", omit_defaults=True):
    """From `cdc wait`: asks the reader to say when all that came before is in Kafka."""

    token: Token
    topics: list[TopicName] | None = None  # to say so of each of these, and not of all at once
    catalog: str | None = None  # its fingerprint. While that stays the same, the reader need not scan it first.


class RefreshRequest(Struct, frozen=True, tag="refresh"):
    """Asks the reader for an incremental snapshot of a topic's table, or of some of its keys."""

    topic: str
    keys: list[str] | None = None


ControlMessage = WatermarkMessage | BarrierMessage | RefreshRequest

_decode: Callable[[bytes], ControlMessage] = msgspec.json.Decoder(ControlMessage).decode


class ControlMessages:
    """Writes and reads the logical messages of one slot's reader."""

    def __init__(self, connection: PgConnection, slot: str) -> None:
        self._connection = connection
        self._prefix = f"headrace.{slot}"

    def send(self, message: ControlMessage) -> None:
        """Returns once the message is on disk, and with it all that any SELECT has seen so far."""
        content = msgspec.json.encode(message)
        self._connection.execute("SELECT pg_logical_emit_message(true, %s, %s::bytea)", [self._prefix, content])

    def write_watermark(self) -> str:
        self.send(WatermarkMessage(token := secrets.token_hex(16)))
        return token

    def is_ours(self, message: LogicalMessage) -> bool:
        return message.transactional and message.prefix == self._prefix.encode()

    def parse(self, message: LogicalMessage) -> ControlMessage | None:
        if len(message.content) <= MAX_MESSAGE_BYTES:
            with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                return _decode(message.content)
        log.warning("Ignored a logical message that has our prefix and is not a request", size=len(message.content))
        return None


class TransactionSnapshot(Struct, frozen=True):
    """Which transactions a SELECT saw at one moment. Every later SELECT sees those too."""

    text: str
    lsn: int  # how far the WAL was written just afterwards

    @classmethod
    def take(cls, connection: PgConnection) -> "TransactionSnapshot":
        text, lsn = connection.one_row("SELECT pg_current_snapshot()::text, pg_current_wal_lsn()::text")
        return cls(text, parse_lsn(lsn))

    def sees(self, transaction: Begin) -> bool:
        """The slot sends a subtransaction as part of its parent, which is also what a snapshot lists.

        Its xids have 32 bits, so two billion transactions later they look old again. The LSN tells those apart.
        """
        return transaction.lsn < self.lsn and not still_running(self.text, [transaction.xid])


@contextmanager
def verifying(connection: PgConnection, topic: str) -> Iterator[None]:
    """Meanwhile the reader emits each document of the topic that it reads, even one that has not changed."""
    connection.one_row("SELECT pg_advisory_lock_shared(%s::int8)", lock_key(topic))
    try:
        yield
    finally:
        with suppress(psycopg.Error):  # a broken connection has lost its locks
            connection.one_row("SELECT pg_advisory_unlock_shared(%s::int8)", lock_key(topic))


def is_being_verified(connection: PgConnection, topic: str) -> bool:
    return not connection.one_row("SELECT pg_try_advisory_xact_lock(%s::int8)", lock_key(topic))[0]


def wait_until_visible(connection: PgConnection, xids: Collection[int]) -> None:
    """Waits until SELECT sees these transactions. The slot can be ahead of that while a commit waits for a standby."""
    started = time.monotonic()
    while xids := unfinished(connection, xids):
        waited = time.monotonic() - started
        if waited > VISIBILITY_SECONDS:
            raise TransientError(
                f"Transaction {xids[0]} is in the WAL, and after {VISIBILITY_SECONDS} s SELECT still does not see it.",
                "It probably waits for a synchronous standby. The reader waits with it.",
            )
        time.sleep(min(0.1, 0.001 + waited / 4))  # finer than a back-off, since this delays every change


def unfinished(connection: PgConnection, xids: Collection[int]) -> list[int]:
    return still_running(current_snapshot(connection), xids) if xids else []


def catalog_fingerprint(connection: PgConnection) -> str:
    return str(connection.one_row(_CATALOG_FINGERPRINT)[0])


def current_snapshot(connection: PgConnection) -> str:
    return str(connection.one_row("SELECT pg_current_snapshot()::text")[0])


def still_running(snapshot: str, xids: Collection[int]) -> list[int]:
    """Returns the 32-bit xids that a snapshot, `xmin:xmax:running` in 64 bits, does not see as ended."""
    _, next_id, listed = snapshot.split(":")
    running = {int(xid) % 2**32 for xid in listed.split(",") if xid}
    return [xid for xid in xids if xid in running or (xid - int(next_id)) % 2**32 < 2**31]


def open_writers(connection: PgConnection, oids: list[int]) -> list[int]:
    """The open transactions that have written to these tables."""
    return [xid for (xid,) in connection.execute(_WRITERS, [oids])]
