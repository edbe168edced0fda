"""Finds the installed connectors and sinks, by their entry points."""

import difflib
import sys
from collections.abc import Mapping
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal

from cdc.config.file import PipelineFile
from cdc.errors import FatalError
from cdc.settings import did_you_mean
from cdc.stream import StreamEngine

Section = Literal["connectors", "sinks"]


def installed(section: Section) -> dict[str, EntryPoint]:
    """Returns the installed plugins by their `type`, in lower case."""
    return _entry_points(section, tuple(sys.path))


@cache
def _entry_points(section: str, _path: tuple[str, ...]) -> dict[str, EntryPoint]:
    """The result is cached for each search path, since this reads the metadata of every package there."""
    return {entry.name.lower(): entry for entry in entry_points(group=f"cdc.{section}")}


def load_plugin(entry: EntryPoint) -> Any:
    """Returns the plugin's subclass of `Connector` or `Sink`."""
    try:
        return entry.load()
    except (ImportError, AttributeError) as error:
        remedy = "Install its package again, with all that it needs."
        raise FatalError(f"The plugin for '{entry.name}' cannot be loaded: {error}.", remedy) from None


def plugin_for(file: PipelineFile, section: Section, name: str, data: Mapping[str, object]) -> Any:
    """The class that this entry of the file asks for with its `type`."""
    kinds, at = installed(section), (section, name, "type")
    if data.get("type") is None:
        for key in data:
            if key != "type" and difflib.get_close_matches(key.lower(), ["type"], cutoff=0.75):
                raise file.error((section, name, key), "unknown key. Did you mean 'type'?")
        raise file.error(at, "this key is required.", did_you_mean("", kinds))
    kind = str(data["type"]).lower()
    if kind not in kinds:
        raise file.error(at, f"unknown type. {did_you_mean(kind, kinds)}")
    try:
        return load_plugin(kinds[kind])
    except FatalError as error:
        raise file.error(at, error.problem, error.remedy) from None


def stream_engine() -> type[StreamEngine]:
    """Importing it is slow, so only a pipeline with streams asks for it."""
    if not (entry := _entry_points("streams", tuple(sys.path)).get("flink")):
        raise FatalError("The plugin for streams is not installed.", "Install Headrace again.")
    engine: type[StreamEngine] = load_plugin(entry)
    return engine
