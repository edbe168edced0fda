"""What became of one contestant: figures, or a failure."""

import statistics
import sys
import traceback
from collections.abc import Callable, Mapping

from msgspec import Struct

TURNS = 3


class ContestantFailed(Exception):
    pass


class Outcome(Struct, frozen=True, omit_defaults=True):
    figures: dict[str, float] = {}
    failure: str | None = None
    too_short: bool = False  # it was over before the clock could see it run


Outcomes = dict[str, Outcome]


def failed(error: Exception) -> Outcome:
    traceback.print_exception(error)
    first_line = str(error).partition("\n")[0][:200]
    return Outcome(failure=first_line if isinstance(error, ContestantFailed) else type(error).__name__)


def in_turn(contestants: Mapping[str, Callable[[], Outcome]]) -> Outcomes:
    outcomes = {}
    for name, contest in contestants.items():
        print(f"  {name} ...", file=sys.stderr)
        try:
            outcomes[name] = contest()
        except Exception as error:  # noqa: BLE001 - whatever it was, it is reported, and the others still run
            outcomes[name] = failed(error)
        print(f"  {name}: {outcomes[name].failure or outcomes[name].figures}", file=sys.stderr)
    return outcomes


def median_of_turns(turn: Callable[[], Outcomes]) -> Outcomes:
    """Each figure is its own median. A contestant that fails in one turn has failed."""
    turns = [turn() for _ in range(TURNS)]
    return {name: _median([each[name] for each in turns]) for name in turns[0]}


def _median(outcomes: list[Outcome]) -> Outcome:
    if spoiled := [each for each in outcomes if each.failure] or [each for each in outcomes if each.too_short]:
        return spoiled[0]
    return Outcome({name: statistics.median(each.figures[name] for each in outcomes) for name in outcomes[0].figures})
