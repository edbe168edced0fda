"""Watches the catalog."""

import secrets
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import psycopg
import structlog
from msgspec.structs import replace
from psycopg import errors

from cdc import TransientError
from cdc.retry import Interval
from cdc_postgres.catalog.hidden_columns import withheld_columns
from cdc_postgres.catalog.inventory import TableInventory, take_inventory
from cdc_postgres.catalog.publication import may_create_publications
from cdc_postgres.catalog.tables import SourceTable
from cdc_postgres.connection import reason, require_not_synchronous
from cdc_postgres.reader.outbox_catch_up import follow_outbox
from cdc_postgres.reader.tables import CapturedTable, CapturedTables, SnapshotProgress, TableState, refresh_after
from cdc_postgres.replication.slot import WalGap, WalPosition
from cdc_postgres.replication.watermarks import ControlMessages
from cdc_postgres.scope import Scope

# JOINED: Postgres 14 remembers whether a table is published, and does not think again when it is attached or detached.
# JOINED:
# JOINED: The changes of a new partition would then never come, and those of a former one would go on coming as its roo

MENDED_IN = 150000


def forget_moved_partitions(tables: CapturedTables, found: Mapping[str, SourceTable], slot_is_new: bool) -> None:
    """Call before the mark that `found` waits for, so that the refresh after it covers all that went astray."""
    connection = tables.connection
    if connection.info.server_version >= MENDED_IN:
        return
    moved = False
    for captured in tables:
        old, new = captured.table, found.get(captured.table.topic)
        if new is None or (_leaves(new) == _leaves(old) and not captured.state.strays):
            continue
        moved = True
        if {*(old.leaves or ()), *captured.state.strays} - (new.leaves or {}).keys():
            captured.mark_stale()  # a former partition's writes may have overwritten any row
    if not moved:
        return
    if may_create_publications(connection):
        # Any change to any publication empties that memory, and does so again whenever the log is read again.
        name = f"cdc_{secrets.token_hex(8)}"
        connection.execute(f"CREATE PUBLICATION {name}; DROP PUBLICATION {name}".encode())
    elif not slot_is_new:
        raise WalGap("partitions changed, which Postgres 14 may not follow unless the role has CREATE on the database")


def _leaves(table: SourceTable) -> list[dict[int, str]]:
    return [member.leaves for member in table.members if member.leaves]


# JOINED: Watches the catalog, since some changes send nothing down the stream.
# JOINED:
# JOINED: What it finds takes effect only once the stream has reached a mark written after the look. By then every chan
# JOINED: from before the DDL has passed, and none can win over the refresh that the DDL calls for.

log = structlog.get_logger()

LOOK_SECONDS = 1.0
LOOK_SHARE = 0.02  # of the reader's time, at most, where the catalog is large
PATIENT_SECONDS = 15


@dataclass
class _PendingInventory:
    token: str
    inventory: TableInventory
    strays: dict[str, list[int]]
    reached: bool = False


