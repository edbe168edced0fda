"""Stores that refuse, go away or lose their contents under a running pipeline."""

import signal

import pytest

from cdc.dev.servers import Redis
from cdc.errors import FatalError
from tests.elasticsearch.snapshots import repository
from tests.sinks.proxy import search_proxy
from tests.support.waiting import eventually
from tests.worker.items import SEARCH, assert_views_equal_table, cached, logged, searched, streaming, view_status

CHANGES = """
    UPDATE items SET name = name || '!'; DELETE FROM items WHERE id = (SELECT min(id) FROM items);
    INSERT INTO items SELECT max(id) + 1, 'new' FROM items
"""


def assert_wait_gives_up(rig):
    with pytest.raises(FatalError, match="Gave up"):
        rig.wait(1)


def test_blocked_index_is_waited_out_and_holds_up_no_other_view(rig, log):
    streaming(rig, search=SEARCH | {"other": {"from": "items"}}, cache=None)
    rig.search.indices.put_settings(index=f"{rig.name}-items", settings={"blocks.write": True})
    rig.sql(CHANGES)
    eventually(lambda: logged(log, "cluster_block_exception") and "21" in rig.documents("other"))
    assert_wait_gives_up(rig)
    assert view_status(rig, "search").dead_letters == 0
    rig.search.indices.put_settings(index=f"{rig.name}-items", settings={"blocks.write": False})
    assert_views_equal_table(rig)


def test_deleted_index_is_refilled_and_leaves_no_stray(rig):
    streaming(rig, cache=None)
    index = f"{rig.name}-items-cdc-1"
    for changes in (CHANGES, "SELECT"):
        rig.search.indices.delete(index=index)
        rig.sql(changes)
        assert_views_equal_table(rig)
        assert list(rig.search.indices.get_alias(index=f"{rig.name}*")) == [index]


def test_restored_index_serves_until_a_new_generation_is_filled(rig, log):
    running = streaming(rig, cache=None)
    index = f"{rig.name}-items-cdc-1"
    with repository(rig) as snapshots:
        snapshots.take(index)
        rig.sql(CHANGES)
        rig.wait()
        running.stop()
        rig.search.indices.delete(index=index)
        snapshots.restore()
    assert "restored from a backup" in view_status(rig, "search").note
    rig.start()
    assert_views_equal_table(rig)
    assert logged(log, "restored from a backup")
    status = view_status(rig, "search")
    assert (status.generation, status.note) == (f"{rig.name}-items-cdc-2", None)


def test_full_or_flushed_redis_ends_equal(make_rig, own_server, log):
    rig = make_rig(own_server(Redis))
    streaming(rig, search=None)
    rig.cache.config_set("maxmemory", 1)
    rig.sql(CHANGES)
    eventually(lambda: logged(log, "maxmemory"))
    assert_wait_gives_up(rig)
    rig.cache.config_set("maxmemory", 0)
    assert_views_equal_table(rig)

    for changes in (CHANGES, "SELECT"):
        rig.cache.flushall()
        rig.sql(changes)
        assert_views_equal_table(rig)


def test_redis_that_dies_and_returns_with_an_older_dump_is_caught_up(make_rig, own_server, log):
    server = own_server(Redis)
    rig = make_rig(server)
    streaming(rig)
    rig.cache.save()
    rig.sql(CHANGES)
    rig.wait()

    server.stop(signal.SIGKILL)
    server.start()  # with no new change to make the worker look
    rig.wait(30)
    assert cached(rig) == rig.table_rows("items")

    server.stop(signal.SIGKILL)
    rig.sql(CHANGES)
    eventually(lambda: logged(log, "Cannot reach Redis") and searched(rig) == rig.table_rows("items"))
    assert "Cannot reach Redis" in view_status(rig, "cache").problem
    server.start()
    assert_views_equal_table(rig)


def test_elasticsearch_that_goes_away_is_waited_for_and_holds_up_no_other_view(rig, log):
    with search_proxy(rig) as proxy:
        streaming(rig)
        proxy.away = True
        rig.sql(CHANGES)
        eventually(lambda: logged(log, "Cannot reach Elasticsearch") and cached(rig) == rig.table_rows("items"))
        assert_wait_gives_up(rig)
        proxy.away = False
        assert_views_equal_table(rig)
