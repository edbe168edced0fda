"""Many payments out of order, and the exact account of them."""

import random
from collections import Counter
from datetime import UTC, datetime, timedelta

from confluent_kafka import murmur2

from tests.flink.streaming import SPEND, figures, late_keys, results

EVENTS, PARTITIONS, IDLE_PARTITION = 100_000, 4, 3
START = datetime(2026, 3, 1, tzinfo=UTC)


def disordered_events():
    """Four a second, of which one in twenty is up to 20 minutes behind."""
    draw = random.Random(8)
    ids = (n for n in range(2 * EVENTS) if murmur2(b'{"id":%d}' % n, PARTITIONS) != IDLE_PARTITION)
    for step, number in zip(range(EVENTS), ids, strict=False):
        behind = draw.uniform(0, 1200 if draw.random() < 0.05 else 100)
        yield number, draw.randrange(20), draw.randrange(1000), START + timedelta(seconds=step / 4 - behind)


def send(rig, events):
    with (
        rig.connect() as connection,
        connection.cursor().copy("COPY payments (id, user_id, amount, paid_at) FROM STDIN") as copy,
    ):
        for event in events:
            copy.write_row(event)


def assert_each_counted_or_late(rig, stream, events):
    """Closes every window first."""
    send(rig, [(-1, 0, 0, START + timedelta(days=1))])
    rig.wait(600)
    late = Counter(key["id"] for key in late_keys(rig, stream))
    counts, totals = Counter(), Counter()
    for number, user, amount, time in events:
        if number not in late:
            window = user, f"{time:%Y-%m-%dT%H:%M}"[:-1] + "0:00Z"
            counts[window] += 1
            totals[window] += amount
    found = [(row["user_id"], row["window_start"], row["n"], row["total"]) for row in rig.documents(stream).values()]
    assert sorted(found) == sorted((*window, n, f"{totals[window]}.00") for window, n in counts.items())
    assert sum(n for _, _, n, _ in found) + late.total() == len(events)
    assert len(results(rig, stream)) == len(found)  # so none was written twice
    status = figures(rig, stream)
    assert (status.counted, status.late) == (counts.total() + 1, late.total())
    print(f"{counts.total()} counted + {late.total()} late = {len(events)}")
    return late.total()


COUNTED = SPEND | {"compute": {"n": "count(*)", "total": "sum(amount)"}, "parallelism": 2}
