"""What `cdc verify` reads from an index, and how it mends one."""

import json

import pytest
from msgspec.structs import replace

from cdc import TransientError
from tests.elasticsearch.looking import index_settings, inspector_of, scanned
from tests.sinks.direct import Direct
from tests.sinks.proxy import search_proxy

HIGHEST = 2**63 - 1


def mend(inspector, ids, newest_version=100):
    fetched = {item.id: item for item in inspector.fetch(ids)}
    inspector.mend([(each, fetched.get(each)) for each in ids], newest_version)


def open_searches(items):
    return items.rig.search.indices.stats(index=items.generation.name)["_all"]["total"]["search"]["open_contexts"]


def test_scan_and_fetch_give_the_bytes_that_were_written_from_every_shard(rig):
    items = Direct(rig, "search", settings={"number_of_shards": 3, "refresh_interval": -1, "max_result_window": 50})
    exact = '{"id":0,"doc":{"n": 0.10000000000000000000001, "big":1e400,"s":"é\\u00e9😀"},"f":1.50}'.encode()
    changes = [replace(items.put(7, id=0), row=exact), *(items.put(7, id=n, name="a") for n in range(1, 500))]
    assert items.apply(*changes) == []
    inspector = inspector_of(items)
    expected = {item.id: replace(item, version=7) for item in inspector.expect(changes)}
    assert expected["0"].content == exact
    assert {item.id: item for item in inspector.fetch([*expected, "absent"])} == expected  # before any refresh
    assert scanned(inspector) == expected
    abandoned = inspector.scan()
    next(abandoned)
    assert open_searches(items) == 1
    abandoned.close()
    assert open_searches(items) == 0


def test_scan_is_resumed_at_every_page_holds_no_context_and_ends_under_writes(rig):
    items = Direct(rig, "search", settings={"number_of_shards": 2, "refresh_interval": -1})
    items.apply(*(items.put(1, id=n) for n in range(100)))
    seen, cursor = [], b""
    for version in range(2, 30):
        if (step := next(inspector_of(items).scan_after(cursor, 20), None)) is None:
            break
        page, cursor = step
        seen += [int(item.id) for item in page]
        assert len(page) <= 20 and open_searches(items) == 0
        items.apply(*(items.put(version, id=n) for n in range(50, 100)))
        rig.search.indices.refresh(index=items.generation.name)
    assert step is None and sorted(n for n in seen if n < 50) == list(range(50))
    assert [inspector_of(items).rows_of(each) for each in ("7", '["7","a"]', "sha256:0")] == [["7"], ["7"], None]


def test_resumed_scan_meets_a_document_that_is_written_again_before_each_page(rig):
    items = Direct(rig, "search")
    items.apply(*(items.put(1, id=n) for n in range(50)))
    seen, cursor = set(), b""
    while step := next(inspector_of(items).scan_after(cursor, 20), None):
        page, cursor = step
        seen |= {int(item.id) for item in page}
        rig.search.index(index=items.generation.name, id=49, document={}, refresh=True)
    assert seen == set(range(50))


def test_pages_stay_small_when_documents_suddenly_grow(rig, monkeypatch):
    monkeypatch.setattr("cdc_elasticsearch.index_reader.MAX_PAGE_BYTES", 100_000)
    items = Direct(rig, "search")
    sizes = [1] * 300 + [20_000] * 40 + [300_000] + [1] * 50
    items.apply(*(items.put(1, id=n, other="x" * size) for n, size in enumerate(sizes)))
    inspector = inspector_of(items)
    pages = list(inspector.scan())
    assert sorted(int(item.id) for page in pages for item in page) == list(range(len(sizes)))
    assert all(len(page) == 1 or sum(len(item.content) for item in page) < 100_000 for page in pages)
    assert max(map(len, pages)) > 100
    assert len(list(inspector.fetch([str(n) for n in range(len(sizes))]))) == len(sizes)


