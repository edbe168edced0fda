"""A store that is slow or away costs only its own view's lag. `make backpressure` measures the memory."""

import threading
from collections import defaultdict
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

from cdc.kafka import records
from cdc.worker import consumer
from cdc.worker.batch_size import TRIAL_RECORDS
from cdc.worker.shaping import ShapedView
from chaos.backpressure import TROUBLES
from tests.support.waiting import eventually
from tests.worker.items import CACHE, assert_views_equal_table, cached, prepare, searched, stepped_worker, streaming

BATCH = 1000
MANY_CHANGES = "DO $$ BEGIN FOR round IN 1..500 LOOP UPDATE items SET name = round; END LOOP; END $$"


@pytest.fixture
def taken(monkeypatch):
    """The sizes of the batches that each worker's consumer has given, which are kept to about `BATCH`."""
    sizes = defaultdict(list)

    def take_and_count(consumer, wait_seconds, most):
        found, reached = records.poll_records(consumer, wait_seconds, min(most, BATCH))
        sizes[id(consumer)].append(len(found))
        return found, reached

    monkeypatch.setattr(consumer, "poll_records", take_and_count)
    return sizes


def route_through(rig, link, variable):
    port = urlsplit(rig.addresses[variable]).port
    rig.environment[variable] = rig.addresses[variable].replace(f":{port}", f":{link.route(port)}")


def assert_reader_frees_the_wal(rig):
    [(lsn,)] = rig.sql("SELECT pg_current_wal_lsn()")
    confirmed = "SELECT 1 FROM pg_replication_slots WHERE slot_name = %s AND confirmed_flush_lsn >= %s"
    eventually(lambda: rig.sql(confirmed, [rig.slot, lsn]))


@contextmanager
def blocked(monkeypatch, applies_to):
    """Writes wait, as if the store had stopped answering this one view."""
    release, apply = threading.Event(), ShapedView.apply

    def wait_and_apply(view, generation, batch):
        if applies_to(generation):
            release.wait()
        return apply(view, generation, batch)

    monkeypatch.setattr(ShapedView, "apply", wait_and_apply)
    try:
        yield
    finally:
        release.set()


@pytest.mark.parametrize(
    ("variable", "behind", "current"), [("ELASTICSEARCH_URL", searched, cached), ("REDIS_URL", cached, searched)]
)
def test_store_in_trouble_holds_up_neither_the_reader_nor_the_other_store(rig, link, variable, behind, current):
    route_through(rig, link, variable)
    streaming(rig)
    for name, trouble in TROUBLES.items():
        with trouble(link):
            rig.sql("UPDATE items SET name = %s", [name])
            assert_reader_frees_the_wal(rig)
            eventually(lambda: current(rig) == rig.table_rows("items"))
            assert name == "slow" or behind(rig) != rig.table_rows("items")
    assert_views_equal_table(rig)


def test_blocked_view_takes_two_batches_at_most_while_its_neighbour_takes_all(rig, monkeypatch, taken):
    streaming(rig, search=None, cache=CACHE | {"other": {"from": "items", "as": "json", "key": "other:{id}"}})
    stuck = rig.cache.hget(f"_cdc:{rig.name}:cache:items:meta", "generation")
    with blocked(monkeypatch, lambda generation: generation.id == stuck):
        rig.sql(MANY_CHANGES)
        assert_reader_frees_the_wal(rig)
        eventually(lambda: cached(rig, "other:") == rig.table_rows("items"))
        by_the_blocked, by_its_neighbour = sorted(map(sum, taken.values()))
        assert by_its_neighbour >= 10 * BATCH
        assert by_the_blocked <= 2 * BATCH
    assert_views_equal_table(rig)


def batches_of_retries(rig, link, taken, view):
    """The sizes of the batches that 20 retries take behind a backlog, while the store is away."""
    rig.start("store")
    with stepped_worker(rig) as step_until:
        step_until(lambda: taken and view(rig) == rig.table_rows("items"))
        [sizes] = taken.values()
        with link.cut():
            rig.sql(MANY_CHANGES)
            assert_reader_frees_the_wal(rig)
            sizes.clear()
            step_until(lambda: any(sizes))
            sizes.clear()
            step_until(lambda: len(sizes) >= 20)
            retried = list(sizes)
        step_until(lambda: view(rig) == rig.table_rows("items"))
        assert max(sizes) >= BATCH
    return retried


def test_worker_fetches_nothing_while_the_store_that_knows_its_place_is_away(rig, link, taken):
    route_through(rig, link, "REDIS_URL")
    prepare(rig, search=None)
    assert not any(batches_of_retries(rig, link, taken, cached))


def test_worker_retries_with_small_batches(rig, link, taken):
    route_through(rig, link, "ELASTICSEARCH_URL")
    prepare(rig, cache=None)
    assert max(batches_of_retries(rig, link, taken, searched)) <= TRIAL_RECORDS
