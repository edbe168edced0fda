import json

import pytest
from confluent_kafka import Producer, murmur2

from cdc.errors import FatalError
from cdc.operations import dlq
from tests.examples.example import succeeds
from tests.flink.streaming import (
    IN_SHARED_JVM,
    PAYMENTS,
    SPEND,
    at,
    configure,
    figures,
    late_keys,
    pay,
    results,
    windows,
)
from tests.support.waiting import eventually

pytestmark = IN_SHARED_JVM


def start(rig, **streams):
    rig.sql(PAYMENTS + "; ALTER TABLE payments ADD unused date DEFAULT 'infinity'")  # which Flink could not hold
    configure(rig, ["payments"], {name: SPEND | changes for name, changes in streams.items()})
    running = rig.start()
    rig.wait(240)
    return running


def test_late_and_unreadable_payments_are_listed_corrected_or_counted(rig):
    start(rig, listed={}, corrected={"late": {"correct": "1h"}}, dropped={"late": "drop"})
    check_late_payments(rig)
    check_unreadable_value_is_listed_until_it_is_corrected(rig)


def check_late_payments(rig):
    pay(rig, (1, 100, "12:03"), (2, 50, "12:12"), (3, 80, "12:14"), (1, 150, "12:08"), (1, 200, "12:09"))
    rig.wait(240)

    first = {"user_id": 1, "window_start": at("12:00"), "window_end": at("12:10"), "total": "100.00"}
    assert list(rig.documents("listed").values()) == list(rig.documents("dropped").values()) == [first]
    assert windows(rig, "corrected", "final")[1, "12:00", "12:10", False] == "450.00"
    lines = rig.cdc("dlq", "list").stdout.splitlines()
    assert [line.partition(": Late")[0] for line in lines] == ['listed {"id":4}', 'listed {"id":5}']
    assert "12:08:00.000Z" in lines[0] and "12:11:00.000Z" in lines[0] and "150.00" in lines[0]

    eventually(lambda: figures(rig, "listed").checkpoint_ms)
    status = rig.cdc("status", "--json")
    found = {each["name"]: each["stream"] for each in json.loads(status.stdout)["connectors"] if each["stream"]}
    counts = {name: (each["counted"], each["corrected"], each["late"]) for name, each in found.items()}
    assert counts == {"listed": (3, 0, 2), "corrected": (5, 2, 0), "dropped": (3, 0, 2)}
    assert found["listed"]["newest_ms"] - found["listed"]["watermark_ms"] == 180_000
    assert status.returncode == 0

    pay(rig, (4, 1, "13:13"), (1, 7, "12:05"), (2, 5, "12:19"))
    rig.wait()
    assert windows(rig, "corrected", "final") == {
        (1, "12:00", "12:10", True): "450.00",
        (2, "12:10", "12:20", False): "55.00",
        (3, "12:10", "12:20", False): "80.00",
        (4, "13:10", "13:20", False): "1.00",
    }
    assert late_keys(rig, "corrected") == [{"id": 7}]
    assert {event["op"] for event in results(rig, "corrected")} == {"u"}

    rig.search.delete(index=f"{rig.name}-listed", id=next(iter(rig.documents("listed"))), refresh=True)
    assert "1 missing" in rig.cdc("verify", "listed").stdout
    succeeds(rig, "verify", "listed", "--repair")
    assert len(rig.documents("listed")) == 3


