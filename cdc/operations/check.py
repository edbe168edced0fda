"""Tests all that a pipeline needs, and changes nothing that stays."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

from confluent_kafka.admin import ClusterMetadata
from msgspec.structs import replace

from cdc.connector import RowSample, Survey
from cdc.errors import CdcError, FatalError, Finding, KeyPath, TransientError, has_errors
from cdc.health.figures import counted, duration_text
from cdc.health.observer import no_topic_problem, read_checkpoint, saved_states, topic_problem
from cdc.health.proof import why_unverifiable
from cdc.kafka import preflight, topic_config, topics
from cdc.kafka.checkpoint import TopicCheckpoint
from cdc.kafka.clients import ACL_REMEDY, Kafka
from cdc.kafka.dead_letters import outbox_topic
from cdc.kafka.definitions import DefinitionTopic
from cdc.kafka.topic_config import MIN_IN_SYNC, TopicKind
from cdc.operations.deployment import needs_rollback
from cdc.operations.orphans import find_orphans, out_of_reach
from cdc.operations.trials import trial_findings
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.reader.ownership import AcceptedDatabase, ownership_errors
from cdc.schema import Schema
from cdc.settings import did_you_mean
from cdc.topic_names import definitions_topic, failures_topic, verify_topic
from cdc.worker.context import ViewContext
from cdc.worker.foreign import ForeignFeed
from cdc.worker.generations import TransformGuard, require_as_configured
from cdc.worker.shaping import ShapedView

_KAFKA = ("kafka",)


def check(
    pipeline: LoadedPipeline,
    only: Collection[str] = (),
    restarting: bool = False,
    accepted: Mapping[str, AcceptedDatabase] | None = None,
    before_trials: Callable[[], None] = lambda: None,
) -> list[Finding]:
    """Returns findings whose `at` starts at the top of the file.

    If `restarting`, trouble with one table or view that has run before is a warning, and stops no other. Otherwise
    the views are tried out at the end. Only that step has anything to clean up, and `before_trials` announces it.
    """
    connectors = [name for name in pipeline.connectors if not only or name in only]
    sinks = [name for name in pipeline.sinks if not only or name in only]
    streams = [name for name in pipeline.streams if name in connectors]
    with ThreadPoolExecutor() as threads:
        # In parallel, since each unreachable server takes its time-out.
        sink_checks = {name: threads.submit(pipeline.sinks[name].check) for name in sinks}
        cluster, findings = survey_brokers(pipeline)
        saved, records = {}, dict[str, TopicCheckpoint]()
        for name in connectors if cluster else ():
            with suppress(CdcError):  # `ownership_errors` reads the checkpoint too, and reports why it cannot
                records |= (sources := read_checkpoint(pipeline, name).sources())
                saved[name] = saved_states(sources)
        running = {topic for states in saved.values() for topic in states} if restarting else set()
        schemas: dict[str, Schema] = {}
        for name in (each for each in connectors if each not in streams):
            findings += _source_findings(pipeline, name, running, saved.get(name, {}), schemas)
        if streams and not has_errors(findings):
            survey = pipeline.stream_engine.check(streams, schemas, restarting)
            findings, schemas = findings + survey.findings, schemas | survey.schemas
        if cluster:
            findings += (about_kafka := _kafka_findings(pipeline, cluster, [*connectors, *sinks], schemas))
            findings += _partition_findings(pipeline.kafka, cluster, schemas, records, restarting)
            for name, states in saved.items():
                outbox, topic = pipeline.connectors[name].outbox(), outbox_topic(pipeline.internal_topics(name))
                if outbox and topic in schemas and topic not in states:
                    findings += _under(("connectors", name), outbox.check_first_start())
            findings += _ownership_findings(pipeline, accepted or {}, about_kafka)

    view_samples = {}
    for name in sinks:
        of_sink = sink_checks[name].result()
        findings += _under(("sinks", name), _at_start(pipeline, name, of_sink) if restarting else of_sink)
        reachable = not has_errors(sink_checks[name].result())
        for plan in (each for each in pipeline.views if each.sink == name):
            if plan.source.foreign:
                sample, about_topic = _survey_foreign_topic(pipeline, plan, reachable) if cluster else (None, [])
                schema = sample.schema if sample else None
                findings += _view_findings(pipeline, plan, schema, reachable, restarting, about_topic)
            else:
                sample, schema = None, schemas.get(plan.source.topic)
                findings += _view_findings(pipeline, plan, schema, reachable, bool(running), [])
            if schema:
                view_samples[plan] = sample or RowSample(schema, {})
    if not (restarting or has_errors(findings)):
        findings += _definition_findings(pipeline)
        findings += _round_findings(pipeline, [name for name in connectors if name not in streams])
    if not (restarting or has_errors(findings)):  # so no row is read by a file that would reveal a hidden column
        before_trials()
        findings += trial_findings(pipeline, view_samples, saved)
    return findings


def _source_findings(
    pipeline: LoadedPipeline, name: str, running: set[str], saved: dict[str, bytes], schemas: dict[str, Schema]
) -> Iterator[Finding]:
    """Checks a connector that is not a stream, and adds its topics to `schemas`."""
    plans, place = [plan for plan in pipeline.views if plan.source.connector == name], ("connectors", name)
    streamed = {each.topic for stream in pipeline.streams.values() for each in stream.upstreams.values()}
    survey = pipeline.connectors[name].check_saved({plan.source.topic for plan in plans} | streamed, running, saved)
    yield from _under(place, survey.findings)
    yield from _old_row_findings(pipeline, plans, survey, running)
    for topic in survey.schemas.keys() & schemas.keys():
        yield Finding(f"Another connector writes {topic} too.", "Give one another `topic:`.", place)
    schemas |= survey.schemas
    if survey.schemas and not has_errors(survey.findings):
        for plan in (each for each in plans if each.source.topic not in schemas):
            problem = f"No table feeds the topic {plan.source.topic} yet, so this view waits for one."
            yield Finding(problem, did_you_mean(plan.source.topic, survey.schemas), (*plan.place, "from"), "warning")
        yield from filter(None, (_missing_unique_index(plan, survey) for plan in plans))


def _missing_unique_index(plan: ViewPlan, survey: Survey) -> Finding | None:
    """Only a warning, since an index on an expression or the application itself may keep the columns unique."""
    schema, shape = survey.schemas.get(plan.source.topic), plan.shape
    originals = {new: old for old, new in shape.rename.items()}
    columns = [originals.get(name, name) for name in shape.unique_fields]
    if not (schema and columns and set(columns) <= {each.name for each in schema.columns}) or shape.transform:
        return None
    if any(set(key) <= set(columns) for key in (schema.key, *survey.unique.get(schema.topic, ())) if key):
        return None
    problem = f"No unique index covers ({', '.join(columns)}). The view leaves out any rows that share those values."
    return Finding(problem, f"Add one, or put {', '.join(schema.key)} in the key.", (*plan.place, "key"), "warning")


def _old_row_findings(
    pipeline: LoadedPipeline, plans: Sequence[ViewPlan], survey: Survey, running: Collection[str]
) -> Iterator[Finding]:
    """A stateless view gets an old row that was not logged from its topic. That is exact, but delays each start."""
    cost = "its worker reads the whole topic at each start, and keeps it on disk"
    for plan in plans:
        if not (sql := survey.old_rows_sql.get(topic := plan.source.topic)):
            continue
        with closing(ShapedView(pipeline, plan)) as view:
            is_needed, is_used = view.needs_before(survey.schemas[topic]), view.uses_before(survey.schemas[topic])
        if is_needed:
            problem = f"This view needs each row's old values, which its table does not log. Without them {cost}."
            yield Finding(problem, "Have them logged:", plan.place, "warning" if topic in running else "error", sql)
        elif is_used:
            problem = f"The table does not log old rows. So to tell when a row leaves this view, {cost}."
            yield Finding(problem, "For a large table, have them logged:", plan.place, "warning", sql)


def _at_start(pipeline: LoadedPipeline, sink: str, findings: Sequence[Finding]) -> list[Finding]:
    """A destination that is only told of changes is often someone else's, and must not keep the rest from starting."""
    for plan in (each for each in pipeline.views if each.sink == sink):
        with closing(ShapedView(pipeline, plan)) as view:
            if not view.stateless:
                return list(findings)
    return [replace(finding, level="warning") for finding in findings]


