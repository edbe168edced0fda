"""Batches of a backlog, against stores and transforms whose time is only computed."""

import math

import pytest

from cdc.kafka.records import next_step
from cdc.worker.batch_size import BatchSize
from cdc.worker.deletes import BATCH_LIFETIME_SECONDS
from cdc_elasticsearch.view import request_size

MOST = 10_000


def in_parallel_requests(seconds_a_request, seconds_a_row):
    """Four requests at a time, as the Elasticsearch sink sends them."""

    def seconds_for(rows):
        each = rows if rows <= 1000 else request_size(rows)
        return math.ceil(rows / each / 4) * (seconds_a_request + seconds_a_row * each)

    return seconds_for


def drain(size, seconds_for, batches):
    """Returns the rows written a second, and how many batches were too late."""
    rows = seconds = late = 0
    for _ in range(batches):
        took = seconds_for(taken := size.records)
        seconds += took
        if took > BATCH_LIFETIME_SECONDS / 2:  # a batch that was read ahead has only half
            late += 1
            size.failed()
        else:
            rows += taken
            size.succeeded(taken, took)
    return rows / seconds, late


@pytest.mark.parametrize(
    ("seconds_for", "own_rate"),
    [
        pytest.param(lambda rows: 0.01 + 0.00002 * rows, 50_000, id="quick"),
        pytest.param(lambda rows: 0.05 + 0.007 * rows, 1 / 0.007, id="7 ms a row"),
        pytest.param(lambda rows: 1 + 0.007 * rows, 1 / 0.007, id="7 ms a row and a distant store"),
        pytest.param(lambda rows: 0.05 + 0.5 * rows, 2, id="half a second a row"),
        pytest.param(lambda rows: 10, MOST / 10, id="10 s a batch of any size"),
        pytest.param(in_parallel_requests(0.05, 0.007), 4 / 0.007, id="7 ms a row in each of four requests"),
    ],
)
def test_backlog_drains_at_nearly_the_rate_of_what_is_slow(seconds_for, own_rate):
    rate, late = drain(BatchSize(MOST), seconds_for, 200)
    assert (rate > 0.8 * own_rate, late) == (True, 0), rate / own_rate


def test_sudden_slowness_costs_one_batch_and_full_size_returns_after_it():
    size = BatchSize(MOST)
    drain(size, lambda rows: 0.01, 3)
    assert size.records == MOST
    assert drain(size, lambda rows: 0.007 * rows, 50)[1] == 1
    drain(size, lambda rows: 0.01, 2)
    assert size.records == MOST


@pytest.mark.parametrize("record_bytes", [0, 400, 4000, 50_000])
def test_batch_is_polled_in_few_steps_and_ends_near_its_limit_of_bytes(record_bytes):
    records, steps = 1, 0
    while records < MOST and (step := next_step(records, records * record_bytes)):
        records, steps = records + step, steps + 1
    assert steps < 15
    assert (records - 50) * record_bytes <= 4 << 20


def test_failures_end_at_one_record():
    size = BatchSize(MOST)
    for _ in range(10):
        size.failed()
    assert size.records == 1
