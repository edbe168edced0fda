"""`cdc why` in each of its six main verdicts, on a topic of ten million records.

The rows that it is asked about are the topic's oldest, and the worker stands still halfway through. The change that
waits is in the middle of its backlog. The other records are copies of a real event under other keys, which a plain
producer writes, since the reader would take minutes. So are the heads of the checkpoint that Kafka has yet to compact.
"""

import json
import statistics
import subprocess
import time
from contextlib import closing, suppress
from functools import partial

from confluent_kafka import TopicPartition

from benchmarks.bench.bench import WAIT_SECONDS, Bench, cdc_run, configure
from benchmarks.bench.outcomes import ContestantFailed, Outcome, Outcomes, in_turn
from cdc.errors import FatalError
from cdc.health.observer import Observer, read_checkpoint
from cdc.kafka import topics
from cdc.kafka.checkpoint import HEAD_KEY
from cdc.operations.wait import Deadline, wait_for_reader
from cdc.rows import NULL, envelope_template
from tests.support.rig import Rig
from tests.support.running import CDC

RECORDS = 10_000_000
HEADS = 60_000  # ten minutes, which is a segment of the checkpoint topic, at 100 commits a second
RUNS = 3
SLOWEST = "the slowest verdict"
KEYS = {"no_row": 0, "left_out": 1, "waiting": 2, "rejected": 3, "edited": 4, "right": 5}

_ROWS = 100
_RECORDS_AT_ONCE = 10_000
_TABLE = f"""
    CREATE TABLE items (id int PRIMARY KEY, name text, price int, code text);
    INSERT INTO items SELECT n, md5(n::text), n - 1, CASE n WHEN 3 THEN 'x' ELSE '1' END
      FROM generate_series(1, {_ROWS}) n
"""
_SEARCH = {"from": "items", "where": {"price": {"gt": 0}}, "mappings": {"properties": {"code": {"type": "integer"}}}}


def measure(bench: Bench) -> Outcomes:
    records = bench.scaled(RECORDS)
    with bench.rig("elasticsearch", "redis") as rig:
        rig.sql(_TABLE)
        configure(rig, ["items"], search={"items": _SEARCH}, cache={"item": {"from": "items", "key": "item:{id}"}})
        with cdc_run(rig), suppress(FatalError):  # it names the dead letter once all else has arrived
            rig.wait(WAIT_SECONDS)
        _repeat_head(rig, bench.scaled(HEADS))
        rig.search.update(index=f"{rig.name}-items", id=str(KEYS["edited"]), doc={"name": "edited"})
        with cdc_run(rig, only="store"), Observer(rig.pipeline()) as observer:
            _fill(rig, range(records // 2))
            _move_worker_to_the_end(observer)
            _fill(rig, range(records // 2, records * 3 // 4))
            rig.sql(f"UPDATE items SET name = 'new' WHERE id = {KEYS['waiting']}")
            wait_for_reader(observer, "store", Deadline(WAIT_SECONDS), lambda _: None)
            _fill(rig, range(records * 3 // 4, records))
            outcomes = in_turn({verdict: partial(_ask, rig, verdict) for verdict in KEYS})
    slowest = max(outcomes.values(), key=lambda each: each.figures.get("command_seconds", float("inf")))
    return outcomes | {SLOWEST: slowest}


def _fill(rig: Rig, numbers: range) -> None:
    """Versions follow the clock, as a reader's do."""
    source = {"name": "store", "db": rig.name, "schema": "public", "table": "items"}
    template, topic, version = envelope_template(source, 1), rig.topic("items"), 0
    producer = rig.pipeline().kafka.producer(overrides={"linger.ms": 50, "delivery.report.only.error": True})
    for start in numbers[::_RECORDS_AT_ONCE]:
        version = max(version, time.time_ns() // 1000)
        now_ms = version // 1000
        for number in range(_ROWS + 1 + start, _ROWS + 1 + min(start + _RECORDS_AT_ONCE, numbers.stop)):
            version += 1
            row = b'{"id":%d,"name":"%032x","price":%d,"code":"1"}' % (number, number**5 % 2**128, number % 1000)
            producer.produce(topic, template % (NULL, row, b"c", now_ms, version, 1, 1, now_ms), b'{"id":%d}' % number)
        while len(producer) > 4 * _RECORDS_AT_ONCE:
            producer.poll(0.01)
    if producer.flush(WAIT_SECONDS):
        raise ContestantFailed("Kafka did not take the records.")


def _repeat_head(rig: Rig, count: int) -> None:
    """Each in a batch of its own, as a commit writes it."""
    pipeline = rig.pipeline()
    checkpoint = read_checkpoint(pipeline, "store")
    producer = pipeline.kafka.producer(overrides={"batch.num.messages": 1, "delivery.report.only.error": True})
    for _ in range(count):
        producer.produce(checkpoint.name, checkpoint.latest[HEAD_KEY], HEAD_KEY)
    if producer.flush(WAIT_SECONDS):
        raise ContestantFailed("Kafka did not take the checkpoint's records.")


def _move_worker_to_the_end(observer: Observer) -> None:
    plan, kafka = observer.pipeline.view("items"), observer.pipeline.kafka
    group = observer.contexts[plan].group(observer.views[plan].generations()[0])
    ends = topics.end_offsets(kafka, observer.topic(plan))
    with closing(kafka.consumer(group)) as consumer:
        consumer.commit(offsets=[TopicPartition(plan.source.topic, *each) for each in ends.items()], asynchronous=False)


def _ask(rig: Rig, verdict: str) -> Outcome:
    command, seconds = [*CDC, "why", "items", str(KEYS[verdict]), "--json", "-c", rig.file], []
    for _ in range(RUNS):
        began = time.monotonic()
        done = subprocess.run(command, env=rig.environment, capture_output=True, timeout=WAIT_SECONDS)
        seconds.append(time.monotonic() - began)
        if (answer := json.loads(done.stdout))["verdict"] != verdict:
            raise ContestantFailed(f"It answered: {answer['summary']}")
    return Outcome({"command_seconds": statistics.median(seconds)})
