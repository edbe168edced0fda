"""The promise, end to end: pgbench writes, every process is killed again and again, and the views end equal."""

import json
import random
import re
import subprocess
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from cdc.dev.servers import Redis
from cdc.kafka.checkpoint import Checkpoint
from tests.support.waiting import eventually

KILLS = 10
KEYS = {"pgbench_accounts": "aid", "pgbench_tellers": "tid", "pgbench_branches": "bid"}
CHURN = r"""
\set aid random(1, 100000)
\set gone random(1, 100000)
DELETE FROM pgbench_accounts WHERE aid = :aid;
INSERT INTO pgbench_accounts VALUES (:aid, 1, :gone, 'again') ON CONFLICT DO NOTHING;
DELETE FROM pgbench_accounts WHERE aid = :gone AND aid % 7 = 0;
"""


def logged_changes(rig):
    """By Postgres's own test_decoding: each table's (transaction, op, key), in commit order."""
    changes = defaultdict(list)
    for xid, line in rig.sql(
        "SELECT xid::text::int8, data FROM pg_logical_slot_get_changes(%s, NULL, NULL)", [rig.name]
    ):
        if match := re.match(r"table public\.(\w+): (INSERT|UPDATE|DELETE): \w+\[integer\]:(\d+)", line):
            changes[match[1]].append((xid, {"INSERT": "c", "UPDATE": "u", "DELETE": "d"}[match[2]], int(match[3])))
    return changes


def by_key(changes):
    grouped = defaultdict(list)
    for xid, op, key in changes:
        grouped[key].append((xid, op))
    return grouped


def kill_repeatedly(running, name, at_work, seed):
    """Each time, only once the new process is at work."""
    chance = random.Random(seed)
    for _ in range(KILLS):
        pid = running.child(name).pid
        eventually(lambda pid=pid: at_work(pid), timeout=120)
        time.sleep(chance.uniform(0, 0.4))  # not a wait: it varies the step that the kill meets
        running.kill(name)


@pytest.mark.early
@pytest.mark.timeout(900)
def test_views_equal_postgres_and_no_change_is_doubled_after_kills_under_pgbench(make_rig, own_server, stack, tmp_path):
    rig = make_rig(own_server(Redis))  # or every other test's SCAN would go through its 100,000 keys
    pgbench = stack.postgres.program("pgbench")
    subprocess.run([pgbench, "--initialize", "--quiet", rig.url], check=True, capture_output=True)
    rig.sql("SELECT pg_create_logical_replication_slot(%s, 'test_decoding')", [rig.name])
    rig.configure(
        ["pgbench_*"],
        search={table: {"from": table} for table in KEYS},
        cache={table: {"from": table, "key": f"{table}:{{{key}}}"} for table, key in KEYS.items()}
        | {"whole": {"from": "pgbench_tellers", "as": "json", "key": "whole:{tid}"}},
    )
    (tmp_path / "churn.sql").write_text(CHURN)
    workload = [
        "--no-vacuum",
        "-c",
        "3",
        "--rate=150",
        "-T",
        "4",
        "-b",
        "tpcb-like@3",
        "-f",
        tmp_path / "churn.sql",
        rig.url,
    ]
    pipeline = rig.pipeline()
    running = rig.run()
    snapshot_at_kill = []

    def logged_since_start(name, pid, event, times=1):
        entries = [entry for entry in running.entries() if entry.get("component") == name]
        started = next(at for at, entry in enumerate(entries) if entry.get("pid") == pid)
        return sum(entry["event"] == event for entry in entries[started:]) >= times

    with Checkpoint(pipeline.kafka, pipeline.internal_topics("store")) as checkpoint, ThreadPoolExecutor() as threads:

        def reader_at_work(pid):
            if not logged_since_start("store", pid, "Streaming"):
                return False
            record = checkpoint.catch_up(stable=True).source(rig.topic("pgbench_accounts"))
            if record is None or (record.refresh and record.refresh.rows <= max(snapshot_at_kill, default=0)):
                return False
            snapshot_at_kill.extend([record.refresh.rows] if record.refresh else [])
            return True

        def worker_at_work(name):
            return lambda pid: logged_since_start(name, pid, "Partitions assigned", times=len(KEYS))

        killers = [
            threads.submit(kill_repeatedly, running, "store", reader_at_work, 1),
            threads.submit(kill_repeatedly, running, "search", worker_at_work("search"), 2),
            threads.submit(kill_repeatedly, running, "cache", worker_at_work("cache"), 3),
        ]
        captured_from = None
        while not all(killer.done() for killer in killers):
            if snapshot_at_kill and captured_from is None:
                [(captured_from,)] = rig.sql("SELECT pg_current_xact_id()::text::int8")
            done = subprocess.run([pgbench, *workload], capture_output=True, text=True)
            assert (done.returncode, done.stderr) == (0, "")
        for killer in killers:
            killer.result()

    assert len(snapshot_at_kill) >= 2, "the reader should have been killed during the snapshot"
    waited = rig.cdc("wait", "--timeout", "240", timeout=300)
    assert waited.returncode == 0, waited.stderr
    assert "pgbench_history has no primary key" in running.log
    assert ("pgbench_history",) not in rig.sql("SELECT tablename FROM pg_publication_tables")

    logged = logged_changes(rig)
    for table, key in KEYS.items():
        rows = {str(row[key]): row for row in rig.table_rows(table)}
        assert rig.documents(table) == rows
        as_text = {
            id: {name: str(value) for name, value in row.items() if value is not None} for id, row in rows.items()
        }
        assert rig.keys(f"{table}:") == as_text

        events = [
            (json.loads(record.key)[key], record.event) for record in rig.records(rig.topic(table)) if record.value
        ]
        streamed = [(event["source"]["txId"], event["op"], id) for id, event in events if event["op"] != "r"]
        # What came before the table was captured is the snapshot's. From there on, nothing is missing or doubled.
        before, since = logged[table][: -len(streamed)], logged[table][-len(streamed) :]
        assert by_key(streamed) == by_key(since)
        assert len(streamed) > 1000 and all(xid < captured_from for xid, _, _ in before)
        read = [id for id, event in events if event["op"] == "r"]
        assert len(read) == len(set(read)), "the snapshot should have resumed, not restarted"
    tellers = {str(row["tid"]): row for row in rig.table_rows("pgbench_tellers")}
    assert {id: json.loads(text) for id, text in rig.keys("whole:").items()} == tellers
    assert running.stop() == 0
