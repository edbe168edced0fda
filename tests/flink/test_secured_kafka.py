import pytest

from tests.flink.streaming import PAYMENTS, SPEND, configure, pay, windows
from tests.security import manual
from tests.support.secured import Authority, SecuredKafka

PASSWORD = """hunter2 ';"\\é"""


@pytest.mark.usefixtures("jvm")
@pytest.mark.extended
def test_flink_logs_in_over_tls_with_the_least_privileges(make_rig, own_server, tmp_path):
    kafka = own_server(SecuredKafka, authority=Authority(tmp_path))
    rig = make_rig(kafka)
    login = kafka.add_user("headrace", PASSWORD)
    for resource, prefix, operations in manual.kafka_grants():
        kafka.grant("headrace", resource, prefix.replace("shop", rig.name), operations)
    rig.sql(PAYMENTS)
    configure(rig, ["payments"], {"spend": SPEND}, brokers=kafka.sasl_address, properties=login)
    for payments in ([(1, 1, "12:03"), (2, 2, "12:04")], [(1, 4, "12:05"), (1, 0, "12:13")]):
        running = rig.start()
        pay(rig, *payments)
        rig.wait(240)
        running.stop()
    assert windows(rig, "spend") == {(1, "12:00", "12:10"): "5.00", (2, "12:00", "12:10"): "2.00"}
    stored = rig.records(f"{rig.name}.spend._checkpoint")
    assert any(b"stream-exec-sink" in each.value for each in stored)
    assert not any(b"hunter2" in each.value for each in stored)
