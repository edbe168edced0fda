"""The `Connector` for Postgres: all that the framework asks of it, from opening a reader's session to `destroy`."""

import os
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import zip_longest

from more_itertools import chunked, map_reduce
from psycopg.conninfo import conninfo_to_dict

import cdc
from cdc.lookup import RowLookup
from cdc.suggestion import Suggestion
from cdc_postgres import compiled, identifiers
from cdc_postgres.catalog.hidden_columns import withheld_columns
from cdc_postgres.catalog.inventory import is_listed
from cdc_postgres.catalog.publication import Publication
from cdc_postgres.check.source import check, plan, source_status
from cdc_postgres.connection import connected, postgres_errors
from cdc_postgres.merged_rows import split_key
from cdc_postgres.reader.catalog_watch import RestoreGuard
from cdc_postgres.reader.merge import SavedMerge, member_states
from cdc_postgres.reader.outbox import PostgresOutbox
from cdc_postgres.reader.session import open_session
from cdc_postgres.reader.state import TableState
from cdc_postgres.replication.slot import WalPosition, can_resume, has_reader, identify_database, read_slot
from cdc_postgres.replication.watermarks import BarrierMessage, ControlMessages, RefreshRequest, catalog_fingerprint
from cdc_postgres.row_lookup import PostgresRowLookup
from cdc_postgres.scope import Scope, hidden_columns, is_member, member_topic, revealed_columns
from cdc_postgres.settings import PostgresSettings
from cdc_postgres.suggest.pipeline import suggest
from cdc_postgres.verify.groups import groups
from cdc_postgres.verify.tables import MergedRows, RowConnections, TableRows, samples

KEYS_A_REQUEST = 20  # a key is under 3 kB, or its index could not hold it

_LIBPQ_VARIABLES = {
    "host": "PGHOST",
    "hostaddr": "PGHOSTADDR",
    "port": "PGPORT",
    "dbname": "PGDATABASE",
    "user": "PGUSER",
    "service": "PGSERVICE",
}


