"""Drift whose cause is not in the store, or that no repair can clear."""

import pytest

from cdc.errors import FatalError
from cdc.kafka.checkpoint import Checkpoint
from cdc.operations.rebuild import rebuild
from cdc.verify import verify
from cdc_postgres import PostgresConnector
from tests.worker.items import event, producer, searched, streaming

SUMS = {"names": {"from": "items", "as": "aggregate", "key": "names:{name}", "count": "n"}}


def counts(report):
    return report.missing, report.extra, report.different, report.rejected, report.repaired


def test_repair_corrects_the_topic_so_that_a_rebuild_keeps_it(rig):
    streaming(rig, cache=SUMS)
    pipeline = rig.pipeline()
    with Checkpoint(pipeline.kafka, pipeline.internal_topics("store")) as checkpoint:
        version = checkpoint.catch_up().head().version
    forger = producer(rig)

    def forge(row):
        forger.produce(rig.topic("items"), event(row, version), b'{"id":%d}' % row["id"])
        forger.flush()
        rig.wait()

    # One ghost for each view's repair, since the first repair would clear the other's too.
    forge({"id": 1, "name": "forged"})
    for plan, ghost, found in zip(pipeline.views, (98, 99), [(0, 1, 1, 0, 2), (0, 0, 1, 0, 1)], strict=True):
        forge({"id": ghost, "name": "item 2"})
        report = verify(pipeline, plan, repair=True)
        assert (report.ok, counts(report)) == (True, found), report
        assert rig.topic_rows("items") == rig.table_rows("items")
    rebuild(pipeline, pipeline.views[0], lambda *_: None)
    assert verify(pipeline, pipeline.views[0]).ok


def test_much_drift_refreshes_the_table_and_wrong_documents_stay_until_then(rig, monkeypatch):
    streaming(rig, cache=None)
    index, requests, request = f"{rig.name}-items", [], PostgresConnector.request_refresh
    for hit in rig.search.search(index=index, size=20, version=True)["hits"]["hits"]:
        version = {"version": hit["_version"], "version_type": "external_gte"}
        rig.search.index(index=index, id=hit["_id"], document={"name": "wrong"}, **version)

    def requesting(self, topic, keys=None):
        requests.append((keys, len(searched(rig))))
        request(self, topic, keys)

    monkeypatch.setattr(PostgresConnector, "request_refresh", requesting)
    monkeypatch.setattr("cdc.verify.comparison.MANY_KEYS", 10)
    pipeline = rig.pipeline()
    report = verify(pipeline, pipeline.views[0], repair=True)
    assert (report.ok, counts(report), requests) == (True, (0, 0, 20, 0, 20), [(None, 20)])


def test_shaped_views_and_odd_keys_are_equal_and_rows_that_cannot_arrive_say_why(rig):
    rig.sql(r"""
        CREATE TABLE notes (topic text, n numeric, body text, secret text, shown bool, PRIMARY KEY (topic, n));
        INSERT INTO notes SELECT topic, n, 'a body', 'a secret', n > 0
          FROM unnest(ARRAY['', 'a:b', 'a\', '"', '["x', 'größe', E'two\nlines', '*', repeat('long', 200)]) topic,
               unnest(ARRAY[0, 1.50, 1e30]) n
    """)
    shaped = {"from": "notes", "where": {"shown": True}, "columns": ["topic", "n", "body"], "rename": {"body": "text"}}
    strict = {"from": "notes", "mappings": {"properties": {"secret": {"type": "integer"}}}, "where": {"topic": "*"}}
    cache = {"loud": {**shaped, "key": "loud:{topic}:{n}", "transform": "tests.verify.transforms:shout"}}
    rig.configure(["notes"], search={"shaped": shaped, "strict": strict}, cache=cache)
    rig.start()
    pipeline = rig.pipeline()

    def erase_documents():
        rig.search.indices.refresh(index=f"{rig.name}-shaped")
        for name in rig.documents("shaped"):
            rig.search.bulk(index=f"{rig.name}-shaped", operations=[{"delete": {"_id": name}}])

    def erase_keys():
        rig.cache.delete(*rig.cache.keys(f"{rig.name}:loud:*"))

    for view, erase in [("shaped", erase_documents), ("loud", erase_keys)]:
        report = verify(pipeline, pipeline.view(view))
        assert (report.ok, report.rows) == (True, 27), report
        erase()
        report = verify(pipeline, pipeline.view(view), repair=True)
        assert (report.ok, counts(report)) == (True, (18, 0, 0, 0, 18)), report

    report = verify(pipeline, pipeline.view("strict"), repair=True)
    assert (report.ok, counts(report)) == (False, (3, 0, 0, 0, 0))
    assert all("dead-lettered" in each.reason and "secret" in each.reason for each in report.examples)

    rig.sql("INSERT INTO notes VALUES ('silent', 1, NULL, NULL, true)")
    [rejected] = verify(pipeline, pipeline.view("loud")).examples
    assert (rejected.kind, bytes(rejected.key)) == ("rejected", b'{"topic":"silent","n":"1"}')
    assert "AttributeError" in rejected.reason


def test_row_that_redis_can_hold_no_item_for_is_rejected_until_it_is_corrected(rig):
    rig.sql("CREATE TABLE items (id int PRIMARY KEY, n text); INSERT INTO items VALUES (1, '1'), (2, 'many')")
    untyped = {"from": "items", "transform": "builtins:dict"}
    ranks = {**untyped, "as": "sorted_set", "key": "ranks", "member": "{id}", "score": "n"}
    sums = {**untyped, "as": "aggregate", "key": "sums", "sum": {"total": "n"}}
    rig.configure(["items"], cache={"ranks": ranks, "sums": sums})
    rig.start()
    pipeline = rig.pipeline()
    with pytest.raises(FatalError, match="2 dead letter"):
        rig.wait()
    for plan in pipeline.views:
        report = verify(pipeline, plan)
        assert (report.ok, counts(report)) == (False, (0, 0, 0, 1, 0)), report
        assert (bytes(report.examples[0].key), report.examples[0].reason[:6]) == (b'{"id":2}', "Its n ")
    rig.sql("UPDATE items SET n = NULL WHERE id = 2")
    assert verify(pipeline, pipeline.view("ranks")).ok
