"""Decides when a view gets a new generation, and when an old one is removed."""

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
    live_generation,
    require_as_configured,
    require_compatible,
)

log = structlog.get_logger()

EXPIRY_CHECK_SECONDS = 60
RETRY_SECONDS = 5


class GenerationLifecycle:
    """Creates and discards the generations of one view."""

    def __init__(self, context: ViewContext) -> None:
        self.is_standby = False  # a later definition has other settings for the view
        self.failure: FatalError | None = None  # why an edit cannot be built
        self._retry = Interval(RETRY_SECONDS)
        self._context = context
        self._plan = context.plan
        self._view = context.view
        self._automatic = context.pipeline.rebuilds_itself
        self._history = context.kafka.settings.history.total_seconds()
        self._expiry_check = Interval(min(EXPIRY_CHECK_SECONDS, self._history))
        self._needs_rebuild: tuple[str, Schema, str | None] | None = None  # the last generation, schema and answer
        self._rebuilt_for: Schema | None = None
        self._log = log.bind(view=self._plan.label)

    def create_if_needed(self, generations: Sequence[Generation], feed: FeedDescription) -> bool:
        """Returns whether it made a generation."""
        if not is_edited(generations, self._plan):
            self.failure, self.is_standby = None, False
            require_compatible(self._view, feed.schema, self._plan)
            self._context.transform_guard.require_compatible(generations, feed.schema)
            return self._create_unless_usable(generations, feed)
        if not self._may_apply_edit(generations, feed):
            self.failure = None
            return False
        if self.failure and not self._retry.due():
            return False
        try:
            require_compatible(self._view, feed.schema, self._plan, "cannot be rebuilt")
            return self._create_unless_usable(generations, feed)
        except FatalError as error:  # not raised, so that the live generation is still kept up to date
            self.failure = error
            self._retry.restart()
        self._context.checkpoint.write_failed_edit(generations[0].id, self._plan.definition, str(self.failure))
        return False

    def discard_obsolete(self, generations: Sequence[Generation]) -> None:
        if (live := live_generation(generations)) is None:
            return
        # Those that an edit began, if the edit has been taken back. The definitions are read last, since a generation
        # is made only after its own definition has become current.
        begun = [each for each in generations if not (each.live or each.restored or is_as_configured(each, self._plan))]
        if begun and is_as_configured(live, self._plan) and self._context.age() == "current":
            for each in begun:
                self._log.info("Discarding a generation that other settings began", generation=each.name)
                self._view.discard(each)
        # The previous one holds rows that were deleted since, and after a while the topic can no longer catch it up.
        if self._expiry_check.due() and len(generations) == 1 and (previous := self._view.previous()):
            switched_ms = max(live.created_ms, self._context.checkpoint.catch_up().hold_ms(live.id))
            if now_ms() - switched_ms > self._history * 1000 and self._view.generations() == generations:
                self._log.info("Removing the previous generation: kafka.history has passed", generation=previous.name)
                self._view.discard(previous)

    def _may_apply_edit(self, generations: Sequence[Generation], feed: FeedDescription) -> bool:
        """The topic's rows may not even fit an edit until the reader has refreshed them."""
        if not self._is_current():
            return False
        if not self._automatic:
            require_as_configured(generations, self._plan)
        return self._context.topic_is_complete(feed.origin)

    def _create_unless_usable(self, generations: Sequence[Generation], feed: FeedDescription) -> bool:
        reason = edit_problem(self._plan) if is_edited(generations, self._plan) else None
        if newest := min(fillable(generations, feed.origin), key=lambda each: each.live, default=None):
            reason = self._why_replace(newest, feed.schema)
            if not (reason and self._automatic and self._context.topic_is_complete(feed.origin)):
                return False
        if not self._is_current():
            return False
        if reason:
            self._log.info("Rebuilding", because=reason)
        self._view.create(feed.origin, feed.schema, known=generations)
        self._rebuilt_for = feed.schema
        return True

    def _why_replace(self, generation: Generation, schema: Schema) -> str | None:
        if self._context.checkpoint.missed_deletes(generation.id):  # as its consumer last read or wrote it
            return missed_deletes_problem(self._plan)
        if self._needs_rebuild is None or self._needs_rebuild[:2] != (generation.id, schema):
            reason = self._view.needs_rebuild(generation, schema)
            self._needs_rebuild = generation.id, schema, reason
            if reason and (not self._automatic or self._rebuilt_for == schema):
                self._log.error(reason, remedy=f"Run `cdc rebuild {self._plan.label}`.")
        # If a generation that was made for these very rows does not fit them, nor would the next.
        return None if self._rebuilt_for == schema else self._needs_rebuild[2]

    def _is_current(self) -> bool:
        if (age := self._context.age()) == "unknown":
            raise FatalError(
                f"The view {self._plan.label} is not as `cdc run` found it: its transform's code was edited since.",
                "Restart `cdc run` to apply the edit.",
            )
        self.is_standby = age == "earlier"
        return age == "current"
