"""No slot is made on a server that would keep WAL for it until its disk is full."""

import json

from cdc.dev.servers import Postgres
from cdc.health.status import status
from cdc.operations.check import check
from tests.postgres.streaming import drop_slot
from tests.support.fork_server import run_forked
from tests.support.running import CDC
from tests.support.waiting import eventually

SLOTS = "SELECT slot_name FROM pg_replication_slots"


class DefaultPostgres(Postgres):
    def prepare(self):
        return [part for part in super().prepare() if "max_slot_wal_keep_size" not in str(part)]


def test_slot_is_made_only_under_a_cap_or_where_the_file_does_without(make_rig, own_server, stack, tmp_path):
    rig = make_rig(own_server(DefaultPostgres, major=stack.postgres.major))
    rig.sql("CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (1)")
    rig.configure(["items"])
    for done in (
        rig.cdc("check"),
        rig.cdc("run"),
        run_forked([*CDC, "init", "-c", tmp_path / "new.yaml"], rig.environment, 60),
    ):
        said = done.stdout + done.stderr
        assert done.returncode == 1, said
        assert "`wal_limit: unlimited`" in said and "ALTER SYSTEM SET max_slot_wal_keep_size = '10GB';" in said
    assert rig.sql(SLOTS) == []

    rig.configure(["items"], wal_limit="unlimited")
    assert check(rig.pipeline()) == []
    running = rig.start()
    rig.wait()
    running.stop()

    # A slot that exists goes on, as one that an earlier release made does.
    rig.configure(["items"])
    assert [(each.level, each.at[-1]) for each in check(rig.pipeline())] == [("warning", "wal_limit")]
    running = rig.start()
    rig.assert_topic_equals_table("items")
    assert status(rig.pipeline()).healthy
    running.stop()

    # After a gap the reader waits, and goes on by itself once there is a cap.
    drop_slot(rig)
    rig.sql("INSERT INTO items VALUES (2)")
    running = rig.run()
    eventually(lambda: any("No slot is made" in each["event"] and "action" in each for each in running.entries()))
    assert rig.sql(SLOTS) == []
    assert "No slot is made" in json.loads(rig.cdc("status", "--json").stdout)["connectors"][0]["problem"]
    for line in rig.cdc("check", "--sql").stdout.splitlines():
        rig.sql(line)
    rig.assert_topic_equals_table("items")
    assert check(rig.pipeline()) == []
