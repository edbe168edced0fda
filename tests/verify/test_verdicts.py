import json

import pytest

from cdc.sink import Item
from cdc.verify.report import Report, report_lines
from cdc.verify.verdicts import TooManyStates, drift_of_item, drift_of_sum

NEWEST = 100


def item(n, version=None):
    return None if n is None else Item("", b'{"n":%d}' % n, version)


def add(contents):
    return item(sum(json.loads(each)["n"] for each in contents)).content


def kind_of_item(rows, found):
    states = {b"%d" % key: [item(n) for n in row] for key, row in enumerate(rows)}
    return (drift := drift_of_item(b"x", states, item(found), NEWEST)) and drift.kind


def kind_of_sum(rows, found):
    return (
        drift := drift_of_sum(b"x", ([item(n) for n in row] for row in rows), item(found), NEWEST, add)
    ) and drift.kind


@pytest.mark.parametrize(
    ("rows", "found", "kind"),
    [
        ([[1, 2, 3]], 1, None),
        ([[1, 2, 3]], 2, None),
        ([[1, 2, 3]], 0, "different"),
        ([[1, 2, 3]], None, "missing"),
        ([[1, None, 3]], None, None),
        ([[None, None], [1]], None, "missing"),
        ([[1, None], [None, 2]], None, None),
        ([[None, None]], 1, "extra"),
        ([], 1, "extra"),
    ],
)
def test_item_may_hold_any_state_of_its_rows_and_no_other(rows, found, kind):
    assert kind_of_item(rows, found) == kind


def test_sum_may_hold_any_combination_of_its_rows_states_and_no_other():
    rows = [[1000], [100, 200], [None, 10, 20], [1, None]]
    right = {1000 + a + b + c for a in (100, 200) for b in (0, 10, 20) for c in (1, 0)}
    assert {n for n in range(900, 1300) if kind_of_sum(rows, n) is None} == right
    assert (kind_of_sum(rows, None), kind_of_sum([[1, None], [None, 2]], None)) == ("missing", None)


def test_sum_with_too_many_combinations_is_not_called_right_or_wrong_unless_it_is_at_an_end():
    rows = [[0, 2**power] for power in range(30)]
    assert kind_of_sum(rows, 0) is kind_of_sum(rows, 2**30 - 1) is None
    with pytest.raises(TooManyStates):
        kind_of_sum(rows, -1)
    assert drift_of_sum(b"x", ([item(n) for n in row] for row in rows), item(0, NEWEST + 1), NEWEST, add)


def test_view_with_an_item_that_was_not_judged_is_not_equal():
    report = Report("cache.sums", rows=10, too_hot=1)
    assert (report.ok, list(report_lines(report))) == (False, ["cache.sums: not verified."])
