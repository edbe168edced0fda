"""Idle views sleep: they make no requests of their own, and miss nothing."""

import gc
import signal
import threading
import time
import weakref
from collections import Counter
from contextlib import closing, contextmanager
from types import SimpleNamespace

import msgspec
import pytest
import redis
from confluent_kafka import Consumer, Producer

from cdc.config.settings import KafkaSettings
from cdc.dev.servers import Redis
from cdc.kafka import clients
from cdc.kafka.checkpoint import SinkCheckpoint, now_ms
from cdc.kafka.clients import Kafka
from cdc.operations.rebuild import rebuild
from cdc.sink import Sink
from cdc.worker import consumer, idle, loop
from cdc.worker.consumer import ViewConsumer
from cdc.worker.idle import IdleViewWatcher
from cdc.worker.stateless_store import open_store
from cdc_elasticsearch.client import SearchClient
from cdc_elasticsearch.indexes import indexes_by_alias
from cdc_redis.sink import RedisSink
from tests.sinks.proxy import search_proxy
from tests.stateless import hooks
from tests.support.receiver import Receiver
from tests.support.waiting import eventually
from tests.worker.items import (
    CACHE,
    SEARCH,
    TABLE,
    assert_views_equal_table,
    cached,
    logged,
    prepare,
    searched,
    streaming,
)


@pytest.fixture
def asleep(monkeypatch):
    """The consumers that are paused. Views fall asleep soon, and no review comes round by itself."""
    sleepers, paused = set(), ViewConsumer.paused

    @contextmanager
    def pause_and_tell(self):
        with paused(self):
            sleepers.add(self)
            try:
                yield
            finally:
                sleepers.remove(self)

    monkeypatch.setattr(ViewConsumer, "paused", pause_and_tell)
    monkeypatch.setattr(consumer, "IDLE_SECONDS", 0.3)
    monkeypatch.setattr(idle, "SURVEY_SECONDS", 0.2)
    monkeypatch.setattr(loop, "SLEEP_SECONDS", 0.2)
    monkeypatch.setattr(loop, "REVIEW_SECONDS", 0.5)
    monkeypatch.setattr(loop, "random", SimpleNamespace(uniform=max))
    return sleepers


class Costs:
    """Counts what the threads of sinks ask of the servers, and the Kafka clients that are open."""

    def __init__(self, monkeypatch):
        self.requests, self.fetches, self.surveys = Counter(), {}, []
        self.groups, self.producers = groups, producers = {}, weakref.WeakSet()
        self._surveying = threading.local()
        self._count(monkeypatch, Kafka, "admin", "kafka")
        self._count(monkeypatch, SearchClient, "send", "search")
        self._count(monkeypatch, redis.connection.AbstractConnection, "send_packed_command", "cache")
        note_fetches, survey = self._note_fetches, IdleViewWatcher._survey

        class CountedConsumer(Consumer):
            def __init__(self, config):
                is_of_view = "._" not in config["group.id"]
                super().__init__(config | {"statistics.interval.ms": 200 * is_of_view, "stats_cb": note_fetches})
                groups[id(self)] = config["group.id"]

            def close(self):
                groups.pop(id(self), None)
                super().close()

        class CountedProducer(Producer):
            def __init__(self, config):
                super().__init__(config)
                producers.add(self)

        def counted_survey(*arguments):
            self._surveying.requests = Counter()
            survey(*arguments)
            self.surveys.append(vars(self._surveying).pop("requests"))

        monkeypatch.setattr(clients, "Consumer", CountedConsumer)
        monkeypatch.setattr(clients, "Producer", CountedProducer)
        monkeypatch.setattr(IdleViewWatcher, "_survey", counted_survey)

    def pass_surveys(self, count):
        self.surveys.clear()
        eventually(lambda: len(self.surveys) >= count)

    def _count(self, monkeypatch, owner, method, server):
        real = getattr(owner, method)

        def counted(*arguments, **options):
            if threading.current_thread().name.startswith("ThreadPoolExecutor"):
                getattr(self._surveying, "requests", self.requests)[server] += 1
            return real(*arguments, **options)

        monkeypatch.setattr(owner, method, counted)

    def _note_fetches(self, text):
        stats = msgspec.json.decode(text)
        self.fetches[stats["name"]] = sum(each["req"].get("Fetch", 0) for each in stats["brokers"].values())


