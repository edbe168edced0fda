"""A dump holds the pipeline's publication, and is restored under a running reader."""

import subprocess

from structlog.testing import capture_logs

from cdc_postgres.reader import catalog_watch
from tests.postgres.streaming import streaming
from tests.support.waiting import eventually


def test_slow_restore_succeeds_and_a_forgotten_psql_holds_nothing_up(rig, stack, monkeypatch):
    streaming(rig, "CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (1), (2)")
    dump = subprocess.check_output([stack.postgres.program("pg_dump"), "--clean", rig.url], text=True)
    rig.sql("DELETE FROM items WHERE id = 1; INSERT INTO items VALUES (3)")
    command = [stack.postgres.program("psql"), "-XqAt", "-v", "ON_ERROR_STOP=1", rig.url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def run_up_to(statement):
        nonlocal dump
        at = dump.index(f"\n{statement}") if statement else len(dump)
        psql.stdin.write(f"{dump[:at]}\nSELECT 'done';\n")
        psql.stdin.flush()
        dump = dump[at:]
        assert "done\n" in iter(psql.stdout.readline, "")

    with subprocess.Popen(command, **pipes) as psql:
        for statement in ("DROP TABLE", "CREATE PUBLICATION", f"ALTER PUBLICATION {rig.slot} ADD"):
            run_up_to(statement)
            with capture_logs() as logged:
                eventually(lambda: "may be restoring a dump" in str(logged), timeout=30)
            if statement == "CREATE PUBLICATION":
                monkeypatch.setattr(catalog_watch, "DROPPING_SECONDS", 0)
        run_up_to(None)
        rig.assert_topic_equals_table("items")
        assert rig.topic_rows("items") == [{"id": 1}, {"id": 2}]

        rig.sql(f"DROP PUBLICATION {rig.slot}; INSERT INTO items VALUES (4)")
        rig.assert_topic_equals_table("items")
    assert psql.returncode == 0
