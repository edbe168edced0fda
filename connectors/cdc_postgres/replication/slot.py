"""The replication slot: the connection that receives its changes, the reader's position in it, and its state."""

import hashlib
import selectors
import struct
import threading
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import NamedTuple

import psycopg
from msgspec import Struct, field

from cdc import FatalError, Finding
from cdc.stored import open_stored
from cdc_postgres.compiled import take_copy_data
from cdc_postgres.connection import PINNED, PgConnection, connect_for_replication, set_statements
from cdc_postgres.identifiers import quote
from cdc_postgres.replication.pgoutput import POSTGRES_EPOCH_US, Begin
from cdc_postgres.scope import Scope

STATUS_UPDATE_SECONDS = 1
# Postgres sends each change by itself, which is half of its work. Once unread data holds it up, TCP joins them.
GATHER_SECONDS = 0.015
UNIX_GATHER_SECONDS = 0.003  # such a socket holds only a few hundred changes
GATHER_BYTES = 1 << 20  # well within the sockets' buffers, so that Postgres need not wait
_RECEIVED_BYTES = 64 << 10  # at a time, give or take one read of the socket
LARGE_TRANSACTION = 5000  # changes
FAILOVER_SLOTS = 170000
SUGGESTED_WAL_GB = 10

_SESSION = {
    **PINNED,
    "lock_timeout": "0",  # making a slot waits for every transaction that is open
    "statement_timeout": "0",
    # These two free the reader's lock when a reader freezes, so that its standby can take over.
    "wal_sender_timeout": "30s",
    "idle_session_timeout": "2min",
}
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
_BLOCKERS = """
    SELECT pg_blocking_pids(pid) FROM pg_locks WHERE pid = %s AND NOT granted AND waitstart < now() - interval '3 s'
"""
_MOST_HELD = "SELECT coalesce(max(pg_current_wal_lsn() - restart_lsn), 0)::int8 FROM pg_replication_slots"
# Patroni's settings are not in Postgres. Any role can see the names of its sessions.
_HAS_PATRONI = "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE application_name ~ '^Patroni( |$)')"
_IDENTITY = """
    SELECT system_identifier, oid, datname, (extract(epoch FROM pg_postmaster_start_time()) * 1000000)::int8
      FROM pg_control_system(), pg_database WHERE datname = current_database()
"""
_status = struct.Struct("!cQQQq?").pack


