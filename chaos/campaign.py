"""Rounds of overlapping faults under writes, with a quiet point after each."""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from random import Random

from chaos.bursts import LEAST_RATE, RANGES
from chaos.definition import Definition
from chaos.faults import Kind
from chaos.progress import say
from chaos.trial import Trial, trial

RATE = 12
MEAN_PAUSE_SECONDS = 0.7
FEWEST_FAULTS_A_BURST = 8


@dataclass
class Outcome:
    faults: Counter[str] = field(default_factory=Counter)
    misses: int = 0  # faults that met nothing, and were tried again
    quiet_points: int = 0
    unhealed_rounds: int = 0
    transactions: int = 0
    streamed: int = 0
    bursts: int = 0
    burst_rate: float = 0  # the median, in changes a second
    posted: int = 0
    rows_compared: int = 0
    looks: int = 0
    proofs: int = 0
    problems: list[str] = field(default_factory=list)


def shuffled(kinds: Sequence[Kind], count: int, chance: Random) -> list[Kind]:
    """Whole decks, so that each kind has its share. A deck's slow faults come first, and share one long round."""
    cards: list[Kind] = []
    while len(cards) < count:
        deck = [kind for kind in kinds for _ in range(kind.weight)]
        cards += sorted(chance.sample(deck, len(deck)), key=lambda kind: not kind.slow)
    return cards[:count]


def draw(cards: list[Kind], count: int, may_heal: bool, chance: Random) -> list[Kind]:
    """Takes a round from the top. The faults that heal wait there for a round that allows them."""
    drawn = [kind for kind in cards if may_heal or not kind.heals][:count] or cards[:count]
    for kind in drawn:
        cards.remove(kind)
    return sorted(chance.sample(drawn, len(drawn)), key=lambda kind: not kind.slow)


def campaign(
    seed: int,
    kinds: Sequence[Kind],
    count: int,
    per_round: int,
    product: Mapping[str, str] | None = None,
    brokers: int = 3,
    is_verified: bool = True,
) -> Outcome:
    """Stops at the first quiet point that finds a problem. The seed fixes the faults, and not their timing."""
    chance, outcome = Random(seed), Outcome()
    cards = shuffled(kinds, count, chance)
    definition, put_back = Definition(is_verified=is_verified), 0
    with trial(seed, RATE, definition, brokers=brokers, instances=2, product=product) as running:
        checker = running.checker
        checker.watcher.start()
        while running.quiet_point():
            outcome.quiet_points += 1
            say(f"Quiet point {outcome.quiet_points}: all is right after {outcome.faults.total()} faults")
            if not cards:
                if is_verified:
                    running.await_proofs()
                break
            if put_back > 3 * count:
                running.problems.append(f"These faults meet nothing: {sorted({kind.name for kind in cards})}")
                break
            drawn = draw(cards, per_round, outcome.quiet_points % 2 == 0, chance)
            outcome.unhealed_rounds += not any(kind.heals for kind in drawn)
            for kind, tries in zip(drawn, _play(running, drawn, chance), strict=True):
                outcome.faults[kind.name] += tries[-1]
                outcome.misses += tries.count(False)
                if not tries[-1]:
                    cards.insert(0, kind)
                    put_back += 1
        outcome.transactions, outcome.streamed = running.workload.committed, checker.streamed
        outcome.rows_compared, outcome.looks = checker.rows_compared, checker.watcher.looks
        outcome.posted, outcome.proofs = checker.posted, running.proofs.proofs
        outcome.rows_compared += running.sessions.rows_compared
        outcome.bursts, outcome.burst_rate = len(running.bursts.rates), running.bursts.median_rate
        if not running.problems and outcome.burst_rate < LEAST_RATE:
            running.problems.append(f"The bursts reached only {outcome.burst_rate:.0f} changes a second")
        outcome.problems = running.problems
    return outcome


def _play(running: Trial, kinds: Sequence[Kind], chance: Random) -> list[list[bool]]:
    """Whether each try of each fault met something. One that did not is tried again while the round lasts anyway."""
    tried: list[Kind] = []

    def try_once(kind: Kind, own_chance: Random) -> bool:
        began = time.monotonic()
        met = kind.inflict(running.scene, own_chance)
        say(f"  {kind.name} {'lifted' if met else 'met nothing'} after {time.monotonic() - began:.1f} s")
        return met

    def inflict(kind: Kind, own_chance: Random) -> list[bool]:
        try:
            tries = [try_once(kind, own_chance)]
        finally:
            tried.append(kind)
        while not (tries[-1] or kind.slow) and len(tried) < len(kinds):
            time.sleep(own_chance.uniform(0, 2 * MEAN_PAUSE_SECONDS))
            tries.append(try_once(kind, own_chance))
        return tries

    faults_a_burst = max(FEWEST_FAULTS_A_BURST, math.ceil(len(kinds) / RANGES))
    with running.workload.writing(), ThreadPoolExecutor(len(kinds) + RANGES) as threads:
        faults, bursts = [], []
        for number, kind in enumerate(kinds):
            if (len(kinds) - 1 - number) % faults_a_burst == min(3, len(kinds) - 1):  # with faults before and after it
                bursts.append(threads.submit(running.bursts.write, Random(chance.random())))
            time.sleep(chance.uniform(0, 2 * MEAN_PAUSE_SECONDS))
            faults.append(threads.submit(inflict, kind, Random(chance.random())))
        for burst in bursts:
            burst.result()
        return [fault.result() for fault in faults]
