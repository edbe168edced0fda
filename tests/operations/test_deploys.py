"""Instances with different versions of one file, started and stopped in any order."""

import pytest

from cdc.errors import FatalError
from cdc.health.status import status
from cdc.kafka.definitions import DefinitionTopic
from cdc.verify import verify
from tests.operations.editing import current_number
from tests.support.waiting import eventually
from tests.web.serving import Site

USERS = """
    CREATE TABLE users (id int PRIMARY KEY, email text); CREATE TABLE notes (id int PRIMARY KEY);
    INSERT INTO users SELECT n, n || '@example.com' FROM generate_series(1, 20) n; INSERT INTO notes VALUES (1)"""
HIDING = [{"name": "users", "exclude": ["email"]}]


def configure(rig, tables):
    rig.configure(tables, {"users": {"from": "users"}}, {"users": {"from": "users", "key": "user:{id}"}})


def emails(rig):
    return sum("email" in row for row in (*rig.documents("users").values(), *rig.keys("user:").values()))


def test_new_exclusion_takes_over_from_an_old_reader_which_never_brings_the_column_back(rig, monkeypatch):
    monkeypatch.setattr("cdc.operations.deployment.RESTART_SECONDS", 0)
    rig.sql(USERS)
    configure(rig, ["users"])
    old = rig.start()
    rig.wait()
    assert emails(rig) == 40

    configure(rig, HIDING)
    pipeline = rig.pipeline()
    with pytest.raises(FatalError, match="last written with other settings"):
        rig.wait(1)
    assert "other settings" in status(pipeline).connectors[0].problem
    assert "other settings" in verify(pipeline, pipeline.view("search.users")).problem

    new = rig.start()
    rig.wait()
    assert emails(rig) == 0
    assert status(pipeline).healthy
    new.stop()
    rig.sql("UPDATE users SET email = 'new@example.com'")
    assert "bring back public.users.email" in eventually(lambda: old.deployment.problem)
    assert (status(pipeline).connectors[0].reading, current_number(rig), emails(rig)) == (False, 2, 0)
    old.stop()

    rig.configure(["users"], {"users": {"from": "users", "columns": ["id", "email"]}})  # a file that is new as a whole
    assert "--rollback" in rig.cdc("run").stderr
    configure(rig, ["users"])
    for command in ("check", "run"):
        refused = rig.cdc(command)
        assert (refused.returncode, "--rollback" in refused.stdout + refused.stderr) == (1, True)
    rig.run("--rollback", "--listen", "off")
    rig.wait()
    assert (current_number(rig), emails(rig)) == (1, 40)


def test_earlier_file_stands_by_until_no_instance_of_a_later_one_runs(rig, monkeypatch):
    monkeypatch.setattr("cdc.operations.deployment.RESTART_SECONDS", 1)
    rig.sql(USERS)
    configure(rig, ["users"])
    earlier_file, reader = rig.file.read_text(), rig.pipeline().connectors["store"].definition
    first = rig.start()
    rig.wait()
    configure(rig, ["users", "notes"])
    sinks = rig.start("search", "cache")  # which replace no reader
    assert DefinitionTopic(rig.pipeline().kafka, rig.name).read().age_of("store", reader) == "current"
    later = rig.start()
    rig.wait()
    first.stop()
    sinks.stop()

    later_file = rig.file.read_text()
    rig.file.write_text(earlier_file)
    assert "It would be on standby" in rig.cdc("plan").stdout
    earlier = rig.start()
    rig.file.write_text(later_file)
    rig.sql("INSERT INTO notes VALUES (2)")
    rig.assert_topic_equals_table("notes")
    assert (current_number(rig), earlier.deployment.problem) == (2, None)

    later.stop()
    rig.file.write_text(earlier_file)
    rig.wait()
    assert current_number(rig) == 1


def test_new_instance_is_not_ready_while_a_reader_that_cannot_step_back_holds_the_source(rig):
    rig.sql(USERS)
    configure(rig, ["users"])
    old = rig.run("--listen", "off")
    rig.wait()
    (frozen := old.child("store")).suspend()

    configure(rig, HIDING)
    new = rig.run("--listen", "127.0.0.1:0")
    site = Site.of(new)
    eventually(lambda: "other settings" in new.log)
    assert site.says("/readyz", "not ready", "store: waiting") == 503
    frozen.resume()
    assert site.says("/readyz", "ready") == 200
    rig.wait()
    assert emails(rig) == 0
