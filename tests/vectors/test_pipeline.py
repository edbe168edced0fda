"""Counts the model's calls in a running pipeline."""

import json
import threading
from contextlib import closing

import pytest

from cdc import FatalError
from cdc.worker import consumer, superseded
from tests.examples.example import succeeds
from tests.support.embeddings import KEY, Service, vector_of
from tests.support.waiting import eventually

TABLE = """
    CREATE TABLE items (id int PRIMARY KEY, name text, price int, email text, secret text);
    INSERT INTO items SELECT i, 'Item ' || i, 1, 'me@example.com', 'hush' FROM generate_series(1, {rows}) i
"""


def configure(rig, vector, table="items", **others):
    rig.configure([table], {"items": {"from": "items", "vectors": {"meaning": vector}}, **others})


def vectors(rig):
    return {key: each["meaning"]["passages"][0]["vector"] for key, each in rig.documents("items").items()}


def expected(rig, model="small"):
    return {str(key): vector_of(name, model) for key, name in rig.sql("SELECT id, name FROM items")}


def status(rig):
    return {each["name"]: each["health"] for each in json.loads(rig.cdc("status", "--json").stdout)["views"]}


def test_calls_through_an_update_a_kill_a_rebuild_and_a_verify(rig, service):
    rig.sql(TABLE.format(rows=200))
    configure(rig, service.vector())
    running = rig.run()
    rig.wait()
    assert service.take() == sorted(["headrace", *(f"Item {key}" for key in range(1, 201))])

    rig.sql("UPDATE items SET name = 'Renamed' WHERE id = 1; DELETE FROM items WHERE id = 2")
    rig.wait()
    assert service.take() == ["Renamed"]

    # A kill in the middle of a batch costs the one request that had no answer.
    killed = threading.Event()
    service.refuse = lambda request: killed.wait(60) and None
    rig.sql("UPDATE items SET price = 2, name = CASE id WHEN 3 THEN 'In flight' ELSE name END")
    assert eventually(service.take) == ["In flight"]
    running.kill("search")
    killed.set()
    rig.wait()
    assert service.take() == ["In flight"]
    assert {each["price"] for each in rig.documents("items").values()} == {2}

    # The topic still has the old names, and the deleted row.
    running.stop()
    succeeds(rig, "rebuild", "search.items")
    assert list(rig.search.indices.get_alias(name=f"{rig.name}-items")) == [f"{rig.name}-items-cdc-2"]
    running = rig.run()
    for command in ("verify", "plan"):
        succeeds(rig, command)
    assert (service.take(), vectors(rig)) == ([], expected(rig))

    stale = rig.documents("items")["4"] | {"meaning": rig.documents("items")["5"]["meaning"]}
    rig.search.index(index=f"{rig.name}-items", id="4", document=stale)
    result = rig.cdc("verify")
    assert (result.returncode, service.take()) == (1, [])
    assert "meaning.digest" in result.stdout
    succeeds(rig, "verify", "--repair")
    assert (service.take(), vectors(rig)) == ([], expected(rig))  # the previous index still has that vector


def test_old_index_stays_current_until_that_of_a_new_model_takes_over(rig, service, monkeypatch):
    monkeypatch.setattr(superseded, "STEP_SECONDS", 0)
    monkeypatch.setattr(consumer, "READ_AHEAD_RECORDS", 5)
    rig.sql(TABLE.format(rows=80))
    configure(rig, service.vector())
    with closing(rig.start()):
        rig.wait()

    def rename(name):
        rig.sql("UPDATE items SET name = %s WHERE id = 1", [name])
        eventually(lambda: vectors(rig) == expected(rig))

    service.refuse = lambda request: request["model"] == "large" and (503, {})
    configure(rig, service.vector(model="large"))
    rig.start()
    rename("While the new model is absent")
    service.refuse = lambda request: request["model"] == "large" and request["input"] != ["headrace"] and (503, {})
    eventually(lambda: rig.search.indices.exists(index=f"{rig.name}-items-cdc-2"))
    rename("While the new index is filled")
    service.refuse = lambda request: None
    rig.wait()
    assert vectors(rig) == expected(rig, "large")


@pytest.mark.extended
def test_old_model_that_is_gone_does_not_stop_the_rebuild(rig, service):
    rig.sql(TABLE.format(rows=5))
    configure(rig, service.vector())
    with closing(rig.start()):
        rig.wait()
    rig.sql("UPDATE items SET name = 'Renamed' WHERE id = 1")
    with closing(Service()) as other:
        other.key = "another-key"
        configure(rig, other.vector(model="large"))
        rig.start()
        rig.wait()
    assert vectors(rig) == expected(rig, "large")


def test_absent_model_is_named_and_delays_only_its_view_and_nothing_hidden_leaks(rig, service):
    rig.sql(TABLE.format(rows=3))
    table = {"name": "items", "exclude": ["secret"], "mask": {"email": {"constant": "hidden"}}}
    configure(rig, service.vector("{name} {secret}"), table)
    assert "`text` names secret" in rig.cdc("check").stdout
    configure(rig, service.vector("{name} {email}"), table, plain={"from": "items"})
    running = rig.run()
    rig.wait()
    assert service.take(probes=False) == [f"Item {key} hidden" for key in (1, 2, 3)]

    service.refuse = lambda request: (503, {"error": f"{KEY} {request}"})
    rig.sql("UPDATE items SET name = 'Private ' || id")
    eventually(lambda: rig.documents("plain")["1"]["name"] == "Private 1")
    eventually(lambda: f"The model small at {service.url} answered 503" in (status(rig)["items"]["problem"] or ""))
    assert status(rig)["plain"]["state"] == "current"

    service.refuse = lambda request: "Private 2 hidden" in request["input"] and (400, {"error": f"{KEY} {request}"})
    with pytest.raises(FatalError, match="1 dead letter"):
        rig.wait()
    assert [each["name"] for _, each in sorted(rig.documents("items").items())] == ["Private 1", "Item 2", "Private 3"]
    letters = rig.cdc("dlq", "list", "--json").stdout
    assert letters.count("The vector meaning cannot be made") == 1
    assert KEY not in letters + running.log
    assert "Private" not in running.log
