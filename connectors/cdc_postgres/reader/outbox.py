"""The outbox."""

import base64
from contextlib import closing, suppress
from typing import NamedTuple

import msgspec
from msgspec import Raw

from cdc import CdcError, FatalError, Finding, Kind, Message, Rows, Schema
from cdc.rows import KeyText, decode_row, text_of
from cdc.stored import open_stored
from cdc_postgres.catalog.inventory import take_inventory
from cdc_postgres.catalog.types import TypeCatalog
from cdc_postgres.connection import Connection, connect, one_row, postgres_errors
from cdc_postgres.identifiers import display, quote
from cdc_postgres.reader.outbox_catch_up import CatchUpReader, SlotCopy, Undecodable, report_unsent
from cdc_postgres.reader.tables import CapturedTable, CapturedTables, ChangeOrigin, OutboxBacklog, RowEmitter
from cdc_postgres.replication import watermarks
from cdc_postgres.replication.pgoutput import RelationColumn, RowChange
from cdc_postgres.replication.slot import WalPosition, parse_lsn, read_slot
from cdc_postgres.replication.watermarks import ControlMessages
from cdc_postgres.rows import RowEncoder, UnsendableRow, Values
from cdc_postgres.scope import Scope
from cdc_postgres.selects import TableAltered, TableLocked, copy_rows, locked
from cdc_postgres.settings import OutboxSettings
from cdc_postgres.verify import TableRows

# JOINED: From a row of the outbox to its message.

ID_HEADER = "id"
_UNDECODED = "cdc.base64"


def row_of(row_format: RowEncoder, values: Values) -> bytes:
    """Its JSON. A row whose text is not UTF-8 has none, and is kept as the bytes of each value."""
    try:
        return row_format.row(values)
    except UnsendableRow:
        return msgspec.json.encode({_UNDECODED: dict(zip(row_format.names, values, strict=True))})


def message_of(
    key: bytes, row: bytes, schema: Schema, settings: OutboxSettings, scope: Scope, topic: str | None = None
) -> Message:
    """`topic` replaces the row's own. Raises `UnsendableRow`."""
    fields = decode_row(row)
    if _UNDECODED in fields:
        raise UnsendableRow("The row holds text that is not UTF-8, in a SQL_ASCII database.")
    if missing := [column for column in settings.columns.values() if column not in fields]:
        raise UnsendableRow(f"The outbox has no column '{missing[0]}'.")
    values = {role: _bytes(fields[name], schema.type_of(name).kind) for role, name in settings.columns.items()}
    if topic is None:
        topic = (values["topic"] or b"").decode(errors="replace")
    if not topic.startswith(settings.topic_prefix):
        raise UnsendableRow(f"Its topic {topic[:300]!r} does not start with the topic_prefix, {settings.topic_prefix}")
    if scope.writes(topic):
        raise UnsendableRow(f"Its topic {topic[:300]!r} is kept for the connector's events.")
    headers = {ID_HEADER: KeyText(schema)(key).encode(), **_headers(values.get("headers"))}
    return Message(topic, values["key"], values["payload"], headers)


def _bytes(value: Raw, kind: Kind) -> bytes | None:
    if (text := text_of(value, kind)) is None:
        return None
    return base64.b64decode(text) if kind == "binary" else text.encode()


def _headers(column: bytes | None) -> dict[str, bytes | None]:
    try:
        return {name: _bytes(value, "text") for name, value in decode_row(column or b"{}").items()}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise UnsendableRow("Its headers are not a JSON object.") from None


# JOINED: Sends the outbox's inserts in the batch's Kafka transaction, and so once and in commit order.

MAX_BACKLOG_BYTES = 64 << 20  # in memory. It must fit one Kafka transaction, since a crash loses its snapshot.

_MAYBE_COPIED = (
    "Its transaction also ran DDL, and may have created the table, so it may be a copy of a message that was sent. "
    "`cdc dlq retry` sends it, and `cdc dlq dismiss` does not."
)


class _CachedOutlet(NamedTuple):
    captured: CapturedTable
    sent: list[RelationColumn]
    outlet: RowEmitter


