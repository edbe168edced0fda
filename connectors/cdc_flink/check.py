"""What `check` finds of a stream. It changes nothing but the cache, where it installs Flink."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack

from msgspec.structs import replace

from cdc import CdcError, Finding, Schema, Survey
from cdc_flink.build import CompiledStream
from cdc_flink.cluster import RETAINED, RETAINED_KEY, FlinkCluster
from cdc_flink.compiler import compile_stream, require_final_events
from cdc_flink.context import StreamContext
from cdc_flink.inputs import SettingError, place_of
from cdc_flink.jvm import running_jvm
from cdc_flink.settings import StreamSettings
from cdc_flink.sql.rewrites import unbroken_ties


def check_streams(streams: Sequence[StreamContext], schemas: Mapping[str, Schema], restarting: bool) -> Survey:
    """`schemas` are what the sources would declare now. If `restarting`, a build that will stay is kept as it is."""
    findings: list[Finding] = []
    earlier: dict[str, CompiledStream] = {}
    own: dict[str, Schema] = {}
    failed: set[str] = set()
    with ExitStack() as flink:  # one start of Java for all of them, if any needs it
        for context in streams:
            topic, compiled = context.names.topic, None
            if failed.isdisjoint(each.topic for each in context.upstreams.values()):
                found, compiled = _check_stream(context, {**schemas, **own}, earlier, restarting, flink)
                findings += [replace(each, at=("streams", context.names.stream, *each.at)) for each in found]
            if compiled:
                earlier[topic], own[topic] = compiled, compiled.schema(topic)
            else:
                failed.add(topic)
    return Survey(findings, own)


def _check_stream(
    context: StreamContext,
    schemas: Mapping[str, Schema],
    earlier: Mapping[str, CompiledStream],
    restarting: bool,
    flink: ExitStack,
) -> tuple[list[Finding], CompiledStream | None]:
    findings, compiled = _check_flink(context), None
    try:
        build = context.build()
        if build and restarting and not (context.rebuilds_itself and context.difference(build)):
            compiled = build.compiled
        else:
            schemas = input_schemas(context, schemas)
            flink.enter_context(running_jvm())
            try:
                compiled = compile_stream(context, schemas, earlier)
                findings += _warnings(context.settings, compiled)
            except SettingError as error:
                # A release may refuse what an earlier one built, and would rebuild it though nobody edited it.
                if not (build and restarting and build.compiled.logic == context.settings.logic):
                    raise
                compiled = build.compiled
                findings.append(replace(Finding.of(error, error.at), level="warning"))
        for each in compiled.inputs:  # one that stays as it is may read another that does not
            if each.role == "events" and each.name in context.upstreams:
                require_final_events(context, each.name, earlier.get(each.schema.topic))
        if difference := build and not context.rebuilds_itself and context.difference(build):
            findings.append(Finding(difference, level="warning" if restarting else "error"))
    except CdcError as error:
        findings.append(Finding.of(error, error.at if isinstance(error, SettingError) else ()))
    return findings, compiled


def input_schemas(context: StreamContext, given: Mapping[str, Schema]) -> dict[str, Schema]:
    schemas = dict(given)
    for name, (connector, topic) in context.upstreams.items():
        if topic not in schemas:
            if not ((record := context.record(connector.name, topic)) and record.schema):
                at = (*place_of(context.settings, name), "from")
                raise SettingError(at, f"nothing is known to feed the topic {topic}.", "Check the spelling.")
            schemas[topic] = record.schema
    return schemas


def _check_flink(context: StreamContext) -> list[Finding]:
    folder = next(each for each in (context.folder, *context.folder.parents) if os.path.exists(each))  # noqa: PTH110
    findings = []
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        findings.append(Finding(f"Flink's checkpoints cannot go in {folder}.", "Name another folder in flink.state."))
    try:
        if context.flink.cluster:
            cluster = FlinkCluster(context.flink.cluster)
            cluster.require_fit(context.settings.parallelism)
            if not cluster.retains_enough():
                problem = "The cluster keeps few checkpoints, so after a long outage the stream may need a rebuild."
                findings.append(Finding(problem, f"Set {RETAINED_KEY}: {RETAINED} on its JobManager.", level="warning"))
    except CdcError as error:
        findings.append(Finding.of(error))
    return findings


def _warnings(settings: StreamSettings, compiled: CompiledStream) -> Iterator[Finding]:
    problem = "with no `time`, existing rows are valid only from the snapshot, so older events will not join."
    remedy = "Name a column that says when each row became valid, or write `time: commit` to accept this."
    dated = any(each.role == "events" and each.clock and each.clock.kind == "column" for each in compiled.inputs)
    for each in compiled.inputs:
        if dated and each.role == "versions" and "time" not in settings.inputs[each.name].model_fields_set:
            yield Finding(problem, remedy, ("inputs", each.name), "warning")
    for column in unbroken_ties(settings.query, compiled.inputs):
        problem = f"in this query, ROW_NUMBER may take rows with the same {column} in any order."
        yield Finding(problem, "Add a second key to its ORDER BY, such as the id.", ("sql",), "warning")
