"""Sends the outbox's inserts in the batch's Kafka transaction, and so once and in commit order."""

from contextlib import suppress
from typing import NamedTuple

from cdc_postgres.identifiers import quote
from cdc_postgres.outbox.messages import message_of
from cdc_postgres.outbox.resuming import report_unsent
from cdc_postgres.outbox.settings import OutboxSettings
from cdc_postgres.reading.captured import Captured, Outlet, Stamp, Tables
from cdc_postgres.reading.queries import Altered, Locked, copy_rows, locked
from cdc_postgres.reading.selects import MAX_KEYS
from cdc_postgres.reading.state import Backlog
from cdc_postgres.scope import Scope
from cdc_postgres.stream import visibility
from cdc_postgres.stream.messages import Messages
from cdc_postgres.stream.pgoutput import RelationColumn, RowChange
from cdc_postgres.values.rows import RowFormat, Unsendable, Values

MAX_BACKLOG_BYTES = 64 << 20  # in memory. It must fit one Kafka transaction, since a crash loses its snapshot.


class _CachedOutlet(NamedTuple):
    captured: Captured
    sent: list[RelationColumn]
    outlet: Outlet


class OutboxSender:
    def __init__(self, scope: Scope, settings: OutboxSettings, tables: Tables, messages: Messages) -> None:
        self._scope = scope
        self._settings = settings
        self._tables = tables
        self._messages = messages
        self._cached: _CachedOutlet | None = None
        self._writers: list[int] | None = None

    def note(self, change: RowChange, sent: list[RelationColumn], stamp: Stamp) -> bool:
        """False if the table is not the outbox."""
        captured = self._captured
        if not (captured and change.oid == captured.table.oid):
            return False
        state, xid = captured.state, stamp[1]
        in_backlog = state.backlog_due or (
            state.backlog and not visibility.still_running(state.backlog.snapshot, [xid])
        )
        if change.is_insert and change.new and not in_backlog:
            outlet = self._outlet(captured, sent)
            self._send(outlet, outlet.format.key(change.new), change.new, stamp)
        return True

    def reach(self, token: str) -> None:
        """The stream has come to a mark."""
        if (captured := self._captured) and captured.state.backlog and captured.state.backlog.mark == token:
            captured.state.backlog = None
            captured.save()

    def step(self, stamp: Stamp) -> bool:
        """Between batches: send what is read and not streamed. True if anything was read."""
        if captured := self._captured:
            with suppress(Locked, Altered):  # the next step tries again
                if captured.state.backlog_due:
                    return self._send_backlog(captured, stamp)
                if captured.state.keys:
                    return self._retry(captured, stamp)
        return False

    @property
    def _captured(self) -> Captured | None:
        captured = self._tables.by_topic.get(self._scope.outbox_topic)
        return captured if captured and captured.state.streams else None

    def _outlet(self, captured: Captured, sent: list[RelationColumn]) -> Outlet:
        """For the columns as they were at the insert: its row may be gone, and no refresh can make up for it."""
        if self._cached is None or self._cached.captured is not captured or self._cached.sent is not sent:
            tables, names = self._tables, [column.name for column in sent]
            key = captured.table.key
            if not set(key) <= set(names):
                key = tuple(column.name for column in sent if column.in_identity) or (names[0],)
            row_format = tables.formats.as_sent(tables.connection, captured.table, sent, key)
            self._cached = _CachedOutlet(captured, sent, captured.outlet_for(row_format))
        return self._cached.outlet

    def _send(self, outlet: Outlet, key: bytes, values: Values, stamp: Stamp) -> bool:
        """A row that cannot be sent is kept on the outbox's own topic, since the application may have deleted it."""
        try:
            row = outlet.format.row(values)
            reason = self._tables.log.send(message_of(key, row, outlet.format.schema, self._settings, self._scope))
        except Unsendable as unsendable:
            reason = str(unsendable)
        if reason is not None:
            outlet.put(b"c", key, None, self._kept(outlet.format, values), stamp)
            outlet.emitter.reject(key, reason)
        return reason is None

    def _kept(self, row_format: RowFormat, values: Values) -> Values:
        """If `tables` hides any column, only those of the message are kept, so that no rename can uncover it."""
        rules = self._scope.rules(*self._settings.table)
        if not (rules and rules.hides):
            return values
        shown = {*row_format.key_names, *self._settings.columns.values()}
        return [value if name in shown else None for name, value in zip(row_format.names, values, strict=True)]

    def _retry(self, captured: Captured, stamp: Stamp) -> bool:
        """Only rows that were dead-lettered: anyone can ask for any key, and none may be sent twice."""
        asked = [key.encode() for key in captured.state.keys[:MAX_KEYS]]
        outlet, rows = captured.outlet, captured.selects.by_keys(asked)
        for key, values in rows.items():
            if not outlet.emitter.is_rejected(key):
                continue
            if values is None:
                outlet.emitter.clear(key)
            elif self._send(outlet, key, values, stamp):
                outlet.put(b"d", key, None, None, stamp)
        captured.state.keys = [key for key in captured.state.keys if key.encode() not in rows]
        captured.save()
        return True

    def _send_backlog(self, captured: Captured, stamp: Stamp) -> bool:
        connection, table, row_format = self._tables.connection, captured.table, captured.format
        if self._writers is None:
            self._writers = visibility.writers(connection, table.oids)
        if visibility.unfinished(connection, self._writers):  # what they wrote before it was published is in no stream
            return False
        columns, order = (", ".join(map(quote, names)) for names in (row_format.names, table.key))
        with locked(connection, [table]):
            snapshot = visibility.current_snapshot(connection)
            query = f"SELECT {columns} FROM {table.sql_name} ORDER BY {order}"
            rows, whole = copy_rows(connection, query, MAX_BACKLOG_BYTES)
        if not whole:
            report_unsent(captured, self._tables, "The outbox held too many rows at its start, so none was sent.")
        for values in rows if whole else ():
            self._send(captured.outlet, row_format.key(values), values, stamp)
        captured.state.backlog_due, captured.state.backlog = False, Backlog(snapshot, self._messages.mark())
        captured.save()
        return True
