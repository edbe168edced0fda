"""Views of topics that someone else writes, in a file with no connectors."""

import json
from contextlib import suppress

import pytest
from confluent_kafka import OFFSET_END, TopicPartition
from confluent_kafka.admin import NewPartitions, NewTopic
from elasticsearch import ApiError

from cdc.errors import FatalError
from cdc.health.status import status
from cdc.kafka import topics
from cdc.operations import dlq
from cdc.operations.check import check
from cdc.operations.rebuild import rebuild
from tests.support.debezium import Debezium, postgres_connector
from tests.support.waiting import eventually
from tests.worker.items import cached, delete_topics, producer, searched, stepped_worker, view_status


def configure(rig, **sinks):
    rig.configure([], **sinks)
    document = json.loads(rig.file.read_text())
    del document["connectors"]
    rig.file.write_text(json.dumps(document, indent=2))


class Theirs:
    def __init__(self, rig, policy="compact"):
        self.rig, self.name = rig, f"{rig.name}-theirs"
        self.source = {"from": {"topic": self.name}}
        self.create(policy)

    def create(self, policy="compact"):
        self.rig.kafka.create_topics([NewTopic(self.name, 2, config={"cleanup.policy": policy})])[self.name].result()
        eventually(self.topic)

    def topic(self):
        return topics.describe(self.rig.pipeline().kafka, [self.name]).get(self.name)

    def send(self, *records):
        writer = producer(self.rig)
        for key, value in records:
            writer.produce(self.name, json.dumps(value, indent=2) if isinstance(value, dict) else value, key)
        assert writer.flush(20) == 0


def views_of(rig, policy="compact", **search):
    source = {"from": {"topic": f"{rig.name}-theirs"}}
    configure(rig, search={"items": source | search}, cache={"items": source | {"as": "json", "key": "items:{id}"}})
    return Theirs(rig, policy)


def test_plain_json_goes_through_every_command(rig):
    theirs = views_of(rig, "delete", mappings={"properties": {"price": {"type": "double"}}})
    checked = rig.cdc("check")
    assert (checked.returncode, "cleanup.policy=compact" in checked.stdout) == (0, True), checked.stdout
    running = rig.start()
    rig.wait()  # an empty topic leaves nothing to wait for

    theirs.send(("1", {"id": 1, "name": "one"}), ("2", {"id": 2}), ("3", {"id": 3, "unknown": {"a": ["b"]}}))
    rig.wait()
    theirs.send(("2", None), ("4", {"name": "its key is added"}))
    rig.wait()
    rows = [{"id": 1, "name": "one"}, {"id": 3, "unknown": {"a": ["b"]}}, {"id": 4, "name": "its key is added"}]
    assert searched(rig) == cached(rig) == rows
    assert rig.search.count(index=f"{rig.name}-items", q="name:added")["count"] == 1
    assert rig.cdc("status").returncode == 0
    assert "Rebuilt" in rig.cdc("rebuild", "search.items").stdout

    theirs.send(("5", b"\xffgarbage"), (None, {"id": 6}), ("7", {"id": 8}), ("9", {"id": 9, "price": "NaN"}))
    with pytest.raises(FatalError, match="7 dead letter"):
        rig.wait()
    assert rig.cdc("dlq", "list").stdout.count("The record at partition ") == 6
    assert dlq.retry(rig.pipeline()).applied == 1
    assert len(dlq.dismiss(rig.pipeline(), dlq.DeadLetterFilter(reason="The record at partition "))) == 6
    assert [entry.letter.key for entry in dlq.unresolved(rig.pipeline())] == ['{"id":9}']  # refused again
    lenient = {"price": {"type": "double", "ignore_malformed": True}}
    rig.search.indices.put_mapping(index=f"{rig.name}-items", properties=lenient)
    assert "Tried 1 record again" in rig.cdc("dlq", "retry").stdout
    rig.wait()
    assert searched(rig) == cached(rig) == [*rows, {"id": 9, "price": "NaN"}]

    running.stop()
    destroyed = rig.cdc("destroy", "--yes", "--topics", "--views")
    assert destroyed.returncode == 0, destroyed.stderr
    assert [name for name in rig.kafka.list_topics(timeout=20).topics if rig.name in name] == [theirs.name]


