"""Keeps the outbox's messages coming while the slot's publication lacks them, as after a swap of the table.

A batch commits only if the outbox is still the same table, published as before. So when it is not, the checkpoint
lies before the change, and the slot still holds all that followed. From there messages come from a temporary copy of
the slot, until pgoutput sends the table again and the copy has come as far. The copy uses Postgres's own plugin
test_decoding, which knows no publication and names each table as it was then.
"""

import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import msgspec
import psycopg
import structlog

from cdc import CdcError, TransientError
from cdc.retry import Interval
from cdc_postgres.catalog.publication import PUBLISHES_SCHEMAS, Publication
from cdc_postgres.catalog.tables import SourceTable, describe_relations
from cdc_postgres.connection import connect, reason
from cdc_postgres.identifiers import display
from cdc_postgres.reader.state import TableState
from cdc_postgres.reader.tables import CapturedTable, CapturedTables
from cdc_postgres.replication.pgoutput import RelationColumn, Tuple
from cdc_postgres.replication.slot import OutboxCatchUp, OutboxPosition, WalPosition, parse_lsn
from cdc_postgres.replication.watermarks import open_writers, still_running, unfinished, wait_until_visible
from cdc_postgres.scope import Scope
from cdc_postgres.settings import OutboxSettings

log = structlog.get_logger()

PAGE_SECONDS = 0.2  # between two reads of the copy, once it has caught up
# One query reads this much, counting all tables. Postgres ends it only between transactions.
PAGE_CHANGES = 50_000
PAGE_WAL_BYTES = 32 << 20

_BROKEN = "Replication of the outbox was broken, so some of its rows may not be sent."
_CHECKPOINT_LOST = (
    "Kafka has lost the reader's checkpoint, and perhaps messages that were sent and rows that were dead letters. "
    "The outbox resumes from its slot, so the last messages may be sent twice."
)
_NOT_PLAIN = "the table is partitioned or unlogged"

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
_COPY = "SELECT pg_copy_logical_replication_slot(%s, %s, true, 'test_decoding')"
_ADVANCE = """
    SELECT pg_replication_slot_advance(slot_name, '0/0'::pg_lsn + %(lsn)s::numeric) FROM pg_replication_slots
     WHERE slot_name = %(slot)s AND confirmed_flush_lsn < '0/0'::pg_lsn + %(lsn)s::numeric
"""
_CONFIRMED = "SELECT confirmed_flush_lsn::text FROM pg_replication_slots WHERE slot_name = %s"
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
    """A row that was read from the copy of the slot."""

    lsn: int
    xid: int
    columns: list[RelationColumn]
    values: Tuple
    with_ddl: bool  # its transaction changed the catalog, and so may have created the table


class _NameHolder(NamedTuple):
    """The table that has the outbox's name now, if any."""

    oid: int = 0
    fingerprint: str = ""
    plain: bool = True  # its inserts are in the WAL, under its own name
    creator: int | None = None  # the transaction that made it, in case Postgres's notices miss its DDL


@dataclass
class _Handover:
    """The way back to pgoutput, which lacks what a transaction wrote before the table was published."""

    fingerprint: str
    writers: list[int]
    watermark: str | None = None  # written once those have ended
    reached: bool = False