class ReplicationConnection:
    """A second connection to the same server, to its WAL sender. psycopg has no API for one, so this uses libpq."""

    def __init__(self, connection: PgConnection) -> None:
        self._connection = connection
        self._pq = connection.pgconn
        self._readable = selectors.DefaultSelector()
        self._readable.register(self._pq.socket, selectors.EVENT_READ)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._confirmed = 0
        self._gather_seconds = UNIX_GATHER_SECONDS if connection.info.host.startswith(("/", "@")) else GATHER_SECONDS
        self._drained_at = self._gather_until = 0.0
        self._bytes_since_drained = self._largest_read = 0
        self._pq.nonblocking = 0
        self._rows(set_statements(_SESSION, connection))
        self.sender_pid = int(self._rows(b"SELECT pg_backend_pid()")[0][0])  # a proxy may have announced another

    def try_lock(self, slot: str) -> bool:
        """Takes the advisory lock of the slot's one reader, for as long as this connection lasts."""
        return self._rows(b"SELECT pg_try_advisory_lock(%d)" % lock_key(slot))[0][0] == "t"

    def identify(self) -> tuple[str, int, int]:
        """The server's system id, its timeline, and how far the WAL is flushed."""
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
        """Starts replication from the slot's own position."""
        names = "'" + quote(publication).replace("'", "''") + "'"
        options = f"proto_version '1', publication_names {names}, messages 'true'"
        self._rows(f"START_REPLICATION SLOT {quote(slot)} LOGICAL 0/0 ({options})".encode())
        threading.Thread(target=self._send_status_updates, daemon=True).start()

    def receive(self, wait_seconds: float, gather: bool = False) -> list[bytes]:
        """Some of the frames that have arrived. It waits only for the first.

        `gather` lets more arrive if the socket was just found empty. Reading each frame as it comes costs both ends a
        packet for every row.
        """
        if gather and (left := self._gather_until - time.monotonic()) > 0:
            time.sleep(left)
        frames: list[bytes] = []
        size = 0
        while size < _RECEIVED_BYTES:  # over TLS, a read gives only one frame however many wait
            # libpq's small buffer grows only if a read finds it full.
            if more := self._read(times=2 if gather and self._largest_read < _RECEIVED_BYTES else 1):
                frames += more
                size += (read := sum(map(len, more)))
                self._bytes_since_drained += read
                self._largest_read = max(self._largest_read, read)
            elif not self._readable.select(0 if frames else wait_seconds):
                self._note_drained()
                break
        return frames

    def confirm(self, lsn: int) -> None:
        self._confirmed = lsn
        self._send_status()

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            self._readable.close()
            self._connection.close()

    def _note_drained(self) -> None:
        now = time.monotonic()
        seconds_to_fill = (now - self._drained_at) * GATHER_BYTES / (self._bytes_since_drained + 1)
        self._gather_until = now + min(self._gather_seconds, seconds_to_fill)
        self._drained_at, self._bytes_since_drained = now, 0

    def _read(self, times: int) -> list[bytes]:
        with self._lock:
            for _ in range(times):
                self._pq.consume_input()
            frames, has_ended = take_copy_data(self._pq)
            if has_ended:
                self._answer()
                raise psycopg.OperationalError("the server ended replication")
        return frames

    def _send_status(self, ask_for_position: bool = False) -> None:
        now = time.time_ns() // 1000 - POSTGRES_EPOCH_US
        with self._lock:
            self._pq.put_copy_data(_status(b"r", *[self._confirmed] * 3, now, ask_for_position))
            self._pq.flush()

    def _send_status_updates(self) -> None:
        """Runs in a thread, so that a slow query does not cost us the connection."""
        with suppress(psycopg.OperationalError):  # `receive` meets the same error
            while not self._closed.wait(STATUS_UPDATE_SECONDS):
                self._send_status(ask_for_position=True)

    def _rows(self, command: bytes) -> list[list[str]]:
        self._pq.send_query(command)
        return self._answer()

    def _answer(self) -> list[list[str]]:
        """The last statement's rows."""
        if not (results := self._connection.await_results(self._readable)):
            raise psycopg.OperationalError("the server did not answer")
        last = results[-1]
        return [
            [(last.get_value(row, column) or b"").decode(errors="replace") for column in range(last.nfields)]
            for row in range(last.ntuples)
        ]


class WalGap(Exception):
    """Postgres cannot send all changes since the checkpoint. The message says why."""


class DatabaseIdentity(Struct, frozen=True):
    """Tells one database from another, though not from a physical copy of itself."""

    system_id: str
    oid: int
    name: str

    def __str__(self) -> str:
        """Without its name, which can change. This is stored."""
        return f"the database with oid {self.oid} on system {self.system_id}"


class DurableRead(Struct, frozen=True):
    """A watermark written after a SELECT whose result is in Kafka. If `lsn` is reached without it, WAL was lost."""

    token: str
    lsn: int


class OutboxCatchUp(Struct):
    """How far the outbox's messages have been read from a copy of the slot, while the slot itself lacks them."""

    lsn: int  # those that committed before it are sent, and the slot is not confirmed past it
    names: list[tuple[str, str]]  # inserts into any table of these names are messages
    streamed_xid: int | None  # a transaction that the slot had begun to send, and finishes
    backlog: str | None  # the snapshot whose rows the first start has dealt with


class OutboxPosition(Struct):
    """Which table the outbox was when the checkpoint was written."""

    name: tuple[str, str]
    fingerprint: str = field(name="stamp")  # changes if another table takes the name, or it is republished
    catch_up: OutboxCatchUp | None = None


class WalPosition(Struct):
    """The reader's place in the WAL. It commits to Kafka in one transaction with the events before it."""

    database: DatabaseIdentity
    timeline: int
    publication: int
    lsn: int | None = None  # the slot may be confirmed up to here; None until there is a slot to follow
    commit: Begin | None = None  # the last transaction that we took anything from
    changes_done: int | None = None  # how many of its changes are in Kafka; None once all are
    durable_read: DurableRead | None = field(default=None, name="witness")
    outbox: OutboxPosition | None = None
    format: int = 1

    @classmethod
    def decode(cls, data: bytes) -> "WalPosition":
        return open_stored(data, cls, "The checkpoint")

    @property
    def next_commit_lsn(self) -> int:
        """The reader has at least begun every transaction that committed before this."""
        return max(self.lsn or 0, self.commit.lsn + 1 if self.commit else 0)


