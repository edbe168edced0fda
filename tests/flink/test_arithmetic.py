"""Each expression goes through Flink and through Postgres, over the same seeded rows."""

import json
import random
from decimal import Decimal

import pytest

from cdc.errors import FatalError
from tests.flink.streaming import DAY, IN_SHARED_JVM, configure, results

pytestmark = IN_SHARED_JVM

SALES = """CREATE TABLE sales (id serial PRIMARY KEY, shop int, sold_at timestamptz, q int, big bigint,
    amount numeric(12, 2), wide numeric(38, 0), price numeric, weight numeric, f float8, r real, note text)"""
IN_ORDER = "ORDER BY sold_at, id"
EXACT = [
    "count(*)",
    "sum(amount)",
    "sum(q)",
    "sum(big)",
    "sum(wide)",
    "sum(price)",
    "sum(price * weight)",
    "sum(amount * q - 0.125)",
    "sum(q * 2 + 1)",
    "sum(CASE WHEN q > 3 THEN 2000000000 ELSE 0 END)",
    "avg(q)",
    "avg(big)",
    "avg(amount)",
    "avg(price * weight)",
    "avg(DISTINCT q)",
    "avg(price / weight)",
    "sum(DISTINCT price * weight)",
    "count(DISTINCT price * weight)",
    "sum(q) / count(*)",
    "sum(big) / count(*)",
    "sum(amount) / count(*)",
    "100.0 * count(*) FILTER (WHERE amount / q > 20) / count(*)",
    "round(avg(amount), 2)",
    "floor(avg(-q)) + ceil(avg(price)) + abs(avg(-amount)) + mod(sum(amount), 0.7)",
    "coalesce(avg(q) FILTER (WHERE note = 'é'), 0)",
    "coalesce(sum(amount), 0) / nullif(sum(q), 9)",
    "CASE WHEN avg(q) BETWEEN 2.5 AND 5 THEN avg(price) WHEN avg(q) IN (1, 2) THEN 1 ELSE sum(amount) END",
    "avg(CASE q WHEN 1 THEN amount WHEN 2 THEN price ELSE 0 END)",
    "greatest(avg(q), max(amount) FILTER (WHERE q = 1), 4)",
    "max(price * weight)",
    "min(price / weight)",
    "max(price) / 7",
    "stddev(q)",
    "stddev_pop(amount)",
    "var_pop(big)",
    "variance(price)",
    "stddev_samp(DISTINCT q - 4)",
    "CAST(avg(q) AS INT)",
    "CAST(avg(price) AS DECIMAL(30, 3))",
    "CAST(sum(q) AS DECIMAL) / count(*)",
    "sum(CAST(amount AS BIGINT))",
    "avg(char_length(note))",
    "sum(extract(minute FROM sold_at)) / count(*)",
    "count(*) FILTER (WHERE f > 1)",
    "max(f)",
    "min(r)",
]
# Postgres's own sums of floats depend on the order of the rows.
APPROXIMATE = ["sum(f)", "avg(f)", "stddev(f)", "avg(r)", "sum(f) / count(*)", "sqrt(avg(q))"]
SPELT_OTHERWISE = {
    "first_value(note)": f"(array_agg(note {IN_ORDER}) FILTER (WHERE note IS NOT NULL))[1]",
    "last_value(price * weight)": "(array_agg(price * weight ORDER BY sold_at DESC, id DESC) "
    "FILTER (WHERE price * weight IS NOT NULL))[1]",
    "listagg(note, '; ')": f"string_agg(note, '; ' {IN_ORDER})",
    "array_agg(q)": f"array_agg(q {IN_ORDER})",
    "array_agg(DISTINCT q)": "array_agg(DISTINCT q)",
    "array_agg(price * weight) FILTER (WHERE q > 2)": f"array_agg(price * weight {IN_ORDER}) FILTER (WHERE q > 2)",
    "sum(q) / count(*) FILTER (WHERE q = 1)": "sum(q) / nullif(count(*) FILTER (WHERE q = 1), 0)",
}
EXPRESSIONS = {each: each for each in (*EXACT, *APPROXIMATE)} | SPELT_OTHERWISE
CLOSED = {"late": "dead_letter"}
IN_WINDOW = "sold_at >= %(window_start)s AND sold_at < %(window_end)s"
UP_TO_EVENT = "sold_at >= %(window_start)s AND sold_at < %(window_end)s::timestamptz + '1 ms'"
WINDOWS = {
    "following": {"window": {"tumbling": "10m"}},
    "hopping": {"window": {"hopping": "10m", "every": "5m"}, **CLOSED},
    "early": {"window": {"tumbling": "10m"}, "early": True, **CLOSED},
    "session": {"window": {"session": "2m"}, "early": True},
    "sliding": {"window": {"sliding": "5m"}},
}


