"""What a stream makes of rows that are not plain inserts, of changed tables, and of changed logic."""

import os
import shutil

import pytest

from cdc.errors import FatalError
from cdc.kafka import topics
from cdc.operations.check import check
from cdc.operations.plan import plan
from cdc.operations.rebuild import rebuild_stream
from cdc_flink.context import StreamContext
from cdc_flink.runner.rebuilds import has_lost_records
from cdc_flink.runner.session import StreamSession
from tests.examples.example import succeeds
from tests.flink.streaming import IN_SECOND_JVM, PAYMENTS, SPEND, configure, figures, late_keys, pay, results, windows
from tests.support.waiting import eventually
from tests.worker.compaction import compact_eagerly

pytestmark = IN_SECOND_JVM


def rebuild(rig, stream):
    said, pipeline = [], rig.pipeline()
    rebuild_stream(pipeline, pipeline.streams[stream], lambda done, total: None, said.append)
    return "\n".join(said)


@pytest.mark.extended
def test_snapshot_is_never_late_and_no_row_counts_twice(rig):
    rig.sql(PAYMENTS)
    pay(rig, (1, 1, "14:00"), (1, 2, "12:01"), (1, 4, "13:59"))
    configure(rig, ["payments"], {"spend": SPEND | {"early": True, "as": "events"}})
    running = rig.start()
    rig.wait(240)
    totals = {(1, "12:00", "12:10"): "2.00", (1, "13:50", "14:00"): "4.00", (1, "14:00", "14:10"): "1.00"}
    assert windows(rig, "spend") == totals

    pay(rig, (1, 8, "14:01"))
    rig.wait()
    running.stop()
    rig.sql("UPDATE payments SET note = 'seen' WHERE id = 4; DELETE FROM payments WHERE id = 1")
    rig.sql("ALTER TABLE payments DROP note")  # which has every row sent again
    rig.start()
    rig.wait(240)
    assert windows(rig, "spend") == totals | {(1, "14:00", "14:10"): "9.00"}
    assert [event["op"] for event in rig.events("payments")].count("r") >= 6
    found = figures(rig, "spend")
    assert (found.counted, found.late, found.ignored) == (4, 0, 2)

    rig.sql("ALTER TABLE payments RENAME amount TO price")
    with pytest.raises(FatalError, match=r"(?s)'amount' is gone or has another type.*cdc rebuild spend"):
        rig.wait()
    configure(rig, ["payments"], {"spend": SPEND | {"early": True, "compute": {"total": "sum(price)"}}})
    assert "usable only since the column 'price' was added or changed" in rebuild(rig, "spend")
    assert windows(rig, "spend") == totals | {(1, "14:00", "14:10"): "8.00"}


@pytest.mark.extended
def test_stream_counts_the_rows_from_before_a_column_that_was_added_with_no_refresh(rig):
    rig.sql(PAYMENTS)
    rig.configure(["payments"], kafka={"partitions": 1})
    running = rig.start()
    rig.wait()
    pay(rig, (1, 100, "12:03"))
    rig.sql("ALTER TABLE payments ADD tip numeric(8, 2)")
    pay(rig, (1, 50, "12:04"), (2, 1, "12:30"))
    rig.wait()
    running.stop()
    configure(rig, ["payments"], {"spend": SPEND | {"compute": {"total": "sum(amount + coalesce(tip, 1))"}}})
    rig.start()
    rig.wait(240)
    assert windows(rig, "spend") == {(1, "12:00", "12:10"): "152.00"}
    assert [event["op"] for event in rig.events("payments")] == [*"ccc"]


@pytest.mark.extended
def test_renamed_label_stops_the_stream_that_names_it_and_an_added_one_does_not(rig):
    def count(label):
        sql = f"SELECT 0 id, COUNT(*) n FROM o WHERE status = '{label}'"
        inputs = {"o": {"from": "orders", "as": "table"}}
        configure(rig, ["orders"], {"paid": {"inputs": inputs, "sql": sql, "key": "id"}})

    rig.sql("CREATE TYPE status AS ENUM ('new', 'paid'); CREATE TABLE orders (id int PRIMARY KEY, status status)")
    rig.sql("INSERT INTO orders VALUES (1, 'paid'), (2, 'new')")
    count("paid")
    rig.start()
    rig.wait(240)
    rig.sql("ALTER TYPE status ADD VALUE 'sent'; UPDATE orders SET status = 'paid'")
    rig.wait()
    rig.sql("ALTER TYPE status RENAME VALUE 'paid' TO 'settled'")
    with pytest.raises(FatalError, match="the label 'paid' of status is gone"):
        rig.wait()
    assert rig.documents("paid")["0"]["n"] == 2
    count("settled")
    rig.sql("INSERT INTO orders VALUES (3, 'settled')")
    rebuild(rig, "paid")
    assert rig.documents("paid")["0"]["n"] == 3


