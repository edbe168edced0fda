"""Views follow changes of their table, and the loss of topics."""

import pytest

from cdc.errors import FatalError
from cdc.kafka import checkpoint
from cdc.operations.rebuild import rebuild
from cdc.reader import writer
from cdc.worker.consumer import ViewConsumer
from cdc.worker.loop import ViewWorker
from cdc_elasticsearch.index_mapping import IndexMapping
from cdc_postgres.reader.snapshot import IncrementalSnapshots
from tests.support.waiting import eventually
from tests.worker.items import (
    CACHE,
    SEARCH,
    assert_views_equal_table,
    cached,
    delete_topics,
    logged,
    prepare,
    searched,
    stepped_worker,
    streaming,
    view_status,
)

pytestmark = pytest.mark.early


def hits(rig, **query):
    return rig.search.count(index=f"{rig.name}-items", query=query)["count"]


def rebuild_view(rig, name):
    pipeline = rig.pipeline()
    rebuild(pipeline, pipeline.view(name), lambda *_: None)


def test_added_column_is_mapped_and_searchable_with_no_restart(rig):
    streaming(rig)
    rig.sql("ALTER TABLE items ADD stock int DEFAULT 5; UPDATE items SET stock = 10 WHERE id = 1")
    assert_views_equal_table(rig)
    assert (hits(rig, range={"stock": {"gt": 9}}), hits(rig, term={"stock": 5})) == (1, 19)


def test_retyped_column_that_the_mapping_cannot_follow_is_rebuilt_unless_that_is_manual(rig):
    prepare(rig)
    rig.set_keys(rebuild="manual")
    manual = rig.start()
    rig.wait()
    rig.sql("ALTER TABLE items ALTER name TYPE int USING id")
    with pytest.raises(FatalError, match="needs a rebuild: it maps name as text, and that is now long"):
        rig.wait()
    assert "cdc rebuild search.items" in view_status(rig, "search").problem
    assert view_status(rig, "cache").problem is None
    manual.stop()
    rig.set_keys(rebuild="automatic")
    rig.start()
    assert_views_equal_table(rig)
    assert hits(rig, range={"name": {"gt": 9}}) == 11


def test_column_added_and_retyped_while_the_worker_was_down_needs_no_rebuild(rig):
    streaming(rig, cache=None).stop()
    rig.start("store")
    rig.sql("ALTER TABLE items ADD stock text DEFAULT '5'")
    eventually(lambda: rig.topic_rows("items") == rig.table_rows("items"))
    rig.sql("ALTER TABLE items ALTER stock DROP DEFAULT, ALTER stock TYPE int USING id")
    eventually(lambda: rig.topic_rows("items") == rig.table_rows("items"))
    rig.start("search")
    assert_views_equal_table(rig)


@pytest.mark.parametrize("workers", ["up", "down"])
def test_retyped_and_renamed_key_columns_leave_no_old_row(rig, workers):
    prepare(rig)
    rig.start("store")
    running = rig.start("search", "cache")
    rig.wait()
    if workers == "down":
        running.stop()
    # Half of the new ids are old ones of other rows.
    rig.sql("ALTER TABLE items ALTER id TYPE text USING id + 10")
    if workers == "down":
        eventually(lambda: rig.topic_rows("items") == rig.table_rows("items"))
        running = rig.start("search", "cache")
    assert_views_equal_table(rig)

    if workers == "down":
        running.stop()
    rig.sql("ALTER TABLE items RENAME id TO code; DELETE FROM items WHERE code = '11'")
    if workers == "down":
        eventually(lambda: rig.topic_rows("items") == rig.table_rows("items"))
        running = rig.start("search", "cache")
    with pytest.raises(FatalError, match=r"cache\.items is stopped. The rows have no column 'id'"):
        rig.wait()
    assert searched(rig) == rig.table_rows("items")
    rig.configure(["items"], SEARCH, {"items": CACHE["items"] | {"key": "items:{code}"}})
    rebuild_view(rig, "cache.items")
    assert cached(rig) == rig.table_rows("items")


