"""What a webhook is told of a running pipeline, and what it is not."""

import threading
import time
from contextlib import closing

import pytest

from cdc import FatalError
from cdc.health.status import status
from cdc.kafka.groups import all_groups, delete_groups
from cdc.operations import dlq
from cdc.operations.check import check
from cdc.operations.orphans import find_orphans, remove_orphans
from cdc.operations.plan import plan
from cdc.operations.rebuild import rebuild
from cdc.verify import why_unverifiable
from cdc.worker import loop
from cdc.worker.stateless import delivery
from cdc.worker.stateless_store import MISSED_CHANGES, open_store
from cdc_postgres.reader.snapshot import IncrementalSnapshots
from tests.stateless.hooks import configure, drop_slot, letters
from tests.support.waiting import eventually
from tests.worker.compaction import compact_eagerly, wait_until_compacted

ORDERS = """
    CREATE TABLE orders (id int PRIMARY KEY, status text);
    INSERT INTO orders VALUES (1, 'paid'), (2, 'open'), (3, 'paid')
"""
ALL, PAID = {"from": "orders"}, {"from": "orders", "where": {"status": "paid"}}


def order(number, state, **more):
    return {"id": number, "status": state, **more}


def refresh(rig):
    rig.pipeline().connectors["store"].request_refresh(rig.topic("orders"))
    rig.wait()


def steps(rig):
    return {each.name: each.step for each in plan(rig.pipeline()).deliveries}


def test_every_change_is_told_from_now_or_from_the_beginning_with_no_old_rows_logged(rig, receiver, monkeypatch):
    rig.sql(ORDERS)
    configure(rig, receiver, ["orders"], {"all": ALL, "paid": PAID, "whole": {**ALL, "start": "beginning"}})
    [warning] = check(rig.pipeline())
    assert (warning.level, warning.at[-1]) == ("warning", "paid")
    assert warning.sql == 'ALTER TABLE "public"."orders" REPLICA IDENTITY FULL;'
    assert steps(rig) == {"hooks.all": "from_now", "hooks.paid": "from_now", "hooks.whole": "from_beginning"}
    rig.start()
    rig.wait()
    assert receiver.take() == {"whole": [("r", None, order(n, s)) for n, s in enumerate(["paid", "open", "paid"], 1)]}

    rig.sql("""
        UPDATE orders SET status = 'void' WHERE id = 1; UPDATE orders SET status = 'gone' WHERE id = 1;
        UPDATE orders SET status = 'held' WHERE id = 2; UPDATE orders SET status = 'paid' WHERE id = 2;
        DELETE FROM orders WHERE id = 3; INSERT INTO orders VALUES (4, 'open'); DELETE FROM orders WHERE id = 4
    """)
    rig.wait()
    told = receiver.take()
    assert told["paid"] == [("d", order(1, "paid"), None), ("c", None, order(2, "paid")), ("d", order(3, "paid"), None)]
    on_topic = sorted(rig.events("orders")[3:], key=lambda each: (each["after"] or each["before"])["id"])
    assert told["all"] == told["whole"] == [(each["op"], each["before"], each["after"]) for each in on_topic]
    sent = {each["version"]: each for each in receiver.accepted("all")}
    assert all(each.items() < sent[each["version"]].items() for each in on_topic)

    rig.sql("UPDATE orders SET status = 'void' WHERE id = 2")  # whose previous event came in an earlier batch
    rig.wait()
    assert receiver.take()["paid"] == [("d", order(2, "paid"), None)]

    refresh(rig)
    rig.sql("ALTER TABLE orders ADD note text DEFAULT 'new'")
    rig.wait()
    assert [each["op"] for each in rig.events("orders")[-4:]] == ["r"] * 4
    assert receiver.take() == {}
    pipeline = rig.pipeline()
    assert status(pipeline).healthy
    assert "holds no rows" in why_unverifiable(pipeline, pipeline.view("all"))

    a_week_on = time.time_ns() // 1_000_000 + 7 * 86_400_000  # when compaction may have overtaken the views
    monkeypatch.setattr(delivery, "now_ms", lambda: a_week_on + 60_000)
    rig.sql("UPDATE orders SET status = 'late' WHERE id = 1")
    with pytest.raises(FatalError, match=r"fell behind its topic by more than kafka\.history"):
        rig.wait()
    assert not status(pipeline).healthy
    assert receiver.take()["all"] == [("u", None, order(1, "late", note="new"))]


