"""A change that touches many documents is worked off between batches, a chunk at a time, from the checkpoint."""

import time
from collections.abc import Iterable

import structlog

from cdc.interval import Interval
from cdc_postgres.documents.clauses import JoinValues
from cdc_postgres.reading.captured import Captured, Stamp, Tables
from cdc_postgres.reading.queries import Altered, Locked
from cdc_postgres.reading.state import FanOut
from cdc_postgres.values.rows import size_of

log = structlog.get_logger()

MAX_VALUES_BYTES = 64 << 10  # of one fan-out, which the checkpoint holds
MAX_RUNNING = 2  # for one embed. Later changes gather in a third, so a hot row costs no more than that.
RETRY_SECONDS = 0.2


def queue(captured: Captured, path: int, values: Iterable[JoinValues], version: int) -> None:
    queued = captured.state.fan_outs
    waiting = next((each for each in queued if each.path == path and each.cursor is None), None)
    if waiting is None:
        queued.append(waiting := FanOut(path, [], version))
    if waiting.values is not None:
        merged = sorted({tuple(each) for each in (*waiting.values, *values)})
        too_many = sum(size_of(each) + 8 for each in merged) > MAX_VALUES_BYTES
        waiting.values = None if too_many else [list(each) for each in merged]
    captured.save()


class FanOuts:
    """They take turns, so a small one never waits for a large one."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._next_turn: dict[str, float] = {}
        self._complaint = Interval(30)

    def step(self, stamp: Stamp) -> bool:
        """Between batches: send one chunk. True if anything was read."""
        due = [each for each in self._tables.busy.values() if each.state.fan_outs and each.state.streams]
        captured = min(due, key=lambda each: self._next_turn.get(each.table.topic, 0), default=None)
        if captured is None or time.monotonic() < self._next_turn.get(captured.table.topic, 0):
            return False
        try:
            _advance(captured, stamp)
        except (Locked, Altered) as obstacle:
            self._next_turn[captured.table.topic] = time.monotonic() + RETRY_SECONDS
            if self._complaint.due():
                log.info("A fan-out is waiting", table=captured.table.title, because=str(obstacle))
            return False
        self._next_turn[captured.table.topic] = time.monotonic()
        return True


def _advance(captured: Captured, stamp: Stamp) -> None:
    queued = captured.state.fan_outs
    running = [each.path for each in queued if each.cursor]
    job = next(each for each in queued if each.cursor or running.count(each.path) < MAX_RUNNING)
    among = "true" if job.values is None else captured.document_selects.reaching(job.path, job.values)
    documents, cursor = captured.selects.after(job.cursor, None, among)
    for document in documents:
        captured.put_read(b"u", captured.format.key(document), document, stamp)
    queued.remove(job)
    if cursor is not None:
        job.cursor, job.rows = cursor, job.rows + len(documents)
        queued.append(job)
    captured.save()
