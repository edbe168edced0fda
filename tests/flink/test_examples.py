import re
from datetime import datetime
from decimal import Decimal

import pytest

from tests.examples.example import CONFIG, succeeds
from tests.flink.streaming import IN_SHARED_JVM, at, late_keys, pay, results, start_example, windows
from tests.support.waiting import eventually

pytestmark = IN_SHARED_JVM


def insert(rig, target, *rows):
    with rig.connect() as connection:
        connection.cursor().executemany(f"INSERT INTO {target} VALUES ({', '.join(['%s'] * len(rows[0]))})", rows)


def test_daily_revenue_that_opens_the_manual_equals_postgres(rig):
    shown = re.search(r"(?s)```yaml\n(.*?)```", (CONFIG.parent / "docs/guides/streams.md").read_text())[1]
    assert (CONFIG / "revenue.yaml").read_text().endswith(shown)
    start_example(rig, "revenue", "revenue")
    rig.sql("UPDATE orders SET cancelled = true WHERE id % 7 = 0; DELETE FROM orders WHERE id % 11 = 0")
    rig.sql("UPDATE orders SET price = price * 0.8751234, ordered_at = ordered_at - interval '30 days' WHERE id < 50")
    rig.wait()
    days = """SELECT shop_id, date_trunc('day', ordered_at, 'Europe/Berlin'),
                     sum(price * quantity) FILTER (WHERE NOT cancelled), avg(quantity), count(*)
                FROM orders GROUP BY 1, 2"""
    assert {
        (
            row["shop_id"],
            datetime.fromisoformat(row["window_start"]),
            row["revenue"] and Decimal(row["revenue"]),
            Decimal(row["basket"]),
            row["orders"],
        )
        for row in rig.documents("revenue").values()
    } == set(rig.sql(days))
    succeeds(rig, "verify")


def test_spend_per_window_and_top_spenders(rig):
    def top():
        return [(row["user_id"], row["total"]) for _, row in sorted(rig.keys("top:").items())]

    start_example(rig, "spend", "spend")
    pay(rig, (1, 100, "12:03"), (1, 5, "12:04"), (2, 50, "12:12"), (3, 80, "12:14"), (4, 10, "12:14"))
    rig.wait(240)
    assert windows(rig, "spend", "payments") == {(1, "12:00", "12:10", 2): "105.00"}
    assert top() == [("1", "105.00"), ("3", "80.00"), ("2", "50.00")]

    rig.sql("DELETE FROM payments WHERE amount = 100")
    rig.wait()
    assert top() == [("3", "80.00"), ("2", "50.00"), ("4", "10.00")]
    assert "d" not in {event["op"] for event in results(rig, "top_spenders")}


@pytest.mark.extended
def test_clicks_join_within_a_minute_and_a_wrong_clock_is_corrected(rig):
    start_example(rig, "clicks", "search_clicks")
    clicks = "clicks (search_id, url, clicked_at, sent_at, received_at)"
    insert(rig, clicks, ("Q100", "/fast-clock", at("12:05:00"), at("12:05:05"), at("12:00:10")))
    rig.wait(240)  # so the watermark has followed it, and uncorrected it would make the rest late
    insert(rig, "searches", ("Q101", "teapot", at("12:01:05")), ("Q102", "kettle", at("12:01:10")))
    insert(
        rig,
        clicks,
        ("Q101", "/a", *[at("12:01:50")] * 3),
        ("Q102", "/c", *[at("12:02:17")] * 3),
        ("Q102", "/b", *[at("12:02:15")] * 3),
        ("Q103", "/d", *[at("12:09:00")] * 3),
    )
    rig.wait(240)
    joined = {"click_id": 2, "search_id": "Q101", "terms": "teapot", "url": "/a", "clicked_at": at("12:01:50")}
    assert rig.documents("search_clicks") == {"2": joined}
    first = {search: (row["url"], row["clicked_at"]) for search, row in rig.keys("first-click:").items()}
    assert first.pop("Q103", None) in (None, ("/d", at("12:09:00")))  # it shows once the clicks have been quiet
    assert first == {
        "Q100": ("/fast-clock", at("12:00:05")),
        "Q101": ("/a", at("12:01:50")),
        "Q102": ("/b", at("12:02:15")),
    }


@pytest.mark.extended
def test_order_is_priced_at_the_rate_of_its_own_time_and_joins_do_not_flicker(rig):
    start_example(rig, "pricing", "priced_orders", watermark="0s")
    insert(rig, "customers", (1, "Ada"), (2, "Brook"))
    insert(rig, "rates", ("EUR", 1.1, at("12:00")), ("", 5, at("12:00")))
    rig.sql(f"UPDATE rates SET rate = 1.2, valid_from = '{at('12:10')}' WHERE currency = 'EUR'")
    times = ("11:59", "12:05", "12:15")
    insert(rig, "orders", *((n, 1, "EUR", 100, at(time)) for n, time in enumerate(times)), (3, 2, "", 1, at("12:15")))
    rig.wait(240)
    rig.sql("DELETE FROM rates; INSERT INTO rates VALUES ('', 7)")  # dated before the delete's commit
    insert(rig, "orders", (4, 9, "EUR", 100, "now"), (5, 9, "", 1, "now"))
    eventually(lambda: "5" in rig.documents("priced_orders"), 120)  # with no later order
    prices = {order: row["dollars"] for order, row in rig.documents("priced_orders").items()}
    assert prices == {"0": None, "1": "110.00", "2": "120.00", "3": "5.00", "4": None, "5": "7.00"}

    insert(rig, "rates", ("GBP", 1.3, at("12:00")))
    seen = len(results(rig, "customer_orders"))
    rig.sql("UPDATE customers SET name = 'Ada L.' WHERE id = 1; UPDATE orders SET customer_id = 1 WHERE id = 3")
    rig.sql("DELETE FROM orders WHERE id = 0")
    rig.wait()
    late = [{"currency": "GBP"}, {"id": 0}]  # a temporal join cannot take an order back
    assert sorted(late_keys(rig, "priced_orders"), key=str) == late
    customers = {order: row.get("customer") for order, row in rig.keys("order:").items()}
    assert customers == {"1": "Ada L.", "2": "Ada L.", "3": "Ada L.", "4": None, "5": None}
    events = results(rig, "customer_orders")
    assert [event["before"] for event in events if event["op"] == "d"] == [{"id": 0}]
    assert all(event["after"]["customer"] for event in events[seen:] if event["after"])


def test_three_failures_and_a_password_change_raise_one_alert(rig):
    start_example(rig, "logins", "alerts")
    failed, changed = "login_failed", "password_changed"
    histories = {
        1: [(failed, 0), (failed, 1), (failed, 2), (changed, 9)],
        2: [(failed, 0), ("viewed", 1), (failed, 2), (failed, 3), ("logged_in", 4), (failed, 5), (changed, 6)],
        3: [(failed, 0), (failed, 1), (changed, 2)],
        4: [(failed, 0), (failed, 1), (failed, 2), (changed, 11)],
        5: [("viewed", 30)],
    }
    rows = [(user, kind, at(f"12:{minute:02}")) for user, events in histories.items() for kind, minute in events]
    insert(rig, "activity (user_id, kind, happened_at)", *sorted(rows, key=lambda row: row[2]))
    rig.wait(240)
    alerts = sorted((row["user_id"], row["began_at"], row["changed_at"]) for row in rig.documents("alerts").values())
    assert alerts == [(1, at("12:00"), at("12:09")), (2, at("12:02"), at("12:06"))]
    assert len(results(rig, "takeovers")) == 2
