"""A view overwrites and deletes only what it wrote, unless it adopts the rest."""

import pytest

from cdc import FatalError, Orphan
from cdc.dev.servers import Redis
from cdc_redis.bookkeeping import Bookkeeping
from tests.formats.stored import FIXTURES, restore
from tests.redis.driven import FORMS, ITEMS, Driven, contents
from tests.security import manual

ADOPT = {"adopt": True}
HASH = {"key": "items:{id}"}


def other_pipeline(rig, settings, **options):
    return Driven(rig, settings, pipeline=f"other-{rig.name}", **options)


def assert_refused(items, words):
    [finding] = items.view.check(ITEMS)
    assert (finding.level, finding.at, words in str(finding)) == ("error", ("key",), True)
    with pytest.raises(FatalError, match=words):
        items.create()


def plant(items, form, row, shop):
    """The application's own, just where this row would go."""
    cache, key = items.rig.cache, items.key(FORMS[form]["key"].format(id=row, shop=shop))
    if form == "set":
        cache.sadd(key, row)
    elif form == "sorted_set":
        cache.zadd(key, {row: 99})
    elif form == "json":
        cache.set(key, "theirs")
    else:
        cache.hset(key, "by", "them")


@pytest.mark.parametrize("form", FORMS)
def test_view_that_finds_keys_at_its_first_fill_starts_only_if_it_adopts_them(rig, form):
    items = Driven(rig, FORMS[form], create=False)
    plant(items, form, 1, "a"), plant(items, form, 2, "b")
    theirs = contents(rig)
    assert_refused(items, "adopt: true")
    items.view.destroy()
    assert (contents(rig), rig.cache.exists(items.books("meta"))) == (theirs, 0)

    items.configure(FORMS[form] | ADOPT)
    assert items.view.check(ITEMS) == []
    items.create()
    assert items.apply(items.put(id=1, shop="a", price="1")) == []
    assert len(items.drift()) == 1
    items.repair()
    assert (items.drift(), len(contents(rig))) == ({}, 1)
    plant(items, form, 3, "c")
    items.view.destroy()
    assert contents(rig) == {}


def test_adopt_is_no_part_of_the_definition(rig):
    items = Driven(rig, HASH)
    items.configure(HASH | ADOPT)
    assert items.view.generations() == [items.generation]


@pytest.mark.parametrize("form", FORMS)
def test_keys_that_appear_later_are_reported_and_never_touched(rig, form):
    items = Driven(rig, FORMS[form])
    plant(items, form, 2, "b"), plant(items, form, 3, "c")
    rig.cache.rpush(items.key(FORMS[form]["key"].format(id=4, shop="d")), "theirs")
    theirs = contents(rig)
    rejections = items.apply(*(items.put(id=row, shop=" abcd"[row], price="1") for row in (2, 1, 4)))
    assert [(each.change.key, "adopt: true" in each.reason) for each in rejections] == [
        (b'{"id":2}', True),
        (b'{"id":4}', True),
    ]
    items.apply(items.delete(id=2), items.delete(id=4))
    before = contents(rig)
    assert (len(before), len(items.drift())) == (4, 3)
    items.repair()
    items.rebuild()
    items.configure(FORMS[form] | {"where": {"shop": "a"}})
    items.rebuild()
    assert (contents(rig), len(items.drift())) == (before, 3)
    items.view.destroy()
    assert contents(rig) == theirs


def test_repair_mends_a_set_and_leaves_the_member_that_someone_else_added(rig):
    items = Driven(rig, FORMS["set"])
    items.apply(items.put(id=1, shop="a"))
    rig.cache.sadd(items.key("items:a"), "theirs")
    rig.cache.expire(items.key("items:a"), 1000)
    items.repair()
    assert list(items.drift()) == [items.key("items:a theirs")]
    items.view.destroy()
    assert contents(rig) == {"items:a": {"theirs"}}


def test_rebuild_onto_someone_elses_keys_is_refused_and_changes_nothing(rig):
    items = Driven(rig, HASH)
    items.apply(items.put(id=1, shop="a"))
    rig.cache.hset(items.key("users:1"), "by", "them")
    before, meta = contents(rig), rig.cache.hgetall(items.books("meta"))
    items.configure({"key": "users:{id}"})
    assert_refused(items, "did not write")
    assert (contents(rig), rig.cache.hgetall(items.books("meta"))) == (before, meta)


def test_own_keys_are_no_obstacle_to_a_wider_template(rig):
    items = Driven(rig, {"key": "items:all:{id}"})
    items.apply(items.put(id=1, shop="all"), items.put(id=2, shop="b"))
    items.configure(FORMS["hash"])
    items.rebuild()
    assert contents(rig).keys() == {"items:all:1", "items:b:2"}


def test_key_that_appears_in_the_way_during_a_rebuild_stops_the_switch(rig):
    items = Driven(rig, HASH)
    items.put(id=1)
    items.replay()
    rig.cache.set(items.key("items:1"), "theirs")
    with pytest.raises(FatalError, match="someone else wrote"):
        items.view.activate(items.generation)
    assert rig.cache.getdel(items.key("items:1")) == "theirs"
    items.view.activate(items.generation)
    assert contents(rig) == {"items:1": {"id": "1"}}


