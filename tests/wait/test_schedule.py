"""Which barrier a caller may use, and how many the source sees."""

import pytest

from cdc.connector import topic_token
from cdc.operations.barriers import MOST_UNANSWERED, RESEND_SECONDS, BarrierSchedule


def test_caller_cannot_use_a_barrier_that_was_on_its_way():
    schedule = BarrierSchedule()
    early = schedule.next_number
    first, _ = schedule.take({"a": early}, 0)
    late = schedule.next_number
    schedule.note_passed(topic_token(first, "a"), 0)
    assert (schedule.has_passed("a", early), schedule.has_passed("a", late)) == (True, False)
    second, _ = schedule.take({"a": late}, 0)
    schedule.note_passed(topic_token(second, "a"), 0)
    assert schedule.has_passed("a", late)


def test_one_barrier_serves_several_topics_and_passes_for_each_by_itself():
    schedule, other = BarrierSchedule(), BarrierSchedule()
    token, topics = schedule.take({"a": 1, "b": 1}, 0)
    schedule.note_passed(other.take({"b": 1}, 0)[0], 0)
    schedule.note_passed(topic_token(token, "a"), 0)
    assert (topics, schedule.has_passed("a", 1), schedule.has_passed("b", 1)) == (["a", "b"], True, False)
    schedule.note_passed(token, 0)  # as a connector does that knows no topics
    assert schedule.has_passed("b", 1)


def test_held_topic_gets_few_barriers_and_holds_up_no_other():
    schedule = BarrierSchedule()
    sent = [schedule.take({"held": schedule.next_number}, 0) for _ in range(10)]
    assert len([each for each in sent if each]) == MOST_UNANSWERED
    wanted = schedule.next_number
    token, topics = schedule.take({"held": wanted, "free": wanted}, 0)
    assert topics == ["free"]
    assert [schedule.take({"held": wanted}, n * RESEND_SECONDS) for n in (1, 1.5, 2)] == [
        (token, ["held"]),
        None,
        (token, ["held"]),
    ]


@pytest.mark.parametrize("reader_works", [True, False])
@pytest.mark.parametrize("instances", [1, 2, 3, 10])
def test_source_sees_at_most_100_barriers_in_any_second(instances, reader_works):
    """Each instance always has a new caller, and a barrier takes 20 ms to show in the checkpoint."""
    schedules, sent = [BarrierSchedule() for _ in range(instances)], {}
    for ms in range(3000):
        for schedule in schedules:
            for token in sent.get(ms - 20, ()) if reader_works else ():
                schedule.note_passed(topic_token(token, "a"), ms / 1000)
            if not schedule.rest_seconds(ms / 1000) and (
                barrier := schedule.take({"a": schedule.next_number}, ms / 1000)
            ):
                sent.setdefault(ms, []).append(barrier[0])
    counts = [sum(len(sent.get(ms, ())) for ms in range(start, start + 1000)) for start in range(0, 2001, 100)]
    assert max(counts) <= 100
    assert min(counts) >= (50 if reader_works else instances)


def test_instances_keep_counting_each_other_while_the_reader_is_down():
    """With many topics, some always has room for another barrier that goes unanswered."""
    schedules, sent = [BarrierSchedule() for _ in range(3)], []
    for ms in range(4000):
        for schedule in schedules:
            if not schedule.rest_seconds(ms / 1000):
                token, _ = schedule.take({f"topic{ms}": schedule.next_number}, ms / 1000)
                sent.append(ms)
                for each in schedules if ms < 1000 else ():
                    each.note_passed(topic_token(token, f"topic{ms}"), ms / 1000)
    assert 50 <= sum(ms >= 3000 for ms in sent) <= 100
