"""Tests all that a pipeline needs, and changes nothing."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

from confluent_kafka.admin import ClusterMetadata
from msgspec.structs import replace

from cdc.connector import Survey
from cdc.errors import CdcError, FatalError, Finding, KeyPath, TransientError, has_errors
from cdc.health.observer import no_topic_problem
from cdc.kafka import preflight, topic_config, topics
from cdc.kafka.checkpoint import Checkpoint
from cdc.kafka.clients import ACL_REMEDY, Kafka
from cdc.kafka.definitions import DefinitionTopic
from cdc.kafka.preflight import await_failover
from cdc.kafka.topic_config import TopicKind, require_compacted
from cdc.operations.deployment import needs_rollback
from cdc.operations.destroy import first_start_findings
from cdc.operations.orphans import find_orphans, out_of_reach
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.reader.ownership import AcceptedDatabase, ownership_errors
from cdc.schema import Schema
from cdc.settings import did_you_mean
from cdc.topic_names import definitions_topic
from cdc.worker.context import ViewContext
from cdc.worker.generations import TransformGuard, require_as_configured
from cdc.worker.shaping import ShapedView

# JOINED: Checks Kafka: its brokers, our rights, and the topics that the pipeline writes.


def survey_brokers(pipeline: LoadedPipeline) -> tuple[ClusterMetadata | None, list[Finding]]:
    """No cluster, if it is of no use."""
    try:
        cluster = await_failover(pipeline.kafka)
        if not (any_topic := list(cluster.topics)[:1]):
            _tried(preflight.require_groups, pipeline.kafka)  # so that Kafka makes its own
            any_topic = list(await_failover(pipeline.kafka).topics)[:1]
        for topic in topics.describe(pipeline.kafka, any_topic).values():
            topics.require_id(pipeline.kafka, topic)
    except CdcError as error:
        return None, [Finding.of(error, ("kafka", "brokers"))]
    return cluster, []


def pipeline_findings(
    pipeline: LoadedPipeline, cluster: ClusterMetadata, components: Collection[str], event_topics: Collection[str]
) -> list[Finding]:
    kafka, internal = pipeline.kafka, _internal_topics(pipeline, components)
    needed = [*internal, *event_topics]
    missing = [name for name in needed if name not in cluster.topics]
    builds = tuple(stream.build_prefix for name, stream in pipeline.streams.items() if name in components)
    existing = [name for name in cluster.topics if name in internal or name in event_topics or name.startswith(builds)]
    try:
        preflight.require_topics(kafka, needed)
        copies = topics.replication_factors(kafka, existing)
        configs = topics.configs(kafka, copies)
        for name in filter(configs.__contains__, needed):
            require_compacted(name, configs[name])
        findings = [
            _split(name) for name in existing if internal.get(name) and len(cluster.topics[name].partitions) > 1
        ]
        findings += _creation_findings(pipeline, cluster, missing, internal)
        findings += _replication_findings(pipeline, cluster, copies, configs)
    except CdcError as error:
        findings = [Finding.of(error, ("kafka",))]
    for require in (preflight.require_groups, preflight.require_transactions):
        findings += _tried(require, kafka)
    return findings


def _internal_topics(pipeline: LoadedPipeline, components: Collection[str]) -> dict[str, bool]:
    """Each with whether the order of all its records matters."""
    ordered = {definitions_topic(pipeline.name): True}
    for component in components:
        names, is_connector = pipeline.internal_topics(component), component in pipeline.connectors
        ordered |= {names.checkpoint: is_connector, names.dead_letters: False}
        if is_connector:
            ordered[names.schemas] = False
        if stream := pipeline.streams.get(component):
            ordered[stream.requests_topic] = True
    return ordered


def _split(name: str) -> Finding:
    problem = f"The topic {name} has several partitions, and its records must stay in one order."
    return Finding(problem, "Stop the pipeline, and delete the topic so that it is made anew with one.", ("kafka",))


def _creation_findings(
    pipeline: LoadedPipeline, cluster: ClusterMetadata, missing: list[str], internal: Collection[str]
) -> list[Finding]:
    if not missing:
        return []
    kafka, known = pipeline.kafka, topic_config.known_brokers(cluster)
    try:
        topics.create(kafka, [name for name in missing if name in internal], TopicKind.INTERNAL, validate_only=True)
        topics.create(kafka, [name for name in missing if name not in internal], TopicKind.EVENTS, validate_only=True)
    except topics.TooFewBrokers as error:
        if (kafka.settings.replication or 0) <= known:
            return [Finding(error.problem, error.remedy, ("kafka",), "warning")]
        problem = f"{kafka.settings.replication} copies need as many brokers, and Kafka has {known}."
        return [Finding(problem, "Lower it, or leave it out.", ("kafka", "replication"))]
    except FatalError as error:
        return [Finding(f"Cannot create {_some(missing)}. {error.problem}", error.remedy, ("kafka",))]
    return []


def _replication_findings(
    pipeline: LoadedPipeline,
    cluster: ClusterMetadata,
    copies: Mapping[str, int],
    configs: Mapping[str, Mapping[str, str]],
) -> Iterator[Finding]:
    """Warnings, since refusing to start would lose more than it saves."""
    known = topic_config.known_brokers(cluster)
    wanted = pipeline.kafka.settings.replication or min(topic_config.DEFAULT_REPLICATION, known)
    if few := [name for name in copies if copies[name] < wanted]:
        problem = f"Kafka keeps fewer than {wanted} copies of {_some(few)}, so a broker's failure can lose records."
        remedy = "Add replicas with kafka-reassign-partitions, or set kafka.replication to what you want."
        yield Finding(problem, remedy, ("kafka",), "warning")
    if unsafe := {name: each for name in copies if (each := topic_config.unsafe_settings(copies[name], configs[name]))}:
        safe = ",".join(sorted({f"{key}={value}" for each in unsafe.values() for key, value in each.items()}))
        problem = f"Without {safe} on {_some(unsafe)}, a broker's failure can lose records."
        remedy = "Set that yourself. `cdc run` does so only where the topic has no such setting of its own."
        yield Finding(problem, remedy, ("kafka",), "warning")
    needed = {name: min(copies[name], int(configs[name].get(topic_config.MIN_IN_SYNC, 1))) for name in copies}
    if stalled := [name for name in needed if needed[name] > len(cluster.brokers)]:
        problem = f"Too few brokers are up for the {topic_config.MIN_IN_SYNC} of {_some(stalled)}."
        yield Finding(problem, "Nothing is written there until more are back.", ("kafka",), "warning")


def _tried(require: Callable[[Kafka], None], kafka: Kafka) -> list[Finding]:
    try:
        require(kafka)
    except CdcError as error:
        return [
            Finding(
                error.problem, error.remedy, ("kafka",), "warning" if isinstance(error, TransientError) else "error"
            )
        ]
    return []


def _some(names: Collection[str]) -> str:
    return f"the topic {min(names)}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")


# JOINED: Checks a topic that someone else writes.


def survey_topic(pipeline: LoadedPipeline, plan: ViewPlan, store_answers: bool) -> tuple[Schema | None, list[Finding]]:
    """Its rows' schema, if they show one yet."""
    name = plan.source.topic
    findings: list[Finding] = []
    try:
        if (topic := topics.find(pipeline.kafka, name)) is None:
            remedy = "Check the spelling. The view waits until its writer has made it."
            return None, [Finding(no_topic_problem(plan), remedy, level="warning")]
        findings += _policy_findings(name, topics.configs(pipeline.kafka, [name])[name]["cleanup.policy"])
        with closing(ViewContext(pipeline, plan)) as context:
            generations = []
            with suppress(CdcError):  # the view's own check reports it
                generations = context.view.generations() if store_answers else []
            supply = context.feed.describe(topic, generations)
    except CdcError as error:
        return None, [*findings, Finding.of(error)]
    return supply.schema if supply else None, findings