def test_deleted_topic_heals_and_views_keep_their_rows_until_it_has(rig, monkeypatch, log):
    streaming(rig).stop()
    before = rig.table_rows("items")
    rig.sql("DELETE FROM items WHERE id <= 5")
    reader = rig.start("store")
    eventually(lambda: len(rig.topic_rows("items")) == 15)  # deletes that no view will see
    reader.stop()
    delete_topics(rig, rig.topic("items"))
    with monkeypatch.context() as patch:
        patch.setattr(IncrementalSnapshots, "step", lambda _: False)
        rig.start()
        eventually(lambda: len({entry["view"] for entry in logged(log, "The switch waits")}) == 2, 30)
        assert searched(rig) == cached(rig) == before
    assert_views_equal_table(rig)


@pytest.mark.parametrize(
    "lost", [["public.items"], ["_schemas"], ["_checkpoint"], ["_schemas", "_checkpoint"]], ids=str
)
def test_topic_deleted_under_a_running_pipeline_heals(rig, lost):
    streaming(rig)
    rig.sql("ALTER TABLE items ADD stock int DEFAULT 5")
    rig.wait()
    delete_topics(rig, *(f"{rig.name}.store.{name}" for name in lost))
    rig.sql("ALTER TABLE items ADD sold int DEFAULT 7; DELETE FROM items WHERE id <= 5")
    assert_views_equal_table(rig)
    assert hits(rig, term={"sold": 7}) == 15
    assert len(rig.keys("items:")) == 15


def test_schema_numbers_that_start_again_are_not_taken_for_the_old_ones(rig):
    prepare(rig, search=None, cache={"items": CACHE["items"] | {"as": "hash"}})
    reader = rig.start("store")
    with stepped_worker(rig) as work_until:
        work_until(lambda: len(rig.keys("items:")) == 20)
        reader.stop()
        rig.sql("ALTER TABLE items ADD sold int DEFAULT 7")
        delete_topics(rig, f"{rig.name}.store._schemas", f"{rig.name}.store._checkpoint")
        rig.start("store")
        eventually(lambda: rig.topic_rows("items") == rig.table_rows("items"))
        work_until(lambda: {row.get("sold") for row in rig.keys("items:").values()} == {"7"})


def test_first_schema_is_published_only_once_no_worker_trusts_an_older_id_epoch(rig, monkeypatch):
    for module in (checkpoint, writer):
        monkeypatch.setattr(module, "ID_EPOCH_SECONDS", 5)
    prepare(rig, search=None, cache=None)
    pipeline = rig.pipeline()
    with checkpoint.SchemaTopic(pipeline.kafka, pipeline.internal_topics("store")) as seen:
        assert seen.id_epoch() is None
        rig.start("store")
        eventually(lambda: rig.topic("items") in rig.kafka.list_topics(timeout=20).topics)
        assert seen.id_epoch() is not None


def test_renamed_routing_column_stops_the_view_before_any_document_moves(rig, monkeypatch):
    prepare(rig, search={"items": SEARCH["items"] | {"routing": "name"}}, cache=None)
    rig.start("store")
    with stepped_worker(rig) as work_until:
        work_until(lambda: view_status(rig, "search").lag == 0 and hits(rig, exists={"field": "_routing"}) == 20)
        monkeypatch.setattr(ViewWorker, "_review_generations", lambda _: None)  # the rows come between two reviews
        rig.sql("ALTER TABLE items RENAME name TO title; UPDATE items SET title = 'new'")
        with pytest.raises(FatalError, match=r"is stopped\. `routing` names name"):
            work_until(lambda: hits(rig, exists={"field": "title"}))
        rig.search.indices.refresh(index=f"{rig.name}-items")
        assert hits(rig, exists={"field": "_routing"}) == 20

        monkeypatch.undo()
        monkeypatch.setattr(ViewConsumer, "step", lambda *_: pytest.fail("A stopped view took a batch."))
        with pytest.raises(FatalError, match="is stopped"):
            work_until(lambda: False)


def test_deletes_among_rows_cost_no_requests_after_a_column_was_added(rig, monkeypatch):
    streaming(rig)
    rig.sql("ALTER TABLE items ADD stock int; INSERT INTO items SELECT generate_series(21, 200)")
    rig.wait()
    reads, read = [], IndexMapping.__init__
    monkeypatch.setattr(IndexMapping, "__init__", lambda *given: reads.append(1) or read(*given))
    turns = (
        f"DELETE FROM items WHERE id = {n}; UPDATE items SET stock = 1 WHERE id = {n + 1}" for n in range(21, 200, 2)
    )
    rig.sql(";".join(turns))
    rig.wait()
    assert len(reads) < 10
    assert [row["id"] for row in searched(rig)] == [row["id"] for row in rig.table_rows("items")]
