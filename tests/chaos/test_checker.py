"""The checker finds each kind of damage, and excuses only what a fault explains."""

import ast
import threading
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from random import Random
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from msgspec.json import encode

import chaos
from cdc.kafka.verification import ComparisonResult, Findings, RoundState, Walk, record_key
from chaos import campaign
from chaos.backpressure import excesses
from chaos.campaign import draw, shuffled
from chaos.checker import readings
from chaos.checker.expected import differences
from chaos.checker.history import Entry, History, Record, Topic
from chaos.checker.presence import Round
from chaos.checker.proofs import ProofChecker
from chaos.checker.stores import NoIndex
from chaos.checker.watcher import Miss, Watcher
from chaos.faults import KINDS, Kind, kinds_named
from chaos.sabotage import SABOTAGES, sabotaged_product
from chaos.usage import Usage, growth
from tests.support.waiting import eventually

JOURNAL = [Entry(1, 10, "c", 7, 100), Entry(2, 11, "u", 7, 200), Entry(3, 12, "d", 7, None)]
CREATE, UPDATE = Record(0, 7, 1, "c", 10, {"rev": 100}), Record(0, 7, 2, "u", 11, {"rev": 200})
DELETE, TOMBSTONE = Record(0, 7, 3, "d", 12), Record(0, 7, 4, None)
READ_FIRST, READ_SECOND = Record(0, 7, 5, "r", 99, {"rev": 100}), Record(0, 7, 5, "r", 99, {"rev": 200})
UNDONE = Record(0, 7, 5, "u", 13, {"rev": 300})


def symptoms(problems):
    return [problem.partition(":")[0] for problem in problems]


def judged(records, had_gap=False, lost_commits=False):
    history = History("items")
    history.learn(JOURNAL)
    problems = [problem for record in records for problem in history.take(record)]
    return symptoms(problems + history.close_round(had_gap, lost_commits))


@pytest.mark.parametrize(
    ("records", "faults", "expected"),
    [
        ([CREATE, UPDATE, DELETE, TOMBSTONE], {}, []),
        ([CREATE, UPDATE, UPDATE, DELETE], {"had_gap": True, "lost_commits": True}, ["doubled"]),
        ([CREATE, UPDATE, DELETE, DELETE], {}, ["doubled"]),
        ([UPDATE, CREATE, DELETE], {"had_gap": True, "lost_commits": True}, ["out of order"]),
        ([CREATE, UPDATE, READ_FIRST, DELETE], {}, ["out of order"]),
        ([CREATE, UPDATE, replace(READ_FIRST, partition=1, rest_of_key="wider"), DELETE], {}, []),
        ([CREATE, DELETE], {}, ["missing"]),
        ([CREATE, DELETE], {"had_gap": True}, []),
        ([CREATE, READ_FIRST, UPDATE, READ_SECOND, DELETE], {}, []),
        ([CREATE, READ_SECOND, DELETE], {}, ["missing"]),
        ([CREATE, READ_FIRST, DELETE], {}, ["missing"]),
        ([CREATE, READ_FIRST], {}, ["missing"] * 2),
        ([CREATE, UPDATE, UNDONE, DELETE], {}, ["never committed"]),
        ([CREATE, UPDATE, UNDONE, DELETE], {"lost_commits": True}, []),
    ],
)
def test_events_are_judged_by_the_journal(records, faults, expected):
    assert judged(records, **faults) == expected


def test_version_must_grow_within_a_partition():
    topic = Topic("items")
    assert topic.take(UPDATE) == topic.take(Record(1, 8, 1, "c", 10, {})) == []
    assert symptoms(topic.take(UPDATE) + topic.take(CREATE)) == ["version went back"] * 2


@pytest.mark.parametrize("found", [{}, {"1": {"n": 2}}, {"1": {"n": 1}, "2": {}}])
def test_missing_different_and_extra_rows_are_wrong(found):
    assert symptoms(differences("items", found, {"1": {"n": 1}})) == ["wrong row"]


