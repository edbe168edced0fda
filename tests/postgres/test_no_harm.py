"""The log never runs ahead of Postgres, and the reader is never in Postgres's way."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cdc.dev.servers import KafkaBroker, Postgres
from cdc.errors import FatalError
from cdc.kafka.records import LiveKeys
from cdc.reader import writer
from cdc_postgres import connection, selects
from cdc_postgres.replication import slot
from tests.postgres.streaming import LARGE, changes, streaming
from tests.support.waiting import eventually

ITEMS = "CREATE TABLE items (id int PRIMARY KEY, n int); INSERT INTO items SELECT generate_series(1, 3), 0;"


def test_change_is_held_back_until_a_select_can_see_it(make_rig, own_server):
    settings = {"synchronous_standby_names": "absent", "synchronous_commit": "local"}
    rig = make_rig(own_server(Postgres, settings=settings))
    streaming(rig, ITEMS)
    rig.sql("UPDATE items SET n = 0 WHERE id = 2")  # the first change of a table waits for a reason of its own
    rig.wait()
    with ThreadPoolExecutor() as threads:
        threads.submit(rig.sql, "SET synchronous_commit = on; UPDATE items SET n = 1 WHERE id = 1")
        [(pid,)] = eventually(lambda: rig.sql("SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"))
        try:
            with pytest.raises(FatalError, match="has not caught up"):
                rig.wait(timeout=3)
            assert len(rig.events("items", settled=True)) == 4
        finally:
            rig.sql("SELECT pg_cancel_backend(%s)", [pid])  # it stops waiting, and is committed
    assert changes(rig)[4:] == [("u", None, {"id": 1, "n": 1})]


def test_value_from_a_commit_that_a_crash_could_undo_is_flushed_before_it_is_logged(make_rig, own_server, monkeypatch):
    postgres = own_server(Postgres, settings={"wal_writer_delay": "10s", "wal_writer_flush_after": "1GB"})
    rig = make_rig(postgres)
    streaming(rig, f"{ITEMS} ALTER TABLE items ADD body text; UPDATE items SET body = {LARGE}")
    by_keys, commit, unflushed, flushed_at_commit = selects.TableSelects.by_keys, writer.BatchWriter.commit, [], []

    def read_after_an_asynchronous_commit(*arguments):
        if not unflushed:
            [(pid,)] = rig.sql("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'")
            next(child for child in postgres.process().children() if child.pid == pid).suspend()
            rig.sql("SET synchronous_commit = off; UPDATE items SET body = 'async' WHERE id = 1")
            unflushed.extend(rig.sql("SELECT pg_current_wal_insert_lsn()::text")[0])
        return by_keys(*arguments)

    def note_flush(*arguments):
        if unflushed:
            flushed_at_commit.extend(rig.sql("SELECT pg_current_wal_flush_lsn() >= %s::pg_lsn", unflushed)[0])
        commit(*arguments)

    monkeypatch.setattr(selects.TableSelects, "by_keys", read_after_an_asynchronous_commit)
    monkeypatch.setattr(writer.BatchWriter, "commit", note_flush)
    rig.sql("UPDATE items SET n = 1 WHERE id = 1")
    assert eventually(lambda: flushed_at_commit)[0] is True
    assert changes(rig)[3] == ("u", None, {"id": 1, "n": 1, "body": "async"})


def test_slot_is_confirmed_past_writes_to_other_tables_and_databases(rig, make_rig):
    streaming(rig, ITEMS)
    rig.sql("CREATE TABLE elsewhere AS SELECT generate_series(1, 100000)")
    make_rig().sql("CREATE TABLE elsewhere AS SELECT generate_series(1, 100000)")
    [(end,)] = rig.sql("SELECT pg_current_wal_lsn()::text")
    passed = "SELECT confirmed_flush_lsn >= %s::pg_lsn FROM pg_replication_slots WHERE slot_name = %s"
    eventually(lambda: rig.sql(passed, [end, rig.slot])[0][0])


def test_slow_query_does_not_cost_the_stream(rig, monkeypatch):
    monkeypatch.setitem(slot._SESSION, "wal_sender_timeout", "3s")
    read, senders = selects.TableSelects.chunk_after, []

    def slow(*arguments):
        senders.append(rig.sql("SELECT active_pid FROM pg_replication_slots WHERE slot_name = %s", [rig.slot]))
        rig.sql("SELECT pg_sleep(5)")
        senders.append(rig.sql("SELECT active_pid FROM pg_replication_slots WHERE slot_name = %s", [rig.slot]))
        return read(*arguments)

    monkeypatch.setattr(selects.TableSelects, "chunk_after", slow)
    streaming(rig, ITEMS)
    assert senders == [senders[0]] * 2


def test_refresh_never_queues_behind_a_migration(rig, monkeypatch):
    """Holding one partition while it waits for another, a refresh could cost the migration a deadlock."""
    monkeypatch.setitem(connection._SESSION, "lock_timeout", "0")  # so that any wait would last
    ddl = "CREATE TABLE items (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE other (id int PRIMARY KEY);"
    ddl += "".join(f"CREATE TABLE p{id} PARTITION OF items FOR VALUES IN ({id});" for id in (1, 2))
    streaming(rig, ddl + "INSERT INTO items VALUES (1), (2)", ["items", "other"])
    read, attempts = selects.TableSelects.chunk_after, []
    monkeypatch.setattr(selects.TableSelects, "chunk_after", lambda *arguments: attempts.append(1) or read(*arguments))
    with rig.connect() as migration:
        migration.execute("LOCK TABLE p2")
        rig.pipeline().connectors["store"].request_refresh(rig.topic("items"))
        eventually(lambda: attempts)
        rig.sql("INSERT INTO other VALUES (1)")
        eventually(lambda: rig.events("other", settled=True), timeout=20)
        migration.execute("ALTER TABLE items ADD n int DEFAULT 1")
    rig.assert_topic_equals_table("items")


@pytest.mark.timeout(420)
def test_postgres_can_shut_down_while_kafka_is_away_and_nothing_is_lost(make_rig, own_server):
    postgres, kafka = own_server(Postgres), own_server(KafkaBroker)
    rig = make_rig(postgres, kafka)
    streaming(rig, ITEMS, cache={"items": {"from": "items", "key": "{id}"}})
    kafka.stop(signal.SIGKILL)
    rig.sql("UPDATE items SET n = 1 WHERE id = 1")

    postgres.stop()  # which kills it, if it takes a minute
    assert "database system is shut down" in postgres.log.read_text()

    postgres.start()
    rig.sql("DELETE FROM items WHERE id = 2")
    kafka.start()
    rig.wait(timeout=180)
    assert [op for op, _, _ in changes(rig)] == [*"rrrud"]
    assert rig.keys() == {"1": {"id": "1", "n": "1"}, "3": {"id": "3", "n": "0"}}


def test_unsafe_table_is_unpublished_even_while_a_topic_is_being_swept(rig, monkeypatch):
    streaming(rig, ITEMS + "CREATE TABLE other (id int PRIMARY KEY)", ["items", "other"])
    scanning = []
    monkeypatch.setattr(LiveKeys, "advance", lambda _: scanning.append(time.sleep(0.01)))  # a topic without end
    rig.sql("TRUNCATE items")
    eventually(lambda: scanning)
    rig.sql("ALTER TABLE other DROP CONSTRAINT other_pkey")
    eventually(lambda: rig.sql("SELECT tablename FROM pg_publication_tables") == [("items",)], timeout=20)
