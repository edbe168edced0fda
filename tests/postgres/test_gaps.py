"""Streams that cannot be resumed heal by a refresh, and those that can do not."""

import json
import shutil
import signal
import subprocess

import psycopg
import pytest
from confluent_kafka import Producer
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from cdc.dev.servers import Postgres
from cdc.errors import FatalError
from tests.postgres.streaming import LARGE, changes, drop_slot, reads, streaming
from tests.support.forked import ForkedReader
from tests.support.waiting import eventually

ITEMS = "CREATE TABLE items (id int PRIMARY KEY, n int); INSERT INTO items SELECT generate_series(1, 3), 0;"
IN_THE_GAP = "DELETE FROM items WHERE id = 1; UPDATE items SET n = 1 WHERE id = 2; INSERT INTO items VALUES (4, 0)"


def advance_slot(rig):
    free = "SELECT pg_replication_slot_advance(slot_name, pg_current_wal_lsn()) FROM pg_replication_slots"
    eventually(lambda: rig.sql(f"{free} WHERE slot_name = %s AND NOT active", [rig.slot]))


def replace_slot(rig):
    drop_slot(rig)
    rig.sql("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [rig.slot])


def delete_topic(rig, name):
    for answer in rig.kafka.delete_topics([f"{rig.name}.store.{name}"]).values():
        answer.result()


def copy_disk(source, target):
    shutil.rmtree(target, ignore_errors=True)
    subprocess.run(["cp", "-a", source, target], check=True)


def make_standby(own_server, primary, rig, **settings):
    standby = own_server(Postgres, start=False, settings={"hot_standby_feedback": "on", **settings})
    standby.make_directory(standby.directory)
    password = standby.write("password", (primary.directory / "password").read_text())
    copy = ["--write-recovery-conf", "--create-slot", "--slot=standby", "--checkpoint=fast", "--no-sync"]
    url = make_conninfo(rig.url, application_name="standby", password=password.read_text())
    standby.run([standby.program("pg_basebackup"), "-D", standby.data, "-d", url, *copy])
    standby.start()
    return standby


def with_both_hosts(rig, primary, standby):
    host = conninfo_to_dict(rig.url)["host"]
    ports = f"{standby.port()},{primary.port()}"
    rig.environment["DATABASE_URL"] = make_conninfo(rig.url, host=f"{host},{host}", port=ports)
    rig.url = make_conninfo(rig.environment["DATABASE_URL"], target_session_attrs="primary")


def on(server, statement):
    with psycopg.connect(server.address, autocommit=True) as connection:
        return connection.execute(statement).fetchall()


def wait_for_replay(primary, standby):
    [(lsn,)] = on(primary, "SELECT pg_current_wal_flush_lsn()")
    eventually(lambda: on(standby, f"SELECT pg_last_wal_replay_lsn() >= '{lsn}'")[0][0])


@pytest.mark.parametrize("lose", [drop_slot, advance_slot, replace_slot], ids=lambda step: step.__name__)
def test_slot_that_lost_changes_heals(rig, lose):
    streaming(rig, ITEMS).stop()
    rig.sql(IN_THE_GAP)
    lose(rig)
    rig.start()
    rig.assert_topic_equals_table("items")


def test_dropped_publication_heals(rig):
    streaming(rig, ITEMS)
    rig.sql(f"DROP PUBLICATION {rig.slot}; {IN_THE_GAP}")
    rig.assert_topic_equals_table("items")


@pytest.mark.parametrize("topic", ["public.items", "_checkpoint"])
def test_lost_topic_heals_under_a_running_reader(rig, topic):
    streaming(rig, ITEMS)
    delete_topic(rig, topic)
    rig.sql(IN_THE_GAP)
    rig.assert_topic_equals_table("items")


def test_versions_keep_growing_when_the_checkpoint_is_lost_and_the_clock_is_behind(rig):
    streaming(rig, ITEMS).stop()
    ahead = rig.events("items")[-1]
    ahead["version"] += 3600 * 10**6  # as if a server with a fast clock had written it
    producer = Producer({"bootstrap.servers": rig.addresses["KAFKA_BROKERS"], "partitioner": "murmur2"})
    producer.produce(rig.topic("items"), json.dumps(ahead), b'{"id":3}')
    producer.flush()
    delete_topic(rig, "_checkpoint")
    rig.sql("UPDATE items SET n = 1")
    rig.start()
    assert [after["n"] for _, _, after in changes(rig)] == [0, 0, 0, 0, 1, 1, 1]


def test_change_that_postgres_cannot_send_stops_only_its_table_until_the_row_is_corrected(rig):
    rig.create_database("ENCODING WIN1252 TEMPLATE template0")
    streaming(rig, ITEMS + "CREATE TABLE notes (id int PRIMARY KEY, body text)", ["items", "notes"])
    rig.sql(rf"INSERT INTO notes VALUES (1, E'\x81'); {IN_THE_GAP}")
    eventually(lambda: rig.topic_rows("items") == rig.table_rows("items"))
    rig.sql("UPDATE notes SET body = 'corrected'")
    rig.assert_topic_equals_table("items", "notes")


def test_invalidated_slot_heals(make_rig, own_server):
    rig = make_rig(own_server(Postgres, settings={"max_slot_wal_keep_size": "1MB"}))
    streaming(rig, ITEMS).stop()
    rig.sql(IN_THE_GAP)

    def invalidated():
        rig.sql("SELECT pg_logical_emit_message(true, 'filler', ''), pg_switch_wal()")
        rig.sql("CHECKPOINT")
        return rig.sql("SELECT wal_status FROM pg_replication_slots") == [("lost",)]

    eventually(invalidated)
    rig.start()
    rig.assert_topic_equals_table("items")


@pytest.mark.parametrize("written_since", [0, 50_000], ids=["behind the checkpoint", "past it again"])
def test_restored_disk_heals(make_rig, own_server, written_since):
    postgres = own_server(Postgres)
    rig = make_rig(postgres)
    running = streaming(rig, ITEMS)
    postgres.stop()
    copy_disk(postgres.data, postgres.directory / "backup")
    postgres.start()
    rig.sql(IN_THE_GAP)
    rig.assert_topic_equals_table("items")
    assert reads(rig) == [1, 2, 3], "a restart alone is no gap"
    running.stop()

    postgres.stop()
    copy_disk(postgres.directory / "backup", postgres.data)
    postgres.start()
    rig.sql(f"CREATE TABLE filler AS SELECT generate_series(1, {written_since})")
    rig.start()
    rig.assert_topic_equals_table("items")


def test_disk_restored_to_before_a_value_that_was_read_heals(make_rig, own_server):
    """The stream's own position is in both histories. Only the SELECT for the large value saw the lost one."""
    postgres = own_server(Postgres)
    rig = make_rig(postgres)
    streaming(rig, f"{ITEMS} ALTER TABLE items ADD body text; UPDATE items SET body = {LARGE}").stop()
    rig.sql("UPDATE items SET n = 1; INSERT INTO items SELECT generate_series(4, 3000)")
    postgres.stop()
    copy_disk(postgres.data, postgres.directory / "backup")
    postgres.start()
    rig.sql("UPDATE items SET body = 'from a future that is lost' WHERE id = 1")
    eventually(ForkedReader(rig, ("after", 1)).died)
    eventually(
        lambda: any(e["after"]["body"] == "from a future that is lost" for e in rig.events("items", settled=True))
    )

    postgres.stop()
    copy_disk(postgres.directory / "backup", postgres.data)
    postgres.start()
    rig.sql("CREATE TABLE filler AS SELECT generate_series(1, 50000)")
    rig.start()
    rig.assert_topic_equals_table("items")


def test_crash_of_postgres_doubles_nothing(make_rig, own_server):
    postgres = own_server(Postgres)
    rig = make_rig(postgres)
    streaming(rig, ITEMS)
    rig.sql(IN_THE_GAP)
    rig.wait()
    postgres.stop(signal.SIGKILL)  # its slot goes back to where it was last saved
    postgres.start()
    rig.sql("DELETE FROM items WHERE id = 4")
    assert [op for op, _, _ in changes(rig)] == [*"rrrducd"]


def test_another_database_stops_the_reader_until_it_is_accepted(rig):
    streaming(rig, ITEMS).stop()
    rig.create_database()
    rig.sql("CREATE TABLE items (id int PRIMARY KEY, n int); INSERT INTO items VALUES (3, 3)")
    error = rig.start().failure()
    assert isinstance(error, FatalError) and "--accept-new-database" in error.remedy
    assert rig.sql("SELECT count(*) FROM pg_publication") == [(0,)]
    assert len(rig.topic_rows("items")) == 3
    rig.start(accept_new_source=True)
    rig.assert_topic_equals_table("items")


def test_promoted_standby_goes_on_with_a_failover_slot_and_needs_a_refresh_before_17(make_rig, own_server):
    primary = own_server(Postgres)
    rig = make_rig(primary)
    standby = make_standby(own_server, primary, rig)
    with_both_hosts(rig, primary, standby)
    streaming(rig, ITEMS)

    def slot_is_synced():
        rig.sql("SELECT pg_log_standby_snapshot()")
        with psycopg.connect(make_conninfo(standby.address, dbname=rig.name), autocommit=True) as connection:
            wait_for_replay(primary, standby)
            connection.execute("SET statement_timeout = '5s'")
            try:
                connection.execute("SELECT pg_sync_replication_slots()")
            except (psycopg.OperationalError, psycopg.InternalError):
                return False  # the slot moved on while it was being copied
        return on(standby, "SELECT slot_name FROM pg_replication_slots WHERE synced AND NOT temporary")

    if rig.major >= 17:
        eventually(slot_is_synced)
    rig.sql("UPDATE items SET n = 5 WHERE id = 3")
    rig.wait()
    wait_for_replay(primary, standby)
    primary.stop(signal.SIGKILL)
    on(standby, "SELECT pg_promote()")
    rig.sql(IN_THE_GAP)
    rig.assert_topic_equals_table("items")
    assert [op for op, _, _ in changes(rig)] == [*("rrruduc" if rig.major >= 17 else "rrrurrrd")]


def test_standby_promoted_without_our_last_changes_heals(make_rig, own_server):
    primary = own_server(Postgres)
    rig = make_rig(primary)
    running = streaming(rig, ITEMS)
    standby = make_standby(own_server, primary, rig)
    with_both_hosts(rig, primary, standby)
    standby.stop()
    rig.sql(IN_THE_GAP)
    rig.wait()
    running.stop()
    primary.stop(signal.SIGKILL)
    standby.start()
    on(standby, "SELECT pg_promote()")
    rig.start()
    rig.assert_topic_equals_table("items")
    assert len(rig.topic_rows("items")) == 3


def test_second_reader_stands_by_and_takes_over(rig):
    rig.sql(ITEMS)
    rig.configure(["items"])
    first = rig.run()
    rig.wait()
    second = rig.run()
    eventually(lambda: "Standing by" in second.log)
    rig.sql("UPDATE items SET n = 1 WHERE id = 1")
    rig.wait()
    assert first.log.count("Streaming") == 1 and "Streaming" not in second.log

    first.supervisor.kill()
    rig.sql("UPDATE items SET n = 2 WHERE id = 1")
    assert [(op, after["n"]) for op, _, after in changes(rig)][3:] == [("u", 1), ("u", 2)]
