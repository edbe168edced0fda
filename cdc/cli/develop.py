"""The commands for writing and trying a pipeline: init, schema, sql, dev and demo."""

import json
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from pydantic import TypeAdapter, ValidationError

from cdc.cli.terminal import DEFAULT_FILE, File, print_lines
from cdc.config.file import PipelineFile
from cdc.config.plugins import installed, load_plugin
from cdc.connector import Connector
from cdc.errors import ConfigError, FatalError
from cdc.operations.init import CONNECTOR, VARIABLES, PipelineDraft, draft, index_of
from cdc.pipeline import load
from cdc.runtime.signals import unwind_on_signals
from cdc.settings import Name, did_you_mean
from cdc.suggestion import Suggestion

KIND = "postgres"
DEFAULT_DIRECTORY = Path(".cdc/dev")

Directory = Annotated[Path, typer.Option("--dir", help="Where the servers keep their data.")]


def init_command(
    url: Annotated[str, typer.Option(envvar="DATABASE_URL", help="The database to read.", show_default=False)],
    config: File = DEFAULT_FILE,
    name: Annotated[str | None, typer.Option(help="The pipeline's name.", show_default="the database's")] = None,
    table: Annotated[
        list[str] | None,
        typer.Option(help="This table with its related rows, or those of a wildcard such as 'sales.*'. Repeatable."),
    ] = None,
    publication: Annotated[str | None, typer.Option(help="A publication that a DBA keeps for the pipeline.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Read a database, and write a pipeline that makes its tables searchable. Changes nothing in the database."""
    if os.path.lexists(config) and not force:
        raise ConfigError(f"{config} already exists.", "Name another file with -c, or replace it with --force.")
    suggestion = _suggestion(name, {"url": url, "tables": table or ["*.*"], "publication": publication})
    file = draft(KIND, url, suggestion, os.environ)
    _write(config, file.text.encode(), force)
    print_lines([f"Wrote {config}, the pipeline {suggestion.pipeline}.", *suggestion.summary, *file.warnings])
    if suggestion.obstacles:
        print("\nIt cannot run yet:")
        print_lines("\n".join(map(str, suggestion.obstacles)).split("\n"), "  ")
    print("\nNext, read the file. Then:")
    for command, purpose in _next_steps(config, suggestion, file):
        print(f"  {command:<34}  # {purpose}")
    raise typer.Exit(int(bool(suggestion.obstacles)))


def _suggestion(name: str | None, given: dict[str, object]) -> Suggestion:
    plugin: type[Connector] = load_plugin(installed("connectors")[KIND])
    try:
        TypeAdapter(Name | None).validate_python(name)
        settings = plugin.Settings.model_validate({"type": KIND, **given})
    except ValidationError as error:
        first = error.errors()[0]
        key = str((*first["loc"], *first.get("ctx", {}).get("at", ()), "name")[0])
        raise ConfigError(f"--{key.removesuffix('s')}: {first['msg']}") from None
    return plugin.suggest(name, CONNECTOR, settings)


def _write(path: Path, content: bytes, replace: bool) -> None:
    try:
        PipelineFile(str(path), content, dict.fromkeys(VARIABLES, "-"))
    except ConfigError as error:
        raise FatalError(f"The pipeline would not load: {error.problem}", "Choose fewer tables with --table.") from None
    try:
        with path.open("wb" if replace else "xb") as file:
            file.write(content)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.", "Name another file with -c.") from None


def _next_steps(path: Path, suggestion: Suggestion, file: PipelineDraft) -> list[tuple[str, str]]:
    usual = Path(os.environ.get("CDC_CONFIG") or DEFAULT_FILE)
    option = "" if path == usual else f" -c {shlex.quote(str(path))}"
    index = index_of(suggestion, next(view.name for view in suggestion.views if not view.off))
    for_dba = [(f"cdc check{option} --sql > setup.sql", "for a DBA to read and run")] if suggestion.obstacles else []
    return [
        *((f"export {name}=...", meaning) for name, meaning in file.unset.items()),
        *for_dba,
        (f"cdc check{option}", "tests every server and table, and changes nothing"),
        (f"cdc run{option} 2> cdc.log &", "takes a snapshot, then streams"),
        (f"cdc wait{option}", "returns when every view is filled"),
        (f"cdc verify{option}", "compares every row with the database"),
        (f'curl "$ELASTICSEARCH_URL/{index}/_search?pretty"', "searches"),
        (f"cdc destroy{option}", "if you stop it for good: a slot that nobody reads holds WAL"),
    ]


def schema_command(
    markdown: Annotated[bool, typer.Option("--markdown", help="Print a reference of every key instead.")] = False,
) -> None:
    """Print the pipeline file's JSON Schema, for an editor. It covers every installed plugin."""
    from cdc.config.json_schema import editor_schema, reference  # no other command needs these

    print(reference().rstrip() if markdown else json.dumps(editor_schema(), indent=2))


def sql_command(
    stream: Annotated[str | None, typer.Argument(help="A stream's name. All, if left out.")] = None,
    config: File = DEFAULT_FILE,
) -> None:
    """Print the Flink SQL that the file's streams become."""
    pipeline = load(config)
    if not pipeline.streams or (stream and stream not in pipeline.streams):
        problem = f"{config} has no stream {stream!r}." if stream else f"{config} has no streams."
        raise ConfigError(problem, did_you_mean(stream or "", pipeline.streams))
    print("\n\n".join(pipeline.stream_engine.scripts(stream)))


dev_commands = typer.Typer(help="Real Postgres, Kafka, Elasticsearch and Redis on this machine.", no_args_is_help=True)


@dev_commands.command()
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


@dev_commands.command()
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


def demo_command(
    directory: Annotated[
        Path | None, typer.Option("--dir", help="Use the servers of `cdc dev up` there, instead of temporary ones.")
    ] = None,
) -> None:
    """Show dual writes going wrong, and change data capture putting it right, on real servers."""
    unwind_on_signals()  # so that its servers are stopped
    with _local_extra():
        from cdc.dev.demo import run_demo
    raise typer.Exit(int(not run_demo(directory)))


@contextmanager
def _local_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        remedy = "Install Headrace with its `local` extra: pip install '.[local]' in a clone."
        raise FatalError(f"Local servers need the package {error.name}.", remedy) from None
