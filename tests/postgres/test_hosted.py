"""Neon, Amazon RDS, Patroni, and servers on which a DBA has revoked what every role has by default."""

import os
from contextlib import closing
from datetime import UTC, datetime

import pytest
from psycopg.conninfo import make_conninfo
from structlog.testing import capture_logs

from cdc.dev.servers import Postgres
from cdc.errors import ConfigError, FatalError, TransientError
from cdc_postgres import connection
from cdc_postgres.connection import connect
from cdc_postgres.reader import session
from tests.postgres.hosted import front, is_rds_token
from tests.postgres.streaming import drop_slot, streaming
from tests.support.waiting import eventually

ITEMS = "CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (1)"
REGION, SECRET = "eu-west-1", "dummy-secret"


def connector(rig):
    return rig.pipeline().connectors["store"]


def findings(rig):
    return connector(rig).check((), ()).findings


def test_neon_is_captured_unless_by_its_pooler(rig, monkeypatch):
    """Its proxy invents the process id on both of its endpoints."""
    monkeypatch.setattr(session, "SENDER_CHECK_SECONDS", 0)
    rig.sql(f"ALTER DATABASE {rig.name} SET neon.timeline_id = 'de200bd42b49cc1814412c7e592dd6e9'")
    with front(rig.url, pid=-7) as port:
        direct = make_conninfo(rig.url, host="ep-a-1.neon.test", hostaddr="127.0.0.1", port=port, gssencmode="disable")
        rig.environment["DATABASE_URL"] = direct
        with closing(streaming(rig, ITEMS)):
            rig.sql("INSERT INTO items VALUES (2)")
            rig.assert_topic_equals_table("items")
        for pooled in ({"host": "ep-a-1-pooler.neon.test"}, {"options": "endpoint=ep-a-1-pooler"}):
            rig.environment["DATABASE_URL"] = make_conninfo(direct, **pooled)
            assert "Take -pooler out" in str(*findings(rig))


@pytest.fixture
def aws(monkeypatch):
    """Dummy credentials, and nowhere else to look for any."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    files = dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"], os.devnull)
    keys = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_EC2_METADATA_DISABLED": "true"}
    for name, value in (files | keys).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(connection, "_rds_clients", {})


def test_each_connection_to_rds_gets_a_token_of_its_own(rig, aws, monkeypatch):
    tokens, for_replication = [], []

    def refusal(startup, token):
        tokens.append(token)
        allowed = for_replication or "replication" not in startup
        if not (allowed and is_rds_token(token, f"127.0.0.1:{port}", startup["user"], REGION, SECRET)):
            return f'PAM authentication failed for user "{startup["user"]}"'
        return None

    with front(rig.url, refusal) as port:
        rig.environment["DATABASE_URL"] = f"postgresql://postgres@127.0.0.1:{port}/{rig.name}"
        rig.sql(ITEMS)
        rig.configure(["items"], aws_iam={"region": "us-east-1"})
        with pytest.raises(FatalError, match="rds-db:connect") as refused:
            connect(connector(rig).scope)
        assert "X-Amz" not in str(refused.value)

        rig.configure(["items"], aws_iam={"region": REGION})
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        with pytest.raises(TransientError, match="Cannot get AWS credentials"):
            connect(connector(rig).scope)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
        assert "rds.iam_auth_for_replication" in str(*findings(rig))

        for_replication.append(True)
        with closing(rig.start()):
            rig.assert_topic_equals_table("items")
        earlier = set(tokens)
        eventually(lambda: not any(f"{datetime.now(UTC):%Y%m%dT%H%M%S}" in token for token in earlier))
        connect(connector(rig).scope).close()
        assert tokens[-1] not in earlier


def test_region_is_that_of_the_host_and_what_cannot_take_a_token_is_refused(offline_rig):
    def settings(url):
        offline_rig.environment["DATABASE_URL"] = f"postgresql://{url}"
        offline_rig.configure(["items"], aws_iam=True)
        return connector(offline_rig).scope.settings

    host = "shop.cluster-c9akciq32.eu-west-1.rds.amazonaws.com"
    assert settings(f"me@{host}/shop").aws_region == REGION
    assert settings("me@shop.c9akciq32.rds.cn-north-1.amazonaws.com.cn/shop").aws_region == "cn-north-1"
    for url, cause in {
        "me@db.internal/shop": "does not tell the region",
        f"me:secret@{host}/shop": "takes the place of a password",
        f"{host}/shop": "one host and the user",
        f"me@{host},{host}/shop": "one host and the user",
        f"me@{host}/shop?sslmode=disable": "only over TLS",
    }.items():
        with pytest.raises(ConfigError, match=cause):
            settings(url)


def test_patronis_setting_is_named_before_the_slot_is_made_and_when_it_is_gone(make_rig, own_server):
    rig = make_rig(own_server(Postgres))  # or every other test would see Patroni too
    setting = f"ignore_slots: [{{name: {rig.slot}, type: logical}}]"
    streaming(rig, ITEMS).stop()
    with rig.connect(application_name="Patroni heartbeat", autocommit=True), capture_logs() as logged:
        assert not findings(rig)
        drop_slot(rig)
        [finding] = findings(rig)
        assert (finding.level, setting in finding.remedy) == ("warning", True)
        rig.start()
        rig.wait()
    assert any(setting in entry.get("remedy", "") for entry in logged)


def test_revoked_functions_are_named_and_the_grants_are_enough(rig):
    role = rig.name
    rig.sql(f"{ITEMS}; CREATE ROLE {role} LOGIN REPLICATION PASSWORD 'x'; GRANT SELECT ON items TO {role}")
    try:
        rig.sql("CREATE PUBLICATION theirs FOR TABLE items")
        revoked = "SELECT oid::regprocedure::text FROM pg_proc WHERE proname ~ '^pg_(logical_emit|try_advisory_lock$)'"
        rig.sql(";".join(f"REVOKE EXECUTE ON FUNCTION {name} FROM PUBLIC" for (name,) in rig.sql(revoked)))
        rig.environment["DATABASE_URL"] = make_conninfo(rig.url, user=role, password="x")
        rig.configure(["items"], publication="theirs")
        [finding] = findings(rig)
        assert "may not call pg_logical_emit_message, pg_try_advisory_lock, which" in finding.problem
        rig.sql(finding.sql)
        assert not findings(rig)
        with closing(rig.start()):
            rig.assert_topic_equals_table("items")
    finally:
        rig.sql(f"DROP OWNED BY {role}; DROP ROLE {role}")
