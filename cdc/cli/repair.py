"""The commands that put a view right: rebuild and dlq."""

from typing import Annotated

import msgspec
import typer

from cdc import dlq as letters
from cdc import rebuild as rebuilding
from cdc.cli.options import DEFAULT_FILE, File, Json, print_json, printable
from cdc.cli.progress import progress_bar
from cdc.config.pipeline import load
from cdc.rollback import roll_back
from cdc.signals import unwind_on_signals

dlq = typer.Typer(help="Dead letters: rows that Kafka or a store refused.", no_args_is_help=True)


def rebuild(
    view: Annotated[str, typer.Argument(help="A view's name, or sink.name.")],
    config: File = DEFAULT_FILE,
    rollback: Annotated[
        bool, typer.Option("--rollback", help="Catch the previous generation up instead, and switch back to it.")
    ] = False,
) -> None:
    """Fill a view anew from its topic, with the file's present settings. If stopped, run it again to resume."""
    unwind_on_signals()  # the bar hides the cursor
    pipeline = load(config)
    plan = pipeline.view(view)
    with progress_bar(f"{'Rolling back' if rollback else 'Rebuilding'} {plan.label}") as show:
        generation = (roll_back if rollback else rebuilding.rebuild)(pipeline, plan, show)
    done = f"Rolled {plan.label} back to" if rollback else f"Rebuilt {plan.label} as"
    print(f"{done} {generation.name}. Restart any `cdc run` that has other settings for it.")


@dlq.command("list")
def list_letters(config: File = DEFAULT_FILE, json: Json = False) -> None:
    """Show each dead letter's view, key and reason."""
    entries = letters.standing(load(config))
    if json:
        print_json({"dead_letters": [{**msgspec.to_builtins(each.letter), "view": each.view} for each in entries]})
        return
    for entry in entries:
        print(_describe(entry))
    if not entries:
        print("There are no dead letters.")


@dlq.command()
def retry(config: File = DEFAULT_FILE) -> None:
    """Have each dead letter's row read and applied again. Dismiss those of records that hold no row."""
    retried = letters.retry(load(config))
    for entry in retried.dismissed:
        print(f"Dismissed {_describe(entry)}")
    if retried.asked:
        print(f"Asked for {retried.asked} row(s) to be read again. `cdc wait` tells whether they were taken.")
    if retried.applied:
        print(f"Tried {retried.applied} record(s) again. `cdc dlq list` shows any that were refused.")
    if not (retried.dismissed or retried.asked or retried.applied):
        print("There are no dead letters.")


def _describe(entry: letters.Entry) -> str:
    line = f"{entry.view or entry.letter.topic} {entry.letter.key}: {entry.letter.reason}"
    return printable(line)
