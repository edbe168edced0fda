"""What the Elasticsearch sink stores, and how it classes the server's answers."""

import hashlib

import pytest

from cdc import CdcError, FatalError, TransientError
from tests.sinks.direct import Direct, schema_of
from tests.sinks.proxy import search_proxy


def indexes(rig):
    listed = rig.search.indices.get_alias(index=f"{rig.name}*", expand_wildcards="all")
    return {name: set(index["aliases"]) for name, index in listed.items()}


@pytest.fixture
def rig(search_rig):
    return search_rig


@pytest.fixture
def proxy(rig):
    with search_proxy(rig) as proxy:
        yield proxy


def test_view_is_an_alias_over_an_index_mapped_from_column_types(rig):
    Direct(rig, "search", schema_of(id="integer", name="text", price="decimal", at="timestamptz", sold="boolean"))
    index = f"{rig.name}-items-cdc-1"
    assert indexes(rig) == {index: {f"{rig.name}-items", f"{index}-write"}}
    mappings = rig.search.indices.get_mapping(index=index)[index]["mappings"]
    types = {name: field["type"] for name, field in mappings["properties"].items()}
    assert types == {"id": "long", "name": "text", "price": "double", "at": "date", "sold": "boolean"}
    meta = mappings["_meta"]["headrace"]
    assert (meta["format"], meta["owner"]) == (1, f"{rig.name}.search.items")
    assert meta["origin"] == {"topic": "items", "topic_id": "first", "key_since": 0}


def test_each_item_of_a_bulk_is_classed_on_its_own(rig):
    items = Direct(rig, "search")
    rig.search.indices.put_mapping(index=items.generation.name, properties={"stock": {"type": "integer"}})
    items.apply(items.put(5, id=1, name="newer"))
    [rejection] = items.apply(
        items.put(4, id=1, name="outdated"),
        items.put(6, id=2, stock="many"),
        items.delete(7, id=3),
        items.put(8, id=4, name="fine"),
    )
    assert rejection.change.key == b'{"id":2}'
    assert "failed to parse field [stock]" in rejection.reason
    assert items.rows() == {"1": {"id": 1, "name": "newer"}, "4": {"id": 4, "name": "fine"}}


@pytest.mark.parametrize("obstacle", ["write", "read_only_allow_delete", "closed", "no write index"])
def test_index_that_takes_no_writes_rejects_no_row(rig, obstacle):
    items = Direct(rig, "search")
    index, admin = items.generation.name, rig.search.indices

    def obstruct(on):
        if obstacle == "closed":
            (admin.close if on else admin.open)(index=index)
        elif obstacle == "no write index":
            admin.put_alias(index=index, name=f"{index}-write", is_write_index=not on)
        else:
            admin.put_settings(index=index, settings={f"index.blocks.{obstacle}": on or None})

    changes = [items.put(1, id=1, name="a"), items.delete(2, id=2)]
    obstruct(True)
    with pytest.raises(CdcError if obstacle == "no write index" else TransientError):
        items.apply(*changes)
    assert items.view.generations() == [items.generation]
    obstruct(False)
    assert items.apply(*changes) == []
    assert set(items.rows()) == {"1"}


def test_413_splits_the_bulk_and_rejects_only_a_document_too_large_alone(rig, proxy):
    proxy.bulk_limit = (3000, 413)
    items = Direct(rig, "search")
    [rejection] = items.apply(*(items.put(1, id=n, name="x" * (4000 if n == 7 else 500)) for n in range(20)))
    assert rejection.change.key == b'{"id":7}'
    assert set(items.rows()) == {str(n) for n in range(20) if n != 7}


def test_429_splits_a_large_bulk_and_never_rejects_a_row(rig, proxy):
    proxy.bulk_limit = (1_100_000, 429)
    items = Direct(rig, "search")
    assert items.apply(*(items.put(1, id=n, name="x " * 150_000) for n in range(8))) == []
    assert len(items.rows()) == 8
    proxy.bulk_limit = (0, 429)
    with pytest.raises(TransientError, match="429"):
        items.apply(items.put(2, id=9, name="small"))


def test_long_and_empty_ids_are_hashed_and_meet_no_other(rig):
    items = Direct(rig, "search", schema_of(id="text"))
    hash_of_empty = "sha256:" + hashlib.sha256(b"").hexdigest()
    keys = ["", hash_of_empty, "é" * 256, "é" * 257, "é" * 258]
    assert items.apply(*(items.put(1, id=key) for key in keys)) == []
    rows = items.rows()
    assert sorted(row["id"] for row in rows.values()) == sorted(keys)
    assert (rows[hash_of_empty], rows["é" * 256]) == ({"id": ""}, {"id": "é" * 256})
    items.apply(*(items.delete(2, id=key) for key in keys))
    assert items.rows() == {}


@pytest.mark.parametrize("suffix", ["items", "items-cdc-1", "items-cdc-1-write", "other"])
def test_foreign_index_is_never_written_or_deleted(rig, suffix):
    theirs = f"{rig.name}-{suffix}"
    rig.search.index(index=theirs, id="1", document={"whose": "theirs"})
    if suffix == "other":
        rig.search.indices.put_alias(index=theirs, name=f"{rig.name}-items")
    before = indexes(rig)
    items = Direct(rig, "search", create=False)
    for attempt in (items.create, items.view.destroy):
        with pytest.raises(FatalError, match=f"taken by the index {theirs},"):
            attempt()
    assert indexes(rig) == before
    assert rig.search.get(index=theirs, id="1")["_source"] == {"whose": "theirs"}


def test_late_writes_to_a_deleted_index_leave_no_stray(rig):
    items = Direct(rig, "search")
    rig.search.indices.delete(index=items.generation.name)
    for change in (items.put(1, id=1, name="a"), items.delete(2, id=1)):
        with pytest.raises(TransientError, match="is gone"):
            items.apply(change)
        assert indexes(rig) == {}


def test_stray_that_a_killed_worker_left_is_removed(rig):
    for number in (1, 4):
        late = {"delete": {"_id": "1", "version": 5, "version_type": "external"}}
        rig.search.bulk(index=f"{rig.name}-items-cdc-{number}-write", operations=[late])
    assert len(indexes(rig)) == 2
    items = Direct(rig, "search")
    assert list(indexes(rig)) == [items.generation.name]
