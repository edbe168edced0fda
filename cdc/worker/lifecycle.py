"""Decides when a view gets a new generation, when that takes over from the live one, and when an old one goes."""

import math
import time
from collections.abc import Sequence
from contextlib import closing
from enum import Enum, auto

import structlog

from cdc.errors import FatalError
from cdc.kafka import topics
from cdc.kafka.checkpoint import SinkCheckpoint, now_ms
from cdc.kafka.groups import lag
from cdc.kafka.records import LiveKeys
from cdc.kafka.topics import Topic
from cdc.retry import Interval
from cdc.rows import VERSION_LIMIT
from cdc.schema import Schema
from cdc.sink import Generation
from cdc.worker.context import ViewContext
from cdc.worker.deletes import missed_deletes_problem
from cdc.worker.feed import FeedDescription
from cdc.worker.generations import (
    edit_problem,
    fillable,
    is_as_configured,
    is_edited,
    is_reopened,
    live_generation,
    require_as_configured,
    require_compatible,
)

log = structlog.get_logger()

EXPIRY_CHECK_SECONDS = 60
RETRY_SECONDS = 5  # until an edit that cannot be built is tried again
SHORT_ROUND_SECONDS = 2
ROUNDS_WITHOUT_GAIN = 3
NOTICE_SECONDS = 1  # for the other workers to read that they should pause
REFUSED_SECONDS = 2  # at least, until a refused switch is tried again
PAUSE_SECONDS = 30  # at most, in case the worker that asked for the pause has died
FEW_ROWS = 10
FEW_PERCENT = 1


class GenerationLifecycle:
    """Creates and discards the generations of one view."""

    def __init__(self, context: ViewContext) -> None:
        self.is_standby = False  # a later definition has other settings for the view
        self.failure: FatalError | None = None  # why an edit cannot be built
        self.wants_rebuild = False  # it makes a new generation once the topic and the definitions allow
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
        # Discard the generations of an edit that was reverted. The definitions are read last, since a generation
        # is made only after its own definition has become current.
        begun = [each for each in generations if not (each.live or each.restored or is_as_configured(each, self._plan))]
        if begun and is_as_configured(live, self._plan) and self._context.definition_age() == "current":
            for each in begun:
                self._log.info("Discarding a generation that other settings began", generation=each.name)
                self._view.discard(each)
        # The previous one holds rows that were deleted since, and after a while the topic can no longer catch it up.
        if self._expiry_check.due() and len(generations) == 1 and (previous := self._view.previous()):
            switched_ms = max(live.created_ms, self._context.checkpoint.catch_up().pause_requested_ms(live.id))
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
            self.wants_rebuild = bool(reason and self._automatic)
            if not (self.wants_rebuild and self._context.topic_is_complete(feed.origin)):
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
        if (age := self._context.definition_age()) == "unknown":
            raise FatalError(
                f"The transform of the view {self._plan.label} was edited after `cdc run` started.",
                "Restart `cdc run` to apply the edit.",
            )
        self.is_standby = age == "earlier"
        return age == "current"


class SwitchRefused(FatalError):
    """The new generation has rejected too many of the rows that readers see, or may lack them."""


class _SwitchState(Enum):
    """How far a `GenerationSwitch` has come."""

    WAITING = auto()  # for the topic to have every row, or after a refusal
    CATCHING_UP = auto()  # in rounds, each to the topic's end as it was when the round began
    OVERTAKING = auto()  # all workers pause the live generation, until the new one has passed it


