"""The command that writes a first pipeline file: init."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer
from pydantic import TypeAdapter, ValidationError

from cdc.cli.options import DEFAULT_FILE, File, printable
from cdc.config.document import Document
from cdc.config.plugins import installed, load_plugin
from cdc.config.settings import Name
from cdc.connector import Connector
from cdc.errors import ConfigError, FatalError
from cdc.init.draft import CONNECTOR, VARIABLES, Draft, draft, index_of
from cdc.suggestion import Suggestion

KIND = "postgres"


def init(
    url: Annotated[str, typer.Option(envvar="DATABASE_URL", help="The database to read.", show_default=False)],
    config: File = DEFAULT_FILE,
    name: Annotated[str | None, typer.Option(help="The pipeline's name.", show_default="the database's")] = None,
    table: Annotated[
        list[str] | None, typer.Option(help="Only this table, or those of a wildcard such as 'sales.*'. Repeatable.")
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
    for line in [f"Wrote {config}, the pipeline {suggestion.pipeline}.", *suggestion.summary, *file.warnings]:
        print(printable(line))
    if suggestion.obstacles:
        print("\nIt cannot run yet:")
        for line in "\n".join(map(str, suggestion.obstacles)).split("\n"):
            print(f"  {printable(line)}")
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
        Document(str(path), content, dict.fromkeys(VARIABLES, "-"))
    except ConfigError as error:
        raise FatalError(f"The pipeline would not load: {error.problem}", "Choose fewer tables with --table.") from None
    try:
        with path.open("wb" if replace else "xb") as file:
            file.write(content)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.", "Name another file with -c.") from None


def _next_steps(path: Path, suggestion: Suggestion, file: Draft) -> list[tuple[str, str]]:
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
