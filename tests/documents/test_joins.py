"""A migration never changes what an embed means, and never leaves it stale."""

import pytest

from cdc.errors import FatalError
from tests.documents.shop import assert_documents_are_right, documents, events, streaming


def test_join_in_use_outlasts_new_foreign_keys_and_none_takes_its_place(rig):
    streaming(rig)
    rig.sql("ALTER TABLE products ADD main_tag int REFERENCES tags, ADD second int REFERENCES categories")
    assert_documents_are_right(rig)
    before = documents(rig)
    rig.sql("ALTER TABLE products RENAME category_id TO first")
    assert documents(rig) == before
    rig.sql("ALTER TABLE products DROP CONSTRAINT products_category_id_fkey")
    with pytest.raises(FatalError, match=r"(?s)no longer joins public.products.*join: \{second: id\}"):
        rig.wait()


def test_new_collation_refreshes_since_it_can_reorder_arrays(rig):
    ddl = """
        CREATE TABLE users (id int PRIMARY KEY); INSERT INTO users VALUES (1);
        CREATE TABLE pets (id int PRIMARY KEY, user_id int REFERENCES users, name text COLLATE "C");
        ALTER TABLE pets REPLICA IDENTITY FULL; INSERT INTO pets VALUES (1, 1, 'a'), (2, 1, 'B');
    """
    streaming(rig, ddl, user={"table": "users", "embed": {"pets": {"table": "pets", "order_by": "name"}}})
    rig.sql('ALTER TABLE pets ALTER name TYPE text COLLATE "POSIX"')
    assert [each["op"] for each in events(rig, "user")] == ["r", "r"]


def test_columns_of_different_collations_are_joined(rig):
    ddl = """
        CREATE TABLE users (id text COLLATE "C" PRIMARY KEY); CREATE TABLE roles (id text PRIMARY KEY, level int);
        CREATE TABLE grants (who text COLLATE "POSIX" REFERENCES users, what text COLLATE "C" REFERENCES roles,
                             PRIMARY KEY (who, what));
        INSERT INTO users VALUES ('u'); INSERT INTO roles VALUES ('r', 1); INSERT INTO grants VALUES ('u', 'r');
    """
    streaming(rig, ddl, user={"table": "users", "embed": {"roles": {"table": "roles", "columns": "level"}}})
    rig.sql("UPDATE roles SET level = 2")
    assert documents(rig, "user") == [{"id": "u", "roles": [{"level": 2}]}]