def _ownership_findings(
    pipeline: LoadedPipeline, accepted: Mapping[str, AcceptedDatabase], reported: Sequence[Finding]
) -> list[Finding]:
    """Covers every connector, whatever `only` says: a sink would otherwise copy another database's rows."""
    found = [Finding.of(error, ("connectors", name)) for name, error in ownership_errors(pipeline, accepted)]
    is_denied = any(each.remedy == ACL_REMEDY for each in reported)  # Kafka has several wordings for one missing ACL
    problems = {each.problem for each in reported}
    return [each for each in found if each.problem not in problems and not (is_denied and each.remedy == ACL_REMEDY)]


def _view_findings(
    pipeline: LoadedPipeline,
    plan: ViewPlan,
    schema: Schema | None,
    reachable: bool,
    lenient: bool,
    of_topic: list[Finding],
) -> list[Finding]:
    view, generations = ShapedView(pipeline, plan), []
    findings = _under(("from",), of_topic) + (view.check(schema) if schema else [])
    try:
        if reachable:
            generations = view.generations()
            if not pipeline.rebuilds_itself:
                require_as_configured(generations, plan)
            if schema:
                TransformGuard(pipeline, plan).require_compatible(generations, schema)
    except CdcError as error:
        findings.append(Finding.of(error))
    finally:
        view.close()
    if generations and lenient:
        findings = [replace(finding, level="warning") for finding in findings]
    return _under(plan.place, findings)


