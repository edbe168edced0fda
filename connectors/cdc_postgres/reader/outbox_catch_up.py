"""Reads the outbox's inserts from a copy of the slot."""

import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import msgspec
import psycopg
import structlog

from cdc import CdcError, TransientError
from cdc.retry import Interval
from cdc_postgres.catalog import tables as relations
from cdc_postgres.catalog.publication import PUBLISHES_SCHEMAS, Publication
from cdc_postgres.catalog.tables import SourceTable
from cdc_postgres.connection import WatchedConnection, backend_pid, connect, one_row, reason, transfer_encoding
from cdc_postgres.identifiers import display
from cdc_postgres.reader.tables import CapturedTable, CapturedTables, TableState
from cdc_postgres.replication import watermarks
from cdc_postgres.replication.pgoutput import RelationColumn, Tuple
from cdc_postgres.replication.slot import OutboxCatchUp, OutboxPosition, WalPosition, parse_lsn
from cdc_postgres.replication.watermarks import ControlMessages
from cdc_postgres.scope import Scope

# JOINED: Reads a table's inserts from a temporary copy of the slot, whether or not the table was published.
# JOINED:
# JOINED: The copy uses Postgres's own plugin test_decoding, which knows no publication and names each table as it was

# Of all tables, in one query. Postgres ends it only between transactions.
PAGE_CHANGES = 50_000
PAGE_WAL_BYTES = 32 << 20

_COPY = "SELECT pg_copy_logical_replication_slot(%s, %s, true, 'test_decoding')"
_ADVANCE = """
    SELECT pg_replication_slot_advance(slot_name, '0/0'::pg_lsn + %(lsn)s::numeric) FROM pg_replication_slots
     WHERE slot_name = %(slot)s AND confirmed_flush_lsn < '0/0'::pg_lsn + %(lsn)s::numeric
"""
_PLACE = "SELECT confirmed_flush_lsn::text FROM pg_replication_slots WHERE slot_name = %s"
# Other tables' rows stay in the server.
_INSERTS = """
    SELECT lsn::text, xid::text::int8, convert(substr(data, length(prefix) + 1), getdatabaseencoding(), %(encoding)s)
      FROM pg_logical_slot_get_binary_changes(%(slot)s, '0/0'::pg_lsn + %(end)s::numeric, %(most)s::int,
                                              'skip-empty-xacts', 'on') WITH ORDINALITY
      JOIN (SELECT convert_to(format('table %%I.%%I: INSERT:', schema, name), getdatabaseencoding()) AS prefix
              FROM unnest(%(schemas)s::text[], %(names)s::text[]) t (schema, name)) p
        ON substr(data, 1, length(prefix)) = prefix
     ORDER BY ordinality
"""
_TYPE = "SELECT coalesce(to_regtype(%s), 'text')::oid"
_WORKING = """
    SELECT 1 FROM pg_stat_activity WHERE pid = %s AND state = 'active' AND wait_event_type IS DISTINCT FROM 'Client'
"""

# SQLSTATEs: a lost connection, a deadlock, a full disk or memory, a lock that is held, a cancel or a shutdown.
_TRANSIENT = ("08", "40", "53100", "53200", "55P03", "57")

_QUOTED = rb'"(?:[^"]++|"")*+"'
_COLUMN = re.compile(rb" (%b|\w+)\[((?:%b|[^\"\[\]]|\[\])+)\]:(B?'(?:[^']++|'')*+'|[^ ]+)" % (_QUOTED, _QUOTED))
# Nothing else in decoding shows DDL. These lines of Postgres's are never translated, and give the top-level id first.
_CHANGED_CATALOG = re.compile(r"found (?:top level |sub)transaction (\d+)\S* with catalog changes")
_WORDS = {b"null": None, b"true": b"t", b"false": b"f"}


class Undecodable(Exception):
    """Postgres will not read the copy: it lacks the plugin or a free slot, for instance."""


class DecodedInsert(NamedTuple):
    lsn: int
    xid: int
    columns: list[RelationColumn]
    values: Tuple
    with_ddl: bool  # its transaction changed the catalog, and so may have created the table


def parse_columns(text: bytes) -> list[tuple[str, str, bytes | None]]:
    """Each column's name, its type, and Postgres's text for its value, from ` id[integer]:7 note[text]:'a'`."""
    columns, at = [], 0
    while at < len(text):
        if not (found := _COLUMN.match(text, at)):
            raise Undecodable("test_decoding wrote a row in a form that is not known")
        name, declared, value = found.groups()
        name = name[1:-1].replace(b'""', b'"') if name.startswith(b'"') else name
        value = (
            value.removeprefix(b"B")[1:-1].replace(b"''", b"'") if value.endswith(b"'") else _WORDS.get(value, value)
        )
        columns.append((name.decode(errors="replace"), declared.decode(errors="replace"), value))
        at = found.end()
    return columns


