"""The edges of each form: numbers, expiry, shaped rows, and bookkeeping that is old or garbled."""

import json

import pytest

from cdc import FatalError
from cdc.dev.servers import Redis
from cdc.schema import ViewSchema
from tests.redis.driven import FORMS, Driven, columns_of, contents, schema_of
from tests.support.waiting import eventually

OPEN = ViewSchema("items", columns_of(id="integer"), ("id",), open=True)
HOUR_MS = 3_600_000


def test_sum_depends_only_on_the_rows_that_are_in_the_group_now(rig):
    items = Driven(rig, FORMS["aggregate"] | {"key": "all"})
    items.apply(items.put(id=1, price="0.10"), items.put(id=2, price="-0.10"))
    for price, total in [("1.2345", "1.2345"), ("NaN", "NaN"), ("-Infinity", "-Infinity"), (None, "0.00")]:
        items.apply(items.put(id=3, price=price))
        assert contents(rig) == {"all": {"n": "3", "total": total}}
    items.apply(items.delete(id=1), items.delete(id=2))
    assert contents(rig) == {"all": {"n": "1"}}


def test_floats_are_summed_as_the_decimals_that_they_print_as(rig):
    items = Driven(rig, {"as": "aggregate", "key": "all", "sum": {"x": "x"}}, schema_of(id="integer", x="float"))
    items.apply(*(items.put(id=row, x=x) for row, x in enumerate([0.1, 0.2, 1e300, 1e-7, -1e300])))
    assert (contents(rig), items.drift()) == ({"all": {"x": "0.3000001"}}, {})


def test_sum_of_the_largest_numerics_is_exact(rig):
    items = Driven(rig, FORMS["aggregate"] | {"key": "all"})
    items.apply(items.put(id=1, price="9" * 131_072 + "." + "9" * 16_383), items.put(id=2, price="1e-16383"))
    assert contents(rig)["all"]["total"] == "1" + "0" * 131_072 + "." + "0" * 16_383
    assert items.drift() == {}


def test_hand_edit_of_a_sum_heals_with_the_next_change(rig):
    items = Driven(rig, FORMS["aggregate"])
    items.apply(items.put(id=1, shop="a", price="1.50"))
    rig.cache.hset(items.key("items:a"), mapping={"total": "many", "note": "x"})
    items.apply(items.put(id=2, shop="a", price="1.00"))
    assert contents(rig) == {"items:a": {"n": "2", "total": "2.50"}}


def test_move_that_an_acl_refused_halfway_is_counted_once(make_rig, own_server):
    rig = make_rig(own_server(Redis))
    rig.cache.execute_command("ACL", "SETUSER", "worker", "on", ">secret", "+@all", "~_cdc:*", "~*:a")
    rig.environment["REDIS_URL"] = rig.addresses["REDIS_URL"].replace("//", "//worker:secret@")
    items = Driven(rig, FORMS["aggregate"])
    items.apply(items.put(id=1, shop="a", price="1"), items.put(id=2, shop="a", price="2"))
    with pytest.raises(FatalError, match="refused us"):
        items.apply(items.put(id=1, shop="b", price="1"))
    rig.cache.execute_command("ACL", "SETUSER", "worker", "allkeys")
    items.apply(items.topic[-1])
    assert contents(rig) == {"items:a": {"n": "1", "total": "2"}, "items:b": {"n": "1", "total": "1"}}


def test_key_with_a_ttl_is_drift_only_if_it_went_early_or_would_stay(rig):
    items = Driven(rig, FORMS["json"] | {"ttl": "1h"})
    items.apply(*(items.put(id=row) for row in range(4)))
    assert HOUR_MS - 600_000 < rig.cache.pttl(items.key("items:0")) <= HOUR_MS
    at = rig.cache.pexpiretime(items.key("items:1"))
    rig.cache.delete(items.key("items:1"))
    rig.cache.persist(items.key("items:2"))
    rig.cache.expire(items.key("items:3"), 60)
    assert set(items.drift()) == {items.key(f"items:{row}") for row in (1, 2, 3)}
    items.rebuild()
    assert (items.drift(), rig.cache.pexpiretime(items.key("items:1"))) == ({}, at)