class CatalogWatcher:
    def __init__(
        self,
        scope: Scope,
        needed: Collection[str],
        tables: CapturedTables,
        messages: ControlMessages,
        position: WalPosition,
    ) -> None:
        self._scope = scope
        self._needed = needed  # the topics that views and streams read
        self._tables = tables
        self._messages = messages
        self._publication_oid = position.publication
        self._slot_is_new = position.lsn is None
        self._look = Interval(LOOK_SECONDS)
        self._patience = Interval(PATIENT_SECONDS)
        self._proposal: _PendingInventory | None = None
        self._reported: set[str] = set()
        self._announced = False
        self.settled = False  # the last look found nothing that we have yet to act on

    def look_again(self) -> None:
        self.settled = False
        self._look.expire()

    def reach(self, token: str) -> bool:
        """The stream has come to a mark. True if it was ours: the batch should end here."""
        if self._proposal and self._proposal.token == token:
            self._proposal.reached = True
            return True
        return False

    def step(self) -> None:
        """Between batches."""
        if self._proposal and self._proposal.reached:
            self._adopt(self._proposal)
            self._proposal, self._slot_is_new = None, False
            self.look_again()
        urgent = not self._proposal and any(
            each.state.stale or each.state.strays for each in self._tables.busy.values()
        )
        if not self._look.due() and not (urgent and self.settled):
            return
        started = time.monotonic()
        require_not_synchronous(self._tables.connection, self._scope)
        inventory = self._take_inventory()
        self._look.seconds = max(LOOK_SECONDS, (time.monotonic() - started) / LOOK_SHARE)
        if self._publish(inventory):
            inventory = self._take_inventory()
        self._report(inventory)
        if not self._proposal and self._differs(inventory):
            forget_moved_partitions(self._tables, inventory.tables, self._slot_is_new)
            strays = {each.table.topic: list(each.state.strays) for each in self._tables}
            self._proposal = _PendingInventory(self._messages.mark(), inventory, strays)
        postponing = any(each.state.postponed for each in self._tables.busy.values())
        self.settled = not (self._proposal or inventory.unpublished or postponing)
        if self.settled and not self._announced:  # a release may say more of a quiet table than the last one did
            for each in self._tables:
                each.announce()
            self._announced = True

    def _take_inventory(self) -> TableInventory:
        tables = self._tables
        inventory = take_inventory(tables.connection, self._scope, tables.types, (each.table for each in tables))
        if inventory.publication.oid != self._publication_oid:
            raise TransientError("The publication was dropped.", "The reader starts again, and replaces it.")
        return inventory

    def _publish(self, inventory: TableInventory) -> bool:
        """Tables that could now harm the application go first, and at once, however far behind the stream is."""
        publication = inventory.publication
        surplus = publication.surplus(inventory.published)
        absent = {each.oid: each for relations in inventory.unpublished.values() for each in relations}
        statements = [*map(publication.drop_sql, surplus), *map(publication.add_sql, absent.values())]
        for statement in statements:
            self._alter(statement)
        return bool(statements)

    def _alter(self, statement: str) -> None:
        # The lock conflicts with no read or write. Autovacuum gives way after a second, so now and then wait so long.
        timeout = "SET LOCAL lock_timeout = '1500ms';" if self._patience.due() else ""
        try:
            self._tables.connection.execute((timeout + statement).encode())
        except (errors.LockNotAvailable, errors.DeadlockDetected, psycopg.ProgrammingError) as error:
            if timeout:
                log.warning("Cannot change the publication yet", statement=statement, because=reason(error))
        else:
            self._patience.expire()

    def _report(self, inventory: TableInventory) -> None:
        findings = {each.finding.problem: each.finding for each in inventory.refused.values()}
        for problem in findings.keys() - self._reported:
            remedy = f"{findings[problem].remedy} {findings[problem].sql}".strip()
            log.warning(f"Skipping a table: {problem}", remedy=remedy)
        withheld = {each.problem: each for table in inventory.tables.values() for _, each in withheld_columns(table)}
        for problem in withheld.keys() - self._reported:
            log.warning(problem, remedy=withheld[problem].remedy)
        lacking = {each.problem: each for each in inventory.lacking_before.values()}
        for problem in lacking.keys() - self._reported:
            log.error(problem, remedy=f"{lacking[problem].remedy} {lacking[problem].sql}")
        self._reported = {*findings, *withheld, *lacking}

    def _differs(self, inventory: TableInventory) -> bool:
        if inventory.tables.keys() - inventory.unpublished.keys() - self._tables.by_topic.keys():
            return True
        return any(self._outdated(each, inventory) for each in self._tables)

    def _outdated(self, captured: CapturedTable, inventory: TableInventory) -> bool:
        state, topic = captured.state, captured.table.topic
        if topic in inventory.unpublished:
            return False  # until we get to publish it
        if state.postponed:
            return False  # until those are emitted, by the description of their time, which says what to mask
        if table := inventory.tables.get(topic):
            return bool(table != state.table or state.stale or state.strays or not state.streams)
        return replace(state, refresh=None) != self._uncaptured(state.table, inventory)

    def _uncaptured(self, table: SourceTable, inventory: TableInventory) -> TableState:
        """A table's absence is not its emptiness, unless nothing but a wildcard ever asked for it."""
        refused = inventory.refused.get(table.topic)
        if refused and refused.exists:
            return TableState(table, problem=str(refused.finding))
        if refused or table.topic in self._needed:
            return TableState(table, problem=_absence(table))
        return TableState(table, dropped=True)

    def _adopt(self, proposal: _PendingInventory) -> None:
        inventory, tables = proposal.inventory, self._tables
        ready = {topic: table for topic, table in inventory.tables.items() if topic not in inventory.unpublished}
        new = {topic: table for topic, table in ready.items() if topic not in tables.by_topic}
        outdated = [each for each in tables if self._outdated(each, inventory)]
        tables.log.open_topics({topic: table.title for topic, table in new.items()})
        for table in new.values():
            log.info("Capturing a table", table=table.title, topic=table.topic)
            self._follow(TableState(table, stale=True), table, [])
        for captured in outdated:
            topic = captured.table.topic
            if topic in ready and captured.follow_storage(ready[topic]):
                continue
            if topic in ready:
                self._follow(captured.state, ready[topic], proposal.strays.get(topic, []))
            elif (state := self._uncaptured(captured.table, inventory)).problem:
                log.error("A table is no longer captured, and its views stand still", problem=state.problem)
                tables.replace(state)
            else:
                log.warning("A table that nothing names is gone, so its topic is emptied", table=captured.table.label)
                tables.replace(replace(state, refresh=SnapshotProgress.sweep()))

    def _follow(self, state: TableState, table: SourceTable, strays: list[int]) -> None:
        if table.outbox:
            follow_outbox(self._tables, table)
            return
        topic_log = self._tables.log
        version = None if topic_log.is_empty(table.topic) else topic_log.version
        declared = topic_log.schema(table.topic)
        # The new key is declared first. Live generations stop there, and never see the sweep delete the old keys.
        state.stale |= bool(declared and declared.key_kinds != self._tables.formats.of(table).schema.key_kinds)
        refresh = refresh_after(state, table, strays, version)
        if refresh and refresh is not state.refresh:
            log.info("Refreshing", table=table.title)
        unseen = [oid for oid in state.strays if oid not in strays]
        keys = [] if state.stale else state.keys
        fan_outs = state.fan_outs if refresh is state.refresh else []  # else every document is read anyway
        followed = TableState(table, strays=unseen, refresh=refresh, keys=keys, fan_outs=fan_outs)
        self._tables.replace(followed).announce()


def _absence(table: SourceTable) -> str:
    outcome = "no messages are sent" if table.outbox else "its views keep their rows and stand still"
    return (
        f"The table {table.label} was dropped or renamed, so {outcome}.\n"
        "  Give a table that name again. If it is gone for good, take all that names it out of the pipeline file."
    )
