"""The outbox: sends a table's inserts as messages in the batch's Kafka transaction, and so once and in commit order."""

import base64
from contextlib import closing, suppress

import msgspec
from msgspec import Raw

from cdc import CdcError, FatalError, Finding, Kind, Message, Rows, Schema
from cdc.rows import KeyText, decode_row, text_of
from cdc_postgres.catalog.inventory import take_inventory
from cdc_postgres.catalog.types import TypeCatalog
from cdc_postgres.connection import connected
from cdc_postgres.identifiers import display, quote
from cdc_postgres.reader.outbox_catch_up import CatchUpReader, SlotCopy, Undecodable, report_unsent
from cdc_postgres.reader.state import OutboxBacklog, WalLocation
from cdc_postgres.reader.tables import CapturedTable, CapturedTables, RowEmitter
from cdc_postgres.replication.pgoutput import RelationColumn, RowChange
from cdc_postgres.replication.slot import WalPosition, flushed_lsn, read_slot
from cdc_postgres.replication.watermarks import (
    ControlMessages,
    current_snapshot,
    open_writers,
    still_running,
    unfinished,
)
from cdc_postgres.rows import RowEncoder, Values
from cdc_postgres.scope import Scope
from cdc_postgres.selects import TableUnreadable, copy_rows, locked
from cdc_postgres.settings import OutboxSettings
from cdc_postgres.verify.tables import RowConnections, TableRows

MAX_BACKLOG_BYTES = 64 << 20  # in memory. It must fit one Kafka transaction, since a crash loses its snapshot.

_ID_HEADER = "id"
_UNDECODED = "cdc.base64"
_MAYBE_COPIED = (
    "Its transaction also ran DDL, and may have created the table, so it may be a copy of a message that was sent. "
    "`cdc dlq retry` sends it, and `cdc dlq dismiss` does not."
)
_PARTITIONS = """
    SELECT nspname, relname
      FROM pg_partition_tree(to_regclass(%s)) JOIN pg_class c ON c.oid = relid
      JOIN pg_namespace n ON n.oid = relnamespace
"""


