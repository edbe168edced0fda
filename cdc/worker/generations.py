"""Which generations of a view can be filled with its present settings.

A generation is one filling of a view, such as one index behind an alias. Readers see only the live one.
"""

from collections.abc import Sequence
from functools import lru_cache

from cdc.errors import FatalError
from cdc.kafka.checkpoint import SchemaTopic
from cdc.kafka.topics import Topic
from cdc.pipeline import LoadedPipeline, ViewPlan
from cdc.schema import Schema
from cdc.sink import Generation, Origin
from cdc.worker.shaping import ShapedView, lost_dependency
from cdc.worker.stateless_store import CHANGES


def origin_of(topic: Topic, schema: Schema) -> Origin:
    return Origin(topic.name, topic.id, schema.key_since)


def live_generation(generations: Sequence[Generation]) -> Generation | None:
    return next((each for each in generations if each.live), None)


def is_as_configured(generation: Generation, plan: ViewPlan) -> bool:
    origin, source = generation.origin, plan.source
    read_alike = (origin.reading and origin.reading.asked) == (source.foreign and source.foreign.asked)
    return generation.as_configured and origin.topic == source.topic and read_alike


def is_edited(generations: Sequence[Generation], plan: ViewPlan) -> bool:
    return bool(generations) and not any(is_as_configured(each, plan) for each in generations)


def edit_problem(plan: ViewPlan) -> str:
    return f"The view {plan.label} was built from other settings than the pipeline file now has."


def require_as_configured(generations: Sequence[Generation], plan: ViewPlan) -> None:
    """Raises if the view was edited. It is for `rebuild: manual`, under which no worker applies an edit."""
    if is_edited(generations, plan):
        raise FatalError(edit_problem(plan), f"Apply them with `cdc rebuild {plan.label}`, or put the old ones back.")


def require_compatible(view: ShapedView, schema: Schema, plan: ViewPlan, outcome: str = "is stopped") -> None:
    """Raises if the view's settings do not fit such rows. Warnings are for `cdc check` to show, and stop nothing."""
    for finding in view.check(schema):
        if finding.level == "error":
            raise FatalError(f"The view {plan.label} {outcome}. {finding.problem}", finding.remedy)


def fillable(generations: Sequence[Generation], origin: Origin) -> list[Generation]:
    """Returns the generations that match the view's settings and topic. If there is none, one is needed."""
    return [each for each in generations if each.as_configured and each.origin == origin and not each.restored]


def is_reopened(generation: Generation, generations: Sequence[Generation]) -> bool:
    """Whether it is an earlier generation that a rollback is catching up."""
    return any(each.live and each.created_ms > generation.created_ms for each in generations)


def restored_warning(generations: Sequence[Generation], plan: ViewPlan) -> str | None:
    """What to tell the user while a generation that came from a backup is live."""
    if restored := next((each for each in generations if each.live and each.restored), None):
        if restored.name == CHANGES:
            return f"The server of {plan.label} has restarted, and may have lost the last changes. They are sent again."
        return f"{restored.name} was restored from a backup. It serves {plan.label} until a new generation is filled."
    return None


def kept_generation_ids(view: ShapedView) -> set[str]:
    """The generations whose dead letters and progress still matter. The previous one may be rolled back to."""
    # Asked on both sides of the listing, since a switch or a rollback may move one from there to here.
    found = [view.previous(), *view.generations(), view.previous()]
    return {generation.id for generation in found if generation}


class TransformGuard:
    """Stops a view whose transform needs a column or an enum label that its rows have lost.

    The newest schema alone cannot tell, since a name that it lacks may be one that the transform makes. So it is
    compared with the schemas that the generation has met. A new generation starts afresh.
    """

    def __init__(self, pipeline: LoadedPipeline, plan: ViewPlan) -> None:
        self._pipeline = pipeline
        self._plan = plan
        self.has_transform = bool(plan.shape.transform)
        self._history = lru_cache(maxsize=1)(self._read_history)  # so it is read once for each newest schema

    def require_compatible(self, generations: Sequence[Generation], newest: Schema) -> None:
        """Checks the generation that will serve: one that is being filled, or else the live one."""
        ours = (each for each in generations if is_as_configured(each, self._plan) and not each.restored)
        generation = min(ours, key=lambda each: each.live, default=None)
        if generation and (refusal := self.refusal(generation, newest)):
            raise refusal

    def refusal(self, generation: Generation, newest: Schema) -> FatalError | None:
        plan = self._plan
        if not (plan.shape.transform and plan.source.connector) or 0 < newest.declared_ms < generation.created_ms:
            return None
        for schema in self._history(plan.source.connector, newest):
            if lost := lost_dependency(plan.shape, schema, newest):
                return FatalError(
                    f"The view {plan.label} is stopped. {newest.topic} no longer has {lost}, which the view or "
                    f"its transform {plan.shape.transform} names.",
                    f"Edit them to match, or bring it back. If they do not need it, run `cdc rebuild {plan.label}`.",
                )
            if schema.declared_ms < generation.created_ms:
                break  # the generation was made for this schema
        return None

    def outdates(self, schema: Schema, newest: Schema) -> bool:
        """Whether rows of an older schema lack what the transform needs of the newest."""
        return bool(self.has_transform and lost_dependency(self._plan.shape, newest, schema))

    def _read_history(self, connector: str, newest: Schema) -> list[Schema]:
        """The topic's schemas, from the newest back."""
        with SchemaTopic(self._pipeline.kafka, self._pipeline.internal_topics(connector)) as schemas:
            known = schemas.catch_up(stable=True).all(newest.topic)
        return [each for each in reversed(known) if each.id <= newest.id or not newest.id]
