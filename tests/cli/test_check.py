"""Each thing that keeps a pipeline from running is told once, with its fix, by `check` and by `run`."""

import json
import select
import socket
import threading
from contextlib import suppress

import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from cdc.dev.servers import Postgres, Redis
from cdc.operations.check import check
from cdc_postgres import compiled

TABLE = "CREATE TABLE items (id int PRIMARY KEY, password_hash text)"


def test_check_of_a_good_pipeline_changes_nothing(shop, spawn):
    done = shop.cdc("check")
    assert (done.returncode, done.stdout, done.stderr) == (
        0,
        f"{shop.file} is ready to run. {compiled.describe()}\n",
        "",
    )
    shop.environment["CDC_PURE_PYTHON"] = "1"
    plain = spawn("check", forked=False)  # the variable is read on import
    assert (plain.status(), "pure-Python decoder is in use, because CDC_PURE_PYTHON" in plain.output) == (0, True)
    assert not shop.sql("SELECT FROM pg_replication_slots WHERE database = current_database()")
    assert not shop.sql("SELECT FROM pg_publication")
    assert not [topic for topic in shop.kafka.list_topics(timeout=20).topics if shop.name in topic]
    assert not shop.search.indices.get_alias(index=f"{shop.name}*").body
    assert not list(shop.cache.scan_iter(f"*{shop.name}*", count=5000))


def test_faulty_or_missing_file_exits_2(offline_rig):
    shop = offline_rig
    shop.configure(["items"], cache={"item": {"from": "items", "key": "{id}"}})
    del shop.environment["REDIS_URL"]
    done = shop.cdc("run")
    assert (done.returncode, done.stdout) == (2, "")
    assert "sinks.cache.url: the environment variable REDIS_URL is not set." in done.stderr
    done = shop.cdc("check", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["findings"][0]["level"]) == (2, False, "error")
    assert "REDIS_URL is not set" in report["findings"][0]["problem"]
    shop.file.unlink()
    done = shop.cdc("check")
    assert (done.returncode, done.stderr.splitlines()[1]) == (2, "  Name the pipeline file with -c.")


def test_wrong_postgres_password(shop, refusal):
    shop.environment["DATABASE_URL"] = make_conninfo(shop.url, password="hunter2")
    assert "refused the user or password" in refusal()


def test_redis_cluster_that_has_not_been_formed(shop, own_server, refusal):
    server = own_server(Redis, start=False)
    server.options = ["--cluster-enabled", "yes", "--cluster-port", str(server.port("bus"))]
    server.start()
    shop.environment["REDIS_URL"] = server.address
    assert "No node of this Redis Cluster serves the hash slot 0" in refusal()


def test_wrong_redis_password_and_eviction_of_any_key(shop, own_server, refusal):
    server = own_server(Redis)
    shop.environment["REDIS_URL"] = server.address
    with shop.cache.from_url(server.address) as admin:
        admin.config_set("maxmemory-policy", "allkeys-lru")
        assert "CONFIG SET maxmemory-policy noeviction" in refusal()
        admin.config_set("requirepass", "another")
    shop.environment["REDIS_URL"] = server.address.replace("//", "//:hunter2@")
    assert "refused the user or password" in refusal()


@pytest.mark.parametrize(
    ("variable", "address", "told"),
    [
        ("DATABASE_URL", "postgresql://me:hunter2@{}/shop", "connectors.store.url: Cannot reach Postgres at {}"),
        ("KAFKA_BROKERS", "{}", "kafka.brokers: Kafka at {} does not answer"),
        ("ELASTICSEARCH_URL", "http://me:hunter2@{}", "sinks.search.url: Cannot reach Elasticsearch at {}"),
        ("REDIS_URL", "redis://:hunter2@{}", "sinks.cache.url: Cannot reach Redis at {}"),
    ],
    ids=["postgres", "kafka", "elasticsearch", "redis"],
)
def test_unreachable_server(shop, refusal, closed_port, variable, address, told):
    shop.environment[variable] = address.format(f"127.0.0.1:{closed_port}")

    assert told.format(f"127.0.0.1:{closed_port}") in refusal()


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"wal_level": "replica"}, "ALTER SYSTEM SET wal_level = logical;"),
        ({"synchronous_standby_names": "*", "synchronous_commit": "local"}, "List your real standbys there by name."),
    ],
    ids=["wal_level", "synchronous_standby_names"],
)
def test_server_setting(make_rig, own_server, refusal, settings, fix):
    rig = make_rig(own_server(Postgres, settings=settings))
    rig.sql(TABLE)
    rig.configure(["items"])
    assert fix in refusal(rig)


