"""Each shortcut of a scan gives what the careful code does, on random rows and random damage."""

import json
import random
import threading
from contextlib import closing
from itertools import groupby
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from cdc import Change, Item
from cdc.read_ahead import read_ahead
from cdc.rows import KeyText, key_texts
from cdc.schema import ViewSchema
from cdc.spill import spill
from cdc.verify import buckets
from cdc.verify.scan import ExpectedPage, FullScan, Mismatches
from tests.documents.generated import SEEDS
from tests.redis.driven import Driven, columns_of, compact, schema_of
from tests.sinks.direct import Direct

pytestmark = pytest.mark.parametrize("seed", SEEDS)

NEWEST = 100
TEXTS = ["", "a", "null", "1", "é😀", 'a"b', "a\\b", "a:b", "a b\n", "\0", '["a",null]', "sha256:", "x" * 600]
STRINGS = [*map(compact, TEXTS), b'"\\u00e9\\/"']
VALUES = {
    "text": STRINGS,
    "integer": [b"0", b"-7", b"12", b"123456789012345678901234567890"],
    "float": [b"-0", b"0", b"1.50", b"1e+100", b'"NaN"'],
    "decimal": [b'"1.10"', b'"NaN"'],
    "boolean": [b"true", b"false"],
    "timestamptz": [b'"2024-01-02T03:04:05Z"', b'"infinity"'],
    "json": [b'"1"', b"1", b'{"b": 1,"a":[null]}', b'"null"'],
}
ANY_VALUE = [value for values in VALUES.values() for value in values]
COLUMNS = {f"a_{kind}": kind for kind in VALUES}


def as_object(fields):
    return b"{%b}" % b",".join(b"%b:%b" % (compact(name), value) for name, value in fields.items())


def random_change(chance, schema, odd=0.05):
    """An odd row is one that a transform could return: a field is absent, is new, or has another type."""
    kinds = {column.name: column.type.kind for column in schema.columns}
    row = {name: b"null" if chance.random() < 0.2 else chance.choice(VALUES[kind]) for name, kind in kinds.items()}
    key = {name: chance.choice(VALUES[kinds[name]]) for name in schema.key}
    if "id" in key and chance.random() < 0.8:
        key["id"] = (b"%d" if kinds["id"] == "integer" else b'"k%d"') % chance.randrange(1000)
    row |= key
    if chance.random() < odd:
        row[chance.choice([*row, "new"])] = chance.choice([b"null", *ANY_VALUE])
    if chance.random() < odd:
        row = dict(chance.sample(list(row.items()), chance.randrange(2)))
    return Change(as_object(key), 1, as_object(row), schema, 0, 0)


def test_texts_of_many_keys_are_those_of_each(seed):
    chance = random.Random(seed)
    for _ in range(300):
        kinds = {name: chance.choice(list(VALUES)) for name in "ab"[: chance.choice([1, 1, 2])]}
        schema = schema_of(kinds, **kinds)
        keys = [random_change(chance, schema).key for _ in range(3)]
        assert key_texts(keys, list(kinds.values())) == list(map(KeyText(schema), keys))


def random_sides(chance):
    """What should be there, and what is: equal but for a few faults, among them those that a weak sum would miss."""
    ids = [chance.choice(["", "\udcff", "a"]), *map(str, range(chance.randrange(1, 40)))]
    expected = [Item(each, b'{"n":%d}' % chance.randrange(30)) for each in ids]
    found = [replace(each, version=chance.choice([None, 1, NEWEST])) for each in expected]
    for _ in range(chance.choice([0, 1, 1, 3])):
        side, other = chance.choice([expected, found]), Item("stray", chance.choice([b"{}", b""]))
        one, two = (chance.randrange(len(side)) for _ in range(2))
        match chance.randrange(8):
            case 0:
                side[one] = replace(side[one], content=b'{"n":"edited"}')
            case 1:
                side[one], side[two] = replace(side[one], id=side[two].id), replace(side[two], id=side[one].id)
            case 2:
                side.pop(one) if len(side) > 1 else None
            case 3:
                side += [other] * chance.choice([1, 2])
            case 4:
                side.append(side[one])
            case 5:
                side[one] = replace(side[one], expired=True)
            case 6:
                found[0] = replace(found[0], version=NEWEST + 1)
            case 7:
                side[0] = replace(side[0], content=b'{"n":"edited"}')
    chance.shuffle(found)
    return expected, found


