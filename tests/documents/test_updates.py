"""Any change to any table of a document updates each document that it touches, and no other."""

import pytest

from cdc.errors import FatalError
from cdc_postgres.documents import nested
from tests.documents.shop import assert_documents_are_right, configure, documents, events, streaming
from tests.support.waiting import eventually


def test_each_change_updates_the_documents_that_it_touches_and_no_other(rig):
    streaming(rig)
    assert_documents_are_right(rig)
    seen = len(events(rig))
    for change, touched in [
        ("UPDATE reviews SET product_id = 19 WHERE id = 1", {(2, "u"), (19, "u")}),
        ("UPDATE reviews SET amount = 1 WHERE id = 1", set()),
        ("UPDATE reviews SET approved = false WHERE id = 2; DELETE FROM reviews WHERE id = 3", {(3, "u"), (4, "u")}),
        ("UPDATE categories SET name = 'x' WHERE id = 2", {(n, "u") for n in range(1, 21) if n % 6 in (2, 4, 5)}),
        ("UPDATE tags SET label = 'a' WHERE id = 6", {(1, "u"), (7, "u"), (13, "u"), (19, "u")}),
        ("UPDATE product_tags SET product_id = 2 WHERE (product_id, tag_id) = (7, 6)", {(2, "u"), (7, "u")}),
        ("UPDATE products SET active = false WHERE id = 5", {(5, "d")}),
        ("UPDATE products SET id = 30 WHERE id = 6", {(6, "d"), (30, "u")}),
        ("INSERT INTO products VALUES (40); INSERT INTO reviews VALUES (99, 5, 1, true, 40)", {(40, "c")}),
    ]:
        rig.sql(change)
        new = events(rig)[seen:]
        seen += len(new)
        assert {((each["after"] or each["before"])["id"], each["op"]) for each in new} == touched, change
        assert len(new) == len(touched)
    assert_documents_are_right(rig)


def test_changes_that_send_nothing_reach_the_documents(rig):
    running = streaming(rig)
    for change in [
        "ALTER TABLE tags ADD COLUMN weight int DEFAULT 3",
        "ALTER TABLE categories ALTER name TYPE text USING upper(name)",
        "TRUNCATE reviews",
        "ALTER TABLE products ADD second int REFERENCES categories; UPDATE categories SET name = 'still by the first'",
    ]:
        rig.sql(change)
        assert_documents_are_right(rig)
    running.stop()
    rig.sql("ALTER TABLE products DROP second; TRUNCATE products CASCADE; INSERT INTO products VALUES (1)")
    rig.start()
    assert_documents_are_right(rig)


def test_document_that_can_no_longer_be_kept_stands_still_and_says_why(rig):
    streaming(rig)
    before = documents(rig)
    rig.sql("ALTER TABLE reviews REPLICA IDENTITY DEFAULT; DELETE FROM reviews WHERE id < 9")
    with pytest.raises(FatalError, match=r"reviews does not log the old product_id"):
        rig.wait()
    rig.sql("ALTER TABLE reviews REPLICA IDENTITY FULL")
    assert documents(rig) != before
    assert_documents_are_right(rig)


def test_identity_that_was_weak_for_a_moment_loses_no_old_parent(rig):
    streaming(rig)
    rig.sql("""ALTER TABLE reviews REPLICA IDENTITY DEFAULT; UPDATE reviews SET product_id = 20;
               ALTER TABLE reviews REPLICA IDENTITY FULL""")
    assert_documents_are_right(rig)


def test_locked_table_holds_up_its_documents_alone_and_no_migration(rig):
    streaming(rig, tables=["categories"])
    with rig.connect() as migration:
        migration.execute("LOCK tags")
        rig.sql("UPDATE products SET price = 0 WHERE id = 1; UPDATE categories SET name = 'meanwhile' WHERE id = 3")
        eventually(lambda: any(e["after"]["name"] == "meanwhile" for e in rig.events("categories", settled=True)))
        migration.execute("SET lock_timeout = '5s'; LOCK products, categories, reviews")
    assert_documents_are_right(rig)


