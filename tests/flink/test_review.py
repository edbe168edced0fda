"""What `check` refuses though Flink would run it, and what it must let through."""

import re
from dataclasses import replace
from decimal import Decimal

import pytest

from cdc.operations.check import check
from cdc_flink.compiler import LOCAL_TIME, compile_stream
from cdc_flink.inputs import SettingError, bind_input
from cdc_flink.settings import StreamSettings
from cdc_flink.sql.review import review
from tests.flink.streaming import IN_SHARED_JVM, configure
from tests.support.waiting import eventually

pytestmark = IN_SHARED_JVM

TABLES = """
CREATE TYPE state AS ENUM ('open', 'paid');
CREATE TABLE shops (id int PRIMARY KEY, name text, code text UNIQUE, status text, tags text[]);
CREATE TABLE orders (id int PRIMARY KEY, shop int, created_at timestamptz, status state, q int, cents bigint,
    amount numeric(12, 2), price numeric, weight numeric, f float8)"""
INPUTS = {"orders": {"from": "orders", "time": "created_at", "as": "events"}, "shops": {"from": "shops", "as": "table"}}
DAY = "CAST(created_at AS DATE)"
TUMBLE = "TABLE(TUMBLE(TABLE orders, DESCRIPTOR(created_at), INTERVAL '1' DAY))"
HOP = "TABLE(HOP(TABLE orders, DESCRIPTOR(created_at), INTERVAL '1' DAY, INTERVAL '7' DAY))"
RANKED = "(SELECT *, ROW_NUMBER() OVER (PARTITION BY shop ORDER BY amount DESC) AS place FROM orders)"
JOINED = "orders o JOIN shops s ON s.id = o.shop"
PATTERN = (
    "MATCH_RECOGNIZE (PARTITION BY shop ORDER BY created_at MEASURES b.id AS id PATTERN (a b) DEFINE b AS b.q > a.q)"
)
LAST_WEEK = r"no row would leave.*window: \{hopping: 7d, every: 1d\}"
# A query, its key, and the refusal, if there is one.
QUERIES = [
    (f"SELECT shop, {DAY} d, COUNT(*) n FROM orders GROUP BY shop, {DAY}", "shop", r"lacks d,.*key: \[shop, d\]"),
    (f"SELECT shop, COUNT(*) n FROM orders GROUP BY shop, {DAY}", "shop", "Select that too"),
    (f"SELECT {DAY} d, HOUR(created_at) h FROM orders GROUP BY {DAY}, HOUR(created_at)", "d", "lacks h,"),
    ("SELECT DISTINCT shop, q FROM orders", "q", "lacks shop,"),
    (
        f"SELECT shop, window_end, COUNT(*) n FROM {TUMBLE} GROUP BY shop, window_start, window_end",
        "shop",
        "lacks window_end,",
    ),
    (
        f"SELECT shop, window_end, COUNT(*) n FROM {TUMBLE} GROUP BY shop, window_start, window_end",
        "shop window_end",
        None,
    ),
    (f"SELECT id, window_start FROM {HOP}", "id", "lacks window_start,"),
    (f"SELECT id, window_start FROM {TUMBLE}", "id", None),
    (f"SELECT shop, place, id FROM {RANKED} WHERE place <= 3", "place", "lacks shop,"),
    (f"SELECT shop, place, id FROM {RANKED} WHERE place <= 3", "id", None),
    (f"SELECT shop, amount FROM {RANKED} WHERE place <= 1", "shop", None),
    ("SELECT shop, amount FROM orders", "shop", "lacks orders.id,"),
    ("SELECT code, name FROM shops", "code", None),
    (f"SELECT s.id, o.amount FROM {JOINED}", "id", "lacks orders.id,.*Select that too"),
    (f"SELECT o.id, s.name FROM {JOINED}", "id", None),
    (f"SELECT s.id, s.name, COUNT(*) n FROM {JOINED} GROUP BY s.id, s.name", "id", None),
    ("SELECT o.id, s.name FROM orders o JOIN shops FOR SYSTEM_TIME AS OF o.created_at s ON s.id = o.shop", "id", None),
    ("SELECT id, tag FROM shops CROSS JOIN UNNEST(tags) AS t (tag)", "id", "lacks tag,"),
    (f"SELECT * FROM orders {PATTERN}", "shop", "lacks id,"),
    ("SELECT 0 id, COUNT(*) n FROM orders", "id", None),
    ("SELECT shop, q, COUNT(*) n FROM orders WHERE q = 1 GROUP BY shop, q", "shop", None),
    ("SELECT CONCAT(name, '/', status) k, COUNT(*) n FROM shops GROUP BY name, status", "k", None),
    ("SELECT MIN(id) id, COUNT(*) n FROM orders GROUP BY shop, q", "id", None),
    ("SELECT shop, q FROM orders WHERE id IN (SELECT MAX(id) FROM orders GROUP BY shop)", "shop", None),
    ("SELECT 0 k, amount FROM orders ORDER BY amount DESC LIMIT 1", "k", None),
    (
        "SELECT id FROM orders\nWHERE created_at > NOW() - INTERVAL '7' DAY",
        "id",
        rf"^\('sql', 1\) NOW\(\).*{LAST_WEEK}",
    ),
    (f"SELECT o.id FROM {JOINED} AND {DAY} = CURRENT_DATE", "id", LAST_WEEK),
    ("SELECT id FROM (SELECT id, created_at, LOCALTIMESTAMP t FROM orders) WHERE created_at > t", "id", LAST_WEEK),
    ("SELECT id, CURRENT_TIMESTAMP AS seen FROM orders WHERE q > 0", "id", None),
    ("SELECT id, CONVERT_TZ(name, 'UTC',\n'Europe/Berln') t FROM shops", "id", r"^\('sql', 1\).*mean 'Europe/Berlin'"),
    ("SELECT id, CONVERT_TZ(name, '+2', 'UTC') t FROM shops", "id", r"mean 'GMT\+02:00'"),
    ("SELECT id, TO_TIMESTAMP_LTZ(name, 'yyyy', 'Tokyo') t FROM shops", "id", "mean 'Asia/Tokyo'"),
    ("SELECT id, CONVERT_TZ(name, 'GMT+02:00', IF(code = 'x', 'UTC', 'Asia/Tokyo')) t FROM shops", "id", None),
    (f"SELECT o.id FROM {JOINED}\nWHERE o.status IN ('open', 'payed')", "id", r"^\('sql', 1\).*mean 'paid'"),
    ("SELECT id, CASE s WHEN 'Open' THEN 1 END n FROM (SELECT id, status s FROM orders)", "id", "mean 'open'"),
    (f"SELECT o.id FROM {JOINED} WHERE s.status = 'payed' AND o.status <> 'paid'", "id", None),
    ("SELECT id FROM (SELECT id, UPPER(status) status FROM orders) WHERE status = 'PAID'", "id", None),
    ("SELECT id, amount * q a, cents / 100.0 b, q / 2 c, price + weight d, f / 3 e FROM orders", "id", None),
    ("SELECT id FROM orders WHERE status > 'open'", "id", "CASE status WHEN 'open' THEN 1 WHEN 'paid' THEN 2 END"),
    ("SELECT id FROM orders o\nORDER BY q, o.status DESC LIMIT 3", "id", "order o.status as text"),
    ("SELECT id FROM shops ORDER BY status LIMIT 3", "id", None),
    ("SELECT id, GREATEST(q, 0) n FROM orders", "id", "COALESCE"),
    ("SELECT id, GREATEST(COALESCE(q, 0), 0) n, FLOOR(EXTRACT(EPOCH FROM created_at)) s FROM orders", "id", None),
    ("SELECT id, EXTRACT(EPOCH FROM created_at) s FROM orders", "id", "cuts the fraction"),
]
COMPUTED = [
    ("count(*) FILTER (WHERE created_at > CURRENT_TIMESTAMP - INTERVAL '1' HOUR)", LAST_WEEK),
    ("count(*) FILTER (WHERE status = 'payed')", "mean 'paid'"),
    ("max(CONVERT_TZ(CAST(created_at AS STRING), 'UTC', 'Europe/Berln'))", "mean 'Europe/Berlin'"),
    ("max(status)", "order status as text"),
    ("count(*) FILTER (WHERE EXTRACT(DOW FROM created_at) = 0)", "ISODOW"),
    ("sum(log(f))", "LN or LOG10"),
    ("avg(q::numeric)", "has no `::`"),
]
REFUSED_BY_FLINK = [
    (
        "SELECT id,\ncreated_at AT TIME ZONE 'Europe/Berlin' t FROM orders",
        r"(?s)^\('sql', 1\).*timezone: Europe/Berlin.*CONVERT_TZ",
    ),
    ("SELECT id, date_trunc('day', created_at) t FROM orders", r"FLOOR\(created_at TO DAY\)"),
    ("SELECT id, created_at::date t FROM orders", r"CAST\(x AS DATE\)"),
    ("SELECT id, created_at - interval '7 days' t FROM orders", "INTERVAL '7' DAY"),
    (
        f"SELECT MIN(id) id\nFROM {TUMBLE} GROUP BY window_start, window_end",
        r"^\('sql', 1\) TUMBLE takes no.*follows its table",
    ),
    (
        "SELECT MIN(id) id FROM orders GROUP BY TUMBLE(created_at, INTERVAL '1' DAY)",
        "TUMBLE takes no.*follows its table",
    ),
    (f"SELECT id FROM orders {PATTERN}", "MATCH_RECOGNIZE takes no.*leave `as` out"),
]
ROUNDED = [
    "AVG(q)",
    "AVG(DISTINCT amount)",
    "STDDEV_POP(q)",
    "VARIANCE(amount)",
    "SUM(price * weight)",
    "SUM(price * q)",
    "SUM(amount) / COUNT(*)",
    "SUM(cents) / COUNT(*)",
    "MAX(price / weight)",
    "MAX(amount / 3)",
    "SUM(price * 1.19)",
    "SUM(amount) + SUM(price)",
    "COALESCE(MAX(price), SUM(amount))",
    "MAX(CAST(amount AS INTEGER))",
    "MAX(CAST(price AS DECIMAL))",
]


