"""A routed view holds each row once, in the shard of its present value."""

import random

import pytest
from msgspec.structs import replace

from cdc import Column, TransientError, Type
from cdc.schema import ViewSchema
from cdc_elasticsearch.client import SearchClient
from tests.elasticsearch.looking import contents, found, hits, inspector_of, scanned
from tests.sinks.direct import Direct, compact, schema_of

SHARDS = {"number_of_shards": 4}
TENANTS = schema_of(id="integer", tenant="text", n="integer")


def places(items):
    return sorted((hit["_id"], hit.get("_routing", "")) for hit in hits(items))


def test_routing_by_a_key_column_finds_the_document_again_for_its_delete(rig):
    schema = schema_of(("id", "tenant"), id="integer", tenant="text")
    items = Direct(rig, "search", schema, routing="tenant", settings=SHARDS)
    tenants = ["a", "b c&d", "", "é" * 20_000]
    assert items.apply(*(items.put(1, id=n, tenant=tenant) for n in range(5) for tenant in tenants)) == []
    assert len(found(items, routing="b c&d", query={"term": {"tenant.keyword": "b c&d"}})) == 5
    items.apply(*(items.delete(2, id=n, tenant=tenant) for n in range(5) for tenant in tenants))
    assert items.rows() == {}
    assert items.view.check(schema) == []
    assert "`routing` names tenant" in items.view.check(schema_of(id="integer"))[0].problem


def test_rows_that_move_between_shards_converge_under_duplicates_and_reordering(rig):
    items = Direct(rig, "search", TENANTS, routing="tenant", settings=SHARDS)
    chance, history, newest = random.Random(3), [], {}
    for version in range(1, 250):
        key, tenant = chance.randrange(30), chance.choice([*"abcdef", None])
        deleted = chance.random() < 0.25
        history.append(items.delete(version, id=key) if deleted else items.put(version, id=key, tenant=tenant))
        newest[str(key)] = (history[-1], tenant or "")
    arrivals = chance.sample(history * 2, 2 * len(history))
    for start in range(0, len(arrivals), 40):
        assert items.apply(*arrivals[start : start + 40]) == []
    assert places(items) == sorted((key, tenant) for key, (change, tenant) in newest.items() if change.row)
    inspector = inspector_of(items)
    expected = contents(inspector.expect([change for change, _ in newest.values() if change.row]))
    assert contents(scanned(inspector).values()) == contents(inspector.fetch(list(expected))) == expected


def test_move_that_was_cut_short_is_finished_by_the_retry_and_a_rejected_one_keeps_the_row(rig, monkeypatch):
    items = Direct(rig, "search", TENANTS, routing="tenant", settings=SHARDS, mappings={"n": {"type": "integer"}})
    items.apply(*(items.put(1, id=n, tenant="a") for n in range(6)))
    moves = [items.put(2, id=n, tenant=tenant) for n, tenant in enumerate("bcdefg")]

    def fail(*_):
        raise TransientError("The server went away.")

    with monkeypatch.context() as patch, pytest.raises(TransientError):
        patch.setattr(SearchClient, "bulk_delete", fail)
        items.apply(*moves)
    assert len(places(items)) > 6
    items.apply(*moves)
    assert len(items.apply(*(items.put(3, id=n, tenant="a", n="many") for n in range(6)))) == 6
    assert places(items) == list(zip("012345", "bcdefg", strict=True))


def test_routing_by_a_column_that_the_view_does_not_store(rig):
    schema = ViewSchema("items", TENANTS.columns[:1], ("id",), unstored=(Column("tenant", Type("integer", "")),))
    items = Direct(rig, "search", schema, routing="tenant", settings=SHARDS)
    assert items.view.check(schema) == []
    for version in range(1, 6):
        items.apply(replace(items.put(version, id=1), unstored=compact({"tenant": version})))
    assert (places(items), items.rows()) == ([("1", "5")], {"1": {"id": 1}})
