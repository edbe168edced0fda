"""Applies batches to a view on a single server, where one script writes keys, bookkeeping and offsets together."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from cdc import Batch, Change, Rejection, TransientError
from cdc_redis.bookkeeping import ANY_GENERATION, Bookkeeping, script_source, unless_replaced
from cdc_redis.client import redis_errors
from cdc_redis.contributions import UNUSABLE, Argument
from cdc_redis.settings import RedisViewSettings

CHANGES_PER_CALL = 250  # Redis serves nobody else during a script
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

    def apply(self, generation: str, batch: Batch) -> list[Rejection]:
        rejections: list[Rejection] = []
        sent: list[list[Change]] = []
        with redis_errors(self._client):
            answers = list(map(unless_replaced, self._send(self._calls(generation, batch, sent, rejections))))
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
                arguments: list[Argument] = [generation, partition, start, stop, self._adopts]
                sent.append(usable := [])
                for change in changes[first:rest]:
                    try:
                        arguments += self._contributions.arguments(change, generation)
                        usable.append(change)
                    except UNUSABLE as reason:
                        rejections.append(Rejection(change, str(reason)))
                batch.require_fresh()
                yield arguments
                start = stop

    def _send(self, calls: Iterator[Sequence[Argument]]) -> list[Any]:
        """Sends each call as soon as it is built, so that Redis works on one while the next is built."""
        script, keys, pool = self._script, self._bookkeeping.keys, self._client.connection_pool
        answers = [script(keys, first) for first in islice(calls, 1)]  # which loads the script, if need be
        connection: Any = pool.get_connection()
        sent = 0
        try:
            for arguments in calls:
                connection.send_command("EVALSHA", script.sha, len(keys), *keys, *arguments)
                sent += 1
            return answers + [connection.read_response() for _ in range(sent)]
        except BaseException:
            connection.disconnect()  # it may hold answers
            raise
        finally:
            pool.release(connection)