def _survey_foreign_topic(
    pipeline: LoadedPipeline, plan: ViewPlan, reachable: bool
) -> tuple[RowSample | None, list[Finding]]:
    """Checks a topic that someone else writes, and gives its newest rows if it has any."""
    name, findings = plan.source.topic, []
    try:
        if (topic := topics.find(pipeline.kafka, name)) is None:
            remedy = "Check the spelling. The view waits until its writer has made it."
            return None, [Finding(no_topic_problem(plan), remedy, level="warning")]
        if (policy := topics.configs(pipeline.kafka, [name])[name]["cleanup.policy"]) != "compact":
            problem = (
                f"The topic {name} has cleanup.policy={policy}, so it is not just compacted: it loses rows as they "
                "age, and a view that is filled or rebuilt from it lacks them."
            )
            findings.append(Finding(problem, "Ask its owner to set cleanup.policy=compact.", level="warning"))
        with closing(ViewContext(pipeline, plan)) as context:
            generations = []
            with suppress(CdcError):  # the view's own check reports it
                generations = context.view.generations() if reachable else []
            assert isinstance(context.feed, ForeignFeed)
            described = context.feed.describe(topic, generations)
            return context.feed.sample(described) if described else None, findings
    except CdcError as error:
        return None, [*findings, Finding.of(error)]


def _definition_findings(pipeline: LoadedPipeline) -> list[Finding]:
    """A start skips these, since it has `--rollback`, and should not wait for a search of the stores."""
    try:
        refusal = needs_rollback(pipeline, DefinitionTopic(pipeline.kafka, pipeline.name).read())
        orphans = find_orphans(pipeline)
    except CdcError as error:
        return [Finding(f"Cannot look for orphans: {error.problem}", error.remedy, level="warning")]
    findings = [Finding.of(refusal)] if refusal else []
    findings += [Finding(out_of_reach(name), level="warning") for name in orphans.components]
    if orphans.views or orphans.topics:
        left = f"{counted(len(orphans.views), 'view')} and {counted(len(orphans.topics), 'topic')}"
        remedy = "`cdc plan` lists them, and `cdc destroy --orphans` removes them."
        findings.append(Finding(f"The file no longer names {left} that it made.", remedy, level="warning"))
    return findings


