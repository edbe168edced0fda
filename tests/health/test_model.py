"""The model and readiness, over plain values."""

import threading

import pytest

from cdc.connector import Progress, StreamStatus
from cdc.health.figures import (
    Completion,
    ConnectorStatus,
    Health,
    PipelineStatus,
    StatusReport,
    TableStatus,
    ViewStatus,
)
from cdc.health.model import assess
from cdc.health.probes import InstanceHealth, LoopHealth, ProcessHealth, health_of_loops
from cdc.health.readiness import Readiness
from cdc.kafka.failures import LoopFailure
from cdc.runtime.heartbeats import LoopHeartbeat, ProcessHeartbeat
from cdc.silence import ServerWait, Silence, longest_silence

LOOPS = ("store", "daily", "search.orders", "search.users", "search.daily")


class Shop:
    """Two tables with a view each, and a stream over one of them, with its view. All is current."""

    def __init__(self):
        self.orders, self.users, self.results = (TableStatus(x, x, None, 0, None) for x in ("orders", "users", "daily"))
        self.reader = ConnectorStatus("store", True, checkpoint_ms=1, tables=[self.orders, self.users])
        self.stream = ConnectorStatus("daily", True, checkpoint_ms=1, tables=[self.results], inputs=["orders"])
        views = [
            ViewStatus("search", x, x, "g", True, 0, lag_seconds=0, applied=9) for x in ("orders", "users", "daily")
        ]
        self.view = views[0]
        writers = {"orders": "store", "users": "store", "daily": "daily"}
        self.report = StatusReport(PipelineStatus("shop", [self.reader, self.stream], views), writers=writers)

    def states(self, *loops):
        """Of the views that are not current."""
        views = assess(self.report, loops).status.views
        return {x.name: (x.health.state, x.health.step) for x in views if x.health != Health()}

    def verdict(self, *loops):
        return assess(self.report, loops).status.verdict

    def readiness(self, readiness=None, loops=LOOPS):
        instance = InstanceHealth([ProcessHealth("all", 0, [LoopHealth(name, "working", 0) for name in loops])])
        return (readiness or Readiness()).answer(self.report, instance)


@pytest.fixture
def shop():
    return Shop()


def test_problem_reaches_only_the_views_downstream_of_it_and_is_one_cause(shop):
    assert (shop.states(), shop.verdict(), shop.readiness().text) == ({}, "healthy", "ready")
    shop.orders.health = Health("stopped", "topic", "orders", "It was renamed.")
    status = assess(shop.report).status
    assert shop.states() == {"orders": ("stopped", "topic"), "daily": ("stopped", "topic")}
    assert [view.problem for view in status.views] == ["It was renamed.", None, "It was renamed."]
    assert [each.affects for each in status.causes] == [["store", "daily", "search.orders", "search.daily"]]
    assert shop.readiness().text == "not ready\ntopic orders: stopped"
    assert shop.readiness(loops=["search.users"]).ready


def test_view_is_as_delayed_as_any_step_before_it(shop):
    shop.stream.stream = StreamStatus(["orders"], delay_seconds=61)
    shop.results.refresh = Progress(1, 2)
    assert shop.states() == {}  # a new build's records are old
    shop.results.refresh = None
    assert shop.states() == {"daily": ("delayed", "stream")}
    shop.report.reader_lags["store"] = 61
    assert set(shop.states().values()) == {("delayed", "reader")}
    shop.report.reader_lags["store"], shop.stream.stream, shop.view.lag_seconds = 60, None, 61
    assert (shop.states(), shop.verdict()) == ({"orders": ("delayed", "view")}, "attention")


def test_starting_and_unknown_are_neither_failing_nor_well(shop):
    shop.reader.reading = False
    assert shop.states()["users"] == ("failing", "reader")
    assert shop.verdict(LoopHealth("store", "starting", 0)) == "starting"
    shop.reader.health, shop.reader.tables = Health("unknown", "source", "store", "No answer yet."), []
    assert (shop.states()["users"], shop.verdict()) == (("unknown", "source"), "starting")
    assert not shop.readiness().ready


def test_first_fill_shows_its_progress_and_holds_up_no_rollout(shop):
    shop.orders.refresh, shop.orders.health = Progress(250, 1000), Health("filling", "topic", "orders", "Filling.")
    shop.stream.tables, of_stream = [], shop.report.status.views[2]
    of_stream.generation, of_stream.health = None, Health("starting", "view", "search.daily", "Not set up.")
    assert shop.states() == {"orders": ("filling", "topic"), "daily": ("filling", "topic")}
    assert assess(shop.report).status.views[0].progress == Completion(250, 1000, "rows")
    assert (shop.verdict(), shop.readiness().text) == ("busy", "ready, but not current\ntopic orders: filling")