@pytest.mark.parametrize(
    ("columns", "entry", "problem", "fix"),
    [
        ("id int PRIMARY KEY", "audti", "There is no table public.audti.", "Did you mean 'public.audit'?"),
        ("id int", "audit", "public.audit has no primary key.", "Add a key, or leave the table out."),
        ("id int PRIMARY KEY DEFERRABLE", "audit", "has a deferrable key", "NOT DEFERRABLE"),
        ("id int PRIMARY KEY, token text", {"name": "audit", "exclude": ["tokn"]}, "no column 'tokn'", "'token'?"),
        ("id int PRIMARY KEY, token text", {"name": "aud*", "exclude": ["tokn"]}, "column 'tokn'", "its spelling"),
    ],
    ids=["unknown", "keyless", "deferrable", "misspelt exclude", "misspelt exclude of a wildcard"],
)
def test_table_that_cannot_be_captured(rig, refusal, columns, entry, problem, fix):
    rig.sql(f"{TABLE}; CREATE TABLE audit ({columns})")
    rig.configure(["items", entry])
    first, _, remedy = refusal().partition("\n")
    assert problem in first
    assert fix in remedy


def test_keyless_table_under_a_wildcard_is_skipped_and_reported(rig):
    rig.sql(f"{TABLE}; CREATE TABLE audit (id int); INSERT INTO audit VALUES (1)")
    rig.configure(["*"])
    told = "public.audit has no primary key. It is skipped."
    done = rig.cdc("check")
    assert (done.returncode, f"warning: {told}" in done.stdout) == (0, True)
    running = rig.run()
    rig.wait()
    assert told in [entry["event"] for entry in running.entries() if entry["level"] == "warning"]
    done = rig.cdc("status")
    assert (done.returncode, told in done.stdout) == (0, True)
    assert rig.sql("UPDATE audit SET id = 2 RETURNING id") == [(2,)]


def test_table_that_lost_its_key_does_not_keep_the_others_from_restarting(rig):
    rig.sql(f"{TABLE}; CREATE TABLE audit (id int PRIMARY KEY)")
    rig.configure(["items", "audit"])
    running = rig.start()
    rig.wait()
    running.stop()
    rig.sql("ALTER TABLE audit DROP CONSTRAINT audit_pkey")
    assert [finding.level for finding in check(rig.pipeline(), restarting=True)] == ["warning", "warning"]
    done = rig.cdc("check", "--json")
    [failing, finding] = json.loads(done.stdout)["findings"]
    assert (done.returncode, finding["level"], finding["at"]) == (1, "error", ["connectors", "store", "tables", 1])
    assert "failing now" in failing["problem"]


@pytest.mark.parametrize(
    ("withdrawn", "fix"),
    [
        ("REVOKE SELECT ON sales.items FROM {}", 'GRANT SELECT ON "sales"."items" TO {};'),
        ("REVOKE USAGE ON SCHEMA sales FROM {}", 'GRANT USAGE ON SCHEMA "sales" TO {};'),
        ("ALTER ROLE {} NOREPLICATION", "ALTER ROLE {} REPLICATION;"),
        ("ALTER TABLE sales.items ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY", "ALTER ROLE {} BYPASSRLS;"),
    ],
    ids=["SELECT", "USAGE", "REPLICATION", "row-level security"],
)
def test_missing_privilege(rig, as_role, refusal, withdrawn, fix):
    role = as_role()
    rig.sql(f"""
        CREATE SCHEMA sales; CREATE TABLE sales.items (id int PRIMARY KEY); ALTER TABLE sales.items OWNER TO {role};
        GRANT USAGE ON SCHEMA sales TO {role}; GRANT CREATE ON DATABASE {rig.name} TO {role}; {withdrawn.format(role)}
    """)
    rig.configure(["sales.items"])
    assert fix.format(role) in refusal()


def relay_as_a_pooler(client, address):
    """Passes all on, but for the process id that Postgres announces, which a pooler invents."""
    with client, socket.create_connection(address) as server, suppress(OSError):
        pending = b""
        while True:
            source = select.select([client, server], [], [])[0][0]
            if not (data := source.recv(65536)):
                return
            if source is client:
                server.sendall(data)
                continue
            pending += data
            while len(pending) >= 5 and len(pending) >= (size := 1 + int.from_bytes(pending[1:5])):
                message, pending = pending[:size], pending[size:]
                client.sendall(message[:5] + b"\0\0\0\1" + message[9:] if message.startswith(b"K") else message)


def test_pooler_is_named_as_the_cause(shop, refusal, silent_server):
    real = conninfo_to_dict(shop.url)

    def serve():
        for _ in ("check", "run"):
            relay_as_a_pooler(silent_server.accept()[0], (real["host"], int(real["port"])))

    threading.Thread(target=serve, daemon=True).start()
    port = silent_server.getsockname()[1]
    shop.environment["DATABASE_URL"] = make_conninfo(shop.url, port=port, sslmode="disable", gssencmode="disable")
    assert "leads to a connection pooler" in refusal()
