"""The reader's session with Postgres."""

import struct
import time
from collections import deque
from collections.abc import Collection
from contextlib import ExitStack

import msgspec
import structlog
from psycopg import errors

from cdc import Log, Session, TransientError
from cdc.retry import Interval
from cdc.stored import open_stored
from cdc_postgres.connection import Connection, one_row, postgres_errors, reason, require_wal_limit
from cdc_postgres.reader.catalog_watch import CatalogWatcher
from cdc_postgres.reader.changes import ColumnLayouts, CompiledFastPath, is_keyed
from cdc_postgres.reader.documents import DocumentUpdater, FanOuts
from cdc_postgres.reader.outbox import OutboxSender
from cdc_postgres.reader.resume import RestoreGuard, after_gap, resume
from cdc_postgres.reader.snapshot import IncrementalSnapshots
from cdc_postgres.reader.tables import CapturedTables, ChangeOrigin
from cdc_postgres.reader.toast import ToastResolver
from cdc_postgres.replication import pgoutput, watermarks
from cdc_postgres.replication.slot import (
    DurableRead,
    PositionTracker,
    ReplicationConnection,
    WalGap,
    WalPosition,
    backend_exists,
    parse_lsn,
    read_slot,
)
from cdc_postgres.replication.watermarks import BarrierMessage, ControlMessages, RefreshRequest, WatermarkMessage
from cdc_postgres.scope import Scope

# JOINED: The barriers that the stream has brought, until the work that came before each is done.

MAX_BARRIERS = 1000


class PendingBarriers:
    def __init__(self, tables: CapturedTables) -> None:
        self._tables = tables
        self._waiting: dict[str, int | None] = {}  # each token, with the log's version at the end of its batch

    def add(self, token: str) -> bool:
        """False if it is waiting already."""
        if token in self._waiting:
            return False
        if len(self._waiting) >= MAX_BARRIERS:
            del self._waiting[next(iter(self._waiting))]  # a `wait` that is pushed out asks again
        self._waiting[token] = None
        return True

    def step(self, catalog_settled: bool) -> None:
        """Between batches. Work that was queued after a barrier does not hold it, or it might never pass."""
        log = self._tables.log
        for token, known in list(self._waiting.items()):
            version = self._waiting[token] = log.version if known is None else known
            if catalog_settled and not any(each.state.has_work_from(version) for each in self._tables.busy.values()):
                del self._waiting[token]
                log.pass_barrier(token)


# JOINED: Takes the stream's frames, and hands each message to the part of the reader that it is for.

IDLE_SECONDS = 0.25
MORE_COMING_SECONDS = 0.01
OVERTIME_SECONDS = 1.5  # for a batch that still has room, while we are behind
BEHIND_US = 200_000

# A character with no UTF-8, a value too large to print, a change from before the publication. It stays in the log
# whatever becomes of the row, so only a new slot gets past it.
_UNSTREAMABLE = (errors.DataError, errors.ProgramLimitExceeded, errors.InternalError_, errors.UndefinedObject)

_KEEPALIVE = ord("k")
_HEADER_BYTES = 25
_lsn_of = struct.Struct("!xQ").unpack_from
_sent_at = struct.Struct("!17xq").unpack_from