@pytest.fixture
def outcome(rig):
    """Of a stream with these settings: its refusal in one line, or None."""
    rig.sql(TABLES)
    configure(rig, ["orders", "shops"], {"s": {"inputs": INPUTS, "sql": "SELECT 1", "key": "id"}})
    pipeline = rig.pipeline()
    schemas, context = pipeline.connectors["store"].check((), ()).schemas, pipeline.streams["s"].context

    def outcome(settings, compiled=False):
        settings = StreamSettings.model_validate(settings)
        upstreams = {name: context.upstreams[each.source] for name, each in settings.all_inputs.items()}
        own = replace(context, settings=settings, upstreams=upstreams)
        try:
            if compiled:
                compile_stream(own, schemas)
            else:
                review(
                    own,
                    [
                        bind_input(settings, name, "store", schemas[each.topic], False)
                        for name, each in upstreams.items()
                    ],
                )
        except SettingError as error:
            return f"{error.at} {error.problem} {error.remedy}".replace("\n", " ")
        return None

    return outcome


def query(sql, key, **orders):
    inputs = {name: each for name, each in INPUTS.items() if name in sql}
    return {
        "inputs": inputs | ({"orders": INPUTS["orders"] | orders} if orders else {}),
        "sql": sql,
        "key": key.split(),
    }


