"""Running with no superuser, as on a managed Postgres, and the script that gets a role there in one round."""

import subprocess

import pytest

from cdc.operations.check import check
from cdc.operations.destroy import destroy

TABLE = "CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (1)"


@pytest.fixture
def run_script(rig, stack):
    """Pipes `check --sql` into psql, as a DBA would, after which nothing may be left to find."""

    def run():
        printed = rig.cdc("check", "--sql")
        assert (printed.returncode, printed.stderr) == (1, "")
        psql = [stack.postgres.program("psql"), "-X", "-v", "ON_ERROR_STOP=1", f"{rig.url} client_encoding=UTF8"]
        done = subprocess.run(psql, input=printed.stdout, capture_output=True, text=True)
        assert done.returncode == 0, printed.stdout + done.stderr
        assert check(rig.pipeline()) == []
        return printed.stdout

    return run


def follow_items(rig):
    running = rig.start()
    rig.wait()
    rig.sql("INSERT INTO items VALUES (2); UPDATE items SET id = 3 WHERE id = 1")
    rig.assert_topic_equals_table("items")
    running.stop()


def test_owner_of_the_tables_runs_and_destroys_the_pipeline(rig, as_role):
    role = as_role()
    rig.sql(f"{TABLE}; ALTER TABLE items OWNER TO {role}; GRANT CREATE ON DATABASE {rig.name} TO {role}")
    rig.configure(["items"])
    assert check(rig.pipeline()) == []
    follow_items(rig)
    assert len(list(destroy(rig.pipeline(), False, False))) == 2
    assert not rig.sql("SELECT FROM pg_publication")


def test_role_that_can_only_read_uses_the_publication_and_slot_of_a_dba(rig, as_role):
    role = as_role()
    rig.sql(f"{TABLE}; CREATE TABLE other (id int PRIMARY KEY); GRANT SELECT ON items TO {role}")
    rig.sql('CREATE PUBLICATION "For Search" FOR TABLE items, other')
    rig.sql("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [rig.name])
    rig.configure(["items"], publication="For Search", slot=rig.name)
    assert check(rig.pipeline()) == []
    follow_items(rig)
    assert rig.sql("SELECT slot_name FROM pg_replication_slots WHERE database = current_database()") == [(rig.name,)]
    list(destroy(rig.pipeline(), False, False))
    assert rig.sql("SELECT tablename FROM pg_publication_tables ORDER BY 1") == [("items",), ("other",)]


@pytest.mark.parametrize("case", ["bare role", "may create a publication", "publication named"])
def test_script_readies_a_role_in_one_round_whatever_the_names(rig, as_role, run_script, case):
    role = as_role("", suffix="""; -- O'"x""")
    schema = '"Größe;\n-- \'x"'
    odd = f'{schema}."a"";\nb :c \\d"'
    rig.sql(f"""
        {TABLE}; CREATE TABLE owned (id int PRIMARY KEY); ALTER TABLE owned OWNER TO {role};
        CREATE SCHEMA {schema}; CREATE TABLE {schema}.plain (id int PRIMARY KEY);
        CREATE TABLE {odd} (id int PRIMARY KEY); INSERT INTO {odd} VALUES (5);
        ALTER TABLE {odd} ENABLE ROW LEVEL SECURITY, REPLICA IDENTITY NOTHING
    """)
    if case == "may create a publication":
        rig.sql(f"GRANT CREATE ON DATABASE {rig.name} TO {role}")
    named = {"publication": 'p;\n"q'} if case == "publication named" else {}
    rig.configure(["items", "owned", f"{schema}.plain", {"name": odd, "topic": rig.topic("odd")}], **named)
    script = run_script()
    assert script.count("GRANT USAGE") == script.count("CREATE PUBLICATION") == 1
    follow_items(rig)
    assert rig.topic_rows("odd") == [{"id": 5}]


def test_script_mends_a_publication_and_every_partition_in_one_round(rig, as_role, run_script):
    as_role()
    rig.sql("""
        CREATE TABLE items (id int PRIMARY KEY, twice int GENERATED ALWAYS AS (id * 2) STORED) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF items FOR VALUES FROM (0) TO (1); ALTER TABLE low REPLICA IDENTITY NOTHING;
        CREATE TABLE high PARTITION OF items DEFAULT; ALTER TABLE high REPLICA IDENTITY NOTHING;
        INSERT INTO items VALUES (1); CREATE PUBLICATION theirs WITH (publish = 'insert')
    """)
    rig.configure(["items"], publication="theirs")
    run_script()
    follow_items(rig)


def test_script_never_gives_a_full_replica_identity_to_a_table_with_a_virtual_column(rig):
    virtual = rig.major >= 18  # earlier versions have only stored ones, which it does not harm
    generated = f"GENERATED ALWAYS AS (id * 2) {'VIRTUAL' if virtual else 'STORED'}"
    rig.sql(
        f"CREATE TABLE items (id int PRIMARY KEY, twice int {generated}); ALTER TABLE items REPLICA IDENTITY NOTHING"
    )
    rig.configure(["items"])
    [finding] = check(rig.pipeline())
    assert ("REPLICA IDENTITY FULL" in finding.sql) is not virtual
