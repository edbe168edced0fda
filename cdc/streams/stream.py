"""A stream, as a connector whose source is other topics. So its results are events like any others."""

import shutil
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING

import msgspec

from cdc.connector import Connector, Session, SourceStatus, StreamStatus, Survey
from cdc.log import topics
from cdc.log.checkpoint import Checkpoint, SourceRecord
from cdc.log.clients import Kafka
from cdc.log.dead_letters import DeadLetter
from cdc.streams import housekeeping
from cdc.streams.automatic import is_outdated, why_declined
from cdc.streams.blueprint import open_build
from cdc.streams.context import StreamContext
from cdc.streams.flink.cluster import Cluster
from cdc.streams.judge import InputRow
from cdc.streams.late import late_letters
from cdc.streams.lock import Lock, is_taken
from cdc.streams.position import Position, open_position
from cdc.streams.requests import Requester
from cdc.streams.session import StreamSession
from cdc.streams.survey import survey_all
from cdc.worker.positions import lag

if TYPE_CHECKING:
    from cdc.streams.oracle import Oracle


class Stream(Connector):
    def __init__(self, context: StreamContext) -> None:
        self.pipeline, self.name = context.names.pipeline, context.names.stream
        self.context = context
        self.topic = context.names.topic
        self.requester = Requester(context.kafka, context.names)
        self._checkpoint = context.checkpoint(self.name)  # kept, since a monitor asks every second

    def topic_of(self, source: str) -> str | None:
        return self.topic if source == self.name else None

    def check(self, needed: Collection[str], running: Collection[str]) -> Survey:
        return survey_all([self.context], {}, restarting=self.topic in running)

    def open(self) -> Session | None:
        kafka, names = self.context.kafka, self.context.names
        if is_taken(kafka, names):  # joining would disturb its holder
            return None
        with ExitStack() as stack:
            lock = stack.enter_context(closing(Lock(kafka, names)))
            if not lock.acquire():
                return None
            stack.pop_all()
        return StreamSession(self.context, lock)

    def send_barrier(self, token: str) -> None:
        self.requester.barrier(token)

    def request_refresh(self, topic: str, keys: Sequence[bytes] | None = None) -> None:
        """The key of an input's row, as a dead letter has it, is passed on to that input's source."""
        of_results, of_inputs = [], defaultdict(list)
        for key in keys or ():
            try:
                row = msgspec.json.decode(key, type=InputRow)
                of_inputs[row.input].append(bytes(row.key))
            except msgspec.DecodeError:
                of_results.append(key)
        for name, upstream in self.context.upstreams.items():
            if name in of_inputs:
                upstream.connector.request_refresh(upstream.topic, of_inputs[name])
        if keys is None or of_results:
            self.requester.resend(None if keys is None else of_results)

    def oracle(self, state: bytes, database: sqlite3.Connection, pulse: Callable[[], None]) -> "Oracle":
        """For `verify`, in place of `rows`."""
        from cdc.streams.oracle import Oracle  # sqlglot is slow to import

        return Oracle(self.context, open_build(state), database, pulse)

    def late_events(self) -> int:
        head = self._checkpoint.catch_up(settled=True).head()
        return open_position(head.position).counts.late if head else 0

    def status(self) -> SourceStatus:
        context = self.context
        reading, checkpoint = is_taken(context.kafka, context.names), self._checkpoint.catch_up(settled=True)
        head, record = checkpoint.head(), checkpoint.source(self.topic)
        if head is None or record is None:
            inputs = [each.topic for each in context.upstreams.values()]
            return SourceStatus(reading, None, None, stream=StreamStatus(inputs))
        figures = _figures(context.kafka, open_position(head.position))
        return SourceStatus(reading, None, None, stream=figures, problem=self.difference(record))

    def late_letters(self) -> Iterator[DeadLetter]:
        return late_letters(self.context)

    def difference(self, record: SourceRecord) -> str | None:
        build = open_build(record.state)
        if not self.context.difference(build):
            return None
        with self.context.checkpoint(self.name) as checkpoint:
            head = checkpoint.catch_up(settled=True).head()
        declined = why_declined(self.context, open_position(head.position)) if head else None
        return self.context.difference(build, declined)

    def awaits_rebuild(self, checkpoint: Checkpoint) -> bool:
        """Whether a `cdc run` with this file replaces the build that the checkpoint had when it was last read."""
        context, record, head = self.context, checkpoint.source(self.topic), checkpoint.head()
        if not (context.rebuilds_itself and record and head):
            return False
        build, position = open_build(record.state), open_position(head.position)
        if position.inputs.keys() != {each.name for each in build.blueprint.inputs}:
            return True  # it was read while the build was being replaced
        return is_outdated(context, build, position) and not why_declined(context, position)

    def destroy(self) -> list[str]:
        """A cluster's job outlives a `cdc run` that was killed."""
        if not self.context.flink.cluster:
            return []
        cluster = Cluster(self.context.flink.cluster)
        jobs = cluster.live_jobs(self.context.names.builds)
        for job in jobs:
            cluster.cancel(job)
        return [f"Cancelled the Flink job {name}." for name in jobs.values()]

    def remove_builds(self) -> list[str]:
        """With their checkpoints. Returns the topics that were deleted."""
        deleted = housekeeping.remove_builds(self.context)
        deleted += topics.delete(self.context.kafka, [self.context.names.requests])
        with suppress(FileNotFoundError):
            shutil.rmtree(self.context.folder)
        return deleted


def _figures(kafka: Kafka, position: Position) -> StreamStatus:
    places = position.inputs.values()
    found = topics.describe(kafka, {each.topic.name for each in places})
    same = [each for each in places if found.get(each.topic.name) == each.topic]
    return StreamStatus(
        list(dict.fromkeys(each.topic.name for each in places)),
        sum(lag(each.offsets, topics.end_offsets(kafka, each.topic)) for each in same),
        position.watermark_ms,
        max((time for each in places for time in each.newest_ms.values()), default=None),
        position.held_by,
        checkpoint_ms=position.checkpoint_ms,
        **msgspec.structs.asdict(position.counts),
    )
