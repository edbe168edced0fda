"""What every sink owes, whatever order changes reach it in."""

import random

import pytest

from cdc import Origin, TransientError
from tests.sinks.direct import Direct


@pytest.fixture(params=["search", "cache"])
def items(rig, request):
    return Direct(rig, request.param)


def test_duplicated_and_reordered_changes_end_as_the_newest_of_each_key(items):
    chance = random.Random(7)
    history, expected = [], {}
    for version in range(1, 200):
        key = chance.randrange(25)
        if chance.random() < 0.35:
            history.append(items.delete(version, id=key))
            expected.pop(str(key), None)
        else:
            history.append(items.put(version, id=key, name=f"v{version}"))
            expected[str(key)] = {"id": key, "name": f"v{version}"}
    arrivals = chance.sample(history * 2, 2 * len(history))
    for start in range(0, len(arrivals), 20):
        assert items.apply(*arrivals[start : start + 20]) == []
    assert items.rows() == expected


def test_old_write_does_not_undo_a_delete_even_of_a_row_never_seen(items):
    items.apply(items.put(1, id=1, name="old"))
    items.apply(items.delete(3, id=1), items.delete(4, id=2))
    assert items.apply(items.put(2, id=1, name="late"), items.put(3, id=2, name="late")) == []
    assert items.rows() == {}
    items.apply(items.put(5, id=1, name="again"))
    assert items.rows() == {"1": {"id": 1, "name": "again"}}


def test_neighbouring_versions_below_2_to_the_53_are_told_apart(items):
    for version, expected in [(-3, -3), (-2, -2), (-3, -2), (-1, -1), (-2, -1)]:
        items.apply(items.put(2**53 + version, id=1, name=str(version)))
        assert items.rows()["1"]["name"] == str(expected)


def test_batch_past_its_deadline_is_not_sent(items):
    with pytest.raises(TransientError, match="held up for too long"):
        items.apply(items.put(1, id=1, name="old"), seconds_left=-1)
    assert items.rows() == {}


def test_new_generation_drops_rows_that_it_was_not_given_and_shuts_out_the_old_one(items):
    items.apply(items.put(1, id=1, name="kept"), items.put(2, id=2, name="gone"))
    assert set(items.rows()) == {"1", "2"}
    old = items.generation
    items.create(Origin("items", "second", 0))
    items.apply(items.put(1, id=1, name="kept"))
    assert set(items.rows()) == {"1", "2"}

    items.view.activate(items.generation)
    items.view.activate(items.generation)
    assert [(each.id, each.live) for each in items.view.generations()] == [(items.generation.id, True)]
    new, items.generation = items.generation, old
    with pytest.raises(TransientError):
        items.apply(items.put(9, id=3, name="from a worker that missed the switch"))
    items.generation = new
    assert items.rows() == {"1": {"id": 1, "name": "kept"}}


def test_two_workers_that_find_no_generation_make_only_one(items):
    items.view.create(items.generation.origin, items.schema, known=[])
    assert items.view.generations() == [items.generation]