def test_row_may_go_back_only_with_its_store():
    class OneRow:
        revs = iter([5, 4, 3, 2, 1])

        def hashes(self, _prefix):
            return {"7": {"rev": next(self.revs)}}

    watcher = Watcher(OneRow(), ["order:"])
    watcher.look("order:")
    watcher.look("order:")
    with watcher.losing_data("cache"):
        watcher.look("order:")
    watcher.look("order:")
    watcher.look("order:")
    assert [(each.from_rev, each.to_rev) for each in watcher.take_sightings().retreats] == [(5, 4), (2, 1)]


def test_watcher_notes_each_row_that_leaves_a_view_unless_its_store_is_losing_data():
    class Index:
        looks = iter([[1, 2], [1], [1, 2], None, [1, 2], [], [2], []])

        def hits(self, _alias, _source):
            if (ids := next(self.looks)) is None:
                raise NoIndex
            return [{"_index": "first", "_source": {"id": id, "rev": 1}} for id in ids]

    watcher = Watcher(Index(), ["chaos-accounts"])
    for number in range(8):
        with watcher.losing_data("search") if number == 5 else nullcontext():
            watcher.look("chaos-accounts")
    sightings = watcher.take_sightings()
    assert [miss.id for miss in sightings.misses] == [2, 1, 2, 2] and sightings.lost_stores == {"search"}


@pytest.mark.parametrize(
    ("view", "id", "faults", "is_wrong"),
    [
        ("order:", 4, {}, True),
        ("order:", 5, {}, False),  # it came during the round
        ("order:", 4, {"deleted": {("orders", 4)}}, False),
        ("order:", 4, {"deleted": {("accounts", 4)}}, True),
        ("order:", 4, {"lost_commits": True}, False),
        ("order:", 4, {"lost_stores": {"cache"}}, False),
        ("order:", 4, {"lost_stores": {"search"}}, True),
        ("order:", 904, {"lost_commits": True, "lost_stores": {"cache"}}, True),
        ("product:", 4, {}, True),
        ("product:", 4, {"shelves": {1}}, False),
        ("spend:", 4, {}, False),
        ("spend:", 904, {}, True),
    ],
)
def test_missed_row_is_wrong_if_postgres_had_it_throughout(view, id, faults, is_wrong):
    played = replace(Round({view: {4, 904}}, set(), {0, 1}, False, set()), **faults)
    assert played.had_throughout(Miss(view, id, "12:00:00")) == is_wrong


def test_kinds_are_chosen_by_name_or_by_group():
    names = [kind.name for kind in kinds_named(["cut", "edits", "migrations"])]
    assert len(names) == 13 and {"cut", "wrong_mapping", "change_key"} <= set(names)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_watcher_that_has_died_fails_the_check():
    watcher = Watcher(None, ["order:"])
    watcher.start()
    with pytest.raises(RuntimeError, match="has died"):
        eventually(lambda: watcher.take_sightings().misses)
    watcher.close()


def test_every_other_round_has_no_fault_that_heals_and_no_fault_is_lost():
    chance = Random(1)
    cards = shuffled(list(KINDS.values()), 1000, chance)
    dealt = Counter(cards)
    rounds = [draw(cards, 50, number % 2 == 1, chance) for number in range(20)]
    assert Counter(kind for drawn in rounds for kind in drawn) == dealt
    assert not any(kind.heals for drawn in rounds[::2] for kind in drawn)


def test_fault_that_meets_nothing_is_tried_again_only_while_its_round_lasts(monkeypatch):
    monkeypatch.setattr(campaign, "MEAN_PAUSE_SECONDS", 0)
    answers, has_met = [False, False, True], threading.Event()

    def unlucky(scene, chance):
        if met := answers.pop(0):
            has_met.set()
        return met

    def lasting(scene, chance):
        return has_met.wait(10)

    running = SimpleNamespace(scene=None, workload=SimpleNamespace(writing=nullcontext), bursts=Mock())
    assert campaign._play(running, [Kind(unlucky, 1), Kind(lasting, 1)], Random(1)) == [[False, False, True], [True]]
    assert campaign._play(running, [Kind(lambda *_: False, 1)], Random(1)) == [[False]]


