"""A failover behind one address, as on ElastiCache: open connections stay with the server that is now a replica."""

import redis

from cdc.dev.servers import LOOPBACK, Redis


def test_worker_follows_the_address_to_the_new_primary(make_rig, own_server, link):
    old, new = own_server(Redis), own_server(Redis)
    rig = make_rig(new)
    rig.environment["REDIS_URL"] = f"redis://{LOOPBACK}:{link.route(old.port())}"
    rig.sql("CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (1)")
    rig.configure(["items"], cache={"item": {"from": "items", "key": "{id}"}})
    running = rig.start()
    rig.wait()

    with redis.Redis.from_url(old.address) as demoted:
        for key in demoted.scan_iter():
            rig.cache.restore(key, 0, demoted.dump(key))
        link.reroute(old.port(), to=new.port())
        demoted.replicaof(LOOPBACK, new.port())
    rig.sql("INSERT INTO items VALUES (2)")
    rig.wait(30)
    assert sorted(rig.keys()) == ["1", "2"]
    running.stop()
