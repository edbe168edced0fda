"""Runs two pipelines on real servers, and keeps all that they stored: `python -m tests.formats.capture LABEL`."""

import json
import os
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from cdc import FatalError
from cdc.kafka import topics
from cdc.kafka.checkpoint import SinkCheckpoint
from cdc.kafka.groups import GroupOffsets
from cdc.kafka.records import read_spans
from cdc.operations import dlq
from cdc.operations.rebuild import rebuild
from cdc.reader import transaction
from cdc_flink.runner.requests import RequestTopic, StreamRequest
from cdc_postgres import selects
from tests.flink import streaming
from tests.formats.stored import FIXTURES
from tests.support.rig import Rig
from tests.support.waiting import eventually

SHOP = """
CREATE TABLE brands (id int PRIMARY KEY, name text);
CREATE TABLE products (id int PRIMARY KEY, brand_id int REFERENCES brands, name text, price numeric(8, 2),
    tags text[], details jsonb, added timestamptz, supplier text);
ALTER TABLE products REPLICA IDENTITY FULL;
CREATE TABLE notes (id int, language text, code text, body text, PRIMARY KEY (id, language));
CREATE TABLE outbox (id int PRIMARY KEY, topic text, key text, payload jsonb);
INSERT INTO brands VALUES (1, 'Acme'), (2, 'Zenith');
INSERT INTO products SELECT n, 1 + n % 2, 'Thé ' || n, n * 10.25, '{a,b}', '{"size": 1.50}', '2026-03-01 12:00Z',
    'secret' FROM generate_series(1, 5) n;
INSERT INTO notes VALUES (1, 'en', '7', 'Fine')"""
CHANGES = [
    "INSERT INTO products (id, brand_id, name, price) VALUES (6, 1, 'Teapot', 130)",
    "UPDATE products SET price = 9.99 WHERE id = 1; DELETE FROM products WHERE id = 2",
    "UPDATE brands SET name = 'Apex' WHERE id = 1",
    "ALTER TABLE notes ADD COLUMN pinned boolean",
]
REFUSED = "INSERT INTO notes VALUES (2, 'en', 'no number', ''), (3, 'en', '3', repeat('x', 200000))"


def run_shop(rig):
    selects.MAX_ROWS, transaction.MAX_RECORDS = 2, 4  # so that a checkpoint falls in the middle of a refresh
    rig.sql(SHOP)
    products = {"from": "products"}
    rig.configure(
        [{"name": "products", "mask": {"supplier": {"hash": "a key for this test alone"}}}, "notes"],
        documents={"product": {"table": "products", "columns": ["name"], "embed": {"brand": {"table": "brands"}}}},
        outbox={"table": "outbox", "topic_prefix": f"{rig.name}.events."},
        search={
            "products": products | {"where": {"price": {"gt": 0}}, "rename": {"name": "title"}},
            "documents": {"from": "product"},
            "notes": {"from": "notes", "mappings": {"properties": {"code": {"type": "integer"}}}},
        },
        cache={
            "hash": products | {"key": "hash:{id}", "columns": ["name", "price"]},
            "json": products | {"as": "json", "key": "json:{id}", "ttl": "5200w"},
            "set": products | {"as": "set", "key": "set:{brand_id}", "member": "{id}"},
            "ranking": products | {"as": "sorted_set", "key": "ranking", "member": "{id}", "score": "price"},
            "sum": products | {"as": "aggregate", "key": "sum:{brand_id}", "count": "n", "sum": {"total": "price"}},
        },
    )
    document = json.loads(rig.file.read_text())
    document["kafka"]["properties"]["message.max.bytes"] = 100_000
    rig.file.write_text(json.dumps(document))
    pipeline, running = rig.pipeline(), rig.start()
    rig.wait(240)
    for change in [*CHANGES, f"INSERT INTO outbox VALUES (1, '{rig.name}.events.paid', '7', '{{}}')"]:
        rig.sql(change)
    rig.wait(240)
    rebuild(pipeline, pipeline.view("search.products"), lambda *_: None)
    rig.sql(REFUSED)
    with suppress(FatalError):  # at the dead letters
        rig.wait(240)
    assert len(dlq.unresolved(pipeline)) == 2
    eventually(
        lambda: any(b'"stamp"' in (each.value or b"") for each in rig.records(f"{rig.name}.search._checkpoint")), 180
    )
    running.stop()
    with SinkCheckpoint(
        pipeline.kafka, pipeline.internal_topics("search"), "products"
    ) as notes:  # a real absence takes days
        notes.write_missed_deletes(pipeline.sinks["search"].view("products").previous().id)
    return [SHOP, *CHANGES, REFUSED]


