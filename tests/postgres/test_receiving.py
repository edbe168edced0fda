"""How a backlog comes off the replication connection."""

from contextlib import closing

from cdc_postgres.connection import PgConnection
from cdc_postgres.replication.slot import ReplicationConnection
from tests.conftest import MAJOR
from tests.support.secured import Authority, SecuredPostgres

ROWS = 4000


def test_backlog_comes_in_bounded_batches_over_tls_where_each_frame_is_a_record(own_server, tmp_path):
    server = own_server(SecuredPostgres, authority=Authority(tmp_path), major=MAJOR)
    with PgConnection.connect(server.address, autocommit=True) as connection:
        connection.execute("CREATE TABLE items (id int PRIMARY KEY); CREATE PUBLICATION items FOR TABLE items")
        connection.execute("SELECT pg_create_logical_replication_slot('items', 'pgoutput')")
        connection.execute(f"INSERT INTO items SELECT generate_series(1, {ROWS})")
    connection = PgConnection.connect(server.address, autocommit=True, replication="database", sslmode="require")
    with closing(ReplicationConnection(connection)) as replication:
        replication.start("items", "items")
        counts = []
        while sum(counts) < ROWS:
            counts.append(len(replication.receive(30, gather=True)))
            assert 0 < counts[-1] < ROWS / 2
    assert len(counts) < ROWS / 20
