"""Liveness, readiness, and the server that answers them."""

import socket
import threading
from contextlib import ExitStack, suppress

import pytest

from cdc.dev.servers import Redis
from cdc.errors import ConfigError, TransientError
from cdc.health.probes import health_of_loops
from cdc.reader.loop import run_reader
from cdc.runtime.heartbeats import LoopHeartbeat, ProcessHeartbeat
from cdc.web.server import DEFAULT_ADDRESS, is_ours, parse_address
from cdc_postgres.reader.session import PostgresSession
from tests.support.waiting import eventually
from tests.web.serving import Site

HANG = """
import os, time

def while_held(row):
    while row["name"] and os.path.exists(row["name"]):
        time.sleep(0.1)
    return row
"""


def test_stalled_is_not_alive_and_retrying_is_alive_but_not_ready(make_rig, own_server, tmp_path):
    redis = own_server(Redis)
    rig = make_rig(redis)
    (tmp_path / "hang.py").write_text(HANG)
    rig.sql("CREATE TABLE items (id int PRIMARY KEY, name text); INSERT INTO items VALUES (1, '')")
    slow = {"from": "items", "key": "slow:{id}", "transform": "hang:while_held"}
    rig.configure(["items"], cache={"slow": slow, "plain": {"from": "items", "key": "plain:{id}"}})
    running = rig.run("--listen", "127.0.0.1:0", "--stall-after", "4")
    site = Site.of(running)
    assert (site.says("/readyz", "ready"), site.says("/healthz", "alive")) == (200, 200)

    reader = running.child("store")
    reader.suspend()
    assert site.says("/healthz", "not alive", "store: stalled") == 503
    assert site.get("/readyz").status == 503
    rig.sql("INSERT INTO items VALUES (2, '')")
    scrape = site.scrape(lambda metric: metric("cdc_connector_lag_seconds") > 1)
    assert (scrape("cdc_alive"), scrape("cdc_loop_state", loop="store", state="stalled")) == (0, 1)
    reader.resume()
    site.says("/readyz", "ready")

    (held := tmp_path / "held").touch()
    rig.sql("INSERT INTO items VALUES (3, %s)", [str(held)])
    assert site.says("/healthz", "not alive", "cache.slow: stalled") == 503
    held.unlink()
    site.says("/readyz", "ready")

    redis.stop(9)
    assert site.says("/readyz", "not ready", "cache.slow: retrying", "cache.plain: retrying") == 503
    # By its seventh failure, a loop has been retrying for longer than a stall takes.
    scrape = site.scrape(lambda metric: metric("cdc_loop_retries_total", loop="cache.plain") >= 7)
    site.says("/healthz", "alive")
    assert (scrape("cdc_view_problem", view="plain"), scrape("cdc_view_lag_seconds", view="plain")) == (1, None)
    redis.start()
    site.says("/readyz", "ready")

    running.kill("cache")
    site.scrape(lambda metric: metric("cdc_process_restarts_total", component="cache") == 1)


def test_second_instance_finds_a_port_of_its_own_and_is_ready_as_a_standby(rig):
    rig.sql("CREATE TABLE items (id int PRIMARY KEY)")
    rig.configure(["items"])
    rig.start()
    rig.wait()
    with ExitStack() as stack:
        with suppress(OSError):  # another run has it, which does as well
            stack.enter_context(socket.create_server(DEFAULT_ADDRESS))
        site = Site.of(rig.run())
        assert site.url.startswith("http://127.0.0.1:")
    site.says("/readyz", "ready")
    assert site.scrape()("cdc_loop_state", state="standby") == 1

    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = rig.cdc("run", "--listen", f"127.0.0.1:{taken.getsockname()[1]}")
    assert (done.returncode, done.stderr.startswith("Cannot listen on 127.0.0.1:")) == (1, True)


def test_reader_falls_silent_while_its_loop_hangs_and_says_when_it_closes(rig, monkeypatch):
    rig.sql("CREATE TABLE items (id int PRIMARY KEY)")
    rig.configure(["items"])
    pipeline, heartbeat, phases = rig.pipeline(), LoopHeartbeat("store"), []
    hung, stop, close = threading.Event(), threading.Event(), PostgresSession.close
    monkeypatch.setattr(PostgresSession, "read", lambda _: (hung.set(), stop.wait()))
    monkeypatch.setattr(PostgresSession, "close", lambda self: (phases.append(heartbeat.phase), close(self)))
    reader = threading.Thread(
        target=run_reader, args=(pipeline.kafka, pipeline.connectors["store"], stop, None, heartbeat)
    )
    reader.start()
    try:
        assert hung.wait(60)
        later = heartbeat.at + 121
        assert health_of_loops(["store"], ProcessHeartbeat(later, [heartbeat]), 0, later, 120)[0].state == "stalled"
    finally:
        stop.set()
        reader.join()
    assert phases[-1] == "closing"


@pytest.mark.parametrize(
    ("state", "phase", "loop_silent", "process_silent", "judged"),
    [
        ("working", "running", 14, 1, "working"),
        ("working", "running", 16, 1, "waiting"),
        ("working", "running", 121, 1, "stalled"),
        ("working", "running", 0, 16, "stalled"),
        ("retrying", "running", 124, 1, "retrying"),
        ("retrying", "running", 126, 1, "stalled"),
        ("starting", "opening", 300, 1, "starting"),
        ("working", "closing", 300, 1, "waiting"),
        ("standby", "opening", 601, 1, "stalled"),
    ],
)
def test_silence_is_judged_by_what_the_loop_is_doing(state, phase, loop_silent, process_silent, judged):
    sent = 1000 - process_silent
    heartbeat = ProcessHeartbeat(
        sent, [LoopHeartbeat("store", state, phase, sent - loop_silent, 0, "Away." if state == "retrying" else None)]
    )
    assert [loop.state for loop in health_of_loops(["store"], heartbeat, 0, 1000, 120)] == [judged]


def test_process_that_never_reports_is_starting_and_then_stalled():
    assert [health_of_loops(["store"], None, 0, now, 120)[0].state for now in (100, 121)] == ["starting", "stalled"]


def test_good_step_between_failures_is_no_recovery():
    heartbeat = LoopHeartbeat()
    heartbeat.failed("retrying", TransientError("The index is blocked."))
    heartbeat.succeeded()
    assert (heartbeat.state, heartbeat.problem) == ("retrying", "The index is blocked.")
    eventually(lambda: heartbeat.succeeded() or heartbeat.state == "working")
    assert (heartbeat.retries, heartbeat.problem) == (1, None)


def test_listen_takes_a_host_and_a_port():
    assert [parse_address(each) for each in ("[::1]:80", " localhost:0")] == [("::1", 80), ("localhost", 0)]
    for text in ("8642", ":8642", "localhost", "a:65536", "::1:80", "http://a:1", "a:٨٠", ""):
        with pytest.raises(ConfigError, match="takes HOST:PORT"):
            parse_address(text)


def test_host_is_ours_only_as_an_address_or_a_known_name():
    for host in ("127.0.0.1:1", "[::1]:1", "10.1.2.3", "LocalHost:1", "cdc.example.com."):
        assert is_ours(host, ["cdc.example.com"])
    for host in ("example.com", "localhost.example.com", "127.0.0.1.example.com:1", "a@127.0.0.1", "[abc]", ""):
        assert not is_ours(host, ["cdc.example.com"])