class OutboxSender:
    """Sends the outbox's rows within a reader, and dead-letters those that cannot be sent."""

    def __init__(self, tables: CapturedTables, settings: OutboxSettings, position: WalPosition) -> None:
        self.catch_up = CatchUpReader(tables, settings.table, position)
        self._tables = tables
        self._scope = tables.scope
        self._settings = settings
        self._outbox = PostgresOutbox(tables.scope, settings)
        self._last_emitter: tuple[CapturedTable, list[RelationColumn], RowEmitter] | None = None
        self._writers: list[int] | None = None

    def note(self, change: RowChange, sent: list[RelationColumn], wal: WalLocation) -> bool:
        """Sends an insert, unless the backlog or the catch-up has it. False if the table is not the outbox."""
        captured = self._captured
        if not (captured and change.oid == captured.table.oid):
            return False
        state, xid, catch_up = captured.state, wal[1], self.catch_up.progress
        in_backlog = state.backlog_due or (state.backlog and not still_running(state.backlog.snapshot, [xid]))
        if change.is_insert and change.new and not in_backlog and (catch_up is None or xid == catch_up.streamed_xid):
            self._send(captured, self._emitter(captured, sent), change.new, wal)
        return True

    def on_watermark(self, watermark: str) -> None:
        self.catch_up.on_watermark(watermark)
        if (captured := self._captured) and captured.state.backlog and captured.state.backlog.watermark == watermark:
            captured.state.backlog = None
            captured.save()

    def step(self, wal: WalLocation) -> bool:
        """Between batches: sends the backlog, and what the catch-up has read. True if anything was read."""
        has_selected = False
        if captured := self._captured:
            if captured.state.keys:  # anyone can ask for a refresh of any key, and no message may be sent twice
                captured.state.keys = []
                captured.save()
            if captured.state.backlog_due:
                with suppress(TableUnreadable):  # the next step tries again
                    has_selected = self._send_backlog(captured, wal)
        for insert in self.catch_up.step():
            captured = self._tables.by_topic[self._scope.outbox_topic]
            doubt = _MAYBE_COPIED if insert.with_ddl else ""
            emitter = self._emitter(captured, insert.columns)
            self._send(captured, emitter, insert.values, (insert.lsn, insert.xid, wal[2]), doubt)
        return has_selected

    @property
    def _captured(self) -> CapturedTable | None:
        captured = self._tables.by_topic.get(self._scope.outbox_topic)
        return captured if captured and captured.state.is_live else None

    def _emitter(self, captured: CapturedTable, sent: list[RelationColumn]) -> RowEmitter:
        """Returns an emitter for the columns as they were at the insert, since the row may be gone by now."""
        if self._last_emitter is None or self._last_emitter[:2] != (captured, sent):
            names, key = [column.name for column in sent], captured.table.key
            if not set(key) <= set(names):
                key = tuple(column.name for column in sent if column.in_identity) or (names[0],)
            encoder = self._tables.encoders.as_sent(captured.table, sent, key)
            self._last_emitter = captured, sent, captured.emitter_for(encoder)
        return self._last_emitter[2]

    def _send(
        self, captured: CapturedTable, emitter: RowEmitter, values: Values, wal: WalLocation, doubt: str = ""
    ) -> None:
        """A row that is not sent is kept whole, since the application may have deleted it. A `doubt` holds it back."""
        writer, encoder = self._tables.writer, emitter.encoder
        key, schema = encoder.key(values), encoder.schema
        if emitter.events.is_rejected(key):
            writer.unsent_rows(schema, captured.source).note_reuse(key, *wal)
        message = doubt or self._outbox.message_of(key, _row_of(encoder, values), schema, None)
        if (reason := message if isinstance(message, str) else writer.send(message)) is not None:
            row = _row_of(encoder, self._kept(encoder, values))
            writer.unsent_rows(schema, captured.source).keep(key, row, reason, *wal)

    def _kept(self, encoder: RowEncoder, values: Values) -> Values:
        """If `tables` hides any column, only those of the message are kept, so that no rename can uncover it."""
        rules = self._scope.rules(*self._settings.table)
        if not (rules and rules.hides):
            return values
        shown = {*encoder.key_names, *self._settings.columns.values()}
        return [value if name in shown else None for name, value in zip(encoder.names, values, strict=True)]

    def _send_backlog(self, captured: CapturedTable, wal: WalLocation) -> bool:
        if self._settings.existing_rows == "skip":
            captured.state.backlog_due = False
            captured.save()
            return False
        connection, table, encoder = self._tables.connection, captured.table, captured.encoder
        if self._writers is None:
            self._writers = open_writers(connection, table.oids)
        if unfinished(connection, self._writers):  # the slot lacks what they wrote before it was published
            return False
        columns, order = (", ".join(map(quote, names)) for names in (encoder.names, table.key))
        with locked(connection, [table]):
            snapshot = current_snapshot(connection)
            query = f"SELECT {columns} FROM {table.sql_name} ORDER BY {order}"
            rows, whole = copy_rows(connection, query, MAX_BACKLOG_BYTES)
        if not whole:
            report_unsent(captured, self._tables, "The outbox held too many rows at its start, so none was sent.")
        for values in rows if whole else ():
            self._send(captured, captured.emitter, values, wal)
        captured.state.backlog_due = False
        captured.state.backlog = OutboxBacklog(snapshot, self._tables.control.write_watermark())
        captured.save()
        return True