def test_idle_views_make_no_request_and_keep_one_client_each_however_many_they_are(rig, asleep, monkeypatch):
    search = {f"view{n}": SEARCH["items"] for n in range(3)}
    cache = {f"view{n}": CACHE["items"] | {"key": f"view{n}:{{id}}"} for n in range(5)}
    costs = Costs(monkeypatch)
    monkeypatch.setattr("cdc.kafka.maintenance._FIRST_SECONDS", 3600)
    monkeypatch.setattr("cdc.worker.data_loss.LOOK_SECONDS", 3600)  # which is one request for the whole sink
    monkeypatch.setattr("cdc.kafka.topics._DESCRIBED_A_SECOND", 1000)  # in every survey
    monkeypatch.setattr("cdc.worker.deletes._SAVE_PROGRESS_MS", 0)  # which needs a producer
    prepare(rig, search=search, cache=cache)
    reader = rig.start("store")
    rig.start("search", "cache")
    rig.wait()
    reader.stop()
    eventually(lambda: len(asleep) == 8)
    costs.pass_surveys(10)  # for the last fetches to end

    costs.requests.clear()
    fetches = dict(costs.fetches)
    costs.pass_surveys(12)
    assert (costs.requests, costs.fetches) == ({}, fetches)
    assert sum(map(bool, fetches.values())) == 8  # the others only read committed offsets
    assert {frozenset(each.items()) for each in costs.surveys} == {
        frozenset({("kafka", 3), ("search", 1)}),
        frozenset({("kafka", 3), ("cache", 1)}),
    }
    kinds = Counter(group.split(".")[1].partition("-")[0] for group in costs.groups.values())
    assert kinds == {"search": 3, "cache": 5, "_": 2, "_definition": 1}
    gc.collect()
    assert len(costs.producers) == 0


def test_sleeping_views_wake_for_a_change_a_lost_store_an_outage_and_a_rebuild(rig, asleep, log):
    def when_asleep(action):
        eventually(lambda: len(asleep) == 2)
        action()

    with search_proxy(rig) as proxy:
        streaming(rig)
        for statement in ("UPDATE items SET name = 'woken' WHERE id = 1", "DELETE FROM items WHERE id < 9"):
            when_asleep(lambda statement=statement: rig.sql(statement))
            assert_views_equal_table(rig)

        when_asleep(lambda: rig.search.indices.delete(index=f"{rig.name}-items-cdc-1"))
        assert_views_equal_table(rig)

        def lose_writes():  # as a Redis does that returns with an older dump
            rig.cache.delete(f"{rig.name}:items:20")
            rig.cache.hdel(f"_cdc:{rig.name}:cache:items:rows", "20")
            rig.cache.hdel(f"_cdc:{rig.name}:cache:items:meta", "offset:0", "offset:1")

        when_asleep(lose_writes)
        eventually(lambda: cached(rig) == rig.table_rows("items"))

        when_asleep(lambda: setattr(proxy, "away", True))
        eventually(lambda: logged(log, "Cannot reach Elasticsearch"))
        proxy.away = False

        pipeline = rig.pipeline()
        when_asleep(lambda: rebuild(pipeline, pipeline.view("search.items"), lambda *_: None))
        eventually(lambda: {each.generation.name[-5:] for each in list(asleep)} > {"cdc-2"})
        rig.sql("UPDATE items SET name = 'rebuilt'")
        eventually(lambda: searched(rig) == rig.table_rows("items"))


def test_view_sleeps_only_once_it_has_its_whole_topic_and_still_records_that(rig, asleep, monkeypatch):
    poll_records, withheld = consumer.poll_records, threading.Event()
    monkeypatch.setattr(consumer, "poll_records", lambda *each: nothing() if withheld.is_set() else poll_records(*each))
    monkeypatch.setattr("cdc.worker.deletes._SAVE_PROGRESS_MS", 0)
    monkeypatch.setattr(loop, "SLEEPING_REVIEW_SECONDS", 0.5)
    costs = Costs(monkeypatch)

    def nothing():
        time.sleep(0.05)
        return [], {}

    streaming(rig, search=None)
    [sleeper] = eventually(lambda: list(asleep))
    since, pipeline = now_ms(), rig.pipeline()
    with SinkCheckpoint(pipeline.kafka, pipeline.internal_topics("cache"), "items") as checkpoint:
        eventually(lambda: (at := checkpoint.catch_up().progress(sleeper.generation.id, 0)) and at.read_to_ms > since)

    withheld.set()  # as by a broker that is slow to answer this one client
    rig.sql("UPDATE items SET name = 'withheld'")
    eventually(lambda: not asleep)
    costs.pass_surveys(8)
    assert not asleep
    withheld.clear()
    assert_views_equal_table(rig)


