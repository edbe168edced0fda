"""One test's pipeline: a database, a name and a file of its own, and plain clients to look at the stores with."""

import json
import os
import secrets
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property, partial
from itertools import chain

import psycopg
import redis
from confluent_kafka.admin import AdminClient
from elasticsearch import Elasticsearch, helpers
from psycopg.conninfo import make_conninfo

from cdc.operations.wait import wait
from cdc.pipeline import load
from tests.support.fork_server import run_forked
from tests.support.opensearch import OpenSearchClient
from tests.support.running import CDC, Processes, Threads
from tests.support.topics import compacted, read_topic
from tests.support.waiting import eventually

_idle_admins = defaultdict(list)  # sessions on the shared Postgres, by URL


class Rig:
    """The connector is `store`, and the sinks are `search` and `cache`."""

    def __init__(self, addresses, directory, private=(), search_type="elasticsearch"):
        self.name = f"t{secrets.token_hex(4)}"
        self.addresses = addresses
        self.search_type = search_type  # of the server at ELASTICSEARCH_URL
        self.file = directory / f"{self.name}.yaml"
        self.url = make_conninfo(addresses["DATABASE_URL"], dbname=self.name)
        self.slot = f"cdc_{self.name}_store"
        self.environment = {**os.environ, **addresses, "DATABASE_URL": self.url, "NAME": self.name}
        self._private = private
        self._running = []
        self._idle_sessions = defaultdict(list)  # by URL
        self._waited_on = None
        self.create_database()

    def create_database(self, options=""):
        """Anew, if it exists."""
        self._drop_database()
        with self._admin() as admin:
            self.major = admin.info.server_version // 10000
            if self.major >= 15:
                options += " STRATEGY FILE_COPY"  # or it goes through the WAL, which every other test's reader decodes
            admin.execute(f"CREATE DATABASE {self.name} {options}")

    def allow_connections(self, allowed):
        with self._admin() as admin:
            admin.execute(f"ALTER DATABASE {self.name} ALLOW_CONNECTIONS {allowed}")

    def connect(self, **options):
        return psycopg.connect(self.url, **{"client_encoding": "UTF8", **options})

    def sql(self, statements, parameters=None):
        """Several statements in one call are one transaction. Returns the first one's rows."""
        with _session(self._idle_sessions[self.url], self.connect) as connection:
            cursor = connection.execute(statements, parameters)
            return cursor.fetchall() if cursor.description else None

    def configure(self, tables, search=None, cache=None, kafka=None, **connector):
        """Indexes are `<name>-<view>`, and Redis keys start with `<name>:`."""
        sinks = {}
        if search:
            views = {view: {"index": f"{self.name}-{view}", **settings} for view, settings in search.items()}
            sinks["search"] = {"type": self.search_type, "url": "${ELASTICSEARCH_URL}", "views": views}
        if cache:
            views = {view: {**settings, "key": f"{self.name}:{settings['key']}"} for view, settings in cache.items()}
            sinks["cache"] = {"type": "redis", "url": "${REDIS_URL}", "views": views}
        # A killed worker is soon replaced, and an idle one asks less often.
        quick = {"session.timeout.ms": 2000, "heartbeat.interval.ms": 400, "fetch.wait.max.ms": 500}
        quick |= {"reconnect.backoff.ms": 20}  # a new client waits for half of this before its second connection
        if "KAFKA_BROKERS" not in self._private:
            kafka = {"replication": 1, **(kafka or {})}  # or each new topic is first asked for with three copies
        document = {
            "name": self.name,
            "kafka": {"brokers": "${KAFKA_BROKERS}", "partitions": 2, "properties": quick, **(kafka or {})},
            "connectors": {"store": {"type": "postgres", "url": "${DATABASE_URL}", "tables": tables, **connector}},
            "sinks": sinks,
        }
        self.file.write_text(json.dumps(document, indent=2, ensure_ascii=False))

    def set_keys(self, **keys):
        """At the top of the file."""
        self.file.write_text(json.dumps(json.loads(self.file.read_text()) | keys, indent=2, ensure_ascii=False))

    def pipeline(self):
        return load(self.file, self.environment)

    def start(self, *only, **options):
        """In threads of this process, which is quick."""
        return self.adopt(Threads(self.pipeline(), only, **options))

    def run(self, *arguments, program=None):
        """As `cdc run`."""
        log = self.file.with_suffix(f".{len(self._running)}.log")
        return self.adopt(Processes(["-c", self.file, *arguments], self.environment, log, program))

    def adopt(self, running):
        """It is closed with the rig, at the latest."""
        self._running.append(running)
        return running

    def cdc(self, *arguments, timeout=120):
        return run_forked([*CDC, *arguments, "-c", self.file], self.environment, timeout)

    def wait(self, timeout=90):
        loaded_from = self.file.read_bytes(), dict(self.environment)
        if self._waited_on is None or self._waited_on[0] != loaded_from:
            self._waited_on = loaded_from, self.pipeline()
        wait(self._waited_on[1], timeout)

    def topic(self, table):
        return f"{self.name}.store.{table if '.' in table else f'public.{table}'}"

    def records(self, topic, settled=False):
        return read_topic(self.kafka, self.addresses["KAFKA_BROKERS"], topic, settled)

    def events(self, table, settled=False):
        """Envelopes in the order of their versions."""
        records = self.records(self.topic(table), settled)
        return sorted((record.event for record in records if record.value), key=lambda event: event["version"])

    def table_rows(self, table):
        """By Postgres's own JSON, which is ours for integers, booleans, text and jsonb."""
        return in_order(row for (row,) in self.sql(f"SELECT to_jsonb(t.*) FROM {table} t"))

    def topic_rows(self, table):
        """As a consumer would read them, who takes for NULL the new columns that the newest schema says are."""
        topic = self.topic(table)
        nulls = self.null_columns().get(topic, {})
        return in_order(nulls | row for row in compacted(self.records(topic)).values())

    def null_columns(self):
        """By topic, a row with None for each of the newest schema's `null_fields`."""
        schemas = (each.event for each in self.records(f"{self.name}.store._schemas"))
        return {each["topic"]: {field["path"][0]: None for field in each.get("null_fields", ())} for each in schemas}

    def assert_topic_equals_table(self, *tables):
        self.wait()
        for table in tables:
            assert self.topic_rows(table) == self.table_rows(table)

    def documents(self, view):
        return {hit["_id"]: hit["_source"] for hit in helpers.scan(self.search, index=f"{self.name}-{view}")}

    def keys(self, prefix=""):
        """Each hash or string under `<name>:<prefix>`, by the rest of its key."""
        start = f"{self.name}:{prefix}"
        keys = list(self.cache.scan_iter(f"{start}*", count=5000))
        types, values = self.cache.pipeline(False), self.cache.pipeline(False)
        for key in keys:
            types.type(key)
        for key, kind in zip(keys, types.execute(), strict=True):
            values.hgetall(key) if kind == "hash" else values.get(key)
        return {key.removeprefix(start): value for key, value in zip(keys, values.execute(), strict=True)}

    @cached_property
    def kafka(self):
        config = {"bootstrap.servers": self.addresses["KAFKA_BROKERS"], "allow.auto.create.topics": False}
        return AdminClient(config | {"log_level": 0})

    @cached_property
    def search(self):
        if self.search_type == "opensearch":
            return OpenSearchClient(self.addresses["ELASTICSEARCH_URL"])
        return Elasticsearch(self.addresses["ELASTICSEARCH_URL"], request_timeout=60)

    @cached_property
    def cache(self):
        return self.connect_to_cache(decode_responses=True)

    def connect_to_cache(self, **options):
        return redis.Redis.from_url(self.addresses["REDIS_URL"], **options)

    def close(self):
        self._waited_on = None  # its clients would outlive the test
        with ExitStack() as steps:
            for connection in chain(*self._idle_sessions.values()):
                connection.close()
            cleaners = {
                "DATABASE_URL": self._drop_database,
                "KAFKA_BROKERS": self._delete_topics,
                "ELASTICSEARCH_URL": self._delete_indexes,
                "REDIS_URL": self._delete_keys,
            }
            for variable, clean in cleaners.items():
                if variable not in self._private:
                    steps.callback(clean)
            for running in self._running:
                steps.callback(running.close)

    def _admin(self):
        connect = partial(psycopg.connect, self.addresses["DATABASE_URL"])
        if "DATABASE_URL" in self._private:
            return connect(autocommit=True)
        return _session(_idle_admins[self.addresses["DATABASE_URL"]], connect)

    def _drop_database(self):
        with self._admin() as admin:
            active = "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE database = %s AND active"
            eventually(lambda: not admin.execute(active, [self.name]).fetchall())
            admin.execute(f"DROP DATABASE IF EXISTS {self.name} WITH (FORCE)")

    def _delete_topics(self):
        admin = _cleaning_admin(self.addresses["KAFKA_BROKERS"])
        if names := [name for name in admin.list_topics(timeout=20).topics if self.name in name]:
            for answer in admin.delete_topics(names).values():
                answer.result()

    def _delete_indexes(self):
        for index in self.search.indices.get_alias(index=f"{self.name}*", expand_wildcards="all"):
            self.search.indices.delete(index=index)

    def _delete_keys(self):
        if keys := list(self.cache.scan_iter(f"*{self.name}:*", count=5000)):
            self.cache.unlink(*keys)


class OfflineRig(Rig):
    def __init__(self, directory):
        schemes = {"DATABASE_URL": "postgresql://", "ELASTICSEARCH_URL": "http://", "REDIS_URL": "redis://"}
        addresses = {name: f"{scheme}127.0.0.1:1" for name, scheme in (schemes | {"KAFKA_BROKERS": ""}).items()}
        super().__init__(addresses, directory)

    def create_database(self, options=""):
        pass


@cache
def _cleaning_admin(brokers):
    return AdminClient({"bootstrap.servers": brokers, "log_level": 0})


@contextmanager
def _session(idle, connect):
    """As good as a new one, which costs more than most statements. It is kept only if nothing went wrong."""
    try:
        connection = idle.pop()
        connection.execute("DISCARD ALL")
    except (IndexError, psycopg.OperationalError):  # there is none, or its server has ended it
        connection = connect(autocommit=True, prepare_threshold=None)
    with ExitStack() as on_error:
        on_error.callback(connection.close)
        yield connection
        on_error.pop_all()
    idle.append(connection)


def in_order(rows):
    return sorted(rows, key=lambda row: json.dumps(row, sort_keys=True))
