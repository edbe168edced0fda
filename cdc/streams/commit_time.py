"""Moves commit time on while no row is written, so that the last window closes too."""

import secrets
import time
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import copy_context

import structlog

from cdc.connector import Connector
from cdc.errors import CdcError
from cdc.streams.blueprint import Blueprint
from cdc.streams.context import StreamContext
from cdc.streams.gate import Gate

log = structlog.get_logger()

PAUSE_SECONDS = 5
SKEW_MS = 5000  # by which the source's clock may be behind ours
PATIENCE_SECONDS = 30


def advance_commit_time(context: StreamContext, blueprint: Blueprint, gate: Gate) -> Generator[None, None, None]:
    """The clock alone proves nothing: a reader may be down. A barrier shows that all before it is in the topics."""
    events = [each for each in blueprint.inputs if each.role == "events"]
    sources = {each.connector for each in events}
    on_commit_time = all(each.clock and each.clock.kind == "commit" for each in events)
    if not (blueprint.timed and on_commit_time and sources <= context.connectors.keys()):
        return
    with ExitStack() as stack:
        thread = stack.enter_context(ThreadPoolExecutor(1))  # a source that is away must not hold the stream up
        checkpoints = [stack.enter_context(context.checkpoint(name)) for name in sources]
        while True:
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
                gate.mark_by_clock("commit", int(sent * 1000) - SKEW_MS)
            while 0 <= time.time() - sent < PAUSE_SECONDS:
                yield


def _send(connector: Connector, token: str) -> None:
    try:
        connector.send_barrier(token)
    except CdcError as error:
        log.warning(error.problem, action="commit time moves only with events for now")
