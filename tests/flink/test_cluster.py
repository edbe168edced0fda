from itertools import islice

import pytest

from cdc.operations.check import check
from tests.flink.disorder import COUNTED, PARTITIONS, assert_each_counted_or_late, disordered_events, send
from tests.flink.flink_servers import JobManager, TaskManager
from tests.flink.streaming import PAYMENTS, configure, results
from tests.support.waiting import eventually


@pytest.mark.timeout(1200)
@pytest.mark.usefixtures("jvm")
@pytest.mark.extended
def test_stream_runs_on_two_task_managers_through_a_savepoint_a_takeover_and_a_lost_machine(rig, own_server):
    def jobs():
        return sorted(manager.ask("/jobs/overview")["jobs"], key=lambda job: job["start-time"])

    def send_next():
        send(rig, parts.pop(0))
        rig.wait(600)

    manager = own_server(JobManager, start=False)
    workers = [own_server(TaskManager, start=False, manager=manager) for _ in range(2)]
    rig.sql(PAYMENTS)
    state = manager.make_directory(manager.directory.parent / "state")
    configure(rig, ["payments"], {"spend": COUNTED}, PARTITIONS, {"cluster": manager.address, "state": str(state)})
    assert f"Flink at {manager.address} does not answer" in check(rig.pipeline())[0].problem
    for server in (manager, *workers):
        server.launch()
    for server in (manager, *workers):
        server.wait_until_ready()
    assert [(each.level, "num-retained: 5" in each.remedy) for each in check(rig.pipeline())] == [("warning", True)]

    events = list(islice(disordered_events(), 20_000))
    parts = [events[start : start + 5000] for start in range(0, 20_000, 5000)]
    rig.start("store", "search")
    first = rig.start("spend")
    send_next()
    assert results(rig, "spend")
    assert [each["freeSlots"] for each in manager.ask("/taskmanagers")["taskmanagers"]] == [0, 0]

    rig.start("spend")  # a standby
    first.stop()
    send_next()
    restored = manager.ask(f"/jobs/{jobs()[-1]['jid']}/checkpoints")["latest"]["restored"]
    assert "/savepoint-" in restored["external_path"]

    pipeline = rig.pipeline()
    for answer in rig.kafka.delete_topics([pipeline.internal_topics("spend").dead_letters]).values():
        answer.result()  # which makes the copy start again, and find the job that it left running
    send_next()
    eventually(lambda: pipeline.internal_topics("spend").dead_letters in rig.kafka.list_topics(timeout=20).topics)
    rig.wait(600)
    assert eventually(lambda: (states := [job["state"] for job in jobs()])[-1] == "RUNNING" and states) == [
        "FINISHED",
        "RUNNING",
    ]

    send(rig, parts.pop(0))
    workers[0].stop(9)
    own_server(TaskManager, manager=manager)
    assert assert_each_counted_or_late(rig, "spend", events)
    assert "FAILED" in [job["state"] for job in jobs()]
