"""A name belongs to one database. Staging, with production's name and Kafka, gets nothing of production's."""

import copy
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

import cdc
from cdc.dev.servers import Postgres
from cdc.errors import FatalError, TransientError
from cdc.kafka.checkpoint import Checkpoint
from cdc.operations.check import check
from cdc.operations.destroy import destroy
from cdc.reader import ownership
from cdc.reader.loop import run_reader
from cdc.reader.ownership import OtherSourceError, accept_present_sources, require_own_source
from cdc.reader.writer import BatchWriter
from cdc.runtime.heartbeats import LoopHeartbeat
from cdc.worker.loop import run_sink
from cdc_postgres.connector import addresses
from tests.postgres.streaming import drop_slot, reads, streaming
from tests.postgres.test_gaps import ITEMS, copy_disk, make_standby, on
from tests.support.waiting import eventually

VIEW = {"item": {"from": "items", "as": "hash", "key": "item:{id}"}}
RUNNING = "belongs to another database: its reader is running"


def staging_of(production, url):
    """The same name and Kafka, with a database and a view of its own."""
    staging = copy.copy(production)
    staging.url, staging.file = url, production.file.with_name("staging.yaml")
    staging.environment = {**production.environment, "DATABASE_URL": url}
    staging.configure(["items"], cache={"staged": {"from": "items", "as": "hash", "key": "staged:{id}"}})
    return staging


def url_on(server, rig):
    return make_conninfo(server.address, dbname=rig.name)


def head(rig):
    pipeline = rig.pipeline()
    with Checkpoint(pipeline.kafka, pipeline.internal_topics("store")) as checkpoint:
        return checkpoint.catch_up().head()


def problem_of(loop):
    """What a reader's or a view's loop reports, when it is given a stop event and a pulse."""
    stop, pulse = threading.Event(), LoopHeartbeat()
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(loop, stop, pulse)
        try:
            return eventually(lambda: running.done() or pulse.problem)
        finally:
            stop.set()
            running.result()


def readers_problem(rig, accept=False):
    pipeline = rig.pipeline()
    accepted = accept_present_sources(pipeline)["store"] if accept else None
    return problem_of(
        lambda stop, pulse: run_reader(pipeline.kafka, pipeline.connectors["store"], stop, accepted, pulse)
    )


def workers_problem(rig):
    return problem_of(lambda stop, pulse: run_sink(rig.pipeline(), "cache", stop, {"cache.staged": pulse}))


@pytest.fixture
def quick_heartbeat(monkeypatch):
    monkeypatch.setattr("cdc.reader.loop.CHECKPOINT_HEARTBEAT_SECONDS", 0.2)


@pytest.fixture
def fences(monkeypatch):
    """One entry for each time that a reader of this process fences the others."""
    made, make = [], BatchWriter.__init__
    monkeypatch.setattr(BatchWriter, "__init__", lambda *given: (made.append(given), make(*given))[1])
    return made


