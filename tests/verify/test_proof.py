"""What is said of a view's proof, and when the next round is due. These need no server."""

from datetime import timedelta

import msgspec
import pytest
from msgspec.structs import replace

from cdc import Column, ConfigError, Generation, Origin, Schema, Type
from cdc.config.settings import VerifySettings
from cdc.health.figures import ConnectorStatus, Health, PipelineStatus, StatusReport, ViewStatus
from cdc.health.model import assess
from cdc.health.probes import InstanceHealth, LoopHealth, ProcessHealth
from cdc.health.proof import verification_of
from cdc.health.readiness import Readiness
from cdc.kafka.verification import ComparisonResult, DriftedItem, Findings, RoundState, ViewRecords, Walk
from cdc.rows import KeyText
from cdc.verify.standing import RateLimit, is_comparable, reason_to_give_way, seconds_until_due, verifier_children
from cdc.web.metrics import render
from cdc.web.server import _without_causes
from tests.support.rig import OfflineRig

HOUR = 3_600_000
DRIFT = Findings(missing=1, different=1, examples=(DriftedItem("different", '{"id":7}', ("price",)),))
LIVE = [Generation("g", "items", Origin("t", "id", 0), 0, True, True)]


def result(hour, findings=Findings(), earlier=None, **more):  # noqa: B008
    return ComparisonResult("g", hour * HOUR - 1, hour * HOUR, findings, **more).after(earlier)


def walk(follows, findings=Findings()):  # noqa: B008
    return Walk("g", follows * HOUR, 0, "", False, {}, estimate=100, rows=50, findings=findings)


def told(found, walking=None, generations=LIVE, hour=10):
    records = ViewRecords(found, RoundState(1, walking))
    return verification_of("search.items", records, generations, timedelta(hours=24), hour * HOUR)


@pytest.mark.parametrize(
    ("found", "state", "summary", "proved_hour"),
    [
        (None, "pending", "not yet", None),
        (result(7), "equal", "equal 3 h ago", 7),
        (result(7, repaired=2), "equal", "equal 3 h ago, after 2 repairs", 7),
        (result(7, only_topic=True), "equal", "equal to its topic 3 h ago", 7),
        (result(7, DRIFT, result(5)), "drifted", "2 drifted; equal 5 h ago", 5),
        (result(7, DRIFT, replace(result(5), generation="former")), "drifted", "2 drifted", None),
        (result(7, Findings(too_hot=3)), "unproved", "not proved: 3 too hot to judge", None),
        (result(7, Findings(unwritten=1), result(5)), "unproved", "not proved: 1 unwritten; equal 5 h ago", 5),
        (result(7, problem="Its alias has a filter."), "unproved", "not proved", None),
    ],
)
def test_only_a_comparison_that_judged_every_item_equal_is_a_proof(found, state, summary, proved_hour):
    proof = told(found)
    assert (proof.state, proof.summary, proof.proved_ms) == (state, summary, proved_hour and proved_hour * HOUR)


def test_drift_shows_before_its_round_ends_and_goes_with_its_generation_or_a_later_proof():
    under_way = told(result(5), walk(5, DRIFT))
    assert (under_way.summary, under_way.progress.done) == ("2 drifted so far; equal 5 h ago", 25)
    assert told(result(5, DRIFT), walk(5)).findings == DRIFT  # the next round has yet to come to it
    assert told(result(7), walk(5, DRIFT)).state == "equal"
    assert told(result(7, DRIFT), generations=None).state == "drifted"  # the store is away
    for found in (result(7), result(7, DRIFT)):
        rebuilt = told(found, generations=[replace(LIVE[0], id="next")])
        assert (rebuilt.state, rebuilt.proved_ms, rebuilt.findings) == ("pending", None, None)


def test_proof_is_overdue_after_three_periods_unless_all_that_is_left_is_too_hot():
    assert [told(found, hour=72).overdue for found in (None, result(1))] == [False, False]
    late = [None, result(1), result(79, Findings(unwritten=1), result(1)), result(79, Findings(too_hot=1))]
    assert [told(found, hour=80).overdue for found in late] == [True, True, True, False]
    assert "has not been proved equal for 3 d" in told(None, hour=80).problem
    never_begun = [
        verification_of("a", ViewRecords(), [replace(LIVE[0], created_ms=HOUR)], timedelta(hours=24), hour * HOUR)
        for hour in (72, 80)
    ]
    assert [each.overdue for each in never_begun] == [False, True]


def report_of(*views):
    return StatusReport(PipelineStatus("shop", [], list(views)))