class CatchUpReader:
    """Notices that pgoutput lacks the outbox's inserts, and reads them from a copy of the slot until it has them."""

    def __init__(self, tables: CapturedTables, name: tuple[str, str], position: WalPosition) -> None:
        self._tables = tables
        self._scope = tables.scope
        self._name = name
        self._position = position
        self._copy: SlotCopy | None = None
        self._handover: _Handover | None = None
        self._pace = Interval(PAGE_SECONDS)
        self._has_reported = False
        self._begin_if_needed(starting=True)

    @property
    def progress(self) -> OutboxCatchUp | None:
        return self._position.outbox.catch_up if self._position.outbox else None

    @property
    def is_behind(self) -> bool:
        """Whether the reader has passed messages that the copy has yet to give."""
        return bool((catch_up := self.progress) and catch_up.lsn < (self._position.lsn or 0))

    def require_same_table(self) -> None:
        """Keeps a batch from committing if the outbox was replaced or republished."""
        known = self._position.outbox
        if known and not known.catch_up and self._holder().fingerprint != known.fingerprint:
            raise TransientError(
                f"The outbox {display(*self._name)} was replaced, or its publication has changed.",
                "The reader starts again, and reads the missing inserts from a copy of the slot.",
            )

    def on_watermark(self, watermark: str) -> None:
        if self._handover and self._handover.watermark == watermark:
            self._handover.reached = True

    def step(self) -> list[DecodedInsert]:
        """Between batches: reads the next inserts from the copy. The batch must send them."""
        self._begin_if_needed(starting=False)
        catch_up, end = self.progress, self._position.lsn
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
        wait_until_visible(self._tables.connection, {each.xid for each in inserts})
        if catch_up.backlog:
            later = set(still_running(catch_up.backlog, {each.xid for each in inserts}))
            inserts = [each for each in inserts if each.xid in later]
        holder = self._holder()
        if not holder.plain:
            self._report(captured, _NOT_PLAIN)
        if self.is_behind:
            self._pace.expire()
        elif self._can_hand_over(captured, holder) and catch_up.lsn == end and self._is_between_transactions():
            log.info("The outbox has caught up, and is read from the slot", table=captured.table.label)
            self._end(holder)
        return [each._replace(with_ddl=True) if each.xid == holder.creator else each for each in inserts]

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
            position.outbox = OutboxPosition(self._name, holder.fingerprint)
            if not captured.state.is_live:
                report_unsent(captured, self._tables, _BROKEN)
            if not self._is_replicated(captured, holder):
                self._begin(captured, holder, (captured.table.schema, captured.table.name))
        elif known.catch_up:
            if self._name not in known.catch_up.names:
                known.catch_up.names.append(self._name)
                self._report(captured, "the file named another table when they were written")
        elif starting and (holder := self._holder()).fingerprint != known.fingerprint:
            self._begin(captured, holder, known.name)
        elif captured.state.is_live:
            self._has_reported = False
        elif not self._has_reported:  # else the copy has failed already
            self._begin(captured, self._holder(), known.name)

    def _begin(self, captured: CapturedTable, holder: _NameHolder, former_name: tuple[str, str]) -> None:
        position, state, commit = self._position, captured.state, self._position.commit
        position.outbox = OutboxPosition(self._name, holder.fingerprint)
        if not holder.plain or captured.table.partitioned:
            self._report(captured, _NOT_PLAIN)
            return
        lsn = position.next_commit_lsn
        try:
            self._copy = SlotCopy(self._scope, lsn)
        except Undecodable as obstacle:
            self._report(captured, str(obstacle))
            return
        log.info("The slot does not send the outbox, so a copy of it is read", table=captured.table.label)
        begun = commit.xid if commit and position.changes_done is not None else None
        names = sorted({former_name, self._name})
        position.outbox.catch_up = OutboxCatchUp(lsn, names, begun, state.backlog.snapshot if state.backlog else None)

    def _end(self, holder: _NameHolder) -> None:
        self._position.outbox = OutboxPosition(self._name, holder.fingerprint)
        self._handover = None
        self.close()

    def _can_hand_over(self, captured: CapturedTable, holder: _NameHolder) -> bool:
        connection = self._tables.connection
        if not self._is_replicated(captured, holder):
            self._handover = None
            return False
        if self._handover is None or self._handover.fingerprint != holder.fingerprint:
            self._handover = _Handover(holder.fingerprint, open_writers(connection, captured.table.oids))
        if self._handover.watermark is None and not unfinished(connection, self._handover.writers):
            self._handover.watermark = self._tables.control.write_watermark()
        return self._handover.reached

    def _is_between_transactions(self) -> bool:
        position = self._position
        return position.commit is None or position.commit.lsn < (position.lsn or 0)

    def _is_replicated(self, captured: CapturedTable, holder: _NameHolder) -> bool:
        """Whether the reader is capturing this very table, as it is published now."""
        connection = self._tables.connection
        if not (captured.state.is_live and captured.table.oid == holder.oid):
            return False
        publication = Publication(connection, self._scope)
        found = describe_relations(connection, [holder.oid])
        return [publication.membership(each) for each in found] == [captured.table.membership]

    def _holder(self) -> _NameHolder:
        connection = self._tables.connection
        has_schemas = connection.info.server_version >= PUBLISHES_SCHEMAS
        query = _HOLDER.format(schema_entry=_SCHEMA_ENTRY if has_schemas else "''")
        return _NameHolder(*connection.execute(query.encode(), [self._scope.publication, *self._name]).fetchone() or ())

    def _report(self, captured: CapturedTable, why: str) -> None:
        if not self._has_reported:
            report_unsent(captured, self._tables, f"{_BROKEN} They cannot be read from the WAL: {why}.")
        self._has_reported = True


