"""The alert rules, by Prometheus's own promtool."""

import json
import re
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from cdc.connector import FailingWrites
from cdc.health.figures import Verification
from cdc.health.model import assess
from cdc.health.probes import InstanceHealth, LoopHealth, ProcessHealth
from cdc.kafka.verification import Findings
from cdc.web.metrics import render
from tests.support.tools import promtool
from tests.web.samples import large_look

ROOT = Path(__file__).parents[2]
FILE = ROOT / "config/alerts.yml"
RULES = {rule["alert"]: rule for rule in YAML(typ="safe", pure=True).load(FILE)["groups"][0]["rules"]}

VIEW = 'sink="search",view="items"'


def cause(step, at, state, near_step, near_state, summary):
    """The case of a rule about one kind of cause, which two instances report."""

    def series(step, state, instance="a"):
        return f'cdc_cause{{step="{step}",at="{at}",state="{state}",instance="{instance}"}}'

    near_misses = {series(near_step, near_state): "1x30", series(step, state): "_x27 1x3"}
    return {series(step, state, each): "1x30" for each in "ab"}, near_misses, {"step": step, "at": at}, summary


WHY = "`cdc status` says why."
# For each alert: series that raise it, series that come close and must not, its labels and its summary.
CASES = {
    "HeadraceDown": ({'up{job="headrace"}': "1x9 0x20"}, {'up{job="headrace"}': "1x28 0 0"}, {"job": "headrace"}, None),
    "HeadraceSourceWritesFailing": (
        {'cdc_table_writes_failing{table="public.items",statement="ALTER it;"}': "1x30"},
        {'cdc_table_writes_failing{table="public.items",statement="ALTER it;"}': "_x30 1"},
        {"table": "public.items", "statement": "ALTER it;"},
        "Your application's UPDATE and DELETE on public.items are failing now. This statement ends it: ALTER it;",
    ),
    "HeadraceStalled": (
        {'cdc_loop_state{loop="store",state="stalled"}': "1x30"},
        {'cdc_loop_state{loop="store",state="stalled"}': "0x30", 'cdc_loop_state{state="retrying"}': "1x30"},
        {"loop": "store", "state": "stalled"},
        "store of shop is stalled.",
    ),
    "HeadraceCrashing": (
        {'cdc_process_restarts_total{component="cache"}': "0+1x30"},
        {'cdc_process_restarts_total{component="cache"}': "50x25 51x5"},
        {"component": "cache"},
        "The process cache of shop keeps crashing.",
    ),
    "HeadraceRetrying": (
        {'cdc_loop_retries_total{loop="store"}': "0+1x30"},
        {'cdc_loop_retries_total{loop="store"}': "0x27 9x3"},
        {"loop": "store"},
        "store of shop keeps retrying.",
    ),
    "HeadraceBlind": (
        {'cdc_sample_ok{component="store",part="log"}': "0x30"},
        {'cdc_sample_ok{instance="a"}': "0x30", 'cdc_sample_ok{instance="b"}': "1x30"},
        {"component": "store", "part": "log"},
        "No instance can measure store of shop, so its other alerts cannot fire.",
    ),
    "HeadraceNoReader": cause(
        "reader", "store", "failing", "source", "failing", "No reader of store of shop is working."
    ),
    "HeadraceSlotGrowing": (
        {f'cdc_connector_held_bytes{{connector="store",instance="{copy}"}}': "6e9x30" for copy in "ab"},
        {'cdc_connector_held_bytes{connector="store"}': "4e9x30"},
        {"connector": "store"},
        "Postgres holds 6GB of WAL for store of shop.",
    ),
    "HeadraceReaderLagging": cause(
        "reader", "store", "delayed", "view", "delayed", "The reader of store of shop has a delay of over a minute."
    ),
    "HeadraceViewLagging": cause(
        "view",
        "search.items",
        "delayed",
        "view",
        "rebuilding",
        "search.items of shop has a delay of over a minute, or its filling stands still.",
    ),
    "HeadraceViewStuck": cause(
        "view",
        "search.items",
        "starting",
        "view",
        "filling",
        "The view search.items of shop has yet to start. `cdc status` says what it waits for.",
    ),
    "HeadraceViewStopped": cause(
        "store", "search", "failing", "topic", "stopped", f"The store search of shop is not being written. {WHY}"
    ),
    "HeadraceNotCurrent": (
        {'cdc_healthy{instance="a"}': "0x90", 'cdc_healthy{instance="b"}': "1x90"},
        {'cdc_healthy{instance="a"}': "0x50 1 0x40"},
        {},
        "Some view of shop has not been current for an hour.",
    ),
    "HeadraceWorkerStopped": (
        {'cdc_loop_state{loop="search.items",state="stopped"}': "1x30"},
        {'cdc_loop_state{loop="search.items",state="standby"}': "1x30"},
        {"loop": "search.items", "state": "stopped"},
        "A worker of shop has stopped search.items.",
    ),
    "HeadraceTableStopped": cause(
        "stream", "spend", "stopped", "topic", "refreshing", f"No change of shop gets past spend. {WHY}"
    ),
    "HeadraceDeadLetters": (
        {f'cdc_view_dead_letters{{topic="t",{VIEW}}}': "2x30", 'cdc_table_dead_letters{topic="t"}': "0x30"},
        {f'cdc_view_dead_letters{{topic="t",{VIEW}}}': "2x20 0x10", 'cdc_table_dead_letters{topic="t"}': "0x30"},
        {"topic": "t", "sink": "search", "view": "items"},
        "2 of the rows of t could not be written. `cdc dlq list` shows why.",
    ),
    "HeadraceDrift": (
        {f'cdc_view_drift_items{{{VIEW},instance="{copy}"}}': "3x30" for copy in "ab"},
        {f"cdc_view_drift_items{{{VIEW}}}": "3x20 0x10", f"cdc_view_unjudged_items{{{VIEW}}}": "3x30"},
        {"sink": "search", "view": "items"},
        "3 of the items of search.items of shop differ from the source.",
    ),
    "HeadraceNotVerified": (
        {f'cdc_view_verify_overdue{{{VIEW},instance="{copy}"}}': "1x30" for copy in "ab"},
        {f"cdc_view_verify_overdue{{{VIEW}}}": "1x20 0x10"},
        {"sink": "search", "view": "items"},
        f"search.items of shop has not been proved equal for too long. {WHY}",
    ),
    "HeadraceSourceNeedsAttention": cause(
        "source", "store", "failing", "source", "unknown", f"The source of store of shop cannot be read. {WHY}"
    ),
    "HeadraceStreamHeldBack": (
        *(
            {
                'cdc_stream_newest_event_timestamp_seconds{stream="spend"}': "9000x30",
                'cdc_stream_watermark_timestamp_seconds{stream="spend"}': watermark,
            }
            for watermark in ("1800x30", "8820x30")
        ),
        {"stream": "spend"},
        "The watermark of spend of shop is 2h 0m 0s older than its newest event.",
    ),
    "HeadraceStreamLateEvents": (
        {f'cdc_stream_events_total{{stream="spend",outcome="late",instance="{copy}"}}': "7x25 8x5" for copy in "ab"},
        {
            'cdc_stream_events_total{stream="spend",outcome="late"}': "0x5 7x25",
            'cdc_stream_events_total{stream="rebuilt",outcome="late"}': "7x25 0x5",
            'cdc_stream_events_total{stream="spend",outcome="counted"}': "0+9x30",
        },
        {"stream": "spend"},
        "Events came too late for spend of shop, and its results lack them.",
    ),
    "HeadraceStreamNotCheckpointing": cause(
        "stream",
        "spend",
        "delayed",
        "stream",
        "filling",
        "spend of shop has a delay of over a minute: Flink is slow, or completes no checkpoint.",
    ),
}