def _is_working(scope: Scope, pid: int) -> bool:
    try:
        with connect(scope) as connection:
            return bool(connection.execute(_WORKING, [pid]).fetchone())
    except (CdcError, psycopg.Error):
        return False


class SlotCopy:
    """All that committed before `lsn` has been read. Any method may raise `Undecodable`."""

    def __init__(self, scope: Scope, lsn: int) -> None:
        self._connection = connect(scope)  # of its own, since any error in a session drops its temporary slots
        self._slot = f"{scope.slot[:45]}_copy_{secrets.token_hex(4)}"
        self._types: dict[str, int] = {}
        self._with_ddl: set[int] = set()
        self._connection.add_notice_handler(self._note_ddl)
        assert isinstance(self._connection, WatchedConnection)
        try:
            with self._errors():
                self._connection.is_working = partial(_is_working, scope, backend_pid(self._connection))
                self._connection.execute("SET statement_timeout = 0")  # a page holds a whole transaction, of any size
                self._connection.execute(_COPY, [scope.slot, self._slot])
                self._connection.execute(_ADVANCE, {"slot": self._slot, "lsn": lsn})
                self._connection.execute("SET client_min_messages = debug2")
                self.lsn = self._place()
        except BaseException:
            self.close()
            raise

    def read(self, names: Sequence[tuple[str, str]], end: int) -> list[DecodedInsert]:
        """The next inserts into tables of these names, in commit order, towards `end`, which is a record's end."""
        page = {
            "slot": self._slot,
            "end": min(end, self.lsn + PAGE_WAL_BYTES),
            "most": PAGE_CHANGES,
            "schemas": [schema for schema, _ in names],
            "names": [name for _, name in names],
            "encoding": transfer_encoding(self._connection),
        }
        inserts = []
        self._with_ddl.clear()
        with self._errors():
            for lsn, xid, text in self._connection.execute(_INSERTS, page, binary=True).fetchall():
                parsed = parse_columns(text)
                columns = [RelationColumn(name, self._type(declared), -1, False) for name, declared, _ in parsed]
                values = [value for _, _, value in parsed]
                inserts.append(DecodedInsert(parse_lsn(lsn), xid, columns, values, xid in self._with_ddl))
            self.lsn = self._place()
        return inserts

    def close(self) -> None:
        self._connection.close()

    def _note_ddl(self, notice: psycopg.errors.Diagnostic) -> None:
        if found := _CHANGED_CATALOG.match(notice.message_primary or ""):
            self._with_ddl.add(int(found[1]))

    def _place(self) -> int:
        return parse_lsn(one_row(self._connection, _PLACE, self._slot)[0])

    def _type(self, declared: str) -> int:
        if declared not in self._types:
            self._types[declared] = one_row(self._connection, _TYPE, declared)[0]
        return self._types[declared]

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            if self._connection.closed or (error.sqlstate or "").startswith(_TRANSIENT):
                raise
            raise Undecodable(reason(error)) from None


# JOINED: Decides how an outbox goes on when its table is described anew. A refresh would send its messages twice.

log = structlog.get_logger()

BROKEN = "The stream from the outbox was broken, so some of its rows may not be sent."


def follow_outbox(tables: CapturedTables, table: SourceTable) -> None:
    former = tables.by_topic.get(table.topic)
    if former is None and tables.log.schema(table.topic) is None:
        tables.replace(TableState(table, backlog_due=True)).announce()
        return
    old = former.state if former else TableState(table, suspended=True)  # the checkpoint was lost
    # After a break its mark never comes, and its snapshot would pass for newer than the messages of another server.
    backlog = old.backlog if old.streams else None
    captured = tables.replace(TableState(table, backlog_due=old.backlog_due, backlog=backlog))
    captured.announce()
    # What is written to an unlogged table is in no WAL. SET UNLOGGED rewrites it, and needs it out of the publication.
    was = old.table
    maybe_unlogged = was.oid == table.oid and was.storage != table.storage and was.membership != table.membership
    if (old.suspended or maybe_unlogged) and not old.backlog_due:
        report_unsent(captured, tables, BROKEN)