def _policy_findings(name: str, policy: str) -> list[Finding]:
    if policy == "compact":
        return []
    problem = (
        f"The topic {name} has cleanup.policy={policy}, so it is not just compacted: it loses rows as they age, "
        "and a view that is filled or rebuilt from it lacks them."
    )
    return [Finding(problem, "Ask its owner to set cleanup.policy=compact.", level="warning")]


# JOINED: Tests all that a pipeline needs, and changes nothing.


def check(
    pipeline: LoadedPipeline,
    only: Collection[str] = (),
    restarting: bool = False,
    accepted: Mapping[str, AcceptedDatabase] | None = None,
) -> list[Finding]:
    """Findings whose `at` starts at the top of the file.

    If `restarting`, trouble with one table or view that has run before is a warning, and stops no other.
    """
    connectors = [name for name in pipeline.connectors if not only or name in only]
    sinks = [name for name in pipeline.sinks if not only or name in only]
    with ThreadPoolExecutor() as threads:
        # Side by side, since each server that is away takes its time-out.
        sink_checks = {name: threads.submit(pipeline.sinks[name].check) for name in sinks}
        cluster, findings = survey_brokers(pipeline)
        kafka_answers = cluster is not None
        saved = {name: _saved_states(pipeline, name) for name in connectors} if kafka_answers else {}
        running = {topic for states in saved.values() for topic in states} if restarting else set()
        sources = _survey_sources(pipeline, connectors, running, saved)
        findings, schemas = findings + sources.findings, sources.schemas
        streams = [name for name in pipeline.streams if name in connectors]
        if streams and not has_errors(findings):
            survey = pipeline.stream_engine.check(streams, schemas, restarting)
            findings, schemas = findings + survey.findings, schemas | survey.schemas
        if cluster is not None:
            findings += (about_kafka := pipeline_findings(pipeline, cluster, [*connectors, *sinks], schemas))
            findings += first_start_findings(pipeline, connectors, schemas)
            findings += _ownership_findings(pipeline, accepted or {}, about_kafka)

    for name in sinks:
        findings += _under(("sinks", name), sink_checks[name].result())
        reachable = not has_errors(sink_checks[name].result())
        for plan in (each for each in pipeline.views if each.sink == name):
            if plan.source.foreign:
                schema, about_topic = survey_topic(pipeline, plan, reachable) if kafka_answers else (None, [])
                findings += _view_findings(pipeline, plan, schema, reachable, restarting, about_topic)
            else:
                findings += _view_findings(pipeline, plan, schemas.get(plan.source.topic), reachable, bool(running))
    if not (restarting or has_errors(findings)):
        findings += _definition_findings(pipeline)
    return findings


