"""The moments at which skipping a read or an event would be wrong, and the queue's life in the checkpoint."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest

from cdc.connector import topic_token
from cdc.health import gauges
from cdc.kafka.checkpoint import Checkpoint
from cdc.worker.feed import EventFeed
from cdc.worker.generations import origin_of
from cdc_postgres.reader import snapshot, tables
from cdc_postgres.reader.digests import BoundedCache
from cdc_postgres.reader.documents import jobs, reads, updater
from cdc_postgres.reader.documents.reads import StepSize
from cdc_postgres.replication.pgoutput import Begin
from cdc_postgres.replication.watermarks import TransactionSnapshot
from cdc_postgres.selects import TableAltered
from tests.documents import shop
from tests.documents.stepping import SteppedReader
from tests.support.topics import compacted
from tests.support.waiting import eventually

PRICE = "UPDATE products SET price = {} WHERE id = 1"


@pytest.fixture
def reader(rig, monkeypatch):
    rig.sql(shop.TABLES + shop.ROWS)
    shop.configure(rig, ["tags"], product=shop.PRODUCT)
    return SteppedReader(rig, monkeypatch)


def keys_sent_by(reader, action):
    version = reader.writer.version
    action()
    reader.assert_documents_equal()
    return sorted(json.loads(each.key)["id"] for each in reader.records() if each.version > version)


def stored_jobs(rig):
    pipeline = rig.pipeline()
    with Checkpoint(pipeline.kafka, pipeline.internal_topics("store")) as checkpoint:
        return [json.loads(job) for queue in checkpoint.catch_up().jobs().values() for job in queue.values()]


def test_snapshot_sees_only_what_had_committed_whatever_becomes_of_32_bit_xids():
    wrap = 3 * 2**32
    snapshot = TransactionSnapshot(f"{wrap - 5}:{wrap + 5}:{wrap - 5},{wrap + 2}", lsn=1000)
    xids = [2**32 - 6, 2**32 - 5, 2**32 - 1, 2, 3, 4, 5, 6]
    assert [xid for xid in xids if snapshot.sees(Begin(999, 0, xid))] == [2**32 - 6, 2**32 - 1, 3, 4]
    assert not snapshot.sees(Begin(10**12, 0, 3))  # the same xid, after it has come round again


def test_cache_keeps_the_newest_entries_in_bounded_memory():
    cache = BoundedCache(100_000)
    for number in range(10_000):
        cache.put(b"%d" % number, b"old")
        cache.put(b"hot", b"%d" % number)
    kept = [number for number in range(10_000) if cache.get(b"%d" % number)]
    assert kept == list(range(10_000 - len(kept), 10_000)) and 300 < len(kept) < 700
    assert cache.get(b"hot") == b"9999"


@pytest.mark.parametrize(
    ("fixed", "each", "keys"), [(0.002, 1e-5, 1000), (0.002, 5e-4, 196), (0.5, 1e-4, 1000), (0, 0.1, 50)]
)
def test_step_is_short_unless_that_would_only_repeat_a_fixed_cost(fixed, each, keys):
    size = StepSize()
    for _ in range(20):
        size.observe(size.keys, fixed + each * size.keys)
    assert size.keys == pytest.approx(keys, abs=2)


def test_unchanged_document_is_sent_for_a_refresh_a_verify_and_a_dead_letter(rig, reader):
    def there_and_back():
        rig.sql(f"{PRICE.format(0)}; {PRICE.format(1)}")

    assert keys_sent_by(reader, there_and_back) == []
    assert keys_sent_by(reader, lambda: reader.connector.request_refresh(reader.topic, [b'{"id":1}'])) == [1]

    # Verify can read the state in between, and takes a difference with no event for drift.
    with closing(reader.connector.rows(reader.topic, reader.writer.saved()[reader.topic])):
        assert keys_sent_by(reader, there_and_back) == [1]
    assert keys_sent_by(reader, there_and_back) == []

    reader.captured.emitter.events.reject(b'{"id":1}', "A reason that has passed.")
    assert keys_sent_by(reader, there_and_back) == [1]
    assert not reader.writer.rejected[reader.topic]


def test_state_that_only_a_refresh_saw_does_not_stay(rig, reader):
    go_back = partial(rig.sql, PRICE.format(1))
    for overtake in (go_back, None):
        reader.may_read = lambda: False
        rig.sql(PRICE.format(0))
        reader.refresh(b'{"id":1}', overtake)
        if not overtake:
            go_back()
        reader.may_read = lambda: True
        reader.assert_documents_equal()


def test_overdue_queue_holds_up_no_switch(rig, reader, monkeypatch):
    monkeypatch.setattr(jobs, "OVERDUE_SECONDS", 0)
    reader.may_read = lambda: False
    rig.sql(PRICE.format(7))
    reader.take_changes()
    pipeline = rig.pipeline()
    with Checkpoint(pipeline.kafka, pipeline.internal_topics("store")) as checkpoint:
        record = eventually(lambda: (each := checkpoint.catch_up().source(reader.topic)).refresh and each)
        assert EventFeed(None, checkpoint, None, None).is_complete(origin_of(record.topic, record.schema))


def test_queue_outlasts_restarts_is_reported_once_overdue_and_leaves_nothing_behind(rig, reader, monkeypatch):
    def is_reported():
        return reader.writer._sources[reader.topic].refresh is not None

    monkeypatch.setattr(jobs, "OVERDUE_SECONDS", 600)
    reader.may_read = lambda: False
    rig.sql("DELETE FROM products WHERE id = 2; INSERT INTO products VALUES (50); UPDATE tags SET label = id")
    reader.take_changes()
    assert {job["stage"] for job in stored_jobs(rig)} == {"keys", "trace"}
    assert not is_reported()
    monkeypatch.setattr(jobs, "OVERDUE_SECONDS", 0)
    reader.restart()
    assert is_reported()
    monkeypatch.setattr(gauges, "BRIEF_REFRESH_SECONDS", 0)
    with closing(gauges.ConnectorGauge(rig.pipeline(), "store")) as gauge:
        for limit, state in (60, "current"), (0, "refreshing"):  # it is as current as any other delay of its age
            monkeypatch.setattr(gauges, "DELAYED_SECONDS", limit, raising=False)
            queued = eventually(lambda: [each for each in gauge.read().tables if each.refresh])
            assert [(each.topic, each.health.state) for each in queued] == [(reader.topic, state)]
    reader.may_read = lambda: True
    reader.batch(abort=True)
    reader.assert_documents_equal()
    assert [each.event["op"] for each in reader.records() if each.key == b'{"id":50}'] == ["c"]
    assert stored_jobs(rig) == [] and not is_reported() and not reader.captured.state.has_work()


def test_requested_refresh_leaves_the_queues_to_hold_a_barrier_and_holds_none_itself(rig, reader, monkeypatch):
    def take_barrier(token):
        with reader.connector.sending_barriers() as send:
            send(token, [reader.topic])
        reader.until(lambda: topic_token(token, reader.topic) in reader.session._barriers)
        return lambda: topic_token(token, reader.topic) in reader.writer.head.barriers

    monkeypatch.setattr(snapshot.IncrementalSnapshots, "_read_range", lambda *_: None)
    monkeypatch.setattr(snapshot.IncrementalSnapshots, "_read_listed_keys", lambda *_: None)
    monkeypatch.setattr(tables, "MAX_QUEUED_KEY_BYTES", 10)
    reader.may_read = lambda: False
    rig.sql(PRICE.format(77))
    for key in b'{"id":2}', b'{"id":3}':  # the second is too many, and so asks for every document
        reader.connector.request_refresh(reader.topic, [key])
    reader.until(lambda: reader.captured.state.refresh)
    state = reader.captured.state
    assert (state.refresh.requested, state.keys) == (True, ['{"id":2}'])
    state.keys.clear()
    assert stored_jobs(rig)
    has_passed = take_barrier("0a")
    reader.may_read = lambda: True
    reader.until(has_passed)
    assert [each["price"] for each in compacted(reader.records()).values() if each["id"] == 1] == [77]


def test_full_queue_of_a_locked_table_becomes_one_pass_and_lets_other_tables_go_on(rig, reader, monkeypatch):
    monkeypatch.setattr(updater, "MAX_QUEUED_BYTES", 1000)
    rig.sql("DELETE FROM products WHERE id < 4; UPDATE products SET price = 0; INSERT INTO tags VALUES (9, 'new')")
    with rig.connect() as migration:
        migration.execute("LOCK categories")
        reader.take_changes()
        assert rig.events("tags")[-1]["after"]["label"] == "new"
        assert "all" in {job["stage"] for job in stored_jobs(rig)}
    reader.assert_documents_equal()


def test_fan_outs_of_the_first_release_are_carried_out(rig, reader, monkeypatch):
    monkeypatch.setattr(reads, "MAX_AT_ONCE", 2)
    for fan_out, sent in [
        ({"path": 0, "values": [["MQ=="]], "since": 5, "cursor": None, "rows": 0}, [1, 7, 13, 19]),
        ({"path": 0, "values": [["Mg=="], ["Mw=="]], "since": 5, "cursor": ["OQ=="], "rows": 4}, [14, 15, 20]),
        ({"path": 2, "values": None, "since": 5, "cursor": None, "rows": 0}, list(range(1, 21))),
    ]:

        def resume_with(fan_out=fan_out):
            state = json.loads(reader.writer.saved()[reader.topic]) | {"fan_outs": [fan_out]}
            reader.writer.save(reader.topic, json.dumps(state).encode())
            reader.writer.commit(reader.writer.position)
            reader.restart()

        assert keys_sent_by(reader, resume_with) == sent
        assert reader.captured.state.fan_outs == []


def test_join_values_that_cannot_be_traced_hold_up_no_other_change(rig, reader, monkeypatch):
    def time_out(*_):
        raise TableAltered("canceling statement due to statement timeout")

    with monkeypatch.context() as patch:
        patch.setattr(reads, "find_keys", time_out)
        patch.setattr(reads, "page_of_keys", time_out)
        rig.sql("UPDATE tags SET label = 'new'")
        reader.take_changes()
        rig.sql(PRICE.format(777))
        reader.until(lambda: any(each.event["after"]["price"] == 777 for each in reader.records()))
    reader.assert_documents_equal()


def test_no_change_folds_into_a_finished_job_after_two_jobs_had_one_value(rig, reader, monkeypatch):
    monkeypatch.setattr(reads, "MAX_AT_ONCE", 2)  # so that both become fan-outs
    reader.may_read = lambda: False
    rig.sql("UPDATE categories SET name = 'first' WHERE id = 4; UPDATE categories SET name = 'first' WHERE id = 5")
    reader.take_changes()
    reader.restart()
    rig.sql("UPDATE categories SET name = 'second' WHERE id = 4")
    reader.take_changes()
    reader.may_read = lambda: True
    reader.assert_documents_equal()
    rig.sql("UPDATE categories SET name = 'third' WHERE id = 5")
    reader.assert_documents_equal()


@pytest.mark.extended
def test_verify_finds_no_drift_while_documents_go_there_and_back(rig):
    rig.sql(shop.TABLES + shop.ROWS)
    cache = {"rated": {"from": "rated", "as": "json", "key": "rated:{id}"}}
    fields = {"stars": "SELECT sum(stars) FROM reviews WHERE product_id = products.id"}
    rated = {"table": "products", "fields": fields}
    shop.configure(rig, None, {"product": {"from": "product"}}, cache, product=shop.PRODUCT, rated=rated)
    rig.start()
    rig.wait()
    with ThreadPoolExecutor(1) as pool, closing(rig.connect(autocommit=True)) as application:
        runs = pool.submit(lambda: [rig.cdc("verify") for _ in range(3)])
        while not runs.done():
            application.execute("UPDATE reviews SET stars = -stars; SELECT pg_sleep(0.005)")
    assert [(each.returncode, each.stdout) for each in runs.result() if each.returncode] == []