def test_sleeping_instances_share_the_partitions_and_take_them_back(rig, asleep):
    def sleep_with(*partitions):
        eventually(lambda: sorted(each._assigned for each in list(asleep)) == list(partitions))

    streaming(rig, search=None)
    sleep_with([0, 1])
    second = rig.start("cache")
    sleep_with([0], [1])
    rig.sql("UPDATE items SET name = 'shared'")
    assert_views_equal_table(rig)
    sleep_with([0], [1])
    second.stop()
    sleep_with([0, 1])
    rig.sql("UPDATE items SET name = 'taken back'")
    assert_views_equal_table(rig)


def test_sleeping_stateless_views_notice_a_restarted_server_and_a_rebuild(make_rig, own_server, asleep, monkeypatch):
    costs = Costs(monkeypatch)
    monkeypatch.setattr("cdc.worker.deletes._SAVE_PROGRESS_MS", 0)  # so that each review finds news in the checkpoint
    rig = make_rig(server := own_server(Redis))
    with closing(Receiver()) as receiver:
        rig.sql(TABLE)
        pages = {"pages": {"from": "items", "as": "invalidate", "key": "page:{id}"}}
        hooks.configure(rig, receiver, ["items"], {"told": {"from": "items"}}, cache=pages)
        rig.cache.set(page := f"{rig.name}:page:1", "cached")
        rig.cache.save()
        running = rig.start()
        rig.wait()
        # All that reads Kafka without a group is the watcher of each sink.
        eventually(lambda: len(asleep) == 2 and list(costs.groups.values()).count(f"{rig.name}._") == 2, 15)
        rig.sql("UPDATE items SET name = 'new' WHERE id = 1")
        eventually(lambda: not rig.cache.exists(page) and receiver.accepted())
        eventually(lambda: len(asleep) == 2)

        pipeline = rig.pipeline()
        before = pipeline.sinks["cache"].fingerprints(["pages"])
        server.stop(signal.SIGKILL)
        server.start()  # with the dump
        assert pipeline.sinks["cache"].fingerprints(["pages"]) != before  # for a restart between two surveys
        eventually(lambda: not rig.cache.exists(page))

        with closing(open_store(pipeline, pipeline.view("told"))) as store:
            store.start_over(store.generations()[0].origin)
        eventually(lambda: len(receiver.accepted()) > 20, 30)
        running.stop()


def test_view_looks_at_its_own_store_if_the_sink_has_no_fingerprints_or_they_hang(rig, asleep, monkeypatch):
    hangs, released = threading.Event(), threading.Event()

    def fingerprints(sink, views):
        if hangs.is_set():
            released.wait(60)
        return Sink.fingerprints(sink, views)

    monkeypatch.setattr(RedisSink, "fingerprints", fingerprints)
    streaming(rig, search=None)
    eventually(lambda: asleep)
    rig.cache.delete(*rig.cache.scan_iter(f"*{rig.name}:*", count=5000))
    eventually(lambda: cached(rig) == rig.table_rows("items") and asleep)

    monkeypatch.setattr(idle, "_OVERDUE_SECONDS", 0.5)
    hangs.set()
    try:
        eventually(lambda: not asleep, 20)
        rig.sql("UPDATE items SET name = 'awake'")
        assert_views_equal_table(rig)
    finally:
        released.set()


def test_listing_of_many_views_fits_the_servers_request_line(rig):
    prepare(rig, cache=None)
    aliases = [f"{rig.name}-{'long-' * 10}{n}" for n in range(100)]
    rig.search.indices.create(index=f"{aliases[-1]}-cdc-1", aliases={aliases[0]: {}})
    found = indexes_by_alias(rig.pipeline().sinks["search"]._client, aliases)
    assert [alias for alias in aliases if found[alias]] == [aliases[0], aliases[-1]]


@pytest.mark.parametrize(
    ("views", "properties", "ms"),
    [(2, {}, 500), (40, {}, 1000), (500, {}, 2000), (500, {"session.timeout.ms": 3000}, 1000)],
)
def test_many_views_send_fewer_heartbeats_but_three_in_a_session(views, properties, ms):
    kafka = Kafka(KafkaSettings.model_validate({"brokers": "127.0.0.1:1", "properties": properties}), "shop")
    assert kafka.heartbeat_among(views) == {"heartbeat.interval.ms": ms}
