"""Decides when a new generation takes over from the live one, so that readers lose nothing that they have seen."""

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
from cdc.worker.generations import is_reopened, live_generation

log = structlog.get_logger()

SHORT_ROUND_SECONDS = 2
ROUNDS_WITHOUT_GAIN = 3
NOTICE_SECONDS = 1  # for the other workers to read that they should pause
REFUSED_SECONDS = 2  # at least, until a refused switch is tried again
PAUSE_SECONDS = 30  # at most, in case the worker that asked for the pause has died
FEW_ROWS = 10
FEW_PERCENT = 1


class SwitchRefused(FatalError):
    """The new generation has rejected too many of the rows that readers see, or may lack them."""


class _SwitchState(Enum):
    """How far a `GenerationSwitch` has come."""

    WAITING = auto()  # for the topic to have every row, or after a refusal
    CATCHING_UP = auto()  # in rounds, each to the topic's end as it was when the round began
    OVERTAKING = auto()  # all workers pause the live generation, until the new one has passed it


class GenerationSwitch:
    """Follows one new generation until it may go live."""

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
            context.checkpoint.write_hold(generation.id)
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
        if live_at == self._live_was or paused_seconds > PAUSE_SECONDS:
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
    return any(abs(now_ms() - checkpoint.hold_ms(each.id)) < PAUSE_SECONDS * 1000 for each in successors)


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
    if (served := view.served()) is None:  # the store cannot count
        served = _count_keys(context, topic) if live else 0
    lost = view.served(rejected) if live is None or _key_format(live) == _key_format(generation) else None
    return min(len(rejected) if lost is None else lost, served), served


def _key_format(generation: Generation) -> object:
    origin = generation.origin
    return origin.topic, origin.key_since, origin.reading and origin.reading.key


def _count_keys(context: ViewContext, topic: Topic) -> int:
    with closing(LiveKeys(context.kafka, topic, VERSION_LIMIT, also=())) as scan:
        while not scan.advance():
            pass
        return sum(1 for _ in scan.keys())  # noqa: SIM118  (it is no dict)
