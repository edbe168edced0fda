"""Vectors in an index that is driven by hand: when the model is called, and what verify sees."""

import copy
import time
from contextlib import closing

import pytest

from cdc import FatalError, TransientError
from cdc_elasticsearch import vectors
from tests.elasticsearch.looking import contents, hits, inspector_of, mapped, scanned
from tests.sinks.direct import Direct, schema_of
from tests.support.embeddings import KEY, Service, opensearch_if_extended, vector_of

SCHEMA = schema_of(id="integer", name="text", price="integer")


@pytest.fixture
def service():
    with closing(Service()) as running:
        yield running


def view_of(rig, service, vectors=None, **settings):
    items = Direct(rig, "search", SCHEMA, vectors=vectors or {"meaning": service.vector()}, **settings)
    service.take()
    return items


def stored(items, name="meaning"):
    fields = {hit["_id"]: hit["_source"].get(name) for hit in hits(items)}
    return {key: field and [each["vector"] for each in field["passages"]] for key, field in fields.items()}


def drifted(items, *changes):
    inspector = inspector_of(items)
    expected, found = contents(inspector.expect(changes)), contents(scanned(inspector).values())
    return sorted(key for key in expected.keys() | found.keys() if expected.get(key) != found.get(key))


def test_model_is_called_only_for_new_text(rig, service):
    tuned = {"meaning": {"properties": {"passages": {"properties": {"vector": {"meta": {"own": "yes"}}}}}}}
    routed = {"routing": "price", "settings": {"number_of_shards": 3}, "mappings": tuned}
    items = view_of(rig, service, **routed)
    long = "One two three. " * 50 + "\n\n" + "Four five six. " * 50
    rows = {1: "Kettle", 2: "Toaster", 3: " ", 4: None, 5: long}
    assert items.apply(*(items.put(5, id=key, name=name, price=1) for key, name in rows.items())) == []
    halves = [half.strip() for half in long.split("\n\n")]
    assert service.take() == sorted(["Kettle", "Toaster", *halves])
    expected = {"1": [vector_of("Kettle")], "2": [vector_of("Toaster")], "3": None, "4": None}
    assert stored(items) == expected | {"5": [vector_of(half) for half in halves]}
    assert items.view.needs_rebuild(items.generation, SCHEMA) is None
    assert KEY not in str(mapped(items))

    items.view = rig.pipeline().sinks["search"].view("items")  # with nothing in memory
    for price in range(2, 6):  # which also moves the row between shards
        items.apply(items.put(5 + price, id=1, name="Kettle", price=price))
    items.apply(items.put(4, id=2, name="An older name", price=1), items.delete(20, id=5))
    assert (service.take(), stored(items)) == ([], expected)

    latest = [items.put(30, id=1, name="Kettle", price=9), items.put(30, id=2, name="Grill", price=9)]
    rebuilt = view_of(rig, service, {"renamed": service.vector(), "other": service.vector(model="large")})
    rebuilt.apply(*latest)
    assert service.take() == ["Grill", "Grill", "Kettle"]
    assert stored(rebuilt, "renamed") == {"1": [vector_of("Kettle")], "2": [vector_of("Grill")]}
    assert stored(rebuilt, "other") == {"1": [vector_of("Kettle", "large")], "2": [vector_of("Grill", "large")]}
    assert (drifted(rebuilt, *latest), service.take()) == ([], [])


@opensearch_if_extended
def test_verify_finds_each_kind_of_damage_and_a_new_write_mends_it(rig, service):
    items = view_of(rig, service)
    rows = [{"id": key, "name": f"Item {key}" if key else None, "price": 1} for key in range(9)]
    items.apply(*(items.put(1, **row) for row in rows))
    sources = {hit["_id"]: hit["_source"] for hit in hits(items)}
    intact = copy.deepcopy(sources["8"]["meaning"])
    sources["0"]["meaning"] = sources["1"]["meaning"] = intact  # a vector for no text, and one for another text
    del sources["2"]["meaning"]
    del sources["3"]["meaning"]["passages"]
    sources["4"]["meaning"]["passages"][0]["vector"][3] += 0.001
    sources["5"]["meaning"] = intact | {"digest": sources["5"]["meaning"]["digest"]}
    sources["6"]["meaning"]["passages"] += intact["passages"]
    sources["7"]["meaning"] = {"digest": sources["7"]["meaning"]["digest"]}
    for key, source in sources.items():
        rig.search.index(index=items.generation.name, id=key, document=source)
    service.take()
    assert (drifted(items, *(items.put(0, **row) for row in rows)), service.take()) == (list("01234567"), [])

    items.view = rig.pipeline().sinks["search"].view("items")
    items.apply(*(repairs := [items.put(9, **row) for row in rows]))
    assert (drifted(items, *repairs), service.take()) == ([], [f"Item {key}" for key in range(1, 8)])


@opensearch_if_extended
def test_refused_text_rejects_its_row_alone_and_check_sends_no_row(rig, service):
    items = view_of(rig, service)
    service.refuse = lambda request: "Bad" in request["input"] and (422, {"error": "Not that."})
    changes = [items.put(1, id=key, name=name, price=1) for key, name in enumerate(["Good", "Bad", "x" * 1_000_001])]
    refused, too_long = sorted(items.apply(*changes), key=lambda each: each.change.key)
    assert "The vector meaning cannot be made: the service answered 422" in refused.reason
    assert "the most is 1,000,000" in too_long.reason
    assert (stored(items), drifted(items, *changes)) == ({"0": [vector_of("Good")]}, ["1", "2"])

    service.take()
    assert len(rig.pipeline().sinks["search"].view("items").try_out(SCHEMA, changes)) == 1
    assert service.take() == ["headrace"]
    service.dimensions = 4
    with pytest.raises(FatalError, match="now gives 4 dimensions"):
        items.apply(items.put(2, id=0, name="New", price=1))


@opensearch_if_extended
def test_batch_that_is_too_slow_gets_through_with_no_text_embedded_twice(rig, service, monkeypatch):
    monkeypatch.setattr(vectors, "MODEL_SECONDS", 0.5)
    items, failures = view_of(rig, service), []
    service.refuse = lambda request: not failures and time.sleep(0.6)
    changes = [items.put(1, id=key, name=f"Item {key}", price=1) for key in range(600)]
    while True:
        try:
            assert items.apply(*changes) == []
            break
        except TransientError as error:
            failures.append(error.problem)
            monkeypatch.undo()
    assert failures == [f"The model small at {service.url} is too slow for this batch."]
    assert service.take() == sorted(f"Item {key}" for key in range(600))
    assert drifted(items, *changes) == []


@opensearch_if_extended
def test_vectors_pass_through_an_ingest_pipeline(rig, service):
    rig.search.ingest.put_pipeline(id=rig.name, processors=[])
    try:
        items = view_of(rig, service, pipeline=rig.name)
        numbers = [-0.0, 1e-12, 0.1, -1, 1 / 3, 123456789.0, 0.0, 0.7]
        service.refuse = lambda request: (200, {"data": [{"embedding": numbers}]})
        assert items.apply(change := items.put(1, id=1, name="Kettle", price=1)) == []
        assert drifted(items, change) == []
    finally:
        rig.search.ingest.delete_pipeline(id=rig.name)
