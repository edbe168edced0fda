"""A database's settings and encoding change no value."""

from contextlib import closing

import psycopg
import pytest

from cdc.errors import FatalError
from cdc_postgres import selects
from cdc_postgres.connection import connect, connect_for_replication
from cdc_postgres.replication.slot import ReplicationConnection
from tests.values.carrying import carry
from tests.values.cases import CASES, TYPES, literal
from tests.values.test_keys import delete_unseen, refresh

UNUSUAL = {
    "TimeZone": "Asia/Kathmandu",
    "DateStyle": "SQL, DMY",
    "IntervalStyle": "postgres_verbose",
    "bytea_output": "escape",
    "extra_float_digits": "-5",
    "lc_monetary": "C.utf8",
    "search_path": "public",
    "quote_all_identifiers": "on",
    "standard_conforming_strings": "off",
    "array_nulls": "off",
    "client_encoding": "SJIS",
    "xmloption": "document",
}


def unsettle(rig, target):
    """For the pipeline's sessions. The test's own keep the defaults."""
    usual = rig.sql("SELECT name, setting FROM pg_settings WHERE name = ANY(%s)", [list(UNUSUAL)])
    rig.sql(";".join(f"ALTER {target} SET {name} = '{value}'" for name, value in UNUSUAL.items()))
    options = " ".join(f"-c{name}={value.replace(' ', '')}" for name, value in usual)
    rig.url += f" options='{options}'"


def test_settings_of_the_role_change_no_value(rig):
    rig.sql(TYPES)
    unsettle(rig, f"ROLE postgres IN DATABASE {rig.name}")
    cases = [(name, *case) for name, listed in CASES.items() for case in listed]
    arrivals = carry(rig, [(name, literal(text, name)) for name, text, _ in cases], sinks=False)
    assert [each.json for each in arrivals] == [expected for _, _, expected in cases]


def test_settings_of_the_database_change_no_lookup(rig, monkeypatch):
    monkeypatch.setattr(selects, "MAX_ROWS", 1)
    rig.sql(
        "CREATE TABLE items (a date, b timestamptz, c text[], d bytea, e interval, f float8, g money, "
        "PRIMARY KEY (a, b, c, d, e, f, g)); INSERT INTO items SELECT '0001-02-03', '2024-01-02', "
        r"ARRAY[NULL, 'a\b''日'], '\x5c00', '-1 day +1 hour', 1 / 3.0, n FROM generate_series(1, 3) n"
    )
    unsettle(rig, f"DATABASE {rig.name}")
    rig.configure(["items"])
    rig.start()
    rig.wait()
    refresh(rig, "items", [record.key for record in rig.records(rig.topic("items"))])
    rig.wait()
    assert [(event["op"], event["after"]["g"]) for event in rig.events("items")] == [
        ("r", amount) for amount in ("1.00", "2.00", "3.00")
    ] * 2


def test_time_limits_of_the_database_end_none_of_our_sessions(rig):
    rig.configure(["items"])
    limits = rig.sql("SELECT name FROM pg_settings WHERE name ~ '_timeout$' AND context = 'user'")
    limits = [name for (name,) in limits if name != "tcp_user_timeout"]
    rig.sql(";".join(f"ALTER DATABASE {rig.name} SET {name} = '3s'" for name in limits))
    scope = rig.pipeline().connectors["store"].scope
    with (
        connect(scope) as connection,
        closing(ReplicationConnection(connect_for_replication(scope, connection))) as stream,
    ):
        assert stream._rows(b"SELECT 1 FROM pg_sleep(3.2)") == [["1"]]
        assert connection.execute("SELECT 1 FROM pg_sleep(3.2)").fetchall() == [(1,)]


def test_settings_of_the_database_cost_no_row_and_no_session(rig):
    rig.configure(["items"])
    rig.sql(f"""
        CREATE EXTENSION btree_gin; CREATE TABLE items AS SELECT 1 AS n FROM generate_series(1, 5000);
        CREATE INDEX ON items USING gin (n); ALTER DATABASE {rig.name} SET enable_seqscan = off;
        ALTER DATABASE {rig.name} SET gin_fuzzy_search_limit = 10; ALTER DATABASE {rig.name} SET exit_on_error = on
    """)
    with connect(rig.pipeline().connectors["store"].scope) as connection:
        with pytest.raises(psycopg.Error):
            connection.execute("SELECT 1 / 0")
        assert connection.execute("SELECT count(*) FROM public.items WHERE n = 1").fetchall() == [(5000,)]


