"""The `Connector` for Postgres."""

import os
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import zip_longest

from more_itertools import chunked
from psycopg.conninfo import conninfo_to_dict

from cdc import (
    Aggregation,
    Connector,
    ConnectorSettings,
    FatalError,
    Outbox,
    Rows,
    Session,
    SourceIdentity,
    SourcePlan,
    SourceStatus,
    Survey,
)
from cdc.stored import open_stored
from cdc.suggestion import Suggestion
from cdc_postgres import compiled, identifiers
from cdc_postgres import connection as server_settings
from cdc_postgres import scope as exposure
from cdc_postgres.catalog.hidden_columns import withheld_columns
from cdc_postgres.catalog.inventory import take_inventory
from cdc_postgres.catalog.publication import Publication, failing_writes
from cdc_postgres.catalog.types import TypeCatalog
from cdc_postgres.check import check, plan, source_problem, table_findings
from cdc_postgres.connection import Connection, connect, connect_for_replication, one_row, postgres_errors
from cdc_postgres.reader.outbox import PostgresOutbox
from cdc_postgres.reader.resume import RestoreGuard, is_listed
from cdc_postgres.reader.session import PostgresSession
from cdc_postgres.reader.tables import TableState
from cdc_postgres.replication.slot import (
    DatabaseIdentity,
    ReplicationConnection,
    WalGap,
    WalPosition,
    has_reader,
    lock_key,
    read_slot,
    require_no_gap,
)
from cdc_postgres.replication.watermarks import BarrierMessage, ControlMessages, RefreshRequest
from cdc_postgres.scope import Scope
from cdc_postgres.settings import PostgresSettings
from cdc_postgres.suggest import suggest
from cdc_postgres.verify import TableRows, groups

# JOINED: Tells one database from another, and from a physical copy of itself.

_IDENTITY = """
    SELECT system_identifier, oid, datname, (extract(epoch FROM pg_postmaster_start_time()) * 1000000)::int8
      FROM pg_control_system(), pg_database WHERE datname = current_database()
"""
_VARIABLES = {
    "host": "PGHOST",
    "hostaddr": "PGHOSTADDR",
    "port": "PGPORT",
    "dbname": "PGDATABASE",
    "user": "PGUSER",
    "service": "PGSERVICE",
}


def addresses(url: str) -> list[str]:
    """`host:port/database`, for each host."""
    given = conninfo_to_dict(url)
    value = {key: str(given.get(key) or os.environ.get(variable, "")) for key, variable in _VARIABLES.items()}
    hosts = zip_longest(value["hostaddr"].split(","), value["host"].split(","))
    names = [number or name or value["service"] or "localhost" for number, name in hosts]
    ports = value["port"].split(",")
    places = zip(names, ports * len(names) if len(ports) == 1 else ports, strict=False)
    return [f"{name}:{port or 5432}/{value['dbname'] or value['user']}" for name, port in places]


def describe(database: DatabaseIdentity) -> str:
    """Without its name, which can change."""
    return f"the database with oid {database.oid} on system {database.system_id}"


def identify(connection: Connection, scope: Scope) -> SourceIdentity:
    """A copy has the system id and oid of its original. The microsecond at which its server started is its own."""
    database, started_us = _read(connection)
    return SourceIdentity(describe(database), str(started_us), has_reader(connection, scope.slot))


def can_resume(connection: Connection, scope: Scope, saved: WalPosition, elsewhere_ms: int | None) -> bool:
    if saved.lsn is None:
        return False
    with closing(ReplicationConnection(connect_for_replication(scope, connection))) as replication:
        _, timeline, flushed = replication.identify()
        forks = replication.forks(timeline)
    database, started_us = _read(connection)
    if timeline == saved.timeline and elsewhere_ms and started_us < elsewhere_ms * 1000:
        return False  # two primaries at once, and neither was promoted
    now = WalPosition(database, timeline, saved.publication)
    try:
        require_no_gap(saved, now, read_slot(connection, scope.slot), flushed, forks)
    except WalGap:
        return False
    return True


def _read(connection: Connection) -> tuple[DatabaseIdentity, int]:
    system_id, oid, name, started_us = one_row(connection, _IDENTITY)
    return DatabaseIdentity(str(system_id % 2**64), oid, name), started_us  # SQL shows the id as signed


# JOINED: The `Connector` for Postgres.

KEYS_A_REQUEST = 20  # a key is under 3 kB, or its index could not hold it


