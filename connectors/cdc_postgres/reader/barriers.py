"""Holds each barrier that has come through the slot, until the work that came before it is in the Kafka transaction.

A barrier for all topics waits for a scan of the catalog and for every refresh. One that names its topics is passed for
each of them by itself, and usually in the batch that brought it.
"""

import time
from dataclasses import dataclass, field

from more_itertools import map_reduce

from cdc.connector import topic_token
from cdc_postgres.reader.catalog_watch import CatalogWatcher
from cdc_postgres.reader.documents.updater import DocumentUpdater
from cdc_postgres.reader.outbox import OutboxSender
from cdc_postgres.reader.tables import CapturedTables
from cdc_postgres.replication.watermarks import BarrierMessage
from cdc_postgres.scope import merged_topic

MAX_BARRIERS = 1000


@dataclass
class _HeldBarrier:
    """Work that is queued after its batch does not hold it, or it might never pass."""

    topic: str | None  # None for all
    queued_before: tuple[int, int] | None = None  # the newest version, and the next job's number, as that batch ended
    came_at: float = field(default_factory=time.monotonic)


class HeldBarriers:
    """A session's barriers that have yet to pass, by the token that passes each."""

    def __init__(
        self, tables: CapturedTables, watcher: CatalogWatcher, documents: DocumentUpdater, outbox: OutboxSender | None
    ) -> None:
        self.has_new = False  # if so, the batch must not wait for more changes
        self._tables = tables
        self._watcher = watcher
        self._documents = documents
        self._outbox = outbox
        self._held: dict[str, _HeldBarrier] = {}
        self._catalog: str | None = None  # the fingerprint that last called for a scan

    def __contains__(self, token: str) -> bool:
        return token in self._held

    def add(self, message: BarrierMessage) -> None:
        for topic in [None] if message.topics is None else message.topics:
            if (token := message.token if topic is None else topic_token(message.token, topic)) in self._held:
                continue
            if len(self._held) >= MAX_BARRIERS:
                del self._held[next(iter(self._held))]  # a `wait` that is pushed out asks again
            self._held[token], self.has_new = _HeldBarrier(topic), True
            if message.catalog is None or message.catalog != self._catalog:
                self._catalog = message.catalog or self._catalog
                self._watcher.scan_soon()

    def pass_ready(self) -> None:
        """Call it only while no change is held back for the end of its batch."""
        if not self._held:
            return
        writer, states = self._tables.writer, {topic: each.state for topic, each in self._tables.busy.items()}
        busy = map_reduce(states, merged_topic, states.__getitem__)
        tried = {topic: each.stall.tried_at for topic, each in self._tables.busy.items() if each.stall}
        held_up: set[str | None] = set()  # what holds a topic's barrier holds its later ones, which may be many
        for token, barrier in list(self._held.items()):
            barrier.queued_before = barrier.queued_before or (writer.version, self._documents.next_job_number())
            (version, job), topic = barrier.queued_before, barrier.topic
            if topic in held_up:
                continue
            if topic is None:
                # No work can end a stall. It holds a barrier until it is tried again, and `cdc wait` reports it.
                stalled = {name for name, at in tried.items() if at > barrier.came_at}
                is_held = not self._watcher.settled or self._documents.has_jobs_before(job, but=stalled)
                is_held |= any(each.has_work(version) for name, each in states.items() if name not in stalled)
                is_held |= bool(self._outbox and self._outbox.catch_up.is_behind)
            else:
                is_held = not self._watcher.is_settled(topic) or self._documents.has_jobs_before(job, topic)
                is_held |= any(each.lacks_changes(version) for each in busy.get(topic, ()))
            if is_held:
                held_up.add(topic)
            else:
                del self._held[token]
                writer.pass_barrier(token)
        self.has_new = False