def test_template_belongs_to_one_pipeline_until_it_has_left_it(rig):
    items = Driven(rig, HASH)
    other = other_pipeline(rig, {"key": "items:{price}", "as": "aggregate", "count": "n"} | ADOPT, create=False)
    assert_refused(other, f"cache.items of the pipeline {rig.name} has the keys")
    items.apply(items.put(id=1))
    other.view.destroy()
    assert contents(rig) == {"items:1": {"id": "1"}}
    items.configure({"key": "moved:{id}"})
    items.replay()
    assert_refused(other, "has the keys")
    items.view.activate(items.generation)
    other.create()


@pytest.mark.parametrize("before", ["claim", "create"])
def test_of_two_pipelines_that_start_together_one_gets_the_template(rig, monkeypatch, before):
    first, second, run = Driven(rig, HASH, create=False), other_pipeline(rig, HASH, create=False), Bookkeeping.run
    refusals = []

    def start(items):
        try:
            items.create()
        except FatalError as refusal:
            refusals.append(refusal)

    def run_after_the_other(books, script, arguments):
        if script == before:
            monkeypatch.undo()
            start(second)
        return run(books, script, arguments)

    monkeypatch.setattr(Bookkeeping, "run", run_after_the_other)
    start(first)
    assert (len(refusals), len(first.view.generations() + second.view.generations())) == (1, 1)


def test_view_waits_for_a_template_that_its_sibling_is_about_to_leave(rig):
    items = Driven(rig, HASH)
    items.apply(items.put(id=1))
    items.configure({"key": "moved:{id}"}, beside={"next": HASH})
    assert [each.level for each in items.sink.view("next").check(ITEMS)] == ["warning"]
    items.rebuild()
    assert items.sink.view("next").check(ITEMS) == []


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("leaving", ["destroy", "rebuild"])
def test_views_that_already_share_a_template_spare_each_others_keys(rig, form, leaving):
    items = Driven(rig, FORMS[form])
    items.apply(items.put(id=1, shop="a", price="1"))
    ours = contents(rig)
    rig.cache.rename(items.books("meta"), items.books("hidden"))  # release 0.1.0 did not look
    other = other_pipeline(rig, FORMS[form] | ADOPT)
    rig.cache.rename(items.books("hidden"), items.books("meta"))
    other.apply(other.put(id=1, shop="a", price="1"), other.put(id=2, shop="b", price="1"))
    if leaving == "destroy":
        other.view.destroy()
    else:
        other.configure(FORMS[form] | {"key": f"new{FORMS[form]['key']}"})
        other.rebuild()
    assert {key: value for key, value in contents(rig).items() if not key.startswith("new")} == ours


def test_privileges_of_the_manual_serve_a_rebuild_and_spare_what_they_cannot_read(make_rig, own_server):
    rig = make_rig(own_server(Redis))
    rig.cache.execute_command(*manual.redis_user("secret"))
    rig.environment["REDIS_URL"] = rig.addresses["REDIS_URL"].replace("//", "//headrace:secret@")
    key = {"key": "shop:{shop}"}
    items = Driven(rig, FORMS["set"] | key, prefixed=False, pipeline="shop")
    items.apply(items.put(id=1, shop="a", price="2"))
    items.configure(FORMS["sorted_set"] | key)
    items.rebuild()
    assert (items.view.count_visible(), items.sink.orphans()) == (1, [])
    rig.cache.copy(items.books("meta"), "_cdc:other:cache:items:meta")
    items.view.destroy()
    assert (set(rig.cache.keys()), rig.cache.zscore("shop:a", "1")) == ({"shop:a", "_cdc:other:cache:items:meta"}, 2)


def test_renamed_view_is_an_orphan_whose_removal_frees_its_template(rig):
    items, other = Driven(rig, HASH), other_pipeline(rig, {"key": "others:{id}"})
    items.apply(items.put(id=1)), other.apply(other.put(id=1))
    rig.cache.hset(items.key("items:2"), "by", "them")
    assert items.sink.orphans() == []
    with pytest.raises(FatalError, match="not an orphan"):
        items.sink.remove(Orphan("items", "", ()))
    rig.configure(["items"], cache={"renamed": {"from": "items", **HASH, **ADOPT}})
    sink = rig.pipeline().sinks["cache"]
    assert sink.orphans() == [Orphan("items", items.key("items:{id}"), (items.generation.origin.topic_id,))]
    assert "destroy --orphans" in sink.view("renamed").check(ITEMS)[0].remedy
    sink.remove(sink.orphans()[0])
    assert (sink.orphans(), sink.view("renamed").check(ITEMS)) == ([], [])
    assert contents(rig).keys() == {"items:2", "others:1"}


def test_views_of_the_last_release_are_found_as_orphans_and_removed_whole(make_rig):
    rig = make_rig(search="elasticsearch")
    restore(rig, FIXTURES / "shop-0.1.0.json")
    stored = {plan.name: plan.shape.key for plan in rig.pipeline().views if plan.sink == "cache"}
    rig.configure(["products"], cache={"only": {"from": "products", "key": "only:{id}"}})
    sink = rig.pipeline().sinks["cache"]
    assert {each.view: each.name for each in sink.orphans()} == stored
    for orphan in sink.orphans():
        sink.remove(orphan)
    assert list(rig.cache.scan_iter(f"*{rig.name}*", count=5000)) == []
