"""Today's code takes over what a release left in Kafka, Elasticsearch and Redis, and rebuilds only where it must."""

import json

import pytest

from cdc import FatalError
from cdc.operations import dlq
from cdc.verify import verify
from tests.formats.stored import FIXTURES, restore


def generations(pipeline):
    found = {plan.label: pipeline.sinks[plan.sink].view(plan.name).generations() for plan in pipeline.views}
    return {label: [(each.id, each.live, each.as_configured) for each in listed] for label, listed in found.items()}


def shape_of(value):
    return {key: shape_of(each) for key, each in value.items()} if isinstance(value, dict) else type(value)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("shop-*.json")), ids=lambda path: path.stem)
def test_pipeline_goes_on_from_what_was_stored(make_rig, path):
    rig = make_rig(search="elasticsearch")
    stored = restore(rig, path)
    pipeline = rig.pipeline()
    before = generations(pipeline)
    assert all([each[1:] for each in listed] == [(True, True)] for listed in before.values())
    assert pipeline.sinks["search"].view("products").previous().name == f"{rig.name}-products-cdc-1"
    assert {json.loads(each.letter.key)["id"] for each in dlq.unresolved(pipeline)} == {2, 3}
    assert rig.keys("sum:") == {"1": {"n": "2", "total": "171.00"}, "2": {"n": "3", "total": "91.99"}}

    # Only the stored topic can tell that product 3 is gone, and only the bookkeeping what it had added.
    rig.sql("DELETE FROM products WHERE id = 3; UPDATE notes SET code = '1', body = 'Short'")
    rig.start(accept_new_source=True)  # a slot cannot be restored
    with pytest.raises(FatalError, match=r"^1 dead letter.*outbox was broken"):  # the stored two are cleared
        rig.wait()
    dlq.dismiss(pipeline)
    rig.sql("UPDATE products SET brand_id = 2, price = 100 WHERE id = 6")
    rig.wait()

    after = generations(pipeline)
    assert [label for label in before if after[label] != before[label]] == [
        "search.products"
    ]  # its jsonb was unindexed
    assert rig.search.count(index=f"{rig.name}-products", query={"term": {"details.size": "1.50"}})["count"] == 3
    assert rig.keys("sum:") == {"1": {"n": "1", "total": "41.00"}, "2": {"n": "3", "total": "161.24"}}
    assert dlq.unresolved(pipeline) == []
    assert [report for plan in pipeline.views if not (report := verify(pipeline, plan)).ok] == []

    # Others' consumers read events too: a new one has every field of an old one, and a row keeps its values.
    old = [json.loads(each["value"]) for each in stored["topics"][rig.topic("products")]["records"] if each["value"]]
    new = [event for event in rig.events("products") if event["version"] > max(each["version"] for each in old)]
    [old_row], [new_row] = (
        [e["after"] for e in each if e["op"] == "r" and e["after"]["id"] == 4] for each in (old, new)
    )
    assert new_row == old_row
    old_update, new_update = (next(event for event in each if event["op"] == "u") for each in (old, new))
    assert old_update.keys() <= new_update.keys()
    assert shape_of(old_update["source"]).items() <= shape_of(new_update["source"]).items()
