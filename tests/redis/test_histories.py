"""Seeded histories for each form of view, on a single server and on a cluster, against a plain model."""

import json
import random
from collections import defaultdict
from decimal import Decimal, localcontext

import pytest

from tests.redis.driven import FORMS, ITEMS, SESSION_FORMS, SESSIONS, Driven, compact, contents

SHOPS = ["a", "b c", "größe", "x:y", None]
ROWS = 25
EMAILS = [*(f"{number}@example.com" for number in range(30)), "{a}", "", None]  # so few that rows often share one
PAST = ["2001-01-01T00:00:00Z", "-infinity"]
EXPIRIES = {"2999-01-01T00:00:00Z": 32_472_144_000_000, "2999-01-01T00:00:01.5Z": 32_472_144_001_500}
ALL_FORMS = FORMS | SESSION_FORMS
cluster_if_extended = pytest.mark.parametrize(
    "any_rig",
    ["rig", pytest.param("cluster_rig", marks=pytest.mark.extended)],
    ids=["single", "cluster"],
    indirect=True,
)


def driven(rig, form, **settings):
    return Driven(rig, ALL_FORMS[form] | settings, SESSIONS if form in SESSION_FORMS else ITEMS)


def price(chance):
    if chance.random() < 0.15:
        return chance.choice([None, None, None, "NaN", "Infinity", "-Infinity"])
    whole, decimals = chance.choice([1, 3, 14, 40]), chance.choice([0, 2, 2, 13, 30])
    digits = "".join(chance.choices(chance.choice(["0123456789", "9", "09"]), k=whole + decimals))
    return format(Decimal(f"{chance.choice('+-')}{digits}e-{decimals}"), "f")


def history(items, chance, length):
    for _ in range(length):
        row = chance.randrange(ROWS)
        if chance.random() < 0.25:
            yield items.delete(id=row)
        elif items.schema is SESSIONS:
            until = chance.choice([*PAST, *EXPIRIES, *EXPIRIES, "infinity", None])
            yield items.put(id=row, email=chance.choice(EMAILS), price=price(chance), until=until)
        else:
            yield items.put(id=row, shop=chance.choice(SHOPS), price=price(chance))


def totals(rows):
    amounts = [Decimal(row["price"]) for row in rows if row["price"]]
    with localcontext(prec=200, traps=[]):
        return {"n": str(len(rows))} | ({"total": format(sum(amounts), "f")} if amounts else {})


def makers(form, items):
    """The rows that make each key of a view of sessions."""
    settings, found = SESSION_FORMS[form], defaultdict(list)
    for row in (json.loads(change.row) for change in items.table.values() if change.row):
        if (form == "expiring" or row["email"] is not None) and not ("expires_at" in settings and row["until"] in PAST):
            found[settings["key"].format(**row)].append(row)
    return found


def assert_as_the_model(rig, form, items):
    """A key that several rows make is absent, and it is all that verify reports."""
    assert contents(rig) == model(form, items)
    made = makers(form, items) if form in SESSION_FORMS else {}
    assert set(items.drift()) == {items.key(key) for key, rows in made.items() if len(rows) > 1}
    if "expires_at" in ALL_FORMS[form]:
        expiries = {key: EXPIRIES.get(rows[0]["until"], -1) for key, rows in made.items() if len(rows) == 1}
        assert {key: rig.cache.pexpiretime(items.key(key)) for key in expiries} == expiries