def test_gap_edit_and_lost_group_send_only_what_changed_and_rebuild_sends_all(rig, receiver, monkeypatch):
    rig.sql(f"{ORDERS}, (4, 'paid'), (5, 'paid'); ALTER TABLE orders REPLICA IDENTITY FULL")
    configure(rig, receiver, ["orders"], {"paid": {**PAID, "start": "beginning"}})
    with closing(rig.start()):
        rig.wait()
        assert len(receiver.take()["paid"]) == 4
    drop_slot(rig)
    rig.sql("""
        UPDATE orders SET status = 'void' WHERE id IN (1, 5); UPDATE orders SET status = 'paid' WHERE id = 2;
        DELETE FROM orders WHERE id = 3
    """)
    may_refresh, step = threading.Event(), IncrementalSnapshots.step
    monkeypatch.setattr(
        IncrementalSnapshots, "step", lambda *given, **named: may_refresh.is_set() and step(*given, **named)
    )
    with closing(rig.start()):
        eventually(lambda: rig.sql("SELECT 1 FROM pg_replication_slots WHERE slot_name = %s AND active", [rig.slot]))

        def is_streamed():  # so the refresh will find row 5 as its last event has it
            rig.sql("UPDATE orders SET status = 'gone' WHERE id = 5")
            return rig.events("orders", settled=True)[5:]

        eventually(is_streamed)
        may_refresh.set()
        rig.wait()
        assert receiver.take()["paid"] == [
            ("d", order(1, "paid"), None),
            ("r", None, order(2, "paid")),
            ("d", order(3, "paid"), None),
            ("d", order(5, "paid"), None),
        ]

    earlier = rig.pipeline()
    kafka = earlier.kafka
    [group] = (each for each in all_groups(kafka) if each.startswith(f"{rig.name}.hooks."))
    delete_groups(kafka, [group])
    assert group not in all_groups(kafka)
    configure(rig, receiver, ["orders"], {"paid": {**ALL, "start": "beginning", "rename": {"id": "number"}}})
    rig.set_keys(rebuild="manual")
    assert steps(rig) == {"hooks.paid": "edited"}
    rig.sql("UPDATE orders SET status = 'void' WHERE id = 4")
    rig.start()
    rig.wait()
    assert receiver.take() == {"paid": [("u", {"number": 4, "status": "paid"}, {"number": 4, "status": "void"})]}
    assert receiver.accepted()[-1]["key"] == {"number": 4}
    with closing(open_store(earlier, earlier.view("paid"))) as store:  # an instance with that file steps back
        assert [each.as_configured for each in store.generations()] == [False]

    pipeline, known = rig.pipeline(), {each["id"] for each in receiver.accepted()}
    with pytest.raises(FatalError, match="add --force"):
        rebuild(pipeline, pipeline.view("paid"), lambda *_: None)
    rebuild(pipeline, pipeline.view("paid"), lambda *_: None, force=True)
    assert len({each["id"] for each in receiver.accepted()} - known) == len(rig.events("orders"))


