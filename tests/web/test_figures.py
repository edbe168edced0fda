"""Lag, rates and progress, as metrics and in a terminal, and what becomes of them when they cannot be had."""

import json
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing

import psutil
import pytest
from rich.console import Console

from cdc.cli.status import frame, print_status
from cdc.connector import SourceStatus, StreamStatus
from cdc.errors import TransientError
from cdc.health.gauges import ConnectorGauge
from cdc.health.model import assess
from cdc.health.probes import InstanceHealth
from cdc.health.sampling import BacklogTimer, Rate, Sampler, StallTimer, reader_lag
from cdc.health.status import StatusTracker, status
from cdc.kafka import topics
from cdc.kafka.checkpoint import now_ms
from cdc.web import monitor
from cdc.web.metrics import render
from cdc.worker.context import ViewContext
from cdc_postgres import PostgresConnector
from tests.support.tools import promtool
from tests.support.waiting import eventually
from tests.web.samples import NOON_MS, large_look
from tests.web.serving import Scrape


@pytest.fixture
def restless(monkeypatch):
    """Every request takes a new sample."""
    monkeypatch.setattr("cdc.health.sampling.LEAST_REST_SECONDS", 0)
    monkeypatch.setattr("cdc.health.sampling.REST_FACTOR", 0)


@pytest.fixture
def shop(rig):
    rig.sql("CREATE TABLE items (id int PRIMARY KEY, name text); INSERT INTO items VALUES (1, 'one')")
    rig.configure(["items"], cache={"item": {"from": "items", "key": "{id}"}})
    return rig


@pytest.fixture
def watching(shop, restless, monkeypatch):
    monkeypatch.setattr("cdc.health.sampling.UNASKED_SECONDS", 0.2)
    with ExitStack() as stack:
        yield lambda: stack.enter_context(closing(StatusTracker(shop.pipeline())))


