"""Rows inserted into the outbox become messages: once, in commit order for each key, and within the prefix."""

import json
import random
import threading
from collections import defaultdict

import pytest
from confluent_kafka.admin import NewTopic

from cdc.errors import FatalError
from cdc.kafka import topics
from cdc.kafka.topic_config import TopicKind
from cdc.operations import dlq
from cdc.operations.check import check
from cdc.reader import transaction
from cdc_postgres.reader import outbox
from cdc_postgres.reader.state import OutboxBacklog
from tests.outbox.sending import INSERT, insert_and_delete, payloads, prepare
from tests.postgres.streaming import drop_slot
from tests.support.forked import ForkedReader
from tests.support.topics import compacted
from tests.support.waiting import eventually


def test_row_that_is_deleted_in_its_own_transaction_is_sent_with_its_key_and_headers(rig):
    topic = prepare(rig, ["outbox"], headers="meta")
    rig.start()
    rig.wait()
    rig.sql(f"""
        INSERT INTO outbox VALUES (7, '{topic}', 'ké', '{{"total": 1.10}}', '{{"type": "paid", "n": 2}}');
        INSERT INTO outbox VALUES (8, '{topic}', 'ké', NULL, NULL);
        UPDATE outbox SET payload = '"changed"'; DELETE FROM outbox WHERE id = 7""")
    with rig.connect() as undone:
        undone.execute(INSERT, [topic, "k", "0"])
        undone.rollback()
    rig.assert_topic_equals_table("outbox")
    assert [(each.key.decode(), each.value, each.headers) for each in rig.records(topic)] == [
        ("ké", b'{"total":1.10}', {"id": b"7", "type": b"paid", "n": b"2"}),
        ("ké", None, {"id": b"8"}),
    ]


def test_each_message_comes_once_and_in_commit_order_through_crashes(rig):
    topic = prepare(rig)
    rig.sql("CREATE TABLE counters (key int PRIMARY KEY, n int); INSERT INTO counters VALUES (0, 0), (1, 0), (2, 0)")
    started, done = threading.Event(), threading.Event()

    def write(seed):
        chance = random.Random(seed)
        with rig.connect() as connection:
            while not done.wait(0.005):
                # The id is drawn before the lock, so ids are not in commit order.
                [(id,)] = connection.execute("SELECT nextval('outbox_id_seq')")
                key = chance.randrange(3)
                [(n,)] = connection.execute("UPDATE counters SET n = n + 1 WHERE key = %s RETURNING n", [key])
                connection.execute("INSERT INTO outbox VALUES (%s, %s, %s, %s)", [id, topic, str(key), str(n)])
                if started.is_set():
                    connection.execute("DELETE FROM outbox WHERE id = %s", [id])
                connection.commit()

    writers = [threading.Thread(target=write, args=[seed]) for seed in range(3)]
    for each in writers:
        each.start()
    try:
        eventually(lambda: rig.sql("SELECT count(*) > 20 FROM outbox")[0][0])
        for crash in [("before", 2), ("after", 1), ("after", 1)]:  # about the backlog's own commit
            eventually(ForkedReader(rig, crash).died)
        running = rig.start()
        rig.wait()
        running.stop()
        [(streamed_from,)] = rig.sql("SELECT max(n) FROM counters")
        started.set()
        for crash in [("before", 2), ("after", 3), ("before", 1)]:
            eventually(ForkedReader(rig, crash).died)
    finally:
        done.set()
        for each in writers:
            each.join()
    rig.start()
    rig.wait()
    sent = defaultdict(list)
    for record in rig.records(topic):
        sent[int(record.key)].append(int(record.value))
    for key, count in rig.sql("SELECT * FROM counters"):
        assert sorted(sent[key]) == list(range(1, count + 1))
        assert sent[key][streamed_from:] == list(range(streamed_from + 1, count + 1))


def test_row_that_the_backlog_sent_is_not_sent_again_by_the_stream(rig, monkeypatch):
    topic = prepare(rig)
    rig.sql(INSERT, [topic, "k", "1"])
    locked, copy_rows = outbox.locked, outbox.copy_rows
    monkeypatch.setattr(outbox, "locked", lambda *given: rig.sql(INSERT, [topic, "k", "2"]) or locked(*given))
    monkeypatch.setattr(outbox, "copy_rows", lambda *given: rig.sql(INSERT, [topic, "k", "3"]) or copy_rows(*given))
    rig.start()
    rig.wait()
    assert payloads(rig, topic) == [1, 2, 3]


