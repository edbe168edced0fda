"""What readers see while a view is rebuilt under other settings. Scripts are atomic, so we look after each one."""

import random

import pytest
from msgspec.structs import replace
from redis.commands.core import Script

from cdc import Origin, TransientError
from cdc.schema import ViewSchema
from cdc_redis.bookkeeping import Bookkeeping
from tests.redis.driven import FORMS, Driven, columns_of, compact, contents, schema_of
from tests.redis.test_histories import history, model

RESHAPED = {"where": {"id": {"gt": -1}}}  # another definition, of the same rows
OPEN = ViewSchema("items", columns_of(id="integer"), ("id",), open=True)
OTHER_TOPIC = Origin("others", "second", 0)


@pytest.fixture
def seen(rig, monkeypatch):
    """The keys after each script. Clear it to start looking."""
    run, states = Script.__call__, []

    def run_and_look(script, keys, arguments):
        answer = run(script, keys, arguments)
        states.append(contents(rig))
        return answer

    monkeypatch.setattr(Script, "__call__", run_and_look)
    return states


def filled(rig, settings, rows=6, schema=OPEN):
    items = Driven(rig, settings, schema)
    items.apply(*(items.put(id=row, shop="ab"[row % 2], price="1", weight="2") for row in range(rows)))
    return items


def left(rig):
    return {key.rpartition(":items:")[2] for key in rig.cache.scan_iter(f"_cdc:{rig.name}:*", count=5000)}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("origin", ["same", "other"])
def test_replay_of_history_under_other_settings_shows_nothing(rig, seen, form, origin):
    items = Driven(rig, FORMS[form])
    items.apply(*history(items, random.Random(6), 120))
    before = contents(rig)
    items.configure(FORMS[form] | RESHAPED)
    if origin == "other":  # whose versions say nothing of the old ones
        items.origin, items.topic = OTHER_TOPIC, [replace(each, version=each.version + 1000) for each in items.topic]
    seen.clear()
    items.rebuild(step=8)
    assert [state for state in seen if state != before] == []
    assert left(rig) <= {"meta", "rows", "deleted", "totals"}
    assert not any("former" in entry for entry in rig.cache.hvals(items.books("rows")))


def test_each_row_is_written_over_its_old_key_and_what_is_left_goes_at_the_end(rig):
    items = filled(rig, {"key": "items:{id}"}, rows=4)
    old, versions = contents(rig), [each.version for each in items.topic]
    items.configure({"key": "items:{id}", "columns": ["id"]})
    items.create()
    narrowed = [replace(each, row=compact({"id": row})) for row, each in enumerate(items.topic)]
    items.apply(narrowed[0], replace(narrowed[1], row=None), replace(narrowed[2], row=None, version=versions[2] + 9))
    assert contents(rig) == {"items:0": {"id": "0"}, "items:1": old["items:1"], "items:3": old["items:3"]}
    assert items.view.count_visible() == 3
    items.view.activate(items.generation)
    assert (contents(rig), items.view.count_visible()) == ({"items:0": {"id": "0"}}, 1)


@pytest.mark.parametrize("form", FORMS)
def test_keys_of_the_old_template_stay_until_the_switch(rig, form):
    items = filled(rig, FORMS[form])
    old = contents(rig)
    items.configure(FORMS[form] | {"key": f"new{FORMS[form]['key']}"})
    items.replay()
    assert contents(rig).items() >= old.items()
    items.view.activate(items.generation)
    assert contents(rig) == {f"new{key}": value for key, value in old.items()}


@pytest.mark.parametrize("adopt", [False, True])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (FORMS["set"], FORMS["sorted_set"]),
        (FORMS["sorted_set"], FORMS["set"]),
        (FORMS["set"], FORMS["aggregate"]),
        (FORMS["aggregate"], FORMS["set"]),
        (FORMS["aggregate"], FORMS["aggregate"] | {"count": "rows", "sum": {"total": "weight"}}),
    ],
)
def test_key_that_many_rows_share_goes_from_all_the_old_to_all_the_new(rig, seen, old, new, adopt):
    items = filled(rig, old, rows=600)  # several pages
    before = contents(rig)
    items.configure(new | {"adopt": adopt})
    seen.clear()
    items.rebuild(step=200)
    after = contents(rig)
    assert (after.keys(), items.drift()) == (before.keys(), {})
    assert after != before
    assert all(state.get(key) in (before[key], after[key]) for state in seen for key in before)


@pytest.mark.parametrize("form", ["json", "sorted_set", "aggregate"])
def test_new_primary_key_may_give_each_row_the_id_of_another(rig, seen, form):
    settings = FORMS[form] | ({"member": "{id}:{rank}"} if "member" in FORMS[form] else {})
    settings |= {"key": "items:{id}:{rank}"} if form == "json" else {}
    kinds = {"id": "integer", "rank": "integer", "shop": "text", "price": "decimal"}
    items = Driven(rig, settings, schema_of(**kinds))
    rows = [{"id": row, "rank": 401 - row, "shop": "a", "price": str(row)} for row in range(400)]  # several pages
    items.apply(*(items.put(**row) for row in rows))
    before = contents(rig)
    items.schema, items.origin = schema_of(("rank",), **kinds), replace(items.origin, key_since=401)
    for row in rows:
        items.put(**row)
    del items.topic[:400]
    seen.clear()
    items.replay(step=200)
    assert (items.view.count_visible(), items.view.count_visible([items.topic[0].key])) == (400, None)
    items.view.activate(items.generation)
    assert [state for state in seen if state != before] == []