def test_failures_lose_nothing_and_only_a_refused_event_is_dead_lettered(rig, receiver, monkeypatch):
    monkeypatch.setattr(loop, "STOPPED_SECONDS", 0.2)
    rig.sql(ORDERS)
    configure(rig, receiver, ["orders"], {"all": ALL, "other": ALL})
    receiver.answer = lambda request: 503
    assert [each.level for each in check(rig.pipeline())] == ["error"]
    assert [each.level for each in check(rig.pipeline(), restarting=True)] == ["warning"]
    rig.start()
    rig.wait()

    def tries(code):
        return [each for each in receiver.requests if each.status == code and b'"all"' in each.body]

    rig.sql("UPDATE orders SET status = 'first' WHERE id = 1")
    eventually(lambda: len(tries(503)) > 1)
    receiver.answer = lambda request: 401
    eventually(lambda: tries(401))
    assert letters(rig) == []
    receiver.answer = lambda request: 422 if b"poison" in request.body and b'"all"' in request.body else 200
    rig.sql("UPDATE orders SET status = 'poison' WHERE id = 2; UPDATE orders SET status = 'second' WHERE id = 1")
    with pytest.raises(FatalError, match="422"):
        eventually(lambda: letters(rig)) and rig.wait()
    assert letters(rig) == [("hooks.all", '{"id":2}')]
    assert receiver.take()["all"] == [("u", None, order(1, "first")), ("u", None, order(1, "second"))]
    assert {each.events[0]["id"] for each in tries(503) + tries(401)} == {receiver.accepted("all")[0]["id"]}

    receiver.answer = lambda request: 200
    dlq.retry(rig.pipeline())
    rig.wait()
    assert receiver.take() == {"all": [("r", order(2, "poison"), order(2, "poison"))]}

    receiver.answer = lambda request: 422 if b"poison" in request.body and b'"all"' in request.body else 200
    rig.sql("UPDATE orders SET status = 'poison' WHERE id IN (1, 3); UPDATE orders SET status = 'soon' WHERE id = 1")
    eventually(lambda: ("hooks.all", '{"id":3}') in letters(rig))
    rig.sql("UPDATE orders SET status = 'later' WHERE id = 3")
    with pytest.raises(FatalError, match="never delivered"):
        eventually(lambda: ("hooks.all", '{"id":3}') not in letters(rig)) and rig.wait()
    assert receiver.take()["all"] == [("u", None, order(1, "soon")), ("u", None, order(3, "later"))]
    passed = {each.events[0]["id"] for each in tries(422) if len(each.events) == 1 and each.events[0]["key"]["id"] != 2}
    assert letters(rig) == sorted(("hooks.all", event_id) for event_id in passed)
    assert len(dlq.dismiss(rig.pipeline(), dlq.DeadLetterFilter(list(passed)))) == 2


def test_hidden_columns_leave_in_no_old_row_and_in_no_old_event(rig, receiver):
    rig.sql("""
        CREATE TABLE orders (id int PRIMARY KEY, status text, card text, email text, note text);
        ALTER TABLE orders REPLICA IDENTITY FULL;
        INSERT INTO orders SELECT n, 'paid', 'secret card', 'secret email', 'secret note' FROM generate_series(1, 2) n
    """)
    narrow = {**PAID, "columns": ["status"]}
    configure(rig, receiver, ["orders"], {"narrow": narrow})
    with closing(rig.start()):
        rig.wait()
        rig.sql("UPDATE orders SET note = 'secret too' WHERE id = 1; UPDATE orders SET status = 'void' WHERE id = 1")
        rig.wait()
    paid = {"status": "paid"}
    assert receiver.take() == {"narrow": [("u", paid, paid), ("d", paid, None)]}

    table = {"name": "orders", "exclude": ["card", "note"], "mask": {"email": {"constant": "x"}}}
    configure(rig, receiver, [table], {"narrow": narrow})
    with closing(rig.start()):
        rig.wait()
    views = {"narrow": narrow, "whole": {**ALL, "start": "beginning"}}
    configure(rig, receiver, [table], views)
    with closing(rig.start()):
        rig.wait()
    told = receiver.take()
    assert list(told) == ["whole"]
    assert ("u", order(1, "paid"), order(1, "void")) in told["whole"]
    assert not any(b"secret" in each.body for each in receiver.requests)

    configure(rig, receiver, [{**table, "mask": {"email": {"constant": "y"}}}], {"whole": views["whole"]})
    with closing(rig.start()):
        rig.wait()
    assert rig.events("orders")[-1]["after"]["email"] == "y"
    assert receiver.take() == {}
    pipeline = rig.pipeline()
    assert list(remove_orphans(pipeline, find_orphans(pipeline))) == [
        "Removed the view hooks.narrow (its position in its topic)."
    ]
    configure(rig, receiver, [table], views)
    assert steps(rig) == {"hooks.narrow": "from_now"}