class PositionTracker:
    """Moves the position as messages arrive, and skips those that the checkpoint has, since the slot may lag it."""

    def __init__(self, position: WalPosition, slot_lsn: int) -> None:
        self.position = position
        position.lsn = self.lsn = slot_lsn
        self.transaction: Begin | None = None
        # A restored disk keeps its system id and timeline. The WAL is ours only if it replays this commit.
        self._awaited = position.commit if position.commit and position.commit.lsn >= slot_lsn else None
        self._to_skip: float = 0
        self._seen = 0

    @property
    def in_large_transaction(self) -> bool:
        return self.transaction is not None and self._seen >= LARGE_TRANSACTION

    def begin(self, begin: Begin) -> None:
        self.transaction, self._seen, self._to_skip = begin, 0, 0
        if self._awaited == begin:
            self._awaited = None
            self._to_skip = float("inf") if self.position.changes_done is None else self.position.changes_done
        elif self._awaited and begin.lsn < self._awaited.lsn:
            self._to_skip = float("inf")
        else:
            self._require_nothing_overdue(begin.lsn + 1)

    def advance_unless_seen(self) -> bool:
        """Moves the position past the transaction's next change. Returns False if the checkpoint already has it."""
        return not self.advance_by(1)

    def advance_by(self, changes: int) -> int:
        """Moves the position past the transaction's next changes. Returns how many the checkpoint already has."""
        known = self._to_skip - self._seen
        self._seen += changes
        if known >= changes:
            return changes
        self.position.commit, self.position.changes_done = self.transaction, self._seen
        return int(known) if known > 0 else 0

    def saw_watermark(self, token: str) -> None:
        if self.position.durable_read and self.position.durable_read.token == token:
            self.position.durable_read = None

    def commit(self, end_lsn: int) -> None:
        if self.position.commit == self.transaction:
            self.position.changes_done = None
        self.transaction = None
        self.advance_to(end_lsn)

    def advance_to(self, lsn: int) -> None:
        """Advances the position, given that Postgres has sent all that committed before `lsn`."""
        if self.transaction is None and lsn > self.lsn:
            self._require_nothing_overdue(lsn)
            self.position.lsn = self.lsn = lsn

    def _require_nothing_overdue(self, lsn: int) -> None:
        read = self.position.durable_read
        if (self._awaited and self._awaited.lsn < lsn) or (read and read.lsn <= lsn):
            raise WalGap("a transaction in the checkpoint is not in this server's history")


class ReplicationSlot(NamedTuple):
    """A row of pg_replication_slots."""

    confirmed: int
    active_pid: int | None
    lost: bool
    behind_bytes: int | None
    held_bytes: int | None


def read_slot(connection: PgConnection, name: str) -> ReplicationSlot | None:
    if not (row := connection.execute(_READ, [name]).fetchone()):
        return None
    plugin, here, confirmed, active_pid, lost, behind_bytes, held_bytes = row
    if plugin != "pgoutput" or not here:
        raise FatalError(
            f"The slot {name} belongs to another database, or does not use pgoutput.",
            "Check the database's name in `url`, or name another slot with `slot:`.",
        )
    return ReplicationSlot(parse_lsn(confirmed or "0/0"), active_pid, bool(lost), behind_bytes, held_bytes)


def blocked_creation(connection: PgConnection, name: str, slot: ReplicationSlot | None) -> Finding | None:
    """Postgres finishes a new slot only once the transactions that were open have ended."""
    if not (slot and slot.active_pid and not slot.confirmed):
        return None
    if not ((row := connection.execute(_BLOCKERS, [slot.active_pid]).fetchone()) and row[0]):
        return None
    holder = f"the open transaction of process {row[0][0]}" if row[0][0] else "a prepared transaction"
    return Finding(
        f"No change is read, since Postgres cannot make the slot {name} before {holder} ends.",
        "Commit it or roll it back. The reader then goes on by itself.",
    )


