"""Events that share a millisecond go by their full time, and then by commit order."""

import random

import pytest

from tests.flink.streaming import IN_SECOND_JVM, configure
from tests.support.waiting import eventually

pytestmark = IN_SECOND_JVM

USERS = 50
KINDS = ["failed", "failed", "failed", "success"]
PATTERN = """
    SELECT * FROM logins MATCH_RECOGNIZE (
      PARTITION BY user_id ORDER BY {time} MEASURES s.id AS id
      PATTERN (f{{3}} s) DEFINE f AS kind = 'failed', s AS kind = 'success')"""
PREVIOUS = "SELECT id, LAG(id) OVER (PARTITION BY user_id ORDER BY tried_at) AS previous FROM logins"
AS_OF = "SELECT l.id, r.rate FROM logins l JOIN rates FOR SYSTEM_TIME AS OF l.tried_at r ON r.kind = l.kind"
EARLIEST = "SELECT id FROM logins ORDER BY NULLIF(user_id, 0), id LIMIT 4"
LATEST = """
    SELECT * FROM (SELECT *, ROW_NUMBER() OVER (PARTITION BY user_id ORDER BY tried_at DESC) AS n FROM logins)
    WHERE n = 1"""


def stream(sql, key, **logins):
    return {"inputs": {"logins": {"from": "logins", "watermark": "1s", **logins}}, "sql": sql, "key": key}


@pytest.mark.extended
def test_patterns_and_ranks_see_the_order_that_postgres_has_and_an_alert_needs_no_later_row(rig):
    rig.sql("CREATE TABLE logins (id int PRIMARY KEY, user_id int, kind text, tried_at timestamptz, number serial)")
    streams = {
        "by_column": stream(PATTERN.format(time="tried_at"), "id", time="tried_at"),
        "by_commit": stream(PATTERN.format(time="commit_time"), "id"),
        "previous": stream(PREVIOUS, "id", time="tried_at"),
        "as_of": stream(AS_OF, "id", time="tried_at"),
        "earliest": stream(EARLIEST, "id", **{"as": "table"}),
        "latest": stream(LATEST, "user_id", time="tried_at"),
        "latest_event": stream(LATEST, "user_id", time="tried_at", **{"as": "events"}),
    }
    streams["as_of"]["inputs"]["rates"] = {"from": "rates", "as": "table", "time": "since"}
    rig.sql("CREATE TABLE rates (kind text PRIMARY KEY, rate int, since timestamptz)")
    configure(rig, ["logins", "rates"], streams, partitions=4)
    rig.start()
    rig.wait(300)

    # All in one millisecond. Odd users' times differ within it, against the order of their commits.
    rig.sql("INSERT INTO rates VALUES ('failed', 1, '2026-03-01 12:00Z')")
    rig.sql("UPDATE rates SET rate = 2, since = since + '2 microseconds'")
    draw = random.Random(1)
    ids, rows = draw.sample(range(10**6), 8 * USERS), []
    for user in range(2 * USERS):
        micros = [3, 2, 1, 0] if user % 2 else [0] * 4
        kinds = KINDS if user < USERS else KINDS[::-1]
        rows += [
            (ids.pop(), user, kind, f"2026-03-01 12:00:00.00000{n}Z") for kind, n in zip(kinds, micros, strict=True)
        ]
    with rig.connect(autocommit=True) as connection:
        connection.cursor().executemany("INSERT INTO logins VALUES (%s, %s, %s, %s)", rows)
    eventually(
        lambda: len(rig.documents("previous")) == len(rows) and rig.documents("by_commit") and rig.documents("as_of"),
        120,
    )
    rig.wait()

    def users(view):
        return sorted(row["user_id"] for row in rig.documents(view).values())

    assert users("by_commit") == list(range(USERS))
    assert users("by_column") == [user for user in range(2 * USERS) if (user < USERS) != bool(user % 2)]
    previous = rig.sql("SELECT id, lag(id) OVER (PARTITION BY user_id ORDER BY tried_at, number) FROM logins")
    assert {row["id"]: row["previous"] for row in rig.documents("previous").values()} == dict(previous)
    assert {row["id"] for row in rig.documents("earliest").values()} == {id for (id,) in rig.sql(EARLIEST)}
    rates = "SELECT id, 1 + (tried_at >= since)::int FROM logins JOIN rates USING (kind)"
    assert {row["id"]: row["rate"] for row in rig.documents("as_of").values()} == dict(rig.sql(rates))
    latest = dict(rig.sql("SELECT DISTINCT ON (1) user_id, id FROM logins ORDER BY 1, tried_at DESC, number DESC"))
    for view in ("latest", "latest_event"):
        assert {row["user_id"]: row["id"] for row in rig.documents(view).values()} == latest
        assert not any(name.startswith("$") for name in rig.documents(view)["0"])

    rig.sql("DELETE FROM logins WHERE user_id = 0")
    rig.wait()
    assert ("0" in rig.documents("latest"), "0" in rig.documents("latest_event")) == (False, True)
