"""No message is lost or sent twice while the outbox is another table, or out of the publication."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from cdc.errors import FatalError
from cdc.operations import dlq
from cdc_postgres.connection import _SESSION
from cdc_postgres.reader import outbox_catch_up
from tests.outbox.sending import INSERT, insert_and_delete, payloads, prepare
from tests.support.forked import ForkedReader
from tests.support.waiting import eventually

SWAP = """
    LOCK outbox; CREATE TABLE fresh (LIKE outbox INCLUDING ALL); INSERT INTO fresh SELECT * FROM outbox;
    ALTER SEQUENCE outbox_id_seq OWNED BY fresh.id; DROP TABLE outbox; ALTER TABLE fresh RENAME TO outbox"""
SLOTS = "SELECT slot_name FROM pg_replication_slots WHERE database = current_database()"


def test_swaps_under_load_and_through_crashes_lose_and_repeat_nothing(rig):
    topic, done, written = prepare(rig), threading.Event(), []

    def write():
        with rig.connect() as connection:
            while not done.wait(0.005):
                connection.execute(INSERT, [topic, "k", str(len(written))])
                if len(written) % 2:
                    connection.execute("DELETE FROM outbox WHERE id = currval('outbox_id_seq')")
                connection.commit()
                written.append(len(written))

    def swap():
        rig.sql(SWAP)
        count = len(written)
        eventually(lambda: len(written) > count + 20)

    running = rig.start()
    rig.wait()
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write)
        try:
            eventually(lambda: len(written) > 20)
            swap()
            rig.wait()
            running.stop()
            swap()
            swap()  # so the table in between is never published
            for crash in [("before", 1), ("after", 1), ("after", 2)]:
                eventually(ForkedReader(rig, crash).died)
            rig.start()
            eventually(lambda: rig.wait() or rig.sql(SLOTS) == [(rig.slot,)])
        finally:
            done.set()
        writer.result()
    rig.wait()
    assert payloads(rig, topic) == written


def test_messages_flow_while_the_table_is_unpublished_and_hold_no_wal(rig):
    topic = prepare(rig, headers="meta")
    rig.start()
    rig.wait()
    rig.sql("ALTER TABLE outbox DROP CONSTRAINT outbox_pkey")
    with pytest.raises(FatalError, match="no primary key"):
        rig.wait()
    with rig.connect() as slow:
        slow.execute(INSERT, [topic, "k", '"last"'])
        rig.sql("""INSERT INTO outbox VALUES (70, %s, 'k', '["it''s é\\n", 1.10]', '{"a": "b"}')""", [topic])
        [(lsn,)] = rig.sql("SELECT pg_current_wal_lsn()")
        freed = "SELECT 1 FROM pg_replication_slots WHERE slot_name = %s AND confirmed_flush_lsn >= %s"
        eventually(lambda: rig.sql(freed, [rig.slot, lsn]))
        [record] = rig.records(topic)
        assert (record.value.decode(), record.headers) == ('["it\'s é\\n",1.10]', {"id": b"70", "a": b"b"})
    rig.sql("ALTER TABLE outbox ADD PRIMARY KEY (id)")
    rig.wait()
    assert payloads(rig, topic)[1:] == ["last"]


def test_rows_copied_under_the_outboxs_own_name_wait_for_a_decision(rig):
    topic = prepare(rig)
    swap = """ALTER TABLE outbox RENAME TO former; CREATE TABLE outbox (LIKE former INCLUDING ALL);
              INSERT INTO outbox SELECT * FROM former; ALTER SEQUENCE outbox_id_seq OWNED BY outbox.id;
              DROP TABLE former"""
    running = rig.start()
    rig.wait()
    rig.sql(INSERT, [topic, "k", "1"])
    running.stop()
    rig.sql(swap)  # of whose table the catalog keeps no trace
    rig.sql(f"BEGIN; SAVEPOINT migration; {swap}; RELEASE migration; COMMIT")
    rig.start()
    insert_and_delete(rig, topic, 2)
    with pytest.raises(FatalError, match=r"2 dead letter.*may be a copy"):
        rig.wait()
    dlq.dismiss(rig.pipeline())
    rig.wait()
    assert payloads(rig, topic) == [1, 2]


def test_reading_the_copy_outlasts_time_limits_and_goes_on_after_a_cancel(rig, monkeypatch):
    monkeypatch.setitem(_SESSION, "statement_timeout", "2s")
    monkeypatch.setattr("cdc_postgres.connection.SILENCE_SECONDS", 2)
    held = "WHERE (SELECT set_config('lock_timeout', '0', true) || pg_advisory_xact_lock(7)::text) = '0' ORDER BY"
    monkeypatch.setattr(outbox_catch_up, "_INSERTS", outbox_catch_up._INSERTS.replace("ORDER BY", held))
    waiting = """SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'
                    AND now() - query_start > %s::interval"""
    topic = prepare(rig)
    running = rig.start()
    rig.wait()
    running.stop()
    rig.sql(SWAP)
    insert_and_delete(rig, topic, 1)
    with rig.connect() as holder:
        holder.execute("SELECT pg_advisory_xact_lock(7)")
        rig.start()
        eventually(lambda: rig.sql(waiting, ["3s"]))
        [(pid,)] = rig.sql(waiting, ["0"])
        rig.sql("SELECT pg_cancel_backend(%s)", [pid])
        eventually(lambda: (pid,) not in rig.sql(waiting, ["0"]))
    rig.wait()
    assert payloads(rig, topic) == [1]


def test_swap_on_a_server_without_the_plugin_is_reported_and_later_messages_flow(rig, monkeypatch):
    monkeypatch.setattr(outbox_catch_up, "_COPY", outbox_catch_up._COPY.replace("test_decoding", "not_installed"))
    topic = prepare(rig)
    rig.start()
    rig.wait()
    rig.sql(SWAP)
    with pytest.raises(FatalError, match=r"may not be sent.*not_installed"):
        rig.wait()
    dlq.dismiss(rig.pipeline())
    insert_and_delete(rig, topic, 1)
    rig.wait()
    assert payloads(rig, topic) == [1]


def test_columns_are_read_whatever_their_names_types_and_values():
    text = (
        b""" id[integer]:-7 "a ""b]:"[public."t[]:"[]]:'{x]:'' y}' at[timestamp with time zone]:null"""
        b""" yes[boolean]:true bits[bit varying]:B'101' word[text]:'null' empty[text]:''"""
    )
    assert outbox_catch_up.parse_columns(text) == [
        ("id", "integer", b"-7"),
        ('a "b]:', 'public."t[]:"[]', b"{x]:' y}"),
        ("at", "timestamp with time zone", None),
        ("yes", "boolean", b"t"),
        ("bits", "bit varying", b"101"),
        ("word", "text", b"null"),
        ("empty", "text", b""),
    ]
