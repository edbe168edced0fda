"""The replication slot, and the reader's position in it."""

import hashlib
import selectors
import struct
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import psycopg
from msgspec import Struct
from psycopg import pq
from psycopg.errors import error_from_result

from cdc import FatalError
from cdc_postgres.connection import PINNED, Connection, one_row, results, set_statements
from cdc_postgres.identifiers import quote
from cdc_postgres.replication.pgoutput import POSTGRES_EPOCH_US, Begin

# JOINED: The replication connection. psycopg has no API for it, so this speaks to libpq directly.

HEARTBEAT_SECONDS = 1
GATHER_SECONDS = 0.003
_LARGE_READ_BYTES = 128 << 10
FAILOVER_SLOTS = 170000

_SESSION = {
    **PINNED,
    "lock_timeout": "0",  # making a slot waits for every transaction that is open
    "statement_timeout": "0",
    # These two free the reader's lock when a reader freezes, so that its standby can take over.
    "wal_sender_timeout": "30s",
    "idle_session_timeout": "2min",
}
_status = struct.Struct("!cQQQq?").pack


def parse_lsn(text: str) -> int:
    high, low = text.split("/")
    return int(high, 16) << 32 | int(low, 16)


class ReplicationConnection:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._pq = connection.pgconn
        self._readable = selectors.DefaultSelector()
        self._readable.register(self._pq.socket, selectors.EVENT_READ)
        self._turn = threading.Lock()
        self._closed = threading.Event()
        self._confirmed = 0
        self._last_read_bytes = 0
        self._pq.nonblocking = 0
        self._rows(set_statements(_SESSION, connection))
        self.sender_pid = int(self._rows(b"SELECT pg_backend_pid()")[0][0])  # a proxy may have announced another

    def try_lock(self, key: int) -> bool:
        """A lock that lasts as long as this connection."""
        return self._rows(b"SELECT pg_try_advisory_lock(%d)" % key)[0][0] == "t"

    def identify(self) -> tuple[str, int, int]:
        """The system id, the timeline, and how far the log is flushed."""
        system_id, timeline, lsn, *_ = self._rows(b"IDENTIFY_SYSTEM")[0]
        return system_id, int(timeline), parse_lsn(lsn)

    def forks(self, timeline: int) -> dict[int, int]:
        """Where each of this timeline's ancestors ends."""
        history = self._rows(b"TIMELINE_HISTORY %d" % timeline)[0][1] if timeline > 1 else ""
        entries = (line.split() for line in history.splitlines() if line[:1].isdigit())
        return {int(ancestor): parse_lsn(end) for ancestor, end, *_ in entries}

    def drop_slot(self, slot: str) -> None:
        self._rows(f"DROP_REPLICATION_SLOT {quote(slot)}".encode())

    def begin_creating_slot(self, slot: str) -> None:
        options = "(SNAPSHOT 'nothing', FAILOVER)" if self._pq.server_version >= FAILOVER_SLOTS else "NOEXPORT_SNAPSHOT"
        self._pq.send_query(f"CREATE_REPLICATION_SLOT {quote(slot)} LOGICAL pgoutput {options}".encode())

    def created_slot(self, wait_seconds: float) -> int | None:
        """Where the new slot starts, once it is made."""
        self._readable.select(wait_seconds)
        self._pq.consume_input()
        if self._pq.is_busy():
            return None
        return parse_lsn(self._answer()[0][1])

    def start(self, slot: str, publication: str) -> None:
        """Stream from the slot's own position."""
        names = "'" + quote(publication).replace("'", "''") + "'"
        options = f"proto_version '1', publication_names {names}, messages 'true'"
        self._rows(f"START_REPLICATION SLOT {quote(slot)} LOGICAL 0/0 ({options})".encode())
        threading.Thread(target=self._keep_answering, daemon=True).start()

    def receive(self, wait_seconds: float, gather: bool = False) -> list[bytes]:
        """The frames that have arrived. Reads the socket once or twice, so they take bounded memory.

        `gather` lets more arrive first. Reading each frame as it comes costs both ends a wake-up for every row.
        """
        if frames := self._buffered():
            return frames
        if gather := gather and self._last_read_bytes < _LARGE_READ_BYTES:
            time.sleep(GATHER_SECONDS)
        while self._readable.select(wait_seconds):
            with self._turn:
                for _ in range(2 if gather else 1):  # libpq's small buffer grows only if a read finds it full
                    self._pq.consume_input()
            if frames := self._buffered():
                self._last_read_bytes = sum(map(len, frames))
                return frames
        return []

    def confirm(self, lsn: int) -> None:
        self._confirmed = lsn
        self._report()

    def close(self) -> None:
        self._closed.set()
        with self._turn:
            self._readable.close()
            self._connection.close()

    def _buffered(self) -> list[bytes]:
        frames = []
        with self._turn:
            while (copied := self._pq.get_copy_data(1))[0] > 0:
                frames.append(bytes(copied[1]))
            if copied[0] < 0:
                self._answer()
                raise psycopg.OperationalError("the server ended the stream")
        return frames

    def _report(self, ask_for_position: bool = False) -> None:
        now = time.time_ns() // 1000 - POSTGRES_EPOCH_US
        with self._turn:
            self._pq.put_copy_data(_status(b"r", *[self._confirmed] * 3, now, ask_for_position))
            self._pq.flush()

    def _keep_answering(self) -> None:
        """From a thread, so that a slow query does not cost us the connection."""
        with suppress(psycopg.OperationalError):  # `receive` meets the same error
            while not self._closed.wait(HEARTBEAT_SECONDS):
                self._report(ask_for_position=True)

    def _rows(self, command: bytes) -> list[list[str]]:
        self._pq.send_query(command)
        return self._answer()

    def _answer(self) -> list[list[str]]:
        """The last statement's rows."""
        if not (answers := [_checked_rows(result) for result in results(self._pq, self._readable)]):
            raise psycopg.OperationalError("the server did not answer")
        return answers[-1]


