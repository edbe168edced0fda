"""`cdc verify` computes a stream's windows in Postgres."""

import json
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from msgspec.json import encode
from msgspec.structs import astuple, replace
from structlog.testing import capture_logs

from cdc import Aggregation, Column, Schema, TransientError, Type, Uncomputable
from cdc.kafka.checkpoint import Checkpoint
from cdc.verify import verify
from cdc_flink import audit
from cdc_flink.audit_query import TranslatedAggregate
from cdc_flink.event_time import WindowCalendar
from cdc_flink.runner.staging import StagedTopic
from cdc_flink.settings import WindowSettings
from cdc_postgres import PostgresConnector
from tests.examples.example import succeeds
from tests.flink.streaming import configure, results
from tests.support.waiting import eventually
from tests.verify.rounds import rounds
from tests.worker.items import logged, producer

EPOCH, MS = datetime(1970, 1, 1, tzinfo=UTC), timedelta(milliseconds=1)
# Each with years in which its clocks changed. Apia skipped a whole day.
ZONES = {
    "UTC": 1969,
    "Europe/Berlin": 2026,
    "America/Sao_Paulo": 2017,
    "America/Havana": 2026,
    "Asia/Kolkata": 1945,
    "Australia/Lord_Howe": 2026,
    "Pacific/Apia": 2011,
}
WINDOWS = [
    *({"tumbling": each} for each in ("1.5s", "15m", "40m", "1h", "2h", "7h", "1d", "3d", "1w", "2w", "1mo", "5mo")),
    *({"hopping": a, "every": b} for a, b in (("1h", "20m"), ("6h", "2h"), ("3d", "1d"), ("2w", "1w"), ("1y", "3mo"))),
]


def reading(rig, table):
    """Starts the reader, and returns a function that has Postgres aggregate this table."""
    rig.start("store")
    rig.wait()
    pipeline, topic = rig.pipeline(), rig.topic(table)
    with Checkpoint(pipeline.kafka, pipeline.internal_topics("store")) as checkpoint:
        state = bytes(checkpoint.catch_up().source(topic).state)

    def aggregate(aggregation, check_cancelled=lambda: None):
        found = pipeline.connectors["store"].aggregate(topic, state, aggregation, check_cancelled)
        return [[json.loads(value) for value in group] for group in found]

    return aggregate


def ms(text):
    return (datetime.fromisoformat(text).replace(tzinfo=UTC) - EPOCH) // MS


def telling_times(draw):
    """Most lie around a change of some zone's clocks, and half of those on a quarter of an hour."""
    for zone, year in ZONES.items():
        hours = [datetime(year, 1, 1, tzinfo=UTC) + timedelta(hours=n) for n in range(366 * 24)]
        offsets = [each.astimezone(ZoneInfo(zone)).utcoffset() for each in hours]
        changes = [
            hour for hour, before, after in zip(hours[1:], offsets, offsets[1:], strict=False) if before != after
        ]
        assert changes or zone == "UTC"
        yield from (draw.choice(hours) + draw.random() * timedelta(hours=1) for _ in range(10))
        for change in changes:
            yield from (change + draw.uniform(-30, 30) * timedelta(hours=1) for _ in range(10))
            yield from (change + n * timedelta(minutes=15) for n in range(-6, 6))


