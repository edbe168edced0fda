"""`as: invalidate`, on a real Redis."""

import signal
from contextlib import closing

import pytest
from msgspec.structs import replace
from redis.crc import key_slot

from cdc import ChangeEvent, Column, ConfigError, Schema, Type
from cdc.dev.servers import Redis
from cdc.operations.check import check
from cdc.operations.destroy import destroy
from cdc_redis.contributions import KeyTemplate
from cdc_redis.invalidate import keys_of
from tests.stateless.hooks import drop_slot
from tests.support.redis_cluster import running_cluster
from tests.support.waiting import eventually

POSTS = """
    CREATE TABLE posts (id int PRIMARY KEY, slug text, body text);
    INSERT INTO posts SELECT n, 's' || n, '' FROM generate_series(1, 6) n
"""
FULL = "ALTER TABLE posts REPLICA IDENTITY FULL"
PAGES = {"from": "posts", "as": "invalidate", "key": "page:{slug}"}
SLUGS = {"new", "added", *(f"s{n}" for n in range(1, 7))}
SCHEMA = Schema("t", (Column("id", Type("integer", "integer")), Column("slug", Type("text", "text"))), ("id",))
UPDATE = ChangeEvent("", "", "u", b'{"id":1}', b'{"id":1,"slug":"a:b"}', b'{"id":1,"slug":null}', 1, 1, b"{}", SCHEMA)


def fill(rig, prefix="page:", names=SLUGS):
    rig.cache.mset({f"{rig.name}:{prefix}{name}": "cached" for name in names})


def evicted(rig, prefix="page:"):
    gone = SLUGS - rig.keys(prefix).keys()
    fill(rig, prefix)
    return gone


@pytest.mark.parametrize(
    ("template", "event", "keys"),
    [
        ("p:{slug}:{id}", UPDATE, {"p:a:b:1"}),
        ("home", UPDATE, {"home"}),
        ("p:{id}", replace(UPDATE, op="d", before=None, after=None), {"p:1"}),
        ("{slug}", replace(UPDATE, before=b'{"slug":"_cdc:p:cache:v:meta"}'), set()),
    ],
)
def test_keys_are_spelt_as_an_application_would(template, event, keys):
    assert set(keys_of(KeyTemplate(template), event)) == keys


def test_it_may_share_its_keys_with_its_own_kind_only(offline_rig):
    offline_rig.configure(["posts"], cache={"a": PAGES, "b": PAGES})
    offline_rig.pipeline()
    offline_rig.configure(["posts"], cache={"a": PAGES, "b": {"from": "posts", "key": "page:{id}"}})
    with pytest.raises(ConfigError, match="the same keys"):
        offline_rig.pipeline()
    offline_rig.configure(["posts"], cache={"a": PAGES, "b": {"from": "posts", "key": "page:by-id:{id}"}})
    [finding] = offline_rig.pipeline().sinks["cache"].view("a").check(SCHEMA)
    assert "could delete a key of the view b" in finding.problem


def test_old_and_new_keys_are_deleted_beside_a_stored_view_and_through_a_gap(rig):
    rig.sql(POSTS)
    views = {"pages": PAGES, "by_id": {**PAGES, "key": "id:{id}"}, "post": {"from": "posts", "key": "post:{id}"}}
    views["of_document"] = {**PAGES, "from": "article", "key": "article:{slug}"}  # whose events never have `before`
    rig.configure(["posts"], cache=views, documents={"article": {"table": "posts"}})
    [finding] = check(rig.pipeline())
    assert (finding.level, finding.at[-1]) == ("error", "pages")
    assert finding.sql == 'ALTER TABLE "public"."posts" REPLICA IDENTITY FULL;'
    rig.sql(finding.sql)
    fill(rig)
    fill(rig, "article:")
    fill(rig, "id:", range(1, 8))
    assert check(rig.pipeline()) == []
    with closing(rig.start()):
        rig.wait()
        assert evicted(rig) == set()
        rig.sql("""
            UPDATE posts SET slug = 'new' WHERE id = 1; UPDATE posts SET body = 'edited' WHERE id = 2;
            DELETE FROM posts WHERE id = 3; INSERT INTO posts VALUES (7, 'added')
        """)
        rig.wait()
        assert evicted(rig) == evicted(rig, "article:") == {"s1", "new", "s2", "s3", "added"}
        assert rig.keys("id:").keys() == {"4", "5", "6"}
        assert len(rig.keys("post:")) == 6
    drop_slot(rig)
    rig.sql("UPDATE posts SET slug = 's3' WHERE id = 4; DELETE FROM posts WHERE id = 5")
    with closing(rig.start()):
        rig.wait()
    assert evicted(rig) == evicted(rig, "article:") == {"s3", "s4", "s5"}
    assert {key.split(":")[3] for key in rig.cache.scan_iter(f"_cdc:{rig.name}:*")} == {"post"}
    list(destroy(rig.pipeline(), topics=False, views=True))
    assert evicted(rig) == set()


def test_keys_that_a_restart_brings_back_are_deleted_again(make_rig, own_server):
    rig = make_rig(server := own_server(Redis))
    rig.sql(f"{POSTS}; {FULL}")
    rig.cache.config_set("maxmemory-policy", "allkeys-lru")  # as in most caches
    rig.configure(["posts"], cache={"pages": PAGES})
    assert check(rig.pipeline()) == []
    fill(rig)
    rig.cache.save()
    with closing(rig.start()):
        rig.wait()
        rig.sql("UPDATE posts SET slug = 'new' WHERE id = 1")
        rig.wait()
    assert rig.cache.dbsize() == len(SLUGS) - 2
    server.stop(signal.SIGKILL)
    server.start()
    assert rig.cache.dbsize() == len(SLUGS)
    rig.start()
    rig.wait()
    assert evicted(rig) == {"s1", "new"}


@pytest.mark.extended
def test_keys_are_deleted_on_every_node_of_a_cluster_through_a_resharding_and_a_failover(make_rig):
    with running_cluster(spares=1) as cluster, cluster.client(decode_responses=True) as cache:
        rig = make_rig(cluster)
        rig.sql(f"{POSTS}; {FULL}; INSERT INTO posts SELECT n, 's' || n FROM generate_series(7, 100) n")
        rig.configure(["posts"], cache={"pages": PAGES})
        keys = [f"{rig.name}:page:s{n}" for n in range(1, 101)]
        cache.mset_nonatomic(dict.fromkeys(keys, "cached"))
        assert len({cache.get_node_from_key(key).name for key in keys[1:]}) == 3
        assert check(rig.pipeline()) == []

        def cached():
            return {key.decode() for node in cluster.primaries for key in node.command("KEYS", "*")}

        def edit(condition):
            rig.sql(f"UPDATE posts SET slug = 'new' || id WHERE {condition}")
            rig.wait()

        def evict_the_moved_key():
            edit("id = 2")
            assert cached() == set(keys) - {keys[1]}

        with closing(rig.start()):
            rig.wait()
            cluster.move(key_slot(keys[1].encode()), halfway=evict_the_moved_key)
            cluster.move(key_slot(keys[2].encode()))
            replica = cluster.replicate(cluster.primaries[0])  # which is the node that `url` names
            edit("id > 2")
            assert cached() == {keys[0]}
            assert replica.command("DBSIZE") > 1
            cluster.fail_over(cluster.primaries[0], replica)
            eventually(lambda: cached() == {keys[0]})
