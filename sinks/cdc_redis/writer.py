"""Applies batches to a view on a single server, where one script writes keys, bookkeeping and offsets together."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from redis.exceptions import NoScriptError

from cdc import Batch, Change, Rejection, TransientError
from cdc_redis.bookkeeping import ANY_GENERATION, Bookkeeping, script_source, unless_replaced
from cdc_redis.client import redis_errors
from cdc_redis.contributions import UNUSABLE, Argument
from cdc_redis.settings import RedisViewSettings

CHANGES_PER_CALL = 250  # Redis serves nobody else during a script
_FIRST_GROUP = 2  # calls
_BUSY_SECONDS = 1  # a connection that has answered within this time has not gone stale
OCCUPIED = "Redis holds a key or member in its place that this view did not write. Delete that, or set `adopt: true`."


def lost_writes() -> TransientError:
    return TransientError("Redis has lost writes.", "They are applied again, from the offsets that it holds.")


class SingleServerWriter:
    """Writes one view. `scripts.apply` in scripts/apply.lua skips a change unless it is newer than the row's entry."""

    def __init__(self, bookkeeping: Bookkeeping, settings: RedisViewSettings) -> None:
        self._bookkeeping = bookkeeping
        self._client = bookkeeping.deployment.client
        self._adopts = int(settings.adopt)
        self._contributions = settings.contribution_builder()
        self._script = self._client.register_script(script_source("apply"))
        self._answered_at = -math.inf

    def apply(self, generation: str, batch: Batch) -> list[Rejection]:
        rejections: list[Rejection] = []
        sent: list[list[Change]] = []
        is_busy = len(batch.changes) > CHANGES_PER_CALL and time.monotonic() < self._answered_at + _BUSY_SECONDS
        with redis_errors(self._client):
            try:
                answers = self._send(self._calls(generation, batch, sent, rejections), batch, is_busy)
            except NoScriptError:
                if not is_busy:
                    raise
                return self.apply(generation, batch)  # which loads the script again
        answers = list(map(unless_replaced, answers))
        if b"unlisted" in answers:
            self._bookkeeping.open_slots(generation)
            return self.apply(generation, batch)
        if b"behind" in answers:
            raise lost_writes()
        # Or a quiet view would keep the keys of its deleted rows.
        while not batch.changes and self._bookkeeping.run("expire_tombstones", [ANY_GENERATION]):
            batch.require_fresh()
        refused = (changes[number] for changes, numbers in zip(sent, answers, strict=True) for number in numbers)
        return rejections + [Rejection(change, OCCUPIED) for change in refused]

    def offsets(self, generation: str) -> Mapping[int, int]:
        meta = self._bookkeeping.meta()
        return meta.offsets() if meta.generation_id == generation.encode() else {}

    def _calls(
        self, generation: str, batch: Batch, sent: list[list[Change]], rejections: list[Rejection]
    ) -> Iterator[list[Argument]]:
        """Each call moves the offset past its own changes, so the offset is right whichever of them are lost."""
        by_partition: dict[int, list[Change]] = defaultdict(list)
        for change in batch.changes:
            by_partition[change.partition].append(change)
        for partition, span in batch.spans.items():
            changes, start = by_partition[partition], span.start
            for first in range(0, len(changes) or 1, CHANGES_PER_CALL):
                rest = first + CHANGES_PER_CALL
                stop = changes[rest - 1].offset + 1 if rest < len(changes) else span.stop
                usable, packed = self._pack(changes[first:rest], generation, rejections)
                sent.append(usable)
                yield [generation, partition, start, stop, self._adopts, packed]
                start = stop

    def _pack(self, changes: list[Change], generation: str, rejections: list[Rejection]) -> tuple[list[Change], bytes]:
        pack, usable, packed = self._contributions.packed, [], []
        for change in changes:
            try:
                packed.append(pack(change, generation))
                usable.append(change)
            except UNUSABLE as reason:
                rejections.append(Rejection(change, str(reason)))
        return usable, b"".join(packed)

    def _send(self, calls: Iterator[Sequence[Argument]], batch: Batch, is_busy: bool) -> list[Any]:
        """Sends the calls in groups that grow, so that Redis works on one while the next is built."""
        script, keys, pool = self._script, self._bookkeeping.keys, self._client.connection_pool
        answers = []
        if not is_busy:  # the client loads the script and replaces a stale connection, but we must await its answer
            for first in islice(calls, 1):
                batch.require_fresh()
                answers.append(script(keys, first))
        connection: Any = pool.get_connection()
        head, sent = ("EVALSHA", script.sha, len(keys), *keys), 0
        try:
            while group := [(*head, *each) for each in islice(calls, sent + _FIRST_GROUP)]:
                batch.require_fresh()
                connection.send_packed_command([b"".join(connection.pack_commands(group))])
                sent += len(group)
            answers += [connection.read_response() for _ in range(sent)]
        except BaseException:
            self._answered_at = -math.inf
            connection.disconnect()  # it may hold answers
            raise
        finally:
            pool.release(connection)
        self._answered_at = time.monotonic()
        return answers
