"""Which work holds a barrier that names its topic."""

from types import SimpleNamespace
from unittest.mock import Mock

from msgspec.structs import replace

from cdc_postgres.connection import connected
from cdc_postgres.reader.state import SnapshotProgress, TableState
from cdc_postgres.reader.tables import CapturedTable
from cdc_postgres.replication.watermarks import catalog_fingerprint


def test_fingerprint_of_the_catalog_changes_with_ddl_and_with_nothing_else(rig):
    rig.configure(["items"])
    migrations = [
        "CREATE TYPE mood AS ENUM ('sad'); CREATE TYPE pair AS (a int); CREATE TABLE items (id int PRIMARY KEY, n int)",
        "ALTER TABLE items RENAME n TO m",
        "ALTER TABLE items ALTER m TYPE bigint USING m + 1",
        "ALTER TABLE items DROP m",
        "ALTER TYPE mood RENAME VALUE 'sad' TO 'glad'",
        "ALTER TYPE pair RENAME ATTRIBUTE a TO b",
        "CREATE SCHEMA tenant; CREATE TABLE tenant.child () INHERITS (items)",
        "ALTER TABLE tenant.child NO INHERIT items",
        "ALTER SCHEMA tenant RENAME TO other",
        "CREATE FUNCTION one() RETURNS int RETURN 1; CREATE VIEW ones AS SELECT 1 AS n",
        "CREATE OR REPLACE FUNCTION one() RETURNS int RETURN 2",
        "CREATE OR REPLACE VIEW ones AS SELECT 2 AS n",
        "DROP TABLE other.child; CREATE TABLE plain (id int)",
    ]
    with connected(rig.pipeline().connectors["store"].scope) as connection, rig.connect(autocommit=True) as app:
        app.execute("CREATE TEMP TABLE first ()")
        seen = [catalog_fingerprint(connection)]
        for statement in migrations:
            app.execute(statement)
            seen.append(catalog_fingerprint(connection))
            assert seen[-1] not in seen[:-1], statement
        for statement in ("INSERT INTO plain VALUES (1)", "VACUUM ANALYZE plain", "CREATE TEMP TABLE t (n int UNIQUE)"):
            app.execute(statement)
            assert catalog_fingerprint(connection) == seen[-1], statement


def test_requested_refresh_counts_as_soon_as_any_change_is_left_to_it():
    table = SimpleNamespace(changed_parts=lambda _: set(), leaves=None)
    asked = TableState(table, stale=True, requested=True)

    def holds(state, described_as=table):
        return TableState(table, refresh=state.snapshot_after(described_as, [], 7)).lacks_changes(7)

    assert not holds(asked)
    assert not holds(replace(asked, refresh=asked.snapshot_after(table, [], 7)))
    replaced = {"unknown_partitions": [1], "traces": Mock(), "refresh": SnapshotProgress.sweep(), "suspended": True}
    assert [name for name, work in replaced.items() if not holds(replace(asked, **{name: work}))] == []
    assert holds(replace(asked, requested=False))
    assert holds(asked, SimpleNamespace(changed_parts=lambda _: set()))

    for change in (CapturedTable.note_truncate, CapturedTable.mark_stale):
        state = TableState(table, refresh=asked.snapshot_after(table, [], 7))
        change(Mock(state=state, table=Mock(children={}), chunk=None))
        assert state.lacks_changes(7)
    CapturedTable.mark_stale(Mock(state=asked))
    assert holds(asked)
