"""A pipeline's whole life, with the least privileges."""

from contextlib import closing

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import NewTopic

from cdc.errors import FatalError
from cdc.operations import dlq
from cdc.operations.rebuild import rebuild, roll_back
from cdc.operations.wait import wait
from tests.security import manual
from tests.security.site import parts
from tests.support.waiting import eventually
from tests.web.serving import Site

FOREIGN_TOPIC = "suppliers"


def with_every_kind_of_view(site):
    _, _, search, cache = parts(document := site.document())
    document["verify"] = {}
    document["kafka"]["partitions"] = 1
    document["kafka"]["properties"] |= {"fetch.wait.max.ms": 300, "heartbeat.interval.ms": 1000}  # cheaper when idle
    search["views"]["routed"] = {
        "from": "products",
        "routing": "brand",
        "pipeline": "nothing",
        "settings": {"number_of_shards": 2},
    }
    cache["url"] = cache["url"].replace("/0", "/1")
    cache["views"] |= {
        "json": {"from": "products", "as": "json", "key": "shop:json:{id}", "ttl": "1h"},
        "brand": {"from": "products", "as": "set", "key": "shop:brand:{brand}", "member": "{id}"},
        "top": {"from": "products", "as": "sorted_set", "key": "shop:top:{brand}", "member": "{id}", "score": "price"},
        "sum": {"from": "products", "as": "aggregate", "key": "shop:sum:{brand}", "sum": {"total": "price"}},
        "supplier": {"from": {"topic": FOREIGN_TOPIC}, "key": "shop:supplier:{id}"},
    }
    for name in ("json", "brand"):  # which are given strays
        cache["views"][name]["adopt"] = True

    site.search.admin.ingest.put_pipeline(id="nothing", processors=[])
    role = manual.search_role() | {"cluster": [manual.search_pipeline_privilege()]}
    names = role["indices"][0]["names"]
    names += [name.replace("products", "routed") for name in names]
    (site.folder / "secrets" / "elasticsearch").write_text(site.api_key(role)["encoded"])

    topic = NewTopic(FOREIGN_TOPIC, 1, 1, config={"cleanup.policy": "compact"})
    site.kafka.admin.create_topics([topic])[FOREIGN_TOPIC].result()
    site.kafka.grant("headrace", "Topic", FOREIGN_TOPIC, manual.kafka_foreign_operations())
    producer = Producer({"bootstrap.servers": site.kafka.address, "log_level": 0})
    producer.produce(FOREIGN_TOPIC, key='{"id": 1}', value='{"id": 1, "name": "Acme"}')
    assert producer.flush(60) == 0
    return document


def least_privileges_serve_every_command(site):
    pipeline = site.write(with_every_kind_of_view(site))
    search, cache = site.search.admin, site.cache.client(db=1)
    cache.acl_log_reset()
    cache.config_resetstat()
    assert '"findings":[]' in site.cdc("check", "--json")

    with closing(site.run()) as running:
        wait(pipeline, 150)
        site.sql("UPDATE products SET price = 130, brand = 'acme' WHERE id = 1; DELETE FROM products WHERE id = 2")
        site.cdc("wait", "--timeout=150")
        assert search.get(index="products", id="1")["_source"]["price"] == "130"
        assert cache.hget("shop:sum:acme", "total") == "130"
        assert cache.hget("shop:supplier:1", "name") == "Acme"
        eventually(lambda: site.cdc("status").count(" equal ") == len(pipeline.views) - 1, 120, 3)  # all but `supplier`
        measure_every_part(site, Site.of(running))
        assert "brand1" in site.cdc("tail", "products", "--from-beginning", "--limit=1")

        repair_damage(site, search, cache)
        retry_a_dead_letter(site, pipeline, search)
        site.cdc("rebuild", "products")
        roll_back(pipeline, pipeline.view("products"), lambda *_: None)
        rebuild(pipeline, pipeline.view("sum"), lambda *_: None)
        wait(pipeline, 150)
        assert running.stop() == 0
    site.assert_no_secret(running.log)
    assert "refused" not in running.log

    site.cdc("destroy", "--yes", "--topics", "--views")
    assert not site.sql("SELECT FROM pg_replication_slots")
    assert not search.indices.get_alias(index="products*,routed*")
    assert not cache.keys()
    eventually(lambda: not [name for name in site.kafka.admin.list_topics(timeout=30).topics if "shop" in name])
    assert not site.kafka.admin.list_consumer_groups(request_timeout=30).result().valid
    assert {entry["object"] for entry in cache.acl_log(100)} <= {"client|setinfo"}
    used = {name.removeprefix("cmdstat_") for name in cache.info("commandstats")}
    assert manual.redis_commands() - used == manual.REDIS_COMMANDS_OF_RARE_CASES


def measure_every_part(site, page):
    """The process that measures has connections of its own."""
    report = eventually(lambda: (it := page.report()) and not any(each["problem"] for each in it["freshness"]) and it)
    assert [view["problem"] for view in report["status"]["views"] if view["lag"] is None] == []
    for route in ("/status.json", "/metrics"):
        answer = page.get(route)
        assert answer.status == 200
        site.assert_no_secret(answer.text)


def repair_damage(site, search, cache):
    search.index(index="products", id="3", document={"id": 3}, refresh=True)
    search.index(index="routed", id="99", routing="brand0", document={"id": 99}, refresh=True)
    search.delete(index="products", id="4", version=2**62, version_type="external", refresh=True)
    cache.hset("shop:product:3", "price", "1")
    cache.expire("shop:product:4", 3600)
    cache.set("shop:json:99", "{}")
    cache.sadd("shop:brand:acme", "99")
    cache.expire("shop:brand:acme", 3600)
    cache.zadd("shop:top:acme", {"1": 1})
    cache.hset("shop:sum:acme", "total", "1")
    site.cdc("verify", "--repair")
    assert search.get(index="products", id="3")["_source"]["brand"] == "brand0"
    assert search.exists(index="products", id="4")
    assert not search.exists(index="routed", id="99", routing="brand0")
    assert (cache.hget("shop:product:3", "price"), cache.ttl("shop:product:4")) == ("3", -1)
    assert not cache.exists("shop:json:99")
    assert (cache.smembers("shop:brand:acme"), cache.ttl("shop:brand:acme")) == ({"1"}, -1)
    assert (cache.zscore("shop:top:acme", "1"), cache.hget("shop:sum:acme", "total")) == (130, "130")


def retry_a_dead_letter(site, pipeline, search):
    def take_malformed_weights(lenient):
        search.indices.put_mapping(
            index="products", properties={"weight": {"type": "double", "ignore_malformed": lenient}}
        )

    take_malformed_weights(False)
    site.sql("UPDATE products SET weight = 'NaN' WHERE id = 5")
    with pytest.raises(FatalError, match=r'dead letter.*{"id":5}'):
        wait(pipeline, 150)
    assert [entry.view for entry in dlq.unresolved(pipeline)] == ["search.products"]
    take_malformed_weights(True)
    site.cdc("dlq", "retry")
    eventually(lambda: search.get(index="products", id="5")["_source"]["weight"] == "NaN")