def test_rebuild_does_not_drop_the_rows_whose_records_have_expired_unless_forced(rig):
    theirs = views_of(rig, "delete")
    theirs.send(("1", {"id": 1}))
    running = rig.start()
    rig.wait()
    for answer in rig.kafka.delete_records([TopicPartition(theirs.name, n, OFFSET_END) for n in range(2)]).values():
        answer.result()
    theirs.send(("2", {"id": 2}))
    rig.wait()
    running.stop()

    edited = theirs.source | {"where": {"id": {"gt": 0}}}
    configure(rig, search={"items": edited}, cache={"items": edited | {"as": "json", "key": "items:{id}"}})
    running = rig.start()
    for sink in ("search", "cache"):
        eventually(lambda sink=sink: "old records have expired" in (view_status(rig, sink).problem or ""))
    with pytest.raises(FatalError, match=r"(?s)old records have expired.*--force"):
        rig.wait()
    assert searched(rig) == cached(rig) == [{"id": 1}, {"id": 2}]
    assert rig.cdc("rebuild", "search.items", "--force").returncode == 0
    assert searched(rig) == [{"id": 2}]
    running.stop()
    configure(rig, search={"items": theirs.source})
    assert rig.cdc("rebuild", "search.items", "--rollback").returncode == 0
    assert searched(rig) == [{"id": 1}, {"id": 2}]


def test_new_topic_is_a_new_generation_and_new_partitions_stop_the_view(rig):
    theirs = views_of(rig)
    theirs.send(*(('{"id": 1}', {"id": 1, "n": n}) for n in range(5)), ('{"id": 2}', {"id": 2}))
    rig.run()
    rig.wait()
    delete_topics(rig, theirs.name)
    with pytest.raises(FatalError, match="There is no topic"):
        rig.wait()
    theirs.create()
    theirs.send(('{"id": 1}', {"id": 1, "n": "at offset 0"}))
    rig.wait()
    assert searched(rig) == cached(rig) == [{"id": 1, "n": "at offset 0"}]

    rig.kafka.create_partitions([NewPartitions(theirs.name, 3)])[theirs.name].result()
    eventually(lambda: theirs.topic().partitions == 3)
    assert "went from 2 partitions to 3" in view_status(rig, "search").problem
    with pytest.raises(FatalError, match="went from 2 partitions to 3"):
        rig.wait()


def test_key_setting_is_checked_and_a_changed_one_needs_a_rebuild(rig):
    theirs = views_of(rig)
    theirs.send(("a b", {"n": 1}))

    def keyed_by(key):
        configure(rig, search={"items": {"from": {"topic": theirs.name, "key": key}}})
        return rig.pipeline()

    assert "are single values" in check(keyed_by(["a", "b"]))[0].problem
    for name in ("code", "sku"):
        pipeline = keyed_by(name)
        assert (name == "sku") == ("other settings" in (status(pipeline).views[0].problem or ""))
        rebuild(pipeline, pipeline.view("items"), lambda *_: None)
        assert rig.documents("items") == {"a b": {name: "a b", "n": 1}}


def test_column_that_their_newest_schema_lacks_stops_the_view_and_an_older_one_does_not(rig):
    def row(**values):
        fields = [{"field": name, "type": "int32"} for name in values]
        return {"schema": {"type": "struct", "fields": fields}, "payload": values}

    source = {"from": {"topic": f"{rig.name}-theirs"}, "where": {"stock": 1}}
    configure(rig, cache={"items": source | {"as": "json", "key": "items:{id}"}})
    theirs = Theirs(rig)
    theirs.send(("1", row(id=1)), ("1", row(id=1, stock=1)))
    with stepped_worker(rig) as work_until:
        work_until(lambda: cached(rig))
        theirs.send(("1", row(id=1, held=1)))
        with pytest.raises(FatalError, match="no column 'stock'"):
            work_until(lambda: not cached(rig))
    assert cached(rig) == [{"id": 1, "stock": 1}]


TYPED = """
    CREATE EXTENSION hstore;
    CREATE TABLE items (
        id int PRIMARY KEY, name text, price numeric(12, 2), free numeric, day date, at timestamp, at3 timestamp(3),
        zoned timestamptz, clock time, span interval, data jsonb, prices numeric(5, 1)[]
    );
    INSERT INTO items VALUES
        (1, 'read', -1234.50, 12345678901234567890123456789012.345, '1969-12-31', '2024-02-29 01:02:03.000456',
         'infinity', '2024-01-01 00:00+02', '23:59:01.5', '1 hour', '{"a": [1, null]}', '{1.5, NULL}');
    INSERT INTO items (id, name) VALUES (2, 'to be deleted'), (3, 'to be renumbered');
    CREATE TABLE large (id int PRIMARY KEY, n int, t text, j jsonb, b bytea, ta text[], ia int[], ua uuid[], h hstore);
    CREATE FUNCTION noise() RETURNS SETOF text LANGUAGE sql AS 'SELECT md5(n::text) FROM generate_series(1, 2000) n';
    INSERT INTO large SELECT 1, 0, string_agg(x, ''), jsonb_agg(x), decode(string_agg(x, ''), 'hex'), array_agg(x),
        array_agg(hashtext(x)), array_agg(x::uuid), hstore(array_agg(x), array_agg(x)) FROM noise() x;
    CREATE EXTENSION vector;
    CREATE TABLE vectors (id int PRIMARY KEY, n int, v vector(2000), h halfvec(2000), s sparsevec(2000), f float8[]);
    INSERT INTO vectors SELECT 1, 0, a, a, a, a FROM (SELECT array_agg(hashtext(x) / 1e9::float8) a FROM noise() x) q
"""