def require_no_gap(
    saved: WalPosition, now: WalPosition, slot: ReplicationSlot | None, flushed: int, forks: Mapping[int, int]
) -> ReplicationSlot:
    """Finds the gaps that show before any change is read. `now` describes the server, and `forks` its timelines."""
    assert saved.lsn is not None
    newest = max(saved.commit.lsn if saved.commit else 0, saved.durable_read.lsn if saved.durable_read else 0)
    if slot is None:
        raise WalGap("the slot is gone")
    if slot.lost:
        raise WalGap("Postgres invalidated the slot")
    if slot.confirmed > saved.lsn:
        raise WalGap("the slot has moved past the checkpoint")
    if saved.publication != now.publication:
        raise WalGap("the publication was dropped")
    if saved.timeline != now.timeline and forks.get(saved.timeline, -1) < max(newest, slot.confirmed):
        raise WalGap("this server's timeline forked before the checkpoint")
    if flushed < newest:
        raise WalGap("the server has gone back to before the checkpoint")
    return slot


def can_resume(connection: PgConnection, scope: Scope, saved: WalPosition, last_read_ms: int | None) -> bool:
    """Whether this server can resume from a position with no gap. Another was being read at `last_read_ms`."""
    if saved.lsn is None:
        return False
    with closing(ReplicationConnection(connect_for_replication(scope, connection))) as replication:
        _, timeline, flushed = replication.identify()
        forks = replication.forks(timeline)
    database, started_us = identify_database(connection)
    if timeline == saved.timeline and last_read_ms and started_us < last_read_ms * 1000:
        return False  # two primaries at once, and neither was promoted
    now = WalPosition(database, timeline, saved.publication)
    try:
        require_no_gap(saved, now, read_slot(connection, scope.slot), flushed, forks)
    except WalGap:
        return False
    return True


def identify_database(connection: PgConnection) -> tuple[DatabaseIdentity, int]:
    """The database, and the microsecond at which its server started, which no physical copy shares."""
    system_id, oid, name, started_us = connection.one_row(_IDENTITY)
    return DatabaseIdentity(str(system_id % 2**64), oid, name), started_us  # SQL shows the id as signed


def has_reader(connection: PgConnection, slot: str) -> bool:
    return bool(connection.one_row(_LOCKED, lock_key(slot))[0])


def lock_key(name: str) -> int:
    """The advisory lock of a slot or topic. A slot cannot be its own lock, since it may be missing at the start."""
    return int.from_bytes(hashlib.sha256(b"headrace reader " + name.encode()).digest()[:8]) >> 1


def unlimited_wal(connection: PgConnection, scope: Scope) -> Finding | None:
    """Returns a finding unless the server caps the WAL that a slot may hold, or the file accepts that it does not."""
    if scope.settings.wal_limit == "unlimited" or connection.setting("max_slot_wal_keep_size") != "-1":
        return None
    # The cap holds for every slot of the server, so it must not invalidate one that is behind now.
    gigabytes = max(SUGGESTED_WAL_GB, (2 * connection.one_row(_MOST_HELD)[0] >> 30) + 1)
    return Finding(
        "max_slot_wal_keep_size is unlimited, so the slot of a stopped pipeline would fill Postgres's disk with WAL.",
        "To accept that, write `wal_limit: unlimited` under the connector.\n"
        "Or cap it, for every slot of this server, at what the disk can spare. That needs no restart:",
        ("wal_limit",),
        sql=f"ALTER SYSTEM SET max_slot_wal_keep_size = '{gigabytes}GB'; -- On Amazon RDS: in the parameter group\n"
        "SELECT pg_reload_conf();",
    )


def patroni_warning(connection: PgConnection, slot: str) -> Finding | None:
    """Patroni drops an idle slot that it was not told of, when it or Postgres restarts."""
    if not connection.one_row(_HAS_PATRONI)[0]:
        return None
    return Finding(
        f"Patroni manages this server, and drops slots that it does not know. Losing {slot} costs a whole refresh.",
        f"With `patronictl edit-config`, add: ignore_slots: [{{name: {slot}, type: logical}}]\n"
        "Patroni 4.1 or later needs none on Postgres 17 or later.",
        ("url",),
        "warning",
    )


def flushed_lsn(connection: PgConnection) -> int:
    return parse_lsn(connection.one_row("SELECT pg_current_wal_flush_lsn()::text")[0])


def parse_lsn(text: str) -> int:
    high, low = text.split("/")
    return int(high, 16) << 32 | int(low, 16)