class PostgresConnector(Connector):
    Settings = PostgresSettings

    def __init__(self, pipeline: str, name: str, settings: PostgresSettings) -> None:
        super().__init__(pipeline, name, settings)
        self.scope = Scope(pipeline, name, settings)
        self._restores = RestoreGuard(self.scope)

    def topic_of(self, source: str) -> str | None:
        if source in self.scope.documents:
            return self.scope.documents[source]
        pattern = identifiers.parse(source)
        rules = self.scope.rules(*pattern.exact) if pattern and pattern.exact else None
        return rules.topic if rules else None

    def check(self, needed: Collection[str], running: Collection[str]) -> Survey:
        return check(self.scope, needed, running)

    def check_saved(self, needed: Collection[str], running: Collection[str], saved: Mapping[str, bytes]) -> Survey:
        return check(self.scope, needed, running, [TableState.decode(*each).table for each in saved.items()])

    @classmethod
    def suggest(cls, pipeline: str | None, name: str, settings: ConnectorSettings) -> Suggestion:
        assert isinstance(settings, PostgresSettings)
        return suggest(pipeline, name, settings)

    def addresses(self) -> list[str]:
        return addresses(self.scope.settings.url.get_secret_value())

    def identify(self) -> SourceIdentity:
        with self._connected() as connection:
            return identify(connection, self.scope)

    def database_of(self, position: bytes) -> str:
        return describe(open_stored(position, WalPosition, "The checkpoint").database)

    def can_resume(self, position: bytes, elsewhere_ms: int | None) -> bool:
        saved = open_stored(position, WalPosition, "The checkpoint")
        with self._connected() as connection:
            return can_resume(connection, self.scope, saved, elsewhere_ms)

    def plan(self, saved: Mapping[str, bytes], lost: Collection[str]) -> SourcePlan:
        with self._connected() as connection:
            return plan(connection, self.scope, saved, lost)

    def writes(self, topic: str, state: bytes) -> bool:
        return is_listed(TableState.decode(topic, state).table, self.scope)

    def hidden(self) -> frozenset[str]:
        return exposure.hidden(self.scope)

    def reveals(self, hidden: Collection[str]) -> list[str]:
        return exposure.reveals(self.scope, hidden)

    def notes(self) -> list[str]:
        return [compiled.describe()]

    def notes_on(self, saved: Mapping[str, bytes]) -> list[str]:
        states = (TableState.decode(*each) for each in saved.items())
        findings = (finding for state in states if state.streams for _, finding in withheld_columns(state.table))
        return list(dict.fromkeys(map(str, findings)))

    @postgres_errors()
    def open(self) -> Session | None:
        with ExitStack() as owned:
            connection = connect(self.scope)
            owned.callback(connection.close)
            if has_reader(connection, self.scope.slot):
                return None  # without taking up a WAL sender
            server_settings.require_logical_wal(connection)
            server_settings.require_not_synchronous(connection, self.scope)
            second = connect_for_replication(self.scope, connection)
            owned.callback(second.close)
            replication = ReplicationConnection(second)
            owned.callback(replication.close)
            if not replication.try_lock(lock_key(self.scope.slot)):
                return None
            return PostgresSession(self.scope, self.needed, connection, replication, self._restores, owned.pop_all())

    def send_barrier(self, token: str) -> None:
        with self._connected() as connection:
            ControlMessages(connection, self.scope.slot).send(BarrierMessage(token))

    def request_refresh(self, topic: str, keys: Sequence[bytes] | None = None) -> None:
        with self._connected() as connection:
            messages = ControlMessages(connection, self.scope.slot)
            if keys is None:
                messages.send(RefreshRequest(topic))
                return
            for some in chunked(keys, KEYS_A_REQUEST):
                messages.send(RefreshRequest(topic, [key.decode() for key in some]))

    def outbox(self) -> Outbox | None:
        return PostgresOutbox(self.scope, settings) if (settings := self.scope.settings.outbox) else None

    def rows(self, topic: str, state: bytes) -> Rows:
        return TableRows(self.scope, TableState.decode(topic, state).table)

    def aggregate(
        self, topic: str, state: bytes, aggregation: Aggregation, pulse: Callable[[], None]
    ) -> Generator[Sequence[bytes], None, None]:
        return groups(self.scope, TableState.decode(topic, state).table, aggregation, pulse)

    def status(self) -> SourceStatus:
        with self._connected() as connection:
            slot = read_slot(connection, self.scope.slot)
            inventory = take_inventory(connection, self.scope, TypeCatalog(connection))
            failing = failing_writes(connection, self.scope, inventory.publication)
            notes = [str(finding) for finding in table_findings(inventory, self.scope, failing)]
            if slot and slot.lost:
                notes.append("Postgres has invalidated the slot. The reader makes a new one and refreshes.")
            reading = has_reader(connection, self.scope.slot)
            behind, held = (slot.behind_bytes, slot.held_bytes) if slot else (None, None)
            problem = source_problem(connection, self.scope, failing)
            return SourceStatus(reading, behind, held, notes, problem=problem, failing_writes=failing)

    def destroy(self) -> list[str]:
        scope, done = self.scope, []
        with self._connected() as connection:
            publication = Publication(connection, scope)
            slot = read_slot(connection, scope.slot)
            if has_reader(connection, scope.slot) or (slot and slot.active_pid):
                raise FatalError(f"The slot {scope.slot} is in use.", "Stop every `cdc run` of this pipeline first.")
            if slot:
                connection.execute("SELECT pg_drop_replication_slot(%s)", [scope.slot])
                done.append(f"Dropped the slot {scope.slot}.")
            if publication.made_by_us:
                connection.execute(f"SET lock_timeout = '10s'; DROP PUBLICATION {publication.sql_name}".encode())
                done.append(f"Dropped the publication {scope.publication}.")
            elif publication.oid:
                done.append(
                    f"Left a publication that we did not make. To drop it: DROP PUBLICATION {publication.sql_name};"
                )
        return done

    @contextmanager
    def _connected(self) -> Iterator[Connection]:
        with postgres_errors(), connect(self.scope) as connection:
            yield connection