def test_rebuild_is_not_delayed_by_the_age_of_its_records_but_by_standing_still(shop):
    shop.view.live, shop.view.lag, shop.view.lag_seconds = False, 91, 86400
    shop.view.health = Health("rebuilding", "view", "search.orders", "Rebuilding.")
    assert assess(shop.report).status.views[0].progress == Completion(9, 100, "offsets")
    assert (shop.states(), shop.readiness().ready) == ({"orders": ("rebuilding", "view")}, True)
    shop.report.standstills["search.orders"] = 61
    assert shop.states() == {"orders": ("delayed", "view")}


def test_dead_letters_need_attention_and_block_no_deploy(shop):
    shop.users.dead_letters = 1
    assert (shop.states(), shop.verdict()) == ({"users": ("incomplete", "topic")}, "attention")
    assert shop.readiness().text == "ready, but not current\ntopic users: incomplete"


def test_delay_fails_readiness_only_once_the_instance_has_caught_up(shop):
    readiness, answers = Readiness(), []
    for shop.view.lag_seconds in (600, 0, 61, 0):
        answers.append(shop.readiness(readiness).ready)
    assert answers == [True, True, False, True]


def test_standby_is_ready_to_replace_a_reader_that_was_in_trouble_before_it(shop):
    stopped = Health("stopped", "topic", "users", "The other instance's role may not read it.")
    instance = InstanceHealth([ProcessHealth("store", 0, [LoopHealth("store", "standby", 0)])])
    readiness, answers = Readiness(), []
    for shop.users.health in (stopped, Health(), stopped):
        answers.append(readiness.answer(shop.report, instance).ready)
    assert answers == [True, True, False]


def test_other_instances_failure_counts_while_the_view_lags_but_not_against_this_ones_readiness(shop):
    shop.report.failures = [LoopFailure("search.orders", "retrying", "The index is blocked.", 5)]
    assert shop.states() == {}
    shop.view.lag = 1
    assert shop.states() == {"orders": ("failing", "store")}
    assert shop.readiness().text == "ready, but not current\nstore search: failing"
    shop.report.failures = [LoopFailure("search.orders", "retrying", "The transform a:b raised TransientError.", 5)]
    assert shop.states() == {"orders": ("failing", "view")}


def test_failure_of_another_instances_reader_fails_the_readiness_of_its_views(shop):
    shop.report.failures = [LoopFailure("store", "hung", "It has made no progress.", 5)]
    assert shop.readiness(loops=["search.users"]).text == "not ready\nreader store: failing"


@pytest.mark.parametrize(
    ("active", "reading", "barrier_ms", "counts"),
    [(True, True, 4, True), (True, True, 6, False), (False, True, 4, False), (False, False, 6, True)],
)
def test_readers_failure_counts_unless_it_is_a_standbys_or_a_barrier_has_passed(
    shop, active, reading, barrier_ms, counts
):
    shop.report.failures = [LoopFailure("store", "retrying", "It timed out.", 5, active)]
    shop.reader.reading, shop.report.barriers_ms["store"] = reading, barrier_ms
    assert assess(shop.report).status.views[0].problem == ("It timed out." if counts else None)


def test_view_whose_table_is_not_captured_waits(shop):
    shop.reader.tables = [shop.orders]
    assert (shop.states(), shop.readiness().ready) == ({"users": ("waiting", "topic")}, True)


@pytest.mark.parametrize(
    ("loop", "silence", "step", "problem"),
    [
        ("search.users", Silence("Redis at cache:6379", 15), "store", "Redis at cache:6379 has not answered for 15 s."),
        ("search.users", Silence("Redis at cache:6379", 0.1), "view", "search.users has made no progress for 16 s."),
        ("store", Silence("Postgres at db:5432", 16), "source", "Postgres at db:5432 has not answered for 16 s."),
    ],
)
def test_hung_loop_names_the_silent_server(shop, loop, silence, step, problem):
    heartbeat = ProcessHeartbeat(16, [LoopHeartbeat(loop, "working", at=0)], silence)
    health = assess(shop.report, health_of_loops([loop], heartbeat, 0, 16, 120)).status.views[1].health
    assert (health.state, health.step, health.problem[: len(problem)]) == ("failing", step, problem)


def test_silence_is_that_of_the_oldest_request():
    with ServerWait("first"), ServerWait("second"):
        assert longest_silence(threading.get_ident()).server == "first"
    assert longest_silence(threading.get_ident()) is None