def rule_test(alert, series, expected):
    listed = [{"series": name.replace("{", '{pipeline="shop",'), "values": values} for name, values in series.items()]
    check = {"eval_time": "90m" if alert == "HeadraceNotCurrent" else "30m", "alertname": alert, "exp_alerts": expected}
    return {"interval": "1m", "input_series": listed, "alert_rule_test": [check]}


@pytest.mark.servers
def test_each_alert_fires_once_on_its_trouble_and_not_on_a_near_miss(tmp_path):
    assert CASES.keys() == RULES.keys()
    tests = []
    for alert, (trouble, near_miss, labels, summary) in CASES.items():
        rule = RULES[alert]
        annotations = {**rule["annotations"], "summary": summary or rule["annotations"]["summary"]}
        fired = {"exp_labels": {"pipeline": "shop", **labels, **rule["labels"]}, "exp_annotations": annotations}
        tests += [rule_test(alert, trouble, [fired]), rule_test(alert, near_miss, [])]
    (tmp_path / "tests.yml").write_text(json.dumps({"rule_files": [str(FILE)], "tests": tests}))
    promtool("check", "rules", FILE)
    promtool("test", "rules", tmp_path / "tests.yml")


def served_metrics():
    """The names in the scrape of a pipeline that has every figure."""
    report = large_look(3)
    report.reader_lags["store"], report.status.views[0].applied = 1, 1
    report.status.views[0].set_up = True
    report.status.views[0].verification = Verification("equal", "equal", proved_ms=1, findings=Findings())
    report.status.connectors[0].failing_writes = [FailingWrites("public.t000", "It has no key.", "ALTER it;")]
    health = InstanceHealth([ProcessHealth("store", 0, [LoopHealth("store", "working", 0)])])
    return set(re.findall(r"^cdc_\w+", render(assess(report), health).decode(), re.MULTILINE))


def test_alerts_use_metrics_that_exist_and_link_to_sections_that_exist():
    headings = re.findall(r"^## (.*)", (ROOT / "docs/operations/runbook.md").read_text(), re.MULTILINE)
    sections = {f"docs/operations/runbook.md#{heading.lower().replace(' ', '-')}" for heading in headings}
    for rule in RULES.values():
        assert set(re.findall(r"cdc_\w+", rule["expr"])) <= served_metrics()
        assert rule["annotations"]["runbook"] in sections


def test_manual_lists_every_metric_and_no_other():
    assert set(re.findall(r"`(cdc_\w+)`", (ROOT / "docs/operations/monitoring.md").read_text())) == served_metrics()