def _definition_findings(pipeline: LoadedPipeline) -> list[Finding]:
    """Not for a start, which has `--rollback`, and should not wait for a search of the stores."""
    try:
        refusal = needs_rollback(pipeline, DefinitionTopic(pipeline.kafka, pipeline.name).read())
        orphans = find_orphans(pipeline)
    except CdcError as error:
        return [Finding(f"Cannot look for orphans: {error.problem}", error.remedy, level="warning")]
    findings = [Finding.of(refusal)] if refusal else []
    findings += [Finding(out_of_reach(name), level="warning") for name in orphans.components]
    if orphans.views or orphans.topics:
        problem = (
            f"The file no longer names {len(orphans.views)} view(s) and {len(orphans.topics)} topic(s) that it made."
        )
        remedy = "`cdc plan` lists them, and `cdc destroy --orphans` removes them."
        findings.append(Finding(problem, remedy, level="warning"))
    return findings


def _saved_states(pipeline: LoadedPipeline, connector: str) -> dict[str, bytes]:
    try:
        with Checkpoint(pipeline.kafka, pipeline.internal_topics(connector)) as checkpoint:
            return {topic: bytes(each.state) for topic, each in checkpoint.catch_up(stable=True).sources().items()}
    except CdcError:
        return {}  # `refusals` reads it too, and reports why it cannot


def _survey_sources(
    pipeline: LoadedPipeline,
    connectors: Iterable[str],
    running: Collection[str],
    saved: Mapping[str, Mapping[str, bytes]],
) -> Survey:
    """Of the connectors that are no streams."""
    findings: list[Finding] = []
    schemas: dict[str, Schema] = {}
    streamed = {each.topic for stream in pipeline.streams.values() for each in stream.upstreams.values()}
    for name in (each for each in connectors if each not in pipeline.streams):
        plans = [plan for plan in pipeline.views if plan.source.connector == name]
        needed = {plan.source.topic for plan in plans} | streamed
        survey = pipeline.connectors[name].check_saved(needed, running, saved.get(name, {}))
        findings += _under(("connectors", name), survey.findings)
        findings += [_clash(topic, name) for topic in survey.schemas.keys() & schemas.keys()]
        schemas |= survey.schemas
        if survey.schemas and not has_errors(survey.findings):
            findings += [_no_source(plan, survey.schemas) for plan in plans if plan.source.topic not in schemas]
    return Survey(findings, schemas)


def _ownership_findings(
    pipeline: LoadedPipeline, accepted: Mapping[str, AcceptedDatabase], told: Sequence[Finding]
) -> list[Finding]:
    """Of every connector, whatever `only` says: a sink would copy another database's rows."""
    found = [Finding.of(error, ("connectors", name)) for name, error in ownership_errors(pipeline, accepted)]
    is_denied = any(each.remedy == ACL_REMEDY for each in told)  # Kafka has several wordings for one missing right
    problems = {each.problem for each in told}
    return [each for each in found if each.problem not in problems and not (is_denied and each.remedy == ACL_REMEDY)]


def _view_findings(
    pipeline: LoadedPipeline,
    plan: ViewPlan,
    schema: Schema | None,
    reachable: bool,
    lenient: bool,
    about_topic: Iterable[Finding] = (),
) -> list[Finding]:
    view = ShapedView(pipeline, plan)
    findings = _under(("from",), about_topic) + (view.check(schema) if schema else [])
    generations = []
    try:
        if reachable:
            generations = view.generations()
            if not pipeline.rebuilds_itself:
                require_as_configured(generations, plan)
            if schema:
                TransformGuard(pipeline, plan).require_compatible(generations, schema)
    except CdcError as error:
        findings.append(Finding.of(error))
    if generations and lenient:
        findings = [replace(finding, level="warning") for finding in findings]
    return _under(plan.place, findings)


def _no_source(plan: ViewPlan, schemas: Iterable[str]) -> Finding:
    problem = f"No table feeds the topic {plan.source.topic} yet, so this view waits for one."
    return Finding(problem, did_you_mean(plan.source.topic, schemas), (*plan.place, "from"), "warning")


def _clash(topic: str, connector: str) -> Finding:
    return Finding(f"Another connector writes {topic} too.", "Give one another `topic:`.", ("connectors", connector))


def _under(place: KeyPath, findings: Iterable[Finding]) -> list[Finding]:
    return [replace(finding, at=(*place, *finding.at)) for finding in findings]
