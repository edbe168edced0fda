"""While a published table refuses the application's writes, all reports say so, with a statement that ends it."""

from contextlib import closing

import psycopg
import pytest

from cdc.errors import has_errors
from cdc.health.probes import InstanceHealth
from cdc.health.status import StatusTracker
from cdc.operations.check import check
from cdc.web.metrics import render
from tests.postgres.streaming import streaming
from tests.web.serving import Scrape

ITEMS = "CREATE TABLE items (id int PRIMARY KEY, n int); INSERT INTO items VALUES (1, 0)"
PARTITIONED = """
    CREATE TABLE items (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
    CREATE TABLE part PARTITION OF items DEFAULT; INSERT INTO items VALUES (1, 0)"""
DROP_KEY = "ALTER TABLE items DROP CONSTRAINT items_pkey"
UPDATE = "UPDATE items SET n = n + 1"


def assert_writes_fail(rig):
    with pytest.raises((psycopg.errors.ObjectNotInPrerequisiteState, psycopg.errors.InvalidColumnReference)):
        rig.sql(UPDATE)


def test_key_dropped_while_the_reader_is_down_is_told_everywhere_with_the_statement(rig):
    streaming(rig, ITEMS, ["ite*"]).stop()
    rig.sql(DROP_KEY)
    assert_writes_fail(rig)
    statement = f'ALTER PUBLICATION "{rig.slot}" DROP TABLE ONLY public.items;'
    for done in rig.cdc("check"), rig.cdc("status"):
        assert done.returncode == 1
        assert "UPDATE and DELETE on public.items are failing now" in done.stdout and statement in done.stdout
        assert "would make" not in done.stdout
    with closing(StatusTracker(rig.pipeline())) as watch:
        scrape = Scrape(render(watch.report(60), InstanceHealth([])).decode())
    assert scrape("cdc_table_writes_failing", table="public.items", statement=statement) == 1
    assert not has_errors(check(rig.pipeline(), restarting=True))  # a reader would end it

    rig.sql(statement)
    rig.sql(UPDATE)
    assert "failing now" not in rig.cdc("check").stdout + rig.cdc("status").stdout


def test_statement_ends_it_whatever_the_cause_and_the_publication(rig):
    ours = f"CREATE PUBLICATION {rig.slot} FOR TABLE items; COMMENT ON PUBLICATION {rig.slot} IS '{{owner}}'"
    cases = [
        (ITEMS, ours, "ALTER TABLE items REPLICA IDENTITY NOTHING"),
        (ITEMS, f"{ours}; CREATE PUBLICATION other FOR TABLE items", DROP_KEY),
        (ITEMS, f"CREATE PUBLICATION {rig.slot} FOR ALL TABLES; CREATE TABLE not_ours (id int)", DROP_KEY),
        (PARTITIONED, ours, DROP_KEY),
        (PARTITIONED, f"CREATE PUBLICATION {rig.slot} FOR TABLE items", "ALTER TABLE part REPLICA IDENTITY NOTHING"),
    ]
    if rig.major >= 18:
        cases.append((ITEMS, ours, "ALTER TABLE items REPLICA IDENTITY FULL, ADD v int GENERATED ALWAYS AS (n)"))
    rig.configure(["items"])
    connector = rig.pipeline().connectors["store"]
    for table, publication, harm in cases:
        rig.sql(f"DROP PUBLICATION IF EXISTS {rig.slot}, other; DROP TABLE IF EXISTS items")
        rig.sql(f"{table}; {publication.format(owner=connector.scope.owner)}")
        assert connector.status().failing_writes == []
        rig.sql(harm)
        assert_writes_fail(rig)
        [failing] = connector.status().failing_writes
        rig.sql(failing.statement)
        rig.sql(UPDATE)
        assert connector.status().failing_writes == []