def report_unsent(captured: CapturedTable, tables: CapturedTables, problem: str) -> None:
    """As a dead letter, which stands until someone has seen it."""
    log.error(problem, table=captured.table.label)
    remedy = "Insert again those that consumers lack. Then end this letter with `cdc dlq dismiss`."
    emitter = tables.log.emitter(captured.table.topic, captured.source)
    emitter.reject(msgspec.json.encode({"after_version": tables.log.version}), f"{problem} {remedy}")


# JOINED: Keeps the outbox's messages coming while the stream lacks them, as after its table was swapped for a copy.
# JOINED:
# JOINED: A batch commits only if the outbox is still the same table, published as before. So when it is not, the check
# JOINED: lies before the change, and the slot still holds all that followed. From there messages come from a copy of t
# JOINED: until the stream carries the table again and the copy has come as far.

PAGE_SECONDS = 0.2  # between two reads of the copy, once it has caught up

# The row type is renamed with its table, and no GRANT, TRUNCATE or VACUUM touches it.
_HOLDER = """
    SELECT c.oid, concat(c.oid, ' ', t.xmin, ' ', p.xmin, ' ', r.oid, ' ', {schema_entry}),
           c.relkind = 'r' AND c.relpersistence = 'p',
           (SELECT min(xmin::text)::int8 FROM pg_depend
             WHERE classid = 'pg_class'::regclass AND objid = c.oid AND refclassid = 'pg_namespace'::regclass)
      FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace JOIN pg_type t ON t.oid = c.reltype
      LEFT JOIN pg_publication p ON p.pubname = %s
      LEFT JOIN pg_publication_rel r ON r.prpubid = p.oid AND r.prrelid = c.oid
     WHERE n.nspname = %s AND c.relname = %s
"""
_SCHEMA_ENTRY = "(SELECT oid FROM pg_publication_namespace WHERE pnpubid = p.oid AND pnnspid = n.oid)"
_NOT_PLAIN = "the table is partitioned or unlogged"


class _Holder(NamedTuple):
    """The table that has the outbox's name now, if any."""

    oid: int = 0
    stamp: str = ""
    plain: bool = True  # its inserts are in the WAL, under its own name
    creator: int | None = None  # the transaction that made it


class _Handover:
    """The way back to the stream, which lacks what a transaction wrote before the table was published."""

    def __init__(self, stamp: str, writers: list[int]) -> None:
        self.stamp = stamp
        self.writers = writers
        self.mark: str | None = None  # written once those have ended
        self.reached = False


