"""Redis views in a whole pipeline, with Postgres as the oracle."""

from cdc.dev.servers import Redis
from tests.cache.driven import contents
from tests.support.waiting import eventually

TABLE = """
    CREATE TABLE sales (id int PRIMARY KEY, shop text, price numeric(10,2), weight numeric, at timestamptz, day date);
    INSERT INTO sales SELECT n, 's' || n % 3, n * 1.37, n / 7.0,
        '2024-02-28 23:59:59.000001Z'::timestamptz + n * '1 h'::interval, '1969-12-25'::date + n
        FROM generate_series(1, 20) n;
    INSERT INTO sales VALUES (21, 'odd', NULL, 'NaN', 'infinity', '0044-03-15 BC'),
        (22, 'odd', NULL, 1, '0001-02-29 12:00Z BC', '-infinity'), (23, 's1', -5, NULL, NULL, '20000-02-29')
"""
CHANGES = """
    UPDATE sales SET shop = 's' || (id + length(price::text)) % 4, price = price * 3 WHERE id % 2 = 0 AND id < 20;
    DELETE FROM sales WHERE id = (SELECT min(id) FROM sales);
    INSERT INTO sales SELECT max(id) + 1, 'new', 0.10, 1e-20, now(), now() FROM sales
"""
RANKING = {"from": "sales", "as": "sorted_set", "member": "{id}"}
SUMS = {"count": "n", "sum": {"price": "price", "weight": "weight"}}
VIEWS = {
    "sums": {"from": "sales", "as": "aggregate", "key": "sums:{shop}", **SUMS},
    "at": RANKING | {"key": "at", "score": "at"},
    "day": RANKING | {"key": "day", "score": "day"},
}


def computed(rig):
    sums = "jsonb_build_object('n', count(*)::text, 'price', sum(price)::text, 'weight', sum(weight)::text)"
    keys = dict(rig.sql(f"SELECT 'sums:' || shop, jsonb_strip_nulls({sums}) FROM sales GROUP BY shop"))
    scores = "SELECT id::text, extract(epoch FROM {0})::float8 FROM sales WHERE {0} IS NOT NULL"
    return keys | {column: dict(rig.sql(scores.format(column))) for column in ("at", "day")}


def test_stale_replica_that_takes_the_primarys_address_is_caught_up(make_rig, own_server):
    primary, replica = own_server(Redis), own_server(Redis)
    rig, follower = make_rig(primary), make_rig(replica).cache
    rig.cache.config_set("repl-diskless-sync-delay", 0)
    follower.replicaof("127.0.0.1", primary.port())
    rig.sql(TABLE)
    rig.configure(["sales"], cache=VIEWS)
    rig.start()
    rig.wait()
    stale = computed(rig)
    assert contents(rig) == stale
    rig.cache.set("mark", 1)
    eventually(lambda: follower.info("replication")["master_link_status"] == "up" and follower.get("mark"))
    generation = follower.hget(f"_cdc:{rig.name}:cache:sums:meta", "generation")

    follower.replicaof("NO", "ONE")
    rig.sql(CHANGES)
    rig.wait()
    assert contents(rig) == computed(rig) != stale

    primary.stop(9)
    follower.config_set("port", primary.port())
    rig.wait()  # with no new change to make the workers look
    assert contents(rig) == computed(rig)
    assert rig.cache.hget(f"_cdc:{rig.name}:cache:sums:meta", "generation") == generation  # not filled anew
    rig.sql(CHANGES)
    rig.wait()
    assert contents(rig) == computed(rig)


def test_verify_repairs_sums_and_rankings_whose_keys_and_bookkeeping_were_damaged(make_rig):
    rig = make_rig()
    rig.sql(TABLE)
    rig.configure(["sales"], cache=VIEWS)
    rig.start()
    rig.wait()
    rig.cache.delete(f"_cdc:{rig.name}:cache:sums:rows", f"_cdc:{rig.name}:cache:at:rows", f"{rig.name}:day")
    rig.cache.hset(f"{rig.name}:sums:stray", "n", 1)
    rig.cache.zadd(f"{rig.name}:at", {"3": 0, "999": 0})
    rig.sql(CHANGES)
    rig.wait()
    done = rig.cdc("verify", "--repair")
    assert contents(rig) == computed(rig), done.stdout + done.stderr
    assert done.returncode == 0, done.stdout + done.stderr
