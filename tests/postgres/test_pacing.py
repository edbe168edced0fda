"""A refresh goes only as fast as the views of its topic follow."""

import threading

from confluent_kafka import KafkaException

from cdc.reader import pacing
from cdc.reader.pacing import FIRST_ROWS, LEAST_ROWS, STOPPED_SECONDS, RefreshWindow
from cdc.worker.shaping import ShapedView
from tests.support.waiting import eventually

ITEMS = "CREATE TABLE items (id int PRIMARY KEY, n int); INSERT INTO items SELECT generate_series(1, 3000), 0"


def simulate(rates, seconds, live_rate=0, write_seconds=0):
    """Views that apply so many offsets a second. Each takes all that there is as one batch, and commits at its end.

    A chunk takes a tenth of a second to reach the topic. Returns the rows sent, and the longest delay at the end.
    """
    window, end, sent, chunk, delays = RefreshWindow(), 0, 0, 0, []
    committed, batches = [0] * len(rates), [(0, 0)] * len(rates)  # each batch's end offset, and when it is done
    for tick in range(int(seconds * 100)):
        now = tick / 100
        if tick % 10 == 0:
            end, sent = end + chunk + live_rate // 10, sent + chunk
            if chunk:
                window.add(chunk, {0: end}, now)
            chunk = min(window.room, 5000)
        for n, rate in enumerate(rates):
            if rate and batches[n][1] <= now:
                committed[n] = batches[n][0]
                batches[n] = end, now + (end - committed[n]) / rate + write_seconds * (end > committed[n])
        window.advance({str(n): [{0: at}] for n, at in enumerate(committed)}, now)
        delays.append(max((end - at) / rate for at, rate in zip(committed, rates, strict=True) if rate))
    return sent, max(delays[len(delays) // 2 :])


def test_slowest_view_is_kept_busy_and_under_a_second_behind():
    for rate in (150, 2000, 15_000):
        sent, delay = simulate([rate, 10 * rate], 30)
        assert sent > 0.9 * 30 * rate and delay <= 1


def test_view_whose_every_write_is_slow_gets_large_batches():
    for write_seconds in (0.7, 2):
        sent, delay = simulate([20_000], 300, write_seconds=write_seconds)
        assert sent > 1000 * 300 and delay <= write_seconds


def test_view_whose_batches_take_long_is_not_taken_for_stopped():
    assert simulate([15], 120)[0] <= 15 * 120 + FIRST_ROWS


def test_view_that_does_not_move_holds_a_refresh_only_once():
    assert simulate([0, 2000], STOPPED_SECONDS - 1)[0] == FIRST_ROWS
    assert simulate([0, 2000], STOPPED_SECONDS + 10)[0] > 15_000


def test_refresh_advances_though_live_changes_keep_a_view_behind():
    assert simulate([1000], 60, live_rate=1000)[0] > FIRST_ROWS + 10 * LEAST_ROWS


def test_refresh_waits_for_a_running_view_and_neither_a_first_snapshot_nor_a_stopped_view_does(rig, monkeypatch):
    monkeypatch.setattr(pacing, "STOPPED_SECONDS", 600)
    free, apply = threading.Event(), ShapedView.apply
    monkeypatch.setattr(ShapedView, "apply", lambda *given: free.wait(60) and apply(*given))

    def reads():
        try:
            return sum(event["op"] == "r" for event in rig.events("items", settled=True))
        except KafkaException:  # the topic is new, and has no leader yet
            return 0

    def refresh():
        rig.pipeline().connectors["store"].request_refresh(rig.topic("items"))

    def write_and_await(n):
        rig.sql("UPDATE items SET n = %s WHERE id = 1", [n])
        eventually(lambda: any(event["after"]["n"] == n for event in rig.events("items", settled=True)))

    rig.sql(ITEMS)
    rig.configure(["items"], cache={"items": {"from": "items", "key": "item:{id}"}})
    rig.start("store")
    workers = rig.start("cache")
    try:
        eventually(lambda: reads() == 3000)
        free.set()
        rig.wait()
        free.clear()
        refresh()
        eventually(lambda: reads() > 3000)
        for n in (1, 2, 3):  # each takes the reader a turn, in which it could have read a chunk
            write_and_await(n)
        assert reads() == 3000 + FIRST_ROWS
    finally:
        free.set()
    rig.wait()
    workers.stop()
    refresh()
    eventually(lambda: reads() == 9000)