class MessageDispatcher:
    def __init__(
        self,
        replication: ReplicationConnection,
        tables: CapturedTables,
        messages: ControlMessages,
        watch: CatalogWatcher,
        refresher: IncrementalSnapshots,
        barriers: PendingBarriers,
        outbox: OutboxSender | None,
    ) -> None:
        self._replication = replication
        self._tables = tables
        self._log = tables.log
        self._messages = messages
        self._watch = watch
        self._refresher = refresher
        self._barriers = barriers
        self._outbox = outbox
        self._layouts = ColumnLayouts(tables)
        self._shortcut = CompiledFastPath(tables)
        self._changes = ToastResolver(tables)
        self._updates = DocumentUpdater(tables)
        self._frames: deque[bytes] = deque()
        self.xids: set[int] = set()  # of the transactions that the batch took anything from
        self._behind = False  # Postgres is working off a backlog, so large batches matter more than quick ones
        self._last_relation: int | None = None

    def fill_batch(self, history: PositionTracker, eager: bool) -> None:
        """`eager` if other work is waiting, and a quiet stream should not be waited for. Raises `WalGap`."""
        deadline = time.monotonic() + IDLE_SECONDS
        frames = self._frames
        while True:
            while frames:
                if history.transaction and not self._changes.holding and self._shortcut.take(frames, history):
                    self.xids.add(history.transaction.xid)
                elif not frames:
                    break
                elif not self._take(frames.popleft(), history) or self._changes.full or self._updates.full:
                    return
            left = deadline - time.monotonic()
            if left <= (-OVERTIME_SECONDS if self._behind else 0) or not self._log.room:
                return
            if eager or self._log.has_news or self._changes.holding or self._updates.holding:
                left = MORE_COMING_SECONDS if history.transaction or self._behind else 0
            try:
                frames += self._replication.receive(left, gather=self._behind)
            except _UNSTREAMABLE as error:
                raise WalGap(f"Postgres cannot send a change: {reason(error)}") from None
            if not frames:
                self._behind = False
                return

    def release(self) -> bool:
        """Once a SELECT sees `xids`: emit the rows and documents that were held for one. True if any was read."""
        return self._changes.release() | self._updates.release()

    def _take(self, frame: bytes, history: PositionTracker) -> bool:
        """False if the batch should end after this frame."""
        (lsn,) = _lsn_of(frame)
        if frame[0] == _KEEPALIVE:
            history.reach(lsn)
            return True
        message = pgoutput.parse(frame, _HEADER_BYTES)
        if isinstance(message, pgoutput.RelationMessage):
            self._describe(message)
        elif isinstance(message, pgoutput.Begin):
            history.begin(message)
            for oid in self._layouts.begin(message.time_us):
                self._shortcut.close(oid)
            self._behind = _sent_at(frame)[0] + pgoutput.POSTGRES_EPOCH_US - message.time_us > BEHIND_US
        elif isinstance(message, pgoutput.Commit):
            history.commit(message.end_lsn)
        elif message and (transaction := history.transaction):
            self._last_relation = None
            if isinstance(message, pgoutput.LogicalMessage) and not self._messages.is_ours(message):
                return True
            if history.is_new():
                self.xids.add(transaction.xid)
                return self._apply(message, (lsn, transaction.xid, transaction.time_us), history)
        return True

    def _apply(
        self,
        message: pgoutput.RowChange | pgoutput.Truncate | pgoutput.LogicalMessage,
        stamp: ChangeOrigin,
        history: PositionTracker,
    ) -> bool:
        """False if the batch should end after this message."""
        if isinstance(message, pgoutput.RowChange):
            self._apply_change(message, stamp)
            return True
        if isinstance(message, pgoutput.Truncate):
            for captured in {each for oid in message.oids for each in self._layouts.holders(oid)}:
                captured.note_truncate()
            self._updates.note_truncate(message.oids)
            return False
        match self._messages.open(message):
            case WatermarkMessage(token):
                history.saw_mark(token)
                if self._outbox:
                    self._outbox.reach(token)
                return not (self._refresher.reach(token, stamp) or self._watch.reach(token))
            case BarrierMessage(token) if self._barriers.add(token):
                self._watch.look_again()
                return False
            case RefreshRequest(topic, keys) if topic in self._tables.by_topic:
                if keys is None:
                    self._tables.by_topic[topic].mark_stale()
                else:
                    self._tables.by_topic[topic].queue_keys([key.encode() for key in keys])
        return True

    def _apply_change(self, change: pgoutput.RowChange, stamp: ChangeOrigin) -> None:
        sent = self._layouts.columns(change.oid)
        in_document = self._updates.note(change, sent, stamp)
        in_outbox = self._outbox and self._outbox.note(change, sent, stamp)
        _, xid, _ = stamp
        layouts = self._layouts.get(change.oid, xid)
        for layout in layouts:
            self._changes.apply(layout, change, stamp)
        if len(layouts) == 1 and not (in_document or in_outbox):
            self._shortcut.open(change.oid, layouts[0], len(sent))

    def _describe(self, relation: pgoutput.RelationMessage) -> None:
        """A partition is described right after its root. One that came and went unseen would leave its rows behind."""
        self._layouts.describe(relation)
        self._shortcut.close(relation.oid)
        if self._last_relation:
            self._layouts.describe_partition(self._last_relation, relation)
            self._updates.note_partition(self._last_relation, relation.oid, relation.columns)
        root = self._layouts.captured(self._last_relation) if self._last_relation else None
        self._last_relation = relation.oid
        if root is None or root.table.leaves is None or self._layouts.captured(relation.oid):
            return
        if not is_keyed(root.table, relation.columns):
            root.mark_stale()  # a change of key would pass for an update
        if relation.oid not in root.table.leaves and relation.oid not in root.state.strays:
            root.state.strays.append(relation.oid)
            root.save()


# JOINED: One reader's hold on Postgres: it takes the stream a batch at a time, and does all other work in between.

