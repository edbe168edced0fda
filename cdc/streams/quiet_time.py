"""Moves time on while no row is written, so that the last window closes, and the last alert is raised."""

import secrets
import time
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import copy_context
from functools import partial

import structlog

from cdc.config.streams import StreamSettings
from cdc.connector import Connector
from cdc.errors import CdcError
from cdc.streams.blueprint import Blueprint
from cdc.streams.calendar import Calendar
from cdc.streams.context import StreamContext
from cdc.streams.gate import Gate
from cdc.streams.position import Position
from cdc.streams.watermark import NEVER
from cdc.streams.windows import milliseconds

log = structlog.get_logger()

PAUSE_SECONDS = 5
SKEW_MS = 5000  # by which the source's clock may be behind ours
PATIENCE_SECONDS = 30


def advance_quiet_time(
    context: StreamContext, blueprint: Blueprint, position: Position, gate: Gate
) -> Generator[None, None, None]:
    """The clock alone proves nothing: a reader may be down. A barrier shows that all before it is in the topics."""
    sources = {each.connector for each in blueprint.timed_inputs}
    if not (sources and sources <= context.connectors.keys()):
        return
    mark_at = partial(quiet_mark, blueprint, position, context.settings)
    with ExitStack() as stack:
        thread = stack.enter_context(ThreadPoolExecutor(1))  # a source that is away must not hold the stream up
        checkpoints = [stack.enter_context(context.checkpoint(name)) for name in sources]
        while True:
            while not is_worth_a_barrier(blueprint, gate.watermark.value, mark_at(time.time() * 1000 - SKEW_MS)):
                yield
            token, sent = secrets.token_hex(12), time.time()
            sending = [thread.submit(copy_context().run, _send, context.connectors[name], token) for name in sources]
            while not all(each.done() for each in sending):
                yield
            while not (passed := all(token in each.catch_up(settled=True).barriers for each in checkpoints)):
                if time.time() - sent > PATIENCE_SECONDS:
                    break
                yield
            ends = gate.ends()
            while not gate.has_read(ends):
                yield
            if passed:
                gate.mark_all(mark_at(sent * 1000 - SKEW_MS))
            while 0 <= time.time() - sent < PAUSE_SECONDS:
                yield


def quiet_mark(blueprint: Blueprint, position: Position, settings: StreamSettings, now_ms: float) -> float:
    """Where the watermark may go, if all that was committed before now has been judged.

    A column's time is taken to go on at the clock's pace from its newest event, which may be long past.
    """
    inputs = [(each, each.clock, position.inputs[each.name]) for each in blueprint.timed_inputs if each.clock]
    by_clock, heard_ms = int(now_ms) - max(clock.delay_ms for _, clock, _ in inputs), position.heard_ms
    if all(clock.kind == "commit" for _, clock, _ in inputs):
        return by_clock
    # Another stream's results come in bursts, long after their own time.
    if settings.when_quiet == "hold" or any(each.from_stream and clock.kind == "column" for each, clock, _ in inputs):
        return NEVER
    if heard_ms is not None and now_ms - heard_ms < milliseconds(settings.idle):
        return NEVER
    if any(place.ahead_ms is not None and place.ahead_ms <= now_ms for _, _, place in inputs):
        return by_clock
    marks = [newest - clock.delay_ms for _, clock, place in inputs for newest in place.newest_ms.values()]
    return min(by_clock, max(marks) + int(now_ms) - heard_ms) if marks and heard_ms is not None else NEVER


def is_worth_a_barrier(blueprint: Blueprint, watermark: float, mark: float) -> bool:
    """Each is a write to the source, and regular windows care only for their bounds."""
    calendar = blueprint.calendar or (Calendar(blueprint.hop_ms) if blueprint.hop_ms else None)
    if calendar is None or not NEVER < watermark < mark:
        return watermark < mark
    was, would_be = (calendar.step_of(int(each) - blueprint.lateness_ms) for each in (watermark, mark))
    return was != would_be


def _send(connector: Connector, token: str) -> None:
    try:
        connector.send_barrier(token)
    except CdcError as error:
        log.warning(error.problem, action="time moves only with events for now")