@pytest.mark.extended
def test_recreated_topic_sends_no_row_and_is_reported_until_dismissed(rig, receiver):
    rig.sql(ORDERS)
    configure(rig, receiver, ["orders"], {"all": {**ALL, "start": "beginning"}})
    with closing(rig.start()):
        rig.wait()
    receiver.take()
    rig.kafka.delete_topics([rig.topic("orders")])[rig.topic("orders")].result()
    eventually(lambda: steps(rig) == {"hooks.all": "interrupted"})
    rig.start()
    with pytest.raises(FatalError, match=r"may have missed changes: its topic .* was created again"):
        rig.wait()
    assert letters(rig) == [("hooks.all", MISSED_CHANGES)]
    dlq.dismiss(rig.pipeline(), dlq.DeadLetterFilter([MISSED_CHANGES], "hooks.all"))
    rig.sql("DELETE FROM orders WHERE id = 1")
    rig.wait()
    assert receiver.take() == {"all": [("d", {"id": 1}, None)]}

    rig.sql("ALTER TABLE orders DROP CONSTRAINT orders_pkey, ADD PRIMARY KEY (id, status)")
    with pytest.raises(FatalError, match="another key"):
        rig.wait()
    assert receiver.take() == {}


@pytest.mark.extended
def test_changes_that_the_broker_has_really_compacted_away_are_reported(rig, receiver):
    rig.sql(ORDERS)
    configure(rig, receiver, ["orders"], {"all": ALL})
    rig.start("store")
    with closing(rig.start("hooks")):
        rig.wait()
    compact_eagerly(rig, "orders", tombstones_ms=100)
    rig.sql("INSERT INTO orders VALUES (9, 'brief'); DELETE FROM orders WHERE id = 9")
    wait_until_compacted(rig, {"orders": [9]})
    rig.start("hooks")
    with pytest.raises(FatalError, match="may have missed changes"):
        rig.wait()
    assert {"id": 9} not in [each["key"] for each in receiver.accepted()]


def test_change_from_before_a_rename_is_never_misread_and_the_refresh_delivers_its_row(rig, receiver):
    rig.sql(f"{ORDERS}; ALTER TABLE orders REPLICA IDENTITY FULL")
    configure(rig, receiver, ["orders"], {"all": ALL, "paid": PAID})
    rig.start("store")
    with closing(rig.start("hooks")):
        rig.wait()
    rig.sql("UPDATE orders SET status = 'paid' WHERE id = 2")
    eventually(lambda: len(rig.events("orders")) == 4)
    rig.sql("ALTER TABLE orders RENAME status TO state")
    eventually(lambda: len(rig.events("orders")) == 7)
    configure(rig, receiver, ["orders"], {"all": ALL, "paid": {**ALL, "where": {"state": "paid"}}})
    rig.start("hooks")
    rig.wait()
    assert receiver.take() == {
        "all": [("u", order(2, "open"), order(2, "paid"))],
        "paid": [("r", None, {"id": 2, "state": "paid"})],
    }


def test_change_from_while_a_column_had_another_name_is_told_unless_the_view_uses_that_column(rig, receiver):
    rig.sql(f"{ORDERS}; ALTER TABLE orders REPLICA IDENTITY FULL")
    configure(rig, receiver, ["orders"], {"ids": {**ALL, "columns": ["id"]}, "paid": PAID})
    rig.start("store")
    with closing(rig.start("hooks")):
        rig.wait()
    for statement, events in [
        ("ALTER TABLE orders RENAME status TO state", 6),
        ("INSERT INTO orders VALUES (4, 'paid')", 7),
        ("ALTER TABLE orders RENAME state TO status", 11),
    ]:
        rig.sql(statement)
        eventually(lambda events=events: len(rig.events("orders")) == events)
    rig.start("hooks")
    rig.wait()
    assert receiver.take() == {"ids": [("c", None, {"id": 4})], "paid": [("r", None, order(4, "paid"))]}