class PostgresConnector(cdc.Connector):
    """Captures the tables, documents and outbox of one database, through one replication slot."""

    Settings = PostgresSettings

    def __init__(self, pipeline: str, name: str, settings: PostgresSettings) -> None:
        super().__init__(pipeline, name, settings)
        self.scope = Scope(pipeline, name, settings)
        self._restores = RestoreGuard()
        self._row_connections = RowConnections(self.scope)

    def open(self) -> cdc.Session | None:
        return open_session(self.scope, self.needed, self._restores)

    def topic_of(self, source: str) -> str | None:
        if topic := self.scope.documents.get(source) or self.scope.merges.get(source):
            return topic
        pattern = identifiers.parse(source)
        rules = self.scope.rules(*pattern.exact) if pattern and pattern.exact else None
        return rules.topic if rules and not is_member(rules.topic) else None

    def check(self, needed: Collection[str], running: Collection[str]) -> cdc.Survey:
        return check(self.scope, needed, running)

    def check_saved(self, needed: Collection[str], running: Collection[str], saved: Mapping[str, bytes]) -> cdc.Survey:
        return check(self.scope, needed, running, [each.table for each in _states(saved)])

    @classmethod
    def suggest(cls, pipeline: str | None, name: str, settings: cdc.ConnectorSettings) -> Suggestion:
        assert isinstance(settings, PostgresSettings)
        return suggest(pipeline, name, settings)

    def addresses(self) -> list[str]:
        return addresses(self.scope.settings.url.get_secret_value())

    def identify(self) -> cdc.SourceIdentity:
        with connected(self.scope) as connection:
            database, started_us = identify_database(connection)
            return cdc.SourceIdentity(str(database), str(started_us), has_reader(connection, self.scope.slot))

    def database_of(self, position: bytes) -> str:
        return str(WalPosition.decode(position).database)

    def can_resume(self, position: bytes, last_read_ms: int | None) -> bool:
        with connected(self.scope) as connection:
            return can_resume(connection, self.scope, WalPosition.decode(position), last_read_ms)

    def plan(self, saved: Mapping[str, bytes], lost: Collection[str]) -> cdc.SourcePlan:
        with connected(self.scope) as connection:
            return plan(connection, self.scope, member_states(saved), lost)

    def writes(self, topic: str, state: bytes) -> bool:
        if SavedMerge.decode(topic, state):
            return topic in self.scope.merges.values()
        return is_listed(TableState.decode(topic, state).table, self.scope)

    def hidden(self) -> frozenset[str]:
        return hidden_columns(self.scope)

    def reveals(self, hidden: Collection[str]) -> list[str]:
        return revealed_columns(self.scope, hidden)

    def notes(self) -> list[str]:
        return [compiled.describe()]

    def notes_on(self, saved: Mapping[str, bytes]) -> list[str]:
        states = _states(saved)
        findings = (finding for state in states if state.is_live for _, finding in withheld_columns(state.table))
        return list(dict.fromkeys(map(str, findings)))

    def is_document(self, topic: str) -> bool:
        return topic in self.scope.documents.values()

    def tables_of(self, topic: str, state: bytes) -> list[str]:
        tables = (each.table for each in _states({topic: state}) if not each.dropped)
        shared = (each for each in tables if each.document or is_member(each.topic))
        return list(dict.fromkeys(member.label for each in shared for member in each.members))

    def send_barrier(self, token: str) -> None:
        with connected(self.scope) as connection:
            ControlMessages(connection, self.scope.slot).send(BarrierMessage(token))

    @contextmanager
    def sending_barriers(self) -> Iterator[Callable[[str, Sequence[str]], None]]:
        @postgres_errors()
        def send(token: str, topics: Sequence[str]) -> None:
            message = BarrierMessage(token, list(topics), catalog_fingerprint(connection))
            ControlMessages(connection, self.scope.slot).send(message)

        with connected(self.scope) as connection:
            yield send

    def request_refresh(self, topic: str, keys: Sequence[bytes] | None = None) -> None:
        with connected(self.scope) as connection:
            messages = ControlMessages(connection, self.scope.slot)
            if keys is None:
                messages.send(RefreshRequest(topic))
                return
            by_topic: Mapping[str, Sequence[bytes]] = {topic: keys}
            if topic in self.scope.merges.values():
                found = filter(None, map(split_key, keys))
                by_topic = map_reduce(found, lambda each: member_topic(topic, *each[0]), lambda each: each[1])
            for name, own in by_topic.items():
                for some in chunked(own, KEYS_A_REQUEST):
                    messages.send(RefreshRequest(name, [key.decode() for key in some]))

    def outbox(self) -> cdc.Outbox | None:
        return PostgresOutbox(self.scope, settings) if (settings := self.scope.settings.outbox) else None

    def rows(self, topic: str, state: bytes) -> cdc.Rows:
        if merge := SavedMerge.decode(topic, state):
            assert merge.schema
            members = [each.table for each in _states({topic: state}) if not each.dropped]
            return MergedRows(self._row_connections, merge.schema, members)
        return TableRows(self._row_connections, TableState.decode(topic, state).table)

    def look_up(self, topic: str, state: bytes) -> RowLookup:
        merge = SavedMerge.decode(topic, state)
        states = [each for each in _states({topic: state}) if not (merge and each.dropped)]
        is_live = all(each.is_live for each in states)
        return PostgresRowLookup(self.scope, [each.table for each in states], merge.schema if merge else None, is_live)

    def reading_rows(self) -> AbstractContextManager[object]:
        return self._row_connections.reused()

    def sample(self, topics: Collection[str], saved: Mapping[str, bytes], count: int) -> Iterator[cdc.RowSample]:
        return samples(self.scope, [each.table for each in _states(saved)], topics, count)

    def aggregate(
        self, topic: str, state: bytes, aggregation: cdc.Aggregation, check_cancelled: Callable[[], None]
    ) -> Generator[Sequence[bytes], None, None]:
        if SavedMerge.decode(topic, state):
            raise cdc.Uncomputable("its input is merged from several tables")
        return groups(self.scope, TableState.decode(topic, state).table, aggregation, check_cancelled)

    def status(self) -> cdc.SourceStatus:
        with connected(self.scope) as connection:
            return source_status(connection, self.scope)

    def destroy(self) -> list[str]:
        scope, done = self.scope, []
        with connected(self.scope) as connection:
            publication = Publication(connection, scope)
            slot = read_slot(connection, scope.slot)
            drop = f"DROP PUBLICATION {publication.sql_name}"
            if has_reader(connection, scope.slot) or (slot and slot.active_pid):
                remedy = "Stop every `cdc run` of this pipeline first."
                raise cdc.FatalError(f"The slot {scope.slot} is in use.", remedy)
            if slot:
                connection.execute("SELECT pg_drop_replication_slot(%s)", [scope.slot])
                done.append(f"Dropped the slot {scope.slot}.")
            if publication.made_by_us:
                connection.execute(f"SET lock_timeout = '10s'; {drop}".encode())
                done.append(f"Dropped the publication {scope.publication}.")
            elif publication.oid:
                done.append(f"Left a publication that we did not make. To drop it: {drop};")
        return done


def _states(saved: Mapping[str, bytes]) -> list[TableState]:
    return [TableState.decode(*each) for each in member_states(saved).items()]


def addresses(url: str) -> list[str]:
    """`host:port/database`, for each host."""
    given = conninfo_to_dict(url)
    value = {key: str(given.get(key) or os.environ.get(variable, "")) for key, variable in _LIBPQ_VARIABLES.items()}
    hosts = zip_longest(value["hostaddr"].split(","), value["host"].split(","))
    names = [number or name or value["service"] or "localhost" for number, name in hosts]
    ports = value["port"].split(",")
    places = zip(names, ports * len(names) if len(ports) == 1 else ports, strict=False)
    return [f"{name}:{port or 5432}/{value['dbname'] or value['user']}" for name, port in places]