def _checked_rows(result: pq.abc.PGresult) -> list[list[str]]:
    if result.status == pq.ExecStatus.FATAL_ERROR:
        raise error_from_result(result)
    return [
        [(result.get_value(row, column) or b"").decode(errors="replace") for column in range(result.nfields)]
        for row in range(result.ntuples)
    ]


# JOINED: The replication slot as the catalog shows it, and the lock that marks its one reader.

_READ = """
    SELECT plugin, database = current_database(), confirmed_flush_lsn::text, active_pid,
           wal_status = 'lost' OR to_jsonb(s) ->> 'invalidation_reason' IS NOT NULL,
           (pg_current_wal_lsn() - confirmed_flush_lsn)::int8, (pg_current_wal_lsn() - restart_lsn)::int8
      FROM pg_replication_slots s WHERE slot_name = %s
"""
_LOCKED = """
    SELECT EXISTS (SELECT FROM pg_locks
                    WHERE locktype = 'advisory' AND granted AND (classid::int8 << 32 | objid::int8) = %s
                      AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))
"""


@dataclass(frozen=True)
class ReplicationSlot:
    confirmed: int
    active_pid: int | None
    lost: bool
    behind_bytes: int | None
    held_bytes: int | None


def read_slot(connection: Connection, name: str) -> ReplicationSlot | None:
    if not (row := connection.execute(_READ, [name]).fetchone()):
        return None
    plugin, here, confirmed, active_pid, lost, behind_bytes, held_bytes = row
    if plugin != "pgoutput" or not here:
        raise FatalError(
            f"The slot {name} belongs to another database, or does not use pgoutput.",
            "Check the database's name in `url`, or name another slot with `slot:`.",
        )
    return ReplicationSlot(parse_lsn(confirmed or "0/0"), active_pid, bool(lost), behind_bytes, held_bytes)


def lock_key(slot: str) -> int:
    """Of an advisory lock. The slot itself cannot serve, since it may be missing when two readers start."""
    return int.from_bytes(hashlib.sha256(b"headrace reader " + slot.encode()).digest()[:8]) >> 1


def has_reader(connection: Connection, slot: str) -> bool:
    return bool(one_row(connection, _LOCKED, lock_key(slot))[0])


def backend_exists(connection: Connection, pid: int) -> bool:
    return bool(one_row(connection, "SELECT EXISTS (SELECT FROM pg_stat_get_activity(%s::int))", pid)[0])


# JOINED: What the checkpoint's position says of the outbox.


