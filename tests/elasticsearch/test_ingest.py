"""Views with an ingest pipeline. The minimal Elasticsearch has one processor, so most of this needs OpenSearch."""

import pytest
from msgspec.structs import replace

from cdc import FatalError
from tests.elasticsearch.looking import contents, found, inspector_of, scanned
from tests.sinks.direct import Direct

needs_processors = pytest.mark.parametrize("search_rig", ["opensearch"], indirect=True)


@pytest.fixture
def define(rig):
    """Sets the processors of the pipeline that `piped` names."""
    yield lambda *processors: rig.search.ingest.put_pipeline(id=f"{rig.name} a/b?", processors=processors)
    rig.search.ingest.delete_pipeline(id=f"{rig.name}*")


def piped(rig, **settings):
    return Direct(rig, "search", pipeline=f"{rig.name} a/b?", **settings)


def test_missing_pipeline_stops_the_view_and_a_failing_processor_rejects_the_row(rig, define):
    items = piped(rig)
    for name in ("a", "too large to be tried out " * 50_000):
        with pytest.raises(FatalError, match=r"cannot run the ingest pipeline .*does not exist"):
            items.apply(items.put(1, id=1, name=name))
    define()
    assert items.apply(items.put(1, id=1, name="a"), items.put(1, id=2, name="b")) == []
    inspector = inspector_of(items)
    assert inspector.expect([items.put(0, id=1, name="a")])[0].content == scanned(inspector)["1"].content

    deep = replace(items.put(1, id=3), row=b'{"id":3,"doc":%b}' % (b"[" * 1100 + b"]" * 1100))
    assert len(items.apply(deep, items.put(1, id=2, name="b"))) == 1

    failing = {"fail": {"message": "No."}} if rig.search_type == "opensearch" else {"set_security_user": {"field": "u"}}
    define(failing)
    [rejection] = items.apply(items.put(2, id=1, name="changed"), items.delete(2, id=2))
    assert rejection.change.key == b'{"id":1}'
    assert items.rows() == {"1": {"id": 1, "name": "a"}}


@needs_processors
def test_each_row_is_enriched_dropped_or_rejected_and_verify_expects_the_same(rig, define):
    items = piped(rig)
    define()
    items.apply(*(items.put(1, id=n, name="old") for n in range(4)))
    define(
        {"drop": {"if": "ctx.name == 'drop'"}},
        {"fail": {"if": "ctx.name == 'fail'", "message": "A bad name."}},
        {"uppercase": {"field": "name", "target_field": "made.loud"}},
        {"set": {"field": "made.at", "value": "{{_ingest.timestamp}}"}},
    )
    changes = [items.put(2, id=n, name=name) for n, name in enumerate(["drop", "fail", "fine", None])]
    failed, null = items.apply(*changes)
    assert ("A bad name." in failed.reason, null.change.key) == (True, b'{"id":3}')
    items.apply(items.put(1, id=0, name="late"))
    assert found(items, query={"match": {"made.loud": "fine"}}) == ["2"]
    inspector = inspector_of(items)
    expected, held = inspector.expect(changes), scanned(inspector)
    assert (expected[0], sorted(held)) == (None, ["1", "2", "3"])
    assert expected[1].content != held["1"].content
    assert expected[2].content == held["2"].content
    assert contents(inspector.fetch(["2"])) == {"2": {"id": 2, "name": "fine", "made": {"loud": "FINE"}}}


@needs_processors
def test_pipeline_that_calls_a_missing_one_rejects_no_row(rig, define):
    items = piped(rig)
    define({"pipeline": {"name": f"{rig.name}-absent", "if": "ctx.id == 2"}})
    with pytest.raises(FatalError, match="non-existent pipeline"):
        items.apply(items.put(1, id=1), items.put(1, id=2))


@needs_processors
@pytest.mark.parametrize(
    ("field", "ids"),
    [*((field, [2]) for field in ("_index", "_id", "_routing")), *((f, [1, 2]) for f in ("_index", "_id", "_version"))],
)
def test_pipeline_that_diverts_documents_stops_the_view(rig, define, field, ids):
    """Before anything is written if it diverts a batch's first row, and otherwise by the server's answer."""
    items = piped(rig)
    value = 77 if field == "_version" else f"{rig.name}-elsewhere"
    define({"set": {"field": field, "value": value, "if": "ctx.id == 2"}})
    with pytest.raises(FatalError, match=f"changes {field},"):
        items.apply(*(items.put(1, id=n) for n in ids))
    assert bool(items.rows()) == (len(ids) > 1)
