"""What is measured of views that are filled, rebuilt, idle or out of reach."""

from contextlib import closing, nullcontext
from itertools import count
from unittest.mock import Mock

import pytest
from confluent_kafka import KafkaError, KafkaException
from msgspec.structs import replace

from cdc import Progress, SourceStatus
from cdc.cli.status import print_status
from cdc.errors import FatalError, TransientError
from cdc.health.gauges import ConnectorGauge
from cdc.health.model import assess
from cdc.health.sampling import Sampler
from cdc.health.status import StatusTracker, status, unmeasured_report
from cdc.kafka import topics
from cdc.kafka.checkpoint import now_ms
from cdc.kafka.groups import GroupOffsets
from cdc.rows import VERSION_LIMIT
from cdc.worker.context import ViewContext
from cdc_postgres import PostgresConnector
from cdc_redis.view import RedisView
from tests.sinks.proxy import search_proxy
from tests.support.waiting import eventually
from tests.worker.items import event, prepare, producer, streaming, view_status

TYPED = {"items": {"from": "items", "mappings": {"properties": {"name": {"type": "integer"}}}}}


@pytest.fixture(autouse=True)
def restless(monkeypatch):
    """Every request takes a new sample."""
    monkeypatch.setattr("cdc.health.sampling.LEAST_REST_SECONDS", 0)
    monkeypatch.setattr("cdc.health.sampling.REST_FACTOR", 0)


def add_generation(rig):
    """As a worker would, before it fills it."""
    with closing(ViewContext(pipeline := rig.pipeline(), pipeline.view("items"))) as context:
        known = context.view.generations()
        feed = context.feed.describe(topics.find(pipeline.kafka, rig.topic("items")), known)
        context.view.create(feed.origin, feed.schema, known)


def test_fill_is_not_live_and_neither_a_rebuild_nor_an_outage_hides_dead_letters(rig, monkeypatch, capsys):
    monkeypatch.setattr("cdc.health.view_gauges.JOINING_SECONDS", 3600)
    with search_proxy(rig) as proxy:
        prepare(rig, TYPED, cache=None)
        rig.start("store")
        eventually(lambda: [x for x in status(rig.pipeline()).connectors[0].tables if x.written and not x.refresh])
        add_generation(rig)
        view = view_status(rig, "search")
        assert (view.live, view.health.state, view.progress.done, view.progress.total) == (True, "filling", 0, view.lag)
        print_status(status(rig.pipeline()))
        assert f"filling: 0 of {view.lag} offsets" in capsys.readouterr().out

        worker = rig.start("search")
        with pytest.raises(FatalError, match="20 dead letters"):
            rig.wait()
        worker.stop()
        add_generation(rig)
        with closing(StatusTracker(rig.pipeline())) as tracker:
            for proxy.away, state in (False, "rebuilding"), (True, "failing"):
                report = tracker.report(60)
                for view in report.status.views[0], view_status(rig, "search"):
                    assert (view.health.state, view.dead_letters) == (state, 20)
                assert [(each.place, each.live) for each in report.letters] == [("search.items", True)] * 20

        proxy.away = False
        monkeypatch.setattr("cdc.health.view_gauges.JOINING_SECONDS", 0)
        assert "No worker of search.items is running" in view_status(rig, "search").problem


def test_idle_views_are_asked_in_turn_and_a_changed_one_at_once(rig, monkeypatch):
    views = {f"v{number}": {"from": "items", "key": f"v{number}:{{id}}"} for number in range(6)}
    running = streaming(rig, search=None, cache=views)
    running.stop()
    asked, generations = [], RedisView.generations
    monkeypatch.setattr(RedisView, "generations", lambda self: asked.append(self) or generations(self))
    monkeypatch.setattr("cdc.health.view_gauges.IDLE_VIEWS_A_SAMPLE", 2)
    with closing(StatusTracker(rig.pipeline())) as tracker:

        def sample():
            asked.clear()
            return {view.lag for view in tracker.report(60).status.views}

        eventually(lambda: sample() == {0} and len(asked) == 2)
        with monkeypatch.context() as without_clients:
            without_clients.setattr(GroupOffsets, "committed", None)
            assert len({view for _ in range(3) if sample() == {0} for view in asked}) == 6

        monkeypatch.setattr("cdc.health.view_gauges.IDLE_VIEWS_A_SAMPLE", 0)
        rig.pipeline().sinks["cache"].view("v3").destroy()
        assert [view.name for view in tracker.report(60).status.views if not view.set_up] == ["v3"]

        rig.sql("INSERT INTO items VALUES (21)")
        rig.start("store")
        eventually(lambda: len(rig.events("items")) == 21)
        assert 0 not in sample()


def test_instance_that_runs_only_the_reader_knows_each_topics_tables_and_views(rig):
    rig.sql("CREATE TABLE brands (id int PRIMARY KEY)")
    rig.sql("CREATE TABLE items (id int PRIMARY KEY, brand_id int REFERENCES brands)")
    documents = {"listing": {"table": "items", "embed": {"brand": {"table": "brands"}}}}
    rig.configure(["brands"], {"listed": {"from": "listing"}}, documents=documents)
    rig.start("store")
    with closing(StatusTracker(rig.pipeline(), ["store"])) as tracker:
        found = eventually(lambda: (status := tracker.report(60).status).healthy and status.connectors[0].tables)
    assert [(each.tables, each.read_by) for each in found] == [
        (["public.items", "public.brands"], ["search.listed"]),
        ([], []),
    ]