@pytest.mark.extended
def test_rebuild_applies_new_logic_while_the_old_results_serve(rig):
    rig.sql(PAYMENTS)
    count = {"inputs": {"s": {"from": "spend", "as": "table"}}, "sql": "SELECT 0 id, COUNT(*) n FROM s", "key": "id"}
    cache = {"totals": {"from": "spend", "key": "total:{user_id}:{window_start}", "columns": ["total"]}}
    configure(rig, ["payments"], {"spend": SPEND, "rows": count}, cache=cache)
    rig.start()
    rig.wait(240)
    pay(rig, (1, 100, "12:03"), (2, 50, "12:12"), (3, 80, "12:14"), (1, 150, "12:08"), (4, 1, "12:45"))
    rig.wait(240)
    old = windows(rig, "spend")
    assert (len(old), late_keys(rig, "spend"), rig.documents("rows")["0"]["n"]) == (3, [{"id": 4}], 3)

    changed = SPEND | {"window": {"tumbling": "30m"}, "watermark": "10m", "compute": {"total": "count(*)"}}
    configure(rig, ["payments"], {"spend": changed | {"by": ["user_id"]}, "rows": count}, cache=cache)
    rig.set_keys(rebuild="manual")
    with pytest.raises(FatalError, match=r"(?s)other settings.*cdc rebuild spend"):
        rig.wait()
    seen, pipeline = [], rig.pipeline()
    rebuild_stream(pipeline, pipeline.streams["spend"], lambda *_: seen.append(windows(rig, "spend")), seen.append)
    new = {(1, "12:00", "12:30"): 2, (2, "12:00", "12:30"): 1, (3, "12:00", "12:30"): 1}
    shown = [each for each in seen if isinstance(each, dict)]
    assert (shown[0], windows(rig, "spend")) == (old, new)
    assert all(each in (old, new) for each in shown)
    assert sorted(row["total"] for row in rig.keys("total:").values()) == ["1", "1", "2"]
    assert "Rebuilt the stream rows." in seen
    assert not any("thinned" in each for each in seen)
    assert late_keys(rig, "spend") == []

    pay(rig, (4, 1, "13:45"))
    rig.wait(240)
    assert rig.documents("rows")["0"]["n"] == 4
    assert sum(f"{rig.name}.spend._build-" in name for name in rig.kafka.list_topics(timeout=20).topics) == 3


@pytest.mark.extended
def test_edited_stream_is_rebuilt_by_a_restart_with_those_that_read_it_unless_history_is_lacking(rig, monkeypatch):
    rig.sql(PAYMENTS)
    count = {"inputs": {"s": {"from": "spend", "as": "table"}}, "sql": "SELECT 0 id, COUNT(*) n FROM s", "key": "id"}
    configure(rig, ["payments"], {"spend": SPEND, "rows": count})
    pay(rig, (1, 100, "12:03"), (1, 50, "12:12"), (2, 1, "13:45"))
    running = rig.start()
    rig.wait(240)
    running.stop()
    assert rig.documents("rows")["0"]["n"] == 2

    configure(rig, ["payments"], {"spend": SPEND | {"window": {"tumbling": "30m"}}, "rows": count})
    assert [each.name for each in plan(rig.pipeline()).builds] == ["spend", "rows", "search.spend", "search.rows"]
    rows = rig.pipeline().streams["rows"]
    with rows.context.checkpoint("rows") as checkpoint:
        earlier = bytes(checkpoint.catch_up().source(rows.topic).state), bytes(checkpoint.head().position)
    # As if `rows` had looked after the topic of `spend` was replaced, and before its new schema was committed.
    stale, ready_schemas = {"rows": rows.context.ready_schemas()}, StreamContext.ready_schemas
    monkeypatch.setattr(StreamContext, "ready_schemas", lambda it: stale.pop(it.names.stream, {}) or ready_schemas(it))
    running = rig.start()
    rig.wait(240)
    assert not stale
    assert rows.awaits_rebuild(*earlier, stopped=False)  # or a wait would take the old build's problem for final
    assert (windows(rig, "spend"), rig.documents("rows")["0"]["n"]) == ({(1, "12:00", "12:30"): "150.00"}, 1)

    rig.sql("ALTER TABLE payments ADD tip numeric(8, 2) DEFAULT 1")
    rig.wait(240)
    running.stop()
    configure(rig, ["payments"], {"spend": SPEND | {"compute": {"total": "sum(tip)"}}, "rows": count})
    rig.start()
    with pytest.raises(FatalError, match=r"(?s)usable only since.*cdc rebuild spend"):
        rig.wait(240)
    assert windows(rig, "spend") == {(1, "12:00", "12:30"): "150.00"}


