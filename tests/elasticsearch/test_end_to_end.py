"""From Postgres to each kind of search server."""

from tests.elasticsearch.snapshots import repository
from tests.support.rig import in_order
from tests.support.waiting import eventually

TABLE = """
    CREATE TABLE items (id int PRIMARY KEY, tenant text, sold boolean, doc jsonb);
    INSERT INTO items SELECT n, 't' || n % 5, n % 2 = 0, jsonb_build_object('n', n) FROM generate_series(1, 40) n
"""
CHANGES = """
    UPDATE items SET tenant = nullif('t' || id % 3, 't0'), doc = '{"a": [1, "b"]}' WHERE id <= 20;
    DELETE FROM items WHERE id % 7 = 0;
    INSERT INTO items VALUES (41, 'new')
"""


def streaming(rig, **view):
    rig.sql(TABLE)
    rig.configure(["items"], search={"items": {"from": "items", **view}})
    rig.start()
    rig.wait()


def searched(rig):
    hits = rig.search.search(index=f"{rig.name}-items", size=100)["hits"]["hits"]
    return in_order(hit["_source"] for hit in hits)


def live_indexes(rig):
    return list(rig.search.indices.get_alias(index=f"{rig.name}-items", ignore_unavailable=True))


def succeed(rig, *command):
    done = rig.cdc(*command)
    assert done.returncode == 0, done.stdout + done.stderr


def test_routed_view_follows_changes_and_is_repaired_rebuilt_and_rolled_back(rig):
    streaming(rig, routing="tenant", settings={"number_of_shards": 3})
    alias = f"{rig.name}-items"
    rig.search.index(index=alias, id="21", routing="t1", document={"id": 0}, version=10**17, version_type="external")
    rig.search.index(index=alias, id="22", routing="elsewhere", document={"id": 22})
    rig.search.delete(index=alias, id="23", routing="t3", version=10**17, version_type="external")
    succeed(rig, "verify", "--repair")
    assert searched(rig) == rig.table_rows("items")

    succeed(rig, "rebuild", "items")
    rig.sql(CHANGES)
    rig.wait()
    assert (live_indexes(rig), searched(rig)) == ([f"{alias}-cdc-2"], rig.table_rows("items"))
    succeed(rig, "rebuild", "items", "--rollback")
    rig.wait()
    assert (live_indexes(rig), searched(rig)) == ([f"{alias}-cdc-1"], rig.table_rows("items"))


def test_index_restored_from_a_snapshot_ends_equal_to_postgres(rig):
    streaming(rig)
    with repository(rig) as snapshots:
        [index] = live_indexes(rig)
        snapshots.take(index)
        rig.sql(CHANGES)
        rig.wait()
        rig.search.indices.close(index=index)
        snapshots.restore()
    eventually(lambda: live_indexes(rig) != [index])
    rig.wait()
    assert searched(rig) == rig.table_rows("items")