def _round_findings(pipeline: LoadedPipeline, sources: Collection[str]) -> list[Finding]:
    """Warns if `verify.rate` cannot take all views through a round within `verify.every`."""
    if (settings := pipeline.verify) is None:
        return []
    rows, reads = Counter[str](), 0
    with suppress(CdcError):  # it has answered a moment ago, and this is only advice
        for name in sources:
            rows.update({each.topic: each.rows for each in pipeline.connectors[name].plan({}, ()).snapshots})
    for plan in (each for each in pipeline.views if not why_unverifiable(pipeline, each)):
        if stream := pipeline.streams.get(plan.source.connector or ""):
            reads += sum(rows[each.topic] for each in stream.upstreams.values())
        else:
            reads += 2 * rows[plan.source.topic]
    if (needed := math.ceil(reads / settings.every.total_seconds())) <= settings.rate:
        return []
    problem = (
        f"Verifying all views takes up to {reads:,} reads, two for each row of each view. "
        f"At this rate that is {duration_text(reads / settings.rate)}, which is longer than `every`."
    )
    return [Finding(problem, f"Raise `rate` to {needed}, or raise `every`.", ("verify", "rate"), "warning")]


def survey_brokers(pipeline: LoadedPipeline) -> tuple[ClusterMetadata | None, list[Finding]]:
    """Gives no cluster if Kafka is unreachable or too old."""
    try:
        cluster = preflight.await_failover(pipeline.kafka)
        if not (any_topic := list(cluster.topics)[:1]):
            _access_findings(preflight.require_groups, pipeline.kafka)  # so that Kafka creates its offsets topic
            any_topic = list(preflight.await_failover(pipeline.kafka).topics)[:1]
        for topic in topics.describe(pipeline.kafka, any_topic).values():
            topics.require_id(pipeline.kafka, topic)
    except CdcError as error:
        return None, [Finding.of(error, ("kafka", "brokers"))]
    return cluster, []


def _kafka_findings(
    pipeline: LoadedPipeline, cluster: ClusterMetadata, components: Collection[str], event_topics: Collection[str]
) -> list[Finding]:
    """Checks the ACLs, and the topics that the pipeline writes."""
    kafka, internal, findings = pipeline.kafka, _internal_topics(pipeline, components), []
    needed = [*internal, *event_topics]
    builds = tuple(stream.build_prefix for name, stream in pipeline.streams.items() if name in components)
    existing = [name for name in cluster.topics if name in internal or name in event_topics or name.startswith(builds)]
    try:
        preflight.require_topics(kafka, needed)
        factors = topics.replication_factors(kafka, existing)
        configs = topics.configs(kafka, factors)
        for name in filter(configs.__contains__, needed):
            topic_config.require_compacted(name, configs[name])
        for name in (each for each in existing if internal.get(each) and len(cluster.topics[each].partitions) > 1):
            problem = f"The topic {name} has several partitions, and its records must stay in one order."
            remedy = "Stop the pipeline, and delete the topic so that it is created again with one."
            findings.append(Finding(problem, remedy, _KAFKA))
        if missing := [name for name in needed if name not in cluster.topics]:
            findings += _creation_findings(kafka, cluster, missing, internal)
        findings += _replication_findings(kafka, cluster, factors, configs)
    except CdcError as error:
        findings = [Finding.of(error, _KAFKA)]
    for require in (preflight.require_groups, preflight.require_transactions):
        findings += _access_findings(require, kafka)
    return findings


def _partition_findings(
    kafka: Kafka,
    cluster: ClusterMetadata,
    event_topics: Collection[str],
    records: Mapping[str, TopicCheckpoint],
    restarting: bool,
) -> Iterator[Finding]:
    counts = {name: len(cluster.topics[name].partitions) for name in event_topics if name in cluster.topics}
    grown = [name for name in counts if name in records and counts[name] != records[name].topic.partitions]
    with suppress(CdcError):  # `_kafka_findings` has met it too
        for name, topic in topics.describe(kafka, grown).items():
            if topic.id == records[name].topic.id:
                problem, _, remedy = (topic_problem(records[name], topic) or "").partition("\n")
                yield Finding(problem, remedy.strip(), ("kafka", "partitions"), "warning" if restarting else "error")
    wanted = kafka.settings.partitions
    if not restarting and (others := [name for name in counts if counts[name] != wanted and name not in grown]):
        problem = f"This applies only to new topics, so {_some(others)} will not get {counted(wanted, 'partition')}."
        remedy = "To change a topic's count, delete it: it is created again, and refilled. Never add partitions to it."
        yield Finding(problem, remedy, ("kafka", "partitions"), "warning")