def model(form, items):
    if form in SESSION_FORMS:
        rows = {key: rows[0] for key, rows in makers(form, items).items() if len(rows) == 1}
        if SESSION_FORMS[form]["as"] == "json":
            return {key: compact(row).decode() for key, row in rows.items()}
        return {key: {k: str(v) for k, v in row.items() if v is not None} for key, row in rows.items()}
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
    raw = items.raw
    key = chance.choice(sorted(raw.scan_iter(items.key("*"), count=5000)))
    rows, totals = items.books("rows", key), items.books("totals", key)
    row = chance.choice(sorted(raw.hkeys(rows)) if raw.type(rows) == b"hash" else [None])
    edits = {
        b"hash": lambda: raw.hset(key, chance.choice(["total", "price", b"\xff"]), "garbled"),
        b"string": lambda: raw.set(key, chance.choice(['{"id":0}', "[", b'{"id":"\xff"}'])),
        b"set": lambda: raw.sadd(key, chance.choice(["junk", "7", b"\xff", ""])),
        b"zset": lambda: raw.zadd(key, {chance.choice([*raw.zrange(key, 0, -1), "junk"]): 5}),
        b"list": lambda: None,
    }
    ledger = items.books(chance.choice(["rows", "deleted", "totals", "owners", "contested"]), key)
    chance.choice(
        [
            edits[raw.type(key)],
            edits[raw.type(key)],
            lambda: raw.delete(key),
            lambda: raw.expire(key, 1000),
            lambda: raw.delete(key) and raw.rpush(key, "in the way"),
            lambda: raw.restore(key.removesuffix(b"0") + b"99", 0, raw.dump(key), replace=True),  # not 099
            lambda: row and raw.hdel(rows, row),
            lambda: row and raw.hset(rows, row, chance.choice(["", "7", '{"v":"x"}', '{"v":"1","as":"set"}'])),
            lambda: row and raw.hget(rows, row).startswith(b'{"') and items.edit_entry(row, key, v=str(2**52)),
            lambda: raw.type(totals) == b"hash" and raw.hset(totals, key, '{"n":3}'),
            lambda: chance.random() < 0.3 and raw.delete(ledger),
            lambda: chance.random() < 0.3 and raw.set(ledger, "garbled"),
        ]
    )()


@pytest.mark.parametrize("form", ALL_FORMS)
def test_duplicated_and_reordered_changes_end_as_the_model(any_rig, form):
    items, chance = driven(any_rig, form), random.Random(1)
    for _ in range(12):
        changes = [*history(items, chance, 40), *chance.sample(items.topic, 30)]
        assert items.apply(*chance.sample(changes, len(changes))) == []
        assert_as_the_model(any_rig, form, items)
    items.apply(*(items.delete(id=row) for row in range(ROWS)))
    assert contents(any_rig) == {}
    assert items.all_books("totals", "owners", "contested") == []


@pytest.mark.parametrize("form", ALL_FORMS)
@pytest.mark.parametrize("remedy", ["repair", "rebuild"])
@cluster_if_extended
def test_damage_by_hand_stops_no_write_and_is_put_right(any_rig, form, remedy):
    items, chance = driven(any_rig, form, adopt=True), random.Random(2)
    for _ in range(5 if hasattr(any_rig, "cluster") else 15):
        items.apply(*history(items, chance, 30))
        for _ in range(3):
            damage(items, chance)
        items.apply(*history(items, chance, 8))
        if remedy == "rebuild":
            items.rebuild(step=100)
        else:
            items.repair()
        assert_as_the_model(any_rig, form, items)


@pytest.mark.parametrize("form", ALL_FORMS)
@cluster_if_extended
def test_readers_see_nothing_of_a_rebuild_with_the_same_settings(any_rig, form):
    items, chance, raw = driven(any_rig, form), random.Random(3), any_rig.cache
    items.apply(*history(items, chance, 120))
    for deleted in items.all_books("deleted"):  # as an hour does
        assert raw.hdel(deleted.replace(":deleted", ":rows"), *raw.zrange(deleted, 0, -1))
    before, seen = contents(any_rig), []
    items.rebuild(lambda: seen.append(contents(any_rig)), step=5)
    assert [*seen, contents(any_rig)] == [before] * 25
    assert items.all_books("deferred") == []


def test_rebuild_changes_each_form_into_the_next(any_rig):
    items, chance = driven(any_rig, "hash"), random.Random(4)
    for form in ["set", "aggregate", "sorted_set", "set", "json", "aggregate", "hash"]:
        items.apply(*history(items, chance, 30))
        items.configure(FORMS[form])
        items.rebuild(step=50)
        assert contents(any_rig) == model(form, items)


def test_rebuild_gives_and_takes_a_unique_key_and_an_expiry(any_rig):
    items, chance = driven(any_rig, "expiring"), random.Random(4)
    for form in ["unique", "unique_expiring", "unique", "expiring"]:
        items.apply(*history(items, chance, 30))
        items.configure(SESSION_FORMS[form])
        items.replay(step=50)
        assert items.apply(*history(items, chance, 10)) == []
        items.view.activate(items.generation)
        assert_as_the_model(any_rig, form, items)
    assert items.all_books("owners", "contested", "former") == []


@pytest.mark.parametrize("form", ALL_FORMS)
def test_destroy_leaves_nothing(any_rig, form):
    items = driven(any_rig, form)
    items.apply(*history(items, random.Random(5), 50))
    items.view.destroy()
    assert list(any_rig.cache.scan_iter(f"*{any_rig.name}*", count=5000)) == []
