"""Lag, rates and progress, as metrics and in a terminal, and what becomes of them when they cannot be had."""

import json
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing

import psutil
import pytest
from rich.console import Console

from cdc.cli.status_text import print_status
from cdc.cli.status_watch import frame
from cdc.connector import StreamStatus
from cdc.errors import TransientError
from cdc.monitor.log_gauge import LogGauge
from cdc.monitor.sampler import Pace, Sampler
from cdc.monitor.status import status
from cdc.monitor.trends import Rate, ReaderLag
from cdc.monitor.watch import Watch
from cdc.supervisor.health import Health
from cdc.web.metrics import render
from tests.support.waiting import eventually
from tests.web.samples import NOON_MS, large_look
from tests.web.serving import Scrape, promtool

EAGER = Pace(least_rest=0, rest_factor=0, most_rest=0.2, linger=2)


@pytest.fixture
def shop(rig):
    rig.sql("CREATE TABLE items (id int PRIMARY KEY, name text); INSERT INTO items VALUES (1, 'one')")
    rig.configure(["items"], cache={"item": {"from": "items", "key": "{id}"}})
    return rig


def scrape(look):
    return Scrape(render(look, Health([])).decode())


def test_lag_in_seconds_is_the_age_of_the_oldest_record_that_a_view_lacks(shop):
    shop.start("store")
    worker = shop.start("cache")
    shop.wait()
    worker.stop()
    watch = Watch(shop.pipeline(), pace=EAGER)
    idle = scrape(watch.look(60))
    assert (idle("cdc_view_lag_seconds"), idle("cdc_view_lag_records"), idle("cdc_connector_reading")) == (0, 0, 1)

    shop.sql("INSERT INTO items SELECT generate_series(2, 50)")
    oldest = eventually(lambda: shop.events("items")[1:])[0]["ts_ms"] / 1000
    eventually(lambda: time.time() > oldest + 2)
    shop.sql("INSERT INTO items SELECT generate_series(51, 100)")
    eventually(lambda: len(shop.events("items")) == 100)
    before, [view], after = time.time(), status(shop.pipeline()).views, time.time()
    assert before - oldest - 1 <= view.lag_seconds <= after - oldest

    look = eventually(lambda: (look := watch.look(60)).status.views[0].lag == view.lag and look)
    behind = scrape(look)
    assert 99 <= behind("cdc_view_lag_records") <= 110
    assert behind("cdc_connector_held_bytes") > 0
    assert (look.write_rates[shop.topic("items")] > 0, look.apply_rates["cache.item"]) == (True, 0)
    promtool("check", "metrics", given=behind.text)

    shop.start("cache")
    level = eventually(lambda: (now := scrape(watch.look(60)))("cdc_view_lag_records") == 0 and now)
    assert level("cdc_view_lag_seconds") == 0
    assert level("cdc_view_records_total") == idle("cdc_view_records_total") + behind("cdc_view_lag_records")


def test_reader_that_catches_up_reports_how_late_its_batch_was(shop):
    reader = shop.start("store")
    eventually(lambda: (tables := status(shop.pipeline()).connectors[0].tables) and tables[0].written)
    reader.stop()
    shop.sql("INSERT INTO items VALUES (2)")
    committed, pipeline, delays = time.time(), shop.pipeline(), []
    with closing(LogGauge(pipeline.kafka, pipeline.internal_topics("store"))) as gauge:
        gauge.read()
        checkpoint, note = gauge._checkpoint, gauge._checkpoint.note
        checkpoint.note = lambda record: (note(record), delays.append(checkpoint.delay_seconds()))
        eventually(lambda: time.time() > committed + 1)
        shop.start("store")
        eventually(lambda: gauge.read() and max(delays, default=0) >= 1)
    assert max(delays) <= time.time() - committed + 1


