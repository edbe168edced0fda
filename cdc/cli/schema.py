"""The command that describes the pipeline file: schema."""

import json
from typing import Annotated

import typer


def schema(
    markdown: Annotated[bool, typer.Option("--markdown", help="Print a reference of every key instead.")] = False,
) -> None:
    """Print the pipeline file's JSON Schema, for an editor. It covers every installed plugin."""
    from cdc.config.json_schema import editor_schema  # no other command needs these
    from cdc.config.reference import reference

    print(reference().rstrip() if markdown else json.dumps(editor_schema(), indent=2))
