"""Decides when a view gets a new generation, and when an old one goes."""

from collections.abc import Sequence

import structlog

from cdc.errors import FatalError
from cdc.kafka.checkpoint import now_ms
from cdc.retry import Interval
from cdc.schema import Schema
from cdc.sink import Generation
from cdc.worker.consumer import missed_deletes_problem
from cdc.worker.context import ViewContext
from cdc.worker.feed import FeedDescription
from cdc.worker.generations import (
    edit_problem,
    fillable,
    is_as_configured,
    is_edited,
    require_as_configured,
    require_compatible,
)

log = structlog.get_logger()

EXPIRY_CHECK_SECONDS = 60
RETRY_SECONDS = 5


class GenerationLifecycle:
    def __init__(self, context: ViewContext) -> None:
        self.stands_by = False  # a later definition has other settings for the view
        self.failure: FatalError | None = None  # why an edit cannot be built
        self._retry = Interval(RETRY_SECONDS)
        self._context = context
        self._plan = context.plan
        self._view = context.view
        self._automatic = context.pipeline.rebuilds_itself
        self._history = context.kafka.settings.history.total_seconds()
        self._expiry_check = Interval(min(EXPIRY_CHECK_SECONDS, self._history))
        self._misfit: tuple[str, Schema, str | None] | None = None  # of the generation and schema last looked at
        self._rebuilt_for: Schema | None = None
        self._log = log.bind(view=self._plan.label)

    def provide(self, generations: Sequence[Generation], supply: FeedDescription) -> bool:
        """Makes the generation that is needed, if any, and says whether it did."""
        if not is_edited(generations, self._plan):
            self.failure, self.stands_by = None, False
            require_compatible(self._view, supply.schema, self._plan)
            self._context.transform_guard.require_compatible(generations, supply.schema)
            return self._create_if_needed(generations, supply)
        if self._awaits_turn(generations, supply):
            self.failure = None
            return False
        if self.failure and not self._retry.due():
            return False
        try:
            require_compatible(self._view, supply.schema, self._plan, "cannot be rebuilt")
            return self._create_if_needed(generations, supply)
        except FatalError as error:  # not raised, so that the live generation is still kept up to date
            self.failure = error
            self._retry.restart()
        self._context.checkpoint.write_failed_edit(generations[0].id, self._plan.definition, str(self.failure))
        return False

    def _awaits_turn(self, generations: Sequence[Generation], supply: FeedDescription) -> bool:
        """Whether an edit cannot be applied yet. The topic's rows may not even fit it until they are read again."""
        if not self._is_current():
            return True
        if not self._automatic:
            require_as_configured(generations, self._plan)
        return not self._context.topic_is_complete(supply.origin)

    def _create_if_needed(self, generations: Sequence[Generation], supply: FeedDescription) -> bool:
        newest = min(fillable(generations, supply.origin), key=lambda each: each.live, default=None)
        reason = edit_problem(self._plan) if is_edited(generations, self._plan) else None
        if newest:
            reason = self._why_replace(newest, supply.schema)
            if not (reason and self._automatic and self._context.topic_is_complete(supply.origin)):
                return False
        if not self._is_current():
            return False
        if reason:
            self._log.info("Rebuilding", because=reason)
        self._view.create(supply.origin, supply.schema, known=generations)
        self._rebuilt_for = supply.schema
        return True

    def discard_what_is_over(self, generations: Sequence[Generation]) -> None:
        if (live := next((each for each in generations if each.live), None)) is None:
            return
        # What another definition began, if the live one's has come back. The definitions are read last: a
        # generation is made only after its own has become current.
        others = [
            each for each in generations if not (each.live or each.restored or is_as_configured(each, self._plan))
        ]
        if others and is_as_configured(live, self._plan) and self._context.age() == "current":
            for each in others:
                self._log.info("Discarding a generation that other settings began", generation=each.name)
                self._view.discard(each)
        # It holds rows that were deleted since, and by now the topic could no longer catch it up.
        if self._expiry_check.due() and len(generations) == 1 and (previous := self._view.previous()):
            switched_ms = max(live.created_ms, self._context.checkpoint.catch_up().hold_ms(live.id))
            if now_ms() - switched_ms > self._history * 1000 and self._view.generations() == generations:
                self._log.info("Removing the previous generation: kafka.history has passed", generation=previous.name)
                self._view.discard(previous)

    def _is_current(self) -> bool:
        if (age := self._context.age()) == "unknown":
            raise FatalError(
                f"The view {self._plan.label} is not as `cdc run` found it: its transform's code was edited since.",
                "Restart `cdc run` to apply the edit.",
            )
        self.stands_by = age == "earlier"
        return age == "current"

    def _why_replace(self, generation: Generation, schema: Schema) -> str | None:
        if self._context.checkpoint.missed_deletes(generation.id):  # as its follower last read or wrote them
            return missed_deletes_problem(self._plan)
        if self._misfit is None or self._misfit[:2] != (generation.id, schema):
            self._misfit = generation.id, schema, self._view.needs_rebuild(generation, schema)
            if self._misfit[2] and (not self._automatic or self._rebuilt_for == schema):
                self._log.error(self._misfit[2], remedy=f"Run `cdc rebuild {self._plan.label}`.")
        # If one that was made for these very rows does not fit them, nor would the next.
        return None if self._rebuilt_for == schema else self._misfit[2]
