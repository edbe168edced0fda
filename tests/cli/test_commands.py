"""status, tail, wait, dlq, refresh and destroy, as a user or a script meets them."""

import json
import os
import signal
import subprocess
import sys

import pytest
from confluent_kafka import Producer

from cdc.health.status import status
from tests.support.waiting import eventually


def caught_up(rig, *only):
    running = rig.start(*only)
    rig.wait()
    return running


def slots(rig):
    return rig.sql("SELECT slot_name FROM pg_replication_slots WHERE database = current_database()")


def topics(rig):
    return [topic for topic in rig.kafka.list_topics(timeout=20).topics if rig.name in topic]


def test_status_tells_a_pipeline_that_never_ran_from_one_that_runs_and_one_that_lags(shop):
    done = shop.cdc("status")
    assert (done.returncode, done.stdout.splitlines()[0]) == (1, "store: no reader is running")
    assert done.stdout.count("not set up") == 2

    shop.start("store")
    eventually(lambda: status(shop.pipeline()).connectors[0].tables)
    assert not status(shop.pipeline()).healthy
    workers = caught_up(shop, "search", "cache")
    done = shop.cdc("status")
    assert done.returncode == 0
    assert ["public.items", shop.topic("items"), "streaming", "0"] in map(str.split, done.stdout.splitlines())

    workers.stop()
    shop.sql("INSERT INTO items SELECT generate_series(2, 50)")
    eventually(lambda: len(shop.events("items")) == 50)
    report = json.loads(shop.cdc("status", "--json").stdout)
    assert [(view["name"], view["lag"] >= 49) for view in report["views"]] == [("items", True), ("item", True)]
    assert report["connectors"][0]["held_bytes"] > 0


def test_status_names_a_listed_table_that_is_missing(shop):
    shop.configure(["items", "absent"])
    assert "There is no table public.absent." in shop.cdc("status").stdout


def test_status_shows_held_wal_and_destroy_frees_it_while_kafka_is_away(shop, spawn, closed_port):
    caught_up(shop).stop()
    shop.environment["KAFKA_BROKERS"] = f"127.0.0.1:{closed_port}"
    report = spawn("status")
    assert report.status() == 1
    assert "of WAL held" in report.output
    assert report.output.count("does not answer") == 1
    assert shop.cdc("destroy", "--yes").returncode == 0
    assert not slots(shop)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_tail_prints_new_events_until_it_is_stopped(shop, spawn, ending):
    caught_up(shop)
    tail = spawn("tail", "items")
    tail.expect("Following")
    shop.sql("UPDATE items SET name = 'größer'; DELETE FROM items")
    tail.expect("delete.*\n")
    tail.signal(ending)
    assert tail.status() == 0
    printed = [line.split()[1:] for line in tail.output.splitlines()[1:]]
    assert printed == [["update", '{"id":1}', '{"id":1,"name":"größer"}'], ["delete", '{"id":1}']]


def test_tail_prints_json_even_for_a_foreign_record_and_ends_quietly_at_a_closed_pipe(shop):
    assert "There is no topic" in shop.cdc("tail", "items").stderr
    caught_up(shop).stop()
    producer = Producer({"bootstrap.servers": shop.addresses["KAFKA_BROKERS"]})
    producer.produce(shop.topic("items"), b"plain text", b"key")
    assert producer.flush(20) == 0
    lines = shop.cdc("tail", "items", "--from-beginning", "--json", "-n", "2").stdout.splitlines()
    ours, foreign = sorted(map(json.loads, lines), key=len, reverse=True)
    assert (ours["key"], ours["op"], ours["after"]) == ({"id": 1}, "r", {"id": 1, "name": "one"})
    assert foreign["problem"] == "not an event"

    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "cdc", "tail", "items", "--from-beginning", "-c", shop.file]
    done = subprocess.run(command, env=shop.environment, stdout=writing, stderr=subprocess.PIPE, timeout=60)
    os.close(writing)
    assert (done.returncode, len(done.stderr.splitlines())) == (0, 1)


def test_wait_gives_up_at_its_timeout_and_otherwise_outlasts_the_start_of_run(shop, spawn):
    waiting = spawn("wait", "--json")
    done = shop.cdc("wait", "--timeout", "0.5", "--json")
    assert (done.returncode, json.loads(done.stdout)["ok"]) == (1, False)
    assert done.stderr.startswith("Gave up after 0.5 s.")
    waiting.expect("Still waiting. The reader of store has not started.")
    shop.run()
    assert (waiting.status(), json.loads(waiting.output.splitlines()[-1])) == (0, {"ok": True})
    assert list(shop.documents("items")) == list(shop.keys()) == ["1"]


def test_dlq_list_prints_no_half_of_its_json_when_kafka_is_away(shop, closed_port):
    shop.environment["KAFKA_BROKERS"] = f"127.0.0.1:{closed_port}"
    done = shop.cdc("dlq", "list", "--json")
    assert (done.returncode, done.stdout) == (1, "")


def test_refresh_reads_the_table_again_and_shows_its_progress_on_a_terminal(shop, spawn):
    shop.configure(["items"])
    assert "has not been captured yet" in shop.cdc("refresh", "items").stderr
    caught_up(shop).stop()
    refresh = spawn("refresh", "items", terminal=True)
    refresh.expect("No reader is running")
    with shop.connect() as migration:
        migration.execute("LOCK TABLE items")  # holds the refresh where the bar can be seen
        shop.start()
        refresh.expect(r"Refreshing items ━+ +0/")
    assert refresh.status() == 0
    assert "Refreshed items." in refresh.output
    assert [event["op"] for event in shop.events("items")] == ["r", "r"]


def test_destroy_removes_nothing_while_a_reader_or_a_worker_runs(shop):
    reader = shop.start("store")
    caught_up(shop, "search", "cache")
    done = shop.cdc("destroy", "--yes")
    assert (done.returncode, "in use by a reader" in done.stderr) == (1, True)
    reader.stop()
    done = shop.cdc("destroy", "--yes", "--views")
    assert (done.returncode, "in use by a worker" in done.stderr) == (1, True)
    assert slots(shop)
    assert shop.keys()


def test_destroy_asks_first_and_takes_topics_and_views_only_if_told(shop, spawn):
    caught_up(shop).stop()
    shop.cache.set(f"{shop.name}:unrelated", "kept")
    assert shop.cdc("destroy").returncode == 2
    for answer, exit_status, slots_left in [("\n", 1, 1), ("y\n", 0, 0)]:
        asking = spawn("destroy", terminal=True)
        asking.expect(f"Destroy the slot and publication of {shop.name}")
        asking.type(answer)
        assert (asking.status(), len(slots(shop))) == (exit_status, slots_left)
    assert not shop.sql("SELECT FROM pg_publication")
    assert list(shop.documents("items")) == ["1"]

    assert shop.cdc("destroy", "--yes", "--views").returncode == 0
    assert not shop.search.indices.get_alias(index=f"{shop.name}*").body
    assert list(shop.cache.scan_iter(f"*{shop.name}*", count=5000)) == [f"{shop.name}:unrelated"]
    assert shop.topic("items") in topics(shop)

    assert shop.cdc("destroy", "--yes", "--topics").returncode == 0
    eventually(lambda: not topics(shop))
    assert not [group for group in shop.kafka.list_consumer_groups().result().valid if shop.name in group.group_id]