def test_wait_writes_no_barrier_to_another_database(rig, monkeypatch):
    streaming(rig, search=None).stop()
    rig.create_database()
    monkeypatch.setattr(PostgresConnector, "send_barrier", None)
    with pytest.raises(FatalError, match="belongs to the database that it last read"):
        rig.wait(0)


def test_partition_with_no_leader_for_a_moment_is_no_outage():
    read = Mock(side_effect=[TransientError("Kafka: Broker: Not leader for partition"), "figures"])
    assert Sampler("the topics", read).take().value == "figures"


def test_leader_that_has_yet_to_serve_a_new_topic_fails_no_loop(monkeypatch):
    too_soon, topic = KafkaException(KafkaError(KafkaError.NOT_LEADER_FOR_PARTITION)), topics.Topic("new", "id", 1)
    monkeypatch.setattr(topics, "_list_offsets", lambda *_: nullcontext({topic: {}}))
    monkeypatch.setattr(topics, "_offsets", Mock(side_effect=[too_soon, {0: 7}, too_soon]))
    assert topics.end_offsets(None, topic) == {0: 7}
    monkeypatch.setattr(topics, "_NEW_LEADER_SECONDS", 0)
    with pytest.raises(KafkaException):
        topics.end_offsets(None, topic)


def test_reader_is_judged_by_its_checkpoint_where_the_source_cannot_tell(rig, monkeypatch):
    running = streaming(rig, search=None)
    monkeypatch.setattr(PostgresConnector, "status", Mock(side_effect=TransientError("It is out of reach.")))
    with closing(StatusTracker(rig.pipeline(), ["cache"])) as tracker:
        assert tracker.report(60).status.healthy
        running.stop()
        assert tracker.report(60).status.views[0].health.step == "source"

    # A reader holds the source, which has more for it, and its checkpoint stands still.
    monkeypatch.setattr(PostgresConnector, "status", lambda _: SourceStatus(True, 1, 1))
    monkeypatch.setattr("cdc.health.status.CONFIRM_SECONDS", 0.1)
    for module in ("status", "model"):
        monkeypatch.setattr(f"cdc.health.{module}.DELAYED_SECONDS", 0)
    health = view_status(rig, "cache").health
    assert (health.state, health.step) == ("delayed", "reader")


def test_reader_that_moves_but_does_not_catch_up_is_delayed(rig, monkeypatch):
    streaming(rig, search=None)
    real = rig.pipeline().connectors["store"].status()
    assert real.confirmed_bytes > 0
    monkeypatch.setattr("cdc.health.status.reader_lag", lambda *_: 0)  # its checkpoint moves, with no event
    monkeypatch.setattr("cdc.health.model.DELAYED_SECONDS", 0.3)
    source = Mock(side_effect=(replace(real, confirmed_bytes=at, behind_bytes=10**9) for at in count(1)))
    monkeypatch.setattr(PostgresConnector, "status", source)
    with closing(StatusTracker(rig.pipeline())) as tracker:
        eventually(lambda: [(x.state, x.step) for x in tracker.report(60).status.causes] == [("delayed", "reader")], 10)
        source.side_effect = lambda: replace(real, confirmed_bytes=2 * 10**9, behind_bytes=0)
        eventually(lambda: tracker.report(60).status.healthy, 10)


def test_view_behind_an_open_transaction_is_delayed(rig, monkeypatch):
    streaming(rig, search=None)
    writer = producer(rig, **{"transactional.id": f"{rig.name}.other"})
    writer.init_transactions(30)
    writer.begin_transaction()
    writer.produce(rig.topic("items"), event({"id": 99}), '{"id":99}', timestamp=now_ms())
    assert writer.flush(30) == 0
    with pytest.raises(FatalError, match="1 offset behind"):
        rig.wait(0.5)
    assert view_status(rig, "cache").lag_seconds > 0
    writer.abort_transaction(30)
    rig.wait()
    assert view_status(rig, "cache").lag_seconds == 0


def test_view_that_lags_behind_a_first_snapshot_is_filling_and_not_delayed(rig, monkeypatch):
    streaming(rig, search=None).stop()
    rig.sql("INSERT INTO items VALUES (21)")
    rig.start("store")
    eventually(lambda: len(rig.events("items")) == 21)
    sources = ConnectorGauge.sources

    def while_filling(gauge):
        unfinished = {"refresh": Progress(21, 100), "filled_version": VERSION_LIMIT, "filled_ms": 0}
        return {topic: replace(record, **unfinished) for topic, record in sources(gauge).items()}

    monkeypatch.setattr(ConnectorGauge, "sources", while_filling)
    monkeypatch.setattr("cdc.health.view_gauges.JOINING_SECONDS", 3600)
    with closing(StatusTracker(rig.pipeline())) as tracker:
        measured = tracker.measure(60)
    measured.status.views[0].lag_seconds = 600
    assert assess(measured).status.verdict == "busy"


def test_report_of_a_silent_monitor_says_who_writes_each_topic(rig):
    prepare(rig, search=None)
    rig.set_keys(streams={"ids": {"inputs": {"i": {"from": "items"}}, "sql": "SELECT id FROM i", "key": "id"}})
    report = unmeasured_report(rig.pipeline(), (), "It does not answer.")
    assert report.writers == {rig.topic("items"): "store"}
    assert [each.inputs for each in report.status.connectors] == [[], [rig.topic("items")]]