def test_sampling_keeps_no_more_descriptors_than_at_first_and_ends_when_nobody_looks(shop):
    """In a process of its own, where nothing else opens any."""
    shop.start("store")
    worker = shop.start("cache")
    shop.wait()
    worker.stop()
    shop.sql("INSERT INTO items VALUES (2)")
    program = f"""
import threading, time, psutil
from pathlib import Path
from cdc.config.pipeline import load
from cdc.monitor.sampler import Pace
from cdc.monitor.watch import Watch

watch = Watch(load(Path({str(shop.file)!r})), pace={EAGER!r})
for looks in (3, 30):
    for _ in range(looks):
        assert not any(each.problem for each in watch.look(60).freshness)
        watch._gauges["cache"]._times._known.clear()  # as if the view had moved
    print(psutil.Process().num_fds())
while threading.active_count() > 1:
    time.sleep(0.1)
print(psutil.Process().num_fds())
"""
    done = subprocess.run([sys.executable, "-c", program], env=shop.environment, capture_output=True, timeout=200)
    assert done.returncode == 0, done.stderr
    at_first, later, at_rest = map(int, done.stdout.split())
    assert later < at_first + 20
    assert at_rest < at_first


def test_held_wal_is_served_while_kafka_is_silent_and_the_views_figures_are_not(shop, own_silent_port):
    reader = shop.start("store")
    eventually(lambda: status(shop.pipeline()).connectors[0].held_bytes)
    reader.stop()
    shop.environment["KAFKA_BROKERS"] = f"127.0.0.1:{own_silent_port}"
    watch = Watch(shop.pipeline(), pace=EAGER)
    look = eventually(lambda: (look := watch.look(0.5)).knows("store", "source") and look)
    metric = scrape(look)
    assert metric("cdc_connector_held_bytes") > 0
    assert [metric("cdc_sample_ok", part=part) for part in ("source", "log", "views")] == [1, 0, 0]
    assert "cdc_view_" not in metric.text
    assert not look.status.healthy


def test_sample_is_withheld_once_it_is_old_or_a_newer_read_has_failed():
    answers, released = iter([lambda: "first", lambda: released.wait(60) and "late", lambda: fail()]), threading.Event()

    def fail():
        raise TransientError("It is away.")

    sampler = Sampler("the store", lambda: next(answers, fail)(), Pace(least_rest=0, rest_factor=0, fresh=2, linger=0))

    def look(patience=0.05):
        sampler.ask()
        return sampler.answer(patience)

    assert look(60).value == "first"
    assert eventually(lambda: look().problem) == "There is no recent answer about the store."
    released.set()
    seen = []
    eventually(lambda: seen.append(look()) or seen[-1].problem == "It is away.")
    assert not any(sample.value for sample in seen)  # the late one was old before it came


def test_rate_covers_recent_samples_and_starts_anew_with_its_count():
    rate = Rate()
    assert [rate.note(at, count) for at, count in [(0, 0), (5, 500), (5, 500), (15, 500)]] == [None, 100, 100, 0]
    assert [rate.note(16, 10), rate.note(17, 20), rate.note(18, 900, "new"), rate.note(999, 999, "new")] == [
        None,
        10,
        None,
        None,
    ]


def test_reader_lag_is_not_the_age_of_a_quiet_databases_checkpoint():
    lag = ReaderLag()
    steps = [(0, 0, 1, 0), (3600, 80, 1, 0), (3630, 90, 1, 0), (3640, 50, 2, 35), (3650, 0, 3, 4)]
    assert [lag.note(*step) for step in steps] == [0, 0, 30, 35, 0]


def test_stream_and_refresh_are_in_the_metrics_and_a_name_stays_a_label():
    look = large_look(3)
    name = look.status.connectors[0].tables[1].name = 'a"} 1\ncdc_alive{x="\\'
    metric = scrape(look)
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


def test_watch_fits_200_tables_in_a_window_and_keeps_those_that_matter():
    look, console = large_look(), Console(width=120, markup=False)
    look.status.views[5].problem = "Row data \x1b[2J"
    with console.capture() as captured:
        console.print(frame(look, height=50))
    lines = captured.get().splitlines()
    assert len(lines) <= 50
    assert [line.split()[3:6] for line in lines if "search.t199" in line] == [["12,345", "5", "min"]]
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
