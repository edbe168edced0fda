"""What moves the watermark, and what a calendar makes of a moment."""

from datetime import datetime

import pytest

from cdc.kafka.topics import Topic
from cdc.schema import Schema
from cdc_flink.build import CompiledStream, InputClock, InputPosition, StreamInput, StreamPosition
from cdc_flink.event_time import NEVER, WindowCalendar
from cdc_flink.runner.gate import trusted_time
from cdc_flink.runner.run import is_worth_a_barrier, quiet_watermark
from cdc_flink.settings import StreamSettings, WindowSettings
from tests.flink.streaming import SPEND

MINUTE, NOW = 60_000, 10**12


def ms(text):
    return int(datetime.fromisoformat(text).timestamp() * 1000)


def place(**fields):
    return InputPosition(Topic("t", "id", 1), {0: 0}, **fields)


def compiled(kind="column", from_stream=False, hop_ms=0):
    source = StreamInput("events", "store", "events", Schema("t", (), ()), InputClock(kind, "at", MINUTE), from_stream)
    return CompiledStream("", (source,), (), (), "", True, False, False, hop_ms, 0, False)


@pytest.mark.parametrize(
    ("window", "time", "bounds"),
    [
        ({"tumbling": "1d", "timezone": "europe/berlin"}, "2025-03-30T12:00Z", ["2025-03-29T23:00Z/2025-03-30T22:00Z"]),
        ({"tumbling": "1h", "timezone": "Europe/Berlin"}, "2025-10-26T00:30Z", ["2025-10-26T00:00Z/2025-10-26T01:00Z"]),
        ({"tumbling": "1h", "timezone": "Asia/Kolkata"}, "2025-01-01T00:00Z", ["2024-12-31T23:30Z/2025-01-01T00:30Z"]),
        ({"tumbling": "1 Week"}, "2026-03-01T23:59Z", ["2026-02-23T00:00Z/2026-03-02T00:00Z"]),
        ({"tumbling": "7d"}, "2026-03-01T23:59Z", ["2026-02-26T00:00Z/2026-03-05T00:00Z"]),
        ({"tumbling": "3 months"}, "1969-12-31T23:59Z", ["1969-10-01T00:00Z/1970-01-01T00:00Z"]),
        (
            {"hopping": "2mo", "every": "1 month", "timezone": "America/New_York"},
            "2024-03-01T04:59Z",
            ["2024-01-01T05:00Z/2024-03-01T05:00Z", "2024-02-01T05:00Z/2024-04-01T04:00Z"],
        ),
    ],
)
def test_windows_of_a_moment(window, time, bounds):
    found = WindowCalendar.of(WindowSettings.model_validate(window)).windows(ms(time))
    assert found == tuple(tuple(map(ms, each.split("/"))) for each in bounds)


def test_event_tells_no_later_time_than_its_commit_and_one_from_the_future_tells_none():
    told = place()
    assert [trusted_time(told, NOW + ahead, NOW) for ahead in (-5, 30_000, 365 * 1440 * MINUTE)] == [NOW - 5, NOW, None]


def test_commits_tell_the_time_of_a_table_whose_events_are_all_ahead():
    told, commits = place(), [NOW + minutes * MINUTE for minutes in (0, 119, 120, 121)]
    assert [trusted_time(told, commit + 120 * MINUTE, commit) for commit in commits] == [None, None, *commits[2:]]


def test_quiet_time_goes_on_from_the_newest_event_at_the_pace_of_the_clock():
    def mark(quiet_ms, built=None, ahead_ms=None, **keys):
        position = StreamPosition(
            inputs={"events": place(newest_ms={0: 5 * MINUTE}, ahead_ms=ahead_ms)}, last_commit_ms=NOW
        )
        return quiet_watermark(
            built or compiled(), position, StreamSettings.model_validate(SPEND | keys), NOW + quiet_ms
        )

    assert [mark(4999), mark(5000), mark(MINUTE)] == [NEVER, 4 * MINUTE + 5000, 5 * MINUTE]
    assert mark(MINUTE, when_quiet="hold") == mark(MINUTE, compiled(from_stream=True)) == NEVER
    assert mark(MINUTE, ahead_ms=NOW + 1) == mark(MINUTE, compiled("commit"), when_quiet="hold") == NOW
    assert mark(MINUTE, ahead_ms=NOW + 2 * MINUTE) == 5 * MINUTE


def test_source_is_written_to_only_when_a_window_would_close():
    windows = compiled(hop_ms=10 * MINUTE)
    assert [is_worth_a_barrier(windows, MINUTE, each * MINUTE) for each in (0, 9, 10)] == [False, False, True]
    assert [is_worth_a_barrier(compiled(), MINUTE, each) for each in (NEVER, MINUTE + 1)] == [False, True]
