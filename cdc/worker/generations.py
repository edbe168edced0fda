"""Decides which generations of a view to fill."""

from collections.abc import Sequence

from cdc.config.pipeline import ViewPlan
from cdc.errors import FatalError
from cdc.log.checkpoint import SourceRecord
from cdc.log.topics import Topic
from cdc.schema import Schema
from cdc.sink import Generation, Origin, View


def origin_of(topic: Topic, schema: Schema) -> Origin:
    return Origin(topic.name, topic.id, schema.key_since)


def require_as_configured(generations: Sequence[Generation], plan: ViewPlan) -> None:
    """Changed settings are applied by a rebuild, never by surprise."""
    if generations and not any(each.as_configured and each.origin.topic == plan.source.topic for each in generations):
        raise FatalError(
            f"The view {plan.label} was built from other settings than the pipeline file now has.",
            f"Apply them with `cdc rebuild {plan.label}`, or put the old ones back.",
        )


def require_fit(view: View, schema: Schema, plan: ViewPlan, outcome: str = "is stopped") -> None:
    """Warnings are for `cdc check` to show, and stop nothing."""
    for finding in view.check(schema):
        if finding.level == "error":
            raise FatalError(f"The view {plan.label} {outcome}. {finding.problem}", finding.remedy)


def fillable(generations: Sequence[Generation], origin: Origin) -> list[Generation]:
    """Those that the view's present settings and topic can go on filling. If there is none, one is needed."""
    return [each for each in generations if each.as_configured and each.origin == origin]


def is_whole(record: SourceRecord | None, origin: Origin) -> bool:
    """Whether the checkpoint vouches that this origin has every row. Until then, a switch to it could lose some."""
    if record is None or record.schema is None or record.refresh or record.problem:
        return False
    return origin_of(record.topic, record.schema) == origin