def test_composite_keys_odd_types_and_a_link_table_with_no_key(rig):
    ddl = """
        CREATE EXTENSION citext;
        CREATE TYPE mood AS ENUM ('sad', 'fine', 'glad');
        CREATE TABLE "A b" (region citext, "n'o" numeric, PRIMARY KEY (region, "n'o"));
        CREATE TABLE notes (id bigint PRIMARY KEY, region citext, no int, mood mood, text text,
                            FOREIGN KEY (region, no) REFERENCES "A b");
        CREATE TABLE cover (region citext, no numeric, PRIMARY KEY (region, no),
                            FOREIGN KEY (region, no) REFERENCES "A b");
        CREATE TABLE links (source bigint REFERENCES notes, target bigint REFERENCES notes, place int);
        ALTER TABLE notes REPLICA IDENTITY FULL; ALTER TABLE links REPLICA IDENTITY FULL;
        INSERT INTO "A b" VALUES ('it''s \\', 1.0), ('it''s \\', 2);
        INSERT INTO cover VALUES ('IT''S \\', 1.00);
        INSERT INTO notes VALUES
            (1, 'IT''S \\', 1, 'glad', E'a\\tb'), (2, 'it''s \\', 1, 'fine', NULL), (3, 'It''s \\', 1, 'sad', NULL);
    """
    see = {"table": "notes", "columns": "id", "through": {"table": "links", "join": "source"}, "order_by": "-place"}
    notes = {
        "table": "notes",
        "columns": ["text"],
        "where": {"mood": {"gt": "sad"}, "text": {"ne": "x' OR true --"}},
        "order_by": ["mood"],
        "embed": {"see": see},
    }
    streaming(rig, ddl, a={"table": '"A b"', "embed": {"notes": notes, "cover": {"table": "cover", "columns": "no"}}})
    rig.sql("INSERT INTO links VALUES (1, 2, 1), (1, 3, 2), (2, 1, 1); DELETE FROM links WHERE source = 2")
    first = [{"text": None, "see": []}, {"text": "a\tb", "see": [{"id": 3}, {"id": 2}]}]
    assert sorted(documents(rig, "a"), key=lambda each: each["n'o"]) == [
        {"region": "it's \\", "n'o": "1.0", "notes": first, "cover": {"no": "1.00"}},
        {"region": "it's \\", "n'o": "2", "notes": [], "cover": None},
    ]
    rig.sql("UPDATE notes SET no = 2 WHERE id = 1")
    assert {each["n'o"]: each["notes"] for each in documents(rig, "a")} == {"1.0": first[:1], "2": first[1:]}


def test_partitions_of_an_embedded_table_come_and_go(rig):
    ddl = """
        CREATE TABLE users (id int PRIMARY KEY); INSERT INTO users VALUES (1);
        CREATE TABLE visits (user_id int REFERENCES users, day int, PRIMARY KEY (user_id, day)) PARTITION BY LIST (day);
        CREATE TABLE visits_1 PARTITION OF visits FOR VALUES IN (1);
    """
    streaming(rig, ddl, user={"table": "users", "embed": {"visits": {"table": "visits", "columns": "day"}}})
    for change, days in [
        ("INSERT INTO visits VALUES (1, 1)", [1]),
        ("CREATE TABLE visits_2 PARTITION OF visits FOR VALUES IN (2); INSERT INTO visits VALUES (1, 2)", [1, 2]),
        ("ALTER TABLE visits DETACH PARTITION visits_1", [2]),
        ("TRUNCATE visits_2", []),
    ]:
        rig.sql(change)
        assert documents(rig, "user") == [{"id": 1, "visits": [{"day": day} for day in days]}], change


def test_changed_settings_refresh_the_documents_and_drop_tables_from_the_publication(rig):
    streaming(rig).stop()
    configure(rig, product={"table": "products", "columns": "id", "where": {"price": {"lte": 2}}})
    rig.start()
    assert documents(rig) == [{"id": 1}, {"id": 2}]
    assert rig.sql("SELECT tablename FROM pg_publication_tables") == [("products",)]


def test_document_too_large_to_read_is_dead_lettered_alone(rig, monkeypatch):
    monkeypatch.setattr(nested, "MAX_EMBED_BYTES", 2000)
    monkeypatch.setattr(nested, "MAX_LONE_EMBED_BYTES", 20_000)
    streaming(rig)
    assert_documents_are_right(rig)
    rig.sql("""INSERT INTO reviews SELECT n, 1, 1, true, 7 FROM generate_series(100, 5000) n;
               UPDATE products SET price = 0""")
    with pytest.raises(FatalError, match=r'1 dead letter.*\{"id":7\}.*`reviews` is too large'):
        rig.wait()
    rig.sql("DELETE FROM reviews WHERE id > 110")
    assert_documents_are_right(rig)