def test_row_that_cannot_be_sent_is_kept_and_dead_lettered_and_a_retry_sends_no_other(rig):
    topic = prepare(rig, topic_prefix=f"{rig.name}.")
    rig.start()
    rig.wait()
    outside = f"elsewhere-{rig.name}"
    refused = [outside, None, f"{rig.name}.a b", f"{rig.name}.store.public.x", f"{rig.name}.cache._dead-letters"]
    refused.append(topic.replace("out.", "out_"))  # which Kafka cannot tell from the other
    for number, name in enumerate([topic, *refused], 1):
        rig.sql(INSERT, [name, "k", str(number)])
    rig.sql("DELETE FROM outbox WHERE id > 2")
    with pytest.raises(FatalError, match=rf"6 dead letter.*'{outside}' does not start with"):
        rig.wait()
    kept = f"{rig.name}.store._outbox"
    assert sorted(row["payload"] for row in compacted(rig.records(kept)).values()) == [2, 3, 4, 5, 6, 7]
    assert outside not in rig.kafka.list_topics(timeout=20).topics

    rig.sql("UPDATE outbox SET topic = %s", [topic])
    connector = rig.pipeline().connectors["store"]
    connector.request_refresh(kept, [b'{"id":1}', b'{"id":2}', b'{"id":2}'])
    connector.request_refresh(kept)
    retried = dlq.retry(rig.pipeline())
    assert (retried.sent, len(retried.unsent)) == (1, 5)
    with pytest.raises(FatalError, match="5 dead letter"):
        rig.wait()
    assert payloads(rig, topic) == [1, 2]
    assert len(compacted(rig.records(kept))) == 5


def test_migrations_send_nothing_twice_and_a_gap_is_reported(rig):
    topic = prepare(rig)
    running = rig.start()
    rig.wait()
    rig.sql(INSERT, [topic, "k", "1"])
    rig.sql(f"ALTER TABLE outbox ADD at date, DROP meta; INSERT INTO outbox VALUES (9, '{topic}', 'k', '2')")
    rig.sql("TRUNCATE outbox")
    rig.sql(INSERT, [topic, "k", "3"])
    rig.wait()
    running.stop()
    drop_slot(rig)
    rig.start()
    with pytest.raises(FatalError, match="some of its rows may not be sent"):
        rig.wait()
    assert len(dlq.retry(rig.pipeline()).unsent) == len(dlq.dismiss(rig.pipeline())) == 1
    rig.sql(INSERT, [topic, "k", "4"])
    rig.wait()
    assert payloads(rig, topic) == [1, 2, 3, 4]

    rig.sql(f"ALTER TABLE outbox RENAME payload TO body; INSERT INTO outbox VALUES (10, '{topic}', 'k', '5')")
    with pytest.raises(FatalError, match="no column 'payload'"):
        rig.wait()
    [finding] = check(rig.pipeline())
    assert finding.at[-2:] == ("outbox", "payload")
    rig.sql("ALTER TABLE outbox RENAME body TO payload")
    dlq.retry(rig.pipeline())
    rig.wait()
    assert payloads(rig, topic) == [1, 2, 3, 4, 5]


