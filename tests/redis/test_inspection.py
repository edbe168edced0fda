"""What verify is shown of a Redis view, and what a repair may touch."""

import copy
import json

import pytest

from cdc import TransientError
from cdc.dev.servers import Redis
from cdc_redis.bookkeeping import Bookkeeping
from tests.redis.driven import FORMS, ITEMS, ORIGIN, Driven, contents, schema_of

BY_NAME = schema_of(("name",), name="text", note="text")


def found(items):
    """The drift, by ids without the rig's prefix."""
    return {name.partition(":")[2]: item and json.loads(item.content) for name, item in items.drift().items()}


def test_edited_deleted_stray_and_mistyped_keys_are_found(rig):
    items = Driven(rig, {"key": "[a]*?\\:{name}", "adopt": True}, BY_NAME)
    items.apply(
        *(items.put(name=name, note="n") for name in ["right", "edited", "deleted", "list", "binary", "x\\xff"])
    )
    prefix = items.key("[a]*?\\:").encode()
    items.raw.hset(prefix + b"edited", "note", "other")
    items.raw.hset(prefix + b"binary", "note", b"\xff")
    items.raw.delete(prefix + b"deleted", prefix + b"list")
    items.raw.rpush(prefix + b"list", "x")
    items.raw.hset(prefix + b"x\xff", "a", "b")
    assert {name.removeprefix("[a]*?\\\\:"): content for name, content in found(items).items()} == {
        "edited": {"name": "edited", "note": "other"},
        "binary": {"name": "binary", "note (not UTF-8)": r"\xff"},
        "deleted": None,
        "list": {"(type)": "list"},
        r"x\xff": {"a": "b"},
    }
    items.inspector().mend(list(items.drift().items()), len(items.topic))
    assert items.raw.hget(prefix + b"edited", "note") == b"other"  # merely wrong, so it waits for the refresh
    items.repair()
    assert items.drift() == {}


def test_sets_are_read_member_by_member_in_bounded_pages(rig):
    items = Driven(rig, FORMS["sorted_set"] | {"adopt": True})
    items.apply(*(items.put(id=row, shop="a b", price="1") for row in range(1500)))
    items.raw.zadd(items.key("items:a b"), {"7": 2, "no row": 1})
    items.raw.zrem(items.key("items:a b"), "8")
    assert max(len(page) for page in items.inspector().scan()) <= 500
    assert found(items) == {
        r"items:a\x20b 7": {"score": "2.0"},
        r"items:a\x20b 8": None,
        r"items:a\x20b no row": {"score": "1.0"},
    }


def test_scan_is_resumed_within_a_large_set_and_starts_again_on_another_server(rig, monkeypatch):
    items = Driven(rig, FORMS["sorted_set"])
    items.apply(*(items.put(id=row, shop="large" if row < 1500 else "small", price="1") for row in range(1510)))
    steps = list(items.inspector().scan_after(b"", 200))
    everything = [item.id for page, _ in steps for item in page]
    assert len(set(everything)) == 1510 and max(len(page) for page, _ in steps) <= 200
    assert {row for each in everything for row in items.inspector().rows_of(each)} == set(map(str, range(1510)))

    def after(cursor):
        return {item.id for page, _ in items.inspector().scan_after(cursor, 200) for item in page}

    done = next(n for n in range(len(steps)) if sum(len(page) for page, _ in steps[:n]) > 1200)
    before, cursor = {item.id for page, _ in steps[:done] for item in page}, steps[done - 1][1]
    assert len(before | after(cursor)) == 1510 and len(after(cursor)) < 1000
    monkeypatch.setattr("cdc_redis.deployment.RedisDeployment.cursor_scope", lambda _: "restarted")
    assert len(after(cursor)) == 1510
    items.inspector().mend(list(items.drift().items()), len(items.topic))
    assert items.drift() == {}  # from the bookkeeping alone


