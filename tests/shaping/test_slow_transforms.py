"""Transforms that are slow, or that ask to be tried again, in a running pipeline."""

import sys
import time
from collections import Counter
from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

from cdc import TransientError, sink
from cdc.operations import dlq
from cdc.operations.check import check
from cdc.verify import verify
from cdc.worker import consumer, transform
from tests.support.waiting import eventually
from tests.worker.items import CACHE, assert_views_equal_table, cached, logged, prepare, view_status
from tests.worker.test_foreign_topics import Theirs, configure

HOOKED = """
    before = [lambda row: None]
    def tidy(row):
        before[0](row)
        return row
"""


@pytest.fixture
def hooked(module):
    """A transform's reference, and the function that sets what it does first with each row."""
    name = module(HOOKED)
    sys.path.append(".")
    before = __import__(name).before
    return f"{name}:tidy", lambda action: before.__setitem__(0, action)


def about_the_view(findings):
    return [each for each in findings if "views" in each.at]


def away(_row):
    raise TransientError("The rates are away.")


def every_other_time():
    calls = Counter()

    def flaky(row):
        calls[row["id"]] += 1
        if calls[row["id"]] % 2:
            away(row)

    return flaky


def test_backlog_that_outlasts_a_batchs_lifetime_is_transformed_once(rig, hooked, monkeypatch):
    reference, before_each_row = hooked
    calls = []
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + 0.05 * len(calls))  # 150 s for all the rows
    monkeypatch.setattr(consumer, "time", clock)
    monkeypatch.setattr(sink, "time", clock)
    before_each_row(lambda row: calls.append(row["id"]))
    prepare(rig, search=None, cache={"items": CACHE["items"] | {"transform": reference}})
    rig.sql("INSERT INTO items SELECT generate_series(21, 3000)")
    rig.start()
    assert_views_equal_table(rig)
    assert sorted(calls) == list(range(1, 3001))


def test_transform_that_turns_slow_is_given_no_more_rows_of_a_batch_that_has_expired(rig, hooked, monkeypatch):
    reference, before_each_row = hooked
    calls, quick = [], 450  # two batches, after which the next takes all the rest
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + 0.5 * max(0, len(calls) - quick))
    monkeypatch.setattr(consumer, "time", clock)
    monkeypatch.setattr(sink, "time", clock)
    before_each_row(lambda row: calls.append(row["id"]))
    prepare(rig, search=None, cache={"items": CACHE["items"] | {"transform": reference}})
    rig.sql("INSERT INTO items SELECT generate_series(21, 1000)")
    rig.start()
    assert_views_equal_table(rig)
    assert len(calls) <= 1000 + 121


def test_transient_error_holds_the_view_at_its_row_and_makes_no_dead_letter_and_no_drift(rig, hooked, monkeypatch):
    reference, before_each_row = hooked
    monkeypatch.setattr(transform, "RETRY_SECONDS", 0)
    before_each_row(away)
    prepare(rig, search=None, cache={"items": CACHE["items"] | {"transform": reference}})
    with capture_logs() as log:
        rig.start()
        eventually(lambda: len(logged(log, "The rates are away")) > 1)
    assert (cached(rig), view_status(rig, "cache").dead_letters) == ([], 0)
    before_each_row(every_other_time())
    assert_views_equal_table(rig)

    pipeline = rig.pipeline()
    report = verify(pipeline, pipeline.view("items"))
    assert (report.problem, report.ok) == (None, True)
    assert not about_the_view(check(pipeline))
    before_each_row(away)
    [finding] = about_the_view(check(pipeline))
    assert (finding.level, "The rates are away" in finding.problem) == ("warning", True)
    monkeypatch.setattr("cdc.verify.RESTARTS", 1)
    assert "The rates are away" in verify(pipeline, pipeline.view("items")).problem


def test_retry_of_a_dead_letter_keeps_it_as_it_is_while_the_transform_asks_for_another_try(rig, hooked, monkeypatch):
    reference, before_each_row = hooked
    monkeypatch.setattr(transform, "RETRY_SECONDS", 0)
    before_each_row(lambda row: 1 / 0)
    source = {"from": {"topic": f"{rig.name}-theirs"}}
    configure(rig, cache={"items": CACHE["items"] | source | {"transform": reference}})
    Theirs(rig).send(("1", {"id": 1}))
    rig.start()
    pipeline = rig.pipeline()
    letters = eventually(lambda: dlq.unresolved(pipeline))

    before_each_row(away)
    with pytest.raises(TransientError, match="The rates are away"):
        dlq.retry(pipeline)
    assert dlq.unresolved(pipeline) == letters
    before_each_row(every_other_time())
    dlq.retry(pipeline)
    assert (dlq.unresolved(pipeline), cached(rig)) == ([], [{"id": 1}])
