"""Checks a topic that someone else writes."""

from contextlib import closing, suppress

from cdc.errors import CdcError
from cdc.finding import Finding
from cdc.log import topics
from cdc.monitor.observer import no_topic_problem
from cdc.pipeline import Pipeline, ViewPlan
from cdc.schema import Schema
from cdc.worker.context import Context


def survey_topic(pipeline: Pipeline, plan: ViewPlan, store_answers: bool) -> tuple[Schema | None, list[Finding]]:
    """Its rows' schema, if they show one yet."""
    name = plan.source.topic
    findings: list[Finding] = []
    try:
        if (topic := topics.find(pipeline.kafka, name)) is None:
            remedy = "Check the spelling. The view waits until its writer has made it."
            return None, [Finding(no_topic_problem(plan), remedy, level="warning")]
        findings += _policy_findings(name, topics.configs(pipeline.kafka, [name])[name]["cleanup.policy"])
        with closing(Context(pipeline, plan)) as context:
            generations = []
            with suppress(CdcError):  # the view's own check reports it
                generations = context.view.generations() if store_answers else []
            supply = context.feed.supply(topic, generations)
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