@pytest.mark.extended
def test_lost_checkpoints_stop_the_stream_and_a_rebuild_tells_of_thinned_history(rig):
    rig.sql(PAYMENTS)
    configure(rig, ["payments"], {"spend": SPEND})
    running = rig.start()
    rig.wait(240)
    compact_eagerly(rig, "payments", tombstones_ms=60_000)
    pay(rig, (1, 100, "12:03"))
    rig.sql("UPDATE payments SET amount = 70")
    pay(rig, (2, 1, "12:14"))
    rig.wait(240)
    assert windows(rig, "spend") == {(1, "12:00", "12:10"): "100.00"}
    eventually(lambda: figures(rig, "spend").checkpoint_ms)
    running.stop()
    pipeline = rig.pipeline()
    shutil.rmtree(pipeline.streams["spend"].context.folder)
    running = rig.start()
    with pytest.raises(FatalError, match=r"(?s)last checkpoint is not in.*cdc rebuild spend"):
        rig.wait()

    def thinned():
        pay(rig, (3, 0, "12:14"))
        rig.sql("SELECT pg_sleep(1)")
        return has_lost_records(pipeline.kafka, *topics.describe(pipeline.kafka, [rig.topic("payments")]).values())

    eventually(thinned, 150)
    running.stop()
    assert f"compaction has removed history from {rig.topic('payments')}" in rebuild(rig, "spend")
    assert windows(rig, "spend") == {(1, "12:00", "12:10"): "70.00"}

    eventually(lambda: not pipeline.streams["spend"].status().reading)
    succeeds(rig, "destroy", "--yes", "--topics")
    eventually(lambda: not [name for name in rig.kafka.list_topics(timeout=20).topics if rig.name in name])
    assert not list(pipeline.streams["spend"].context.folder.parent.glob(f"{rig.name}.*"))


@pytest.mark.extended
def test_window_is_not_made_to_follow_while_a_stream_that_is_built_reads_it_as_events(rig):
    rig.sql(PAYMENTS)
    hourly = SPEND | {"from": "spend", "time": "window_start", "compute": {"total": "sum(total)"}}
    configure(rig, ["payments"], {"spend": SPEND, "hourly": hourly})
    running = rig.start()
    rig.wait(240)
    running.stop()
    following = {name: value for name, value in SPEND.items() if name != "late"}
    configure(rig, ["payments"], {"spend": following, "hourly": hourly})
    [finding] = check(rig.pipeline(), restarting=True)
    assert (finding.level, "give spend `late: dead_letter`" in finding.remedy) == ("error", True)


def test_crash_and_long_outage_resumes_from_before_the_last_checkpoint(rig, monkeypatch):
    rig.sql(PAYMENTS)
    configure(rig, ["payments"], {"spend": SPEND})
    running = rig.start()
    rig.wait(240)
    pay(rig, (1, 100, "12:03"), (2, 1, "12:14"))
    rig.wait(240)
    folder = rig.pipeline().streams["spend"].context.folder
    eventually(lambda: len(list(folder.glob("*/1/*/chk-*/_metadata"))) > 2)
    with monkeypatch.context() as patch:
        patch.setattr(StreamSession, "finish", lambda _: None)  # so it ends with no savepoint
        running.stop()
    written = sorted(folder.glob("*/1/*/chk-*/_metadata"), key=os.path.getmtime)
    for path in written:
        os.utime(path, (path.stat().st_mtime - 3600,) * 2)
    written[-1].write_bytes(b"Flink would fail if it resumed from this")
    os.utime(written[-1], (written[-2].stat().st_mtime,) * 2)

    pay(rig, (1, 150, "12:08"), (2, 2, "12:15"), (3, 0, "12:23"))
    rig.start()
    rig.wait(240)
    assert windows(rig, "spend") == {(1, "12:00", "12:10"): "100.00", (2, "12:10", "12:20"): "3.00"}
    assert late_keys(rig, "spend") == [{"id": 3}]  # so the watermark outlasted the restart


@pytest.mark.extended
def test_query_that_fails_on_a_row_is_reported_and_loses_nothing(rig, capsys):
    rig.sql(PAYMENTS)
    stream = {
        "inputs": {"p": {"from": "payments", "as": "events"}},
        "sql": "SELECT id, CAST(note AS INT) n FROM p",
        "key": "id",
    }
    configure(rig, ["payments"], {"numbers": stream})
    rig.sql("INSERT INTO payments (note) VALUES ('7'), ('seven')")
    running = rig.start()
    with pytest.raises(FatalError, match=r"keeps failing on the stream numbers: NumberFormatException.*seven"):
        rig.wait(240)
    log = "".join(capsys.readouterr())
    assert ("NumberFormatException" in log, "seven" in log) == (True, False)
    configure(rig, ["payments"], {"numbers": stream | {"sql": stream["sql"].replace("CAST", "TRY_CAST")}})
    rebuild(rig, "numbers")
    assert [(event["op"], event["after"]["n"]) for event in results(rig, "numbers")] == [("c", 7), ("c", None)]

    running.stop()
    rig.kafka.delete_topics([lost := f"{rig.name}.numbers._checkpoint"])[lost].result()
    assert "has results, but its checkpoint was lost" in str(rig.start("numbers").failure())
    assert len(results(rig, "numbers")) == 2
