"""The checker of the webhook and of the application's cache finds each kind of damage."""

import pytest

from chaos.checker.history import Record
from chaos.checker.stateless import Deliveries, stale_pages


def event(version, op="u", rev=None):
    return {
        "id": f"e{version}",
        "view": "v",
        "key": {"id": 1},
        "version": version,
        "op": op,
        "after": {"rev": rev or version},
    }


@pytest.mark.parametrize(
    ("events", "symptoms"),
    [
        ([event(2), event(3), event(2), event(3)], []),
        ([event(3)], ["not posted"]),
        ([event(3), event(2)], ["posted out of order", "wrong row"]),
        ([event(2), event(3), event(4, "r", rev=3)], ["posted again"]),
        ([event(2), event(3), event(4)], ["wrong row"]),
    ],
)
def test_lost_reordered_and_needless_events_are_found_and_repeats_are_not(events, symptoms):
    deliveries = Deliveries("v")
    assert deliveries.take([event(1, "r")]) + deliveries.close_round({"1": {"rev": 1}}) == []
    for version in (2, 3):
        deliveries.expect(Record(0, 1, version, "u"))
    problems = deliveries.take(events) + deliveries.close_round({"1": {"rev": 3}})
    assert [problem.partition(":")[0] for problem in problems] == symptoms


def test_page_of_an_older_revision_or_of_no_row_is_stale():
    assert len(stale_pages({"a": "1", "b": "1", "gone": "1"}, {"a": "1", "b": "2", "uncached": "1"})) == 2
