"""Moves commit time on while no row is written, so that the last window closes too."""

import secrets
import time
from collections.abc import Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import structlog

from cdc.connector import Connector
from cdc.errors import CdcError
from cdc.log.checkpoint import Checkpoint
from cdc.log.clients import Kafka
from cdc.log.names import InternalTopics
from cdc.streams.gate import Gate

log = structlog.get_logger()

PAUSE_SECONDS = 5
SKEW_MS = 5000  # by which the source's clock may be behind ours
PATIENCE_SECONDS = 30


def heartbeats(kafka: Kafka, gate: Gate, connectors: Mapping[str, Connector]) -> Generator[None, None, None]:
    """The clock alone proves nothing: a reader may be down. A barrier shows that all before it is in the topics."""
    with ExitStack() as stack:
        thread = stack.enter_context(ThreadPoolExecutor(1))  # a source that is away must not hold the stream up
        checkpoints = {
            name: stack.enter_context(Checkpoint(kafka, InternalTopics(each.pipeline, name)))
            for name, each in connectors.items()
        }
        while True:
            token, sent = secrets.token_hex(12), time.time()
            sending = [thread.submit(_send, each, token) for each in connectors.values()]
            while not all(each.done() for each in sending):
                yield
            while not (passed := all(token in each.catch_up(settled=True).barriers for each in checkpoints.values())):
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
