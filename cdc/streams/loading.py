"""Makes a pipeline's streams from its file, and ties their mistakes back to it."""

from collections.abc import Mapping
from pathlib import Path

from cdc.config.streams import FlinkSettings, StreamSettings
from cdc.config.validation import validated
from cdc.errors import ConfigError
from cdc.pipeline import Pipeline
from cdc.streams.context import StreamContext, Upstream
from cdc.streams.inputs import Mistake, place_of
from cdc.streams.names import StreamNames
from cdc.streams.stream import Stream


def add_streams(pipeline: Pipeline, streams: Mapping[str, object], flink: object) -> None:
    """In the file's order, so that each comes after all that it reads."""
    flink_settings = validated(pipeline.document, FlinkSettings, flink, ("flink",))
    given = {name: validated(pipeline.document, StreamSettings, streams[name], ("streams", name)) for name in streams}
    names_in_order, slots = list(streams), sum(each.parallelism for each in given.values())
    for position, (name, settings) in enumerate(given.items()):
        try:
            upstreams = _upstreams(pipeline, settings, later=names_in_order[position + 1 :])
        except Mistake as mistake:
            raise located(pipeline, name, mistake) from None
        names = StreamNames(pipeline.name, name)
        folder = pipeline.folder / Path(flink_settings.state).expanduser() / names.prefix
        shared = pipeline.connectors, pipeline.rebuilds_itself, slots
        context = StreamContext(names, settings, flink_settings, pipeline.kafka, folder, upstreams, *shared)
        pipeline.streams[name] = pipeline.connectors[name] = Stream(context)


def located(pipeline: Pipeline, stream: str, mistake: Mistake) -> ConfigError:
    return pipeline.document.error(("streams", stream, *mistake.at), mistake.problem, mistake.remedy)


def _upstreams(pipeline: Pipeline, settings: StreamSettings, later: list[str]) -> dict[str, Upstream]:
    upstreams = {}
    for name, given in settings.all_inputs.items():
        at = (*place_of(settings, name), "from")
        if given.source in later:
            raise Mistake(at, "a stream can read only the streams above it.", "Move that one up.")
        try:
            source = pipeline.source(given.source)
        except ConfigError as error:
            raise Mistake(at, error.problem, error.remedy) from None
        upstreams[name] = Upstream(pipeline.connectors[source.connector], source.topic)
    return upstreams
