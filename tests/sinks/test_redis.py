"""What the Redis sink stores, and how it meets a server that refuses."""

import json

import pytest

from cdc import FatalError, Origin, TransientError
from cdc.dev.servers import Redis
from cdc.sink import DetectedFormat
from tests.sinks.direct import Direct, schema_of

HASH = {"as": "hash"}


def bookkeeping(rig, part):
    return f"_cdc:{rig.name}:cache:items:{part}"


def test_hash_holds_only_the_row_and_null_is_an_absent_field(rig):
    items = Direct(rig, "cache", schema_of(id="integer", name="text", note="text"), **HASH)
    items.apply(items.put(1, id=1, name="a", note=""), items.put(2, id=2, name=None, note="null"))
    assert rig.keys() == {"items:1": {"id": "1", "name": "a", "note": ""}, "items:2": {"id": "2", "note": "null"}}
    items.apply(items.put(3, id=1, name="a", note=None), items.delete(4, id=2))
    assert rig.keys() == {"items:1": {"id": "1", "name": "a"}}


def test_json_is_the_row_as_a_plain_string(rig):
    items = Direct(rig, "cache")
    items.apply(items.put(1, id=2**63 - 1, name=None))
    assert rig.keys() == {"items:9223372036854775807": '{"id":9223372036854775807,"name":null}'}


@pytest.mark.parametrize("form", ["hash", "json"])
def test_row_moves_with_a_templated_column_and_is_left_out_while_that_is_null(rig, form):
    items = Direct(rig, "cache", key="{name}:{id}", **{"as": form})
    for version, name, keys in [(1, "a", ["a:1"]), (2, "b", ["b:1"]), (4, None, []), (3, "c", []), (5, "d", ["d:1"])]:
        items.apply(items.put(version, id=1, name=name))
        assert list(rig.keys()) == keys


def test_bookkeeping_has_the_documented_format(rig):
    items = Direct(rig, "cache", **HASH)
    items.apply(items.put(2**53 - 2, id=1, name="a"), items.delete(2**53 - 1, id=2))
    generation = items.generation.id
    assert set(rig.cache.scan_iter(f"_cdc:{rig.name}:*")) == {bookkeeping(rig, p) for p in ("meta", "rows", "deleted")}
    assert rig.cache.hgetall(bookkeeping(rig, "meta")) == {
        "format": "1",
        "generation": generation,
        "origin": '{"topic":"items","topic_id":"first","key_since":0}',
        "definition": f'{{"as":"hash","key":"{rig.name}:items:{{id}}"}}',
        "layout": f'{{"key":"{rig.name}:items:{{id}}","row_key":["id"],"spellings":{{"id":"integer"}},"as":"hash"}}',
        "created_ms": str(items.generation.created_ms),
        "state": "live",
        "offset:0": "2",
    }
    assert {row: json.loads(entry) for row, entry in rig.cache.hgetall(bookkeeping(rig, "rows")).items()} == {
        "1": {"v": "9007199254740990", "g": generation, "as": "hash", "key": f"{rig.name}:items:1"},
        "2": {"v": "9007199254740991", "g": generation},
    }
    assert rig.cache.zrange(bookkeeping(rig, "deleted"), 0, -1) == ["2"]
    rig.cache.hset(bookkeeping(rig, "meta"), "format", 2)
    with pytest.raises(FatalError, match="has format 2"):
        items.view.generations()


def test_only_deletes_older_than_an_hour_are_forgotten(rig):
    items = Direct(rig, "cache")
    items.apply(*(items.delete(1, id=key) for key in (1, 2, 3)))
    for key, age in [(1, 3700), (2, 3500), (3, 3700)]:
        rig.cache.zincrby(bookkeeping(rig, "deleted"), -age, key)
    items.apply(items.put(2, id=3, name="back"))
    assert sorted(rig.cache.hkeys(bookkeeping(rig, "rows"))) == ["2", "3"]


def test_quiet_view_forgets_any_number_of_old_deletes(rig):
    items = Direct(rig, "cache")
    items.apply(*(items.delete(1, id=key) for key in range(3500)))
    rig.cache.zadd(bookkeeping(rig, "deleted"), dict.fromkeys(range(3500), 0))
    items.apply()
    assert not rig.cache.exists(bookkeeping(rig, "rows"), bookkeeping(rig, "deleted"))