def mismatches_of(expected, found, is_fast, on_page=lambda side: None):
    """Each mismatch, with the keys of its rows."""

    def scan_view():
        for at in range(0, len(found), 5):
            on_page("view")
            yield found[at : at + 5]

    def of_page(page):
        on_page("source")
        return ExpectedPage(list(page), list(page.values()), [])

    rows = {b"%d" % number: item for number, item in enumerate(expected)}
    pages = [dict(list(rows.items())[at : at + 7]) for at in range(0, len(rows), 7)]
    inspector = SimpleNamespace(shared=False, scan=scan_view)
    target = SimpleNamespace(timeout=SimpleNamespace(require_time=lambda: None), version_to_judge=lambda _: NEWEST)
    with spill() as database:
        mismatches = Mismatches(database)
        scan = FullScan(database, target, SimpleNamespace(inspector=inspector, of_page=of_page))
        if is_fast:
            scan.read_both_sides(SimpleNamespace(estimate=lambda: 0, scan=lambda: pages), lambda *_: None)
        else:
            scan.add_expected(list(of_page(rows).row_items()))
            scan.add_found(found)
        scan.find_mismatches()
        return {each: mismatches.keys_of(each) for ids in mismatches.unchecked(100) for each in ids}


def ids_with_two_contents(items):
    last = {item.id: item.content for item in items}
    return {item.id for item in items if item.content != last[item.id]}


def test_sums_of_buckets_leave_the_mismatches_that_comparing_each_item_finds(seed, monkeypatch):
    chance, counts = random.Random(seed), set()
    for _ in range(250):
        monkeypatch.setattr(buckets, "BUCKETS", chance.choice([1, 4, 64]))
        sides = random_sides(chance)
        if ids_with_two_contents(sides[0]) & ids_with_two_contents(sides[1]):
            continue  # two rows make one item, which a scan saw as each in turn. A second look accepts either.
        careful = mismatches_of(*sides, is_fast=False)
        assert mismatches_of(*sides, is_fast=True) == careful, sides
        counts.add(len(careful))
    assert counts >= {0, 1, 2}


def test_ids_whose_texts_have_the_same_hash_are_told_apart(seed):
    narrow = "".join(random.Random(seed).choices("abcdefgh", k=4))
    wide = narrow.encode().decode("utf-16")
    assert hash(narrow) == hash(wide)
    one, two = b'{"n":1}', b'{"n":2}'
    assert len(mismatches_of([Item(narrow, one)], [Item(wide, one)], is_fast=True)) == 2
    swapped = [Item(narrow, one), Item(wide, two)], [Item(narrow, two), Item(wide, one)]
    assert len(mismatches_of(*swapped, is_fast=True)) == 2


def test_scan_of_a_view_is_not_kept_open_for_a_slow_source(seed, monkeypatch):
    items = [Item(str(number), b"{}") for number in range(random.Random(seed).randrange(50, 80))]

    def pages_read(seconds_a_page):
        sides = []
        clock = SimpleNamespace(monotonic=lambda: seconds_a_page * sides.count("source"))
        monkeypatch.setattr("cdc.verify.scan.time", clock)
        assert not mismatches_of(items, items, is_fast=True, on_page=sides.append)
        return [side for side, _ in groupby(sides)]

    assert len(pages_read(1)) > 10
    assert pages_read(600) == ["source", "view", "source"]


def damage_redis(items, chance, key):
    raw, books = items.raw, items.books("rows")
    row, text = chance.choice(sorted(raw.hgetall(books).items()))
    garbled = [{"v": "+1"}, {"v": "\u0661"}, {"v": "9" * 30}, {"v": 5}, {"v": "77"}, {"key": "other"}, {"as": "set"}]
    garbled += [{"deadline": "1"}, {"expires": "9" * 15}, {"g": "earlier"}, {"member": "m"}]
    value = chance.choice([b"edited", b"\xff", b"", b"[]", b'{"a":"\xff"}', b'{"a": 1}'])
    field = chance.choice([b"a_text", b"new", b"\xff"])
    chance.choice(
        [
            lambda: raw.pipeline().hset(key, field, value).execute(raise_on_error=False),
            lambda: raw.pipeline().hdel(key, "a_text", "a_float").execute(raise_on_error=False),
            lambda: raw.set(key, value),
            lambda: raw.pipeline().delete(key).rpush(key, "x").execute(),
            lambda: raw.delete(key),
            lambda: raw.expire(key, 1000),
            lambda: raw.copy(key, key + chance.choice([b"0", b"x", b"\\"])),
            lambda: raw.hdel(books, row),
            *[lambda: raw.hset(books, row, json.dumps(json.loads(text) | chance.choice(garbled)))] * 4,
        ]
    )()


