"""Keys that are made from a unique column, and keys that expire at a column's time."""

import itertools
import json
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from cdc import TransientError
from cdc.schema import ViewSchema
from cdc_redis.deployment import RedisDeployment
from tests.redis.driven import SESSION_FORMS, SESSIONS, Driven, columns_of, contents
from tests.support.waiting import eventually

BY_EMAIL = SESSION_FORMS["unique"]
EXPIRING = SESSION_FORMS["expiring"]
LATER, LATER_MS = "2999-01-01T00:00:00Z", 32_472_144_000_000


def owners(rig):
    return {key.removeprefix("items:"): int(fields["id"]) for key, fields in contents(rig).items()}


def soon(rig):
    """A time that comes while the test waits for it."""
    seconds, microseconds = rig.cache.time()
    return datetime.fromtimestamp(seconds + microseconds / 1e6 + 0.3, UTC).isoformat()


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([(1, "b"), (2, "a")], {"a": 2, "b": 1}),
        ([(1, "spare"), (2, "a"), (1, "b")], {"a": 2, "b": 1}),
        ([(2, "a"), (1, "a"), (1, "b")], {"a": 2, "b": 1}),  # a deferred constraint allows these two
        ([(2, "a"), (2, "b")], {"a": 1, "b": 2}),
        ([(1, None), (2, "a")], {"a": 2}),
    ],
)
def test_rows_that_hold_a_key_in_turn_end_right_in_every_order(any_rig, steps, expected):
    items = Driven(any_rig, BY_EMAIL, SESSIONS)
    workers = [items.view, items.sink.view("items")]
    for order in itertools.permutations(range(len(steps))):
        items.apply(items.put(id=1, email="a"), items.put(id=2, email="b"))
        changes = [items.put(id=row, email=email) for row, email in steps]
        for number in order:
            items.view = workers[steps[number][0] - 1]
            assert items.apply(changes[number]) == []
            assert all(fields["email"] == key[6:] for key, fields in contents(any_rig).items())
        assert owners(any_rig) == expected
    items.apply(*items.topic)
    assert (owners(any_rig), items.drift()) == (expected, {})


def test_key_that_several_rows_make_is_withheld_and_reported_until_one_is_left(any_rig, monkeypatch):
    items = Driven(any_rig, BY_EMAIL, SESSIONS)
    items.apply(*(items.put(id=row, email="a", price="1") for row in (1, 2, 3)), items.put(id=4, email="b"))
    [(name, item)] = items.drift().items()
    assert (owners(any_rig), name) == ({"b": 4}, items.key("items:a"))
    assert json.loads(item.content) == {"(key)": "is withheld, since several rows make it"}
    assert items.view.problem(items.generation) is None  # it may be a swap that has half arrived
    any_rig.cache.hincrby(items.books("contested", name.encode()), name, -60)
    items.apply(items.put(id=2, email="a", price="2"), items.delete(id=3), items.put(id=1, email="a"))
    assert "1 key" in items.view.problem(items.generation).problem
    items.apply(items.put(id=1, email="c"))
    assert contents(any_rig)["items:a"] == {"id": "2", "email": "a", "price": "2"}
    assert (items.drift(), items.view.problem(items.generation)) == ({}, None)


def test_wait_is_held_up_by_a_key_that_is_withheld_for_now_and_not_by_a_later_one(any_rig):
    items = Driven(any_rig, BY_EMAIL, SESSIONS)
    items.apply(items.put(id=1, email="a"), items.put(id=2, email="a"))
    with pytest.raises(TransientError, match="withheld for now"):
        items.view.confirm(items.generation)
    items.apply(items.put(id=1, email="b"), items.put(id=3, email="b"))
    later = items.key("items:b")
    any_rig.cache.hincrby(items.books("contested", later.encode()), later, 60)
    items.view.confirm(items.generation)


def test_withheld_key_is_reported_after_a_look_that_failed(cluster_rig, monkeypatch):
    items, name = Driven(cluster_rig, BY_EMAIL, SESSIONS), f"{cluster_rig.name}:items:a"
    items.apply(items.put(id=1, email="a"), items.put(id=2, email="a"))
    cluster_rig.cache.hset(items.books("contested", name.encode()), name, 0)

    def fail(*_):
        monkeypatch.undo()
        raise TransientError("No answer.")

    monkeypatch.setattr(RedisDeployment, "key_pages", fail)
    with pytest.raises(TransientError):
        items.view.problem(items.generation)
    assert items.view.problem(items.generation)


def test_unique_key_is_not_taken_from_the_application(rig):
    items = Driven(rig, BY_EMAIL, SESSIONS)
    rig.cache.hset(items.key("items:b"), "id", 9)
    items.apply(items.put(id=1, email="a"))
    [rejection] = items.apply(items.put(id=1, email="b"))
    items.apply(items.delete(id=1))
    assert ("adopt: true" in rejection.reason, owners(rig)) == (True, {"b": 9})


