"""Values that a field would refuse or misread, and indexes whose mappings were chosen otherwise."""

import json

import pytest

from cdc import Column, Schema, Type
from cdc.schema import ViewSchema
from cdc_elasticsearch import mappings
from tests.elasticsearch.looking import found, inspector_of, mapped, scanned
from tests.sinks.direct import Direct, schema_of

ID = Column("id", Type("integer", "integer"))
NO_SCHEMA = ViewSchema("items", (ID,), ("id",), open=True)


def assert_verifies(items, changes):
    inspector = inspector_of(items)
    expected = {item.id: item.content for item in inspector.expect(changes)}
    assert {id: item.content for id, item in scanned(inspector).items()} == expected


def restored(value):
    """The JSON that a document's field stands for, as the manual says."""
    if isinstance(value, list):
        return [restored(each) for each in value]
    if not isinstance(value, dict):
        return value
    if "_json" in value:
        return json.loads("".join(value["_json"]))
    return restored(value["_value"]) if "_value" in value else {key: restored(each) for key, each in value.items()}


def test_no_json_is_refused_or_lost_and_the_rest_of_an_odd_value_is_searchable(rig):
    deep = "🙂" * 9000
    for _ in range(199):
        deep = {"level" * 5: deep}
    odd = [
        *("x" * 40_000, "日" * 8191, "🙂" * 8191, '"\\' * 20_000, ["x" * 40_000], "\0", deep),
        *({"k" * 60_000: 1}, {"a\0": 1}, {"k" * 3900: {"l" * 80: "日" * 8191}}, {"": {".": [[], [1, [None]]]}}),
        *(1, True, [], [[1], {"a": 1}, None], {f"key{n}": n for n in range(11_000)}),
    ]
    values = [*({"color": "red", "odd": each} for each in odd), *odd]
    items = Direct(rig, "search", schema_of(id="integer", doc="json"))
    before = mapped(items)
    changes = [items.put(1, id=n, doc=doc) for n, doc in enumerate(values)]
    assert items.apply(*changes) == []
    assert mapped(items) == before
    assert found(items, query={"term": {"doc.color": "red"}}, sort="id") == [str(n) for n in range(len(odd))]
    rows = items.rows()
    assert [n for n, value in enumerate(values) if restored(rows[str(n)]["doc"]) != value] == []
    assert_verifies(items, changes)


def test_with_no_schema_fractions_count_and_large_integers_stay_exact(rig):
    items = Direct(rig, "search", NO_SCHEMA, mappings={"lines": {"type": "nested"}})
    for n, (price, owner) in enumerate([(10, 2**53), (10.75, 2**53 + 1)]):
        assert items.apply(items.put(1, id=n, price=price, by={"id": owner}, lines=[{"sku": owner}])) == []
    assert found(items, query={"term": {"by.id": 2**53 + 1}}) == ["1"]
    assert found(items, query={"nested": {"path": "lines", "query": {"term": {"lines.sku": 2**53}}}}) == ["0"]
    answer = rig.search.search(index=items.generation.name, aggs={"total": {"sum": {"field": "price"}}})
    assert answer["aggregations"]["total"]["value"] == 20.75
    assert items.view.needs_rebuild(items.generation, NO_SCHEMA) is None


def test_fraction_that_a_transform_puts_into_an_integer_column_is_refused(rig):
    transformed = ViewSchema("items", (ID, Column("cents", ID.type)), ("id",), open=True)
    items = Direct(rig, "search", transformed)
    [rejection] = items.apply(*(items.put(1, id=n, cents=each) for n, each in enumerate([10, 10.75, -3.0, "none"])))
    assert (rejection.change.key, "cents has a fraction" in rejection.reason) == (b'{"id":1}', True)
    assert items.rows().keys() == {"0", "2", "3"}


@pytest.mark.parametrize(
    ("of", "former", "value"),
    [
        (Type("decimal", "numeric(19,0)"), {"type": "double"}, "1"),
        (Type("interval", "interval"), {"type": "keyword"}, "P2D"),
        (Type("json", "jsonb"), {"type": "object", "enabled": False}, [1]),
        (Type("text", "public.citext"), {"type": "text", "fields": {"keyword": {"type": "keyword"}}}, "A"),
        (Type("label", "geometry(Point)"), {"type": "keyword"}, "0101000000000000000000F03F000000000000F03F"),
    ],
    ids=lambda each: each.name if isinstance(each, Type) else "",
)
def test_index_with_a_former_default_keeps_its_form_until_the_rebuild_that_it_needs(
    rig, monkeypatch, of, former, value
):
    schema, field_of = Schema("items", (ID, Column("value", of)), ("id",)), mappings._scalar_field
    with monkeypatch.context() as patch:
        patch.setattr(mappings, "_scalar_field", lambda each, server: former if each == of else field_of(each, server))
        items = Direct(rig, "search", schema)
    change = items.put(1, id=1, value=value)
    assert items.apply(change) == []
    assert items.rows() == {"1": {"id": 1, "value": value}}
    assert_verifies(items, [change])
    assert "needs a rebuild: it maps value as" in items.view.needs_rebuild(items.generation, schema)
    items.create()
    assert items.view.needs_rebuild(items.generation, schema) is None


def test_index_that_maps_new_integers_as_long_needs_a_rebuild(rig, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(mappings._UNDECLARED, "long", "integer")
        items = Direct(rig, "search", NO_SCHEMA)
    assert "drop the fractions" in items.view.needs_rebuild(items.generation, NO_SCHEMA)