def run_stream(rig):
    rig.sql(streaming.PAYMENTS)
    streaming.configure(rig, ["payments"], {"spend": streaming.SPEND | {"late": {"correct": "1m"}}})
    running = rig.start()
    rig.wait(400)
    for payments in ([(1, "2.50", "12:01"), (1, "4.00", "12:02"), (2, "1.00", "12:30")], [(1, "8.00", "12:03")]):
        streaming.pay(rig, *payments)
        rig.wait(240)
    assert streaming.late_keys(rig, "spend") == [{"id": 4}]
    running.stop()
    context = rig.pipeline().streams["spend"].context
    requester = RequestTopic(context.kafka, context.names)  # these stay pending, since nothing serves them now
    requester.post(StreamRequest("resend", resend=True, keys=[b'{"user_id":1}']))
    requester.post(StreamRequest("rebuild", rebuild=context.build().compiled))
    return [streaming.PAYMENTS]


def dump_topics(rig, kafka):
    names = sorted(name for name in rig.kafka.list_topics(timeout=20).topics if name.startswith(rig.name))
    dumped = {}
    for name, topic in topics.describe(kafka, names).items():
        ends = topics.end_offsets(kafka, topic, stable=True)
        spans = read_spans(kafka, name, {partition: range(end) for partition, end in ends.items()})
        places = sorted((each.partition, each.offset) for records, _ in spans for each in records)
        records = sorted(rig.records(name, settled=True), key=lambda each: each.partition)
        dumped[name] = {"id": topic.id, "ends": [ends[partition] for partition in sorted(ends)], "records": []}
        for (partition, offset), each in zip(places, records, strict=True):
            record = {"partition": partition, "offset": offset, "key": text(each.key), "value": text(each.value)}
            dumped[name]["records"].append(record | {"headers": {key: text(v) for key, v in each.headers.items()}})
    return dumped


def dump_groups(rig, pipeline):
    dumped = {}
    with closing(GroupOffsets(pipeline.kafka)) as groups:
        for plan in pipeline.views:
            [topic] = topics.describe(pipeline.kafka, [plan.source.topic]).values()
            for group in rig.kafka.list_consumer_groups().result().valid:
                if group.group_id.startswith(f"{rig.name}.{plan.label}."):
                    dumped[group.group_id] = {"topic": topic.name, "offsets": groups.committed(group.group_id, topic)}
    return dumped


def dump_indexes(rig):
    rig.search.indices.refresh(index=f"{rig.name}*")
    dumped = rig.search.indices.get(index=f"{rig.name}*").body
    for name, index in dumped.items():
        hits = rig.search.search(index=name, version=True, size=100)["hits"]["hits"]
        index["documents"] = [{key: hit[key] for key in ("_id", "_version", "_source")} for hit in hits]
    return dumped


def dump_keys(rig):
    read = {
        "string": rig.cache.get,
        "hash": rig.cache.hgetall,
        "set": lambda key: sorted(rig.cache.smembers(key)),
        "zset": lambda key: dict(rig.cache.zrange(key, 0, -1, withscores=True)),
    }
    kinds = {key: rig.cache.type(key) for key in sorted(rig.cache.scan_iter(f"*{rig.name}:*", count=5000))}
    return {
        key: {"type": kind, "value": read[kind](key), "expires": rig.cache.pexpiretime(key)}
        for key, kind in kinds.items()
    }


def text(data):
    return None if data is None else data.decode()


def capture(path, run):
    addresses = {name: os.environ[name] for name in ("DATABASE_URL", "KAFKA_BROKERS", "ELASTICSEARCH_URL", "REDIS_URL")}
    with tempfile.TemporaryDirectory() as folder, closing(Rig(addresses, Path(folder))) as rig:
        sql, pipeline = run(rig), rig.pipeline()
        stored = {"name": rig.name, "pipeline": json.loads(rig.file.read_text()), "sql": sql}
        stored |= {"topics": dump_topics(rig, pipeline.kafka), "groups": dump_groups(rig, pipeline)}
        stored |= {"indexes": dump_indexes(rig), "keys": dump_keys(rig)}
        with path.open("x", encoding="utf-8") as file:
            print(json.dumps(stored, indent=1, ensure_ascii=False), file=file)


if __name__ == "__main__":
    for kind, run in {"stream": run_stream, "shop": run_shop}.items():
        if not (path := FIXTURES / f"{kind}-{sys.argv[1]}.json").exists():
            capture(path, run)