class OutboxCatchUp(Struct):
    """Messages come from a copy of the slot, and not from the stream."""

    lsn: int  # those that committed before it are sent, and the slot is not confirmed past it
    names: list[tuple[str, str]]  # inserts into any table of these names are messages
    streamed_xid: int | None  # a transaction that the stream had begun, and finishes
    backlog: str | None  # the snapshot whose rows the first start has dealt with


class OutboxPosition(Struct):
    name: tuple[str, str]
    stamp: str  # changes when another table takes the name, or the table's place in the publication changes
    catch_up: OutboxCatchUp | None = None


# JOINED: Where we are in Postgres's history, and whether that history is still the one that we were reading.


class WalGap(Exception):
    """The stream cannot go on from the checkpoint. The message says why."""


class DatabaseIdentity(Struct, frozen=True):
    system_id: str
    oid: int
    name: str


class DurableRead(Struct, frozen=True):
    """A mark written after a SELECT whose result is already in the log. Our history has it before `lsn`."""

    token: str
    lsn: int


class WalPosition(Struct):
    database: DatabaseIdentity
    timeline: int
    publication: int
    lsn: int | None = None  # the slot may be confirmed up to here; None until there is a slot to follow
    commit: Begin | None = None  # the last transaction that we took anything from
    changes_done: int | None = None  # of that transaction; None once it is finished
    witness: DurableRead | None = None
    outbox: OutboxPosition | None = None
    format: int = 1


def require_no_gap(
    saved: WalPosition, now: WalPosition, slot: ReplicationSlot | None, flushed: int, forks: Mapping[int, int]
) -> ReplicationSlot:
    """What can be told before streaming. `now` describes the server, and `forks` where earlier timelines end."""
    assert saved.lsn is not None
    read = max(saved.commit.lsn if saved.commit else 0, saved.witness.lsn if saved.witness else 0)
    if slot is None:
        raise WalGap("the slot is gone")
    if slot.lost:
        raise WalGap("Postgres invalidated the slot")
    if slot.confirmed > saved.lsn:
        raise WalGap("the slot has moved past the checkpoint")
    if saved.publication != now.publication:
        raise WalGap("the publication was dropped")
    if saved.timeline != now.timeline and forks.get(saved.timeline, -1) < max(read, slot.confirmed):
        raise WalGap("this server's timeline forked before the checkpoint")
    if flushed < read:
        raise WalGap("the server has gone back to before the checkpoint")
    return slot


class PositionTracker:
    """Follows the stream from the slot's position, which may lie before the checkpoint."""

    def __init__(self, position: WalPosition, slot_lsn: int) -> None:
        self.position = position
        position.lsn = self.lsn = slot_lsn
        self.transaction: Begin | None = None
        # A restored disk keeps its system id and timeline. Only this commit's coming again shows it is ours.
        self._awaited = position.commit if position.commit and position.commit.lsn >= slot_lsn else None
        self._to_skip: float = 0
        self._seen = 0

    def begin(self, begin: Begin) -> None:
        self.transaction, self._seen, self._to_skip = begin, 0, 0
        if self._awaited == begin:
            self._awaited = None
            self._to_skip = float("inf") if self.position.changes_done is None else self.position.changes_done
        elif self._awaited and begin.lsn < self._awaited.lsn:
            self._to_skip = float("inf")
        else:
            self._require_nothing_overdue(begin.lsn + 1)

    def is_new(self) -> bool:
        """Count the transaction's next change, and say whether the checkpoint lacks it."""
        self._seen += 1
        if self._seen <= self._to_skip:
            return False
        self.position.commit, self.position.changes_done = self.transaction, self._seen
        return True

    def saw_mark(self, token: str) -> None:
        if self.position.witness and self.position.witness.token == token:
            self.position.witness = None

    def commit(self, end_lsn: int) -> None:
        if self.position.commit == self.transaction:
            self.position.changes_done = None
        self.transaction = None
        self.reach(end_lsn)

    def reach(self, lsn: int) -> None:
        """All that committed before `lsn` has been sent."""
        if self.transaction is None and lsn > self.lsn:
            self._require_nothing_overdue(lsn)
            self.position.lsn = self.lsn = lsn

    def _require_nothing_overdue(self, lsn: int) -> None:
        witness = self.position.witness
        if (self._awaited and self._awaited.lsn < lsn) or (witness and witness.lsn <= lsn):
            raise WalGap("a transaction in the checkpoint is not in this server's history")
