"""A pipeline's streams share one process, one JVM and one Flink, and each still comes and goes alone."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import psutil
import pytest
from structlog.testing import capture_logs

from cdc.operations.child import run_streams
from cdc.runtime.heartbeats import LoopHeartbeat
from cdc_flink.runner.session import StreamSession
from tests.flink.streaming import IN_SECOND_JVM, PAYMENTS, configure, results
from tests.support.waiting import eventually

pytestmark = [*IN_SECOND_JVM, pytest.mark.extended]

STARTS = "Flink runs the stream"


def select(expression):
    return {"inputs": {"p": {"from": "payments"}}, "sql": f"SELECT id, {expression} AS n FROM p", "key": "id"}


def await_results(rig, stream, *wanted):
    eventually(lambda: f"{rig.name}.{stream}.results" in rig.kafka.list_topics(timeout=20).topics, 240)
    eventually(lambda: [event["after"]["n"] for event in results(rig, stream, settled=True)] == list(wanted), 240)


@pytest.mark.timeout(900)
def test_stream_is_taken_over_and_another_keeps_failing_while_a_third_runs_on(rig):
    def logged(running, event, stream):
        return [each for each in running.entries() if (each["event"], each.get("component")) == (event, stream)]

    rig.sql(PAYMENTS)
    steady = select("note") | {"parallelism": 2}
    configure(rig, ["payments"], {"moving": select("note"), "steady": steady, "failing": select("CAST(note AS INT)")})
    rig.sql("INSERT INTO payments (note) VALUES ('7')")
    rig.start("store")
    eventually(lambda: rig.topic("payments") in rig.kafka.list_topics(timeout=20).topics)
    eventually(lambda: rig.events("payments", settled=True))  # or a stream that starts alone knows of no such table
    first = rig.run("--only", "moving")
    await_results(rig, "moving", "7")
    second = rig.run("--only", "moving", "--only", "steady", "--only", "failing", "--listen", "127.0.0.1:0")
    await_results(rig, "steady", "7")
    await_results(rig, "failing", 7)

    [url] = [each["url"] for each in second.entries() if "url" in each]
    with urlopen(f"{url.rstrip('/')}/status.json") as answer:
        states = {each["name"]: [loop["state"] for loop in each["loops"]] for each in json.load(answer)["processes"]}
    assert states == {"moving": ["standby"], "steady": ["working"], "failing": ["working"]}

    assert first.stop() == 0
    rig.sql("INSERT INTO payments (note) VALUES ('seven')")
    await_results(rig, "moving", "7", "seven")
    assert ["/savepoint-" in each["resumed_from"] for each in logged(second, STARTS, "moving")] == [True]
    eventually(lambda: len(logged(second, "Flink's job ended", "failing")) > 1, 240)
    rig.sql("INSERT INTO payments (note) VALUES ('eight')")
    await_results(rig, "steady", "7", "seven", "eight")
    assert len(logged(second, STARTS, "steady")) == 1

    [process] = {second.child(name) for name in states}
    [java] = process.children()
    assert sum(each.status == psutil.CONN_LISTEN for each in java.net_connections()) == 3  # those of one Flink
    assert second.stop() == 0
    assert logged(second, "Took a savepoint", "moving") and logged(second, "Took a savepoint", "steady")
    assert not java.is_running()


def test_crash_in_one_streams_loop_ends_only_its_own_job(rig, monkeypatch):
    def runs(stream):
        """Each start of a job has a folder."""
        return sorted(each.name for each in pipeline.streams[stream].context.folder.glob("*/[0-9]"))

    def read_or_crash(session):
        if session._topic == pipeline.streams["crashing"].topic and crashes:
            raise crashes.pop()
        read(session)

    rig.sql(PAYMENTS)
    configure(rig, ["payments"], {"crashing": select("note"), "steady": select("note")})
    rig.sql("INSERT INTO payments (note) VALUES ('before')")
    rig.start("store")
    pipeline, stop, read, crashes = rig.pipeline(), threading.Event(), StreamSession.read, []
    heartbeats = {name: LoopHeartbeat(name) for name in pipeline.streams}
    monkeypatch.setattr(StreamSession, "read", read_or_crash)
    with capture_logs() as log, ThreadPoolExecutor(1) as thread:
        running = thread.submit(run_streams, pipeline, stop, heartbeats)
        try:
            await_results(rig, "crashing", "before")
            await_results(rig, "steady", "before")
            crashes.append(ZeroDivisionError())
            eventually(lambda: heartbeats["crashing"].retries)
            rig.sql("INSERT INTO payments (note) VALUES ('after')")
            await_results(rig, "crashing", "before", "after")
            await_results(rig, "steady", "before", "after")
        finally:
            stop.set()
    assert running.result() and "Crashed" in [each["event"] for each in log]
    assert (runs("crashing")[-1], runs("steady"), heartbeats["steady"].retries) == ("2", ["1"], 0)
