"""The default mappings, and a view's own `mappings` and `settings` over them."""

import pytest

from cdc import Column, ConfigError, FatalError, Schema, Type
from cdc.schema import ViewSchema
from tests.elasticsearch.looking import found, index_settings, mapped
from tests.sinks.direct import Direct, schema_of

INTEGER, TEXT, JSON = (Type(kind, kind) for kind in ("integer", "text", "json"))
ANY_JSON = [1, "a", "x" * 40_000, [1, "a", {"b": 1}], {"a": 1}, {"a": {"b": 1}}, {"a": "x"}, {"": 1, "a.": 2}, None]


def records(**fields):
    return Type("array", "", Type("record", "", fields=tuple(Column(*field) for field in fields.items())))


def table(id=1, kind=Schema, **types):
    return kind("items", (Column("id", INTEGER), *(Column(*column) for column in types.items())), ("id",), id=id)


def test_text_is_searchable_and_sortable_and_the_longest_sorts_last(rig):
    items = Direct(rig, "search")
    names = ["c red shoe", "b " + "語" * 8000, "a " + "long " * 20_000 + "shoe", "a Red hat"]
    assert items.apply(*(items.put(1, id=n, name=name) for n, name in enumerate(names))) == []
    assert sorted(found(items, query={"match": {"name": "SHOE"}})) == ["0", "2"]
    assert found(items, sort="name.keyword") == ["3", "1", "0", "2"]


@pytest.mark.parametrize("loose", [False, True], ids=["declared", "open"])
def test_json_neither_clashes_nor_grows_the_mapping_and_other_fields_are_mapped_if_the_schema_is_open(rig, loose):
    declared = table(doc=JSON, lines=records(doc=JSON))
    items = Direct(rig, "search", ViewSchema("items", declared.columns, ("id",), open=loose))
    before = mapped(items)
    values = [*ANY_JSON, {f"key{n}": n for n in range(11_000)}]
    assert items.apply(*(items.put(1, id=n, doc=doc, lines=[{"doc": doc}]) for n, doc in enumerate(values))) == []
    assert mapped(items) == before
    assert [items.rows()[str(n)]["doc"] for n in (1, 3)] == [
        {"_value": "a"},
        [{"_value": 1}, {"_value": "a"}, {"b": 1}],
    ]
    assert items.apply(items.put(2, id=1, new="2020-01-01", n=1), items.put(2, id=2, new="no date", n="many")) == []
    assert found(items, query={"match": {"new": "date"}}) == (["2"] if loose else [])
    if loose:
        assert items.apply(items.put(3, id=1, _id="theirs")) == []
        assert items.rows()["1"] == {"id": 1, "_id_": "theirs"}


def test_deep_records_are_indexed_and_deeper_ones_are_kept(rig):
    shape, value = TEXT, "deepest"
    for depth in range(1, 61):
        shape, value = records(a=shape, level=INTEGER), {"a": value, "level": 61 - depth}
    items = Direct(rig, "search", table(**{".".join("a" * 10): shape}))
    assert items.apply(items.put(1, id=1, **{".".join("a" * 10): value})) == []
    assert found(items, query={"term": {"a." * 48 + "level": 39}}) == ["1"]


