"""A pipeline file, checked, with its connectors and sinks made and each view tied to its topic."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from cdc.config.document import MAX_BYTES, Document
from cdc.config.settings import PipelineSettings, suggest
from cdc.config.views import ForeignTopic, ShapeSettings, SinkSettings
from cdc.connector import Connector
from cdc.errors import ConfigError
from cdc.finding import Place
from cdc.log.clients import Kafka
from cdc.log.names import InternalTopics
from cdc.sink import Sink

if TYPE_CHECKING:
    from cdc.streams.stream import Stream

Model = TypeVar("Model", bound=BaseModel)

_PLAIN_MESSAGES = {
    "missing": "this key is required.",
    "model_type": "expected keys with values.",
    "dict_type": "expected keys with values.",
    "mapping_type": "expected keys with values.",
    "list_type": "expected a list, such as [a, b].",
    "tuple_type": "expected a list, such as [a, b].",
    "string_type": "expected text. Quote it if it starts with { or [.",
    "int_parsing": "expected a whole number.",
    "int_type": "expected a whole number.",
    "int_from_float": "expected a whole number.",
    "too_short": "must not be empty.",
    "string_too_short": "must not be empty.",
}


@dataclass(frozen=True)
class Source:
    """A topic, and either the connector that writes it or how to read what someone else writes."""

    connector: str | None
    topic: str
    foreign: ForeignTopic | None = None


@dataclass(frozen=True)
class CapturedSource(Source):
    connector: str


@dataclass(frozen=True)
class ViewPlan:
    sink: str
    name: str
    source: Source
    shape: ShapeSettings = field(default_factory=ShapeSettings, compare=False)

    @property
    def label(self) -> str:
        return f"{self.sink}.{self.name}"

    @property
    def place(self) -> Place:
        return ("sinks", self.sink, "views", self.name)


class Pipeline:
    def __init__(self, document: Document) -> None:
        self.document = document
        settings = self.validated(PipelineSettings, document.data, ())
        self.name = settings.name
        try:
            self.kafka = Kafka(settings.kafka, self.name)
        except ConfigError as error:
            named = [key for key in settings.kafka.properties if key in error.problem]
            at = ("kafka", "properties", *sorted(named, key=len)[-1:])
            raise document.error(at, error.problem, error.remedy) from None
        if not settings.connectors and not settings.sinks:
            raise document.error((), "there is nothing to run.", "Add `connectors:` or `sinks:`.")
        if shared := settings.connectors.keys() & settings.sinks.keys():
            raise document.error(("sinks", min(shared)), "a connector has this name too.", "Rename one of them.")
        if shared := settings.streams.keys() & {*settings.connectors, *settings.sinks}:
            raise document.error(("streams", min(shared)), "a connector or sink has this name too.", "Rename one.")

        self.connectors: dict[str, Connector] = {}
        for name, data in settings.connectors.items():
            self.connectors[name], _ = self._plugin("connectors", name, data)
        self.streams: dict[str, Stream] = {}  # each is among the connectors too, after all that it reads
        if settings.streams or settings.flink:
            from cdc.streams.loading import add_streams  # most pipelines have none

            add_streams(self, settings.streams, settings.flink)
        self.sinks: dict[str, Sink] = {}
        self.views: list[ViewPlan] = []
        for name, data in settings.sinks.items():
            self.sinks[name], sink_settings = self._plugin("sinks", name, data)
            self._plan_views(name, sink_settings)

    @property
    def folder(self) -> Path:
        return self.document.folder

    def internal_topics(self, component: str) -> InternalTopics:
        return InternalTopics(self.name, component)

    def source(self, reference: str) -> CapturedSource:
        """What a view's `from`, or a command's argument, names."""
        if stream := self.streams.get(reference):  # a table of that name can be given with its schema
            return CapturedSource(stream.name, stream.topic)
        found = set()
        for name, connector in self.connectors.items():
            for spelling in {reference, reference.removeprefix(f"{name}.")}:
                if topic := connector.topic_of(spelling):
                    found.add(CapturedSource(name, topic))
        if len(found) > 1:
            choices = " or ".join(sorted(f"the topic {source.topic} of {source.connector}" for source in found))
            raise ConfigError(f"'{reference}' is ambiguous: it could be {choices}.", "Write connector.schema.table.")
        if not found:
            remedy = "Check the spelling, or add it to `tables`."
            if not self.connectors:
                remedy = "Add one under `connectors:`. A view reads someone else's topic with `from: {topic: NAME}`."
            raise ConfigError(f"no connector captures '{reference}'.", remedy)
        return found.pop()

    def view(self, reference: str) -> ViewPlan:
        """The view called `name` or `sink.name`."""
        found = [plan for plan in self.views if reference in (plan.name, plan.label)]
        if len(found) > 1:
            raise ConfigError(f"'{reference}' is ambiguous.", f"Write {' or '.join(plan.label for plan in found)}.")
        if not found:
            raise ConfigError(f"There is no view '{reference}'.", suggest(reference, [v.name for v in self.views]))
        return found[0]

    def validated(self, model: type[Model], data: object, at: Place) -> Model:
        try:
            return model.model_validate(data, context={"folder": self.folder})
        except ValidationError as error:
            raise ConfigError("\n".join(self._describe(each, at) for each in error.errors())) from None

    def _plan_views(self, sink: str, settings: SinkSettings) -> None:
        for name, view in settings.views.items():
            given = view.source
            try:
                source = self.source(given) if isinstance(given, str) else Source(None, given.topic, given)
                self.views.append(ViewPlan(sink, name, source, view))
            except ConfigError as error:
                raise self.document.error(("sinks", sink, "views", name, "from"), error.problem, error.remedy) from None

    def _plugin(self, section: str, name: str, data: Mapping[str, Any]) -> tuple[Any, Any]:
        installed = {entry.name.lower(): entry for entry in entry_points(group=f"cdc.{section}")}
        at = (section, name, "type")
        if data.get("type") is None:
            for key in data:
                if key != "type" and difflib.get_close_matches(key.lower(), ["type"], cutoff=0.75):
                    raise self.document.error((section, name, key), "unknown key. Did you mean 'type'?")
            raise self.document.error(at, "this key is required.", suggest("", installed))
        kind = str(data["type"]).lower()
        if kind not in installed:
            raise self.document.error(at, f"unknown type. {suggest(kind, installed)}")
        try:
            plugin = installed[kind].load()
        except (ImportError, AttributeError) as error:
            remedy = "Install its package again, with all that it needs."
            raise self.document.error(at, f"the plugin for '{kind}' cannot be loaded: {error}.", remedy) from None
        settings = self.validated(plugin.Settings, data, (section, name))
        return plugin(self.name, name, settings), settings

    def _describe(self, error: ErrorDetails, at: Place) -> str:
        place = (*at, *(step for step in error["loc"] if step != "[key]"), *error.get("ctx", {}).get("at", ()))
        return f"{self.document.locate(place)}: {_PLAIN_MESSAGES.get(error['type'], error['msg'])}"


def load(path: Path, environment: Mapping[str, str] = os.environ) -> Pipeline:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.", "Name the pipeline file with -c.") from None
    return Pipeline(Document(str(path), content, environment))