def check_unreadable_value_is_listed_until_it_is_corrected(rig):
    """The ids go on from 9. Each such row is a dead letter of both streams that do not drop it."""
    late, before = list(dlq.late(rig.pipeline())), {name: windows(rig, name) for name in ("listed", "dropped")}
    pay(rig, (1, 1, "15:01"), (1, "NaN", "15:02"), (1, 4, None))
    rig.sql("INSERT INTO payments (user_id, amount, paid_at) VALUES (1, 8, 'infinity')")
    with pytest.raises(FatalError, match=r'^6 .*amount is "NaN", which Flink\'s DECIMAL\(12, 2\) cannot'):
        rig.wait(240)
    letters = [entry.letter for entry in dlq.unresolved(rig.pipeline())]
    reasons = sorted((json.loads(each.key)["key"]["id"], each.reason.split(": ")[1][:16]) for each in letters)
    assert reasons == sorted([(10, 'amount is "NaN",'), (11, "paid_at is NULL,"), (12, 'paid_at is "infi')] * 2)
    assert dlq.retry(rig.pipeline()).asked == 6
    with pytest.raises(FatalError, match=r"^6 "):
        rig.wait()
    assert figures(rig, "listed").unreadable == figures(rig, "dropped").unreadable == 3

    rig.sql("UPDATE payments SET amount = 2 WHERE id = 10; DELETE FROM payments WHERE id = 12")
    rig.sql("UPDATE payments SET paid_at = %s WHERE id = 11", [at("15:04")])
    pay(rig, (2, 0, "15:13"))
    producer = Producer({"bootstrap.servers": rig.addresses["KAFKA_BROKERS"]})
    producer.produce(rig.topic("payments"), key=b"\xff", value=b"not an event")
    assert producer.flush(60) == 0
    rig.wait(240)
    for name, total in {"listed": "7.00", "dropped": "1.00"}.items():
        assert windows(rig, name) == before[name] | {(4, "13:10", "13:20"): "1.00", (1, "15:00", "15:10"): total}
    added = [each for each in dlq.late(rig.pipeline()) if each not in late]
    assert [(each.late_for, "is not an event" in each.letter.reason) for each in added] == [
        ("listed", True),
        ("corrected", True),
    ]


def test_hopping_and_sliding_windows(rig):
    hops = {"window": {"hopping": "10m", "every": "5m"}, "watermark": "0s"}
    start(rig, hops=hops, early=hops | {"early": True}, slides={"window": {"sliding": "10m"}})
    pay(rig, (1, 1, "12:01"), (1, 4, "12:08"), (1, 2, "12:06"), (1, 8, "12:11:30"), (1, 16, "12:07"), (2, 0, "12:15"))
    rig.wait(240)

    closed = {(1, "11:55", "12:05"): "1.00", (1, "12:00", "12:10"): "7.00", (1, "12:05", "12:15"): "14.00"}
    assert windows(rig, "hops") == closed
    assert windows(rig, "early", "final") == {(*key, True): total for key, total in closed.items()} | {
        (1, "12:10", "12:20", False): "8.00",
        (2, "12:10", "12:20", False): "0.00",
        (2, "12:15", "12:25", False): "0.00",
    }
    assert windows(rig, "slides") == {
        (1, "11:51", "12:01"): "1.00",
        (1, "11:56", "12:06"): "3.00",
        (1, "11:58", "12:08"): "7.00",
        (1, "12:01", "12:11"): "14.00",
    }
    assert late_keys(rig, "hops") == late_keys(rig, "slides") == [{"id": 5}]


@pytest.mark.extended
def test_sessions_that_merge_retract_their_results(rig):
    sessions = {"window": {"session": "5m"}, "watermark": "1m"}
    start(rig, closed=sessions, corrected=sessions | {"late": {"correct": "30m"}})
    pay(rig, (1, 1, "12:00"), (1, 2, "12:02"), (1, 4, "12:11"), (None, 9, "12:20"))
    rig.wait(240)
    apart = {(1, "12:00", "12:07"): "3.00", (1, "12:11", "12:16"): "4.00"}
    assert windows(rig, "closed") == apart
    assert windows(rig, "corrected") == apart | {(None, "12:20", "12:25"): "9.00"}

    pay(rig, (1, 8, "12:07"))
    rig.wait()
    assert windows(rig, "corrected") == {(1, "12:00", "12:16"): "15.00", (None, "12:20", "12:25"): "9.00"}

    pay(rig, (1, 16, "11:56"), (2, 0, "14:00"))
    rig.wait()
    assert windows(rig, "corrected", "final") == {
        (1, "11:56", "12:16", True): "31.00",
        (None, "12:20", "12:25", True): "9.00",
        (2, "14:00", "14:05", False): "0.00",
    }
    retracted = [event["before"] for event in results(rig, "corrected") if event["op"] == "d"]
    assert retracted == [{"user_id": 1, "window_start": at(time)} for time in ("12:11", "12:00")]
    assert late_keys(rig, "closed") == [{"id": 5}, {"id": 6}]


