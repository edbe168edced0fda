"""What a pipeline made and its file no longer names is listed, and removed on request."""

import json

from confluent_kafka.admin import NewTopic

from tests.operations.editing import indexes

TABLES = "".join(f"CREATE TABLE {name} (id int PRIMARY KEY); INSERT INTO {name} VALUES (1), (2);" for name in "abc")


def topics(rig):
    return sorted(name.replace(rig.name, "") for name in rig.kafka.list_topics(timeout=20).topics if rig.name in name)


def start_with_three_tables(rig):
    rig.sql(TABLES)
    tables = ["a", "b", {"name": "c", "topic": f"custom-{rig.name}"}]
    cache = {name: {"from": name, "key": f"{name}:{{id}}"} for name in "ab"}
    rig.configure(tables, {name: {"from": name} for name in "abc"}, cache)


def test_plan_lists_orphans_and_destroy_removes_those_alone(rig):
    start_with_three_tables(rig)
    first = rig.cdc("plan").stdout
    assert all(line in first for line in ("publish public.c", "read public.a, about", "fill the new view cache.b"))
    assert (topics(rig), indexes(rig), rig.sql("SELECT * FROM pg_publication")) == ([], [], [])
    old = rig.start()
    rig.wait()
    rig.search.indices.create(index=f"{rig.name}-theirs-cdc-1")
    elsewhere = {"owner": f"{rig.name}.search.d", "origin": {"topic_id": "of another Kafka"}}
    rig.search.indices.create(index=f"{rig.name}-d-cdc-1", mappings={"_meta": {"headrace": elsewhere}})
    full_file = rig.file.read_text()
    rig.kafka.create_topics([NewTopic(f"{rig.name}.store.theirs", 1)])[f"{rig.name}.store.theirs"].result()

    moved = {"a": {"from": "a", "index": f"{rig.name}-moved"}}
    rig.configure(["a"], moved, {"a": {"from": "a", "key": "a:{id}"}}, {"history": "1d"})
    plan = json.loads(rig.cdc("plan", "--json").stdout)
    views = [f"{sink}.{orphan['view']}" for sink, orphan in plan["orphans"]["views"]]
    assert rig.topic("a") in plan["shortened"]
    assert plan["dropped"] == ["public.b", "public.c"]
    assert views == ["search.a", "search.b", "search.c", "cache.b"]
    assert set(plan["orphans"]["topics"]) == {f"custom-{rig.name}", rig.topic("b")}
    refused = rig.cdc("destroy", "--orphans", "--yes")
    assert (refused.returncode, "another version of the file" in refused.stderr) == (1, True)

    old.stop()
    new = rig.start()
    rig.wait()
    assert "cdc destroy --orphans" in rig.cdc("check").stdout
    before = topics(rig)
    assert rig.cdc("destroy", "--orphans", "--yes").returncode == 0
    assert indexes(rig) == ["d-cdc-1", "moved-cdc-1", "theirs-cdc-1"]
    assert sorted(rig.keys()) == ["a:1", "a:2"]
    assert sorted(set(before) - set(topics(rig))) == [".store.public.b", "custom-"]
    rig.sql("INSERT INTO a VALUES (3)")
    rig.wait()
    assert len(rig.documents("moved")) == 3

    new.stop()
    rig.file.write_text(full_file)
    assert "not the current version" in rig.cdc("destroy", "--orphans", "--yes").stderr
    assert rig.cdc("destroy", "--only", "cache", "--views", "--yes").returncode == 0
    assert (rig.keys(), len(rig.documents("moved")), len(rig.sql("SELECT * FROM pg_publication"))) == ({}, 3, 1)


def test_destroy_with_a_trimmed_file_leaves_nothing_unmentioned(rig):
    start_with_three_tables(rig)
    running = rig.start()
    rig.wait()
    running.stop()
    rig.configure(["a"], {"a": {"from": "a"}})
    running = rig.start()
    rig.wait()
    running.stop()
    done = rig.cdc("destroy", "--views", "--topics", "--yes")
    assert done.returncode == 0, done.stderr
    assert (indexes(rig), topics(rig)) == ([], [])
    assert "The file no longer has cache." in done.stdout
