"""Reading tables beside the stream, and resuming after a kill at each step of the commit."""

import json
from itertools import pairwise

import pytest

from cdc.errors import FatalError
from cdc.reader import transaction, writer
from cdc_postgres import selects
from cdc_postgres.reader import session, snapshot
from cdc_postgres.reader.tables import CapturedTable
from tests.postgres.streaming import changes, reads, streaming
from tests.support.forked import ForkedReader
from tests.support.waiting import eventually

ITEMS = "CREATE TABLE items (id int PRIMARY KEY, n int); INSERT INTO items SELECT generate_series(1, {}), 0;"
RELOAD = "TRUNCATE items; INSERT INTO items SELECT generate_series(1, {}), 0"

at_each_step = pytest.mark.parametrize("step", ["before", "after"])


def after_first_chunk_is_read(monkeypatch, action):
    """Runs `action` between a chunk's SELECT and its mark."""
    read, pending = selects.TableSelects.chunk_after, [action]

    def after(*arguments):
        chunk = read(*arguments)
        while pending:
            pending.pop()()
        return chunk

    monkeypatch.setattr(selects.TableSelects, "chunk_after", after)


def crash(rig, step, commit):
    reader = ForkedReader(rig, (step, commit))
    eventually(reader.died)


def test_changes_made_while_a_chunk_waits_win_over_it(rig, monkeypatch):
    writes = "UPDATE items SET n = 1 WHERE id = 1; DELETE FROM items WHERE id = 2; UPDATE items SET id = 9 WHERE id = 3"
    after_first_chunk_is_read(monkeypatch, lambda: rig.sql(writes))
    streaming(rig, ITEMS.format(4))
    rig.assert_topic_equals_table("items")
    assert reads(rig) == [4]


def test_chunk_brings_no_row_back_if_its_table_is_truncated_meanwhile(rig, monkeypatch):
    after_first_chunk_is_read(monkeypatch, lambda: rig.sql("TRUNCATE items; INSERT INTO items VALUES (7, 7)"))
    streaming(rig, ITEMS.format(4))
    assert rig.topic_rows("items") == [{"id": 7, "n": 7}]


def test_snapshot_waits_for_a_transaction_that_wrote_before_the_table_was_published(rig):
    streaming(rig, "CREATE TABLE items (id int PRIMARY KEY); CREATE TABLE late (id int PRIMARY KEY)").stop()
    with rig.connect() as slow:
        slow.execute("INSERT INTO late VALUES (1)")
        rig.configure(["items", "late"])
        rig.start()
        eventually(lambda: rig.topic("late") in rig.kafka.list_topics().topics)
        with pytest.raises(FatalError, match=r"refreshing public\.late"):
            rig.wait(timeout=3)
    rig.assert_topic_equals_table("late")


def test_chunks_of_a_first_snapshot_share_a_batch_until_it_holds_a_change(rig, monkeypatch):
    steps, read, commit = [], selects.TableSelects.chunk_after, writer.BatchWriter.commit

    def noted_read(*arguments):
        chunk = read(*arguments)
        steps.append("read")
        if steps.count("read") in (5, 10, 15):
            rig.sql("UPDATE items SET n = n + 1 WHERE id = 40")
            steps.append("change")
        return chunk

    monkeypatch.setattr(selects.TableSelects, "chunk_after", noted_read)
    monkeypatch.setattr(writer.BatchWriter, "commit", lambda *arguments: steps.append("commit") or commit(*arguments))
    monkeypatch.setattr(selects, "MAX_ROWS", 2)
    monkeypatch.setattr(session, "CHUNKS_SECONDS", 60)
    monkeypatch.setattr(transaction, "MAX_SECONDS", 60)
    streaming(rig, ITEMS.format(40))
    rig.assert_topic_equals_table("items")
    assert ("read", "read") in pairwise(steps)
    assert ("change", "read") not in pairwise(steps)


def test_chunks_are_bounded_in_bytes_too(rig, monkeypatch):
    monkeypatch.setattr(selects, "MAX_BYTES", 10_000)
    streaming(rig, ITEMS.format(30) + "ALTER TABLE items ADD body text DEFAULT repeat('x', 4000)")
    assert reads(rig) == list(range(1, 31))
    marks = [event["source"]["txId"] for event in rig.events("items")]
    assert max(map(marks.count, marks)) == 3


@at_each_step
def test_snapshot_resumes_in_the_middle(rig, step):
    rig.sql(ITEMS.format(50))
    rig.configure(["items"])
    crash(rig, step, 4)
    assert 0 < len(eventually(lambda: rig.events("items", settled=True))) < 50
    rig.start()
    assert reads(rig) == list(range(1, 51))