@pytest.mark.parametrize("form", FORMS)
def test_version_pushed_ahead_is_shown_and_lowered(rig, form):
    items = Driven(rig, FORMS[form])
    items.apply(items.put(id=1, shop="a:b", price="1"), items.put(id=3, shop="a:b", price="1"), items.delete(id=2))
    items.edit_entry("1", v=str(2**52))
    assert [item.version for item in items.drift().values()] == [2**52]
    items.edit_entry("2", v="9" * 30)
    items.apply(items.put(id=1, shop="a:b", price="2"), items.put(id=2, shop="c", price="3"))
    assert len(items.drift()) == 2
    items.repair()
    assert items.drift() == {}


def test_keys_of_the_application_and_of_other_views_are_left_alone(rig):
    beside = {"reviews": {"key": "product:{id}:reviews"}, "top": FORMS["set"] | {"key": "product:top:{shop}"}}
    items = Driven(rig, {"key": "product:{id}", "adopt": True}, beside=beside)
    assert [items.sink.view(name).check(ITEMS) for name in ("items", "reviews", "top")] == [[], [], []]
    items.apply(items.put(id=1))
    others = dict.fromkeys(["product:count", "product:007", "product:1:reviews", "product:top:a", "product:"], "theirs")
    rig.cache.mset({items.key(key): value for key, value in others.items()})
    assert items.drift() == {}
    items.inspector().mend([(items.key(key), None) for key in others], 1)
    items.rebuild()
    assert contents(rig) == others | {"product:1": {"id": "1"}}


@pytest.mark.parametrize(("ours", "theirs"), [("p:{name}", "p:{name}:x"), ("p:{name}:x", "p:{name}")])
def test_key_that_another_pipeline_could_have_made_is_ours_only_if_we_wrote_it(rig, ours, theirs):
    items = Driven(rig, {"key": ours}, BY_NAME)
    items.apply(items.put(name="mine:x", note="n"))
    items.configure({"key": theirs})
    type(items.sink)(f"other-{rig.name}", "cache", items.sink._settings).view("items").create(ORIGIN, BY_NAME, [])
    items.configure({"key": ours, "adopt": True})
    [mine] = contents(rig)
    rig.cache.set(items.key("p:theirs:x"), "theirs")
    rig.cache.hset(items.key(mine), "note", "edited")
    assert list(found(items).values()) == [{"name": "mine:x", "note": "edited"}]
    items.rebuild()
    assert contents(rig) == {mine: {"name": "mine:x", "note": "n"}, "p:theirs:x": "theirs"}


@pytest.mark.parametrize("form", ["set", "hash"])
def test_views_of_a_sink_that_could_make_the_same_key_are_told_apart_by_type_and_bookkeeping(rig, form):
    wide = {"key": "p:{name}", "adopt": True}
    narrow = {"as": form, "key": "p:{name}:x", "adopt": True} | ({"member": "{note}"} if form == "set" else {})
    items = Driven(rig, narrow, BY_NAME, beside={"wide": wide})
    other = copy.copy(items)
    other.view, other.topic, other.table = items.sink.view("wide"), [], {}
    other.create()
    items.apply(items.put(name="a", note="n"))
    other.apply(other.put(name="a", note="n"), other.put(name="b:x", note="n"))
    right = contents(rig)
    assert (len(right), items.drift(), other.drift()) == (3, {}, {})
    if form == "set":
        rig.cache.sadd(items.key("p:a:x"), "stray")
        rig.cache.sadd(items.key("p:c:x"), "stray")
        assert (set(found(items)), other.drift()) == ({"p:a:x stray", "p:c:x stray"}, {})
    for each in (items, other):
        each.repair()
        each.rebuild()
    assert contents(rig) == right


def test_template_with_no_word_of_its_own_has_only_the_keys_that_it_wrote(make_rig, own_server):
    rig = make_rig(own_server(Redis))
    items = Driven(rig, {"key": "{name}", "adopt": True}, BY_NAME, prefixed=False)
    assert [each.level for each in items.view.check(BY_NAME)] == ["warning"]
    rig.cache.hset("session:7", "user", "ann")
    items.apply(items.put(name="a", note="n"))
    assert items.drift() == {}
    items.rebuild()
    items.configure({"key": "named:{name}"})
    items.rebuild()
    assert set(rig.cache.keys("[^_]*")) == {"session:7", "named:a"}


