"""A rig's pipeline with streams, each of which has a search view of its name."""

import json
import re

import pytest

from cdc.operations import dlq
from tests.examples.example import CONFIG

# Marks for files that one worker runs, so that Flink warms up once for them all.
IN_SHARED_JVM = [pytest.mark.usefixtures("jvm"), pytest.mark.xdist_group("jvm"), pytest.mark.early]
# One worker alone would still be at them long after the others had ended.
IN_SECOND_JVM = [pytest.mark.usefixtures("jvm"), pytest.mark.xdist_group("second-jvm"), pytest.mark.early]

DAY = "2026-03-01"
PAYMENTS = """CREATE TABLE payments (
    id serial PRIMARY KEY, user_id int, amount numeric(12, 2), paid_at timestamptz, note text)"""
SPEND = {
    "from": "payments",
    "time": "paid_at",
    "watermark": "3m",
    "window": {"tumbling": "10m"},
    "by": ["user_id"],
    "compute": {"total": "sum(amount)"},
    "late": "dead_letter",
}


def configure(rig, tables, streams, partitions=1, flink=None, cache=None, **kafka):
    views = {name: {"from": name} for name in streams}
    rig.configure(tables, search=views, cache=cache, kafka={"partitions": partitions, **kafka})
    document = json.loads(rig.file.read_text())
    document |= {"streams": {name: {"idle": "1s", **each} for name, each in streams.items()}, "flink": flink or {}}
    rig.file.write_text(json.dumps(document, indent=2))


def start_example(rig, name, search_view, watermark=None):
    """Only names change, since other tests share these servers, and how long a stream waits."""
    rig.sql((CONFIG / f"{name}.sql").read_text())
    text = re.sub(r"(?m)^name: \w+", f"name: {rig.name}", (CONFIG / f"{name}.yaml").read_text())
    text = re.sub(r'(?m)^ +key: "', rf"\g<0>{rig.name}:", text)
    text = re.sub(r"(?m)^    (key|by): \[", r"    idle: 1s\n\g<0>", text)
    text = re.sub(r"watermark: \w+", f"watermark: {watermark}", text) if watermark else text
    text = text.replace(f"      {search_view}: {{", f"      {rig.name}-{search_view}: {{")
    rig.file.write_text(text.replace("type: elasticsearch", f"type: {rig.search_type}"))
    rig.start()
    rig.wait(240)


def at(time):
    return f"{DAY}T{time}{':00' * (2 - time.count(':'))}Z"


def pay(rig, *payments):
    """Each is (user, amount, time of day), and a transaction of its own."""
    with rig.connect(autocommit=True) as connection:
        for user, amount, time in payments:
            insert = "INSERT INTO payments (user_id, amount, paid_at) VALUES (%s, %s, %s)"
            connection.execute(insert, [user, amount, time and at(time)])


def windows(rig, view, *more):
    """Each total, by its user and the times of day that bound it."""
    rows = rig.documents(view).values()
    return {
        (row["user_id"], row["window_start"][11:16], row["window_end"][11:16], *map(row.get, more)): row["total"]
        for row in rows
    }


def figures(rig, stream):
    return rig.pipeline().streams[stream].status().stream


def late_keys(rig, stream):
    return [json.loads(each.letter.key) for each in dlq.late(rig.pipeline()) if each.late_for == stream]


def results(rig, stream, settled=False):
    """The stream's own events, in order."""
    records = rig.records(f"{rig.name}.{stream}.results", settled)
    return sorted((record.event for record in records if record.value), key=lambda event: event["version"])
