"""What a wait says while it lasts."""

from types import SimpleNamespace

import pytest

from cdc import Progress
from cdc.errors import FatalError
from cdc.health.figures import Health
from cdc.kafka.checkpoint import TopicCheckpoint
from cdc.kafka.topics import Topic
from cdc.operations import wait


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
