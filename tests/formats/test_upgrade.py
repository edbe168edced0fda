"""A pipeline that release 0.1.0 ran goes on under today's code, with the same slot, topics, views and Flink state."""

import json
import subprocess

import pytest

from cdc.errors import FatalError
from cdc.verify import verify
from tests.flink.streaming import DAY, PAYMENTS, SPEND, pay, results, windows
from tests.formats.released import released_cdc

pytestmark = pytest.mark.usefixtures("jvm")

TABLES = f"""
    {PAYMENTS}; ALTER TABLE payments REPLICA IDENTITY FULL; CREATE INDEX ON payments (user_id);
    CREATE TABLE users (id int PRIMARY KEY, name text, team text, points numeric(8, 2));
    INSERT INTO users SELECT n, 'Thé ' || n, 'team ' || n % 2, n * 1.25 FROM generate_series(1, 6) n"""
USERS = {"from": "users"}
CACHE = {
    "hash": USERS | {"as": "hash", "key": "hash:{id}"},
    "json": USERS | {"as": "json", "key": "json:{id}"},
    "set": USERS | {"as": "set", "key": "set:{team}", "member": "{id}"},
    "ranking": USERS | {"as": "sorted_set", "key": "ranking", "member": "{id}", "score": "points"},
    "sum": USERS | {"as": "aggregate", "key": "sum:{team}", "count": "n", "sum": {"total": "points"}},
}
# The release kept no digest of a transform's code, so this one view is rebuilt.
SHAPED = {"shaped": USERS | {"key": "shaped:{id}", "transform": "upgrade_rules:team"}}
ACCOUNT = {
    "table": "users",
    "columns": ["name"],
    "embed": {"payments": {"table": "payments", "join": {"id": "user_id"}, "columns": ["amount"]}},
}
ACCOUNTS = """
    SELECT id::text, jsonb_build_object('id', id, 'name', name, 'payments', (
        SELECT coalesce(jsonb_agg(jsonb_build_object('amount', amount::text) ORDER BY id), '[]')
          FROM payments WHERE user_id = users.id))
      FROM users"""
CLOSED_WINDOWS = f"""
    SELECT user_id, to_char(start, 'HH24:MI'), to_char(start + '10 min', 'HH24:MI'), sum(amount)::text
      FROM payments, date_bin('10 min', paid_at AT TIME ZONE 'UTC', '{DAY}') start
     WHERE start + '13 min' <= (SELECT max(paid_at) AT TIME ZONE 'UTC' FROM payments) GROUP BY 1, start"""
# With no `late`, it follows its table from now on, and so is rebuilt.
DAILY = {
    "from": "payments",
    "time": "paid_at",
    "window": {"tumbling": "1d"},
    "compute": {"n": "count(*)"},
    "idle": "1s",
}
TOPICS = ("store.public.users", "store.public.payments", "store.account", "spend.results")


def configure(rig):
    (rig.file.parent / "upgrade_rules.py").write_text("def team(row):\n    return {'team': row['team']}\n")
    search = {"accounts": {"from": "account"}, "spend": {"from": "spend"}, "daily": {"from": "daily"}}
    rig.configure(["users", "payments"], search, CACHE | SHAPED, {"partitions": 1}, documents={"account": ACCOUNT})
    document = json.loads(rig.file.read_text())
    rig.file.write_text(json.dumps(document | {"streams": {"spend": SPEND | {"idle": "1s"}, "daily": DAILY}}))


