"""What `cdc check` and `cdc plan` say of stateless views."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from cdc.connector import Survey
from cdc.errors import Finding
from cdc.health.observer import Observer
from cdc.kafka.definitions import DefinitionTopic
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.schema import Schema
from cdc.worker.shaping import ShapedView

DeliveryStep = Literal["from_now", "from_beginning", "edited", "interrupted"]

_STEPS: dict[DeliveryStep, str] = {
    "from_now": "send the changes from now on to the new view {}",
    "from_beginning": "send every row, and then each change, to the new view {}",
    "edited": "send later changes to the view {} with its new settings, and nothing again",
    "interrupted": "report that the view {} may have missed changes: its topic or its rows' key is replaced",
}


class PlannedDelivery(Struct, frozen=True):
    """What would change for a stateless view."""

    name: str
    step: DeliveryStep

    def __str__(self) -> str:
        return _STEPS[self.step].format(self.name)


def planned_deliveries(
    observer: Observer, schemas: Mapping[str, Schema], replaced: Collection[str]
) -> Iterator[PlannedDelivery]:
    """`schemas` are those that the readers would declare, and `replaced` the topics that would be made again."""
    current = DefinitionTopic(observer.pipeline.kafka, observer.pipeline.name).read().current()
    for plan, view in observer.views.items():
        if not view.stateless:
            continue
        if not (generations := view.generations()):
            yield PlannedDelivery(plan.label, "from_beginning" if view.stateless.starts_at_beginning else "from_now")
            continue
        observer.read_checkpoint(plan)
        feed = observer.feed(plan, observer.topic(plan), generations)
        has_same_key = feed and schemas.get(plan.source.topic, feed.schema).key_kinds == feed.schema.key_kinds
        if not (feed and has_same_key) or feed.origin != generations[0].origin or plan.source.topic in replaced:
            yield PlannedDelivery(plan.label, "interrupted")
        elif current and current.in_force(plan.label) != plan.definition:
            yield PlannedDelivery(plan.label, "edited")


def old_row_findings(
    pipeline: LoadedPipeline, plans: Sequence[ViewPlan], survey: Survey, running: Collection[str]
) -> Iterator[Finding]:
    """A view gets an old row that was not logged from its topic. That is exact, but it delays each start."""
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


def at_start(pipeline: LoadedPipeline, sink: str, findings: Sequence[Finding]) -> list[Finding]:
    """A destination that is only told of changes is often someone else's, and must not keep the rest from starting."""
    for plan in (each for each in pipeline.views if each.sink == sink):
        with closing(ShapedView(pipeline, plan)) as view:
            if not view.stateless:
                return list(findings)
    return [replace(finding, level="warning") for finding in findings]