def test_expired_key_returns_with_a_change_and_not_with_a_replay_or_rebuild(rig):
    items = Driven(rig, FORMS["hash"] | {"ttl": "1s"})
    items.apply(items.put(id=1, shop="a"))
    eventually(lambda: not rig.cache.exists(items.key("items:a:1")))
    items.apply(*items.topic)
    items.rebuild()
    assert contents(rig) == {}
    assert [item.expired for page in items.inspector().scan() for item in page] == [True]
    before = rig.cache.time()[0] * 1000
    items.apply(items.put(id=1, shop="a"))
    assert int(json.loads(items.raw.hget(items.books("rows"), "1"))["expires"]) >= before + 1000


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("hash", {"items:a:1": {"name": "n"}}),
        ("sorted_set", {"items:a": {"1": 2.5}}),
        ("aggregate", {"items:a": {"n": "1", "total": "2.50"}}),
    ],
)
def test_unstored_columns_make_keys_scores_and_sums(rig, form, expected):
    left_out = columns_of(id="integer", shop="text", price="decimal")
    items = Driven(rig, FORMS[form], ViewSchema("items", columns_of(name="text"), ("id",), unstored=left_out))
    assert items.view.check(items.schema) == []
    items.apply(items.put({"id": 1, "shop": "a", "price": "2.50"}, name="n"))
    assert (contents(rig), items.drift()) == (expected, {})


def test_hash_takes_any_fields_of_an_open_row_from_none_to_thousands(rig):
    items = Driven(rig, {"key": "items:{id}"}, OPEN)
    wide = {f"f{number}": str(number) for number in range(9000)}
    items.apply(items.put({"id": 1}, **wide), items.put({"id": 2}, tags=[1], flag=True))
    assert contents(rig) == {"items:1": wide, "items:2": {"tags": "[1]", "flag": "true"}}
    items.apply(items.put({"id": 1}, note=None))
    assert (list(contents(rig)), items.drift()) == (["items:2"], {})


@pytest.mark.parametrize("form", ["sorted_set", "aggregate"])
def test_unusable_number_rejects_its_row_alone(rig, form):
    items = Driven(rig, FORMS[form], OPEN)
    prices = ["cheap", True, [1], "1_000", "٣", "2024-02-30", 7]
    rejections = items.apply(*(items.put(id=row, shop="a", price=price) for row, price in enumerate(prices)))
    assert [each.reason[:17] for each in rejections] == ["Its price is not "] * 6
    assert contents(rig) == {"items:a": {"6": 7.0} if form == "sorted_set" else {"n": "1", "total": "7"}}


def test_amount_too_long_for_any_numeric_is_rejected(rig):
    items = Driven(rig, FORMS["aggregate"], OPEN)
    [rejection] = items.apply(items.put(id=1, shop="a", price="1e999999"))
    assert "more than 131072 digits" in rejection.reason


def test_bookkeeping_without_a_layout_is_carried_on(rig):
    items = Driven(rig, FORMS["json"])
    rig.cache.hdel(items.books("meta"), "layout")
    rig.cache.hset(items.books("meta"), "state", "filling")
    rig.cache.hset(items.books("rows"), "1", f'{{"v":"1","g":"older","as":"json","key":"{items.key("items:1")}"}}')
    rig.cache.set(items.key("items:1"), '{"id":1}')
    items.apply(items.put(id=2))
    items.view.activate(items.generation)
    assert (contents(rig), items.view.generations()[0].live) == ({"items:2": '{"id":2}'}, True)


@pytest.mark.parametrize("field", ["origin", "state", "format", "definition", "layout", "offset:0", None])
def test_rebuild_gets_past_a_garbled_meta(rig, field):
    items = Driven(rig, FORMS["aggregate"])
    items.apply(items.put(id=1, shop="a", price="1"))
    rig.cache.hset(items.books("meta"), field, "?") if field else rig.cache.set(items.books("meta"), "?")
    items.view.offsets(items.generation)
    items.rebuild()
    assert contents(rig) == {"items:a": {"n": "1", "total": "1"}}
