"""A stream's working topics keep their records only for `kafka.history`."""

from datetime import timedelta

import pytest
from confluent_kafka import OFFSET_END, TopicPartition
from structlog.testing import capture_logs

from cdc.kafka import topics
from cdc_flink.runner import run
from tests.flink.streaming import IN_SECOND_JVM, PAYMENTS, configure, results
from tests.support.waiting import eventually

pytestmark = IN_SECOND_JVM


@pytest.mark.extended
def test_quiet_stream_resumes_after_all_that_it_had_read_has_expired(rig, monkeypatch):
    monkeypatch.setattr(run, "UNREAD_CHECK_SECONDS", 1)
    rig.sql(PAYMENTS)
    stream = {"inputs": {"p": {"from": "payments"}}, "sql": "SELECT id, note FROM p", "key": "id"}
    configure(rig, ["payments"], {"notes": stream}, history="2h")
    rig.sql("INSERT INTO payments (note) VALUES ('before')")
    running = rig.start()
    rig.wait(240)
    running.stop()
    working = [name for name in rig.kafka.list_topics(timeout=20).topics if name.startswith(f"{rig.name}.notes._build")]
    assert {each["retention.ms"] for each in topics.configs(rig.pipeline().kafka, working).values()} == {"7200000"}
    for answer in rig.kafka.delete_records([TopicPartition(name, 0, OFFSET_END) for name in working]).values():
        answer.result()

    rig.sql("INSERT INTO payments (note) VALUES ('after')")
    rig.start()
    rig.wait(240)
    assert [event["after"]["note"] for event in results(rig, "notes")] == ["before", "after"]


@pytest.mark.extended
def test_stream_stops_before_what_flink_has_not_read_expires(rig, monkeypatch):
    monkeypatch.setattr(run, "UNREAD_CHECK_SECONDS", 1)
    monkeypatch.setattr(run, "SHORTEST_EXPIRY", timedelta())
    rig.sql(PAYMENTS)
    stream = {"inputs": {"p": {"from": "payments"}}, "sql": "SELECT id, CAST(note AS INT) n FROM p", "key": "id"}
    configure(rig, ["payments"], {"numbers": stream}, history="5s")
    rig.sql("INSERT INTO payments (note) VALUES ('seven')")
    with capture_logs() as log:
        rig.start()
        eventually(lambda: [each for each in log if each["event"].startswith("Flink has been behind")], 240)