def test_backlog_too_large_to_send_is_reported(rig, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_BACKLOG_BYTES", 1000)
    topic = prepare(rig)
    rig.sql("INSERT INTO outbox (topic, payload) SELECT %s, '1' FROM generate_series(1, 100)", [topic])
    rig.start()
    with pytest.raises(FatalError, match="too many rows at its start"):
        rig.wait()
    rig.sql(INSERT, [topic, None, "2"])
    dlq.dismiss(rig.pipeline())
    rig.wait()
    assert payloads(rig, topic) == [2]


def test_messages_that_fit_a_topic_one_by_one_but_not_together_are_sent(rig):
    topic = prepare(rig)
    rig.kafka.create_topics([NewTopic(topic, 1, 1, config={"max.message.bytes": "20000"})])[topic].result()
    noise = "(SELECT string_agg(md5(n || ' ' || m), '') FROM generate_series(1, 99) m)"
    rig.sql(f"""INSERT INTO outbox SELECT n, '{topic}', 'k', jsonb_build_array(n, {noise})
                  FROM generate_series(1, 100) n""")
    rig.start()
    rig.wait()
    assert [number for number, _ in payloads(rig, topic)] == list(range(1, 101))


def test_kafka_is_not_asked_by_the_row_about_a_topic_that_it_refuses(rig, monkeypatch):
    topic = prepare(rig, topic_prefix=f"{rig.name}.")
    rig.sql(INSERT, [topic, "k", "1"])
    rig.sql("INSERT INTO outbox (topic) SELECT %s FROM generate_series(1, 50)", [topic.replace("out.", "out_")])
    asked, ensure = [], topics.ensure
    monkeypatch.setattr(topics, "ensure", lambda *given: asked.append(given[-1]) or ensure(*given))
    monkeypatch.setattr(transaction, "REFUSAL_SECONDS", 600)
    rig.start()
    with pytest.raises(FatalError, match="50 dead letter"):
        rig.wait()
    assert asked.count(TopicKind.MESSAGES) == 2


def test_snapshot_of_a_backlog_hides_no_message_after_a_gap(rig, monkeypatch):
    topic = prepare(rig)
    [(ahead,)] = rig.sql("SELECT pg_current_xact_id()::text::int8 + 100000000")
    monkeypatch.setattr(
        outbox, "OutboxBacklog", lambda *_: OutboxBacklog(f"{ahead}:{ahead}:", "a mark that the gap swallows")
    )
    running = rig.start()
    rig.wait()
    running.stop()
    drop_slot(rig)
    rig.start()
    with pytest.raises(FatalError, match="some of its rows may not be sent"):
        rig.wait()
    rig.sql(INSERT, [topic, "k", "1"])
    dlq.dismiss(rig.pipeline())
    rig.wait()
    assert payloads(rig, topic) == [1]


def test_prefix_that_would_refuse_every_message_is_a_finding(rig):
    prepare(rig, topic_prefix=f"{rig.name}.store.events.")
    [finding] = check(rig.pipeline())
    assert (finding.level, finding.at[-1]) == ("error", "topic_prefix")


@pytest.mark.parametrize(("choice", "sent"), [("send", [1, 2]), ("skip", [2])])
def test_first_start_on_a_table_with_rows_needs_a_choice_and_later_ones_do_not(rig, choice, sent):
    topic = prepare(rig)
    unstated = rig.file.read_text()
    assert check(rig.pipeline()) == []
    rig.sql(INSERT, [topic, "k", "1"])
    refused = rig.cdc("run")
    assert (refused.returncode, "`existing_rows: send` or `existing_rows: skip`" in refused.stderr) == (1, True)

    rig.configure(None, outbox={"table": "outbox", "topic_prefix": f"{rig.name}.out.", "existing_rows": choice})
    assert check(rig.pipeline()) == []
    rig.start()
    rig.wait()
    rig.sql(INSERT, [topic, "k", "2"])
    rig.wait()
    assert payloads(rig, topic) == sent
    rig.file.write_text(unstated)
    assert check(rig.pipeline()) == []


@pytest.mark.parametrize(("existing_rows", "names_slot"), [(None, False), ("send", False), (None, True)])
def test_loss_of_all_of_kafka_is_reported_and_the_unsent_messages_follow(rig, existing_rows, names_slot):
    topic = prepare(rig, existing_rows=existing_rows) if existing_rows else prepare(rig)
    if names_slot:
        connector = json.loads(rig.file.read_text())["connectors"]["store"]
        rig.set_keys(connectors={"store": connector | {"slot": rig.name}})
    running = rig.start()
    rig.wait()
    running.stop()
    insert_and_delete(rig, topic, "deleted")
    rig.sql(INSERT, [topic, "k", '"kept"'])
    lost = [name for name in rig.kafka.list_topics(timeout=20).topics if name.startswith(rig.name)]
    for answer in rig.kafka.delete_topics(lost).values():
        answer.result()
    eventually(lambda: not set(lost) & rig.kafka.list_topics(timeout=20).topics.keys())
    rig.start()
    with pytest.raises(FatalError, match="may not be sent" if existing_rows else "has lost the reader's checkpoint"):
        rig.wait()
    assert payloads(rig, topic) == (["kept"] if existing_rows else ["deleted", "kept"])