@pytest.fixture
def silent_port():
    """Takes connections, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


def scrape(report):
    return Scrape(render(report, InstanceHealth([])).decode())


def test_lag_in_seconds_is_the_age_of_the_oldest_record_that_a_view_lacks(shop, watching):
    shop.start("store")
    worker = shop.start("cache")
    shop.wait()
    worker.stop()
    watch = watching()
    idle = scrape(watch.report(60))
    assert (idle("cdc_view_lag_seconds"), idle("cdc_view_lag_records"), idle("cdc_connector_reading")) == (0, 0, 1)

    shop.sql("INSERT INTO items SELECT generate_series(2, 50)")
    oldest = eventually(lambda: shop.events("items")[1:])[0]["ts_ms"] / 1000
    eventually(lambda: time.time() > oldest + 2)
    shop.sql("INSERT INTO items SELECT generate_series(51, 100)")
    eventually(lambda: len(shop.events("items")) == 100)
    before, [view], after = time.time(), status(shop.pipeline()).views, time.time()
    assert before - oldest - 1 <= view.lag_seconds <= after - oldest

    report = eventually(lambda: (report := watch.report(60)).status.views[0].lag == view.lag and report)
    behind = scrape(report)
    assert 99 <= behind("cdc_view_lag_records") <= 110
    assert behind("cdc_connector_held_bytes") > 0
    assert (report.write_rates[shop.topic("items")] > 0, report.apply_rates["cache.item"]) == (True, 0)
    promtool("check", "metrics", given=behind.text)

    shop.start("cache")
    level = eventually(lambda: (now := scrape(watch.report(60)))("cdc_view_lag_records") == 0 and now)
    assert level("cdc_view_lag_seconds") == 0
    assert level("cdc_view_records_total") == idle("cdc_view_records_total") + behind("cdc_view_lag_records")


def test_rebuild_that_no_worker_fills_needs_attention(shop, watching, monkeypatch):
    monkeypatch.setattr("cdc.health.view_gauges.JOINING_SECONDS", 3600)  # or the empty group would be named first
    monkeypatch.setattr("cdc.health.model.DELAYED_SECONDS", 0.5)
    shop.start("store")
    worker = shop.start("cache")
    shop.wait()
    worker.stop()
    with closing(ViewContext(pipeline := shop.pipeline(), pipeline.view("item"))) as context:
        [live] = known = context.view.generations()
        supply = context.feed.describe(topics.find(pipeline.kafka, live.origin.topic), known)
        context.view.create(supply.origin, supply.schema, known)

    watch = watching()
    eventually(lambda: "has not moved" in watch.report(60).status.views[0].health.problem)
    shop.start("cache")
    eventually(lambda: (report := watch.report(60)).status.healthy and not report.standstills)


def test_reader_that_catches_up_reports_how_late_its_batch_was(shop):
    reader = shop.start("store")
    eventually(lambda: (tables := status(shop.pipeline()).connectors[0].tables) and tables[0].written)
    reader.stop()
    shop.sql("INSERT INTO items VALUES (2)")
    committed, pipeline, delays = time.time(), shop.pipeline(), []
    with closing(ConnectorGauge(pipeline, "store")) as gauge:
        gauge.read()
        checkpoint, apply = gauge._checkpoint, gauge._checkpoint.apply
        checkpoint.apply = lambda record: (apply(record), delays.append(checkpoint.delay_seconds()))
        eventually(lambda: time.time() > committed + 1)
        shop.start("store")
        eventually(lambda: gauge.read() and max(delays, default=0) >= 1)
    assert max(delays) <= time.time() - committed + 1


def test_sampling_a_view_that_lags_leaks_no_descriptor(shop, watching):
    shop.start("store")
    worker = shop.start("cache")
    shop.wait()
    worker.stop()
    shop.sql("INSERT INTO items VALUES (2)")
    watch, counts = watching(), []
    eventually(lambda: watch.report(60).status.views[0].lag_seconds)
    for _ in range(20):
        watch._sinks["cache"]._times._known.clear()  # as if the view had moved
        assert watch.report(60).status.views[0].lag_seconds
        counts.append(psutil.Process().num_fds())
    assert min(counts[-5:]) <= max(counts[:5]) + 10


def test_monitor_is_replaced_when_it_dies_or_hangs_and_ends_when_nobody_looks(shop, monkeypatch):
    def process():
        found = [each for each in psutil.Process().children() if each.cmdline()[-1:] == ["_monitor"]]
        return found and found[0]

    def sees():
        return link.report().knows("store", "source")

    for variable in ("DATABASE_URL", "KAFKA_BROKERS", "REDIS_URL"):
        monkeypatch.setenv(variable, shop.environment[variable])
    monkeypatch.setattr(monitor, "LINGER_SECONDS", 3)
    with closing(monitor.MonitorClient(shop.pipeline(), ["store"])) as link:
        assert not process()
        eventually(sees)
        process().kill()
        eventually(sees)

        (hung := process()).suspend()
        with monkeypatch.context() as impatient:
            impatient.setattr(monitor, "ANSWER_SECONDS", 0.1)
            blind = scrape(link.report())
            assert (blind("cdc_sample_ok", part="source"), "cdc_connector_" in blind.text) == (0, False)
        hung.resume()
        eventually(lambda: not link._lock.locked())
        answered = now_ms()
        eventually(lambda: now_ms() > answered)
        assert link.report().history[-1].ts_ms > answered  # not the late answer to the question before

        (hung := process()).suspend()
        with monkeypatch.context() as impatient:
            impatient.setattr(monitor, "ANSWER_SECONDS", 0.1)
            impatient.setattr(monitor, "HUNG_SECONDS", 0.5)
            eventually(lambda: not sees() and not hung.is_running())
        eventually(sees)
        last = process()
        eventually(lambda: not last.is_running())


def test_held_wal_is_served_while_kafka_is_silent_and_the_views_figures_are_not(
    shop, watching, silent_port, monkeypatch
):
    reader = shop.start("store")
    eventually(lambda: status(shop.pipeline()).connectors[0].checkpoint_ms)  # a slot shows before it is made for good
    reader.stop()
    shop.environment["KAFKA_BROKERS"] = f"127.0.0.1:{silent_port}"
    monkeypatch.setattr(topics, "REQUEST_SECONDS", 2)
    watch = watching()
    report = eventually(lambda: (report := watch.report(0.5)).knows("store", "source") and report)
    metric = scrape(report)
    assert metric("cdc_connector_held_bytes") > 0
    assert [metric("cdc_sample_ok", part=part) for part in ("source", "log", "views")] == [1, 0, 0]
    assert (metric("cdc_view_lag_records"), metric("cdc_view_state", state="current")) == (None, None)
    assert not report.status.healthy


def test_problem_that_a_source_reports_is_served_beside_its_figures(shop, watching, monkeypatch):
    monkeypatch.setattr(PostgresConnector, "status", lambda _: SourceStatus(True, 1, 2, problem="It needs a rebuild."))
    report = watching().report(60)
    assert report.status.connectors[0].problem == "It needs a rebuild."
    assert (scrape(report)("cdc_connector_problem"), scrape(report)("cdc_connector_held_bytes")) == (1, 2)


def test_sample_is_withheld_once_it_is_old_or_a_newer_read_has_failed(restless, monkeypatch):
    monkeypatch.setattr("cdc.health.sampling.FRESH_SECONDS", 2)
    answers, released = iter([lambda: "first", lambda: released.wait(60) and "late", lambda: fail()]), threading.Event()

    def fail():
        raise TransientError("It is away.")

    sampler = Sampler("the store", lambda: next(answers, fail)())

    def look(patience=0.05):
        sampler.ask()
        return sampler.answer(patience)

    assert look(60).value == "first"
    assert eventually(lambda: look().problem) == "There is no recent answer about the store."
    released.set()
    seen = []
    eventually(lambda: seen.append(look()) or seen[-1].problem == "It is away.")
    assert not any(sample.value for sample in seen)  # the late one was old before it came
    sampler.close()


def test_rate_covers_recent_samples_and_starts_anew_with_its_count():
    rate = Rate()
    assert [rate.add(at, count) for at, count in [(0, 0), (5, 500), (5, 500), (15, 500)]] == [None, 100, 100, 0]
    assert [rate.add(16, 10), rate.add(17, 20), rate.add(18, 900, "new"), rate.add(999, 999, "new")] == [
        None,
        10,
        None,
        None,
    ]


def test_reader_lag_is_not_the_age_of_a_quiet_databases_checkpoint():
    timer = StallTimer()
    steps = [(0, 0, 1, 0), (3600, 80, 1, 0), (3630, 90, 1, 0), (3640, 50, 2, 35), (3650, 0, 3, 4)]
    assert [reader_lag(timer, *step) for step in steps] == [0, 0, 30, 35, 0]


def test_backlog_is_as_old_as_the_first_end_that_is_yet_to_be_confirmed():
    timer = BacklogTimer()
    steps = [(0, 0, 100), (30, 10, 190), (70, 99, 201), (80, 100, 200), (90, 300, 0), (3600, 300, 5), (3700, 7, 1)]
    assert [timer.add(*step) for step in steps] == [0, 30, 70, 50, 0, 0, 0]
    for at in range(4000, 100_000):
        timer.add(at, 7, at)
    assert len(timer._ends) < 1000


def test_standstill_ends_with_each_move_and_when_nothing_waits():
    seen = [(0, "a", True), (50, "a", True), (60, "b", True), (70, "b", True), (80, "b", False), (90, "b", True)]
    standstill = StallTimer()
    assert [standstill.add(*each) for each in seen] == [0, 50, 0, 10, 0, 0]


def test_stream_and_refresh_are_in_the_metrics_and_a_name_stays_a_label():
    report = large_look(3)
    name = report.status.connectors[0].tables[1].name = 'a"} 1\ncdc_alive{x="\\'
    metric = scrape(report)
    promtool("check", "metrics", given=metric.text)
    assert (metric("cdc_table_refresh_rows", table=name), metric("cdc_table_refresh_estimated_rows")) == (250, 1000)
    assert metric("cdc_stream_watermark_timestamp_seconds", stream="spend") == NOON_MS / 1000 - 180
    assert metric("cdc_stream_held_back", partition="clicks[1]") == 1
    assert metric("cdc_stream_events_total", outcome="late") == 31
    assert metric("cdc_connector_held_bytes", connector="spend") is None


def test_status_shows_a_stream_even_with_an_absurd_time(capsys):
    report = large_look(3).status
    print_status(report)
    printed = capsys.readouterr().out
    assert "watermark 2026-01-01 11:57:00 UTC, newest event 2026-01-01 12:00:00 UTC, held back by clicks[1]" in printed
    assert "1,200 counted, of which 7 corrected; 31 late, 2 unreadable, 5 ignored" in printed
    report.connectors[1].stream = StreamStatus([], newest_ms=2**63 - 1)
    print_status(report)
    assert f"watermark none yet, newest event {2**63 - 1} ms" in capsys.readouterr().out


def test_watch_names_a_late_reader_and_a_rebuild_that_stands_still(capsys):
    report = large_look(tables=2)
    report.reader_lags, report.standstills = {"store": 180, "spend": 3}, {"search.t000": 61, "search.t001": 3}
    Console(width=120).print(frame(assess(report)))
    printed = capsys.readouterr().out.splitlines()
    assert "needs attention" in printed[0]
    assert printed[-4:-2] == [
        "The reader of store has a delay of 3 min.",
        "The filling of search.t000 has not moved for over 60 s.",
    ]


def test_watch_fits_200_tables_in_a_window_and_keeps_those_that_matter():
    report, console = large_look(), Console(width=120, markup=False)
    report.status.views[5].problem = "Row data \x1b[2J"
    with console.capture() as captured:
        console.print(frame(assess(report), height=50))
    lines = captured.get().splitlines()
    assert len(lines) <= 50
    assert next(line.split()[2:6] for line in lines if "search.t199" in line) == ["delayed", "12,345", "5", "min"]
    assert any("refreshing: 250 of about 1,000 rows" in line for line in lines)
    assert lines[-1] == r"Row data \x1b[2J"


def test_watch_goes_on_with_rates_until_it_is_interrupted(shop):
    shop.start()
    shop.wait()
    command = [sys.executable, "-m", "cdc", "status", "--watch", "--json", "-c", shop.file]
    with psutil.Popen(command, env=shop.environment, stdout=subprocess.PIPE) as watching:
        try:
            for number, line in enumerate(watching.stdout):
                if json.loads(line)["apply_rates"].get("cache.item"):
                    break
                shop.sql("UPDATE items SET name = %s", [str(number)])
        finally:
            watching.send_signal(signal.SIGINT)
        assert watching.wait(60) == 130
