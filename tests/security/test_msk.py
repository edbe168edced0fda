"""`aws_iam` under `kafka`. No server is touched."""

import sys

import pytest
from confluent_kafka import KafkaError

from cdc.config.settings import KafkaSettings
from cdc.errors import ConfigError, FatalError
from cdc.kafka.clients import fatal_error
from cdc.operations.check import survey_brokers
from tests.support.aws_keys import use_dummy_keys

IAM = {"aws_iam": {"region": "eu-west-1"}}


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    use_dummy_keys(monkeypatch)


@pytest.mark.parametrize(
    ("broker", "region"),
    [
        ("b-1.shop.abc123.c2.kafka.eu-west-1.amazonaws.com:9098", "eu-west-1"),
        ("boot-abc123.c1.kafka-serverless.us-gov-west-1.amazonaws.com:9098", "us-gov-west-1"),
        ("b-1.shop.abc123.c2.kafka.cn-north-1.amazonaws.com.cn:9098", "cn-north-1"),
    ],
)
def test_region_is_read_from_the_brokers(broker, region):
    assert KafkaSettings(brokers=broker, aws_iam=True).aws_region == region
    assert KafkaSettings(brokers=broker).aws_region is None


@pytest.mark.parametrize(
    ("kafka", "keys_on_top", "message"),
    [
        ({"aws_iam": True}, {}, "kafka.aws_iam: `brokers` does not tell the region"),
        ({"aws_iam": {"regoin": "x"}}, {}, "kafka.aws_iam.regoin: unknown key. Did you mean 'region'"),
        (IAM | {"properties": {"sasl.username": "me"}}, {}, "sasl.username: `aws_iam` sets the protocol and the login"),
        (IAM, {"streams": {"all": {"from": "items"}}}, "kafka.aws_iam: streams cannot log in with IAM"),
    ],
)
def test_mistakes_are_named(offline_rig, kafka, keys_on_top, message):
    offline_rig.configure(["items"], kafka=kafka)
    offline_rig.set_keys(**keys_on_top)
    with pytest.raises(ConfigError, match=message):
        offline_rig.pipeline()


def test_missing_credentials_and_a_missing_extra_are_told(offline_rig, monkeypatch):
    def told():
        [finding] = survey_brokers(offline_rig.pipeline())[1]
        return str(finding)

    offline_rig.configure(["items"], kafka=IAM)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "no AWS credentials were found" in told()
    monkeypatch.setenv("AWS_PROFILE", "nobody")
    assert "(nobody) could not be found" in told()
    monkeypatch.setitem(sys.modules, "aws_msk_iam_sasl_signer.MSKAuthTokenProvider", None)
    assert "`aws` extra" in told()


def test_only_a_login_that_cannot_succeed_later_is_fatal():
    def outcome(text):
        return fatal_error(KafkaError(KafkaError._AUTHENTICATION, text), KafkaSettings(brokers="127.0.0.1:1", **IAM))

    assert isinstance(outcome("SASL authentication error: [c4c1]: Access denied"), FatalError)
    assert outcome("SASL authentication error: [c4c1]: Too many connects") is None
    assert outcome("Failed to acquire SASL OAUTHBEARER token: OAuth callback raised exception") is None
