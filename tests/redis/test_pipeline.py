"""Redis views in a whole pipeline, with Postgres as the oracle."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from cdc import Batch, CdcError, Change
from cdc.dev.servers import Redis
from cdc.verify import verify
from tests.redis.driven import compact, contents, schema_of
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
    rig.configure(["sales"], cache={name: view | {"adopt": True} for name, view in VIEWS.items()})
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


def test_repair_removes_rows_that_only_the_bookkeeping_still_has(make_rig):
    rig = make_rig()
    rig.sql(TABLE)
    rig.configure(["sales"], cache={"sums": VIEWS["sums"]})
    rig.start()
    rig.wait()
    pipeline = rig.pipeline()
    view = pipeline.sinks["cache"].view("sums")
    schema = schema_of(id="integer", shop="text", price="decimal")
    rows = {98: compact({"id": 98, "shop": "s1", "price": "1.234"}), 99: compact({"id": 99, "shop": "gone"})}
    gone = [Change(compact({"id": key}), 1, row, schema, 0, 0) for key, row in rows.items()]
    view.apply(view.generations()[0], Batch.out_of_turn(gone, math.inf))  # as if their deletes had been missed
    report = verify(pipeline, pipeline.views[0], repair=True)
    assert (report.ok, report.different, report.extra, report.repaired) == (True, 1, 1, 2), report
    assert contents(rig) == {key: value for key, value in computed(rig).items() if key.startswith("sums:")}


def test_view_stops_and_keeps_its_members_when_a_templated_column_is_renamed(make_rig):
    rig = make_rig()
    rig.sql(TABLE)
    rig.configure(["sales"], cache={"shops": {"from": "sales", "as": "set", "key": "in:{shop}", "member": "{id}"}})
    rig.start()
    rig.wait()
    before = contents(rig)
    rig.sql("ALTER TABLE sales RENAME shop TO store; UPDATE sales SET price = 1")
    with pytest.raises(CdcError, match="no column 'shop'"):
        rig.wait()
    assert contents(rig) == before


def test_column_that_is_not_unique_gives_no_key_and_every_command_says_so(make_rig, monkeypatch):
    rig = make_rig()
    rig.sql(
        "CREATE TABLE users (id int PRIMARY KEY, email text); INSERT INTO users VALUES (1, 'a'), (2, 'a'), (3, 'b')"
    )
    rig.configure(["users"], cache={"user": {"from": "users", "key": "user:{email}", "columns": ["id"]}})
    rig.start()
    monkeypatch.setattr("cdc_redis.contests.LASTING_SECONDS", 2)
    with pytest.raises(CdcError, match="1 key is withheld"):
        rig.wait()
    rig.cache.hset(f"_cdc:{rig.name}:cache:user:contested", f"{rig.name}:user:a", 0)  # as if it had lasted
    assert contents(rig) == {"user:b": {"id": "3"}}
    for command, words in [("status", "Several rows make the same key"), ("verify", "user:a")]:
        done = rig.cdc(command)
        assert (done.returncode, words in " ".join((done.stdout + done.stderr).split())) == (1, True), done
    rig.sql("DELETE FROM users WHERE id = 1")
    rig.wait()
    assert contents(rig) == {"user:a": {"id": "2"}, "user:b": {"id": "3"}}


def reject(row):
    raise ValueError("no good")


def test_applications_keys_survive_and_a_reader_misses_nothing_while_settings_change(make_rig):
    rig = make_rig()
    rig.sql(
        "CREATE TABLE c (id int PRIMARY KEY, a text, b text); INSERT INTO c SELECT generate_series(1, 2000), 'a', 'b'"
    )
    view, keys = {"from": "c", "key": "c:{id}"}, [f"{rig.name}:c:{row}" for row in range(1, 2001)]
    rig.configure(["c"], cache={"c": view})
    rig.cache.hset(theirs := f"{rig.name}:c:0", "by", "them")
    refused = rig.cdc("check")
    assert (refused.returncode, "adopt: true" in refused.stdout + refused.stderr) == (1, True)

    rig.cache.rename(theirs, f"{rig.name}:aside")
    running = rig.start()
    rig.wait()
    rig.cache.rename(f"{rig.name}:aside", theirs)
    repair = rig.cdc("verify", "--repair")
    assert (repair.returncode, "1 extra" in repair.stdout, "adopt: true" in repair.stderr) == (1, True, True)

    def deploy(**settings):
        running.close()
        rig.configure(["c"], cache={"c": view | settings})
        return rig.start()

    done, counts = threading.Event(), set()

    def read():
        while not done.wait(0.01):
            counts.add(rig.cache.exists(*keys))

    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(read)
        try:
            running = deploy(transform="tests.redis.test_pipeline:reject")
            with pytest.raises(CdcError, match="rejects 2,000 of the 2,000"):
                rig.wait()
            running = deploy(columns=["id", "a"])
            rig.wait()
        finally:
            done.set()
    assert (reading.exception(), counts) == (None, {2000})
    assert rig.keys("c:") == {"0": {"by": "them"}} | {str(row): {"id": str(row), "a": "a"} for row in range(1, 2001)}
