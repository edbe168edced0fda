"""A position moves only past what is in the store or among the dead letters."""

import threading
import time
from types import SimpleNamespace

import pytest

from cdc.errors import FatalError, TransientError
from cdc.kafka.dead_letters import DeadLetterTopic
from cdc.worker import consumer
from cdc_elasticsearch.view import ElasticsearchView
from cdc_redis.view import RedisView
from tests.support.waiting import eventually
from tests.worker.items import (
    CACHE,
    assert_views_equal_table,
    cached,
    event,
    prepare,
    producer,
    stepped_worker,
    streaming,
    view_status,
)


class Crash(Exception):
    pass


def crash(*_):
    raise Crash


@pytest.mark.parametrize(("sink", "kind"), [("search", ElasticsearchView), ("cache", RedisView)])
@pytest.mark.parametrize("landed", [False, True], ids=["before the write", "before the offset commit"])
def test_crash_within_a_batch_loses_no_row(rig, monkeypatch, sink, kind, landed):
    apply = kind.apply

    def apply_and_crash(view, generation, batch):
        if not batch.changes:
            return apply(view, generation, batch)
        if landed:
            apply(view, generation, batch)
        raise Crash

    prepare(rig, **{"cache" if sink == "search" else "search": None})
    rig.start("store")
    with monkeypatch.context() as patch:
        patch.setattr(kind, "apply", apply_and_crash)
        assert isinstance(rig.start(sink).failure(), Crash)
    rig.start(sink)
    assert_views_equal_table(rig)


def test_crash_between_the_store_write_and_the_dead_letter_loses_no_letter(rig, monkeypatch):
    # In Redis, whose own offset has then already passed the record.
    prepare(rig, search=None)
    rig.start("store")
    worker = rig.start("cache")
    rig.wait()
    with monkeypatch.context() as patch:
        patch.setattr(DeadLetterTopic, "send", crash)
        outsider = producer(rig)
        outsider.produce(rig.topic("items"), b"no event", b"key")
        assert outsider.flush(20) == 0
        assert isinstance(worker.failure(), Crash)
    assert view_status(rig, "cache").lag == 1
    rig.start("cache")
    with pytest.raises(FatalError, match="1 dead letter"):
        rig.wait()


def test_lag_reaches_zero_past_markers_and_aborted_transactions(rig):
    streaming(rig)
    outsider = producer(rig, **{"transactional.id": rig.name})
    outsider.init_transactions(20)
    outsider.begin_transaction()
    for partition in (0, 1):
        outsider.produce(rig.topic("items"), event({"id": 99, "name": "undone"}), b'{"id":99}', partition)
    assert outsider.flush(20) == 0
    assert view_status(rig, "cache").lag == 2
    outsider.abort_transaction(20)
    assert_views_equal_table(rig)
    eventually(lambda: view_status(rig, "search").lag == view_status(rig, "cache").lag == 0, 20)


def test_worker_that_was_paused_drops_the_records_it_had_fetched(rig, monkeypatch):
    prepare(rig, search=None)
    rig.start("store")
    take, paused = consumer.poll_records, []

    def take_then_pause(*arguments):
        records, reached = take(*arguments)
        if any(b"held up" in (record.value or b"") for record in records) and not paused:
            paused.append(3600)
        return records, reached

    monkeypatch.setattr(consumer, "poll_records", take_then_pause)
    monkeypatch.setattr(consumer, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + sum(paused)))
    with stepped_worker(rig) as work_until:
        work_until(lambda: len(cached(rig)) == 20)
        rig.sql("INSERT INTO items VALUES (21, 'held up')")
        work_until(lambda: paused)
        assert len(cached(rig)) == 20
        work_until(lambda: len(cached(rig)) == 21)


@pytest.mark.parametrize("trouble", ["failed write", "rebalance"])
def test_batch_that_was_read_ahead_skips_nothing_and_never_meets_the_store_at_work(rig, monkeypatch, trouble):
    reader = streaming(rig, search=None, cache=None)
    rig.sql("ALTER TABLE items ADD stock int; INSERT INTO items SELECT generate_series(21, 300)")
    rig.wait()
    reader.stop()
    rig.configure(["items"], cache=CACHE)
    real_apply, real_follow, take = RedisView.apply, RedisView.follow, consumer.poll_records
    applying, overlaps, read_ahead = threading.Event(), [], []

    def apply(view, generation, batch):
        assert all(span.start <= view.offsets(generation).get(p, 0) for p, span in batch.spans.items())
        applying.set()
        try:
            time.sleep(0.05)  # for the next batch to be read meanwhile
            if trouble == "failed write" and len(read_ahead) == 3:
                raise TransientError("Not now.")
            return real_apply(view, generation, batch)
        finally:
            applying.clear()

    def take_few(client, wait_seconds, _most):
        if threading.current_thread() is threading.main_thread():
            return take(client, wait_seconds, most=1)  # so that the second schema is met while reading ahead
        read_ahead.append(applying.wait(5))
        if trouble == "rebalance" and len(read_ahead) == 3:
            [only] = consumers
            client.unsubscribe()
            eventually(lambda: take(client, 0.05) and not only._assigned)
            client.subscribe([rig.topic("items")], on_assign=only._on_assign, on_revoke=only._on_revoke)
            eventually(lambda: take(client, 0.05) and only._assigned)
        return take(client, wait_seconds, most=50)

    consumers, real_step = set(), consumer.ViewConsumer.step
    monkeypatch.setattr(consumer.ViewConsumer, "step", lambda *given: consumers.add(given[0]) or real_step(*given))
    monkeypatch.setattr(consumer, "READ_AHEAD_RECORDS", 1)
    monkeypatch.setattr(consumer, "poll_records", take_few)
    monkeypatch.setattr(RedisView, "apply", apply)
    monkeypatch.setattr(RedisView, "follow", lambda *given: overlaps.append(applying.is_set()) or real_follow(*given))
    with stepped_worker(rig) as work_until:
        work_until(lambda: cached(rig) == rig.table_rows("items"), 60)
    assert len(read_ahead) > 3
    assert len(overlaps) > 1
    assert not any(overlaps)


def test_two_instances_share_the_partitions_and_one_takes_over_from_a_killed_one(rig):
    prepare(rig, search=None)
    rig.start("store")
    instances = [rig.run("--only", "cache") for _ in range(2)]

    def assigned(instance):
        return [[], *(entry["partitions"] for entry in instance.entries() if entry["event"] == "Partitions assigned")][
            -1
        ]

    eventually(lambda: sorted(map(assigned, instances)) == [[0], [1]])
    rig.sql("UPDATE items SET name = 'shared'")
    assert_views_equal_table(rig)

    child = instances[0].child("cache")
    child.suspend()  # so that it dies without leaving the group
    rig.sql("UPDATE items SET name = 'taken over'; DELETE FROM items WHERE id % 3 = 0")
    instances[0].supervisor.kill()
    child.kill()
    assert_views_equal_table(rig)
    assert assigned(instances[1]) == [0, 1]