def test_index_that_goes_away_in_a_scan_is_an_error_and_not_an_end(rig):
    items = Direct(rig, "search", settings={"max_result_window": 50})  # more pages than are read ahead
    items.apply(*(items.put(1, id=n) for n in range(300)))
    inspector = inspector_of(items)
    pages = inspector.scan()
    next(pages)
    rig.search.indices.close(index=items.generation.name)
    for read in (pages, inspector.fetch(["1"])):
        with pytest.raises(TransientError):
            list(read)


def test_page_with_a_failed_shard_is_an_error(rig):
    with search_proxy(rig) as proxy:
        items = Direct(rig, "search")
        items.apply(items.put(1, id=1))
        failed = {"total": 1, "successful": 0, "failed": 1, "failures": [{"reason": "The node has left."}]}
        proxy.search_answer = json.dumps({"timed_out": False, "_shards": failed, "hits": {"hits": []}}).encode()
        with pytest.raises(TransientError, match="The node has left"):
            scanned(inspector_of(items))


def test_strays_with_odd_ids_and_routings_are_found_and_removed(rig):
    items = Direct(rig, "search", settings={"number_of_shards": 2})
    items.apply(items.put(5, id=1, name="a"))
    places = [{"_id": odd} for odd in ('["1","a"]', "a/b?c#d %2F,*", "é\n", "_search")]
    places += [{"_id": "x", "routing": routing} for routing in ("a", "b", "c", "d", "e")]
    rig.search.bulk(index=items.generation.name, operations=[line for at in places for line in ({"index": at}, {})])
    inspector = inspector_of(items)
    strays = sorted(scanned(inspector).keys() - {"1"})
    assert len(strays) == 6  # "x" once in each shard
    assert [item.id for item in inspector.fetch([*strays, "x"])] == strays
    mend(inspector, strays)
    assert list(scanned(inspector)) == ["1"]


def test_versions_pushed_ahead_are_overcome_in_documents_and_in_deletes(rig):
    items = Direct(rig, "search", settings={"gc_deletes": "20m"})
    ahead = {"index": items.generation.name, "version_type": "external"}
    rig.search.index(id="1", document={"name": "edited"}, version=HIGHEST, **ahead)
    rig.search.index(id="2", document={"name": "stray"}, version=10**17, **ahead)
    rig.search.index(id="3", document={}, version=10**17, **ahead)
    rig.search.delete(id="3", version=HIGHEST, **ahead)
    mend(inspector_of(items), ["1", "2", "3", "4"])
    assert items.rows() == {}
    items.apply(*(items.put(101, id=n) for n in range(1, 5)))
    assert set(items.rows()) == {"1", "2", "3", "4"}
    assert index_settings(items)["index.gc_deletes"] == "20m"


def test_mend_loses_no_write_that_came_after_the_fetch_and_forgets_no_ordinary_delete(rig):
    items = Direct(rig, "search")
    items.apply(items.put(5, id=1, name="old"), items.delete(9, id=3))
    inspector = inspector_of(items)
    [fetched] = inspector.fetch(["1", "2", "3"])
    items.apply(items.put(101, id=1, name="new"), items.put(102, id=2, name="new"))
    inspector.mend([("1", fetched), ("2", None), ("3", None)], 100)
    items.apply(items.put(8, id=3, name="late"))
    assert items.rows() == {"1": {"id": 1, "name": "new"}, "2": {"id": 2, "name": "new"}}


def test_worker_has_deletes_remembered_again_after_a_repair_was_killed(rig, monkeypatch):
    items = Direct(rig, "search")
    rig.search.index(index=items.generation.name, id="1", document={}, version=10**17, version_type="external")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("cdc_elasticsearch.indexes.restore_gc_deletes", lambda *_: exit())
        mend(inspector_of(items), ["1"])
    assert index_settings(items)["index.gc_deletes"] == "-1"
    items.view.generations()
    items.apply(items.delete(9, id=2))
    items.apply(items.put(8, id=2))
    assert items.rows() == {}