@pytest.mark.parametrize(("form", "value"), [("hash", {"id": "1", "name": "a"}), ("json", '{"id":1,"name":"a"}')])
def test_key_of_another_type_under_the_template_is_replaced_if_adopted(rig, form, value):
    items = Direct(rig, "cache", adopt=True, **{"as": form})
    rig.cache.rpush(f"{rig.name}:items:1", "in the way")
    assert items.apply(items.put(1, id=1, name="a")) == []
    assert rig.keys("items:") == {"1": value}


@pytest.mark.parametrize("meta_lost", [False, True])
def test_rebuild_keeps_a_new_key_that_was_another_rows_old_one(rig, meta_lost):
    schema = schema_of(id="integer", rank="integer")
    old = Direct(rig, "cache", schema, key="{id}:{rank}")
    rows = [old.put(1, id=1, rank=2), old.put(2, id=2, rank=1)]
    old.apply(*rows)
    if meta_lost:
        rig.cache.delete(bookkeeping(rig, "meta"))
    new = Direct(rig, "cache", schema, key="{rank}:{id}")
    new.apply(*rows)
    new.view.activate(new.generation)
    assert rig.keys() == {"2:1": '{"id":1,"rank":2}', "1:2": '{"id":2,"rank":1}'}


def test_rebuild_from_another_table_keeps_a_key_that_both_make(rig):
    old = Direct(rig, "cache", schema_of(id="integer", rank="integer"), key="{id}:{rank}")
    old.apply(old.put(1, id=1, rank=2))
    new = Direct(rig, "cache", schema_of(("rank",), id="integer", rank="integer"), create=False, key="{id}:{rank}")
    new.create(Origin("others", "second", 0))
    new.apply(new.put(1, id=1, rank=2))
    new.view.activate(new.generation)
    assert list(rig.keys()) == ["1:2"]


def test_rebuild_with_another_key_for_someone_elses_topic_keeps_a_key_that_both_make(rig):
    for key in (("id", "rank"), ("id",)):
        schema = schema_of(key, id="integer", rank="integer")
        items = Direct(rig, "cache", schema, create=False, key="{id}:{rank}")
        items.create(Origin("items", "first", 0, DetectedFormat("", "json", schema.columns[: len(key)], 1)))
        items.apply(items.put(1, id=1, rank=2))
        items.view.activate(items.generation)
    assert list(rig.keys()) == ["1:2"]


def test_batch_beyond_the_stored_offset_is_refused(rig):
    items = Direct(rig, "cache")
    items.offset = 5
    with pytest.raises(TransientError, match="lost writes"):
        items.apply(items.put(1, id=1, name="a"))
    assert (items.rows(), items.view.offsets(items.generation)) == ({}, {})


def test_write_that_an_acl_refused_lands_once_it_is_granted(make_rig, own_server):
    rig = make_rig(own_server(Redis))
    rig.cache.execute_command("ACL", "SETUSER", "worker", "on", ">secret", "+@all", "~_cdc:*")
    rig.environment["REDIS_URL"] = rig.addresses["REDIS_URL"].replace("//", "//worker:secret@")
    items = Direct(rig, "cache")
    with pytest.raises(FatalError, match="refused us"):
        items.apply(items.put(1, id=1, name="a"))
    rig.cache.execute_command("ACL", "SETUSER", "worker", "allkeys")
    items.apply(items.put(1, id=1, name="a"))
    assert set(items.rows()) == {"1"}


def test_full_redis_takes_no_part_of_a_batch_and_can_still_be_cleared(make_rig, own_server):
    rig = make_rig(own_server(Redis))
    items = Direct(rig, "cache", **HASH)
    items.apply(items.put(1, id=1, name="a"))
    rig.cache.config_set("maxmemory", 1)
    with pytest.raises(TransientError, match="maxmemory"):
        items.apply(items.put(2, id=1, name="b"))
    assert rig.keys("items:") == {"1": {"id": "1", "name": "a"}}
    items.view.destroy()
    assert rig.cache.keys() == []