class CatchUpReader:
    def __init__(
        self,
        scope: Scope,
        name: tuple[str, str],
        tables: CapturedTables,
        messages: ControlMessages,
        position: WalPosition,
    ) -> None:
        self._scope = scope
        self._name = name
        self._tables = tables
        self._messages = messages
        self._position = position
        self._copy: SlotCopy | None = None
        self._handover: _Handover | None = None
        self._pace = Interval(PAGE_SECONDS)
        self._has_reported = False
        self.creator: int | None = None  # made the table that has the name now. It backs up `DecodedInsert.with_ddl`.
        has_schemas = tables.connection.info.server_version >= PUBLISHES_SCHEMAS
        self._holder_query = _HOLDER.format(schema_entry=_SCHEMA_ENTRY if has_schemas else "''").encode()
        self._begin_if_needed(starting=True)

    @property
    def under_way(self) -> OutboxCatchUp | None:
        return self._position.outbox.catch_up if self._position.outbox else None

    @property
    def is_behind(self) -> bool:
        """Whether the stream has passed messages that the copy has yet to give."""
        return bool((catch_up := self.under_way) and catch_up.lsn < (self._position.lsn or 0))

    def require_same_table(self) -> None:
        """Before a batch commits."""
        known = self._position.outbox
        if known and not known.catch_up and self._holder().stamp != known.stamp:
            raise TransientError(
                f"The outbox {display(*self._name)} was replaced, or its publication has changed.",
                "The reader starts again, and reads what the stream lacks from a copy of the slot.",
            )

    def reach(self, token: str) -> None:
        if self._handover and self._handover.mark == token:
            self._handover.reached = True

    def step(self) -> list[DecodedInsert]:
        """Between batches. The batch must send what this returns."""
        self._begin_if_needed(starting=False)
        catch_up, end = self.under_way, self._position.lsn
        if not (catch_up and end and self._pace.due()):
            return []
        captured = self._tables.by_topic[self._scope.outbox_topic]
        try:
            self._copy = self._copy or SlotCopy(self._scope, catch_up.lsn)
            inserts = self._copy.read(catch_up.names, end) if self._copy.lsn < end else []
        except Undecodable as obstacle:
            self._report(captured, str(obstacle))
            self._end(self._holder())
            return []
        catch_up.lsn = self._copy.lsn
        watermarks.wait_until_visible(self._tables.connection, {each.xid for each in inserts})
        if catch_up.backlog:
            later = set(watermarks.still_running(catch_up.backlog, {each.xid for each in inserts}))
            inserts = [each for each in inserts if each.xid in later]
        holder = self._holder()
        self.creator = holder.creator
        if not holder.plain:
            self._report(captured, _NOT_PLAIN)
        if self.is_behind:
            self._pace.expire()
        elif self._stream_is_ready(captured, holder) and catch_up.lsn == end and self._is_between_transactions():
            log.info("The stream carries the outbox again", table=captured.table.label)
            self._end(holder)
        return inserts

    def close(self) -> None:
        if self._copy:
            self._copy.close()
        self._copy = None

    def _begin_if_needed(self, starting: bool) -> None:
        position, known = self._position, self._position.outbox
        captured = self._tables.by_topic.get(self._scope.outbox_topic)
        if position.lsn is None or captured is None or captured.state.suspended or captured.state.backlog_due:
            position.outbox = None
        elif known is None:  # a first start, a gap, or a checkpoint of 0.1.0
            holder = self._holder()
            position.outbox = OutboxPosition(self._name, holder.stamp)
            if not captured.state.streams:
                report_unsent(captured, self._tables, BROKEN)
            if not self._is_streamed(captured, holder):
                self._begin(captured, holder, (captured.table.schema, captured.table.name))
        elif known.catch_up:
            if self._name not in known.catch_up.names:
                known.catch_up.names.append(self._name)
                self._report(captured, "the file named another table when they were written")
        elif starting and (holder := self._holder()).stamp != known.stamp:
            self._begin(captured, holder, known.name)
        elif captured.state.streams:
            self._has_reported = False
        elif not self._has_reported:  # else the copy has failed already
            self._begin(captured, self._holder(), known.name)

    def _begin(self, captured: CapturedTable, holder: _Holder, former_name: tuple[str, str]) -> None:
        position, state, commit = self._position, captured.state, self._position.commit
        position.outbox = OutboxPosition(self._name, holder.stamp)
        if not holder.plain or captured.table.leaves is not None:
            self._report(captured, _NOT_PLAIN)
            return
        lsn = max(position.lsn or 0, commit.lsn + 1 if commit else 0)
        try:
            self._copy = SlotCopy(self._scope, lsn)
        except Undecodable as obstacle:
            self._report(captured, str(obstacle))
            return
        log.info("The stream lacks the outbox, so a copy of the slot is read", table=captured.table.label)
        begun = commit.xid if commit and position.changes_done is not None else None
        names = sorted({former_name, self._name})
        position.outbox.catch_up = OutboxCatchUp(lsn, names, begun, state.backlog.snapshot if state.backlog else None)

    def _end(self, holder: _Holder) -> None:
        self._position.outbox = OutboxPosition(self._name, holder.stamp)
        self._handover = None
        self.close()

    def _stream_is_ready(self, captured: CapturedTable, holder: _Holder) -> bool:
        connection = self._tables.connection
        if not self._is_streamed(captured, holder):
            self._handover = None
            return False
        if self._handover is None or self._handover.stamp != holder.stamp:
            self._handover = _Handover(holder.stamp, watermarks.writers(connection, captured.table.oids))
        if self._handover.mark is None and not watermarks.unfinished(connection, self._handover.writers):
            self._handover.mark = self._messages.mark()
        return self._handover.reached

    def _is_between_transactions(self) -> bool:
        position = self._position
        return position.commit is None or position.commit.lsn < (position.lsn or 0)

    def _is_streamed(self, captured: CapturedTable, holder: _Holder) -> bool:
        """Whether the reader has taken up this very table, as it is published now."""
        connection = self._tables.connection
        if not (captured.state.streams and captured.table.oid == holder.oid):
            return False
        publication = Publication(connection, self._scope)
        found = relations.describe(connection, [holder.oid])
        return [publication.membership(each) for each in found] == [captured.table.membership]

    def _holder(self) -> _Holder:
        row = self._tables.connection.execute(self._holder_query, [self._scope.publication, *self._name]).fetchone()
        return _Holder(*row or ())

    def _report(self, captured: CapturedTable, why: str) -> None:
        if not self._has_reported:
            report_unsent(captured, self._tables, f"{BROKEN} They cannot be read from the WAL: {why}.")
        self._has_reported = True
