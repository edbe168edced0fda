"""Publications that a DBA made in other ways than we would."""

from psycopg.conninfo import make_conninfo

from cdc.dev.servers import Postgres
from tests.postgres.streaming import streaming

ITEMS = "CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (1);"
OPTIONS = "WITH (publish_via_partition_root = true)"


def test_rows_written_while_a_table_was_out_of_a_wide_publication_arrive(rig):
    wide = "TABLES IN SCHEMA public" if rig.major >= 15 else "ALL TABLES"
    streaming(rig, f"{ITEMS} CREATE SCHEMA aside; CREATE PUBLICATION theirs FOR {wide}", publication="theirs")
    for steps in [
        "ALTER TABLE items SET UNLOGGED; INSERT INTO items VALUES (2); ALTER TABLE items SET LOGGED",
        "ALTER TABLE items SET SCHEMA aside; INSERT INTO aside.items VALUES (3);"
        "ALTER TABLE aside.items SET SCHEMA public",
    ]:
        rig.sql(steps)
        rig.assert_topic_equals_table("items")


def test_partition_whose_changes_go_under_its_parents_name_is_refused(rig):
    rig.sql(
        "CREATE TABLE root (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE items PARTITION OF root DEFAULT;"
        f"CREATE PUBLICATION theirs FOR ALL TABLES {OPTIONS}"
    )
    rig.configure(["items"], publication="theirs")
    [finding] = rig.pipeline().connectors["store"].check((), ()).findings
    assert (finding.level, finding.remedy) == ("error", "List only the parent.")


def test_slot_that_is_older_than_its_publication_heals(rig):
    rig.sql(ITEMS)
    rig.sql("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [rig.name])
    streaming(rig, "INSERT INTO items VALUES (2)", slot=rig.name)
    rig.assert_topic_equals_table("items")


def test_attached_partition_streams_for_a_role_that_may_create_nothing(make_rig, own_server):
    rig = make_rig(own_server(Postgres))
    rig.environment["DATABASE_URL"] = make_conninfo(rig.url, user="reader", password="reader")
    streaming(
        rig,
        "CREATE ROLE reader LOGIN REPLICATION PASSWORD 'reader'; CREATE TABLE late (id int PRIMARY KEY);"
        "CREATE TABLE items (id int PRIMARY KEY) PARTITION BY LIST (id); GRANT SELECT ON items TO reader;"
        f"CREATE PUBLICATION theirs FOR TABLE items {OPTIONS}",
        publication="theirs",
    )
    for step in [
        "INSERT INTO late VALUES (1)",
        "ALTER TABLE items ATTACH PARTITION late DEFAULT",
        "UPDATE items SET id = 2",
    ]:
        rig.sql(step)
        rig.assert_topic_equals_table("items")
