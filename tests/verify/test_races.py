"""An application, or an operator, acts at the worst moment of a verification."""

import pytest

from cdc.verify import verify
from cdc_postgres import PostgresConnector
from cdc_postgres.verify.tables import TableRows
from tests.support.waiting import eventually
from tests.worker.items import cached, prepare, streaming


@pytest.fixture
def after(monkeypatch):
    """`after("scan", act)` acts whenever verify has read Postgres that way, or only the first `times`."""

    def wrap(method, act, times=100):
        read, left = getattr(TableRows, method), iter(range(times, 0, -1))

        def reading(*arguments):
            yield from read(*arguments)
            if next(left, 0):
                act()

        monkeypatch.setattr(TableRows, method, reading)

    return wrap


@pytest.fixture
def before_barrier(monkeypatch):
    def wrap(act):
        send = PostgresConnector.send_barrier
        monkeypatch.setattr(PostgresConnector, "send_barrier", lambda *arguments: (act(), send(*arguments)))

    return wrap


def write_through(rig, statement):
    rig.sql(statement)
    eventually(lambda: cached(rig) == rig.table_rows("items"))


def verified(rig, view="cache.items"):
    pipeline = rig.pipeline()
    return verify(pipeline, pipeline.view(view))


def test_rows_written_during_every_look_are_judged(rig, after, before_barrier):
    streaming(rig, search=None)

    def write():
        rig.sql("UPDATE items SET name = name || '!' WHERE id = 1")
        write_through(rig, "INSERT INTO items VALUES (100, 'brief') ON CONFLICT DO NOTHING")

    # Each side is read in a state that the other has left.
    after("scan", write)
    after("fetch", write)
    before_barrier(lambda: write_through(rig, "DELETE FROM items WHERE id = 100"))
    report = verified(rig)
    assert (report.ok, report.drifted, report.too_hot) == (True, 0, 0)


def test_view_that_only_lags_is_waited_for(rig, before_barrier):
    prepare(rig, search=None)
    rig.start("store")
    worker = rig.start("cache")
    rig.wait()
    worker.stop()
    rig.sql("UPDATE items SET name = 'new'; DELETE FROM items WHERE id = 1; INSERT INTO items VALUES (21, 'late')")
    started = []
    before_barrier(lambda: started or started.append(rig.start("cache")))
    report = verified(rig)
    assert (report.ok, report.drifted, report.too_hot) == (True, 0, 0)
    assert started


def test_new_column_or_lost_index_in_the_midst_starts_the_comparison_again(rig, after):
    streaming(rig)

    def add_column():
        rig.sql("ALTER TABLE items ADD COLUMN n int DEFAULT 7")
        rig.wait()

    after("scan", add_column, times=1)
    report = verified(rig)
    assert (report.ok, report.rows) == (True, 20), report

    def delete_index():
        [index] = rig.search.indices.get_alias(name=f"{rig.name}-items")
        rig.search.indices.delete(index=index)

    after("scan", delete_index, times=1)
    report = verified(rig, "search.items")
    assert (report.ok, report.rows) == (True, 20), report


def test_first_snapshot_is_waited_for(rig):
    prepare(rig)
    rig.start()
    for view in ("cache.items", "search.items"):
        report = verified(rig, view)
        assert (report.ok, report.rows) == (True, 20), report