def test_row_keeps_its_old_key_until_the_switch_though_it_is_another_rows_new_one(rig, seen):
    items = Driven(rig, {"key": "items:{id}:{rank}"}, OPEN)
    items.apply(items.put(id=1, rank=2), items.put(id=2, rank=1))
    items.configure({"key": "items:{rank}:{id}"})
    seen.clear()
    items.rebuild()
    assert all({value["id"] for value in state.values()} == {"1", "2"} for state in seen)
    assert contents(rig) == {"items:2:1": {"id": "1", "rank": "2"}, "items:1:2": {"id": "2", "rank": "1"}}


@pytest.mark.parametrize("old", FORMS)
@pytest.mark.parametrize("new", ["sorted_set", "aggregate"])
def test_rejected_rows_are_served_as_before_and_the_old_settings_can_be_put_back(rig, seen, old, new):
    items = Driven(rig, FORMS[old], OPEN)
    items.apply(*(items.put(id=row, shop="a", price="1", size="7" if row < 2 else "big") for row in range(5)))
    before = contents(rig)
    items.configure(FORMS[new] | ({"score": "size"} if new == "sorted_set" else {"sum": {"total": "size"}}))
    rejected = [each.change.key for each in items.replay()]
    visible = items.view.count_visible
    assert (len(rejected), visible([*rejected, compact({"id": 99})]), visible()) == (3, 3, 5)
    if old == new == "sorted_set":
        assert contents(rig) == {"items:a": before["items:a"] | {"0": 7, "1": 7}}
    else:
        assert all(state.items() >= before.items() for state in seen[-5:])
    items.configure(FORMS[old])
    seen.clear()
    items.rebuild()
    assert all(len(state.get(key, ())) == len(before[key]) for state in seen for key in before)
    assert (contents(rig), items.drift()) == (before, {})
    assert left(rig) <= {"meta", "rows", "totals"}


def test_served_knows_a_row_by_its_key_whatever_its_types(rig):
    items = Driven(rig, {"key": "items:{a}:{b}"}, schema_of(("a", "b"), a="text", b="json"))
    items.apply(items.put(a="x:y", b="z"), items.put(a="x", b=1), items.delete(a="x", b=2))
    assert [items.view.count_visible([each.key]) for each in items.topic] == [1, 1, 0]
    assert (items.view.count_visible([b"no key"]), items.view.count_visible([])) == (0, 0)


def test_workers_of_the_old_definition_and_of_the_last_release_are_shut_out(rig):
    items, old = filled(rig, FORMS["json"]), Driven(rig, FORMS["json"], create=False)
    old.generation, old.offset, before = items.generation, items.offset, contents(rig)
    items.configure(FORMS["json"] | RESHAPED)
    items.replay()
    with pytest.raises(TransientError, match="no longer holds"):
        old.apply(replace(items.topic[0], row=None, version=99))
    old.view.activate(old.generation)
    assert (contents(rig), [each.as_configured for each in old.view.generations()]) == (before, [False])
    # That release stops at another definition, but would clear the view if it met a state that it does not know.
    assert rig.cache.hmget(items.books("meta"), "definition", "state") == ["", "replaying"]


def test_rebuild_that_the_last_release_left_clearing_is_started_again(rig):
    items = filled(rig, FORMS["json"])
    before = contents(rig)
    rig.cache.hset(items.books("meta"), mapping={"generation": "other", "state": "clearing"})
    assert items.view.generations() == []
    items.rebuild()
    assert contents(rig) == before


@pytest.mark.parametrize("seed", range(3))
def test_any_run_of_unfinished_rebuilds_ends_right_or_is_destroyed_whole(rig, monkeypatch, seed):
    items, chance, run = Driven(rig, FORMS["hash"]), random.Random(seed), Bookkeeping.run
    items.apply(*history(items, chance, 30))

    def run_or_crash(books, script, arguments):
        if chance.random() < 0.2:
            raise InterruptedError
        return run(books, script, arguments)

    for turn in range(25):
        form = chance.choice(list(FORMS))
        items.configure(FORMS[form] | chance.choice([{}, RESHAPED]))
        items.origin = chance.choice([items.origin] * 3 + [replace(items.origin, key_since=turn)])
        list(history(items, chance, 6))
        assert items.replay(step=40) == []
        assert items.apply(*history(items, chance, 4)) == []
        with monkeypatch.context() as patch:
            patch.setattr(Bookkeeping, "run", run_or_crash)
            try:
                items.view.activate(items.generation)
            except InterruptedError:
                if chance.random() < 0.7:
                    continue
        items.view.activate(items.generation)
        assert contents(rig) == model(form, items)
    items.configure(FORMS["set" if form != "set" else "sorted_set"])
    items.replay(step=40)
    items.view.destroy()
    assert list(rig.cache.scan_iter(f"*{rig.name}*", count=5000)) == []
