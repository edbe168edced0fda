"""`cdc demo`, and the servers of `cdc dev`."""

import re
import subprocess
import sys

import psutil
import psycopg
import pytest
import redis
from confluent_kafka.admin import AdminClient, NewTopic
from elasticsearch import Elasticsearch

from cdc.dev.servers import Redis
from cdc.dev.stack import Stack


def cdc(*arguments):
    return subprocess.run([sys.executable, "-m", "cdc", *arguments], capture_output=True, text=True)


def processes(stack):
    leaders = [server.process() for server in stack.servers]
    return leaders, [member for leader in leaders for member in (leader, *leader.children(recursive=True))]


def test_demo_shows_dual_writes_wrong_and_the_pipeline_right_and_leaves_the_servers_running(stack):
    done = cdc("demo", "--dir", stack.directory)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [line.strip() for line in done.stdout.splitlines() if "Wrong:" in line or "Right:" in line] == [
        "Wrong: search is left at 120, and no write is still to come.",
        "Wrong: cache is left at 120, and no write is still to come.",
        "Right: all three hold 130.",
        "Right: all three hold 130.",
        "Right: all three hold 120.",
    ]
    assert re.search(r"status page is at http://127\.0\.0\.1:\d+/", done.stdout)
    assert all(server.answers() for server in stack.servers)


def test_dev_up_in_a_place_that_is_no_folder_is_told(tmp_path):
    (tmp_path / "file").touch()
    done = cdc("dev", "up", "--dir", tmp_path / "file")
    assert (done.returncode, done.stderr.splitlines()[0].startswith("Cannot start servers in")) == (1, True)


def test_servers_that_have_yet_to_start_get_different_ports(tmp_path):
    assert len({Redis(tmp_path).port(str(number)) for number in range(600)}) == 600


@pytest.mark.extended
def test_dev_servers_listen_on_loopback_keep_their_data_and_leave_no_process(tmp_path, stack):
    folder = tmp_path / "my servers"
    folder.mkdir(mode=0o700)  # under root, the servers' own user cannot enter it
    local = Stack(folder)

    def dev(*arguments):
        done = cdc("dev", *arguments, "--dir", folder)
        assert done.returncode == 0, done.stderr

    try:
        dev("up", "--postgres", str(stack.postgres.major))
        written = local.env_file.read_text()
        env = dict(line.split("=", 1) for line in written.splitlines())
        assert sorted(env) == ["DATABASE_URL", "ELASTICSEARCH_URL", "KAFKA_BROKERS", "REDIS_URL"]
        ping = subprocess.run([local.directory / "bin/redis-cli", "-u", env["REDIS_URL"], "ping"], capture_output=True)
        assert ping.stdout == b"PONG\n"
        assert local.env_file.stat().st_mode & 0o077 == 0
        leaders, family = processes(local)
        pids = {member.pid for member in family}
        listening = [each for each in psutil.net_connections() if each.pid in pids and each.status == "LISTEN"]
        assert len(listening) >= 4
        assert {each.laddr.ip for each in listening} == {"127.0.0.1"}

        dev("up")
        assert (processes(local)[0], local.env_file.read_text()) == (leaders, written)

        kafka = AdminClient({"bootstrap.servers": env["KAFKA_BROKERS"], "log_level": 0})
        search, cache = Elasticsearch(env["ELASTICSEARCH_URL"], request_timeout=60), redis.from_url(env["REDIS_URL"])
        kafka.create_topics([NewTopic("kept", 1)])["kept"].result()
        search.index(index="kept", id="1", document={})
        cache.set("kept", "1")
        with psycopg.connect(env["DATABASE_URL"]) as database:
            database.execute("CREATE TABLE kept AS SELECT 1")

        dev("down")
        assert not [pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"]
        assert not local.env_file.exists()

        dev("up")
        assert local.env_file.read_text() == written
        assert "kept" in kafka.list_topics(timeout=30).topics
        assert search.get(index="kept", id="1")["found"]
        assert cache.get("kept") == b"1"
        with psycopg.connect(env["DATABASE_URL"]) as database:
            assert database.execute("TABLE kept").fetchall() == [(1,)]
    finally:
        data = local.postgres.directory.parent
        dev("down", "--delete")
    assert not data.exists()
