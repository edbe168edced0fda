"""Connections to Postgres that die behind a proxy, which goes on answering TCP's probes."""

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from cdc_postgres.connection import connect, connect_for_replication
from cdc_postgres.reader import session
from cdc_postgres.replication.slot import ReplicationConnection
from cdc_postgres.selects import copy_as
from tests.postgres.streaming import changes, streaming

pytestmark = pytest.mark.timeout(120)

ITEMS = "CREATE TABLE items (id int PRIMARY KEY, n int); INSERT INTO items VALUES (1, 0)"


@pytest.fixture
def proxied(rig, link, monkeypatch):
    monkeypatch.setattr("cdc_postgres.connection.SILENCE_SECONDS", 5)
    monkeypatch.setattr(session, "SENDER_CHECK_SECONDS", 0.5)
    rig.environment["DATABASE_URL"] = make_conninfo(rig.url, port=link.route(int(conninfo_to_dict(rig.url)["port"])))
    return rig


@pytest.fixture
def scope(proxied):
    proxied.configure(["items"])
    return proxied.pipeline().connectors["store"].scope


@pytest.mark.parametrize("backend", ["walsender", "client backend"])
def test_reader_replaces_a_connection_that_has_gone_silent(proxied, link, backend):
    streaming(proxied, ITEMS)
    query = "SELECT client_port FROM pg_stat_activity WHERE datname = current_database() AND backend_type = %s"
    ports = {port for (port,) in proxied.sql(query, [backend])}

    def orphan():
        ends = ((pipe, pipe.server.transport) for pipe in list(link.pipes))
        return [pipe.orphan("client") for pipe, end in ends if end and end.get_extra_info("sockname")[1] in ports]

    assert link.network.call(orphan)
    proxied.sql("UPDATE items SET n = 1")
    assert [(op, after["n"]) for op, _, after in changes(proxied)] == [("r", 0), ("u", 1)]


def test_copy_that_falls_silent_is_given_up(scope, link):
    endless = "SELECT repeat('x', 100000), pg_sleep(0.05) FROM generate_series(1, 1000)"
    with connect(scope) as connection, pytest.raises(psycopg.OperationalError, match="no answer"):
        copy_as(lambda _: link.half_open("client"), connection, endless, max_bytes=1 << 30)


def test_replication_command_that_gets_no_answer_is_given_up(scope, link):
    with connect(scope) as connection, connect_for_replication(scope, connection) as second:
        replication = ReplicationConnection(second)
        link.half_open("client")
        with pytest.raises(psycopg.OperationalError, match="no answer"):
            replication.identify()


def test_answer_that_takes_long_and_keeps_coming_is_waited_for(scope):
    trickle = "SELECT repeat('x', 100000), pg_sleep(0.1) FROM generate_series(1, 60)"
    with connect(scope) as connection:
        assert len(connection.execute(trickle).fetchall()) == 60
