"""A real broker that takes AWS's tokens as MSK does, and ends a session when its token expires."""

import time
from pathlib import Path

from aws_msk_iam_sasl_signer import MSKAuthTokenProvider

from cdc import packages
from cdc.kafka import clients, topics
from cdc.operations.check import check
from tests.security import manual
from tests.support.aws_keys import SECRET, use_dummy_keys
from tests.support.secured import Authority, SecuredKafka
from tests.support.waiting import eventually

REGION = "eu-west-1"
TOKEN_SECONDS = 10
_OAUTH = "org.apache.kafka.common.security.oauthbearer"


class IamKafka(SecuredKafka):
    def prepare(self):
        listener = "listener.name.sasl_ssl.oauthbearer"
        options = f'region="{REGION}" secret="{SECRET}" unsecuredLoginStringClaim_sub="broker"'
        self.settings |= {
            "sasl.enabled.mechanisms": "OAUTHBEARER",
            f"{listener}.sasl.jaas.config": f"{_OAUTH}.OAuthBearerLoginModule required {options};",
            f"{listener}.sasl.server.callback.handler.class": "IamTokens",
            "connections.max.reauth.ms": 3_600_000,
        }
        command, jars = list(super().prepare()), packages.kafka() / "*"
        source = self.write("IamTokens.java", Path(__file__).with_name("IamTokens.java").read_text())
        self.run([packages.java_home() / "bin" / "javac", "-proc:none", "-cp", jars, source])
        command[command.index(jars)] = f"{jars}:."
        return command


def test_every_client_logs_in_by_iam_and_outlasts_its_token(make_rig, own_server, tmp_path, monkeypatch):
    use_dummy_keys(monkeypatch)
    kafka = own_server(IamKafka, authority=(authority := Authority(tmp_path)))
    rig = make_rig(kafka)
    for resource, prefix, operations in manual.kafka_grants():
        kafka.grant("headrace", resource, prefix.replace("shop", rig.name), operations)
    rig.sql("CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (1)")

    def configure(region):
        login = {"aws_iam": {"region": region}, "properties": {"ssl.ca.location": str(authority.ca)}}
        views = {"items": {"from": "items", "key": "items:{id}"}}
        rig.configure(["items"], cache=views, kafka={"brokers": kafka.sasl_address, **login})
        return rig.pipeline()

    [finding] = check(configure("us-east-1"))
    assert "refused the login by IAM" in finding.problem
    assert check(configure(REGION)) == []
    running = rig.run()
    rig.wait()
    running.close()
    assert rig.keys("items:").keys() == {"1"}

    monkeypatch.setattr(MSKAuthTokenProvider, "DEFAULT_TOKEN_EXPIRY_SECONDS", TOKEN_SECONDS)
    monkeypatch.setattr(clients, "MSK_TOKEN_REUSE_SECONDS", 1)
    idle = rig.pipeline().kafka  # nothing polls its admin client
    assert topics.find(idle, rig.topic("items"))
    rig.start()
    rig.wait()
    all_have_expired = time.monotonic() + TOKEN_SECONDS + 1
    eventually(lambda: time.monotonic() > all_have_expired)
    rig.sql("INSERT INTO items VALUES (2)")
    rig.wait()
    assert rig.keys("items:").keys() == {"1", "2"}
    assert topics.find(idle, rig.topic("items"))
    assert idle.outages == 0
