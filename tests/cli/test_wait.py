"""What a wait says while it lasts."""

from types import SimpleNamespace

import pytest
from psycopg.conninfo import make_conninfo

from cdc import Progress
from cdc.errors import FatalError
from cdc.health.figures import Health
from cdc.kafka.checkpoint import TopicCheckpoint
from cdc.kafka.topics import Topic
from cdc.operations import time_limit, wait


@pytest.mark.parametrize(("tell_seconds", "expected"), [(3600, []), (0, ["first", "second"])])
def test_only_a_long_wait_tells_what_it_waits_for(monkeypatch, tell_seconds, expected):
    monkeypatch.setattr(wait, "TELL_SECONDS", tell_seconds)
    obstacles, told = ["first", "second"], []

    def attempt():
        if obstacles:
            raise wait.Pending(obstacles.pop(0))

    wait.Deadline(None, told.append).until(attempt)
    assert told == expected


def test_snapshot_of_many_tables_is_told_by_the_one_under_way():
    refreshes = {**dict.fromkeys("abcd", Progress(0, 0)), "e": Progress(5000, 20_000), "done": None}
    records = {name: TopicCheckpoint(name, Topic(name, "", 1), refresh=each) for name, each in refreshes.items()}
    checkpoint = SimpleNamespace(sources=lambda: records)
    assert wait._doing(checkpoint) == "is refreshing e (5,000 of about 20,000 rows), a, b and 2 more"


@pytest.mark.parametrize("problem", ["No column.", "The view a.b is stopped. No column."])
def test_state_of_a_cause_is_told_once(problem):
    assert wait._cause_text(Health("stopped", "view", "a.b", problem)) == "The view a.b is stopped. No column."


def test_reader_that_has_yet_to_start_is_not_called_failing(rig, monkeypatch):
    monkeypatch.setattr(wait, "TELL_SECONDS", 0)
    rig.sql("CREATE TABLE items (id int PRIMARY KEY)")
    rig.configure(["items"])
    told = []

    def watch():
        if any("No reader" in each for each in told):
            raise FatalError("Enough.")

    with pytest.raises(FatalError, match="Enough"):
        wait.wait(rig.pipeline(), 60, watch, told.append)
    assert told[-1] == (
        "The reader of store has not started. No reader of store is running.\nStart `cdc run`, unless it is starting."
    )


def test_time_out_holds_while_postgres_is_silent(shop, silent_server, monkeypatch):
    monkeypatch.setattr(time_limit, "_SILENT_SECONDS", 0.1)
    port = silent_server.getsockname()[1]
    shop.environment["DATABASE_URL"] = make_conninfo(shop.url, port=port, connect_timeout=30)
    with pytest.raises(wait.AbandonedWait, match=rf"^Gave up after 0 s\. Postgres at \S+:{port} has not answered"):
        shop.wait(0)


@pytest.mark.extended
@pytest.mark.parametrize("command", ["wait", "refresh items"])
def test_command_keeps_to_its_time_out_while_kafka_is_silent(shop, silent_server, command):
    shop.environment["KAFKA_BROKERS"] = f"127.0.0.1:{silent_server.getsockname()[1]}"
    done = shop.cdc(*command.split(), "--timeout", "0")
    assert (done.returncode, done.stderr.splitlines()[0]) == (1, "Gave up after 0 s. Kafka has not answered.")


def test_abandoned_wait_makes_no_further_attempt(monkeypatch):
    def interrupted(expires, work, grace):
        raise KeyboardInterrupt

    def attempt():
        attempts.append(1)
        raise wait.Pending("Not yet.")

    monkeypatch.setattr(wait, "run_until", interrupted)
    deadline, attempts = wait.Deadline(1), []
    with pytest.raises(KeyboardInterrupt):
        deadline.enforce(list)
    with pytest.raises(wait.AbandonedWait):
        deadline.until(attempt)
    assert attempts == [1]
