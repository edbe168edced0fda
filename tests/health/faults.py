"""A running pipeline, and the ways in which each step between its tables and its views can break."""

import json
import os
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import urlsplit

from psycopg.conninfo import conninfo_to_dict, make_conninfo

from cdc.operations import dlq
from tests.support.waiting import eventually
from tests.web.serving import Site

TABLES = """
    CREATE TABLE brands (id int PRIMARY KEY, label text); INSERT INTO brands VALUES (1, 'one');
    CREATE TABLE items (
        id serial PRIMARY KEY, brand_id int DEFAULT 1 REFERENCES brands, stock text DEFAULT '7', note text);
    CREATE INDEX ON items (brand_id); INSERT INTO items DEFAULT VALUES
"""
HANG = """
import os, time

def while_held(row):
    while os.path.exists(os.path.join(os.path.dirname(__file__), "held")):
        time.sleep(0.1)
    return row
"""
DOCUMENT = {"table": "items", "columns": ["stock"], "embed": {"brand": {"table": "brands", "columns": ["label"]}}}
STREAM = {
    "inputs": {"i": {"from": "items", "as": "events"}},
    "sql": "SELECT id, CAST(note AS INT) n FROM i",
    "key": "id",
}
SEARCH, CACHE, COUNTS = "search.listed", "cache.item", "search.numbers"
EVERY = {SEARCH, CACHE, COUNTS}


class Shop:
    """One `cdc run`. It reaches Postgres and Redis, which are the test's own, through proxies."""

    def __init__(self, rig, network, kafka=None, with_stream=False):
        self.rig, self.kafka, self.table = rig, kafka, "items"
        self.to_postgres, self.to_redis = network.link(), network.link()
        port = self.to_postgres.route(int(conninfo_to_dict(rig.url)["port"]))
        rig.environment["DATABASE_URL"] = make_conninfo(rig.url, port=port)
        self.redis_port = self.to_redis.route(urlsplit(rig.addresses["REDIS_URL"]).port)
        rig.cache.execute_command("ACL SETUSER headrace on >secret ~* +@all")
        rig.environment["REDIS_URL"] = f"redis://headrace:secret@127.0.0.1:{self.redis_port}"
        rig.sql(TABLES)
        (rig.file.parent / "hang.py").write_text(HANG)
        search = {"listed": {"from": "listing", "mappings": {"properties": {"stock": {"type": "integer"}}}}}
        search |= {"numbers": {"from": "numbers"}} if with_stream else {}
        item = {"from": "items", "key": "item:{id}", "columns": ["id", "stock"], "transform": "hang:while_held"}
        rig.configure(["items"], search, {"item": item}, documents={"listing": DOCUMENT})
        if with_stream:
            rig.set_keys(streams={"numbers": STREAM})
        self.start()

    def start(self):
        self.running = self.rig.run("--listen", "127.0.0.1:0")
        self.site = Site.of(self.running)

    def write(self, stock="7", note=None):
        self.rig.sql(f"INSERT INTO {self.table} (stock, note) VALUES (%s, %s)", [stock, note])

    def assert_views_equal_table(self):
        ids = {str(row["id"]) for row in self.rig.table_rows("items")}
        assert self.rig.documents("listed").keys() == self.rig.keys("item:").keys() == ids


class Fault(NamedTuple):
    """`lasting` is a context manager. The reason is a pattern, and `views` are those that stop being current."""

    lasting: Callable
    step: str
    state: str
    reason: str
    views: set
    slow: bool  # it shows only after a silence, or needs a server that the default run does not start
    told: str | None  # what `cdc wait` says instead


FAULTS = {}


def fault(step, state, reason, views=EVERY, slow=False, told=None):
    def register(function):
        FAULTS[function.__name__] = Fault(contextmanager(function), step, state, reason, views, slow, told)

    return register


@fault("source", "failing", "Cannot reach Postgres at")
def postgres_is_cut_off(shop):
    with shop.to_postgres.cut():
        yield


