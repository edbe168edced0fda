"""The alert rules, by Prometheus's own promtool."""

import json
import re
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from cdc.connector import FailingWrites
from cdc.health.probes import InstanceHealth, LoopHealth, ProcessHealth
from cdc.web.metrics import render
from tests.support.tools import promtool
from tests.web.samples import large_look

ROOT = Path(__file__).parents[2]
FILE = ROOT / "config/alerts.yml"
RULES = {rule["alert"]: rule for rule in YAML(typ="safe", pure=True).load(FILE)["groups"][0]["rules"]}

VIEW = 'sink="search",view="items"'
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
    "HeadraceNoReader": (
        {'cdc_connector_reading{connector="store"}': "0x30"},
        {'cdc_connector_reading{connector="store"}': "1x27 0x3"},
        {"connector": "store"},
        "Nothing reads store of shop.",
    ),
    "HeadraceSlotGrowing": (
        {f'cdc_connector_held_bytes{{connector="store",instance="{copy}"}}': "6e9x30" for copy in "ab"},
        {'cdc_connector_held_bytes{connector="store"}': "4e9x30"},
        {"connector": "store"},
        "Postgres holds 6GB of WAL for store of shop.",
    ),
    "HeadraceReaderLagging": (
        {'cdc_connector_lag_seconds{connector="store"}': "90x30"},
        {'cdc_connector_lag_seconds{connector="store"}': "59x30"},
        {"connector": "store"},
        "The reader of store of shop is 1m 30s behind.",
    ),
    "HeadraceViewLagging": (
        {f"cdc_view_lag_seconds{{{VIEW}}}": "90x30", f"cdc_view_rebuilding{{{VIEW}}}": "0x30"},
        {f"cdc_view_lag_seconds{{{VIEW}}}": "90x30", f"cdc_view_rebuilding{{{VIEW}}}": "1x30"},
        {"sink": "search", "view": "items"},
        "search.items of shop is 1m 30s behind.",
    ),
    "HeadraceViewStuck": (
        *(
            {
                f"cdc_view_records_total{{{VIEW}}}": passed,
                f"cdc_view_rebuilding{{{VIEW}}}": "1x30",
                f"cdc_view_lag_records{{{VIEW}}}": "500x30",
                f"cdc_view_set_up{{{VIEW}}}": "1x30",
            }
            for passed in ("7x30", "7+1x30")
        ),
        {"sink": "search", "view": "items"},
        "search.items of shop is not being filled.",
    ),
    "HeadraceViewStopped": (
        {f"cdc_view_problem{{{VIEW}}}": "1x30"},
        {f"cdc_view_problem{{{VIEW}}}": "0x27 1x3"},
        {"sink": "search", "view": "items"},
        "search.items of shop is stopped, unreachable or in need of a rebuild.",
    ),
    "HeadraceWorkerStopped": (
        {'cdc_loop_state{loop="search.items",state="stopped"}': "1x30"},
        {'cdc_loop_state{loop="search.items",state="standby"}': "1x30"},
        {"loop": "search.items", "state": "stopped"},
        "A worker of shop has stopped search.items.",
    ),
    "HeadraceTableStopped": (
        {'cdc_table_problem{table="public.items"}': "1x30"},
        {'cdc_table_problem{table="public.items"}': "0x30"},
        {"table": "public.items"},
        "public.items of shop cannot be captured as it is.",
    ),
    "HeadraceDeadLetters": (
        {f'cdc_view_dead_letters{{topic="t",{VIEW}}}': "2x30", 'cdc_table_dead_letters{topic="t"}': "0x30"},
        {f'cdc_view_dead_letters{{topic="t",{VIEW}}}': "2x20 0x10", 'cdc_table_dead_letters{topic="t"}': "0x30"},
        {"topic": "t", "sink": "search", "view": "items"},
        "2 of the rows of t could not be written. `cdc dlq list` shows why.",
    ),
    "HeadraceSourceNeedsAttention": (
        {'cdc_connector_problem{connector="spend"}': "1x30"},
        {'cdc_connector_problem{connector="spend"}': "0x20 1x10"},
        {"connector": "spend"},
        "spend of shop needs attention. A stream may be waiting for its rebuild.",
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
        "The watermark of spend of shop is 2h 0m 0s behind its newest event.",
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
    "HeadraceStreamNotCheckpointing": (
        {'cdc_stream_checkpoint_timestamp_seconds{stream="spend"}': "0x30"},
        {'cdc_stream_checkpoint_timestamp_seconds{stream="spend"}': "0+60x30"},
        {"stream": "spend"},
        "spend of shop has completed no checkpoint for 30m 0s.",
    ),
}


def rule_test(alert, series, expected):
    listed = [{"series": name.replace("{", '{pipeline="shop",'), "values": values} for name, values in series.items()]
    check = {"eval_time": "30m", "alertname": alert, "exp_alerts": expected}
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
    report.status.connectors[0].failing_writes = [FailingWrites("public.t000", "It has no key.", "ALTER it;")]
    health = InstanceHealth([ProcessHealth("store", 0, [LoopHealth("store", "working", 0)])])
    return set(re.findall(r"^cdc_\w+", render(report, health).decode(), re.MULTILINE))


def test_alerts_use_metrics_that_exist_and_link_to_sections_that_exist():
    headings = re.findall(r"^## (.*)", (ROOT / "docs/operations/runbook.md").read_text(), re.MULTILINE)
    sections = {f"docs/operations/runbook.md#{heading.lower().replace(' ', '-')}" for heading in headings}
    for rule in RULES.values():
        assert set(re.findall(r"cdc_\w+", rule["expr"])) <= served_metrics()
        assert rule["annotations"]["runbook"] in sections


def test_manual_lists_every_metric_and_no_other():
    assert set(re.findall(r"`(cdc_\w+)`", (ROOT / "docs/operations/monitoring.md").read_text())) == served_metrics()
