import pytest

from cdc import ConfigError, FatalError
from cdc.cli.report import as_script
from cdc.operations.check import check
from tests.init.written import assert_passes_check, connector, tables

ODD = [
    '"on"', '"null"', '"007"', '"${x}"', '"a\nb: #c\u2028"', '"Items"', "items", '"*"', '"商品"', '"it\'s ""x"" \\"',
    "store.items", "a_b.c", "a.b_c", f'"{"é" * 31}"."{"é" * 31}"',
]  # fmt: skip


def test_names_that_yaml_kafka_or_elasticsearch_would_misread_each_get_their_own_view(rig, init):
    rig.sql(f'CREATE SCHEMA store; CREATE SCHEMA a; CREATE SCHEMA a_b; CREATE SCHEMA "{"é" * 31}"')
    rig.sql("".join(f"CREATE TABLE {name} (id int PRIMARY KEY, c{n} int);" for n, name in enumerate(ODD)))
    rig.sql('CREATE TABLE "no key\n      - evil\r\x1b" (id int)')
    assert "\x1b" not in init()

    assert_passes_check(rig)
    pipeline = rig.pipeline()
    schemas = pipeline.connectors["store"].check((), ()).schemas
    read = {plan.name: schemas[plan.source.topic].columns[1].name for plan in pipeline.views}
    assert sorted(read.values()) == sorted(f"c{n}" for n in range(len(ODD)))
    assert (read["items"], read["store_items"]) == ("c6", "c10")


def test_each_table_is_captured_or_has_a_note_and_the_notes_sql_is_enough(rig, init, take_suggestions):
    rig.sql("""
        CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY RANGE (id);
        CREATE TABLE parted_1 PARTITION OF parted DEFAULT;
        CREATE TABLE full_unique (a int UNIQUE, b int NOT NULL UNIQUE); ALTER TABLE full_unique REPLICA IDENTITY FULL;
        CREATE TABLE by_index (a int NOT NULL UNIQUE); ALTER TABLE by_index REPLICA IDENTITY USING INDEX by_index_a_key;
        CREATE TABLE users (id int PRIMARY KEY, "passwordHash" text, api_key text, token_count int);
        CREATE TABLE only_unique (a int NOT NULL UNIQUE);
        CREATE TABLE keyless (a int);
        CREATE TABLE deferred (a int PRIMARY KEY DEFERRABLE);
        CREATE TABLE invitations (token text PRIMARY KEY);
        CREATE UNLOGGED TABLE scratch (id int PRIMARY KEY);
        CREATE MATERIALIZED VIEW summary AS SELECT 1;
        CREATE TABLE theirs (id int PRIMARY KEY); ALTER EXTENSION plpgsql ADD TABLE theirs
    """)
    assert "public.users: passwordHash, api_key" in init()

    assert connector(rig)["tables"] == [
        {"name": "by_index", "columns": ["a"]},
        {"name": "full_unique", "columns": ["a", "b"], "key": ["b"]},
        {"name": "parted", "columns": ["id"]},
        {"name": "users", "columns": ["id", "token_count"], "exclude": ["passwordHash", "api_key"]},
    ]
    for name in ("only_unique", "keyless", "deferred", "invitations", "scratch", "summary", "theirs"):
        assert f"# Left out: public.{name} " in rig.file.read_text()
    assert_passes_check(rig)
    assert not rig.sql("SELECT FROM pg_publication")
    assert not rig.sql("SELECT FROM pg_replication_slots WHERE database = current_database()")

    take_suggestions()
    assert tables(rig)["only_unique"]["key"] == ["a"]
    assert_passes_check(rig)


def test_tables_that_the_role_cannot_read_or_publish_are_left_out(rig, init, role, take_suggestions):
    rig.sql(f"""
        CREATE TABLE mine (id int PRIMARY KEY); ALTER TABLE mine OWNER TO {role};
        CREATE TABLE readable (id int PRIMARY KEY); GRANT SELECT ON readable TO {role};
        CREATE SCHEMA closed; CREATE TABLE closed.hidden (id int PRIMARY KEY, mine_id int REFERENCES mine);
        GRANT CREATE ON DATABASE {rig.name} TO {role}
    """)
    init()
    assert list(tables(rig)) == ["mine"]
    assert_passes_check(rig)

    take_suggestions()
    assert len(rig.pipeline().views) == 3
    assert_passes_check(rig)


def test_role_with_no_rights_gets_a_file_that_the_script_of_check_makes_ready(rig, init, role):
    rig.sql("CREATE TABLE items (id int PRIMARY KEY); CREATE TABLE only_unique (a int NOT NULL UNIQUE)")
    assert "--sql > setup.sql" in init(status=1)
    assert list(tables(rig)) == ["items"]

    rig.sql(as_script(check(rig.pipeline())))
    assert_passes_check(rig)


def test_publication_of_a_dba_decides_which_tables_are_on(rig, init, role):
    rig.sql(f"""
        CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY);
        GRANT SELECT ON a, b TO {role}; CREATE PUBLICATION theirs FOR TABLE a
    """)
    init(publication="theirs")
    assert list(tables(rig)) == ["a"]
    assert_passes_check(rig)


def test_database_with_nothing_to_capture_gets_no_file(rig, init):
    with pytest.raises(FatalError, match="has no tables"):
        init()
    rig.sql("CREATE TABLE keyless (a int)")
    with pytest.raises(FatalError, match="keyless has no primary key"):
        init()
    with pytest.raises(ConfigError, match=r"Did you mean 'public\.keyless'"):
        init(table=["keyles"])
    with pytest.raises(ConfigError, match=r"No table matches sales\.\*"):
        init(table=["sales.*"])
    assert not rig.file.exists()


def test_hundreds_of_tables_that_were_asked_for_get_few_partitions_and_few_documents(rig, init):
    rig.sql("CREATE TABLE hub (id int PRIMARY KEY)")
    rig.sql("".join(f"CREATE TABLE t{n} (id int PRIMARY KEY REFERENCES hub);" for n in range(200)))
    init(table=["public.*"])
    settings = connector(rig)
    assert (len(settings["tables"]), list(settings["documents"])) == (201, ["hub_document"])
    assert len(settings["documents"]["hub_document"]["embed"]) == 12
    assert "188 more could be embedded" in rig.file.read_text()
    assert rig.pipeline().kafka.settings.partitions == 1

    init(table=["t19*", "hub"], force=True)
    assert len(connector(rig)["tables"]) == 12