def run_the_release(rig):
    program = released_cdc()
    rig.environment.pop("PYTHONPATH", None)  # or the release would import today's code

    def wait():
        command = [*program, "wait", "--timeout", "240", "-c", rig.file]
        done = subprocess.run(command, env=rig.environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    running = rig.run("--listen", "off", program=program)
    wait()
    rig.sql("UPDATE users SET team = 'team 0', points = 40 WHERE id = 1; DELETE FROM users WHERE id = 6")
    pay(rig, (1, 1, "12:01"), (2, 2, "12:02"), (1, 4, "12:14"))  # the last stays in an open window, in Flink's state
    wait()
    with pytest.raises(FatalError, match=r"Headrace 0\.1\.0"):  # its reader could not step back for an edited file
        rig.wait(None)
    assert running.stop() == 0


def what_must_stay(rig):
    """Each of these would change with a second snapshot, or a view that is filled anew."""
    reads = {
        topic: [each.version for each in rig.records(f"{rig.name}.{topic}") if each.value and each.event["op"] == "r"]
        for topic in TOPICS
    }
    settings = rig.search.indices.get_settings(index=f"{rig.name}*")
    indexes = {name: each["settings"]["index"]["uuid"] for name, each in settings.items() if "daily" not in name}
    generations = {view: rig.cache.hget(f"_cdc:{rig.name}:cache:{view}:meta", "generation") for view in CACHE}
    assert reads["store.public.users"] and reads["store.account"] and len(indexes) == 2 and all(generations.values())
    return reads, indexes, generations


def assert_views_equal_postgres(rig):
    assert rig.documents("accounts") == dict(rig.sql(ACCOUNTS))
    assert windows(rig, "spend") == {tuple(key): total for *key, total in rig.sql(CLOSED_WINDOWS)}

    users = {
        str(id): {"id": id, "name": name, "team": team, "points": points}
        for id, name, team, points in rig.sql("SELECT id, name, team, points::text FROM users")
    }
    assert rig.keys("hash:") == {id: user | {"id": id} for id, user in users.items()}
    assert {id: json.loads(text) for id, text in rig.keys("json:").items()} == users
    assert rig.keys("shaped:") == {id: {"team": user["team"]} for id, user in users.items()}
    teams = rig.sql("SELECT team, array_agg(id::text), count(*)::text, sum(points)::text FROM users GROUP BY 1")
    sets = {key: rig.cache.smembers(key) for key in rig.cache.scan_iter(f"{rig.name}:set:*")}
    assert sets == {f"{rig.name}:set:{team}": set(ids) for team, ids, _, _ in teams}
    assert rig.keys("sum:") == {team: {"n": n, "total": total} for team, _, n, total in teams}
    ranking = dict(rig.cache.zrange(f"{rig.name}:ranking", 0, -1, withscores=True))
    assert ranking == {id: float(user["points"]) for id, user in users.items()}


@pytest.mark.timeout(900)
def test_pipeline_of_the_release_goes_on_with_no_second_snapshot_and_no_wrong_row(rig):
    rig.sql(TABLES)
    configure(rig)
    run_the_release(rig)
    assert_views_equal_postgres(rig)
    stored, earlier_results = what_must_stay(rig), results(rig, "spend")

    # Only the stored bookkeeping can tell what these rows had added to a set or a sum.
    rig.sql("UPDATE users SET team = 'team 2', points = 0.5, name = 'Moved' WHERE id = 1")
    rig.sql("DELETE FROM users WHERE id = 3; INSERT INTO users VALUES (7, 'New', 'team 1', 9)")
    pay(rig, (1, 8, "12:15"), (7, 16, "12:16"))
    rig.start()
    rig.sql("UPDATE users SET points = points + 1 WHERE id = 2")
    pay(rig, (2, 32, "12:30"))
    rig.wait(240)

    assert_views_equal_postgres(rig)
    assert windows(rig, "spend")[1, "12:10", "12:20"] == "12.00"  # from before and after the upgrade
    assert [row["n"] for row in rig.documents("daily").values()] == [6]
    assert what_must_stay(rig) == stored
    assert results(rig, "spend")[:-2] == earlier_results
    pipeline = rig.pipeline()
    assert [report for plan in pipeline.views if not (report := verify(pipeline, plan)).ok] == []