@pytest.mark.extended
def test_stream_is_told_of_from_its_first_results_on(rig, receiver, jvm):
    rig.sql(f"{ORDERS}; ALTER TABLE orders ADD at timestamptz DEFAULT '2026-03-01Z', REPLICA IDENTITY FULL")
    configure(rig, receiver, ["orders"], {"few": {"from": "counts", "where": {"n": {"lt": 3}}, "columns": ["n"]}})
    window = {"time": "at", "window": {"tumbling": "1d"}, "idle": "1s"}
    rig.set_keys(streams={"counts": {"from": "orders", "by": ["status"], "compute": {"n": "count(*)"}, **window}})
    rig.start()
    rig.wait(200)
    assert receiver.take() == {}
    rig.sql("INSERT INTO orders VALUES (4, 'paid'), (5, 'void')")
    rig.wait()
    assert receiver.take() == {"few": [("d", {"n": 2}, None), ("c", None, {"n": 1})]}


def test_rows_that_are_read_again_are_told_only_if_they_differ(rig, receiver):
    tenant = "CREATE SCHEMA {0}; CREATE TABLE {0}.items (id int PRIMARY KEY); INSERT INTO {0}.items VALUES (1)".format
    rig.sql(f"{ORDERS}; CREATE TABLE cutoffs (id int PRIMARY KEY); {tenant('t1')}; {tenant('t2')}")
    document = {"table": "orders", "columns": ["id", "status"]}
    document["fields"] = {"passed": "SELECT count(*) FROM cutoffs WHERE cutoffs.id < orders.id"}
    documents = {"ranked": document, "plain": {"table": "orders", "columns": ["id", "status"]}}
    views = {"all": ALL} | {name: {"from": name} for name in ("items", *documents)}
    configure(rig, receiver, ["orders", {"name": "t*.items", "merge": "items"}], views, documents=documents)
    with closing(rig.start()):
        rig.wait()
        rig.pipeline().connectors["store"].request_refresh(rig.topic("orders"), [b'{"id":99}'])  # as a repair does
        rig.sql("ALTER TABLE orders ADD note text; ALTER TABLE t1.items ADD n int DEFAULT 1")
        rig.wait()
        assert rig.events("orders")[-1]["before"] == {"id": 99}
        rig.sql(f"ALTER TABLE t2.items ADD n int DEFAULT 1; {tenant('t3')}")
        rig.wait()
        assert receiver.take() == {"items": [("r", None, {"_schema": "t3", "_table": "items", "id": 1, "n": None})]}

    rig.sql("""
        INSERT INTO cutoffs VALUES (2); UPDATE orders SET status = status WHERE id = 1;
        INSERT INTO orders VALUES (9, 'brief'); DELETE FROM orders WHERE id = 9
    """)
    with closing(rig.start()):  # so the reader no longer knows which documents are unchanged
        rig.wait()
    told = receiver.take()
    assert [op for op, _, _ in told.pop("all")] == ["u", "c", "d"]
    assert told == {"ranked": [("r", order(3, "paid", passed=0), order(3, "paid", passed=1))]}

    drop_slot(rig)
    rig.sql("UPDATE orders SET note = 'in a gap' WHERE id = 2")  # whose last event is from before that column
    rig.start()
    rig.wait()
    assert receiver.take() == {"all": [("r", order(2, "open"), order(2, "open", note="in a gap"))]}


@pytest.mark.extended
def test_gap_during_a_first_snapshot_that_is_not_sent_is_reported(rig, receiver, monkeypatch):
    rig.sql(ORDERS)
    configure(rig, receiver, ["orders"], {"all": ALL, "whole": {**ALL, "start": "beginning"}})
    with monkeypatch.context() as patch:
        patch.setattr(IncrementalSnapshots, "step", lambda _: False)
        with closing(rig.start()):
            eventually(lambda: steps(rig) == {})
    drop_slot(rig)
    rig.sql("UPDATE orders SET status = 'void' WHERE id = 1")
    rig.start()
    with pytest.raises(FatalError, match="lost changes during the first snapshot"):
        rig.wait()
    assert letters(rig) == [("hooks.all", MISSED_CHANGES)]