@at_each_step
def test_large_transaction_resumes_in_the_middle(rig, step):
    streaming(rig, ITEMS.format(0)).stop()
    rig.sql("INSERT INTO items SELECT generate_series(1, 5000), 0")
    crash(rig, step, 2)
    assert 0 < len(eventually(lambda: rig.events("items", settled=True))) < 5000
    rig.start()
    assert [(op, after["id"]) for op, _, after in changes(rig)] == [("c", id) for id in range(1, 5001)]


@at_each_step
def test_small_transactions_are_each_logged_once(rig, step):
    streaming(rig, ITEMS.format(0)).stop()
    for id in range(20):
        rig.sql("INSERT INTO items VALUES (%s, 0)", [id])
    crash(rig, step, 1)
    rig.start()
    assert [(op, after["id"]) for op, _, after in changes(rig)] == [("c", id) for id in range(20)]


@at_each_step
def test_truncate_resumes_in_the_middle(rig, step):
    streaming(rig, ITEMS.format(50)).stop()
    rig.sql("TRUNCATE items; INSERT INTO items VALUES (1, 1)")
    crash(rig, step, 2)
    rig.start()
    assert [op for op, _, _ in changes(rig)][50:] == ["c", *["d"] * 49]


def test_truncate_during_a_sweep_gets_a_sweep_of_its_own(rig, monkeypatch):
    streaming(rig, ITEMS.format(4))
    look_up, pending = selects.TableSelects.by_keys, ["TRUNCATE items; INSERT INTO items VALUES (4, 1)"]
    monkeypatch.setattr(snapshot, "MAX_KEYS", 2)

    def by_keys(self, keys):
        if pending and b'{"id":3}' in keys:  # the first two were found, and are not looked up again
            rig.sql(pending.pop())
        return look_up(self, keys)

    monkeypatch.setattr(selects.TableSelects, "by_keys", by_keys)
    rig.sql(RELOAD.format(4))
    eventually(lambda: not pending)
    rig.assert_topic_equals_table("items")


def test_requests_that_any_role_can_write_do_no_harm(rig):
    streaming(rig, ITEMS.format(2))
    topic = rig.topic("items")
    keys = ['{"id":"1); DROP TABLE items; --"}', '{"other":1}', "not json", '{"id": 1}', '{"id":"1"}', '{"id":2}']
    with rig.connect(autocommit=True) as anyone:
        for content in [
            b"\xff\x00",
            b"[" * 100_000,
            b"x" * 1_000_000,
            b'{"type":"mark","token":"00"}',
            b'{"type":"barrier","token":{"a":1}}',
            b'{"type":"refresh","topic":"someone.else"}',
            json.dumps({"type": "refresh", "topic": topic, "keys": keys}).encode(),
        ]:
            for transactional in (True, False):
                anyone.execute(
                    "SELECT pg_logical_emit_message(%s, %s, %s)", [transactional, f"headrace.{rig.slot}", content]
                )
    assert [(op, after["id"]) for op, _, after in changes(rig) if after] == [("r", 1), ("r", 2), ("r", 2)]
    assert [before for op, before, _ in changes(rig) if op == "d"] == [{"id": "1); DROP TABLE items; --"}]
    rig.assert_topic_equals_table("items")


def test_snapshot_starts_again_if_the_order_of_its_key_changes(rig, monkeypatch):
    monkeypatch.setattr(selects, "MAX_ROWS", 2)
    rig.sql(
        'CREATE COLLATION other FROM "C"; CREATE TABLE items (id text PRIMARY KEY);'
        "INSERT INTO items VALUES ('a'), ('b'), ('c')"
    )
    after_first_chunk_is_read(monkeypatch, lambda: rig.sql("ALTER TABLE items ALTER id TYPE text COLLATE other"))
    streaming(rig, "SELECT")
    assert reads(rig)[-3:] == [*"abc"] and reads(rig).count("a") == 2


def test_wait_passes_though_a_table_is_truncated_during_each_sweep(rig, monkeypatch):
    streaming(rig, ITEMS.format(1))
    look_up = selects.TableSelects.by_keys

    def by_keys(self, keys):
        rig.sql(RELOAD.format(1))
        return look_up(self, keys)

    monkeypatch.setattr(selects.TableSelects, "by_keys", by_keys)
    rig.sql(RELOAD.format(1))
    rig.wait(timeout=20)


def test_topic_that_the_last_release_was_emptying_is_refreshed(rig, monkeypatch):
    running = streaming(rig, ITEMS.format(4))
    with monkeypatch.context() as patch:  # it noted a TRUNCATE so, and was stopped before its deletes
        patch.setattr(CapturedTable, "note_truncate", lambda self: setattr(self.state, "clearing", True) or self.save())
        rig.sql(RELOAD.format(2))
        rig.wait()
        running.stop()
    rig.start()
    rig.assert_topic_equals_table("items")