@fault("source", "failing", r"cannot make the slot \w+ before the open transaction of process \d+ ends")
def successor_of_a_lost_slot_waits_for_a_transaction(shop):
    rig = shop.rig
    with rig.connect() as open_transaction:
        open_transaction.execute("SELECT pg_current_xact_id()")
        with shop.to_postgres.cut():
            eventually(lambda: rig.sql("SELECT 1 FROM pg_replication_slots WHERE NOT active"))
            rig.sql("SELECT pg_drop_replication_slot(%s)", [rig.slot])
        yield


@fault("reader", "failing", "sent no heartbeat", slow=True)
def reader_is_frozen(shop):
    (reader := shop.running.child("store")).suspend()
    yield
    reader.resume()


@fault("topic", "stopped", "public.items was dropped or renamed|no table public.items")
def table_is_renamed_away(shop):
    shop.rig.sql("ALTER TABLE items RENAME TO gone")
    shop.table = "gone"
    yield
    shop.rig.sql("ALTER TABLE gone RENAME TO items")
    shop.table = "items"


@fault("topic", "stopped", "label", {SEARCH})
def column_of_a_document_is_renamed(shop):
    shop.rig.sql("ALTER TABLE brands RENAME label TO title")
    yield
    shop.rig.sql("ALTER TABLE brands RENAME title TO label")


@fault("topic", "failing", "Kafka", slow=True)
def kafka_is_down(shop):
    shop.kafka.stop()
    yield
    shop.kafka.start()


@fault("stream", "stopped", "Flink keeps failing on the stream numbers: NumberFormatException", {COUNTS}, slow=True)
def flink_job_keeps_restarting(shop):
    shop.write(note="seven")
    yield
    shop.running.stop()
    shop.rig.set_keys(streams={"numbers": STREAM | {"sql": STREAM["sql"].replace("CAST", "TRY_CAST")}})
    shop.start()


@fault("view", "incomplete", "could not be written", {SEARCH})
def row_is_rejected(shop):
    shop.write(stock="many")
    yield
    shop.rig.sql("UPDATE items SET stock = '8' WHERE stock = 'many'")


@fault("view", "failing", "Its transform", {CACHE}, slow=True)
def transform_hangs(shop):
    (held := shop.rig.file.parent / "held").touch()
    yield
    held.unlink()


@fault("view", "stopped", "Redis at .* refused us", {CACHE})
def worker_may_not_write(shop):
    shop.rig.cache.execute_command("ACL SETUSER headrace -@write")
    yield
    shop.rig.cache.execute_command("ACL SETUSER headrace +@all")


@fault("store", "failing", "cluster_block_exception", {SEARCH})
def index_blocks_writes(shop):
    index = f"{shop.rig.name}-listed"
    shop.rig.search.indices.put_settings(index=index, settings={"blocks.write": True})
    yield
    shop.rig.search.indices.put_settings(index=index, settings={"blocks.write": False})


@fault("store", "failing", "Cannot reach Redis at", {CACHE})
def redis_is_cut_off(shop):
    with shop.to_redis.cut():
        yield


@fault(
    "store",
    "failing",
    r"Redis at 127.0.0.1:\d+ has not answered for \d+ s",
    {CACHE},
    slow=True,
    told=r"Cannot reach Redis at|Redis at \S+ has not answered",
)
def redis_hangs(shop):
    with shop.to_redis.stall():
        yield


@fault("store", "stopped", "Redis has evicted keys", {CACHE})
def redis_evicts_keys(shop):
    cache = shop.rig.cache
    cache.set("ballast", os.urandom(4 << 20), ex=3600)
    cache.config_set("maxmemory-policy", "volatile-lru", "maxmemory", cache.info()["used_memory"] - (1 << 20))
    eventually(lambda: cache.info()["evicted_keys"])  # the ballast, so that the test knows what the views hold
    cache.config_set("maxmemory-policy", "allkeys-lru", "maxmemory", 0)
    yield
    eventually(lambda: dlq.unresolved(shop.rig.pipeline()))
    cache.config_set("maxmemory-policy", "noeviction")
    assert shop.rig.cdc("dlq", "dismiss", "--of", CACHE, "(lost rows)").returncode == 0


def status_of(rig):
    done = rig.cdc("status", "--json")
    return done.returncode, json.loads(done.stdout)
