"""An update that leaves a TOAST value unchanged is an event of its own, also when a migration comes between."""

import base64
import re
from contextlib import contextmanager

import pytest

from cdc_postgres.reader import tables
from tests.postgres.streaming import LARGE, changes, streaming
from tests.support.waiting import eventually

TABLES = f"""
    CREATE TABLE items (id int PRIMARY KEY, n int, body text, secret text); CREATE TABLE other (id serial PRIMARY KEY);
    INSERT INTO items VALUES (1, 0, {LARGE}, 'hunter2'), (2, 0, 'small', 'hunter2')"""


def stopped_after_snapshot(rig, **rules):
    streaming(rig, TABLES, [{"name": "items", **rules}, "other"]).stop()
    return rig.sql("SELECT body FROM items WHERE id = 1")[0][0]


def history(rig, id):
    """Of one row, after the snapshot."""
    rows = [(op, after) for op, before, after in changes(rig) if (after or before)["id"] == id]
    return [(op, after and after["n"], after and after.get("body")) for op, after in rows[1:]]


def pass_another_table(rig):
    [(id,)] = rig.sql("INSERT INTO other DEFAULT VALUES RETURNING id")
    eventually(lambda: {"id": id} in [event["after"] for event in rig.events("other", settled=True)])


@contextmanager
def reader_behind_a_lock(rig):
    with rig.connect() as migration:
        migration.execute("LOCK TABLE items")
        running = rig.start()
        pass_another_table(rig)
        yield migration, running


@pytest.mark.parametrize("migration", ["ADD extra int DEFAULT 1", "DROP secret", "ALTER n TYPE bigint"])
def test_updates_before_and_after_a_migration_of_another_column_are_each_streamed(rig, migration):
    body = stopped_after_snapshot(rig)
    for statement in ("UPDATE items SET n = 1", f"ALTER TABLE items {migration}", "UPDATE items SET n = 2"):
        rig.sql(statement)
    rig.start()
    assert history(rig, 1) == [("u", 1, body), ("u", 2, body), ("r", 2, body)]


def test_update_whose_value_was_dropped_with_its_column_comes_as_a_read(rig):
    stopped_after_snapshot(rig)
    rig.sql("UPDATE items SET n = 1")
    rig.sql("ALTER TABLE items DROP body")
    rig.start()
    assert set(history(rig, 1)) == {("r", 1, None)}


def test_excluded_column_that_took_the_name_of_a_toast_value_is_not_read_in_its_place(rig):
    stopped_after_snapshot(rig, exclude=["secret"])
    rig.sql("UPDATE items SET n = 1")
    with reader_behind_a_lock(rig) as (migration, _):
        migration.execute("ALTER TABLE items DROP body; ALTER TABLE items RENAME secret TO body")
    assert set(history(rig, 1)) == {("r", 1, None)}


@pytest.mark.parametrize("restart", [False, True])
def test_locked_table_holds_up_no_other_row_and_each_change_follows_in_order(rig, restart):
    body = stopped_after_snapshot(rig)
    rig.sql("UPDATE items SET n = 1")
    # This update arrives whole, and in a later batch than the one that it must not overtake.
    rig.sql("INSERT INTO other SELECT generate_series(-3000, -1); UPDATE items SET n = 2, body = body || ''")
    with reader_behind_a_lock(rig) as (migration, running):
        assert [event["after"]["id"] for event in rig.events("items")[2:]] == [2, 2]
        if restart:
            running.stop()
            rig.start()
            pass_another_table(rig)
        migration.execute("UPDATE items SET n = 3; ALTER TABLE items ADD extra int")
    assert history(rig, 1)[:3] == [("u", 1, body), ("u", 2, body), ("u", 3, body)]
    rig.assert_topic_equals_table("items")


def test_altered_table_that_is_locked_again_holds_up_no_refresh_of_another(rig):
    body = stopped_after_snapshot(rig)
    rig.sql("ALTER TABLE items ADD extra int DEFAULT 0; UPDATE items SET n = 1")
    with reader_behind_a_lock(rig):
        rig.sql("ALTER TABLE other ADD note text DEFAULT 'read again'")
        eventually(lambda: rig.events("other", settled=True)[-1]["after"].get("note"))
    assert history(rig, 1) == [("u", 1, body), ("r", 1, body)]


def test_postponed_changes_keep_masked_values_out_of_the_checkpoint(rig):
    body = stopped_after_snapshot(rig, mask={"secret": {"constant": "***"}})
    rig.sql("UPDATE items SET n = 1")
    with reader_behind_a_lock(rig) as (_, running):
        running.stop()
    rig.start()
    assert history(rig, 1) == [("r", 1, body)]
    stored = b"".join(record.value or b"" for record in rig.records(f"{rig.name}.store._checkpoint"))
    assert not re.search(b"hunter2|" + base64.b64encode(b"hunter2"), stored)


def test_postponed_change_does_not_bring_back_a_truncated_row(rig):
    stopped_after_snapshot(rig)
    rig.sql("UPDATE items SET n = 1; UPDATE items SET body = 'short'; TRUNCATE items")
    with reader_behind_a_lock(rig):
        pass
    rig.assert_topic_equals_table("items")


def test_more_changes_than_the_checkpoint_holds_come_as_a_read(rig, monkeypatch):
    monkeypatch.setattr(tables, "MAX_POSTPONED_BYTES", 10)
    body = stopped_after_snapshot(rig)
    rig.sql("UPDATE items SET n = 1")
    with reader_behind_a_lock(rig):
        pass
    assert history(rig, 1) == [("r", 1, body)]
