"""What is measured of views that are filled, rebuilt, idle or out of reach."""

from contextlib import closing
from unittest.mock import Mock

import pytest

from cdc import SourceStatus
from cdc.errors import FatalError, TransientError
from cdc.health.sampling import Sampler
from cdc.health.status import StatusTracker, status
from cdc.kafka import topics
from cdc.kafka.groups import GroupOffsets
from cdc.worker.context import ViewContext
from cdc_postgres import PostgresConnector
from cdc_redis.view import RedisView
from tests.sinks.proxy import search_proxy
from tests.support.waiting import eventually
from tests.worker.items import prepare, streaming, view_status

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


def test_fill_is_not_live_and_neither_a_rebuild_nor_an_outage_hides_dead_letters(rig, monkeypatch):
    monkeypatch.setattr("cdc.health.view_gauges.JOINING_SECONDS", 3600)
    with search_proxy(rig) as proxy:
        prepare(rig, TYPED, cache=None)
        rig.start("store")
        eventually(lambda: [x for x in status(rig.pipeline()).connectors[0].tables if x.written and not x.refresh])
        add_generation(rig)
        view = view_status(rig, "search")
        assert (view.live, view.health.state, view.progress.done, view.progress.total) == (True, "filling", 0, view.lag)
        assert f"filling: 0 of {view.lag} offsets" in rig.cdc("status").stdout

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
