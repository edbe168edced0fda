"""Generated histories, over random windows, zones and aggregates, end equal to Postgres through kills."""

import os
import random
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import psutil
import pytest

from cdc.verify import verify
from tests.flink.streaming import configure, figures
from tests.support.waiting import eventually

FIRST_SEED = int(os.environ.get("CDC_TEST_FIRST_SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("CDC_TEST_SEEDS", 1)))
STREAMS, CHANGES_A_ROUND = 4, 400

ORDERS = """CREATE TABLE orders (
    id int PRIMARY KEY, shop int, region text, price numeric, quantity int, fee numeric(8, 2), paid boolean,
    ordered_at timestamptz, shipped_at timestamp, note text)"""
ZONES = ["UTC", "Europe/Berlin", "America/Sao_Paulo", "America/Havana", "Asia/Kolkata", "Australia/Lord_Howe"]
# Each is a length, a step, and the field of date_trunc that gives the step.
WINDOWS = [
    *((f"1 {unit}", f"1 {unit}", unit) for unit in ("hour", "day", "week", "month", "year")),
    ("3 months", "3 months", "quarter"),
    ("3 days", "1 day", "day"),
    ("2 weeks", "1 week", "week"),
    ("2 months", "1 month", "month"),
]
AGGREGATES = [
    "count(*)",
    "count(fee)",
    "count(DISTINCT quantity)",
    "sum(fee)",
    "sum(quantity)",
    "sum(price * quantity)",
    "sum(price * price)",
    "sum(fee) FILTER (WHERE paid)",
    "sum(CASE WHEN paid THEN price ELSE 0 END)",
    "avg(quantity)",
    "avg(price)",
    "round(avg(fee), 2)",
    "min(price)",
    "max(quantity)",
    "max(fee) - min(fee)",
]
# When the clocks changed in those zones.
CHANGES = ["2025-03-30T01", "2025-10-26T01", "2018-11-04T03", "2018-02-18T02", "2025-11-02T05", "2025-04-05T15"]
WILD = ["0100-06-01", "1582-10-10", "1893-03-31T23", "1969-12-31T23:59:59.999999", "2999-01-01", "9000-12-31"]


def random_stream(draw):
    length, step, field = draw.choice(WINDOWS)
    window = {"tumbling": length} if length == step else {"hopping": length, "every": step}
    return field, {
        "from": "orders",
        "time": draw.choice(["ordered_at", "ordered_at", "shipped_at"]),
        "window": window | {"timezone": draw.choice(ZONES)},
        "by": draw.sample(["shop", "region"], draw.randrange(3)),
        "compute": {f"a{number}": each for number, each in enumerate(draw.sample(AGGREGATES, 5))},
        "parallelism": draw.choice([1, 2]),
    }


def random_time(draw):
    if (chance := draw.random()) < 0.05:
        return None if chance < 0.02 else datetime.fromisoformat(draw.choice(WILD)).replace(tzinfo=UTC)
    spread = draw.choice([0, 2, 30, 1000])
    return datetime.fromisoformat(draw.choice(CHANGES)).replace(tzinfo=UTC) + timedelta(
        hours=draw.uniform(-spread, spread)
    )


def random_values(draw):
    values = {
        "shop": draw.randrange(3),
        "region": draw.choice(["north", "süd", ""]),
        "price": Decimal(draw.randrange(-(10**9), 10**10)).scaleb(-draw.choice([2, 5, 8])),
        "quantity": draw.randrange(1, 9),
        "fee": Decimal(draw.randrange(10_000)).scaleb(-2),
        "paid": draw.random() < 0.7,
        "note": str(draw.random()),
    }
    values = {name: None if draw.random() < 0.05 else value for name, value in values.items()}
    shipped = random_time(draw)
    return values | {"ordered_at": random_time(draw), "shipped_at": shipped and shipped.replace(tzinfo=None)}


def change(rig, draw):
    with rig.connect() as connection:
        for _ in range(CHANGES_A_ROUND):
            number, values, kind = draw.randrange(600), random_values(draw), draw.random()
            if kind < 0.5:
                insert = f"INSERT INTO orders (id, {', '.join(values)}) VALUES (%s{', %s' * len(values)})"
                connection.execute(f"{insert} ON CONFLICT DO NOTHING", [number, *values.values()])
            elif kind < 0.8:
                some = draw.sample(list(values), draw.randint(1, 3))
                update = f"UPDATE orders SET {', '.join(f'{name} = %s' for name in some)} WHERE id = %s"
                connection.execute(update, [*map(values.get, some), number])
            elif kind < 0.85:
                connection.execute("UPDATE orders SET id = %s WHERE id = %s", [draw.randrange(10**3, 10**9), number])
            else:
                connection.execute("DELETE FROM orders WHERE id = %s", [number])
            if draw.random() < 0.3:
                connection.rollback() if draw.random() < 0.05 else connection.commit()


def in_postgres(rig, field, stream):
    """By date_trunc, as a user would ask."""
    window, by = stream["window"], stream["by"]
    zone, step = window["timezone"], window.get("every") or window["tumbling"]
    hops = int(window["hopping"].split()[0]) if "hopping" in window else 1
    time = "ordered_at" if stream["time"] == "ordered_at" else "(shipped_at AT TIME ZONE 'UTC')"
    start = f"(date_trunc('{field}', {time} AT TIME ZONE '{zone}') - hop * interval '{step}')"
    bounds = f"{start} AT TIME ZONE '{zone}', ({start} + {hops} * interval '{step}') AT TIME ZONE '{zone}'"
    if field == "hour":
        bounds = f"date_trunc('hour', {time}, '{zone}'), date_trunc('hour', {time}, '{zone}') + interval '1 hour'"
    rows = rig.sql(
        f"""SELECT {", ".join([bounds, *by, *stream["compute"].values()])}
              FROM orders, generate_series(0, {hops - 1}) hop WHERE {time} IS NOT NULL
             GROUP BY {", ".join(["1, 2", *by])}"""
    )
    return {tuple(row[: 2 + len(by)]): list(row[2 + len(by) :]) for row in rows}


def in_view(rig, name, stream):
    def moment(text):
        return datetime.fromisoformat(text).replace(tzinfo=UTC)

    return {
        (moment(row["window_start"]), moment(row["window_end"]), *map(row.get, stream["by"])): [
            None if row[each] is None else Decimal(row[each]) for each in stream["compute"]
        ]
        for row in rig.documents(name).values()
    }


@pytest.mark.extended
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("seed", SEEDS)
def test_windows_end_equal_to_postgres(rig, seed):
    def kill(victim):
        with suppress(psutil.Error, IndexError):  # it is still being restarted
            process = running.child("store" if victim == "reader" else "s0")
            (process.children()[0] if victim == "java" else process).kill()

    draw = random.Random(seed)
    streams = {f"s{number}": random_stream(draw) for number in range(STREAMS)}
    rig.sql(ORDERS)
    change(rig, draw)
    configure(rig, ["orders"], {name: stream for name, (_, stream) in streams.items()}, partitions=3)
    running = rig.run()
    rig.wait(400)
    for victim in draw.sample(["java", "streams", "reader"], 3):
        counted = figures(rig, "s0").counted
        change(rig, draw)
        eventually(lambda: figures(rig, "s0").counted > counted, 300)  # noqa: B023
        kill(victim)
        change(rig, draw)
        if draw.random() < 0.3:
            rig.sql(f"ALTER TABLE orders ADD {victim} int DEFAULT 1")  # which has every row sent again
        if draw.random() < 0.5:
            rig.wait(400)
    rig.wait(400)

    for name, (field, stream) in streams.items():
        assert in_view(rig, name, stream) == in_postgres(rig, field, stream), stream
    pipeline = rig.pipeline()
    assert [report for plan in pipeline.views if not (report := verify(pipeline, plan)).ok] == []