@pytest.mark.extended
def test_real_debezium_with_and_without_schemas(rig, own_server):
    rig.sql(TYPED)
    names = {"typed": f"{rig.name}_typed", "bare": f"{rig.name}_bare"}
    # Truncates have no key, which a compacted topic refuses.
    settings = {"skipped.operations": "none", "topic.creation.default.cleanup.policy": "delete"}
    connectors = [postgres_connector(name, rig.url, view == "typed", **settings) for view, name in names.items()]
    views = {view: {"from": {"topic": f"{name}.public.items"}} for view, name in names.items()}
    for table, shape in {"large": {}, "vectors": {"columns": ["id", "n", "v"]}}.items():
        views |= {f"{view}_{table}": {"from": {"topic": f"{names[view]}.public.{table}"}, **shape} for view in names}
    configure(rig, search=views, cache={"items": views["typed"] | {"as": "json", "key": "items:{id}"}})
    debezium = own_server(Debezium, brokers=rig.addresses["KAFKA_BROKERS"], connectors=connectors)
    rig.start()

    def ids(view):
        with suppress(ApiError):  # until its index has started
            return set(rig.documents(view))

    eventually(lambda: all(map(ids, views)), 120)
    rig.sql("""
        INSERT INTO items (id, name) VALUES (4, 'created'); UPDATE items SET name = 'updated' WHERE id = 1;
        DELETE FROM items WHERE id = 2; UPDATE items SET id = 5 WHERE id = 3
    """)
    eventually(lambda: ids("typed") == ids("bare") == {"1", "4", "5"})
    rig.wait()
    assert cached_row(rig) == {
        "id": 1, "name": "updated", "price": "-1234.50", "free": "12345678901234567890123456789012.345",
        "day": "1969-12-31", "at": "2024-02-29T01:02:03.000456", "at3": "infinity",
        "zoned": "2023-12-31T22:00:00.000000Z", "clock": "23:59:01.5", "span": "PT3600S", "data": {"a": [1, None]},
        "prices": ["1.5", None],
    }  # fmt: skip
    assert rig.documents("typed")["1"] == cached_row(rig) | {"at3": "9999-12-31T23:59:59.999Z", "span": 3600}
    assert rig.search.count(index=f"{rig.name}-typed", q="price:<0 AND day:<1970-01-01")["count"] == 1
    assert rig.documents("bare")["1"].items() >= {"name": "updated", "day": -1}.items()

    rig.sql("UPDATE large SET n = 1; UPDATE vectors SET n = 1; TRUNCATE items")
    eventually(lambda: len(dlq.unresolved(rig.pipeline())) >= 7)
    reasons = {entry.view: entry.letter.reason for entry in dlq.unresolved(rig.pipeline())}
    for view in names:
        assert "truncated" in reasons[f"search.{view}"]
        assert "in place of t, j, b, ta, ia, ua, h," in reasons[f"search.{view}_large"]
        assert "REPLICA IDENTITY FULL" in reasons[f"search.{view}_large"]
        assert rig.documents(f"{view}_large")["1"]["n"] == 0
        assert "null for v, h, s, f." in reasons[f"search.{view}_vectors"]
        assert len(rig.documents(f"{view}_vectors")["1"]["v"]) == 2000

    rig.sql("ALTER TABLE vectors REPLICA IDENTITY FULL; UPDATE vectors SET n = 2, f = NULL")
    eventually(lambda: all(rig.documents(f"{view}_vectors")["1"]["n"] == 2 for view in names))
    debezium.stop(9)
    assert [len(rig.documents(f"{view}_vectors")["1"]["v"]) for view in names] == [2000, 2000]


def cached_row(rig):
    return json.loads(rig.keys("items:")["1"])