def sale(draw):
    def decimal(whole, places):
        number = Decimal(draw.randrange(-(10 ** (whole + places)) // 4, 10 ** (whole + places)) or 1)
        return number.scaleb(-places)

    values = {
        "q": draw.randint(1, 9),
        "big": draw.choice([2**63 - 1, 2**63 - draw.randrange(1, 10**6), -draw.randrange(10**9), 3]),
        "amount": decimal(draw.choice([0, 2, 9]), 2),
        "wide": 10**38 - draw.randrange(1, 100),
        "price": decimal(draw.choice([0, 3, 12]), draw.choice([0, 2, 9])) * draw.choice([1, Decimal("1.000000")]),
        "weight": decimal(1, draw.choice([0, 7, 18])),
        "f": draw.uniform(0, 3),
        "r": round(draw.uniform(0, 3), 2),
        "note": draw.choice(["a", "é", "it's", ""]),
    }
    # Many share a millisecond, and some the whole time.
    time = f"{DAY} 12:{draw.randrange(40):02}:00.000{draw.randrange(3)}Z"
    return {name: None if draw.random() < 0.15 else value for name, value in values.items()} | {
        "shop": draw.randrange(4),
        "sold_at": time,
    }


def insert(rig, sales):
    with rig.connect(autocommit=True) as connection:
        for each in sales:
            places = ", ".join(f"%({name})s" for name in each)
            connection.execute(f"INSERT INTO sales ({', '.join(each)}) VALUES ({places})", each)


def comparable(ours, theirs):
    """As the type that Postgres gave, which must be that of our JSON too."""
    if isinstance(theirs, list):
        return list(map(comparable, ours, theirs)) if ours and len(ours) == len(theirs) else ours
    return Decimal(ours) if isinstance(theirs, Decimal) and isinstance(ours, str) else ours


def differences(rig, row, rows_of_window):
    [expected] = rig.sql(
        f"SELECT {', '.join(EXPRESSIONS.values())} FROM sales WHERE shop = %(shop)s AND {rows_of_window}", row
    )
    for number, (expression, theirs) in enumerate(zip(EXPRESSIONS, expected, strict=True)):
        ours = comparable(row[f"c{number}"], theirs)
        if isinstance(theirs, float) or (theirs and expression in APPROXIMATE):
            ours, theirs = (each and float(each) for each in (ours, theirs))
            theirs = pytest.approx(theirs, rel=1e-12 * (expression in APPROXIMATE), abs=0, nan_ok=True)
        if ours != theirs or (isinstance(theirs, int) and not isinstance(ours, int)):
            yield expression, ours, theirs


@pytest.mark.extended
@pytest.mark.parametrize("settings", WINDOWS.values(), ids=WINDOWS)
def test_compute_equals_postgres(rig, settings):
    draw, follows = random.Random(19), len(settings) == 1 and "tumbling" in settings["window"]
    rig.sql(SALES)
    compute = {f"c{number}": expression for number, expression in enumerate(EXPRESSIONS)}
    stream = {"from": "sales", "time": "sold_at", "watermark": "1h", "by": ["shop"], "compute": compute}
    configure(rig, ["sales"], {"figures": stream | settings})
    rig.start()
    rig.wait(240)
    wild = [sale(draw) | {"f": f, "shop": shop % 2} for shop, f in enumerate([1e20, "NaN", "Infinity", "-Infinity"])]
    insert(rig, [*wild, *(sale(draw) for _ in range(70))])
    if follows:
        rig.wait(240)
        rig.sql("DELETE FROM sales WHERE id <= 3 OR id % 7 = 0")
        rig.sql("UPDATE sales SET price = amount + 0.01, q = 10 - q, shop = id % 4 WHERE id % 3 = 0")
    elif not settings.get("early"):
        insert(rig, [{"shop": 9, "sold_at": f"{DAY} 23:00Z"}])
    rig.wait(240)

    latest = {}
    for event in results(rig, "figures"):
        row = event["after"] or event["before"]
        latest[row["shop"], row.get("window_end" if "sliding" in settings["window"] else "window_start")] = event[
            "after"
        ]
    rows = [each for each in latest.values() if each]
    assert len(rows) >= 15
    within = UP_TO_EVENT if "sliding" in settings["window"] else IN_WINDOW
    wrong = {expression: both for row in rows for expression, *both in differences(rig, row, within)}
    assert not wrong, json.dumps(wrong, indent=1, default=str)


@pytest.mark.extended
def test_later_stream_reads_a_quotient_and_an_overflow_is_never_silent(rig):
    rig.sql(SALES)
    window = {"from": "sales", "time": "sold_at", "window": {"tumbling": "1d"}}
    inputs = {"daily": {"from": "daily", "as": "table"}}
    streams = {
        "daily": window | {"compute": {"basket": "avg(q)", "doubled": "max(big * 2)"}},
        "best": {"inputs": inputs, "sql": "SELECT 0 id, MAX(basket) AS basket FROM daily", "key": "id"},
    }
    configure(rig, ["sales"], streams)
    insert(rig, [{"sold_at": DAY, "q": q} for q in (0, 1, 1)])
    rig.start()
    rig.wait(240)
    assert [(Decimal(rig.documents("best")["0"]["basket"]),)] == rig.sql("SELECT avg(q) FROM sales")
    insert(rig, [{"sold_at": DAY, "big": 2**62}])
    with pytest.raises(FatalError, match="bigint out of range"):
        rig.wait(240)
