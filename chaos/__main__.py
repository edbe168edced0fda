"""`python -m chaos COMMAND`. Each exits with 1 if the pipeline, or the checker, has failed."""

import signal
import sys
from collections.abc import Collection
from typing import Annotated

import typer

from chaos.backpressure import CHANGES, TROUBLES, backpressure
from chaos.campaign import Outcome, campaign
from chaos.faults import GROUPS, KINDS, kinds_named
from chaos.sabotage import SABOTAGES
from chaos.soak import MINUTES, RATE, soak

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
Count = Annotated[int, typer.Option(min=1)]


@app.callback()
def stop_servers_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))


@app.command("campaign")
def run_campaign(
    seed: int = 1,
    faults: Count = 1000,
    per_round: Count = 50,
    only: Annotated[
        list[str] | None, typer.Option(help=f"Draw just this kind, or {', '.join(GROUPS)}. Repeatable.")
    ] = None,
) -> None:
    """Inflict faults under writes, and check every promise after each round."""
    outcome = campaign(seed, kinds_named(_chosen(only, [*GROUPS, *KINDS])), faults, per_round)
    _describe(outcome)
    raise typer.Exit(bool(outcome.problems))


@app.command("sabotage")
def run_sabotage(
    guards: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(SABOTAGES)}. All by default.")] = None,
    seed: int = 1,
) -> None:
    """Plant each fault in a copy of the product, and require its check to notice."""
    caught = {}
    for name in _chosen(guards, SABOTAGES):
        _list(findings := SABOTAGES[name].findings(seed))
        caught[name] = bool(findings)
    for name, is_caught in caught.items():
        print(f"{name}: the check {'fails, as it should' if is_caught else 'DID NOT FIND THE DAMAGE'}.")
    raise typer.Exit(not all(caught.values()))


@app.command("soak")
def run_soak(minutes: Count = MINUTES, rate: Count = RATE, seed: int = 1) -> None:
    """Run one pipeline under load, and require flat memory, file descriptors and threads."""
    _conclude(soak(seed, minutes, rate))


@app.command("backpressure")
def run_backpressure(
    troubles: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(TROUBLES)}. All by default.")] = None,
    rows: Count = CHANGES,
) -> None:
    """Measure the workers' memory while a backlog grows behind a slow, a stalled and an absent store."""
    _conclude(backpressure(_chosen(troubles, TROUBLES), rows))


def _chosen(names: list[str] | None, choices: Collection[str]) -> Collection[str]:
    if unknown := set(names or ()) - set(choices):
        raise typer.BadParameter(f"There is no {min(unknown)}. Choose from: {', '.join(choices)}.")
    return names or choices


def _conclude(problems: list[str]) -> None:
    _list(problems)
    raise typer.Exit(bool(problems))


def _list(problems: list[str]) -> None:
    print(f"{len(problems)} problems.", *(problem[:2000] for problem in problems[:20]), sep="\n")


def _describe(outcome: Outcome) -> None:
    for name, times in sorted(outcome.faults.items()):
        print(f"{times:6} {name}")
    print(
        f"{outcome.faults.total()} faults, and {outcome.misses} more that met nothing. "
        f"{outcome.transactions} transactions, {outcome.streamed} streamed changes, {outcome.posted} posted events, "
        f"{outcome.bursts} bursts at a median of {outcome.burst_rate:.0f} changes a second, "
        f"{outcome.quiet_points} quiet points, {outcome.unhealed_rounds} rounds with no fault that heals, "
        f"{outcome.rows_compared} rows compared, {outcome.looks} looks for a row that went back or missing, "
        f"{outcome.proofs} proofs of a view by the pipeline itself."
    )
    _list(outcome.problems)


app()
