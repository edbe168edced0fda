"""A whole pipeline into a real Redis Cluster, with Postgres as the oracle."""

import itertools
import json

import pytest
from redis.crc import key_slot

from tests.redis.driven import contents
from tests.support.redis_cluster import running_cluster

TABLE = """
    CREATE TABLE sales (id int PRIMARY KEY, code int UNIQUE DEFERRABLE, shop text, price numeric(10,2), until date);
    INSERT INTO sales SELECT n, n, 's' || n % 7, n * 1.25, '2999-01-01' FROM generate_series(1, 60) n
"""
CHANGES = """
    UPDATE sales SET code = 200 - code, shop = 's' || (id + {turn}) % 9, price = price + 1,
           until = CASE WHEN (id + {turn}) % 5 = 0 THEN '2001-01-01'::date END;
    DELETE FROM sales WHERE id = {turn};
    INSERT INTO sales VALUES (1000 + {turn}, 1000 + {turn}, 'new', 0.10)
"""
VIEWS = {
    "code": {"from": "sales", "key": "code:{code}", "columns": ["id"], "expires_at": "until"},
    "row": {"from": "sales", "as": "json", "key": "row:{id}", "columns": ["shop"]},
    "top": {"from": "sales", "as": "sorted_set", "key": "top:{shop}", "member": "{id}", "score": "price"},
    "sum": {"from": "sales", "as": "aggregate", "key": "sum:{shop}", "count": "n", "sum": {"total": "price"}},
}
COMPUTED = """
    SELECT 'code:' || code, jsonb_build_object('id', id::text) FROM sales WHERE until > now() IS NOT FALSE
    UNION ALL SELECT 'row:' || id, to_jsonb('{"shop":"' || shop || '"}') FROM sales
    UNION ALL SELECT 'top:' || shop, jsonb_object_agg(id, price) FROM sales GROUP BY shop
    UNION ALL SELECT 'sum:' || shop, jsonb_build_object('n', count(*)::text, 'total', sum(price)::text)
                FROM sales GROUP BY shop
"""


@pytest.fixture
def cluster():
    with running_cluster(primaries=2, spares=3) as cluster:
        cluster.address = cluster.spares[0].address  # the one node that is never killed
        yield cluster


@pytest.mark.extended
def test_views_stay_exact_through_a_resharding_and_failovers_that_lose_writes(cluster, make_rig):
    rig, turns = make_rig(cluster), itertools.count(1)

    def change():
        rig.sql(CHANGES.format(turn=next(turns)))

    def held():
        with cluster.client(decode_responses=True) as rig.cache:
            return contents(rig)

    def assert_exact():
        rig.wait()
        assert held() == dict(rig.sql(COMPUTED))

    def generations():
        sink = rig.pipeline().sinks["cache"]
        return [sink.view(name).generations() for name in VIEWS]

    def succeeds(*command):
        done = rig.cdc(*command)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    rig.sql(TABLE)
    rig.configure(["sales"], cache=VIEWS)
    running = rig.start()
    assert_exact()
    first = generations()

    for key in ("cache:sum", "cache:code", f"{rig.name}:sum:s1", f"{rig.name}:top:s2", f"{rig.name}:row:50"):
        cluster.move(key_slot(key.encode()), halfway=change)
    cluster.wait_until_agreed()
    assert_exact()

    for primary in list(cluster.primaries):  # so each view loses its home slot once, and other slots once
        replica = cluster.replicate(primary)
        for _ in range(2):
            change()
            assert_exact()
        if primary is cluster.nodes[0]:  # the other failover meets running workers, and no change that makes them look
            running.close()
        with cluster.client() as client:  # so that only the change of primary can tell
            for name in VIEWS:
                client.hdel(f"_cdc:{rig.name}:{{cache:{name}}}:meta", "recent")
        cluster.fail_over(primary, replica)
        if primary is cluster.nodes[0]:
            assert held() != dict(rig.sql(COMPUTED))
            change()  # which a replay folds into the changes that were lost
            running = rig.start()
        assert_exact()
    assert generations() == first  # nothing was rebuilt

    with cluster.client() as client:
        client.hset(f"{rig.name}:sum:s1", "n", 99)
        client.delete(f"{rig.name}:row:50")
    assert [each["ok"] for each in json.loads(rig.cdc("verify", "--json").stdout)["views"]].count(False) == 2
    succeeds("verify", "--repair")
    succeeds("rebuild", "sum")
    assert_exact()

    running.close()
    succeeds("destroy", "--yes", "--views")
    with cluster.client() as client:
        assert list(client.scan_iter()) == []