def test_bookkeeping_is_no_part_of_a_view_whose_template_matches_anything(rig):
    rig.configure(["items"], cache={"items": {"from": "items", "key": "KEY"}})
    rig.file.write_text(rig.file.read_text().replace(f"{rig.name}:KEY", f"{{name}}:{rig.name}:{{note}}"))
    view = rig.pipeline().sinks["cache"].view("items")
    view.create(ORIGIN, BY_NAME, [])
    assert [item for page in view.inspect(view.generations()[0], BY_NAME).scan() for item in page] == []


def test_mend_spares_a_key_that_a_worker_wrote_after_it_was_found_stray(rig):
    items = Driven(rig, FORMS["json"] | {"adopt": True})
    rig.cache.set(items.key("items:1"), "{}")
    drifted = list(items.drift().items())
    items.apply(items.put(id=1))
    items.inspector().mend(drifted, 1)
    assert contents(rig) == {"items:1": '{"id":1}'}


def test_inspector_of_a_replaced_generation_changes_nothing(rig):
    items = Driven(rig, FORMS["json"])
    inspector = items.inspector()
    items.create()
    with pytest.raises(TransientError, match="no longer holds"):
        inspector.mend([(items.key("items:1"), None)], 1)


def test_sums_that_have_lost_their_bookkeeping_are_drift_before_they_go_wrong(rig):
    items = Driven(rig, FORMS["aggregate"])
    items.apply(items.put(id=1, shop="a", price="1"))
    items.raw.delete(items.books("rows"))
    assert found(items) == {"items:a": {"n": "1", "total": "1", "(key)": "lacks bookkeeping"}}


def test_group_that_a_recount_left_short_of_a_row_is_drift_before_it_goes_wrong(rig):
    items = Driven(rig, FORMS["aggregate"])
    items.apply(*(items.put(id=row, shop=shop, price="1") for row, shop in enumerate("aabc")))
    items.raw.hdel(items.books("rows"), "0")
    items.raw.delete(items.key("items:b"))
    items.inspector().mend(list(items.drift().items()), len(items.topic))
    assert found(items) == {"items:a": {"n": "2", "total": "2", "(key)": "lacks bookkeeping"}}


def test_recount_is_exact_while_a_worker_writes_between_its_pages(rig, monkeypatch):
    items, run, pages = Driven(rig, FORMS["aggregate"] | {"adopt": True}), Bookkeeping.run, []
    items.apply(*(items.put(id=row, shop=f"s{row % 3}", price=f"{row}.01") for row in range(1000)))
    items.raw.delete(items.books("totals"))

    def run_and_write(books, script, *arguments):
        answer = run(books, script, *arguments)
        if script == "recount":
            pages.append(turn := len(pages))
            moves = [items.put(id=row, shop=f"s{(row + turn) % 3}", price="0.5") for row in range(turn, 1100, 17)]
            items.apply(*moves, *(items.delete(id=row) for row in range(turn, 1000, 41)))
        return answer

    monkeypatch.setattr(Bookkeeping, "run", run_and_write)
    items.inspector().mend(list(items.drift().items()), 2**52)
    assert len(pages) > 2
    assert items.drift() == {}


@pytest.mark.parametrize("form", FORMS)
def test_row_whose_delete_was_missed_is_withdrawn_and_one_written_since_stays(rig, form):
    items = Driven(rig, FORMS[form])
    old = [items.put(id=row, shop=shop, price="1.5") for row, shop in enumerate("aabc")]
    items.apply(*old)
    items.delete(id=1), items.delete(id=2)
    drifted, version = list(items.drift()), len(items.topic)
    items.apply(items.put(id=0, shop="a", price="2"))
    items.inspector().withdraw(drifted, version)
    items.apply(*old)
    assert drifted
    assert items.drift() == {}


@pytest.mark.parametrize("form", ["hash", "json"])
def test_large_rows_are_read_a_few_at_a_time(rig, form):
    items = Driven(rig, {"as": form, "key": "items:{name}"}, BY_NAME)
    items.apply(*(items.put(name=str(number), note="x" * (1 << 20)) for number in range(10)))
    assert [len(page) for page in items.inspector().scan()] == [4, 4, 2]
    assert items.drift() == {}