@pytest.mark.parametrize(("counts", "is_wrong"), [([2], False), ([3], True), ([2, 2], True), ([], True)])
def test_day_of_the_stream_must_have_one_right_document(counts, is_wrong):
    days = {id: {"sensor": 1, "window_start": "2024-01-01T00", "n": n, "total": "5"} for id, n in enumerate(counts)}
    stores = SimpleNamespace(documents=lambda alias: days if alias == "chaos-daily" else {}, hashes=lambda _: {})
    expected = {readings._DAYS: [("1 2024-01-01", [{"n": 2, "total": "5"}])]}
    assert bool(readings.check(lambda statement: expected.get(statement, []), stores)[1]) == is_wrong


@pytest.mark.parametrize("findings", [Findings(), Findings(too_hot=1), Findings(missing=1), Findings(different=1)])
def test_drift_counts_in_a_result_and_in_a_round_as_the_product_writes_them(findings):
    result = ComparisonResult("g", 5, 6, findings).after(None)
    state = RoundState(0, Walk("g", 0, 5, "", False, {}, findings=findings))
    checker = ProofChecker("")
    for kind, record in (("result", result), ("round", state)):
        message = Mock(**{"key.return_value": record_key(kind, "a.b"), "value.return_value": encode(record)})
        assert len(checker._take(message)) == findings.drift
    assert checker.unproved(["a.b"], 5) == ["a.b"] * (findings != Findings())


def test_soak_tells_a_leak_from_warming_up_and_from_a_burst():
    flat = [Usage(20 if turn < 8 else 200 if turn == 57 else 80, 30, 20) for turn in range(60)]
    assert growth(flat) == []
    leaking = [Usage(80 + turn / 10, 30 + turn // 6, 20) for turn in range(60)]
    assert [problem.split()[0] for problem in growth(leaking)] == ["memory_mb", "descriptors", "memory_mb"]


def test_soak_tells_a_slow_leak_from_a_step():
    assert growth([Usage(80 + (turn > 25) + (turn > 45), 30, 20) for turn in range(60)]) == []
    [problem] = growth([Usage(80 + turn / 40, 30, 20) for turn in range(60)])
    assert problem.startswith("memory_mb is not level")


@pytest.mark.parametrize(
    ("peaks", "catching_up", "expected"),
    [
        ([90, 120, 110, 125, 115, 130, 110, 140, 120, 125], 150, []),
        ([90, 120, 110, 125, 115, 110, 110, 110, 110, 141], 110, ["grew"]),
        ([100, 300, 500, 700, 900, 900, 900, 900, 2000, 2000], 100, ["grew", "reached"]),
        ([900] * 10, 100, ["reached"]),
        ([100] * 10, 900, ["reached"]),
    ],
)
def test_backpressure_judges_every_peak(peaks, catching_up, expected):
    assert [each.split()[0] for each in excesses(peaks, catching_up)] == expected


@pytest.mark.parametrize("name", SABOTAGES)
def test_each_sabotage_still_finds_its_guard(name):
    sabotage = SABOTAGES[name]
    with sabotaged_product(sabotage) as environment:
        damaged = Path(environment["PYTHONPATH"].split(":")[0], sabotage.file).read_text()
    assert sabotage.replacement in damaged and sabotage.guard not in damaged


def test_nothing_of_the_product_is_imported_but_its_local_servers():
    imported = set()
    for file in Path(chaos.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
                imported |= {(file.parent.name, name) for name in names if name.startswith(("cdc", "tests"))}
    assert {name for _, name in imported} <= {"cdc.packages", "cdc.dev.servers"}
    assert {folder for folder, _ in imported} == {"chaos", "faults"}
