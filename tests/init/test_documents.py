from cdc_postgres.suggest import documents
from tests.init.written import assert_passes_check, connector, embeds, tables


def test_only_embeds_that_need_nothing_are_on_and_the_notes_sql_is_enough_for_the_rest(rig, init, take_suggestions):
    rig.sql("""
        CREATE TABLE people (id int PRIMARY KEY, boss_id int REFERENCES people, team_id int, team text);
        CREATE TABLE teams (id int PRIMARY KEY, name text, lead_id int REFERENCES people);
        ALTER TABLE people ADD FOREIGN KEY (team_id) REFERENCES teams, ADD FOREIGN KEY (team_id) REFERENCES teams;
        CREATE TABLE orders (year int, "${n}" int, buyer_id int REFERENCES people, seller_id int REFERENCES people,
                             total int, PRIMARY KEY (year, "${n}"));
        CREATE TABLE lines (year int, "${n}" int, line int, qty int, packer_id int REFERENCES people,
                            PRIMARY KEY (year, "${n}", line), FOREIGN KEY (year, "${n}") REFERENCES orders);
        CREATE TABLE tags (id int PRIMARY KEY);
        CREATE TABLE team_tags (team_id int REFERENCES teams, tag_id int REFERENCES tags,
                                PRIMARY KEY (team_id, tag_id));
        CREATE TABLE follows (fan_id int REFERENCES people, star_id int REFERENCES people);
        CREATE INDEX ON people (team_id); CREATE INDEX ON orders (buyer_id); CREATE INDEX ON lines (packer_id);
        CREATE INDEX ON team_tags (tag_id)
    """)
    init()
    assert embeds(rig) == {
        "lines_document": {"orders", "packer"},
        "orders_document": {"buyer", "lines"},
        "people_document": {"teams"},
        "tags_document": {"teams"},
        "teams_document": {"tags"},
    }
    assert connector(rig)["documents"]["orders_document"]["embed"]["lines"]["embed"].keys() == {"packer"}
    assert_passes_check(rig)

    take_suggestions()
    assert embeds(rig)["people_document"] == {
        *("boss", "teams", "people_by_boss", "teams_by_lead", "lines"),
        *("orders_by_buyer", "orders_by_seller", "follows_fan", "follows_star"),
    }
    assert_passes_check(rig)


def test_embed_is_named_by_its_column_where_its_table_would_not_tell_it_apart(rig, init, take_suggestions):
    rig.sql("""
        CREATE TABLE ports (code text PRIMARY KEY); CREATE TABLE carriers (ref text PRIMARY KEY);
        CREATE TABLE legs (id int PRIMARY KEY, origin text REFERENCES ports, destination text REFERENCES ports,
                           previous int REFERENCES legs, carrier_ref text REFERENCES carriers)
    """)
    init()
    take_suggestions()
    assert embeds(rig)["legs_document"] == {
        "origin_row",
        "destination_row",
        "previous_row",
        "carrier",
        "legs_by_previous",
    }


def test_long_array_is_off_whether_it_was_counted_or_estimated(rig, init, monkeypatch):
    rig.sql("""
        CREATE TABLE posts (id int PRIMARY KEY); INSERT INTO posts SELECT generate_series(1, 10);
        CREATE TABLE few (n int, post_id int REFERENCES posts, PRIMARY KEY (post_id, n))
            WITH (autovacuum_enabled = off);
        CREATE TABLE many (LIKE few INCLUDING ALL, FOREIGN KEY (post_id) REFERENCES posts)
            WITH (autovacuum_enabled = off);
        INSERT INTO few SELECT n, 1 + n % 10 FROM generate_series(1, 100) n;
        INSERT INTO many SELECT n, 1 + n % 10 FROM generate_series(1, 3000) n
    """)
    init()
    assert embeds(rig)["posts_document"] == {"few"}
    assert "about 300 rows" in rig.file.read_text()

    monkeypatch.setattr(documents, "MAX_COUNTED", 50)
    init(force=True)
    assert "posts_document" not in embeds(rig)
    assert "needs an ANALYZE" in rig.file.read_text()

    rig.sql("ANALYZE few, many")
    init(force=True)
    assert embeds(rig)["posts_document"] == {"few"}
    assert "about 300 rows" in rig.file.read_text()


def test_migration_that_holds_a_lock_does_not_hold_up_init(rig, init):
    rig.sql("""
        CREATE TABLE a (id int PRIMARY KEY);
        CREATE TABLE b (a_id int REFERENCES a, n int, PRIMARY KEY (a_id, n))
    """)
    with rig.connect() as migration:
        migration.execute("LOCK b")
        init()
    assert list(tables(rig)) == ["a", "b"]
    assert_passes_check(rig)
