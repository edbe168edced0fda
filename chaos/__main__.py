"""`python -m chaos COMMAND`. Each exits with 1 if the pipeline, or the checker, has failed."""

import signal
import sys
from typing import Annotated

import typer

from chaos.campaign import Outcome, campaign
from chaos.faults import KINDS

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
Count = Annotated[int, typer.Option(min=1)]


@app.callback()
def stop_servers_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))


@app.command("campaign")
def run_campaign(
    seed: int = 1,
    faults: Count = 1000,
    per_round: Count = 32,
    only: Annotated[list[str] | None, typer.Option(help="Draw just this kind. Repeatable.")] = None,
) -> None:
    """Inflict faults under writes, and check every promise after each round."""
    if unknown := set(only or ()) - KINDS.keys():
        raise typer.BadParameter(f"There is no fault {min(unknown)}. Choose from: {', '.join(KINDS)}.")
    outcome = campaign(seed, [KINDS[name] for name in only or KINDS], faults, per_round)
    _describe(outcome)
    raise typer.Exit(bool(outcome.problems))


def _describe(outcome: Outcome) -> None:
    for name, times in sorted(outcome.faults.items()):
        print(f"{times:6} {name}")
    print(
        f"{outcome.faults.total()} faults, and {outcome.misses} more that met nothing. "
        f"{outcome.transactions} transactions, {outcome.streamed} streamed changes, "
        f"{outcome.quiet_points} quiet points, "
        f"{outcome.rows_compared} rows compared, {outcome.looks} looks for a row that went back."
    )
    print(f"{len(outcome.problems)} problems.", *(problem[:2000] for problem in outcome.problems[:20]), sep="\n")


app()
