"""`cdc why` for columns that were hidden after they had been written."""

import json

from cdc.worker import transform
from tests.support.waiting import eventually
from tests.why.asking import reach_kafka, wait_for_a_dead_letter, why

CONTACT = "tests.why.why_transforms:contact"


def test_hiding_that_narrows_no_schema_or_comes_with_an_edit(rig, monkeypatch):
    rig.sql("""
        CREATE SCHEMA t1; CREATE SCHEMA t2;
        CREATE TABLE t1.leads (id int PRIMARY KEY, email text); CREATE TABLE t2.leads (id int PRIMARY KEY, email text);
        CREATE TABLE users (id int PRIMARY KEY, name text, email text); CREATE TABLE names (id int PRIMARY KEY);
        INSERT INTO t1.leads VALUES (1, 'SECRET'); INSERT INTO names VALUES (1);
        INSERT INTO users VALUES (1, 'one', 'SECRET1')""")

    def configure(hides):
        exclude = {"exclude": ["email"]} if hides else {}
        merged = [{"name": "t1.leads", "merge": "leads", **exclude}, {"name": "t2.leads", "merge": "leads"}]
        documents = {
            "cast": {"sql": f"SELECT id, {'id' if hides else 'email::int'} AS n FROM users", "key": ["id"]},
            "others": {"table": "users", "where": {"name" if hides else "email": {"ne": "SECRET1"}}},
        }
        cache = {
            "leads": {"from": "leads", "key": "lead:{_schema}:{_table}:{id}", "transform": CONTACT},
            "moved": {"key": "moved:{id}", **({"from": "names"} if hides else {"from": "users", "transform": CONTACT})},
            **{name: {"from": name, "key": f"{name}:{{id}}"} for name in documents},
        }
        search = {"routed": {"from": "users", **({} if hides else {"routing": "email"})}}
        rig.configure([*merged, {"name": "users", **exclude}, "names"], search, cache, documents=documents)

    def leaks(*asked):
        found = [why(rig, *each) for each in asked]
        return [each.text for each in found if "SECRET" in each.text + json.dumps(each)]

    configure(hides=False)
    running = rig.start()
    wait_for_a_dead_letter(rig)
    running.stop()
    configure(hides=True)
    before = leaks(("cast", 1), ("others", 1), ("routed", 1))
    rig.start("store")
    reach_kafka(rig)
    after = leaks(("leads", "t1:leads:1"), ("routed", 1), ("moved", 1), ("cast", 1))
    assert before + after == []
    monkeypatch.setenv("CONTACTS_ARE_DOWN", "1")
    monkeypatch.setattr(transform, "RETRY_SECONDS", 0)
    assert "SECRET" not in why(rig, "leads", "t1:leads:1").says("unknown", "The transform fails").text


def test_value_of_a_column_that_was_hidden_later_is_never_shown(rig):
    rig.sql("""
        CREATE TABLE users (id int PRIMARY KEY, name text, email text, note text, extra jsonb);
        INSERT INTO users SELECT i, 'user', 'SECRET' || i, CASE i WHEN 2 THEN 'refused SECRET' END, '{"SECRET": 1}'
          FROM generate_series(1, 2) i""")
    views = {
        "search": {"users": {"from": "users", "transform": "tests.why.why_transforms:contact"}},
        "cache": {"email": {"from": "users", "key": "email:{email}"}},
    }

    def answers():
        found = [why(rig, view, key) for view, key in (("users", 1), ("users", 2), ("email", 1))]
        assert [each.text for each in found if "SECRET" in each.text + json.dumps(each)] == []
        return found

    rig.configure(["users"], **views)
    running = rig.start()
    wait_for_a_dead_letter(rig)
    running.stop()
    assert "refused SECRET" in why(rig, "users", 2)["summary"]

    hiding = {"name": "users", "exclude": ["note", "extra"], "mask": {"email": {"hash": "k" * 16}}}
    rig.configure([hiding], **views)
    rig.sql("UPDATE users SET name = 'renamed', extra = '{\"SECRET\": 2}' WHERE id = 1")
    assert answers()[0]["source"]["row"] == "(not shown)"  # the reader has yet to run with this file

    reader = rig.start("store")
    eventually(lambda: sum("note" not in each["after"] for each in rig.events("users")) >= 2)
    reader.stop()
    first, second, _ = answers()
    assert first.says("waiting").fields["name"] == ("renamed", "(not shown)")
    assert "not shown" in second["dead_letter"]["reason"]

    rig.start()
    rig.wait()
    rig.search.update(index=f"{rig.name}-users", id="1", doc={"name": "mine", "email": "SECRET"})
    fields = answers()[0].says("edited").fields
    assert (fields["name"], fields["email"][1]) == (("renamed", "mine"), "(not shown)")