def test_postgres_finds_the_windows_that_the_calendar_does(rig, monkeypatch):
    times = list(telling_times(random.Random(19)))
    rig.sql("CREATE TABLE events (id serial PRIMARY KEY, at timestamptz, plain timestamp); CREATE INDEX ON events (at)")
    rig.sql("INSERT INTO events (at, plain) SELECT t, t AT TIME ZONE 'UTC' FROM unnest(%s::timestamptz[]) t", [times])
    rig.sql("INSERT INTO events (at, plain) VALUES (NULL, NULL), ('infinity', '-infinity')")
    rig.configure(["events"])
    aggregate = reading(rig, "events")
    monkeypatch.setattr("cdc_postgres.verify.groups.PART_ROWS", 37)  # `at` has an index, and so is read in parts

    for number, (zone, window) in enumerate((zone, window) for zone in ZONES for window in WINDOWS):
        calendar = WindowCalendar.of(WindowSettings.model_validate(window | {"timezone": zone}))
        expected = Counter(each for time in times for each in calendar.windows((time - EPOCH) // MS))
        aggregation = Aggregation(("at", "plain")[number % 2], *astuple(calendar), aggregates=("count(*)",))
        if number % 3 == 0:
            since, until = sorted(random.Random(number).sample([start for start, _ in expected], 2))
            aggregation = replace(aggregation, since=EPOCH + since * MS, until=EPOCH + until * MS)
            expected = {bounds: count for bounds, count in expected.items() if since <= bounds[0] < until}
        found = sorted(((ms(start), ms(end)), count) for start, end, count in aggregate(aggregation))
        assert found == sorted(expected.items()), (zone, window)


def test_postgres_is_only_read_and_gives_way_to_a_migration(rig, monkeypatch):
    rig.sql("""
        CREATE TABLE events (id serial PRIMARY KEY, at timestamptz, email text, pin text);
        INSERT INTO events (at, email, pin) VALUES (now(), 'ann@example.com', '4711')""")
    rig.configure([{"name": "events", "exclude": ["pin"], "mask": {"email": {"constant": "***"}}}])
    aggregate, daily = reading(rig, "events"), Aggregation("at", 86_400_000)

    def refusal(**changes):
        with pytest.raises(Uncomputable) as caught:
            aggregate(replace(daily, **changes))
        return str(caught.value)

    assert "email, which is masked or excluded" in refusal(by=("email",))
    assert "pin, which is masked or excluded" in refusal(aggregates=("max(pin)",), columns=("pin",))
    assert '"pin" does not exist' in refusal(aggregates=("max(pin)",))
    assert "multiple commands" in refusal(aggregates=("1; SELECT 1, 2",))
    with pytest.raises(TransientError, match="read-only"):
        aggregate(replace(daily, aggregates=("nextval('public.events_id_seq')",)))

    def at_work():
        return rig.sql("SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'")

    slow = replace(daily, aggregates=("pg_sleep(3600)::text",))  # for each group
    with monkeypatch.context() as patch:
        patch.setattr("cdc_postgres.verify.groups.STATEMENT_SECONDS", 0.3)
        assert "did not finish it in 0.3 s (an index on at" in refusal(aggregates=slow.aggregates)
    with pytest.raises(ZeroDivisionError):
        aggregate(slow, check_cancelled=lambda: at_work() and 1 / 0)
    assert not at_work()
    with ThreadPoolExecutor(1) as thread:
        found = thread.submit(aggregate, slow)
        eventually(at_work)
        rig.sql("SET LOCAL lock_timeout = '30s'; LOCK events; DELETE FROM events")
        assert found.result() == []


@pytest.mark.parametrize(
    ("compute", "why"),
    [
        ("first_value(n)", "depends on the order"),
        ("LISTAGG(s, ',')", "depends on the order"),
        ("max(n) + (SELECT count(*) FROM other)", "cannot be translated"),
        ("max(n); SELECT 1", "cannot be translated"),
        ("max(current_setting(s))", "cannot be translated"),
        ("max(n) + INTERVAL '1'' || version() || ''' DAY", "cannot be translated"),
        ("max(CAST(s AS regclass))", "cannot be translated"),
        ("max(t)", "cannot be translated"),
        ("max(n", "cannot be translated"),
    ],
)
def test_compute_that_is_no_plain_aggregate_never_reaches_postgres(compute, why):
    schema = Schema("events", (Column("n", Type("integer", "integer")), Column("s", Type("text", "text"))), ("n",))
    with pytest.raises(Uncomputable, match=why):
        TranslatedAggregate("result", compute, schema)


ORDERS = """
    CREATE TABLE orders (
        id serial PRIMARY KEY, shop int, tax numeric, price numeric, quantity int, weight float8,
        ordered_at timestamptz);
    INSERT INTO orders (shop, tax, price, quantity, weight, ordered_at)
    SELECT nullif(n % 3, 0), CASE WHEN n % 2 = 0 THEN 2.5 ELSE 2.50 END, n * 1.25, n % 7, 1e9 * (n % 5 - 2) + 1.0 / n,
           timestamptz '2026-03-28 00:00+01' + n * interval '1 hour'
      FROM generate_series(1, 60) n;
    INSERT INTO orders (shop, price, quantity) VALUES (1, 5, 1)
"""
DAILY = {
    "from": "orders",
    "time": "ordered_at",
    "window": {"tumbling": "1d", "timezone": "Europe/Berlin"},
    "by": ["shop", "tax"],
    "compute": {
        "revenue": "sum(`price` * quantity)",
        "large": "count(*) FILTER (WHERE MOD(quantity, 4) > 1)",
        "mass": "sum(weight)",
        "latest": "max(ordered_at)",
    },
}
CLOSED = {"from": "orders", "time": "ordered_at", "window": {"tumbling": "1d"}, "compute": {"n": "count(*)"}}
FIRST_DAY, SECOND_DAY = "2026-03-27T23:00:00Z", "2026-03-28T23:00:00Z"


class Dashboard:
    """One pipeline for all the checks, since Flink is slow to start. Each leaves it equal to Postgres."""

    def __init__(self, rig, monkeypatch):
        self.rig, self.monkeypatch = rig, monkeypatch
        rig.sql(ORDERS)
        configure(rig, ["orders"], {"daily": DAILY, "closed": CLOSED | {"late": "drop"}})
        self.reader = rig.start("store")
        rig.start("daily", "closed", "search")
        rig.wait(240)
        self.pipeline = rig.pipeline()

    def verify(self, **options):
        return verify(self.pipeline, self.pipeline.view("daily"), **options)

    def result(self, shop, day):
        """Its id in the view, and its row."""
        rows = self.rig.documents("daily").items()
        [found] = ((name, row) for name, row in rows if (row["shop"], row["window_start"]) == (shop, day))
        return found

    def forge(self, *changes):
        """Each is a result, and whether the topic is to hold it. They take the stream's newest version."""
        self.rig.sql("UPDATE orders SET price = price + 1 WHERE id = 60")  # so that no other result has that
        self.rig.wait()
        forger, version = producer(self.rig), results(self.rig, "daily")[-1]["version"]
        for row, present in changes:
            key = {name: row[name] for name in ("shop", "tax", "window_start")}
            op = {"op": "u", "after": row} if present else {"op": "d", "after": None}
            value = op | {"version": version, "source": results(self.rig, "daily")[-1]["source"]}
            forger.produce(f"{self.rig.name}.daily.results", encode(value), encode(key))
        forger.flush()
        self.rig.wait()

    @contextmanager
    def around_each_reading(self, before, after):
        """Runs these statements whenever Postgres computes. Gives the list of what it was asked."""
        aggregate, asked = PostgresConnector.aggregate, []

        def watched(connector, topic, state, aggregation, check_cancelled):
            asked.append(aggregation)
            self.rig.sql(before)
            yield from aggregate(connector, topic, state, aggregation, check_cancelled)
            self.rig.sql(after)

        with self.monkeypatch.context() as patch:
            patch.setattr(PostgresConnector, "aggregate", watched)
            yield asked


def counts(report):
    return report.missing, report.extra, report.different, report.repaired, report.stream.wrong


def check_wording(dashboard):
    rig = dashboard.rig
    rig.sql("INSERT INTO orders (shop, tax, price, quantity, ordered_at) VALUES (1, 2.5, 1, 1, %s)", [FIRST_DAY])
    rig.wait()
    closed = len(rig.documents("closed"))
    assert rig.cdc("verify").stdout.splitlines() == [
        "search.daily: equal to the 9 rows that Postgres computes.",
        f"search.closed: equal to the {closed} rows of its stream's topic.",
        "  The stream closed was not compared with Postgres, since its windows close, and do not follow their table. "
        "Its results leave out 1 late event.",
    ]
    daily, closed = (each["stream"] for each in json.loads(rig.cdc("verify", "--json").stdout)["views"])
    assert daily == {"name": "daily", "compared_with": "postgres", "reason": None, "late": 0, "wrong": 0}
    assert (closed["compared_with"], closed["late"]) == ("topic", 1) and "windows close" in closed["reason"]


def check_lag_is_no_drift(dashboard):
    """The stream passes its own barrier while the reader stands."""
    rig, send, started = dashboard.rig, PostgresConnector.send_barrier, []
    dashboard.reader.stop()
    rig.sql("UPDATE orders SET price = price + 1")

    def start_reader(*arguments):
        started.append(started or rig.start("store"))
        send(*arguments)

    with dashboard.monkeypatch.context() as patch, dashboard.around_each_reading("SELECT", "SELECT") as asked:
        patch.setattr(PostgresConnector, "send_barrier", start_reader)
        report = dashboard.verify()
    assert (report.ok, report.too_hot, len(asked)) == (True, 0, 1), report


def check_writes_are_no_drift(dashboard):
    """Postgres is only ever seen in a state that the stream is not. One group goes A, B, A, and one only loses rows."""
    losing = f"SELECT min(id) FROM orders WHERE shop = 2 AND ordered_at >= '{SECOND_DAY}'"
    lose = f"DELETE FROM orders WHERE id = ({losing})"
    there, back = (f"UPDATE orders SET price = price {sign} 1 WHERE id = 4; {lose}" for sign in "+-")
    with dashboard.monkeypatch.context() as patch, dashboard.around_each_reading(there, back) as asked:
        patch.setattr(audit, "ROUNDS", 2)
        report = dashboard.verify()
    assert (report.ok, report.drifted, report.too_hot, len(asked)) == (False, 0, 2, 3), report
    assert "2 items changed too often to be judged." in report.problem
    assert (asked[-1].since, asked[-1].until - MS) == tuple(map(datetime.fromisoformat, (FIRST_DAY, SECOND_DAY)))


def check_steady_writes_disturb_nothing(dashboard):
    rig, done, staging = dashboard.rig, threading.Event(), StagedTopic.flush

    def write():
        while not done.wait(0.02):
            rig.sql("UPDATE orders SET price = price + 1 WHERE id = 1 + (SELECT floor(random() * 20))")

    def flush(staged):
        """Kafka has the rows at once, as it may have, though their transaction is open."""
        staging(staged)
        staged._writer.transaction._flush()

    with ThreadPoolExecutor(1) as thread, dashboard.monkeypatch.context() as patch, capture_logs() as entries:
        patch.setattr(StagedTopic, "flush", flush)
        patch.setattr(audit, "ROUNDS", 2)
        writing = thread.submit(write)
        try:
            rig.wait()
            report = dashboard.verify()
        finally:
            done.set()
        writing.result()
    assert not report.drifted and (report.ok or "too often" in report.problem), report
    assert not logged(entries, "a transaction is open")


def check_dead_letter_is_named(dashboard):
    dashboard.rig.sql("UPDATE orders SET tax = 'NaN' WHERE id = 7")
    report = dashboard.verify()
    assert counts(report) == (1, 0, 0, 0, 1), report
    assert '"key":{"id":7}}, which is dead-lettered: The stream skipped it: tax is "NaN"' in report.examples[0].reason
    assert "It lacks 1 dead-lettered row." in report.problem
    dashboard.rig.sql("UPDATE orders SET tax = 2.5 WHERE id = 7")


def check_wrong_results_are_found_and_damage_is_repaired(dashboard):
    rig = dashboard.rig
    rig.wait()
    wrong, lost, heavy = (dashboard.result(shop, FIRST_DAY)[1] for shop in (1, 2, None))
    dashboard.forge(
        (wrong | {"revenue": "0.01"}, True),
        (heavy | {"mass": heavy["mass"] + 0.001}, True),
        (lost, False),
        (wrong | {"shop": 9}, True),
    )
    damaged, _ = dashboard.result(1, SECOND_DAY)
    rig.search.delete(index=f"{rig.name}-daily", id=damaged, refresh=True)

    with dashboard.around_each_reading("SELECT", "SELECT") as asked:
        report = dashboard.verify(repair=True)
    assert len(asked) == 2 * 2  # two readings before the one repair that can help, and two after it
    assert (report.ok, counts(report)) == (False, (2, 1, 2, 1, 4)), report
    assert [each.id for each in report.examples if each.repaired] == [damaged] and damaged in rig.documents("daily")
    assert all("own result differs from Postgres" in each.reason for each in report.examples if not each.repaired)
    fields = {field.path: json.loads(bytes(field.expected)) for each in report.examples for field in each.fields}
    assert fields.keys() == {"revenue", "mass"} and Decimal(fields["revenue"]) == Decimal(wrong["revenue"])
    assert "The stream daily itself differs from Postgres in 4 results." in report.problem
    assert "`cdc rebuild daily`" in report.problem

    succeeds(rig, "rebuild", "daily")
    assert dashboard.verify().ok


def check_round_is_paced_and_repairs_the_view(dashboard):
    rig, paced = dashboard.rig, []
    rig.search.delete(index=f"{rig.name}-daily", id=dashboard.result(1, SECOND_DAY)[0], refresh=True)
    dashboard.monkeypatch.setattr("cdc.verify.rounds.REPAIRED_SHARE", 0.5)
    with rounds(rig, rate=100, repairs=True) as instance:
        instance.pacing.spend = paced.append
        daily, closed = instance.whole("daily"), instance.whole("closed")
    assert (daily.repaired, daily.proved_ms, daily.only_topic) == (1, daily.ended_ms, False)
    assert closed.proved_ms and closed.only_topic
    assert sum(paced) > 3 * rig.sql("SELECT count(ordered_at) FROM orders")[0][0]  # Postgres has grouped them thrice


@pytest.mark.usefixtures("jvm")
@pytest.mark.xdist_group("jvm")
def test_view_of_a_stream_is_compared_with_postgres(rig, monkeypatch):
    dashboard = Dashboard(rig, monkeypatch)
    check_wording(dashboard)
    check_lag_is_no_drift(dashboard)
    check_writes_are_no_drift(dashboard)
    check_steady_writes_disturb_nothing(dashboard)
    check_dead_letter_is_named(dashboard)
    check_wrong_results_are_found_and_damage_is_repaired(dashboard)
    check_round_is_paced_and_repairs_the_view(dashboard)
