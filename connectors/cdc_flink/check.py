"""What `check` finds of a stream. It changes nothing but the cache, where it installs Flink."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from msgspec.structs import replace

from cdc.connector import Survey
from cdc.errors import CdcError, Finding
from cdc.schema import Schema
from cdc_flink.build import CompiledStream, open_build
from cdc_flink.cluster import RETAINED, RETAINED_KEY, FlinkCluster
from cdc_flink.compiler import compile_stream, input_records, require_final_events
from cdc_flink.context import StreamContext
from cdc_flink.inputs import StreamConfigError, place_of, unbroken_ties
from cdc_flink.jvm import running_jvm


def check_streams(streams: Sequence[StreamContext], schemas: Mapping[str, Schema], restarting: bool) -> Survey:
    """`schemas` are what the sources would declare now. If `restarting`, a build that will stay is taken as it is."""
    findings: list[Finding] = []
    blueprints: dict[str, CompiledStream] = {}
    own: dict[str, Schema] = {}
    failed: set[str] = set()
    with ExitStack() as flink:  # one start of Java for all of them, if any needs it
        for context in streams:
            topic, blueprint = context.names.topic, None
            if failed.isdisjoint(each.topic for each in context.upstreams.values()):
                found, blueprint = _survey(context, {**schemas, **own}, blueprints, restarting, flink)
                findings += [replace(each, at=("streams", context.names.stream, *each.at)) for each in found]
            if blueprint:
                blueprints[topic], own[topic] = blueprint, blueprint.schema(topic)
            else:
                failed.add(topic)
    return Survey(findings, own)


def _survey(
    context: StreamContext,
    schemas: Mapping[str, Schema],
    earlier: Mapping[str, CompiledStream],
    restarting: bool,
    flink: ExitStack,
) -> tuple[list[Finding], CompiledStream | None]:
    findings, blueprint = _surroundings(context), None
    try:
        record = context.record(context.names.stream, context.names.topic)
        build = open_build(record.state) if record else None
        if build and restarting and not (context.rebuilds_itself and context.difference(build)):
            blueprint = build.blueprint
        else:
            schemas = input_schemas(context, schemas)
            flink.enter_context(running_jvm())
            try:
                blueprint = compile_stream(context, schemas, earlier)
                findings += _undated_versions(context, blueprint) + _unbroken_ties(context, blueprint)
            except StreamConfigError as mistake:
                # A release may refuse what an earlier one built, and would rebuild it though nobody edited it.
                if not (build and restarting and build.blueprint.logic == context.settings.logic):
                    raise
                blueprint = build.blueprint
                findings.append(replace(Finding.of(mistake, mistake.at), level="warning"))
        for each in blueprint.inputs:  # one that stays as it is may read another that does not
            if each.role == "events" and each.name in context.upstreams:
                require_final_events(context, each.name, earlier.get(each.schema.topic))
        if difference := build and not context.rebuilds_itself and context.difference(build):
            findings.append(Finding(difference, level="warning" if restarting else "error"))
    except CdcError as error:
        findings.append(Finding.of(error, error.at if isinstance(error, StreamConfigError) else ()))
    return findings, blueprint


def input_schemas(context: StreamContext, given: Mapping[str, Schema]) -> dict[str, Schema]:
    schemas = dict(given)
    if any(each.topic not in schemas for each in context.upstreams.values()):
        schemas = {topic: r.schema for topic, r in input_records(context).items() if r and r.schema} | schemas
    for name, upstream in context.upstreams.items():
        if upstream.topic not in schemas:
            at = (*place_of(context.settings, name), "from")
            raise StreamConfigError(at, f"nothing is known to feed the topic {upstream.topic}.", "Check the spelling.")
    return schemas


def _undated_versions(context: StreamContext, blueprint: CompiledStream) -> list[Finding]:
    problem = "with no `time`, the rows that exist now hold only from when they are first read: older events find none."
    remedy = "Name a column that says from when a row holds, or write `time: commit` if that is as meant."
    dated = any(each.role == "events" and each.clock and each.clock.kind == "column" for each in blueprint.inputs)
    return [
        Finding(problem, remedy, ("inputs", each.name), "warning")
        for each in blueprint.inputs
        if dated and each.role == "versions" and "time" not in context.settings.inputs[each.name].model_fields_set
    ]


def _unbroken_ties(context: StreamContext, blueprint: CompiledStream) -> list[Finding]:
    remedy = "Add a second key to its ORDER BY, such as the id."
    return [
        Finding(
            f"in this query, ROW_NUMBER may take rows with the same {column} in any order.", remedy, ("sql",), "warning"
        )
        for column in unbroken_ties(context.settings.sql or "", blueprint.inputs)
    ]


def _surroundings(context: StreamContext) -> list[Finding]:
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
