"""The commands that run local servers: dev up, dev down and demo."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from cdc.errors import FatalError
from cdc.signals import unwind_on_signals

dev = typer.Typer(help="Real Postgres, Kafka, Elasticsearch and Redis on this machine.", no_args_is_help=True)

DEFAULT_DIRECTORY = Path(".cdc/dev")

Directory = Annotated[Path, typer.Option("--dir", help="Where the servers keep their data.")]


@contextmanager
def _local_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        remedy = "Install Headrace with its `local` extra: pip install '.[local]' in a clone."
        raise FatalError(f"Local servers need the package {error.name}.", remedy) from None


@dev.command()
def up(
    directory: Directory = DEFAULT_DIRECTORY,
    postgres: Annotated[int, typer.Option(min=14, max=18, help="The major version, for a new folder.")] = 18,
    opensearch: Annotated[bool, typer.Option("--opensearch", help="Start OpenSearch as well.")] = False,
) -> None:
    """Install and start the servers, on loopback, and write their addresses to DIR/env."""
    unwind_on_signals()  # so that a start that is cut short leaves no server
    with _local_extra():
        from cdc.dev.stack import Stack
    stack = Stack(directory, postgres)
    stack.up(opensearch)
    print(f"To use them: set -a; . {shlex.quote(str(stack.env_file))}; set +a")


@dev.command()
def down(
    directory: Directory = DEFAULT_DIRECTORY,
    delete: Annotated[bool, typer.Option("--delete", help="Delete their data too.")] = False,
) -> None:
    """Stop the servers."""
    with _local_extra():
        from cdc.dev.stack import Stack
    stack = Stack(directory)
    running = [server.name for server in stack.servers if server.process()]
    stack.down()
    if delete:
        stack.delete_data()
    print(f"Stopped {', '.join(running)}." if running else f"No server was running in {directory}.")


def demo(
    directory: Annotated[
        Path | None, typer.Option("--dir", help="Use the servers of `cdc dev up` there, instead of temporary ones.")
    ] = None,
) -> None:
    """Show dual writes going wrong, and the log putting it right, on real servers."""
    unwind_on_signals()  # so that its servers are stopped
    with _local_extra():
        from cdc.demo.story import run_demo
    raise typer.Exit(int(not run_demo(directory)))
