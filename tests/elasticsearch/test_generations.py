"""Which index is live, which is the previous one, and which came from a snapshot."""

import pytest

from cdc import FatalError, TransientError
from tests.elasticsearch.snapshots import repository
from tests.sinks.direct import Direct


def roles(items):
    """Each generation's number, with + if it is live and ! if it was restored; then the previous one's."""
    generations = [f"{each.name[-1]}{'+' * each.live}{'!' * each.restored}" for each in items.view.generations()]
    previous = items.view.previous()
    return generations, previous and previous.name[-1]


def rebuild(items):
    items.create()
    items.view.activate(items.generation)


@pytest.fixture
def snapshots(rig):
    with repository(rig) as snapshots:
        yield snapshots


def test_rollback_swaps_the_live_and_the_previous_index_and_drops_an_abandoned_one(rig):
    items = Direct(rig, "search")
    items.apply(items.put(1, id=1))
    items.create()
    items.create()
    assert roles(items) == (["1+", "3"], None)
    items.view.activate(items.generation)
    items.create()
    assert roles(items) == (["3+", "4"], "1")

    items.generation = items.view.previous()
    with pytest.raises(TransientError):
        items.apply(items.delete(2, id=1))
    for _ in range(2):
        items.view.reopen(items.generation)
    assert roles(items) == (["3+", "1"], "1")
    items.apply(items.put(3, id=2))
    for _ in range(2):
        items.view.activate(items.generation)
    assert (roles(items), set(items.rows())) == ((["1+"], "3"), {"1", "2"})

    items.view.reopen(items.view.previous())
    items.create()  # which gives up the rollback, and not its index
    assert roles(items) == (["1+", "4"], "3")
    items.view.activate(items.generation)
    assert roles(items) == (["4+"], "1")
    assert len(rig.search.indices.get_alias(index=f"{rig.name}*")) == 2


@pytest.mark.parametrize("aliases", [True, False], ids=["with aliases", "without"])
@pytest.mark.parametrize("way", ["close", "delete"])
def test_restored_index_is_told_from_the_one_that_we_made(rig, snapshots, way, aliases):
    items = Direct(rig, "search")
    made = items.generation
    snapshots.take(made.name)
    getattr(rig.search.indices, way)(index=made.name)
    snapshots.restore(include_aliases=aliases)
    [restored] = items.view.generations()
    assert (restored.restored, restored.id != made.id) == (True, True)
    items.view.follow(restored, items.schema)
    assert items.view.generations() == [restored]
    rebuild(items)
    assert roles(items)[0] == ["2+"]
    with pytest.raises(FatalError, match="restored from a snapshot"):
        items.view.reopen(restored)


def test_copy_restored_beside_the_live_index_loses_our_aliases_and_is_kept(rig, snapshots):
    items = Direct(rig, "search")
    items.apply(items.put(1, id=1))
    snapshots.take(items.generation.name)
    items.apply(items.delete(2, id=1))
    snapshots.restore(rename_pattern=".+", rename_replacement=f"{rig.name}-copy")
    assert roles(items) == (["y+!", "1"], None)
    items.view.activate(items.generation)
    assert (roles(items), items.rows()) == ((["1+"], None), {})
    items.view.destroy()
    assert rig.search.indices.get_alias(index=f"{rig.name}*").body == {f"{rig.name}-copy": {"aliases": {}}}


def test_any_changed_setting_is_another_definition_and_a_respelling_is_not(rig):
    made = {"settings": {"index": {"refresh_interval": "2s"}}, "mappings": {"name": {"type": "keyword"}}}
    Direct(rig, "search", **made)
    respelt = {"settings": {"refresh_interval": "2s"}, "mappings": {"properties": made["mappings"]}}
    changes = [{"settings": {}}, {"mappings": {}}, {"routing": "id"}, {"pipeline": "p"}, {"where": {"id": 1}}]
    for change in (respelt, *changes):
        [generation] = Direct(rig, "search", create=False, **made | change).view.generations()
        assert generation.as_configured == (change is respelt)
