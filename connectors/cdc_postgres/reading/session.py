"""One reader's hold on Postgres: it takes the stream a batch at a time, and does all other work in between."""

import struct
import time
from collections import deque
from contextlib import ExitStack

import msgspec
import structlog
from psycopg import errors

from cdc import Log, Session, TransientError
from cdc.interval import Interval
from cdc.stored import open_stored
from cdc_postgres.connection import Connection, one_row, postgres_errors, reason
from cdc_postgres.documents.fan_outs import FanOuts
from cdc_postgres.documents.updates import Updates
from cdc_postgres.outbox.sender import Sender
from cdc_postgres.reading.barriers import Barriers
from cdc_postgres.reading.captured import Stamp, Tables
from cdc_postgres.reading.changes import Changes
from cdc_postgres.reading.clearing import Clearer
from cdc_postgres.reading.layouts import Layouts, is_keyed
from cdc_postgres.reading.refresh import Refresher
from cdc_postgres.reading.resume import after_gap, resume
from cdc_postgres.reading.shortcut import Shortcut
from cdc_postgres.reading.watch import Watch
from cdc_postgres.scope import Scope
from cdc_postgres.stream import pgoutput, visibility
from cdc_postgres.stream.history import Gap, History, Position, Witness
from cdc_postgres.stream.messages import Barrier, Mark, Messages, RefreshRequest
from cdc_postgres.stream.replication import Replication, parse_lsn
from cdc_postgres.stream.slot import is_running, read_slot

log = structlog.get_logger()

IDLE_SECONDS = 0.25
MORE_COMING_SECONDS = 0.01
OVERTIME_SECONDS = 1.5  # for a batch that still has room, while we are behind
BEHIND_US = 200_000
SENDER_CHECK_SECONDS = 5

# A character with no UTF-8, a value too large to print, a change from before the publication. It stays in the log
# whatever becomes of the row, so only a new slot gets past it.
_UNSENDABLE = (errors.DataError, errors.ProgramLimitExceeded, errors.InternalError_, errors.UndefinedObject)

_KEEPALIVE = ord("k")
_HEADER_BYTES = 25
_lsn_of = struct.Struct("!xQ").unpack_from
_sent_at = struct.Struct("!17xq").unpack_from