def test_drift_needs_attention_but_keeps_no_deploy_from_going_on_and_its_keys_stay_on_loopback():
    report = report_of(ViewStatus("search", "items", "t", "g", True, 0, verification=told(result(7, DRIFT, result(5)))))
    status = assess(report).status
    assert (status.verdict, status.views[0].health.state) == ("attention", "drifted")
    assert 'different {"id":7} (price)' in status.causes[0].problem
    instance = InstanceHealth([ProcessHealth("search", 0, [LoopHealth("search.items", "working", 0)])])
    assert Readiness().answer(report, instance).ready
    scrape, labels = render(assess(report), instance).decode(), '{pipeline="shop",sink="search",topic="t",view="items"}'
    assert f"cdc_view_drift_items{labels} 2.0" in scrape
    assert f"cdc_view_verified_timestamp_seconds{labels} 18000.0" in scrape
    assert 'cdc_healthy{pipeline="shop"} 0.0' in scrape
    assert '"id":7' not in str(_without_causes(msgspec.to_builtins(status)))


def test_round_is_due_by_its_period_and_at_once_where_a_result_no_longer_holds():
    def hours(found, walking=None, live=("g",), **settings):
        records = ViewRecords(found, RoundState(1, walking))
        return round(seconds_until_due(records, live, VerifySettings(**settings), 10 * HOUR) / 3600)

    assert (hours(result(7)), hours(result(7, DRIFT)), hours(result(7), every="2h")) == (21, 21, 0)
    # `repair` was turned on after the drift was found, or a round has said why it left that.
    assert [hours(result(7, DRIFT, problem=why), repair=True) for why in (None, "Over 5%")] == [0, 21]
    assert hours(None) == hours(result(7), live=["next"]) == hours(result(7), walk(7)) == 0
    assert (hours(result(7), walk(5)), hours(result(7), walk(5, DRIFT))) == (21, 0)
    assert [hours(result(7, DRIFT, by_command=True), repair=each) for each in (False, True)] == [21, 0]


def test_it_gives_way_to_what_lags_and_passes_over_what_is_not_current():
    def view(name, state="current", delay=0):
        return ViewStatus("search", name, "t", lag_seconds=delay, health=Health(state))

    assert reason_to_give_way(report_of(view("a", delay=1), view("b", "stopped", 900))) is None
    assert "search.b" in reason_to_give_way(report_of(view("a"), view("b", "rebuilding", 6)))
    behind = replace(
        report_of(), status=PipelineStatus("shop", [ConnectorStatus("store")], []), reader_lags={"store": 20}
    )
    assert "the reader of store" in reason_to_give_way(behind)
    states = ["current", "incomplete", "drifted", "filling", "rebuilding", "refreshing", "failing", "unknown"]
    passed_over = [not is_comparable(report_of(view("a", each)), "search.a") for each in states]
    assert passed_over == [False] * 3 + [True] * 5


def test_rate_counts_the_time_of_the_work_and_saves_up_no_idle_time():
    now = [0]
    limit = RateLimit(100, lambda: now[0])
    now[0] = 1000
    limit.begin_slice()
    now[0] += 0.5
    limit.spend(200)
    assert limit.owed_seconds == 1.5
    now[0] += 600  # within a step, as in a wait for a barrier
    limit.spend(1000)
    assert limit.owed_seconds == 8


@pytest.mark.parametrize(
    ("kinds", "key", "no_key"),
    [
        (["integer"], b'{"c0":-7}', ["stray", '"7"', "7,", " 7", ""]),
        (["text"], '{"c0":"a:b\\\\ \\"é\\n"}'.encode(), ["\udcff"]),
        (["text", "integer", "label"], b'{"c0":"a:b\\\\","c1":1,"c2":""}', ["a:1", "a:1:b:c", "a\\:1:b", "\\a:1:b"]),
        (["float", "float", "boolean"], b'{"c0":1.5,"c1":"NaN","c2":true}', ["1:2:yes"]),
        (["json", "array"], b'{"c0":{"a":"b"},"c1":[1,2]}', ["{:[]"]),
    ],
)
def test_text_of_a_key_leads_back_to_it(kinds, key, no_key):
    columns = tuple(Column(f"c{number}", Type(kind, kind)) for number, kind in enumerate(kinds))
    text = KeyText(Schema("t", columns, tuple(each.name for each in columns)))
    assert text.key_of(text(key)) == key
    assert [text.key_of(each) for each in no_key] == [None] * len(no_key)


def test_settings_make_no_new_definition_and_only_an_instance_that_reads_a_source_verifies(tmp_path):
    rig = OfflineRig(tmp_path)
    rig.environment["KAFKA_BROKERS"] = "127.0.0.1:1"
    rig.configure(["items"], search={"items": {"from": "items"}})
    without = rig.pipeline()
    assert verifier_children(without, []) == []
    for settings in (None, {"every": "1h", "rate": 5, "repair": True}):
        rig.set_keys(verify=settings)
        assert rig.pipeline().definition == without.definition
        assert [len(verifier_children(rig.pipeline(), only)) for only in ([], ["store"], ["search"])] == [1, 1, 0]
    for settings, words in [({"rate": 0}, "verify.rate"), ({"every": 24}, "with its unit"), ({"evry": "1h"}, "every")]:
        rig.set_keys(verify=settings)
        with pytest.raises(ConfigError, match=words):
            rig.pipeline()
