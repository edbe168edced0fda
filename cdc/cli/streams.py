"""The command that shows what Flink is given: sql."""

from typing import Annotated

import typer

from cdc.cli.options import DEFAULT_FILE, File
from cdc.config.settings import suggest
from cdc.errors import ConfigError
from cdc.pipeline import load


def sql(
    stream: Annotated[str | None, typer.Argument(help="A stream's name. All, if left out.")] = None,
    config: File = DEFAULT_FILE,
) -> None:
    """Print the Flink SQL that the file's streams become."""
    from cdc.streams.script import scripts  # most pipelines have none

    pipeline = load(config)
    if not pipeline.streams or (stream and stream not in pipeline.streams):
        raise ConfigError(
            f"{config} has no stream{f' {stream!r}' if stream else 's'}.", suggest(stream or "", pipeline.streams)
        )
    print("\n\n".join(scripts(pipeline, stream)))