class PostgresSession(Session):
    def __init__(self, scope: Scope, connection: Connection, replication: Replication, owned: ExitStack) -> None:
        self._scope = scope
        self._connection = connection
        self._replication = replication
        self._owned = owned
        self._messages = Messages(connection, scope.slot)
        self._changes = Changes()
        self._history: History | None = None
        self._frames: deque[bytes] = deque()
        self._xids: set[int] = set()
        self._behind = False  # Postgres is working off a backlog, so large batches matter more than quick ones
        self._has_read = False  # the batch holds what a SELECT saw
        self._last_relation: int | None = None
        self._making_slot: Interval | None = None
        self._sender_check = Interval(SENDER_CHECK_SECONDS)

    @postgres_errors()
    def start(self, log: Log, position: bytes | None, accept_new_source: bool) -> None:
        saved = open_stored(position, Position, "The checkpoint") if position else None
        self._log = log
        self._tables = tables = Tables(log, self._connection, self._scope.mask_keys)
        self._position = resume(self._scope, self._replication, tables, saved, accept_new_source)
        self._layouts = Layouts(tables)
        self._watch = Watch(self._scope, tables, self._messages, self._position)
        self._refresher = Refresher(tables, self._messages)
        self._clearer = Clearer(tables)
        self._shortcut = Shortcut(tables)
        self._updates = Updates(tables)
        self._fan_outs = FanOuts(tables)
        self._barriers = Barriers(tables)
        outbox = self._scope.settings.outbox
        self._outbox = outbox and Sender(self._scope, outbox, tables, self._messages)
        self._owned.callback(self._refresher.close)
        self._owned.callback(self._clearer.close)

    @postgres_errors()
    def read(self) -> None:
        # A quiet stream and a dead one sound alike. But Postgres ends a sender that no longer hears from us.
        if self._sender_check.due() and not is_running(self._connection, self._replication.sender_pid):
            raise TransientError("Postgres has ended our replication connection.")
        if self._history is None:
            self._begin_streaming()
            return
        if self._position.lsn is None:
            raise TransientError("Starting again, with a new slot.")
        try:
            self._watch.step()
            if self._clearer.step(self._last_stamp()):
                return
            self._has_read = self._fan_outs.step(self._last_stamp())
            if self._outbox:
                self._has_read |= self._outbox.step(self._last_stamp())
            eager = self._refresher.step()
            self._barriers.step(self._watch.settled)
            self._take_stream(self._history, eager)
        except Gap as gap:
            self._finish_batch()
            self._position = after_gap(gap, self._position, self._tables)

    @postgres_errors()
    def position(self) -> bytes:
        self._finish_batch()
        return msgspec.json.encode(self._position)

    @postgres_errors()
    def confirm(self) -> None:
        if self._history and self._position.lsn:
            self._replication.confirm(self._position.lsn)

    def close(self) -> None:
        self._owned.close()

    def _finish_batch(self) -> None:
        """The log takes only what a SELECT can see, and only what a crash of Postgres cannot undo."""
        visibility.wait_until_visible(self._connection, self._xids)
        self._xids.clear()
        has_read, self._has_read = self._has_read, False
        if self._changes.release() | self._updates.release() | has_read:
            token = self._messages.mark()
            (flushed,) = one_row(self._connection, "SELECT pg_current_wal_flush_lsn()::text")
            self._position.witness = Witness(token, parse_lsn(flushed))

    def _begin_streaming(self) -> None:
        slot = self._scope.slot
        lsn = self._position.lsn
        if lsn is None:
            if self._making_slot is None:
                if read_slot(self._connection, slot):
                    self._replication.drop_slot(slot)
                self._replication.begin_creating_slot(slot)
                self._making_slot = Interval(10)
                self._making_slot.restart()
            if (lsn := self._replication.created_slot(IDLE_SECONDS)) is None:
                if self._making_slot.due():
                    log.info("Postgres makes the slot once the transactions that were open have ended", slot=slot)
                return
        self._replication.start(slot, self._scope.publication)
        self._history = History(self._position, lsn)
        log.info("Streaming", slot=slot)

    def _take_stream(self, history: History, eager: bool) -> None:
        deadline = time.monotonic() + IDLE_SECONDS
        frames = self._frames
        while True:
            while frames:
                if history.transaction and not self._changes.holding and self._shortcut.take(frames, history):
                    self._xids.add(history.transaction.xid)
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
            except _UNSENDABLE as error:
                raise Gap(f"Postgres cannot send a change: {reason(error)}") from None
            if not frames:
                self._behind = False
                return

    def _take(self, frame: bytes, history: History) -> bool:
        """False if the batch should end after this frame."""
        (lsn,) = _lsn_of(frame)
        if frame[0] == _KEEPALIVE:
            history.reach(lsn)
            return True
        message = pgoutput.parse(frame, _HEADER_BYTES)
        if isinstance(message, pgoutput.Relation):
            self._describe(message)
        elif isinstance(message, pgoutput.Begin):
            history.begin(message)
            self._behind = _sent_at(frame)[0] + pgoutput.POSTGRES_EPOCH_US - message.time_us > BEHIND_US
        elif isinstance(message, pgoutput.Commit):
            history.commit(message.end_lsn)
        elif message and (transaction := history.transaction):
            self._last_relation = None
            if isinstance(message, pgoutput.LogicalMessage) and not self._messages.is_ours(message):
                return True
            if history.is_new():
                self._xids.add(transaction.xid)
                return self._apply(message, (lsn, transaction.xid, transaction.time_us), history)
        return True

    def _apply(
        self, message: pgoutput.RowChange | pgoutput.Truncate | pgoutput.LogicalMessage, stamp: Stamp, history: History
    ) -> bool:
        if isinstance(message, pgoutput.RowChange):
            self._apply_change(message, stamp)
            return True
        if isinstance(message, pgoutput.Truncate):
            for captured in filter(None, map(self._layouts.captured, message.oids)):
                captured.state.clearing, captured.chunk = True, None
                captured.save()
            self._updates.note_truncate(message.oids)
            return False
        match self._messages.open(message):
            case Mark(token):
                history.saw_mark(token)
                if self._outbox:
                    self._outbox.reach(token)
                return not (self._refresher.reach(token, stamp) or self._watch.reach(token))
            case Barrier(token) if self._barriers.add(token):
                self._watch.look_again()
                return False
            case RefreshRequest(topic, keys) if topic in self._tables.by_topic:
                if keys is None:
                    self._tables.by_topic[topic].mark_stale()
                else:
                    self._tables.by_topic[topic].queue_keys([key.encode() for key in keys])
        return True

    def _apply_change(self, change: pgoutput.RowChange, stamp: Stamp) -> None:
        sent = self._layouts.columns(change.oid)
        in_document = self._updates.note(change, sent, stamp)
        in_outbox = self._outbox and self._outbox.note(change, sent, stamp)
        if layout := self._layouts.get(change.oid, xid=stamp[1]):
            self._changes.apply(layout, change, stamp)
            if not (in_document or in_outbox):
                self._shortcut.open(change.oid, layout, len(sent))

    def _describe(self, relation: pgoutput.Relation) -> None:
        """A partition is described right after its root. One that came and went unseen would leave its rows behind."""
        self._layouts.describe(relation)
        self._shortcut.close(relation.oid)
        if self._last_relation:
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

    def _last_stamp(self) -> Stamp:
        commit = self._position.commit
        return (commit.lsn, commit.xid, commit.time_us) if commit else (0, 0, time.time_ns() // 1000)
