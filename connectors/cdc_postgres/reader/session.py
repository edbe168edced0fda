"""One reader's session with Postgres. It takes changes from the slot a batch at a time, and does all else in between.

The framework calls `read`, `position` and `confirm` in a loop. It commits each position to Kafka in one transaction
with the events before it, and only then has the slot confirmed. So after a crash Postgres sends again whatever did
not commit, and the position says which changes to skip.
"""

import struct
import time
from collections import deque
from collections.abc import Collection
from contextlib import ExitStack, closing
from dataclasses import dataclass

import msgspec
import structlog
from msgspec.structs import replace
from psycopg import errors

from cdc import FatalError, Log, Session, TransientError
from cdc.retry import Interval
from cdc_postgres.catalog.publication import Publication
from cdc_postgres.connection import PgConnection, connect, connect_for_replication, postgres_errors, reason
from cdc_postgres.reader.barriers import HeldBarriers
from cdc_postgres.reader.catalog_watch import CatalogWatcher, RestoreGuard, follow_settings
from cdc_postgres.reader.changes import ChangeEmitter
from cdc_postgres.reader.documents.updater import DocumentUpdater
from cdc_postgres.reader.outbox import OutboxSender
from cdc_postgres.reader.outbox_catch_up import has_outbox_run, recover_outbox
from cdc_postgres.reader.snapshot import IncrementalSnapshots
from cdc_postgres.reader.state import WalLocation
from cdc_postgres.reader.tables import CapturedTables
from cdc_postgres.replication import pgoutput
from cdc_postgres.replication.pgoutput import LogicalMessage
from cdc_postgres.replication.slot import (
    DatabaseIdentity,
    DurableRead,
    PositionTracker,
    ReplicationConnection,
    WalGap,
    WalPosition,
    flushed_lsn,
    has_reader,
    identify_database,
    patroni_warning,
    read_slot,
    require_no_gap,
    unlimited_wal,
)
from cdc_postgres.replication.watermarks import BarrierMessage, RefreshRequest, WatermarkMessage, wait_until_visible
from cdc_postgres.scope import Scope

log = structlog.get_logger()

IDLE_SECONDS = 0.25
MORE_COMING_SECONDS = 0.01
PACED_SECONDS = 0.02  # between two looks at whether the views have room for more of a refresh
CHUNKS_SECONDS = 0.25  # for which a batch takes further chunks of a first snapshot
OVERTIME_SECONDS = 1.5  # for a batch that still has room, while we are behind
BEHIND_US = 200_000
SENDER_CHECK_SECONDS = 5

# A character with no UTF-8, a value too large to print, a change from before the publication. It stays in the WAL
# whatever becomes of the row, so only a new slot gets past it.
_UNDECODABLE = (errors.DataError, errors.ProgramLimitExceeded, errors.InternalError_, errors.UndefinedObject)

_BACKEND_EXISTS = "SELECT EXISTS (SELECT FROM pg_stat_get_activity(%s::int))"

_KEEPALIVE = ord("k")
_HEADER_BYTES = 25
_lsn_of = struct.Struct("!xQ").unpack_from
_sent_at = struct.Struct("!17xq").unpack_from


@postgres_errors()
def open_session(scope: Scope, needed: Collection[str], restores: RestoreGuard) -> Session | None:
    """Takes the slot's advisory lock, or returns None while another reader has it."""
    with ExitStack() as owned:
        connection = connect(scope)
        owned.callback(connection.close)
        if has_reader(connection, scope.slot):
            return None  # without taking up a WAL sender
        connection.require_logical_wal()
        connection.require_not_synchronous(scope)
        second = connect_for_replication(scope, connection)
        owned.callback(second.close)
        replication = ReplicationConnection(second)
        owned.callback(replication.close)
        if not replication.try_lock(scope.slot):
            return None
        # The reader selects a few keys at a time. At the default cost, Postgres scans a whole table for each step.
        connection.execute("SET random_page_cost = 1.1")
        return PostgresSession(scope, needed, connection, replication, restores, owned.pop_all())


