"""Security settings that meet a server which has none."""

import json
import socket
import time
from types import SimpleNamespace

import pytest
from confluent_kafka import KafkaError, KafkaException
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from cdc.config.settings import KafkaSettings
from cdc.errors import FatalError, TransientError
from cdc.kafka import clients
from cdc.kafka.clients import Kafka
from cdc.operations.check import check


def findings(rig, **keys):
    rig.sql("CREATE TABLE items (id int PRIMARY KEY)")
    rig.configure(["items"], search={"items": {"from": "items"}}, **keys)
    document = json.loads(rig.file.read_text())
    document["sinks"]["search"] |= keys
    rig.file.write_text(json.dumps(document))
    return check(rig.pipeline())


def test_tls_never_falls_back_to_a_plain_connection(rig):
    rig.environment["ELASTICSEARCH_URL"] = rig.addresses["ELASTICSEARCH_URL"].replace("http", "https")
    told = {finding.at[1]: finding.problem for finding in findings(rig, tls={})}
    assert told.keys() == {"store", "search"}
    assert all(problem.endswith("does not speak TLS.") for problem in told.values())


def test_search_server_that_ignores_the_login_lacks_no_privilege(rig):
    rig.environment["ELASTICSEARCH_URL"] = rig.addresses["ELASTICSEARCH_URL"].replace("//", "//me:p%40ss@")
    assert findings(rig) == []


def test_tls_trouble_on_a_standby_does_not_end_the_wait_for_the_primary(rig):
    with socket.socket() as away:
        away.bind(("127.0.0.1", 0))  # and does not listen
        ports = f"{away.getsockname()[1]},{conninfo_to_dict(rig.url)['port']}"
        rig.environment["DATABASE_URL"] = make_conninfo(rig.url, host="127.0.0.1,127.0.0.1", port=ports)
        rig.configure(["items"], tls={})
        with pytest.raises(TransientError, match="Cannot reach"):
            rig.pipeline().connectors["store"].open()


@pytest.mark.parametrize(("age", "kind"), [(0, FatalError), (3600, TransientError)])
def test_only_a_recent_tls_error_explains_a_silent_kafka(monkeypatch, age, kind):
    kafka, now = Kafka(KafkaSettings(brokers="127.0.0.1:1"), "shop"), time.monotonic()
    kafka._on_error(KafkaError(KafkaError._SSL, "certificate verify failed"))
    monkeypatch.setattr(clients, "time", SimpleNamespace(monotonic=lambda: now + age))
    with pytest.raises(kind), kafka.errors():
        raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