class OutboxSender:
    def __init__(
        self,
        scope: Scope,
        settings: OutboxSettings,
        tables: CapturedTables,
        messages: ControlMessages,
        position: WalPosition,
    ) -> None:
        self._scope = scope
        self._settings = settings
        self._tables = tables
        self._messages = messages
        self._cached: _CachedOutlet | None = None
        self._writers: list[int] | None = None
        self._catch_up = CatchUpReader(scope, settings.table, tables, messages, position)

    @property
    def is_behind(self) -> bool:
        """Whether the stream has passed messages that are yet to be sent."""
        return self._catch_up.is_behind

    def confirmable(self, lsn: int) -> int:
        """How far the slot may be confirmed, with the stream at `lsn`."""
        catch_up = self._catch_up.under_way
        return min(lsn, catch_up.lsn) if catch_up else lsn

    def note(self, change: RowChange, sent: list[RelationColumn], stamp: ChangeOrigin) -> bool:
        """False if the table is not the outbox."""
        captured = self._captured
        if not (captured and change.oid == captured.table.oid):
            return False
        state, xid = captured.state, stamp[1]
        in_backlog = state.backlog_due or (
            state.backlog and not watermarks.still_running(state.backlog.snapshot, [xid])
        )
        catch_up = self._catch_up.under_way
        if change.is_insert and change.new and not in_backlog and (catch_up is None or xid == catch_up.streamed_xid):
            self._send(captured, self._outlet(captured, sent), change.new, stamp)
        return True

    def reach(self, token: str) -> None:
        """The stream has come to a mark."""
        self._catch_up.reach(token)
        if (captured := self._captured) and captured.state.backlog and captured.state.backlog.mark == token:
            captured.state.backlog = None
            captured.save()

    def step(self, stamp: ChangeOrigin) -> bool:
        """Between batches: send what is read and not streamed. True if anything was read."""
        has_read = False
        if captured := self._captured:
            if captured.state.keys:  # anyone can ask for a refresh of any key, and no message may be sent twice
                captured.state.keys = []
                captured.save()
            if captured.state.backlog_due:
                with suppress(TableLocked, TableAltered):  # the next step tries again
                    has_read = self._send_backlog(captured, stamp)
        for insert in self._catch_up.step():
            captured = self._tables.by_topic[self._scope.outbox_topic]
            doubt = _MAYBE_COPIED if insert.with_ddl or insert.xid == self._catch_up.creator else None
            outlet = self._outlet(captured, insert.columns)
            self._send(captured, outlet, insert.values, (insert.lsn, insert.xid, stamp[2]), doubt)
        return has_read

    def finish_batch(self) -> None:
        self._catch_up.require_same_table()

    def close(self) -> None:
        self._catch_up.close()

    @property
    def _captured(self) -> CapturedTable | None:
        captured = self._tables.by_topic.get(self._scope.outbox_topic)
        return captured if captured and captured.state.streams else None

    def _outlet(self, captured: CapturedTable, sent: list[RelationColumn]) -> RowEmitter:
        """For the columns as they were at the insert: its row may be gone, and no refresh can make up for it."""
        cached = self._cached
        if cached is None or cached.captured is not captured or (cached.sent is not sent and cached.sent != sent):
            tables, names = self._tables, [column.name for column in sent]
            key = captured.table.key
            if not set(key) <= set(names):
                key = tuple(column.name for column in sent if column.in_identity) or (names[0],)
            row_format = tables.formats.as_sent(tables.connection, captured.table, sent, key)
            cached = self._cached = _CachedOutlet(captured, sent, captured.outlet_for(row_format))
        return cached.outlet

    def _send(
        self,
        captured: CapturedTable,
        outlet: RowEmitter,
        values: Values,
        stamp: ChangeOrigin,
        reason: str | None = None,
    ) -> None:
        """A row that is not sent is kept whole, since the application may have deleted it. A `reason` holds it back."""
        log, row_format = self._tables.log, outlet.format
        key, schema = row_format.key(values), row_format.schema
        if outlet.emitter.is_rejected(key):
            log.keeper(schema, captured.source).note_reuse(key, *stamp)
        try:
            reason = reason or log.send(
                message_of(key, row_of(row_format, values), schema, self._settings, self._scope)
            )
        except UnsendableRow as unsendable:
            reason = str(unsendable)
        if reason is not None:
            row = row_of(row_format, self._kept(row_format, values))
            log.keeper(schema, captured.source).keep(key, row, reason, *stamp)

    def _kept(self, row_format: RowEncoder, values: Values) -> Values:
        """If `tables` hides any column, only those of the message are kept, so that no rename can uncover it."""
        rules = self._scope.rules(*self._settings.table)
        if not (rules and rules.hides):
            return values
        shown = {*row_format.key_names, *self._settings.columns.values()}
        return [value if name in shown else None for name, value in zip(row_format.names, values, strict=True)]

    def _send_backlog(self, captured: CapturedTable, stamp: ChangeOrigin) -> bool:
        if self._settings.existing_rows == "skip":
            captured.state.backlog_due = False
            captured.save()
            return False
        connection, table, row_format = self._tables.connection, captured.table, captured.format
        if self._writers is None:
            self._writers = watermarks.writers(connection, table.oids)
        if watermarks.unfinished(connection, self._writers):  # what they wrote before it was published is in no stream
            return False
        columns, order = (", ".join(map(quote, names)) for names in (row_format.names, table.key))
        with locked(connection, [table]):
            snapshot = watermarks.current_snapshot(connection)
            query = f"SELECT {columns} FROM {table.sql_name} ORDER BY {order}"
            rows, whole = copy_rows(connection, query, MAX_BACKLOG_BYTES)
        if not whole:
            report_unsent(captured, self._tables, "The outbox held too many rows at its start, so none was sent.")
        for values in rows if whole else ():
            self._send(captured, captured.outlet, values, stamp)
        captured.state.backlog_due, captured.state.backlog = False, OutboxBacklog(snapshot, self._messages.mark())
        captured.save()
        return True