@dataclass(eq=False)
class PostgresSession(Session):
    """Holds the slot's advisory lock, and reads the slot into Kafka."""

    _scope: Scope
    _needed: Collection[str]
    _connection: PgConnection
    _replication: ReplicationConnection
    _restores: RestoreGuard
    _owned: ExitStack

    @postgres_errors()
    def start(self, writer: Log, position: bytes | None, accept_new_source: bool) -> None:
        saved = WalPosition.decode(position) if position else None
        self._tables = tables = CapturedTables(self._scope, self._connection, writer)
        self._position = self._resume(saved, accept_new_source)
        self._tracker: PositionTracker | None = None  # until replication has started
        self._making_slot: Interval | None = None
        self._sender_check = Interval(SENDER_CHECK_SECONDS)

        self._changes = ChangeEmitter(tables)
        self._documents = self._owned.enter_context(closing(DocumentUpdater(tables)))
        self._watcher = CatalogWatcher(tables, self._needed, self._position)
        self._snapshots = self._owned.enter_context(closing(IncrementalSnapshots(tables)))
        outbox = self._scope.settings.outbox
        self._outbox = OutboxSender(tables, outbox, self._position) if outbox else None
        if self._outbox:
            self._owned.callback(self._outbox.catch_up.close)
        self._barriers = HeldBarriers(tables, self._watcher, self._documents, self._outbox)

        self._frames: deque[bytes] = deque()
        self._xids: set[int] = set()  # the transactions that the batch took anything from
        self._chunk_xid: int | None = None  # of the last chunk's watermark
        self._has_selected = False  # the batch holds what a SELECT saw
        self._behind = False  # Postgres is working off a backlog, so large batches matter more than quick ones
        self._last_relation: int | None = None

    @postgres_errors()
    def read(self) -> None:
        # A dead connection is as silent as an idle one. But Postgres then ends its WAL sender, so look for that.
        if self._sender_check.due() and not self._connection.one_row(_BACKEND_EXISTS, self._replication.sender_pid)[0]:
            raise TransientError("Postgres has ended our replication connection.")
        if self._tracker is None:
            self._start_replication()
            return
        if self._position.lsn is None:
            raise TransientError("Starting again, with a new slot.")
        commit = self._position.commit
        wal = (commit.lsn, commit.xid, commit.time_us) if commit else (0, 0, time.time_ns() // 1000)
        try:  # an ordinary change needs only `_fill_batch`. The steps before it are for DDL, snapshots and queues.
            if self._watcher.apply_scan():
                self._changes.index_tables()
                self._documents.index_tables()
            self._watcher.step()
            self._has_selected = self._documents.step(self._has_backlog, wal)
            if self._outbox:
                self._has_selected |= self._outbox.step(wal)
            deadline = time.monotonic() + CHUNKS_SECONDS
            has_work = self._snapshots.step()
            self._barriers.pass_ready()
            had_news = self._tables.writer.has_news
            self._fill_batch(self._tracker, has_work)
            while self._read_next_chunk(deadline, had_news):
                self._fill_batch(self._tracker, has_work=False)
        except WalGap as gap:
            self._finish_batch()
            self._position = self._after_gap(gap, self._position)

    @postgres_errors()
    def position(self) -> bytes:
        """Finishes the batch, which may emit more events, and returns the position to commit with it."""
        self._finish_batch()
        if self._outbox:
            self._outbox.catch_up.require_same_table()
        if self._barriers.has_new:
            self._barriers.pass_ready()
        return msgspec.json.encode(self._position)

    @postgres_errors()
    def confirm(self) -> None:
        if self._tracker and (lsn := self._position.lsn):
            catch_up = self._outbox and self._outbox.catch_up.progress
            self._replication.confirm(min(lsn, catch_up.lsn) if catch_up else lsn)

    def close(self) -> None:
        self._owned.close()

    @property
    def _has_backlog(self) -> bool:
        """Whether the last batch left changes in the slot."""
        return bool(self._frames or self._behind or (self._tracker and self._tracker.transaction))

    def _read_next_chunk(self, deadline: float, had_news: bool) -> bool:
        """Lets a batch that holds only chunks take one more, so that Postgres reads while Kafka writes."""
        xid, self._chunk_xid = self._chunk_xid, None
        has_only_chunks = self._xids == {xid} and not (had_news or self._documents.has_work)
        if not (has_only_chunks and self._tables.writer.room and time.monotonic() < deadline):
            return False
        self._xids.clear()  # we have seen that watermark commit
        self._snapshots.step(within_batch=True)
        return self._snapshots.awaits_watermark

    def _fill_batch(self, tracker: PositionTracker, has_work: bool) -> None:
        """Takes changes from the slot until the batch is full or due. With `has_work`, it does not wait for any."""
        deadline = time.monotonic() + IDLE_SECONDS
        has_documents = self._documents.has_work
        frames, writer, changes, toast = self._frames, self._tables.writer, self._changes, self._changes.toast
        while True:
            while frames:
                transaction = tracker.transaction
                if transaction and not toast.held and changes.emit_compiled(frames, tracker, transaction):
                    self._xids.add(transaction.xid)
                elif not frames:
                    break
                elif not self._dispatch(frames.popleft(), tracker) or toast.full or self._documents.full:
                    return
            left = deadline - time.monotonic()
            if left <= (-OVERTIME_SECONDS if self._behind and not has_documents else 0) or not writer.room:
                return
            has_news = writer.has_news or self._barriers.has_new
            if has_work or has_documents or has_news or toast.held or self._documents.touched:
                chunk_is_next = self._snapshots.awaits_watermark and not (self._xids or self._has_selected)
                left = MORE_COMING_SECONDS if tracker.transaction or self._behind or chunk_is_next else 0
            elif self._snapshots.awaits_views:
                left = min(left, PACED_SECONDS)
            try:
                frames += self._replication.receive(left, gather=self._behind or tracker.in_large_transaction)
            except _UNDECODABLE as error:
                raise WalGap(f"Postgres cannot send a change: {reason(error)}") from None
            if not frames:
                self._behind = False
                return

    def _dispatch(self, frame: bytes, tracker: PositionTracker) -> bool:
        """Hands a frame's message to the part of the reader that it is for. False if the batch should end here."""
        (lsn,) = _lsn_of(frame)
        if frame[0] == _KEEPALIVE:
            tracker.advance_to(lsn)
            return True
        message = pgoutput.parse(frame, _HEADER_BYTES)
        if isinstance(message, pgoutput.RelationMessage):
            self._changes.describe(message, self._last_relation)
            if self._last_relation:  # a partition is described right after its root
                self._documents.note_partition(self._last_relation, message)
            self._last_relation = message.oid
        elif isinstance(message, pgoutput.Begin):
            tracker.begin(message)
            self._changes.find_renames(message.time_us)
            self._behind = _sent_at(frame)[0] + pgoutput.POSTGRES_EPOCH_US - message.time_us > BEHIND_US
        elif isinstance(message, pgoutput.Commit):
            tracker.commit(message.end_lsn)
        elif message and (transaction := tracker.transaction):
            self._last_relation = None
            is_foreign = isinstance(message, LogicalMessage) and not self._tables.control.is_ours(message)
            if is_foreign or not tracker.advance_unless_seen():
                return True
            self._xids.add(transaction.xid)
            wal = (lsn, transaction.xid, transaction.time_us)
            if isinstance(message, pgoutput.RowChange):
                sent = self._changes.sent[message.oid]
                in_document = self._documents.note(message, sent, transaction, wal)
                in_outbox = self._outbox and self._outbox.note(message, sent, wal)
                self._changes.emit(message, wal, may_compile=not (in_document or in_outbox))
            elif isinstance(message, pgoutput.Truncate):
                self._changes.note_truncate(message.oids)
                self._documents.note_truncate(message.oids)
                return False
            else:
                return self._dispatch_control(message, wal, tracker)
        return True

    def _dispatch_control(self, message: LogicalMessage, wal: WalLocation, tracker: PositionTracker) -> bool:
        match self._tables.control.parse(message):
            case WatermarkMessage(token):
                tracker.saw_watermark(token)
                if self._outbox:
                    self._outbox.on_watermark(token)
                if self._snapshots.on_watermark(token, wal):
                    self._chunk_xid = wal[1]
                    return False
                return not self._watcher.on_watermark(token)
            case BarrierMessage(topics=topics) as barrier:
                self._barriers.add(barrier)
                return topics is not None  # these come often, and must not cut a backlog's batches short
            case RefreshRequest(topic, keys) if captured := self._tables.by_topic.get(topic):
                if keys is None:
                    captured.mark_stale(requested=True)
                else:
                    captured.queue_keys([key.encode() for key in keys], requested=True)
            case RefreshRequest(topic, None):
                self._tables.merges.refresh_all(topic)
        return True

    def _finish_batch(self) -> None:
        """Kafka takes only what a SELECT can see, and only what a crash of Postgres cannot undo."""
        wait_until_visible(self._connection, self._xids)
        self._xids.clear()
        has_selected, self._has_selected = self._has_selected, False
        has_selected |= self._changes.toast.release()
        has_selected |= self._documents.release(self._has_backlog)
        if has_selected:
            watermark = self._tables.control.write_watermark()  # which flushes the commits that those SELECTs saw
            self._position.durable_read = DurableRead(watermark, flushed_lsn(self._connection))

    def _resume(self, saved: WalPosition | None, accept_new_database: bool) -> WalPosition:
        """Compares the checkpoint with the server. A result with no `lsn` calls for a new slot once it is committed."""
        scope, connection, tables = self._scope, self._connection, self._tables
        had_checkpoint = saved is not None
        system_id, timeline, flushed = self._replication.identify()
        database = replace(identify_database(connection)[0], system_id=system_id)  # of the server that sends the WAL
        if saved and (saved.database.system_id, saved.database.oid) != (database.system_id, database.oid):
            _leave_database(saved.database, database, tables, accept_new_database)
            saved = None
        if saved and saved.publication != Publication(connection, scope).oid:
            self._restores.require_none_running(tables, saved.publication)
        # Before the slot, which reads the catalog as it was and would not find a later publication.
        now = WalPosition(database, timeline, _ensure_publication(connection, scope))
        follow_settings(tables)
        slot = read_slot(connection, scope.slot)
        if saved is None:
            for captured in tables:
                tables.suspend(captured)
            resumes = bool(slot and scope.settings.slot)
            if slot and scope.settings.outbox and not had_checkpoint and has_outbox_run(tables):
                resumes = recover_outbox(tables, scope.settings.outbox, slot.lost)
            return replace(now, lsn=slot.confirmed) if slot and resumes and not slot.lost else now
        if saved.lsn is None:
            return now
        if slot is None and (warning := patroni_warning(connection, scope.slot)):
            log.warning(warning.problem, remedy=warning.remedy)
        try:
            forks = self._replication.forks(timeline) if timeline != saved.timeline else {}
            slot = require_no_gap(saved, now, slot, flushed, forks)
        except WalGap as gap:
            return self._after_gap(gap, now)
        return replace(saved, database=database, timeline=timeline, lsn=slot.confirmed)

    def _after_gap(self, gap: WalGap, position: WalPosition) -> WalPosition:
        log.error(f"There is a gap in the WAL: {gap}", action="making a new slot and refreshing every table")
        for captured in self._tables:
            self._tables.suspend(captured)
        return WalPosition(position.database, position.timeline, position.publication)

    def _start_replication(self) -> None:
        """Makes the slot first if need be, which may take several calls."""
        slot, lsn = self._scope.slot, self._position.lsn
        if lsn is None:
            if self._making_slot is None:
                if read_slot(self._connection, slot):
                    self._replication.drop_slot(slot)
                if cap := unlimited_wal(self._connection, self._scope):  # the reader retries until there is a cap
                    raise TransientError(f"No slot is made: {cap.problem}", f"{cap.remedy}\n{cap.sql}")
                self._replication.begin_creating_slot(slot)
                self._making_slot = Interval(10)
                self._making_slot.restart()
            if (lsn := self._replication.created_slot(IDLE_SECONDS)) is None:
                if self._making_slot.due():
                    log.info("Postgres makes the slot once the transactions that were open have ended", slot=slot)
                return
        self._replication.start(slot, self._scope.publication)
        self._tracker = PositionTracker(self._position, lsn)
        log.info("Streaming", slot=slot)


def _leave_database(old: DatabaseIdentity, new: DatabaseIdentity, tables: CapturedTables, accept: bool) -> None:
    if not accept:
        raise FatalError(
            f"This is not the database that the checkpoint is from: it was {old.name} (oid {old.oid}) on system "
            f"{old.system_id}, and is now {new.name} (oid {new.oid}) on system {new.system_id}.",
            "If `url` is wrong, correct it. To make every view equal to this database instead, "
            "run once with --accept-new-database.",
        )
    log.warning("Switching to another database, as asked", database=new.name, system_id=new.system_id)
    for captured in tables:
        tables.replace(replace(captured.state, table=captured.table.without_oids()))


def _ensure_publication(connection: PgConnection, scope: Scope) -> int:
    publication = Publication(connection, scope)
    if publication.oid:
        return int(publication.oid)
    if not publication.can_create():
        raise FatalError(f"There is no publication {scope.publication}.", "`cdc check --sql` prints how to make it.")
    connection.execute(publication.create_ours_sql().encode())
    return int(Publication(connection, scope).oid)