def encode_as(rig, encoding):
    rig.create_database(f"ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0")


@pytest.mark.parametrize(
    ("encoding", "word"), [("LATIN1", "größe"), ("EUC_JP", "表示"), ("WIN1251", "цена"), ("SQL_ASCII", "größe日")]
)
def test_server_encoding_changes_no_name_key_or_value(rig, monkeypatch, encoding, word):
    monkeypatch.setattr(selects, "MAX_ROWS", 2)
    encode_as(rig, encoding)
    rig.sql(f"CREATE TYPE label AS ENUM ('{word}'); CREATE TYPE named AS ({word} label)")
    rig.sql(f"CREATE TABLE {word} ({word} text PRIMARY KEY, document jsonb, list text[], record named)")
    insert = f"""INSERT INTO {word} SELECT '{word}' || n, '{{"{word}": 1}}', '{{{word}}}', '({word})' FROM """
    rig.sql(insert + "generate_series(1, 5) n")
    rig.configure([{"name": word, "topic": rig.topic("items")}])
    rig.start()
    rig.wait()
    rig.sql(insert + "generate_series(6, 7) n")
    delete_unseen(rig, f"DELETE FROM {word} WHERE {word} = '{word}1'")
    refresh(rig, "items")
    rig.wait()
    refresh(rig, "items", [f'{{"{word}":"{word}2"}}'.encode()])
    rig.wait()
    rest = {"document": {word: 1}, "list": [word], "record": {word: word}}
    assert rig.topic_rows("items") == [{word: f"{word}{n}", **rest} for n in range(2, 8)]
    assert (rig.events("items")[-1]["after"][word], rig.events("items")[-1]["source"]["table"]) == (f"{word}2", word)


def test_sql_ascii_row_that_is_not_utf8_is_dead_lettered_until_corrected_or_deleted(rig, monkeypatch):
    monkeypatch.setattr(selects, "MAX_ROWS", 1)
    encode_as(rig, "SQL_ASCII")
    rig.sql("CREATE TABLE items (id text PRIMARY KEY, n int, note text, document jsonb, list text[])")

    def insert(tag):
        rig.sql(
            rf"""INSERT INTO items VALUES ('{tag}0', 0, 'é', NULL, NULL), (E'{tag}\xe9', 1, NULL, NULL, NULL),
            (E'{tag}\xe8', 2, NULL, NULL, NULL), (E'{tag}\xe7', 3, NULL, NULL, NULL),
            ('{tag}4', 4, E'\xe9', NULL, NULL), ('{tag}5', 5, NULL, E'["\xe9"]', NULL),
            ('{tag}6', 6, NULL, NULL, E'{{\xe9}}')"""
        )

    def assert_standing(letters, ids):
        with pytest.raises(FatalError, match=rf"^{letters} dead letter.*not UTF-8"):
            rig.wait(30)
        assert sorted(row["id"] for row in rig.topic_rows("items")) == ids

    insert("a")
    rig.configure(["items"])
    rig.start()
    assert_standing(6, ["a0"])
    insert("b")
    assert_standing(12, ["a0", "b0"])
    refresh(rig, "items")
    assert_standing(12, ["a0", "b0"])

    rig.sql("UPDATE items SET id = substr(id, 1, 1) || 'é' WHERE n = 1; DELETE FROM items WHERE n IN (2, 5)")
    rig.sql("UPDATE items SET note = 'é' WHERE n = 4")
    assert_standing(4, ["a0", "a4", "aé", "b0", "b4", "bé"])
    delete_unseen(rig, "DELETE FROM items WHERE n IN (3, 6)")
    refresh(rig, "items")
    rig.assert_topic_equals_table("items")
    assert not any(b"\\u0000" in record.key for record in rig.records(rig.topic("items")))
