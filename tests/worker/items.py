"""A table `items` with a view in each store, and the comparison of those with Postgres."""

import json
import threading
from contextlib import closing, contextmanager, suppress

from confluent_kafka import Producer

from cdc.errors import TransientError
from cdc.health.status import status
from cdc.kafka import topics
from cdc.operations.deployment import Deployment
from cdc.worker.loop import ViewWorker
from tests.support.rig import in_order
from tests.support.waiting import eventually

TABLE = """
    CREATE TABLE items (id int PRIMARY KEY, name text);
    INSERT INTO items SELECT n, 'item ' || n FROM generate_series(1, 20) n
"""
SEARCH = {"items": {"from": "items"}}
CACHE = {"items": {"from": "items", "as": "json", "key": "items:{id}"}}


def prepare(rig, search=SEARCH, cache=CACHE, **options):
    rig.sql(TABLE)
    rig.configure(["items"], search=search, cache=cache, **options)


def streaming(rig, **options):
    prepare(rig, **options)
    running = rig.start()
    rig.wait()
    return running


@contextmanager
def stepped_worker(rig):
    """A worker that moves only while the function given waits for a condition."""
    pipeline, never = rig.pipeline(), threading.Event()
    with Deployment(pipeline).running(), closing(ViewWorker(pipeline, pipeline.view("items"))) as worker:

        def step():
            with suppress(TransientError):
                worker.step(never)

        yield lambda condition, timeout=20: eventually(lambda: step() or condition(), timeout, longest_pause=0.05)


def searched(rig):
    return in_order(rig.documents("items").values())


def cached(rig, prefix="items:"):
    values = rig.keys(prefix).values()  # None for a key that was deleted while they were read
    return in_order(json.loads(value) for value in values if value is not None)


def assert_views_equal_table(rig):
    rig.wait()
    rows, sinks = rig.table_rows("items"), rig.pipeline().sinks
    assert "search" not in sinks or searched(rig) == rows
    assert "cache" not in sinks or cached(rig) == rows


def view_status(rig, sink, name="items"):
    [view] = [view for view in status(rig.pipeline()).views if (view.sink, view.name) == (sink, name)]
    return view


def producer(rig, **settings):
    ours = {"bootstrap.servers": rig.addresses["KAFKA_BROKERS"], "partitioner": "murmur2_random", "log_level": 0}
    return Producer(ours | settings)


def event(after, version=2**52):
    return json.dumps({"after": after, "op": "u", "version": version, "source": {"schema_id": 1}}).encode()


def delete_topics(rig, *names):
    kafka = rig.pipeline().kafka
    before = topics.describe(kafka, names).values()
    topics.delete(kafka, names)
    eventually(lambda: not set(before) & set(topics.describe(kafka, names).values()))


def logged(entries, words):
    return [entry for entry in entries if words in entry["event"]]