@pytest.mark.extended
def test_commit_and_processing_time_close_a_window_with_no_further_event(rig):
    seconds = {"window": {"tumbling": "1s"}, "watermark": 0, "by": []}
    start(rig, committed=seconds | {"time": "commit"}, processed=seconds | {"time": "Processing"})
    [(before,)] = rig.sql("SELECT to_char(now() AT TIME ZONE 'UTC', 'YYYY-MM-DD\"T\"HH24:MI:SSZ')")
    rig.sql("INSERT INTO payments (amount) VALUES (1), (2)")
    for stream in ("committed", "processed"):
        eventually(lambda own=stream: sum(float(each["after"]["total"]) for each in results(rig, own)) == 3, 240)
        assert results(rig, stream)[0]["after"]["window_start"] >= before
        assert figures(rig, stream).late == 0


def test_status_names_the_partition_that_holds_the_watermark_back(rig):
    rig.sql(PAYMENTS)
    configure(rig, ["payments"], {"spend": SPEND | {"idle": "1h"}}, partitions=2)
    rig.start()
    rig.wait(240)
    ids = {murmur2(b'{"id":%d}' % n, 2): n for n in range(9)}
    for partition, time in ((0, "12:30"), (1, "12:04")):
        rig.sql("INSERT INTO payments VALUES (%s, 1, 1, %s)", [ids[partition], at(time)])
    eventually(lambda: figures(rig, "spend").counted == 2)
    shown = rig.cdc("status").stdout
    assert f"{rig.topic('payments')}, partition 1" in shown
    assert "12:01:00" in shown and "12:30:00" in shown


@pytest.mark.extended
def test_closed_days_of_a_zone_report_changes_outlast_a_wild_date_and_close_when_quiet(rig):
    days = {"window": {"tumbling": "1d", "timezone": "Europe/Berlin"}, "watermark": "1s", "by": []}
    days["compute"] = {"total": "sum(amount)", "last": "max(paid_at)"}
    rig.sql(PAYMENTS)
    ignoring = {name: value for name, value in (SPEND | days).items() if name != "late"} | {"as": "events"}
    configure(rig, ["payments"], {"days": SPEND | days, "ignoring": ignoring | {"early": True, "when_quiet": "hold"}})
    rig.start()
    rig.wait(240)
    times = ["2025-03-29 23:00Z", "2999-01-01 12:00Z", "2025-03-30 12:00Z", "2025-03-30 21:59:59.999999Z"]
    rig.sql("INSERT INTO payments (amount, paid_at) SELECT 1, unnest(%s::timestamptz[])", [times])
    rig.sql("UPDATE payments SET note = 'unused'; UPDATE payments SET amount = 5 WHERE id = 1")
    rig.sql("DELETE FROM payments WHERE id = 3")

    day = {"window_start": "2025-03-29T23:00:00Z", "window_end": "2025-03-30T22:00:00Z", "total": "3.00"}
    day["last"] = "2025-03-30T21:59:59.999999Z"
    assert list(eventually(lambda: rig.documents("days"), 120).values()) == [day]
    rig.wait()
    assert rig.documents("ignoring")[day["window_start"]] == day | {"final": False}
    assert (late_keys(rig, "days"), late_keys(rig, "ignoring")) == ([{"id": 1}, {"id": 3}], [])
    counts = [(each.counted, each.late, each.ignored) for each in (figures(rig, "days"), figures(rig, "ignoring"))]
    assert counts == [(4, 2, 4), (4, 0, 6)]
