"""Decides when a new generation takes over from the live one."""

import math
import time
from collections.abc import Sequence
from contextlib import closing

import structlog

from cdc.errors import FatalError
from cdc.kafka import topics
from cdc.kafka.checkpoint import SinkCheckpoint, now_ms
from cdc.kafka.dead_letters import DeadLetterTopic
from cdc.kafka.groups import lag
from cdc.kafka.records import LiveKeys
from cdc.kafka.topics import Topic, has_expired_records
from cdc.retry import Interval
from cdc.rows import VERSION_LIMIT
from cdc.schema import Schema
from cdc.sink import Generation
from cdc.worker.context import ViewContext
from cdc.worker.generations import is_reopened

# JOINED: Refuses a switch to a generation that has rejected too many of the rows that readers see, or may lack them.

FEW_ROWS = 10
FEW_PERCENT = 1


class SwitchRefused(FatalError):
    pass


def is_too_many(lost: int, served: int) -> bool:
    return lost > 0 and (lost >= served or (lost > FEW_ROWS and lost * 100 > served * FEW_PERCENT))


def switch_refusal(context: ViewContext, topic: Topic, generation: Generation) -> SwitchRefused | None:
    """Of a generation that has caught up. Before that, a later event may still make up for a rejected one."""
    return _for_expired_records(context, topic, generation) or _for_rejected_rows(context, topic, generation)


def _for_expired_records(context: ViewContext, topic: Topic, generation: Generation) -> SwitchRefused | None:
    plan = context.plan
    if not (plan.source.foreign and has_expired_records(context.kafka, topic)):  # our own are compacted
        return None
    if is_reopened(generation, context.view.generations()):  # it had those rows before they expired
        return None
    return SwitchRefused(
        f"The view {plan.label} was not switched: old records have expired from {topic.name}, so its new generation "
        "may lack rows that it serves. Readers still see those.",
        f"Have its writer send every row again, unless they can go. Then run `cdc rebuild {plan.label} --force`.",
    )


def _for_rejected_rows(context: ViewContext, topic: Topic, generation: Generation) -> SwitchRefused | None:
    plan, view = context.plan, context.view
    with DeadLetterTopic(context.kafka, context.pipeline.internal_topics(plan.sink)) as letters:
        own = (each for each in letters.catch_up().unresolved() if each.view == plan.name and each.version is not None)
        rejected = [each.key.encode() for each in own if each.generation == generation.id]
    if not rejected:
        return None
    if live := next((each for each in view.generations() if each.live), None):
        view.make_readable(live)
    if (served := view.served()) is None:
        served = _rows_in(context, topic) if live else 0
    same_keys = live is None or _keying(live) == _keying(generation)
    lost = view.served(rejected) if same_keys else None
    if not is_too_many(lost := min(len(rejected) if lost is None else lost, served), served):
        return None
    return SwitchRefused(
        f"The view {plan.label} was not switched: its new generation rejects {lost:,} of the {served:,} rows that it "
        "serves. Readers still see those.",
        "`cdc dlq list` says why. Correct the file and deploy it, or correct the rows.\n"
        f"To switch without them, run `cdc rebuild {plan.label} --force`.",
    )


def _keying(generation: Generation) -> object:
    origin = generation.origin
    return origin.topic, origin.key_since, origin.reading and origin.reading.key


def _rows_in(context: ViewContext, topic: Topic) -> int:
    """For a store that cannot count."""
    with closing(LiveKeys(context.kafka, topic, VERSION_LIMIT, also=())) as scan:
        while not scan.advance():
            pass
        return sum(1 for _ in scan.keys())  # noqa: SIM118  (it is no dict)


# JOINED: Decides when a generation that is being filled takes over, so that readers lose nothing that they have seen.
# JOINED:
# JOINED: 1. It chases the topic's end, until it is level with the live one, or a lap is short, or it has stopped gaini
# JOINED: 2. A note asks every worker, whatever its settings, to leave the live one alone for a moment.
# JOINED: 3. Once the live one stands still and the new one has passed it, they change places.
# JOINED:
# JOINED: Before steps 2 and 3, the guard looks at what the new one has rejected.

