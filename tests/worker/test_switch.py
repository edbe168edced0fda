"""What a searcher sees while a view is rebuilt under continuous writes."""

import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.waiting import eventually
from tests.worker.compaction import compact_eagerly, wait_until_compacted
from tests.worker.items import SEARCH, assert_views_equal_table, searched, view_status

pytestmark = pytest.mark.early

OLD = 3000  # rows that are never deleted
TABLE = f"""
    CREATE TABLE items (id int PRIMARY KEY, name text);
    INSERT INTO items SELECT n, 'item ' || n FROM generate_series(1, {OLD + 500}) n
"""
FIRST_NEW = 10_000
CHANGED = {"items": SEARCH["items"] | {"settings": {"refresh_interval": "30s"}}}


def write(rig, stop):
    with rig.connect(autocommit=True) as connection:
        number = FIRST_NEW
        while not stop.wait(0.01):
            connection.execute(
                f"INSERT INTO items VALUES ({number}, 'new');"
                f"UPDATE items SET name = '{number}' WHERE id = {number % OLD};"
                f"DELETE FROM items WHERE id = {OLD + 1 + number % 500}"
            )
            number += 1


def search(rig, stop, answers):
    ranges = [{"key": "old", "from": 1, "to": OLD + 1}, {"key": "new", "from": FIRST_NEW}]
    counts = {"rows": {"range": {"field": "id", "ranges": ranges, "keyed": True}}}
    while not stop.is_set():
        rig.search.indices.refresh(index=f"{rig.name}-items")  # so that it sees each row as soon as the index has it
        found = rig.search.search(index=f"{rig.name}-items", size=1, aggs=counts, allow_partial_search_results=False)
        rows = found["aggregations"]["rows"]["buckets"]
        answers.append((found["hits"]["hits"][0]["_index"], rows["old"]["doc_count"], rows["new"]["doc_count"]))


@contextmanager
def under_traffic(rig):
    """The block must switch to another index. No search may fail, miss an old row, or lose a new one."""
    stop, answers = threading.Event(), []
    with ThreadPoolExecutor() as threads:
        running = [threads.submit(write, rig, stop), threads.submit(search, rig, stop, answers)]

        def searched_until(condition):
            eventually(lambda: running[1].done() or (answers and condition(answers[-1])))

        try:
            searched_until(lambda answer: answer[2] > 0)
            yield answers
            searched_until(lambda answer: answer[0] != answers[0][0])
        finally:
            stop.set()
    for each in running:
        each.result()
    assert {old for _, old, _ in answers} == {OLD}
    new = [count for _, _, count in answers]
    assert new == sorted(new)


def assert_right(rig):
    assert_views_equal_table(rig)
    verified = rig.cdc("verify")
    assert verified.returncode == 0, verified.stdout + verified.stderr


def start(rig):
    rig.sql(TABLE)
    rig.configure(["items"], search=SEARCH)
    running = rig.start()
    rig.wait()
    return running


@pytest.mark.extended
def test_searcher_loses_nothing_through_a_rebuild_with_changed_settings_and_its_rollback(rig):
    old_run = start(rig)
    rig.configure(["items"], search=CHANGED)
    with under_traffic(rig) as answers:
        before = answers[-1][2]
        done = rig.cdc("rebuild", "items")
        assert done.returncode == 0, done.stderr
    assert max(new for index, _, new in answers if index.endswith("-1")) > before  # the old run went on feeding it
    assert any(json.loads(line).get("time_left", "unknown") != "unknown" for line in done.stderr.splitlines())
    old_run.stop()
    rig.start()
    assert_right(rig)

    refused = rig.cdc("rebuild", "items", "--rollback")
    assert (refused.returncode, "Put back those that it was built from" in refused.stderr) == (1, True)
    rig.sql(f"DELETE FROM items WHERE id >= {FIRST_NEW}")
    rig.wait()
    rig.configure(["items"], search=SEARCH)
    with under_traffic(rig):
        done = rig.cdc("rebuild", "items", "--rollback")
        assert f"back to {rig.name}-items-cdc-1" in done.stdout, done.stderr
    rig.start("search")
    assert_right(rig)


@pytest.mark.extended
def test_searcher_loses_nothing_through_a_rebuild_from_a_compacted_topic(rig):
    start(rig)
    compact_eagerly(rig, "items", tombstones_ms=1000)
    rig.sql(f"UPDATE items SET name = 'again' WHERE id % 2 = 0; DELETE FROM items WHERE id > {OLD + 400}")
    rig.wait()
    wait_until_compacted(rig, {"items": range(OLD + 401, OLD + 501)})
    assert all(record.value for record in rig.records(rig.topic("items")))
    with under_traffic(rig):
        done = rig.cdc("rebuild", "items")
        assert done.returncode == 0, done.stderr
    assert_right(rig)  # which also says that old gaps raised no alarm


def test_rebuild_resumes_after_sigkill_with_postgres_unreachable(rig):
    start(rig).stop()
    rig.search.delete(index=f"{rig.name}-items", id="1", refresh=True)
    rig.allow_connections(False)
    new = f"{rig.name}-items-cdc-2"
    command = [sys.executable, "-m", "cdc", "rebuild", "items", "-c", rig.file]
    with subprocess.Popen(command, env=rig.environment) as process:
        try:
            eventually(lambda: rig.search.options(ignore_status=503).exists(index=new, id="1"))
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not view_status(rig, "search").live

    done = rig.cdc("rebuild", "items")
    assert f"as {new}." in done.stdout, done.stderr
    rig.allow_connections(True)
    assert searched(rig) == rig.table_rows("items")