class PostgresOutbox:
    """Implements `cdc.Outbox`: makes a row's message, and serves `check`, `dlq retry` and `destroy`."""

    def __init__(self, scope: Scope, settings: OutboxSettings) -> None:
        self._scope = scope
        self._settings = settings

    def check_first_start(self) -> list[Finding]:
        if self._settings.existing_rows:
            return []
        at, name = ("outbox", "table"), quote(*self._settings.table)
        try:
            with connected(self._scope) as connection:
                connection.execute("SET lock_timeout = '10s'")
                if not connection.one_row(f"SELECT EXISTS (SELECT FROM {name})")[0]:
                    return []
        except CdcError as error:
            return [Finding.of(error, at)]
        problem = f"The outbox {display(*self._settings.table)} already holds rows, which may have been delivered."
        remedy = "Say what its first start does with them: `existing_rows: send` or `existing_rows: skip`."
        return [Finding(problem, remedy, at)]

    def message_of(self, key: bytes, row: bytes, schema: Schema, topic: str | None) -> Message | str:
        """A row's message, or why it can have none. `topic` replaces the row's own."""
        fields, columns = decode_row(row), self._settings.columns
        if _UNDECODED in fields:
            return "The row holds text that is not UTF-8, in a SQL_ASCII database."
        if missing := [column for column in columns.values() if column not in fields]:
            return f"The outbox has no column '{missing[0]}'."
        values = {role: _bytes(fields[name], schema.type_of(name).kind) for role, name in columns.items()}
        if topic is None:
            topic = (values["topic"] or b"").decode(errors="replace")
        if not topic.startswith(self._settings.topic_prefix):
            return f"Its topic {topic[:300]!r} does not start with the topic_prefix, {self._settings.topic_prefix}"
        if self._scope.writes(topic):
            return f"Its topic {topic[:300]!r} is kept for the connector's events."
        try:
            given = decode_row(values.get("headers") or b"{}")
            headers = {name: _bytes(value, "text") for name, value in given.items()}
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return "Its headers are not a JSON object."
        return Message(topic, values["key"], values["payload"], {_ID_HEADER: KeyText(schema)(key).encode(), **headers})

    def rows(self) -> Rows | None:
        with connected(self._scope) as connection:
            table = take_inventory(self._scope, TypeCatalog(connection)).tables.get(self._scope.outbox_topic)
        return TableRows(RowConnections(self._scope), table) if table else None

    def holds_unsent(self, position: bytes | None) -> bool:
        with connected(self._scope) as connection:
            slot = read_slot(connection, self._scope.slot)
            if slot is None or slot.lost:
                return False
            saved = WalPosition.decode(position) if position else None
            ControlMessages(connection, self._scope.slot).write_watermark()  # which flushes asynchronous commits
            end = flushed_lsn(connection)
            names = {self._settings.table, *connection.execute(_PARTITIONS, [quote(*self._settings.table)])}
            if known := saved and saved.outbox:
                names |= {known.name, *(known.catch_up.names if known.catch_up else ())}
            try:
                with closing(SlotCopy(self._scope, _sent_up_to(saved) if saved else 0)) as copy:
                    while copy.lsn < end:
                        if copy.read(sorted(names), end):
                            return True
            except Undecodable as obstacle:
                raise FatalError(f"Postgres does not read a copy of the slot: {obstacle}.") from None
        return False


def _row_of(encoder: RowEncoder, values: Values) -> bytes:
    """A row's JSON. A row whose text is not UTF-8 has none, and is kept as the bytes of each value."""
    if row := encoder.row_or_none(values):
        return row
    return msgspec.json.encode({_UNDECODED: dict(zip(encoder.names, values, strict=True))})


def _bytes(value: Raw, kind: Kind) -> bytes | None:
    if (text := text_of(value, kind)) is None:
        return None
    return base64.b64decode(text) if kind == "binary" else text.encode()


def _sent_up_to(position: WalPosition) -> int:
    """All messages that committed before this are in Kafka, though the slot may not have heard so."""
    commit, catch_up = position.commit, position.outbox.catch_up if position.outbox else None
    sent = commit.lsn if commit and position.changes_done is not None else position.next_commit_lsn
    return min(sent, catch_up.lsn) if catch_up else sent