log = structlog.get_logger()

SHORT_LAP_SECONDS = 2
LAPS_WITHOUT_GAIN = 3
NOTICE_SECONDS = 1  # for the other workers to read the note
REFUSED_SECONDS = 2  # at least, until the guard looks again
HOLD_SECONDS = 30  # at most, in case the worker that asked has died


def is_held(notes: SinkCheckpoint, generations: Sequence[Generation]) -> bool:
    """Whether the live generation should stand still."""
    successors = [each for each in generations if not each.live]
    if len(successors) in (0, len(generations)):
        return False
    notes.catch_up()
    return any(abs(now_ms() - notes.hold_ms(each.id)) < HOLD_SECONDS * 1000 for each in successors)


class GenerationSwitch:
    def __init__(self, context: ViewContext, topic: Topic, generation: Generation, force: bool) -> None:
        self.refusal: SwitchRefused | None = None
        self._force = force
        self._schema: Schema | None = None
        self._rests_until = 0.0
        self._context = context
        self._topic = topic
        self._generation = generation
        self._goal: dict[int, int] | None = None
        self._lap_began = 0.0
        self._best_lap = math.inf
        self._laps_without_gain = 0
        self._held_at: float | None = None
        self._live_was: dict[int, int] | None = None
        self._complaint = Interval(30)

    def is_due(self, live: Generation | None, schema: Schema) -> bool:
        context, generation = self._context, self._generation
        if schema != self._schema:  # a refresh may follow, which makes up for rows that were passed over
            self._schema, self._goal, self._held_at, self._live_was = schema, None, None, None
        if self._goal is None:
            if time.monotonic() < self._rests_until:
                return False
            if not context.topic_is_complete(generation.origin):
                if self._complaint.due():
                    log.info("The switch waits until the reader has refreshed the topic", view=context.plan.label)
                return False
            self._move_goal()
        assert self._goal is not None
        at = context.positions(self._topic, generation)
        if lag(at, self._goal) or context.checkpoint.catch_up().missed_deletes(generation.id):
            return False
        # Offsets compare only within a topic, and no worker feeds a generation of another, or a restored one.
        fed = live if live and live.origin.topic_id == self._topic.id and not live.restored else None
        live_at = context.positions(self._topic, fed) if fed else None
        if self._held_at is None:
            if not (self._lap_is_last() or (live_at and not lag(at, live_at))):
                self._move_goal()
                return False
            if not self._passes_guard():
                return False
            context.view.make_readable(generation)  # the bulk of that work, before anything waits for it
            context.checkpoint.write_hold(generation.id)
            if live_at is None:
                return True
            self._held_at = time.monotonic()
        return self._has_passed(live_at, time.monotonic() - self._held_at) and self._passes_guard()

    def _passes_guard(self) -> bool:
        """If not, all begins again after a rest: the rows may be corrected."""
        began = time.monotonic()
        self.refusal = None if self._force else switch_refusal(self._context, self._topic, self._generation)
        if self.refusal:
            self._goal = self._held_at = self._live_was = None
            self._rests_until = began + max(REFUSED_SECONDS, 10 * (time.monotonic() - began))
        return self.refusal is None

    def _lap_is_last(self) -> bool:
        lap = time.monotonic() - self._lap_began
        self._laps_without_gain += lap > 0.9 * self._best_lap
        self._best_lap = min(self._best_lap, lap)
        return lap < SHORT_LAP_SECONDS or self._laps_without_gain >= LAPS_WITHOUT_GAIN

    def _has_passed(self, live_at: dict[int, int] | None, held_seconds: float) -> bool:
        """The goal is reached. It is enough if it was set after the live one had come to rest."""
        if held_seconds < NOTICE_SECONDS:
            return False
        if live_at == self._live_was or held_seconds > HOLD_SECONDS:
            return True
        self._live_was = live_at
        self._move_goal()
        return False

    def _move_goal(self) -> None:
        self._goal, self._lap_began = topics.end_offsets(self._context.kafka, self._topic), time.monotonic()
