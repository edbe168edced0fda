"""Rows that are written without a pause, and between every two steps of the comparison."""

from contextlib import contextmanager

from cdc.verify import recheck, verdicts, verify
from cdc_redis.inspector import RedisInspector
from tests.support.background import in_background
from tests.support.waiting import eventually

TABLE = """
    CREATE TABLE items (id int PRIMARY KEY, code text, n int);
    INSERT INTO items SELECT n, n, 0 FROM generate_series(1, 10) n
"""
WRITE = "UPDATE items SET n = n + id WHERE id <= 3"


@contextmanager
def steady_writes(rig):
    def write(done):
        while not done.wait(1 / 30):
            rig.sql(WRITE)

    with in_background(write):
        yield


def test_hot_items_are_judged(rig, monkeypatch):
    rig.sql(TABLE)
    strict = {"from": "items", "mappings": {"code": {"type": "integer"}}}
    sums = {"from": "items", "as": "aggregate", "key": "sums", "sum": {"total": "n"}}
    rig.configure(["items"], search={"strict": strict}, cache={"sums": sums})
    rig.start()
    rig.wait()
    pipeline = rig.pipeline()

    def verified(view):
        return verify(pipeline, pipeline.view(view), timeout=60)

    with steady_writes(rig):
        assert [report for view in ("strict", "sums") if not (report := verified(view)).ok] == []
        rig.sql("UPDATE items SET code = 'refused' WHERE id = 1; INSERT INTO items VALUES (0, 'refused', 0)")
        report = verified("strict")
        assert (report.ok, report.missing, report.different, report.too_hot) == (False, 1, 1, 0), report
        assert all("dead-lettered" in each.reason for each in report.examples)

    # The worker writes the sum just before it is fetched, and again just after.
    fetch, error = RedisInspector.fetch, 0

    def write_through():
        rig.sql(WRITE)
        [(total,)] = rig.sql("SELECT sum(n)::text FROM items")
        eventually(lambda: rig.cache.hget(f"{rig.name}:sums", "total") == total)
        return int(total)

    def fetching(inspector, ids):
        rig.cache.hset(f"{rig.name}:sums", "total", write_through() + error)
        yield from fetch(inspector, ids)
        write_through()

    def verified_after_a_mismatch():
        write_through()
        rig.cache.hset(f"{rig.name}:sums", "total", -1)
        report = verified("sums")
        return report.ok, report.different, report.too_hot, report.problem

    monkeypatch.setattr(RedisInspector, "fetch", fetching)
    assert verified_after_a_mismatch() == (True, 0, 0, None)
    error = 1000
    assert verified_after_a_mismatch() == (False, 1, 0, None)
    monkeypatch.setattr(verdicts, "MAX_TOTALS", 1)
    monkeypatch.setattr(recheck, "ROUNDS", 1)
    *counts, problem = verified_after_a_mismatch()
    assert (counts, "1 item changed too often to be judged" in problem) == ([False, 0, 1], True)
