"""`merge`: a table in each tenant's schema, all on one topic."""

import json
import os
import random
import time
from contextlib import closing, suppress

import psycopg
import pytest

from cdc import Column, ConfigError, FatalError, Schema, Type
from cdc.health.status import status
from cdc.operations.check import check
from cdc.operations.plan import plan
from cdc.operations.rebuild import rebuild
from cdc.schema import ValueComparison
from cdc.verify import verify
from cdc_postgres.catalog.hidden_columns import withheld_columns
from cdc_postgres.catalog.inventory import take_inventory
from cdc_postgres.catalog.types import TypeCatalog
from cdc_postgres.connection import connected
from cdc_postgres.merged_rows import RowMerger, key_prefix, merged_schema, split_key
from tests.postgres.test_harmless_ddl import rows_read  # noqa: F401
from tests.support.forked import ForkedReader
from tests.support.rig import in_order
from tests.support.topics import compacted

FIRST_SEED = int(os.environ.get("CDC_TEST_FIRST_SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("CDC_TEST_SEEDS", 1)))

MERGE = {"name": "tenant_*.products", "merge": "products"}
TENANT = """
    CREATE SCHEMA {0}; CREATE TYPE {0}.mood AS ENUM ('calm', 'glad');
    CREATE TABLE {0}.products (id int PRIMARY KEY, n int, name varchar(9), mood {0}.mood);
    INSERT INTO {0}.products VALUES (1, 1, 'one', 'calm'), (2, 2, 'two', 'glad');
"""
SEARCH = {"products": {"from": "products"}}
CACHE = {"glad": {"from": "products", "as": "json", "key": "p:{_schema}:{_table}:{id}", "where": {"mood": "glad"}}}


def tenants(rig):
    listed = "SELECT schemaname FROM pg_tables WHERE schemaname ~ '^tenant_' AND tablename = 'products' ORDER BY 1"
    return [name for (name,) in rig.sql(listed)]


def records(rig):
    rig.wait()
    return rig.records(f"{rig.name}.store.products")


def comparable(rows):
    """Where tenants differ, a column is NULL or a number is text."""
    return in_order({name: str(value) for name, value in row.items() if value is not None} for row in rows)


def in_postgres(rig):
    selects = (f"SELECT '{name}', to_jsonb(t) FROM {name}.products t" for name in tenants(rig))
    return comparable(
        {"_schema": name, "_table": "products"} | row for name, row in rig.sql(" UNION ALL ".join(selects))
    )


def assert_all_is_right(rig):
    assert comparable(compacted(records(rig)).values()) == in_postgres(rig)
    assert comparable(rig.documents("products").values()) == in_postgres(rig)
    pipeline = rig.pipeline()
    assert [report for each in pipeline.views if not (report := verify(pipeline, each)).ok] == []


def events_of(rig, statements):
    """The op and the tenant of each event that they cause."""
    before = max(each.version for each in records(rig))
    rig.sql(statements)
    return sorted((x.event["op"], json.loads(x.key)["_schema"]) for x in records(rig) if x.value and x.version > before)


@pytest.mark.parametrize("count", [5, pytest.param(200, marks=pytest.mark.extended)])
def test_tenants_share_a_view_and_come_and_go_alone(rig, count, rows_read):  # noqa: F811
    rig.sql("".join(TENANT.format(f"tenant_{number}") for number in range(count)))
    rig.configure([MERGE], SEARCH, CACHE)
    assert check(rig.pipeline()) == []
    [snapshot] = plan(rig.pipeline()).snapshots
    assert snapshot.name == f"tenant_0.products and {count - 1} merged with it"
    running = rig.start()
    assert min(each.key for each in records(rig)) == b'{"_schema":"tenant_0","_table":"products","id":1}'
    assert rig.documents("products")["tenant_1:products:2"]["name"] == "two"
    assert len(rig.keys("p:")) == count
    assert [len(each.tables) for each in status(rig.pipeline()).connectors[0].tables] == [count]

    rows_read.clear()
    assert events_of(rig, TENANT.format("tenant_new")) == [("r", "tenant_new")] * 2
    assert events_of(rig, "DROP SCHEMA tenant_1 CASCADE") == [("d", "tenant_1")] * 2
    reload = "TRUNCATE tenant_2.products; INSERT INTO tenant_2.products VALUES (1, 0, 'again', 'glad')"
    assert events_of(rig, reload) == [("c", "tenant_2"), ("d", "tenant_2")]
    assert len(rows_read) == 3
    assert_all_is_right(rig)

    running.stop()
    assert (plan(rig.pipeline()).snapshots, plan(rig.pipeline()).orphans.topics) == ([], [])
    rig.start()
    assert events_of(rig, "UPDATE tenant_3.products SET n = 5 WHERE id = 1") == [("u", "tenant_3")]
    pipeline = rig.pipeline()
    rebuild(pipeline, pipeline.view("products"), lambda *_: None)
    rig.cache.delete(f"{rig.name}:p:tenant_3:products:2")
    assert verify(pipeline, pipeline.view("glad"), repair=True).repaired == 1
    assert_all_is_right(rig)


def test_migrations_roll_through_the_tenants(rig):
    names = ["tenant_a", "tenant_b"]
    rig.sql("".join(map(TENANT.format, names)))
    rig.configure([MERGE], SEARCH, CACHE)
    rig.start()
    for ddl, refreshes in [
        ("ALTER TABLE {}.products ADD note text, ALTER n TYPE int, ALTER name TYPE text", 0),
        ("ALTER TYPE {}.mood ADD VALUE 'sad'", 0),
        ("ALTER TABLE {}.products ADD stock int DEFAULT 5, DROP name", 2),
    ]:
        for name in names:
            assert events_of(rig, ddl.format(name)) == [("r", name)] * refreshes
            if refreshes:
                assert_all_is_right(rig)
    rig.sql("ALTER TABLE tenant_a.products ALTER stock TYPE numeric")
    assert_all_is_right(rig)

    rig.sql("ALTER TABLE tenant_a.products ALTER id TYPE text")
    with pytest.raises(FatalError, match=r"tenant_a.products has the key \(id text\), and tenant_b.products"):
        rig.wait()
    assert len(rig.documents("products")) == 4
    rig.sql("ALTER TABLE tenant_b.products ALTER id TYPE text")
    assert_all_is_right(rig)


def test_rows_of_tenants_that_left_unseen_are_deleted_and_one_that_is_skipped_is_reported(rig):
    rig.sql("".join(TENANT.format(f"tenant_{name}") for name in ("a1", "a2", "a3", "b")))
    rig.configure([MERGE])
    running = rig.start()
    records(rig)
    running.stop()
    rig.sql("DROP SCHEMA tenant_a2 CASCADE")
    rig.kafka.delete_topics([lost := f"{rig.name}.store._checkpoint"])[lost].result()
    running = rig.start()
    assert comparable(compacted(records(rig)).values()) == in_postgres(rig)

    running.stop()
    rig.configure([MERGE | {"name": "tenant_a*.products"}])
    rig.start()
    assert {row["_schema"] for row in compacted(records(rig)).values()} == {"tenant_a1", "tenant_a3"}
    rig.sql("CREATE SCHEMA tenant_a4; CREATE TABLE tenant_a4.products (id int)")
    with pytest.raises(FatalError, match=r"tenant_a4\.products has no primary key"):
        rig.wait()
    rig.sql("ALTER TABLE tenant_a4.products ADD PRIMARY KEY (id)")
    rig.wait()


def test_column_that_a_new_tenant_is_the_first_to_have_is_held_back_where_others_are_hidden(rig):
    rig.sql(TENANT.format("tenant_old"))
    rig.configure([MERGE | {"exclude": ["name"]}])
    scope = rig.pipeline().connectors["store"].scope
    with connected(scope) as connection:
        known = take_inventory(scope, TypeCatalog(connection)).tables.values()
        rig.sql(TENANT.format("tenant_new") + "ALTER TABLE tenant_new.products ADD full_name text")
        for _ in range(2):  # and it stays so
            known = take_inventory(scope, TypeCatalog(connection), known).tables.values()
            assert [each.selected for each in known] == [("id", "n", "mood")] * 2
    [warning] = (finding.problem for table in known for _, finding in withheld_columns(table))
    assert 'tenant_new.products leaves out "full_name"' in warning


STEPS = [
    *["INSERT INTO {t}.products (id, n) VALUES ({id}, 0)", "UPDATE {t}.products SET n = n + 1 WHERE id <= {id}"] * 3,
    "UPDATE {t}.products SET id = {id}, mood = enum_last(mood) WHERE id = 1",
    "DELETE FROM {t}.products WHERE id = {id}",
    "TRUNCATE {t}.products; INSERT INTO {t}.products (id) VALUES (2)",
    *[TENANT.format("{t}")] * 2,
    "DROP SCHEMA {t} CASCADE",
    "ALTER SCHEMA {t} RENAME TO {other}",
    "ALTER TABLE {t}.products ADD c{c} int",
    "ALTER TABLE {t}.products ADD c{c} text DEFAULT 'old'",
    "UPDATE {t}.products SET c{c} = '{id}'",
    "ALTER TABLE {t}.products DROP c{c}",
    "ALTER TYPE {t}.mood ADD VALUE 'm{id}'",
]


@pytest.mark.extended
@pytest.mark.parametrize("seed", SEEDS)
def test_merged_topic_ends_equal_to_its_tables_through_kills(rig, seed):
    chance = random.Random(seed)
    rig.sql("".join(TENANT.format(f"tenant_{name}") for name in ("kept", 0, 1, 2)))
    rig.configure([MERGE])
    reader = ForkedReader(rig)
    rig.wait()
    with closing(rig.connect(autocommit=True)) as application:
        for _ in range(2):
            for _ in range(60):
                names = {role: f"tenant_{chance.randrange(5)}" for role in ("t", "other")}
                with suppress(psycopg.IntegrityError, psycopg.ProgrammingError):
                    application.execute(
                        chance.choice(STEPS).format(**names, id=chance.randint(1, 20), c=chance.randrange(2))
                    )
                if chance.random() < (0.3 if reader.died() else 0.04):
                    reader.close()
                    reader = ForkedReader(rig, (chance.choice(["before", "after"]), chance.randint(2, 12)))
                time.sleep(chance.choice([0, 0, 0.02, 0.1]))  # not a wait: it varies how far behind the reader is
            reader.close()
            reader = ForkedReader(rig)
            assert comparable(compacted(records(rig)).values()) == in_postgres(rig)


def test_columns_meet_in_a_type_that_fits_them_all():
    def member(*types, labels):
        mood = Column("mood", Type("label", f"{labels[0]}.mood"), ValueComparison(labels=labels))
        return Schema("", (*(Column(*each) for each in zip("abc", types, strict=False)), mood), ("a",))

    one = member(Type("integer", "integer"), Type("decimal", "numeric(6,2)"), Type("json", "jsonb"), labels=("x", "z"))
    two = member(
        Type("integer", "bigint"), Type("decimal", "numeric(9,2)"), Type("integer", "int"), labels=("w", "x", "y")
    )
    merged = merged_schema("t", [one, two])
    assert [each.type.name for each in merged.columns[2:]] == ["bigint", "numeric(9,2)", "text", "mood"]
    assert merged.columns[-1].labels == ("w", "x", "z", "y")
    merger = RowMerger(key_prefix('odd "one', "t"), one, merged)
    row = json.loads(merger.row(b'{"a":1,"b":"1.00","c":{"k":1},"mood":"x"}'))
    assert row == {"_schema": 'odd "one', "_table": "t", "a": 1, "b": "1.00", "c": '{"k":1}', "mood": "x"}
    assert split_key(merger.key(b'{"a":1}')) == (('odd "one', "t"), b'{"a":1}')


@pytest.mark.parametrize(
    ("entry", "more", "words"),
    [
        ({"topic": "x"}, {}, "names the topic already"),
        ({}, {"documents": {"products": {"table": "a"}}}, "has this name"),
    ],
)
def test_merge_that_clashes_is_refused(offline_rig, entry, more, words):
    offline_rig.environment["KAFKA_BROKERS"] = "127.0.0.1:1"
    offline_rig.configure([MERGE | entry], **more)
    with pytest.raises(ConfigError, match=words):
        offline_rig.pipeline()
