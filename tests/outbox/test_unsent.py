"""A message that was not sent is kept whole until it is sent or dismissed, and `destroy` does not discard it."""

import json
import secrets

import pytest

from cdc.errors import FatalError
from cdc.operations import dlq
from tests.outbox.sending import INSERT, insert_and_delete, payloads, prepare
from tests.support.forked import ForkedReader
from tests.support.topics import compacted
from tests.support.waiting import eventually


def test_deleted_rows_are_sent_from_what_was_kept_and_only_dismiss_gives_one_up(rig):
    topic, large = prepare(rig), secrets.token_hex(4_500_000)
    running = rig.start()
    rig.wait()
    running.stop()
    insert_and_delete(rig, "wrong", 1)
    insert_and_delete(rig, topic, large)
    insert_and_delete(rig, "unwanted", 3)
    eventually(ForkedReader(rig, ("before", 1)).died)
    running = rig.start()
    with pytest.raises(FatalError, match="3 dead letter"):
        rig.wait()
    assert rig.cdc("dlq", "retry").stdout.count("Not sent: ") == 3
    with pytest.raises(FatalError, match="3 dead letter"):
        rig.wait()
    running.stop()

    assert json.loads(rig.cdc("dlq", "show", "2").stdout)["payload"] == large
    assert rig.cdc("dlq", "retry", "--topic", topic).returncode == 2
    assert "does not start with the topic_prefix" in rig.cdc("dlq", "retry", "1", "--topic", "outside").stdout
    assert rig.cdc("dlq", "retry", "--reason", "'wrong'", "--topic", topic).stdout == "Sent 1 outbox message.\n"
    assert [(each.key, each.value, each.headers) for each in rig.records(topic)] == [(b"k", b"1", {"id": b"1"})]

    document = json.loads(rig.file.read_text())
    document["kafka"]["properties"]["message.max.bytes"] = 10_000_000
    rig.file.write_text(json.dumps(document))
    assert dlq.retry(rig.pipeline(), dlq.DeadLetterFilter(['{"id":2}']), f"{topic}.large").sent == 1
    assert payloads(rig, f"{topic}.large") == [large]

    assert [rig.cdc("dlq", "dismiss", *chosen).returncode for chosen in ([], ["3", "4"])] == [2, 2]
    assert rig.cdc("dlq", "dismiss", "3").stdout.startswith(f'Dismissed {rig.name}.store._outbox {{"id":3}}')
    assert dlq.retry(rig.pipeline(), topic=topic) == dlq.RetryOutcome()
    assert compacted(rig.records(f"{rig.name}.store._outbox")) == {}
    rig.start()
    rig.wait()
    assert payloads(rig, topic) == [1]


def test_rows_that_share_an_id_are_each_kept_and_none_is_taken_for_another(rig, monkeypatch):
    topic = prepare(rig)
    running = rig.start()
    rig.wait()
    for name, number in [("wrong", 1), ("wrong", 2), (topic, 3)]:
        rig.sql(f"DELETE FROM outbox; INSERT INTO outbox VALUES (7, '{name}', 'k', '{number}')")
    with pytest.raises(FatalError, match="2 dead letter"):
        rig.wait()
    assert dlq.retry(rig.pipeline()).sent == 0
    assert dlq.retry(rig.pipeline(), topic=topic).sent == 2
    rig.wait()
    assert [(each.value, each.headers["id"]) for each in rig.records(topic)] == [(n, b"7") for n in (b"3", b"1", b"2")]

    rig.sql("INSERT INTO outbox VALUES (8, 'wrong', 'k', '4')")
    with pytest.raises(FatalError, match="1 dead letter"):
        rig.wait()
    running.stop()
    rig.sql(f"DELETE FROM outbox; INSERT INTO outbox VALUES (8, '{topic}', 'k', '5')")
    retried = dlq.retry(rig.pipeline())
    assert (retried.sent, "after the reader has caught up" in retried.unsent[0].letter.reason) == (0, True)

    def start_late(*arguments):  # as a reader that is behind when the command begins
        rig.start()
        eventually(lambda: reader_catches_up(*arguments))
        return True

    reader_catches_up = dlq._reader_catches_up
    monkeypatch.setattr(dlq, "_reader_catches_up", start_late)
    assert dlq.retry(rig.pipeline()).sent == 0
    assert payloads(rig, topic) == [3, 1, 2, 5]


def test_destroy_removes_nothing_while_a_message_is_in_the_slot_or_dead_lettered(rig):
    def refusal(*options):
        done = rig.cdc("destroy", "--yes", *options)
        assert (done.returncode, done.stdout) == (1, "")
        assert rig.sql("SELECT 1 FROM pg_replication_slots WHERE slot_name = %s", [rig.slot])
        return done.stderr

    topic = prepare(rig)
    running = rig.start()
    rig.wait()
    running.stop()
    insert_and_delete(rig, "wrong", 1)
    assert "holds outbox messages that were not sent" in refusal()

    running = rig.start()
    with pytest.raises(FatalError, match="1 dead letter"):
        rig.wait()
    running.stop()
    assert "`cdc dlq retry` sends them" in refusal("--topics")
    with_outbox = rig.file.read_text()
    rig.configure(["outbox"])
    running = rig.start()
    with pytest.raises(FatalError, match="1 dead letter"):
        rig.wait()
    running.stop()
    assert "has 1 dead letter" in refusal("--topics")
    assert "has 1 dead letter" in refusal("--orphans")
    rig.file.write_text(with_outbox)

    assert dlq.retry(rig.pipeline(), topic=topic).sent == 1
    running = rig.start()
    with pytest.raises(FatalError, match="may not be sent"):  # it was no outbox for a while
        rig.wait()
    running.stop()
    dlq.dismiss(rig.pipeline())
    rig.sql(INSERT, [topic, "k", "2"])
    eventually(ForkedReader(rig, ("after", 1)).died)  # it is sent, and the slot has not heard so
    eventually(lambda: rig.sql("SELECT 1 FROM pg_replication_slots WHERE slot_name = %s AND NOT active", [rig.slot]))
    assert "Dropped the slot" in rig.cdc("destroy", "--yes").stdout
    assert payloads(rig, topic) == [1, 2]


def test_destroy_discards_messages_when_told_to(rig):
    topic = prepare(rig)
    running = rig.start()
    rig.wait()
    running.stop()
    insert_and_delete(rig, topic, 1)
    assert "Dropped the slot" in rig.cdc("destroy", "--yes", "--discard-unsent").stdout
