"""Each form of top-N over changing rows, against the same query in Postgres."""

import random

import pytest

from cdc_flink.plan import open_plan
from tests.flink.streaming import IN_SECOND_JVM
from tests.support.topics import compacted

pytestmark = IN_SECOND_JVM

SCORES = """CREATE TABLE scores (
    id int PRIMARY KEY, team int, points numeric(6, 1), ratio float8, name text COLLATE "C", code bytea,
    seen timestamptz, tags int[])"""
TOTALS = "(SELECT team, SUM(points) AS total FROM scores GROUP BY team) AS totals"
ALMOST_HALF = "0.499999999999999999"  # as a float it is a half, and so would round the other way


def numbered(columns, window, most, source="scores"):
    ranked = f"SELECT *, ROW_NUMBER() OVER ({window}) AS place FROM {source}"
    return f"SELECT {columns} FROM ({ranked}) AS ranked WHERE place <= {most}"


# Each gives a key `k` and a value `v`, and is valid in both dialects.
FORMS = {
    "sums": numbered("place AS k, team AS v", "ORDER BY total DESC NULLS LAST, team NULLS FIRST", 3, TOTALS),
    "ties": numbered(f"place AS k, points * 10 + {ALMOST_HALF} AS v", "ORDER BY points NULLS LAST", 40),
    "teams": numbered(
        "id AS k, CARDINALITY(tags) AS v", "PARTITION BY team ORDER BY ratio DESC NULLS FIRST, code NULLS LAST, id", 2
    ),
    "newest": numbered("id AS k, team AS v", "PARTITION BY team, name ORDER BY seen DESC, id", 1),
    "page": "SELECT id AS k, team AS v FROM scores ORDER BY name DESC NULLS LAST, id LIMIT 9 OFFSET 2",
    "any": "SELECT 0 AS k, COUNT(*) AS v FROM (SELECT id FROM scores LIMIT 7) AS few",
}
QUERY = "\nUNION ALL\n".join(
    f"SELECT CAST('{name}' AS VARCHAR) AS form, CAST(k AS INT) AS k, CAST(ROUND(v, 0) AS INT) v FROM ({query}) q"
    for name, query in FORMS.items()
)


# Alone in its stream, so that Flink knows `id` to be its key, and would lose a row whose insert came before its delete.
PLACES = numbered("id, place", "ORDER BY points DESC NULLS LAST, id", 12) + " AND place > 2"


def change(rig, draw, changes):
    def maybe(*values):
        return draw.choice([None, *values])

    with rig.connect() as connection:
        for _ in range(changes):
            connection.execute("DELETE FROM scores WHERE id = %s", [draw.randrange(400)])
            row = [
                draw.randrange(400),
                maybe(*range(8)),
                maybe(*(half / 2 for half in range(-10, 10))),
                maybe(0.0, -0.0, -1.5, -2.5) if draw.random() < 0.2 else -draw.random(),
                maybe("", "a", "B", "é", "ab"),
                maybe(b"", b"\x01", b"\x7f", b"\x80", b"\x01\x00"),
                f"2020-01-01 00:00:{draw.randrange(9):02}Z",
                maybe([], [1], [2, None]),
            ]
            connection.execute(
                """INSERT INTO scores VALUES (%s, %s, %s, %s, %s, %s, %s, %s) ON CONFLICT (id) DO UPDATE
                   SET team = excluded.team, points = excluded.points, ratio = excluded.ratio, name = excluded.name""",
                row,
            )


@pytest.mark.extended
def test_top_n_equals_postgres_through_updates_deletes_ties_and_a_restart(rig):
    def assert_equal():
        rig.wait(240)
        for name, stream in streams.items():
            rows = compacted(rig.records(f"{rig.name}.{name}.results")).values()
            assert {tuple(row.values()) for row in rows} == set(rig.sql(stream["sql"]))

    rig.sql(SCORES)
    inputs = {"scores": {"from": "scores", "as": "table"}}
    streams = {
        "top": {"inputs": inputs, "sql": QUERY, "key": ["form", "k"], "parallelism": 2},
        "places": {"inputs": inputs, "sql": PLACES, "key": ["id"]},
    }
    rig.configure(["scores"])
    rig.set_keys(streams=streams)
    draw = random.Random(1)
    change(rig, draw, 300)
    rig.start("store", "places")
    running = rig.start("top")
    assert_equal()
    change(rig, draw, 1000)
    assert_equal()

    running.stop()
    rig.start("top")
    rig.sql("DELETE FROM scores WHERE points < 0 OR name > 'a' OR ratio IS NULL")  # most of those that were first
    change(rig, draw, 100)
    assert_equal()
    rig.sql("DELETE FROM scores WHERE id > 12")
    assert_equal()

    plan = rig.pipeline().streams["top"].context.build().compiled.plan
    assert ALMOST_HALF in plan
    assert (plan.count("cdc.TopN"), open_plan(plan).waiting_kinds) == (len(FORMS), set())