def mended(outcome, expression):
    """As `check` says, after which it must have nothing more to say."""

    def said(text):
        return outcome(query(f"SELECT shop, {text} AS x FROM orders GROUP BY shop", "shop"))

    advice = r"Flink (?:rounds|cuts the fraction off in|cuts) (.+?)(?: to |, where).* Write (.+?)\.(?: |$)"
    found = re.search(advice, said(expression) or "")
    assert found and found[1] in expression, expression
    better = expression.replace(found[1], found[2])
    assert said(better) is None
    return better


def test_silent_mistakes_are_refused_and_nothing_else(outcome):
    window = {"from": "orders", "time": "created_at", "window": {"tumbling": "1d"}}
    found = [(sql, expected, outcome(query(sql, key))) for sql, key, expected in QUERIES]
    found += [(sql, expected, outcome(window | {"compute": {"n": sql}}, True)) for sql, expected in COMPUTED]
    found += [(sql, said, outcome(query(sql, "id", **{"as": "table"}), True)) for sql, said in REFUSED_BY_FLINK]
    wrong = [
        (sql, said) for sql, expected, said in found if not (re.search(expected, said or "") if expected else not said)
    ]
    assert not wrong, "\n".join(map(str, wrong))
    assert mended(outcome, "AVG(q)") == "AVG(CAST(q AS DECIMAL(38, 18)))"
    assert "CAST(weight AS DECIMAL(18, 9))" in mended(outcome, "SUM(price * weight)")


