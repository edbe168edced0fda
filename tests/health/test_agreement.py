"""Breaks one step of the way, and writes a row. Every signal must agree with `cdc wait`, name the step, and recover.

Each seed draws one fault. `CDC_TEST_FIRST_SEED=17 CDC_TEST_SEEDS=1` repeats one.
"""

import json
import os
import random
import re
from contextlib import closing
from pathlib import Path

import pytest

from cdc.dev.servers import KafkaBroker, Postgres, Redis
from chaos.network import Network
from tests.health.faults import FAULTS, Shop, status_of
from tests.support.tools import promtool
from tests.support.waiting import eventually

FIRST_SEED = int(os.environ.get("CDC_TEST_FIRST_SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("CDC_TEST_SEEDS", 3)))
QUICK = [name for name, fault in FAULTS.items() if not fault.slow]
ALERTS = Path(__file__).parents[2] / "config/alerts.yml"


@pytest.fixture
def network():
    with closing(Network()) as network:
        yield network


@pytest.mark.timeout(120 + 60 * len(SEEDS))
def test_signals_agree_with_wait_on_a_random_fault(network, make_rig, own_server):
    shop = Shop(make_rig(own_server(Postgres), own_server(Redis)), network)
    shop.rig.wait()
    assert (
        eventually(lambda: (verdict := shop.site.report()["status"]["verdict"]) != "starting" and verdict) == "healthy"
    )
    assert_agreement(shop, [random.Random(seed).choice(QUICK) for seed in SEEDS])


@pytest.mark.extended
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "names", [QUICK, ["reader_is_frozen", "transform_hangs", "redis_hangs"]], ids=["quick", "silent"]
)
def test_signals_agree_with_wait_on_each_fault(network, make_rig, own_server, names):
    shop = Shop(make_rig(own_server(Postgres), own_server(Redis)), network)
    assert_agreement(shop, random.Random(FIRST_SEED).sample(names, len(names)))


@pytest.mark.extended
@pytest.mark.timeout(600)
def test_signals_agree_with_wait_while_kafka_is_down(network, make_rig, own_server):
    kafka = own_server(KafkaBroker)
    assert_agreement(Shop(make_rig(own_server(Postgres), own_server(Redis), kafka), network, kafka), ["kafka_is_down"])


@pytest.mark.extended
@pytest.mark.timeout(900)
def test_signals_agree_with_wait_on_a_stream(network, make_rig, own_server):
    shop = Shop(make_rig(own_server(Postgres), own_server(Redis)), network, with_stream=True)
    shop.rig.set_keys(flink={"checkpoint": "2m"})  # for this look alone, so that only unread changes count
    stream = shop.rig.pipeline().streams["numbers"]

    def figures():
        return stream.status().stream

    shop.rig.set_keys(flink={})
    assert_agreement(shop, ["postgres_is_cut_off"])
    eventually(lambda: figures().delay_seconds == 0)
    shop.write(note="seven")
    eventually(lambda: (now := figures()).lag == 0 and now.delay_seconds > 15)  # the row waits for Flink
    assert_agreement(shop, ["flink_job_keeps_restarting"], starts_well=False)

    eventually(lambda: figures().delay_seconds == 0)
    shop.running.stop()
    shop.write()
    shop.rig.start("store")
    eventually(lambda: (now := figures()).lag and now.delay_seconds > 1)  # and this one for the gate


def assert_agreement(shop, names, starts_well=True):
    alerts = [alert_test(assert_all_well(shop), "", 0)] if starts_well else []
    for name in names:
        print("The fault is", name)
        fault = FAULTS[name]
        with fault.lasting(shop):
            shop.write()
            scrape = assert_named_everywhere(shop, fault)
        firing = ',alertname="HeadraceDeadLetters"' if fault.state == "incomplete" else f',step="{fault.step}"'
        alerts += [alert_test(scrape, firing, 1), alert_test(assert_all_well(shop), "", 0)]
    tests = shop.rig.file.with_name("alerts.yml")
    tests.write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": alerts}))
    promtool("test", "rules", tests)


def assert_all_well(shop):
    rig, site = shop.rig, shop.site
    until(lambda: site.report()["status"], lambda status: status["verdict"] == "healthy", 240)
    rig.wait()
    shop.assert_views_equal_table()
    until(lambda: status_of(rig), lambda found: found[0] == 0 and found[1]["ok"] and not found[1]["causes"])
    until(lambda: site.get("/readyz?strict")[:2], lambda answer: answer == (200, "ready\n"))
    return site.scrape(lambda metric: metric("cdc_healthy") == metric("cdc_ready") == 1)


def assert_named_everywhere(shop, fault):
    rig, site = shop.rig, shop.site

    def names_it(status):
        healths = {f"{view['sink']}.{view['name']}": view["health"] for view in status["views"]}
        return status["verdict"] == "attention" and all(
            (health["state"], health["step"]) == (fault.state, fault.step)
            and re.search(fault.reason, health["problem"])
            if label in fault.views
            else health["state"] == "current"
            for label, health in healths.items()
        )

    until(lambda: site.report()["status"], names_it, 180 if fault.slow else 60)
    until(lambda: status_of(rig), lambda found: found[0] == 1 and not found[1]["ok"] and names_it(found[1]))

    listed = re.compile(rf"^{fault.step} \S+: {fault.state}$", re.MULTILINE)
    is_ready = fault.state == "incomplete"  # or one row could block the deploy that mends it
    until(lambda: site.get("/readyz"), lambda it: listed.search(it.text) and it.status == (200 if is_ready else 503))
    assert site.get("/readyz?strict").status == 503

    def is_in(metric):
        shown = metric.text.count(f'state="{fault.state}",step="{fault.step}"')
        return (metric("cdc_healthy"), metric("cdc_ready")) == (0, is_ready) and shown >= 2  # its cause, and a view

    scrape = site.scrape(is_in)

    gives_up = fault.state == "failing"  # what needs a person must end a wait that has no time-out
    done = rig.cdc("wait", *["--timeout", "1"] * gives_up)
    assert (done.returncode, "Gave up" in done.stderr) == (1, gives_up), done.stderr
    assert re.search(fault.told or fault.reason, done.stderr)
    return scrape


def until(look, is_right, timeout=60):
    """Works like `eventually`, and shows what it saw last."""
    seen = []
    try:
        eventually(lambda: seen.append(look()) or is_right(seen[-1]), timeout, longest_pause=1)
    except AssertionError:
        pytest.fail(f"It stayed at {seen[-1:]}")


def alert_test(scrape, labels, fires):
    """Prometheus finds this scrape for ten minutes."""
    samples = [line.rsplit(" ", 1) for line in scrape.text.splitlines() if not line.startswith("#")]
    series = [
        {"series": name, "values": f"{float(value):f}x10"} for name, value in [*samples, ('up{job="headrace"}', 1)]
    ]
    question = f'max(ALERTS{{alertstate="firing"{labels}}}) or vector(0)'
    check = {"expr": question, "eval_time": "10m", "exp_samples": [{"labels": "{}", "value": fires}]}
    return {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
