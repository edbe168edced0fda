"""`check` has the search server judge each view's settings and a few real rows, and leaves nothing behind."""

import threading
import time

from confluent_kafka.admin import NewPartitions

from cdc.operations import trials
from cdc.operations.check import check
from tests.support.waiting import eventually
from tests.worker.items import streaming
from tests.worker.test_foreign_topics import Theirs, configure

SHOP = """
    CREATE TABLE posts (id int PRIMARY KEY, code text, email text, token text);
    CREATE TABLE tags (id int PRIMARY KEY, post_id int REFERENCES posts, name text);
    CREATE INDEX ON tags (post_id);
    ALTER TABLE tags REPLICA IDENTITY FULL;
    INSERT INTO posts SELECT n, CASE n WHEN 2 THEN 'two' ELSE n::text END, 'hunter2@example.com', 'hunter2'
      FROM generate_series(1, 5) n;
    INSERT INTO tags SELECT n, n, 'red' FROM generate_series(1, 4) n
"""
HERE = "tests.cli.test_check_views"
released = threading.Event()


def tag_names(row):
    return {**row, "tags": [tag["name"] for tag in row["tags"]]}


def quote_the_row(row):
    raise ValueError(row)


def hang(row):
    released.wait(60)


def indexes(rig):
    return set(rig.search.indices.get_alias(index=f"{rig.name}*", expand_wildcards="all"))


def test_server_judges_settings_and_rows(search_rig):
    rig = search_rig
    rig.sql(SHOP)
    stemmed = {"analysis": {"analyzer": {"own": {"tokenizer": "standard"}}}}
    cases = {
        "type": ({"mappings": {"code": {"type": "txet"}}}, "error", "txet"),
        "analyzer": ({"mappings": {"code": {"analyzer": "klingon"}}}, "error", "klingon"),
        "setting": ({"settings": {"number_of_shrads": 2}}, "error", "number_of_shrads"),
        "pipeline": ({"pipeline": f"{rig.name}-absent"}, "error", "cannot run the ingest pipeline"),
        "names": ({"from": "post", "transform": f"{HERE}:tag_names"}, "error", "4 of 5 rows tried"),
        "one_row": ({"mappings": {"code": {"type": "integer"}}}, "warning", 'dead-lettered. The first is {"id":2}'),
        "masked": ({"mappings": {"email": {"type": "integer"}}}, "error", "[email]"),
        "raising": ({"transform": f"{HERE}:quote_the_row"}, "error", "'code': '1'"),
    }
    good = {
        "own_analyzer": {"from": "posts", "mappings": {"code": {"analyzer": "own"}}, "settings": stemmed},
        "mapped": {"from": "post", "transform": f"{HERE}:tag_names", "mappings": {"tags": {"type": "keyword"}}},
    }
    rig.configure(
        [{"name": "posts", "exclude": ["token"], "mask": {"email": {"constant": "hidden"}}}],
        search=good | {name: {"from": "posts", **view} for name, (view, _, _) in cases.items()},
        documents={"post": {"table": "posts", "embed": {"tags": {"table": "tags"}}}},
    )
    # What killed checks have left: one long ago, and one that may still be running. The last is not ours.
    old, recent, foreign = (f"{rig.name}-type-cdc-check-{at}-ab" for at in (1, int(time.time()), 2))
    for name, owner in [(old, f"{rig.name}.search.type"), (recent, f"{rig.name}.search.type"), (foreign, "theirs")]:
        rig.search.indices.create(index=name, mappings={"_meta": {"headrace": {"trial_of": owner}}})

    pipeline = rig.pipeline()
    findings = {finding.at[-1]: finding for finding in check(pipeline)}
    assert findings.keys() == cases.keys(), findings
    for name, (_, level, words) in cases.items():
        assert (findings[name].level, words in findings[name].problem) == (level, True), findings[name]
    assert "hunter2" not in str(findings)
    assert indexes(rig) == {recent, foreign}
    pipeline.sinks["search"].view("type").destroy()
    assert indexes(rig) == {foreign}


def test_view_of_someone_elses_topic_is_tried_with_its_newest_rows(search_rig):
    rig = search_rig
    source = {"from": {"topic": f"{rig.name}-theirs"}}
    configure(rig, search={"plain": source, "strict": source | {"mappings": {"code": {"type": "integer"}}}})
    Theirs(rig).send(("1", {"id": 1, "code": "one"}), ("2", {"id": 2, "code": "two"}), ("3", {"id": 3, "code": 3}))
    [finding] = check(rig.pipeline())
    assert (finding.at[-1], finding.level, "2 of 3 rows tried" in finding.problem) == ("strict", "error", True)


def test_transform_that_hangs_does_not_hang_the_check(shop, monkeypatch):
    shop.configure(["items"], cache={"item": {"from": "items", "key": "{id}", "transform": f"{HERE}:hang"}})
    monkeypatch.setattr(trials, "HUNG_SECONDS", 0.2)
    [finding] = check(shop.pipeline())
    released.set()
    assert (finding.level, "hang has not returned" in finding.problem) == ("warning", True)


def test_changed_partition_count(rig):
    streaming(rig, search=None, cache=None).stop()
    rig.configure(["items"], kafka={"partitions": 3})
    [finding] = check(rig.pipeline())
    assert (finding.level, "will not get 3 partitions" in finding.problem) == ("warning", True)

    topic = rig.topic("items")
    rig.kafka.create_partitions([NewPartitions(topic, 3)])[topic].result()
    eventually(lambda: len(rig.kafka.list_topics(topic, timeout=20).topics[topic].partitions) == 3)
    [finding] = check(rig.pipeline())
    assert (finding.level, "went from 2 partitions to 3" in finding.problem) == ("error", True)
    assert [each.level for each in check(rig.pipeline(), restarting=True)] == ["warning"]