class SlotCopy:
    """A temporary copy of the slot, which has read all that committed before `lsn`. It may raise `Undecodable`."""

    def __init__(self, scope: Scope, lsn: int) -> None:
        self._connection = connect(scope)  # of its own, since any error in a session drops its temporary slots
        self._slot = f"{scope.slot[:45]}_copy_{secrets.token_hex(4)}"
        self._type_oid = cache(partial(self._connection.one_row, _TYPE))
        self._with_ddl: set[int] = set()
        self._connection.add_notice_handler(self._note_ddl)
        try:
            with self._errors():
                self._connection.is_working = partial(_is_working, scope, self._connection.backend_pid())
                self._connection.execute("SET statement_timeout = 0")  # a page holds a whole transaction, of any size
                self._connection.execute(_COPY, [scope.slot, self._slot])
                self._connection.execute(_ADVANCE, {"slot": self._slot, "lsn": lsn})
                self._connection.execute("SET client_min_messages = debug2")
                self.lsn = self._confirmed_lsn()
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
            "encoding": self._connection.transfer_encoding,
        }
        inserts = []
        self._with_ddl.clear()
        with self._errors():
            for lsn, xid, text in self._connection.execute(_INSERTS, page, binary=True).fetchall():
                parsed = parse_columns(text)
                columns = [RelationColumn(name, self._type_oid(declared)[0], -1, False) for name, declared, _ in parsed]
                values = [value for _, _, value in parsed]
                inserts.append(DecodedInsert(parse_lsn(lsn), xid, columns, values, xid in self._with_ddl))
            self.lsn = self._confirmed_lsn()
        return inserts

    def close(self) -> None:
        self._connection.close()

    def _note_ddl(self, notice: psycopg.errors.Diagnostic) -> None:
        if found := _CHANGED_CATALOG.match(notice.message_primary or ""):
            self._with_ddl.add(int(found[1]))

    def _confirmed_lsn(self) -> int:
        return parse_lsn(self._connection.one_row(_CONFIRMED, self._slot)[0])

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            if self._connection.closed or (error.sqlstate or "").startswith(_TRANSIENT):
                raise
            raise Undecodable(reason(error)) from None


def follow_outbox(tables: CapturedTables, table: SourceTable) -> None:
    """Applies a new description of the outbox's table, with no snapshot: that would send its messages twice."""
    former = tables.by_topic.get(table.topic)
    if former is None and tables.writer.schema(table.topic) is None:
        tables.replace(TableState(table, backlog_due=True)).declare_schema()
        return
    old = former.state if former else TableState(table, suspended=True)  # the checkpoint was lost
    # After a gap, forget the backlog: its watermark never comes, and its xids may be those of another server.
    backlog = old.backlog if old.is_live else None
    captured = tables.replace(TableState(table, backlog_due=old.backlog_due, backlog=backlog))
    captured.declare_schema()
    # What is written to an unlogged table is in no WAL. SET UNLOGGED rewrites it, and needs it out of the publication.
    was = old.table
    maybe_unlogged = was.oid == table.oid and was.storage != table.storage and was.membership != table.membership
    if (old.suspended or maybe_unlogged) and not old.backlog_due:
        report_unsent(captured, tables, _BROKEN)


def has_outbox_run(tables: CapturedTables) -> bool:
    """With a slot and no checkpoint: whether Postgres shows that Kafka has lost one.

    A reader commits a checkpoint before it makes a slot or publishes a table. But someone else may have made a slot
    that the file names, and may have published a table that is not ours.
    """
    if not tables.scope.settings.slot:
        return True
    inventory = tables.take_inventory()
    table = inventory.tables.get(tables.scope.outbox_topic)
    published = describe_relations(tables.connection, [table.oid]) if table and table.membership else []
    if inventory.publication.made_by_us and any(each.owned for each in published):
        return True
    if published:
        log.warning(
            "The outbox starts as a new one, and does not send the inserts that its slot already holds",
            remedy="If it ran before and Kafka was lost, insert again the rows that consumers lack.",
        )
    return False


def recover_outbox(tables: CapturedTables, settings: OutboxSettings, slot_is_lost: bool) -> bool:
    """After Kafka has lost the checkpoint. Returns whether to resume from the slot, which holds what was not sent."""
    inventory, topic = tables.take_inventory(), tables.scope.outbox_topic
    if (table := inventory.tables.get(topic)) is None:
        return False
    tables.writer.open_topics({topic: table.title})
    starts_anew = settings.existing_rows == "send" and tables.writer.schema(topic) is None
    resumes = not (starts_anew or slot_is_lost or topic in inventory.unpublished)
    captured = tables.replace(TableState(table, backlog_due=starts_anew))
    captured.declare_schema()
    if resumes or starts_anew:
        report_unsent(captured, tables, _CHECKPOINT_LOST if resumes else _BROKEN)
    if not resumes:
        tables.suspend(captured)  # as after a gap, which is reported once the outbox is read again
    return resumes


def report_unsent(captured: CapturedTable, tables: CapturedTables, problem: str) -> None:
    """Writes a dead letter, which stays unresolved until someone dismisses it."""
    log.error(problem, table=captured.table.label)
    remedy = "Insert again those that consumers lack. Then resolve this dead letter with `cdc dlq dismiss`."
    emitter = tables.writer.emitter(captured.table.topic, captured.source)
    emitter.reject(msgspec.json.encode({"after_version": tables.writer.version}), f"{problem} {remedy}")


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