def test_staging_with_another_server_is_refused_everywhere_and_drops_its_own_slot(
    rig, make_rig, own_server, fences, quick_heartbeat
):
    running = streaming(rig, ITEMS, cache=VIEW)
    staging = staging_of(rig, make_rig(own_server(Postgres)).url)
    staging.sql(ITEMS)
    staging.sql("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [rig.slot])

    commands = [
        "check",
        "run --listen off",
        "run --listen off --only cache",
        "run --listen off --accept-new-database",
        "wait",
        "status --json",
        "status --watch",
        "tail items",
        "verify --repair",
        "refresh items",
        "rebuild staged",
        "dlq list",
        "dlq retry",
        "destroy --yes --views",
        "destroy --yes --topics --accept-new-database",
    ]
    for command in commands:
        done = staging.cdc(*command.split(), timeout=30)
        assert done.returncode == 1 and RUNNING in done.stdout + done.stderr, (command, done.stderr)
    api = cdc.load(staging.file, staging.environment)
    for call in (api.wait, api.verify, lambda: api.destroy(topics=True)):
        with pytest.raises(FatalError, match=RUNNING):
            call()
    assert RUNNING in staging.start("store", accept_new_source=True).failure().problem
    assert RUNNING in workers_problem(staging)
    assert api.destroy() == [f"Dropped the slot {rig.slot}."]

    staging.file.write_text(staging.file.read_text().replace('"store"', '"other"'))
    assert RUNNING in check(staging.pipeline())[0].problem, "its connector's name makes no difference"

    rig.sql("UPDATE items SET n = 1")
    rig.assert_topic_equals_table("items")
    assert len(fences) == 1 and rig.keys("staged:") == {}
    running.stop()
    assert "--accept-new-database" in check(staging.pipeline())[0].remedy
    stored = b"".join(record.value for record in rig.records(f"{rig.name}.store._checkpoint"))
    assert conninfo_to_dict(rig.url)["password"].encode() not in stored


def test_physical_clones_are_refused_with_or_without_the_slot(make_rig, own_server, fences, quick_heartbeat):
    postgres = own_server(Postgres)
    rig = make_rig(postgres)
    streaming(rig, ITEMS, cache=VIEW).stop()
    postgres.stop()
    with_slot = own_server(Postgres, start=False)
    with_slot.make_directory(with_slot.directory)
    with_slot.write("password", (postgres.directory / "password").read_text())
    copy_disk(postgres.data, with_slot.data)
    postgres.start()
    with_slot.start()
    without_slot = make_standby(own_server, postgres, rig)
    on(without_slot, "SELECT pg_promote()")
    running = rig.start()
    rig.wait()

    for clone in (with_slot, without_slot):
        staging = staging_of(rig, url_on(clone, rig))
        assert RUNNING in check(staging.pipeline(), ["cache"], restarting=True)[0].problem
        assert RUNNING in readers_problem(staging, accept=True)
        assert RUNNING in workers_problem(staging)
        with pytest.raises(FatalError, match=RUNNING):
            list(destroy(staging.pipeline(), True, True))

    running.stop()
    for clone in (with_slot, without_slot):
        staging = staging_of(rig, url_on(clone, rig))
        staging.sql("CREATE TABLE filler AS SELECT generate_series(1, 400000)")  # so that its WAL is the longer
        assert "--accept-new-database" in readers_problem(staging)
    assert len(fences) == 2 and rig.keys("staged:") == {}

    staging.sql("DELETE FROM items WHERE id = 1")
    staging.start(accept_new_source=True)
    staging.assert_topic_equals_table("items")
    assert staging.keys("staged:").keys() == {"2", "3"}


def test_new_address_of_the_same_server_goes_on_and_the_old_one_serves_while_it_is_down(make_rig, own_server):
    postgres = own_server(Postgres)
    rig = make_rig(postgres)
    running = streaming(rig, ITEMS, cache=VIEW)
    by_name = staging_of(rig, make_conninfo(rig.url, host="localhost"))
    require_own_source(by_name.pipeline())
    running.stop()
    reader = rig.start("store")
    rig.sql("DELETE FROM items WHERE id = 1")
    eventually(lambda: len(rig.topic_rows("items")) == 2)
    reader.stop()

    postgres.stop()
    assert check(rig.pipeline(), ["cache"], restarting=True) == []
    worker = rig.start("cache")
    eventually(lambda: rig.keys("item:").keys() == {"2", "3"})
    assert rig.cdc("rebuild", "item").returncode == 0
    with pytest.raises(TransientError, match="names another address"):
        require_own_source(by_name.pipeline())
    worker.stop()

    (postgres.directory / "client.port").unlink()
    postgres.start()
    rig.url = rig.environment["DATABASE_URL"] = url_on(postgres, rig)
    rig.start()
    assert reads(rig) == [1, 2, 3]


def test_checkpoint_of_release_0_1_0_is_judged_by_its_database_its_slot_and_its_progress(rig, monkeypatch):
    monkeypatch.setattr(ownership, "SILENCE_SECONDS", 1)
    streaming(rig, ITEMS).stop()
    pipeline, stop = rig.pipeline(), threading.Event()

    def commit_until_stopped(writer):
        while not stop.wait(0.05):
            writer.commit(writer.position)

    with (
        closing(BatchWriter(pipeline.kafka, pipeline.internal_topics("store"))) as writer,
        ThreadPoolExecutor() as pool,
    ):
        writer.commit(writer.position)
        assert head(rig).reader is None
        require_own_source(pipeline)
        pool.submit(commit_until_stopped, writer)  # while no reader holds this server
        try:
            with pytest.raises(OtherSourceError, match=RUNNING):
                require_own_source(pipeline)
        finally:
            stop.set()
    drop_slot(rig)
    with pytest.raises(OtherSourceError, match="may be a copy"):
        require_own_source(pipeline)


def test_new_database_is_accepted_once_and_not_again_when_the_reader_is_restarted(rig):
    streaming(rig, ITEMS).stop()
    rig.create_database()
    rig.sql(ITEMS)
    pipeline = rig.pipeline()
    accepted = accept_present_sources(pipeline)["store"]
    running = rig.run("--accept-new-database", "--listen", "off")
    rig.wait()
    assert not accepted.covers(pipeline.connectors["store"].identify(), head(rig))

    reader = running.child("store")
    reader.send_signal(signal.SIGSTOP)
    rig.create_database()
    rig.sql("CREATE TABLE items (id int PRIMARY KEY, n int)")
    reader.kill()
    assert running.supervisor.wait(30) == 1 and "--accept-new-database" in running.log
    assert len(rig.topic_rows("items")) == 3


def test_topics_of_a_database_that_was_replaced_are_destroyed_only_if_that_is_accepted(rig):
    streaming(rig, ITEMS).stop()
    rig.create_database()
    with pytest.raises(FatalError, match="add --accept-new-database"):
        list(destroy(rig.pipeline(), True, False))
    assert f"Deleted the topic {rig.topic('items')}." in destroy(rig.pipeline(), True, False, accept_new_database=True)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgresql://app:secret@db1:6432,db2/shop?sslpassword=secret", ["db1:6432/shop", "db2:5432/shop"]),
        ("host=db1,db2 port=6432 user=app password=secret", ["db1:6432/app", "db2:6432/app"]),
        ("host=db hostaddr=10.0.0.1 dbname=shop", ["10.0.0.1:5432/shop"]),
        ("dbname=shop", ["from-environment:5432/shop"]),
    ],
)
def test_address_names_each_host_and_no_secret(url, expected, monkeypatch):
    monkeypatch.setenv("PGHOST", "from-environment")
    assert addresses(url) == expected
