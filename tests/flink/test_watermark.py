from hypothesis import given
from hypothesis import strategies as st

from cdc_flink.event_time import NEVER, Watermark, is_late

A, B, C = (("events", number) for number in range(3))


def test_watermark_waits_for_each_partition_that_is_awake():
    watermark = Watermark(NEVER, dict.fromkeys((A, B, C), NEVER))
    watermark.review([A, B, C], frozen=False)
    watermark.propose(A, 30)
    watermark.propose(B, 20)
    assert (watermark.value, watermark.held_by) == (NEVER, C)
    watermark.review([A, B], frozen=False)
    assert (watermark.value, watermark.held_by) == (20, B)
    watermark.review([], frozen=False)
    assert (watermark.value, watermark.held_by) == (30, None)
    watermark.review([C], frozen=False)
    watermark.propose(C, 10)
    assert watermark.value == 30


@given(st.lists(st.tuples(st.sampled_from([A, B, C]), st.integers(0, 50)) | st.sets(st.sampled_from([A, B, C]))))
def test_watermark_is_the_most_that_the_lowest_mark_has_been(steps):
    marks, awake, expected = dict.fromkeys((A, B, C), NEVER), {A, B, C}, NEVER
    watermark = Watermark(NEVER, marks)
    watermark.review(awake, frozen=False)
    for step in steps:
        if isinstance(step, set):
            watermark.review(awake := step, frozen=False)
        else:
            watermark.propose(*step)
            marks[step[0]] = max(marks[step[0]], step[1])
        expected = max(expected, min((marks[each] for each in awake), default=max(marks.values())))
        assert watermark.value == expected


def test_event_is_late_for_a_window_only_once_that_has_closed():
    assert [is_late(time, 110, hop_ms=100) for time in (-1, 99, 100, 105)] == [True, True, False, False]
    assert [is_late(99, watermark, hop_ms=100) for watermark in (99, 100)] == [False, True]
    assert [is_late(time, 110, hop_ms=0) for time in (109, 110)] == [True, False]
