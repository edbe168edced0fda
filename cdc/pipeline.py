"""A pipeline file, checked, with its connectors and sinks made and each view tied to its topic."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from more_itertools import map_reduce

from cdc.config.file import MAX_BYTES, PipelineFile, validated
from cdc.config.plugins import plugin_for, stream_engine
from cdc.config.settings import PipelineSettings
from cdc.connector import Connector
from cdc.errors import ConfigError, KeyPath
from cdc.kafka.clients import Kafka
from cdc.kafka.definitions import Definition
from cdc.settings import did_you_mean, digest
from cdc.sink import Sink
from cdc.stream import Stream, StreamEngine
from cdc.topic_names import InternalTopics
from cdc.view_settings import ForeignTopic, ShapeSettings, SinkSettings


@dataclass(frozen=True)
class ViewSource:
    """A topic, and either the connector that writes it or how to read what someone else writes."""

    connector: str | None
    topic: str
    foreign: ForeignTopic | None = None


@dataclass(frozen=True)
class CapturedSource(ViewSource):
    """A topic that one of the pipeline's own connectors or streams writes."""

    connector: str


@dataclass(frozen=True)
class ViewPlan:
    """One view as the file gives it: its sink, its topic and its shaping."""

    sink: str
    name: str
    source: ViewSource
    shape: ShapeSettings = field(default_factory=ShapeSettings, compare=False)

    @property
    def label(self) -> str:
        return f"{self.sink}.{self.name}"

    @property
    def definition(self) -> str:
        return digest(self.source.topic, self.shape, self.shape.shaping)

    @property
    def place(self) -> KeyPath:
        return ("sinks", self.sink, "views", self.name)


class LoadedPipeline:
    """All that a pipeline file describes. Making one touches no server."""

    def __init__(self, file: PipelineFile) -> None:
        self.file = file
        self.folder = file.folder
        self.loaded_ms = time.time_ns() // 1_000_000
        settings = validated(file, PipelineSettings, file.data, ())
        self.name = settings.name
        self.rebuilds_itself = settings.rebuild == "automatic"
        self.verify = settings.verify  # it is no part of the definition
        self.kafka = _kafka(file, settings)
        _require_components(file, settings)

        self.connectors: dict[str, Connector] = {}
        for name, data in settings.connectors.items():
            connector: type[Connector] = plugin_for(file, "connectors", name, data)
            connector_settings = validated(file, connector.Settings, data, ("connectors", name))
            self.connectors[name] = connector(self.name, name, connector_settings)
        self.streams: dict[str, Stream] = {}  # each is among the connectors too, after all that it reads
        if settings.streams or settings.flink:
            for stream in self.stream_engine.load(settings.streams, settings.flink):
                self.streams[stream.name] = self.connectors[stream.name] = stream
        self.sinks: dict[str, Sink] = {}
        self.views: list[ViewPlan] = []
        for name, data in settings.sinks.items():
            sink: type[Sink] = plugin_for(file, "sinks", name, data)
            sink_settings = validated(file, sink.Settings, data, ("sinks", name))
            self.sinks[name] = sink(self.name, name, sink_settings)
            self._plan_views(name, sink_settings)
        self.needed_topics = {plan.source.topic for plan in self.views}
        self.needed_topics |= {each.topic for stream in self.streams.values() for each in stream.upstreams.values()}
        view_labels = map_reduce(self.views, lambda plan: plan.source.topic, lambda plan: plan.label)
        for each in self.connectors.values():
            each.needed, each.view_labels = self.needed_topics, view_labels

    @cached_property
    def stream_engine(self) -> StreamEngine:
        return stream_engine()(self)

    @cached_property
    def definition(self) -> Definition:
        parts = {name: connector.definition or "" for name, connector in self.connectors.items()}
        parts |= {name: stream.digest for name, stream in self.streams.items()}
        parts |= {plan.label: plan.definition for plan in self.views}
        return Definition(parts, {name: sorted(connector.hidden()) for name, connector in self.connectors.items()})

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
            raise ConfigError(f"There is no view '{reference}'.", did_you_mean(reference, [v.name for v in self.views]))
        return found[0]

    def _plan_views(self, sink: str, settings: SinkSettings) -> None:
        for name, view in settings.views.items():
            given = view.source
            try:
                source = self.source(given) if isinstance(given, str) else ViewSource(None, given.topic, given)
                self.views.append(ViewPlan(sink, name, source, view))
            except ConfigError as error:
                raise self.file.error(("sinks", sink, "views", name, "from"), error.problem, error.remedy) from None


def load(path: Path, environment: Mapping[str, str] = os.environ) -> LoadedPipeline:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.", "Name the pipeline file with -c.") from None
    return LoadedPipeline(PipelineFile(str(path), content, environment))


def _kafka(file: PipelineFile, settings: PipelineSettings) -> Kafka:
    try:
        return Kafka(settings.kafka, settings.name)
    except ConfigError as error:
        # librdkafka names the key only in its text, and one key may be part of another.
        named = [key for key in settings.kafka.properties if key in error.problem]
        at = ("kafka", "properties", *sorted(named, key=len)[-1:])
        raise file.error(at, error.problem, error.remedy) from None


def _require_components(file: PipelineFile, settings: PipelineSettings) -> None:
    """Requires at least one component, and unique names, since topics and processes are named after them."""
    if not settings.connectors and not settings.sinks:
        raise file.error((), "there is nothing to run.", "Add `connectors:` or `sinks:`.")
    if shared := settings.connectors.keys() & settings.sinks.keys():
        raise file.error(("sinks", min(shared)), "a connector has this name too.", "Rename one of them.")
    if shared := settings.streams.keys() & {*settings.connectors, *settings.sinks}:
        raise file.error(("streams", min(shared)), "a connector or sink has this name too.", "Rename one.")