class GenerationSwitch:
    """Follows one new generation until it can go live without readers losing anything that they have seen."""

    def __init__(self, context: ViewContext, topic: Topic, generation: Generation, force: bool) -> None:
        self.refusal: SwitchRefused | None = None
        self._context = context
        self._topic = topic
        self._generation = generation
        self._force = force
        self._state = _SwitchState.WAITING
        self._schema: Schema | None = None
        self._goal: dict[int, int] = {}  # the offsets at which this round ends
        self._retry_at = self._round_began = self._paused_at = 0.0
        self._shortest_round = math.inf
        self._rounds_without_gain = 0
        self._live_was: dict[int, int] | None = None
        self._reminder = Interval(30)

    def is_due(self, live: Generation | None, schema: Schema) -> bool:
        context, generation = self._context, self._generation
        if schema != self._schema:  # a refresh may follow, which makes up for rows that were skipped
            self._schema, self._state = schema, _SwitchState.WAITING

        if self._state is _SwitchState.WAITING:
            if time.monotonic() < self._retry_at:
                return False
            if not context.topic_is_complete(generation.origin):
                if self._reminder.due():
                    log.info("The switch waits until the reader has refreshed the topic", view=context.plan.label)
                return False
            self._begin_round()
            self._state = _SwitchState.CATCHING_UP

        at = context.positions(self._topic, generation)
        if lag(at, self._goal) or context.checkpoint.catch_up().missed_deletes(generation.id):
            return False
        # Offsets compare only within a topic, and no worker writes a generation of another, or a restored one.
        written = live if live and live.origin.topic_id == self._topic.id and not live.restored else None
        live_at = context.positions(self._topic, written) if written else None

        if self._state is _SwitchState.CATCHING_UP:
            if not (self._round_is_last() or (live_at and not lag(at, live_at))):
                self._begin_round()
                return False
            if self._is_refused():
                return False
            context.view.make_readable(generation)  # the bulk of that work, before anything waits for it
            context.checkpoint.request_pause(generation.id)
            if live_at is None:
                return True
            self._state, self._paused_at, self._live_was = _SwitchState.OVERTAKING, time.monotonic(), None

        return self._has_overtaken(live_at) and not self._is_refused()

    def _begin_round(self) -> None:
        self._goal, self._round_began = topics.end_offsets(self._context.kafka, self._topic), time.monotonic()

    def _round_is_last(self) -> bool:
        """Whether the round was short, or the rounds have stopped getting shorter."""
        seconds = time.monotonic() - self._round_began
        self._rounds_without_gain += seconds > 0.9 * self._shortest_round
        self._shortest_round = min(self._shortest_round, seconds)
        return seconds < SHORT_ROUND_SECONDS or self._rounds_without_gain >= ROUNDS_WITHOUT_GAIN

    def _has_overtaken(self, live_at: dict[int, int] | None) -> bool:
        """A round has ended. That is enough if it began after the live generation had stopped moving."""
        if (paused_seconds := time.monotonic() - self._paused_at) < NOTICE_SECONDS:
            return False
        if live_at == self._live_was or (self._live_was is not None and paused_seconds > PAUSE_SECONDS):
            return True
        self._live_was = live_at
        self._begin_round()
        return False

    def _is_refused(self) -> bool:
        """A refused switch starts over after a while, since the rows may be corrected."""
        began = time.monotonic()
        self.refusal = None if self._force else switch_refusal(self._context, self._topic, self._generation)
        if self.refusal:
            self._state = _SwitchState.WAITING
            self._retry_at = began + max(REFUSED_SECONDS, 10 * (time.monotonic() - began))
        return self.refusal is not None


def is_live_paused(checkpoint: SinkCheckpoint, generations: Sequence[Generation]) -> bool:
    """Whether some worker, with any settings, has asked for the live generation to get no writes for a moment."""
    successors = [each for each in generations if not each.live]
    if len(successors) in (0, len(generations)):
        return False
    checkpoint.catch_up()
    return any(abs(now_ms() - checkpoint.pause_requested_ms(each.id)) < PAUSE_SECONDS * 1000 for each in successors)


def switch_refusal(context: ViewContext, topic: Topic, generation: Generation) -> SwitchRefused | None:
    """Ask once the generation has caught up. Before that, a later event may still make up for a rejected one."""
    label = context.plan.label
    # Our own topics are compacted and never expire. A reopened generation had the rows before they expired.
    expired = context.plan.source.foreign and topics.has_expired_records(context.kafka, topic)
    if expired and not is_reopened(generation, context.view.generations()):
        return SwitchRefused(
            f"The view {label} was not switched: old records have expired from {topic.name}, so its new generation "
            "may lack rows that it serves. Readers still see those.",
            f"Have its writer send every row again, unless they can go. Then run `cdc rebuild {label} --force`.",
        )
    lost, served = _count_losses(context, topic, generation)
    if is_too_many(lost, served):
        return SwitchRefused(
            f"The view {label} was not switched: its new generation rejects {lost:,} of the {served:,} rows that it "
            "serves. Readers still see those.",
            "`cdc dlq list` says why. Correct the file and deploy it, or correct the rows.\n"
            f"To switch without them, run `cdc rebuild {label} --force`.",
        )
    return None


def is_too_many(lost: int, served: int) -> bool:
    return lost > 0 and (lost >= served or (lost > FEW_ROWS and lost * 100 > served * FEW_PERCENT))


def _count_losses(context: ViewContext, topic: Topic, generation: Generation) -> tuple[int, int]:
    """How many served rows the generation has rejected, and out of how many. Both are 0 if it has rejected none."""
    view, letters = context.view, context.dead_letters()
    rejected = [each.key.encode() for each in letters if each.generation == generation.id and each.version is not None]
    if not rejected:
        return 0, 0
    if live := live_generation(view.generations()):
        view.make_readable(live)
    if (served := view.count_visible()) is None:  # the store cannot count
        served = _count_keys(context, topic) if live else 0
    lost = view.count_visible(rejected) if live is None or _key_format(live) == _key_format(generation) else None
    return min(len(rejected) if lost is None else lost, served), served


def _key_format(generation: Generation) -> object:
    origin = generation.origin
    return origin.topic, origin.key_since, origin.reading and origin.reading.key


def _count_keys(context: ViewContext, topic: Topic) -> int:
    with closing(LiveKeys(context.kafka, topic, VERSION_LIMIT, also=())) as scan:
        while not scan.advance():
            pass
        return sum(1 for _ in scan.keys())  # noqa: SIM118  (it is no dict)
