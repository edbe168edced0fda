"""Seeded histories for each form of view, against a plain model."""

import json
import random
from collections import defaultdict
from decimal import Decimal, localcontext

import pytest

from tests.redis.driven import FORMS, Driven, contents

SHOPS = ["a", "b c", "größe", "x:y", None]
ROWS = 25


def price(chance):
    if chance.random() < 0.15:
        return chance.choice([None, None, None, "NaN", "Infinity", "-Infinity"])
    whole, decimals = chance.choice([1, 3, 14, 40]), chance.choice([0, 2, 2, 13, 30])
    digits = "".join(chance.choices(chance.choice(["0123456789", "9", "09"]), k=whole + decimals))
    return format(Decimal(f"{chance.choice('+-')}{digits}e-{decimals}"), "f")


def history(items, chance, length):
    for _ in range(length):
        row = chance.randrange(ROWS)
        deleted = chance.random() < 0.25
        yield items.delete(id=row) if deleted else items.put(id=row, shop=chance.choice(SHOPS), price=price(chance))


def totals(rows):
    amounts = [Decimal(row["price"]) for row in rows if row["price"]]
    with localcontext(prec=200, traps=[]):
        return {"n": str(len(rows))} | ({"total": format(sum(amounts), "f")} if amounts else {})


def model(form, items):
    changes = [change for change in items.table.values() if change.row]
    if form == "json":
        return {f"items:{json.loads(change.key)['id']}": change.row.decode() for change in changes}
    rows = [row for change in changes if (row := json.loads(change.row))["shop"]]
    if form == "hash":
        return {
            "items:{}:{}".format(row["shop"].replace(":", r"\:"), row["id"]): {
                k: str(v) for k, v in row.items() if v is not None
            }
            for row in rows
        }
    groups = defaultdict(list)
    for row in rows:
        if form != "sorted_set" or row["price"] not in (None, "NaN"):
            groups[f"items:{row['shop']}"].append(row)
    summarise = {
        "set": lambda rows: {str(row["id"]) for row in rows},
        "sorted_set": lambda rows: {str(row["id"]): float(row["price"]) for row in rows},
        "aggregate": totals,
    }[form]
    return {key: summarise(rows) for key, rows in groups.items()}


def damage(items, chance):
    """Something that a person could do, to the users' keys or the bookkeeping."""
    raw, rows = items.raw, items.books("rows")
    key = chance.choice(sorted(raw.scan_iter(items.key("*"), count=5000)))
    row = chance.choice(sorted(raw.hkeys(rows)) if raw.type(rows) == b"hash" else [None])
    edits = {
        b"hash": lambda: raw.hset(key, chance.choice(["total", "price", b"\xff"]), "garbled"),
        b"string": lambda: raw.set(key, chance.choice(['{"id":0}', "[", b'{"id":"\xff"}'])),
        b"set": lambda: raw.sadd(key, chance.choice(["junk", "7", b"\xff", ""])),
        b"zset": lambda: raw.zadd(key, {chance.choice([*raw.zrange(key, 0, -1), "junk"]): 5}),
        b"list": lambda: None,
    }
    ledger = items.books(chance.choice(["rows", "deleted", "totals"]))
    chance.choice(
        [
            edits[raw.type(key)],
            edits[raw.type(key)],
            lambda: raw.delete(key),
            lambda: raw.expire(key, 1000),
            lambda: raw.delete(key) and raw.rpush(key, "in the way"),
            lambda: raw.copy(key, key.removesuffix(b"0") + b"99"),  # no integer is written 099
            lambda: row and raw.hdel(rows, row),
            lambda: row and raw.hset(rows, row, chance.choice(["", "7", '{"v":"x"}', '{"v":"1","as":"set"}'])),
            lambda: row and raw.hget(rows, row).startswith(b'{"') and items.edit_entry(row, v=str(2**52)),
            lambda: raw.type(items.books("totals")) == b"hash" and raw.hset(items.books("totals"), key, '{"n":3}'),
            lambda: chance.random() < 0.3 and raw.delete(ledger),
            lambda: chance.random() < 0.3 and raw.set(ledger, "garbled"),
        ]
    )()


@pytest.mark.parametrize("form", FORMS)
def test_duplicated_and_reordered_changes_end_as_the_model(rig, form):
    items, chance = Driven(rig, FORMS[form]), random.Random(1)
    for _ in range(12):
        changes = [*history(items, chance, 40), *chance.sample(items.topic, 30)]
        assert items.apply(*chance.sample(changes, len(changes))) == []
        assert contents(rig) == model(form, items)
        assert items.drift() == {}
    items.apply(*(items.delete(id=row) for row in range(ROWS)))
    assert contents(rig) == {}
    assert not items.raw.exists(items.books("totals"))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("remedy", ["repair", "rebuild"])
def test_damage_by_hand_stops_no_write_and_is_put_right(rig, form, remedy):
    items, chance = Driven(rig, FORMS[form] | {"adopt": True}), random.Random(2)
    for _ in range(15):
        items.apply(*history(items, chance, 30))
        for _ in range(3):
            damage(items, chance)
        items.apply(*history(items, chance, 8))
        if remedy == "rebuild":
            items.rebuild(step=100)
        else:
            items.repair()
        assert contents(rig) == model(form, items)
        assert items.drift() == {}


@pytest.mark.parametrize("form", FORMS)
def test_readers_see_nothing_of_a_rebuild_with_the_same_settings(rig, form):
    items, chance = Driven(rig, FORMS[form]), random.Random(3)
    items.apply(*history(items, chance, 120))
    forgotten = items.raw.zrange(items.books("deleted"), 0, -1)  # as an hour does
    assert items.raw.hdel(items.books("rows"), *forgotten)
    before, seen = contents(rig), []
    items.rebuild(lambda: seen.append(contents(rig)), step=5)
    assert [*seen, contents(rig)] == [before] * 25
    assert not items.raw.exists(items.books("deferred"))


def test_rebuild_changes_each_form_into_the_next(rig):
    items, chance = Driven(rig, FORMS["hash"]), random.Random(4)
    for form in ["set", "aggregate", "sorted_set", "set", "json", "aggregate", "hash"]:
        items.apply(*history(items, chance, 30))
        items.configure(FORMS[form])
        items.rebuild(step=50)
        assert contents(rig) == model(form, items)


@pytest.mark.parametrize("form", FORMS)
def test_destroy_leaves_nothing(rig, form):
    items = Driven(rig, FORMS[form])
    items.apply(*history(items, random.Random(5), 50))
    items.view.destroy()
    assert rig.cache.keys(f"*{rig.name}*") == []
