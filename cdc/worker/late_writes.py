"""Undoes a write that landed after the store had forgotten the row's delete, by applying the deletes again."""

import time
from collections.abc import Generator, Mapping
from dataclasses import dataclass

import structlog

from cdc.log.records import read_spans
from cdc.log.topics import Topic
from cdc.sink import Batch, Generation
from cdc.worker.context import Context

log = structlog.get_logger()

BATCH_LIFETIME_SECONDS = 60
STRAGGLER_SECONDS = 20 * 60  # Linux gives up resending a request after about 15 minutes
_TOGETHER_SECONDS = 5 * 60  # failures this close share a replay
_REPLAY_RECORDS = 200  # Python keeps much of the memory of its largest batch, and a replay's are always full
_BATCHES_A_STEP = 10


@dataclass
class _Doubt:
    due: float
    starts: dict[int, int]


class LateWrites:
    """Of one generation. It joins no group: a worker that was frozen has lost its partitions, and still owes this."""

    def __init__(self, context: Context, topic: Topic, generation: Generation) -> None:
        self._context = context
        self._topic = topic
        self._generation = generation
        self._doubts: list[_Doubt] = []
        self._replay: Generator[None, None, None] | None = None

    def landed(self, starts: Mapping[int, int]) -> None:
        """A write of the records from these offsets on ended past its deadline."""
        log.warning("A write was held up for long. Applying later deletes again", view=self._context.plan.label)
        self.close()
        self._doubts.insert(0, _Doubt(time.monotonic(), dict(starts)))

    def may_land(self, starts: Mapping[int, int]) -> None:
        """Such a write got no answer, or may have been sent by the worker that had these partitions before."""
        due = time.monotonic() + STRAGGLER_SECONDS
        if not self._doubts or self._doubts[-1].due < due:
            self._doubts.append(_Doubt(due + _TOGETHER_SECONDS, {}))
        known = self._doubts[-1].starts
        known |= {partition: min(start, known.get(partition, start)) for partition, start in starts.items()}

    def step(self) -> bool:
        """Replay a little, if a replay is due."""
        if not self._doubts or time.monotonic() < self._doubts[0].due:
            return False
        replay, self._replay = self._replay or self._replaying(self._doubts[0].starts), None  # an error ends it
        try:
            next(replay)
            self._replay = replay
        except StopIteration:
            del self._doubts[0]
        return True

    def close(self) -> None:
        """A replay that was under way goes on at the next step."""
        if self._replay:
            self._replay.close()
        self._replay = None

    def _replaying(self, starts: dict[int, int]) -> Generator[None, None, None]:
        """Up to the generation's position. Deletes past that are yet to be applied, and so come after the write."""
        context, generation = self._context, self._generation
        ends = context.positions(self._topic, generation, once=True)
        decoder = context.feed.decoder(context.view, generation)
        wanted = {partition: range(start, ends.get(partition, 0)) for partition, start in starts.items()}
        batches = read_spans(context.kafka, self._topic.name, wanted, _REPLAY_RECORDS)
        for number, (records, spans) in enumerate(batches):
            batch = Batch.out_of_turn(decoder.decode(records).changes, time.monotonic() + BATCH_LIFETIME_SECONDS)
            context.view.apply_deletes(generation, batch)
            starts |= {partition: span.stop for partition, span in spans.items()}
            if number % _BATCHES_A_STEP == 0:
                yield
