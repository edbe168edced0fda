"""A window with no `late` ends equal to the same GROUP BY in Postgres."""

import pytest

import cdc
from cdc.errors import FatalError
from cdc.operations import dlq
from tests.flink.streaming import IN_SHARED_JVM, PAYMENTS, at, configure, figures, pay, results, windows
from tests.support.waiting import eventually

pytestmark = IN_SHARED_JVM

FOLLOWING = {
    "from": "payments",
    "time": "paid_at",
    "window": {"tumbling": "10m"},
    "by": ["user_id"],
    "compute": {"total": "sum(amount)"},
}


def test_every_change_corrects_its_window_and_final_follows_the_watermark_through_a_restart(rig):
    rig.sql(PAYMENTS)
    pay(rig, (1, 100, "12:03"), (2, 50, "12:12"), (3, 7, None))
    by_commit = FOLLOWING | {"time": "commit", "window": {"tumbling": "1s"}}
    configure(rig, ["payments"], {"spend": FOLLOWING | {"parallelism": 2}, "by_commit": by_commit}, partitions=2)
    running = rig.start()
    rig.wait(240)
    assert windows(rig, "spend") == {(1, "12:00", "12:10"): "100.00", (2, "12:10", "12:20"): "50.00"}
    [first_commit] = [row["window_start"] for row in rig.documents("by_commit").values() if row["user_id"] == 1]

    pay(rig, (1, 1, "12:01"), (4, 9, "12:15"))
    rig.sql("UPDATE payments SET amount = 70 WHERE id = 1; DELETE FROM payments WHERE user_id = 4")
    rig.sql("UPDATE payments SET paid_at = %s WHERE id = 3", [at("11:00")])
    rig.sql("INSERT INTO payments (user_id, amount, paid_at) VALUES (5, 5, '2999-01-01 00:00Z')")
    rig.wait()
    expected = {
        (1, "12:00", "12:10", True): "71.00",
        (2, "12:10", "12:20", False): "50.00",
        (3, "11:00", "11:10", True): "7.00",
        (5, "00:00", "00:10", False): "5.00",
    }
    eventually(lambda: windows(rig, "spend", "final") == expected)
    totals = {(row["window_start"], row["total"]) for row in rig.documents("by_commit").values() if row["user_id"] == 1}
    assert (first_commit, "70.00") in totals  # an update leaves a row in the window of its insert
    assert (figures(rig, "spend").counted, figures(rig, "spend").late) == (9, 0)

    running.stop()
    rig.sql("UPDATE payments SET amount = 'NaN' WHERE id = 1")
    pay(rig, (6, 6, "12:20"))
    rig.start()
    with pytest.raises(FatalError, match='amount is "NaN"'):
        rig.wait(240)
    eventually(lambda: windows(rig, "spend", "final").get((2, "12:10", "12:20", True)) == "50.00")
    assert windows(rig, "spend")[1, "12:00", "12:10"] == "1.00"
    rig.sql("UPDATE payments SET amount = 2 WHERE id = 1")
    rig.wait()
    assert windows(rig, "spend")[1, "12:00", "12:10"] == "3.00"
    assert not list(dlq.late(rig.pipeline()))
    assert [each["after"]["final"] for each in results(rig, "spend") if (each["after"] or {}).get("user_id") == 2] == [
        False,
        True,
    ]

    # Each row's changes follow one another closely, and must not overtake one another in two slots.
    changes = "INSERT INTO payments VALUES ({0}, 9, 1, '2026-03-01 12:00Z');"
    changes += "UPDATE payments SET amount = 2 WHERE id = {0}"
    rig.sql(";".join(changes.format(number) for number in range(100, 400)))
    rig.wait()
    assert windows(rig, "spend")[9, "12:00", "12:10"] == "600.00"


@pytest.mark.extended
def test_wait_for_a_view_of_a_stream_goes_through_the_tables_reader_and_then_the_stream(rig):
    rig.sql(PAYMENTS)
    configure(rig, ["payments"], {"spend": FOLLOWING})
    pipeline, reader = cdc.load(rig.file, rig.environment), rig.start("store")
    rig.start("spend", "search")
    for total in range(1, 4):
        pay(rig, (1, 1, "12:03"))
        pipeline.wait(view="spend")
        assert windows(rig, "spend") == {(1, "12:00", "12:10"): f"{total}.00"}
    configure(rig, ["payments"], {"spend": FOLLOWING | {"by": ["note"]}})
    with pytest.raises(FatalError, match="The stream spend was built from other settings"):
        cdc.load(rig.file, rig.environment).wait(20, view="spend")
    reader.stop()
    pay(rig, (1, 1, "12:03"))
    with pytest.raises(FatalError, match=r"Gave up after 2 s\. The reader of store "):
        pipeline.wait(2, view="spend")