log = structlog.get_logger()

SENDER_CHECK_SECONDS = 5


class PostgresSession(Session):
    def __init__(
        self,
        scope: Scope,
        needed: Collection[str],
        connection: Connection,
        replication: ReplicationConnection,
        restores: RestoreGuard,
        owned: ExitStack,
    ) -> None:
        self._scope = scope
        self._needed = needed
        self._connection = connection
        self._replication = replication
        self._restores = restores
        self._owned = owned
        self._messages = ControlMessages(connection, scope.slot)
        self._history: PositionTracker | None = None
        self._has_read = False  # the batch holds what a SELECT saw
        self._making_slot: Interval | None = None
        self._sender_check = Interval(SENDER_CHECK_SECONDS)

    @postgres_errors()
    def start(self, log: Log, position: bytes | None, accept_new_source: bool) -> None:
        saved = open_stored(position, WalPosition, "The checkpoint") if position else None
        self._tables = tables = CapturedTables(log, self._connection, self._scope.mask_keys)
        self._position = resume(self._scope, self._replication, tables, saved, accept_new_source, self._restores)
        self._watch = CatalogWatcher(self._scope, self._needed, tables, self._messages, self._position)
        self._refresher = IncrementalSnapshots(tables, self._messages)
        self._fan_outs = FanOuts(tables)
        self._barriers = PendingBarriers(tables)
        outbox = self._scope.settings.outbox
        self._outbox = OutboxSender(self._scope, outbox, tables, self._messages, self._position) if outbox else None
        if self._outbox:
            self._owned.callback(self._outbox.close)
        self._intake = MessageDispatcher(
            self._replication, tables, self._messages, self._watch, self._refresher, self._barriers, self._outbox
        )
        self._owned.callback(self._refresher.close)

    @postgres_errors()
    def read(self) -> None:
        # A quiet stream and a dead one sound alike. But Postgres ends a sender that no longer hears from us.
        if self._sender_check.due() and not backend_exists(self._connection, self._replication.sender_pid):
            raise TransientError("Postgres has ended our replication connection.")
        if self._history is None:
            self._begin_streaming()
            return
        if self._position.lsn is None:
            raise TransientError("Starting again, with a new slot.")
        try:
            self._watch.step()
            self._has_read = self._fan_outs.step(self._last_stamp())
            if self._outbox:
                self._has_read |= self._outbox.step(self._last_stamp())
            eager = self._refresher.step()
            self._barriers.step(self._watch.settled and not (self._outbox and self._outbox.is_behind))
            self._intake.fill_batch(self._history, eager)
        except WalGap as gap:
            self._finish_batch()
            self._position = after_gap(gap, self._position, self._tables)

    @postgres_errors()
    def position(self) -> bytes:
        self._finish_batch()
        if self._outbox:
            self._outbox.finish_batch()
        return msgspec.json.encode(self._position)

    @postgres_errors()
    def confirm(self) -> None:
        if self._history and (lsn := self._position.lsn):
            self._replication.confirm(self._outbox.confirmable(lsn) if self._outbox else lsn)

    def close(self) -> None:
        self._owned.close()

    def _finish_batch(self) -> None:
        """The log takes only what a SELECT can see, and only what a crash of Postgres cannot undo."""
        watermarks.wait_until_visible(self._connection, self._intake.xids)
        self._intake.xids.clear()
        has_read, self._has_read = self._has_read, False
        if self._intake.release() or has_read:
            token = self._messages.mark()
            (flushed,) = one_row(self._connection, "SELECT pg_current_wal_flush_lsn()::text")
            self._position.witness = DurableRead(token, parse_lsn(flushed))

    def _begin_streaming(self) -> None:
        slot = self._scope.slot
        lsn = self._position.lsn
        if lsn is None:
            if self._making_slot is None:
                if read_slot(self._connection, slot):
                    self._replication.drop_slot(slot)
                require_wal_limit(self._connection, self._scope)
                self._replication.begin_creating_slot(slot)
                self._making_slot = Interval(10)
                self._making_slot.restart()
            if (lsn := self._replication.created_slot(IDLE_SECONDS)) is None:
                if self._making_slot.due():
                    log.info("Postgres makes the slot once the transactions that were open have ended", slot=slot)
                return
        self._replication.start(slot, self._scope.publication)
        self._history = PositionTracker(self._position, lsn)
        log.info("Streaming", slot=slot)

    def _last_stamp(self) -> ChangeOrigin:
        commit = self._position.commit
        return (commit.lsn, commit.xid, commit.time_us) if commit else (0, 0, time.time_ns() // 1000)