@pytest.mark.extended
def test_what_check_names_gives_what_postgres_gives(rig, outcome):
    pairs = {mended(outcome, each): each for each in ROUNDED} | {
        each: each for each in ("SUM(f)", "avg(f)", "stddev(f)")
    }
    times = {
        f"MAX({LOCAL_TIME})": "max(created_at AT TIME ZONE 'Europe/Berlin')",
        "MAX(CAST(FLOOR(created_at TO DAY) AS TIMESTAMP))": "max(date_trunc('day', created_at AT TIME ZONE 'UTC'))",
    }
    pairs |= {ours: f"to_jsonb({theirs})" for ours, theirs in times.items()}
    selected = ", ".join(f"{each} AS c{number}" for number, each in enumerate(pairs))
    stream = query(f"SELECT shop, '😀' AS e, {selected} FROM orders GROUP BY shop", "shop", **{"as": "table"})
    configure(rig, ["orders", "shops"], {"mended": stream})
    rig.set_keys()  # writes the emoji as it is
    rig.sql("""INSERT INTO orders VALUES (1, 1, '2026-07-01 23:30Z', 'paid', 1, 10, 0.55, 1.2345678, 0.0000321, 0.25),
        (2, 1, NULL, 'paid', 2, 10, 19.99, 98765.4321, 3, 0.5), (3, 1, NULL, 'open', 2, 11, 7.01, 0.1, 0.7, 2),
        (4, 1, NULL, 'open', 1, 1, 1, 1, 1, 1e20), (5, 1, NULL, 'open', 1, 1, 1, 1, 1, 'NaN')""")
    rig.start()
    rig.wait(240)
    rig.sql("DELETE FROM orders WHERE id > 3")
    rig.wait(240)
    [row], [expected] = rig.documents("mended").values(), rig.sql(f"SELECT {', '.join(pairs.values())} FROM orders")
    for number, (sql, theirs) in enumerate(zip(pairs, expected, strict=True)):
        ours = row[f"c{number}"]
        if isinstance(theirs, str):
            assert ours == theirs, sql
        else:  # Postgres gives a large quotient fewer places, and a float has only so many digits
            assert abs(Decimal(ours) - Decimal(theirs)) <= abs(Decimal(theirs)) * Decimal("1e-15"), sql


@pytest.mark.extended
def test_stream_that_was_built_before_it_was_refused_still_starts(rig, monkeypatch):
    sql = "SELECT shop, AVG(q) AS basket FROM orders GROUP BY shop"
    rig.sql(TABLES + "; INSERT INTO orders (id, shop, q, created_at) VALUES (1, 1, 2, now())")
    configure(rig, ["orders"], {"old": query(sql, "shop")})
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("cdc_flink.compiler.review", lambda *_: None)
        running = rig.start()
        rig.wait(240)
        running.stop()

    def levels(restarting):
        return [each.level for each in check(rig.pipeline(), restarting=restarting) if "AVG(q)" in each.problem]

    assert (levels(restarting=True), levels(restarting=False)) == ([], ["error"])
    # With no `as`, 0.1.0 stored this same definition, and such a stream is due for a rebuild.
    inputs = {"orders": {"from": "orders", "time": "created_at"}}
    configure(rig, ["orders"], {"old": query(sql, "shop") | {"inputs": inputs}})
    assert levels(restarting=True) == ["warning"]
    rig.start()
    rig.sql("INSERT INTO orders (id, shop, q, created_at) VALUES (2, 1, 4, now())")
    eventually(lambda: rig.documents("old")["1"]["basket"] == 3, 240)
    configure(rig, ["orders"], {"old": query(sql + " HAVING shop > 0", "shop")})
    assert levels(restarting=True) == ["error"]