# JOINED: The outbox as `check`, `dlq retry` and `destroy` use it, outside any reader.

_PARTITIONS = """
    SELECT nspname, relname
      FROM pg_partition_tree(to_regclass(%s)) JOIN pg_class c ON c.oid = relid
      JOIN pg_namespace n ON n.oid = relnamespace
"""


class PostgresOutbox:
    """Implements `cdc.Outbox`."""

    def __init__(self, scope: Scope, settings: OutboxSettings) -> None:
        self._scope = scope
        self._settings = settings

    def check_first_start(self) -> list[Finding]:
        if self._settings.existing_rows:
            return []
        at, name = ("outbox", "table"), quote(*self._settings.table)
        try:
            with postgres_errors(), connect(self._scope) as connection:
                connection.execute("SET lock_timeout = '10s'")
                if not one_row(connection, f"SELECT EXISTS (SELECT FROM {name})")[0]:
                    return []
        except CdcError as error:
            return [Finding.of(error, at)]
        problem = f"The outbox {display(*self._settings.table)} already holds rows, which may have been delivered."
        remedy = "Say what its first start does with them: `existing_rows: send` or `existing_rows: skip`."
        return [Finding(problem, remedy, at)]

    def message_of(self, key: bytes, row: bytes, schema: Schema, topic: str | None) -> Message | str:
        try:
            return message_of(key, row, schema, self._settings, self._scope, topic)
        except UnsendableRow as unsendable:
            return str(unsendable)

    def rows(self) -> Rows | None:
        with postgres_errors(), connect(self._scope) as connection:
            table = take_inventory(connection, self._scope, TypeCatalog(connection)).tables.get(
                self._scope.outbox_topic
            )
        return TableRows(self._scope, table) if table else None

    def holds_unsent(self, position: bytes | None) -> bool:
        with postgres_errors(), connect(self._scope) as connection:
            slot = read_slot(connection, self._scope.slot)
            if slot is None or slot.lost:
                return False
            saved = open_stored(position, WalPosition, "The checkpoint") if position else None
            ControlMessages(connection, self._scope.slot).mark()  # which flushes the asynchronous commits before it
            end = parse_lsn(one_row(connection, "SELECT pg_current_wal_flush_lsn()::text")[0])
            names = self._names(connection, saved)
            try:
                with closing(SlotCopy(self._scope, _sent_up_to(saved) if saved else 0)) as copy:
                    while copy.lsn < end:
                        if copy.read(names, end):
                            return True
            except Undecodable as obstacle:
                raise FatalError(f"Postgres does not read a copy of the slot: {obstacle}.") from None
        return False

    def _names(self, connection: Connection, saved: WalPosition | None) -> list[tuple[str, str]]:
        names = {self._settings.table, *connection.execute(_PARTITIONS, [quote(*self._settings.table)])}
        if known := saved and saved.outbox:
            names |= {known.name, *(known.catch_up.names if known.catch_up else ())}
        return sorted(names)


def _sent_up_to(position: WalPosition) -> int:
    """All messages that committed before this are in Kafka, though the slot may not have heard so."""
    commit, catch_up = position.commit, position.outbox.catch_up if position.outbox else None
    if commit and position.changes_done is not None:
        streamed = commit.lsn
    else:
        streamed = max(position.lsn or 0, commit.lsn + 1 if commit else 0)
    return min(streamed, catch_up.lsn) if catch_up else streamed