@pytest.mark.parametrize("form", ["hash", "json"])
def test_plain_items_of_redis_are_those_that_the_careful_code_reads(rig, form, seed):
    chance = random.Random(seed)
    for number, (template, kinds, is_open) in enumerate(
        [
            ("{id}", {"id": "integer"}, False),
            ("{id}:[é]", {"id": "text"}, True),
            ("{id}", {"id": "json"}, False),
            ("{shop}:{id}", {"id": "integer", "shop": "text"}, False),
        ]
    ):
        schema = ViewSchema("items", columns_of(**kinds, **COLUMNS), tuple(kinds), id=1, open=is_open)
        items = Driven(rig, {"as": form, "key": f"v{number}:{template}"}, schema, pipeline=f"{number}-{rig.name}")
        changes = list({each.key: each for each in (random_change(chance, schema) for _ in range(150))}.values())
        items.apply(*changes)
        fast, careful = items.inspector(), items.inspector()
        careful._plain = None
        unreadable = [replace(changes[0], row=row) for row in (b'{"a_text":"\xff"}', b'{"a_text":"\\ud800"}', b"[]")]
        assert fast.expect(changes + unreadable) == careful.expect(changes + unreadable)
        assert any(fast._plain.expect(changes))

        def assert_same_scan(fast=fast, careful=careful):
            one, other = ({item.id: item for page in each.scan() for item in page} for each in (fast, careful))
            assert one == other

        keys = sorted(items.raw.scan_iter(items.key(f"v{number}:*"), 5000))
        for key in chance.sample(keys, len(keys) // 2):
            damage_redis(items, chance, key)
        assert any(item for page in fast._plain.scan() for item in fast._plain.found(page))
        assert_same_scan()
        items.raw.set(unreadable_key := keys[0].replace(b":v%d:" % number, b":v%d:\xff" % number), "{}", ex=600)
        assert_same_scan()
        items.raw.delete(unreadable_key)
        items.raw.set(items.books("rows"), "of another type")
        assert_same_scan()


def test_plain_documents_are_those_that_the_careful_code_builds(rig, seed):
    chance = random.Random(seed)
    items = Direct(rig, "search", schema_of(id="text", **COLUMNS))
    inspector = items.view.inspect(items.generation, items.schema)
    plain = {name: kind for name, kind in COLUMNS.items() if kind != "json"}
    for number, columns in enumerate([COLUMNS, plain, plain | {"_id": "text"}], 1):
        schema = replace(schema_of(id="text", **columns), id=number)
        for _ in range(60):
            changes = [random_change(chance, schema) for _ in range(2)]
            of_another_schema = replace(changes[0], schema=replace(schema))  # which keeps a page from the shortcut
            assert inspector.expect(changes) == inspector.expect([*changes, of_another_schema])[:-1]


def test_reading_ahead_keeps_order_errors_and_the_end_of_the_scan(seed, monkeypatch):
    monkeypatch.setattr("cdc.read_ahead.CLOSE_SECONDS", 30)
    count, threads, read = random.Random(seed).randrange(3, 9), set(), []

    def pages():
        try:
            for number in range(count):
                threads.add(threading.get_ident())
                read.append(number)
                yield [number]
            raise OSError("cut")
        finally:
            read.append("closed")

    taken = []
    with pytest.raises(OSError, match="cut"):
        taken += (number for [number] in read_ahead(pages()))
    assert (taken, len(threads - {threading.get_ident()})) == (list(range(count)), 1)
    read.clear()
    with closing(read_ahead(scan := pages())) as abandoned:
        next(abandoned)
    assert (read, scan.gi_frame) == ([0, 1, "closed"], None)


def test_leaving_a_scan_does_not_wait_for_a_page_that_never_comes(seed, monkeypatch):
    monkeypatch.setattr("cdc.read_ahead.CLOSE_SECONDS", 0)
    answered, closed = threading.Event(), threading.Event()

    def pages():
        try:
            yield [seed]
            answered.wait(5)
            yield []
        finally:
            closed.set()

    with closing(read_ahead(pages())) as abandoned:
        next(abandoned)
    assert not closed.is_set()
    answered.set()
    assert closed.wait(5)
