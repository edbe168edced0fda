import pytest

from tests.flink.disorder import COUNTED, EVENTS, PARTITIONS, assert_each_counted_or_late, disordered_events, send
from tests.flink.streaming import PAYMENTS, configure, figures, results
from tests.support.waiting import eventually


@pytest.mark.timeout(1200)
@pytest.mark.extended
def test_each_of_100_000_disordered_events_is_counted_or_late_through_kills(rig):
    def await_new_results():
        before = len(results(rig, "spend", settled=True))
        eventually(lambda: len(results(rig, "spend", settled=True)) > before, 300)

    def starts():
        return [entry["resumed_from"] for entry in running.entries() if entry["event"] == "Flink runs the stream"]

    rig.sql(PAYMENTS)
    configure(rig, ["payments"], {"spend": COUNTED}, PARTITIONS)
    events = list(disordered_events())
    parts = [events[start : start + EVENTS // 10] for start in range(0, EVENTS, EVENTS // 10)]
    running = rig.run()
    rig.wait(300)

    send(rig, parts.pop(0))
    await_new_results()
    for kills, victim in enumerate(("stream", "java")):
        # The count and the results move on while a JVM is still starting, so they do not show that it runs.
        eventually(lambda: len(starts()) > kills, 300)  # noqa: B023
        counted = figures(rig, "spend").counted
        send(rig, parts.pop(0) + parts.pop(0) + parts.pop(0))
        eventually(lambda: figures(rig, "spend").counted > counted + 5000, 300)  # noqa: B023
        if victim == "java":
            running.child("spend").children()[0].kill()
            running.kill("store")
        else:
            running.kill("spend")
        send(rig, parts.pop(0))
        await_new_results()
    send(rig, parts.pop(0))
    assert not parts

    assert 500 < assert_each_counted_or_late(rig, "spend", events) < 5000
    assert {record.partition for record in rig.records(rig.topic("payments")) if record.key != b'{"id":-1}'} == {
        0,
        1,
        2,
    }
    resumed = starts()
    assert resumed[0] is None and len(resumed) >= 3 and all("/chk-" in path for path in resumed[1:])
    java = running.child("spend").children()[0]
    assert running.stop() == 0
    assert "Took a savepoint" in running.log
    assert not java.is_running()