@pytest.mark.parametrize("remedy", ["withdraw", "rebuild"])
def test_row_whose_delete_was_missed_gives_its_key_to_the_true_one(any_rig, remedy):
    items = Driven(any_rig, BY_EMAIL, SESSIONS)
    items.apply(items.put(id=1, email="a"))
    items.delete(id=1)
    items.apply(items.put(id=2, email="a"))
    if remedy == "withdraw":
        items.inspector().withdraw(items.drift(), 2)
    else:
        del items.topic[:2]
        items.rebuild()
    assert owners(any_rig) == {"a": 2}


def test_delete_that_was_pushed_ahead_is_lowered_though_no_key_names_its_row(any_rig):
    items = Driven(any_rig, BY_EMAIL, SESSIONS)
    items.apply(change := items.put(id=1, email="a"))
    items.apply(replace(change, row=None, version=2**52))
    items.repair()
    assert (owners(any_rig), items.drift()) == ({"a": 1}, {})


@pytest.mark.parametrize(
    ("until", "expected"),
    [
        (LATER, LATER_MS),
        ("2999-01-01T02:00:00.001999+02:00", LATER_MS + 1),
        ("2999-01-01T00:00:00", LATER_MS),
        ("2999-01-01", LATER_MS),
        *((never, -1) for never in (None, "infinity", "+294276-12-31T23:59:59Z")),
        *((past, -2) for past in ("2001-01-01T00:00:00Z", "-infinity", "-0043-03-15")),
    ],
)
def test_key_expires_at_its_columns_time_whatever_it_had_before(rig, until, expected):
    items = Driven(rig, EXPIRING, SESSIONS)
    items.apply(items.put(id=1, until="2998-01-01"))
    items.apply(items.put(id=1, until=until), items.put(id=2, until=until))
    items.apply(*items.topic)
    items.rebuild()
    assert [rig.cache.pexpiretime(items.key(f"items:{row}")) for row in (1, 2)] == [expected] * 2
    assert items.drift() == {}


def test_row_that_has_expired_is_never_written_and_value_that_is_no_time_is_rejected(rig):
    items = Driven(rig, EXPIRING, ViewSchema("items", columns_of(id="integer"), ("id",), open=True))
    rig.cache.set(items.key("items:1"), "theirs")
    [rejection] = items.apply(items.put(id=1, until="2001-01-01"), items.put(id=2, until=4102444800))
    assert (contents(rig), rejection.reason) == ({"items:1": "theirs"}, "Its until is not a date or a timestamp.")
    assert rig.cache.zrange(items.books("deleted"), 0, -1) == ["1"]  # so its bookkeeping goes too


def test_ttl_and_expires_at_end_a_key_at_the_earlier_of_them(rig):
    items = Driven(rig, EXPIRING | {"ttl": "1h"}, SESSIONS)
    items.apply(items.put(id=1, until=LATER), items.put(id=2, until=None), items.put(id=3, until=soon(rig)))
    assert all(3000 < rig.cache.ttl(items.key(f"items:{row}")) <= 3600 for row in (1, 2))
    eventually(lambda: not rig.cache.exists(items.key("items:3")), 10)
    assert items.drift() == {}


def test_expired_row_returns_with_no_replay_and_leaves_its_unique_key_to_another(rig):
    items = Driven(rig, BY_EMAIL | {"expires_at": "until"}, SESSIONS)
    items.apply(items.put(id=1, email="a", until=soon(rig)))
    eventually(lambda: not rig.cache.exists(items.key("items:a")), 10)
    items.apply(*items.topic)
    assert contents(rig) == {}
    items.apply(items.put(id=2, email="a", until=LATER))
    items.apply(items.delete(id=1))
    assert owners(rig) == {"a": 2}
    items.rebuild()
    assert (owners(rig), items.drift()) == ({"a": 2}, {})


def test_verify_finds_an_expiry_that_differs_from_the_source_though_its_column_is_not_stored(rig):
    schema = ViewSchema("items", columns_of(id="integer"), ("id",), unstored=columns_of(until="timestamptz"))
    items = Driven(rig, EXPIRING | {"as": "json"}, schema)
    items.apply(items.put({"until": soon(rig)}, id=0), *(items.put({"until": LATER}, id=row) for row in range(1, 7)))
    eventually(lambda: not rig.cache.exists(items.key("items:0")), 10)
    for row, until in enumerate([LATER, "2998-01-01", None, "2001-01-01"]):  # changes that the view has missed
        items.put({"until": until}, id=row)
    rig.cache.persist(items.key("items:4"))
    rig.cache.expire(items.key("items:5"), 1000)
    assert set(items.drift()) == {items.key(f"items:{row}") for row in range(6)}
    items.repair()
    assert items.drift() == {}
