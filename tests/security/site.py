"""The pipeline of docs/operations/security.md, on four secured servers that grant only what that page lists."""

import json
import os

import psycopg
from psycopg import sql
from psycopg.conninfo import make_conninfo

from cdc.dev.servers import LOOPBACK
from cdc.pipeline import load
from tests.security import manual
from tests.support.fork_server import run_forked
from tests.support.running import CDC, Processes

MARK = "hunter2"  # in every password, right or wrong
PASSWORD = f"""{MARK} p@ss:/?#%41&=,'"\\${{x}}é"""
TABLE = """
    CREATE TABLE products (id int PRIMARY KEY, brand text NOT NULL, price numeric NOT NULL, weight float8);
    INSERT INTO products SELECT n, 'brand' || n % 3, n, n FROM generate_series(1, 20) n
"""


class Site:
    def __init__(self, folder, authority, postgres, kafka, search, cache):
        self.folder, self.authority = folder, authority
        self.postgres, self.kafka, self.search, self.cache = postgres, kafka, search, cache
        self.file = folder / "shop.yaml"
        self.environment = {**os.environ, "REDIS_PASSWORD": PASSWORD}
        self.api_keys = []
        self._grant()

    def document(self, host=LOOPBACK):
        """The page's file, with these servers' addresses."""
        text = json.dumps(manual.pipeline())
        for name, port in {
            "kafka.internal:9093": self.kafka.port("sasl"),
            "postgres.internal:5432": self.postgres.port(),
            "elasticsearch.internal:9200": self.search.port(),
            "redis.internal:6379": self.cache.port(),
        }.items():
            assert name in text
            text = text.replace(name, f"{host}:{port}")
        return json.loads(text)

    def write(self, document):
        self.file.write_text(json.dumps(document, indent=2))
        return load(self.file, self.environment)

    def cdc(self, *arguments, status=0):
        """Its output. It runs in another folder than the file's, and may show no secret."""
        done = run_forked([*CDC, *arguments, "-c", self.file], self.environment, timeout=200)
        self.assert_no_secret(done.stdout + done.stderr)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def run(self):
        return Processes(["-c", self.file], self.environment, self.folder / "run.log")

    def assert_no_secret(self, text):
        assert not [secret for secret in (MARK, "PRIVATE KEY", *self.api_keys) if secret in text]

    def sql(self, statements, database="shop"):
        with psycopg.connect(make_conninfo(self.postgres.address, dbname=database), autocommit=True) as connection:
            cursor = connection.execute(statements)
            return cursor.fetchall() if cursor.description else None

    def api_key(self, role):
        made = self.search.admin.security.create_api_key(name="headrace", role_descriptors={"headrace": role})
        self.api_keys += [made["encoded"], made["api_key"]]
        return made

    def _grant(self):
        self.sql("CREATE DATABASE shop", database="postgres")
        self.sql(f"REVOKE ALL ON DATABASE shop FROM PUBLIC; REVOKE ALL ON SCHEMA public FROM PUBLIC; {TABLE}")
        self.sql(f"{manual.postgres_grants()} ALTER ROLE headrace PASSWORD {sql.quote(PASSWORD)}")
        self.kafka.add_user("headrace", PASSWORD)
        for grant in manual.kafka_grants():
            self.kafka.grant("headrace", *grant)
        self.cache.admin.execute_command(*manual.redis_user(PASSWORD))
        secrets = self.folder / "secrets"
        secrets.mkdir()
        (secrets / "kafka").write_text(f"{PASSWORD}\n")
        (secrets / "postgres").write_bytes(f"{PASSWORD}\r\n".encode("utf-8-sig"))
        (secrets / "elasticsearch").write_text(self.api_key(manual.search_role())["encoded"])


def parts(document):
    """Kafka's properties, and the keys of the other three."""
    sinks = document["sinks"]
    return document["kafka"]["properties"], document["connectors"]["store"], sinks["search"], sinks["cache"]