def _internal_topics(pipeline: LoadedPipeline, components: Collection[str]) -> dict[str, bool]:
    """Maps each topic to whether the order of all its records matters."""
    ordered = {definitions_topic(pipeline.name): True, failures_topic(pipeline.name): False}
    if pipeline.verify:
        ordered[verify_topic(pipeline.name)] = False
    for component in components:
        names, is_connector = pipeline.internal_topics(component), component in pipeline.connectors
        ordered |= {names.checkpoint: is_connector, names.dead_letters: False}
        if is_connector:
            ordered[names.schemas] = False
        if stream := pipeline.streams.get(component):
            ordered[stream.requests_topic] = True
    return ordered


def _creation_findings(
    kafka: Kafka, cluster: ClusterMetadata, missing: list[str], internal: Collection[str]
) -> Iterator[Finding]:
    try:
        topics.create(kafka, [name for name in missing if name in internal], TopicKind.INTERNAL, validate_only=True)
        topics.create(kafka, [name for name in missing if name not in internal], TopicKind.EVENTS, validate_only=True)
    except topics.TooFewBrokers as error:
        if (kafka.settings.replication or 0) <= (known := topic_config.known_brokers(cluster)):
            yield Finding(error.problem, error.remedy, _KAFKA, "warning")
        else:
            problem = f"{kafka.settings.replication} replicas need as many brokers, and Kafka has {known}."
            yield Finding(problem, "Lower it, or leave it out.", ("kafka", "replication"))
    except FatalError as error:
        yield Finding(f"Cannot create {_some(missing)}. {error.problem}", error.remedy, _KAFKA)


def _replication_findings(
    kafka: Kafka, cluster: ClusterMetadata, factors: Mapping[str, int], configs: Mapping[str, Mapping[str, str]]
) -> Iterator[Finding]:
    """These are warnings, since refusing to start would lose more than it saves."""
    wanted = kafka.settings.replication or min(topic_config.DEFAULT_REPLICATION, topic_config.known_brokers(cluster))
    if few := [name for name in factors if factors[name] < wanted]:
        problem = f"Kafka keeps fewer than {wanted} replicas of {_some(few)}, so a broker's failure can lose records."
        remedy = "Add replicas with kafka-reassign-partitions, or set kafka.replication to what you want."
        yield Finding(problem, remedy, _KAFKA, "warning")
    if unsafe := {name: fix for name in factors if (fix := topic_config.unsafe_settings(factors[name], configs[name]))}:
        safe = ",".join(sorted({f"{key}={value}" for fix in unsafe.values() for key, value in fix.items()}))
        problem = f"Without {safe} on {_some(unsafe)}, a broker's failure can lose records."
        remedy = "Set that yourself. `cdc run` does so only where the topic has no such setting of its own."
        yield Finding(problem, remedy, _KAFKA, "warning")
    needed = {name: min(factors[name], int(configs[name].get(MIN_IN_SYNC, 1))) for name in factors}
    if stalled := [name for name in needed if needed[name] > len(cluster.brokers)]:
        problem = f"Too few brokers are up for the {MIN_IN_SYNC} of {_some(stalled)}."
        yield Finding(problem, "Nothing is written there until more are back.", _KAFKA, "warning")


def _access_findings(require: Callable[[Kafka], None], kafka: Kafka) -> list[Finding]:
    try:
        require(kafka)
    except CdcError as error:
        is_transient = isinstance(error, TransientError)
        return [Finding(error.problem, error.remedy, _KAFKA, "warning" if is_transient else "error")]
    return []


def _some(names: Collection[str]) -> str:
    return f"the topic {min(names)}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _under(place: KeyPath, findings: Iterable[Finding]) -> list[Finding]:
    return [replace(finding, at=(*place, *finding.at)) for finding in findings]