def test_own_mappings_are_merged_over_the_defaults(rig):
    own = {
        "lines": {"type": "nested", "properties": {"qty": {"type": "integer"}}},
        "lines.note": {"analyzer": "folded"},
        "code": {"type": "keyword"},
        "stock": {"type": "keyword"},
        "doc": {"properties": {"color": {"type": "keyword"}}},
    }
    analysis = {"analyzer": {"folded": {"tokenizer": "standard", "filter": ["lowercase"]}}}
    settings = {"analysis": analysis, "index": {"number_of_shards": 2}, "index.number_of_replicas": 2}
    schema = table(lines=records(sku=TEXT, qty=INTEGER, note=TEXT), code=TEXT, stock=INTEGER, doc=JSON)
    items = Direct(rig, "search", schema, mappings={"properties": own, "_meta": {"team": "a"}}, settings=settings)
    fields = mapped(items)["properties"]
    assert fields["code"] == fields["stock"] == {"type": "keyword"}
    inner = fields["lines"]["properties"]
    assert (inner["qty"], inner["note"]) == ({"type": "integer"}, inner["sku"] | {"analyzer": "folded"})
    assert mapped(items)["_meta"].keys() == {"team", "headrace"}
    made = index_settings(items)
    assert made["index.number_of_shards"] == made["index.number_of_replicas"] == "2"
    assert made["index.gc_deletes"] == "10m"

    lines = [{"sku": "hat", "qty": 1}, {"sku": "shoe", "qty": 2}]
    assert items.apply(items.put(1, id=1, lines=lines, doc={"color": "red", "other": 1})) == []
    for quantity, expected in ((1, ["1"]), (2, [])):
        line = {"bool": {"must": [{"match": {"lines.sku": "hat"}}, {"term": {"lines.qty": quantity}}]}}
        assert found(items, query={"nested": {"path": "lines", "query": line}}) == expected
    assert found(items, query={"term": {"doc.color": "red"}}) == ["1"]
    assert items.view.needs_rebuild(items.generation, schema) is None


def test_own_mappings_hold_for_columns_that_come_later_or_change_their_type(rig):
    own = {"code": {"type": "keyword"}, "lines": {"type": "nested"}}
    items = Direct(rig, "search", table(plain=INTEGER), mappings=own)
    later = table(2, plain=INTEGER, code=INTEGER, lines=records(qty=INTEGER))
    items.view.follow(items.generation, later)
    fields = mapped(items)["properties"]
    assert (fields["code"], fields["lines"]["type"]) == ({"type": "keyword"}, "nested")
    assert fields["lines"]["properties"]["qty"]["type"] == "long"
    assert items.view.needs_rebuild(items.generation, table(3, code=TEXT)) is None
    assert "maps plain as long" in items.view.needs_rebuild(items.generation, table(3, plain=TEXT))


@pytest.mark.parametrize(
    ("view", "reason"),
    [
        ({"mappings": {"name": {"type": "prose"}}}, r"type \[prose\]"),
        ({"mappings": {"name": {"analyzer": "absent"}}}, r"analyzer \[absent\]"),
        ({"settings": {"shards": 2}}, r"unknown setting \[index.shards\]"),
    ],
)
def test_what_the_server_refuses_is_fatal_with_its_reason(rig, view, reason):
    with pytest.raises(FatalError, match=f"(?s){reason}.*Correct the view's `mappings` or `settings`"):
        Direct(rig, "search", **view)


def test_what_would_break_the_sink_is_refused_in_the_file(make_rig):
    rig = make_rig()
    for view, reason in [
        ({"mappings": {"_source": {"enabled": False}}}, "whole _source"),
        ({"mappings": {"_source": {"excludes": ["name"]}}}, "whole _source"),
        ({"mappings": {"_meta": {"headrace": {}}}}, "its own records"),
        ({"mappings": {"_routing": {"required": True}}}, "routed by its id"),
        ({"mappings": {"properties": {"name": "text"}}}, "the mapping of the field name"),
        ({"mappings": {"name": "text"}}, "the mapping of the field name"),
        ({"mappings": {"properties": ["name"]}}, "keys and values"),
        ({"settings": {"index": {"gc_deletes": "60s"}}}, "5m or more"),
        ({"settings": {"gc_deletes": -1}}, "5m or more"),
        ({"settings": {"index.default_pipeline": "p"}}, "the view's `pipeline`"),
        ({"settings": {"mapping": {"source.mode": "synthetic"}}}, "as it was written"),
        ({"settings": {"codec": "a", "index.codec": "b"}}, "given twice"),
    ]:
        with pytest.raises(ConfigError, match=f"views.items.{next(iter(view))}.*{reason}"):
            Direct(rig, "search", schema_of(id="integer"), **view)
