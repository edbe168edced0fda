"""`cdc rebuild --rollback`."""

import pytest

from cdc.errors import FatalError
from cdc.operations import dlq
from cdc.operations.rebuild import rebuild, roll_back
from tests.worker.items import SEARCH, assert_views_equal_table, delete_topics, logged, searched, streaming, view_status


class Killed(Exception):
    pass


def kill(*_):
    raise Killed


def run(command, rig, view="search.items", show=lambda *_: None):
    pipeline = rig.pipeline()
    return command(pipeline, pipeline.view(view), show)


def test_killed_rollback_resumes_and_has_kept_its_dead_letters(rig, log):
    numeric = {"items": SEARCH["items"] | {"mappings": {"properties": {"name": {"type": "long"}}}}}
    rig.sql("CREATE TABLE items (id int PRIMARY KEY, name text); INSERT INTO items VALUES (1, '1'), (2, 'x'), (3, '3')")
    rig.configure(["items"], search=numeric)
    running = rig.start()
    with pytest.raises(FatalError, match="1 dead letter"):
        rig.wait()
    running.stop()
    rig.configure(["items"], search=SEARCH)
    run(rebuild, rig)
    running = rig.start()
    rig.sql("DELETE FROM items WHERE id = 1; INSERT INTO items VALUES (4, '4')")
    assert_views_equal_table(rig)
    running.stop()

    rig.configure(["items"], search=numeric)
    with pytest.raises(Killed):
        run(roll_back, rig, show=kill)
    assert len(searched(rig)) == 3
    assert run(roll_back, rig).name == f"{rig.name}-items-cdc-1"
    assert [row["id"] for row in searched(rig)] == [3, 4]
    assert [entry.letter.key for entry in dlq.unresolved(rig.pipeline())] == ['{"id":2}']
    assert len(logged(log, "cdc-1 is live without 1 dead-lettered change.")) == 1


def test_rollback_is_refused_with_no_previous_generation_or_one_of_a_lost_topic(rig):
    streaming(rig)
    for view in ("search.items", "cache.items"):
        with pytest.raises(FatalError, match="has no previous generation"):
            run(roll_back, rig, view)
    delete_topics(rig, rig.topic("items"))
    assert_views_equal_table(rig)
    with pytest.raises(FatalError, match="filled from an earlier topic"):
        run(roll_back, rig)
    assert view_status(rig, "search").live
